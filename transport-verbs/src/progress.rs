//! A port's poll: handing completions to their lanes, and posting what has gathered since the last one.

use crate::sys::ibv_wc_status::*;
use weftline_core::exit::Settle;
use weftline_core::transport::{LaneId, Native, Sink};
use weftline_core::{Error, ErrorKind};

use crate::ibv::status_text;
use crate::lane::Lane;
use crate::long_frame::read_start;
use crate::outbox::{RECORD_HEAD, Record, first_record, kind};
use crate::rail::Owner;
use crate::rma::{self, Access, Shares, Site};
use crate::settings::timeout_of;
use crate::setup::Name;
use crate::state::State;
use crate::wr::Completion;

/// Completions that one poll handles on one rail.
pub const BATCH: usize = 64;

/// Gives the protocol a record that is a frame or part of one, and returns whether it wants more. It gives `None` for
/// any other record.
#[inline(always)]
pub fn hand_up(sink: &mut dyn Sink, lane: LaneId, kind: u8, bytes: &[u8]) -> Option<bool> {
    match kind {
        kind::FRAME => Some(sink.frame(lane, bytes, 0)),
        kind::FRAME_START => read_start(bytes).map(|(start, rest)| sink.frame(lane, start, rest)),
        kind::FRAME_MORE => Some(sink.more(lane, bytes)),
        _ => None,
    }
}

impl State {
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let mut moved = false;
        for rail in 0..self.rails.len() {
            #[cfg(feature = "mlx5")]
            if crate::mlx5::deliver_in_place(&mut self.rails[rail], &mut self.lanes, sink, &mut moved).is_break() {
                continue;
            }
            if !self.rails[rail].pending.is_empty() || self.rails[rail].pull() {
                self.handle(rail, sink);
                moved = true;
            }
        }
        // One test for all four keeps an idle poll short.
        let lanes = self.lanes.listed_count() | self.datagrams.listed_count();
        if lanes | self.jobs.target_count() | self.jobs.ended_count() == 0 {
            return moved;
        }
        // After the receives, so that the credits and the acknowledgements for those leave within this poll.
        moved |= self.lanes.listed_count() > 0 && self.post_listed(sink);
        moved |= self.datagrams.listed_count() > 0 && self.attend_datagram_lanes(sink);
        if self.jobs.target_count() | self.jobs.ended_count() > 0 {
            moved |= self.advance_jobs(sink);
        }
        moved
    }

    /// Handles every completion so far. Returns whether there was any.
    pub fn drain(&mut self, sink: &mut dyn Sink) -> bool {
        let mut moved = false;
        for rail in 0..self.rails.len() {
            while self.rails[rail].pull() {}
            // Handling may pull more, which a sender that never pauses must not be able to keep up for ever.
            for _ in 0..self.rails[rail].pending.len() {
                while !self.handle_first(rail, sink).0 {}
                moved = true;
            }
            self.rails[rail].refill();
        }
        moved
    }

    #[inline(never)]
    fn handle(&mut self, rail: usize, sink: &mut dyn Sink) {
        for _ in 0..BATCH {
            if !self.handle_first(rail, sink).1 || self.rails[rail].pending.is_empty() {
                break;
            }
        }
        self.rails[rail].inbox.refill_if_due();
    }

    /// Returns whether the first pending completion is finished with, and whether it is worth going on.
    #[inline(always)]
    fn handle_first(&mut self, rail: usize, sink: &mut dyn Sink) -> (bool, bool) {
        let Some(mut done) = self.rails[rail].pending.pop_front() else { return (true, false) };
        let owner = self.rails[rail].owners.get(&done.queue_pair).copied();
        if !done.received {
            if let Some((lane, [written, read])) = owner.and_then(|owner| self.sent(rail, owner, &done)) {
                sink.carried(lane, written, read);
            }
            return (true, true);
        }
        let (Some(Owner::Messages { slot }), IBV_WC_SUCCESS) = (owner, done.status) else {
            self.received_otherwise(rail, owner, &done);
            return (true, true);
        };
        let go_on = self.deliver(rail, slot, &mut done, sink);
        let finished = go_on || done.handled >= done.len;
        if finished {
            self.rails[rail].inbox.recycle(done.id)
        } else {
            self.rails[rail].pending.push_front(done)
        }
        (finished, go_on)
    }

    /// Delivers the records of a packet, for as long as the sink wants more.
    #[inline(always)]
    fn deliver(&mut self, rail: usize, slot: usize, done: &mut Completion, sink: &mut dyn Sink) -> bool {
        while done.handled < done.len {
            // SAFETY: the caller recycles the buffer afterwards.
            let record = first_record(unsafe { self.rails[rail].unhandled(done) });
            let Some(lane) = self.lanes.get_mut(slot) else { break };
            let Some(record @ Record { kind, bytes, .. }) = record else {
                self.fail(slot, Error::new(ErrorKind::Protocol, "it sent a record that is longer than its send"));
                break;
            };
            let id = lane.id;
            if done.handled == 0 && lane.note_packet(&record) {
                self.lanes.list(slot);
            }
            done.handled += (RECORD_HEAD + bytes.len()) as u32;
            match id.and_then(|id| hand_up(sink, id, kind, bytes)) {
                Some(true) => {}
                Some(false) => return false,
                None => self.on_own_record(slot, kind, bytes, sink).unwrap_or_else(|cause| self.fail(slot, cause)),
            }
        }
        true
    }

    #[cold]
    fn received_otherwise(&mut self, rail: usize, owner: Option<Owner>, done: &Completion) {
        match (owner, done.status) {
            (Some(Owner::Datagrams), IBV_WC_SUCCESS) => {
                // SAFETY: the buffer is recycled below.
                let datagram = unsafe { self.rails[rail].datagram_inbox.received(done.id, done.len) };
                self.on_datagram(rail, datagram);
            }
            (None | Some(Owner::Datagrams), _) => {}
            (Some(Owner::Channel { slot, .. } | Owner::Responder { slot }), IBV_WC_SUCCESS) => {
                self.fail(slot, Error::new(ErrorKind::Protocol, "it sent on the wrong queue pair"))
            }
            (Some(Owner::Messages { slot } | Owner::Channel { slot, .. } | Owner::Responder { slot }), status) => {
                self.broke(slot, "a receive", status)
            }
        }
        self.rails[rail].recycle(done.id);
    }

    /// Takes the completion of a send WR. For a channel's, it gives the bytes that the lane has written and read.
    #[inline(always)]
    fn sent(&mut self, index: usize, owner: Owner, done: &Completion) -> Option<(LaneId, [usize; 2])> {
        let rail = &mut self.rails[index];
        match (owner, done.status) {
            (Owner::Datagrams, status) => self.ports[index].ud_qp.completed(rail, status),
            (Owner::Messages { slot }, IBV_WC_SUCCESS) => {
                if self.lanes.get_mut(slot).filter(|lane| !lane.is_halted())?.outbox.completed(rail, done.id) {
                    self.lanes.list(slot);
                }
            }
            (Owner::Channel { slot, channel }, IBV_WC_SUCCESS) => {
                let Lane { id, channels, gauge, heard, .. } = self.lanes.get_mut(slot)?;
                *heard = true;
                let carried = rma::completed(&mut self.jobs, &mut channels[usize::from(channel)], rail, gauge, done.id);
                return Some(((*id)?, carried));
            }
            (Owner::Channel { slot, channel }, _) => self.access_failed(slot, channel.into(), done),
            (Owner::Messages { slot } | Owner::Responder { slot }, status) => self.broke(slot, "a send", status),
        }
        None
    }

    /// Whether the lane is dead too is left to its message QP. Soft-RoCE, for one, falls silent on a key that is
    /// revoked in the middle of a read.
    #[cold]
    fn access_failed(&mut self, slot: usize, index: usize, done: &Completion) {
        let Some(lane) = self.lanes.get_mut(slot) else { return };
        let (rail, device, channel) =
            (&mut self.rails[lane.rail], &self.ports[lane.rail].device, &mut lane.channels[index]);
        if done.status != IBV_WC_REM_ACCESS_ERR || !rma::refused(&mut self.jobs, channel, rail, done.id) {
            let why = format!("on {} it completed with {}{}", lane.path, status_text(done.status), device.port_error());
            rma::broken(&mut self.jobs, channel, rail, &why, false);
        }
        match lane.request_channel(rail, device, index) {
            Ok(()) => lane.enlist(rail, slot),
            Err(cause) => self.fail(slot, cause),
        }
        self.lanes.list(slot);
    }

    #[cold]
    fn broke(&mut self, slot: usize, what: &str, status: u32) {
        let Some(Lane { rail, attributes, .. }) = self.lanes.get(slot).filter(|lane| !lane.is_halted()) else { return };
        let mut message = format!("{what} completed with {}", status_text(status));
        if status == IBV_WC_RETRY_EXC_ERR {
            let (tries, each) = (attributes.retries + 1, timeout_of(attributes.timeout));
            message += &format!(", after {tries} tries of {each:.0?}: the peer or the path is dead");
        }
        // Only these come from the peer's device. Silence does not tell a dead peer from a dead path.
        let answered = matches!(status, IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_OP_ERR);
        let kind = if answered { ErrorKind::PeerFailed } else { ErrorKind::Unreachable };
        self.fail(slot, Error::new(kind, message + &self.ports[*rail].device.port_error()));
    }

    /// Posts what the listed lanes have gathered. Those that have more to post stay listed.
    #[inline(never)]
    fn post_listed(&mut self, sink: &mut dyn Sink) -> bool {
        let mut moved = false;
        self.lanes.attend_listed(|lane| {
            if lane.is_halted() {
                return false;
            }
            let rail = &mut self.rails[lane.rail];
            lane.is_blocked = false;
            if lane.has_controls() {
                lane.send_controls(rail);
            }
            lane.outbox.post(rail);
            if let (Some(id), None) = (lane.id, &lane.outbox.refusal) {
                sink.flushed(id, lane.outbox.flushed(lane.mark));
            }
            lane.flush_channels(rail);
            let has_more = lane.is_blocked || lane.has_unflushed_writes();
            moved |= !has_more;
            has_more
        });
        moved
    }

    /// Starts the operation with this token, or returns false if no lane to its peer can carry it.
    #[inline]
    pub fn start_job(&mut self, peer: Name, (token, operation): (u64, Native), access: Access) -> bool {
        let (mut is_carried, mut is_direct) = (false, true);
        self.lanes.visit_open(peer, |slot, lane| {
            if !access.suits(lane.remote_rail()) || lane.retirement.has_begun() {
                return false;
            }
            is_carried |= lane.takes_pieces;
            is_direct = lane.is_direct;
            let (rail, device) = (&mut self.rails[lane.rail], &self.ports[lane.rail].device);
            let channels = if access.is_bulk() { device.rma_qps } else { 1 };
            let needs_channels = lane.channels.len() < channels;
            if needs_channels {
                lane.add_channels(channels, (rail, device), slot);
            }
            needs_channels
        });
        if !is_direct {
            self.widen(peer, access.len());
        }
        if !is_carried {
            return self.keep_for_connection(peer, (token, operation), access);
        }
        self.jobs.add(token, peer, operation, access);
        self.post_pieces(peer);
        true
    }

    /// How the peer's lanes share its transfers, unless there is just one channel.
    #[inline]
    fn shares(&self, peer: Name) -> Option<Shares> {
        let lanes = || self.lanes.open_to(peer).map(|(_, lane)| lane).filter(|lane| lane.takes_pieces);
        if lanes().map(|lane| lane.channels.len()).sum::<usize>() <= 1 {
            return None;
        }
        let mut shares = Shares::default();
        lanes().for_each(|lane| shares.add(lane.remote_rail(), lane.bandwidth, &lane.gauge));
        Some(shares)
    }

    /// Gives the peer's waiting pieces to its lanes, one each in turn. Returns whether any was taken.
    fn post_pieces(&mut self, peer: Name) -> bool {
        let (shares, mut moved, mut has_posted) = (self.shares(peer), false, true);
        while std::mem::take(&mut has_posted) && self.jobs.target_count() > 0 {
            self.lanes.visit_open(peer, |_, lane| {
                let mut site = Site {
                    rail: &mut self.rails[lane.rail],
                    device: &self.ports[lane.rail].device,
                    remote_rail: lane.remote_rail(),
                    channels: lane.channels.iter().filter(|channel| channel.is_ready()).count().max(1),
                    shares: shares.as_ref(),
                    registrar: &self.registrar,
                };
                has_posted |= lane.takes_pieces && lane.post_pieces(&mut self.jobs, &mut site);
                lane.has_unflushed_writes()
            });
            moved |= has_posted;
        }
        moved
    }

    #[inline(never)]
    fn advance_jobs(&mut self, sink: &mut dyn Sink) -> bool {
        let mut moved = false;
        if self.jobs.target_count() > 0 {
            for peer in self.jobs.targets() {
                moved |= self.post_pieces(peer);
            }
        }
        // SAFETY: a piece is released when its WR has completed or its QP is destroyed. The functions of `rma` fail or
        // give back each that has not succeeded.
        moved | unsafe { self.jobs.report(sink) }
    }

    /// Handles the completions of our own requests, and leaves what was received for a poll.
    pub fn reap_sends(&mut self) {
        for rail in 0..self.rails.len() {
            while self.rails[rail].pull() {}
            // One at a time, since a failure marks the later completions of its QP as stale.
            while let Some(at) = self.rails[rail].pending.iter().position(|done| !done.received) {
                let done = self.rails[rail].pending.remove(at);
                let owner = done.and_then(|done| self.rails[rail].owners.get(&done.queue_pair).copied());
                if let Some((owner, done)) = owner.zip(done) {
                    self.sent(rail, owner, &done);
                }
            }
        }
    }

    /// Handles the datagrams that have arrived, and leaves all else for a poll.
    pub fn read_datagrams(&mut self) {
        for rail in 0..self.rails.len() {
            for done in self.rails[rail].take_completions(self.ports[rail].ud_qp.number, true) {
                self.received_otherwise(rail, Some(Owner::Datagrams), &done);
            }
            self.rails[rail].refill();
        }
    }

    /// Whether the peer's device has all that the lane took, or its worker if that went as datagrams.
    /// If not, a completion will say when it does.
    pub fn is_settled(&mut self, slot: usize) -> bool {
        if let Some(lane) = self.datagrams.get(slot) {
            // A connection that is retiring may still have finished sends.
            let (is_settled, others) = (lane.is_settled(), self.lanes.open_to(lane.peer).map(|(other, _)| other));
            return is_settled && others.collect::<Vec<_>>().into_iter().all(|other| self.is_settled(other));
        }
        let Some(lane) = self.lanes.get_mut(slot).filter(|lane| lane.is_open()) else { return true };
        lane.outbox.post_out_of_line(&mut self.rails[lane.rail]);
        lane.outbox.ask_for_completion(&mut self.rails[lane.rail]);
        lane.outbox.is_idle() || lane.outbox.refusal.is_some()
    }
}

impl Settle for State {
    fn settle(&mut self) -> bool {
        self.reap_sends();
        let unsettled = self.lanes.select(|_| true).into_iter().filter(|&slot| !self.is_settled(slot)).count();
        unsettled == 0 && self.settle_datagram_lanes()
    }
}
