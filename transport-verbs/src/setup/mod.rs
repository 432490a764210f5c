//! Setting lanes up from an address alone: the called side, and what both sides share. See `packet` for the messages.
//!
//! Only the caller repeats anything. So the called side may ignore any request, and does while it has a lane between
//! the same two ports, or leads and is dialling there itself.

pub mod ah_cache;
pub mod beacon;
pub mod dial;
mod packet;
pub mod ud_qp;

use std::sync::Arc;
use std::time::Instant;

pub use packet::{ConnectParams, Seal};
use packet::{Subject, Unchecked};
use weftline_core::handshake::WIRE_VERSION;
use weftline_core::transport::{LaneInfo, Sink, Slot};
use weftline_core::{Address, Error, ErrorKind, Result, random};

use crate::WIRE_ID;
use crate::device::mtu_bytes;
use crate::ibv::AddressHandle;
use crate::lane::{Lane, LaneQps, Stage};
use crate::memory::CACHE_FROM;
use crate::outbox::{MAX_RECORD, kind};
use crate::port_address::{Origin, Pairing, PortAddress};
use crate::state::State;

/// A worker's id, which a request claims before it is proven.
pub type Name = u128;

/// Requests are ignored while this many have had a reply and no introduction has followed.
const MAX_UNPROVEN: usize = 1024;

fn port_addresses_of(address: &Address) -> Vec<PortAddress> {
    address.hints(WIRE_ID).filter_map(PortAddress::decode).collect()
}

impl State {
    fn params(
        &self,
        rail: usize,
        origin: &Origin,
        to: PortAddress,
        (token, salt): (u64, u64),
        qps: [u32; 3],
    ) -> ConnectParams {
        let device = &self.registrar.devices[rail];
        let own = self
            .port_addresses
            .iter()
            .find(|port_address| port_address.rail == rail && port_address.location == origin.location);
        let (port_address, max_transfer) = (*own.expect("each origin has a place"), device.max_transfer as u32);
        let (mtu, reads, flush) = (device.mtu as u8, device.reads, device.flush);
        ConnectParams { name: self.name, port_address, to, token, salt, qps, mtu, reads, max_transfer, flush }
    }

    fn path(&self, Pairing { rail, origin, port_address, .. }: &Pairing) -> String {
        format!("{} {} -> {}", self.registrar.devices[*rail].name, origin.location, port_address.location)
    }

    /// Anything that is not a sealed datagram of ours is dropped without a word.
    #[cold]
    pub fn on_datagram(&mut self, rail: usize, bytes: &[u8]) {
        let Some(datagram) = bytes.get(ud_qp::GLOBAL_HEADER..).and_then(Unchecked::read) else { return };
        match datagram.subject {
            Subject::Request => self.on_request(rail, &datagram),
            Subject::Reply | Subject::Reject => self.on_reply(&datagram),
            Subject::Close => {
                let closed =
                    |lane: &Lane| lane.params.token == datagram.params.token && datagram.is_sealed_with(lane.seal);
                let found = self.lanes_to(datagram.params.name).find(|(_, lane)| closed(lane));
                if let Some((slot, _)) = found {
                    self.fail(slot, Error::new(ErrorKind::PeerFailed, "the peer closed the lane"));
                }
            }
        }
    }

    fn on_request(&mut self, rail: usize, datagram: &Unchecked<'_>) {
        let (params, seal, device) =
            (datagram.params, Seal::of(self.address().secret()), &self.registrar.devices[rail]);
        let origin = device.origins.iter().find(|origin| origin.location == params.to.location);
        let Some(&origin) = origin.filter(|_| datagram.is_sealed_with(seal)) else { return };
        let known = self.lanes_to(params.name).find(|(_, lane)| match lane.stage {
            Stage::Replied(_) => lane.params.token == params.token,
            _ => (lane.rail, lane.params.port_address.rail) == (rail, params.port_address.rail),
        });
        let (ah, subject, salt, qps) = match known {
            Some((_, lane @ Lane { stage: Stage::Replied(_), .. })) => {
                (lane.ah.clone(), Subject::Reply, lane.params.salt, lane.numbers())
            }
            Some(_) => return,
            None => {
                let ah = (self.unproven < MAX_UNPROVEN)
                    .then(|| device.create_ah(&origin, &params.port_address.location).ok());
                let Some(ah) = ah.flatten().map(Arc::new) else { return };
                let pairing = Pairing { rail, origin, port_address: params.port_address, preferred: true };
                let accepted = if datagram.version() != WIRE_VERSION {
                    None
                } else if self.yields_to(rail, &params) {
                    self.accept(&pairing, params, seal, &ah).ok()
                } else {
                    return;
                };
                match accepted {
                    Some((salt, qps)) => (ah, Subject::Reply, salt, qps),
                    None => (ah, Subject::Reject, 0, [0; 3]),
                }
            }
        };
        let answer =
            seal.datagram(subject, &self.params(rail, &origin, params.port_address, (params.token, salt), qps));
        self.ud_qps[rail].send(&mut self.rails[rail], &ah, params.port_address.queue_pair, &answer);
    }

    /// Makes the lane for a request, and returns its salt and its QPs.
    fn accept(
        &mut self,
        pairing: &Pairing,
        params: ConnectParams,
        seal: Seal,
        ah: &Arc<AddressHandle>,
    ) -> Result<(u64, [u32; 3])> {
        let (params, device) =
            (ConnectParams { salt: u64::from_le_bytes(random()?), ..params }, &self.registrar.devices[pairing.rail]);
        let qps = LaneQps::new(&mut self.rails[pairing.rail], device)?;
        let (numbers, ah) = (qps.numbers(), (ah.clone(), self.path(pairing)));
        let lane =
            Lane::new((pairing.rail, device), qps, (params.name, params, seal), ah, Stage::Replied(Instant::now()))?;
        self.unproven += 1;
        self.add_lane(lane);
        Ok((params.salt, numbers))
    }

    /// Handles a record that is not a frame of an open lane.
    #[cold]
    pub fn on_own_record(&mut self, slot: usize, kind: u8, bytes: &[u8], sink: &mut dyn Sink) -> Result<()> {
        let Some(Some(lane)) = self.lanes.get_mut(slot) else { return Ok(()) };
        let (rail, device) = (&mut self.rails[lane.rail], &self.registrar.devices[lane.rail]);
        match (&lane.stage, kind, bytes.try_into().map(u32::from_le_bytes)) {
            (Stage::Halted(..), ..) => return Ok(()),
            (Stage::Replied(_), kind::INTRODUCTION, _) | (Stage::Introduced, kind::WELCOME, _) => {
                let stranger =
                    || Error::new(ErrorKind::Protocol, "something answered, but it does not know the address's secret");
                let peer = lane.seal.unwrap(kind, &lane.params, bytes).ok_or_else(stranger)?;
                lane.connect_accesses()?;
                self.open(slot, peer, sink);
            }
            (Stage::Open, kind::REPAIR, Ok(qp)) if lane.control_queue.len() < 2 => {
                lane.on_repair(rail, device, qp)?;
                lane.enlist(rail, slot);
            }
            (Stage::Open, kind::REPAIRED, Ok(qp)) => {
                lane.on_repaired(qp)?;
                self.jobs.repaired(&mut lane.channel);
            }
            _ => return Err(Error::new(ErrorKind::Protocol, format!("it sent a record of kind {kind} out of turn"))),
        }
        self.list(slot);
        Ok(())
    }

    fn open(&mut self, slot: usize, peer: Address, sink: &mut dyn Sink) {
        let (own, port_addresses) = (self.address().clone(), port_addresses_of(&peer));
        let Some(lane) = &mut self.lanes[slot] else { return };
        let (name, is_caller) =
            (lane.peer, matches!(std::mem::replace(&mut lane.stage, Stage::Open), Stage::Introduced));
        if !is_caller {
            lane.control_queue.push_back((kind::WELCOME, lane.seal.wrap(kind::WELCOME, &lane.params, &own)));
            lane.send_controls(&mut self.rails[lane.rail]);
            self.unproven = self.unproven.saturating_sub(1);
        }
        let path = format!("{}, MTU {}, {}", lane.path, mtu_bytes(lane.attributes.mtu), self.rails[lane.rail].path());
        let mut info = LaneInfo::new(peer, lane.params.token, path, MAX_RECORD);
        info.bandwidth = self.registrar.devices[lane.rail].bandwidth;
        info.has_siblings = self.rails.len() > 1 && port_addresses.iter().any(|port_address| port_address.rail > 0);
        (info.fetchable, info.fetch_from) = (true, CACHE_FROM);
        (lane.id, lane.was_open) = (Some(sink.opened(Slot(slot), info)), true);
        if is_caller {
            self.introduction_ended(name, slot, Ok(()));
        }
        // The address that was dialled may have held only some of the peer's ports, and this lane may take another
        // path's.
        self.add_paths(name, if is_caller { &port_addresses } else { &[] }, Instant::now());
    }

    /// Tells the peer that a lane is closed, which it would otherwise learn from a timeout.
    pub fn announce_close(&mut self, slot: usize) {
        let Some(lane) = self.lanes[slot].as_ref().filter(|lane| !lane.is_halted()) else { return };
        let datagram = lane.seal.datagram(Subject::Close, &ConnectParams { name: self.name, ..lane.params });
        self.ud_qps[lane.rail].send(
            &mut self.rails[lane.rail],
            &lane.ah,
            lane.params.port_address.queue_pair,
            &datagram,
        );
    }
}
