//! A worker's sockets, and how each poll finds the ones with data.
//!
//! While one or two sockets are busy, a poll reads them directly, which saves a system call on each message.
//! With more, it asks epoll. Quiet sockets are looked at every few polls, so that they cost other transports little.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;
use weftline_core::memory::Region;
use weftline_core::poller::Poller;
use weftline_core::report::PathReport;
use weftline_core::transport::stream::StreamEndpoint;
use weftline_core::transport::{Endpoint, LaneInfo, Outcome, Port, Sink, Slot, Urgency};
use weftline_core::{ACCEPTOR_KEYS, Activity, Address, Error, ErrorKind, Result, WorkerId};

use crate::Host;
use crate::burst;
use crate::health::{self, Verdict};
use crate::link::{Linked, Linker};
use crate::plan::Rail;
use crate::stream::{self, Read, Stream};

const MAX_HOT: usize = 2;
/// How long a socket stays hot, and a crowd is remembered, without traffic.
const QUIET: Duration = Duration::from_millis(20);
/// Polls between looks at all the sockets: beside hot ones, which make each poll slow, and without.
const POLLS_BESIDE_HOT: u32 = 4;
const POLLS_WHEN_COLD: u32 = 32;
const HEALTH_INTERVAL: Duration = Duration::from_millis(100);

struct Lane {
    stream: Stream,
    peer: WorkerId,
    rail: Rail,
}

pub struct TcpPort {
    lanes: Slab<Lane>,
    hot: Vec<usize>,
    /// Set while more sockets are busy than can be hot.
    crowd: Option<Activity>,
    /// Lanes with staged frames.
    flushing: Vec<usize>,
    /// Lanes that owe an acknowledgement.
    acknowledging: Vec<usize>,
    /// Counts down to the next look at all the sockets; 0 while there is nothing to look for.
    countdown: u32,
    setting_up: bool,
    next_health: Instant,
    scratch: Vec<u8>,
    poller: Arc<Poller>,
    linker: Linker,
    host: Arc<Host>,
}

impl TcpPort {
    pub fn new(host: Arc<Host>) -> Result<Self> {
        let poller = Arc::new(Poller::new()?);
        Ok(Self {
            lanes: Slab::new(),
            hot: Vec::with_capacity(MAX_HOT),
            crowd: None,
            flushing: Vec::new(),
            acknowledging: Vec::new(),
            countdown: 0,
            setting_up: false,
            next_health: Instant::now(),
            scratch: Vec::new(),
            linker: Linker::new(host.clone(), poller.clone())?,
            poller,
            host,
        })
    }

    #[inline]
    fn after_send(&mut self, slot: usize, outcome: Outcome) -> Outcome {
        if matches!(outcome, Outcome::Staged(_)) && !std::mem::replace(&mut self.lanes[slot].stream.flushing, true) {
            self.flushing.push(slot);
        }
        // An answer is likely.
        self.heat(slot);
        outcome
    }

    #[inline]
    fn heat(&mut self, slot: usize) {
        match &mut self.crowd {
            Some(crowd) => crowd.touch(),
            None if self.hot.contains(&slot) => {}
            None if self.hot.len() < MAX_HOT => self.hot.push(slot),
            None => (self.crowd, self.countdown) = (Some(Activity::new(Instant::now())), 1),
        }
    }

    fn read(&mut self, slot: usize, sink: &mut dyn Sink) -> bool {
        let Some(Lane { stream, .. }) = self.lanes.get_mut(slot).filter(|lane| !lane.stream.lost) else { return false };
        let read = stream.read(&mut self.scratch, sink);
        if stream.owes_acknowledgement() && !std::mem::replace(&mut stream.acknowledging, true) {
            self.acknowledging.push(slot);
        }
        match read {
            Read::Nothing => return false,
            Read::Something => {}
            Read::Ended(cause) => lose(stream, cause, sink),
        }
        true
    }

    #[inline(never)]
    fn poll_lanes(&mut self, sink: &mut dyn Sink) -> bool {
        let mut moved = false;
        self.flushing.retain(|&slot| {
            let stream = &mut self.lanes[slot].stream;
            moved |= stream.flush(sink);
            stream.flushing = !stream.is_flushed();
            stream.flushing
        });
        for at in 0..if self.crowd.is_none() { self.hot.len() } else { 0 } {
            moved |= self.read(self.hot[at], sink);
        }
        if self.countdown != 0 {
            self.countdown -= 1;
            moved |= self.countdown == 0 && self.check_sockets(None, sink);
        }
        if !self.acknowledging.is_empty() {
            self.acknowledge(Instant::now());
        }
        moved
    }

    #[inline(never)]
    fn acknowledge(&mut self, time: Instant) {
        self.acknowledging.retain(|&slot| {
            let stream = &mut self.lanes[slot].stream;
            stream.acknowledge(time);
            stream.acknowledging = stream.owes_acknowledgement();
            stream.acknowledging
        });
    }

    /// Asks epoll. Set-ups are advanced if one has news, or if `now` is given for their timers.
    fn check_sockets(&mut self, now: Option<Instant>, sink: &mut dyn Sink) -> bool {
        let (mut moved, mut setups) = (false, Vec::new());
        for key in self.poller.ready() {
            if key >= ACCEPTOR_KEYS {
                setups.push(key);
            } else if self.read(key as usize, sink) {
                self.heat(key as usize);
                moved = true;
            }
        }
        if now.is_some() || !setups.is_empty() {
            let now = now.unwrap_or_else(Instant::now);
            let (linked, unreachable) = self.linker.advance(&setups, now);
            moved |= !setups.is_empty() || !linked.is_empty() || !unreachable.is_empty();
            linked.into_iter().for_each(|link| self.open(link, now, sink));
            unreachable.into_iter().for_each(|peer| sink.unreachable(peer));
            self.setting_up = self.linker.is_busy();
        }
        self.countdown = match self.crowd {
            Some(_) => 1,
            None if !self.setting_up && self.lanes.len() == self.hot.len() => 0,
            None if self.hot.is_empty() => POLLS_WHEN_COLD,
            None => POLLS_BESIDE_HOT,
        };
        moved
    }

    fn open(&mut self, link: Linked, now: Instant, sink: &mut dyn Sink) {
        self.scratch.resize(stream::SCRATCH, 0);
        if link.rail == Rail::LOCAL {
            // Within a host nothing is ever congested, and an algorithm that paces only costs time.
            let _ = link.socket.set_tcp_congestion(b"reno");
        }
        let mut stream = Stream::new(link.socket, self.host.linger, now);
        stream.watch.peer_silence = link.silence;
        let slot = self.lanes.insert(Lane { stream, peer: link.peer.id(), rail: link.rail });
        let mut info = LaneInfo::new(link.peer, link.token, link.path, stream::MAX_RESERVE);
        (info.lend_from, info.eager_limit) = (stream::LEND_FROM, stream::EAGER_LIMIT);
        (info.bandwidth, info.has_siblings) = (u64::from(link.speed) * 125_000, link.several_rails);
        let stream = &mut self.lanes[slot].stream;
        stream.id = sink.opened(Slot(slot), info);
        if let Err(error) = self.poller.add(&stream.socket, slot as u64, false) {
            lose(stream, error, sink);
        }
    }

    fn check_health(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.next_health = now + HEALTH_INTERVAL;
        for (_, Lane { stream, .. }) in self.lanes.iter_mut().filter(|(_, lane)| !lane.stream.lost) {
            if stream.activity.idle(now) > 50 * QUIET {
                stream.rest();
            }
            if stream.has_unacknowledged() {
                match stream.judge(self.host.silence, now) {
                    Verdict::Dead(evidence) => lose(stream, Error::new(ErrorKind::TimedOut, evidence), sink),
                    Verdict::Stalled(evidence) if !std::mem::replace(&mut stream.stalled, true) => {
                        sink.as_stream().stalled(stream.id, Some(evidence))
                    }
                    Verdict::Delivering if std::mem::take(&mut stream.stalled) => {
                        sink.as_stream().stalled(stream.id, None)
                    }
                    Verdict::Stalled(_) | Verdict::Delivering => {}
                }
            }
        }
    }
}

#[cold]
fn lose(stream: &mut Stream, cause: Error, sink: &mut dyn Sink) {
    // What the peer took before it left has been sent.
    stream.flush(sink);
    stream.lost = true;
    sink.lost(stream.id, cause);
}

impl Endpoint for TcpPort {
    fn reserve(&mut self, Slot(slot): Slot, len: usize) -> Option<&mut [u8]> {
        self.lanes[slot].stream.reserve(len)
    }

    fn commit(&mut self, Slot(slot): Slot, len: usize, urgency: Urgency) -> Outcome {
        let outcome = self.lanes[slot].stream.commit(len, urgency);
        self.after_send(slot, outcome)
    }

    unsafe fn lend(&mut self, Slot(slot): Slot, head: &[u8], body: Region) -> Outcome {
        // SAFETY: the caller's promise is the same.
        let outcome = unsafe { self.lanes[slot].stream.lend(head, body) };
        self.after_send(slot, outcome)
    }

    fn reclaim(&mut self, Slot(slot): Slot) {
        self.lanes[slot].stream.reclaim();
    }

    fn is_settled(&mut self, Slot(slot): Slot) -> bool {
        self.lanes[slot].stream.is_settled()
    }

    fn close(&mut self, Slot(slot): Slot) {
        let Lane { stream, peer, rail } = self.lanes.remove(slot);
        self.poller.remove(&stream.socket);
        // A stalled socket must not go on retransmitting, and a forked child's copy must not keep one open.
        let _ = if stream.stalled {
            stream.socket.set_linger(Some(Duration::ZERO))
        } else {
            health::discard_input(&stream.socket);
            stream.socket.shutdown(std::net::Shutdown::Write)
        };
        self.linker.lane_closed(peer, rail, Instant::now());
        self.hot.retain(|&other| other != slot);
        self.acknowledging.retain(|&other| other != slot);
        if stream.flushing {
            self.flushing.retain(|&other| other != slot);
        }
    }

    fn as_stream(&mut self) -> Option<&mut dyn StreamEndpoint> {
        Some(self)
    }
}

impl StreamEndpoint for TcpPort {
    fn sends_at_once(&mut self, Slot(slot): Slot, len: usize) -> bool {
        self.lanes[slot].stream.sends_at_once(len)
    }
}

impl Port for TcpPort {
    fn hints(&self) -> Vec<Vec<u8>> {
        self.linker.advert.hints()
    }

    fn start(&mut self, own: &Address) {
        self.linker.own = Some(own.clone());
    }

    fn connect(&mut self, peer: &Address, now: Instant) {
        self.linker.connect(peer, now);
        (self.setting_up, self.countdown) = (true, 1);
    }

    fn offer(&mut self, peer: &Address, now: Instant) -> bool {
        self.linker.offer(peer, now)
    }

    fn stop_connecting(&mut self, peer: WorkerId) {
        self.linker.stop_connecting(peer);
    }

    fn forget(&mut self, peer: WorkerId) {
        self.linker.forget(peer);
    }

    fn paths(&self, peer: &Address) -> Vec<PathReport> {
        self.linker.paths(peer)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        (!self.lanes.is_empty() || self.setting_up) && self.poll_lanes(sink)
    }

    fn maintain(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        self.hot.retain(|&slot| self.lanes[slot].stream.activity.idle(now) <= QUIET);
        // A crowd also ends now and then, to see whether it has thinned to one or two.
        self.crowd.take_if(|crowd| crowd.idle(now) > QUIET || now >= self.next_health);
        if now >= self.next_health {
            self.check_health(now, sink);
        }
        self.check_sockets(Some(now), sink)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }

    fn arm(&mut self, now: Instant) -> Duration {
        self.acknowledge(Instant::now() + burst::LONGEST_DELAY);
        let mut timeout = self.linker.next_timeout(now);
        for (slot, Lane { stream, .. }) in &mut self.lanes {
            if std::mem::replace(&mut stream.watched_for_room, stream.blocked) != stream.blocked {
                self.poller.change(&stream.socket, slot as u64, stream.blocked);
            }
            let idle = stream.activity.idle(now);
            timeout = timeout.min(match stream {
                _ if stream.waits_for_window() => (idle / 4).clamp(Duration::from_micros(200), HEALTH_INTERVAL),
                _ if !stream.is_flushed() && !stream.blocked => Duration::ZERO,
                _ if stream.has_unacknowledged() => HEALTH_INTERVAL,
                _ => Duration::MAX,
            });
        }
        timeout
    }
}
