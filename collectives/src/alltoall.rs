//! Alltoall: Bruck's algorithm for short blocks, and a pairwise exchange for long or varying ones.

use weftline::{Element, Result, Worker};

use crate::Group;
use crate::blocks::{Blocks, check_len};
use crate::call::Call;
use crate::failure::{Failure, Outcome};
use crate::position::distances;
use crate::wire::{Arguments, Operation};

/// Blocks of this many bytes or more go straight to their ranks.
const PAIRWISE_FROM: usize = 512;

impl Group {
    /// Cuts `outgoing` into one equal block for each rank and sends each its block. `incoming` gets the blocks that were
    /// meant for this rank, in the order of their senders. Both buffers have the same length at every rank.
    #[doc(alias = "MPI_Alltoall")]
    pub fn alltoall<T: Element>(&mut self, worker: &mut Worker, outgoing: &[T], incoming: &mut [T]) -> Result<()> {
        let (len, ranks) = (outgoing.len(), self.size());
        let arguments = Arguments { operation: Operation::Alltoall, root: 0, size: size_of_val(outgoing) };
        self.run(worker, arguments, |call, _| {
            if len % ranks != 0 {
                return Err(Failure::Argument(format!(
                    "`outgoing` has {len} elements, which {ranks} ranks cannot share"
                )));
            }
            check_len("incoming", incoming, len)?;
            let blocks = Blocks::each(len / ranks);
            if arguments.size / ranks < PAIRWISE_FROM {
                return call.alltoall_by_forwarding(outgoing, incoming, &blocks);
            }
            call.alltoall_pairwise(outgoing, &blocks, incoming, &blocks)
        })
    }

    /// As [`alltoall`](Self::alltoall), where this rank sends `send_counts[r]` elements to rank `r` and receives
    /// `receive_counts[r]` from it. An `alltoall` of the send counts gives the receive counts.
    #[doc(alias = "MPI_Alltoallv")]
    pub fn alltoallv<T: Element>(
        &mut self,
        worker: &mut Worker,
        outgoing: &[T],
        send_counts: &[usize],
        incoming: &mut [T],
        receive_counts: &[usize],
    ) -> Result<()> {
        let (rank, ranks) = (self.rank(), self.size());
        self.run(worker, Arguments { operation: Operation::Alltoallv, root: 0, size: 0 }, |call, _| {
            let (sent, received) =
                (Blocks::of_counts(send_counts, ranks, 0)?, Blocks::of_counts(receive_counts, ranks, 0)?);
            check_len("outgoing", outgoing, sent.start(ranks))?;
            check_len("incoming", incoming, received.start(ranks))?;
            if send_counts[rank] != receive_counts[rank] {
                return Err(Failure::Argument("this rank's send count and receive count for itself differ".into()));
            }
            call.alltoall_pairwise(outgoing, &sent, incoming, &received)
        })
    }
}

impl Call<'_> {
    /// Bruck's algorithm. A block that has `way` ranks to go makes one hop for each bit of `way`. At every rank on its
    /// way it lies where it will lie at its destination: in the place of the rank that is `way` behind.
    fn alltoall_by_forwarding<T: Element>(&mut self, outgoing: &[T], incoming: &mut [T], blocks: &Blocks) -> Outcome {
        let position = self.position;
        let place = |way| blocks.block(position.behind(way));
        for way in 0..position.size {
            incoming[place(way)].copy_from_slice(&outgoing[blocks.block(position.ahead(way))]);
        }
        let (mut leaving, mut arriving) = (Vec::new(), Vec::new());
        for distance in distances(position.size) {
            let places = (0..position.size).filter(|way| way & distance != 0).map(place);
            leaving.clear();
            for place in places.clone() {
                leaving.extend_from_slice(&incoming[place]);
            }
            arriving.resize(leaving.len(), T::new_zeroed());
            self.exchange(position.ahead(distance), &leaving, position.behind(distance), &mut arriving)?;
            for (index, place) in places.enumerate() {
                incoming[place].copy_from_slice(&arriving[blocks.block(index)]);
            }
        }
        Ok(())
    }

    /// Empty blocks are sent too, since that is how counts that disagree are found.
    fn alltoall_pairwise<T: Element>(
        &mut self,
        outgoing: &[T],
        sent: &Blocks,
        incoming: &mut [T],
        received: &Blocks,
    ) -> Outcome {
        let position = self.position;
        incoming[received.block(position.index)].copy_from_slice(&outgoing[sent.block(position.index)]);
        for distance in 1..position.size {
            let (to, from) = (position.ahead(distance), position.behind(distance));
            self.exchange(to, &outgoing[sent.block(to)], from, &mut incoming[received.block(from)])?;
        }
        // Most partners were not neighbours. See `failure` for why that takes a barrier.
        self.barrier()
    }
}
