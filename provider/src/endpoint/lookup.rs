//! Finding the worker that listens at a socket address, for endpoints whose names are socket addresses.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use weftline::{Call, ErrorKind, PeerId, Worker};
use weftline_core::dialer::{Backoff, Dial, Policy, Retry, State};
use weftline_core::settings::CONNECT_TIMEOUT;

use crate::fault::{AGAIN, Fault, Result, refuse};
use crate::{abi, host};

/// A listener hangs up on a wrong key, and now and then on a caller in a crowd. Eight hang-ups mean the first.
const POLICY: Policy = Policy {
    backoff: Backoff { first: Duration::from_millis(10), longest: Duration::from_millis(50) },
    max_attempts: 8,
};
/// How long the last attempt may take to connect, once `WEFTLINE_CONNECT_TIMEOUT` has passed.
const LAST_ATTEMPT: Duration = Duration::from_secs(1);
/// The one path of a lookup's dial.
const PATH: usize = 0;

/// The search for the worker behind one entry of the address vector.
struct Lookup {
    dial: Dial<SocketAddr, (), Call>,
    /// When an operation first waited for it. While none has, it ends with its first connect attempt.
    awaited_since: Option<Instant>,
    /// When its latest connect attempt began.
    attempted: Instant,
    has_warned: bool,
}

impl Lookup {
    fn new(address: SocketAddr, now: Instant) -> Self {
        let mut dial = Dial::new(address, POLICY, now);
        dial.add((), now);
        Self { dial, awaited_since: None, attempted: now, has_warned: false }
    }

    fn attempt_if_due(&mut self, key: &[u8], worker: &mut Worker, now: Instant) {
        if self.dial.is_due(PATH, now) {
            self.attempted = now;
            match worker.start_call(self.dial.target, key) {
                Ok(call) => self.dial.begin(PATH, call),
                Err(error) => self.dial.fail(PATH, error, Retry::Always, now),
            }
        }
    }

    /// Takes the connect attempt as far as it goes. Returns the worker, once that has answered.
    fn advance(&mut self, worker: &mut Worker) -> Option<PeerId> {
        let call = self.dial.attempt_mut(PATH)?;
        let error = match worker.advance_call(call) {
            Ok(peer) => return peer,
            Err(error) => error,
        };
        let hung_up = call.is_connected() && error.kind() != ErrorKind::Refused;
        self.dial.fail(PATH, error, if hung_up { Retry::Limited } else { Retry::Always }, Instant::now());
        None
    }

    fn is_connecting(&self) -> bool {
        self.dial.paths()[PATH].attempt().is_some()
    }
}

pub struct Lookups {
    key: Vec<u8>,
    /// What a caller with the wrong key must copy or set.
    advice: String,
    timeout: Duration,
    by_entry: HashMap<u64, Lookup>,
    dialling: bool,
}

impl Lookups {
    pub fn new(worker: &Worker) -> Result<Self> {
        let (key, advice) = match host::parameter(host::KEY) {
            Some(key) => (key, "FI_WEFTLINE_KEY is set here: give the listener the same, or unset it on both".into()),
            None => (weftline::user_key()?, weftline::user_key_advice()),
        };
        let timeout = worker.context().given_settings().get(&CONNECT_TIMEOUT)?;
        Ok(Self { key, advice, timeout, by_entry: HashMap::new(), dialling: false })
    }

    /// What this endpoint and its peers must share.
    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// Whether a connect attempt waits for [`advance`](Self::advance).
    #[inline]
    pub fn is_dialling(&self) -> bool {
        self.dialling
    }

    /// Dials `address` once, unless the entry is being looked up already.
    pub fn start(&mut self, addr: u64, address: SocketAddr, worker: &mut Worker) {
        self.dialling = true;
        self.by_entry.entry(addr).or_insert_with(|| {
            let now = Instant::now();
            let mut lookup = Lookup::new(address, now);
            lookup.attempt_if_due(&self.key, worker, now);
            lookup
        });
    }

    /// Looks an entry up for an operation, and gives that operation's answer: to try again, or why there is no peer.
    pub fn wait_for(&mut self, addr: u64, address: SocketAddr, worker: &mut Worker) -> Fault {
        self.start(addr, address, worker);
        let Some(lookup) = self.by_entry.get_mut(&addr) else { return AGAIN };
        let (now, timeout) = (Instant::now(), self.timeout);
        let since = *lookup.awaited_since.get_or_insert(now);
        let overdue = now - since >= timeout;
        let fault = match (&lookup.dial.paths()[PATH].state, lookup.dial.last_error()) {
            // A listener that computes answers late, and the kernel ends the connection if its host dies.
            (State::Connecting(call), _) if call.is_connected() => {
                if overdue && !std::mem::replace(&mut lookup.has_warned, true) {
                    let why = "its program makes no progress, or is no weftline endpoint; still waiting";
                    host::log(abi::LOG_WARN, format_args!("{address} has not answered for {timeout:?}: {why}"));
                }
                return AGAIN;
            }
            (State::Connecting(_), _) if !overdue || now - lookup.attempted < LAST_ATTEMPT => return AGAIN,
            (State::Connecting(_), _) => {
                refuse(libc::EHOSTUNREACH, format_args!("{address} did not answer within {timeout:?}"))
            }
            (State::Failed(error), _) => refuse(libc::ECONNREFUSED, format_args!("{error}; {}", self.advice)),
            (_, Some(error)) if lookup.attempted.saturating_duration_since(since) >= timeout => Fault::from(error),
            _ => {
                lookup.attempt_if_due(&self.key, worker, now);
                return AGAIN;
            }
        };
        self.stop(addr);
        fault
    }

    pub fn stop(&mut self, addr: u64) {
        self.by_entry.remove(&addr);
    }

    /// Takes each connect attempt as far as it goes, and gives the entries whose workers have answered.
    pub fn advance(&mut self, worker: &mut Worker) -> Vec<(u64, PeerId)> {
        let mut found = Vec::new();
        self.by_entry.retain(|&addr, lookup| match lookup.advance(worker) {
            Some(peer) => {
                found.push((addr, peer));
                false
            }
            None => lookup.is_connecting() || lookup.awaited_since.is_some(),
        });
        self.dialling = self.by_entry.values().any(Lookup::is_connecting);
        found
    }
}
