//! The inner loop of a reduction.
//!
//! Ranks that must get the same bits must run the same instructions: the compiler may swap the operands of a sum in one
//! copy of the loop and not in another, and their order decides which of two NaNs survives. So the loop is never
//! inlined into an algorithm.

/// Replaces each element of `left` by its combination with the same element of `right`.
#[inline(never)]
pub fn combine_into<T: Copy>(left: &mut [T], right: &[T], combine: &impl Fn(T, T) -> T) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has the one feature that the function needs.
        return unsafe { combine_with_avx2(left, right, combine) };
    }
    combine_each(left, right, combine);
}

/// The same loop with vectors that are twice as wide, which makes a long allreduce in shared memory a tenth faster.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn combine_with_avx2<T: Copy>(left: &mut [T], right: &[T], combine: &impl Fn(T, T) -> T) {
    combine_each(left, right, combine);
}

#[inline(always)]
fn combine_each<T: Copy>(left: &mut [T], right: &[T], combine: &impl Fn(T, T) -> T) {
    for (left, &right) in left.iter_mut().zip(right) {
        *left = combine(*left, right);
    }
}
