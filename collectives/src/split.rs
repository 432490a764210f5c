//! Splitting a group.

use weftline::{Result, Worker};

use crate::Group;
use crate::blocks::Blocks;
use crate::position::Position;
use crate::wire::{Arguments, Operation};

impl Group {
    /// Gives each rank a new group of the ranks that passed the same `color`, ordered by `key` and then by their ranks
    /// here. A rank that wants no group passes a color of its own and drops the result.
    ///
    /// The two groups are independent: either can be revoked or dropped while the other goes on.
    ///
    /// ```
    /// # let mut worker = weftline::context()?.worker()?;
    /// # let job = weftline::Job::join(&mut worker)?;
    /// # let mut world = weftline_collectives::Group::world(&mut worker, &job)?;
    /// // The ranks form a grid with four columns.
    /// let (row, column) = (world.rank() / 4, world.rank() % 4);
    /// let my_row = world.split(&mut worker, row, column)?;
    /// assert_eq!(my_row.rank(), column);
    /// # Ok::<_, weftline::Error>(())
    /// ```
    #[doc(alias = "MPI_Comm_split")]
    pub fn split(&mut self, worker: &mut Worker, color: usize, key: usize) -> Result<Self> {
        let (rank, size, color) = (self.rank(), self.size(), color as u64);
        let mut connected = None;
        let outcome = self.run(worker, Arguments { operation: Operation::Split, root: 0, size: 0 }, |call, _| {
            let mut choices = vec![[0; 2]; size];
            choices[rank] = [color, key as u64];
            call.allgather(&mut choices, &Blocks::each(1))?;
            let mut ranks: Vec<_> = (0..size).filter(|&other| choices[other][0] == color).collect();
            ranks.sort_by_key(|&other| choices[other][1]);
            let members = call.watch.members.subset(call.watch.number, color, &ranks);

            // This connects the new neighbours. They need not be neighbours here, so a barrier of all ranks follows.
            call.barrier_among(Position::new(ranks.len(), members.rank, 0), |rank| ranks[rank])?;
            connected = Some(Self::of_members(members));
            call.barrier()
        });
        if let (Err(_), Some(group)) = (&outcome, &mut connected) {
            // Other ranks may have passed the last barrier, and would wait for this one in the new group.
            group.revoke(worker);
        }
        outcome.map(|()| connected.expect("the call has run to its end"))
    }
}
