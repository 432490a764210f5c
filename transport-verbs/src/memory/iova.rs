//! The addresses under which peers reach registered memory. An iova whose key was revoked is never given again.
//!
//! Deregistering an MR does not revoke its rkey for good: mlx5 gives the same rkey to the very next registration. So
//! each MR that a peer gets a key for has iovas of its own, and the device refuses an old key for its address. They
//! lie above every virtual address, so such a key also misses the MRs that are registered under theirs.

use std::collections::HashMap;
use std::ops::Range;

use parking_lot::Mutex;

/// Iovas are given in blocks of 2 GiB, within which a byte has the offset of its virtual address. Drivers need that:
/// mlx4 picks a page size of up to 2 GiB from the virtual address, and the device applies it to the iova.
const BLOCK_BITS: u32 = 31;
/// Virtual addresses have at most 57 bits.
const FIRST_BLOCK: u64 = 1 << (57 - BLOCK_BITS);
const END_BLOCK: u64 = 1 << (63 - BLOCK_BITS);

/// The iovas of one registration, the same on every rail. Dropping it leaves them unused for ever.
pub struct Iova {
    blocks: Range<u64>,
    /// The block of virtual addresses that the first of `blocks` stands for.
    virtual_block: u64,
}

impl Iova {
    /// The iova of the byte at this virtual address.
    pub fn of(&self, address: usize) -> u64 {
        address as u64 - (self.virtual_block << BLOCK_BITS) + (self.blocks.start << BLOCK_BITS)
    }
}

struct Blocks {
    /// No block from here on was ever given.
    next: u64,
    /// The first block of each run that was given back, by the run's length.
    recycled: HashMap<u64, Vec<u64>>,
}

/// A context's supply of iovas.
pub struct Iovas(Mutex<Blocks>);

impl Iovas {
    /// Starts at a random block, so that the keys of another context, or of a process that has died, miss too.
    /// At least 2^31 blocks follow it.
    pub fn new(random: u64) -> Self {
        let next = FIRST_BLOCK + random % (END_BLOCK / 2 - FIRST_BLOCK);
        Self(Mutex::new(Blocks { next, recycled: HashMap::new() }))
    }

    /// Iovas for these virtual addresses, or `None` if all are used up.
    pub fn take(&self, addresses: &Range<usize>) -> Option<Iova> {
        let virtual_block = addresses.start as u64 >> BLOCK_BITS;
        let count = (addresses.end as u64).div_ceil(1 << BLOCK_BITS) - virtual_block;
        let mut blocks = self.0.lock();
        let first = match blocks.recycled.get_mut(&count).and_then(Vec::pop) {
            Some(first) => first,
            None if blocks.next + count > END_BLOCK => return None,
            None => {
                blocks.next += count;
                blocks.next - count
            }
        };
        Some(Iova { blocks: first..first + count, virtual_block })
    }

    /// Takes back iovas that no peer will use again, such as those of a message that was received.
    pub fn recycle(&self, iova: Iova) {
        let Range { start, end } = iova.blocks;
        self.0.lock().recycled.entry(end - start).or_default().push(start);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BLOCK: usize = 1 << BLOCK_BITS;

    #[test]
    fn iovas_keep_their_offset_in_a_block_and_return_only_when_recycled() {
        let iovas = Iovas::new(0);
        let straddling = 7 * BLOCK - 5..7 * BLOCK + 5;
        let first = iovas.take(&straddling).unwrap();
        assert_eq!(first.of(straddling.start), (1 << 57) + BLOCK as u64 - 5);
        assert_eq!(first.of(straddling.end), (1 << 57) + BLOCK as u64 + 5);
        let second = iovas.take(&straddling).unwrap();
        assert_eq!(second.of(straddling.start) - first.of(straddling.start), 2 * BLOCK as u64);
        let recycled = second.blocks.clone();
        iovas.recycle(second);
        assert_eq!(iovas.take(&(0..BLOCK)).unwrap().blocks, recycled.end..recycled.end + 1);
        assert_eq!(iovas.take(&straddling).unwrap().blocks, recycled);
        assert_eq!(iovas.take(&straddling).unwrap().blocks.start, recycled.end + 1);
    }

    #[test]
    fn the_supply_ends_rather_than_starts_again() {
        let iovas = Iovas::new(u64::MAX);
        assert!(iovas.0.lock().next < END_BLOCK / 2);
        iovas.0.lock().next = END_BLOCK - 1;
        assert_eq!(iovas.take(&(8..9)).unwrap().of(8), (1 << 63) - BLOCK as u64 + 8);
        assert!(iovas.take(&(8..9)).is_none());
    }
}
