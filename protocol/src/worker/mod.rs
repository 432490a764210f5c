//! The worker: its making, its progress, and its end. Each form of operation has a file beside this one.

mod batch;
mod deadline;
mod endpoint;
mod immediate;
mod one_sided;
mod owned;
mod raw;
mod scope;
mod service;
mod shared;
mod snapshot;
mod spin;
mod steps;
mod stream;
mod wait;

use std::time::Instant;

pub use endpoint::{Endpoint, EndpointState};
pub use scope::{Pending, PendingAtomic, Scope};
#[cfg(feature = "tokio")]
pub use shared::{AsyncListener, AsyncStream};
pub use shared::{Operation, SharedWorker, TypedOperation};
pub use stream::Stream;
pub use wait::Waker;
use weftline_core::{Address, Error, ErrorKind, Hint, Result, Secret};

use crate::context::{Context, TransportInfo};
use crate::engine::{ActiveMessage, Engine};
use crate::events::PeerEvent;
use crate::message::{Claim, HandlerId, Pattern, PeerId, Status};
use crate::ports::{Local, Ports};
use crate::registry::Listing;
use crate::service::Listener;
use crate::streams::Streams;

/// Idle polls after which maintenance runs even though the clock has not ticked.
const IDLE_POLLS: u32 = 2048;

/// Changes every few milliseconds, and is never 0. It asks the C library, as rustix's own way to the kernel's clock
/// crashes under valgrind.
#[inline(always)]
fn coarse_tick() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time) };
    (time.tv_sec as u64) << 32 | time.tv_nsec as u64 | 1
}

/// Sends and receives messages for one thread. It takes no lock and runs no thread of its own, so nothing moves unless
/// [`progress`](Self::progress) or a blocking call runs.
///
/// Each operation comes in four forms:
///
/// | form | calls | the buffer |
/// |---|---|---|
/// | blocking | [`send`](Self::send), [`recv`](Self::recv), [`try_send`](Self::try_send) | It is borrowed for the call. |
/// | owned | [`send_owned`](Self::send_owned), [`recv_owned`](Self::recv_owned) | It comes back in the completion. |
/// | scoped | [`scope`](Self::scope) | It is borrowed until the scope ends. |
/// | raw | [`post_send`](Self::post_send), [`post_recv`](Self::post_recv) | The caller keeps it alive. |
///
/// Messages from one worker to another match in the order in which they were posted, whatever their sizes
/// and forms, and the oldest receive that fits takes each. Completions may come in any order.
///
/// Dropping a worker aborts its unfinished operations, and waits up to `WEFTLINE_LINGER` for its finished
/// sends to arrive.
#[doc(alias = "ucp_worker")]
pub struct Worker {
    engine: Engine,
    /// Why each of the context's transports gave this worker no port, where it did not.
    refusals: Vec<Option<String>>,
    /// The coarse clock at the last maintenance.
    tick: u64,
    idle_polls: u32,
    /// Counts blocking waits, up to the one that polls every port.
    waits: u8,
    /// When blocking calls time out. See `with_timeout`.
    deadline: Option<Instant>,
    spin: spin::SpinCount,
    _listing: Listing,
    waker: Waker,
    listener: Option<Listener>,
    streams: Streams,
    /// What the host's own event loop sleeps on.
    wait_set: Option<wait::WaitSet>,
    /// Whether any wait set has taken this worker's descriptors, so that no new one may be added.
    has_wait_sets: bool,
    process: u32,
}

impl Context {
    /// Makes a worker, which peers can dial from now on. It fails if no transport can be used.
    pub fn worker(&self) -> Result<Worker> {
        Worker::new(self, Secret::generate()?)
    }
}

impl Worker {
    /// The longest message that [`try_send`](Self::try_send) takes.
    pub const TRY_SEND_LIMIT: usize = crate::engine::TRY_SEND_LIMIT;

    pub(crate) fn new(context: &Context, secret: Secret) -> Result<Self> {
        let (mut ports, mut opened, mut refusals, mut hints) = (Vec::new(), Vec::new(), Vec::new(), context.hints());
        let mut kind = ErrorKind::Unavailable;
        weftline_core::limits::make_room_for_descriptors();
        for (at, transport) in context.0.transports.iter().enumerate() {
            let explain = |error: Error| {
                crate::context::warn_of_limit(transport.name, &error);
                kind = if error.kind() == ErrorKind::Limit { ErrorKind::Limit } else { kind };
                error.to_string()
            };
            let domain = transport.domain.as_ref().map_err(String::clone);
            match domain.and_then(|domain| domain.port(secret.id()).map_err(explain)) {
                Ok(port) => {
                    hints.extend(port.hints().into_iter().map(|bytes| Hint { transport: transport.wire_id, bytes }));
                    ports.push(port);
                    opened.push(at);
                    refusals.push(None);
                }
                Err(why) => refusals.push(Some(why)),
            }
        }
        if ports.is_empty() {
            let reasons = context.0.transports.iter().zip(refusals.iter().flatten());
            let reasons: String = reasons.map(|(transport, why)| format!("\n  {}: {why}", transport.name)).collect();
            return Err(Error::new(kind, format!("no transport can be used{reasons}")));
        }
        let address = Address::new(secret, &hints);
        ports.iter_mut().for_each(|port| port.start(&address));
        Ok(Self {
            engine: Engine::new(Local::new(context.clone(), address, opened), Ports::new(ports)),
            refusals,
            tick: 0,
            idle_polls: 0,
            waits: 0,
            deadline: None,
            spin: spin::SpinCount::new(),
            _listing: Listing::new(&context.0.registry.workers, secret.id()),
            waker: Waker::new()?,
            listener: None,
            streams: Streams::default(),
            wait_set: None,
            has_wait_sets: false,
            process: std::process::id(),
        })
    }

    /// This worker's address, which a peer needs in order to reach it. The address holds a secret.
    pub fn address(&self) -> &Address {
        self.engine.local().address()
    }

    /// The context that made this worker.
    pub fn context(&self) -> &Context {
        self.engine.local().context()
    }

    /// The context's transports. Each that this worker could not open has the reason.
    pub fn transports(&self) -> Vec<TransportInfo> {
        let mut transports = self.context().transports();
        transports.iter_mut().zip(&self.refusals).for_each(|(info, why)| info.unavailable.clone_from(why));
        transports
    }

    /// Returns the id of the worker at `address`, which may be this worker itself. No connection opens until the id is
    /// first used.
    pub fn add_peer(&mut self, address: &Address) -> PeerId {
        self.engine.add_peer(address)
    }

    /// Dials the worker at `address`, in case that worker is trying to connect and cannot dial this one, as behind NAT
    /// or a firewall.
    ///
    /// A worker whose receives name no source dials nobody, so such a peer would never reach it. A connection opens
    /// only if the other worker is dialling this one now, and nothing is kept otherwise. It returns false, at almost no
    /// cost, if the two are connected or the other's host is known to be able to dial. Repeat it every few seconds
    /// while it returns true.
    pub fn offer_connection(&mut self, address: &Address) -> bool {
        self.engine.offer(address)
    }

    /// Borrows the connection with `peer`, to open, close or inspect it. It fails if the id is another worker's, or was
    /// forgotten.
    pub fn endpoint(&mut self, peer: PeerId) -> Result<Endpoint<'_>> {
        Ok(Endpoint { index: self.engine.peers().resolve(peer)?, worker: self })
    }

    /// Polls every transport once, without blocking, and runs the handlers of active messages that have arrived.
    /// Returns whether anything moved.
    #[inline]
    pub fn progress(&mut self) -> bool {
        // The coarse clock costs a few nanoseconds, and serves callers that poll rarely as well as those that spin.
        let tick = coarse_tick();
        let mut moved = false;
        if tick != self.tick || self.idle_polls == IDLE_POLLS {
            self.tick = tick;
            moved = self.maintain(Instant::now());
        }
        moved | self.poll()
    }

    pub(crate) fn progress_in_simulation(&mut self, now: Instant) -> bool {
        self.engine.simulate_time(now);
        self.maintain(now) | self.poll()
    }

    #[inline]
    fn poll(&mut self) -> bool {
        let moved = self.engine.poll();
        self.idle_polls = if moved { 0 } else { self.idle_polls + 1 };
        moved
    }

    #[cold]
    fn maintain(&mut self, now: Instant) -> bool {
        self.idle_polls = 0;
        if let Some(listener) = &mut self.listener {
            listener.serve(self.engine.local().address(), now);
        }
        self.engine.maintain(now)
    }

    /// Calls `handler` for each active message with this id. Handlers run within the calls that make progress. It
    /// replaces any earlier handler of the id. A panic in the handler is caught, and is reported as an event.
    ///
    /// ```
    /// # use weftline::{HandlerId, SendOptions, Tag};
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// worker.set_handler(HandlerId(1), |mut message| {
    ///     let answer = message.header().to_ascii_uppercase();
    ///     _ = message.reply(Tag(7), answer);
    /// });
    ///
    /// worker.send(peer, SendOptions::active(HandlerId(1), b"hello"), &[])?;
    /// let mut answer = [0; 5];
    /// worker.recv(Tag(7), &mut answer)?;
    /// assert_eq!(&answer, b"HELLO");
    /// # Ok::<_, weftline::Error>(())
    /// ```
    pub fn set_handler(&mut self, id: HandlerId, handler: impl FnMut(ActiveMessage<'_>) + Send + 'static) {
        self.engine.set_handler(id, Some(Box::new(handler)));
    }

    /// Removes a handler. Messages for it are then dropped, and reported as events on both sides.
    pub fn remove_handler(&mut self, id: HandlerId) {
        self.engine.set_handler(id, None);
    }

    /// Takes the oldest [`PeerEvent`]. It makes no progress. If events are never taken, the oldest are eventually
    /// dropped.
    pub fn next_event(&mut self) -> Option<PeerEvent> {
        self.engine.next_event()
    }

    /// Makes progress once, and describes the message that a receive with `pattern` would take now. The message stays
    /// where it is. If there is none, the result is `None`, or an error if the pattern's source has failed or closed.
    pub fn probe(&mut self, pattern: impl Into<Pattern>) -> Result<Option<Status>> {
        self.progress();
        self.probe_arrived(pattern)
    }

    /// As [`probe`](Self::probe), without making progress first.
    pub fn probe_arrived(&mut self, pattern: impl Into<Pattern>) -> Result<Option<Status>> {
        self.engine.probe(&pattern.into())
    }

    /// As [`probe`](Self::probe), and sets the message aside. Only a receive that is given the [`Claim`] can then take
    /// it.
    ///
    /// ```
    /// # use weftline::{Pattern, Tag};
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// # worker.send(peer, Tag(7), b"hello")?;
    /// // Looks at a message's length before it allocates the buffer.
    /// let claim = loop {
    ///     match worker.claim(Pattern::any_tag())? {
    ///         Some(claim) => break claim,
    ///         None => _ = worker.wait_for_activity(None),
    ///     }
    /// };
    /// let mut message = vec![0; claim.status().len];
    /// worker.recv(claim, &mut message)?;
    /// assert_eq!(message, b"hello");
    /// # Ok::<_, weftline::Error>(())
    /// ```
    #[doc(alias("MPI_Improbe", "FI_CLAIM"))]
    pub fn claim(&mut self, pattern: impl Into<Pattern>) -> Result<Option<Claim>> {
        self.progress();
        self.claim_arrived(pattern)
    }

    /// As [`claim`](Self::claim), without making progress first.
    pub fn claim_arrived(&mut self, pattern: impl Into<Pattern>) -> Result<Option<Claim>> {
        self.engine.claim(&pattern.into())
    }

    /// Throws a claimed message away. Its sender sees it as received.
    pub fn discard(&mut self, claim: Claim) {
        // A receive into no room waits for nothing, and its only errors say that the message is gone.
        let _ = self.recv(claim, &mut []);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            // A forked child shares its parent's sockets and rings, and must not say goodbye on them.
            return self.engine.leak_ports();
        }
        self.engine.leave();
        self.wait_for_kernel(self.context().0.linger, |worker| worker.engine.has_left());
        self.engine.requests_mut().leak_lent_buffers();
        crate::log::info(|| format!("worker {} closed: {}", self.address().id(), self.engine.carried()));
    }
}

impl std::fmt::Debug for Worker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Worker({})", self.address().id())
    }
}
