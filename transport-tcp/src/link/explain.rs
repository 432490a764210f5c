//! The account of the paths to a peer that are not in use.

use weftline_core::Address;
use weftline_core::dialer::State;
use weftline_core::report::{PathReport, PathState};

use super::Linker;
use crate::NAME;
use crate::plan::Candidate;

impl Linker {
    /// Says of each pair that is not a lane why it is not.
    pub fn paths(&self, peer: &Address) -> Vec<PathReport> {
        let Some(record) = self.records.get(&peer.id()) else { return Vec::new() };
        let plan = self.plan(peer);
        let dialled = self.dialer.get(peer.id()).map_or(&[][..], |dial| dial.paths());
        let explain = |candidate: &Candidate| {
            let path = candidate.to_string();
            let tried = dialled.iter().find(|path| path.route.candidate.has_same_ends(candidate));
            let last_error = tried.and_then(|path| path.last_error());
            let rival = record.lanes.iter().find(|lane| lane.0.conflicts(candidate.rail));
            let (state, reason) = match (tried.map(|path| &path.state), rival) {
                (_, Some(lane)) if lane.1 == path => return None,
                (Some(State::Failed(error)), _) => return Some(PathReport::failed(NAME, path, error)),
                (_, Some(lane)) => (PathState::Rejected, format!("one device is one rail, and {} is in use", lane.1)),
                (Some(&State::Connecting(key)), _) if self.acceptor.attempts[key].is_connected() => {
                    (PathState::Trying, "connected, and waiting for the peer to make progress".into())
                }
                (Some(State::Connecting(_) | State::Waiting(_)), _) if last_error.is_some() => {
                    (PathState::Trying, format!("{}; it is being tried again", last_error?))
                }
                (Some(State::Connecting(_)), _) => (PathState::Trying, "dialled, with no answer so far".into()),
                (Some(State::Waiting(_)), _) => (PathState::Trying, "waiting for its turn".into()),
                (_, None) if last_error.is_some() && record.lanes.is_empty() => {
                    return Some(PathReport::failed(NAME, path, last_error?));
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
