//! Telling a peer that computes from one that is gone, at a cost that does not grow with the number of peers.
//!
//! In each round, a bounded number of the quiet peers that an operation waits for get a probe, and so does one other
//! peer, since a program may wait for nothing but the news of a death. The device of a peer that has a reliable
//! connection answers for it. Any other peer gets a datagram, which only its worker answers.
//!
//! A lane whose datagrams stay unanswered is *watched*: its peer's beacon is probed. A peer that the beacon shows to be
//! computing is waited for without limit. The first lane of each route is watched too, until it is known whether
//! probes get through at all. If they do not, the route's peers need reliable connections.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use weftline_core::transport::Sink;
use weftline_core::{Error, ErrorKind};

use super::routes::Reach;
use crate::outbox::kind;
use crate::setup::beacon::{Probe, Sign};
use crate::setup::{Name, Purpose};
use crate::state::{ROUND, State};

/// The most awaited peers that one round probes, and the most lanes that it looks at to find them.
const PROBES_PER_ROUND: usize = 64;
const LANES_PER_ROUND: usize = 1024;
/// The most lanes that are watched at once. Each takes a descriptor.
const MAX_WATCHES: usize = 64;
/// How often the watches are looked at. A peer that has lost a datagram while it computed gets it again this soon.
const LOOK: Duration = Duration::from_millis(20);
/// How long a probe may go unanswered before its route's beacons count as out of reach.
const BEACON_TIMEOUT: Duration = Duration::from_secs(2);

struct Watch {
    tag: u64,
    probe: Probe,
    /// What the peer had acknowledged when the watch began.
    acknowledged: u64,
    /// The time that we have watched while the peer was not known to be computing.
    unanswered: Duration,
    /// Whether our own port is down, which explains the silence even of a peer that computes.
    is_port_down: bool,
    next_probe: Instant,
}

enum Verdict {
    /// The watch goes on.
    Wait,
    /// The watch has served its purpose.
    Done,
    Lost(Error),
}

#[derive(Default)]
pub struct Liveness {
    watches: Vec<Watch>,
    /// The tags of the lanes that wait for a watch.
    queue: VecDeque<u64>,
    last_look: Option<Instant>,
    /// Where the search for awaited peers has got to, and that for the one other peer.
    cursors: [usize; 2],
}

impl Liveness {
    /// When the watches have to be looked at, if there are any.
    pub fn next_look(&self) -> Option<Instant> {
        self.last_look.filter(|_| !self.watches.is_empty() || !self.queue.is_empty()).map(|last| last + LOOK)
    }
}

/// Probing quiet peers.
impl State {
    /// Sends one round's probes.
    pub fn probe_quiet_peers(&mut self, sink: &mut dyn Sink) {
        let ([mut awaited, mut other], mut probes) = (self.liveness.cursors, 0);
        for slot in self.datagrams.walk(&mut awaited, LANES_PER_ROUND) {
            let Some(lane) = self.datagrams.get_mut(slot).filter(|lane| lane.may_send()) else { continue };
            let is_quiet = !std::mem::take(&mut lane.heard) && lane.sequencer.is_idle();
            // A dial waits for a lane that has no id yet.
            let is_awaited = is_quiet && lane.id.is_none_or(|id| sink.is_awaited(id));
            self.check_beacon(slot);
            if is_awaited {
                self.probe_peer(slot);
                probes += 1;
            }
            if probes == PROBES_PER_ROUND {
                break;
            }
        }
        let is_open = |&slot: &usize| self.datagrams.get(slot).is_some_and(|lane| lane.address().is_some());
        if let Some(slot) = self.datagrams.walk(&mut other, LANES_PER_ROUND).find(is_open) {
            self.probe_peer(slot);
        }
        self.liveness.cursors = [awaited, other];
    }

    fn probe_peer(&mut self, slot: usize) {
        let Some(lane) = self.datagrams.get(slot) else { return };
        let (peer, is_idle) = (lane.peer, lane.sequencer.is_idle());
        if !self.probe_connections(peer) && is_idle {
            self.send_record(slot, kind::PROBE, &[]);
        }
    }

    /// Probes the peer's reliable connections that have been idle. Returns whether it has any connection.
    fn probe_connections(&mut self, peer: Name) -> bool {
        let mut has_any = false;
        self.lanes.visit_open(peer, |_, lane| {
            has_any = true;
            if lane.idle_rounds > 0 {
                lane.outbox.probe(&mut self.rails[lane.rail]);
            }
            false
        });
        has_any
    }
}

/// Watching.
impl State {
    /// Has a lane find out whether its route's beacons can be reached, unless another is doing so. If they are known to be
    /// out of reach, its peer gets a connection.
    pub(super) fn check_beacon(&mut self, slot: usize) {
        let Some(lane) = self.datagrams.get(slot) else { return };
        let route = &mut self.routes[lane.route];
        match route.reach {
            Reach::Unknown if route.scout.and_then(|tag| self.datagrams.with_tag(tag)).is_none() => {
                route.scout = Some(lane.tag);
                self.watch(slot);
            }
            Reach::No => _ = self.promote(slot, Purpose::Necessity),
            Reach::Unknown | Reach::Yes => {}
        }
    }

    pub(super) fn watch(&mut self, slot: usize) {
        if let Some(lane) = self.datagrams.get_mut(slot).filter(|lane| !lane.is_watched) {
            lane.is_watched = true;
            self.liveness.queue.push_back(lane.tag);
            self.start_watches(Instant::now());
        }
    }

    /// Watches the lanes that are next in the queue, as far as there are free places.
    fn start_watches(&mut self, now: Instant) {
        if self.liveness.watches.is_empty() {
            self.liveness.last_look = Some(now);
        }
        while self.liveness.watches.len() < MAX_WATCHES
            && let Some(tag) = self.liveness.queue.pop_front()
        {
            let Some(slot) = self.datagrams.with_tag(tag) else { continue };
            let Some(lane) = self.datagrams.get(slot) else { continue };
            if !lane.sequencer.is_unanswered() && self.routes[lane.route].reach != Reach::Unknown {
                self.end_watch(slot);
                continue;
            }
            let (mut probe, acknowledged) = (Probe::default(), lane.sequencer.acknowledged());
            probe.again(lane.peer, &lane.remote, self.ports[lane.rail].device.tuning.beacon);
            let watch = Watch {
                tag,
                probe,
                acknowledged,
                unanswered: Duration::ZERO,
                is_port_down: false,
                next_probe: now + ROUND,
            };
            self.liveness.watches.push(watch);
        }
    }

    /// Gives a lane back to its timer, which has it watched again if it is still unanswered.
    fn end_watch(&mut self, slot: usize) {
        let Some(lane) = self.datagrams.get_mut(slot) else { return };
        lane.is_watched = false;
        self.check_beacon(slot);
        self.datagrams.set_timer(slot);
    }

    pub fn look_at_watched(&mut self, now: Instant) {
        let Some(due) = self.liveness.next_look().filter(|&due| due <= now) else { return };
        // The time in which this worker has made no progress does not count against its peers.
        let elapsed = (LOOK + (now - due)).min(ROUND);
        self.liveness.last_look = Some(now);
        let mut lost = Vec::new();
        for mut watch in std::mem::take(&mut self.liveness.watches) {
            let Some(slot) = self.datagrams.with_tag(watch.tag) else { continue };
            match self.judge(slot, &mut watch, elapsed, now) {
                Verdict::Wait => self.liveness.watches.push(watch),
                Verdict::Done => self.end_watch(slot),
                Verdict::Lost(cause) => lost.push((watch.tag, cause)),
            }
        }
        if !lost.is_empty() {
            // What a peer sent before it died is delivered before its death is reported.
            self.read_datagrams();
        }
        for (tag, cause) in lost {
            if let Some(slot) = self.datagrams.with_tag(tag) {
                self.end_datagram_lane(slot, cause);
            }
        }
        self.start_watches(now);
    }

    fn judge(&mut self, slot: usize, watch: &mut Watch, elapsed: Duration, now: Instant) -> Verdict {
        let Some(lane) = self.datagrams.get(slot) else { return Verdict::Done };
        let (peer, remote, device) = (lane.peer, lane.remote, self.ports[lane.rail].device.clone());
        let (was_busy, sign, is_due) = (watch.probe.last() == Sign::Busy, watch.probe.look(), now >= watch.next_probe);
        let is_queue_full = is_due && watch.probe.finds_queue_full(&remote);
        let is_busy = sign == Sign::Busy || is_queue_full;
        if is_due {
            watch.is_port_down = !device.port_error().is_empty();
        }
        if watch.is_port_down || !is_busy {
            watch.unanswered += elapsed;
        } else if is_queue_full {
            watch.unanswered = Duration::ZERO;
        }

        let reach = &mut self.routes[lane.route].reach;
        if is_busy || matches!(sign, Sign::MadeProgress | Sign::Gone) {
            *reach = Reach::Yes;
        } else if *reach == Reach::Unknown && (sign == Sign::Refused || watch.unanswered >= BEACON_TIMEOUT) {
            *reach = Reach::No;
        }
        let reach = *reach;
        if lane.sequencer.acknowledged() != watch.acknowledged || !lane.sequencer.is_unanswered() {
            if reach != Reach::Unknown {
                return Verdict::Done;
            }
            watch.acknowledged = lane.sequencer.acknowledged();
        } else {
            let timeout = if reach == Reach::Yes { device.tuning.retry_time() } else { device.tuning.connect_timeout };
            if sign == Sign::Gone || (sign == Sign::Refused && reach == Reach::Yes) {
                let why = "the peer's process has ended: its host says that nothing listens";
                return Verdict::Lost(Error::new(ErrorKind::PeerFailed, why));
            }
            if is_due && self.probe_connections(peer) {
                watch.unanswered = Duration::ZERO;
            }
            if watch.unanswered >= timeout {
                let why = format!("no datagram was acknowledged in {timeout:.1?}: the peer or the path is dead");
                return Verdict::Lost(Error::new(ErrorKind::Unreachable, why + &device.port_error()));
            }
            if !is_busy && (was_busy || is_due) {
                self.repeat_datagram(slot, now);
            }
            if is_due && is_busy && !watch.is_port_down && !self.liveness.queue.is_empty() {
                return Verdict::Done;
            }
        }
        if is_due {
            watch.next_probe = now + ROUND;
            watch.probe.again(peer, &remote, device.tuning.beacon);
        }
        Verdict::Wait
    }
}
