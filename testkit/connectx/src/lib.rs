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

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{env, io};

use tempfile::TempDir;
pub use weftline_connectx_ledger::{Counters, Fault, Objects};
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

    /// Offers a device for each of these speeds, in Gb/s: 25, 50, 100, 200 or 400. The default is 100. A port only
    /// reports its speed, and all move bytes equally fast.
    pub fn speeds(mut self, gigabits: &[u16]) -> Self {
        self.settings.gigabits[..gigabits.len()].copy_from_slice(gigabits);
        self.devices(gigabits.len() as u8)
    }

    /// Gives every port this partition table, which is enforced. The default has the one key 0xffff.
    pub fn partition_keys(mut self, keys: [u16; 4]) -> Self {
        self.settings.partition_keys = keys;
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
        sysfs::write(folder.path(), self.devices, &self.settings.partition_keys)?;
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
            plain_registers: 0,
            yielding: 0,
            partition_keys: [0xffff, 0, 0, 0],
            gigabits: [100; MAX_DEVICES],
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
