//! One connection with a peer: a queue pair for messages, and one each way for reads, writes and atomics.
//!
//! A device that refuses an access breaks the connection that carried it, at both ends. With a pair of their own,
//! our accesses take nothing else with them, and the two ends make that pair anew.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use weftline_core::transport::LaneId;
use weftline_core::{Error, Result};

use crate::device::Device;
use crate::ibv::{Destination, Reliability, Role};
use crate::outbox::{Outbox, kind};
use crate::rail::{Pair, Rail};
use crate::setup::{Card, Name, Seal};
use crate::transfer::Channel;

pub enum Stage {
    /// We were called and have answered, at this time. The caller has proven nothing fresh yet.
    Answered(Instant),
    /// We called, and have introduced ourselves.
    Introduced,
    Open,
    /// Its pairs were halted at this time, and what they had received is still delivered.
    Halted(Instant, Error),
}

/// The three pairs of a lane that is being set up.
pub struct Pairs([Pair; 3]);

impl Pairs {
    const ROLES: [Role; 3] = [Role::Messages, Role::Initiator, Role::Responder];

    pub fn new(rail: &mut Rail, device: &Device) -> Result<Self> {
        let [messages, initiator, responder] = Self::ROLES.map(|role| rail.pair(device, role));
        Ok(Self([messages?, initiator?, responder?]))
    }

    pub fn numbers(&self) -> [u32; 3] {
        self.0.each_ref().map(|pair| pair.handle.number)
    }
}

pub struct Lane {
    pub outbox: Outbox,
    pub rail: usize,
    /// Set while the protocol wants its events.
    pub id: Option<LaneId>,
    pub stage: Stage,
    pub was_open: bool,
    /// Whether anything has arrived since the last round.
    pub heard: bool,
    /// The poll after which a frame last left, and the newest mark.
    pub sent_at: u64,
    pub mark: u64,
    /// Whether it is in the port's list of lanes with something to post or to report.
    pub listed: bool,
    /// Our own records, which wait for room and go ahead of frames.
    pub owed: VecDeque<(u8, Vec<u8>)>,
    pub channel: Channel,
    responder: Option<Pair>,
    pub peer: Name,
    pub card: Card,
    pub seal: Seal,
    pub way: Arc<Destination>,
    pub terms: Reliability,
    pub path: String,
}

impl Lane {
    /// Connects the message pair to the one on the peer's card.
    pub fn new(
        (rail, device): (usize, &Device),
        Pairs([messages, initiator, responder]): Pairs,
        (peer, card, seal): (Name, Card, Seal),
        (way, path): (Arc<Destination>, String),
        stage: Stage,
    ) -> Result<Self> {
        let terms = device.terms(card.mtu.into(), card.reads, card.token as u32);
        messages.handle.connect(&way, card.pairs[0], &terms)?;
        Ok(Self {
            outbox: Outbox::new(messages),
            rail,
            id: None,
            stage,
            was_open: false,
            heard: true,
            sent_at: 0,
            mark: 0,
            listed: false,
            owed: VecDeque::new(),
            channel: Channel::new(initiator, device.max_transfer.min(card.max_transfer as usize).max(1), card.flush),
            responder: Some(responder),
            peer,
            card,
            seal,
            way,
            terms,
            path,
        })
    }

    fn pairs(&self) -> impl Iterator<Item = (&Pair, Role)> {
        let pairs = [Some(&self.outbox.pair), self.channel.pair.as_ref(), self.responder.as_ref()];
        pairs.into_iter().zip(Pairs::ROLES).filter_map(|(pair, role)| Some((pair?, role)))
    }

    /// Of a lane that has all three pairs.
    pub fn numbers(&self) -> [u32; 3] {
        let mut numbers = self.pairs().map(|(pair, _)| pair.handle.number);
        std::array::from_fn(|_| numbers.next().unwrap_or(0))
    }

    pub fn enlist(&self, rail: &mut Rail, slot: usize) {
        rail.owners.extend(self.pairs().map(|(pair, role)| (pair.handle.number, (slot, role))));
    }

    /// Lets the peer, which is proven now, reach memory, and us reach its.
    pub fn connect_accesses(&mut self) -> Result<()> {
        let [_, initiator, responder] = self.card.pairs;
        self.responder.iter().try_for_each(|pair| pair.handle.connect(&self.way, initiator, &self.terms))?;
        self.channel.connect(&self.way, responder, &self.terms)
    }

    /// Packets of the pair before may still be on their way, so each new one starts at another number.
    fn terms_for(&self, initiator: u32) -> Reliability {
        Reliability { sequence: (self.card.token as u32).wrapping_add(initiator.wrapping_mul(0x9e_3779)), ..self.terms }
    }

    /// Makes a new pair for our accesses, whose old one is destroyed, and asks the peer for its half.
    pub fn ask_for_repair(&mut self, rail: &mut Rail, device: &Device) -> Result<()> {
        let pair = self.channel.pair.insert(rail.pair(device, Role::Initiator)?);
        self.owed.push_back((kind::REPAIR, pair.handle.number.to_le_bytes().into()));
        Ok(())
    }

    pub fn on_repair(&mut self, rail: &mut Rail, device: &Device, initiator: u32) -> Result<()> {
        self.responder.take().into_iter().for_each(|old| rail.destroy(old, 0));
        let terms = self.terms_for(initiator);
        let pair = self.responder.insert(rail.pair(device, Role::Responder)?);
        self.owed.push_back((kind::REPAIRED, pair.handle.number.to_le_bytes().into()));
        pair.handle.connect(&self.way, initiator, &terms)
    }

    pub fn on_repaired(&mut self, responder: u32) -> Result<()> {
        let terms = self.terms_for(self.channel.pair.as_ref().map_or(0, |pair| pair.handle.number));
        self.channel.connect(&self.way, responder, &terms)
    }

    /// Sends our own records. Returns whether none is left.
    #[cold]
    pub fn pay(&mut self, rail: &mut Rail) -> bool {
        while let Some((kind, bytes)) = self.owed.front()
            && let Some(room) = self.outbox.reserve(rail, bytes.len())
        {
            room.copy_from_slice(bytes);
            self.outbox.commit(*kind, bytes.len());
            self.owed.pop_front();
        }
        self.outbox.post(rail);
        self.owed.is_empty()
    }

    pub fn is_halted(&self) -> bool {
        matches!(self.stage, Stage::Halted(..))
    }

    /// Stops the lane, whose channel has been emptied.
    pub fn halt(&mut self, rail: &mut Rail, cause: Error) {
        self.outbox.pair.handle.halt();
        self.responder.take().into_iter().for_each(|pair| rail.destroy(pair, 0));
        self.owed.clear();
        self.stage = Stage::Halted(Instant::now(), cause);
    }
}
