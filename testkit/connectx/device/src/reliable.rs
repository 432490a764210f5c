//! Requests on a reliable connection, from both ends: sends, writes, reads and atomics.

use std::time::Duration;

use crate::completion::{Entry, Kind, SCATTER, Syndrome};
use crate::events::Event;
use crate::fabric::{Fabric, Owner};
use crate::keys::{LOCAL_READ, LOCAL_WRITE, REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE};
use crate::memory::{self, Failure, Span};
use crate::receive::{Message, Refusal};
use crate::send::Halt;
use crate::transitions::{Path, State};
use crate::wqe::{self, Control, Operands, Remote, Segments};

/// The longest wait for a peer that can never answer. An adapter would use up all its retries.
const HOPELESS: Duration = Duration::from_millis(50);

/// A transfer of this many bytes counts as bulk.
const BULK: u64 = 64 << 10;

/// The pause that a `min_rnr_timer` code stands for.
fn rnr_pause(code: u8) -> Duration {
    Duration::from_micros(match code {
        0 => 10 << 16,
        1 => 10,
        _ if code.is_multiple_of(2) => 10 << (code / 2),
        _ => 15 << (code / 2),
    })
}

impl Fabric {
    fn leads_to(&self, path: &Path, owner: Owner) -> bool {
        path.lid == self.lid(owner) && (path.is_global == 0 || path.gid == owner.gid())
    }

    /// No acknowledgement comes back. A timeout of 0 waits for ever.
    fn silence(&self, id: u32, at_most: Duration) -> Halt {
        let attributes = &self.qps[id].attributes;
        let patience = Duration::from_nanos(4096 << attributes.timeout) * (u32::from(attributes.retry) + 1);
        let patience = (attributes.timeout != 0).then_some(patience.min(at_most));
        Halt::Blocked { failure: Syndrome::RetryExceeded, patience }
    }

    /// The other end, if it is ready and was connected to this one.
    fn peer(&self, id: u32) -> Result<u32, Halt> {
        let ours = &self.qps[id].attributes;
        let found = self.qps.get(ours.dest_qp).filter(|(owner, peer)| {
            self.leads_to(&ours.path, *owner) && peer.reliable && peer.state != State::Error && owner.process.is_alive()
        });
        let Some((_, peer)) = found else { return Err(self.silence(id, HOPELESS)) };
        let theirs = &peer.attributes;
        let connected = matches!(peer.state, State::ReadyToReceive | State::ReadyToSend)
            && theirs.dest_qp == id
            && self.joins([id, ours.dest_qp])
            && self.leads_to(&theirs.path, self.qps.owner(id))
            && (theirs.rq_psn ^ ours.sq_psn) & 0xff_ffff == 0;
        if connected { Ok(ours.dest_qp) } else { Err(self.silence(id, Duration::MAX)) }
    }

    /// The responder refuses a request, which breaks both ends.
    fn refuse(&mut self, peer: u32, syndrome: Syndrome) -> Halt {
        let event = if syndrome == Syndrome::RemoteAccess { Event::AccessError } else { Event::RequestError };
        self.break_qp(peer, Some(event));
        Halt::Failed(syndrome)
    }

    /// The key of an empty transfer is not looked at.
    fn remote_spans(&mut self, peer: u32, remote: &Remote, length: u64, right: u32) -> Result<Vec<Span>, Halt> {
        let (qp, mut spans) = (&self.qps[peer], Vec::new());
        let enabled = qp.attributes.access & right != 0 && (right == REMOTE_WRITE || qp.attributes.dest_rd_atomic > 0);
        let range = (remote.address.get(), length);
        if enabled && (length == 0 || self.translate(qp.pd, remote.key.get(), right, range, &mut spans).is_some()) {
            return Ok(spans);
        }
        Err(self.refuse(peer, Syndrome::RemoteAccess))
    }

    fn transfer(&mut self, id: u32, sources: &[Span], targets: &[Span]) -> Result<(), Halt> {
        self.copy(sources, targets).map_err(|failure| match failure {
            Failure::Gone => self.silence(id, HOPELESS),
            Failure::Unmapped => Halt::Failed(Syndrome::RemoteOperation),
        })
    }

    fn hand_over(&mut self, id: u32, control: Control, kind: Kind, data: &[Span], length: u64) -> Result<(), Halt> {
        let ours = self.qps[id].attributes;
        let message = Message {
            kind,
            data,
            length,
            immediate: if control.head.opcode == wqe::SEND { 0 } else { control.immediate.get() },
            solicited: control.solicited(),
            source_lid: self.lid(self.qps.owner(id)),
            source_qp: id,
            service_level: ours.path.service_level,
            global: false,
        };
        self.deliver(ours.dest_qp, &message).map_err(|refusal| match refusal {
            Refusal::NoBuffer => {
                let patience = rnr_pause(self.qps[ours.dest_qp].attributes.rnr_timer) * ours.rnr_retry.into();
                Halt::Blocked {
                    failure: Syndrome::RnrRetryExceeded,
                    patience: (ours.rnr_retry < 7).then_some(patience),
                }
            }
            Refusal::Gone => self.silence(id, HOPELESS),
            Refusal::Failed(syndrome) => Halt::Failed(syndrome),
        })
    }

    /// The word in memory and the old value that comes back are both in host order.
    fn atomic(
        &mut self,
        id: u32,
        word: &[Span],
        result: &[Span],
        change: impl Fn(u64) -> Option<u64>,
    ) -> Result<(), Halt> {
        let mut old = [0; 8];
        self.transfer(id, word, &[Span::of_mut(&mut old)])?;
        if let Some(new) = change(u64::from_ne_bytes(old)) {
            self.transfer(id, &[Span::of(&new.to_ne_bytes())], word)?;
        }
        self.transfer(id, &[Span::of(&old)], result)
    }

    /// Carries out one request, and adds its result to `entry`.
    pub fn run_reliable(
        &mut self,
        id: u32,
        control: Control,
        mut segments: Segments,
        mut entry: Entry,
    ) -> Result<Entry, Halt> {
        let opcode = control.head.opcode;
        let (local_right, remote_right) = match opcode {
            wqe::SEND | wqe::SEND_IMMEDIATE => (LOCAL_READ, None),
            wqe::WRITE | wqe::WRITE_IMMEDIATE => (LOCAL_READ, Some(REMOTE_WRITE)),
            wqe::READ => (LOCAL_WRITE, Some(REMOTE_READ)),
            wqe::COMPARE_SWAP | wqe::FETCH_ADD => (LOCAL_WRITE, Some(REMOTE_ATOMIC)),
            _ => return Err(Halt::Malformed),
        };
        let remote = remote_right.map(|_| segments.take::<Remote>().ok_or(Halt::Malformed)).transpose()?;
        let is_atomic = remote_right == Some(REMOTE_ATOMIC);
        let operands = is_atomic.then(|| segments.take::<Operands>().ok_or(Halt::Malformed)).transpose()?;
        let local = self.local_spans(id, segments, local_right)?;
        let length = memory::total(&local);
        if is_atomic && length != 8 {
            return Err(Halt::Failed(Syndrome::LocalLength));
        }

        let peer = self.peer(id)?;
        self.await_port(id, length)?;
        let (our_mtu, their_mtu) = (self.qps[id].attributes.mtu, self.qps[peer].attributes.mtu);
        let wrong_packets = our_mtu != their_mtu && length > 128 << our_mtu.min(their_mtu);
        let misaligned = is_atomic && remote.as_ref().is_some_and(|remote| !remote.address.get().is_multiple_of(8));
        if wrong_packets || misaligned {
            return Err(self.refuse(peer, Syndrome::RemoteInvalidRequest));
        }
        let far = remote.zip(remote_right).map(|(remote, right)| self.remote_spans(peer, &remote, length, right));
        let far = far.transpose()?.unwrap_or_default();

        match (opcode, operands) {
            (wqe::COMPARE_SWAP, Some(Operands { swap_or_add, compare })) => {
                self.atomic(id, &far, &local, |old| (compare == old).then_some(swap_or_add.get()))?;
            }
            (_, Some(operands)) => {
                self.atomic(id, &far, &local, |old| Some(old.wrapping_add(operands.swap_or_add.get())))?
            }
            (wqe::SEND, _) => self.hand_over(id, control, Kind::Send, &local, length)?,
            (wqe::SEND_IMMEDIATE, _) => self.hand_over(id, control, Kind::SendWithImmediate, &local, length)?,
            (wqe::READ, _) if self.qps[id].scatters_reads && control.signalled() && length <= SCATTER as u64 => {
                let mut data = [0; SCATTER];
                self.transfer(id, &far, &[Span::of_mut(&mut data)])?;
                entry = entry.scatter(&data);
            }
            (wqe::READ, _) => self.transfer(id, &far, &local)?,
            (wqe::WRITE, _) => self.transfer(id, &local, &far)?,
            _ => {
                self.transfer(id, &local, &far)?;
                self.hand_over(id, control, Kind::WriteWithImmediate, &[], length)?;
            }
        }
        let next = self.qps[id].attributes.sq_psn.wrapping_add(1) & 0xff_ffff;
        (self.qps[id].attributes.sq_psn, self.qps[peer].attributes.rq_psn) = (next, next);
        let is_first_bulk = remote_right.is_some() && length >= BULK && !self.qps[id].has_moved_bulk;
        self.qps[id].has_moved_bulk |= is_first_bulk;
        let counters = &mut self.ledger.counters;
        counters.bulk_queue_pairs += u64::from(is_first_bulk);
        counters.reads += u64::from(opcode == wqe::READ);
        counters.bytes[usize::from(self.qps.owner(id).device)] += length;
        // An adapter reports a length only for what comes back.
        Ok(if local_right == LOCAL_WRITE { entry.length(length) } else { entry })
    }
}
