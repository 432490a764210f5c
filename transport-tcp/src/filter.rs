//! The include and exclude lists. A filter selects addresses, never just devices, and exclusion wins.

use std::net::IpAddr;

use ipnet::IpNet;
use weftline_core::Result;
use weftline_core::settings::{self, Setting, Settings};
use wildmatch::WildMatch;

use crate::network::{Assigned, Network};

/// Both are kept as text here, and parsed where an error can list the interfaces.
pub static INCLUDE: Setting<String> = Setting {
    name: "WEFTLINE_TCP_IF_INCLUDE",
    default: "",
    help: "Use only the addresses that fit this list of device names, alias labels, globs, addresses and CIDR \
           ranges, such as ib*,10.1.0.0/16. Unset, every address may be used.",
    parse: |text| Ok(text.into()),
};

pub static EXCLUDE: Setting<String> = Setting {
    name: "WEFTLINE_TCP_IF_EXCLUDE",
    default: "",
    help: "Never advertise, bind or dial the addresses that fit this list, which is written like the include \
           list and wins over it.",
    parse: |text| Ok(text.into()),
};

enum Entry {
    Name(WildMatch),
    Range(IpNet),
}

impl Entry {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let (address, length) = text.split_once('/').map_or((text, None), |(address, length)| (address, Some(length)));
        let address = address.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(address);
        match (address.parse::<IpAddr>(), length) {
            (Ok(ip), None) => Ok(Self::Range(ip.into())),
            (Ok(ip), Some(length)) => {
                let by_mask = || IpNet::with_netmask(ip, length.parse().ok()?).ok();
                let range = length.parse().ok().and_then(|length| IpNet::new(ip, length).ok()).or_else(by_mask);
                range.map(Self::Range).ok_or("has no valid prefix length after its /")
            }
            (Err(_), Some(_)) => Err("has no valid address before its /"),
            _ if text.contains("::")
                || (text.contains('.') && text.chars().all(|c| c.is_ascii_digit() || ".*?".contains(c))) =>
            {
                Err("is not a valid address; write a range as 10.1.0.0/16")
            }
            _ if text.contains(['[', ']', '^', '!', ';', '=', '%', '"', '\'']) => {
                Err("is not a name, an address or a range; a glob may hold * and ?")
            }
            _ => Ok(Self::Name(WildMatch::new(text))),
        }
    }

    fn fits(&self, device: &str, address: &Assigned) -> bool {
        match self {
            Self::Name(name) => name.matches(device) || name.matches(&address.label),
            Self::Range(range) => range.contains(&address.ip()),
        }
    }
}

/// Marks the addresses of `network` that the lists rule out, and the ranges that may not be dialled.
pub fn apply(settings: &Settings, network: &mut Network) -> Result<()> {
    let inventory = network.inventory();
    let refuse = |setting, why: &str| settings.refuse(setting, format!("{why}. The interfaces here are {inventory}"));
    let parse = |setting: &'static Setting<String>| -> Result<Vec<(String, Entry)>> {
        let entry = |text: &str| match Entry::parse(text) {
            Ok(entry) => Ok((text.to_owned(), entry)),
            Err(why) => Err(refuse(setting, &format!("the entry {text:?} {why}"))),
        };
        settings::list(&settings.get(setting)?).map(entry).collect()
    };
    let (include, exclude) = (parse(&INCLUDE)?, parse(&EXCLUDE)?);
    let had_any = network.usable().next().is_some();
    if !include.is_empty() {
        rule_out(network, |device, address| {
            let included = include.iter().any(|(_, entry)| entry.fits(device, address));
            (!included).then(|| format!("{} leaves it out", INCLUDE.name))
        });
        if network.usable().next().is_none() {
            return Err(refuse(&INCLUDE, "no entry fits an address of an interface that is up"));
        }
    }
    rule_out(network, |device, address| {
        let (text, _) = exclude.iter().find(|(_, entry)| entry.fits(device, address))?;
        Some(format!("{} has {text}", EXCLUDE.name))
    });
    if had_any && network.usable().next().is_none() {
        let why = if include.is_empty() {
            "it leaves no address".into()
        } else {
            format!("it leaves no address of those in {}", INCLUDE.name)
        };
        return Err(refuse(&EXCLUDE, &why));
    }
    let ranges =
        exclude.iter().filter_map(|(_, entry)| if let Entry::Range(range) = entry { Some(*range) } else { None });
    network.excluded = ranges.collect();
    network.filtered = !include.is_empty() || !exclude.is_empty();
    Ok(())
}

fn rule_out(network: &mut Network, reason: impl Fn(&str, &Assigned) -> Option<String>) {
    for device in &mut network.devices {
        for address in device.addresses.iter_mut().filter(|address| address.ruled_out.is_none()) {
            address.ruled_out = reason(&device.name, address);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn left(include: &str, exclude: &str) -> Result<String, String> {
        let lines = [
            "lo 127.0.0.1/8",
            "eth0 10.0.0.1/24 10.1.0.1/24@eth0:0 fd00::1/64",
            "eth01 10.2.0.1/24",
            "ib0.8001 10.3.0.1/16",
        ];
        let (mut network, mut settings) = (Network::from_lines(&lines), Settings::default());
        settings.set(INCLUDE.name, include);
        settings.set(EXCLUDE.name, exclude);
        apply(&settings, &mut network).map_err(|error| error.to_string())?;
        Ok(network.usable().map(|(_, address)| address.ip().to_string()).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn entries_are_read_as_people_type_them() {
        for (include, exclude, expected) in [
            ("eth0", "", "10.0.0.1 10.1.0.1 fd00::1"),
            ("eth0:0", "", "10.1.0.1"),
            (" ib9 , eth0?,", "", "10.2.0.1"),
            ("ib0.8001 lo", "", "127.0.0.1 10.3.0.1"),
            ("10.1.0.77/24,[fd00::5]/64", "", "10.1.0.1 fd00::1"),
            ("10.3.9.9/255.255.0.0", "", "10.3.0.1"),
            ("eth*", "eth0:0, fd00::1", "10.0.0.1 10.2.0.1"),
            ("", "10.0.0.0/8,lo,docker0", "fd00::1"),
        ] {
            assert_eq!(left(include, exclude).as_deref(), Ok(expected), "{include:?} without {exclude:?}");
        }
    }

    #[test]
    fn a_refusal_names_the_setting_the_entry_and_the_interfaces() {
        for entry in ["eth", "10.0.0.0/33", "10.0.0/24", "10.0.0.256", "10.0.*", "fd00:::1", "eth[0-1]", "^lo"] {
            let error = left(entry, "").unwrap_err();
            assert!([INCLUDE.name, entry, "10.1.0.1/24 as eth0:0"].iter().all(|word| error.contains(word)), "{error}");
        }
        assert!(left("", "10.0.0.256").unwrap_err().starts_with(EXCLUDE.name));
        assert!(left("eth0", "eth*").unwrap_err().starts_with(EXCLUDE.name));
    }
}
