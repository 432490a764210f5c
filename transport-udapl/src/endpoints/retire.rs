//! The end of an endpoint: it is disconnected, its completions are dequeued, and only then is it freed.
//!
//! The providers' threads use an endpoint without a lock while it connects or disconnects, and cutting in can crash
//! or hang the process. So each such step runs to the provider's report, and an owner that cannot wait so long is let
//! go without it. That goes for a dropped worker too (see `teardown`).

use std::mem::take;
use std::time::{Duration, Instant};

use super::{Change, Ending, EndpointTable, Entry, Id, Owner, State, teardown};
use crate::dat::Buffer;

/// How long an owner waits for the peer's provider to confirm an accepted connect request or a disconnection.
const CONFIRMATION: Duration = Duration::from_secs(10);
/// By then the kernel has stopped repeating a disconnection, so no more news of it comes.
const SILENCE: Duration = Duration::from_secs(120);
/// By then the provider's thread has reported a peer's disconnect, if that is what broke the connection.
const REPORT: Duration = Duration::from_secs(5);
/// By then, what has not been flushed from an ended endpoint never will be.
const FLUSH: Duration = Duration::from_millis(500);
/// Lets the provider's thread leave an endpoint that it has reported on, which freeing would sleep for.
const GRACE_DELAY: Duration = Duration::from_millis(1);
/// How long dropping an endpoint table waits for its dials, and for its other steps.
pub const LAST_CALL: Duration = Duration::from_millis(200);
const LAST_WORDS: Duration = Duration::from_secs(2);
/// Its pauses grow to this, so that many which leave at once do not starve the thread that they wait for.
const LONGEST_PAUSE: Duration = Duration::from_millis(32);

impl EndpointTable {
    /// Starts to end an endpoint. Its owner still gets the completions, and then `Freed`.
    pub fn retire(&mut self, id: Id) {
        let Some(entry) = self.entry(id).filter(|entry| !entry.retired) else { return };
        entry.retired = true;
        match entry.state {
            State::New | State::Ended => self.enter(id, State::Ended),
            State::Connected => self.leave(id),
            State::Dialling(_) | State::Accepting | State::Stranded | State::Disconnecting => {}
        }
    }

    /// A provider's disconnect spins until every receive is flushed, and soft-RoCE flushes none that was posted to a
    /// broken connection unless that is broken again. The scm provider does not break it again while its thread is
    /// acting on the peer's disconnect, so such an endpoint waits for that thread's report.
    pub(super) fn leave(&mut self, id: Id) {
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

    fn disconnect(&mut self, id: Id) {
        match self.entries[id.index as usize].endpoint.disconnect() {
            true => self.enter(id, State::Disconnecting),
            false => self.end(id, Ending::Broken),
        }
    }

    pub(super) fn wind_down(&mut self, id: Id, now: Instant) {
        let Some(entry) = self.entry(id) else { return };
        let age = now.saturating_duration_since(entry.since);
        match entry.state {
            State::Accepting if age >= CONFIRMATION && !entry.retired => {
                let owner = entry.owner;
                self.report(id, owner, Change::Ended(Ending::Silent(age)));
            }
            State::Stranded if entry.unfinished_receives == 0 || age >= REPORT => self.disconnect(id),
            State::Disconnecting if age >= SILENCE => self.end(id, Ending::Broken),
            State::Disconnecting if age >= CONFIRMATION && entry.retired => _ = self.release(id),
            State::Ended if entry.retired && age >= if entry.unfinished == 0 { GRACE_DELAY } else { FLUSH } => {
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
        let entry = self.entries.remove(id.index as usize);
        self.by_handle.remove(&entry.endpoint.handle());
        let (queue, depth) = (entry.queue, entry.depth);
        drop(entry);
        // What the provider has said of it must be gone before its handle and its room are used again.
        self.gather();
        self.hold_completions();
        self.queues[queue].spare += depth;
    }

    fn ids(&self) -> Vec<Id> {
        self.entries.iter().map(|(index, entry)| Id { index: index as u32, serial: entry.serial }).collect()
    }

    /// One turn for an endpoint table that has no owners left. Returns whether its last endpoint has gone.
    pub(super) fn wind_all_down(&mut self, now: Instant) -> bool {
        self.gather();
        self.hold_completions();
        self.held.clear();
        self.requests.clear();
        self.ids().into_iter().for_each(|id| self.wind_down(id, now));
        self.entries.is_empty()
    }

    /// Retires every endpoint, and waits until the device uses no owner's memory and what is left may take long.
    fn shut_down(&mut self) {
        for id in self.ids() {
            self.entries[id.index as usize].owner = Owner::Nobody;
            self.retire(id);
        }
        let (start, mut pause) = (Instant::now(), GRACE_DELAY);
        let is_slow = |(_, entry): (usize, &Entry)| match entry.state {
            State::Dialling(_) => entry.since.elapsed() >= LAST_CALL,
            State::Accepting | State::Disconnecting => start.elapsed() >= LAST_WORDS,
            State::New | State::Connected | State::Stranded | State::Ended => false,
        };
        while !self.wind_all_down(Instant::now()) && !self.entries.iter().all(is_slow) {
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 5 / 4);
        }
    }

    /// Moves the endpoints, and all that they need, to an endpoint table that does not listen.
    fn remainder(&mut self) -> Self {
        let mut rest = Self::without_listener(&self.registrar, &self.cno, &self.connections, self.connect_timeout);
        (rest.entries, rest.by_handle, rest.queues) =
            (take(&mut self.entries), take(&mut self.by_handle), take(&mut self.queues));
        rest
    }
}

/// A provider keeps a freed service point for as long as it has an endpoint that was accepted there.
impl Drop for EndpointTable {
    fn drop(&mut self) {
        self.shut_down();
        self.listener = None;
        if !self.wind_all_down(Instant::now()) {
            teardown::keep(self.remainder());
        }
    }
}
