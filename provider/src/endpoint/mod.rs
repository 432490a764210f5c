//! An endpoint: a worker, what it is bound to, and its unfinished operations.

mod account;
mod cancel;
mod control;
mod departures;
mod lookup;
mod messages;
mod multi;
mod one_sided;
mod ops;
mod peers;
mod pieces;
mod receive;
mod restart;
mod send;

use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

pub use control::open;
pub use one_sided::query_atomic;
use weftline::{Claim, Completion, ErrorKind, PeerEvent, Worker};

use self::account::Account;
use self::multi::MultiRecvQueue;
use self::one_sided::written::Written;
use self::ops::Ops;
use self::peers::Peers;
use crate::abi::{self, Cookie};
use crate::domain::Bound;
use crate::events::Events;
use crate::host;

/// Polls between looks at what needs a clock.
const POLLS_A_LOOK: u32 = 256;

/// The active messages that endpoints send each other.
mod handlers {
    use weftline::HandlerId;

    /// A write with data has landed.
    pub const WRITTEN: HandlerId = HandlerId(0);
    /// The length of the next such write.
    pub const WRITE_LENGTH: HandlerId = HandlerId(1);
}

/// What a counter can be bound for. Only receives belong to the receiving side.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Send,
    Receive,
    Read,
    Write,
}

/// The transmitting or the receiving half.
#[derive(Clone, Copy, Default)]
struct Side {
    queue: Option<usize>,
    /// Whether only operations with `FI_COMPLETION` report their success.
    selective: bool,
    /// The flags of the calls that take none.
    flags: u64,
}

impl Side {
    #[inline(always)]
    fn reports(&self, flags: u64) -> bool {
        !self.selective || flags & abi::COMPLETION != 0
    }
}

pub struct Endpoint {
    worker: Worker,
    ops: Ops,
    peers: Peers,
    tx: Side,
    rx: Side,
    /// Those of the transmitting side's flags that sends take.
    send_flags: u64,
    /// By [`Kind`].
    counters: [Option<usize>; 4],
    enabled: bool,
    /// Whether a receive's source counts.
    directed: bool,
    /// Room for the completions of one short cut.
    arrivals: Vec<Completion>,
    multi_recv: MultiRecvQueue,
    claims: HashMap<Cookie, Claim>,
    /// The data of peers' writes, where the endpoint takes any.
    written: Option<Written>,
    /// Nothing is reported there, but it cannot be closed while it is bound.
    events: Option<Arc<Events>>,
    /// The serial number of the last receive that named a socket address.
    directed_receives: u64,
    account: Account,
    polls: u32,
    /// Whether anything has moved since the last look around.
    moved: bool,
    /// Whether it has sent since it last watched for an answer.
    has_sent: bool,
}

impl Endpoint {
    #[inline]
    pub fn progress(&mut self, bound: &mut Bound) {
        self.moved |= self.worker.progress();
        if !self.multi_recv.is_empty() {
            self.serve_multi_recv(bound);
        }
        while let Some(completion) = self.worker.next_completion() {
            self.complete(completion, bound);
        }
        while let Some(entry) = self.written.as_mut().and_then(Written::next_entry) {
            if let Some(queue) = self.rx.queue {
                bound.queues[queue].push(entry);
            }
        }
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(POLLS_A_LOOK) || self.peers.is_dialling() {
            self.look_around(bound);
        }
    }

    /// Finishes the receives whose messages are next from the peer that spoke last, without a poll. After a send an
    /// answer is likely, so an `idle` caller then watches for the first for a moment.
    #[inline(always)]
    pub fn take_arrived(&mut self, bound: &mut Bound, idle: bool) {
        let linger = idle && std::mem::take(&mut self.has_sent);
        if self.worker.take_arrivals(linger, |completion| self.arrivals.push(completion)) > 0 {
            self.moved = true;
            let mut arrivals = std::mem::take(&mut self.arrivals);
            for completion in arrivals.drain(..) {
                self.complete(completion, bound);
            }
            self.arrivals = arrivals;
        }
    }

    #[cold]
    fn look_around(&mut self, bound: &mut Bound) {
        self.read_events(bound);
        if !std::mem::take(&mut self.moved) {
            // MPI layers spin. With more ranks than cores, the one that this waits for needs the core.
            std::thread::yield_now();
        }
        for (addr, peer) in self.peers.advance_lookups(&mut self.worker, bound) {
            self.redirect_receives(addr, peer, bound);
        }
        self.free_departed_peers();
        self.peers.offer_if_idle(&mut self.worker, bound, self.account.operations());
    }

    fn free_departed_peers(&mut self) {
        let is_claimed = |peer| self.claims.values().any(|claim| claim.status().peer == peer);
        self.peers.departures.sweep(&mut self.worker, is_claimed);
    }

    fn read_events(&mut self, bound: &Bound) {
        while let Some(event) = self.worker.next_event() {
            match &event {
                PeerEvent::Arrived(peer) => {
                    self.account.meet(&mut self.worker, *peer);
                    self.peers.on_arrival();
                }
                // A send says for itself that its peer is out of reach, and a receive does not mind.
                PeerEvent::Failed(_, error) if error.kind() == ErrorKind::Unreachable => {
                    host::log(abi::LOG_INFO, error)
                }
                PeerEvent::Failed(_, error) => host::log(abi::LOG_WARN, error),
                _ => {}
            }
            if let PeerEvent::Closed(peer) | PeerEvent::Failed(peer, _) = event {
                self.peers.on_departure(peer, &mut self.worker, bound);
                if let Some(written) = &mut self.written {
                    written.on_departure(peer);
                }
            }
        }
    }

    /// Prepares for a sleep on `set`, and says for how long it may last.
    pub fn arm(&mut self, set: &mut Vec<libc::pollfd>) -> Duration {
        let entry =
            |fd: std::os::fd::BorrowedFd<'_>| libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        set.extend(self.worker.descriptor().map(entry));
        // The poll after a sleep looks at the clock.
        self.polls = POLLS_A_LOOK - 1;
        self.worker.arm().unwrap_or(Duration::MAX)
    }

    /// Whether anything but a receive waits for progress.
    #[inline]
    pub fn is_transmitting(&self) -> bool {
        self.ops.transmitting > 0
    }

    pub fn uses_queue(&self, index: usize) -> bool {
        [self.tx.queue, self.rx.queue].contains(&Some(index))
    }

    pub fn uses_counter(&self, index: usize) -> bool {
        self.counters.contains(&Some(index))
    }

    pub fn uses_vector(&self, index: usize) -> bool {
        self.peers.vector == Some(index)
    }

    /// Forgets an entry that its address vector has removed.
    pub fn forget(&mut self, addr: u64, bound: &Bound) {
        self.peers.remove(addr);
        self.read_events(bound);
        self.free_departed_peers();
    }
}
