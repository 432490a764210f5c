//! Indirect keys, made with firmware commands: the flush key, and keys that are exported to another function.
//!
//! Firmware may advertise exported keys (XGVMI) and then refuse them for indirect keys, so the flush key, which is a
//! real one, is used for a try. An exported key is always an indirect one over the registration.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use crate::sys::ibv_access_flags;
use weftline_core::memory::Registration;
use weftline_core::{Error, ErrorKind, Result, random};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::library::Library;
use crate::device::Device;
use crate::ibv::{Adapter, Mr, Owned};
use crate::memory::Key;
use crate::wr::Remote;

const QUERY_CAPABILITIES: u64 = 0x100;
const CREATE_KEY: u64 = 0x200;
const CREATE_OBJECT: u64 = 0xa00;
const ALLOW_OTHER_FUNCTION: u64 = 0xb16;
const KEY_OBJECT: u64 = 0xff01;
/// Each entry of an indirect key covers two to this power of bytes.
const ENTRY_BITS: u32 = 31;

/// A command's input or output. Fields are big-endian, and named by their offset and width in bits.
struct Mailbox(Vec<u8>);

impl Mailbox {
    fn new(bits: usize) -> Self {
        Self(vec![0; bits / 8])
    }

    fn with(mut self, fields: &[(usize, usize, u64)]) -> Self {
        for &(offset, width, value) in fields {
            for (bit, at) in (0..width).rev().zip(offset..) {
                self.0[at / 8] |= ((value >> bit & 1) as u8) << (7 - at % 8);
            }
        }
        self
    }

    fn with_bytes(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.0[offset / 8..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    fn get(&self, offset: usize, width: usize) -> u64 {
        (offset..offset + width).fold(0, |value, at| value << 1 | u64::from(self.0[at / 8] >> (7 - at % 8) & 1))
    }

    /// Of an output.
    fn refusal(&self, cause: &std::io::Error) -> String {
        match self.get(0, 8) {
            0 => cause.to_string(),
            status => format!("status {status:#x}, syndrome {:#x}", self.get(0x20, 32)),
        }
    }
}

/// What the probe found. None of these is fatal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// There is no DEVX, or no KSM.
    NoIndirectKeys(String),
    KeyNotMade(String),
    NotAdvertised,
    Refused(String),
    Works,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoIndirectKeys(why) => write!(f, "unsupported: there are no indirect keys ({why})"),
            Self::KeyNotMade(why) => write!(f, "unsupported: the flush key could not be made ({why})"),
            Self::NotAdvertised => write!(f, "unsupported: the firmware does not advertise XGVMI"),
            Self::Refused(why) => write!(f, "unsupported: the firmware advertises XGVMI and refuses it ({why})"),
            Self::Works => write!(f, "work"),
        }
    }
}

struct Indirect {
    key: u32,
    _object: Owned<c_void>,
    _adapter: Arc<Adapter>,
}

/// What another function needs in order to import a key.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Voucher {
    function: U16,
    key: U32,
    address: U64,
    len: U64,
    secret: [u8; 32],
}

/// Keeps a registration exported.
pub struct Exported {
    voucher: Voucher,
    _key: Indirect,
}

struct Imported {
    packed: Vec<u8>,
    _alias: Indirect,
}

impl Registration for Imported {
    fn key(&self) -> &[u8] {
        &self.packed
    }
}

pub struct Keys {
    pub outcome: Outcome,
    flush: Option<Indirect>,
    function: u16,
    domain: u64,
    library: Library,
    adapter: Arc<Adapter>,
}

impl Keys {
    pub fn probe(library: Library, device: &Device) -> Self {
        let adapter = device.adapter.clone();
        let mut keys = Self { outcome: Outcome::Works, flush: None, function: 0, domain: 0, library, adapter };
        keys.outcome = keys.try_everything(device).err().unwrap_or(Outcome::Works);
        keys
    }

    fn try_everything(&mut self, device: &Device) -> Result<(), Outcome> {
        let general = self.capabilities(1).map_err(|why| Outcome::NoIndirectKeys(format!("no DEVX: {why}")))?;
        if general.get(0x80 + 0x108, 1) == 0 {
            return Err(Outcome::NoIndirectKeys("no KSM".into()));
        }
        self.function = general.get(0x80 + 0x30, 16) as u16;
        self.domain =
            self.library.domain_number(&self.adapter).map_err(|why| Outcome::KeyNotMade(why.to_string()))?.into();
        let flush = self.indirect(&device.flush_memory.mr, device.flush.address, 0, 8).map_err(Outcome::KeyNotMade)?;
        let key = self.flush.insert(flush).key;
        let advertised = |more: Mailbox| more.get(0x80 + 0xe0, 32) & 0x100 != 0 && more.get(0x80 + 0x100, 64) & 4 != 0;
        if !self.capabilities(0x41).is_ok_and(advertised) {
            return Err(Outcome::NotAdvertised);
        }
        self.allow(key).map(drop).map_err(Outcome::Refused)
    }

    /// Where a peer reads through the flush key, if there is one. If not, an ordinary key does the same.
    pub fn flush(&self) -> Option<Remote> {
        self.flush.as_ref().map(|flush| Remote { address: 0, key: flush.key })
    }

    fn command(&self, input: &Mailbox, output_bits: usize) -> Result<Mailbox, String> {
        let mut output = Mailbox::new(output_bits);
        match self.library.command(&self.adapter, &input.0, &mut output.0) {
            Ok(()) => Ok(output),
            Err(cause) => Err(output.refusal(&cause)),
        }
    }

    /// Makes an object whose key `key_of` finds in the output.
    fn create(
        &self,
        input: &Mailbox,
        bits: usize,
        key_of: impl Fn(&Mailbox) -> Result<u64, String>,
    ) -> Result<Indirect, String> {
        let mut output = Mailbox::new(bits);
        // SAFETY: the adapter is kept beside the object, and dropped after it.
        let object = unsafe { self.library.create(&self.adapter, &input.0, &mut output.0) };
        let object = object.map_err(|cause| output.refusal(&cause))?;
        Ok(Indirect { key: key_of(&output)? as u32, _object: object, _adapter: self.adapter.clone() })
    }

    fn capabilities(&self, kind: u64) -> Result<Mailbox, String> {
        self.command(&Mailbox::new(0x80).with(&[(0, 16, QUERY_CAPABILITIES), (0x30, 16, kind)]), 0x80 + 0x8000)
    }

    /// A key with the registration's rights, whose `len` bytes from `start` on are the registration's from `address`
    /// on.
    fn indirect(&self, mr: &Mr, address: u64, start: u64, len: u64) -> Result<Indirect, String> {
        let (entries, right) =
            (len.div_ceil(1 << ENTRY_BITS), |flag: ibv_access_flags| u64::from(mr.rights.0 & flag.0 != 0));
        let context = [
            (0x12, 1, right(ibv_access_flags::IBV_ACCESS_REMOTE_WRITE)),
            (0x13, 1, right(ibv_access_flags::IBV_ACCESS_REMOTE_READ)),
            (0x14, 1, right(ibv_access_flags::IBV_ACCESS_LOCAL_WRITE)),
            (0x15, 1, 1),
            (0x16, 2, 3),
            (0x20, 24, 0xff_ffff),
            (0x68, 24, self.domain),
            (0x80, 64, start),
            (0xc0, 64, len),
            (0x1a0, 32, entries),
            (0x1db, 5, ENTRY_BITS.into()),
        ];
        let input = Mailbox::new(0x880 + 0x80 * entries as usize).with(&[(0, 16, CREATE_KEY), (0x300, 32, entries)]);
        let input = input.with(&context.map(|(offset, width, value)| (0x80 + offset, width, value)));
        let input = (0..entries).fold(input, |input, entry| {
            let offset = 0x880 + 0x80 * entry as usize;
            input
                .with(&[(offset + 0x20, 32, mr.local_key.into()), (offset + 0x40, 64, address + (entry << ENTRY_BITS))])
        });
        self.create(&input, 0x80, |output| Ok(output.get(0x48, 24) << 8))
    }

    /// Lets any function that has the returned secret use `key`.
    fn allow(&self, key: u32) -> Result<[u8; 32], String> {
        let secret = random().map_err(|why| why.to_string())?;
        let input = Mailbox::new(0x200).with(&[
            (0, 16, ALLOW_OTHER_FUNCTION),
            (0x90, 16, KEY_OBJECT),
            (0xa0, 32, (key >> 8).into()),
        ]);
        self.command(&input.with_bytes(0x100, &secret), 0x80).map(|_| secret)
    }

    fn check_support(&self) -> Result<()> {
        let refusal = || {
            Error::new(ErrorKind::Unavailable, format!("on {}, exported keys are {}", self.adapter.name, self.outcome))
        };
        (self.outcome == Outcome::Works).then_some(()).ok_or_else(refusal)
    }

    /// Exports a registration, unless `kept` holds its export already.
    pub fn export(&self, kept: &mut Option<Exported>, mr: &Mr, &Key { address, len, .. }: &Key) -> Result<Vec<u8>> {
        self.check_support()?;
        let make = || {
            // Entries are aligned. The registration beneath refuses what lies before its start.
            let start = address >> ENTRY_BITS << ENTRY_BITS;
            let key = self.indirect(mr, start, start, address - start + len)?;
            let (function, secret) = (self.function.into(), self.allow(key.key)?);
            Ok(Exported {
                voucher: Voucher { function, key: key.key.into(), address: address.into(), len: len.into(), secret },
                _key: key,
            })
        };
        let failed = |why: String| {
            Error::new(ErrorKind::System, format!("cannot export {len} bytes from {}: {why}", self.adapter.name))
        };
        let exported = kept.take().map_or_else(make, Ok).map_err(failed)?;
        Ok(kept.insert(exported).voucher.as_bytes().into())
    }

    pub fn import(&self, exported: &[u8]) -> Result<Box<dyn Registration>> {
        self.check_support()?;
        let failed =
            |why: String| Error::new(ErrorKind::Key, format!("cannot import the key on {}: {why}", self.adapter.name));
        let voucher = Voucher::read_from_bytes(exported).map_err(|_| failed("it has the wrong length".into()))?;
        let (function, key) = (u64::from(voucher.function.get()), u64::from(voucher.key.get()));
        let fields = [
            (0, 16, CREATE_OBJECT),
            (0x30, 16, KEY_OBJECT),
            (0x60, 1, 1),
            (0x80, 16, function),
            (0xa0, 32, key >> 8),
            (0x200, 32, self.domain),
        ];
        let alias =
            self.create(&Mailbox::new(0x280).with(&fields).with_bytes(0x100, &voucher.secret), 0x280, |output| {
                match output.get(0x9d, 3) {
                    0 => Ok(output.get(0x40, 32) << 8 | key & 0xff),
                    status => Err(format!("alias status {status}")),
                }
            });
        let alias = alias.map_err(|why| failed(format!("it was revoked, or is of another adapter ({why})")))?;
        Ok(Box::new(Imported {
            packed: Key::new(voucher.address.get(), voucher.len.get(), 0, [alias.key]).encode().to_vec(),
            _alias: alias,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_export_keeps_its_meaning() {
        let stored = hex::decode(format!("02000003000000100000000000000900000000000000{}", "07".repeat(32))).unwrap();
        let Voucher { function, key, address, len, secret } = Voucher::read_from_bytes(&stored).unwrap();
        assert_eq!((function.get(), key.get(), address.get(), len.get(), secret), (2, 0x300, 0x1000, 9, [7; 32]));
    }
}
