//! One-sided operations that a device carries out.
//!
//! A device says no more than that it refused. The operation then goes to the target's worker after all, which names
//! the reason. So does the notification of a put, as a last piece with no bytes.

use weftline_core::transport::{Accessed, Native};
use weftline_core::{Error, ErrorKind};

use super::access::Errand;
use super::{Engine, OpId, Ports, State, Verb};
use crate::memory::device_key;

impl Engine {
    /// Hands a queued errand to the primary lane's port, if that takes it. A frame holds `room` bytes.
    pub(super) fn start_natively(&mut self, ports: &mut Ports, id: OpId, errand: Errand, room: usize) -> bool {
        let primary = self.peers[self.ops[id.index].peer as usize].connection.primary;
        let transport = primary.and_then(|lane| self.wire_id(self.lanes[lane].port));
        let op = &mut self.ops[id.index];
        let (Some(keys), Some(lane), Some(bytes)) = (op.transfer().device_keys.take(), primary, op.data.contiguous())
        else {
            return false;
        };
        let operation = match errand.verb {
            // A notification needs the target's worker anyway, and one frame is the shorter way.
            Verb::Put if errand.notify.is_none() || bytes.len > room => Native::Put(bytes),
            Verb::Get => Native::Get(bytes),
            Verb::Atomic(atomic) if atomic.wide => Native::Atomic(atomic.code, atomic.operand, atomic.expected),
            Verb::Put | Verb::Atomic(_) => return false,
        };
        let lane = &self.lanes[lane];
        let peer = &self.peers[op.peer as usize].address;
        let Some(key) = transport.and_then(|transport| device_key(&keys, transport, peer)) else { return false };
        // SAFETY: an operation in the state `Fetching` keeps its buffer until `access_ended`.
        let started = unsafe { ports[lane.port].access(lane.slot, key, errand.span.start, operation, id.to_wire()) };
        if started {
            op.state = State::Fetching;
        }
        started
    }

    pub(super) fn access_ended(&mut self, id: OpId, outcome: Accessed) {
        let Some(op) = self.ops.get(id).filter(|op| op.state == State::Fetching) else { return };
        let (index, Some(errand)) = (op.peer, op.transfer().errand) else { return };
        let notifies = matches!(errand.verb, Verb::Put) && errand.notify.is_some();
        self.peers[index as usize].counts.native_accesses += u64::from(matches!(outcome, Accessed::Done(_)));
        match outcome {
            Accessed::Unknown(why) => {
                let peer = &self.peers[index as usize];
                let kind = op.error.as_ref().map_or(ErrorKind::PeerFailed, Error::kind);
                op.error = Some(Error::new(kind, format!("the path to {peer} was lost: {why}")).with_unknown_outcome());
            }
            Accessed::Done(old) if !notifies => {
                op.error = None;
                op.status.user_data = matches!(errand.verb, Verb::Atomic(_)).then_some(old);
            }
            // It was aborted, or its connection has ended.
            Accessed::Done(_) if op.error.is_some() => op.error = op.error.as_ref().map(Error::with_unknown_outcome),
            _ if op.error.is_some() => {}
            Accessed::Done(_) | Accessed::Undone => {
                op.transfer().moved = if matches!(outcome, Accessed::Done(_)) { op.data.len() } else { 0 };
                op.state = State::Queued;
                self.peers[index as usize].queue.push_back(id);
                return self.mark_dirty(index);
            }
        }
        self.finish(id.index);
    }
}
