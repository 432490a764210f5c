//! The firmware commands that DEVX passes through: capabilities, KSM keys and their aliases in other functions.
//!
//! A field is a big-endian bit offset and a width.

use rustix::io::Errno;
use weftline_connectx_ledger::Fault;

use crate::Outcome;
use crate::fabric::{Fabric, Owner};
use crate::ioctl::Request;
use crate::keys::{self, Backing, Key, MAX_KSM_ENTRIES};

const QUERY_HCA_CAP: u64 = 0x100;
const CREATE_MKEY: u64 = 0x200;
const CREATE_GENERAL_OBJECT: u64 = 0xa00;
const ALLOW_OTHER_VHCA_ACCESS: u64 = 0xb16;
const MKEY_OBJECT: u64 = 0xff01;

/// Where the capabilities, the key context or the alias context start.
const BODY: usize = 0x80;

#[derive(Clone, Copy)]
enum Status {
    BadOperation = 2,
    BadParameter = 3,
    BadResource = 5,
    NoResources = 0xf,
    BadInputLength = 0x50,
    BadOutputLength = 0x51,
}

fn require(condition: bool, otherwise: Status) -> Result<(), Status> {
    if condition { Ok(()) } else { Err(otherwise) }
}

fn get(bytes: &[u8], offset: usize, width: usize) -> u64 {
    (offset..offset + width).fold(0, |value, bit| value << 1 | u64::from(bytes[bit / 8] >> (7 - bit % 8) & 1))
}

/// The field must be zero beforehand.
fn set(bytes: &mut [u8], offset: usize, width: usize, value: u64) {
    for (shift, bit) in (offset..offset + width).rev().enumerate() {
        bytes[bit / 8] |= (value >> shift & 1) as u8 * (0x80 >> (bit % 8));
    }
}

fn access_key(bytes: &[u8], offset: usize) -> [u8; 32] {
    std::array::from_fn(|index| bytes[offset / 8 + index])
}

/// Runs a command whose input is attribute `first` and whose output is the next.
fn exchange<T>(
    request: &mut Request,
    first: u16,
    run: impl FnOnce(&[u8], &mut [u8]) -> Result<T, Status>,
) -> Outcome<T> {
    let mut output = vec![0; request.length(first + 1)];
    if request.length(first) < 16 || output.len() < 16 {
        return Err(Errno::INVAL);
    }
    let result = run(request.bytes(first), &mut output);
    if let Err(status) = result {
        output[0] = status as u8;
    }
    request.reply(first + 1, &output[..]);
    result.map_err(|_| Errno::REMOTEIO)
}

impl Fabric {
    pub fn general_command(&mut self, caller: Owner, request: &mut Request) -> Outcome {
        exchange(request, 0x1000, |input, output| match get(input, 0, 16) {
            QUERY_HCA_CAP => self.capabilities(caller, input, output),
            ALLOW_OTHER_VHCA_ACCESS => self.allow_access(caller, input),
            _ => Err(Status::BadOperation),
        })
    }

    pub fn create_object(&mut self, caller: Owner, request: &mut Request) -> Outcome {
        let id = exchange(request, 0x1001, |input, output| {
            let key = match get(input, 0, 16) {
                CREATE_MKEY => self.ksm_key(caller, input),
                CREATE_GENERAL_OBJECT => self.alias(caller, input),
                _ => Err(Status::BadOperation),
            };
            let id = self.insert_key(caller, key?).map_err(|_| Status::NoResources)?;
            set(output, 0x40, 32, id.into());
            Ok(id)
        })?;
        self.counters().live.devx_keys += 1;
        request.reply_handle(0x1000, id);
        Ok(())
    }

    fn lacks(&self, fault: Fault) -> bool {
        !self.ledger.settings.has(fault)
    }

    fn domain(&self, caller: Owner, number: u64) -> Result<u32, Status> {
        self.domains.claim(caller, number).map_err(|_| Status::BadResource)
    }

    fn capabilities(&self, caller: Owner, input: &[u8], output: &mut [u8]) -> Result<(), Status> {
        const GENERAL: u64 = 0;
        const GENERAL_2: u64 = 0x20;
        require(output.len() >= BODY / 8 + 256, Status::BadOutputLength)?;
        let mut put = |offset, width, value| set(output, BODY + offset, width, value);
        match get(input, 0x30, 16) >> 1 {
            GENERAL => {
                put(0x20, 1, 1); // hca_cap_2
                put(0x30, 16, caller.vhca_id());
                put(0x108, 1, self.lacks(Fault::NoKsm).into()); // fixed_buffer_size
                put(0x1c3, 5, self.ledger.settings.max_message.max(1).ilog2().into());
                put(0x260, 1, self.lacks(Fault::NoBlueFlame).into());
                put(0x26b, 5, crate::registers::REGISTER.ilog2().into());
            }
            GENERAL_2 if self.lacks(Fault::XgvmiNotAdvertised) => {
                put(0xe0, 32, 0x100); // cross_vhca_object_to_object_supported: local key to remote key
                put(0x100, 64, 4); // allowed_object_for_other_vhca_access: keys
            }
            GENERAL_2 => {}
            _ => return Err(Status::BadParameter),
        }
        Ok(())
    }

    fn ksm_key(&self, caller: Owner, input: &[u8]) -> Result<Key, Status> {
        const ENTRIES: usize = 0x880;
        require(input.len() >= ENTRIES / 8, Status::BadInputLength)?;
        require(self.lacks(Fault::KeyCreationFails), Status::NoResources)?;
        let field = |offset, width| get(input, BODY + offset, width);
        let is_ksm = field(0x3, 3) << 2 | field(0x16, 2) == 3;
        let (free, bound_qp) = (field(0x1, 1) == 1, field(0x20, 24) != 0xff_ffff);
        require(is_ksm && self.lacks(Fault::NoKsm) && !free && !bound_qp, Status::BadParameter)?;

        let (count, room) = (get(input, 0x300, 32) as usize, field(0x1a0, 32) as usize);
        let (length, log_size) = (field(0xc0, 64), field(0x1db, 5) as u32);
        require((1..=room.min(MAX_KSM_ENTRIES)).contains(&count), Status::BadParameter)?;
        require(log_size >= 12 && length <= (count as u64) << log_size, Status::BadParameter)?;
        require(input.len() >= ENTRIES / 8 + 16 * count, Status::BadInputLength)?;
        let mut entries = [(0, 0); MAX_KSM_ENTRIES];
        for (index, entry) in entries[..count].iter_mut().enumerate() {
            let at = ENTRIES + 128 * index;
            *entry = (get(input, at + 0x20, 32) as u32, get(input, at + 0x40, 64));
            require(self.keys.get(entry.0 >> 8).is_some(), Status::BadResource)?;
        }

        let rights = [keys::REMOTE_ATOMIC, keys::REMOTE_WRITE, keys::REMOTE_READ, keys::LOCAL_WRITE, keys::LOCAL_READ];
        Ok(Key {
            pd: self.domain(caller, field(0x68, 24))?,
            tag: field(0x38, 8) as u8,
            rights: (0x11..).zip(rights).map(|(bit, right)| field(bit, 1) as u32 * right).sum(),
            start: field(0x80, 64),
            length,
            backing: Backing::Ksm { log_size, entries },
            exported: None,
        })
    }

    fn allow_access(&mut self, caller: Owner, input: &[u8]) -> Result<(), Status> {
        require(self.lacks(Fault::XgvmiNotAdvertised), Status::BadOperation)?;
        require(input.len() >= 64, Status::BadInputLength)?;
        require(get(input, 0x90, 16) == MKEY_OBJECT && self.lacks(Fault::XgvmiRefused), Status::BadParameter)?;
        let id = self.keys.claim(caller, get(input, 0xa0, 32)).map_err(|_| Status::BadResource)?;
        require(matches!(self.keys[id].backing, Backing::Ksm { .. }), Status::BadResource)?;
        self.keys[id].exported = Some(access_key(input, 0x100));
        Ok(())
    }

    fn alias(&self, caller: Owner, input: &[u8]) -> Result<Key, Status> {
        require(input.len() >= BODY / 8 + 64, Status::BadInputLength)?;
        require(get(input, 0x30, 16) == MKEY_OBJECT && get(input, 0x60, 1) == 1, Status::BadParameter)?;
        let original = get(input, BODY + 0x20, 32) as u32;
        let (owner, key) = self.keys.get(original).ok_or(Status::BadResource)?;
        require(owner.vhca_id() == get(input, BODY, 16) && owner.process.is_alive(), Status::BadResource)?;
        require(key.exported == Some(access_key(input, BODY + 0x80)), Status::BadParameter)?;
        let pd = self.domain(caller, get(input, BODY + 0x180, 32))?;
        Ok(Key { pd, backing: Backing::Alias { original }, exported: None, ..*key })
    }
}
