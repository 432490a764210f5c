//! All that a port owns, and the life of its lanes.
//!
//! A lane that fails or is closed is first halted. What its device had acknowledged may still be in the completion
//! queue, so it is reaped, and reported lost, only after that queue has been read to its end.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;
use weftline_core::poller::Poller;
use weftline_core::transport::Sink;
use weftline_core::{Address, Error, ErrorKind, Result, WorkerId};

use crate::lane::{Lane, Stage};
use crate::memory::Registrar;
use crate::port_address::PortAddress;
use crate::rail::Rail;
use crate::setup::Name;
use crate::setup::ah_cache::AhCache;
use crate::setup::beacon::{Beacon, PROBED};
use crate::setup::dial::{self, Dialer};
use crate::setup::ud_qp::UdQp;
use crate::transfer::Jobs;

/// A lane that has shown no life for this long is probed. Nothing else reveals a dead peer that we only wait for.
const KEEPALIVE: Duration = Duration::from_millis(250);
/// How long a device gets to finish with a halted QP.
const LAST_COMPLETIONS: Duration = Duration::from_millis(2);
/// How long a reply to a request is remembered. A caller that was busy for longer dials again.
const REPLY_LIFETIME: Duration = Duration::from_secs(20);
/// The sleep while something is awaited that no descriptor reports.
const NAP: Duration = Duration::from_millis(5);

/// Queue pairs come before the rails that they are made on, and so are dropped first.
pub struct State {
    /// A reaped lane keeps its slot until the protocol closes it.
    pub lanes: Slab<Option<Lane>>,
    /// Lanes with something to post or to report at the next poll.
    pub listed: Vec<usize>,
    pub jobs: Jobs,
    pub by_peer: HashMap<Name, Vec<usize>, foldhash::fast::FixedState>,
    halted: Vec<usize>,
    pub dialer: Dialer,
    pub ah_caches: HashMap<Name, AhCache>,
    pub unproven: usize,
    pub ud_qps: Vec<UdQp>,
    pub rails: Vec<Rail>,
    beacon: Beacon,
    next_round: Instant,
    pub transport: &'static str,
    pub name: Name,
    pub own: Option<Address>,
    pub port_addresses: Vec<PortAddress>,
    pub registrar: Arc<Registrar>,
}

impl State {
    pub fn new(transport: &'static str, name: Name, registrar: &Arc<Registrar>, poller: &Poller) -> Result<Self> {
        let mut state = Self {
            lanes: Slab::new(),
            listed: Vec::new(),
            jobs: Jobs::default(),
            by_peer: HashMap::default(),
            halted: Vec::new(),
            dialer: Dialer::new(dial::POLICY),
            ah_caches: HashMap::new(),
            unproven: 0,
            ud_qps: Vec::new(),
            rails: Vec::new(),
            beacon: Beacon::default(),
            next_round: Instant::now(),
            transport,
            name,
            own: None,
            port_addresses: Vec::new(),
            registrar: registrar.clone(),
        };
        state.add_rail(poller)?;
        // A worker that cannot afford every rail makes do with the best.
        while state.rails.len() < registrar.devices.len() && state.add_rail(poller).is_ok() {}
        state.beacon.listen_locally(name, poller);
        Ok(state)
    }

    fn add_rail(&mut self, poller: &Poller) -> Result<()> {
        let (index, device) = (self.rails.len(), &self.registrar.devices[self.rails.len()]);
        let mut rail = Rail::new(device)?;
        let ud_qp = UdQp::new(&mut rail, device)?;
        poller.add(rail.queues.descriptor(), index as u64, false)?;
        for location in device.origins.iter().map(|origin| origin.location) {
            let beacon =
                location.ip().filter(|_| device.tuning.beacon).map_or(0, |ip| self.beacon.listen_on(ip, poller));
            self.port_addresses.push(PortAddress { location, rail: index, queue_pair: ud_qp.number, beacon });
        }
        self.ud_qps.push(ud_qp);
        self.rails.push(rail);
        Ok(())
    }

    pub fn address(&self) -> &Address {
        self.own.as_ref().expect("a port is started before it is used")
    }

    pub fn lanes_to(&self, peer: Name) -> impl Iterator<Item = (usize, &Lane)> {
        self.by_peer.get(&peer).into_iter().flatten().filter_map(|&slot| Some((slot, self.lanes[slot].as_ref()?)))
    }

    pub fn open_lanes(&self, peer: Name) -> impl Iterator<Item = (usize, &Lane)> {
        self.lanes_to(peer).filter(|(_, lane)| matches!(lane.stage, Stage::Open))
    }

    pub fn add_lane(&mut self, lane: Lane) -> usize {
        let slot = self.lanes.vacant_key();
        lane.enlist(&mut self.rails[lane.rail], slot);
        self.by_peer.entry(lane.peer).or_default().push(slot);
        self.lanes.insert(Some(lane));
        self.list(slot);
        slot
    }

    /// Has the next poll look at the lane.
    #[inline]
    pub fn list(&mut self, slot: usize) {
        if let Some(lane) = &mut self.lanes[slot]
            && !std::mem::replace(&mut lane.listed, true)
        {
            self.listed.push(slot);
        }
    }

    /// Halts a lane, unless it has been halted for an earlier cause.
    #[cold]
    pub fn fail(&mut self, slot: usize, cause: Error) {
        let Some(lane) = self.lanes[slot].as_mut().filter(|lane| !lane.is_halted()) else { return };
        let (peer, rail, why) =
            (lane.peer, &mut self.rails[lane.rail], format!("{} {}: {cause}", self.transport, lane.path));
        self.jobs.broken(&mut lane.channel, rail, &why, true);
        lane.halt(rail, cause.clone());
        self.halted.push(slot);
        self.introduction_ended(peer, slot, Err(cause));
        let left: Vec<_> = self.open_lanes(peer).map(|(_, lane)| lane.params.port_address.rail).collect();
        self.jobs.strand(peer, |job| left.iter().any(|&rail| job.suits(rail)));
    }

    pub fn close(&mut self, slot: usize) {
        self.announce_close(slot);
        self.fail(slot, Error::new(ErrorKind::Closed, "the lane was closed"));
        match &mut self.lanes[slot] {
            Some(lane) => lane.id = None,
            None => drop(self.lanes.remove(slot)),
        }
    }

    fn reap(&mut self, slot: usize, sink: &mut dyn Sink) {
        let Some(lane) = self.lanes[slot].take() else { return };
        self.listed.retain(|&other| other != slot);
        let siblings = self.by_peer.entry(lane.peer).or_default();
        siblings.retain(|&other| other != slot);
        if siblings.is_empty() {
            self.by_peer.remove(&lane.peer);
            if lane.was_open {
                self.dialer.forget(WorkerId::from_bits(lane.peer));
            }
        }
        if matches!(&lane.stage, Stage::Halted(_, cause) if lane.id.is_some() && cause.kind() == ErrorKind::Unreachable)
        {
            self.ah_caches.entry(lane.peer).or_default().remember(&lane);
        }
        lane.outbox.destroy(&mut self.rails[lane.rail]);
        match (lane.id, lane.stage) {
            (Some(id), Stage::Halted(_, cause)) => sink.lost(id, cause),
            _ => drop(self.lanes.remove(slot)),
        }
    }

    pub fn maintain(&mut self, now: Instant, poller: &Poller, sink: &mut dyn Sink) -> bool {
        let ripe = |&mut slot: &mut usize| matches!(self.lanes[slot], Some(Lane { stage: Stage::Halted(since, _), .. }) if since + LAST_COMPLETIONS <= now);
        let dead: Vec<_> = self.halted.extract_if(.., ripe).collect();
        let probed = poller.ready().any(|key| key == PROBED);
        let mut moved = !dead.is_empty();
        // Replies are read before a dial times out, and requests before a probe tells their senders that we have run.
        if moved || probed || !self.dialer.is_idle() {
            moved |= self.drain(sink);
        }
        dead.into_iter().for_each(|slot| self.reap(slot, sink));
        if probed || self.beacon.is_paused() {
            self.beacon.answer(poller);
        }
        self.advance_dials(now, sink);
        self.rails.iter_mut().for_each(Rail::refill);
        if now >= self.next_round {
            self.next_round = now + KEEPALIVE;
            moved |= self.unproven > 0 && self.drain(sink);
            self.make_round(now);
        }
        moved
    }

    fn make_round(&mut self, now: Instant) {
        self.ud_qps.iter_mut().zip(&mut self.rails).for_each(|(ud_qp, rail)| ud_qp.restart_if_broken(rail));
        let mut failed = Vec::new();
        self.unproven = 0;
        for (slot, lane) in self.lanes.iter_mut().filter_map(|(slot, lane)| Some((slot, lane.as_mut()?))) {
            let rail = &mut self.rails[lane.rail];
            match lane.stage {
                Stage::Replied(at) if at + REPLY_LIFETIME < now => failed.push((slot, None)),
                Stage::Replied(_) => self.unproven += 1,
                Stage::Introduced | Stage::Open if std::mem::take(&mut lane.heard) => {
                    lane.outbox.ask_for_completion(rail)
                }
                Stage::Introduced | Stage::Open => lane.outbox.probe(rail),
                Stage::Halted(..) => {}
            }
            failed.extend(lane.outbox.refusal.take().map(|cause| (slot, Some(cause))));
        }
        for (slot, refusal) in failed {
            match refusal {
                Some(cause) => {
                    self.fail(slot, Error::new(ErrorKind::Unreachable, format!("cannot post a send: {cause}")))
                }
                None => self.close(slot),
            }
        }
    }

    pub fn arm(&mut self, now: Instant) -> Duration {
        let posting =
            self.listed.iter().filter_map(|&slot| self.lanes[slot].as_ref()).any(|lane| lane.control_queue.is_empty());
        if posting || !self.jobs.ended.is_empty() || !self.rails.iter_mut().all(Rail::arm) {
            return Duration::ZERO;
        }
        let starved = self.rails.iter_mut().any(Rail::was_starved) || self.jobs.are_starved();
        let chores = if starved || !self.halted.is_empty() {
            NAP
        } else if self.lanes.is_empty() && self.dialer.is_idle() && !self.beacon.is_paused() {
            Duration::MAX
        } else {
            self.next_round.saturating_duration_since(now)
        };
        self.dialer.next_timeout(now).min(chores)
    }
}

impl Drop for State {
    fn drop(&mut self) {
        for slot in self.lanes.iter().map(|(slot, _)| slot).collect::<Vec<_>>() {
            self.announce_close(slot);
            self.reap_sends();
        }
        let start = Instant::now();
        while !self.ud_qps.iter().all(UdQp::is_idle) && start.elapsed() < NAP {
            self.reap_sends();
        }
    }
}
