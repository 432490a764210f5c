//! Opening a datagram lane. The request, the reply, the introduction and the welcome are those of a reliable connection,
//! as `setup/packet.rs` describes them, and no QP is made.

use std::sync::Arc;
use std::time::Instant;

use weftline_core::datagram::{Record, Sequencer};
use weftline_core::transport::{LaneInfo, Sink, Slot};
use weftline_core::{Error, ErrorKind, Result, WorkerId, random};

use super::table::{DatagramLane, Handshake, Stage};
use crate::device::mtu_bytes;
use crate::ibv::AddressHandle;
use crate::outbox::{MAX_RECORD, kind};
use crate::port_address::Origin;
use crate::promotion::Demand;
use crate::setup::{ConnectParams, Name, REPLY_LIFETIME, Seal, stranger};
use crate::state::State;

/// Requests are ignored while this many have had a reply and no introduction has followed.
const MAX_REPLIES: usize = 4096;
/// A rail posts this many receives for each datagram lane, up to its limit.
const RECEIVES_PER_LANE: usize = 8;

impl State {
    fn add_datagram_lane(
        &mut self,
        (rail, origin, ah): (usize, &Origin, Arc<AddressHandle>),
        (params, seal): (ConnectParams, Seal),
        stage: fn(Box<Handshake>) -> Stage,
    ) -> usize {
        let (remote, mtu) =
            (params.port_address, mtu_bytes(u32::from(params.mtu).clamp(1, self.ports[rail].device.mtu)));
        let path = format!("{}, MTU {mtu}, datagrams", self.path(rail, origin, &remote));
        self.rails[rail].datagram_inbox.grow_to(RECEIVES_PER_LANE * (self.datagrams.len() + 1));
        self.datagrams.add(DatagramLane {
            sequencer: Sequencer::default(),
            stage: stage(Box::new(Handshake { params, seal, path })),
            id: None,
            peer: params.name,
            tag: seal.tag(&params),
            rail,
            route: self.routes.join((rail, origin.location, remote.location), ah),
            remote,
            mtu: mtu as u16,
            heard: true,
            is_watched: false,
            holds_finished_send: false,
            demand: Demand::default(),
            is_listed: false,
            timer: None,
        })
    }

    /// The salt with which this request was answered, if it got a datagram lane that has not opened yet.
    pub fn datagram_salt_of(&self, request: &ConnectParams) -> Option<u64> {
        let &(slot, _) = self.datagrams.replies.get(&(request.name, request.token))?;
        if let Stage::Replied(handshake) = &self.datagrams.get(slot)?.stage {
            Some(handshake.params.salt)
        } else {
            None
        }
    }

    /// Makes the lane for a request and returns its salt, unless too many are waiting for their introductions.
    pub fn accept_datagrams(
        &mut self,
        way_back: (usize, &Origin, Arc<AddressHandle>),
        (theirs, seal): (ConnectParams, Seal),
    ) -> Option<u64> {
        if self.datagrams.replies.len() >= MAX_REPLIES {
            return None;
        }
        let salt = u64::from_le_bytes(random().ok()?);
        let slot = self.add_datagram_lane(way_back, (ConnectParams { salt, ..theirs }, seal), Stage::Replied);
        self.datagrams.replies.insert((theirs.name, theirs.token), (slot, Instant::now()));
        Some(salt)
    }

    /// Drops the lane of a reply that the dialling side has no use for.
    pub fn withdraw_datagram_reply(&mut self, name: Name, token: u64) {
        if let Some(&(slot, _)) = self.datagrams.replies.get(&(name, token)) {
            self.end_datagram_lane(slot, Error::new(ErrorKind::Closed, "the reply was not used"));
        }
    }

    pub fn expire_datagram_replies(&mut self, now: Instant) {
        let expired = self.datagrams.replies.iter().filter(|(_, (_, at))| *at + REPLY_LIFETIME < now);
        for (name, token) in expired.map(|(&request, _)| request).collect::<Vec<_>>() {
            self.withdraw_datagram_reply(name, token);
        }
    }

    /// Makes the lane for a reply, sends our introduction on it, and returns its slot.
    pub fn introduce_by_datagrams(
        &mut self,
        way: (usize, &Origin, Arc<AddressHandle>),
        (theirs, seal): (ConnectParams, Seal),
    ) -> usize {
        let slot = self.add_datagram_lane(way, (theirs, seal), Stage::Introduced);
        self.send_record(slot, kind::INTRODUCTION, &seal.wrap(kind::INTRODUCTION, &theirs, self.address()));
        slot
    }

    /// Takes a record that is not a frame of an open lane.
    #[cold]
    pub(super) fn on_datagram_record(&mut self, slot: usize, record: &Record, sink: &mut dyn Sink) -> Result<()> {
        let Some(lane) = self.datagrams.get_mut(slot) else { return Ok(()) };
        let handshake = match (&mut lane.stage, record.kind) {
            (Stage::Ended(_), _) | (Stage::Open(_), kind::PROBE) => return Ok(()),
            (Stage::Replied(handshake), kind::INTRODUCTION) | (Stage::Introduced(handshake), kind::WELCOME) => {
                handshake
            }
            (_, kind) => return Err(kind::out_of_turn(kind)),
        };
        let (params, seal, path) = (handshake.params, handshake.seal, std::mem::take(&mut handshake.path));
        let peer = seal.unwrap(record.kind, &params, &record.bytes).ok_or_else(stranger)?;
        lane.stage = Stage::Open(peer.clone());

        let mut info = LaneInfo::new(peer, params.token, path, MAX_RECORD);
        let device = &self.ports[lane.rail].device;
        info.bandwidth = device.shared_bandwidth(params.bandwidth);
        info.device = device.index;
        info.is_spare = true;
        info.has_siblings = true;
        lane.id = Some(sink.opened(Slot(slot), info));

        if record.kind == kind::WELCOME {
            self.introduction_ended(params.name, slot, Ok(()));
        } else {
            self.datagrams.replies.remove(&(params.name, params.token));
            self.send_record(slot, kind::WELCOME, &seal.wrap(kind::WELCOME, &params, self.address()));
        }
        if let Some(earlier) = self.datagrams.assign(slot, params.name) {
            self.end_datagram_lane(
                earlier,
                Error::new(ErrorKind::Unreachable, "the peer gave it up, and dialled again"),
            );
        }
        self.silent_peers.remove(&params.name);
        self.advance_or_end_dial(WorkerId::from_bits(params.name), Instant::now(), sink);
        self.check_beacon(slot);
        Ok(())
    }
}
