//! A binary tree of a job's ranks, along which their addresses are gathered.
//!
//! Each subtree is a run of ranks that starts with its root. So a rank's own line, followed by its children's lines, is
//! in the order of ranks, and most edges stay within a host.

use std::time::Duration;

use weftline_core::Address;

/// What carries lines between neighbours in the tree.
pub trait Courier {
    /// Starts to listen, and gives the address at which it does.
    fn open(&mut self) -> Option<Address>;

    /// Sends `own` and then the children's bytes to the parent. Returns what the root has gathered in that way, after
    /// passing it on to the children.
    fn all_gather(
        &mut self,
        parent: Option<&Address>,
        children: &[Address],
        own: &[u8],
        timeout: Duration,
    ) -> Option<Vec<u8>>;

    /// Stops listening, so that neighbours that wait for this rank give up.
    fn close(&mut self);
}

/// The parent and the children of `rank`.
pub fn neighbours(rank: usize, ranks: usize) -> (Option<usize>, Vec<usize>) {
    let (mut parent, mut subtree) = (None, 0..ranks);
    loop {
        let middle = subtree.start + 1 + subtree.len() / 2;
        let halves = [subtree.start + 1..middle, middle..subtree.end];
        let Some(half) = halves.iter().find(|half| half.contains(&rank)) else {
            return (parent, halves.into_iter().filter(|half| !half.is_empty()).map(|half| half.start).collect());
        };
        parent = Some(subtree.start);
        subtree = half.clone();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gathering_gives_every_rank_in_order_within_logarithmic_depth() {
        fn gather(rank: usize, ranks: usize, depth: u32) -> Vec<usize> {
            assert!(depth <= ranks.ilog2());
            let children = neighbours(rank, ranks).1;
            assert!(children.iter().all(|&child| neighbours(child, ranks).0 == Some(rank)));
            [rank].into_iter().chain(children.into_iter().flat_map(|child| gather(child, ranks, depth + 1))).collect()
        }
        for ranks in (1..70).chain([1000]) {
            assert_eq!(gather(0, ranks, 0), (0..ranks).collect::<Vec<_>>());
        }
    }
}
