//! Copying bytes that another thread, another process or a device may write at the same time.
//!
//! In Rust such a copy is a data race, and so is an atomic access that overlaps one of another size. So Rust code
//! never touches these bytes. Inline assembly or the C library does, under the processor's rules, by which a race
//! gives a mixture of old and new bytes and does no other harm.

use std::ffi::c_void;

/// As [`copy`](crate::memory::copy), where others may write either side meanwhile. Each byte arrives with an old
/// value or a new one. If the two sides overlap, the bytes that arrive are unspecified.
///
/// # Safety
/// `from` is valid for `len` reads and `to` for `len` writes. No slice covers bytes that change, and whoever else in
/// this process accesses them meanwhile does so from outside Rust, as this function does.
#[inline(always)]
pub unsafe fn copy_shared(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        x86::copy(from, to, len)
    };
    // SAFETY: the caller's promise.
    #[cfg(not(target_arch = "x86_64"))]
    unsafe {
        foreign_memmove(from, to, len)
    };
}

/// Calls the C library's `memmove` through a pointer that the compiler cannot see through. It would treat a direct
/// call as a copy of its own, which nothing races with.
///
/// # Safety
/// As for [`copy_shared`].
#[inline(always)]
unsafe fn foreign_memmove(from: *const u8, to: *mut u8, len: usize) {
    static MEMMOVE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = libc::memmove;
    if len > 0 {
        // SAFETY: the static is initialised and never written. The rest is the caller's promise.
        unsafe { (&raw const MEMMOVE).read_volatile()(to.cast(), from.cast(), len) };
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;

    use crate::copy::LONG;
    use crate::copy::x86::copy_long_on_amd;

    /// # Safety
    /// As for [`copy_shared`](super::copy_shared).
    #[inline(always)]
    pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
        macro_rules! one_move {
            ($size:literal) => {
                asm!(
                    concat!("mov {word:", $size, "}, [{from}]"),
                    concat!("mov [{to}], {word:", $size, "}"),
                    from = in(reg) from, to = in(reg) to, word = out(reg) _,
                    options(nostack, preserves_flags),
                )
            };
        }
        macro_rules! both_ends {
            ($move:literal, $class:ident, $size:literal, $width:literal) => {
                asm!(
                    concat!($move, " {head:", $size, "}, [{from}]"),
                    concat!($move, " {tail:", $size, "}, [{from} + {len} - ", $width, "]"),
                    concat!($move, " [{to}], {head:", $size, "}"),
                    concat!($move, " [{to} + {len} - ", $width, "], {tail:", $size, "}"),
                    from = in(reg) from, to = in(reg) to, len = in(reg) len,
                    head = out($class) _, tail = out($class) _,
                    options(nostack, preserves_flags),
                )
            };
        }
        // SAFETY: the caller's promise. Each arm moves a width of at most `len`, so it stays within both sides.
        unsafe {
            // A word is often a flag or a lock. Storing it twice could undo what its reader did in between.
            if len == 8 {
                return one_move!("r");
            }
            match len {
                9..=16 => both_ends!("mov", reg, "r", 8),
                17..=32 => both_ends!("movups", xmm_reg, "x", 16),
                5..=7 => both_ends!("mov", reg, "e", 4),
                4 => one_move!("e"),
                3 => both_ends!("mov", reg, "x", 2),
                2 => one_move!("x"),
                1 => one_move!("l"),
                LONG.. => copy_long(from, to, len),
                _ => super::foreign_memmove(from, to, len),
            }
        }
    }

    /// # Safety
    /// As for [`copy_shared`](super::copy_shared), with at least `LONG` bytes.
    #[inline(never)]
    unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if !copy_long_on_amd(from, to, len) {
                super::foreign_memmove(from, to, len);
            }
        }
    }
}
