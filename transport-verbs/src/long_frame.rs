//! Sending a frame that is longer than a packet, from the caller's buffer.
//!
//! All its packets are posted at once or none is, so no other frame comes between them. The first holds a record of the
//! kind `FRAME_START`, and each further one a record of the kind `FRAME_MORE`. Where the buffer has a cached
//! registration, the device gathers each packet from a record head and the caller's bytes. Otherwise those are copied.

use std::time::{Duration, Instant};

use weftline_core::memory::{Region, copy_shared};
use weftline_core::transport::Outcome;
use weftline_core::{Error, ErrorKind};

use crate::buffers::BUFFER;
use crate::lane::Lane;
use crate::outbox::{MAX_RECORD, RECORD_HEAD, kind};
use crate::rail::Rail;
use crate::state::State;
use crate::wr::Local;

/// The longest message that is sent before its receive is known. Beyond that, the receiver's copy costs more than the
/// round trip of a rendezvous.
pub const EAGER_LIMIT: usize = 32 << 10;
/// A `FRAME_START` begins with the number of the frame's bytes that further packets hold.
const REST: usize = size_of::<u32>();
/// How long taking a buffer back waits for the device, before the lane is given up.
const RECLAIM_TIMEOUT: Duration = Duration::from_millis(100);

/// The start of a frame, and how many of its bytes follow.
#[inline]
pub fn read_start(record: &[u8]) -> Option<(&[u8], usize)> {
    let (rest, bytes) = record.split_first_chunk::<REST>()?;
    Some((bytes, u32::from_le_bytes(*rest) as usize))
}

impl State {
    /// # Safety
    /// As for `Endpoint::lend`.
    #[inline]
    pub unsafe fn lend(&mut self, slot: usize, head: &[u8], body: Region) -> Outcome {
        let Some(lane) = self.lanes.get_mut(slot).filter(|lane| lane.takes_frames()) else { return Outcome::Full };
        let (rail, device) = (&mut self.rails[lane.rail], &self.ports[lane.rail].device);
        let packets = (REST + head.len() + body.len).div_ceil(MAX_RECORD);
        if !lane.outbox.reserve_packets(rail, packets) {
            return Outcome::Full;
        }
        let lease = self.registrar.cached_source(device.index, body).filter(|_| lane.outbox.qp.handle.can_gather);
        // SAFETY: the caller's promise, and the lease is kept until the last packet has completed.
        unsafe { post_packets(lane, rail, (head, body), lease.as_ref().map(|lease| lease.key())) };
        lane.mark += 1;
        match lease {
            Some(lease) => lane.outbox.keep_loan(lane.mark, lease),
            // A post that was refused has sent nothing, and no flush will say otherwise before the lane is lost.
            None if lane.outbox.refusal.is_none() => return Outcome::Sent,
            None => {}
        }
        Outcome::Staged(lane.mark)
    }

    /// Waits until the device has finished with the lane's lent bodies. Only halting its QP can stop it sooner.
    #[cold]
    pub fn reclaim(&mut self, slot: usize) {
        let start = Instant::now();
        while self.lanes.get(slot).is_some_and(|lane| !lane.is_halted() && lane.outbox.has_loans()) {
            if start.elapsed() > RECLAIM_TIMEOUT {
                let why = format!("a send had to end, and its device did not let go of it within {RECLAIM_TIMEOUT:?}");
                self.fail(slot, Error::new(ErrorKind::Unreachable, why));
            }
            // Soft-RoCE needs a CPU.
            std::thread::yield_now();
            self.reap_sends();
        }
    }
}

/// `key` is the body's local key, if the device is to read it.
///
/// # Safety
/// The outbox has reserved the packets. The body is valid: with a key, until the last packet has completed.
#[inline]
unsafe fn post_packets(lane: &mut Lane, rail: &mut Rail, (head, body): (&[u8], Region), key: Option<u32>) {
    let mut offset = 0;
    while offset < body.len {
        let own_len = if offset == 0 { REST + head.len() } else { 0 };
        let part = body.part(offset, MAX_RECORD - own_len);
        let rest = body.len - offset - part.len;
        let fill = |room: &mut [u8; BUFFER]| {
            let room = &mut room[RECORD_HEAD..];
            if offset == 0 {
                room[..REST].copy_from_slice(&(rest as u32).to_le_bytes());
                room[REST..own_len].copy_from_slice(head);
            }
            if key.is_none() {
                // SAFETY: the caller's promise, and the room was just cut to the part's length.
                unsafe { copy_shared(part.start, room[own_len..][..part.len].as_mut_ptr(), part.len) };
            }
        };
        let kind = if offset == 0 { kind::FRAME_START } else { kind::FRAME_MORE };
        let gathered = key.map(|key| Local { start: part.start, len: part.len, key });
        // SAFETY: the caller's promise.
        unsafe { lane.outbox.post_reserved(rail, (kind, own_len + part.len), fill, gathered, rest == 0) };
        offset += part.len;
    }
}
