//! One connection with a peer: a queue pair for messages, and one each way for reads, writes and atomics.
//!
//! A device that refuses an access breaks the connection that carried it, at both ends. With a QP of their own,
//! our accesses take nothing else with them, and the two ends make that QP anew.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use weftline_core::transport::LaneId;
use weftline_core::{Error, Result};

use crate::device::Device;
use crate::ibv::{AddressHandle, RcAttributes, Role};
use crate::outbox::{Outbox, kind};
use crate::rail::{Qp, Rail};
use crate::setup::{ConnectParams, Name, Seal};
use crate::transfer::Channel;

pub enum Stage {
    /// We have replied to a request, at this time. The caller has proven nothing fresh yet.
    Replied(Instant),
    /// We dialled, and have sent our introduction.
    Introduced,
    Open,
    /// Its QPs were halted at this time, and what they had received is still delivered.
    Halted(Instant, Error),
}

/// The three QPs of a lane that is being set up.
pub struct LaneQps([Qp; 3]);

impl LaneQps {
    const ROLES: [Role; 3] = [Role::Messages, Role::Initiator, Role::Responder];

    pub fn new(rail: &mut Rail, device: &Device) -> Result<Self> {
        let [messages, initiator, responder] = Self::ROLES.map(|role| rail.create_qp(device, role));
        Ok(Self([messages?, initiator?, responder?]))
    }

    pub fn numbers(&self) -> [u32; 3] {
        self.0.each_ref().map(|qp| qp.handle.number)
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
    pub mark: u64,
    /// Whether it is in the port's list of lanes with something to post or to report.
    pub listed: bool,
    /// Our own records, which wait for room and go ahead of frames.
    pub control_queue: VecDeque<(u8, Vec<u8>)>,
    pub channel: Channel,
    responder: Option<Qp>,
    pub peer: Name,
    pub params: ConnectParams,
    pub seal: Seal,
    pub ah: Arc<AddressHandle>,
    pub attributes: RcAttributes,
    pub path: String,
}

impl Lane {
    /// Connects the message QP to the one that the peer's parameters name.
    pub fn new(
        (rail, device): (usize, &Device),
        LaneQps([messages, initiator, responder]): LaneQps,
        (peer, params, seal): (Name, ConnectParams, Seal),
        (ah, path): (Arc<AddressHandle>, String),
        stage: Stage,
    ) -> Result<Self> {
        let attributes = device.attributes(params.mtu.into(), params.reads, params.token as u32);
        messages.handle.connect(&ah, params.qps[0], &attributes)?;
        Ok(Self {
            outbox: Outbox::new(messages),
            rail,
            id: None,
            stage,
            was_open: false,
            heard: true,
            mark: 0,
            listed: false,
            control_queue: VecDeque::new(),
            channel: Channel::new(
                initiator,
                device.max_transfer.min(params.max_transfer as usize).max(1),
                params.flush,
            ),
            responder: Some(responder),
            peer,
            params,
            seal,
            ah,
            attributes,
            path,
        })
    }

    fn qps(&self) -> impl Iterator<Item = (&Qp, Role)> {
        let qps = [Some(&self.outbox.qp), self.channel.qp.as_ref(), self.responder.as_ref()];
        qps.into_iter().zip(LaneQps::ROLES).filter_map(|(qp, role)| Some((qp?, role)))
    }

    /// Of a lane that has all three QPs.
    pub fn numbers(&self) -> [u32; 3] {
        let mut numbers = self.qps().map(|(qp, _)| qp.handle.number);
        std::array::from_fn(|_| numbers.next().unwrap_or(0))
    }

    pub fn enlist(&self, rail: &mut Rail, slot: usize) {
        rail.owners.extend(self.qps().map(|(qp, role)| (qp.handle.number, (slot, role))));
    }

    /// Lets the peer, which is proven now, reach memory, and us reach its.
    pub fn connect_accesses(&mut self) -> Result<()> {
        let [_, initiator, responder] = self.params.qps;
        self.responder.iter().try_for_each(|qp| qp.handle.connect(&self.ah, initiator, &self.attributes))?;
        self.channel.connect(&self.ah, responder, &self.attributes)
    }

    /// Packets of the QP before may still be on their way, so each new one starts at another number.
    fn attributes_for(&self, initiator: u32) -> RcAttributes {
        RcAttributes {
            sequence: (self.params.token as u32).wrapping_add(initiator.wrapping_mul(0x9e_3779)),
            ..self.attributes
        }
    }

    /// Makes a new QP for our accesses, whose old one is destroyed, and asks the peer for its half.
    pub fn ask_for_repair(&mut self, rail: &mut Rail, device: &Device) -> Result<()> {
        let qp = self.channel.qp.insert(rail.create_qp(device, Role::Initiator)?);
        self.control_queue.push_back((kind::REPAIR, qp.handle.number.to_le_bytes().into()));
        Ok(())
    }

    pub fn on_repair(&mut self, rail: &mut Rail, device: &Device, initiator: u32) -> Result<()> {
        self.responder.take().into_iter().for_each(|old| rail.destroy(old, 0));
        let attributes = self.attributes_for(initiator);
        let qp = self.responder.insert(rail.create_qp(device, Role::Responder)?);
        self.control_queue.push_back((kind::REPAIRED, qp.handle.number.to_le_bytes().into()));
        qp.handle.connect(&self.ah, initiator, &attributes)
    }

    pub fn on_repaired(&mut self, responder: u32) -> Result<()> {
        let attributes = self.attributes_for(self.channel.qp.as_ref().map_or(0, |qp| qp.handle.number));
        self.channel.connect(&self.ah, responder, &attributes)
    }

    /// Sends our own records. Returns whether none is left.
    #[cold]
    pub fn send_controls(&mut self, rail: &mut Rail) -> bool {
        while let Some((kind, bytes)) = self.control_queue.front()
            && let Some(room) = self.outbox.reserve(rail, bytes.len())
        {
            room.copy_from_slice(bytes);
            self.outbox.commit(*kind, bytes.len());
            self.control_queue.pop_front();
        }
        self.outbox.post(rail);
        self.control_queue.is_empty()
    }

    pub fn is_halted(&self) -> bool {
        matches!(self.stage, Stage::Halted(..))
    }

    /// Stops the lane, whose channel has been emptied.
    pub fn halt(&mut self, rail: &mut Rail, cause: Error) {
        self.outbox.qp.handle.halt();
        self.responder.take().into_iter().for_each(|qp| rail.destroy(qp, 0));
        self.control_queue.clear();
        self.stage = Stage::Halted(Instant::now(), cause);
    }
}
