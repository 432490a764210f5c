//! Which pairs of addresses to try, in what order and when: a pure function of the two hosts' descriptions.
//!
//! A pair is chosen as a pair, and only if the routes send its packets out of the device that holds its
//! local half. Pairs that share no device start together; one that would take a device from a better pair
//! gives that one a head start. Our reading of the routes is not the whole truth, so the pair that the kernel would
//! choose by itself is the last resort.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use crate::advert::{Advert, Advertised, LOCAL_RAIL, LOOPBACKS, Offered, offered};
use crate::filter::{EXCLUDE, INCLUDE};
use crate::network::{Class, Network, Route, is_link_local};

const HEAD_START: Duration = Duration::from_millis(150);
/// All the head starts of one plan together are at most this.
const LONGEST_QUEUE: Duration = Duration::from_millis(1200);
/// Last resorts wait this long for the others.
const LAST_RESORT: Duration = Duration::from_millis(300);
/// This many pairs start at once, and the rest within `SPREAD`.
const BURST: usize = 8;
const SPREAD: Duration = Duration::from_millis(300);
/// Link-local addresses say nothing about which devices share a link, so their pairs are many.
const MAX_LINK_LOCAL: usize = 256;

/// The devices at the two ends of a path. Two paths that share either are never both lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rail {
    pub local: u8,
    pub remote: u8,
}

impl Rail {
    /// A path within this host, which rules out every other.
    pub const LOCAL: Self = Self { local: LOCAL_RAIL, remote: LOCAL_RAIL };

    pub fn conflicts(self, other: Self) -> bool {
        self.local == other.local || self.remote == other.remote || self == Self::LOCAL || other == Self::LOCAL
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    pub device: String,
    /// What the socket is bound to.
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub rail: Rail,
    /// The slower end's megabits a second, or 0.
    pub speed: u32,
    /// It is given up as soon as any other has become a lane.
    pub last_resort: bool,
    pub start: Duration,
}

impl Candidate {
    /// Whether the two are the same pair of addresses, whatever plan ranked them.
    pub fn has_same_ends(&self, other: &Self) -> bool {
        self.local == other.local && self.remote == other.remote
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&describe(&self.device, self.local.ip(), self.remote.ip()))
    }
}

pub fn describe(device: &str, local: IpAddr, remote: IpAddr) -> String {
    format!("{device} {local} -> {remote}")
}

/// The slower of two speeds, of which 0 is unknown.
pub fn slower(a: u32, b: u32) -> u32 {
    if a == 0 || b == 0 { a.max(b) } else { a.min(b) }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Best first.
    pub candidates: Vec<Candidate>,
    /// Paths that are not tried, each with the reason.
    pub rejected: Vec<(String, String)>,
}

/// Lower is better.
type Rank = (bool, bool, Class, Reverse<u32>, bool, bool, u8, u8, IpAddr, IpAddr);

impl Plan {
    /// `kernels_source` gives the local address from which the kernel would send to a remote one.
    pub fn new(network: &Network, peer: &Advert, kernels_source: impl Fn(SocketAddr) -> Option<IpAddr>) -> Self {
        let is_ours = |ip: IpAddr| network.addresses().any(|(_, address)| address.ip() == ip);
        let mut plan = Self::default();
        let mut remotes = peer.addresses.clone();
        remotes.sort_by_key(|remote| (remote.ip, remote.rail));
        // The few addresses of a short name may all be ones that every host has, such as a bridge's.
        let elsewhere = peer.partial && network.id != 0 && peer.id != 0 && network.id != peer.id;
        if remotes.iter().all(|remote| is_ours(remote.ip)) && !elsewhere {
            plan.add_local(network, peer, &remotes, false);
        } else {
            let locals = offered(network);
            let (mut ranked, mut by_kernel) = (Vec::new(), Vec::new());
            for remote in &remotes {
                let to = socket_address(remote.ip, peer.port, 0);
                let found = check_allowed(network, remote.ip, is_ours(remote.ip)).and_then(|()| {
                    let source = if is_link_local(remote.ip) { None } else { kernels_source(to) };
                    let local = locals.iter().find(|local| Some(local.address.ip()) == source);
                    by_kernel.extend(local.map(|local| candidate(local, remote, peer.port)));
                    pairs(network, &locals, remote, peer.port).or_else(|why| local.map(|_| Vec::new()).ok_or(why))
                });
                match found {
                    Ok(pairs) => ranked.extend(pairs),
                    Err(why) => plan.rejected.push((format!("-> {}", remote.ip), why)),
                }
            }
            ranked.sort_by_key(|(rank, _)| *rank);
            plan.candidates = ranked.into_iter().map(|(_, candidate)| candidate).collect();
            plan.add_kernels_choices(by_kernel);
            plan.trim_link_local();
            // The peer is here after all if this host's addresses have changed since one of us looked.
            if network.id != 0 && network.id == peer.id {
                plan.add_local(network, peer, &remotes, !plan.candidates.is_empty());
            }
            if peer.partial {
                let why = format!("they do not fit its 64-byte name; name the network to use in {}", INCLUDE.name);
                plan.rejected.insert(0, ("the peer's other addresses".into(), why));
            }
        }
        plan.schedule();
        plan
    }

    /// Adds the paths to a peer on this host: loopback, or failing that an address that both may use.
    fn add_local(&mut self, network: &Network, peer: &Advert, remotes: &[Advertised], last_resort: bool) {
        let loopbacks = LOOPBACKS.into_iter().zip(peer.loopbacks).filter_map(|(ip, listens)| listens.then_some(ip));
        let usable =
            |ip| network.usable().filter(|(_, address)| address.ip() == ip).min_by_key(|(device, _)| &device.name);
        let mut ours = loopbacks.chain(remotes.iter().map(|remote| remote.ip)).filter_map(usable);
        let Some((device, address)) = ours.next() else {
            let why = "the peer offers only addresses that this host has too, and the filters rule out all of them";
            return self.rejected.push(("within this host".into(), why.into()));
        };
        let end = |port| socket_address(address.ip(), port, device.scope);
        let (device, rail, start) = (device.name.clone(), Rail::LOCAL, Duration::ZERO);
        self.candidates.push(Candidate {
            device,
            local: end(0),
            remote: end(peer.port),
            rail,
            speed: 0,
            last_resort,
            start,
        });
    }

    /// Adds them after the other routable pairs. They wait for those, if there are any.
    fn add_kernels_choices(&mut self, mut choices: Vec<Candidate>) {
        let routable = self.candidates.partition_point(|candidate| !is_link_local(candidate.remote.ip()));
        choices.retain(|choice| !self.candidates.iter().any(|other| other.has_same_ends(choice)));
        let choices = choices.into_iter().map(|choice| Candidate { last_resort: routable > 0, ..choice });
        self.candidates.splice(routable..routable, choices);
    }

    fn trim_link_local(&mut self) {
        let routable = self.candidates.iter().take_while(|candidate| !is_link_local(candidate.remote.ip())).count();
        // Beside routable pairs they seldom matter, so fewer are worth their sockets.
        let kept = routable + if routable == 0 { MAX_LINK_LOCAL } else { MAX_LINK_LOCAL / 8 };
        if let Some(excess @ 1..) = self.candidates.len().checked_sub(kept) {
            let why = "there are too many to try; name the devices in WEFTLINE_TCP_IF_INCLUDE";
            self.rejected.push((format!("{excess} more link-local pairs"), why.into()));
            self.candidates.truncate(kept);
        }
        self.candidates[routable..].iter_mut().for_each(|candidate| candidate.last_resort = routable > 0);
    }

    fn schedule(&mut self) {
        let all = &self.candidates;
        let rivals = |at: usize| {
            all[..at]
                .iter()
                .filter(|better| better.rail.conflicts(all[at].rail) && better.last_resort == all[at].last_resort)
                .count() as u32
        };
        let rivals: Vec<u32> = (0..all.len()).map(rivals).collect();
        let step = HEAD_START.min(LONGEST_QUEUE / rivals.iter().copied().max().unwrap_or(0).max(1));
        let count = all.len() as u32;
        for ((at, candidate), rivals) in self.candidates.iter_mut().enumerate().zip(rivals) {
            let paced = SPREAD * (at + 1).saturating_sub(BURST) as u32 / count;
            candidate.start = step * rivals + paced + if candidate.last_resort { LAST_RESORT } else { Duration::ZERO };
        }
    }

    /// Whether the peer can only be on this host.
    pub fn is_local(&self) -> bool {
        matches!(&self.candidates[..], [only] if only.rail == Rail::LOCAL)
    }

    /// Whether two of its paths could be lanes at once.
    pub fn has_several_rails(&self) -> bool {
        let rails =
            || self.candidates.iter().filter(|candidate| !candidate.last_resort).map(|candidate| candidate.rail);
        rails().any(|a| rails().any(|b| !a.conflicts(b)))
    }
}

pub fn socket_address(ip: IpAddr, port: u16, scope: u32) -> SocketAddr {
    match ip {
        IpAddr::V6(v6) if is_link_local(ip) => SocketAddrV6::new(v6, port, 0, scope).into(),
        _ => SocketAddr::new(ip, port),
    }
}

fn candidate(local: &Offered<'_>, remote: &Advertised, port: u16) -> Candidate {
    Candidate {
        device: local.device.name.clone(),
        local: socket_address(local.address.ip(), 0, local.device.scope),
        remote: socket_address(remote.ip, port, local.device.scope),
        rail: Rail { local: local.rail, remote: remote.rail },
        speed: slower(local.device.speed, remote.speed),
        last_resort: false,
        start: Duration::ZERO,
    }
}

/// Says why a peer's address may not be dialled from anywhere, if it may not.
fn check_allowed(network: &Network, to: IpAddr, is_ours: bool) -> Result<(), String> {
    let link_local = is_link_local(to);
    if is_ours || to.is_loopback() || to.is_unspecified() || to.is_multicast() {
        return Err("this host has the same address".into());
    }
    if let Some(range) = network.excluded.iter().find(|range| range.contains(&to)) {
        return Err(format!("{} has {range}", EXCLUDE.name));
    }
    let neighbours = || network.addresses().filter(|(_, address)| address.net.contains(&to) && !link_local);
    let reasons =
        neighbours().filter_map(|(device, address)| Some((&device.name, address.ip(), address.ruled_out.as_ref()?)));
    if let Some((device, ip, why)) =
        reasons.min().filter(|_| neighbours().all(|(_, address)| address.ruled_out.is_some()))
    {
        return Err(format!("it is in the subnet of {ip} on {device}, and {why}"));
    }
    Ok(())
}

/// The best pair with `remote` for each local device that can reach it, or why there is none.
fn pairs(
    network: &Network,
    locals: &[Offered<'_>],
    remote: &Advertised,
    port: u16,
) -> Result<Vec<(Rank, Candidate)>, String> {
    let (to, link_local) = (remote.ip, is_link_local(remote.ip));
    let by_source = network.rules.iter().any(|rule| rule.from.prefix_len() > 0);
    let any_source = if to.is_ipv4() { LOOPBACKS[0] } else { LOOPBACKS[1] };
    let common = if link_local { Vec::new() } else { network.route(any_source, to) };
    let mut found: Vec<(Rank, Candidate)> = Vec::new();
    let mut sources: Vec<_> = locals.iter().filter(|local| local.address.ip().is_ipv4() == to.is_ipv4()).collect();
    sources.retain(|local| is_link_local(local.address.ip()) == link_local);
    let mut options = Vec::new();
    for local in sources {
        let from = local.address.ip();
        let routes = if by_source && !link_local { network.route(from, to) } else { common.clone() };
        // An address on a loopback or dummy device has no link of its own, and the route names it instead.
        let leaves_here = |route: &&Route| {
            route.device.as_ref() == Some(&local.device.name) || (route.device.is_some() && route.source == Some(from))
        };
        let route = routes.into_iter().filter(leaves_here).min_by_key(|route| route.gateway);
        if route.is_some() || link_local {
            let gateway = route.and_then(|route| route.gateway);
            let same_subnet = local.address.net.contains(&gateway.unwrap_or(to));
            let preferred = route.is_some_and(|route| route.source == Some(from));
            options.push((
                (local.rail, !local.address.net.contains(&to), !preferred, !same_subnet, from),
                local,
                gateway.is_some(),
            ));
        }
    }
    options.sort_by_key(|option| option.0);
    options.dedup_by_key(|option| option.1.rail);
    for ((.., foreign, from), local, routed) in options {
        let (device, speed) = (local.device, slower(local.device.speed, remote.speed));
        let rank = (
            link_local,
            routed,
            device.class,
            Reverse(speed),
            foreign,
            to.is_ipv6(),
            local.rail.max(remote.rail),
            local.rail,
            from,
            to,
        );
        found.push((rank, candidate(local, remote, port)));
    }
    if found.is_empty() { Err(why_no_pair(network, &common, link_local)) } else { Ok(found) }
}

fn why_no_pair(network: &Network, routes: &[&Route], link_local: bool) -> String {
    let name = routes.iter().filter_map(|route| route.device.as_ref()).min();
    match network.devices.iter().find(|device| Some(&device.name) == name) {
        None if link_local => "no link-local address may be used here".into(),
        None => "there is no route to it".into(),
        Some(device) => {
            let why = device.down.unwrap_or("it has no address of that family that may be used");
            format!("its route leads through {}, and {why}", device.name)
        }
    }
}

#[cfg(test)]
mod tests;
