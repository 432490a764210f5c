//! The transport's settings.

use std::fmt;
use std::time::Duration;

use weftline_core::settings::{self, Setting, Settings};

pub static LIBRARY: Setting<String> = Setting {
    name: "WEFTLINE_UDAPL_LIBRARY",
    default: "libdat2.so.2",
    help: "The DAT 2.0 library to load, by name or by path. Only the environment may set it.",
    parse: |text| Ok(text.into()),
};

/// Loading a library runs its code, which safe Rust must not be able to choose. The environment can do so in any
/// case, through `LD_LIBRARY_PATH`, and changing that is unsafe.
pub fn library(settings: &Settings) -> weftline_core::Result<String> {
    let library = settings.get(&LIBRARY)?;
    if library != Settings::from_environment().get(&LIBRARY)? {
        return Err(
            settings.refuse(&LIBRARY, "it names code to run, so set it in the environment, not with Builder::set")
        );
    }
    Ok(library)
}

pub static ADAPTER: Setting<Vec<String>> = Setting {
    name: "WEFTLINE_UDAPL_ADAPTER",
    default: "",
    help: "Names from the DAT registry, of which the first that opens is used. Unset, all are tried in its order.",
    parse: |text| Ok(settings::list(text).map(String::from).collect()),
};

pub static PORTS: Setting<Ports> = Setting {
    name: "WEFTLINE_UDAPL_PORTS",
    default: "20000-30999",
    help: "The range from which each worker takes an even service port that is free. \
           The scm provider listens on the TCP port 1000 above it.",
    parse: Ports::parse,
};

pub static PEER_TIMEOUT: Setting<Duration> = Setting {
    name: "WEFTLINE_UDAPL_PEER_TIMEOUT",
    default: "10s",
    help: "How long a connected peer's adapter may acknowledge nothing before the peer counts as failed. \
           The adapter of a busy peer does acknowledge.",
    parse: |text| {
        let time = settings::duration(text)?;
        if time < Duration::from_millis(100) { Err("expected at least 100ms".into()) } else { Ok(time) }
    },
};

/// A range of service ports with an even one in it.
#[derive(Clone, Copy)]
pub struct Ports {
    first: u16,
    last: u16,
}

impl Ports {
    /// Leaves room for the port beside it, and for the scm provider's offset.
    const HIGHEST: u16 = u16::MAX - 1000;

    fn parse(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let port = |text: &str| text.trim().parse().ok().filter(|port| (1..=Self::HIGHEST).contains(port));
        let ports = port(first).zip(port(last)).map(|(first, last)| Self { first, last });
        ports.filter(|ports| ports.first.next_multiple_of(2) <= ports.last).ok_or_else(|| {
            format!("expected a range such as 20000-20099, within 1-{}, that has an even port", Self::HIGHEST)
        })
    }

    /// Each even port once, from a place that `seed` picks.
    pub fn candidates(&self, seed: u16) -> impl Iterator<Item = u16> {
        let even = (self.first.next_multiple_of(2)..=self.last).step_by(2);
        let count = even.len();
        even.cycle().skip(usize::from(seed) % count).take(count)
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}-{}", PORTS.name, self.first, self.last)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_gives_each_even_port_once_and_a_bad_one_is_refused() {
        let ports = |text, seed| Ports::parse(text).map(|ports| ports.candidates(seed).collect::<Vec<_>>());
        assert_eq!(ports("3 - 9", 4), Ok(vec![6, 8, 4]));
        assert_eq!(ports("20000", 9), Ok(vec![20000]));
        for bad in ["7", "9-3", "0-4", "2-65000", "2-", "a-b", "2-4-6"] {
            assert!(ports(bad, 0).is_err(), "{bad}");
        }
    }
}
