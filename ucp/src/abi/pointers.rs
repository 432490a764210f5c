//! The pointers that C passes. A value of one of these types is null or valid for the length of its call, so following
//! it needs no further promise.

use std::ffi::{CStr, c_char};
use std::ptr::NonNull;

use crate::status::{Result, Status, null_argument};

/// Room for a result.
#[repr(transparent)]
pub struct Out<T>(Option<NonNull<T>>);

impl<T> Clone for Out<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Out<T> {}

impl<T> Out<T> {
    pub fn as_ptr(self) -> *mut T {
        self.0.map_or(std::ptr::null_mut(), NonNull::as_ptr)
    }

    /// Call this before making what would be lost if there were no room for it.
    pub fn require(self, name: &str) -> Result<Self> {
        self.0.map(|_| self).ok_or_else(|| null_argument(name))
    }

    #[inline(always)]
    pub fn write(self, value: T) {
        if let Some(room) = self.0 {
            // SAFETY: see the module.
            unsafe { room.write(value) };
        }
    }

    /// Writes to the element at `index`.
    ///
    /// # Safety
    /// The caller has passed an array that has such an element.
    pub unsafe fn write_at(self, index: usize, value: T) {
        // SAFETY: the caller's promise.
        Self(self.0.map(|first| unsafe { first.add(index) })).write(value);
    }
}

/// A C string.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Text(*const c_char);

impl Text {
    pub fn get(self) -> Option<String> {
        // SAFETY: see the module.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned())
    }
}

/// A C stream.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct File(*mut libc::FILE);

impl File {
    pub fn print(self, text: &str) {
        if !self.0.is_null() {
            // SAFETY: see the module.
            unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), self.0) };
        }
    }
}

/// A handle that its call destroys.
pub type Owned<T> = Option<Box<T>>;

/// A structure that begins with a mask of the fields that are in use. It may end before any other field, and those
/// may be uninitialised, so no reference to the whole is ever made. `structures` gives it a method for each field.
#[repr(transparent)]
pub struct Masked<T>(pub(super) NonNull<T>);

impl<T> Clone for Masked<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Masked<T> {}

impl<T> Masked<T> {
    /// Runs a call with a structure of our own.
    pub fn lend<R>(mut whole: T, call: impl FnOnce(Option<Self>) -> R) -> R {
        call(Some(Self(NonNull::from(&mut whole))))
    }
}

/// A field of a [`Masked`] structure, if the mask names it.
pub struct Field<T>(pub(super) Option<NonNull<T>>);

impl<T: Copy> Field<T> {
    #[inline(always)]
    pub fn get(self) -> Option<T> {
        // SAFETY: the caller has set each field that its mask names as an input.
        self.0.map(|field| unsafe { field.read() })
    }

    pub fn require(self, name: &str) -> Result<T> {
        self.get().ok_or_else(|| Status::INVALID_PARAM.because(format_args!("the field mask lacks {name}")))
    }

    pub fn is_named(&self) -> bool {
        self.0.is_some()
    }

    pub fn set(self, value: T) {
        Out(self.0).write(value);
    }
}

/// Turns a null argument into an error.
pub trait Required<T> {
    fn require(self, name: &str) -> Result<T>;
}

impl<T> Required<T> for Option<T> {
    #[inline(always)]
    fn require(self, name: &str) -> Result<T> {
        match self {
            Some(value) => Ok(value),
            None => Err(null_argument(name)),
        }
    }
}
