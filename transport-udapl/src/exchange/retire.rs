//! The end of an endpoint: it is disconnected, its completions are dequeued, and only then is it freed.
//!
//! The providers' threads use an endpoint without a lock while it connects or disconnects. So each such step runs
//! to the provider's report, and an owner that cannot wait so long is let go without it.

use std::time::{Duration, Instant};

use super::stragglers::{self, SILENCE};
use super::{Change, Ending, Entry, Exchange, Id, Owner, State};
use crate::dat::Buffer;

/// How long an owner waits for the peer's provider to confirm an accepted call or a disconnection.
const CONFIRMATION: Duration = Duration::from_secs(10);
/// By then the provider's thread has reported a peer's disconnect, if that is what broke the connection.
const REPORT: Duration = Duration::from_secs(5);
/// By then, what has not been flushed from an ended endpoint never will be.
const FLUSH: Duration = Duration::from_millis(500);
/// Lets the provider's thread leave an endpoint that it has reported on, which freeing would sleep for.
const COURTESY: Duration = Duration::from_millis(1);
/// How long a dropped exchange lets its calls run, and its other steps.
pub const LAST_CALL: Duration = Duration::from_millis(200);
const LAST_WORDS: Duration = Duration::from_secs(2);
/// Its pauses grow to this, so that many which leave at once do not starve the thread that they wait for.
const LONGEST_PAUSE: Duration = Duration::from_millis(32);

impl Exchange {
    /// Starts to end an endpoint. Its owner still gets the completions, and then `Freed`.
    pub fn retire(&mut self, id: Id) {
        let Some(entry) = self.entry(id).filter(|entry| !entry.retired) else { return };
        entry.retired = true;
        match entry.state {
            State::New | State::Ended => self.enter(id, State::Ended),
            State::Connected => self.leave(id),
            State::Calling(_) | State::Accepting | State::Stranded | State::Disconnecting => {}
        }
    }

    /// A provider's disconnect spins until every receive is flushed, and soft-RoCE flushes none that was posted to a
    /// broken connection unless that is broken again. The scm provider does not break it again while its thread is
    /// acting on the peer's disconnect, so such an endpoint waits for that thread's report.
    fn leave(&mut self, id: Id) {
        if self.entries[id.index as usize].unfinished_receives > 0 {
            self.hold_completions();
        }
        let entry = &self.entries[id.index as usize];
        if entry.broken && entry.unfinished_receives > 0 {
            self.enter(id, State::Stranded)
        } else {
            self.disconnect(id)
        }
    }

    /// Retires an endpoint whose owner wants to hear no more. The buffer stays for as long as the device may use it.
    pub fn abandon(&mut self, id: Id, buffer: Option<Buffer>) {
        if let Some(entry) = self.entry(id) {
            (entry.owner, entry.buffer) = (Owner::Nobody, buffer);
            self.retire(id);
        }
    }

    pub(super) fn disconnect(&mut self, id: Id) {
        match self.entries[id.index as usize].endpoint.disconnect() {
            true => self.enter(id, State::Disconnecting),
            false => self.end(id, Ending::Broken),
        }
    }

    pub(super) fn wind_down(&mut self, id: Id, now: Instant) {
        let Some(entry) = self.entry(id) else { return };
        let age = now.saturating_duration_since(entry.since);
        match entry.state {
            State::Accepting if age >= SILENCE => self.disconnect(id),
            State::Accepting if age >= CONFIRMATION && !entry.retired => {
                let owner = entry.owner;
                self.report(id, owner, Change::Ended(Ending::Silent(age)));
            }
            State::Stranded if entry.unfinished_receives == 0 || age >= REPORT => self.disconnect(id),
            State::Disconnecting if age >= SILENCE => self.end(id, Ending::Broken),
            State::Disconnecting if age >= CONFIRMATION && entry.retired => _ = self.release(id),
            State::Ended if entry.retired && age >= if entry.unfinished == 0 { COURTESY } else { FLUSH } => {
                self.free(id)
            }
            _ => {}
        }
    }

    /// Tells the owner that the device has let go, unless it has yet to see how some transfers ended.
    fn release(&mut self, id: Id) -> bool {
        self.hold_completions();
        if self.held.iter().any(|completion| Self::read_cookie(completion.cookie).0 == id) {
            return false;
        }
        let owner = std::mem::replace(&mut self.entries[id.index as usize].owner, Owner::Nobody);
        self.report(id, owner, Change::Freed);
        true
    }

    fn free(&mut self, id: Id) {
        if !self.release(id) {
            return;
        }
        let entry = self.remove(id);
        let (queue, depth) = (entry.queue, entry.depth);
        drop(entry);
        // What the provider has said of it must be gone before its handle and its room are used again.
        self.gather();
        self.hold_completions();
        self.queues[queue].spare += depth;
    }

    fn remove(&mut self, id: Id) -> Entry {
        let entry = self.entries.remove(id.index as usize);
        self.by_handle.remove(&entry.endpoint.handle());
        entry
    }

    fn leave_behind(&mut self, id: Id) {
        let entry = self.remove(id);
        stragglers::keep(entry.endpoint, [self.queues[entry.queue].dispatcher.clone(), self.connections.clone()]);
    }

    fn ids(&self) -> Vec<Id> {
        self.entries.iter().map(|(index, entry)| Id { index: index as u32, serial: entry.serial }).collect()
    }

    /// Ends every endpoint, after which the device uses none of the owners' memory.
    pub fn shut_down(&mut self) {
        for id in self.ids() {
            self.entries[id.index as usize].owner = Owner::Nobody;
            self.retire(id);
        }
        let (start, mut pause) = (Instant::now(), COURTESY);
        while !self.entries.is_empty() {
            let now = Instant::now();
            self.gather();
            self.hold_completions();
            self.held.clear();
            self.requests.clear();
            for id in self.ids() {
                let entry = &self.entries[id.index as usize];
                match entry.state {
                    State::Calling(_) if entry.since.elapsed() >= LAST_CALL => {
                        self.disconnect(id);
                        // Another provider's call would go on, and leave the peer waiting for an introduction.
                        if self.zone.adapter.is_cma
                            && matches!(self.entries[id.index as usize].state, State::Disconnecting)
                        {
                            self.leave_behind(id);
                        }
                    }
                    // Once it is disconnected it must not outlast the service point, which it still points to.
                    State::Accepting if now - start >= LAST_WORDS => self.disconnect(id),
                    State::Disconnecting if now - start >= LAST_WORDS => self.leave_behind(id),
                    _ => self.wind_down(id, now),
                }
            }
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 5 / 4);
        }
    }
}

/// The service point goes after the endpoints that it accepted, which the provider finds through it.
impl Drop for Exchange {
    fn drop(&mut self) {
        self.shut_down();
        self.gather();
        self.requests.clear();
        self.listener = None;
        self.gather();
        self.requests.clear();
        stragglers::sweep();
    }
}
