//! Telling a busy peer from an absent host, when a dial gets no answer.
//!
//! Only the peer's program can answer a dial, and DAT does not say whether it has arrived. But a dial to a port
//! with no listener is refused by the host itself. Workers listen on even ports alone, so an unanswered dial is
//! followed by a *probe* on the odd port beside it. The dial waits for as long as probes are answered.

use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use super::{Change, Ending, EndpointTable, Id, Owner, State};

/// A peer that makes progress has answered by then.
const FIRST_PROBE: Duration = Duration::from_secs(1);
/// A probe gets this long whatever the setting, as the providers take over four seconds to repeat a lost packet.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(6);

/// What is known about the host of an unanswered dial.
pub struct Watchdog {
    service: SocketAddrV4,
    next_probe: Instant,
    /// When the probe that is unanswered began.
    probing: Option<Instant>,
    answered: bool,
}

impl Watchdog {
    pub fn new(service: SocketAddrV4) -> Self {
        Self { service, next_probe: Instant::now() + FIRST_PROBE, probing: None, answered: false }
    }
}

impl EndpointTable {
    /// The watchdog of a dial that somebody waits for. A probe has none of its own.
    fn watchdog(&mut self, id: Id) -> Option<&mut Watchdog> {
        let entry = self.entry(id).filter(|entry| !entry.retired && !matches!(entry.owner, Owner::Probe(_)))?;
        if let State::Dialling(watchdog) = &mut entry.state { Some(watchdog) } else { None }
    }

    pub(super) fn run_watchdog(&mut self, id: Id, now: Instant) {
        let timeout = self.connect_timeout.max(SHORTEST_TIMEOUT);
        let Some(watchdog) = self.watchdog(id) else { return };
        match watchdog.probing {
            // The dial stays as it is, since a provider that is in the middle of one does not take kindly to its end.
            Some(since) if now.saturating_duration_since(since) >= timeout => {
                watchdog.probing = None;
                let owner = self.entries[id.index as usize].owner;
                self.report(id, owner, Change::Ended(Ending::Silent(timeout)));
            }
            None if now >= watchdog.next_probe => {
                watchdog.next_probe = now + timeout;
                let beside = SocketAddrV4::new(*watchdog.service.ip(), watchdog.service.port() | 1);
                // One that cannot be made says nothing about the host.
                let probing = self.dial(Owner::Probe(id), (0, 0), beside, &[]).ok().map(|_| Instant::now());
                self.watchdog(id).into_iter().for_each(|watchdog| watchdog.probing = probing);
            }
            _ => {}
        }
    }

    pub(super) fn probe_answered(&mut self, probe: Id, hello: Id, change: &Change) {
        self.abandon(probe, None);
        if let (Some(watchdog), Change::Established(_) | Change::Ended(Ending::Refused | Ending::Rejected(_))) =
            (self.watchdog(hello), change)
        {
            (watchdog.probing, watchdog.answered) = (None, true);
        }
    }

    /// What it means that the provider has given up on this endpoint's dial.
    pub(super) fn explain_silence(&mut self, id: Id) -> Ending {
        let waited = self.entries[id.index as usize].since.elapsed();
        match self.watchdog(id) {
            Some(watchdog) if watchdog.answered => Ending::Expired,
            Some(watchdog) if watchdog.probing.is_none() && waited > FIRST_PROBE => Ending::Unwatched,
            _ => Ending::Silent(waited),
        }
    }
}
