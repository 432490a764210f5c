//! The layout of work requests: big-endian segments of 16 bytes, in blocks of 64.

use zerocopy::FromBytes;
use zerocopy::big_endian::{U16, U32, U64};

pub const BLOCK: usize = 64;
pub const SEGMENT: usize = 16;

pub const NOP: u8 = 0x00;
pub const WRITE: u8 = 0x08;
pub const WRITE_IMMEDIATE: u8 = 0x09;
pub const SEND: u8 = 0x0a;
pub const SEND_IMMEDIATE: u8 = 0x0b;
pub const READ: u8 = 0x10;
pub const COMPARE_SWAP: u8 = 0x11;
pub const FETCH_ADD: u8 = 0x12;

/// The first eight bytes of a request, which are also its doorbell.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Head {
    pub modifier: u8,
    pub index: U16,
    pub opcode: u8,
    qp_and_size: U32,
}

impl Head {
    pub fn qp(self) -> u32 {
        self.qp_and_size.get() >> 8
    }

    pub fn bytes(self) -> usize {
        (self.qp_and_size.get() & 63) as usize * SEGMENT
    }

    pub fn blocks(self) -> u16 {
        self.bytes().div_ceil(BLOCK).max(1) as u16
    }
}

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Control {
    pub head: Head,
    _signature: [u8; 3],
    flags: u8,
    pub immediate: U32,
}

impl Control {
    pub fn signalled(self) -> bool {
        self.flags & 8 != 0
    }

    pub fn solicited(self) -> bool {
        self.flags & 2 != 0
    }
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Remote {
    pub address: U64,
    pub key: U32,
    _reserved: U32,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Operands {
    pub swap_or_add: U64,
    pub compare: U64,
}

/// Where a datagram goes. [`Global`] follows if the top bit of `qp` is set.
#[derive(FromBytes)]
#[repr(C)]
pub struct Destination {
    pub qkey: U32,
    _reserved: U32,
    pub qp: U32,
    pub rate_and_level: u8,
    _path_bits: u8,
    pub lid: U16,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Global {
    _mac: [u8; 10],
    pub class: u8,
    pub hops: u8,
    /// Bit 30 asks for a GRH, and the low 20 bits are its flow label.
    pub flow: U32,
    pub gid: [u8; 16],
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Pointer {
    count: U32,
    pub key: U32,
    pub address: U64,
}

impl Pointer {
    /// The key that ends a receive's list early.
    pub const END: u32 = 0x100;

    /// A count of 0 stands for 2 GiB.
    pub fn length(&self) -> u64 {
        if self.count == 0 { 1 << 31 } else { self.count.get().into() }
    }
}

pub enum Data<'a> {
    Inline(&'a [u8]),
    Pointer(Pointer),
}

/// The unread segments of a request. Each method gives `None` if the request is too short.
pub struct Segments<'a>(pub &'a [u8]);

impl<'a> Segments<'a> {
    pub fn take<T: FromBytes>(&mut self) -> Option<T> {
        let (value, rest) = T::read_from_prefix(self.0).ok()?;
        self.0 = rest;
        Some(value)
    }

    pub fn data(&mut self) -> Option<Data<'a>> {
        const INLINE: u32 = 1 << 31;
        let count = u32::from_be_bytes(*self.0.first_chunk()?);
        if count & INLINE == 0 {
            return self.take().map(Data::Pointer);
        }
        let end = 4 + (count & !INLINE) as usize;
        let (segment, rest) = self.0.split_at_checked(end.next_multiple_of(SEGMENT))?;
        self.0 = rest;
        Some(Data::Inline(&segment[4..end]))
    }
}
