//! Setting lanes up from an address alone: the called side, and what both sides share. See `packet` for the messages.
//!
//! Only the caller repeats anything. So the called side may ignore any call, and does while it has a lane between the
//! same two ports, or leads and is calling there itself.

pub mod beacon;
pub mod desk;
pub mod detour;
pub mod dial;
mod packet;

use std::sync::Arc;
use std::time::Instant;

pub use packet::{Card, Seal};
use packet::{Subject, Unchecked};
use weftline_core::transport::{LaneInfo, Sink, Slot};
use weftline_core::{Address, Error, ErrorKind, Result, random};

use crate::WIRE_ID;
use crate::device::mtu_bytes;
use crate::ibv::Destination;
use crate::lane::{Lane, Pairs, Stage};
use crate::memory::CACHE_FROM;
use crate::outbox::{MAX_RECORD, kind};
use crate::place::{Origin, Pairing, Place};
use crate::state::State;

/// A worker's id, which a call claims before it is proven.
pub type Name = u128;

/// Calls beyond this many that have been answered and not followed up are ignored.
const MAX_UNPROVEN: usize = 1024;

fn places_of(address: &Address) -> Vec<Place> {
    address.hints(WIRE_ID).filter_map(Place::decode).collect()
}

impl State {
    fn card(&self, rail: usize, origin: &Origin, to: Place, (token, salt): (u64, u64), pairs: [u32; 3]) -> Card {
        let device = &self.registrar.devices[rail];
        let own = self.places.iter().find(|place| place.rail == rail && place.location == origin.location);
        let (place, max_transfer) = (*own.expect("each origin has a place"), device.max_transfer as u32);
        let (mtu, reads, flush) = (device.mtu as u8, device.reads, device.flush);
        Card { name: self.name, place, to, token, salt, pairs, mtu, reads, max_transfer, flush }
    }

    fn path(&self, Pairing { rail, origin, place, .. }: &Pairing) -> String {
        format!("{} {} -> {}", self.registrar.devices[*rail].name, origin.location, place.location)
    }

    /// Anything that is not a sealed datagram of ours is dropped without a word.
    #[cold]
    pub fn on_datagram(&mut self, rail: usize, bytes: &[u8]) {
        let Some(datagram) = bytes.get(desk::GLOBAL_HEADER..).and_then(Unchecked::read) else { return };
        match datagram.subject {
            Subject::Call => self.on_call(rail, &datagram),
            Subject::Answer | Subject::Refusal => self.on_answer(&datagram),
            Subject::Close => {
                let closed = |lane: &Lane| lane.card.token == datagram.card.token && datagram.is_sealed_with(lane.seal);
                let found = self.lanes_to(datagram.card.name).find(|(_, lane)| closed(lane));
                if let Some((slot, _)) = found {
                    self.fail(slot, Error::new(ErrorKind::PeerFailed, "the peer closed the lane"));
                }
            }
        }
    }

    fn on_call(&mut self, rail: usize, datagram: &Unchecked<'_>) {
        let (card, seal, device) = (datagram.card, Seal::of(self.address().secret()), &self.registrar.devices[rail]);
        let origin = device.origins.iter().find(|origin| origin.location == card.to.location);
        let Some(&origin) = origin.filter(|_| datagram.is_sealed_with(seal)) else { return };
        let known = self.lanes_to(card.name).find(|(_, lane)| match lane.stage {
            Stage::Answered(_) => lane.card.token == card.token,
            _ => (lane.rail, lane.card.place.rail) == (rail, card.place.rail),
        });
        let (way, subject, salt, pairs) = match known {
            Some((_, lane @ Lane { stage: Stage::Answered(_), .. })) => {
                (lane.way.clone(), Subject::Answer, lane.card.salt, lane.numbers())
            }
            Some(_) => return,
            None => {
                let way = (self.unproven < MAX_UNPROVEN).then(|| device.way(&origin, &card.place.location).ok());
                let Some(way) = way.flatten().map(Arc::new).filter(|_| self.gives_way_to(rail, &card)) else { return };
                match self.accept(&Pairing { rail, origin, place: card.place, preferred: true }, card, seal, &way) {
                    Ok((salt, pairs)) => (way, Subject::Answer, salt, pairs),
                    Err(_) => (way, Subject::Refusal, 0, [0; 3]),
                }
            }
        };
        let answer = seal.datagram(subject, &self.card(rail, &origin, card.place, (card.token, salt), pairs));
        self.desks[rail].send(&mut self.rails[rail], &way, card.place.queue_pair, &answer);
    }

    /// Makes the lane for a call, and returns its salt and its pairs.
    fn accept(&mut self, pairing: &Pairing, card: Card, seal: Seal, way: &Arc<Destination>) -> Result<(u64, [u32; 3])> {
        let (card, device) =
            (Card { salt: u64::from_le_bytes(random()?), ..card }, &self.registrar.devices[pairing.rail]);
        let pairs = Pairs::new(&mut self.rails[pairing.rail], device)?;
        let (numbers, way) = (pairs.numbers(), (way.clone(), self.path(pairing)));
        let lane =
            Lane::new((pairing.rail, device), pairs, (card.name, card, seal), way, Stage::Answered(Instant::now()))?;
        self.unproven += 1;
        self.add_lane(lane);
        Ok((card.salt, numbers))
    }

    /// Handles a record that is not a frame of an open lane.
    #[cold]
    pub fn on_own_record(&mut self, slot: usize, kind: u8, bytes: &[u8], sink: &mut dyn Sink) -> Result<()> {
        let Some(Some(lane)) = self.lanes.get_mut(slot) else { return Ok(()) };
        let (rail, device) = (&mut self.rails[lane.rail], &self.registrar.devices[lane.rail]);
        match (&lane.stage, kind, bytes.try_into().map(u32::from_le_bytes)) {
            (Stage::Halted(..), ..) => return Ok(()),
            (Stage::Answered(_), kind::INTRODUCTION, _) | (Stage::Introduced, kind::WELCOME, _) => {
                let stranger =
                    || Error::new(ErrorKind::Protocol, "something answered, but it does not know the address's secret");
                let peer = lane.seal.unwrap(kind, &lane.card, bytes).ok_or_else(stranger)?;
                lane.connect_accesses()?;
                self.open(slot, peer, sink);
            }
            (Stage::Open, kind::REPAIR, Ok(pair)) if lane.owed.len() < 2 => {
                lane.on_repair(rail, device, pair)?;
                lane.enlist(rail, slot);
            }
            (Stage::Open, kind::REPAIRED, Ok(pair)) => {
                lane.on_repaired(pair)?;
                self.jobs.repaired(&mut lane.channel);
            }
            _ => return Err(Error::new(ErrorKind::Protocol, format!("it sent a record of kind {kind} out of turn"))),
        }
        self.list(slot);
        Ok(())
    }

    fn open(&mut self, slot: usize, peer: Address, sink: &mut dyn Sink) {
        let (own, places) = (self.address().clone(), places_of(&peer));
        let Some(lane) = &mut self.lanes[slot] else { return };
        let (name, calling) = (lane.peer, matches!(std::mem::replace(&mut lane.stage, Stage::Open), Stage::Introduced));
        if !calling {
            lane.owed.push_back((kind::WELCOME, lane.seal.wrap(kind::WELCOME, &lane.card, &own)));
            lane.pay(&mut self.rails[lane.rail]);
            self.unproven = self.unproven.saturating_sub(1);
        }
        let path = format!("{}, MTU {}, {}", lane.path, mtu_bytes(lane.terms.mtu), self.rails[lane.rail].path());
        let mut info = LaneInfo::new(peer, lane.card.token, path, MAX_RECORD);
        info.bandwidth = self.registrar.devices[lane.rail].bandwidth;
        info.has_siblings = self.rails.len() > 1 && places.iter().any(|place| place.rail > 0);
        info.fails_alone = true;
        (info.fetchable, info.fetch_from) = (true, CACHE_FROM);
        (lane.id, lane.was_open) = (Some(sink.opened(Slot(slot), info)), true);
        if calling {
            self.call_ended(name, slot, None);
            // The address that was called may have held only some of the peer's places.
            self.consider(name, &places, Instant::now());
        }
    }

    /// Tells the peer that a lane is closed, which it would otherwise learn from a timeout.
    pub fn announce_close(&mut self, slot: usize) {
        let Some(lane) = self.lanes[slot].as_ref().filter(|lane| !lane.is_halted()) else { return };
        let datagram = lane.seal.datagram(Subject::Close, &Card { name: self.name, ..lane.card });
        self.desks[lane.rail].send(&mut self.rails[lane.rail], &lane.way, lane.card.place.queue_pair, &datagram);
    }
}
