//! Batches: the caller's promise that the operations which it posts now may wait for each other.

use weftline_core::transport::Urgency;

use super::{Scope, Worker};
use crate::unwind::without_unwinding;

/// Ends a batch on every way out of it.
struct Batch<'a, H> {
    holder: &'a mut H,
    worker_of: fn(&mut H) -> &mut Worker,
    /// `Later` if this batch lies inside another.
    outer_urgency: Urgency,
}

#[inline(always)]
fn in_batch<H, T>(holder: &mut H, worker_of: fn(&mut H) -> &mut Worker, body: impl FnOnce(&mut H) -> T) -> T {
    let outer_urgency = worker_of(holder).engine.replace_posting_urgency(Urgency::Later);
    let batch = Batch { holder, worker_of, outer_urgency };
    body(batch.holder)
}

impl<H> Drop for Batch<'_, H> {
    #[inline(always)]
    fn drop(&mut self) {
        let worker = (self.worker_of)(self.holder);
        worker.engine.replace_posting_urgency(self.outer_urgency);
        if self.outer_urgency == Urgency::Now {
            without_unwinding(|| worker.engine.release_held_frames());
        }
    }
}

impl Worker {
    /// Runs `body`, and lets the operations that it posts travel together.
    ///
    /// Outside a batch each operation starts to travel within its own call, which over TCP is a system call. Inside
    /// one, short operations may be held until `body` returns or the worker makes progress, and many then share one
    /// system call or one packet. Do not compute inside a batch. Its end may make progress, and so run handlers.
    ///
    /// ```
    /// # use weftline::Tag;
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// worker.batch(|worker| {
    ///     for number in 0..10 {
    ///         worker.send_owned(peer, Tag(7), vec![number], 0);
    ///     }
    /// });
    /// # let mut byte = [0];
    /// # for number in 0..10 {
    /// #     worker.recv(Tag(7), &mut byte)?;
    /// #     assert_eq!(byte, [number]);
    /// # }
    /// # Ok::<_, weftline::Error>(())
    /// ```
    #[inline(always)]
    #[doc(alias("FI_MORE", "cork", "coalesce"))]
    pub fn batch<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> T {
        in_batch(self, |worker| worker, body)
    }
}

impl Scope<'_, '_> {
    /// As [`Worker::batch`].
    #[inline(always)]
    pub fn batch<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> T {
        in_batch(self, |scope| scope.worker, body)
    }
}
