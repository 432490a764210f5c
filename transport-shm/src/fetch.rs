//! The receiver's side of large messages. It can finish each one alone, and takes what help the sender gives.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use weftline_core::memory::{Region, copy_shared, kernel_copies_slowly};
use weftline_core::transport::ring::Invitation;

use crate::board::{BOARD_COUNT, Board, LONGEST_CLAIM, Units};
use crate::copy::{self, Witness};
use crate::lane::Segment;
use crate::library::{self, Attachments, Place};
use crate::pace::{HUGE, Pace, Way};
use crate::window::Window;

/// How many of a lane's fetches a step looks at.
const LOOKAHEAD: usize = 8;
/// How long a fetch waits for the sender to put a piece into the ring, before the receiver copies by itself.
const PATIENCE: Duration = Duration::from_micros(20);
/// What it then copies in one step, as the sender may be back soon.
const FALLBACK_CLAIM: usize = 64 << 10;
/// The bytes of a `Part` record before its piece: the board's name, the piece's first unit, and padding to a line.
pub const PART_HEAD: usize = 56;

/// Where a message lies at its sender.
pub enum Source {
    Process { pid: libc::pid_t, address: u64, witness: Witness },
    Mapped { window: Arc<Window>, bytes: Region, witness: usize, value: u64 },
}

impl Source {
    /// Reads the key of a message of at least `len` bytes, in the process `pid`.
    pub fn of(key: &[u8], len: usize, pid: libc::pid_t, is_readable: bool, mapped: &mut Attachments) -> Option<Self> {
        let (words, []) = key.as_chunks::<8>() else { return None };
        let (general, rest) = words.split_first_chunk()?;
        let [address, registered, witness_address, value] = general.map(u64::from_le_bytes);
        if registered < len as u64 {
            return None;
        }
        if let &[descriptor, number, offset, witness] = rest
            && let Some(place) = Place::from_words([descriptor, number, offset].map(u64::from_le_bytes))
            && let Some((window, bytes)) = mapped.map(pid, place, len)
        {
            return Some(Self::Mapped { window, bytes, witness: u64::from_le_bytes(witness) as usize, value });
        }
        is_readable.then_some(Self::Process { pid, address, witness: Witness { address: witness_address, value } })
    }

    fn is_slow_to_copy_to(&self, target: Region) -> bool {
        matches!(self, Self::Process { address, .. } if kernel_copies_slowly(*address, target.start as u64))
    }

    /// Fills `target` with the bytes from `offset` on. Returns whether they were still the message's.
    ///
    /// # Safety
    /// The target is valid for writes, and the message has that many bytes.
    unsafe fn read(&self, offset: usize, target: Region) -> bool {
        match *self {
            Self::Mapped { ref window, bytes, witness, value } => {
                // SAFETY: the caller's promise, and the window keeps the bytes mapped.
                unsafe { copy_shared(bytes.start.add(offset), target.start, target.len) };
                fence(Ordering::Acquire);
                window.witness(witness).load(Ordering::Relaxed) == value
            }
            Self::Process { pid, address, witness } => {
                let source = address.wrapping_add(offset as u64);
                if !kernel_copies_slowly(source, target.start as u64) {
                    // SAFETY: the caller's promise.
                    return unsafe { copy::read(pid, source, target, witness) }.is_ok();
                }
                let mut spare = Vec::<u8>::with_capacity(target.len + 4096);
                let aligned = source.wrapping_sub(spare.as_ptr() as u64) as usize % 4096;
                let bounce = Region::host(spare.as_mut_ptr().wrapping_add(aligned), target.len);
                // SAFETY: the bounce buffer lies within the vector's capacity, and is copied only once it is filled.
                unsafe {
                    let is_read = copy::read(pid, source, bounce, witness).is_ok();
                    copy_shared(bounce.start, target.start, if is_read { target.len } else { 0 });
                    is_read
                }
            }
        }
    }
}

/// One message on its way in.
struct Fetch {
    token: u64,
    source: Source,
    target: Region,
    units: Units,
    /// Absent if the sender was not invited.
    board: Option<Board>,
    way: Way,
    /// Whether the port's `Pace` chooses the way, and hears what it cost.
    is_paced: bool,
    /// The receiver has claimed the units from here on.
    back: usize,
    /// Where the last piece from the ring ended. The sender has finished with all units before that.
    received: usize,
    /// Of a huge message, the units that the `Pace` has heard of.
    timed: usize,
    /// Whether the receiver has claimed its own share, or has found that taken.
    has_had_share: bool,
    /// It was given up, or a copy has failed. It still ends only once the sender holds no claim.
    is_stopped: bool,
}

/// A fetch that has ended. Neither side touches its target any more.
pub struct Ended {
    pub token: u64,
    /// How many bytes it brought, if it brought them all.
    pub whole: Option<usize>,
}

pub enum Step {
    Waiting,
    Copied(Option<Ended>),
    Ended(Ended),
}

impl Fetch {
    /// Claims units down to `floor` at most, and copies them. Returns whether there were any.
    fn copy(&mut self, inbox: &Segment, floor: usize, most: usize) -> bool {
        let start = self.back.saturating_sub(self.units.within(most)).max(floor);
        let claim = match self.board {
            Some(board) => board.claim_back(inbox, start, self.back),
            None => Some(start..self.back).filter(|claim| !claim.is_empty()),
        };
        let Some(Range { start, end }) = claim else { return false };
        let offset = start * self.units.len;
        self.back = start;
        // SAFETY: the caller of `Endpoint::access` keeps the target valid until the fetch has ended, and the source
        // was checked to be as long.
        self.is_stopped |=
            !unsafe { self.source.read(offset, self.target.part(offset, (end - start) * self.units.len)) };
        true
    }

    /// Copies some of what is the receiver's to copy in any case.
    fn copy_share(&mut self, inbox: &Segment) -> bool {
        let floor = if self.board.is_some() && self.target.len <= HUGE { self.units.middle() } else { 0 };
        let has_copied = self.copy(inbox, floor, LONGEST_CLAIM);
        self.has_had_share = !has_copied || self.back <= floor;
        has_copied
    }

    /// Whether the fetch is over, and if so whether it is whole.
    fn outcome(&mut self, inbox: &Segment) -> Option<bool> {
        let Some(board) = self.board else { return (self.is_stopped || self.back == 0).then_some(!self.is_stopped) };
        if self.is_stopped {
            // It claims all that is left, and copies none of it.
            self.back = board.claim_back(inbox, 0, self.back).map_or(self.back, |claim| claim.start);
        }
        let progress = board.progress(inbox);
        if progress.finished >= self.back {
            return if self.is_stopped { Some(false) } else { (self.received >= progress.pushed).then_some(true) };
        }
        // Only a sender that scribbles can leave the board so.
        board.unclaimed(inbox).is_none_or(|free| free.end != self.back || free.start > free.end).then_some(false)
    }
}

/// The fetches from one lane, oldest first.
pub struct Fetches {
    queue: VecDeque<Fetch>,
    /// A bit for each board that is in use, and the last generation.
    boards: u64,
    generation: u32,
    /// Since when the oldest fetch has waited for a piece from the ring.
    waiting_since: Instant,
}

impl Fetches {
    pub fn new(now: Instant) -> Self {
        Self { queue: VecDeque::new(), boards: 0, generation: 0, waiting_since: now }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// # Safety
    /// The target stays valid for writes until the fetch is reported as ended.
    pub unsafe fn begin(&mut self, inbox: &Segment, pace: &mut Pace, token: u64, source: Source, target: Region) {
        let (now, units) = (Instant::now(), Units::of(target.len));
        let place = library::find(target).map(|(_, place)| place);
        let fixed_way = match source {
            Source::Mapped { .. } => Some(Way::Shared),
            _ if source.is_slow_to_copy_to(target) => Some(Way::Ring),
            _ => place.map(|_| Way::Shared),
        };
        let way = fixed_way.unwrap_or_else(|| pace.begin(target.len, now));
        let index = self.boards.trailing_ones() as usize;
        let board = (way != Way::Alone && index < BOARD_COUNT && units.count > 1).then(|| {
            self.boards |= 1 << index;
            self.generation = self.generation.wrapping_add(1);
            Board { index, generation: self.generation }
        });
        board.inspect(|board| board.open(inbox, units, way, place));
        if self.queue.is_empty() {
            self.waiting_since = now;
        }
        self.queue.push_back(Fetch {
            token,
            source,
            target,
            units,
            board,
            way: if board.is_some() { way } else { Way::Alone },
            is_paced: fixed_way.is_none() && (board.is_some() || way == Way::Alone),
            back: units.count,
            received: 0,
            timed: 0,
            has_had_share: false,
            is_stopped: false,
        });
    }

    /// The invitation for the newest fetch, if that has this token and the sender is to help with it.
    pub fn invitation(&self, token: u64) -> Option<Invitation> {
        let fetch = self.queue.back().filter(|fetch| fetch.token == token)?;
        Some([fetch.board?.name(), fetch.target.start as u64, fetch.target.len as u64])
    }

    /// Ends a fetch or makes one copy, so that invitations and replies keep flowing between copies.
    pub fn step(&mut self, inbox: &Segment, pace: &mut Pace) -> Step {
        let mut seen = 0;
        // The receiver's own shares come first, since taking the sender's moves cache lines between the cores.
        while let Some(fetch) = self.queue.get_mut(seen).filter(|_| seen < LOOKAHEAD) {
            let awaits_ring = fetch.way.uses_ring() && !fetch.is_stopped;
            if awaits_ring && self.waiting_since.elapsed() < PATIENCE {
                break;
            }
            if !awaits_ring && !fetch.is_stopped && !fetch.has_had_share && fetch.copy_share(inbox) {
                return Step::Copied(self.after_progress(inbox, pace, seen));
            }
            if let Some(is_whole) = fetch.outcome(inbox) {
                return Step::Ended(self.end(pace, seen, is_whole));
            }
            seen += 1;
            if awaits_ring {
                break;
            }
        }
        let helped = self.queue.iter_mut().take(seen).position(|fetch| {
            let most = if fetch.way.uses_ring() { FALLBACK_CLAIM } else { LONGEST_CLAIM };
            !fetch.is_stopped && fetch.copy(inbox, 0, most)
        });
        helped.map_or(Step::Waiting, |at| Step::Copied(self.after_progress(inbox, pace, at)))
    }

    /// Takes the payload of a `Part` record. A piece of a fetch that has ended is dropped. Returns `None` if the piece
    /// does not fit its message.
    pub fn take_piece(&mut self, inbox: &Segment, pace: &mut Pace, payload: &[u8]) -> Option<Option<Ended>> {
        let (head, piece) = payload.split_at_checked(PART_HEAD)?;
        let [name, first] = head.as_chunks().0.first_chunk()?.map(u64::from_le_bytes);
        let board = Board::named(name)?;
        let Some(at) = self.queue.iter().position(|fetch| fetch.board == Some(board)) else { return Some(None) };
        let fetch = &mut self.queue[at];
        let first = usize::try_from(first).ok().filter(|first| (fetch.received..fetch.units.count).contains(first))?;
        let end = first + piece.len().div_ceil(fetch.units.len);
        let room = fetch.target.part(first * fetch.units.len, (end - first) * fetch.units.len);
        if room.len != piece.len() {
            return None;
        }
        // SAFETY: the target is valid until the fetch has ended, and the room lies within it.
        unsafe { copy_shared(piece.as_ptr(), room.start, room.len) };
        fetch.received = end;
        self.waiting_since = Instant::now();
        Some(self.after_progress(inbox, pace, at))
    }

    /// Ends the fetch at this place if the bytes that were just copied were its last.
    fn after_progress(&mut self, inbox: &Segment, pace: &mut Pace, at: usize) -> Option<Ended> {
        let fetch = &mut self.queue[at];
        if let Some(board) = fetch.board.filter(|_| fetch.is_paced && fetch.target.len > HUGE) {
            let front = if fetch.way.uses_ring() { fetch.received } else { board.progress(inbox).finished };
            let done = (fetch.units.count - fetch.back + front.min(fetch.back)).max(fetch.timed);
            let bytes = (done - std::mem::replace(&mut fetch.timed, done)) * fetch.units.len;
            let way = pace.note_progress(fetch.way, bytes, Instant::now());
            if way != std::mem::replace(&mut fetch.way, way) {
                board.set_way(inbox, way);
                self.waiting_since = Instant::now();
            }
        }
        // A look at the board would take its line from a sender that is still at work.
        let may_be_over = !fetch.way.uses_ring() || fetch.received >= fetch.back;
        let is_whole = may_be_over.then(|| fetch.outcome(inbox)).flatten()?;
        Some(self.end(pace, at, is_whole))
    }

    fn end(&mut self, pace: &mut Pace, at: usize, is_whole: bool) -> Ended {
        let fetch = self.queue.remove(at).expect("the place is in the queue");
        self.boards &= !fetch.board.map_or(0, |board| 1 << board.index);
        self.waiting_since = Instant::now();
        if is_whole && fetch.is_paced && fetch.target.len <= HUGE {
            pace.note_message(fetch.way, fetch.target.len, self.waiting_since);
        }
        Ended { token: fetch.token, whole: is_whole.then_some(fetch.target.len) }
    }

    /// Gives up the fetch with this token, if it is one of these.
    pub fn stop(&mut self, token: u64) {
        let at = self.queue.iter().position(|fetch| fetch.token == token);
        if let Some(fetch) = at.and_then(|at| self.queue.remove(at)) {
            self.queue.push_front(Fetch { is_stopped: true, ..fetch });
        }
    }

    pub fn stop_all(&mut self) {
        self.queue.iter_mut().for_each(|fetch| fetch.is_stopped = true);
    }

    /// Notes that the sender has closed its end, which it cannot do while it holds a claim, or has exited.
    pub fn abandon(&mut self) {
        self.queue.iter_mut().for_each(|fetch| (fetch.is_stopped, fetch.board) = (true, None));
    }
}
