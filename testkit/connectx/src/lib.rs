//! A software ConnectX beneath the unmodified libibverbs and libmlx5, for tests.
//!
//! ```no_run
//! use std::process::Command;
//! use weftline_connectx::{Fabric, Fault};
//!
//! let fabric = Fabric::builder().fault(Fault::XgvmiRefused).registers(4).build()?;
//! assert!(Command::new("ibv_devinfo").envs(fabric.env()).status()?.success());
//! assert_eq!(fabric.counters()?.violations(), 0);
//! # std::io::Result::Ok(())
//! ```

mod sysfs;

use std::ffi::{CStr, OsString, c_void};
use std::fs::{self, File};
use std::io::Read;
use std::mem::transmute;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io};

use tempfile::TempDir;
pub use weftline_connectx_ledger::{Counters, Device, Fault, Holdings, Incident, Objects};
use weftline_connectx_ledger::{FILE, FOLDER_VARIABLE, Ledger, MAX_DEVICES, Settings};
use zerocopy::{FromZeros, IntoBytes};

/// The faults and limits of a [`Fabric`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Builder {
    devices: u8,
    settings: Settings,
}

impl Builder {
    /// Offers this many devices, `mlx5_0` and up, each a function of its own with one port. The default is 2.
    pub fn devices(mut self, count: u8) -> Self {
        self.devices = count;
        self
    }

    /// Offers these devices, of which there are at most 16.
    pub fn with_devices(mut self, devices: &[Device]) -> Self {
        self.settings.devices[..devices.len()].copy_from_slice(devices);
        self.devices(devices.len() as u8)
    }

    /// Stands for a GPU node: eight ports of 400 Gb/s, four on each of two NUMA nodes.
    pub fn gpu_node(self) -> Self {
        let device = |index| Device { gigabits: 400, numa_node: index as i16 / 4, ..Device::default() };
        self.with_devices(&std::array::from_fn::<_, 8, _>(device))
    }

    /// Stands for a node with a management port of 25 Gb/s, which is `mlx5_0`, and a port of 200 Gb/s.
    pub fn managed_node(self) -> Self {
        self.with_devices(&[25, 200].map(|gigabits| Device { gigabits, ..Device::default() }))
    }

    /// Runs each request this long after its doorbell, or later, and only then looks at its buffers.
    pub fn latency(mut self, latency: Duration) -> Self {
        self.settings.latency = latency.as_micros() as u32;
        self
    }

    /// Has each MR pin some of its pages, at the cost of a descriptor, and counts accesses that find them replaced.
    pub fn pinning(mut self, on: bool) -> Self {
        self.settings.pinning = on.into();
        self
    }

    /// Injects a fault into every device. Faults add up.
    pub fn fault(mut self, fault: Fault) -> Self {
        self.settings.faults |= 1 << fault as u32;
        self
    }

    /// Grants each context only this many BlueFlame registers, rounded down to whole pages of two.
    pub fn registers(mut self, count: u32) -> Self {
        self.settings.blueflame_pages = count / 2;
        self
    }

    /// Sets the ports' longest message, which is enforced. The default is 1 GiB.
    pub fn max_message(mut self, bytes: u32) -> Self {
        self.settings.max_message = bytes;
        self
    }

    /// Makes register pages ordinary memory, for counting instructions. Stores are then neither checked nor counted.
    pub fn plain_registers(mut self, on: bool) -> Self {
        self.settings.plain_registers = on.into();
        self
    }

    /// Yields the CPU after each register store, so that threads which can overlap do.
    pub fn yielding(mut self, on: bool) -> Self {
        self.settings.yielding = on.into();
        self
    }

    /// Makes the fabric. Fails with [`io::ErrorKind::Unsupported`] except on Linux for x86-64.
    pub fn build(self) -> io::Result<Fabric> {
        if !cfg!(all(target_os = "linux", target_arch = "x86_64")) {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "the software ConnectX needs Linux on x86-64"));
        }
        if usize::from(self.devices) > MAX_DEVICES {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("a fabric has at most {MAX_DEVICES} devices"),
            ));
        }
        let library = library()?;
        let folder = tempfile::Builder::new().prefix("connectx-").tempdir()?;
        let ledger = Ledger { settings: self.settings, counters: Counters::default() };
        fs::write(folder.path().join(FILE), ledger.as_bytes())?;
        sysfs::write(folder.path(), &self.settings.devices[..self.devices.into()])?;
        Ok(Fabric { folder, library })
    }
}

/// A private set of connected devices. It lives in a temporary folder, so keep it until its processes have ended.
#[derive(Debug)]
pub struct Fabric {
    folder: TempDir,
    library: PathBuf,
}

impl Fabric {
    /// Starts from two healthy devices.
    pub fn builder() -> Builder {
        let settings = Settings {
            faults: 0,
            blueflame_pages: u32::MAX,
            max_message: 1 << 30,
            latency: 0,
            plain_registers: 0,
            yielding: 0,
            pinning: 0,
            devices: [Device::default(); MAX_DEVICES],
        };
        Builder { devices: 2, settings }
    }

    /// The variables that put a process and its children on this fabric, for `Command::envs`.
    pub fn env(&self) -> [(&'static str, OsString); 3] {
        let folder = self.folder.path();
        [("LD_PRELOAD", (&self.library).into()), ("SYSFS_PATH", folder.into()), (FOLDER_VARIABLE, folder.into())]
    }

    /// The counters as they stand.
    pub fn counters(&self) -> io::Result<Counters> {
        read_counters(self.folder.path())
    }
}

/// The counters of the fabric that this process runs on. Fails with [`io::ErrorKind::NotFound`] if it is on none.
pub fn counters() -> io::Result<Counters> {
    let absent = || io::Error::new(io::ErrorKind::NotFound, "this process is not on a software ConnectX");
    read_counters(Path::new(&env::var_os(FOLDER_VARIABLE).ok_or_else(absent)?))
}

/// Has something happen to a device of the fabric that this process runs on.
///
/// # Panics
/// If the process is on no fabric.
pub fn inject(device: u8, incident: Incident) {
    // SAFETY: the device's shared object defines the function with this type.
    let inject = unsafe { transmute::<*mut c_void, extern "C" fn(u8, Incident)>(device_function(c"connectx_inject")) };
    inject(device, incident);
}

/// What this process holds on a device of the fabric that it runs on.
///
/// # Panics
/// If the process is on no fabric.
pub fn holdings(device: u8) -> Holdings {
    // SAFETY: the device's shared object defines the function with this type.
    let holdings =
        unsafe { transmute::<*mut c_void, extern "C" fn(u8) -> Holdings>(device_function(c"connectx_holdings")) };
    holdings(device)
}

fn device_function(name: &CStr) -> *mut c_void {
    // SAFETY: the name is a C string.
    let function = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    assert!(!function.is_null(), "this process is on no software ConnectX");
    function
}

fn read_counters(folder: &Path) -> io::Result<Counters> {
    let mut ledger = Ledger::new_zeroed();
    File::open(folder.join(FILE))?.read_exact(ledger.as_mut_bytes())?;
    Ok(ledger.counters)
}

/// Cargo builds the shared object as a dependency of this crate, into `deps` at or above the running program.
fn library() -> io::Result<PathBuf> {
    const NAME: &str = "deps/libweftline_connectx_device.so";
    let program = env::current_exe()?;
    program.ancestors().skip(1).map(|folder| folder.join(NAME)).find(|path| path.exists()).ok_or_else(|| {
        let why = format!("no {NAME} above {}; run the program where Cargo built it", program.display());
        io::Error::new(io::ErrorKind::NotFound, why)
    })
}
