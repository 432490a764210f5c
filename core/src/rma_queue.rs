//! A port's one-sided operations, from [`Endpoint::access`](crate::transport::Endpoint::access) until their report. No
//! I/O.
//!
//! Each operation is a *job*. The port takes pieces off the first job that waits for a *target*, which is whatever it
//! posts on: a peer, or one connection. It tells the queue what became of each piece. A job ends once nothing of it is
//! left to post and the port holds none of it, so no device can touch its bytes when it is reported.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::ops::{Index, IndexMut, Range};

use slab::Slab;

use crate::memory::Region;
use crate::transport::{Accessed, Native, Sink};

/// Names a job until it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobId(usize);

/// One operation. `T` is what its transport needs beyond that, such as the remote key.
pub struct Job<K, T> {
    /// What to do, and the local bytes.
    pub operation: Native,
    /// The transport's part.
    pub state: T,
    /// What a job that is done reports: an atomic's old value.
    pub value: u64,
    token: u64,
    target: K,
    /// The bytes that have never been posted.
    fresh: Range<usize>,
    /// The pieces that have to be posted again, before those.
    returned: Vec<Range<usize>>,
    /// Its pieces in flight, and whatever else the port has [held](RmaQueue::hold) it for.
    holds: usize,
    failure: Option<Accessed>,
}

/// The local bytes of a put or a get. An atomic counts as the 8 bytes of its word, which are not there.
#[inline]
pub fn bytes_of(operation: Native) -> Region {
    match operation {
        Native::Put(bytes) | Native::Get(bytes) => bytes,
        Native::Atomic(..) => Region::host(std::ptr::null_mut(), size_of::<u64>()),
    }
}

impl<K, T> Job<K, T> {
    /// Whether it writes the peer's memory with local bytes.
    #[inline]
    pub fn is_put(&self) -> bool {
        matches!(self.operation, Native::Put(_))
    }

    /// The bytes from whose start the next piece is cut. It is empty once all have been posted.
    #[inline]
    pub fn unposted(&self) -> Range<usize> {
        self.returned.last().unwrap_or(&self.fresh).clone()
    }

    /// Whether any piece of it has been posted.
    pub fn has_begun(&self) -> bool {
        self.fresh.start > 0
    }
}

/// The jobs of one port, by target of type `K`.
pub struct RmaQueue<K, T> {
    jobs: Slab<Job<K, T>>,
    /// The jobs that have bytes to post, in order, for each target that has any.
    waiting: HashMap<K, VecDeque<JobId>, foldhash::fast::FixedState>,
    /// The last list that became empty, so that a job that is posted at once allocates nothing.
    spare_list: VecDeque<JobId>,
    ended: VecDeque<(u64, Accessed)>,
}

impl<K, T> Default for RmaQueue<K, T> {
    fn default() -> Self {
        Self { jobs: Slab::new(), waiting: HashMap::default(), spare_list: VecDeque::new(), ended: VecDeque::new() }
    }
}

/// Adding jobs, and posting them.
impl<K: Copy + Eq + Hash, T> RmaQueue<K, T> {
    /// Adds a job behind those that wait for `target`. It must have bytes to move.
    #[inline]
    pub fn add(&mut self, token: u64, target: K, operation: Native, state: T) -> JobId {
        let (fresh, returned) = (0..bytes_of(operation).len, Vec::new());
        assert!(!fresh.is_empty(), "a job has bytes to move");
        let job = Job { operation, state, value: 0, token, target, fresh, returned, holds: 0, failure: None };
        let id = JobId(self.jobs.insert(job));
        self.list(id);
        id
    }

    #[inline]
    fn list(&mut self, id: JobId) {
        let target = self[id].target;
        self.waiting.entry(target).or_insert_with(|| std::mem::take(&mut self.spare_list)).push_back(id);
    }

    #[inline]
    fn unlist(&mut self, id: JobId) {
        let std::collections::hash_map::Entry::Occupied(mut list) = self.waiting.entry(self.jobs[id.0].target) else {
            return;
        };
        if list.get().front() == Some(&id) {
            list.get_mut().pop_front();
        } else {
            list.get_mut().retain(|&other| other != id);
        }
        if list.get().is_empty() {
            self.spare_list = list.remove();
        }
    }

    /// The job whose pieces go to `target` next.
    #[inline]
    pub fn first_for(&self, target: K) -> Option<JobId> {
        self.waiting.get(&target)?.front().copied()
    }

    /// The jobs that have bytes to post to `target`, in order.
    pub fn waiting_for(&self, target: K) -> Vec<JobId> {
        self.waiting.get(&target).into_iter().flatten().copied().collect()
    }

    /// The targets for which a job waits.
    pub fn targets(&self) -> Vec<K> {
        self.waiting.keys().copied().collect()
    }

    /// How many those are.
    #[inline(always)]
    pub fn target_count(&self) -> usize {
        self.waiting.len()
    }

    /// Notes that the first `len` of a job's [unposted](Job::unposted) bytes are in flight. The piece holds the job.
    #[inline]
    pub fn posted(&mut self, id: JobId, len: usize) {
        let job = &mut self[id];
        job.returned.last_mut().unwrap_or(&mut job.fresh).start += len;
        job.returned.pop_if(|piece| piece.start == piece.end);
        job.holds += 1;
        if job.unposted().is_empty() {
            self.unlist(id);
        }
    }

    /// Keeps a job from ending until one more [`release`](Self::release).
    pub fn hold(&mut self, id: JobId) {
        self[id].holds += 1;
    }

    /// Whether jobs wait, and nothing is in flight whose completion would bring them further.
    pub fn is_starved(&self) -> bool {
        !self.waiting.is_empty() && self.jobs.iter().all(|(_, job)| job.holds == 0)
    }
}

/// Ending jobs.
impl<K: Copy + Eq + Hash, T> RmaQueue<K, T> {
    /// Takes one hold off a job, as when a piece of it has completed.
    #[inline]
    pub fn release(&mut self, id: JobId) {
        self[id].holds -= 1;
        self.end_if_over(id);
    }

    #[inline]
    fn end_if_over(&mut self, id: JobId) {
        let job = &mut self.jobs[id.0];
        if job.holds == 0 && job.unposted().is_empty() {
            self.ended.push_back((job.token, job.failure.take().unwrap_or(Accessed::Done(job.value))));
            self.jobs.remove(id.0);
        }
    }

    /// Releases a piece that has had no effect. It is posted again, unless its job has failed.
    pub fn give_back(&mut self, id: JobId, piece: Range<usize>) {
        let job = &mut self[id];
        if job.failure.is_none() {
            let is_listed = !job.unposted().is_empty();
            job.returned.push(piece);
            if !is_listed {
                self.list(id);
            }
        } else if matches!(job.operation, Native::Atomic(..)) {
            job.failure = Some(Accessed::Undone);
        }
        self.release(id);
    }

    /// Posts no more of a job, which ends with `failure` once nothing holds it. `Unknown` outweighs `Undone`.
    pub fn fail(&mut self, id: JobId, failure: Accessed) {
        if !self[id].unposted().is_empty() {
            self.unlist(id);
        }
        let job = &mut self[id];
        job.fresh.end = job.fresh.start;
        job.returned.clear();
        if !matches!(job.failure, Some(Accessed::Unknown(_))) {
            job.failure = Some(failure);
        }
        self.end_if_over(id);
    }

    /// Posts no more of the jobs with this token. Those that are wholly in flight end as they would have.
    pub fn stop(&mut self, token: u64) {
        let stopped = self.jobs.iter().filter(|(_, job)| job.token == token && !job.unposted().is_empty());
        for (index, has_written) in
            stopped.map(|(index, job)| (index, job.is_put() && job.has_begun())).collect::<Vec<_>>()
        {
            let in_part = || Accessed::Unknown("the put was stopped on its way".into());
            self.fail(JobId(index), if has_written { in_part() } else { Accessed::Undone });
        }
    }

    /// How many jobs have ended and have not been reported.
    #[inline(always)]
    pub fn ended_count(&self) -> usize {
        self.ended.len()
    }

    /// Reports those. Returns whether there was any.
    ///
    /// # Safety
    /// The port has released a piece only after its device had finished with it, and has failed or given back each
    /// piece that did not succeed.
    #[inline]
    pub unsafe fn report(&mut self, sink: &mut dyn Sink) -> bool {
        let has_ended = !self.ended.is_empty();
        while let Some((token, outcome)) = self.ended.pop_front() {
            // SAFETY: a job ends once, when nothing holds it. By the caller's promise one that is done is whole.
            unsafe { sink.accessed(token, outcome) };
        }
        has_ended
    }
}

impl<K, T> Index<JobId> for RmaQueue<K, T> {
    type Output = Job<K, T>;

    #[inline]
    fn index(&self, id: JobId) -> &Job<K, T> {
        &self.jobs[id.0]
    }
}

impl<K, T> IndexMut<JobId> for RmaQueue<K, T> {
    #[inline]
    fn index_mut(&mut self, id: JobId) -> &mut Job<K, T> {
        &mut self.jobs[id.0]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: Region = Region { start: std::ptr::null_mut(), len: 100, kind: crate::memory::MemoryKind::Host };

    fn ended(queue: &mut RmaQueue<char, ()>) -> Vec<String> {
        queue.ended.drain(..).map(|(token, outcome)| format!("{token} {outcome:?}")).collect()
    }

    #[test]
    fn a_job_ends_when_each_byte_has_moved_and_a_piece_that_comes_back_goes_first() {
        let mut queue = RmaQueue::default();
        let [first, second] = [1, 2].map(|token| queue.add(token, 'a', Native::Get(BYTES), ()));
        queue.posted(first, 60);
        queue.give_back(first, 0..60);
        assert_eq!(queue[first].unposted(), 0..60);
        queue.posted(first, 60);
        queue.posted(first, 40);
        assert_eq!((queue.first_for('a'), queue.first_for('b')), (Some(second), None));
        queue.give_back(first, 60..100);
        queue.release(first);
        assert_eq!((queue.waiting_for('a'), queue.ended_count()), (vec![second, first], 0));
        queue.posted(first, 40);
        queue.release(first);
        assert_eq!(ended(&mut queue), ["1 Done(0)"]);
    }

    #[test]
    fn a_stopped_job_waits_for_its_pieces_and_only_a_put_that_has_begun_is_in_doubt() {
        let mut queue = RmaQueue::default();
        let begun = queue.add(1, 'a', Native::Put(BYTES), ());
        queue.add(2, 'a', Native::Put(BYTES), ());
        queue.add(3, 'b', Native::Get(BYTES), ());
        queue.add(3, 'b', Native::Get(BYTES), ());
        queue.posted(begun, 10);
        for token in 1..=3 {
            queue.stop(token);
        }
        assert_eq!(ended(&mut queue), ["2 Undone", "3 Undone", "3 Undone"]);
        assert_eq!(queue.target_count(), 0);
        queue.release(begun);
        assert_eq!(ended(&mut queue), ["1 Unknown(\"the put was stopped on its way\")"]);
    }
}
