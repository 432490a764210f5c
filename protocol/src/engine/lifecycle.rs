//! A peer's life: idle, connecting, open, parting, ended, and perhaps connecting again.
//!
//! In a parting each side says goodbye and reads on until the other's, so that no completed send is lost.
//! Operations that need the peer's help end as soon as the parting begins. A second goodbye says that the
//! other's has been heard, and only after that one may a side close its lanes and call again.

use std::time::Instant;

use weftline_core::report::{PathReport, PathState};
use weftline_core::{Error, ErrorKind};

use super::peer::Express;
use super::receive::is_absence;
use super::{Action, Engine, Phase, Ports, State, credit};
use crate::loopback::Loopback;
use crate::wire::Frame;
use crate::{PeerEvent, PeerId};

/// An error lists this many paths, those that were tried first.
const PATHS_IN_ERROR: usize = 24;

impl Engine {
    #[inline]
    pub(super) fn is_open(&self, id: PeerId) -> bool {
        self.peers.get(id.index as usize).is_some_and(|peer| peer.id == id && peer.phase == Phase::Open)
    }

    /// Connects to a peer on its first use.
    #[inline]
    pub(super) fn use_peer(&mut self, index: u32) {
        if self.peers[index as usize].phase == Phase::Idle {
            self.start_dialling(index);
        }
    }

    /// Starts with the first port. What any port says of an earlier call no longer counts.
    #[cold]
    pub(super) fn start_dialling(&mut self, index: u32) {
        self.peers[index as usize].phase = Phase::Connecting(None);
        self.actions.push_back(Action::Dial { peer: index, port: 0 });
    }

    /// Connects, or connects again. During a parting, that waits for its end.
    pub fn connect(&mut self, index: u32) {
        let peer = &mut self.peers[index as usize];
        peer.error = None;
        if peer.phase == Phase::Ended {
            peer.phase = Phase::Idle;
        }
        self.use_peer(index);
    }

    pub(super) fn dial(&mut self, ports: &mut Ports, index: u32, from: usize) {
        let Phase::Connecting(trying) = self.peers[index as usize].phase else { return };
        // The dialling may have started afresh since the port before this one gave up.
        if from > 0 && trying != Some(from - 1) {
            return;
        }
        self.close_refused_lanes(ports, self.peers[index as usize].address.id());
        let peer = &self.peers[index as usize];
        let next = if peer.address.id() == self.address.id() {
            ports.resize_with(self.transports.len() + 1, || Box::new(Loopback::default()));
            Some(self.transports.len())
        } else {
            (from..self.transports.len()).find(|&port| self.is_offered_by(index, self.transports[port]))
        };
        if let Some(port) = next {
            ports[port].connect(&peer.address, self.now());
            self.peers[index as usize].phase = Phase::Connecting(Some(port));
            return;
        }
        let mut paths = self.unused_paths(ports, index);
        paths.sort_by_key(|path| path.state == PathState::Rejected);
        let mut message = format!("cannot reach {peer}:");
        message.extend(paths.iter().take(PATHS_IN_ERROR).map(|path| format!("\n  {path}")));
        if paths.len() > PATHS_IN_ERROR {
            message +=
                &format!("\n  and {} more paths, which the endpoint's report lists", paths.len() - PATHS_IN_ERROR);
        }
        let exhausted = paths.iter().any(|path| path.state == PathState::Exhausted);
        self.end(index, Error::new(if exhausted { ErrorKind::Refused } else { ErrorKind::Unreachable }, message));
    }

    pub(super) fn is_offered_by(&self, index: u32, transport: usize) -> bool {
        self.peers[index as usize].address.hints(self.context.0.transports[transport].wire_id).next().is_some()
    }

    /// Every path to the peer that is not a lane, with the reason.
    pub fn unused_paths(&self, ports: &Ports, index: u32) -> Vec<PathReport> {
        let peer = &self.peers[index as usize];
        let is_back = |lost: &PathReport| peer.connection.lanes.iter().any(|&at| self.lanes[at].info.path == lost.path);
        let mut paths: Vec<_> = peer.lost_paths.iter().filter(|lost| !is_back(lost)).cloned().collect();
        for (at, transport) in self.context.0.transports.iter().enumerate() {
            let port = self.transports.iter().position(|&opened| opened == at);
            let found = port.map(|port| ports[port].paths(&peer.address)).unwrap_or_default();
            let in_use = |port| peer.connection.lanes.iter().any(|&lane| self.lanes[lane].port == port);
            let reason = match (port, &transport.domain, peer.connection.primary) {
                (None, Err(why), _) => Some(why.clone()),
                (None, Ok(_), _) => Some("this worker could not open it".into()),
                _ if !self.is_offered_by(index, at) => Some("the peer's address does not offer it".into()),
                (Some(port), _, Some(lane)) if found.is_empty() && !in_use(port) => {
                    Some(format!("not tried, as {} connected first", self.transport_name(self.lanes[lane].port)))
                }
                _ => None,
            };
            paths.extend(reason.map(|reason| PathReport::new(transport.name, "", PathState::Rejected, reason)));
            let was_lane = |path: &PathReport| {
                peer.lost_paths.iter().any(|lost| (lost.transport, &lost.path) == (path.transport, &path.path))
            };
            paths.extend(found.into_iter().filter(|path| !was_lane(path)));
        }
        paths
    }

    /// Closes the endpoint from this side, without waiting for unfinished operations.
    pub fn close(&mut self, index: u32) {
        let peer = &self.peers[index as usize];
        let error = Error::new(ErrorKind::Closed, format!("the endpoint to {peer} was closed"));
        match peer.phase {
            Phase::Open => self.begin_parting(index, error),
            Phase::Idle | Phase::Connecting(_) => self.end(index, error),
            Phase::Parting { .. } if peer.error.is_none() => {
                self.fail_operations(index, &error, |state| matches!(state, State::Queued | State::Posted));
                self.peers[index as usize].error = Some(error);
            }
            Phase::Parting { .. } | Phase::Ended => {}
        }
    }

    /// Ends the connection without a goodbye.
    pub fn abort_peer(&mut self, index: u32, error: Error) {
        self.peers[index as usize].error = Some(error.clone());
        self.end(index, error);
    }

    /// Cancels the receives that have not matched, closes every endpoint and takes no more peers.
    pub fn leave(&mut self) {
        self.leaving = true;
        for op in self.ops.indices() {
            self.cancel(op);
        }
        for index in 0..self.peers.len() as u32 {
            if self.peers[index as usize].phase != Phase::Idle {
                self.close(index);
            }
        }
    }

    pub(super) fn on_goodbye(&mut self, index: u32, leaving: bool) {
        let peer = &self.peers[index as usize];
        if peer.phase == Phase::Open {
            self.begin_parting(index, Error::new(ErrorKind::Closed, format!("{peer} closed the connection")));
        }
        let peer = &mut self.peers[index as usize];
        if let Some(replay) = peer.connection.replay.as_mut().filter(|_| leaving) {
            replay.write_off_messages();
        }
        if let Phase::Parting { heard: heard @ ..2 } = &mut peer.phase {
            *heard += 1;
            peer.connection.controls.extend((*heard == 1).then_some(Frame::Goodbye { leaving: self.leaving }));
            self.mark_dirty(index);
            self.watch(index);
        }
    }

    fn begin_parting(&mut self, index: u32, error: Error) {
        // A send whose bytes are all in a lone lane may have arrived already; its flush will tell.
        let lone = self.peers[index as usize].connection.replay.is_none();
        for op in self.ops.indices() {
            let send = &mut self.ops[op];
            if lone && send.peer == index && send.state == State::Streaming && send.transfer().unsent.is_empty() {
                let id = self.ops.id(op);
                self.finish_with_last_chunk(index, id);
            }
        }
        self.fail_operations(index, &error, |state| state != State::Staged);
        self.acknowledge_soon(index);
        self.tell(index, Frame::Goodbye { leaving: self.leaving });
        let peer = &mut self.peers[index as usize];
        (peer.phase, peer.error, peer.connection.express) =
            (Phase::Parting { heard: 0 }, Some(error), Express::default());
        peer.connection.streams.clear();
        peer.connection.serving.clear();
        let event = PeerEvent::Closed(peer.id);
        self.announce(event);
        self.watch(index);
    }

    /// Turns a streaming send into a staged one, which waits for the flush of its last chunk alone.
    fn finish_with_last_chunk(&mut self, index: u32, id: super::OpId) {
        let Some(primary) = self.peers[index as usize].connection.primary else { return };
        let waiters = &mut self.lanes[primary].waiters;
        let last = waiters.iter().rev().find(|waiter| waiter.op == id).map(|waiter| waiter.mark);
        waiters.retain(|waiter| waiter.op != id || Some(waiter.mark) == last);
        self.ops[id.index].state = State::Staged;
    }

    /// Whether all that was sent to the peer would survive this process.
    pub fn is_settled(&self, ports: &mut Ports, index: u32) -> bool {
        let connection = &self.peers[index as usize].connection;
        let unsent = !connection.controls.is_empty() || connection.replay.as_ref().is_some_and(|r| r.has_unsent());
        match connection.primary.map(|lane| &self.lanes[lane]) {
            Some(lane) => !unsent && ports[lane.port].is_settled(lane.slot),
            // A search is on, or there is nothing to wait for.
            None => connection.replay.is_none(),
        }
    }

    pub(super) fn check_ending(&mut self, ports: &mut Ports, index: u32, now: Instant) {
        let peer = &self.peers[index as usize];
        match (&peer.connection.doomed, peer.phase) {
            (Some((at, error)), _) if now >= *at => self.end(index, error.clone()),
            (None, Phase::Parting { heard: 2 }) if self.is_settled(ports, index) => self.part_for_good(index),
            (Some(_), _) | (None, Phase::Parting { heard: 2 }) => self.watch(index),
            _ => {}
        }
    }

    fn part_for_good(&mut self, index: u32) {
        let message = format!("the connection to {} was closed", self.peers[index as usize]);
        self.end(index, Error::new(ErrorKind::Closed, message));
    }

    /// Ends the connection, or the attempt at one, and every operation that waits on it.
    pub(super) fn end(&mut self, index: u32, cause: Error) {
        let peer = &self.peers[index as usize];
        let parted = matches!(peer.phase, Phase::Parting { .. });
        // After a `connect` during the parting, what was posted since belongs to the next connection.
        let again = parted && peer.error.is_none() && !self.leaving;
        // Finished sends may be lost with the path, which must not pass for a close in good order.
        let broken = cause.kind() == ErrorKind::PeerFailed
            && match peer.phase {
                Phase::Parting { heard: 0 } => !peer.connection.delivered,
                Phase::Parting { heard: 1 } => peer.connection.replay.as_ref().is_some_and(|kept| kept.holds_message()),
                _ => false,
            };
        let error = peer.error.clone().filter(|_| !broken).unwrap_or(cause);
        self.fail_operations(index, &error, |state| !(again && matches!(state, State::Queued | State::Posted)));
        let peer = &mut self.peers[index as usize];
        let mut connection = std::mem::take(&mut peer.connection);
        if peer.is_live() {
            (peer.epoch, peer.ended_epoch) = (self.roster.next_epoch(), peer.ended_epoch.max(connection.far_epoch));
            peer.stranded += connection.ledger.held() + connection.offers * credit::cost(0);
            if connection.far_epoch == 0 {
                // These may have joined it at the other end, and without its epoch nothing could tell.
                connection.lanes.append(&mut peer.applicants);
            }
        }
        peer.recalls = 0;
        peer.connections = peer.connections.wrapping_add(1);
        peer.phase = Phase::Ended;
        peer.error = Some(error.clone());
        let event = if error.kind() == ErrorKind::Closed {
            PeerEvent::Closed(peer.id)
        } else {
            PeerEvent::Failed(peer.id, error)
        };
        self.credit_pool += connection.ledger.borrowed();
        connection.lanes.into_iter().for_each(|lane| self.give_up_lane(lane));
        if !parted || broken {
            self.announce(event);
        }
        // A peer that has heard the parting out may be calling already.
        if !parted || connection.recovery.is_some() {
            self.actions.push_back(Action::StopConnecting { peer: index, except: None });
        }
        if again {
            self.connect(index);
        } else {
            self.peers[index as usize].queue = Default::default();
        }
        self.greet_applicants(index);
    }

    fn fail_operations(&mut self, index: u32, error: &Error, chosen: impl Fn(State) -> bool) {
        for op in self.ops.indices() {
            let waits_on = self.ops[op].state == State::Posted && self.ops[op].patient && is_absence(error);
            if self.ops[op].peer == index && chosen(self.ops[op].state) && !waits_on {
                self.give_up(op, error.clone());
            }
        }
    }
}
