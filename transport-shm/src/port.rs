//! A worker's lanes, and which of them each poll looks at.
//!
//! A poll reads the doorbell and a bounded number of *hot* lanes, so its cost does not grow with the peers.
//! A lane that keeps ringing becomes hot, and one that falls quiet, or whose worker sleeps, rings again.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::RecvFlags;
use slab::Slab;
use weftline_core::fork::Private;
use weftline_core::memory::Region;
use weftline_core::poller::Poller;
use weftline_core::report::PathReport;
use weftline_core::transport::ring::{Assisted, Invitation, RingEndpoint};
use weftline_core::transport::{Endpoint, LaneInfo, Native, Outcome, Port, Sink, Slot, Urgency};
use weftline_core::{ACCEPTOR_KEYS, Activity, Address, Error, ErrorKind, Result, WorkerId};

use crate::Host;
use crate::assist::{self, Help};
use crate::copy;
use crate::doorbell::{BITS, Doorbell};
use crate::fetch::{Fetches, Source, Step};
use crate::lane::{self, Lane, Read, Segment, Width};
use crate::library::Attachments;
use crate::link::{Linked, Linker};
use crate::pace::Pace;
use crate::wide::{self, Allowance};

const MAX_HOT: usize = 16;
/// Reads through the doorbell that make a lane hot.
const VISITS: u32 = 8;
/// How long a lane keeps its place among the hot or the wide without using it; less when there is none left.
const QUIET: Duration = Duration::from_millis(250);
const QUIET_IN_A_CROWD: Duration = Duration::from_millis(2);
/// No processor holds a store back for this long. It is thousands of times what fetching a cache line takes.
const STORE_DELAY: Duration = Duration::from_millis(2);
/// Polls between looks at the sockets while a set-up is under way.
const SETUP_POLLS: u32 = 32;

/// What is left of a closed lane that had fetches. Its sender may write a claim until it has hung up.
struct Remains {
    inbox: Segment,
    socket: Private<OwnedFd>,
    fetches: Fetches,
}

/// Whom a lane is with, and where `by_bit` has it.
struct Registered {
    peer: WorkerId,
    bit: usize,
    position: usize,
}

pub struct ShmPort {
    lanes: Slab<Lane>,
    hot: Vec<usize>,
    /// Lanes that were hot until lately, and the time until which a record may turn up on one without the doorbell.
    cooling: Vec<usize>,
    cooled_at: Instant,
    doorbell: Doorbell,
    /// Bits whose lanes were left before they were empty.
    due: u64,
    /// Lanes that have a backlog.
    pushing: Vec<usize>,
    /// Whether the next poll has to look at `fetching`, `remains` or `assisted`.
    is_copying: bool,
    /// Lanes that have fetches, or had until lately.
    fetching: Vec<usize>,
    remains: Vec<Remains>,
    /// The bytes with which the port has helped its peers since the last poll.
    assisted: usize,
    attachments: Attachments,
    pace: Pace,
    /// Counts down to the next look at the sockets; 0 while no set-up is under way.
    setup_countdown: u32,
    allowance: Allowance,
    wide: Vec<usize>,
    /// The lanes that share each bit of the doorbell.
    by_bit: Vec<Vec<usize>>,
    /// By slot.
    registered: HashMap<usize, Registered>,
    poller: Arc<Poller>,
    linker: Linker,
}

impl ShmPort {
    pub fn new(host: Arc<Host>, worker: WorkerId) -> Result<Self> {
        let (poller, (doorbell, doorbell_fd)) = (Arc::new(Poller::new()?), Doorbell::create()?);
        Ok(Self {
            lanes: Slab::new(),
            hot: Vec::with_capacity(MAX_HOT),
            cooling: Vec::new(),
            cooled_at: Instant::now(),
            doorbell,
            due: 0,
            pushing: Vec::new(),
            is_copying: false,
            fetching: Vec::new(),
            remains: Vec::new(),
            assisted: 0,
            attachments: Attachments::default(),
            pace: Pace::new(Instant::now()),
            setup_countdown: 0,
            allowance: Allowance::default(),
            wide: Vec::new(),
            by_bit: vec![Vec::new(); BITS],
            registered: HashMap::new(),
            linker: Linker::new(host, worker, doorbell_fd, poller.clone())?,
            poller,
        })
    }

    #[inline(always)]
    fn read(&mut self, slot: usize, sink: &mut dyn Sink) -> Read {
        self.lanes[slot].read(&mut self.pace, sink).unwrap_or_else(|damaged| {
            let message = format!("its ring holds a damaged record ({:#x})", damaged.0);
            self.lose(slot, Error::new(ErrorKind::Protocol, message), sink);
            Read::Nothing
        })
    }

    #[inline(never)]
    fn poll_busy(&mut self, sink: &mut dyn Sink) -> bool {
        let mut moved = false;
        for at in 0..self.hot.len() {
            let read = self.read(self.hot[at], sink);
            moved |= read != Read::Nothing;
            // The other lanes' messages would be copied twice for want of a receive. They come first next time.
            if read == Read::Enough && at + 1 < self.hot.len() {
                self.hot.rotate_left(at + 1);
                break;
            }
        }
        let bits = self.doorbell.take() | self.due;
        if bits != 0 {
            moved |= self.answer_doorbell(bits, sink);
        }
        if !self.pushing.is_empty() {
            moved |= self.push_backlogs(sink);
        }
        if self.is_copying {
            moved |= self.advance_fetches(sink);
        }
        if self.setup_countdown != 0 {
            self.setup_countdown -= 1;
            moved |= self.setup_countdown == 0 && self.check_sockets(Instant::now(), sink);
        }
        moved
    }

    #[inline(never)]
    fn answer_doorbell(&mut self, mut bits: u64, sink: &mut dyn Sink) -> bool {
        let mut moved = false;
        self.due = 0;
        while bits != 0 {
            let bit = bits.trailing_zeros() as usize;
            bits &= bits - 1;
            for at in 0..self.by_bit[bit].len() {
                let slot = self.by_bit[bit][at];
                let read = if self.lanes[slot].lost || self.lanes[slot].polled {
                    Read::Nothing
                } else {
                    self.read(slot, sink)
                };
                if read != Read::Nothing {
                    moved = true;
                    self.due |= u64::from(read != Read::All) << bit;
                    let lane = &mut self.lanes[slot];
                    lane.visits = lane.visits.saturating_add(1);
                    if lane.visits >= VISITS && self.hot.len() < MAX_HOT {
                        lane.set_polled(true);
                        self.hot.push(slot);
                    }
                }
            }
        }
        moved
    }

    /// Makes the hot lanes that `chosen` picks ring the doorbell again.
    ///
    /// A sender does not fence, so it may miss the change while we miss its record. `membarrier` would close that gap,
    /// but interrupts every rank of the node. Instead the lanes are looked at until `STORE_DELAY` has passed.
    fn cool(&mut self, chosen: impl Fn(&Lane) -> bool) {
        let cooled: Vec<usize> = self.hot.extract_if(.., |slot| chosen(&self.lanes[*slot])).collect();
        for &slot in &cooled {
            self.lanes[slot].set_polled(false);
            self.lanes[slot].visits = 0;
            if !self.cooling.contains(&slot) {
                self.cooling.push(slot);
            }
        }
        if !cooled.is_empty() {
            self.cooled_at = Instant::now() + STORE_DELAY;
        }
    }

    /// Makes the cooling lanes that hold a record due. Returns how long it is until they need no more looks.
    fn watch_cooling(&mut self, now: Instant) -> Duration {
        for slot in self.cooling.iter().filter(|&&slot| self.lanes[slot].has_input()) {
            self.due |= 1 << self.registered[slot].bit;
        }
        if now >= self.cooled_at {
            self.cooling.clear();
        }
        if self.cooling.is_empty() { Duration::MAX } else { self.cooled_at - now }
    }

    /// Takes the hot and the wide places back from lanes that do not use them.
    fn reclaim_places(&mut self, now: Instant) {
        let quiet =
            |activity: &mut Activity, crowded| activity.idle(now) > if crowded { QUIET_IN_A_CROWD } else { QUIET };
        let (mut cold, crowded) = (Vec::new(), self.hot.len() == MAX_HOT);
        for &slot in &self.hot {
            let lane = &mut self.lanes[slot];
            cold.extend(quiet(&mut lane.received, crowded).then_some(lane.id));
        }
        if !cold.is_empty() {
            self.cool(|lane| cold.contains(&lane.id));
        }
        if self.allowance.take_news() {
            self.wide =
                self.lanes.iter().filter(|(_, lane)| lane.width != Width::Narrow).map(|(slot, _)| slot).collect();
        }
        let crowded = self.allowance.is_spent();
        self.wide.retain(|&slot| {
            let lane = &mut self.lanes[slot];
            !(quiet(&mut lane.sent, crowded) && lane.narrow(&mut self.allowance))
        });
    }

    fn report_crowding(&self) {
        let wide_inboxes = self.hot.iter().map(|&slot| &self.lanes[slot]).filter(|lane| lane.reads_wide_ring());
        let is_crowded = wide_inboxes.clone().count() > wide::MOST_GROWING;
        wide_inboxes.for_each(|lane| lane.set_crowded(is_crowded));
    }

    #[inline(never)]
    fn push_backlogs(&mut self, sink: &mut dyn Sink) -> bool {
        let mut moved = false;
        self.pushing.retain(|&slot| {
            let lane = &mut self.lanes[slot];
            moved |= lane.push(&mut self.allowance);
            lane.flushed().inspect(|&mark| sink.flushed(lane.id, mark)).is_none()
        });
        moved
    }

    /// Makes one copy at most. Returns whether anything moved.
    #[inline(never)]
    fn advance_fetches(&mut self, sink: &mut dyn Sink) -> bool {
        let (mut moved, mut has_copied) = (false, false);
        for at in 0..self.fetching.len() {
            let lane = &mut self.lanes[self.fetching[at]];
            let step = lane.step_fetches(&mut self.pace);
            has_copied = matches!(step, Step::Copied(_));
            if let Step::Copied(Some(ended)) | Step::Ended(ended) = step {
                lane::report(ended, Some(lane.id), sink);
                moved = true;
                // The other lanes have the next turn.
                self.fetching.rotate_left(at + 1);
            }
            if moved || has_copied {
                break;
            }
        }
        self.fetching.retain(|&slot| !self.lanes[slot].fetches.is_empty());
        self.remains.retain_mut(|Remains { inbox, fetches, .. }| {
            while let Step::Ended(ended) = fetches.step(inbox, &mut self.pace) {
                lane::report(ended, None, sink);
                moved = true;
            }
            !fetches.is_empty()
        });
        // While both sides have messages of their own to copy, help only moves cache lines to the wrong core.
        self.assisted = if has_copied { assist::BUDGET } else { 0 };
        self.is_copying = has_copied || self.has_fetches();
        moved || has_copied
    }

    fn has_fetches(&self) -> bool {
        !self.fetching.is_empty() || !self.remains.is_empty()
    }

    /// Looks at the sockets. Returns whether anything happened.
    #[cold]
    fn check_sockets(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        let ready: Vec<u64> = self.poller.ready().collect();
        ready.iter().filter(|&&key| key < ACCEPTOR_KEYS).for_each(|&slot| self.check_lane(slot as usize, sink));
        let (linked, unreachable) = self.linker.advance(&ready, now);
        let moved = !ready.is_empty() || !linked.is_empty() || !unreachable.is_empty();
        linked.into_iter().for_each(|link| self.open(link, sink));
        unreachable.into_iter().for_each(|peer| sink.unreachable(peer));
        self.setup_countdown = if self.linker.is_busy() { SETUP_POLLS } else { 0 };
        moved
    }

    fn open(&mut self, Linked { lane, peer, token, bit }: Linked, sink: &mut dyn Sink) {
        let slot = self.lanes.insert(lane);
        let lane = &mut self.lanes[slot];
        let path = match &lane.neighbour {
            Ok(_) => "rings, and direct copies for large messages while those are faster".into(),
            Err(why) => format!("rings alone ({why})"),
        };
        self.registered.insert(slot, Registered { peer: peer.id(), bit, position: self.by_bit[bit].len() });
        self.by_bit[bit].push(slot);
        // The peer may have rung before the lane was ours to read.
        self.due |= 1 << bit;
        let mut info = LaneInfo::new(peer, token, path, lane::MAX_RESERVE);
        (info.lend_from, info.eager_limit, info.fetchable) = (lane::LEND_FROM, lane::EAGER_LIMIT, true);
        lane.id = sink.opened(Slot(slot), info);
        if let Err(error) = self.poller.add(&lane.peer_doorbell.socket, slot as u64, false) {
            self.lose(slot, error, sink);
        }
    }

    /// Takes the wake-up bytes from a lane's socket, and notices if its peer has gone.
    fn check_lane(&mut self, slot: usize, sink: &mut dyn Sink) {
        let Some(lane) = self.lanes.get(slot).filter(|lane| !lane.lost) else { return };
        let gone = match rustix::net::recv(&lane.peer_doorbell.socket, &mut [0; 64], RecvFlags::DONTWAIT) {
            Ok((read, _)) => read == 0,
            Err(Errno::AGAIN | Errno::INTR) => false,
            Err(_) => true,
        };
        if gone {
            // Both rings together hold fewer records than this, even if a rogue keeps writing.
            for _ in 0..lane::SEGMENT_LEN / crate::ring::LINE {
                if self.read(slot, sink) == Read::Nothing {
                    break;
                }
            }
            self.lanes[slot].fetches.abandon();
            self.lose(slot, Error::new(ErrorKind::PeerFailed, "its process exited or dropped the connection"), sink);
        }
    }

    /// Takes a closed lane out of `by_bit`. Returns its peer.
    fn unregister(&mut self, slot: usize) -> WorkerId {
        let Registered { peer, bit, position } = self.registered.remove(&slot).expect("each lane is registered");
        self.by_bit[bit].swap_remove(position);
        if let Some(moved) = self.by_bit[bit].get(position).and_then(|moved| self.registered.get_mut(moved)) {
            moved.position = position;
        }
        peer
    }

    #[cold]
    fn lose(&mut self, slot: usize, cause: Error, sink: &mut dyn Sink) {
        let lane = &mut self.lanes[slot];
        if !std::mem::replace(&mut lane.lost, true) {
            self.linker.lane_ended(self.registered[&slot].peer);
            sink.lost(lane.id, cause);
        }
    }
}

impl Endpoint for ShmPort {
    fn reserve(&mut self, Slot(slot): Slot, len: usize) -> Option<&mut [u8]> {
        self.lanes[slot].reserve(len, &mut self.allowance)
    }

    fn commit(&mut self, Slot(slot): Slot, len: usize, _urgency: Urgency) -> Outcome {
        self.lanes[slot].commit(len);
        Outcome::Sent
    }

    fn send_short(&mut self, Slot(slot): Slot, first: u64, second: u64, body: &[u8]) -> bool {
        self.lanes.get_mut(slot).is_some_and(|lane| lane.send_short([first, second], body))
    }

    unsafe fn lend(&mut self, Slot(slot): Slot, head: &[u8], body: Region) -> Outcome {
        // SAFETY: the caller's promise is the same.
        let outcome = unsafe { self.lanes[slot].lend(head, body, &mut self.allowance) };
        if matches!(outcome, Outcome::Staged(_)) {
            self.pushing.push(slot);
        }
        outcome
    }

    fn reclaim(&mut self, Slot(slot): Slot) {
        self.lanes[slot].reclaim();
    }

    unsafe fn access(&mut self, Slot(slot): Slot, key: &[u8], offset: u64, operation: Native, token: u64) -> bool {
        // Only whole messages are registered here. Other memory is mapped or in the directory, or its owner serves it.
        let (Native::Get(target), 0) = (operation, offset) else { return false };
        let lane = &mut self.lanes[slot];
        let source = Source::of(key, target.len, lane.process, lane.neighbour.is_ok(), &mut self.attachments);
        let Some(source) = source else { return false };
        // SAFETY: the caller's promise is the same.
        unsafe { lane.fetches.begin(&lane.inbox, &mut self.pace, token, source, target) };
        lane.trade_advice(&mut self.pace);
        if !self.fetching.contains(&slot) {
            self.fetching.push(slot);
        }
        self.is_copying = true;
        true
    }

    fn stop_access(&mut self, token: u64) {
        self.fetching.iter().for_each(|&slot| self.lanes[slot].fetches.stop(token));
    }

    fn is_settled(&mut self, Slot(slot): Slot) -> bool {
        self.lanes[slot].flushed().is_some()
    }

    fn close(&mut self, Slot(slot): Slot) {
        let lane = self.lanes.remove(slot);
        self.allowance.give_back(lane.wide_span());
        self.attachments.forget(lane.process);
        let socket = lane.peer_doorbell.socket;
        self.poller.remove(&socket);
        // A forked child's copy of the socket must not hide the closing from the peer.
        let _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Write);
        let peer = self.unregister(slot);
        if !lane.lost {
            self.linker.lane_ended(peer);
        }
        for list in [&mut self.hot, &mut self.cooling, &mut self.pushing, &mut self.fetching, &mut self.wide] {
            list.retain(|&other| other != slot);
        }
        let mut remains = Remains { inbox: lane.inbox, socket, fetches: lane.fetches };
        remains.fetches.stop_all();
        self.remains.extend((!remains.fetches.is_empty()).then_some(remains));
    }

    fn as_ring(&mut self) -> Option<&mut dyn RingEndpoint> {
        Some(self)
    }
}

impl RingEndpoint for ShmPort {
    fn peek(&mut self, Slot(slot): Slot, spin: bool) -> Option<&[u8]> {
        self.lanes[slot].peek(spin && !self.is_copying && self.pushing.is_empty())
    }

    fn skip(&mut self, Slot(slot): Slot, len: usize) {
        self.lanes[slot].skip(len);
    }

    fn peek_many<'a, 'r>(
        &'a mut self,
        Slot(slot): Slot,
        spin: bool,
        room: &'r mut [MaybeUninit<&'a [u8]>],
    ) -> &'r [&'a [u8]] {
        self.lanes[slot].peek_many(spin && !self.is_copying && self.pushing.is_empty(), room)
    }

    fn skip_many(&mut self, Slot(slot): Slot, count: usize) {
        self.lanes[slot].skip_many(count);
    }

    fn takes_eagerly(&mut self, Slot(slot): Slot, len: usize) -> bool {
        self.lanes[slot].takes_eagerly(len, &mut self.allowance)
    }

    fn invitation(&mut self, Slot(slot): Slot, token: u64) -> Option<Invitation> {
        self.lanes[slot].fetches.invitation(token)
    }

    unsafe fn assist(&mut self, Slot(slot): Slot, invitation: Invitation, source: Region) -> Assisted {
        self.is_copying = true;
        // SAFETY: the caller's promise is the same.
        let help = unsafe { Help::new(&mut self.lanes[slot], invitation, source) };
        help.map_or(Assisted::Enough, |mut help| {
            help.give(&mut self.assisted, &mut self.allowance, &mut self.attachments)
        })
    }
}

impl Port for ShmPort {
    fn hints(&self) -> Vec<Vec<u8>> {
        // The socket's name derives from the secret, so it is enough to say that there is one.
        vec![Vec::new()]
    }

    fn start(&mut self, own: &Address) {
        self.linker.own = Some(own.clone());
    }

    fn connect(&mut self, peer: &Address, now: Instant) {
        self.linker.connect(peer, now);
        self.setup_countdown = 1;
    }

    fn stop_connecting(&mut self, peer: WorkerId) {
        self.linker.stop_connecting(peer);
    }

    fn forget(&mut self, peer: WorkerId) {
        self.linker.forget(peer);
    }

    fn paths(&self, peer: &Address) -> Vec<PathReport> {
        self.linker.report(peer.id()).into_iter().collect()
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let is_idle = self.hot.iter().all(|&slot| !self.lanes[slot].has_input())
            && self.due == 0
            && self.setup_countdown == 0
            && self.pushing.is_empty()
            && !self.is_copying
            && self.doorbell.is_quiet();
        !is_idle && self.poll_busy(sink)
    }

    fn maintain(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        self.reclaim_places(now);
        self.report_crowding();
        self.watch_cooling(now);
        self.attachments.sweep(now);
        for remains in self.remains.iter_mut().filter(|remains| copy::has_hung_up(remains.socket.as_fd())) {
            remains.fetches.abandon();
        }
        self.check_sockets(now, sink)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }

    fn arm(&mut self, now: Instant) -> Duration {
        self.cool(|_| true);
        let cooling = self.watch_cooling(now);
        let quiet = self.doorbell.fall_asleep() && self.due == 0;
        let mut still_full = true;
        for (_, lane) in &mut self.lanes {
            lane.visits = 0;
            still_full &= lane.sleep_for_room();
        }
        match (quiet && still_full, !self.has_fetches()) {
            (false, _) => Duration::ZERO,
            // Nothing announces the end of a peer's claim.
            (true, false) => Duration::from_micros(100),
            (true, true) => self.linker.next_timeout(now).min(cooling).min(self.attachments.longest_sleep()),
        }
    }
}
