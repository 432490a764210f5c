//! Asking a worker what it waits for.

use super::Worker;
use crate::snapshot::{Snapshot, TagLayout};

impl Worker {
    /// Describes this worker now: its unfinished operations and what each waits for, its unexpected messages, its peers
    /// and its memory. `weftline inspect` shows the same from outside.
    ///
    /// It makes no progress. Its time grows with the number of peers, and not with the length of a long queue. An
    /// operation's age counts from when the worker first made progress or slept after it was posted.
    ///
    /// ```
    /// # use weftline::{Pattern, Tag};
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// worker.recv_owned(Tag(8), Vec::with_capacity(64), 0);
    ///
    /// let snapshot = worker.snapshot();
    /// assert_eq!(snapshot.operations.groups[0].waits_for, weftline::snapshot::Wait::Message);
    /// assert!(snapshot.to_string().contains("receive of 64 B from any source (tag 8)"));
    /// # Ok::<_, weftline::Error>(())
    /// ```
    #[doc(alias("dump", "hang", "debug"))]
    pub fn snapshot(&self) -> Snapshot {
        self.engine.snapshot()
    }

    /// Has snapshots show this worker's tags as an MPI's communicator, source and tag. Matching does not change.
    pub fn set_tag_layout(&mut self, layout: TagLayout) {
        self.engine.set_tag_layout(layout);
    }
}
