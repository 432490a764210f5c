//! Finding the worker that listens at a socket address, for endpoints whose names are socket addresses.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use weftline::{Call, Error, ErrorKind, PeerId, Worker};
use weftline_core::settings::CONNECT_TIMEOUT;

use crate::fault::{AGAIN, Fault, Result, refuse};
use crate::{abi, host};

/// The pause between a call that failed and the next.
const REDIAL: Duration = Duration::from_millis(50);
/// How long the last call may take to connect, once `WEFTLINE_CONNECT_TIMEOUT` has passed.
const LAST_CALL: Duration = Duration::from_secs(1);
/// A listener hangs up on a wrong key, and now and then on a caller in a crowd. This many in a row mean the first.
const MAX_HANG_UPS: u32 = 8;

/// The search for the worker behind one entry of the address vector.
struct Lookup {
    /// When an operation first waited for it. While none has, it ends with its first call.
    awaited_since: Option<Instant>,
    /// When its latest call began.
    dialed: Instant,
    /// That call, or why it failed.
    call: std::result::Result<Call, Error>,
    hang_ups: u32,
    has_warned: bool,
}

pub struct Lookups {
    key: Vec<u8>,
    /// What a caller with the wrong key must copy or set.
    advice: String,
    timeout: Duration,
    by_entry: HashMap<u64, Lookup>,
    calling: bool,
}

impl Lookups {
    pub fn new(worker: &Worker) -> Result<Self> {
        let (key, advice) = match host::parameter(host::KEY) {
            Some(key) => (key, "FI_WEFTLINE_KEY is set here: give the listener the same, or unset it on both".into()),
            None => (weftline::user_key()?, weftline::user_key_advice()),
        };
        let timeout = worker.context().given_settings().get(&CONNECT_TIMEOUT)?;
        Ok(Self { key, advice, timeout, by_entry: HashMap::new(), calling: false })
    }

    /// What this endpoint and its peers must share.
    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// Whether a call waits for [`advance`](Self::advance).
    #[inline]
    pub fn is_calling(&self) -> bool {
        self.calling
    }

    /// Calls `address` once, unless the entry is being looked up already.
    pub fn start(&mut self, addr: u64, address: SocketAddr, worker: &mut Worker) {
        self.calling = true;
        self.by_entry.entry(addr).or_insert_with(|| Lookup {
            awaited_since: None,
            dialed: Instant::now(),
            call: worker.start_call(address, &self.key),
            hang_ups: 0,
            has_warned: false,
        });
    }

    /// Looks an entry up for an operation, and gives that operation's answer: to try again, or why there is no peer.
    pub fn wait_for(&mut self, addr: u64, address: SocketAddr, worker: &mut Worker) -> Fault {
        self.start(addr, address, worker);
        let Some(lookup) = self.by_entry.get_mut(&addr) else { return AGAIN };
        let (now, timeout) = (Instant::now(), self.timeout);
        let since = *lookup.awaited_since.get_or_insert(now);
        let overdue = now - since >= timeout;
        let fault = match &lookup.call {
            // A listener that computes answers late, and the kernel ends the call if its host dies.
            Ok(call) if call.is_connected() => {
                if overdue && !std::mem::replace(&mut lookup.has_warned, true) {
                    let why = "its program makes no progress, or is no weftline endpoint; still waiting";
                    host::log(abi::LOG_WARN, format_args!("{address} has not answered for {timeout:?}: {why}"));
                }
                return AGAIN;
            }
            Ok(_) if !overdue || now - lookup.dialed < LAST_CALL => return AGAIN,
            Ok(_) => refuse(libc::EHOSTUNREACH, format_args!("{address} did not answer within {timeout:?}")),
            Err(error) if lookup.hang_ups >= MAX_HANG_UPS => {
                refuse(libc::ECONNREFUSED, format_args!("{error}; {}", self.advice))
            }
            Err(error) if lookup.dialed.saturating_duration_since(since) >= timeout => Fault::from(error),
            Err(_) => {
                if now - lookup.dialed >= REDIAL {
                    lookup.dialed = now;
                    lookup.call = worker.start_call(address, &self.key);
                }
                return AGAIN;
            }
        };
        self.stop(addr);
        fault
    }

    pub fn stop(&mut self, addr: u64) {
        self.by_entry.remove(&addr);
    }

    /// Takes each call as far as it goes, and gives the entries whose workers have answered.
    pub fn advance(&mut self, worker: &mut Worker) -> Vec<(u64, PeerId)> {
        let mut found = Vec::new();
        self.by_entry.retain(|&addr, lookup| {
            if let Ok(call) = &mut lookup.call {
                match worker.advance_call(call) {
                    Ok(None) => {}
                    Ok(Some(peer)) => {
                        found.push((addr, peer));
                        return false;
                    }
                    Err(error) => {
                        let hung_up = call.is_connected() && error.kind() != ErrorKind::Refused;
                        lookup.hang_ups = if hung_up { lookup.hang_ups + 1 } else { 0 };
                        lookup.call = Err(error);
                    }
                }
            }
            lookup.call.is_ok() || lookup.awaited_since.is_some()
        });
        self.calling = self.by_entry.values().any(|lookup| lookup.call.is_ok());
        found
    }
}
