//! A worker behind a lock, for threads and for futures.
//!
//! Any thread that waits makes progress. When there is nothing to do, one of them sleeps on the ports and the
//! others on a condition variable. The driver future sleeps apart from them, with an alarm of its own. Whoever
//! changes the worker wakes the sleepers, because what they armed no longer holds.

use std::future::Future;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use weftline_core::Result;

use super::Worker;
use super::wait::{Bed, Waker};
use crate::index::RequestIx;
use crate::message::Selection;
use crate::requests::{Poster, RequestId, Verb};
use crate::{Atomic, Buffer, Completion, PeerId, Remote, Selector, SendOptions, Word};

/// Polls that the driver makes before it lets other tasks run.
const DRIVER_POLLS: u32 = 64;
const THREAD: usize = 0;
const DRIVER: usize = 1;

/// A handle to a worker that threads and tasks share, from [`Worker::into_shared`].
///
/// Each operation starts at once and gives an [`Operation`], to `.await` or to [`wait`](Operation::wait) for.
/// Awaiting needs something to make progress: spawn the [`driver`](Self::driver) or [`driver_with`](Self::driver_with).
#[derive(Clone)]
pub struct SharedWorker(Arc<Inner>);

struct Inner {
    shared: Mutex<Shared>,
    followers: Condvar,
    beds: [Bed; 2],
}

struct Shared {
    worker: Worker,
    /// By the index of their operation.
    tasks: Vec<Task>,
    /// Counts the receives, so that messages which are put back keep their order.
    receives: u64,
    /// Whether a thread has the first bed, and whether each bed's sleeper has yet to be woken.
    has_leader: bool,
    asleep: [bool; 2],
}

#[derive(Default)]
enum Task {
    #[default]
    Unpolled,
    Waiting(task::Waker),
    /// Its future is gone. A receive's message is put back.
    Dropped {
        receive: bool,
    },
}

/// An operation of a [`SharedWorker`].
///
/// Dropping it is safe. A send or a one-sided operation goes on. A receive is cancelled, or if it has matched,
/// its message goes to the next receive that fits; one that was still arriving does so once it is whole.
#[must_use = "its completion holds the result and the buffer"]
pub struct Operation {
    worker: SharedWorker,
    /// `None` once the completion is taken.
    id: Option<RequestId>,
    receive: bool,
}

impl Worker {
    /// Puts this worker behind a lock.
    ///
    /// ```
    /// # use weftline::Tag;
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// let worker = worker.into_shared()?;
    /// let other = worker.clone();
    /// std::thread::spawn(move || other.send(peer, Tag(7), b"hello".to_vec()).wait());
    ///
    /// let completion = worker.recv(Tag(7), Vec::with_capacity(64)).wait();
    /// assert_eq!(completion.into_vec(), Some(b"hello".to_vec()));
    /// # Ok::<_, weftline::Error>(())
    /// ```
    pub fn into_shared(mut self) -> Result<SharedWorker> {
        let beds = [Bed::new(&mut self, Waker::new()?)?, Bed::new(&mut self, Waker::new()?)?];
        let shared = Shared { worker: self, tasks: Vec::new(), receives: 0, has_leader: false, asleep: [false; 2] };
        Ok(SharedWorker(Arc::new(Inner { shared: Mutex::new(shared), followers: Condvar::new(), beds })))
    }
}

impl Shared {
    fn task(&mut self, op: RequestIx) -> &mut Task {
        self.tasks.resize_with(self.tasks.len().max(op.get() + 1), Task::default);
        &mut self.tasks[op.get()]
    }

    fn is_finished(&self, id: RequestId) -> bool {
        self.worker.engine.requests().is_finished(id.index())
    }

    /// Frees a finished operation whose future is gone.
    fn bury(&mut self, op: RequestIx, receive: bool) {
        let space = self.worker.engine.requests()[op].space();
        let completion = self.worker.engine.requests_mut().take(op);
        if receive {
            self.worker.engine.put_back(completion, space);
        }
    }
}

impl SharedWorker {
    /// Unlocks, and then wakes the tasks whose operations have finished and, if the worker has `changed`, the sleepers.
    fn release(&self, mut shared: MutexGuard<'_, Shared>, changed: bool) {
        let mut ready = Vec::new();
        while let Some(id) = shared.worker.engine.requests_mut().next_for_future() {
            match std::mem::take(shared.task(id.index())) {
                Task::Waiting(waker) => ready.push(waker),
                Task::Dropped { receive } => shared.bury(id.index(), receive),
                Task::Unpolled => {}
            }
        }
        let asleep = if changed { std::mem::take(&mut shared.asleep) } else { [false; 2] };
        drop(shared);
        self.0.beds.iter().zip(asleep).filter(|(_, asleep)| *asleep).for_each(|(bed, _)| bed.alarm.wake());
        ready.into_iter().for_each(task::Waker::wake);
        if changed {
            self.0.followers.notify_all();
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Shared) -> T) -> T {
        let mut shared = self.0.shared.lock();
        let value = change(&mut shared);
        self.release(shared, true);
        value
    }

    /// Runs `body` with the worker to itself, for anything that has no method here. A blocking call in it
    /// keeps all other threads waiting, and neither it nor a handler may use this `SharedWorker`.
    pub fn with<T>(&self, body: impl FnOnce(&mut Worker) -> T) -> T {
        self.change(|shared| body(&mut shared.worker))
    }

    fn start(&self, receive: bool, post: impl FnOnce(&mut Shared) -> RequestId) -> Operation {
        Operation { id: Some(self.change(post)), worker: self.clone(), receive }
    }

    /// As [`Worker::send_owned`].
    pub fn send<'h>(&self, to: PeerId, options: impl Into<SendOptions<'h>>, buffer: impl Into<Buffer>) -> Operation {
        self.start(false, |shared| shared.worker.send_owned_for(to, options.into(), buffer.into(), Poster::future(0)))
    }

    /// As [`Worker::recv_owned`].
    pub fn recv(&self, selector: impl Into<Selector>, buffer: Vec<u8>) -> Operation {
        let selection = selector.into().0;
        self.start(true, |shared| {
            shared.receives += 1;
            let id = shared.worker.recv_owned_for(selection, buffer.into(), Poster::future(shared.receives));
            shared.worker.engine.requests_mut()[id.index()].note_space(match selection {
                Selection::Matching(pattern) => pattern.space,
                Selection::Claimed(_, space) => space,
            });
            id
        })
    }

    /// As [`Worker::put_owned`].
    pub fn put(&self, peer: PeerId, to: Remote<'_>, buffer: impl Into<Buffer>) -> Operation {
        self.access((peer, to), Verb::Put, Some(buffer.into()))
    }

    /// As [`Worker::get_owned`].
    pub fn get(&self, peer: PeerId, from: Remote<'_>, buffer: impl Into<Buffer>) -> Operation {
        self.access((peer, from), Verb::Get, Some(buffer.into()))
    }

    /// As [`Worker::post_atomic`].
    pub fn atomic<W: Word>(&self, peer: PeerId, word: Remote<'_>, atomic: Atomic<W>) -> Operation {
        self.access((peer, word), Verb::Atomic(atomic.0), None)
    }

    fn access(&self, place: (PeerId, Remote<'_>), verb: Verb, buffer: Option<Buffer>) -> Operation {
        self.start(false, |shared| shared.worker.access_owned(place, verb, buffer, Poster::future(0)))
    }

    /// Blocks this thread, and makes progress, until `done` gives a value. It is asked, with the lock held,
    /// whenever anything has happened to the worker.
    pub fn wait_until<T>(&self, mut done: impl FnMut(&mut Worker) -> Option<T>) -> T {
        let mut idle_since = None;
        loop {
            let mut shared = self.0.shared.lock();
            let moved = !shared.asleep[THREAD] && shared.worker.progress();
            if let Some(value) = done(&mut shared.worker) {
                self.release(shared, true);
                return value;
            }
            let now = Instant::now();
            idle_since = idle_since.filter(|_| !moved).or(Some(now));
            if moved || idle_since.is_some_and(|since| now - since < shared.worker.context().0.spin) {
                self.release(shared, moved);
                if !moved {
                    std::thread::yield_now();
                }
            } else if shared.has_leader {
                self.0.followers.wait(&mut shared);
            } else {
                let limit = self.0.beds[THREAD].make(&mut shared.worker);
                (shared.has_leader, shared.asleep[THREAD]) = (true, true);
                self.release(shared, false);
                self.0.beds[THREAD].sleep(limit);
                let mut shared = self.0.shared.lock();
                (shared.has_leader, shared.asleep[THREAD]) = (false, false);
            }
        }
    }

    /// A future that makes progress until it is dropped, on any executor. With no reactor to sleep on, it
    /// yields after each batch of polls and so keeps one thread busy.
    pub fn driver(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        self.clone().drive(None::<fn(Duration) -> std::future::Ready<()>>)
    }

    /// As [`driver`](Self::driver), but after `WEFTLINE_SPIN` without news it awaits `sleep(limit)`, which
    /// must end once [`descriptor`](Self::descriptor) is readable or `limit` has passed.
    pub fn driver_with<S, F>(&self, sleep: S) -> impl Future<Output = ()> + use<S, F>
    where
        S: FnMut(Duration) -> F,
        F: Future<Output = ()>,
    {
        self.clone().drive(Some(sleep))
    }

    /// What the `sleep` of [`driver_with`](Self::driver_with) waits on. One driver may use it.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.beds[DRIVER].as_fd()
    }

    async fn drive<F: Future<Output = ()>>(self, mut sleep: Option<impl FnMut(Duration) -> F>) {
        let mut idle_since = Instant::now();
        loop {
            match (self.drive_once(&mut idle_since, sleep.is_some()), &mut sleep) {
                (Some(limit), Some(sleep)) if !limit.is_zero() => sleep(limit).await,
                _ => YieldOnce(false).await,
            }
        }
    }

    /// Polls for a while. Returns for how long to sleep, if it is time to.
    fn drive_once(&self, idle_since: &mut Instant, may_sleep: bool) -> Option<Duration> {
        let mut shared = self.0.shared.lock();
        let moved = (0..DRIVER_POLLS).any(|_| shared.worker.progress());
        if moved {
            *idle_since = Instant::now();
        }
        let sleepy = may_sleep && !moved && idle_since.elapsed() >= shared.worker.context().0.spin;
        let limit = sleepy.then(|| self.0.beds[DRIVER].make(&mut shared.worker));
        shared.asleep[DRIVER] = sleepy;
        self.release(shared, !sleepy);
        limit
    }
}

struct YieldOnce(bool);

impl Future for YieldOnce {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<()> {
        if std::mem::replace(&mut self.0, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }
}

impl Operation {
    /// Blocks this thread, and makes progress, until the operation has finished.
    pub fn wait(mut self) -> Completion {
        let op = self.id.take().expect("the operation was awaited to its end before").index();
        let take = |worker: &mut Worker| {
            worker.engine.requests().is_finished(op).then(|| worker.engine.requests_mut().take(op))
        };
        let mut shared = self.worker.0.shared.lock();
        *shared.task(op) = Task::Unpolled;
        let ready = take(&mut shared.worker);
        drop(shared);
        ready.unwrap_or_else(|| self.worker.wait_until(take))
    }
}

impl Future for Operation {
    type Output = Completion;

    fn poll(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Completion> {
        let this = self.get_mut();
        let (id, mut shared) =
            (this.id.expect("the operation was awaited to its end before"), this.worker.0.shared.lock());
        if shared.is_finished(id) {
            (this.id, *shared.task(id.index())) = (None, Task::Unpolled);
            return Poll::Ready(shared.worker.engine.requests_mut().take(id.index()));
        }
        *shared.task(id.index()) = Task::Waiting(context.waker().clone());
        Poll::Pending
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        let (Some(id), receive) = (self.id, self.receive) else { return };
        self.worker.change(|shared| {
            if receive {
                shared.worker.engine.cancel(id.index());
            }
            let finished = shared.is_finished(id);
            *shared.task(id.index()) = if finished { Task::Unpolled } else { Task::Dropped { receive } };
            if finished {
                shared.bury(id.index(), receive);
            }
        });
    }
}

impl std::fmt::Debug for SharedWorker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SharedWorker").finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Operation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Operation").finish_non_exhaustive()
    }
}
