//! How Open MPI and MPICH pack a communicator, a source and a tag into 64 bits.

use std::ffi::{CStr, c_char, c_int};

use serde::{Deserialize, Serialize};

/// The way in which an MPI fills a worker's tags. See [`Worker::set_tag_layout`](crate::Worker::set_tag_layout).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TagLayout {
    /// Open MPI's `pml/ucx`. From the top: 24 bits of tag, 20 of source, 20 of communicator.
    OpenMpiUcx,
    /// Open MPI's `mtl/ofi`. From the top: 30 bits of communicator, 2 of protocol, 32 of tag.
    OpenMpiOfi,
    /// MPICH's `ch4:ucx`. From the top: 16 bits of context, 16 of source, 1 of protocol, 31 of tag.
    MpichUcx,
    /// MPICH's `ch4:ofi`. From the top: 13 bits of protocol, 20 of context, 31 of tag.
    MpichOfi,
}

/// An MPI message's envelope, or the envelopes that a receive takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MpiEnvelope {
    /// The MPI's number for the communicator. That of `MPI_COMM_WORLD` is 0.
    pub communicator: u32,
    /// The source's rank in that communicator, if the layout has it and it is not `MPI_ANY_SOURCE`.
    pub source: Option<usize>,
    /// The tag, unless it is `MPI_ANY_TAG`, or the group has [other tags](Self::has_other_tags).
    pub tag: Option<i32>,
    /// Whether it belongs to a collective operation.
    pub is_collective: bool,
    /// Whether this stands for tags other than those of the source's other groups.
    pub has_other_tags: bool,
}

/// What an MPI uses a message or a receive for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A call of the program's.
    Program(MpiEnvelope),
    /// The answer that ends an `MPI_Ssend`.
    Acknowledgement(MpiEnvelope),
    /// The MPI's own active messages, for which it always has receives posted.
    Internal,
}

impl TagLayout {
    /// `for_open_mpi` or `for_mpich`, if this process has loaded that MPI.
    #[doc(hidden)]
    pub fn of_loaded_mpi(for_open_mpi: Option<Self>, for_mpich: Option<Self>) -> Option<Self> {
        // Python loads its MPI locally, so the library is looked for by name.
        let names = [c"libmpi.so.40", c"libmpi.so.12", c"libmpich.so.12", c"libmpi_abi.so.0"];
        match names.into_iter().find_map(version_of_loaded)? {
            version if version.starts_with("Open MPI") => for_open_mpi,
            version if version.starts_with("MPICH") => for_mpich,
            _ => None,
        }
    }

    pub(crate) fn decode(self, tag: u64, mask: u64) -> Purpose {
        let bits = |word: u64, from: u32, count: u32| (word >> from) as u32 & (u32::MAX >> (32 - count));
        let source = |from, count| (bits(mask, from, count) != 0).then(|| bits(tag, from, count) as usize);
        let envelope = |communicator, source, tag: Option<i32>, is_collective| MpiEnvelope {
            communicator,
            source,
            tag,
            is_collective,
            has_other_tags: false,
        };
        // Open MPI's collectives have negative tags, and its MPI_ANY_TAG still compares the sign.
        let of_open_mpi = |communicator, source, tag: Option<i32>| {
            envelope(communicator, source, tag, tag.is_some_and(i32::is_negative))
        };
        // MPICH's collectives have the lowest bit of the context.
        let of_mpich = |context: u32, source| {
            let tag = (mask & 1 != 0).then(|| bits(tag, 0, 31) as i32);
            envelope(context >> 1, source, tag, context & 1 != 0)
        };
        let (envelope, is_acknowledgement) = match self {
            Self::OpenMpiUcx => {
                let signed = (bits(mask, 40, 1) != 0).then_some((tag as i64 >> 40) as i32);
                (of_open_mpi(bits(tag, 0, 20), source(20, 20), signed), false)
            }
            Self::OpenMpiOfi => {
                (of_open_mpi(bits(tag, 34, 30), None, (mask & 1 != 0).then_some(tag as i32)), bits(tag, 33, 1) != 0)
            }
            Self::MpichUcx if bits(tag, 31, 1) != 0 => return Purpose::Internal,
            Self::MpichUcx => (of_mpich(bits(tag, 48, 16), source(32, 16)), false),
            Self::MpichOfi => (of_mpich(bits(tag, 31, 20), None), bits(tag, 51, 1) != 0),
        };
        if is_acknowledgement { Purpose::Acknowledgement(envelope) } else { Purpose::Program(envelope) }
    }
}

/// What `MPI_Get_library_version` says, if the library with this name is loaded.
fn version_of_loaded(name: &CStr) -> Option<String> {
    /// The largest `MPI_MAX_LIBRARY_VERSION_STRING`, which is MPICH's and the standard ABI's.
    const LONGEST: usize = 8192;
    let (mut text, mut len) = (vec![0u8; LONGEST + 1], 0);
    // SAFETY: with `RTLD_NOLOAD` no initialiser runs. The function has this type in every MPI, may be called at any
    // time, even during `MPI_Init`, and writes at most `LONGEST` bytes.
    unsafe {
        let library = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD).as_mut()?;
        let function: Option<unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int> =
            std::mem::transmute(libc::dlsym(library, c"PMPI_Get_library_version".as_ptr()));
        if let Some(function) = function {
            function(text.as_mut_ptr().cast(), &mut len);
        }
        libc::dlclose(library);
    }
    Some(CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().into_owned())
}
