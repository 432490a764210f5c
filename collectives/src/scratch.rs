//! Memory for partial results, which a group keeps so that a reduction allocates nothing.

use weftline::Element;
use weftline::zerocopy::FromBytes;

const CACHE_LINE: usize = 64;

#[derive(Default)]
pub struct Scratch(Vec<u8>);

impl Scratch {
    /// Room for `len` elements, which holds whatever an earlier call left.
    #[inline]
    pub fn elements<T: Element>(&mut self, len: usize) -> &mut [T] {
        const { assert!(size_of::<T>() > 0, "an element must have at least one byte") };
        let (bytes, alignment) = (len * size_of::<T>(), align_of::<T>().max(CACHE_LINE));
        if self.0.len() < bytes + alignment {
            self.0 = vec![0; bytes + alignment];
        }
        let padding = self.0.as_ptr().addr().wrapping_neg() % alignment;
        <[T]>::mut_from_bytes(&mut self.0[padding..][..bytes]).expect("the bytes are aligned and whole elements")
    }
}
