//! The future that makes progress for tasks. It sleeps apart from the waiting threads, with a waker of its own.

use std::future::Future;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::task::{self, Poll};
use std::time::{Duration, Instant};

use super::SharedWorker;

/// Polls that the driver makes before it lets other tasks run.
const DRIVER_POLLS: u32 = 64;

impl SharedWorker {
    /// A future that makes progress until it is dropped, on any executor. It never sleeps, but yields after each batch
    /// of polls, and so keeps one thread busy.
    pub fn driver(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        self.clone().drive(None::<fn(Duration) -> std::future::Ready<()>>)
    }

    /// As [`driver`](Self::driver), but when nothing has moved for `WEFTLINE_SPIN`, it awaits `sleep(limit)`. That
    /// future must end once [`descriptor`](Self::descriptor) is readable or `limit` has passed.
    pub fn driver_with<S, F>(&self, sleep: S) -> impl Future<Output = ()> + use<S, F>
    where
        S: FnMut(Duration) -> F,
        F: Future<Output = ()>,
    {
        self.clone().drive(Some(sleep))
    }

    /// The descriptor on which the `sleep` of [`driver_with`](Self::driver_with) waits. Only one driver may use it.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.driver_bed.as_fd()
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
    pub(super) fn drive_once(&self, idle_since: &mut Instant, may_sleep: bool) -> Option<Duration> {
        let mut locked = self.0.lock();
        locked.driver_woke();
        let mark = locked.worker.maintenance_mark();
        let moved = (0..DRIVER_POLLS).any(|_| locked.worker.progress());
        if moved {
            *idle_since = Instant::now();
            locked.changed();
        }
        let sleeps = may_sleep && !moved && idle_since.elapsed() >= locked.worker.spin_time();
        // Maintenance can change the worker though nothing moves, as when a dial times out.
        if locked.watchers.take_due_alarm() || sleeps || locked.worker.maintenance_mark() != mark {
            locked.wake_watchers();
        }
        if sleeps {
            return Some(locked.arm_for_driver());
        }
        // The polls have disarmed the ports.
        locked.wake_leader();
        None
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
