//! A group's state: making a group, running one call on it, and giving it up.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use weftline::{Error, ErrorKind, Job, PeerId, Result, Worker};

use crate::call::Call;
use crate::failure::{Failure, NOTICE_WAIT, Outcome, discard_messages, notify_neighbours};
use crate::members::Members;
use crate::position::Position;
use crate::scratch::Scratch;
use crate::watch::{CheckSchedule, Watch};
use crate::wire::{Arguments, Operation, Signature};

/// An ordered set of workers that make collective calls together, as the ranks of an MPI communicator do.
///
/// Every rank makes the same calls in the same order, and passes the worker with which it made the group. Each call
/// blocks until this rank has done its part and has its result.
///
/// # Errors
///
/// An error ends the group. The other ranks are told, so that none of them waits for ever, and every later call fails.
/// The worker and its other groups go on. After an error, the contents of the call's output are unspecified.
///
/// | kind | cause |
/// |---|---|
/// | [`PeerFailed`](ErrorKind::PeerFailed) | a rank has died, has left before doing its part, or cannot be reached |
/// | [`Argument`](ErrorKind::Argument) | the ranks disagree on the operation, the root or a size, or one rank's arguments are wrong |
/// | [`TimedOut`](ErrorKind::TimedOut) | a rank made its call inside [`Worker::with_timeout`], and the time ran out |
/// | [`Cancelled`](ErrorKind::Cancelled) | a rank [revoked](Self::revoke) the group, or its reduction panicked |
///
/// A rank that needs nothing from the failed one may still finish that call, with the right result. It then gets the
/// error from a later call.
#[doc(alias("communicator", "MPI_Comm"))]
pub struct Group {
    members: Members,
    /// How many calls have finished, which is also the number of the next.
    calls: u64,
    checks: CheckSchedule,
    scratch: Scratch,
    /// Why the group has failed, once it has.
    failure: Option<(ErrorKind, String)>,
}

impl Group {
    /// Makes a group of all the job's ranks. Every rank must call it.
    #[doc(alias("MPI_COMM_WORLD", "MPI_Comm_dup"))]
    pub fn world(worker: &mut Worker, job: &Job) -> Result<Self> {
        Self::new(worker, job.peers())
    }

    /// Makes a group of `members`, which has this worker in it. A member's place in the list becomes its rank.
    ///
    /// Every member calls this with the same list, and no other worker takes part. So the survivors of a failed group
    /// can use it to carry on. Members that give different lists wait for each other, for ever unless they have a timeout.
    #[doc(alias = "MPI_Comm_create_group")]
    pub fn new(worker: &mut Worker, members: &[PeerId]) -> Result<Self> {
        let mut group = Self::of_members(Members::of_peers(worker, members)?);
        // The barrier talks to every neighbour, and so connects them.
        let arguments = Arguments { operation: Operation::Create, root: 0, size: 0 };
        group.run(worker, arguments, |call, _| call.barrier())?;
        Ok(group)
    }

    pub(crate) fn of_members(members: Members) -> Self {
        Self { members, calls: 0, checks: CheckSchedule::new(), scratch: Scratch::default(), failure: None }
    }

    /// This worker's rank in the group, from 0.
    pub fn rank(&self) -> usize {
        self.members.rank
    }

    /// How many ranks the group has.
    pub fn size(&self) -> usize {
        self.members.peers.len()
    }

    /// Every rank's id, by rank, for sends and receives of your own.
    pub fn peers(&self) -> &[PeerId] {
        &self.members.peers
    }

    /// Ends the group, so that the other ranks' calls fail with [`Cancelled`](ErrorKind::Cancelled).
    ///
    /// Call it when this rank cannot go on but its process stays alive. Dropping a group tells nobody.
    #[doc(alias("MPI_Comm_revoke", "abort"))]
    pub fn revoke(&mut self, worker: &mut Worker) {
        self.give_up(worker, Failure::Revoked, NOTICE_WAIT);
    }

    /// Runs one collective call. If that fails in any way, the group is given up.
    #[inline]
    pub(crate) fn run<R>(
        &mut self,
        worker: &mut Worker,
        arguments: Arguments,
        algorithm: impl FnOnce(&mut Call<'_>, &mut Scratch) -> Outcome<R>,
    ) -> Result<R> {
        if self.failure.is_some() {
            discard_messages(worker, &self.members);
            return Err(self.error(arguments.operation, "found the group failed"));
        }
        match catch_unwind(AssertUnwindSafe(|| self.attempt(worker, arguments, algorithm))) {
            Ok(Ok(result)) => {
                self.calls += 1;
                Ok(result)
            }
            Ok(Err(failure)) => Err(self.fail(worker, arguments.operation, failure)),
            Err(panic) => {
                self.revoke(worker);
                resume_unwind(panic)
            }
        }
    }

    #[inline]
    fn attempt<R>(
        &mut self,
        worker: &mut Worker,
        arguments: Arguments,
        algorithm: impl FnOnce(&mut Call<'_>, &mut Scratch) -> Outcome<R>,
    ) -> Outcome<R> {
        let (size, root) = (self.size(), arguments.root);
        if root >= size {
            return Err(Failure::Argument(format!("the root is {root}, and the group has only {size} ranks")));
        }
        let (members, number) = (&self.members, self.calls);
        let watch = Watch { members, number, signature: Signature::new(number, arguments) };
        if self.checks.count_call() {
            worker.scope(|scope| watch.check_neighbours(scope))?;
        }
        algorithm(&mut Call { worker, watch, position: Position::new(size, members.rank, root) }, &mut self.scratch)
    }

    #[cold]
    fn fail(&mut self, worker: &mut Worker, operation: Operation, failure: Failure) -> Error {
        // While the group is made, a notice may need a handshake with a neighbour that has yet to make its call.
        let wait = match operation {
            Operation::Create => worker.time_left().unwrap_or(Duration::MAX).max(NOTICE_WAIT),
            _ => NOTICE_WAIT,
        };
        let failure = failure.first_cause(worker, &self.members);
        self.give_up(worker, failure, wait);
        self.error(operation, "failed")
    }

    /// Marks the group as failed, unless it is already, and waits up to `wait` for the notices to leave.
    fn give_up(&mut self, worker: &mut Worker, failure: Failure, wait: Duration) {
        if self.failure.is_none() {
            notify_neighbours(worker, &self.members, failure.notice(self.rank(), self.calls), wait);
            self.failure = Some(failure.describe());
        }
        discard_messages(worker, &self.members);
    }

    /// The error of a call on a group that has failed.
    #[cold]
    fn error(&self, operation: Operation, verb: &str) -> Error {
        let (kind, cause) = self.failure.as_ref().expect("the group has failed");
        Error::new(*kind, format!("{} at rank {} of {} {verb}: {cause}", operation.name(), self.rank(), self.size()))
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Group")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("failure", &self.failure)
            .finish_non_exhaustive()
    }
}
