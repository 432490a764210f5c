//! Gather and scatter on a binomial tree, and Bruck's allgather.
//!
//! Each takes a logarithmic number of steps, and passes each byte through the root, or into each rank, just once. So one
//! algorithm serves both short and long data. The algorithms keep the blocks in the order of the ring, whose first rank
//! is the root, because a subtree's blocks are then contiguous.

use weftline::{Element, Result, Worker};

use crate::Group;
use crate::blocks::{Blocks, check_len, hash_counts};
use crate::call::Call;
use crate::failure::{Failure, Outcome};
use crate::position::distances;
use crate::wire::{Arguments, Operation};

impl Group {
    /// Collects every rank's `mine` in the root's `all`, in the order of the ranks.
    ///
    /// `mine` has the same length at every rank, and the root's `all` has room for exactly that many elements of each.
    /// The other ranks' `all` is not used, and may be empty.
    #[doc(alias = "MPI_Gather")]
    pub fn gather<T: Element>(&mut self, worker: &mut Worker, root: usize, mine: &[T], all: &mut [T]) -> Result<()> {
        let arguments = Arguments { operation: Operation::Gather, root, size: size_of_val(mine) };
        self.run(worker, arguments, |call, _| call.gather(root, mine, all, &Blocks::each(mine.len())))
    }

    /// As [`gather`](Self::gather), where rank `r` gives `counts[r]` elements. Every rank passes the same `counts`.
    #[doc(alias = "MPI_Gatherv")]
    pub fn gatherv<T: Element>(
        &mut self,
        worker: &mut Worker,
        root: usize,
        mine: &[T],
        all: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        let arguments = Arguments { operation: Operation::Gatherv, root, size: hash_counts::<T>(counts) };
        self.run(worker, arguments, |call, _| {
            call.gather(root, mine, all, &Blocks::of_counts(counts, call.position.size, root)?)
        })
    }

    /// Cuts the root's `all` into equal parts, and gives each rank its part in `mine`.
    ///
    /// `mine` has the same length at every rank. The other ranks' `all` is not used, and may be empty.
    #[doc(alias = "MPI_Scatter")]
    pub fn scatter<T: Element>(&mut self, worker: &mut Worker, root: usize, all: &[T], mine: &mut [T]) -> Result<()> {
        let arguments = Arguments { operation: Operation::Scatter, root, size: size_of_val(mine) };
        self.run(worker, arguments, |call, _| call.scatter(root, all, &Blocks::each(mine.len()), mine))
    }

    /// As [`scatter`](Self::scatter), where rank `r` gets `counts[r]` elements. Every rank passes the same `counts`.
    #[doc(alias = "MPI_Scatterv")]
    pub fn scatterv<T: Element>(
        &mut self,
        worker: &mut Worker,
        root: usize,
        all: &[T],
        mine: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        let arguments = Arguments { operation: Operation::Scatterv, root, size: hash_counts::<T>(counts) };
        self.run(worker, arguments, |call, _| {
            call.scatter(root, all, &Blocks::of_counts(counts, call.position.size, root)?, mine)
        })
    }

    /// Collects every rank's `mine` in every rank's `all`, in the order of the ranks.
    ///
    /// `mine` has the same length at every rank, and `all` has room for exactly that many elements of each.
    #[doc(alias = "MPI_Allgather")]
    pub fn allgather<T: Element>(&mut self, worker: &mut Worker, mine: &[T], all: &mut [T]) -> Result<()> {
        let arguments = Arguments { operation: Operation::Allgather, root: 0, size: size_of_val(mine) };
        self.run(worker, arguments, |call, _| {
            let blocks = Blocks::each(mine.len());
            call.place_own_block(mine, all, &blocks)?;
            call.allgather(all, &blocks)
        })
    }

    /// As [`allgather`](Self::allgather), where rank `r` gives `counts[r]` elements. Every rank passes the same `counts`.
    ///
    /// ```
    /// # let mut worker = weftline::context()?.worker()?;
    /// # let job = weftline::Job::join(&mut worker)?;
    /// # let mut world = weftline_collectives::Group::world(&mut worker, &job)?;
    /// let mine = vec![0.5; world.rank() + 1];
    /// // Where the ranks do not know each other's counts, one allgather tells them.
    /// let mut counts = vec![0; world.size()];
    /// world.allgather(&mut worker, &[mine.len()], &mut counts)?;
    ///
    /// let mut all = vec![0.0; counts.iter().sum()];
    /// world.allgatherv(&mut worker, &mine, &mut all, &counts)?;
    /// assert!(all.iter().all(|&value| value == 0.5));
    /// # Ok::<_, weftline::Error>(())
    /// ```
    #[doc(alias = "MPI_Allgatherv")]
    pub fn allgatherv<T: Element>(
        &mut self,
        worker: &mut Worker,
        mine: &[T],
        all: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        let arguments = Arguments { operation: Operation::Allgatherv, root: 0, size: hash_counts::<T>(counts) };
        self.run(worker, arguments, |call, _| {
            let blocks = Blocks::of_counts(counts, call.position.size, 0)?;
            call.place_own_block(mine, all, &blocks)?;
            call.allgather(all, &blocks)
        })
    }
}

impl Call<'_> {
    /// Checks the lengths of both buffers, and copies `mine` to its place in `all`.
    fn place_own_block<T: Element>(&self, mine: &[T], all: &mut [T], blocks: &Blocks) -> Outcome {
        let own = blocks.block(self.position.index);
        check_len("mine", mine, own.len())?;
        check_len("all", all, blocks.start(self.position.size))?;
        all[own].copy_from_slice(mine);
        Ok(())
    }

    fn gather<T: Element>(&mut self, root: usize, mine: &[T], all: &mut [T], blocks: &Blocks) -> Outcome {
        let position = self.position;
        let Some(parent) = position.parent() else {
            self.place_own_block(mine, all, blocks)?;
            self.gather_in_place(all, blocks)?;
            all.rotate_left(blocks.start(position.size - root));
            return Ok(());
        };
        check_len("mine", mine, blocks.block(position.index).len())?;
        if position.subtree().len() == 1 {
            return self.send(parent, mine);
        }
        let mut subtree = self.room_for_subtree(blocks)?;
        subtree[..mine.len()].copy_from_slice(mine);
        self.gather_in_place(&mut subtree, blocks)
    }

    fn scatter<T: Element>(&mut self, root: usize, all: &[T], blocks: &Blocks, mine: &mut [T]) -> Outcome {
        let position = self.position;
        check_len("mine", mine, blocks.block(position.index).len())?;
        let Some(parent) = position.parent() else {
            check_len("all", all, blocks.start(position.size))?;
            let (before_root, from_root) = all.split_at(all.len() - blocks.start(position.size - root));
            mine.copy_from_slice(&from_root[..mine.len()]);
            let in_ring_order = if before_root.is_empty() { all } else { &[from_root, before_root].concat() };
            return self.send_subtrees(in_ring_order, blocks);
        };
        if position.subtree().len() == 1 {
            return self.receive(parent, mine);
        }
        let mut subtree = self.room_for_subtree(blocks)?;
        self.scatter_in_place(&mut subtree, blocks)?;
        mine.copy_from_slice(&subtree[..mine.len()]);
        Ok(())
    }

    /// The other ranks' counts have not been checked against any buffer here, so the allocation may be absurd.
    fn room_for_subtree<T: Element>(&self, blocks: &Blocks) -> Outcome<Vec<T>> {
        let len = blocks.span(self.position.subtree()).len();
        let mut subtree = Vec::new();
        subtree.try_reserve_exact(len).map_err(|cause| {
            Failure::Argument(format!("cannot allocate the {len} elements that pass through this rank: {cause}"))
        })?;
        subtree.resize(len, T::new_zeroed());
        Ok(subtree)
    }

    /// Fills `subtree`, which starts with this rank's block, with the blocks of the ranks below, and sends it up.
    pub fn gather_in_place<T: Element>(&mut self, subtree: &mut [T], blocks: &Blocks) -> Outcome {
        let own = blocks.start(self.position.index);
        for child in self.position.children() {
            let span = blocks.span(child.subtree);
            self.receive(child.rank, &mut subtree[span.start - own..span.end - own])?;
        }
        self.position.parent().map_or(Ok(()), |parent| self.send(parent, subtree))
    }

    /// Receives the blocks of this rank and of the ranks below it into `subtree`, and sends the latter down.
    pub fn scatter_in_place<T: Element>(&mut self, subtree: &mut [T], blocks: &Blocks) -> Outcome {
        if let Some(parent) = self.position.parent() {
            self.receive(parent, subtree)?;
        }
        self.send_subtrees(subtree, blocks)
    }

    fn send_subtrees<T: Element>(&mut self, subtree: &[T], blocks: &Blocks) -> Outcome {
        let own = blocks.start(self.position.index);
        for child in self.position.children().rev() {
            let span = blocks.span(child.subtree);
            self.send(child.rank, &subtree[span.start - own..span.end - own])?;
        }
        Ok(())
    }

    /// Fills `all`, in which this rank's block is in place. Each step doubles the run of blocks that a rank has.
    pub fn allgather<T: Element>(&mut self, all: &mut [T], blocks: &Blocks) -> Outcome {
        let position = self.position;
        for distance in distances(position.size) {
            let [near, far] = blocks.runs_of_step(all, position, distance);
            self.exchange_pieces(position.behind(distance), near.map(|piece| &*piece), position.ahead(distance), far)?;
        }
        Ok(())
    }
}
