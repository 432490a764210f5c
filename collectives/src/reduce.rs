//! Reduce and allreduce: a binomial tree and recursive doubling for short data, and Rabenseifner's algorithms for long.
//!
//! Rabenseifner's algorithms begin with a reduce-scatter, which leaves each rank with one block of the result, and then
//! gather or allgather the blocks. The reduce-scatter here is the allgather run backwards, which takes the least bytes
//! for any number of ranks.

use weftline::{Element, Result, Worker};

use crate::Group;
use crate::blocks::Blocks;
use crate::call::Call;
use crate::combine::combine_into;
use crate::combiner::Combiner;
use crate::failure::Outcome;
use crate::position::distances;
use crate::scratch::Scratch;
use crate::wire::{Arguments, Operation};

/// A reduction of more bytes than this begins with a reduce-scatter.
const LONGEST_SHORT: usize = 32 << 10;
/// Long data is reduced in segments, so that it is still in the cache when it is gathered and the scratch memory stays
/// small. A segment has this many bytes for each rank, up to the longest segment.
const BLOCK_BYTES: usize = 256 << 10;
const LONGEST_SEGMENT: usize = 8 << 20;

impl Group {
    /// Combines the ranks' `data`, element by element, and leaves the result in the root's. The other ranks' `data` is
    /// not changed. `combine` is as for [`allreduce`](Self::allreduce).
    #[doc(alias = "MPI_Reduce")]
    pub fn reduce<T: Element>(
        &mut self,
        worker: &mut Worker,
        root: usize,
        data: &mut [T],
        combine: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        let size = size_of_val(data);
        self.run(worker, Arguments { operation: Operation::Reduce, root, size }, |call, scratch| {
            if size <= LONGEST_SHORT {
                return call.reduce_up_tree(data, scratch, &combine);
            }
            // A rank with short data sends it up the tree and leaves. Only a receive on that tree can notice such a rank.
            call.reduce_up_tree(&mut [], scratch, &combine)?;
            for segment in data.chunks_mut(call.segment_len::<T>()) {
                let blocks = Blocks::even(segment.len(), call.position.size);
                let (partial, incoming) = call.working_copy(segment, scratch);
                call.reduce_scatter(partial, &blocks, incoming, &combine)?;
                call.gather_in_place(&mut partial[blocks.span(call.position.subtree())], &blocks)?;
            }
            Ok(())
        })
    }

    /// Combines the ranks' `data`, element by element, and leaves the result in every rank's.
    ///
    /// `combine` must be associative and commutative, apart from rounding, and the same at every rank. Every rank gets
    /// the same bits. The order of the combinations depends only on the sizes of the group and of the data, so a
    /// second run rounds in the same way.
    ///
    /// ```
    /// # let mut worker = weftline::context()?.worker()?;
    /// # let job = weftline::Job::join(&mut worker)?;
    /// # let mut world = weftline_collectives::Group::world(&mut worker, &job)?;
    /// let mut peaks = [world.rank() as f64, 0.5];
    /// world.allreduce(&mut worker, &mut peaks, f64::max)?;
    /// assert_eq!(peaks, [(world.size() - 1) as f64, 0.5]);
    /// # Ok::<_, weftline::Error>(())
    /// ```
    #[doc(alias = "MPI_Allreduce")]
    pub fn allreduce<T: Element>(
        &mut self,
        worker: &mut Worker,
        data: &mut [T],
        combine: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        let size = size_of_val(data);
        self.run(worker, Arguments { operation: Operation::Allreduce, root: 0, size }, |call, scratch| {
            if size <= LONGEST_SHORT {
                return call.allreduce_by_doubling(data, scratch.elements(data.len()), &combine);
            }
            for segment in data.chunks_mut(call.segment_len::<T>()) {
                let blocks = Blocks::even(segment.len(), call.position.size);
                call.reduce_scatter(segment, &blocks, scratch.elements(segment.len()), &combine)?;
                call.allgather(segment, &blocks)?;
            }
            Ok(())
        })
    }

    /// As [`allreduce`](Self::allreduce), for a single value.
    pub fn allreduce_value<T: Element>(
        &mut self,
        worker: &mut Worker,
        mut value: T,
        combine: impl Fn(T, T) -> T + Sync,
    ) -> Result<T> {
        self.allreduce(worker, std::slice::from_mut(&mut value), combine)?;
        Ok(value)
    }
}

impl Call<'_> {
    fn segment_len<T>(&self) -> usize {
        LONGEST_SEGMENT.min(BLOCK_BYTES * self.position.size).div_ceil(size_of::<T>())
    }

    /// Where a reduce may write its partial results, with `data` in it, and as much room for what it receives. Only the
    /// root works in the caller's buffer.
    fn working_copy<'a, T: Element>(&self, data: &'a mut [T], scratch: &'a mut Scratch) -> (&'a mut [T], &'a mut [T]) {
        let len = data.len();
        if self.position.parent().is_none() {
            return (data, scratch.elements(len));
        }
        let (partial, incoming) = scratch.elements(2 * len).split_at_mut(len);
        partial.copy_from_slice(data);
        (partial, incoming)
    }

    fn reduce_up_tree<T: Element>(
        &mut self,
        data: &mut [T],
        scratch: &mut Scratch,
        combine: &(impl Fn(T, T) -> T + Sync),
    ) -> Outcome {
        let (partial, incoming) = self.working_copy(data, scratch);
        for child in self.position.children() {
            self.receive(child.rank, incoming)?;
            combine_into(partial, incoming, combine);
        }
        self.position.parent().map_or(Ok(()), |parent| self.send(parent, partial))
    }

    /// Recursive doubling among the largest power of two of ranks. Each further rank hands its data to one of those, and
    /// gets the result back.
    #[inline]
    fn allreduce_by_doubling<T: Element>(
        &mut self,
        data: &mut [T],
        incoming: &mut [T],
        combine: &(impl Fn(T, T) -> T + Sync),
    ) -> Outcome {
        let (rank, size) = (self.position.index, self.position.size);
        let doubling = 1 << size.ilog2();
        if rank >= doubling {
            self.send(rank - doubling, data)?;
            return self.receive(rank - doubling, data);
        }
        let guest = Some(rank + doubling).filter(|&guest| guest < size);
        if let Some(guest) = guest {
            self.receive(guest, incoming)?;
            combine_into(data, incoming, combine);
        }
        for distance in distances(doubling) {
            let partner = rank ^ distance;
            self.exchange(partner, data, partner, incoming)?;
            // Both partners put the lower rank's data on the left, and so get the same bits.
            if rank < partner {
                combine_into(data, incoming, combine);
            } else {
                combine_into(incoming, data, combine);
                data.copy_from_slice(incoming);
            }
        }
        guest.map_or(Ok(()), |guest| self.send(guest, data))
    }

    /// Leaves the result for this rank's block in its place in `data`, and partial results in the other blocks. Each step
    /// halves the run of blocks for which a rank is responsible.
    fn reduce_scatter<T: Element>(
        &mut self,
        data: &mut [T],
        blocks: &Blocks,
        incoming: &mut [T],
        combine: &(impl Fn(T, T) -> T + Sync),
    ) -> Outcome {
        let position = self.position;
        for distance in distances(position.size).rev() {
            let [[kept, kept_wrapped], given] = blocks.runs_of_step(data, position, distance);
            let (room, room_wrapped) = incoming[..kept.len() + kept_wrapped.len()].split_at_mut(kept.len());
            let (to, from) = (position.ahead(distance), position.behind(distance));
            let given = given.map(|piece| &*piece);
            // Other transports write straight into a contiguous buffer, and would have to copy for a `Combiner`.
            if self.watch.members.shares_memory_with(from, self.worker) {
                let mut combiners =
                    [Combiner::new(kept, room, combine), Combiner::new(kept_wrapped, room_wrapped, combine)];
                self.transfer_pieces(to, given, from, combiners.each_mut().map(Combiner::room))?;
                combiners.into_iter().for_each(Combiner::finish);
            } else {
                self.exchange_pieces(to, given, from, [room, room_wrapped])?;
                combine_into(kept, room, combine);
                combine_into(kept_wrapped, room_wrapped, combine);
            }
        }
        Ok(())
    }
}
