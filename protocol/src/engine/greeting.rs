//! Which connection a new lane belongs to.
//!
//! A lane may be a further rail, a replacement for one that died, or the start of the next connection, and the two
//! sides may have given the old one up at different times. So each side numbers its connections, in *epochs* that
//! only grow, and begins every lane with a [`Hello`]. Until the two hellos agree the lane is an *applicant*, and
//! carries nothing else. Only the very first lane to a peer cannot be mistaken, and is used at once.

use weftline_core::transport::{LaneInfo, Outcome, Slot, Urgency};
use weftline_core::{Error, ErrorKind};

use super::ops::NO_PEER;
use super::peer::Lane;
use super::{Action, Engine, Phase, Ports};
use crate::PeerEvent;
use crate::wire::{Bound, Frame, Hello, Stamp};

/// How often in a row to call again when a lane closes before its hello has come.
const RECALLS: u8 = 3;
/// A peer gets no new connection while its earlier ones have left this many bytes of messages unreceived.
pub const MAX_STRANDED: usize = 64 << 20;

impl Lane {
    /// Sends the frame that must precede all others, if there is one. Returns false if it has to wait.
    #[inline]
    pub fn greet(&mut self, ports: &mut Ports) -> bool {
        let Some(frame) = self.greeting else { return true };
        let (head, port) = (frame.encode(Stamp { sequence: 0, kept: false }), &mut ports[self.port]);
        let Some(room) = port.reserve(self.slot, head.bytes().len()) else { return false };
        room.copy_from_slice(head.bytes());
        self.greeting = None;
        self.note(head.bytes().len(), port.commit(self.slot, head.bytes().len(), Urgency::Now)) != Outcome::Full
    }
}

impl Engine {
    pub(super) fn lane_opened(&mut self, slot: Slot, info: LaneInfo) -> usize {
        let (address, at) = (info.peer.clone(), self.lanes.insert(Lane::new(self.polling, slot, info)));
        let Some(index) = self.admit_caller(&address) else {
            self.turn_away(at, Bound::Peers, self.context.0.max_peers);
            return at;
        };
        let peer = &mut self.peers[index as usize];
        // A call to a short name brings the whole address.
        peer.address = address;
        peer.applicants.push(at);
        self.lanes[at].applicant = index;
        if peer.openings == 0 && peer.ended_epoch == 0 {
            self.join(index, at);
        }
        if !self.lanes[at].is_given_up() {
            self.say_hello(index, at);
        }
        at
    }

    pub(super) fn greet_applicants(&mut self, index: u32) {
        self.peers[index as usize].applicants.clone().into_iter().for_each(|lane| self.say_hello(index, lane));
    }

    /// Tells the lane's other end how things stand here.
    fn say_hello(&mut self, index: u32, at: usize) {
        let (peer, lane) = (&self.peers[index as usize], &mut self.lanes[at]);
        lane.wanted = !matches!(peer.phase, Phase::Idle | Phase::Ended);
        let (epoch, yours, ended) = (peer.epoch, peer.connection.far_epoch, peer.ended_epoch);
        lane.greeting = Some(Frame::Hello(Hello { epoch, yours, ended, wanted: lane.wanted }));
        self.actions.push_back(Action::Greet { lane: at });
    }

    /// Returns false if the lane has no room yet.
    pub(super) fn send_greeting(&mut self, ports: &mut Ports, at: usize) -> bool {
        let Some(lane) = self.lanes.get_mut(at) else { return true };
        let (sent, index) = (lane.greet(ports), lane.peer);
        if sent && index != NO_PEER {
            self.open_express(index);
        }
        sent || self.lanes[at].is_given_up()
    }

    /// Takes a frame from an applicant. Anything but a hello is left over from a connection that has ended.
    #[cold]
    pub(super) fn on_application(&mut self, at: usize, bytes: &[u8]) -> bool {
        let index = self.lanes[at].applicant;
        match Frame::decode(bytes) {
            _ if index == NO_PEER => return false,
            Ok((_, Frame::Hello(hello), _)) => self.on_hello(index, at, hello),
            Ok((_, Frame::Refused { bound, limit }, _)) => self.on_refused(index, at, bound, limit),
            _ => {}
        }
        true
    }

    pub(super) fn on_hello(&mut self, index: u32, at: usize, hello: Hello) {
        let peer = &self.peers[index as usize];
        let known = peer.connection.far_epoch;
        if peer.is_live() && (hello.ended >= peer.epoch || (known != 0 && hello.epoch > known)) {
            self.end(index, Error::new(ErrorKind::PeerFailed, format!("{peer} has dropped the connection")));
        } else if hello.ended >= peer.epoch {
            // The other side has opened and ended a connection with this epoch, which never opened here.
            self.peers[index as usize].epoch = self.roster.next_epoch();
            self.greet_applicants(index);
        }
        let (peer, lane) = (&self.peers[index as usize], &self.lanes[at]);
        let stale = hello.epoch <= peer.ended_epoch
            || hello.epoch < peer.connection.far_epoch
            || (hello.yours != 0 && hello.yours != peer.epoch);
        match (lane.applicant == index, stale) {
            // Our own hello makes the other side start afresh, and it then sends another.
            (true, true) => {}
            (false, true) => self.lane_lost(at, &Error::new(ErrorKind::PeerFailed, "its connection has ended")),
            (true, false) if !hello.wanted && !lane.wanted => self.applicant_lost(at, "neither side wanted it"),
            (applying, false) => {
                if applying {
                    self.join(index, at);
                }
                if self.lanes[at].peer == index {
                    self.peers[index as usize].connection.far_epoch = hello.epoch;
                }
            }
        }
    }

    /// Makes an applicant one of the connection's lanes, and opens the connection if need be.
    fn join(&mut self, index: u32, at: usize) {
        let peer = &mut self.peers[index as usize];
        if self.unexpected.is_empty() && self.claimed.is_empty() {
            peer.stranded = 0;
        }
        if !peer.is_live() && self.leaving {
            return self.applicant_lost(at, "this worker is leaving");
        }
        peer.applicants.retain(|&other| other != at);
        if !peer.is_live() && peer.stranded > MAX_STRANDED {
            let why = format!("its earlier connections left over {MAX_STRANDED} bytes of messages; receive them first");
            let error = Error::new(ErrorKind::Refused, format!("refused a connection with {peer}: {why}"));
            self.turn_away(at, Bound::Stranded, MAX_STRANDED);
            return self.end(index, error);
        }
        (self.lanes[at].peer, self.lanes[at].applicant, peer.recalls) = (index, NO_PEER, 0);
        peer.connection.lanes.push(at);
        if !peer.is_live() {
            (peer.phase, peer.error, peer.is_known) = (Phase::Open, None, true);
            peer.openings = peer.openings.wrapping_add(1);
            peer.lost_paths.clear();
            let event = PeerEvent::Arrived(peer.id);
            self.announce(event);
            self.peers[index as usize].connection.replay = self.has_spare_path(index, at).then(Box::default);
            self.actions.push_back(Action::StopConnecting { peer: index, except: Some(self.lanes[at].port) });
        }
        self.rail_found(index, at);
        self.put_to_use(index, at);
        // This opens the short cuts, even if the hello has long gone.
        self.actions.push_back(Action::Greet { lane: at });
    }

    /// Closes an applicant. A peer that now has no way in or out is called again, a few times.
    pub(super) fn applicant_lost(&mut self, at: usize, cause: impl std::fmt::Display) {
        let index = self.lanes[at].applicant;
        self.give_up_lane(at);
        let peer = &mut self.peers[index as usize];
        peer.applicants.retain(|&other| other != at);
        if !peer.applicants.is_empty() || !peer.connection.lanes.is_empty() {
            return;
        }
        peer.recalls = peer.recalls.saturating_add(1);
        let error = Error::new(ErrorKind::PeerFailed, format!("{peer} failed while connecting: {cause}"));
        match peer.phase {
            Phase::Idle | Phase::Ended if !peer.is_known => self.forget(index),
            Phase::Idle | Phase::Ended => peer.recalls = 0,
            _ if peer.recalls > RECALLS => self.end(index, error),
            Phase::Connecting(_) => self.start_dialling(index),
            Phase::Open | Phase::Parting { .. } => self.search(index, error),
        }
    }
}
