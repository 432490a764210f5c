//! Each link's two connections for reads and writes: our mover's, and the one that serves the peer's.
//!
//! While a link has no mover, its fetches and accesses are declined, and the protocol sends frames instead.

use weftline_core::memory::{Access, Region};
use weftline_core::transport::Sink;

use super::Links;
use super::calls::service_of;
use crate::dat::{Status, Work};
use crate::exchange::{Change, Ending, Id, Owner, Tag};
use crate::handshake::{Call, Form, Reason};
use crate::mover::{self, Mover, Tools, Verb};
use crate::wire::Key;

/// After this many calls in a row have failed, a link goes on without a mover.
const TRIES: u32 = 3;

#[derive(Default)]
pub struct Reach {
    /// From the peer's word that it is ready.
    pub landmark: Option<Key>,
    mover: Option<usize>,
    /// The mover's call, until it is answered.
    calling: Option<Call>,
    calls_made: u128,
    unanswered: u32,
    served: Option<Id>,
    calls_heard: u128,
}

impl Reach {
    pub fn has_called(&self) -> bool {
        self.calls_made > 0
    }

    pub fn is_calling(&self) -> bool {
        self.calling.is_some()
    }
}

impl Links {
    /// Gives a link a mover, if it lacks one and may have one.
    pub(super) fn call_for_memory(&mut self, at: usize) {
        let (own, link) = (self.own_name(), &mut self.links[at]);
        let (Some(session), Some(Ok(service)), reach) =
            (link.session, link.address.as_ref().map(service_of), &mut link.reach)
        else {
            return;
        };
        if reach.mover.is_some() || reach.unanswered >= TRIES || link.failure.is_some() {
            return;
        }
        (reach.calls_made, reach.unanswered) = (reach.calls_made + 1, reach.unanswered + 1);
        let call = session.call(Form::MemoryCall, own, reach.calls_made);
        if let Ok(endpoint) =
            self.exchange.call(Owner::Mover(self.movers.vacant_key()), mover::DEPTHS, service, &call.bytes)
        {
            (reach.mover, reach.calling) = (Some(self.movers.insert(Mover::new(endpoint, at))), Some(call));
        }
    }

    /// The endpoint that is to serve a peer's mover, and the answer.
    pub(super) fn admit_for_memory(&mut self, call: &Call) -> Result<(Id, Vec<u8>), Reason> {
        let link = self.by_peer.get(&call.caller).map(|&at| &mut self.links[at]).ok_or(Reason::Unknown)?;
        let session = link.session.filter(|session| session.proves(call) && call.nonce > link.reach.calls_heard);
        let (welcome, _) = session.ok_or(Reason::Unknown)?.welcome(call).map_err(|_| Reason::Exhausted)?;
        link.reach.calls_heard = call.nonce;
        link.reach.served.take().into_iter().for_each(|earlier| self.exchange.retire(earlier));
        let endpoint = self.exchange.create(Owner::Nobody, 1, 0).map_err(|_| Reason::Exhausted)?;
        // A refusal flushes this receive, upon which the endpoint disconnects: the peer's device may not have been told.
        // SAFETY: nothing looks at the bin.
        let posted = unsafe { self.exchange.post(endpoint, Tag::Receive, Work::Receive(self.realm.bin())) };
        posted.inspect_err(|_| self.exchange.retire(endpoint)).map_err(|_| Reason::Exhausted)?;
        Ok((*link.reach.served.insert(endpoint), welcome))
    }

    /// Does something with a mover, and takes it from its link if that stops it.
    fn with_mover<T>(&mut self, at: usize, act: impl FnOnce(&mut Mover, &mut Tools<'_>) -> T) -> T {
        let (mover, mut tools) = (
            &mut self.movers[at],
            Tools { exchange: &mut self.exchange, realm: &self.realm, reports: &mut self.reports },
        );
        let (result, stopped) = (act(mover, &mut tools), mover.is_stopped());
        if let Some(link) = mover.link.take_if(|_| stopped) {
            (self.links[link].reach.mover, self.links[link].reach.calling) = (None, None);
            // Any other end most likely means that the peer is leaving. If it is not, the next check calls.
            if mover.was_refused() {
                self.call_for_memory(link);
            }
        }
        result
    }

    pub(super) fn piece_finished(&mut self, at: usize, status: Status) {
        self.with_mover(at, |mover, tools| mover.completed(tools, status));
    }

    pub(super) fn mover_changed(&mut self, at: usize, change: Change, sink: &mut dyn Sink) {
        if matches!(change, Change::Freed) {
            let mut tools = Tools { exchange: &mut self.exchange, realm: &self.realm, reports: &mut self.reports };
            return self.movers.remove(at).finish(&mut tools);
        }
        let Some(owner) = self.movers[at].link else { return };
        let link = &mut self.links[owner];
        let welcomed = match (change, link.session.zip(link.reach.calling.take())) {
            (Change::Established(reply), Some((session, call))) => session.welcomed(&call, &reply).is_some(),
            // A busy peer has not said no.
            (Change::Ended(Ending::Expired), _) => {
                link.reach.unanswered = 0;
                false
            }
            _ => false,
        };
        if welcomed {
            link.reach.unanswered = 0
        } else {
            self.with_mover(at, Mover::stop)
        }
        self.advance(owner, sink);
    }

    pub(super) fn end_reach(&mut self, at: usize) {
        let reach = &mut self.links[at].reach;
        reach.served.take().into_iter().for_each(|served| self.exchange.retire(served));
        if let Some(mover) = reach.mover {
            self.with_mover(mover, Mover::stop);
        }
    }

    /// Starts to move bytes between `local` and the place at `offset` in the peer's memory, or returns false.
    /// What the key itself rules out is declined, so that only a revoked one can break a connection.
    ///
    /// # Safety
    /// The local bytes stay valid for the verb, and otherwise untouched, until a poll reports the token.
    pub unsafe fn start(
        &mut self,
        at: usize,
        (key, offset): (&[u8], u64),
        verb: Verb,
        local: Region,
        token: u64,
    ) -> bool {
        let (reach, need) = (&self.links[at].reach, if verb == Verb::Put { Access::WRITE } else { Access::READ });
        let remote = Key::from_bytes(key).and_then(|key| key.narrow(need, offset, local.len));
        let keys = remote.zip(reach.landmark).filter(|(remote, landmark)| remote.realm == landmark.realm);
        let Some((mover, keys)) = reach.mover.filter(|_| !reach.is_calling()).zip(keys) else { return false };
        // SAFETY: the caller's promise is the same.
        self.with_mover(mover, |mover, tools| unsafe { mover.start(tools, token, verb, local, keys) })
    }

    pub fn stop(&mut self, token: u64) {
        self.movers.iter_mut().for_each(|(_, mover)| mover.stop_job(token, &mut self.reports));
    }
}
