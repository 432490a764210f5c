//! The account of the paths to a peer that are not in use.

use weftline_core::Address;
use weftline_core::report::{PathReport, PathState};

use super::{Attempt, Linker};
use crate::NAME;
use crate::plan::Candidate;

impl Linker {
    /// Says of each pair that is not a lane why it is not.
    pub fn paths(&self, peer: &Address) -> Vec<PathReport> {
        let Some(record) = self.records.get(&peer.id()) else { return Vec::new() };
        let (plan, call) = (self.plan(peer), self.calls.get(&peer.id()));
        let explain = |candidate: &Candidate| {
            let path = candidate.to_string();
            let is_this =
                |attempt: &&Attempt| attempt.dialled.as_ref().is_some_and(|dialled| dialled.0.to_string() == path);
            let attempt = self.attempts.with(peer.id()).map(|(_, attempt)| attempt).find(is_this);
            let rival = record.lanes.iter().find(|lane| lane.0.conflicts(candidate.rail));
            let (state, reason) = match (attempt, record.failures.iter().find(|failure| failure.0 == path), rival) {
                (_, _, Some(lane)) if lane.1 == path => return None,
                (None, Some(failure), _) => return Some(PathReport::failed(NAME, path, &failure.1)),
                (_, _, Some(lane)) => {
                    (PathState::Rejected, format!("one device is one rail, and {} is in use", lane.1))
                }
                (Some(attempt), ..) if attempt.connected => {
                    (PathState::Trying, "connected, and waiting for the peer to make progress".into())
                }
                (Some(_), ..) => (PathState::Trying, "dialled, with no answer so far".into()),
                _ if call.is_some_and(|call| call.waiting.iter().any(|waiting| waiting.1 == *candidate)) => {
                    (PathState::Trying, "waiting for its turn".into())
                }
                _ if candidate.last_resort => (PathState::Rejected, "only a last resort".into()),
                _ => (PathState::Rejected, "not tried from this side, or no longer in use".into()),
            };
            Some(PathReport::new(NAME, path, state, reason))
        };
        let rejected = plan.rejected.iter().map(|(path, why)| PathReport::new(NAME, path, PathState::Rejected, why));
        plan.candidates.iter().filter_map(explain).chain(rejected).collect()
    }
}
