//! A worker's port addresses, as its address holds them, and which of two workers' ports to connect. No I/O.
//!
//! A hint is: the kind (low half of a byte) and the rail (high half), the datagram queue pair (3 bytes), the beacon's
//! port (2), the LID (2) on InfiniBand, and then 4 or 16 bytes of the GID. Numbers are big-endian.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

/// A worker uses no more ports than this.
pub const MAX_RAILS: usize = 8;

/// How packets find a port. Only addresses of one kind reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    /// InfiniBand within a subnet. The GID field holds the IPv4 address of its beacon, if it has one.
    Lid = 0,
    /// InfiniBand with a global header.
    Gid = 1,
    RoceV2Ipv4 = 2,
    RoceV2Ipv6 = 3,
    RoceV1 = 4,
}

impl Kind {
    pub fn is_infiniband(self) -> bool {
        matches!(self, Self::Lid | Self::Gid)
    }

    fn gid_len(self) -> usize {
        if matches!(self, Self::Lid | Self::RoceV2Ipv4) { 4 } else { 16 }
    }
}

/// One address of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    pub kind: Kind,
    pub lid: u16,
    pub gid: Ipv6Addr,
}

impl Location {
    /// Where a beacon beside it listens.
    pub fn ip(&self) -> Option<IpAddr> {
        let usable = self.kind != Kind::Gid && !self.gid.is_unicast_link_local();
        Some(self.gid.to_canonical()).filter(|ip| usable && !ip.is_unspecified())
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::Lid => write!(f, "LID {}", self.lid),
            Kind::Gid => write!(f, "LID {} GID {}", self.lid, self.gid),
            Kind::RoceV2Ipv4 | Kind::RoceV2Ipv6 => write!(f, "{}", self.gid.to_canonical()),
            Kind::RoceV1 => write!(f, "{} (RoCE v1)", self.gid.to_canonical()),
        }
    }
}

/// A location of this host.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub location: Location,
    /// Its entry in the port's GID table, which means nothing to another host.
    pub index: u8,
    /// How many leading bits of the GID name its subnet.
    pub prefix: u32,
    /// On Ethernet, the index of its network interface.
    pub interface: u32,
}

/// A worker at a location.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortAddress {
    pub location: Location,
    /// The port's number in its context.
    pub rail: usize,
    pub queue_pair: u32,
    /// 0 if it has none.
    pub beacon: u16,
}

impl PortAddress {
    pub const MAX_LEN: usize = 24;

    pub fn encode(&self) -> Vec<u8> {
        let Location { kind, lid, gid } = self.location;
        let mut bytes = self.queue_pair.to_be_bytes().to_vec();
        bytes[0] = kind as u8 | (self.rail as u8) << 4;
        bytes.extend(self.beacon.to_be_bytes());
        bytes.extend(kind.is_infiniband().then(|| lid.to_be_bytes()).into_iter().flatten());
        bytes.extend(&gid.octets()[16 - kind.gid_len()..]);
        bytes
    }

    /// The encoding, with zeros after it.
    pub fn padded(&self) -> [u8; Self::MAX_LEN] {
        let bytes = self.encode();
        std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
    }

    /// Bytes after the port address are ignored.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[first, a, b, c, high, low], rest) = bytes.split_first_chunk()?;
        let kinds = [Kind::Lid, Kind::Gid, Kind::RoceV2Ipv4, Kind::RoceV2Ipv6, Kind::RoceV1];
        let (kind, rail) = (*kinds.get(usize::from(first & 15))?, usize::from(first >> 4));
        let (lid, rest) = if kind.is_infiniband() { rest.split_first_chunk()? } else { (&[0; 2], rest) };
        let mut gid = std::net::Ipv4Addr::UNSPECIFIED.to_ipv6_mapped().octets();
        gid[16 - kind.gid_len()..].copy_from_slice(rest.get(..kind.gid_len())?);
        let location = Location { kind, lid: u16::from_be_bytes(*lid), gid: gid.into() };
        let (queue_pair, beacon) = (u32::from_be_bytes([0, a, b, c]), u16::from_be_bytes([high, low]));
        (rail < MAX_RAILS).then_some(Self { location, rail, queue_pair, beacon })
    }
}

/// A path to try: one of our ports and one of the peer's.
#[derive(Clone, Copy, Debug)]
pub struct Pairing {
    /// Our port's position among the worker's rails.
    pub rail: usize,
    pub origin: Origin,
    pub port_address: PortAddress,
    /// Whether it is among the best that use no port twice. The others are tried if those stay silent.
    pub preferred: bool,
}

/// Every pairing of one kind, best first: within a subnet, then routed, then link-local; then ports of like numbers;
/// and then in the order of `rails`, which gives each of our ports' number and addresses.
pub fn pairings<'a>(
    rails: impl Iterator<Item = (usize, &'a [Origin])>,
    port_addresses: &[PortAddress],
) -> Vec<Pairing> {
    let mut all = Vec::new();
    let offers_lid =
        |rail| port_addresses.iter().any(|theirs| theirs.rail == rail && theirs.location.kind == Kind::Lid);
    for (rail, (number, origins)) in rails.enumerate() {
        let has_lid = origins.iter().any(|origin| origin.location.kind == Kind::Lid);
        for &origin in origins {
            for &port_address in port_addresses {
                let kind = port_address.location.kind;
                if kind == origin.location.kind && !(kind == Kind::Gid && has_lid && offers_lid(port_address.rail)) {
                    all.push((number, Pairing { rail, origin, port_address, preferred: false }));
                }
            }
        }
    }
    all.sort_by_key(|&(number, Pairing { origin, port_address, .. })| {
        let (own, other) = (origin.location, port_address.location);
        let apart = own.kind != Kind::Lid && (own.gid.to_bits() ^ other.gid.to_bits()).leading_zeros() < origin.prefix;
        let link_local = !own.kind.is_infiniband() && [own, other].iter().any(|end| end.gid.is_unicast_link_local());
        // Both sides rank ports of unlike numbers alike, and so choose the same pairs.
        let unlike = (number != port_address.rail).then(|| number.min(port_address.rail));
        (link_local, apart, own.kind, unlike)
    });
    let mut all: Vec<Pairing> = all.into_iter().map(|(_, pairing)| pairing).collect();
    let (mut own, mut other) = ([false; MAX_RAILS], [false; MAX_RAILS]);
    for pairing in &mut all {
        pairing.preferred = !own[pairing.rail] && !other[pairing.port_address.rail];
        own[pairing.rail] |= pairing.preferred;
        other[pairing.port_address.rail] |= pairing.preferred;
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    fn location(text: &str) -> Location {
        match text.parse().unwrap() {
            IpAddr::V4(ip) => Location { kind: Kind::RoceV2Ipv4, lid: 0, gid: ip.to_ipv6_mapped() },
            IpAddr::V6(gid) => Location { kind: Kind::RoceV2Ipv6, lid: 0, gid },
        }
    }

    /// The preferred pairings as (own rail, own GID index, peer's address).
    fn preferred(own: &[&[&str]], peer: &[&[&str]]) -> Vec<(usize, u8, String)> {
        let origin = |(index, text): (u8, &&str)| Origin { location: location(text), index, prefix: 120, interface: 0 };
        let own: Vec<Vec<_>> = own.iter().map(|rail| (0..).zip(*rail).map(origin).collect()).collect();
        let port_addresses = |(rail, texts): (usize, &&[&str])| {
            texts
                .iter()
                .map(|text| PortAddress { location: location(text), rail, queue_pair: 1, beacon: 0 })
                .collect::<Vec<_>>()
        };
        let all = pairings(
            own.iter().map(Vec::as_slice).enumerate(),
            &peer.iter().enumerate().flat_map(port_addresses).collect::<Vec<_>>(),
        );
        let chosen = all.iter().filter(|pairing| pairing.preferred);
        chosen.map(|pairing| (pairing.rail, pairing.origin.index, pairing.port_address.location.to_string())).collect()
    }

    #[test]
    fn a_gid_is_chosen_by_its_subnet_and_not_by_its_index() {
        let own: [&[&str]; 1] = [&["fe80::1", "10.0.1.1", "10.0.2.1"]];
        assert_eq!(preferred(&own, &[&["10.0.3.9", "fe80::2", "10.0.2.9"]]), [(0, 2, "10.0.2.9".into())]);
        assert_eq!(preferred(&own, &[&["fe80::2", "10.0.3.9"]]), [(0, 1, "10.0.3.9".into())]);
        assert_eq!(preferred(&[&["10.0.1.1"]], &[&["fd00::2"]]), []);
    }

    #[test]
    fn rails_pair_by_subnet_and_otherwise_by_position() {
        let own: [&[&str]; 2] = [&["10.0.1.1"], &["10.0.2.1"]];
        let crossed = preferred(&own, &[&["10.0.2.9"], &["10.0.1.9"]]);
        assert_eq!(crossed, [(0, 0, "10.0.1.9".into()), (1, 0, "10.0.2.9".into())]);
        let routed = preferred(&own, &[&["10.0.7.9"], &["10.0.8.9"]]);
        assert_eq!(routed, [(0, 0, "10.0.7.9".into()), (1, 0, "10.0.8.9".into())]);
    }

    #[test]
    fn stored_hints_keep_their_meaning() {
        let gid = |last| format!("fd0000000000000000000000000000{last}");
        for (stored, rail, text) in [
            ("10abcdef0fa000090a010203".into(), 1, "LID 9"),
            (format!("01abcdef0fa00009{}", gid("07")), 0, "LID 9 GID fd00::7"),
            ("72abcdef0fa00a010203".into(), 7, "10.1.2.3"),
            (format!("03abcdef0fa0{}", gid("08")), 0, "fd00::8"),
            (format!("04abcdef0fa0{}", gid("09")), 0, "fd00::9 (RoCE v1)"),
        ] {
            let port_address = PortAddress::decode(&hex::decode(&stored).unwrap()).unwrap();
            assert_eq!((port_address.rail, port_address.queue_pair, port_address.beacon), (rail, 0xab_cdef, 4000));
            assert_eq!([port_address.location.to_string(), hex::encode(port_address.encode())], [text, &stored]);
        }
    }

    #[test]
    fn a_hint_of_each_kind_is_read_back_and_a_cut_one_is_refused() {
        let (v4, v6) = (location("10.1.2.3").gid, location("fd00::7").gid);
        for (kind, lid, gid, len) in
            [(Kind::Lid, 9, v4, 12), (Kind::Gid, 9, v6, 24), (Kind::RoceV2Ipv4, 0, v4, 10), (Kind::RoceV1, 0, v6, 22)]
        {
            let port_address =
                PortAddress { location: Location { kind, lid, gid }, rail: 7, queue_pair: 0xab_cdef, beacon: 4000 };
            let bytes = port_address.encode();
            assert_eq!((bytes.len(), PortAddress::decode(&bytes)), (len, Some(port_address)));
            assert!((0..len).all(|cut| PortAddress::decode(&bytes[..cut]).is_none()));
        }
    }
}
