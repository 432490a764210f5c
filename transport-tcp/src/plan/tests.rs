use proptest::prelude::*;
use weftline_core::settings::Settings;

use super::*;
use crate::filter::{self, INCLUDE};
use crate::network::Rule;

fn filtered(mut network: Network, include: &str, exclude: &str) -> Option<Network> {
    let mut settings = Settings::default();
    settings.set(INCLUDE.name, include);
    settings.set(EXCLUDE.name, exclude);
    filter::apply(&settings, &mut network).ok().map(|()| network)
}

fn tried(network: &Network, peer: &[&str]) -> Vec<String> {
    let plan = Plan::new(network, &Advert::of(&Network::from_lines(peer), 7000), |_| None);
    plan.candidates.iter().map(|candidate| format!("{candidate} at {}", candidate.start.as_millis())).collect()
}

#[test]
fn the_kernels_choice_is_the_last_resort_but_never_a_ruled_out_address() {
    let here = || Network::from_lines(&["lo 10.255.0.1/32", "eth0 10.0.0.1/24"]);
    let plan = |network: &Network, peer: &[&str]| {
        let plan = Plan::new(network, &Advert::of(&Network::from_lines(peer), 1), |_| "10.255.0.1".parse().ok());
        plan.candidates.iter().map(|pair| format!("{pair} {}", pair.last_resort)).collect::<Vec<_>>()
    };
    assert_eq!(plan(&here(), &["lo 10.255.0.2/32"]), ["lo 10.255.0.1 -> 10.255.0.2 false"]);
    let both = plan(&here(), &["eth0 10.0.0.2/24"]);
    assert_eq!(both, ["eth0 10.0.0.1 -> 10.0.0.2 false", "lo 10.255.0.1 -> 10.0.0.2 true"]);
    assert!(plan(&filtered(here(), "", "lo").unwrap(), &["lo 10.255.0.2/32"]).is_empty());
}

#[test]
fn a_reversed_list_still_pairs_each_device_with_its_own_network() {
    let here = Network::from_lines(&["eth0 10.9.0.1/24", "ib0 10.0.0.1/24", "ib1 10.1.0.1/24"]);
    let peer = ["ib1 10.1.0.2/24", "ib0 10.0.0.2/24", "eth0 10.9.0.2/24"];
    let expected = ["ib0 10.0.0.1 -> 10.0.0.2 at 0", "ib1 10.1.0.1 -> 10.1.0.2 at 0"];
    assert_eq!(tried(&filtered(here, "ib1,ib0", "").unwrap(), &peer), expected);
}

#[test]
fn an_alias_is_no_second_rail_and_the_address_that_matched_is_used() {
    let here = Network::from_lines(&["eth0 10.0.0.1/24 10.1.0.1/24@eth0:0 fe80::1/64"]);
    let peer = ["eth0 10.0.0.2/24 10.1.0.2/24@eth0:0 fe80::2/64"];
    let all = ["eth0 10.0.0.1 -> 10.0.0.2 at 0", "eth0 10.1.0.1 -> 10.1.0.2 at 150", "eth0 fe80::1 -> fe80::2 at 300"];
    assert_eq!(tried(&here, &peer), all);
    assert!(!Plan::new(&here, &Advert::of(&Network::from_lines(&peer), 1), |_| None).has_several_rails());
    assert_eq!(tried(&filtered(here, "eth0:0", "").unwrap(), &peer), ["eth0 10.1.0.1 -> 10.1.0.2 at 0"]);
}

#[test]
fn two_devices_on_one_subnet_are_two_rails_only_with_source_rules() {
    let mut here = Network::from_lines(&["eth0 10.0.0.1/24", "eth1 10.0.0.11/24"]);
    assert_eq!(tried(&here, &["eth0 10.0.0.2/24"]), ["eth0 10.0.0.1 -> 10.0.0.2 at 0"]);
    here.routes[1].table = 7;
    here.rules.push(Rule { from: "10.0.0.11/32".parse().unwrap(), to: "0.0.0.0/0".parse().unwrap(), table: 7 });
    let expected = [
        "eth0 10.0.0.1 -> 10.0.0.2 at 0",
        "eth0 10.0.0.1 -> 10.0.0.12 at 150",
        "eth1 10.0.0.11 -> 10.0.0.2 at 150",
        "eth1 10.0.0.11 -> 10.0.0.12 at 300",
    ];
    assert_eq!(tried(&here, &["eth0 10.0.0.2/24", "eth1 10.0.0.12/24"]), expected);
}

#[test]
fn a_peer_with_only_our_addresses_is_on_this_host() {
    let lines = ["lo 127.0.0.1/8", "docker0 172.17.0.1/16", "eth0 10.0.0.1/24"];
    let here = Network::from_lines(&lines);
    assert_eq!(tried(&here, &lines), ["lo 127.0.0.1 -> 127.0.0.1 at 0"]);
    assert_eq!(tried(&here, &[lines[0], lines[1], "eth0 10.0.0.2/24"]), ["eth0 10.0.0.1 -> 10.0.0.2 at 0"]);
    assert_eq!(tried(&filtered(here, "eth0", "").unwrap(), &lines), ["eth0 10.0.0.1 -> 10.0.0.1 at 0"]);
}

/// Up to five devices on a few networks, with aliases, both families, shared subnets and a default route.
fn host(number: u8) -> impl Strategy<Value = Network> {
    let device = (prop::collection::btree_set(0..7u8, 0..4), 0..3usize, prop::bool::weighted(0.1));
    (prop::collection::vec(device, 1..6), any::<bool>()).prop_map(move |(devices, routed)| {
        let line = |(at, (networks, ..)): (usize, &(std::collections::BTreeSet<u8>, _, _))| {
            let address = |network: &u8| match network {
                0..4 => format!(" 10.{network}.0.{number}{at}/24@eth{at}:{network}"),
                4 => format!(" 172.17.{at}.1/16"),
                5 => format!(" fd00::{number}{at}/64"),
                _ => format!(" fe80::{number}{at}/64"),
            };
            format!("eth{at}{}", networks.iter().map(address).collect::<String>())
        };
        let lines: Vec<String> = devices.iter().enumerate().map(line).chain(["lo 127.0.0.1/8".into()]).collect();
        let mut network = Network::from_lines(&lines.iter().map(String::as_str).collect::<Vec<_>>());
        for (device, (_, speed, down)) in network.devices.iter_mut().zip(devices) {
            (device.speed, device.down) = ([0, 1000, 100_000][speed], down.then_some("it is down"));
        }
        if routed {
            network.add_route("0.0.0.0/0", "eth0", Some("10.0.0.254"));
        }
        network
    })
}

fn entries() -> impl Strategy<Value = Vec<&'static str>> {
    prop::sample::subsequence(vec!["eth0", "eth1", "eth2:1", "eth?:2", "10.0.0.0/24", "fd00::/8", "lo"], 0..4)
}

fn shuffle<T>(items: &mut [T], seed: &mut u64) {
    for at in (1..items.len()).rev() {
        *seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
        items.swap(at, (*seed >> 33) as usize % (at + 1));
    }
}

fn shuffled(mut network: Network, seed: &mut u64) -> Network {
    shuffle(&mut network.devices, seed);
    shuffle(&mut network.routes, seed);
    network.devices.iter_mut().for_each(|device| shuffle(&mut device.addresses, seed));
    network
}

proptest! {
    #[test]
    fn no_order_of_devices_addresses_routes_or_entries_changes_the_choice(
        here in host(1), there in host(2), mut include in entries(), mut exclude in entries(), mut seed: u64,
    ) {
        let choose = |here: Network, there: &Network, include: &[&str], exclude: &[&str]| {
            let plan = Plan::new(&filtered(here, &include.join(","), &exclude.join(","))?, &Advert::of(there, 7000), |_| None);
            Some((plan.candidates, plan.rejected.into_iter().map(|(path, _)| path).collect::<Vec<_>>()))
        };
        let first = choose(here.clone(), &there, &include, &exclude);
        shuffle(&mut include, &mut seed);
        shuffle(&mut exclude, &mut seed);
        prop_assert_eq!(choose(shuffled(here, &mut seed), &shuffled(there, &mut seed), &include, &exclude), first);
    }

    #[test]
    fn each_pair_is_allowed_agrees_with_the_routes_and_starts_in_time(
        here in host(1), there in host(2), include in entries(), exclude in entries(),
    ) {
        let Some(here) = filtered(here, &include.join(","), &exclude.join(",")) else { return Ok(()) };
        let advert = Advert::of(&there, 7000);
        let plan = Plan::new(&here, &advert, |_| None);
        for candidate in &plan.candidates {
            let (from, to) = (candidate.local.ip(), candidate.remote.ip());
            prop_assert!(here.usable().any(|(device, address)| device.name == candidate.device && address.ip() == from));
            prop_assert!(here.excluded.iter().all(|range| !range.contains(&to)));
            prop_assert!(candidate.start < Duration::from_secs(2) && from.is_ipv4() == to.is_ipv4());
            if candidate.rail != Rail::LOCAL && !is_link_local(to) {
                prop_assert_eq!(here.route(from, to)[0].device.as_ref(), Some(&candidate.device));
            }
            let same_device = plan.candidates.iter().filter(|other| other.device == candidate.device);
            prop_assert!(same_device.into_iter().all(|other| other.rail.conflicts(candidate.rail)));
        }
        if plan.candidates.iter().all(|candidate| candidate.rail != Rail::LOCAL) && plan.rejected.iter().all(|r| r.0.starts_with("->")) {
            for remote in &advert.addresses {
                let is_tried = plan.candidates.iter().any(|candidate| candidate.remote.ip() == remote.ip);
                let is_explained = plan.rejected.iter().any(|(path, _)| *path == format!("-> {}", remote.ip));
                prop_assert!(is_tried != is_explained);
            }
        }
    }
}
