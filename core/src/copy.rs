//! Copying to and from a transport's buffers.

/// From this length on, it matters how bytes are copied.
pub const LONG: usize = 2048;
const LINE: usize = 64;
/// Up to here a vector loop beats a string instruction, as it starts sooner.
const SHORT_FOR_STRINGS: usize = (8 << 10) + LINE;

/// Starts to fetch the cache line of `address`, which need not be valid.
#[inline(always)]
pub fn prefetch_for_write(address: *const u8) {
    let _address = address.addr();
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing that a program can see, and never faults.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}

/// Starts to fetch the cache line of `address` into the second level, which can wait for more lines at once than the
/// first.
#[inline(always)]
pub fn prefetch_for_copy(address: *const u8) {
    let _address = address.addr();
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as in `prefetch_for_write`.
    unsafe {
        std::arch::asm!("prefetcht1 [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as in `prefetch_for_write`.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}

/// Whether the kernel would be many times slower than usual at copying between these two addresses.
pub fn kernel_copies_slowly(from: u64, to: u64) -> bool {
    #[cfg(target_arch = "x86_64")]
    let affected = *x86::PREFERS_VECTORS;
    #[cfg(not(target_arch = "x86_64"))]
    let affected = false;
    affected && (1..32).contains(&(to.wrapping_sub(from) % 4096))
}

/// As [`copy_shared`](crate::memory::copy_shared), to lines that another core has lately read.
///
/// # Safety
/// As for `copy_shared`.
#[inline]
pub unsafe fn overwrite(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= LONG && x86::has_quick_strings(from, to) {
        // SAFETY: the caller's promise.
        return unsafe { x86::by_string(from, to, len) };
    }
    // SAFETY: the caller's promise.
    unsafe { crate::shared::copy_shared(from, to, len) }
}

/// Whether [`overwrite`] takes whole lines without reading them. A prefetch of those lines then only slows it.
#[inline]
pub fn overwrites_by_string() -> bool {
    #[cfg(target_arch = "x86_64")]
    return *x86::PREFERS_VECTORS;
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Whether a [`copy`] of about `len` bytes is faster once its lines have been fetched from another core.
#[inline]
pub fn gains_from_prefetch(len: usize) -> bool {
    len <= 2 * LINE + SHORT_FOR_STRINGS || !overwrites_by_string()
}

/// `memcpy`, without the call for up to 32 bytes.
///
/// # Safety
/// As for `ptr::copy_nonoverlapping`.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise. Each arm picks a width of at most `len`, so both moves stay within it.
    let both_ends = |width: usize| unsafe {
        std::ptr::copy_nonoverlapping(from, to, width);
        std::ptr::copy_nonoverlapping(from.add(len - width), to.add(len - width), width);
    };
    match len {
        8..=16 => both_ends(8),
        17..=32 => both_ends(16),
        4..8 => both_ends(4),
        2..4 => both_ends(2),
        1 => both_ends(1),
        0 => {}
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the caller's promise.
        LONG.. => unsafe { x86::copy_long(from, to, len) },
        // SAFETY: the caller's promise.
        _ => unsafe { std::ptr::copy_nonoverlapping(from, to, len) },
    }
}

/// On AMD's processors the C library's choice between `rep movsb` and a vector loop is often the worse one. The first
/// takes whole lines from another core without reading them, which is a third faster. The second starts sooner, and is
/// twenty times faster when the target lies 1 to 31 bytes after the source, modulo a page.
#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::sync::LazyLock;

    /// Only AMD has SSE4a.
    pub static PREFERS_VECTORS: LazyLock<bool> =
        LazyLock::new(|| is_x86_feature_detected!("sse4a") && is_x86_feature_detected!("avx"));

    #[inline]
    pub fn has_quick_strings(from: *const u8, to: *mut u8) -> bool {
        *PREFERS_VECTORS && is_x86_feature_detected!("ermsb") && !super::kernel_copies_slowly(from as u64, to as u64)
    }

    /// # Safety
    /// As for `ptr::copy_nonoverlapping`.
    #[inline]
    pub unsafe fn by_string(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise. Its stores may pass each other, but no later store passes them.
        unsafe {
            std::arch::asm!(
                "rep movsb", inout("rcx") len => _, inout("rsi") from => _, inout("rdi") to => _,
                options(nostack, preserves_flags),
            );
        }
    }

    /// # Safety
    /// As for `ptr::copy_nonoverlapping`, with at least 32 bytes.
    #[inline(never)]
    pub unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if !copy_long_on_amd(from, to, len) {
                std::ptr::copy_nonoverlapping(from, to, len);
            }
        }
    }

    /// Returns false on other processors, having copied nothing. It copies in assembly alone, so the bytes may be
    /// shared.
    ///
    /// # Safety
    /// As for `copy_shared`, with at least 32 bytes.
    #[inline(always)]
    pub unsafe fn copy_long_on_amd(from: *const u8, to: *mut u8, len: usize) -> bool {
        if !*PREFERS_VECTORS {
            return false;
        }
        // SAFETY: the caller's promise, and AVX was detected.
        unsafe {
            if len > super::SHORT_FOR_STRINGS && has_quick_strings(from, to) {
                by_string(from, to, len);
            } else {
                by_vectors(from, to, len);
            }
        }
        true
    }

    /// # Safety
    /// As for `copy_shared`, with at least 32 bytes, on a processor with AVX.
    #[target_feature(enable = "avx")]
    pub(super) unsafe fn by_vectors(from: *const u8, to: *mut u8, len: usize) {
        /// Loads a vector for each offset from `$at`, and then stores them.
        macro_rules! move_vectors {
            ($at:expr, $($vector:ident + $offset:literal),+) => {
                std::arch::asm!(
                    $(concat!("vmovups {", stringify!($vector), "}, [{from} + ", $offset, "]"),)+
                    $(concat!("vmovups [{to} + ", $offset, "], {", stringify!($vector), "}"),)+
                    from = in(reg) from.add($at), to = in(reg) to.add($at), $($vector = out(ymm_reg) _,)+
                    options(nostack, preserves_flags),
                )
            };
        }
        // SAFETY: each vector lies within `len` bytes.
        unsafe {
            move_vectors!(0, a + 0);
            // The stores of the loops are aligned.
            let mut at = 32 - to.addr() % 32;
            // Four at a time, or the loop's speed would depend on where the linker puts it.
            while at + 128 <= len {
                move_vectors!(at, a + 0, b + 32, c + 64, d + 96);
                at += 128;
            }
            while at + 32 <= len {
                move_vectors!(at, a + 0);
                at += 32;
            }
            move_vectors!(len - 32, a + 0);
            // SSE code is slow while the upper halves of the vector registers are in use.
            std::arch::x86_64::_mm256_zeroupper();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    fn check(copy: unsafe fn(*const u8, *mut u8, usize), lengths: &[Range<usize>]) {
        let source: Vec<u8> = (0..8400u32).map(|at| (at % 251) as u8 + 1).collect();
        for (len, shift) in lengths.iter().cloned().flatten().flat_map(|len| (0..33).map(move |shift| (len, shift))) {
            let (mut target, mut expected) = (vec![0; 8400], vec![0; 8400]);
            expected[shift..][..len].copy_from_slice(&source[1..][..len]);
            // SAFETY: both vectors are long enough.
            unsafe { copy(source[1..].as_ptr(), target[shift..].as_mut_ptr(), len) };
            assert_eq!(target, expected, "{len} bytes at {shift}");
        }
    }

    #[test]
    fn every_length_and_alignment_copies_just_its_bytes() {
        for copy in [super::copy, super::overwrite, crate::shared::copy_shared] {
            check(copy, &[0..70, 2040..2120, 8250..8260]);
        }
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx") {
            check(super::x86::by_vectors, &[32..200, 2040..2120]);
        }
    }
}
