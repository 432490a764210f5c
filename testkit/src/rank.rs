//! What a scenario sees: its worker, its peers, and signals that pass outside the transport.

use std::path::{Path, PathBuf};
use std::time::Duration;

use weftline::{Builder, Job, Pattern, PeerId, Status, Tag, Worker};

use crate::sim;

/// Short, so that a scenario can outlast it.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// What a simulated rank unwinds with when it is killed.
pub struct Died;

pub struct Rank {
    pub worker: Worker,
    pub me: usize,
    pub peers: Vec<PeerId>,
    /// The next rank, which in a job of two is the other.
    pub peer: PeerId,
    folder: PathBuf,
    origin: Origin,
    trades: usize,
    /// How often it has settled with each rank.
    settlings: Vec<usize>,
}

/// Where a rank's contexts come from.
pub enum Origin {
    Process { builder: fn() -> Builder, slow: bool },
    Simulated(sim::Host),
}

impl Origin {
    fn builder(&self) -> Builder {
        let builder = match self {
            Self::Process { builder, .. } => builder(),
            Self::Simulated(host) => host.builder(),
        };
        // A loaded machine must not make a rank give up on its last messages, or on the others' start.
        builder.set("WEFTLINE_LINGER", "60s").set("WEFTLINE_RENDEZVOUS_TIMEOUT", "1h")
    }
}

/// `len` bytes that depend on `seed` and on their offset.
pub fn bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

impl Rank {
    pub fn join(origin: Origin, me: usize, ranks: usize, folder: &Path) -> Self {
        let builder = origin.builder().set("WEFTLINE_RANK", &me.to_string()).set("WEFTLINE_RANKS", &ranks.to_string());
        let builder = builder.set("WEFTLINE_CONNECT_TIMEOUT", &CONNECT_TIMEOUT.as_secs().to_string());
        let context = builder.set("WEFTLINE_RENDEZVOUS", &folder.to_string_lossy()).build().unwrap();
        let mut worker = context.worker().unwrap();
        let peers = Job::join(&mut worker).unwrap().peers().to_vec();
        Self {
            worker,
            me,
            peer: peers[(me + 1) % ranks],
            peers,
            folder: folder.into(),
            origin,
            trades: 0,
            settlings: vec![0; ranks],
        }
    }

    pub fn is_process(&self) -> bool {
        matches!(self.origin, Origin::Process { .. })
    }

    fn is_slow(&self) -> bool {
        matches!(self.origin, Origin::Process { slow: true, .. })
    }

    /// How many of `full` bytes or messages this transport moves in a test's time.
    pub fn volume(&self, full: usize) -> usize {
        if crate::harness::is_small(self.is_slow()) { full / 64 } else { full }
    }

    /// How many of `full` like rounds it makes in that time.
    pub fn rounds(&self, full: usize) -> usize {
        if crate::harness::is_small(self.is_slow()) { full / 8 } else { full }
    }

    /// How many of `full` rounds or bytes it takes where only `CONFORMANCE_SMALL` scales them down.
    pub fn briefly(&self, full: usize) -> usize {
        if crate::harness::is_small(false) { full / 10 } else { full }
    }

    /// For further contexts.
    pub fn builder(&self) -> Builder {
        self.origin.builder()
    }

    pub fn signal(&self, name: &str) {
        std::fs::write(self.folder.join(format!("signal-{name}")), "").unwrap();
    }

    /// Leaves a text for a rank that reads it after some later signal.
    pub fn leave_note(&self, name: &str, text: &str) {
        std::fs::write(self.folder.join(format!("note-{name}")), text).unwrap();
    }

    pub fn note(&self, name: &str) -> String {
        std::fs::read_to_string(self.folder.join(format!("note-{name}"))).unwrap()
    }

    /// Trades a text with the other rank of two, outside the transport. A message would need this rank's progress
    /// afterwards, if its rail were cut.
    pub fn trade(&mut self, text: &str) -> String {
        self.trades += 1;
        let [own, other] = [self.me, 1 - self.me].map(|rank| format!("trade-{}-{rank}", self.trades));
        self.leave_note(&own, text);
        self.signal(&own);
        self.compute_until(&other);
        self.note(&other)
    }

    fn has_signal(&self, name: &str) -> bool {
        self.folder.join(format!("signal-{name}")).exists()
    }

    /// Waits for a signal without touching the worker, as a rank that computes does. If the signal needs a message of
    /// this rank's to arrive, [`settle`](Self::settle) first.
    pub fn compute_until(&self, name: &str) {
        while !self.has_signal(name) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Makes progress until a signal. Completions stay in their queue.
    pub fn progress_until(&mut self, name: &str) {
        while !self.has_signal(name) {
            self.progress_for(Duration::from_micros(200));
        }
    }

    pub fn progress_for(&mut self, time: Duration) {
        let start = std::time::Instant::now();
        while start.elapsed() < time {
            if !self.worker.progress() {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
    }

    /// Exchanges an empty message with `peer`, after which both are connected.
    pub fn meet(&mut self, peer: PeerId) {
        self.worker.send(peer, Tag(u64::MAX), &[]).unwrap();
        self.worker.recv(Pattern::tagged(Tag(u64::MAX)).source(peer), &mut []).unwrap();
    }

    /// As `meet`, and then makes progress until the peer has met us too. A send that has finished on a rail that is
    /// then cut needs its sender again, so only after this may a rank compute or die.
    pub fn settle(&mut self, peer: PeerId) {
        self.meet(peer);
        let other = self.peers.iter().position(|&id| id == peer).unwrap();
        self.settlings[other] += 1;
        let count = self.settlings[other];
        self.signal(&format!("settled-{count}-{}-{other}", self.me));
        self.progress_until(&format!("settled-{count}-{other}-{}", self.me));
    }

    pub fn pattern(&self, tag: u64) -> Pattern {
        Pattern::tagged(Tag(tag)).source(self.peer)
    }

    /// Receives a message, which must be `bytes(seed, len)`.
    pub fn expect(&mut self, selector: impl Into<weftline::Selector>, seed: u64, len: usize) -> Status {
        let mut buffer = vec![0xEE; len + 1];
        let status = self.worker.recv(selector, &mut buffer).unwrap();
        assert_eq!((status.len, buffer.pop()), (len, Some(0xEE)));
        assert!(buffer == bytes(seed, len), "message {seed} of {len} bytes is wrong");
        status
    }

    /// Ends this rank as `kill -9` does, after the signal `died-RANK`.
    pub fn die(&mut self) -> ! {
        self.signal(&format!("died-{}", self.me));
        match &self.origin {
            Origin::Simulated(host) => host.kill(),
            Origin::Process { .. } => {
                rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap()
            }
        }
        std::panic::resume_unwind(Box::new(Died))
    }

    pub fn has_died(folder: &Path, rank: usize) -> bool {
        folder.join(format!("signal-died-{rank}")).exists()
    }
}
