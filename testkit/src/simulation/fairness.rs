//! No class of traffic, and no peer, waits without bound for another.
//!
//! One host keeps a *load* of one class saturated towards a second. Then either of them, or a third, posts a single
//! operation, the *probe*. It must finish before much more of the load has arrived than was posted ahead of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fastrand::Rng;
use weftline::{Access, Atomic, HandlerId, Memory, RemoteKey, SendOptions, Tag};

use super::cluster::Cluster;
use super::{MOST_ROUNDS, Tally};

/// The bytes of load, posted after the probe, that may arrive before the probe finishes.
const MOST_OVERTAKING: usize = 2 << 20;
/// The longest operation.
const LONGEST: usize = 300_000;

/// The places of the two flows. Each is also its flow's tag, handler and context.
const LOAD: usize = 0;
const PROBE: usize = 1;
/// The context of a send, which counts when it arrives and not when it finishes.
const SEND: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    Get,
    Put,
    Atomic,
    SmallSend,
    LargeSend,
    Active,
    TrySend,
}

impl Class {
    const ALL: [Self; 7] =
        [Self::Get, Self::Put, Self::Atomic, Self::SmallSend, Self::LargeSend, Self::Active, Self::TrySend];

    fn choose_len(self, longest: usize, random: &mut Rng) -> usize {
        match self {
            Self::Get | Self::Put => [1000, 30_000, longest][random.usize(..3)],
            Self::Atomic => size_of::<u64>(),
            Self::SmallSend | Self::Active => random.usize(200..1000),
            Self::LargeSend => [40_000, longest][random.usize(..2)],
            Self::TrySend => 400,
        }
    }

    fn is_tagged(self) -> bool {
        matches!(self, Self::SmallSend | Self::LargeSend | Self::TrySend)
    }
}

/// Operations of one class and length from one host to another.
struct Flow {
    place: usize,
    class: Class,
    from: usize,
    to: usize,
    payload: Arc<[u8]>,
    key: RemoteKey,
    _memory: Memory,
    /// How many operations and receives have been posted, and how many operations have had their effect.
    posted: usize,
    receives: usize,
    arrived: Arc<AtomicUsize>,
}

impl Flow {
    fn new(cluster: &mut Cluster, place: usize, class: Class, [from, to]: [usize; 2], len: usize) -> Self {
        let memory = cluster.workers[to].context().allocate(len, Access::ALL).unwrap();
        let key = cluster.workers[from].context().unpack_key(&memory.pack_key()).unwrap();
        let arrived = Arc::new(AtomicUsize::new(0));
        let handled = arrived.clone();
        cluster.workers[to].set_handler(HandlerId(place as _), move |_| _ = handled.fetch_add(1, Relaxed));
        let payload = vec![0; len].into();
        Self { place, class, from, to, payload, key, _memory: memory, posted: 0, receives: 0, arrived }
    }

    fn arrived(&self) -> usize {
        self.arrived.load(Relaxed)
    }

    /// Posts operations, and their receives, until there have been `total` or `try_send` takes no more.
    fn post_up_to(&mut self, total: usize, cluster: &mut Cluster) {
        let (context, len) = (self.place as u64, self.payload.len());
        let tag = Tag(context);
        while self.class.is_tagged() && self.receives < total {
            cluster.workers[self.to].recv_owned(tag, Vec::with_capacity(len), context);
            self.receives += 1;
        }
        let (worker, peer) = (&mut cluster.workers[self.from], cluster.peers[self.from][self.to]);
        while self.posted < total {
            let payload = self.payload.clone();
            match self.class {
                Class::Get => _ = worker.get_owned(peer, self.key.at(0), vec![0; len], context),
                Class::Put => _ = worker.put_owned(peer, self.key.at(0), payload, context),
                Class::Atomic => _ = worker.post_atomic(peer, self.key.at(0), Atomic::add(1u64), context),
                Class::SmallSend | Class::LargeSend => _ = worker.send_owned(peer, tag, payload, SEND),
                Class::Active => {
                    worker.send_owned(peer, SendOptions::active(HandlerId(self.place as _), b""), payload, SEND);
                }
                Class::TrySend => {
                    if !worker.try_send(peer, tag, &payload[..]).unwrap() {
                        return;
                    }
                }
            }
            self.posted += 1;
        }
    }
}

impl std::fmt::Display for Flow {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} of {} bytes from {} to {}", self.class, self.payload.len(), self.from, self.to)
    }
}

/// Tops the load up to more than a wire holds, runs a round, and counts what has arrived.
fn round(cluster: &mut Cluster, flows: &mut [Flow; 2]) {
    let load = &mut flows[LOAD];
    let window = ((512 << 10) / load.payload.len()).clamp(4, 1024);
    load.post_up_to(load.arrived() + window, cluster);
    cluster.round();
    for worker in &mut cluster.workers {
        while let Some(completion) = worker.next_completion() {
            completion.result().unwrap();
            if completion.context() != SEND {
                flows[completion.context() as usize].arrived.fetch_add(1, Relaxed);
            }
        }
    }
}

/// Runs the schedule of `seed`, and panics if the probe starves.
pub fn run(seed: u64, trace: bool) -> Tally {
    let random = &mut Rng::with_seed(seed);
    let budget = [0, 256 << 10, 32 << 20][random.usize(..3)];
    let cluster = &mut Cluster::new(3, budget, random);
    let load_class = Class::ALL[random.usize(..Class::ALL.len())];
    let probe_class = Class::ALL[random.usize(..Class::ALL.len())];
    // `try_send` holds no place in a queue, so it is promised no turn on a connection that others keep full.
    let first_pair = if probe_class == Class::TrySend { 4 } else { 0 };
    let pair = [[0, 1], [0, 1], [1, 0], [1, 0], [2, 1], [1, 2], [0, 2]][random.usize(first_pair..7)];
    cluster.connect(0, 1).unwrap();
    cluster.connect(pair[0], pair[1]).unwrap();
    let mut flows = [
        Flow::new(cluster, LOAD, load_class, [0, 1], load_class.choose_len(LONGEST, random)),
        Flow::new(cluster, PROBE, probe_class, pair, probe_class.choose_len(100_000, random)),
    ];
    let contest = format!("{} amid {}, on rails {:?}", flows[PROBE], flows[LOAD], cluster.rails);
    for _ in 0..random.usize(1..20) {
        round(cluster, &mut flows);
    }
    let ahead = flows[LOAD].posted;
    for _ in 0..MOST_ROUNDS {
        let overtaking = flows[LOAD].arrived().saturating_sub(ahead) * flows[LOAD].payload.len();
        assert!(overtaking <= MOST_OVERTAKING, "starved while {overtaking} later bytes arrived: {contest}");
        flows[PROBE].post_up_to(1, cluster);
        round(cluster, &mut flows);
        if flows[PROBE].arrived() == 1 {
            if trace {
                println!("finished after {overtaking} later bytes: {contest}");
            }
            return Tally { contests: 1, digest: cluster.now().as_micros() as u64, ..Tally::default() };
        }
    }
    panic!("both hang: {contest}");
}
