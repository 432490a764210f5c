//! The threads that wait on a shared worker.
//!
//! One of them is the leader, which sleeps on the ports. The others park. Whenever a thread is parked there is a
//! leader, because a thread parks only if another leads, and a leader that leaves names a parked thread to follow it.

use std::collections::BTreeMap;

use crossbeam_utils::sync::Unparker;

/// Names one blocking call. The lowest is the oldest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

#[derive(Default)]
pub struct Waiters {
    tickets: u64,
    leader: Option<Ticket>,
    /// Parked until their own operation finishes.
    for_operation: BTreeMap<Ticket, Unparker>,
    /// Parked until anything changes.
    for_change: BTreeMap<Ticket, Unparker>,
}

impl Waiters {
    pub fn enter(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }

    /// Whether this call is the leader, which it becomes if there is none.
    pub fn try_lead(&mut self, ticket: Ticket) -> bool {
        *self.leader.get_or_insert(ticket) == ticket
    }

    pub fn park_for_operation(&mut self, ticket: Ticket, thread: Unparker) {
        self.for_operation.insert(ticket, thread);
    }

    pub fn park_for_change(&mut self, ticket: Ticket, thread: Unparker) {
        self.for_change.insert(ticket, thread);
    }

    /// Notes that a thread has woken by itself, so that it is not named as the next leader after it has left.
    pub fn unpark(&mut self, ticket: Ticket) {
        self.for_operation.remove(&ticket);
        self.for_change.remove(&ticket);
    }

    /// The thread to unpark now that this call's operation has finished, if it is still parked.
    pub fn operation_finished(&mut self, ticket: Ticket) -> Option<Unparker> {
        self.for_operation.remove(&ticket)
    }

    /// Adds the threads that wait for any change to `woken`.
    #[inline]
    pub fn worker_changed(&mut self, woken: &mut Vec<Unparker>) {
        if !self.for_change.is_empty() {
            woken.extend(std::mem::take(&mut self.for_change).into_values());
        }
    }

    /// Ends a call. If it was the leader, this gives the thread to unpark, which is the leader from now on.
    pub fn leave(&mut self, ticket: Ticket) -> Option<Unparker> {
        if self.leader != Some(ticket) {
            return None;
        }
        let successor = self.for_operation.pop_first().or_else(|| self.for_change.pop_first());
        self.leader = successor.as_ref().map(|(ticket, _)| *ticket);
        successor.map(|(_, thread)| thread)
    }
}
