//! What C holds a pointer to: libfabric's head of an object, and then ours.

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::abi::{Cookie, Fid, FidOps};
use crate::fault::{Fault, Result, refuse, status};

/// A class of object. Each is `repr(C)`, and starts with the fields that follow `fid` in libfabric's structure.
pub trait Class: Sized + 'static {
    const CLASS: usize;

    /// A static of this class alone, made with [`ops`]. Its address tells our objects from others.
    fn ops() -> &'static FidOps;

    /// Runs before the object is freed, which an error prevents.
    fn close(&self) -> Result {
        Ok(())
    }

    fn bind(&self, _other: Foreign<'_>, _flags: u64) -> Result {
        Err(Fault(libc::ENOSYS))
    }

    /// # Safety
    /// `argument` is what the manual says for `command`.
    unsafe fn control(&self, _command: c_int, _argument: *mut c_void) -> Result {
        Err(Fault(libc::ENOSYS))
    }

    fn extension(&self, _name: &CStr) -> Option<*const c_void> {
        None
    }
}

#[repr(C)]
pub struct Object<T> {
    fid: Fid,
    inner: T,
}

impl<T: Class> Object<T> {
    /// Hands a new object to the caller.
    ///
    /// # Safety
    /// `out` is valid for a write.
    pub unsafe fn publish(inner: T, context: Cookie, out: *mut *mut Fid) -> Result {
        const { assert!(std::mem::offset_of!(Self, inner) == size_of::<Fid>(), "no padding may follow the head") };
        let object = Box::new(Self { fid: Fid { class: T::CLASS, context, ops: T::ops() }, inner });
        // SAFETY: the caller's promise.
        unsafe { out.write(Box::into_raw(object).cast()) };
        Ok(())
    }
}

impl<T> std::ops::Deref for Object<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.inner
    }
}

/// An open object of any class and any provider.
#[derive(Clone, Copy)]
pub struct Foreign<'a>(*mut Fid, std::marker::PhantomData<&'a Fid>);

impl<'a> Foreign<'a> {
    pub fn get<T: Class>(self) -> Option<&'a T> {
        // SAFETY: the object is open, and only `Object::<T>::publish` gives one these calls.
        unsafe { std::ptr::eq(self.0.as_ref()?.ops, T::ops()).then(|| &(*self.0.cast::<Object<T>>()).inner) }
    }
}

pub fn cannot_bind(what: &str) -> Fault {
    refuse(libc::EINVAL, format_args!("that object cannot be bound to {what}"))
}

pub const fn ops<T: Class>() -> FidOps {
    FidOps { size: size_of::<FidOps>(), close: close::<T>, bind: bind::<T>, control: control::<T>, ops_open: open::<T> }
}

/// Fills in the two items that each [`Class`] must have.
macro_rules! class {
    ($type:ty, $class:expr) => {
        const CLASS: usize = $class;

        fn ops() -> &'static $crate::abi::FidOps {
            static OPS: $crate::abi::FidOps = $crate::object::ops::<$type>();
            &OPS
        }
    };
}
pub(crate) use class;

unsafe extern "C" fn close<T: Class>(fid: *mut Fid) -> c_int {
    // SAFETY: these calls belong to an `Object<T>` from `publish`, which the caller no longer uses once it is closed.
    status(|| unsafe { (*fid.cast::<Object<T>>()).close().map(|()| drop(Box::from_raw(fid.cast::<Object<T>>()))) })
}

unsafe extern "C" fn bind<T: Class>(fid: *mut Fid, other: *mut Fid, flags: u64) -> c_int {
    // SAFETY: these calls belong to an `Object<T>`.
    status(|| unsafe { &*fid.cast::<Object<T>>() }.bind(Foreign(other, std::marker::PhantomData), flags))
}

unsafe extern "C" fn control<T: Class>(fid: *mut Fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: these calls belong to an `Object<T>`, and the argument is the caller's to get right.
    status(|| unsafe { (*fid.cast::<Object<T>>()).control(command, argument) })
}

unsafe extern "C" fn open<T: Class>(
    fid: *mut Fid,
    name: *const c_char,
    _: u64,
    out: *mut *const c_void,
    _: Cookie,
) -> c_int {
    // SAFETY: these calls belong to an `Object<T>`; the caller passes a C string, and room for a pointer.
    status(|| unsafe {
        let found = (*fid.cast::<Object<T>>()).extension(CStr::from_ptr(name));
        found.map(|table| out.write(table)).ok_or(Fault(libc::ENOSYS))
    })
}
