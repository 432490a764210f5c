//! Why a collective fails, and how the other ranks learn of it.
//!
//! A rank whose call fails gives the group up for good, and sends each neighbour a [`Notice`] before it returns. A rank
//! that waits [watches](crate::watch) for notices, and on finding one fails and notifies its own neighbours. That
//! leaves no rank waiting for ever, whatever the failed ranks do next:
//!
//! - Most algorithms wait only for neighbours, and a neighbour that will not do its part has died or sent a notice.
//! - An algorithm that waits for other ranks ends with a barrier. So while one rank is stuck in it no rank can finish
//!   the call, and all stay to pass the notices on.

use std::time::{Duration, Instant};

use weftline::{Error, ErrorKind, Worker};

use crate::members::Members;
use crate::wire::{Cause, Notice};

/// How long a failed call waits for its notices to leave, or for the notice that explains an error.
pub const NOTICE_WAIT: Duration = Duration::from_secs(1);

pub type Outcome<T = ()> = Result<T, Failure>;

pub enum Failure {
    /// An operation with this rank failed.
    Lost(usize, Error),
    /// This rank's call differs from ours. The text says how, in words that follow the rank's name.
    Mismatch(usize, String),
    /// The timeout ran out during a wait for this rank.
    TimedOut(usize),
    /// The caller's own arguments are wrong.
    Argument(String),
    /// The caller revoked the group, or its reduction panicked.
    Revoked,
    /// A neighbour has given the group up.
    Notified(Notice),
    /// The worker failed in a way that concerns no one rank.
    Worker(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Worker(error)
    }
}

impl Failure {
    /// The first cause of a failure that may be only a consequence. A rank that fails withdraws its unfinished sends
    /// just before it sends its notices, and often exits just after. A neighbour has the notice before it sees the exit,
    /// but any other rank has to wait until the notice is passed on.
    pub fn first_cause(self, worker: &mut Worker, members: &Members) -> Self {
        let Self::Lost(rank, error) = &self else { return self };
        let wait = match error.kind() {
            ErrorKind::Closed if members.neighbours.contains(rank) => Duration::ZERO,
            ErrorKind::Closed | ErrorKind::Unreachable | ErrorKind::Cancelled => NOTICE_WAIT,
            _ => return self,
        };
        let notice = worker.scope(|scope| {
            let receive = scope.recv(members.id.any_notice(), &mut [])?;
            if !scope.is_finished(&receive, wait) {
                scope.cancel(&receive);
            }
            scope.wait(receive)
        });
        notice.map_or(self, |status| Self::Notified(Notice::of_message(&status)))
    }

    /// What the rank `witness` tells its neighbours when its call with this number has failed so.
    pub fn notice(&self, witness: usize, number: u64) -> Notice {
        let (cause, subject) = match *self {
            Self::Notified(notice) => return Notice { number, ..notice },
            Self::Lost(rank, _) => (Cause::Lost, rank),
            Self::Mismatch(rank, _) => (Cause::Mismatch, rank),
            Self::TimedOut(rank) => (Cause::TimedOut, rank),
            Self::Argument(_) => (Cause::Argument, witness),
            Self::Revoked | Self::Worker(_) => (Cause::Revoked, witness),
        };
        Notice { number, cause, witness, subject }
    }

    /// The kind of the caller's error, and the words that give the cause.
    pub fn describe(self) -> (ErrorKind, String) {
        match self {
            Self::Lost(rank, error) if matches!(error.kind(), ErrorKind::Argument | ErrorKind::Limit) => {
                (error.kind(), format!("cannot communicate with rank {rank}: {error}"))
            }
            Self::Lost(rank, error) => (ErrorKind::PeerFailed, format!("rank {rank} has died or left: {error}")),
            Self::Mismatch(rank, how) => (ErrorKind::Argument, format!("rank {rank} {how}")),
            Self::TimedOut(rank) => (ErrorKind::TimedOut, format!("it timed out while it waited for rank {rank}")),
            Self::Argument(what) => (ErrorKind::Argument, what),
            Self::Revoked => (ErrorKind::Cancelled, "this rank revoked the group".into()),
            Self::Worker(error) => (error.kind(), error.to_string()),
            Self::Notified(notice) => {
                let kind = match notice.cause {
                    Cause::Lost => ErrorKind::PeerFailed,
                    Cause::Mismatch | Cause::Argument => ErrorKind::Argument,
                    Cause::TimedOut => ErrorKind::TimedOut,
                    Cause::Revoked => ErrorKind::Cancelled,
                };
                (kind, notice.to_string())
            }
        }
    }
}

/// Sends each neighbour the notice, and waits up to `wait` for those sends to finish. The ones that have not finished
/// by then go on during the worker's later progress.
pub fn notify_neighbours(worker: &mut Worker, members: &Members, notice: Notice, wait: Duration) {
    let (options, start) = (notice.send_options(members.id), Instant::now());
    let mut late = Vec::new();
    // Errors are ignored throughout, since a neighbour that cannot be sent to sees its connection end.
    _ = worker.scope(|scope| {
        let peers = members.neighbours.iter().map(|&rank| members.peers[rank]);
        let sends: Vec<_> = peers.filter_map(|peer| Some((peer, scope.send(peer, options, &[]).ok()?))).collect();
        for (peer, send) in sends {
            if !scope.is_finished(&send, wait.saturating_sub(start.elapsed())) {
                late.push(peer);
            }
        }
        // A scope that fails aborts its unfinished sends, where one that succeeds would wait for them.
        Err::<(), _>(Failure::Revoked)
    });
    for peer in late {
        _ = worker.send_detached(peer, options);
    }
}

/// Frees the messages that have arrived for a group that has failed.
pub fn discard_messages(worker: &mut Worker, members: &Members) {
    while let Ok(Some(claim)) = worker.claim(members.id.any_message()) {
        worker.discard(claim);
    }
}
