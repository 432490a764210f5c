//! What a peer's failure means for a program that has not asked to hear of it.
//!
//! MPI layers make their endpoints with `UCP_ERR_HANDLING_MODE_NONE`, and count on UCX to end the process: MPICH takes
//! a request that has failed for one that has succeeded. And no UCP receive fails with its source, which it does not
//! name. So the rank of a job ends here, which its launcher passes on to the rest.

use std::time::{Duration, Instant};

use weftline::{Context, Error, ErrorKind};
use weftline_core::settings::{CONNECT_TIMEOUT, LINGER};

use crate::status::{Result, Status};

pub struct Failures {
    /// Whether any endpoint has asked to hear of errors.
    pub are_handled: bool,
    is_rank: bool,
    linger: Duration,
    pub connect_timeout: Duration,
    /// A peer's failure, and since when the worker's count of operations has stood at this number.
    suspect: Option<(Error, Instant, u64)>,
    /// Every operation on a peer fails with one text, which is logged once.
    last_logged: String,
}

fn is_loss_of_peer(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), PeerFailed | Unreachable | WrongKey | Refused | Protocol | TimedOut)
}

fn end_job(why: std::fmt::Arguments<'_>) -> ! {
    tracing::error!(target: "weftline", "ending this rank, since {why}");
    // SAFETY: both calls take no memory of ours. Exit handlers are left out, since they may wait for the lost peer.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(1)
    }
}

impl Failures {
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self {
            are_handled: false,
            is_rank: weftline_core::launch::rank().is_some(),
            linger: context.given_settings().get(&LINGER)?,
            connect_timeout: context.given_settings().get(&CONNECT_TIMEOUT)?,
            suspect: None,
            last_logged: String::new(),
        })
    }

    fn ends_job(&self, error: &Error) -> bool {
        self.is_rank && !self.are_handled && is_loss_of_peer(error)
    }

    /// The status of an operation that has failed.
    #[cold]
    pub fn report(&mut self, error: &Error) -> Status {
        if self.ends_job(error) {
            end_job(format_args!("an operation has failed: {error}"));
        }
        if !matches!(error.kind(), ErrorKind::Truncated { .. } | ErrorKind::Cancelled) {
            self.log(error);
        }
        Status::of(error)
    }

    /// Notes that a peer has failed, whether or not an operation names it.
    pub fn note_lost_peer(&mut self, error: &Error) {
        if self.ends_job(error) && self.suspect.is_none() {
            self.suspect = Some((error.clone(), Instant::now(), 0));
        }
        // A peer that has been reached through its memory alone may have left before it was dialled.
        if error.kind() != ErrorKind::Unreachable {
            self.log(error);
        }
    }

    pub fn log(&mut self, error: &Error) {
        let text = error.to_string();
        // A program that handles errors expects its peers to come and go.
        let is_expected = self.are_handled && matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerFailed);
        match (text == self.last_logged, is_expected) {
            (true, _) => {}
            (false, true) => tracing::info!(target: "weftline", "{text}"),
            (false, false) => tracing::warn!(target: "weftline", "{text}"),
        }
        self.last_logged = text;
    }

    /// Ends the rank if it has lost a peer, and has since waited for a message in vain for `WEFTLINE_LINGER`. Returns
    /// how long it is until that.
    pub fn end_job_if_stuck(&mut self, operations: u64, awaits_message: bool) -> Duration {
        let Some((error, since, count)) = self.suspect.as_mut().filter(|_| !self.are_handled) else {
            return Duration::MAX;
        };
        if std::mem::replace(count, operations) != operations || !awaits_message {
            *since = Instant::now();
        }
        let left = self.linger.saturating_sub(since.elapsed());
        if left.is_zero() && awaits_message {
            end_job(format_args!(
                "nothing has come for {:?} ({}) after a peer was lost: {error}",
                self.linger, LINGER.name
            ));
        }
        if awaits_message { left } else { Duration::MAX }
    }
}
