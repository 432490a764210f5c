//! Telling a busy peer from an absent host, when a call gets no answer.
//!
//! Only the peer's program can answer a call, and DAT does not say whether it has arrived. But a call to a port
//! with no listener is refused by the host itself. Workers listen on even ports alone, so an unanswered call is
//! followed by a *knock* on the odd port beside it. The call waits for as long as knocks are answered.

use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use super::{Change, Ending, Exchange, Id, Owner, State};

/// A peer that makes progress has answered by then.
const FIRST_KNOCK: Duration = Duration::from_secs(1);
/// A knock gets this long whatever the setting, as the providers take over four seconds to repeat a lost packet.
const LEAST_PATIENCE: Duration = Duration::from_secs(6);

/// What is known about the host of an unanswered call.
pub struct Vigil {
    service: SocketAddrV4,
    next_knock: Instant,
    /// When the knock that is unanswered began.
    knocking: Option<Instant>,
    answered: bool,
}

impl Vigil {
    pub fn new(service: SocketAddrV4) -> Self {
        Self { service, next_knock: Instant::now() + FIRST_KNOCK, knocking: None, answered: false }
    }
}

impl Exchange {
    /// The vigil of a call that somebody waits for. A knock has none of its own.
    fn vigil(&mut self, id: Id) -> Option<&mut Vigil> {
        let entry = self.entry(id).filter(|entry| !entry.retired && !matches!(entry.owner, Owner::Knock(_)))?;
        if let State::Calling(vigil) = &mut entry.state { Some(vigil) } else { None }
    }

    pub(super) fn keep_vigil(&mut self, id: Id, now: Instant) {
        let timeout = self.connect_timeout.max(LEAST_PATIENCE);
        let Some(vigil) = self.vigil(id) else { return };
        match vigil.knocking {
            // The call stays as it is, since a provider that is in the middle of one does not take kindly to its end.
            Some(since) if now.saturating_duration_since(since) >= timeout => {
                vigil.knocking = None;
                let owner = self.entries[id.index as usize].owner;
                self.report(id, owner, Change::Ended(Ending::Silent(timeout)));
            }
            None if now >= vigil.next_knock => {
                vigil.next_knock = now + timeout;
                let beside = SocketAddrV4::new(*vigil.service.ip(), vigil.service.port() | 1);
                // One that cannot be made says nothing about the host.
                let knocking = self.call(Owner::Knock(id), (0, 0), beside, &[]).ok().map(|_| Instant::now());
                self.vigil(id).into_iter().for_each(|vigil| vigil.knocking = knocking);
            }
            _ => {}
        }
    }

    pub(super) fn knock_answered(&mut self, knock: Id, call: Id, change: &Change) {
        self.abandon(knock, None);
        if let (Some(vigil), Change::Established(_) | Change::Ended(Ending::Refused | Ending::Rejected(_))) =
            (self.vigil(call), change)
        {
            (vigil.knocking, vigil.answered) = (None, true);
        }
    }

    /// What it means that the provider has given up on this endpoint's call.
    pub(super) fn explain_silence(&mut self, id: Id) -> Ending {
        let waited = self.entries[id.index as usize].since.elapsed();
        match self.vigil(id) {
            Some(vigil) if vigil.answered => Ending::Expired,
            Some(vigil) if vigil.knocking.is_none() && waited > FIRST_KNOCK => Ending::Unwatched,
            _ => Ending::Silent(waited),
        }
    }
}
