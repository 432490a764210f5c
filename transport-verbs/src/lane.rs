//! One reliable connection with a peer: a QP for messages, *channels* for our reads, writes and atomics, and a *responder* for
//! each channel of the peer's.
//!
//! A device that refuses an access breaks the connection that carried it, at both ends. With QPs of their own, our
//! accesses take nothing else with them, and the two ends make those QPs anew. A direct peer's lane starts with one
//! channel each way, and a promoted peer's with none. Either gets further ones in the same manner.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use weftline_core::transport::LaneId;
use weftline_core::{Address, Error, ErrorKind, Result};

use crate::device::Device;
use crate::ibv::{AddressHandle, RcAttributes, Role};
use crate::outbox::{Outbox, Record, kind};
use crate::permits::Permit;
use crate::promotion::Retirement;
use crate::rail::{Owner, Qp, Rail};
use crate::rma::{self, Channel, Gauge, Jobs, Site};
use crate::settings::MAX_RMA_QPS;
use crate::setup::{ConnectParams, Name, Purpose, Seal};
use crate::sys::ibv_access_flags;

/// The number that a reply gives for a responder that could not be made.
const NO_RESPONDER: u32 = 0;
/// A peer that keeps to the protocol causes fewer of our own records to wait.
const MAX_CONTROLS: usize = 4 * MAX_RMA_QPS;

pub enum Stage {
    /// We have replied to a request, at this time. Its sender has proven nothing fresh yet.
    Replied(Instant),
    /// We dialled, and sent our introduction this many rounds ago.
    Introduced(u32),
    Open,
    /// Its QPs were halted at this time, and what they had received is still delivered.
    Halted(Instant, Error),
}

/// The QPs of a lane that is being set up.
pub struct LaneQps {
    messages: Qp,
    /// The first channel and the first responder.
    one_sided: Option<(Qp, Qp)>,
    permit: Permit,
}

impl LaneQps {
    pub fn new(rail: &mut Rail, device: &Device, purpose: Purpose) -> Result<Self> {
        let permit = rail.connections.take();
        let mut create = |role| rail.create_qp(device, role);
        let messages = create(Role::Messages)?;
        let one_sided = match purpose {
            Purpose::Direct => Some((create(Role::Initiator)?, create(Role::Responder)?)),
            _ => None,
        };
        Ok(Self { messages, one_sided, permit })
    }

    pub fn numbers(&self) -> [u32; 3] {
        let numbers = |(initiator, responder): &(Qp, Qp)| (initiator.handle.number, responder.handle.number);
        let (initiator, responder) = self.one_sided.as_ref().map(numbers).unwrap_or_default();
        [self.messages.handle.number, initiator, responder]
    }
}

pub struct Lane {
    pub outbox: Outbox,
    /// Its rail's position in the worker.
    pub rail: usize,
    /// Set while the protocol wants its events.
    pub id: Option<LaneId>,
    pub stage: Stage,
    /// The peer's proven address, if the lane has been open.
    pub address: Option<Address>,
    /// Whether anything has arrived since the last round.
    pub heard: bool,
    /// The rounds since anything has.
    pub idle_rounds: u32,
    pub is_direct: bool,
    pub retirement: Retirement,
    /// With `Promotion::Churn`, whether it has been left in use for one maintenance.
    pub has_had_a_turn: bool,
    /// Whether its first channel has been connected, and it has not stopped for its retirement.
    pub takes_pieces: bool,
    pub mark: u64,
    /// Whether it is in the port's list of lanes with something to post or to report.
    pub listed: bool,
    /// Whether its own records or its credits have found no room, so that it waits for a completion.
    pub is_blocked: bool,
    /// Our own records, which wait for room and go ahead of frames.
    pub control_queue: VecDeque<(u8, Vec<u8>)>,
    pub channels: Vec<Channel>,
    max_transfer: usize,
    /// The channel that had the last piece of a bulk job.
    last_channel: usize,
    responders: Vec<Option<Qp>>,
    pub gauge: Gauge,
    /// That of the slower of its two ports.
    pub bandwidth: u64,
    pub peer: Name,
    /// The peer's end.
    pub params: ConnectParams,
    /// The QPs that it was made with.
    pub own_qps: [u32; 3],
    pub seal: Seal,
    pub ah: Arc<AddressHandle>,
    pub attributes: RcAttributes,
    pub path: String,
    _permit: Permit,
}

/// The body of a request or a reply for a channel.
fn channel_record(channel: usize, qp: u32) -> Vec<u8> {
    [&[channel as u8][..], &qp.to_le_bytes()].concat()
}

impl Lane {
    /// Connects the message QP to the one that the peer's parameters name.
    pub fn new(
        (rail, device): (usize, &Device),
        qps: LaneQps,
        (params, seal): (ConnectParams, Seal),
        (ah, path): (Arc<AddressHandle>, String),
        stage: Stage,
    ) -> Result<Self> {
        let (own_qps, LaneQps { messages, one_sided, permit }) = (qps.numbers(), qps);
        let (initiator, responder) = one_sided.unzip();
        let attributes = device.attributes(params.mtu.into(), params.reads, params.token as u32);
        // A reply has proven the peer, as it covers our fresh token. A request may be a replay.
        let is_proven = matches!(stage, Stage::Introduced(_));
        let access = if is_proven { ibv_access_flags::IBV_ACCESS_REMOTE_WRITE } else { ibv_access_flags(0) };
        messages.handle.connect(&ah, params.qps[0], &attributes, access)?;
        let max_transfer = device.max_transfer.min(params.max_transfer as usize).max(1);
        Ok(Self {
            outbox: Outbox::new(messages),
            rail,
            id: None,
            stage,
            address: None,
            heard: true,
            idle_rounds: 0,
            is_direct: params.purpose == Purpose::Direct,
            retirement: Retirement::InUse,
            has_had_a_turn: false,
            takes_pieces: false,
            mark: 0,
            listed: false,
            is_blocked: false,
            control_queue: VecDeque::new(),
            channels: initiator.map(|qp| Channel::new(Some(qp), max_transfer, params.flush)).into_iter().collect(),
            max_transfer,
            last_channel: 0,
            responders: vec![responder],
            gauge: Gauge::default(),
            bandwidth: device.shared_bandwidth(params.bandwidth),
            peer: params.name,
            params,
            own_qps,
            seal,
            ah,
            attributes,
            path,
            _permit: permit,
        })
    }

    pub fn remote_rail(&self) -> usize {
        self.params.port_address.rail
    }

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open)
    }

    /// Whether it is open, and none of our own records waits for room.
    #[inline(always)]
    pub fn takes_frames(&self) -> bool {
        self.is_open() && self.control_queue.is_empty()
    }

    pub fn is_halted(&self) -> bool {
        matches!(self.stage, Stage::Halted(..))
    }

    /// Tells the rail that the lane's QPs belong to this slot.
    pub fn enlist(&self, rail: &mut Rail, slot: usize) {
        rail.owners.insert(self.outbox.qp.handle.number, Owner::Messages { slot });
        let channels = (0..).zip(&self.channels);
        rail.owners
            .extend(channels.filter_map(|(channel, own)| Some((own.qp_number()?, Owner::Channel { slot, channel }))));
        rail.owners.extend(self.responders.iter().flatten().map(|qp| (qp.handle.number, Owner::Responder { slot })));
    }

    /// Lets the peer, whose handshake has ended here, probe us and reach memory, and us do the same there.
    pub fn allow_access(&mut self) -> Result<()> {
        let [_, initiator, responder] = self.params.qps;
        if matches!(self.stage, Stage::Replied(_)) {
            self.outbox.qp.handle.set_access(ibv_access_flags::IBV_ACCESS_REMOTE_WRITE)?;
        }
        self.outbox.may_write = true;
        if let (Some(qp), Some(channel)) = (&self.responders[0], self.channels.first_mut()) {
            qp.handle.connect(&self.ah, initiator, &self.attributes, self.attributes.every_access())?;
            channel.connect(&self.ah, responder, &self.attributes)?;
            self.takes_pieces = true;
        }
        Ok(())
    }

    /// Notes a packet of the peer's by its first record. Returns whether a packet of credits is due.
    #[inline(always)]
    pub fn note_packet(&mut self, first: &Record<'_>) -> bool {
        self.heard = true;
        self.outbox.credits.deposit(first.credits);
        first.kind != kind::CREDITS && self.outbox.credits.note_packet()
    }

    /// Stops the lane, whose channels have been emptied.
    pub fn halt(&mut self, rail: &mut Rail, cause: Error) {
        self.outbox.qp.handle.halt();
        for qp in self.responders.drain(..).flatten() {
            rail.destroy(qp, 0);
        }
        self.control_queue.clear();
        self.stage = Stage::Halted(Instant::now(), cause);
    }
}

/// The transport's own records.
impl Lane {
    /// Queues our answer to a record of the peer's.
    pub fn answer(&mut self, kind: u8, bytes: Vec<u8>) -> Result<()> {
        if self.control_queue.len() >= MAX_CONTROLS {
            return Err(Error::new(ErrorKind::Protocol, "it goes on asking, and takes no answer"));
        }
        self.control_queue.push_back((kind, bytes));
        Ok(())
    }

    /// Whether records or credits of ours have to leave.
    #[inline]
    pub fn has_controls(&self) -> bool {
        !self.control_queue.is_empty() || self.outbox.credits.are_due()
    }

    /// Sends our own records and the credits that are due, as far as there is room.
    #[cold]
    pub fn send_controls(&mut self, rail: &mut Rail) {
        if self.control_queue.is_empty() && self.outbox.credits.are_due() {
            self.outbox.credits.adapt(&mut rail.windows, rail.inbox.capacity());
            rail.keep_promises();
        }
        while let Some((kind, bytes)) = self.control_queue.front()
            && let Some(room) = self.outbox.reserve(rail, bytes.len())
        {
            room.copy_from_slice(bytes);
            self.outbox.commit(*kind, bytes.len());
            self.control_queue.pop_front();
        }
        self.outbox.post_out_of_line(rail);
        if self.outbox.credits.are_due() {
            self.outbox.send_credits(rail);
        }
        self.is_blocked = self.has_controls();
    }
}

/// Channels.
impl Lane {
    /// Packets of the QP before may still be on their way, so each new one starts at another number.
    fn attributes_for(&self, initiator: u32) -> RcAttributes {
        RcAttributes {
            sequence: (self.params.token as u32).wrapping_add(initiator.wrapping_mul(0x9e_3779)),
            ..self.attributes
        }
    }

    /// Makes a QP for a channel that has none, and asks the peer for its responder. The caller enlists the lane again.
    pub fn request_channel(&mut self, rail: &mut Rail, device: &Device, channel: usize) -> Result<()> {
        let qp = rail.create_qp(device, Role::Initiator)?;
        self.control_queue.push_back((kind::CHANNEL_REQUEST, channel_record(channel, qp.handle.number)));
        self.channels[channel].renew(qp);
        Ok(())
    }

    /// Asks for channels until the lane in `slot` has `count`. It does without one that cannot be made.
    #[cold]
    pub fn add_channels(&mut self, count: usize, (rail, device): (&mut Rail, &Device), slot: usize) {
        for channel in self.channels.len()..count {
            self.channels.push(Channel::new(None, self.max_transfer, self.params.flush));
            _ = self.request_channel(rail, device, channel);
        }
        self.enlist(rail, slot);
        self.send_controls(rail);
    }

    /// Whether no channel has a piece in flight, or waits for its responder.
    pub fn are_channels_idle(&self) -> bool {
        self.channels.iter().all(Channel::is_idle)
    }

    /// The caller enlists the lane again.
    pub fn on_channel_request(
        &mut self,
        rail: &mut Rail,
        device: &Device,
        channel: usize,
        initiator: u32,
    ) -> Result<()> {
        self.responders.resize_with(self.responders.len().max(channel + 1), || None);
        // The jobs that wait for a lane's first channel to be renewed have no other way.
        let is_dispensable = channel > 0 || self.responders[channel].is_none();
        if let Some(old) = self.responders[channel].take() {
            rail.destroy(old, 0);
        }
        let qp = match rail.create_qp(device, Role::Responder) {
            Err(_) if is_dispensable => return self.answer(kind::CHANNEL_REPLY, channel_record(channel, NO_RESPONDER)),
            made => made?,
        };
        let (attributes, number) = (self.attributes_for(initiator), qp.handle.number);
        qp.handle.connect(&self.ah, initiator, &attributes, attributes.every_access())?;
        self.responders[channel] = Some(qp);
        self.answer(kind::CHANNEL_REPLY, channel_record(channel, number))
    }

    pub fn on_channel_reply(&mut self, rail: &mut Rail, channel: usize, responder: u32) -> Result<()> {
        let waiting = self.channels.get(channel).filter(|waiting| !waiting.is_ready()).and_then(Channel::qp_number);
        match waiting.map(|initiator| self.attributes_for(initiator)) {
            Some(attributes) if responder != NO_RESPONDER => {
                self.takes_pieces |= channel == 0;
                self.channels[channel].connect(&self.ah, responder, &attributes)
            }
            Some(_) if channel > 0 || !self.takes_pieces => {
                self.channels[channel].dismantle(rail);
                Ok(())
            }
            _ => Err(Error::new(ErrorKind::Protocol, "it sent a responder that no channel waits for")),
        }
    }

    /// Posts and rings the peer's waiting pieces: all that fit on a lone channel, and otherwise one. Returns whether
    /// there was any.
    pub fn post_pieces(&mut self, jobs: &mut Jobs, site: &mut Site<'_>) -> bool {
        let is_spread = site.channels > 1 && jobs.first_for(self.peer).is_some_and(|job| jobs[job].state.is_bulk());
        let most = if site.shares.is_none() { usize::MAX } else { 1 };
        for _ in 0..if is_spread { self.channels.len() } else { 1 } {
            if is_spread {
                self.last_channel = (self.last_channel + 1) % self.channels.len();
            }
            let channel = &mut self.channels[if is_spread { self.last_channel } else { 0 }];
            let post =
                |_: &usize| jobs.first_for(self.peer).is_some_and(|job| rma::post_piece(jobs, job, channel, site));
            if (0..most).take_while(post).count() > 0 {
                self.outbox.refusal = channel.ring(site.rail).err().or(self.outbox.refusal.take());
                return true;
            }
        }
        false
    }

    /// Posts the reads that end the channels' writes.
    pub fn flush_channels(&mut self, rail: &mut Rail) {
        for channel in &mut self.channels {
            if channel.flush(rail) {
                self.outbox.refusal = channel.ring(rail).err().or(self.outbox.refusal.take());
            }
        }
    }

    pub fn has_unflushed_writes(&self) -> bool {
        self.channels.iter().any(Channel::is_unflushed)
    }
}
