//! Lending memory to another function of the same adapter, such as its DPU.
//!
//! `docs/formats.md` has the layout of an exported key.

use weftline_core::memory::{Access, Region, Registration};
use weftline_core::{Error, ErrorKind, Result, checksum, random};

use super::Memory;
use super::key::{self, Part};
use crate::context::Context;
use crate::registry::{Devices, Window};

const VERSION: u8 = 1;

/// Memory of another process, which this context's adapter can reach. Dropping it revokes its key.
pub struct ImportedMemory {
    size: usize,
    packed: Vec<u8>,
    _registration: Box<dyn Registration>,
}

fn unsupported() -> Error {
    Error::new(
        ErrorKind::Unavailable,
        "exported keys are unsupported: no RDMA device in use can read or write this memory",
    )
}

impl Memory {
    /// The bytes with which a process on another function of this adapter can [`import`](Context::import) this
    /// memory, until it is revoked. They hold a secret. `weftline info` says whether the adapter supports it.
    pub fn export_key(&self) -> Result<Vec<u8>> {
        let export = |devices: &Devices| -> Result<_> {
            let (transport, registration) = devices.first().ok_or_else(unsupported)?;
            let adapter = self.context.adapter_memory(*transport).ok_or_else(unsupported)?;
            Ok((*transport, adapter.export(&**registration)?))
        };
        let revoked = || Error::new(ErrorKind::Revoked, "cannot export memory that was revoked");
        let regions = &self.context.0.registry.regions;
        let (transport, key) = regions.with_devices(self.id, self.serial, export).ok_or_else(revoked)??;
        let start = [VERSION, self.window.access.bits(), transport];
        let mut bytes = [&start[..], &(self.size() as u64).to_le_bytes(), &key].concat();
        bytes.extend(checksum(&bytes));
        Ok(bytes)
    }
}

impl Context {
    /// Reads what [`Memory::export_key`] gave.
    pub fn import(&self, exported: &[u8]) -> Result<ImportedMemory> {
        let fields = || {
            let (&[VERSION, access, transport], rest) = key::intact(exported)?.split_first_chunk()? else {
                return None;
            };
            let (size, key) = rest.split_first_chunk()?;
            Some((Access::from_bits(access)?, transport, usize::try_from(u64::from_le_bytes(*size)).ok()?, key))
        };
        let damaged =
            || Error::new(ErrorKind::Key, format!("the exported key is damaged, or is not of version {VERSION}"));
        let (access, transport, size, key) = fields().ok_or_else(damaged)?;
        let registration = self.adapter_memory(transport).ok_or_else(unsupported)?.import(key)?;
        let access = Access::from_bits(access.bits() & (Access::READ | Access::WRITE).bits()).ok_or_else(damaged)?;
        let window = Window { region: Region::host(std::ptr::null_mut(), size), access };
        let packed = self.pack_key(
            u64::from_le_bytes(random()?),
            window,
            &[Part { transport, maps: false, key: registration.key() }],
        );
        Ok(ImportedMemory { size, packed, _registration: registration })
    }
}

impl ImportedMemory {
    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// As [`Memory::pack_key`], for the importer's peers. No worker can serve this memory. It therefore takes only
    /// contiguous puts and gets without notification, which must come through the importer's first RDMA port.
    pub fn pack_key(&self) -> Vec<u8> {
        self.packed.clone()
    }
}

impl std::fmt::Debug for ImportedMemory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ImportedMemory of {} bytes", self.size)
    }
}
