//! A port's poll: handing completions to their lanes, and posting what has gathered since the last one.

use crate::sys::ibv_wc_status::*;
use weftline_core::exit::Settle;
use weftline_core::transport::Sink;
use weftline_core::{Error, ErrorKind};

use crate::ibv::{Role, status_text};
use crate::lane::{Lane, Stage};
use crate::outbox::{RECORD_HEAD, first_record, kind};
use crate::port_address::MAX_RAILS;
use crate::settings::timeout_of;
use crate::setup::Name;
use crate::state::State;
use crate::transfer::Site;
use crate::wr::Completion;

/// Completions that one poll handles on one rail.
const BATCH: usize = 64;

impl State {
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let mut moved = !self.listed.is_empty() && self.post_listed(sink);
        for rail in 0..self.rails.len() {
            if !self.rails[rail].pending.is_empty() || self.rails[rail].pull() {
                self.handle(rail, sink);
                moved = true;
            }
        }
        if !self.jobs.waiting.is_empty() || !self.jobs.ended.is_empty() {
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

    #[inline(always)]
    fn handle(&mut self, rail: usize, sink: &mut dyn Sink) {
        for _ in 0..BATCH {
            if !self.handle_first(rail, sink).1 || self.rails[rail].pending.is_empty() {
                break;
            }
        }
        self.rails[rail].refill_if_due();
    }

    /// Returns whether the first pending completion is finished with, and whether it is worth going on.
    #[inline(always)]
    fn handle_first(&mut self, rail: usize, sink: &mut dyn Sink) -> (bool, bool) {
        let Some(mut done) = self.rails[rail].pending.pop_front() else { return (true, false) };
        let owner = self.rails[rail].owners.get(&done.queue_pair).copied();
        if !done.received {
            owner.into_iter().for_each(|owner| self.sent(rail, owner, &done));
            if let Some((slot, Role::Initiator)) = owner
                && let Some(Lane { id: Some(id), channel, .. }) = &mut self.lanes[slot]
            {
                let [written, read] = std::mem::take(&mut channel.carried);
                sink.carried(*id, written, read);
            }
            return (true, true);
        }
        let go_on = match owner {
            Some((slot, Role::Messages)) if done.status == IBV_WC_SUCCESS => self.deliver(rail, slot, &mut done, sink),
            other => self.received_otherwise(rail, other, &done),
        };
        let finished = go_on || done.handled >= done.len;
        if finished {
            self.rails[rail].recycle(done.id)
        } else {
            self.rails[rail].pending.push_front(done)
        }
        (finished, go_on)
    }

    /// Delivers the records of a receive, for as long as the sink wants more.
    #[inline(always)]
    fn deliver(&mut self, rail: usize, slot: usize, done: &mut Completion, sink: &mut dyn Sink) -> bool {
        while done.handled < done.len {
            // SAFETY: the caller recycles the buffer afterwards.
            let (record, Some(lane)) =
                (first_record(unsafe { self.rails[rail].unhandled(done) }), &mut self.lanes[slot])
            else {
                break;
            };
            let Some((kind, bytes)) = record else {
                self.fail(slot, Error::new(ErrorKind::Protocol, "it sent a record that is longer than its send"));
                break;
            };
            done.handled += (RECORD_HEAD + bytes.len()) as u32;
            lane.heard = true;
            match lane.id {
                Some(id) if kind == kind::FRAME => {
                    if !sink.frame(id, bytes, 0) {
                        return false;
                    }
                }
                _ => self.on_own_record(slot, kind, bytes, sink).unwrap_or_else(|cause| self.fail(slot, cause)),
            }
        }
        true
    }

    #[cold]
    fn received_otherwise(&mut self, rail: usize, owner: Option<(usize, Role)>, done: &Completion) -> bool {
        match (owner, done.status) {
            (Some((_, Role::Datagrams)), IBV_WC_SUCCESS) => {
                // SAFETY: the caller recycles the buffer afterwards.
                let datagram = unsafe { self.rails[rail].unhandled(done) };
                self.on_datagram(rail, datagram);
            }
            (None | Some((_, Role::Datagrams)), _) => {}
            (Some((slot, _)), IBV_WC_SUCCESS) => {
                self.fail(slot, Error::new(ErrorKind::Protocol, "it sent on the wrong queue pair"))
            }
            (Some((slot, _)), status) => self.broke(slot, "a receive", status),
        }
        true
    }

    #[inline(always)]
    fn sent(&mut self, index: usize, (slot, role): (usize, Role), done: &Completion) {
        let rail = &mut self.rails[index];
        if role == Role::Datagrams {
            return self.ud_qps[index].completed(rail, done.status);
        }
        let Some(lane) = self.lanes[slot].as_mut().filter(|lane| !lane.is_halted()) else { return };
        match (role, done.status) {
            (Role::Messages, IBV_WC_SUCCESS) => lane.outbox.completed(rail, done.id),
            (Role::Initiator, IBV_WC_SUCCESS) => self.jobs.completed(&mut lane.channel, rail, done.id),
            (Role::Initiator, _) => self.access_failed(slot, done),
            (_, status) => self.broke(slot, "a send", status),
        }
    }

    /// Whether the lane is dead too is left to its message QP. Soft-RoCE, for one, falls silent on a key that is
    /// revoked in the middle of a read.
    #[cold]
    fn access_failed(&mut self, slot: usize, done: &Completion) {
        let Some(lane) = &mut self.lanes[slot] else { return };
        let (rail, device) = (&mut self.rails[lane.rail], &self.registrar.devices[lane.rail]);
        if done.status != IBV_WC_REM_ACCESS_ERR || !self.jobs.refused(&mut lane.channel, rail, done.id) {
            let why = format!("on {} it completed with {}{}", lane.path, status_text(done.status), device.port_error());
            self.jobs.broken(&mut lane.channel, rail, &why, false);
        }
        match lane.ask_for_repair(rail, device) {
            Ok(()) => lane.enlist(rail, slot),
            Err(cause) => self.fail(slot, cause),
        }
        self.list(slot);
    }

    #[cold]
    fn broke(&mut self, slot: usize, what: &str, status: u32) {
        let Some(Lane { rail, attributes, .. }) = &self.lanes[slot] else { return };
        let mut message = format!("{what} completed with {}", status_text(status));
        if status == IBV_WC_RETRY_EXC_ERR {
            let (tries, each) = (attributes.retries + 1, timeout_of(attributes.timeout));
            message += &format!(", after {tries} tries of {each:.0?}: the peer or the path is dead");
        }
        // Only these come from the peer's device. Silence does not tell a dead peer from a dead path.
        let answered = matches!(status, IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_OP_ERR);
        let kind = if answered { ErrorKind::PeerFailed } else { ErrorKind::Unreachable };
        self.fail(slot, Error::new(kind, message + &self.registrar.devices[*rail].port_error()));
    }

    /// Posts what the listed lanes have gathered. Those whose control queue is not empty stay listed.
    #[inline(never)]
    fn post_listed(&mut self, sink: &mut dyn Sink) -> bool {
        let (mut listed, mut moved) = (std::mem::take(&mut self.listed), false);
        listed.retain(|&slot| {
            let Some(lane) = &mut self.lanes[slot] else { return false };
            let (rail, halted) = (&mut self.rails[lane.rail], lane.is_halted());
            lane.listed = !halted && !lane.control_queue.is_empty() && !lane.send_controls(rail);
            if !halted {
                lane.outbox.post(rail);
                lane.id.iter().filter(|_| lane.outbox.refusal.is_none()).for_each(|&id| sink.flushed(id, lane.mark));
            }
            if !halted && lane.channel.flush(rail) {
                lane.outbox.refusal = lane.channel.ring(rail).err().or(lane.outbox.refusal.take());
            }
            lane.listed |= lane.channel.is_unflushed();
            moved |= !lane.listed;
            lane.listed
        });
        self.listed = listed;
        moved
    }

    /// Gives the peer's waiting pieces to its lanes, one each in turn. Returns whether any was taken.
    pub fn post_pieces(&mut self, peer: Name) -> bool {
        let (mut lanes, mut bandwidths) = (0, [0; MAX_RAILS]);
        for (_, lane) in self.open_lanes(peer) {
            lanes += 1;
            // Ports that do not report their speed count as equal.
            bandwidths[lane.params.port_address.rail] = self.registrar.devices[lane.rail].bandwidth.max(1);
        }
        let (mut moved, mut round) = (false, true);
        while std::mem::take(&mut round) {
            for &slot in self.by_peer.get(&peer).into_iter().flatten() {
                let Some(lane @ Lane { stage: Stage::Open, .. }) = &mut self.lanes[slot] else { continue };
                let (rail, registrar) = (&mut self.rails[lane.rail], &*self.registrar);
                let mut site = Site {
                    rail,
                    index: lane.rail,
                    remote_rail: lane.params.port_address.rail,
                    lanes,
                    bandwidths: &bandwidths,
                    registrar,
                };
                // A lone lane takes all that it can in one chain.
                let most = if lanes == 1 { usize::MAX } else { 1 };
                if (0..most).take_while(|_| self.jobs.post_next(peer, &mut lane.channel, &mut site)).count() > 0 {
                    lane.outbox.refusal = lane.channel.ring(site.rail).err().or(lane.outbox.refusal.take());
                    if lane.channel.is_unflushed() && !std::mem::replace(&mut lane.listed, true) {
                        self.listed.push(slot);
                    }
                    (moved, round) = (true, lanes > 1);
                }
            }
        }
        moved
    }

    #[inline(never)]
    fn advance_jobs(&mut self, sink: &mut dyn Sink) -> bool {
        let mut moved = !self.jobs.ended.is_empty();
        for peer in self.jobs.waiting.keys().copied().collect::<Vec<_>>() {
            moved |= self.post_pieces(peer);
        }
        while let Some((token, outcome)) = self.jobs.ended.pop_front() {
            // SAFETY: a job ends once, when none of its WRs is in flight, and is done only if each of them succeeded.
            unsafe { sink.accessed(token, outcome) };
        }
        moved
    }

    /// Handles the completions of our own requests, and leaves what was received for a poll.
    pub fn reap_sends(&mut self) {
        for rail in 0..self.rails.len() {
            while self.rails[rail].pull() {}
            while let Some(at) = self.rails[rail].pending.iter().position(|done| !done.received) {
                let done = self.rails[rail].pending.remove(at);
                let owner = done.and_then(|done| self.rails[rail].owners.get(&done.queue_pair).copied());
                owner.zip(done).into_iter().for_each(|(owner, done)| self.sent(rail, owner, &done));
            }
        }
    }

    /// Whether the peer's device has all that the lane took. If not, a completion will say when it does.
    pub fn is_settled(&mut self, slot: usize) -> bool {
        let Some(lane @ Lane { stage: Stage::Open, .. }) = &mut self.lanes[slot] else { return true };
        lane.outbox.post(&mut self.rails[lane.rail]);
        lane.outbox.ask_for_completion(&mut self.rails[lane.rail]);
        lane.outbox.is_idle() || lane.outbox.refusal.is_some()
    }
}

impl Settle for State {
    fn settle(&mut self) -> bool {
        self.reap_sends();
        let slots: Vec<_> = self.lanes.iter().map(|(slot, _)| slot).collect();
        slots.into_iter().filter(|&slot| !self.is_settled(slot)).count() == 0
    }
}
