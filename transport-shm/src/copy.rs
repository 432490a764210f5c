//! Large messages, copied straight from one process to the other by both at once.
//!
//! The receiver reads chunks from the front with `process_vm_readv`, and the sender, if it is making
//! progress, writes chunks from the back. They claim chunks through one shared word, so a side that is away
//! delays nothing, and in a steady stream each core keeps meeting the same part of each buffer.
//!
//! A *board* is two words of the receiver's segment: the claims (generation, front, back), and the count of
//! the chunks that the sender has finished, with a count of its failures above.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use weftline_core::memory::{Region, Registration, kernel_copies_slowly};
use weftline_core::transport::ring::Invitation;
use weftline_core::{Result, launch, random};

use crate::lane::{BOARDS, Segment};
use crate::ring::LINE;

pub const BOARD_COUNT: usize = 64;
const MAX_CHUNK: usize = 512 << 10;
/// Chunks that one call of `assist` copies.
const ASSIST_CHUNKS: usize = 4;
const FAILURE: u64 = 1 << 32;
/// For this long after a process was seen alive, its id cannot have passed to another.
pub const TRUST: Duration = Duration::from_millis(1);

/// A word of some process, and the value that proves it to be the right word of the right process.
#[derive(Clone, Copy)]
pub struct Witness {
    pub address: u64,
    pub value: u64,
}

/// Registers memory for peers to read. That costs no system call: the key names the bytes and a witness
/// that the reader reads after them, and which the registration clears when it is dropped.
pub struct Exposer {
    identity: Box<AtomicU64>,
    next_value: AtomicU64,
}

impl Exposer {
    pub fn new() -> Result<Self> {
        let odd = || random().map(|bytes| AtomicU64::new(u64::from_le_bytes(bytes) | 1));
        Ok(Self { identity: Box::new(odd()?), next_value: odd()? })
    }

    /// Lets a peer check that it can read this process.
    pub fn witness(&self) -> Witness {
        Witness { address: self.identity.as_ptr() as u64, value: self.identity.load(Ordering::Relaxed) }
    }

    pub fn probe_self(&self) -> Result<(), String> {
        Neighbour::probe(rustix::process::getpid().as_raw_pid(), self.witness()).map(drop)
    }
}

struct Exposed {
    witness: AtomicU64,
    key: [[u8; 8]; 4],
}

impl Exposer {
    pub fn expose(&self, region: Region) -> Box<dyn Registration> {
        let value = self.next_value.fetch_add(2, Ordering::Relaxed);
        let mut exposed = Box::new(Exposed { witness: AtomicU64::new(value), key: Default::default() });
        exposed.key =
            [region.start as u64, region.len as u64, exposed.witness.as_ptr() as u64, value].map(u64::to_le_bytes);
        exposed
    }
}

impl Registration for Exposed {
    fn key(&self) -> &[u8] {
        self.key.as_flattened()
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        // SAFETY: our own word. The write is volatile because its only reader is another process.
        unsafe { self.witness.as_ptr().write_volatile(0) };
        // The owner's next writes to the region must not be seen before it.
        std::sync::atomic::fence(Ordering::SeqCst);
    }
}

/// A peer's process, whose memory we have been able to read.
pub struct Neighbour {
    pid: libc::pid_t,
    /// Proves that the id is still the peer's.
    identity: Witness,
    may_write: bool,
    seen_alive: Instant,
    /// A bit for each of our boards that is in use, and the last generation.
    boards: u64,
    generation: u32,
}

fn vector(start: u64, len: usize) -> libc::iovec {
    libc::iovec { iov_base: start as *mut libc::c_void, iov_len: len }
}

/// Reads `target.len` bytes at `source` in `pid`, and then the witness.
///
/// # Safety
/// The target is valid for writes.
unsafe fn read(pid: libc::pid_t, source: u64, target: Region, witness: Witness) -> std::io::Result<()> {
    let mut value = 0u64;
    let local = [vector(target.start as u64, target.len), vector(&raw mut value as u64, 8)];
    let remote = [vector(source, target.len), vector(witness.address, 8)];
    // SAFETY: the kernel writes only to `local`, which is the caller's target and our own word.
    match usize::try_from(unsafe { libc::process_vm_readv(pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) }) {
        Err(_) => Err(std::io::Error::last_os_error()),
        Ok(read) if read == target.len + 8 && value == witness.value => Ok(()),
        Ok(_) => Err(std::io::ErrorKind::InvalidData.into()),
    }
}

/// Reads nothing but a process's witness.
pub fn check(pid: libc::pid_t, witness: Witness) -> std::io::Result<()> {
    // SAFETY: the target is empty.
    unsafe { read(pid, 0, Region::host(std::ptr::null_mut(), 0), witness) }
}

/// Whether the other end of a lane's socket has been closed, by its worker or by the end of its process.
pub fn has_hung_up(socket: BorrowedFd<'_>) -> bool {
    let mut set = [PollFd::from_borrowed_fd(socket, PollFlags::RDHUP)];
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut set, Some(&Timespec::default()))).is_ok_and(|ready| ready > 0)
}

impl Neighbour {
    pub fn probe(pid: libc::pid_t, identity: Witness) -> Result<Self, String> {
        if pid == 0 {
            return Err("the peer's process is in another PID namespace".into());
        }
        check(pid, identity).map_err(|why| match launch::ptrace_scope() {
            scope @ 1.. if why.raw_os_error() == Some(libc::EPERM) => {
                format!("process_vm_readv: {why}, and Yama's ptrace_scope is {scope}")
            }
            _ => format!("process_vm_readv: {why}"),
        })?;
        Ok(Self { pid, identity, may_write: true, seen_alive: Instant::now(), boards: 0, generation: 0 })
    }

    /// Starts a fetch, with a board if one is free. In a stream, the two sides share out whole messages rather
    /// than halves, which saves a system call on each.
    pub fn begin(
        &mut self,
        inbox: &Arc<Segment>,
        key: &[u8],
        target: Region,
        in_stream: bool,
    ) -> Option<(Job, Option<Invitation>)> {
        let (&[source, len, address, value], []) = key.as_chunks::<8>() else { return None };
        let [source, len, address, value] = [source, len, address, value].map(u64::from_le_bytes);
        if len < target.len as u64 || kernel_copies_slowly(source, target.start as u64) {
            return None;
        }
        let (chunks, free) = (Chunks::of(target.len, in_stream), self.boards.trailing_ones() as usize);
        let board = (free < BOARD_COUNT).then(|| {
            self.boards |= 1 << free;
            self.generation = self.generation.wrapping_add(1);
            let board = Board { index: free, generation: self.generation };
            board.finished(inbox).store(0, Ordering::Relaxed);
            board.claims(inbox).store(board.word(0, chunks.count), Ordering::Release);
            board
        });
        let invitation =
            board.map(|board| [board.word(in_stream.into(), board.index), target.start as u64, target.len as u64]);
        let (inbox, witness) = (inbox.clone(), Witness { address, value });
        let job =
            Job { pid: self.pid, inbox, source, witness, target, chunks, front: 0, board, whole: true, alone: false };
        Some((job, invitation))
    }

    /// Frees the board of a job that has ended.
    pub fn end(&mut self, job: &Job) {
        self.boards &= !job.board.map_or(0, |board| 1 << board.index);
    }

    /// Writes chunks of `source` for the peer's fetch. Returns whether some may be left.
    pub fn assist(&mut self, outbox: &Segment, socket: BorrowedFd<'_>, invitation: Invitation, source: &[u8]) -> bool {
        let [name, target, len] = invitation;
        let board = Board { index: usize::from(name as u16), generation: (name >> 32) as u32 };
        let source = usize::try_from(len).ok().and_then(|len| source.get(..len));
        let Some(source) = source.filter(|_| board.index < BOARD_COUNT && self.may_write) else { return false };
        let chunks = Chunks::of(source.len(), name >> 16 & 1 == 1);
        for _ in 0..ASSIST_CHUNKS {
            let claim = |word: u64| {
                let (front, back) = board.ends(word)?;
                (front < back && back <= chunks.count).then(|| word - 1)
            };
            let Ok(word) = board.claims(outbox).fetch_update(Ordering::AcqRel, Ordering::Acquire, claim) else {
                return false;
            };
            let offset = (usize::from(word as u16) - 1) * chunks.len;
            self.may_write = self.is_alive(socket)
                && self.write(
                    &source[offset..][..chunks.len.min(source.len() - offset)],
                    target.wrapping_add(offset as u64),
                );
            // Pairs with the load in `Job::step`, for the bytes just written.
            board.finished(outbox).fetch_add(if self.may_write { 1 } else { 1 + FAILURE }, Ordering::Release);
            if !self.may_write {
                return false;
            }
        }
        true
    }

    /// An invitation may be read long after its writer died, when the id could be a stranger's.
    fn is_alive(&mut self, socket: BorrowedFd<'_>) -> bool {
        let now = Instant::now();
        if now - self.seen_alive > TRUST {
            if has_hung_up(socket) || check(self.pid, self.identity).is_err() {
                return false;
            }
            self.seen_alive = now;
        }
        true
    }

    fn write(&self, bytes: &[u8], target: u64) -> bool {
        let (local, remote) = (vector(bytes.as_ptr() as u64, bytes.len()), vector(target, bytes.len()));
        // SAFETY: the kernel only reads `bytes`. It writes where the peer asked, in a chunk that we have claimed,
        // and the peer keeps that memory until we report the chunk finished.
        usize::try_from(unsafe { libc::process_vm_writev(self.pid, &local, 1, &remote, 1, 0) }) == Ok(bytes.len())
    }
}

/// How both sides cut a message of a given length.
#[derive(Clone, Copy)]
struct Chunks {
    len: usize,
    count: usize,
}

impl Chunks {
    fn of(total: usize, in_stream: bool) -> Self {
        let len = total
            .div_ceil(if in_stream { 1 } else { 2 })
            .clamp(1, MAX_CHUNK)
            .max(total.div_ceil(usize::from(u16::MAX)))
            .next_multiple_of(4096);
        Self { len, count: total.div_ceil(len) }
    }
}

#[derive(Clone, Copy)]
struct Board {
    index: usize,
    generation: u32,
}

impl Board {
    fn claims(self, segment: &Segment) -> &AtomicU64 {
        segment.word(BOARDS + self.index * LINE)
    }

    fn finished(self, segment: &Segment) -> &AtomicU64 {
        segment.word(BOARDS + self.index * LINE + 8)
    }

    fn word(self, front: usize, back: usize) -> u64 {
        u64::from(self.generation) << 32 | (front as u64) << 16 | back as u64
    }

    /// The unclaimed chunks, if `word` is of this generation.
    fn ends(self, word: u64) -> Option<(usize, usize)> {
        (word >> 32 == u64::from(self.generation)).then(|| (usize::from((word >> 16) as u16), usize::from(word as u16)))
    }
}

/// What a step of a fetch did.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Copied {
        len: usize,
        time: Duration,
    },
    /// The sender holds a chunk.
    Waiting,
    Ended {
        whole: bool,
    },
}

/// A fetch, at the receiver.
pub struct Job {
    pid: libc::pid_t,
    inbox: Arc<Segment>,
    source: u64,
    witness: Witness,
    target: Region,
    chunks: Chunks,
    /// Our next chunk.
    front: usize,
    board: Option<Board>,
    whole: bool,
    /// The sender is known to write no more.
    alone: bool,
}

impl Job {
    pub fn len(&self) -> usize {
        self.target.len
    }

    /// Copies one chunk, or else looks whether the sender has finished its own.
    pub fn step(&mut self) -> Step {
        let Some(board) = self.board.filter(|_| !self.alone) else {
            return if self.whole && self.front < self.chunks.count {
                self.copy()
            } else {
                Step::Ended { whole: self.whole }
            };
        };
        // A stopped job claims all that is left, and copies none of it.
        let claim = |word: u64| {
            let (front, back) = board.ends(word)?;
            (front < back).then(|| board.word(if self.whole { front + 1 } else { back }, back))
        };
        let word = match board.claims(&self.inbox).fetch_update(Ordering::AcqRel, Ordering::Acquire, claim) {
            Ok(_) if self.whole && self.front < self.chunks.count => return self.copy(),
            Ok(word) | Err(word) => word,
        };
        let finished = board.finished(&self.inbox).load(Ordering::Acquire);
        let Some((_, back)) = board.ends(word) else { return Step::Ended { whole: false } };
        if back + (finished as u32 as usize) < self.chunks.count {
            return Step::Waiting;
        }
        if finished >= FAILURE {
            self.alone = true;
            return self.step();
        }
        Step::Ended { whole: self.whole && self.front == back }
    }

    fn copy(&mut self) -> Step {
        let offset = self.front * self.chunks.len;
        let (source, target) = (self.source.wrapping_add(offset as u64), self.target.part(offset, self.chunks.len));
        let start = Instant::now();
        // SAFETY: the caller of `Endpoint::access` keeps the target valid until the job has ended.
        self.whole = unsafe { read(self.pid, source, target, self.witness) }.is_ok();
        self.front += 1;
        Step::Copied { len: target.len, time: start.elapsed() }
    }

    /// Gives the fetch up. It still ends only once the sender holds no chunk.
    pub fn stop(&mut self) {
        self.whole = false;
    }

    /// Notes that the sender has closed its end, which it cannot do in the middle of a chunk, or has exited.
    pub fn abandon(&mut self) {
        (self.whole, self.alone) = (false, true);
    }
}
