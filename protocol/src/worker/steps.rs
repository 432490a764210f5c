//! Connecting, closing and reaching a server, each as a series of steps that never block. A blocking call and a future
//! advance the same steps.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use weftline_core::{Error, ErrorKind, Result};

use super::Worker;
use crate::message::PeerId;
use crate::service::Call;

/// How long a client pauses before it dials a server again. The pause doubles from the first value to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// How far a series of steps has come.
pub enum Advance<T> {
    Done(T),
    /// Nothing but a change to the worker can take it further.
    AwaitsWorker,
    /// It waits for something that the worker does not watch, and must be advanced again at this time at the latest.
    AwaitsTime(Instant),
}

impl<T> Advance<T> {
    /// For something that only asking the kernel reveals.
    fn soon() -> Self {
        Self::AwaitsTime(Instant::now() + super::wait::NAP)
    }

    pub fn of(value: Option<T>) -> Self {
        value.map_or(Self::AwaitsWorker, Self::Done)
    }
}

impl Worker {
    /// Makes progress until `advance` is done or fails. It gives `None` at the deadline.
    pub(super) fn run_steps<T>(
        &mut self,
        longest_sleep: Duration,
        mut advance: impl FnMut(&mut Self) -> Result<Advance<T>>,
    ) -> Option<Result<T>> {
        let mut outcome = None;
        self.wait_until(self.time_left(), longest_sleep, |worker, _| {
            outcome = match advance(worker) {
                Ok(Advance::Done(value)) => Some(Ok(value)),
                Ok(_) => None,
                Err(error) => Some(Err(error)),
            };
            outcome.is_some()
        });
        outcome
    }
}

pub struct Connecting {
    peer: PeerId,
    /// How often the connection had opened before. A peer may answer, send and leave within one poll.
    earlier_openings: u32,
}

impl Connecting {
    pub fn start(worker: &mut Worker, peer: PeerId) -> Result<Self> {
        let index = worker.engine.peers().resolve(peer)?;
        worker.engine.connect(index);
        Ok(Self { peer, earlier_openings: worker.engine.peers()[index].connection.epochs.openings() })
    }

    pub fn advance(&self, worker: &mut Worker) -> Result<Advance<()>> {
        let peers = worker.engine.peers();
        let connection = &peers[peers.resolve(self.peer)?].connection;
        match connection.lifecycle.error() {
            Some(error) if connection.epochs.openings() == self.earlier_openings => Err(error.clone()),
            None if !connection.lifecycle.is_open() => Ok(Advance::AwaitsWorker),
            _ => Ok(Advance::Done(())),
        }
    }
}

pub struct Closing {
    peer: PeerId,
    started: Instant,
    limit: Duration,
    /// Once the goodbye has been said: whether all operations had finished before it.
    had_finished: Option<bool>,
}

impl Closing {
    pub fn start(worker: &Worker, peer: PeerId) -> Self {
        let limit = worker.time_left_within(worker.context().0.linger);
        Self { peer, started: Instant::now(), limit, had_finished: None }
    }

    pub fn advance(&mut self, worker: &mut Worker) -> Result<Advance<()>> {
        let (index, is_late) = (worker.engine.peers().resolve(self.peer)?, self.started.elapsed() >= self.limit);
        if self.had_finished.is_none() {
            let has_finished = worker.engine.requests().of(index).all().is_empty();
            if !has_finished && !is_late {
                return Ok(self.started.checked_add(self.limit).map_or(Advance::AwaitsWorker, Advance::AwaitsTime));
            }
            worker.engine.close(index);
            self.had_finished = Some(has_finished);
        }
        let has_arrived = worker.engine.is_settled(index);
        if has_arrived {
            worker.engine.note_delivered(index);
        } else if !is_late {
            return Ok(Advance::soon());
        }
        let (peer, linger) = (&worker.engine.peers()[index], worker.context().0.linger);
        match peer.connection.lifecycle.error() {
            Some(error) if error.kind() != ErrorKind::Closed => Err(error.clone()),
            _ if self.had_finished == Some(true) && has_arrived => Ok(Advance::Done(())),
            _ => {
                let when = match self.limit == linger {
                    true => format!("after {linger:?} (WEFTLINE_LINGER)"),
                    false => "at the deadline".into(),
                };
                let message = format!("closed the endpoint to {peer} with operations unfinished {when}");
                Err(Error::new(ErrorKind::TimedOut, message))
            }
        }
    }
}

/// Advances one side of an exchange of addresses.
pub fn exchange(worker: &mut Worker, call: &mut Call) -> Result<Advance<PeerId>> {
    Ok(worker.advance_call(call)?.map_or_else(Advance::soon, Advance::Done))
}

/// A client's way to its server: the exchange of addresses, which may be tried again, and then the connection.
pub struct Calling {
    address: SocketAddr,
    key: Vec<u8>,
    started: Instant,
    timeout: Duration,
    /// The pause after the next failure, if the client waits for a server that is not up.
    next_pause: Option<Duration>,
    stage: Stage,
}

enum Stage {
    PausedUntil(Instant),
    Exchanging(Box<Call>),
    Connecting(Connecting),
}

/// What a client does if nothing answers at the server's address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfDown {
    Fail,
    Retry,
}

impl Calling {
    pub fn new(address: SocketAddr, key: &[u8], timeout: Duration, if_down: IfDown) -> Self {
        let (started, next_pause) = (Instant::now(), (if_down == IfDown::Retry).then_some(FIRST_PAUSE));
        Self { address, key: key.into(), started, timeout, next_pause, stage: Stage::PausedUntil(started) }
    }

    pub fn advance(&mut self, worker: &mut Worker) -> Result<Advance<PeerId>> {
        let error = match self.attempt(worker) {
            Err(error) if error.kind() == ErrorKind::Unreachable && !matches!(self.stage, Stage::Connecting(_)) => {
                error
            }
            outcome => return outcome,
        };
        let left = self.timeout.saturating_sub(self.started.elapsed());
        let Some(pause) = self.next_pause.filter(|_| !left.is_zero()) else { return Err(error) };
        let resume = Instant::now() + pause.min(left);
        self.next_pause = Some(LONGEST_PAUSE.min(2 * pause));
        self.stage = Stage::PausedUntil(resume);
        Ok(Advance::AwaitsTime(resume))
    }

    fn attempt(&mut self, worker: &mut Worker) -> Result<Advance<PeerId>> {
        loop {
            self.stage = match &mut self.stage {
                Stage::PausedUntil(resume) if Instant::now() < *resume => return Ok(Advance::AwaitsTime(*resume)),
                Stage::PausedUntil(_) => Stage::Exchanging(Box::new(worker.start_call(self.address, &self.key)?)),
                Stage::Exchanging(call) => match exchange(worker, call)? {
                    Advance::Done(server) => Stage::Connecting(Connecting::start(worker, server)?),
                    _ if self.started.elapsed() >= self.timeout => return Err(call.timed_out(self.timeout)),
                    unfinished => return Ok(unfinished),
                },
                Stage::Connecting(connecting) => {
                    let is_connected = matches!(connecting.advance(worker)?, Advance::Done(()));
                    return Ok(Advance::of(is_connected.then_some(connecting.peer)));
                }
            };
        }
    }
}
