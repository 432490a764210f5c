//! Hearing of unmapped memory from the kernel, through userfaultfd.
//!
//! A call that unmaps watched memory waits until its event is read, so a thread must read them, for as long as the
//! process lives. That thread holds the log's lock from before the read until the event is in the log. Nothing is
//! allocated or freed under that lock, since freeing may unmap.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use rustix::event::{PollFd, PollFlags, poll};

const API: u64 = 0xaa;
const USER_MODE_ONLY: libc::c_int = 1;
/// The events of `mremap`, of `madvise` and of `munmap`.
const FEATURES: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const REMAPPED: u8 = 0x14;
/// No page is ever protected, so in this mode nothing faults.
const WRITE_PROTECTION: u64 = 1 << 1;
const KEPT: usize = 256;
/// How often to ask while another thread is unmapping.
const TRIES: usize = 100;
/// Watching splits a mapping, and a process may have only so many. So whole blocks are watched where that can be done.
const BLOCK: usize = 2 << 20;
/// Bits of an entry of the page map.
const PRESENT: u64 = 1 << 63;
const FILE_OR_SHARED: u64 = 1 << 61;

#[derive(Clone)]
struct Log {
    count: usize,
    ranges: [(usize, usize); KEPT],
}

struct Service {
    descriptor: OwnedFd,
    page_map: File,
    /// The standard lock, because parking_lot allocates when a thread first waits.
    log: Mutex<Log>,
    process: u32,
}

/// The request with this number, whose argument is `N` words.
fn request<const N: usize>(descriptor: &OwnedFd, number: u32, mut words: [u64; N]) -> io::Result<()> {
    // SAFETY: the request's code holds the argument's size, and none of those made here changes any memory.
    match unsafe { libc::ioctl(descriptor.as_raw_fd(), libc::_IOWR::<[u64; N]>(API as u32, number), &raw mut words) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Leaves the process's signals to the program's own threads.
fn block_signals() {
    let mut all = std::mem::MaybeUninit::uninit();
    // SAFETY: the first call initialises the set.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
    }
}

impl Service {
    fn start() -> io::Result<Arc<Self>> {
        // SAFETY: the call takes only flags, and its descriptor is then ours.
        let descriptor = unsafe {
            match libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY) {
                ..0 => return Err(io::Error::last_os_error()),
                descriptor => OwnedFd::from_raw_fd(descriptor as i32),
            }
        };
        request(&descriptor, 0x3f, [API, FEATURES, 0])?;
        let log = Mutex::new(Log { count: 0, ranges: [(0, 0); KEPT] });
        let page_map = File::open("/proc/self/pagemap")?;
        let service = Arc::new(Self { descriptor, page_map, log, process: std::process::id() });
        let (reader, (started, start)) = (service.clone(), std::sync::mpsc::channel());
        std::thread::Builder::new().name("weftline-unmap".into()).spawn(move || {
            block_signals();
            let _ = started.send(());
            reader.serve()
        })?;
        // Starting a thread allocates, which must be over before anything is watched.
        start.recv().map_err(io::Error::other)?;
        Ok(service)
    }

    fn serve(&self) -> ! {
        loop {
            // An interrupted wait only leads to an empty read.
            let _ = poll(&mut [PollFd::new(&self.descriptor, PollFlags::IN)], None);
            let (mut log, mut event) = (self.log.lock().unwrap_or_else(PoisonError::into_inner), [0; 32]);
            if rustix::io::read(&self.descriptor, &mut event) == Ok(32) {
                let word = |at: usize| u64::from_ne_bytes(event.as_chunks().0[at]) as usize;
                let place = log.count % KEPT;
                log.ranges[place] = (word(1), if event[0] == REMAPPED { word(1) + word(3) } else { word(2) });
                log.count += 1;
            }
        }
    }
}

/// One cache's view of the log.
pub struct Watcher {
    service: Arc<Service>,
    seen: AtomicUsize,
}

impl Watcher {
    pub fn new() -> Result<Self, String> {
        static SERVICE: OnceLock<io::Result<Arc<Service>>> = OnceLock::new();
        match SERVICE.get_or_init(Service::start) {
            Ok(service) if service.process == std::process::id() => {
                Ok(Self { service: service.clone(), seen: 0.into() })
            }
            Ok(_) => Err("a forked child cannot use its parent's userfaultfd".into()),
            Err(cause) => Err(format!("the kernel gives no userfaultfd, or no /proc/self/pagemap: {cause}")),
        }
    }

    /// Whether these pages are present, and this process's alone. Those of a shared mapping can be replaced with no
    /// event, as by a hole in their file or by `shmdt`.
    pub fn are_private(&self, pages: &Range<usize>) -> bool {
        let (numbers, mut entries) = (pages.start / *super::PAGE..pages.end / *super::PAGE, [[0; 8]; 512]);
        numbers.clone().step_by(entries.len()).all(|first| {
            let entries = &mut entries[..(numbers.end - first).min(512)];
            self.service.page_map.read_exact_at(entries.as_flattened_mut(), 8 * first as u64).is_ok()
                && entries.iter().all(|&entry| u64::from_ne_bytes(entry) & (PRESENT | FILE_OR_SHARED) == PRESENT)
        })
    }

    /// Returns whether the unmapping of these pages will be reported.
    pub fn watch(&self, pages: &Range<usize>) -> bool {
        let watch = |range: &Range<usize>| {
            request(&self.service.descriptor, 0, [range.start as u64, range.len() as u64, WRITE_PROTECTION, 0]).is_ok()
        };
        watch(&(pages.start / BLOCK * BLOCK..pages.end.next_multiple_of(BLOCK))) || watch(pages)
    }

    /// Whether this page is watched, and every unmapping so far will be seen by the next `drain`. The kernel frees
    /// addresses before it reports that, and answers `EAGAIN` in between, which is worth a short wait.
    pub fn vouches_for(&self, page: usize) -> bool {
        for _ in 0..TRIES {
            match request(&self.service.descriptor, 6, [page as u64, *super::PAGE as u64, 0]) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => std::thread::yield_now(),
                outcome => return outcome.is_ok(),
            }
        }
        false
    }

    /// Visits what was unmapped since the last call. One thread at a time calls it.
    pub fn drain(&self, mut visit: impl FnMut(Range<usize>)) {
        let seen = self.seen.load(Ordering::Relaxed);
        let news = Some(self.service.log.lock().unwrap_or_else(PoisonError::into_inner));
        let Some(log) = news.filter(|log| log.count != seen).map(|log| log.clone()) else { return };
        self.seen.store(log.count, Ordering::Relaxed);
        if log.count - seen > KEPT {
            return visit(0..usize::MAX);
        }
        (seen..log.count).map(|at| log.ranges[at % KEPT]).for_each(|(start, end)| visit(start..end));
    }
}
