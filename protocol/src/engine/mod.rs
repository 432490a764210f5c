//! The protocol's state machine.
//!
//! Ports call the engine from inside their polls, when it cannot call them back. So whatever it wants of a
//! port is queued, as a frame for a peer or as an [`Action`], and [`Engine::pump`] carries it out before
//! control returns to the caller. That is also what makes it sound to finish an operation in the same
//! breath as queueing the action that takes its buffer back.

mod abort;
mod access;
mod active;
mod credit;
mod express;
mod greeting;
mod inbound;
mod lanes;
mod lifecycle;
mod native;
mod ops;
mod outbound;
mod peer;
mod pool;
mod ranges;
mod receive;
mod recovery;
mod refusal;
mod rendezvous;
mod replay;
mod roster;
mod send;
mod serve;
mod stream;
mod stripe;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use access::Verb;
pub use active::ActiveMessage;
pub use credit::POOL as CREDIT_POOL;
pub use ops::{OpId, Owner, State};
pub use peer::Phase;
pub use send::{Begun, TRY_SEND_LIMIT};
use slab::Slab;
use weftline_core::Address;
use weftline_core::transport::{Invitation, Port, Urgency};

use self::ops::Ops;
use self::peer::{Lane, Peer};
use self::pool::{Payload, Pool};
use self::receive::Arrival;
use crate::matching::{Key, PostedQueue, UnexpectedQueue};
use crate::memory::View;
use crate::wire::Frame;
use crate::{Context, PeerEvent};

/// The most sends to one peer that may be unfinished. It bounds the envelopes that a receiver must keep.
pub const MAX_UNFINISHED_SENDS: usize = 1 << 22;
/// Events that nobody reads are dropped, oldest first, beyond this many.
const MAX_EVENTS: usize = 1 << 16;

pub type Ports = Vec<Box<dyn Port>>;

/// Something to ask of a port once no port is polling.
enum Action {
    /// Try the next transport, from this port on.
    Dial {
        peer: u32,
        port: usize,
    },
    /// Call on this port for a lane that an open connection lacks.
    Call {
        peer: u32,
        port: usize,
    },
    Greet {
        lane: usize,
    },
    /// Tell the callers that were turned away.
    Refuse,
    Forget {
        peer: u32,
    },
    StopConnecting {
        peer: u32,
        except: Option<usize>,
    },
    Close {
        lane: usize,
    },
    /// Take back the bodies that are lent to any lane of this peer.
    Reclaim {
        peer: u32,
    },
    Fetch {
        op: OpId,
        key: Payload,
    },
    StopFetch {
        op: OpId,
    },
    Assist {
        op: OpId,
        invitation: Invitation,
    },
}

pub struct Engine {
    pub context: Context,
    pub address: Address,
    /// For each port, its place among the context's transports. The loopback port, if any, comes after.
    transports: Vec<usize>,
    /// The port whose events are arriving.
    pub polling: usize,
    /// The peer whose frame a poll delivered last.
    last_heard: u32,
    pub ops: Ops,
    pub peers: Vec<Peer>,
    roster: roster::Roster,
    pub lanes: Slab<Lane>,
    posted: PostedQueue,
    unexpected: UnexpectedQueue<Arrival>,
    claimed: HashMap<u64, (Key, Arrival)>,
    handlers: Vec<Option<active::Handler>>,
    /// The regions that this worker has served.
    views: HashMap<u64, Arc<View>, foldhash::fast::FixedState>,
    pool: Pool,
    credit_pool: usize,
    pub events: VecDeque<PeerEvent>,
    actions: VecDeque<Action>,
    /// Peers that may have something to send.
    dirty: Vec<u32>,
    /// Peers that need a look at each maintenance.
    watched: Vec<u32>,
    /// When to call the lost rails of which peer.
    call_backs: BTreeSet<(Instant, u32)>,
    /// Oldest first.
    refusals: Vec<refusal::Refusal>,
    /// A simulation's time, which then stands in for the clock.
    pub virtual_time: Option<Instant>,
    /// Set while the worker is dropped: it takes no new peers.
    leaving: bool,
}

impl Engine {
    pub fn new(context: Context, address: Address, transports: Vec<usize>, credit_pool: usize) -> Self {
        Self {
            ops: Ops::new(address.id().bits() as u32),
            context,
            address,
            transports,
            polling: 0,
            last_heard: 0,
            peers: Vec::new(),
            roster: roster::Roster::default(),
            lanes: Slab::new(),
            posted: PostedQueue::default(),
            unexpected: UnexpectedQueue::default(),
            claimed: HashMap::new(),
            handlers: Vec::new(),
            views: HashMap::default(),
            pool: Pool::default(),
            credit_pool,
            events: VecDeque::new(),
            actions: VecDeque::new(),
            dirty: Vec::new(),
            watched: Vec::new(),
            call_backs: BTreeSet::new(),
            refusals: Vec::new(),
            virtual_time: None,
            leaving: false,
        }
    }

    fn now(&self) -> Instant {
        self.virtual_time.unwrap_or_else(Instant::now)
    }

    /// The wire id of a port's transport.
    fn wire_id(&self, port: usize) -> Option<u8> {
        self.transports.get(port).map(|&at| self.context.0.transports[at].wire_id)
    }

    pub fn transport_name(&self, port: usize) -> &'static str {
        self.transports.get(port).map_or("self", |&at| self.context.0.transports[at].name)
    }

    #[inline]
    pub fn has_chores(&self) -> bool {
        !self.dirty.is_empty() || !self.actions.is_empty()
    }

    /// Carries out the queued actions and sends what the lanes have room for. Returns whether anything moved.
    pub fn pump(&mut self, ports: &mut Ports) -> bool {
        let mut moved = self.act(ports);
        let mut at = 0;
        while let Some(&peer) = self.dirty.get(at) {
            moved |= self.pump_peer(ports, peer, Urgency::Now);
            if self.has_output(peer) {
                at += 1;
            } else {
                self.peers[peer as usize].dirty = false;
                self.dirty.swap_remove(at);
            }
        }
        moved | self.act(ports)
    }

    /// Carries out each action that is queued now. An unfinished assist or greeting queues itself again.
    fn act(&mut self, ports: &mut Ports) -> bool {
        let moved = !self.actions.is_empty();
        let mut again = Vec::new();
        while let Some(action) = self.actions.pop_front() {
            match action {
                Action::Dial { peer, port } => self.dial(ports, peer, port),
                Action::Call { peer, port } => self.call_port(ports, peer, port),
                Action::Greet { lane } => {
                    if !self.send_greeting(ports, lane) {
                        again.push(action);
                    }
                }
                Action::Refuse => self.send_refusals(ports, self.now()),
                Action::Forget { peer } => {
                    let worker = self.peers[peer as usize].address.id();
                    self.peers[peer as usize].departing = false;
                    if !self.roster.by_id.contains_key(&worker) {
                        self.close_refused_lanes(ports, worker);
                        ports.iter_mut().for_each(|port| port.forget(worker));
                    }
                }
                Action::StopConnecting { peer, except } => {
                    let others = ports.iter_mut().enumerate().filter(|(at, _)| Some(*at) != except);
                    others.for_each(|(_, port)| port.stop_connecting(self.peers[peer as usize].address.id()));
                }
                Action::Close { lane } => self.close_lane(ports, lane),
                Action::Reclaim { peer } => {
                    for &lane in &self.peers[peer as usize].connection.lanes {
                        ports[self.lanes[lane].port].reclaim(self.lanes[lane].slot);
                    }
                }
                Action::Fetch { op, key } => self.start_fetch(ports, op, key),
                Action::StopFetch { op } => ports.iter_mut().for_each(|port| port.stop_fetch(op.to_wire())),
                Action::Assist { op, invitation } => {
                    if self.assist(ports, op, invitation) {
                        again.push(action);
                    }
                }
            }
        }
        self.actions.extend(again);
        moved
    }

    /// Looks after timers.
    pub fn maintain(&mut self, ports: &mut Ports, now: Instant) {
        for peer in std::mem::take(&mut self.watched) {
            self.peers[peer as usize].watched = false;
            self.acknowledge_soon(peer);
            self.prefer_the_fastest(peer, now);
            self.check_ending(ports, peer, now);
        }
        self.call_back(now);
        self.send_refusals(ports, now);
    }

    /// How long until a timer is due, given the `nap` for those that only asking the kernel can settle.
    pub fn patience(&self, now: Instant, nap: Duration) -> Duration {
        let call_back = self.call_backs.first().map_or(Duration::MAX, |first| first.0.saturating_duration_since(now));
        if self.watched.is_empty() && self.actions.is_empty() && !self.is_refusing() { call_back } else { nap }
    }

    #[inline]
    fn mark_dirty(&mut self, peer: u32) {
        if !std::mem::replace(&mut self.peers[peer as usize].dirty, true) {
            self.dirty.push(peer);
        }
    }

    fn watch(&mut self, peer: u32) {
        if !std::mem::replace(&mut self.peers[peer as usize].watched, true) {
            self.watched.push(peer);
        }
    }

    /// Queues a control frame, unless our goodbye is already ahead of it.
    fn tell(&mut self, peer: u32, frame: Frame) {
        if self.peers[peer as usize].phase == Phase::Open {
            self.peers[peer as usize].connection.controls.push_back(frame);
            self.mark_dirty(peer);
        }
    }

    fn announce(&mut self, event: PeerEvent) {
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
    }
}
