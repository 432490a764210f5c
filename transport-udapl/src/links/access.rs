//! Each link's two connections for reads and writes: our RMA channel's, and the one that serves the peer's.
//!
//! While a link has no RMA channel, its one-sided operations are declined, and the protocol sends frames instead.

use weftline_core::memory::Access;
use weftline_core::transport::{Native, Sink};

use super::Links;
use super::connect::service_of;
use crate::dat::{Dto, Status};
use crate::endpoints::{Change, Ending, Id, Owner, Tag};
use crate::handshake::{Form, Hello, Reason};
use crate::rma_channel::{self, RmaChannel, Tools};
use crate::wire::Key;

/// After this many dials in a row have failed, a link goes on without an RMA channel.
const TRIES: u32 = 3;

#[derive(Default)]
pub struct RmaState {
    /// From the peer's word that it is ready.
    pub flush_key: Option<Key>,
    rma_channel: Option<usize>,
    /// The RMA channel's dial, until it is answered.
    dialling: Option<Hello>,
    dials_made: u128,
    unanswered: u32,
    served: Option<Id>,
    dials_heard: u128,
}

impl RmaState {
    pub fn has_dialled(&self) -> bool {
        self.dials_made > 0
    }

    pub fn is_dialling(&self) -> bool {
        self.dialling.is_some()
    }
}

impl Links {
    /// Gives a link an RMA channel, if it lacks one and may have one.
    pub(super) fn dial_for_rma(&mut self, at: usize) {
        let (own, link) = (self.own_name(), &mut self.links[at]);
        let (Some(session), Some(Ok(service)), rma) =
            (link.session, link.address.as_ref().map(service_of), &mut link.rma)
        else {
            return;
        };
        if rma.rma_channel.is_some() || rma.unanswered >= TRIES || link.failure.is_some() {
            return;
        }
        (rma.dials_made, rma.unanswered) = (rma.dials_made + 1, rma.unanswered + 1);
        let hello = session.hello(Form::RmaHello, own, rma.dials_made);
        let place = self.rma_channels.vacant_key();
        if let Ok(endpoint) = self.endpoints.dial(Owner::RmaChannel(place), rma_channel::DEPTHS, service, &hello.bytes)
        {
            (rma.rma_channel, rma.dialling) =
                (Some(self.rma_channels.insert(RmaChannel::new(endpoint, place, at))), Some(hello));
        }
    }

    /// The endpoint that is to serve a peer's RMA channel, and the answer.
    pub(super) fn admit_for_rma(&mut self, hello: &Hello) -> Result<(Id, Vec<u8>), Reason> {
        let link = self.by_peer.get(&hello.caller).map(|&at| &mut self.links[at]).ok_or(Reason::Unknown)?;
        let session = link.session.filter(|session| session.proves(hello) && hello.nonce > link.rma.dials_heard);
        let (welcome, _) = session.ok_or(Reason::Unknown)?.welcome(hello).map_err(|_| Reason::Exhausted)?;
        link.rma.dials_heard = hello.nonce;
        link.rma.served.take().into_iter().for_each(|earlier| self.endpoints.retire(earlier));
        let endpoint = self.endpoints.create(Owner::Nobody, 1, 0).map_err(|_| Reason::Exhausted)?;
        // A refusal flushes this receive, upon which the endpoint disconnects: the peer's device may not have been
        // told. SAFETY: nothing looks at the flush sink.
        let posted = unsafe { self.endpoints.post(endpoint, Tag::Receive, Dto::Receive(self.registrar.flush_sink())) };
        posted.inspect_err(|_| self.endpoints.retire(endpoint)).map_err(|_| Reason::Exhausted)?;
        Ok((*link.rma.served.insert(endpoint), welcome))
    }

    /// Does something with an RMA channel, and takes it from its link if that stops it.
    fn with_rma_channel<T>(&mut self, at: usize, act: impl FnOnce(&mut RmaChannel, &mut Tools<'_>) -> T) -> T {
        let (rma_channel, mut tools) = (
            &mut self.rma_channels[at],
            Tools { endpoints: &mut self.endpoints, registrar: &self.registrar, jobs: &mut self.jobs },
        );
        let (result, stopped) = (act(rma_channel, &mut tools), rma_channel.is_stopped());
        if let Some(link) = rma_channel.link.take_if(|_| stopped) {
            (self.links[link].rma.rma_channel, self.links[link].rma.dialling) = (None, None);
            // Any other end most likely means that the peer is leaving. If it is not, the next check dials.
            if rma_channel.was_refused() {
                self.dial_for_rma(link);
            }
        }
        result
    }

    pub(super) fn piece_finished(&mut self, at: usize, status: Status, sink: &mut dyn Sink) {
        let lane = self.rma_channels[at].link.and_then(|link| self.links[link].lane);
        let [written, read] = self.with_rma_channel(at, |rma_channel, tools| rma_channel.completed(tools, status));
        if let Some(lane) = lane {
            sink.carried(lane, written, read);
        }
    }

    pub(super) fn rma_channel_changed(&mut self, at: usize, change: Change, sink: &mut dyn Sink) {
        if matches!(change, Change::Freed) {
            let mut tools = Tools { endpoints: &mut self.endpoints, registrar: &self.registrar, jobs: &mut self.jobs };
            return self.rma_channels.remove(at).finish(&mut tools);
        }
        let Some(owner) = self.rma_channels[at].link else { return };
        let link = &mut self.links[owner];
        let welcomed = match (change, link.session.zip(link.rma.dialling.take())) {
            (Change::Established(reply), Some((session, hello))) => session.welcomed(&hello, &reply).is_some(),
            // A busy peer has not said no.
            (Change::Ended(Ending::Expired), _) => {
                link.rma.unanswered = 0;
                false
            }
            _ => false,
        };
        if welcomed {
            link.rma.unanswered = 0
        } else {
            self.with_rma_channel(at, RmaChannel::stop)
        }
        self.advance(owner, sink);
    }

    pub(super) fn end_rma(&mut self, at: usize) {
        let rma = &mut self.links[at].rma;
        rma.served.take().into_iter().for_each(|served| self.endpoints.retire(served));
        if let Some(rma_channel) = rma.rma_channel {
            self.with_rma_channel(rma_channel, RmaChannel::stop);
        }
    }

    /// Starts a put or a get at `offset` in the peer's memory, or returns false.
    /// What the key itself rules out is declined, so that only a revoked one can break a connection.
    ///
    /// # Safety
    /// The operation's bytes stay valid, and otherwise untouched, until a poll reports the token.
    pub unsafe fn start(&mut self, at: usize, (key, offset): (&[u8], u64), operation: Native, token: u64) -> bool {
        let (need, len) = match operation {
            Native::Put(bytes) => (Access::WRITE, bytes.len),
            Native::Get(bytes) => (Access::READ, bytes.len),
            _ => return false,
        };
        let (rma, remote) = (&self.links[at].rma, Key::from_bytes(key).and_then(|key| key.narrow(need, offset, len)));
        let keys = remote.zip(rma.flush_key).filter(|(remote, flush_key)| remote.zone == flush_key.zone);
        let Some((rma_channel, keys)) = rma.rma_channel.filter(|_| !rma.is_dialling()).zip(keys) else { return false };
        // SAFETY: the caller's promise is the same.
        self.with_rma_channel(rma_channel, |rma_channel, tools| unsafe {
            rma_channel.start(tools, token, operation, keys)
        })
    }

    pub fn stop(&mut self, token: u64) {
        self.jobs.stop(token);
    }
}
