//! Setting lanes up from an address alone: the called side, and what both sides share. See `packet` for the messages.
//!
//! Only the dialling side repeats anything. So the called side may ignore any request, and does while it has a lane between
//! the same two ports, or leads and is dialling there itself.

pub mod beacon;
pub mod dial;
mod packet;
pub mod queue;
mod replies;
mod report;
pub mod ud_qp;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use packet::{ConnectParams, Purpose, Seal};
use packet::{Subject, Unchecked};
use weftline_core::handshake::WIRE_VERSION;
use weftline_core::transport::{LaneInfo, Sink, Slot};
use weftline_core::{Address, Error, ErrorKind, Result, random};

use crate::WIRE_ID;
use crate::datagram::is_of_a_lane;
use crate::device::mtu_bytes;
use crate::ibv::AddressHandle;
use crate::lane::{Lane, LaneQps, Stage};
use crate::long_frame::EAGER_LIMIT;
use crate::memory::CACHE_FROM;
use crate::outbox::{MAX_RECORD, kind};
use crate::port_address::{MAX_RAILS, Origin, PortAddress};
use crate::settings::MAX_RMA_QPS;
use crate::state::State;

/// A worker's id, which a request claims before it is proven.
pub type Name = u128;

/// How long a reply to a request is remembered. A dialler that was busy for longer dials again.
pub const REPLY_LIFETIME: Duration = Duration::from_secs(20);

/// A peer that keeps to the protocol has fewer connections with one worker, open or not.
const MAX_LANES_OF_A_PEER: usize = 4 * MAX_RAILS;

/// What a request gets.
enum Answer {
    /// A lane for this purpose, with its salt and its QPs.
    Reply(Purpose, u64, [u32; 3]),
    Reject,
    Silence,
}

/// The error for an introduction or a welcome that is not proven.
pub fn stranger() -> Error {
    Error::new(ErrorKind::Protocol, "something answered, but it does not know the address's secret")
}

fn port_addresses_of(address: &Address) -> Vec<PortAddress> {
    address.hints(WIRE_ID).filter_map(PortAddress::decode).collect()
}

impl State {
    /// Our end of a path from `own` on this rail, with no QPs and no salt yet.
    fn params(&self, rail: usize, own: PortAddress, to: PortAddress, token: u64) -> ConnectParams {
        let device = &self.ports[rail].device;
        ConnectParams {
            name: self.name,
            port_address: own,
            to,
            token,
            salt: 0,
            purpose: Purpose::Direct,
            qps: [0; 3],
            mtu: device.mtu as u8,
            reads: device.reads,
            max_transfer: device.max_transfer as u32,
            flush: device.flush,
            bandwidth: device.bandwidth,
        }
    }

    pub fn path(&self, rail: usize, origin: &Origin, to: &PortAddress) -> String {
        format!("{} {} -> {}", self.ports[rail].device.name, origin.location, to.location)
    }

    /// A datagram that finds no room is as good as lost.
    fn send_datagram(&mut self, rail: usize, ah: &Arc<AddressHandle>, datagram: &[u8], to: &PortAddress) {
        self.ports[rail].ud_qp.send(&mut self.rails[rail], (ah, to.queue_pair), |room| {
            room[..datagram.len()].copy_from_slice(datagram);
            datagram.len()
        });
    }

    /// Our end of the path on which a proven datagram has come, and the AH for an answer. While the kernel is looking
    /// for the way back there is none, and the sender repeats its datagram.
    fn way_back(&self, rail: usize, theirs: &ConnectParams) -> Option<(Origin, ConnectParams, Arc<AddressHandle>)> {
        let (origin, own) = self.ports[rail].find(theirs.to.location)?;
        let ah = self.ports[rail].device.try_create_ah(&origin, &theirs.port_address.location).ok()??;
        Some((origin, self.params(rail, own, theirs.port_address, theirs.token), Arc::new(ah)))
    }

    /// Anything that is neither a lane's datagram nor a sealed one of the set-up is dropped without a word.
    pub fn on_datagram(&mut self, rail: usize, bytes: &[u8]) {
        let bytes = bytes.get(ud_qp::GLOBAL_HEADER..).unwrap_or_default();
        if is_of_a_lane(bytes) {
            return self.on_lane_datagram(bytes);
        }
        let Some(datagram) = Unchecked::read(bytes) else { return };
        let (theirs, seal) = (datagram.params, Seal::of(self.address().secret()));
        match datagram.subject {
            Subject::Ping | Subject::Request if !datagram.is_sealed_with(seal) => {}
            Subject::Ping => {
                if let Some((_, ours, ah)) = self.way_back(rail, &theirs) {
                    self.send_datagram(rail, &ah, &seal.datagram(Subject::Pong, &ours), &theirs.port_address);
                }
            }
            Subject::Request => self.on_request(rail, &datagram, seal),
            Subject::Pong | Subject::Reply | Subject::Reject => self.on_answer(rail, &datagram),
            Subject::Close => {
                let is_closed = |lane: &Lane| lane.params.token == theirs.token && datagram.is_sealed_with(lane.seal);
                let found = self.lanes.to(theirs.name).find(|(_, lane)| is_closed(lane));
                if let Some((slot, _)) = found {
                    self.fail(slot, Error::new(ErrorKind::PeerFailed, "the peer closed the lane"));
                } else if datagram.is_sealed_with(seal) {
                    self.withdraw_datagram_reply(theirs.name, theirs.token);
                }
            }
        }
    }

    fn on_request(&mut self, rail: usize, request: &Unchecked<'_>, seal: Seal) {
        let theirs = request.params;
        let known = self.lanes.to(theirs.name).find(|(_, lane)| match lane.stage {
            Stage::Replied(_) => lane.params.token == theirs.token,
            _ if theirs.purpose == Purpose::Datagrams => false,
            _ => (lane.rail, lane.remote_rail()) == (rail, theirs.port_address.rail),
        });
        let earlier = match known {
            Some((_, lane @ Lane { stage: Stage::Replied(_), .. })) => {
                Some(Answer::Reply(lane.params.purpose, lane.params.salt, lane.own_qps))
            }
            Some(_) => return,
            None => self.datagram_salt_of(&theirs).map(|salt| Answer::Reply(Purpose::Datagrams, salt, [0; 3])),
        };
        let Some((origin, ours, ah)) = self.way_back(rail, &theirs) else { return };
        let answer = match earlier {
            Some(answer) => answer,
            None if request.version() != WIRE_VERSION => Answer::Reject,
            None => self.consider((rail, &origin, &ah), theirs, seal),
        };
        let datagram = match answer {
            Answer::Reply(purpose, salt, qps) => {
                seal.datagram(Subject::Reply, &ConnectParams { purpose, salt, qps, ..ours })
            }
            Answer::Reject => seal.datagram(Subject::Reject, &ours),
            Answer::Silence => return,
        };
        self.send_datagram(rail, &ah, &datagram, &theirs.port_address);
    }

    /// Makes the lane for a new request. A new peer that cannot be direct gets a datagram lane.
    fn consider(&mut self, way: (usize, &Origin, &Arc<AddressHandle>), theirs: ConnectParams, seal: Seal) -> Answer {
        let ((rail, origin, ah), as_datagrams) = (way, ConnectParams { purpose: Purpose::Datagrams, ..theirs });
        if theirs.purpose == Purpose::Direct && !self.admit_direct(theirs.name) {
            return self.consider(way, as_datagrams, seal);
        }
        if self.lanes.to(theirs.name).count() >= MAX_LANES_OF_A_PEER || !self.yields_to(rail, &theirs) {
            return Answer::Silence;
        }
        if theirs.purpose == Purpose::Datagrams {
            let salt = self.accept_datagrams((rail, origin, ah.clone()), (theirs, seal));
            return salt.map_or(Answer::Silence, |salt| Answer::Reply(Purpose::Datagrams, salt, [0; 3]));
        }
        let lacks_spare = theirs.purpose != Purpose::Direct && self.datagrams.open_to(theirs.name).is_none();
        if lacks_spare || !self.has_room_for(rail, theirs.purpose) {
            return Answer::Reject;
        }
        match self.accept(way, theirs, seal) {
            Ok(answer) => answer,
            Err(_) if self.may_fall_back(theirs.name, theirs.purpose) => self.consider(way, as_datagrams, seal),
            Err(_) => Answer::Reject,
        }
    }

    /// Whether a connection whose QPs cannot be made would have been a peer's first lane, so that datagrams must do.
    fn may_fall_back(&self, peer: Name, purpose: Purpose) -> bool {
        purpose == Purpose::Direct && self.lanes.to(peer).next().is_none()
    }

    /// Makes the reliable connection for a request.
    fn accept(
        &mut self,
        (rail, origin, ah): (usize, &Origin, &Arc<AddressHandle>),
        theirs: ConnectParams,
        seal: Seal,
    ) -> Result<Answer> {
        let (salt, device) = (u64::from_le_bytes(random()?), &*self.ports[rail].device);
        let qps = LaneQps::new(&mut self.rails[rail], device, theirs.purpose)?;
        let route = (ah.clone(), self.path(rail, origin, &theirs.port_address));
        let proof = (ConnectParams { salt, ..theirs }, seal);
        let lane = Lane::new((rail, device), qps, proof, route, Stage::Replied(Instant::now()))?;
        let answer = Answer::Reply(theirs.purpose, salt, lane.own_qps);
        self.add_lane(lane);
        Ok(answer)
    }

    /// Handles a record that is not a frame of an open lane.
    #[cold]
    pub fn on_own_record(&mut self, slot: usize, kind: u8, bytes: &[u8], sink: &mut dyn Sink) -> Result<()> {
        let Some(lane) = self.lanes.get_mut(slot) else { return Ok(()) };
        let (rail, device) = (&mut self.rails[lane.rail], &self.ports[lane.rail].device);
        match (&lane.stage, kind, bytes) {
            (Stage::Halted(..), ..) => return Ok(()),
            (Stage::Replied(_), kind::INTRODUCTION, _) | (Stage::Introduced(_), kind::WELCOME, _) => {
                let peer = lane.seal.unwrap(kind, &lane.params, bytes).ok_or_else(stranger)?;
                lane.allow_access()?;
                self.open(slot, peer, sink);
            }
            (Stage::Open, kind::CREDITS, []) => return Ok(()),
            (Stage::Open, kind::RECALL, []) => {
                let surplus = lane.outbox.credits.surrender() as u32;
                lane.answer(kind::SURRENDER, surplus.to_le_bytes().into())?;
            }
            (Stage::Open, kind::SURRENDER, &[a, b, c, d]) => {
                lane.outbox.credits.on_surrender(u32::from_le_bytes([a, b, c, d]) as usize, &mut rail.windows);
            }
            (Stage::Open, kind::CHANNEL_REQUEST, &[channel, a, b, c, d]) if usize::from(channel) < MAX_RMA_QPS => {
                lane.on_channel_request(rail, device, channel.into(), u32::from_le_bytes([a, b, c, d]))?;
                lane.enlist(rail, slot);
            }
            (Stage::Open, kind::CHANNEL_REPLY, &[channel, a, b, c, d]) => {
                lane.on_channel_reply(rail, channel.into(), u32::from_le_bytes([a, b, c, d]))?;
                crate::rma::repaired(&mut self.jobs, &mut lane.channels[usize::from(channel)]);
            }
            (Stage::Open, kind::PORTS, _) => self.on_ports(slot, bytes),
            (Stage::Open, kind::RETIRE_REQUEST | kind::KEEP | kind::RETIRE, []) if !lane.is_direct => {
                self.on_retirement_record(slot, kind, sink)?;
            }
            _ => return Err(kind::out_of_turn(kind)),
        }
        self.lanes.list(slot);
        Ok(())
    }

    /// Queues a lane's introduction or welcome, and sends it with the peer's first window.
    fn send_proof(&mut self, slot: usize, kind: u8) {
        let own = self.address().clone();
        let Some(peer) = self.lanes.get(slot).map(|lane| lane.peer) else { return };
        let is_first = self.lanes.open_to(peer).all(|(other, _)| other == slot);
        let Some(lane) = self.lanes.get_mut(slot) else { return };
        let rail = &mut self.rails[lane.rail];
        lane.outbox.credits.open(is_first, &mut rail.windows, rail.inbox.capacity());
        rail.keep_promises();
        lane.control_queue.push_back((kind, lane.seal.wrap(kind, &lane.params, &own)));
        lane.send_controls(rail);
    }

    fn open(&mut self, slot: usize, peer: Address, sink: &mut dyn Sink) {
        let port_addresses = port_addresses_of(&peer);
        let Some(lane) = self.lanes.get_mut(slot) else { return };
        let (name, rail, is_direct) = (lane.peer, lane.rail, lane.is_direct);
        let is_dialler = matches!(std::mem::replace(&mut lane.stage, Stage::Open), Stage::Introduced(_));
        let path = format!("{}, MTU {}, {}", lane.path, mtu_bytes(lane.attributes.mtu), self.rails[rail].path());
        lane.address = Some(peer.clone());
        let mut info = LaneInfo::new(peer, lane.params.token, path, MAX_RECORD);
        info.bandwidth = lane.bandwidth;
        info.device = self.ports[rail].device.index;
        info.preference = rail;
        let has_rails = self.rails.len() > 1 && port_addresses.iter().any(|port_address| port_address.rail > 0);
        info.has_siblings = has_rails || !is_direct;
        (info.lend_from, info.eager_limit, info.lends_at_once) = (MAX_RECORD, EAGER_LIMIT, true);
        info.posts_short = self.rails[rail].is_direct();
        (info.fetchable, info.fetch_from, info.fetches_in_pieces) = (true, CACHE_FROM, true);
        lane.id = Some(sink.opened(Slot(slot), info));
        if is_dialler {
            self.introduction_ended(name, slot, Ok(()));
        } else {
            self.send_proof(slot, kind::WELCOME);
        }
        self.forget_demand(name);
        if is_direct && self.has_new_ports && self.lanes.open_to(name).count() == 1 {
            self.tell_ports(slot);
        }
        // The address that was dialled may have held only some of the peer's ports, and this lane may take another
        // path's.
        self.add_paths(name, if is_dialler { &port_addresses } else { &[] }, Instant::now());
    }

    /// Tells the peer that a lane is closed, which it would otherwise learn from a timeout.
    pub fn announce_close(&mut self, slot: usize) {
        let Some(lane) = self.lanes.get(slot).filter(|lane| !lane.is_halted()) else { return };
        let datagram = lane.seal.datagram(Subject::Close, &ConnectParams { name: self.name, ..lane.params });
        let (rail, ah, to) = (lane.rail, lane.ah.clone(), lane.params.port_address);
        self.send_datagram(rail, &ah, &datagram, &to);
    }
}
