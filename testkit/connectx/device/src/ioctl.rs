//! The envelope of a verbs command: an object, a method and numbered attributes.

use std::ffi::c_void;
use std::slice;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The attributes that carry the driver's own part of a command.
pub const DRIVER_IN: u16 = 0x1000;
pub const DRIVER_OUT: u16 = 0x1001;

const VALID_OUTPUT: u16 = 2;

#[repr(C)]
struct Header {
    _length: u16,
    object: u16,
    method: u16,
    attributes: u16,
    _driver: [u64; 2],
}

#[repr(C)]
struct Attribute {
    id: u16,
    length: u16,
    flags: u16,
    _reserved: u16,
    /// A handle, an input of at most eight bytes, or the address of `length` bytes.
    data: u64,
}

pub struct Request<'a> {
    pub object: u16,
    pub method: u16,
    attributes: &'a mut [Attribute],
}

impl Request<'_> {
    /// # Safety
    /// `argument` is a well-formed request which, with the buffers that it names, nothing else uses meanwhile.
    pub unsafe fn new(argument: *mut c_void) -> Self {
        let header = argument.cast::<Header>();
        // SAFETY: the caller's promise; the attributes follow the header.
        unsafe {
            let attributes = slice::from_raw_parts_mut(header.add(1).cast(), (*header).attributes.into());
            Self { object: (*header).object, method: (*header).method, attributes }
        }
    }

    fn find(&self, id: u16) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.id == id)
    }

    /// A handle or a number, if it was given.
    pub fn optional(&self, id: u16) -> Option<u64> {
        self.find(id).map(|attribute| attribute.data)
    }

    /// A handle or a number; 0 if it was not given.
    pub fn value(&self, id: u16) -> u64 {
        self.optional(id).unwrap_or(0)
    }

    pub fn length(&self, id: u16) -> usize {
        self.find(id).map_or(0, |attribute| attribute.length.into())
    }

    pub fn bytes(&self, id: u16) -> &[u8] {
        match self.find(id) {
            None => &[],
            Some(attribute) if attribute.length <= 8 => &attribute.data.as_bytes()[..attribute.length.into()],
            // SAFETY: the caller of `new` vouched for the buffer.
            Some(attribute) => unsafe { slice::from_raw_parts(attribute.data as *const u8, attribute.length.into()) },
        }
    }

    /// An input structure, cut or padded with zeroes as the kernel does for other versions of it.
    pub fn input<T: FromBytes + IntoBytes>(&self, id: u16) -> T {
        let (mut value, bytes) = (T::new_zeroed(), self.bytes(id));
        let length = bytes.len().min(size_of::<T>());
        value.as_mut_bytes()[..length].copy_from_slice(&bytes[..length]);
        value
    }

    /// Fills an output, cut or padded with zeroes.
    pub fn reply<T: IntoBytes + Immutable + ?Sized>(&mut self, id: u16, value: &T) {
        let wanted = self.attributes.iter_mut().find(|attribute| attribute.id == id && attribute.length > 0);
        let Some(attribute) = wanted else { return };
        // SAFETY: the caller of `new` vouched for the buffer, and outputs always travel by address.
        let buffer = unsafe { slice::from_raw_parts_mut(attribute.data as *mut u8, attribute.length.into()) };
        let length = buffer.len().min(size_of_val(value));
        buffer.fill(0);
        buffer[..length].copy_from_slice(&value.as_bytes()[..length]);
        attribute.flags |= VALID_OUTPUT;
    }

    /// Returns the handle or descriptor of a new object.
    pub fn reply_handle(&mut self, id: u16, handle: u32) {
        if let Some(attribute) = self.attributes.iter_mut().find(|attribute| attribute.id == id) {
            attribute.data = handle.into();
        }
    }
}
