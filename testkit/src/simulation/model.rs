//! What may come of the operations of a schedule.
//!
//! Every operation ends once. A message is received whole, at most once, by a receive that fits, and never ahead of an
//! earlier one. A finished send is received unless an error or an abort says that its connection broke. A put or an
//! atomic takes effect once if it succeeds, and not at all if it fails without saying that its outcome is unknown.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;
use std::time::Duration;

use weftline::{Completion, EndpointReport, Error, ErrorKind, PathReport, PathState};

use super::Tally;

pub const TAGS: u64 = 3;
/// The length of a put or a get, and how many puts a target has room for.
pub const SLOT: usize = 1600;
pub const SLOTS: usize = 4;

/// The bytes of operation `number`.
pub fn contents(number: u64, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| crate::bytes(0, 128 << 10));
    &NOISE[usize::from(number as u16)..][..len]
}

#[derive(Clone, Copy, Debug)]
pub enum Deed {
    /// Without a tag, it is an active message.
    Send {
        to: usize,
        tag: Option<u64>,
        len: usize,
    },
    Receive {
        source: Option<usize>,
        tag: Option<u64>,
        room: usize,
    },
    /// What a handler does with an active message.
    Land {
        send: u64,
    },
    Add {
        to: usize,
    },
    Put {
        to: usize,
        slot: usize,
    },
    Get {
        from: usize,
    },
}

#[derive(Debug)]
struct Operation {
    host: usize,
    deed: Deed,
    outcome: Option<Result<(), Error>>,
    /// Of a send: the receive that matched it. Of an addition: the old value.
    partner: Option<u64>,
}

pub struct Model {
    pub calm: bool,
    pub has_datagrams: bool,
    pub now: Duration,
    tracing: bool,
    operations: Vec<Operation>,
    dead: Vec<bool>,
    slots: Vec<usize>,
    /// For a pair of hosts whose connection has broken, how many operations had begun when it last did.
    ruptures: HashMap<[usize; 2], usize>,
    /// A host, and a peer whose newest connection has broken there.
    deaf: HashSet<[usize; 2]>,
    /// The last active message of each sender that each host has handled.
    handled: HashMap<[usize; 2], u64>,
    tally: Tally,
}

impl Model {
    pub fn new(hosts: usize, calm: bool, tracing: bool) -> Self {
        Self {
            calm,
            has_datagrams: false,
            now: Duration::ZERO,
            tracing,
            operations: Vec::new(),
            dead: vec![false; hosts],
            slots: vec![0; hosts],
            ruptures: HashMap::new(),
            deaf: HashSet::new(),
            handled: HashMap::new(),
            tally: Tally::default(),
        }
    }

    pub fn trace(&self, line: std::fmt::Arguments<'_>) {
        if self.tracing {
            println!("{:12.6} {line}", self.now.as_secs_f64());
        }
    }

    /// Returns the operation's number.
    pub fn begin(&mut self, host: usize, deed: Deed) -> u64 {
        self.trace(format_args!("{host}: begins {}: {deed:?}", self.operations.len()));
        self.operations.push(Operation { host, deed, outcome: None, partner: None });
        self.operations.len() as u64 - 1
    }

    pub fn free_slot(&mut self, host: usize) -> Option<usize> {
        self.slots[host] += 1;
        Some(self.slots[host] - 1).filter(|&slot| slot < SLOTS)
    }

    pub fn note_rupture(&mut self, host: usize, peer: usize) {
        self.ruptures.insert([host.min(peer), host.max(peer)], self.operations.len());
        self.deaf.insert([host, peer]);
    }

    pub fn note_arrival(&mut self, host: usize, peer: usize) {
        self.deaf.remove(&[host, peer]);
    }

    /// What crossed the peer's goodbye is lost if the peer has since aborted or failed.
    pub fn note_close(&mut self, host: usize, peer: usize) {
        if self.deaf.remove(&[peer, host]) {
            self.ruptures.insert([host.min(peer), host.max(peer)], self.operations.len());
        }
    }

    pub fn note_failure(&mut self, host: usize, peer: usize, error: &Error) {
        assert!(!self.calm && error.kind() != ErrorKind::Protocol, "{host} failed {peer}: {error}");
        self.tally.failures += 1;
        self.note_rupture(host, peer);
    }

    pub fn note_death(&mut self, host: usize) {
        self.dead[host] = true;
    }

    pub fn note_handler(&mut self, host: usize, send: u64) {
        let Operation { host: from, deed, .. } = self.operations[send as usize];
        assert!(matches!(deed, Deed::Send { to, tag: None, .. } if to == host), "{host} handled {send}");
        assert!(self.handled.insert([from, host], send) < Some(send), "{send} was handled twice, or late");
        self.operations[send as usize].partner = Some(self.begin(host, Deed::Land { send }));
    }

    pub fn receiver_of(&self, send: u64) -> u64 {
        self.operations[send as usize].partner.expect("its handler has run")
    }

    /// `source` is the host that the completion names, unless that was forgotten meanwhile.
    pub fn finish(&mut self, number: u64, source: Option<usize>, completion: Completion) {
        let (Operation { host, deed, .. }, status) = (&self.operations[number as usize], completion.status());
        let (host, deed, outcome) = (*host, *deed, completion.result().map(drop));
        let (word, bytes) = (status.and_then(|status| status.user_data), completion.into_vec().unwrap_or_default());
        self.trace(format_args!("{host}: ends {number}: {outcome:?}, with {word:?}"));
        let kind = outcome.as_ref().err().map(Error::kind);
        let unknown = outcome.as_ref().is_err_and(Error::is_outcome_unknown);
        let harmless = matches!(kind, None | Some(ErrorKind::Cancelled | ErrorKind::Truncated { .. }));
        assert!(harmless || (unknown || !self.calm) && kind != Some(ErrorKind::Protocol), "{number}: {outcome:?}");
        match (deed, word) {
            (Deed::Receive { source: wanted, tag: wanted_tag, room }, Some(send)) => {
                let sent = &mut self.operations[send as usize];
                let Deed::Send { to, tag: Some(tag), len } = sent.deed else { panic!("{number} got {sent:?}") };
                let fits = [wanted, source].iter().flatten().all(|&source| source == sent.host)
                    && wanted_tag.is_none_or(|wanted| wanted == tag);
                assert!(to == host && fits, "{number} got {sent:?}");
                assert_eq!(sent.partner.replace(number), None, "{send} arrived twice");
                if matches!(kind, None | Some(ErrorKind::Truncated { .. })) {
                    assert_eq!(kind, (len > room).then_some(ErrorKind::Truncated { length: len }));
                    assert!(bytes == contents(send, len.min(room)), "{number} got wrong bytes");
                }
            }
            (Deed::Receive { .. }, None) => assert!(kind.is_some(), "{number} got no message"),
            (Deed::Land { send }, _) if kind.is_none() => {
                let is_whole = |len| bytes == contents(send, len);
                assert!(matches!(self.operations[send as usize].deed, Deed::Send { len, .. } if is_whole(len)));
            }
            (Deed::Get { from }, _) if kind.is_none() => assert!(bytes == contents(from as u64, SLOT)),
            (Deed::Add { .. }, old) if kind.is_none() => self.operations[number as usize].partner = old,
            _ => {}
        }
        *if kind.is_none() { &mut self.tally.succeeded } else { &mut self.tally.failed } += 1;
        self.tally.unknown += u64::from(unknown);
        self.tally.digest = (self.tally.digest ^ number ^ self.now.as_micros() as u64).wrapping_mul(0x100_0000_01B3);
        assert!(self.operations[number as usize].outcome.replace(outcome).is_none(), "{number} ended twice");
    }

    /// Checks a host's unfinished operations and its `memory`, once all is quiet.
    pub fn check_rest(&self, host: usize, memory: &[u8]) {
        let (mut olds, mut doubtful) = (Vec::new(), 0);
        for (number, operation) in (0..).zip(&self.operations) {
            let (succeeded, failed) = match &operation.outcome {
                Some(outcome) => (outcome.is_ok(), outcome.as_ref().is_err_and(|error| !error.is_outcome_unknown())),
                None => (false, false),
            };
            match operation.deed {
                Deed::Add { to } if to == host => {
                    olds.extend(operation.partner);
                    doubtful += u64::from(!succeeded && !failed);
                }
                Deed::Put { to, slot } if to == host => {
                    let bytes = &memory[SLOT * (2 + slot)..][..SLOT];
                    assert!(!succeeded || bytes == contents(number, SLOT), "{number} did not arrive");
                    assert!(!failed || bytes == [0; SLOT], "{number} failed, and took effect");
                }
                _ => {}
            }
            let may_wait = matches!(operation.deed, Deed::Receive { source, .. } if source.is_none_or(|source| !self.dead[source]));
            let waits = operation.host == host && !self.dead[host] && operation.outcome.is_none();
            assert!(!waits || may_wait, "{number} hangs: {operation:?}");
        }
        let (counter, added) = (u64::from_le_bytes(std::array::from_fn(|at| memory[at])), olds.len() as u64);
        olds.sort_unstable();
        assert!(olds.is_sorted_by(|a, b| a < b), "two additions at {host} saw the same value");
        assert!((added..=added + doubtful).contains(&counter), "{host} counted {counter} of {added} additions");
    }

    /// Once the links have healed, each lane that a calm connection lost is back, but for those that come with traffic.
    pub fn check_lanes(&mut self, host: usize, peer: usize, report: &EndpointReport) {
        let has = |name| report.lanes.iter().any(|lane| lane.transport == name);
        self.tally.failovers += u64::from(has("device") && has("socket"));
        let is_promoted =
            |path: &PathReport| self.has_datagrams && path.transport == "device" && !path.path.contains("rail: 0");
        let is_whole = report.unused.iter().all(|path| path.state != PathState::Failed || is_promoted(path));
        assert!(is_whole || !self.calm, "{host} has not got a lane to {peer} back: {report:?}");
    }

    pub fn judge(&self) -> Tally {
        // For each stream and tag, the latest receive that an earlier message went to.
        let mut latest: HashMap<([usize; 2], u64), u64> = HashMap::new();
        for (number, operation) in self.operations.iter().enumerate() {
            let from = operation.host;
            assert!(operation.outcome.is_some() || self.dead[from], "{number} hangs: {operation:?}");
            let Deed::Send { to, tag, .. } = operation.deed else { continue };
            let Some(receive) = operation.partner else {
                let broke = self.ruptures.get(&[from.min(to), from.max(to)]).is_some_and(|&begun| number < begun);
                let excused = broke || self.dead[from] || self.dead[to];
                assert!(excused || matches!(operation.outcome, Some(Err(_))), "{number} was lost");
                continue;
            };
            if let (Some(tag), Deed::Receive { tag: wanted, .. }) = (tag, self.operations[receive as usize].deed) {
                let mut rivals = (0..TAGS).filter(|&other| wanted.is_none_or(|wanted| wanted == other));
                let overtakes = rivals.any(|other| latest.get(&([from, to], other)) > Some(&receive));
                assert!(!overtakes, "{number} overtook an earlier message");
                latest.insert(([from, to], tag), receive);
            }
        }
        self.tally
    }
}
