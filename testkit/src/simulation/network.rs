//! Hosts, links and wires in virtual time, with no worker in sight.
//!
//! A wire holds on to what it cannot deliver while a link is down, as a reliable connection does, and breaks if that
//! lasts. The times are those of the real transports.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use fastrand::Rng;
use weftline::Address;
use weftline_core::memory::{Access, Region};

const STALL: Duration = Duration::from_millis(1400);
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(14);

/// What a transport is modelled on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Verbs: short frames, reads and writes by the device, and a path that is soon given up.
    Device = 0,
    /// TCP: lent bodies, reports of stalls, and a long silence that counts as death.
    Socket = 1,
}

impl Kind {
    fn patience(self) -> Duration {
        Duration::from_millis([3800, 30_000][self as usize])
    }
}

/// A port of each host, which reaches the same port of the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    pub kind: Kind,
    pub rail: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fate {
    #[default]
    Alive,
    /// Its kernel closes its connections and refuses calls.
    Killed,
    /// Nothing is heard of it again.
    Vanished,
}

#[derive(Default)]
pub struct Host {
    pub fate: Fate,
    pub address: Option<Address>,
    down: Vec<Link>,
    /// The wires that end here and that its port has not opened yet.
    pub unopened: Vec<usize>,
}

/// One end of a wire.
#[derive(Default)]
pub struct End {
    pub host: usize,
    /// Frames on their way here, each with its time, and those that have come.
    pub flying: VecDeque<(Duration, Vec<u8>)>,
    pub arrived: VecDeque<Vec<u8>>,
    /// The bytes of both.
    pub bytes: usize,
    pub closed: bool,
    /// Whether the news has come that the other end has closed.
    pub hung_up: bool,
}

pub struct Wire {
    pub link: Link,
    pub ends: [End; 2],
    pub latency: Duration,
    pub down_since: Option<Duration>,
    /// It was down for too long, and carries nothing more.
    pub broken: bool,
}

/// One port's wish for lanes to a host.
pub struct Call {
    pub kind: Kind,
    pub from: usize,
    pub to: usize,
    pub deadline: Duration,
}

pub struct World {
    pub random: Rng,
    start: Instant,
    pub now: Duration,
    pub rails: [usize; 2],
    pub hosts: Vec<Host>,
    pub wires: Vec<Wire>,
    /// The wires that some end has not closed.
    pub live: Vec<usize>,
    pub calls: Vec<Call>,
    /// Registered memory, by its key.
    pub regions: HashMap<u64, (Region, Access)>,
    pub keys: u64,
}

impl World {
    pub fn new(hosts: usize, rails: [usize; 2], random: Rng) -> Self {
        Self {
            random,
            start: Instant::now(),
            now: Duration::ZERO,
            rails,
            hosts: (0..hosts).map(|_| Host::default()).collect(),
            wires: Vec::new(),
            live: Vec::new(),
            calls: Vec::new(),
            regions: HashMap::new(),
            keys: 0,
        }
    }

    pub fn instant(&self) -> Instant {
        self.start + self.now
    }

    pub fn host_at(&self, id: weftline_core::WorkerId) -> Option<usize> {
        self.hosts.iter().position(|host| host.address.as_ref().is_some_and(|address| address.id() == id))
    }

    pub fn links(&self, kind: Kind) -> impl Iterator<Item = Link> + use<> {
        (0..self.rails[kind as usize]).map(move |rail| Link { kind, rail })
    }

    pub fn is_up(&self, link: Link, hosts: [usize; 2]) -> bool {
        hosts.map(|host| &self.hosts[host]).iter().all(|host| host.fate != Fate::Vanished && !host.down.contains(&link))
    }

    /// Returns whether the host's link is up now.
    pub fn toggle(&mut self, host: usize, link: Link) -> bool {
        let down = &mut self.hosts[host].down;
        let was_down = down.contains(&link);
        if was_down {
            down.retain(|&other| other != link)
        } else {
            down.push(link)
        }
        self.advance(Duration::ZERO);
        was_down
    }

    pub fn heal(&mut self) {
        self.hosts.iter_mut().for_each(|host| host.down.clear());
    }

    pub fn end(&mut self, host: usize, fate: Fate) {
        if self.hosts[host].fate == Fate::Alive {
            self.hosts[host].fate = fate;
            self.calls.retain(|call| call.from != host);
            let ends = self.wires.iter_mut().flat_map(|wire| &mut wire.ends);
            ends.filter(|end| end.host == host).for_each(|end| end.closed = true);
        }
    }

    /// Moves the clock on, and with it whatever the hosts' kernels and devices do by themselves.
    pub fn advance(&mut self, time: Duration) -> Duration {
        let before = self.now;
        self.now += time;
        self.live.retain(|&wire| self.wires[wire].ends.iter().any(|end| !end.closed));
        for &at in &self.live {
            let up = self.is_up(self.wires[at].link, self.wires[at].hosts());
            let wire = &mut self.wires[at];
            wire.down_since = if up && !wire.broken { None } else { wire.down_since.or(Some(before)) };
            wire.broken |= wire.down_since.is_some_and(|since| self.now - since > wire.link.kind.patience());
            for side in (0..2).filter(|_| wire.down_since.is_none()) {
                let (closed, end) = (wire.ends[1 - side].closed, &mut wire.ends[side]);
                let due = end.flying.partition_point(|(due, _)| *due <= self.now);
                end.arrived.extend(end.flying.drain(..due).map(|(_, frame)| frame));
                end.hung_up = closed && end.flying.is_empty();
            }
        }
        self.now
    }

    /// Whether `host` has a wire on this link to `peer`, which it has not closed.
    pub fn holds(&self, host: usize, peer: usize, link: Link) -> bool {
        self.live.iter().map(|&wire| &self.wires[wire]).filter(|wire| wire.link == link).any(|wire| {
            (0..2)
                .any(|side| (wire.ends[side].host, wire.ends[1 - side].host) == (host, peer) && !wire.ends[side].closed)
        })
    }

    /// Lays a wire for each call to `host` on each link that is up, and on which neither side has one.
    pub fn answer(&mut self, host: usize, kind: Kind) {
        for at in 0..self.calls.len() {
            let (from, wanted) = (self.calls[at].from, (self.calls[at].to, self.calls[at].kind) == (host, kind));
            for link in self.links(kind).filter(|_| wanted) {
                if self.is_up(link, [from, host]) && !self.holds(host, from, link) && !self.holds(from, host, link) {
                    let latency = Duration::from_micros(1 << self.random.u32(..13));
                    let ends = [from, host].map(|host| End { host, ..End::default() });
                    [from, host].into_iter().for_each(|host| self.hosts[host].unopened.push(self.wires.len()));
                    self.live.push(self.wires.len());
                    self.wires.push(Wire { link, ends, latency, down_since: None, broken: false });
                }
            }
        }
    }
}

impl Wire {
    pub fn hosts(&self) -> [usize; 2] {
        [self.ends[0].host, self.ends[1].host]
    }

    /// Whether `side` has been sending in vain for long enough to know it.
    pub fn is_stalled(&self, side: usize, now: Duration) -> bool {
        let oldest = self.ends[1 - side].flying.front().map(|(due, _)| *due);
        self.down_since.zip(oldest).is_some_and(|(since, due)| now > since.max(due) + STALL)
    }
}
