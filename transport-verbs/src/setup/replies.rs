//! What a caller does with the datagrams of the peer that it dials: answers, and requests that cross its own.

use std::time::{Duration, Instant};

use weftline_core::dialer::Retry;
use weftline_core::handshake::{WIRE_VERSION, other_release};
use weftline_core::{Error, ErrorKind, Result, WorkerId};

use super::dial::{Attempt, Dial, has_rival, request_on};
use super::packet::{Subject, Unchecked};
use super::{ConnectParams, Seal};
use crate::lane::{Lane, Stage};
use crate::outbox::kind;
use crate::state::State;

/// How long a path is left to another that has a port of its, or to a request of the peer's that crosses ours.
const DEFERENCE: Duration = Duration::from_secs(1);

impl State {
    pub(super) fn on_answer(&mut self, rail: usize, answer: &Unchecked<'_>) {
        let (peer, token, now) = (WorkerId::from_bits(answer.params.name), answer.params.token, Instant::now());
        let seal = self.dialer.get(peer).map(|dial| Seal::of(dial.target.address.secret()));
        let Some(seal) = seal.filter(|&seal| answer.is_sealed_with(seal)) else { return };
        if let Some(mut dial) = self.dialer.take(peer) {
            let is_answered =
                |attempt: &Attempt| matches!(attempt, Attempt::Requesting(request) if request.params.token == token);
            if let Some(path) = dial.find(is_answered)
                && let Err(error) = self.follow_answer(&mut dial, path, answer, seal)
            {
                dial.fail(path, error, Retry::Never, now);
            }
            self.dialer.put(peer, dial);
        }
        // The peer holds three QPs for a reply, until it hears that no lane will come of it.
        if answer.subject == Subject::Reply
            && self.lanes.to(peer.bits()).all(|(_, lane)| lane.params.token != token)
            && let Some((_, ours, ah)) = self.way_back(rail, &answer.params)
        {
            self.send_datagram(rail, &ah, &seal.datagram(Subject::Close, &ours), &answer.params.port_address);
        }
    }

    /// After a reply, makes the path's lane and sends our introduction on it.
    fn follow_answer(&mut self, dial: &mut Dial, path: usize, answer: &Unchecked<'_>, seal: Seal) -> Result<()> {
        if answer.version() != WIRE_VERSION {
            return Err(other_release(answer.version()));
        }
        if answer.subject == Subject::Pong {
            if let Some(request) = request_on(dial, path).filter(|request| request.qps.is_none()) {
                request.has_pong = true;
                dial.wake_at(Instant::now());
            }
            return Ok(());
        }
        if answer.subject == Subject::Reject {
            let message = "the peer could not make its queue pairs; check its adapter's max_qp, and its `ulimit -l`";
            return Err(Error::new(ErrorKind::Unreachable, message));
        }
        let (pairing, is_spare) = (dial.paths()[path].route, has_rival(dial, path));
        let request = request_on(dial, path).filter(|_| !is_spare);
        let Some((qps, ah)) = request.and_then(|request| Some((request.qps.take()?, request.ah.clone()))) else {
            dial.postpone(path, Instant::now() + DEFERENCE);
            return Ok(());
        };
        let route = (ah, self.path(pairing.rail, &pairing.origin, &pairing.port_address));
        let home = (pairing.rail, &*self.ports[pairing.rail].device);
        let slot = self.add_lane(Lane::new(home, qps, (answer.params, seal), route, Stage::Introduced(0))?);
        self.send_proof(slot, kind::INTRODUCTION);
        dial.begin(path, Attempt::Introduced(slot));
        Ok(())
    }

    /// Settles a request that may cross ours between the same two ports. Returns whether to reply to it.
    pub(super) fn yields_to(&mut self, rail: usize, theirs: &ConnectParams) -> bool {
        let (leads, now) = (self.name < theirs.name, Instant::now());
        let settle = |dial: &mut Dial| {
            let crosses = |&path: &usize| {
                let route = dial.paths()[path].route;
                dial.paths()[path].is_live()
                    && route.rail == rail
                    && route.port_address.rail == theirs.port_address.rail
            };
            let crossing: Vec<usize> = (0..dial.paths().len()).filter(crosses).collect();
            if leads && crossing.iter().any(|&path| request_on(dial, path).is_some_and(|ours| ours.qps.is_some())) {
                return false;
            }
            for path in crossing {
                dial.postpone(path, now + DEFERENCE);
            }
            true
        };
        let yields = self.dialer.update(WorkerId::from_bits(theirs.name), settle).unwrap_or(true);
        if !yields {
            // Our request may be on a dead path, and this one has just been shown to work.
            self.add_paths(theirs.name, &[theirs.port_address], now);
        }
        yields
    }
}
