//! Each processor's atomic instructions, for [`AtomicWord`](super::AtomicWord).

/// All but `store_release` are sequentially consistent, and return the word's old value.
///
/// Each is safe to call on a word that is aligned and writable.
pub trait Instructions: Sized {
    unsafe fn load(word: *mut Self) -> Self;
    unsafe fn store_release(word: *mut Self, new: Self);
    unsafe fn swap(word: *mut Self, new: Self) -> Self;
    unsafe fn fetch_add(word: *mut Self, operand: Self) -> Self;
    unsafe fn compare_swap(word: *mut Self, expected: Self, new: Self) -> Self;
}

/// `$size` selects the registers of the word's width.
#[cfg(target_arch = "x86_64")]
macro_rules! instructions {
    ($word:ty, $size:literal) => {
        impl Instructions for $word {
            #[inline(always)]
            unsafe fn load(word: *mut Self) -> Self {
                let old;
                // SAFETY: the caller's promise.
                unsafe {
                    std::arch::asm!(
                        concat!("mov {0:", $size, "}, [{1}]"),
                        lateout(reg) old, in(reg) word, options(nostack, preserves_flags),
                    );
                }
                old
            }

            #[inline(always)]
            unsafe fn store_release(word: *mut Self, new: Self) {
                // SAFETY: the caller's promise.
                unsafe {
                    std::arch::asm!(
                        concat!("mov [{1}], {0:", $size, "}"),
                        in(reg) new, in(reg) word, options(nostack, preserves_flags),
                    );
                }
            }

            #[inline(always)]
            unsafe fn swap(word: *mut Self, new: Self) -> Self {
                let old;
                // SAFETY: the caller's promise.
                unsafe {
                    std::arch::asm!(
                        concat!("xchg [{1}], {0:", $size, "}"),
                        inout(reg) new => old, in(reg) word, options(nostack, preserves_flags),
                    );
                }
                old
            }

            #[inline(always)]
            unsafe fn fetch_add(word: *mut Self, operand: Self) -> Self {
                let old;
                // SAFETY: the caller's promise.
                unsafe {
                    std::arch::asm!(
                        concat!("lock xadd [{1}], {0:", $size, "}"),
                        inout(reg) operand => old, in(reg) word, options(nostack),
                    );
                }
                old
            }

            #[inline(always)]
            unsafe fn compare_swap(word: *mut Self, expected: Self, new: Self) -> Self {
                let old;
                // SAFETY: the caller's promise.
                unsafe {
                    std::arch::asm!(
                        concat!("lock cmpxchg [{1}], {0:", $size, "}"),
                        in(reg) new, in(reg) word, inout("rax") expected => old, options(nostack),
                    );
                }
                old
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
instructions!(u32, "e");
#[cfg(target_arch = "x86_64")]
instructions!(u64, "r");

/// `$size` selects the registers of the word's width.
#[cfg(target_arch = "aarch64")]
macro_rules! instructions {
    ($word:ty, $size:literal) => {
        impl Instructions for $word {
            #[inline(always)]
            unsafe fn load(word: *mut Self) -> Self {
                let old;
                // SAFETY: the caller's promise.
                unsafe {
                    std::arch::asm!(
                        concat!("ldar {0:", $size, "}, [{1}]"),
                        lateout(reg) old, in(reg) word, options(nostack, preserves_flags),
                    );
                }
                old
            }

            #[inline(always)]
            unsafe fn store_release(word: *mut Self, new: Self) {
                // SAFETY: the caller's promise.
                unsafe {
                    std::arch::asm!(
                        concat!("stlr {0:", $size, "}, [{1}]"),
                        in(reg) new, in(reg) word, options(nostack, preserves_flags),
                    );
                }
            }

            #[inline(always)]
            unsafe fn swap(word: *mut Self, new: Self) -> Self {
                let old;
                // SAFETY: the caller's promise.
                unsafe {
                    std::arch::asm!(
                        concat!("2: ldaxr {old:", $size, "}, [{word}]"),
                        concat!("stlxr {failed:w}, {new:", $size, "}, [{word}]"),
                        "cbnz {failed:w}, 2b",
                        word = in(reg) word, new = in(reg) new, old = out(reg) old, failed = out(reg) _,
                        options(nostack, preserves_flags),
                    );
                }
                old
            }

            #[inline(always)]
            unsafe fn fetch_add(word: *mut Self, operand: Self) -> Self {
                let old;
                // SAFETY: the caller's promise.
                unsafe {
                    std::arch::asm!(
                        concat!("2: ldaxr {old:", $size, "}, [{word}]"),
                        concat!("add {new:", $size, "}, {old:", $size, "}, {operand:", $size, "}"),
                        concat!("stlxr {failed:w}, {new:", $size, "}, [{word}]"),
                        "cbnz {failed:w}, 2b",
                        word = in(reg) word, operand = in(reg) operand,
                        old = out(reg) old, new = out(reg) _, failed = out(reg) _,
                        options(nostack, preserves_flags),
                    );
                }
                old
            }

            #[inline(always)]
            unsafe fn compare_swap(word: *mut Self, expected: Self, new: Self) -> Self {
                let old;
                // SAFETY: the caller's promise.
                unsafe {
                    std::arch::asm!(
                        concat!("2: ldaxr {old:", $size, "}, [{word}]"),
                        concat!("cmp {old:", $size, "}, {expected:", $size, "}"),
                        "b.ne 3f",
                        concat!("stlxr {failed:w}, {new:", $size, "}, [{word}]"),
                        "cbnz {failed:w}, 2b",
                        "3: clrex",
                        word = in(reg) word, expected = in(reg) expected, new = in(reg) new,
                        old = out(reg) old, failed = out(reg) _,
                        options(nostack),
                    );
                }
                old
            }
        }
    };
}

#[cfg(target_arch = "aarch64")]
instructions!(u32, "w");
#[cfg(target_arch = "aarch64")]
instructions!(u64, "x");

/// On other processors the GNU atomic library's functions, which are foreign code too, stand in for assembly.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
macro_rules! instructions {
    ($word:ty, $size:literal) => {
        const _: () = {
            use std::ffi::c_int;

            const RELEASE: c_int = 3;
            const SEQ_CST: c_int = 5;

            #[link(name = "atomic")]
            unsafe extern "C" {
                #[link_name = concat!("__atomic_load_", $size)]
                fn load(word: *mut $word, order: c_int) -> $word;
                #[link_name = concat!("__atomic_store_", $size)]
                fn store(word: *mut $word, new: $word, order: c_int);
                #[link_name = concat!("__atomic_exchange_", $size)]
                fn exchange(word: *mut $word, new: $word, order: c_int) -> $word;
                #[link_name = concat!("__atomic_fetch_add_", $size)]
                fn fetch_add(word: *mut $word, operand: $word, order: c_int) -> $word;
                #[link_name = concat!("__atomic_compare_exchange_", $size)]
                fn compare_exchange(word: *mut $word, old: &mut $word, new: $word, set: c_int, fetch: c_int) -> bool;
            }

            impl Instructions for $word {
                unsafe fn load(word: *mut Self) -> Self {
                    // SAFETY: the caller's promise.
                    unsafe { load(word, SEQ_CST) }
                }

                unsafe fn store_release(word: *mut Self, new: Self) {
                    // SAFETY: the caller's promise.
                    unsafe { store(word, new, RELEASE) }
                }

                unsafe fn swap(word: *mut Self, new: Self) -> Self {
                    // SAFETY: the caller's promise.
                    unsafe { exchange(word, new, SEQ_CST) }
                }

                unsafe fn fetch_add(word: *mut Self, operand: Self) -> Self {
                    // SAFETY: the caller's promise.
                    unsafe { fetch_add(word, operand, SEQ_CST) }
                }

                unsafe fn compare_swap(word: *mut Self, expected: Self, new: Self) -> Self {
                    let mut old = expected;
                    // SAFETY: the caller's promise.
                    unsafe { compare_exchange(word, &mut old, new, SEQ_CST, SEQ_CST) };
                    old
                }
            }
        };
    };
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
instructions!(u32, "4");
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
instructions!(u64, "8");
