//! libmlx5, loaded at run time, and what it tells of the objects that it has made.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use crate::sys::{ibv_context, ibv_device};
use weftline_core::{Error, ErrorKind, Result};

use crate::discover::Listed;
use crate::ibv::{Adapter, AddressHandle, Cq, Owned, QueuePair, Srq, blank, checked};

const WITH_DEVX: u32 = 1;

/// The places of the kinds of object in `mlx5dv_obj`, which are also their bits in its mask.
#[derive(Clone, Copy)]
enum Object {
    Qp = 0,
    Completions = 1,
    Receives = 2,
    Ah = 5,
    Domain = 6,
}

#[repr(C)]
pub struct WorkQueue {
    pub start: *mut u8,
    pub entries: u32,
    pub stride: u32,
}

/// Where a QP's doorbell is, and the size of one half of its BlueFlame register, or 0.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct RegisterLayout {
    pub start: *mut u8,
    pub half: u32,
}

/// Each of these three is the start of libmlx5's structure, whose later fields are filled in only on request.
#[repr(C)]
pub struct QpLayout {
    /// The receive counter, and then the send counter.
    pub records: *mut u32,
    pub sends: WorkQueue,
    receives: WorkQueue,
    pub register: RegisterLayout,
    requests: [u64; 8],
}

#[repr(C)]
pub struct CompletionLayout {
    pub start: *mut u8,
    /// The consumer's counter, and then the arming request.
    pub records: *mut u32,
    pub entries: u32,
    pub stride: u32,
    pub page: *mut u8,
    pub number: u32,
    requests: u64,
}

#[repr(C)]
pub struct ReceiveLayout {
    pub start: *mut u8,
    pub record: *mut u32,
    pub stride: u32,
    pub head: u32,
    pub tail: u32,
    requests: [u64; 2],
}

type Command<R> = unsafe extern "C" fn(*mut ibv_context, *const u8, usize, *mut u8, usize) -> R;

pub struct Calls {
    is_supported: unsafe extern "C" fn(*mut ibv_device) -> bool,
    open_device: unsafe extern "C" fn(*mut ibv_device, *mut [u64; 2]) -> *mut ibv_context,
    init_obj: unsafe extern "C" fn(*mut [[*mut c_void; 2]; 8], u64) -> c_int,
    general_cmd: Command<c_int>,
    obj_create: Command<*mut c_void>,
    obj_destroy: unsafe extern "C" fn(*mut c_void) -> c_int,
    _library: libloading::Library,
}

/// It stays loaded for good.
#[derive(Clone, Copy)]
pub struct Library(&'static Calls);

impl Library {
    pub fn load() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Library>> = OnceLock::new();
        // SAFETY: libibverbs loads the same library as a driver, and the types are those of mlx5dv.h.
        let load = || unsafe {
            let library = libloading::Library::new("libmlx5.so.1")?;
            Ok(Calls {
                is_supported: *library.get(b"mlx5dv_is_supported")?,
                open_device: *library.get(b"mlx5dv_open_device")?,
                init_obj: *library.get(b"mlx5dv_init_obj")?,
                general_cmd: *library.get(b"mlx5dv_devx_general_cmd")?,
                obj_create: *library.get(b"mlx5dv_devx_obj_create")?,
                obj_destroy: *library.get(b"mlx5dv_devx_obj_destroy")?,
                _library: library,
            })
        };
        let missing =
            |why: libloading::Error| Error::new(ErrorKind::Unavailable, format!("cannot load libmlx5: {why}"));
        LOADED
            .get_or_init(|| load().map(|calls| Self(Box::leak(Box::new(calls)))).map_err(missing))
            .as_ref()
            .map_err(Error::clone)
    }

    pub fn drives(self, listed: Listed<'_>) -> bool {
        // SAFETY: the device is in a live list.
        unsafe { (self.0.is_supported)(listed.raw()) }
    }

    /// Null if firmware commands are not allowed.
    pub fn open_with_devx(self, listed: Listed<'_>) -> *mut ibv_context {
        let mut attributes = [0u64; 2];
        // SAFETY: as above. The attributes are 32 bits of flags and then a mask.
        unsafe {
            attributes.as_mut_ptr().cast::<u32>().write(WITH_DEVX);
            (self.0.open_device)(listed.raw(), &mut attributes)
        }
    }

    /// # Safety
    /// `object` is alive and of this kind, and `T` is at least as long as the part of its layout that is always filled
    /// in.
    unsafe fn layout<T>(self, kind: Object, object: *mut c_void) -> Result<T> {
        // SAFETY: the caller's promise, and every layout holds numbers and pointers.
        unsafe {
            let (mut layout, mut objects) = (blank::<T>(), [[std::ptr::null_mut(); 2]; 8]);
            objects[kind as usize] = [object, (&raw mut layout).cast()];
            let code = (self.0.init_obj)(&mut objects, 1 << kind as u64);
            checked(code).map(|()| layout).map_err(|cause| Error::system("get an object's layout from libmlx5", cause))
        }
    }

    pub fn qp(self, qp: &QueuePair) -> Result<QpLayout> {
        // SAFETY: the kind and the type agree.
        unsafe { self.layout(Object::Qp, qp.raw.raw().cast()) }
    }

    /// From now on libmlx5 leaves the queue's entries alone, even when a QP is destroyed.
    pub fn completions(self, cq: &Cq) -> Result<CompletionLayout> {
        // SAFETY: the kind and the type agree.
        unsafe { self.layout(Object::Completions, cq.raw.raw().cast()) }
    }

    pub fn receives(self, srq: &Srq) -> Result<ReceiveLayout> {
        // SAFETY: the kind and the type agree.
        unsafe { self.layout(Object::Receives, srq.raw.raw().cast()) }
    }

    /// The address vector that a datagram's request holds.
    pub fn vector(self, ah: &AddressHandle) -> Result<[[u8; 16]; 3]> {
        // SAFETY: the layout is a pointer to the vector, which lives as long as the AH, and a mask.
        unsafe { self.layout::<[*const [[u8; 16]; 3]; 2]>(Object::Ah, ah.handle.raw().cast()).map(|layout| *layout[0]) }
    }

    pub fn domain_number(self, adapter: &Adapter) -> Result<u32> {
        // SAFETY: the layout is that number and, aligned, a mask.
        unsafe {
            self.layout::<[u64; 2]>(Object::Domain, adapter.domain.raw().cast())
                .map(|layout| layout.as_ptr().cast::<u32>().read())
        }
    }

    pub fn command(self, adapter: &Adapter, input: &[u8], output: &mut [u8]) -> std::io::Result<()> {
        // SAFETY: the lengths go with the buffers, and the kernel checks the command.
        checked(unsafe {
            (self.0.general_cmd)(adapter.context.raw(), input.as_ptr(), input.len(), output.as_mut_ptr(), output.len())
        })
    }

    /// # Safety
    /// The adapter outlives the object.
    pub unsafe fn create(self, adapter: &Adapter, input: &[u8], output: &mut [u8]) -> std::io::Result<Owned<c_void>> {
        // SAFETY: as in `command`, and the caller's promise.
        unsafe {
            let object = (self.0.obj_create)(
                adapter.context.raw(),
                input.as_ptr(),
                input.len(),
                output.as_mut_ptr(),
                output.len(),
            );
            Owned::new(object, self.0.obj_destroy)
        }
    }
}
