//! The stores and barriers that reach the adapter. They are behind a trait so that a test can see their order, which
//! no model of the adapter can.

/// The barrier instructions, for `asm!` and for the test that assembles them on another machine.
#[cfg(any(test, target_arch = "aarch64"))]
macro_rules! aarch64 {
    (before_record) => {
        "dmb oshst"
    };
    (drain) => {
        "dsb st"
    };
    (after_ownership) => {
        "dmb oshld"
    };
}
#[cfg(test)]
pub(super) use aarch64;

macro_rules! barrier {
    ($name:ident, $x86:literal) => {{
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a barrier changes nothing. Without `nomem`, the compiler moves no access across it either.
        unsafe {
            std::arch::asm!($x86, options(nostack, preserves_flags))
        };
        #[cfg(target_arch = "aarch64")]
        // SAFETY: as above.
        unsafe {
            std::arch::asm!(aarch64!($name), options(nostack, preserves_flags))
        };
    }};
}

/// Elsewhere the barriers are unknown, and ports are driven through plain verbs.
pub const IS_KNOWN: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

#[cfg(target_arch = "x86_64")]
type Vector = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Vector = std::arch::aarch64::uint64x2_t;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
type Vector = u128;

pub trait Bus {
    /// The adapter sees earlier stores to memory before later ones.
    fn before_record(&mut self);

    /// Earlier stores, those in this processor's write-combining buffers too, leave before later ones.
    fn drain(&mut self);

    /// Stores a big-endian word in a doorbell record.
    ///
    /// # Safety
    /// For each of these three, the pointers are valid and aligned to the size of the access.
    unsafe fn record(&mut self, to: *mut u32, value: u32);

    /// Copies 8 bytes to a register, in one store.
    unsafe fn word(&mut self, to: *mut u8, from: *const u8);

    /// Copies 64 bytes to a register, in order.
    unsafe fn block(&mut self, to: *mut u8, from: *const u8);
}

pub struct Hardware;

impl Hardware {
    /// Earlier loads come before later loads and stores: a completion's owner bit before what it announces, and the
    /// reading of a buffer before the record that gives it back.
    #[inline(always)]
    pub fn after_ownership() {
        barrier!(after_ownership, "");
    }
}

impl Bus for Hardware {
    #[inline(always)]
    fn before_record(&mut self) {
        barrier!(before_record, "");
    }

    #[inline(always)]
    fn drain(&mut self) {
        barrier!(drain, "sfence");
    }

    #[inline(always)]
    unsafe fn record(&mut self, to: *mut u32, value: u32) {
        // SAFETY: the caller's promise.
        unsafe { to.write_volatile(value.to_be()) }
    }

    #[inline(always)]
    unsafe fn word(&mut self, to: *mut u8, from: *const u8) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<u64>().write_volatile(from.cast::<u64>().read()) }
    }

    #[inline(always)]
    unsafe fn block(&mut self, to: *mut u8, from: *const u8) {
        for at in 0..4 {
            // SAFETY: the caller's promise.
            unsafe { to.cast::<Vector>().add(at).write_volatile(from.cast::<Vector>().add(at).read()) }
        }
    }
}
