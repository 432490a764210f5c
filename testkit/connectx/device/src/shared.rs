//! The file that all processes of a fabric map, and the robust locks that let any of them be killed.

use std::cell::UnsafeCell;
use std::fs::File;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;
use std::{env, io, ptr};

use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::thread::futex;
use weftline_connectx_ledger::{FILE, FOLDER_VARIABLE};

use crate::fabric::Fabric;
use crate::fatal;

const MAX_PROCESSES: u16 = 512;

/// A mutex between processes, which the kernel marks when its holder dies.
#[repr(transparent)]
struct Robust(UnsafeCell<libc::pthread_mutex_t>);

enum Taken {
    Cleanly,
    FromTheDead,
}

impl Robust {
    fn initialise(&self) {
        let mut attributes = MaybeUninit::uninit();
        // SAFETY: the first call initialises the attributes, and nobody uses the mutex before `ready` is set.
        unsafe {
            libc::pthread_mutexattr_init(attributes.as_mut_ptr());
            libc::pthread_mutexattr_setpshared(attributes.as_mut_ptr(), libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutexattr_settype(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ERRORCHECK);
            libc::pthread_mutex_init(self.0.get(), attributes.as_ptr());
        }
    }

    /// Gives `None` if this thread holds the mutex, or if another does and `wait` is false.
    fn take(&self, wait: bool) -> Option<Taken> {
        let take = if wait { libc::pthread_mutex_lock } else { libc::pthread_mutex_trylock };
        // SAFETY: `map` hands out only initialised mutexes, and never unmaps them.
        match unsafe { take(self.0.get()) } {
            0 => Some(Taken::Cleanly),
            libc::EOWNERDEAD => {
                // SAFETY: as above, and this thread now holds the mutex.
                unsafe { libc::pthread_mutex_consistent(self.0.get()) };
                Some(Taken::FromTheDead)
            }
            _ => None,
        }
    }

    fn release(&self) {
        // SAFETY: the mutex is initialised, and of the kind that checks its holder.
        unsafe { libc::pthread_mutex_unlock(self.0.get()) };
    }
}

#[repr(C)]
struct Place {
    /// Held for life by the engine thread of the process in this place.
    occupied: Robust,
    wakes: AtomicU32,
}

#[repr(C)]
struct Mapping {
    fabric: UnsafeCell<Fabric>,
    ready: AtomicBool,
    lock: Robust,
    places: [Place; MAX_PROCESSES as usize],
}

// SAFETY: `fabric` is reached only through a `Guard`, and the other fields are made for concurrent use.
unsafe impl Sync for Mapping {}

pub fn folder() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    let unset = || fatal(format_args!("{FOLDER_VARIABLE} is not set; start the program with connectx-run"));
    FOLDER.get_or_init(|| env::var_os(FOLDER_VARIABLE).unwrap_or_else(unset).into())
}

fn map() -> io::Result<&'static Mapping> {
    let file = File::options().read(true).write(true).open(folder().join(FILE))?;
    file.lock()?;
    file.set_len(size_of::<Mapping>() as u64)?;
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new and stays for good. Past the ledger, which is all integers, the file holds zeroes
    // or what this code wrote, and both are valid.
    let mapping: &Mapping =
        unsafe { &*mm::mmap(ptr::null_mut(), size_of::<Mapping>(), access, MapFlags::SHARED, &file, 0)?.cast() };
    // The file lock orders these accesses.
    if !mapping.ready.load(Ordering::Relaxed) {
        mapping.lock.initialise();
        mapping.places.iter().for_each(|place| place.occupied.initialise());
        mapping.ready.store(true, Ordering::Relaxed);
    }
    file.unlock()?;
    Ok(mapping)
}

fn mapping() -> &'static Mapping {
    static MAPPING: OnceLock<&Mapping> = OnceLock::new();
    MAPPING.get_or_init(|| map().unwrap_or_else(|error| fatal(format_args!("cannot map the fabric: {error}"))))
}

/// Sole access to the fabric, for the thread that took it.
pub struct Guard(&'static Mapping, PhantomData<*mut ()>);

pub fn lock() -> Guard {
    let mapping = mapping();
    // The lock is mostly held for microseconds, and to sleep among polling processes costs a time slice.
    let spun = (0..500).find_map(|_| {
        mapping.lock.take(false).or_else(|| {
            std::hint::spin_loop();
            None
        })
    });
    let taken = spun.or_else(|| mapping.lock.take(true)).unwrap_or_else(|| fatal("bad pointer given to the device"));
    let mut guard = Guard(mapping, PhantomData);
    if let Taken::FromTheDead = taken {
        guard.recover();
    }
    guard
}

impl Deref for Guard {
    type Target = Fabric;

    fn deref(&self) -> &Fabric {
        // SAFETY: a guard exists only while its thread holds the lock.
        unsafe { &*self.0.fabric.get() }
    }
}

impl DerefMut for Guard {
    fn deref_mut(&mut self) -> &mut Fabric {
        // SAFETY: a guard exists only while its thread holds the lock, which cannot be taken twice.
        unsafe { &mut *self.0.fabric.get() }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.lock.release();
    }
}

/// A process that has opened a device.
#[derive(Clone, Copy, PartialEq)]
pub struct Process {
    pub pid: u32,
    place: u16,
}

impl Process {
    /// Takes a free place until the calling thread ends. Some thread of this process must hold the fabric's lock.
    pub fn enrol() -> Self {
        let place =
            (0..MAX_PROCESSES).find(|&place| mapping().places[usize::from(place)].occupied.take(false).is_some());
        Self { pid: std::process::id(), place: place.unwrap_or_else(|| fatal("too many processes on one fabric")) }
    }

    fn place(self) -> &'static Place {
        &mapping().places[usize::from(self.place)]
    }

    pub fn shares_place_with(self, other: Self) -> bool {
        self.place == other.place
    }

    /// The caller must hold the fabric's lock, or two that ask at once would see each other.
    pub fn is_alive(self) -> bool {
        let occupied = &self.place().occupied;
        occupied.take(false).map(|_| occupied.release()).is_none()
    }

    /// Makes the process's engine look at its queues.
    pub fn wake(self) {
        self.place().wakes.fetch_add(1, Ordering::Relaxed);
        _ = futex::wake(&self.place().wakes, futex::Flags::empty(), 1);
    }

    /// Releases the lock and sleeps until a later `wake`, or for `limit`.
    pub fn sleep(self, guard: Guard, limit: Option<Duration>) {
        let seen = self.place().wakes.load(Ordering::Relaxed);
        drop(guard);
        let limit = limit.and_then(|limit| limit.try_into().ok());
        _ = futex::wait(&self.place().wakes, futex::Flags::empty(), seen, limit.as_ref());
    }
}
