//! Each collective with known inputs, checked against what a plain loop over those inputs gives.

use weftline::{Result, Worker};
use weftline_collectives::Group;

/// Twelve bytes, so that no block or segment ends at a power of two.
type Item = [u32; 3];
const UNTOUCHED: Item = [0xDEAD; 3];

/// Lengths in items. Each is past the length at which some algorithm changes.
pub const LONG_BLOCK: usize = 50;
pub const LONG_VECTOR: usize = 5_503;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    Barrier,
    Broadcast,
    Reduce,
    Allreduce,
    Gather,
    Gatherv,
    Scatter,
    Scatterv,
    Allgather,
    Allgatherv,
    Alltoall,
    Alltoallv,
    Split,
}

use Collective::*;

pub const COLLECTIVES: [Collective; 13] = [
    Barrier, Broadcast, Reduce, Allreduce, Gather, Gatherv, Scatter, Scatterv, Allgather, Allgatherv, Alltoall,
    Alltoallv, Split,
];

/// The data that `from` has for `to`.
fn items(from: usize, to: usize, len: usize) -> Vec<Item> {
    let start = fastrand::Rng::with_seed((from << 32 | to) as u64).u32(..);
    (0..len as u32).map(|at| [start.wrapping_add(at), start.wrapping_mul(at + 1), from as u32]).collect()
}

fn combine(a: Item, b: Item) -> Item {
    [a[0].wrapping_add(b[0]), a[1] ^ b[1], a[2].max(b[2])]
}

impl Collective {
    /// A length at which it uses its algorithm for long data.
    pub fn long_len(self) -> usize {
        if matches!(self, Broadcast | Reduce | Allreduce) { LONG_VECTOR } else { LONG_BLOCK }
    }

    pub fn has_root(self) -> bool {
        matches!(self, Broadcast | Reduce | Gather | Gatherv | Scatter | Scatterv)
    }

    /// Makes the call with `len` items for each rank, or up to twice that where counts vary. It panics if the call
    /// succeeds with a wrong result.
    pub fn check(self, group: &mut Group, worker: &mut Worker, root: usize, len: usize) -> Result<()> {
        let (rank, ranks) = (group.rank(), 0..group.size());
        let varies = matches!(self, Gatherv | Scatterv | Allgatherv | Alltoallv);
        let count = |from: usize, to: usize| if varies { (from + 2 * to + 1) % 3 * len } else { len };
        let block = |from, to| items(from, to, count(from, to));
        let counts: Vec<_> = ranks.clone().map(|other| count(other, 0)).collect();
        let every_block = || ranks.clone().flat_map(|other| block(other, 0)).collect::<Vec<_>>();
        let at_root = |all: &dyn Fn() -> Vec<Item>| if rank == root { all() } else { Vec::new() };
        let mine = block(rank, 0);

        let expected = match self {
            Barrier => return group.barrier(worker),
            Split => return check_split(group, worker, len),
            Broadcast => block(root, 0),
            Reduce if rank != root => mine.clone(),
            Reduce | Allreduce => ranks.clone().skip(1).fold(block(0, 0), |total, other| {
                total.into_iter().zip(block(other, 0)).map(|(a, b)| combine(a, b)).collect()
            }),
            Gather | Gatherv => at_root(&every_block),
            Scatter | Scatterv => mine.clone(),
            Allgather | Allgatherv => every_block(),
            Alltoall | Alltoallv => ranks.clone().flat_map(|from| block(from, rank)).collect(),
        };
        let is_in_place = matches!(self, Broadcast | Reduce | Allreduce);
        let mut output = if is_in_place { mine.clone() } else { vec![UNTOUCHED; expected.len()] };
        let outgoing = || ranks.clone().flat_map(|to| block(rank, to)).collect::<Vec<_>>();
        match self {
            Barrier | Split => unreachable!("these have no data"),
            Broadcast => group.broadcast(worker, root, &mut output),
            Reduce => group.reduce(worker, root, &mut output, combine),
            Allreduce => group.allreduce(worker, &mut output, combine),
            Gather => group.gather(worker, root, &mine, &mut output),
            Gatherv => group.gatherv(worker, root, &mine, &mut output, &counts),
            Scatter => group.scatter(worker, root, &at_root(&every_block), &mut output),
            Scatterv => group.scatterv(worker, root, &at_root(&every_block), &mut output, &counts),
            Allgather => group.allgather(worker, &mine, &mut output),
            Allgatherv => group.allgatherv(worker, &mine, &mut output, &counts),
            Alltoall => group.alltoall(worker, &outgoing(), &mut output),
            Alltoallv => {
                let send_counts: Vec<_> = ranks.clone().map(|to| count(rank, to)).collect();
                let receive_counts: Vec<_> = ranks.clone().map(|from| count(from, rank)).collect();
                group.alltoallv(worker, &outgoing(), &send_counts, &mut output, &receive_counts)
            }
        }?;
        assert!(output == expected, "{self:?} of {len} items with root {root} is wrong at rank {rank}");
        Ok(())
    }
}

/// Splits into three, with keys that reverse the order and often tie, and uses the new group.
fn check_split(group: &mut Group, worker: &mut Worker, salt: usize) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    let (color, key) = (|rank: usize| (rank * rank + salt * rank) % 3, |rank: usize| (size - rank) / 4);
    let mut expected: Vec<_> = (0..size).filter(|&other| color(other) == color(rank)).collect();
    expected.sort_by_key(|&other| (key(other), other));

    let mut part = group.split(worker, color(rank), key(rank))?;
    assert_eq!(expected[part.rank()], rank);
    assert!(part.peers().iter().eq(expected.iter().map(|&other| &group.peers()[other])));
    let mut ranks = vec![0; part.size()];
    if let Err(error) = part.allgather(worker, &[rank], &mut ranks) {
        // The ranks of the other parts go on to the next call on the whole group.
        return group.barrier(worker).and(Err(error));
    }
    assert_eq!(ranks, expected);
    Ok(())
}
