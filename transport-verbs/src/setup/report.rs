//! The paths to a peer that are not lanes, each with the reason.

use weftline_core::dialer::{Path, State as PathStage};
use weftline_core::report::{PathReport, PathState};
use weftline_core::{Address, ErrorKind};

use super::beacon::Sign;
use super::dial::Attempt;
use super::port_addresses_of;
use crate::port_address::Pairing;
use crate::state::State;

impl State {
    pub fn paths(&self, peer: &Address) -> Vec<PathReport> {
        let missing = self.missing_rails.iter();
        let mut paths: Vec<_> = missing.map(|(name, error)| PathReport::failed(self.transport, name, error)).collect();
        paths.extend(self.why_no_connection(peer));
        let Some(dial) = self.dialer.get(peer.id()) else { return paths };
        if dial.paths().is_empty() {
            let theirs: Vec<_> = port_addresses_of(peer).iter().map(|remote| remote.location.to_string()).collect();
            let why =
                format!("no port here has an address of the same kind as the peer's, which are: {}", theirs.join(", "));
            paths.push(PathReport::new(self.transport, "", PathState::Rejected, why));
        }
        paths.extend(dial.paths().iter().filter_map(|path| self.describe(path)));
        paths
    }

    fn describe(&self, path: &Path<Pairing, Attempt>) -> Option<PathReport> {
        let (state, reason) = match &path.state {
            PathStage::Finished => return None,
            PathStage::Waiting(_) => {
                (PathState::Trying, path.last_error().map_or("waiting for its turn".into(), |why| why.to_string()))
            }
            PathStage::Connecting(Attempt::Requesting(request)) if request.sign() != Sign::Busy => {
                (PathState::Trying, "waiting for an answer".into())
            }
            PathStage::Connecting(_) => (PathState::Trying, "waiting for the peer to make progress".into()),
            PathStage::Failed(why) if why.kind() == ErrorKind::Cancelled => (PathState::Rejected, why.to_string()),
            PathStage::Failed(why) => (PathState::Failed, why.to_string()),
        };
        let Pairing { rail, origin, port_address, .. } = &path.route;
        Some(PathReport::new(self.transport, self.path(*rail, origin, port_address), state, reason))
    }
}
