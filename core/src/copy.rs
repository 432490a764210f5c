//! Copying to and from a transport's buffers.

/// From this length on, it matters how bytes are copied.
pub const LONG: usize = 2048;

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

/// Starts to fetch the cache line of `address` into the second level, which can wait for more lines at once than the first.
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

/// As [`copy`], to lines that another core has lately read.
///
/// # Safety
/// As for `ptr::copy_nonoverlapping`.
#[inline]
pub unsafe fn overwrite(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= LONG && x86::has_quick_strings(from, to) {
        // SAFETY: the caller's promise.
        return unsafe { x86::by_string(from, to, len) };
    }
    // SAFETY: the caller's promise.
    unsafe { copy(from, to, len) }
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
mod x86 {
    use std::arch::x86_64::{__m256i, _mm256_loadu_si256, _mm256_storeu_si256};
    use std::sync::LazyLock;

    /// Only AMD has SSE4a.
    pub static PREFERS_VECTORS: LazyLock<bool> =
        LazyLock::new(|| is_x86_feature_detected!("sse4a") && is_x86_feature_detected!("avx"));

    /// Up to here, the sooner start counts for more.
    const SHORT_FOR_STRINGS: usize = (8 << 10) + 64;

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
        // SAFETY: the caller's promise, and AVX was detected.
        unsafe {
            match *PREFERS_VECTORS {
                true if len > SHORT_FOR_STRINGS && has_quick_strings(from, to) => by_string(from, to, len),
                true => by_vectors(from, to, len),
                false => std::ptr::copy_nonoverlapping(from, to, len),
            }
        }
    }

    #[target_feature(enable = "avx")]
    unsafe fn by_vectors(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: each vector lies within `len` bytes. The stores of the loop are aligned, and volatile so that
        // the compiler does not turn it back into a call.
        unsafe {
            let load = |at: usize| _mm256_loadu_si256(from.add(at).cast());
            _mm256_storeu_si256(to.cast(), load(0));
            let mut at = 32 - to.addr() % 32;
            // Four at a time, or the loop's speed would depend on where the linker puts it.
            while at + 128 <= len {
                let vectors = [load(at), load(at + 32), load(at + 64), load(at + 96)];
                for (place, vector) in vectors.into_iter().enumerate() {
                    to.add(at + 32 * place).cast::<__m256i>().write_volatile(vector);
                }
                at += 128;
            }
            while at + 32 <= len {
                to.add(at).cast::<__m256i>().write_volatile(load(at));
                at += 32;
            }
            _mm256_storeu_si256(to.add(len - 32).cast(), load(len - 32));
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_length_and_alignment_copies_just_its_bytes() {
        let source: Vec<u8> = (0..8400u32).map(|at| (at % 251) as u8 + 1).collect();
        let cases = (0..70).chain(2040..2120).chain(8250..8260).flat_map(|len| (0..66).map(move |shift| (len, shift)));
        for (len, shift) in cases {
            let (mut target, mut expected) = (vec![0; 8400], vec![0; 8400]);
            expected[shift..][..len].copy_from_slice(&source[1..][..len]);
            let copy = if shift < 33 { super::copy } else { super::overwrite };
            // SAFETY: both vectors are long enough.
            unsafe { copy(source[1..].as_ptr(), target[shift..].as_mut_ptr(), len) };
            assert_eq!(target, expected, "{len} bytes at {shift}");
        }
    }
}
