//! A connection's state machine. It takes events and the time, does no I/O, and says what must follow.
//!
//! ```text
//!   Idle ──use──▶ Dialing ──lane──▶ Open ──close, goodbye──▶ Closing ──two goodbyes──▶ Closed
//!                    ▲  └─────────────┴────────failure───────────┴────────────────────▶  │
//!                    └────────────────────────────connect────────────────────────────────┘
//! ```
//!
//! To close, each side says goodbye and reads on until the other's, so that no finished send is lost. A second goodbye
//! says that the other side's has been heard. Only after that may a side close its lanes and dial again.

use std::time::{Duration, Instant};

use weftline_core::{Error, ErrorKind};

use crate::index::PortIx;

/// How often in a row to dial again when a lane closes before its hello has come.
const MAX_RETRIES: u8 = 3;
/// How long the other lanes are still read after the only one that we can send on is lost.
const DRAIN_TIME: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
#[repr(u8)]
enum State {
    #[default]
    Idle,
    /// `port` is trying, and the worse ones come next. It is `None` until the first has been asked.
    Dialing {
        port: Option<PortIx>,
    },
    Open(Path),
    Closing {
        path: Path,
        /// How many of the peer's two goodbyes have come.
        goodbyes: u8,
        /// Whether a close has seen all that was sent arrive, so that the rest is a formality.
        delivered: bool,
        /// What operations fail with, or `None` once the caller has asked for the next connection.
        error: Option<Error>,
    },
    Closed(Error),
}

/// Whether a connection that has opened has a way to send.
#[derive(Debug)]
enum Path {
    Up,
    /// No lane is left, and every port is dialling for one. Operations wait.
    Searching(Box<Search>),
    /// The primary lane was lost, and no other can take over. The connection fails once the others have been read.
    Draining {
        until: Instant,
        error: Error,
    },
}

#[derive(Debug)]
struct Search {
    /// The ports that have yet to be asked. Until then, their news is of an earlier dial.
    unasked: Vec<PortIx>,
    dialing: Vec<PortIx>,
    /// Why the last lane was lost.
    error: Error,
}

#[derive(Debug)]
pub enum Event {
    /// An operation names the peer.
    Use,
    /// The caller asks for a connection, even after a close or a failure.
    Connect,
    /// This port has been told to dial.
    PortAsked(PortIx),
    /// This port cannot reach the peer.
    PortGaveUp { port: PortIx, has_pending_lanes: bool },
    /// A lane has become one of the connection's.
    LaneJoined,
    /// The last lane was lost before its hello had come. `ports` are those that the peer offers.
    PendingLaneLost { error: Error, ports: Vec<PortIx> },
    /// The last lane was lost, and what was in it can be sent again on one that `ports` find.
    LastLaneLost { error: Error, ports: Vec<PortIx> },
    /// The primary lane was lost, and what was in it cannot be sent again.
    PrimaryLost(Error),
    /// The caller closes the endpoint. Operations are to fail with this error.
    Close(Error),
    /// The peer's goodbye has come. Operations are to fail with this error, if it starts the closing.
    Goodbye(Error),
    /// All that was sent has arrived.
    Delivered,
    /// A maintenance. `is_settled` says whether all that was sent would survive closing the lanes.
    Tick { is_settled: bool },
    /// The caller drops the connection.
    Abort(Error),
    /// The connection, or the attempt at one, is over.
    Fail { cause: Error, has_unacknowledged_message: bool },
}

#[derive(Debug)]
#[must_use]
pub enum Effect {
    None,
    /// Dial on the first port after the one that has `failed`.
    Dial {
        failed: Option<PortIx>,
    },
    /// A new connection has opened.
    Opened,
    /// Dial on each of these ports at once.
    Search(Vec<PortIx>),
    /// Fail the operations that need the peer's help, and say goodbye: twice, if the peer has said its first.
    StartClosing {
        error: Error,
        peer_said_goodbye: bool,
    },
    /// Say the second goodbye.
    ConfirmGoodbye,
    /// Fail the operations that were waiting for the next connection.
    FailWaiting(Error),
    /// Send a `Tick` at the next maintenance.
    Watch,
    /// Send a `Fail` with this cause.
    GiveUp(Error),
    End(Ending),
}

/// How a connection, or an attempt at one, has ended.
#[derive(Debug)]
pub struct Ending {
    /// What unfinished operations fail with.
    pub error: Error,
    pub had_opened: bool,
    pub was_closing: bool,
    /// Whether the caller has yet to hear of this end.
    pub is_news: bool,
    /// Whether the next connection is being dialled, for which queued sends and posted receives wait.
    pub reconnects: bool,
}

#[derive(Debug, Default)]
pub struct Lifecycle {
    state: State,
    /// How often in a row the last lane was lost before its hello had come.
    retries: u8,
}

impl Lifecycle {
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle)
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open(_))
    }

    /// Whether a connection has opened and has not ended.
    pub fn is_live(&self) -> bool {
        self.path().is_some()
    }

    /// Whether there is a connection, or we are dialling for one.
    pub fn wants_lanes(&self) -> bool {
        !matches!(self.state, State::Idle | State::Closed(_))
    }

    /// Whether we are dialling, and `port` is the last that was asked.
    pub fn is_dialing_on(&self, port: Option<PortIx>) -> bool {
        matches!(self.state, State::Dialing { port: asked } if asked == port)
    }

    pub fn is_searching(&self) -> bool {
        matches!(self.path(), Some(Path::Searching(_)))
    }

    pub fn is_draining(&self) -> bool {
        matches!(self.path(), Some(Path::Draining { .. }))
    }

    /// Whether a `Tick` needs to know if the lanes are settled.
    pub fn has_heard_both_goodbyes(&self) -> bool {
        matches!(self.state, State::Closing { goodbyes: 2, .. })
    }

    /// Whether the peer still needs this connection, so that a lost lane is worth replacing.
    pub fn is_needed_by_peer(&self) -> bool {
        matches!(self.state, State::Open(_) | State::Closing { goodbyes: 0, .. })
    }

    /// What operations on the peer fail with, from a close or a failure until the next connect.
    #[inline(always)]
    pub fn error(&self) -> Option<&Error> {
        match &self.state {
            State::Idle | State::Dialing { .. } | State::Open(_) => None,
            State::Closing { error, .. } => error.as_ref(),
            State::Closed(error) => Some(error),
        }
    }

    fn path(&self) -> Option<&Path> {
        match &self.state {
            State::Open(path) | State::Closing { path, .. } => Some(path),
            _ => None,
        }
    }

    pub fn handle(&mut self, event: Event, now: Instant) -> Effect {
        use State::{Closed, Closing, Dialing, Idle, Open};
        match (&mut self.state, event) {
            (Idle, Event::Use) | (Idle | Closed(_), Event::Connect) => self.start_dialing(),
            (Closing { error, .. }, Event::Connect) => {
                *error = None;
                Effect::None
            }

            (Dialing { port }, Event::PortAsked(asked)) => {
                *port = Some(asked);
                Effect::None
            }
            (Dialing { port: Some(asked) }, Event::PortGaveUp { port, .. }) if *asked == port => {
                Effect::Dial { failed: Some(port) }
            }
            (Idle | Dialing { .. } | Closed(_), Event::LaneJoined) => {
                *self = Self { state: Open(Path::Up), retries: 0 };
                Effect::Opened
            }
            (Dialing { .. } | Open(_) | Closing { .. }, Event::PendingLaneLost { error, .. })
                if self.retries == MAX_RETRIES =>
            {
                Effect::GiveUp(error)
            }
            (Dialing { .. }, Event::PendingLaneLost { .. }) => {
                self.retries += 1;
                self.start_dialing()
            }
            (Open(path) | Closing { path, .. }, Event::PendingLaneLost { error, ports }) => {
                self.retries += 1;
                path.search(error, ports)
            }

            (Open(_), Event::Close(error)) => self.start_closing(error, false),
            (Open(_), Event::Goodbye(error)) => self.start_closing(error, true),
            (Idle | Dialing { .. }, Event::Close(error)) => self.end(error, false),
            (Closing { error: error @ None, .. }, Event::Close(new)) => Effect::FailWaiting(error.insert(new).clone()),
            (Closing { goodbyes: goodbyes @ ..2, .. }, Event::Goodbye(_)) => {
                *goodbyes += 1;
                if *goodbyes == 1 { Effect::ConfirmGoodbye } else { Effect::Watch }
            }
            (Closing { delivered, .. }, Event::Delivered) => {
                *delivered = true;
                Effect::None
            }
            (Closing { goodbyes: 2, path: Path::Up | Path::Searching(_), .. }, Event::Tick { is_settled }) => {
                let closed = || Error::new(ErrorKind::Closed, "the connection was closed");
                if is_settled { self.end(closed(), false) } else { Effect::Watch }
            }

            (Closed(_), Event::Abort(_) | Event::Fail { .. }) => Effect::None,
            (state, Event::Abort(cause)) => {
                if let Closing { error, .. } = state {
                    *error = Some(cause.clone());
                }
                self.end(cause, false)
            }
            (_, Event::Fail { cause, has_unacknowledged_message }) => self.end(cause, has_unacknowledged_message),

            (Open(path) | Closing { path, .. }, event) => {
                if matches!(event, Event::LaneJoined) {
                    self.retries = 0;
                }
                path.handle(event, now)
            }
            _ => Effect::None,
        }
    }

    fn start_dialing(&mut self) -> Effect {
        self.state = State::Dialing { port: None };
        Effect::Dial { failed: None }
    }

    fn start_closing(&mut self, error: Error, peer_said_goodbye: bool) -> Effect {
        if let State::Open(path) = std::mem::take(&mut self.state) {
            let goodbyes = peer_said_goodbye.into();
            self.state = State::Closing { path, goodbyes, delivered: false, error: Some(error.clone()) };
        }
        Effect::StartClosing { error, peer_said_goodbye }
    }

    fn end(&mut self, cause: Error, has_unacknowledged_message: bool) -> Effect {
        let had_opened = self.is_live();
        let mut ending = Ending { error: cause, had_opened, was_closing: false, is_news: true, reconnects: false };
        if let State::Closing { goodbyes, delivered, error, .. } = &self.state {
            // Finished sends may be lost with the path, which must not pass for a close in good order.
            let may_lose_sends = match goodbyes {
                0 => !delivered,
                1 => has_unacknowledged_message,
                _ => false,
            };
            ending.was_closing = true;
            ending.is_news = ending.error.kind() == ErrorKind::PeerFailed && may_lose_sends;
            ending.reconnects = error.is_none();
            if let (Some(error), false) = (error, ending.is_news) {
                ending.error = error.clone();
            }
        }
        let state = if ending.reconnects { State::Dialing { port: None } } else { State::Closed(ending.error.clone()) };
        *self = Self { state, retries: 0 };
        Effect::End(ending)
    }
}

impl Path {
    fn handle(&mut self, event: Event, now: Instant) -> Effect {
        match (&mut *self, event) {
            (_, Event::LastLaneLost { error, ports }) => return self.search(error, ports),
            (_, Event::PrimaryLost(error)) => {
                *self = Self::Draining { until: now + DRAIN_TIME, error };
                return Effect::Watch;
            }
            (Self::Draining { until, error }, Event::Tick { .. }) => {
                return if now >= *until { Effect::GiveUp(error.clone()) } else { Effect::Watch };
            }
            (Self::Searching(_), Event::LaneJoined) => *self = Self::Up,
            (Self::Searching(search), Event::PortAsked(port)) => {
                search.dialing.extend(search.unasked.extract_if(.., |unasked| *unasked == port));
            }
            (Self::Searching(search), Event::PortGaveUp { port, has_pending_lanes }) => {
                search.dialing.retain(|&dialing| dialing != port);
                if search.unasked.is_empty() && search.dialing.is_empty() && !has_pending_lanes {
                    let message = format!("{}; no other path to it was found", search.error);
                    return Effect::GiveUp(Error::new(search.error.kind(), message));
                }
            }
            _ => {}
        }
        Effect::None
    }

    fn search(&mut self, error: Error, ports: Vec<PortIx>) -> Effect {
        // The first loss is the one to report.
        let error = if let Self::Searching(earlier) = self { earlier.error.clone() } else { error };
        *self = Self::Searching(Box::new(Search { unasked: ports.clone(), dialing: Vec::new(), error }));
        Effect::Search(ports)
    }
}

#[cfg(test)]
mod tests;
