//! Hosts, links and wires in virtual time, with no worker in sight.
//!
//! A wire holds on to what it cannot deliver while a link is down, as a reliable connection does, and breaks if that
//! lasts. Its two ends open, stall and give up at times of their own. The times are those of the real transports.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use fastrand::Rng;
use weftline::Address;
use weftline_core::memory::{Access, Region};

use super::Tally;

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
    /// How long a wire may be down before one of its ends gives up.
    pub fn timeout(self) -> Duration {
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
    /// Its kernel closes its connections and refuses dials.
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
    /// Its own dials on this transport fail at once, as for want of descriptors. Dials to it still work.
    pub cannot_dial: Option<Kind>,
    /// For each peer, the transport of the first lane that opened here.
    first_lanes: Vec<Option<Kind>>,
    /// For each peer, the first link that was reported stalled here in the present outage.
    first_stalls: Vec<Option<Link>>,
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
    /// Whether it was closed with a reset.
    pub resets: bool,
    /// Whether the news has come that the other end has closed.
    pub hung_up: bool,
    /// When this end's part of the handshake is done.
    pub opens_at: Duration,
    /// How long this end sends in vain before it reports a stall.
    stalls_after: Duration,
    /// Whether this end has been sending in vain for that long.
    pub stalled: bool,
    /// After the link's return, nothing arrives here before the other end's next retransmission, at this time.
    resumes_at: Duration,
    /// How long after the wire broke this end finds out. It is zero for the end that gives up first.
    gives_up_after: Duration,
    /// Whether this end's retries have run out, or its limit on silence. The other end is not told.
    pub gave_up: bool,
}

pub struct Wire {
    pub link: Link,
    pub ends: [End; 2],
    pub latency: Duration,
    pub down_since: Option<Duration>,
    /// When it had been down for too long. It carries nothing after that.
    pub broken_at: Option<Duration>,
}

/// One port's dial to a host.
pub struct Dial {
    pub kind: Kind,
    pub from: usize,
    pub to: usize,
    /// It moves on for as long as a link reaches the host, since a busy peer is waited for.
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
    live: Vec<usize>,
    /// All wires between each two hosts, of which the lower comes first.
    between: HashMap<[usize; 2], Vec<usize>>,
    pub dials: Vec<Dial>,
    /// Registered memory, by its key.
    pub regions: HashMap<u64, (Region, Access)>,
    pub keys: u64,
    /// The frames that all hosts have sent.
    pub frames: usize,
    /// A new wire's latency is a power of two of microseconds, with an exponent below this.
    pub latency_bits: u32,
    /// The chance that a datagram is lost, that it is duplicated, and that it overtakes others. With 0, no rail carries
    /// datagrams.
    pub mishap_percent: u8,
    /// Whether every link is down.
    outage: bool,
    /// The network's part of the schedule's tally.
    pub tally: Tally,
    pub tracing: bool,
}

impl World {
    pub fn new(hosts: usize, rails: [usize; 2], random: Rng) -> Self {
        let host = |_| Host { first_lanes: vec![None; hosts], first_stalls: vec![None; hosts], ..Host::default() };
        Self {
            random,
            start: Instant::now(),
            now: Duration::ZERO,
            rails,
            hosts: (0..hosts).map(host).collect(),
            wires: Vec::new(),
            live: Vec::new(),
            between: HashMap::new(),
            dials: Vec::new(),
            regions: HashMap::new(),
            keys: 0,
            frames: 0,
            latency_bits: 13,
            mishap_percent: 0,
            outage: false,
            tally: Tally::default(),
            tracing: false,
        }
    }

    /// Prints what the port of `host` has seen or done, if the schedule is traced.
    pub fn trace(&self, host: usize, line: std::fmt::Arguments<'_>) {
        if self.tracing {
            println!("{:12.6} {host}: its port {line}", self.now.as_secs_f64());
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

    pub fn carries_datagrams(&self, link: Link) -> bool {
        self.mishap_percent > 0 && link == Link { kind: Kind::Device, rail: 0 }
    }

    pub fn is_up(&self, link: Link, hosts: [usize; 2]) -> bool {
        let is_up = |host: &Host| host.fate != Fate::Vanished && !host.down.contains(&link);
        !self.outage && hosts.iter().all(|&host| is_up(&self.hosts[host]))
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
        for host in &mut self.hosts {
            host.down.clear();
            host.cannot_dial = None;
        }
    }

    /// Takes every link down.
    pub fn begin_outage(&mut self) {
        self.advance(Duration::ZERO);
        self.outage = true;
        for host in &mut self.hosts {
            host.first_stalls.fill(None);
        }
        self.advance(Duration::ZERO);
    }

    pub fn end_outage(&mut self) {
        self.outage = false;
        self.tally.dials_in_outages += self.dials.len() as u64;
        self.advance(Duration::ZERO);
    }

    /// Notes that `host` has opened a lane to `peer`.
    pub fn note_opening(&mut self, host: usize, peer: usize, kind: Kind) {
        if self.hosts[host].first_lanes[peer].is_none() {
            self.hosts[host].first_lanes[peer] = Some(kind);
            self.tally.crossed_dials += u64::from(self.hosts[peer].first_lanes[host].is_some_and(|far| far != kind));
        }
    }

    /// Notes that the port of `host` reports a lane to `peer` as stalled.
    pub fn note_stall(&mut self, host: usize, peer: usize, link: Link) {
        if self.outage && self.hosts[host].first_stalls[peer].is_none() {
            self.hosts[host].first_stalls[peer] = Some(link);
            self.tally.crossed_stalls += u64::from(self.hosts[peer].first_stalls[host].is_some_and(|far| far != link));
        }
    }

    pub fn end(&mut self, host: usize, fate: Fate) {
        if self.hosts[host].fate == Fate::Alive {
            self.hosts[host].fate = fate;
            self.dials.retain(|dial| dial.from != host);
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
            self.wires[at].advance(up, before, self.now, &mut self.random);
        }
        for at in 0..self.dials.len() {
            if self.reaches(&self.dials[at]) {
                self.dials[at].deadline = self.now + CONNECT_TIMEOUT;
            }
        }
        self.now
    }

    /// The wires on this link between `host` and `peer` that `host` has not closed, each with its place in `wires`.
    fn held(&self, host: usize, peer: usize, link: Link) -> impl Iterator<Item = (usize, &Wire)> {
        let wires = self.between.get(&[host.min(peer), host.max(peer)]).into_iter().flatten();
        wires.map(|&at| (at, &self.wires[at])).filter(move |(_, wire)| {
            let is_held = |side: usize| {
                [wire.ends[side].host, wire.ends[1 - side].host] == [host, peer] && !wire.ends[side].closed
            };
            wire.link == link && (0..2).any(is_held)
        })
    }

    /// Whether a link on which the dialler has no open lane reaches the other host.
    pub fn reaches(&self, dial: &Dial) -> bool {
        let unopened = &self.hosts[dial.from].unopened;
        self.links(dial.kind).any(|link| {
            self.is_up(link, [dial.from, dial.to])
                && self.held(dial.from, dial.to, link).all(|(at, _)| unopened.contains(&at))
        })
    }

    /// Lays a wire for each dial to `host` on each link that is up and free. Returns whether it laid any.
    ///
    /// A broken wire that `host` has yet to give up is not in the way, so a rail's next lane may open before its last
    /// is lost.
    pub fn answer(&mut self, host: usize, kind: Kind) -> bool {
        let laid = self.wires.len();
        for at in 0..self.dials.len() {
            let Dial { from, to, kind: dialled, .. } = self.dials[at];
            if (to, dialled) != (host, kind) || self.hosts[from].cannot_dial == Some(kind) {
                continue;
            }
            for link in self.links(kind) {
                if self.is_up(link, [from, host])
                    && self.held(from, host, link).next().is_none()
                    && self.held(host, from, link).all(|(_, wire)| wire.broken_at.is_some())
                {
                    self.lay(link, [from, host]);
                }
            }
        }
        self.wires.len() > laid
    }

    /// Lays a wire beside the datagram lane between two hosts, on a rail that is up and free, if there is one.
    pub fn promote(&mut self, hosts: [usize; 2]) {
        let is_free = |link: Link| {
            self.held(hosts[0], hosts[1], link).chain(self.held(hosts[1], hosts[0], link)).next().is_none()
        };
        let link = self.links(Kind::Device).skip(1).find(|&link| self.is_up(link, hosts) && is_free(link));
        if let Some(link) = link.filter(|_| self.hosts[hosts[1]].fate == Fate::Alive) {
            self.tally.promotions += 1;
            self.lay(link, hosts);
        }
    }

    fn lay(&mut self, link: Link, hosts: [usize; 2]) {
        let random = &mut self.random;
        let latency = Duration::from_micros(1 << random.u32(..self.latency_bits));
        let mut ends = hosts.map(|host| End {
            host,
            opens_at: self.now + Duration::from_micros((1 << random.u32(..14)) - 1),
            stalls_after: Duration::from_millis(random.u64(1000..2200)),
            ..End::default()
        });
        ends[random.usize(..2)].gives_up_after = Duration::from_millis(random.u64(..5000));
        for host in hosts {
            self.hosts[host].unopened.push(self.wires.len());
        }
        self.live.push(self.wires.len());
        self.between.entry([hosts[0].min(hosts[1]), hosts[0].max(hosts[1])]).or_default().push(self.wires.len());
        self.wires.push(Wire { link, ends, latency, down_since: None, broken_at: None });
    }
}

impl Wire {
    pub fn hosts(&self) -> [usize; 2] {
        [self.ends[0].host, self.ends[1].host]
    }

    /// Lets the time from `before` to `now` pass, during which the link was `up` or not.
    fn advance(&mut self, up: bool, before: Duration, now: Duration, random: &mut Rng) {
        if up && self.broken_at.is_none() {
            return self.deliver(before, now, random);
        }
        let since = *self.down_since.get_or_insert(before);
        let limit = since + self.link.kind.timeout();
        if now > limit {
            self.broken_at = Some(limit);
        }
        for side in 0..2 {
            let oldest = self.ends[1 - side].flying.front().map(|(due, _)| *due);
            let end = &mut self.ends[side];
            end.stalled |= oldest.is_some_and(|due| now > since.max(due) + end.stalls_after);
            // The kernel that has given up a socket answers the other end's next segment with a reset.
            end.hung_up |= up && self.link.kind == Kind::Socket && before <= limit + end.gives_up_after;
            end.gave_up = now > limit + end.gives_up_after;
        }
    }

    fn deliver(&mut self, before: Duration, now: Duration, random: &mut Rng) {
        if let Some(since) = self.down_since.take()
            && self.link.kind == Kind::Socket
        {
            // TCP's pauses between retransmissions grow with the outage.
            let longest = (before - since).min(Duration::from_secs(2)).as_micros() as u64;
            for end in &mut self.ends {
                end.resumes_at = before + Duration::from_micros(random.u64(..=longest));
            }
        }
        for side in 0..2 {
            if now < self.ends[side].resumes_at {
                continue;
            }
            self.ends[1 - side].stalled = false;
            let (closed, end) = (self.ends[1 - side].closed, &mut self.ends[side]);
            let due = end.flying.partition_point(|(due, _)| *due <= now);
            end.arrived.extend(end.flying.drain(..due).map(|(_, frame)| frame));
            end.hung_up = closed && end.flying.is_empty();
        }
    }
}
