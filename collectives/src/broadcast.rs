//! Broadcast: down a binomial tree, or for long data a scatter and then an allgather.

use weftline::zerocopy::IntoBytes;
use weftline::{Element, Result, Worker};

use crate::Group;
use crate::blocks::Blocks;
use crate::call::Call;
use crate::failure::Outcome;
use crate::wire::{Arguments, Operation};

/// From this many bytes on, the root sends the data twice at most, in place of once to each of its children.
const SCATTER_FROM: usize = 64 << 10;

impl Group {
    /// Copies the root's `data` into every other rank's, which must have the same length.
    ///
    /// ```
    /// # let mut worker = weftline::context()?.worker()?;
    /// # let job = weftline::Job::join(&mut worker)?;
    /// # let mut world = weftline_collectives::Group::world(&mut worker, &job)?;
    /// let mut steps = if world.rank() == 0 { [100u32] } else { [0] };
    /// world.broadcast(&mut worker, 0, &mut steps)?;
    /// assert_eq!(steps, [100]);
    /// # Ok::<_, weftline::Error>(())
    /// ```
    #[doc(alias("MPI_Bcast", "bcast"))]
    pub fn broadcast<T: Element>(&mut self, worker: &mut Worker, root: usize, data: &mut [T]) -> Result<()> {
        let bytes = data.as_mut_bytes();
        self.run(worker, Arguments { operation: Operation::Broadcast, root, size: bytes.len() }, |call, _| {
            if bytes.len() < SCATTER_FROM || call.position.size <= 2 {
                return call.broadcast_down_tree(bytes);
            }
            let blocks = Blocks::even(bytes.len(), call.position.size);
            call.scatter_in_place(&mut bytes[blocks.span(call.position.subtree())], &blocks)?;
            call.allgather(bytes, &blocks)
        })
    }
}

impl Call<'_> {
    #[inline]
    fn broadcast_down_tree(&mut self, bytes: &mut [u8]) -> Outcome {
        if let Some(parent) = self.position.parent() {
            self.receive(parent, bytes)?;
        }
        self.position.children().rev().try_for_each(|child| self.send(child.rank, bytes))
    }
}
