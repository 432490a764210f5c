//! The receiver's side of a rendezvous: it fetches the bytes where the lane can, and otherwise asks for chunks.

use weftline_core::transport::Fetch;
use weftline_core::{Error, ErrorKind};

use super::inbound::Fault;
use super::pool::Payload;
use super::receive::Envelope;
use super::{Action, Engine, OpId, Ports, State, credit};
use crate::wire::Frame;

impl Engine {
    /// Starts to move an offered message into the receive that matched it.
    pub(super) fn take_offer(&mut self, receive: u32, index: u32, envelope: &Envelope, key: Payload) {
        let peer = &mut self.peers[index as usize];
        if !peer.is_open_as(envelope.connection) {
            peer.stranded = peer.stranded.saturating_sub(credit::cost(0));
            let error = self.gone(index);
            return self.fail(receive, error);
        }
        peer.connection.offers -= 1;
        peer.receiving += 1;
        let (id, op) = (self.ops.id(receive), &mut self.ops[receive]);
        let len = envelope.len.min(op.data.len());
        (op.state, op.peer) = (State::Collecting, index);
        let transfer = op.transfer();
        (transfer.remote, transfer.len, transfer.connection) = (envelope.send, len, envelope.connection);
        if len == 0 {
            self.tell(index, Frame::Done { send: envelope.send });
            self.finish_receive(receive);
        } else if !key.bytes().is_empty() && op.data.contiguous().is_some() {
            self.actions.push_back(Action::Fetch { op: id, key });
        } else {
            self.accept(id);
        }
    }

    /// The error for an offer whose connection has ended.
    fn gone(&self, index: u32) -> Error {
        let peer = &self.peers[index as usize];
        let reopened =
            || Error::new(ErrorKind::Closed, format!("the connection on which {peer} offered this has ended"));
        peer.error.clone().unwrap_or_else(reopened)
    }

    fn accept(&mut self, id: OpId) {
        let op = &mut self.ops[id.index];
        op.state = State::Collecting;
        let (index, transfer) = (op.peer, op.transfer());
        let frame = Frame::Accept { send: transfer.remote, receive: id.to_wire(), len: transfer.len as u64 };
        self.tell(index, frame);
    }

    pub(super) fn start_fetch(&mut self, ports: &mut Ports, id: OpId, key: Payload) {
        if let Some(index) = self.ops.get(id).filter(|op| op.state == State::Collecting).map(|op| op.peer)
            && let Some((&transport, key)) = key.bytes().split_first()
        {
            let connection = &self.peers[index as usize].connection;
            let mut lanes = connection.primary.iter().chain(&connection.lanes).map(|&lane| &self.lanes[lane]);
            let lane = lanes.find(|lane| self.wire_id(lane.port) == Some(transport));
            let op = &mut self.ops[id.index];
            let (send, len) = (op.transfer().remote, op.transfer().len);
            // SAFETY: a receive in the state `Fetching` keeps its buffer until `fetch_ended`.
            let fetch = |(lane, target): (&super::Lane, _)| unsafe {
                ports[lane.port].fetch(lane.slot, key, target, id.to_wire())
            };
            match lane.zip(op.data.run(0, len)).map_or(Fetch::Declined, fetch) {
                Fetch::Declined => self.accept(id),
                Fetch::Started(invitation) => {
                    op.state = State::Fetching;
                    if let Some(invitation) = invitation {
                        self.tell(index, Frame::Assist { send, invitation });
                    }
                }
            }
        }
        self.pool.release(key);
    }

    pub(super) fn fetch_ended(&mut self, id: OpId, whole: bool) {
        let Some(op) = self.ops.get(id).filter(|op| op.state == State::Fetching) else { return };
        let (index, send) = (op.peer, op.transfer().remote);
        let open = self.peers[index as usize].is_open_as(op.transfer().connection);
        if !whole && op.error.is_none() {
            // The copy was refused or the send was withdrawn. Either way the sender has the answer.
            return self.accept(id);
        }
        if open {
            self.tell(index, Frame::Done { send });
        }
        self.finish_receive(id.index);
    }

    /// Checks that a chunk lies within its transfer. One for a receive that has finished is dropped later.
    pub(super) fn check_chunk(&mut self, index: u32, id: OpId, offset: u64, len: usize) -> Result<usize, Fault> {
        let room = self.ops.get_if(id, index, State::Collecting).map_or(isize::MAX as usize, |op| op.transfer().len);
        let offset = usize::try_from(offset).ok().filter(|&offset| offset <= room && len <= room - offset);
        offset.ok_or("a chunk outside its message".into())
    }

    /// Takes `len` bytes of a chunk at `offset`: `bytes`, or with `None` those that the port wrote in place.
    pub(super) fn collect(&mut self, index: u32, id: OpId, offset: usize, len: usize, bytes: Option<&[u8]>) {
        let Some(op) = self.ops.get_if(id, index, State::Collecting) else { return };
        let Some(mut transfer) = op.transfer.take() else { return };
        transfer.arrived.insert(offset..offset + len, |fresh| {
            if let Some(bytes) = bytes {
                op.store(fresh.start, &bytes[fresh.start - offset..fresh.end - offset]);
            }
        });
        let (send, whole, failed) = (transfer.remote, transfer.arrived.prefix() >= transfer.len, op.error.is_some());
        op.transfer = Some(transfer);
        if whole || failed {
            if failed || self.peers[index as usize].connection.peer_keeps {
                self.tell(index, Frame::Done { send });
            }
            self.finish_receive(id.index);
        }
    }

    pub(super) fn on_withdrawn(&mut self, index: u32, id: OpId) {
        if self.ops.get_if(id, index, State::Collecting).is_some() {
            let message = format!("{} aborted the send of this message", self.peers[index as usize]);
            self.fail(id.index, Error::new(ErrorKind::Cancelled, message));
        }
    }
}
