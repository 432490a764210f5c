//! What the dialling side does with the datagrams of the peer that it dials: answers, and requests that cross its own.

use std::time::{Duration, Instant};

use weftline_core::dialer::Retry;
use weftline_core::handshake::{WIRE_VERSION, other_release};
use weftline_core::{Error, ErrorKind, Result, WorkerId};

use super::dial::{Attempt, Dial, Offer, has_rival, request_on};
use super::packet::{Subject, Unchecked};
use super::{ConnectParams, Purpose, Seal};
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
        // The peer holds a lane for a reply, until it hears that no lane will come of it.
        if answer.subject == Subject::Reply
            && self.lanes.to(peer.bits()).all(|(_, lane)| lane.params.token != token)
            && self.datagrams.with_tag(seal.tag(&answer.params)).is_none()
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
            if let Some(request) = request_on(dial, path).filter(|request| request.offer.is_none()) {
                request.has_pong = true;
                dial.wake_at(Instant::now());
            }
            return Ok(());
        }
        if answer.subject == Subject::Reject {
            let message = "the peer has no room for it, or could not make its queue pairs; check its adapter's max_qp, \
                           and its `ulimit -l`";
            return Err(Error::new(ErrorKind::Unreachable, message));
        }
        let (pairing, purpose) = (dial.paths()[path].route, answer.params.purpose);
        if (dial.target.purpose, purpose) == (Purpose::Direct, Purpose::Datagrams) {
            dial.target.purpose = purpose;
        }
        let has_datagram_lane = self.datagrams.open_to(answer.params.name).is_some();
        let is_spare = has_rival(dial, path) || (purpose == Purpose::Datagrams && has_datagram_lane);
        let request = request_on(dial, path).filter(|_| !is_spare);
        let Some((offer, asked, ah)) =
            request.and_then(|request| Some((request.offer.take()?, request.params.purpose, request.ah.clone())))
        else {
            dial.postpone(path, Instant::now() + DEFERENCE);
            return Ok(());
        };
        let slot = match offer {
            _ if purpose == Purpose::Datagrams => {
                self.introduce_by_datagrams((pairing.rail, &pairing.origin, ah), (answer.params, seal))
            }
            Offer::Connection(qps) if purpose == asked => {
                let route = (ah, self.path(pairing.rail, &pairing.origin, &pairing.port_address));
                let home = (pairing.rail, &*self.ports[pairing.rail].device);
                let slot = self.add_lane(Lane::new(home, *qps, (answer.params, seal), route, Stage::Introduced(0))?);
                self.send_proof(slot, kind::INTRODUCTION);
                slot
            }
            _ => return Err(Error::new(ErrorKind::Protocol, "it replied with a kind of lane that was not asked for")),
        };
        dial.begin(path, Attempt::Introduced(slot));
        Ok(())
    }

    /// Settles a request that may cross ours. Returns whether to reply to it.
    ///
    /// Requests for connections cross only between the same two ports. One for a datagram lane crosses any other.
    pub(super) fn yields_to(&mut self, rail: usize, theirs: &ConnectParams) -> bool {
        let (leads, now) = (self.name < theirs.name, Instant::now());
        let settle = |dial: &mut Dial| {
            let crosses_any = theirs.purpose == Purpose::Datagrams || dial.target.purpose == Purpose::Datagrams;
            let crosses = |&path: &usize| {
                let route = dial.paths()[path].route;
                let has_same_ports = route.rail == rail && route.port_address.rail == theirs.port_address.rail;
                dial.paths()[path].is_live() && (crosses_any || has_same_ports)
            };
            let crossing: Vec<usize> = (0..dial.paths().len()).filter(crosses).collect();
            let is_ahead = |&path: &usize| match dial.paths()[path].attempt() {
                Some(Attempt::Requesting(ours)) => leads && ours.offer.is_some(),
                Some(Attempt::Introduced(_)) => true,
                None => false,
            };
            if crossing.iter().any(is_ahead) {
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
