//! Callbacks that work through a message from its start, as an MPI datatype engine does.

use std::collections::BTreeMap;

use crate::data::{CallbackError, Pack, Unpack};

/// The bytes that a packer is asked for at once. They stay in the second-level cache until they are sent.
const WINDOW: usize = 64 << 10;

/// Produces a message's bytes in runs whose ends it chooses, such as whole elements. [`InOrder`] makes a [`Pack`] of
/// it.
pub trait PackRuns: Send {
    /// The message's length.
    fn packed_len(&self) -> usize;

    /// Writes the next run, which starts at `offset`, to `out`, and returns its length. The packer chooses that length.
    /// If it returns 0, it is called again with a longer `out`. `offset` is where the last run ended, or where an
    /// earlier one did if bytes must be sent again after a failover.
    fn pack_run(&mut self, offset: usize, out: &mut [u8]) -> Result<usize, CallbackError>;
}

/// Adapts a callback that works through a message in order to transfers, which ask for ranges in any order. Around a
/// [`PackRuns`] it is a [`Pack`]. Around an [`Unpack`] it passes on each range only after those before it.
///
/// It buffers one run of a packer, or the pieces for an unpacker that have arrived early on a faster rail.
#[derive(Debug)]
#[doc(alias("generic datatype", "convertor"))]
pub struct InOrder<C> {
    callback: C,
    /// Packing: where each run so far begins, and last where the next does.
    boundaries: Vec<usize>,
    /// Packing: the run that begins at `offset`.
    run: Vec<u8>,
    /// Unpacking: the bytes that the callback has had.
    offset: usize,
    /// Unpacking: pieces that came early, by their offsets.
    early: BTreeMap<usize, Vec<u8>>,
}

impl<C> InOrder<C> {
    /// Wraps a callback that has not been called.
    pub fn new(callback: C) -> Self {
        Self { callback, boundaries: Vec::new(), run: Vec::new(), offset: 0, early: BTreeMap::new() }
    }

    /// The callback.
    pub fn get_mut(&mut self) -> &mut C {
        &mut self.callback
    }
}

impl<C: PackRuns> InOrder<C> {
    /// Packs the run that holds `wanted`, or else the first that has not been packed.
    fn load_run(&mut self, wanted: usize) -> Result<(), CallbackError> {
        self.offset = self.boundaries[..self.boundaries.partition_point(|&at| at <= wanted)].last().map_or(0, |&at| at);
        let left = self.callback.packed_len().saturating_sub(self.offset);
        let mut room = WINDOW.min(left);
        loop {
            self.run.resize(room, 0);
            match self.callback.pack_run(self.offset, &mut self.run)? {
                0 if room < left => room = left.min(2 * room),
                len if len == 0 || len > room => {
                    return Err(format!("it gave {len} bytes at offset {}, with room for {room}", self.offset).into());
                }
                len => break self.run.truncate(len),
            }
        }
        let end = self.offset + self.run.len();
        if let Err(place) = self.boundaries.binary_search(&end) {
            self.boundaries.insert(place, end);
        }
        Ok(())
    }
}

impl<C: PackRuns> Pack for InOrder<C> {
    fn packed_len(&self) -> usize {
        self.callback.packed_len()
    }

    fn pack(&mut self, mut offset: usize, mut out: &mut [u8]) -> Result<(), CallbackError> {
        if out.len() == self.callback.packed_len() && self.callback.pack_run(0, out)? == out.len() {
            return Ok(());
        }
        while !out.is_empty() {
            let held = offset.checked_sub(self.offset).and_then(|skipped| self.run.get(skipped..)).unwrap_or_default();
            let len = held.len().min(out.len());
            if len == 0 {
                self.load_run(offset)?;
                continue;
            }
            out[..len].copy_from_slice(&held[..len]);
            out = &mut out[len..];
            offset += len;
        }
        Ok(())
    }
}

impl<C: Unpack> Unpack for InOrder<C> {
    fn capacity(&self) -> usize {
        self.callback.capacity()
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), CallbackError> {
        if offset != self.offset {
            self.early.insert(offset, bytes.to_vec());
            return Ok(());
        }
        self.callback.unpack(offset, bytes)?;
        self.offset += bytes.len();
        while let Some(piece) = self.early.remove(&self.offset) {
            self.callback.unpack(self.offset, &piece)?;
            self.offset += piece.len();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn byte(offset: usize) -> u8 {
        (offset % 251) as u8
    }

    struct Elements {
        size: usize,
        count: usize,
    }

    impl PackRuns for Elements {
        fn packed_len(&self) -> usize {
            self.size * self.count
        }

        fn pack_run(&mut self, offset: usize, out: &mut [u8]) -> Result<usize, CallbackError> {
            assert_eq!(offset % self.size, 0);
            let len = out.len() / self.size * self.size;
            out[..len].iter_mut().zip(offset..).for_each(|(out, at)| *out = byte(at));
            Ok(len)
        }
    }

    struct Appender(Vec<u8>);

    impl Unpack for Appender {
        fn capacity(&self) -> usize {
            usize::MAX
        }

        fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), CallbackError> {
            assert_eq!(offset, self.0.len());
            self.0.extend(bytes);
            Ok(())
        }
    }

    #[test]
    fn a_packer_that_gives_nothing_fails() {
        struct Stuck;
        impl PackRuns for Stuck {
            fn packed_len(&self) -> usize {
                3 * WINDOW
            }
            fn pack_run(&mut self, _: usize, _: &mut [u8]) -> Result<usize, CallbackError> {
                Ok(0)
            }
        }
        assert!(InOrder::new(Stuck).pack(0, &mut [0; 8]).unwrap_err().to_string().contains("gave 0 bytes"));
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]

        #[test]
        fn whole_elements_serve_any_range(size in 1..3 * WINDOW, ranges in prop::collection::vec((0.0..1.0, 1..9000usize), 1..9)) {
            let mut packer = InOrder::new(Elements { size, count: 6 * WINDOW / size });
            for (place, len) in ranges {
                let start = (place * packer.packed_len() as f64) as usize;
                let mut out = vec![0; len.min(packer.packed_len() - start)];
                packer.pack(start, &mut out).unwrap();
                prop_assert!(out.iter().zip(start..).all(|(&got, at)| got == byte(at)));
                prop_assert!(packer.run.len() <= WINDOW.max(2 * size));
            }
        }

        #[test]
        fn pieces_reach_an_unpacker_in_order(order in Just((0..20).collect::<Vec<usize>>()).prop_shuffle()) {
            let (message, mut unpacker) = ((0..140).map(byte).collect::<Vec<_>>(), InOrder::new(Appender(Vec::new())));
            for piece in order {
                unpacker.unpack(7 * piece, &message[7 * piece..][..7]).unwrap();
            }
            prop_assert_eq!(&unpacker.get_mut().0, &message);
        }
    }
}
