//! Reaching a peer that cannot dial us, when we do not know that it wants to.
//!
//! An *offer* is a brief dial, which the peer accepts only if it is dialling us itself. A peer that declines calls
//! back, as briefly. A call-back that arrives shows that the peer's host can dial us, and no worker there gets another
//! offer. So where paths work both ways, a worker makes about one offer for each host, and keeps no connection.

use std::time::Instant;

use weftline_core::{Address, WorkerId};

use super::Linker;
use super::attempt::Purpose;
use crate::WIRE_ID;
use crate::advert::Advert;

/// The id of the network namespace of the worker at `address`, if it is known.
fn host_of(address: &Address) -> Option<u32> {
    Advert::parse(address.hints(WIRE_ID)).map(|advert| advert.id).filter(|&id| id != 0)
}

impl Linker {
    /// Returns whether an offer was needed, and has begun.
    pub fn offer(&mut self, peer: &Address, now: Instant) -> bool {
        let can_dial_us = |host| host == self.host.network.id || self.hosts_that_call.contains(&host);
        !host_of(peer).is_some_and(can_dial_us) && self.dial_briefly(peer, Purpose::Offer, now)
    }

    fn dial_briefly(&mut self, peer: &Address, purpose: Purpose, now: Instant) -> bool {
        if self.dialer.active(peer.id()).is_some() || !self.lanes(peer.id()).is_empty() {
            return false;
        }
        let plan = self.plan(peer);
        let has_paths = !plan.candidates.is_empty() && !plan.is_local();
        if has_paths {
            self.start_dial(peer, plan, purpose, now);
        }
        has_paths
    }

    /// Whether to accept a proven caller that has this purpose.
    pub(super) fn wants_caller(&mut self, peer: &Address, purpose: Purpose, now: Instant) -> bool {
        if purpose == Purpose::Connect || self.awaited.contains(&peer.id()) || !self.lanes(peer.id()).is_empty() {
            return true;
        }
        if purpose == Purpose::CallBack {
            self.hosts_that_call.extend(host_of(peer));
        } else if let Ok(name) = Address::from_name(&peer.to_name()) {
            // The other workers here may know no more of the peer than its 64-byte name.
            self.dial_briefly(&name, Purpose::CallBack, now);
        }
        false
    }

    /// Ends the paths of an offer that have yet to start, since the peer has answered on another.
    pub(super) fn offer_declined(&mut self, peer: WorkerId) {
        self.dialer.update(peer, |dial| {
            for index in 0..dial.paths().len() {
                if dial.target.purpose != Purpose::Connect && dial.paths()[index].attempt().is_none() {
                    dial.finish(index);
                }
            }
        });
    }
}
