//! One rank's part in the check: connecting to every other, and trading verified bytes with each.

use std::time::{Duration, Instant};

use anyhow::Result;
use weftline::{EndpointState, Job, PathState, Pattern, PeerId, Tag, Worker};

use crate::pattern;

const READY: Tag = Tag(1);
const PAYLOAD: Tag = Tag(2);
/// The payload travels in messages of at most this.
const PIECE: usize = 64 << 20;
/// How long to wait for more rails while a path is still being tried.
const TO_JOIN: Duration = Duration::from_millis(600);

/// What came of the trade with one peer.
#[derive(Clone, Default)]
pub struct Trade {
    /// The bytes that came and were right, and how long they took.
    pub verified: usize,
    pub time: Duration,
    /// The first thing that went wrong, in either direction.
    pub error: Option<String>,
}

/// Every other rank, with its id.
pub fn others(job: &Job) -> impl Iterator<Item = (usize, PeerId)> {
    job.peers().iter().copied().enumerate().filter(|(rank, _)| *rank != job.rank())
}

/// Connects to all at once, and waits until each is open or has failed, and then for further rails.
pub fn connect(worker: &mut Worker, job: &Job, trades: &mut [Trade]) -> Result<()> {
    for (_, peer) in others(job) {
        worker.endpoint(peer)?.start_connect();
    }
    for (rank, peer) in others(job) {
        loop {
            match worker.endpoint(peer)?.state() {
                EndpointState::Open => break,
                EndpointState::Ended(error) => break trades[rank].error = Some(error.to_string()),
                _ => drop(worker.wait_for_activity(None)),
            }
        }
    }
    let start = Instant::now();
    for (_, peer) in others(job) {
        while start.elapsed() < TO_JOIN
            && worker.endpoint(peer)?.report().unused.iter().any(|path| path.state == PathState::Trying)
        {
            // No operation is posted, so this only makes progress for a while.
            worker.wait_any(Some(Duration::from_millis(10)));
        }
    }
    Ok(())
}

/// In round `k` each rank sends to the one `k` after it, and receives from the one `k` before. A failure is noted and
/// the rounds go on, since the other ranks wait for them.
pub fn exchange(worker: &mut Worker, job: &Job, bytes: usize, trades: &mut [Trade]) -> Result<()> {
    let (own, size) = (job.rank(), job.size());
    let (mut outgoing, mut incoming) = (pattern::buffer(bytes.min(PIECE))?, pattern::buffer(bytes.min(PIECE))?);
    for round in 1..size {
        let (to, from) = ((own + round) % size, (own + size - round) % size);
        let (target, source) = (job.peers()[to], job.peers()[from]);
        for offset in (0..bytes.max(1)).step_by(PIECE) {
            let seed = |from: usize, to: usize| ((offset / PIECE * size + from) * size + to) as u64;
            let len = PIECE.min(bytes - offset);
            pattern::fill(&mut outgoing[..len], seed(own, to));
            let (sent, received) = worker.scope(|scope| {
                // The clock starts when the sender says that its bytes follow.
                let sends = [scope.send(target, READY, &[]), scope.send(target, PAYLOAD, &outgoing[..len])];
                let ready =
                    scope.recv(Pattern::tagged(READY).source(source), &mut []).and_then(|ready| scope.wait(ready));
                let start = Instant::now();
                let payload =
                    ready.and_then(|_| scope.recv(Pattern::tagged(PAYLOAD).source(source), &mut incoming[..]));
                let received = payload.and_then(|payload| scope.wait(payload));
                trades[from].time += start.elapsed();
                let [ready, payload] = sends.map(|send| send.and_then(|send| scope.wait(send)));
                Ok::<_, weftline::Error>((ready.and(payload), received))
            })?;
            if let Err(error) = sent {
                trades[to].error.get_or_insert(error.to_string());
            }
            let received = received.map_err(anyhow::Error::from);
            match received.and_then(|status| pattern::verify(&incoming[..status.len], len, seed(from, own))) {
                Ok(()) => trades[from].verified += len,
                Err(error) => _ = trades[from].error.get_or_insert(error.to_string()),
            }
        }
    }
    Ok(())
}
