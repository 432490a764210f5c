//! The dissemination barrier.

use weftline::{Result, Worker};

use crate::Group;
use crate::call::Call;
use crate::failure::Outcome;
use crate::position::{Position, distances};
use crate::wire::{Arguments, Operation};

impl Group {
    /// Returns once every rank has called it.
    #[doc(alias = "MPI_Barrier")]
    pub fn barrier(&mut self, worker: &mut Worker) -> Result<()> {
        self.run(worker, Arguments { operation: Operation::Barrier, root: 0, size: 0 }, |call, _| call.barrier())
    }
}

impl Call<'_> {
    #[inline]
    pub fn barrier(&mut self) -> Outcome {
        self.barrier_among(self.position, |rank| rank)
    }

    /// A barrier among some of the ranks, which form a ring of their own. `rank_in_group` translates their ranks.
    #[inline]
    pub fn barrier_among(&mut self, position: Position, rank_in_group: impl Fn(usize) -> usize) -> Outcome {
        for distance in distances(position.size) {
            let (to, from) = (rank_in_group(position.ahead(distance)), rank_in_group(position.behind(distance)));
            self.exchange::<u8>(to, &[], from, &mut [])?;
        }
        Ok(())
    }
}
