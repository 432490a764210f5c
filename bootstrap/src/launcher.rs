//! Exchanging addresses through the store of an MPI launcher or a batch system.
//!
//! A process has one session with its launcher, from its first exchange until it exits. Ending it any other
//! way tells the launcher that the rank has failed.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use weftline_core::{Address, Error, ErrorKind, Result};

use crate::pmi::Pmi;
use crate::pmix::Pmix;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Pmi,
    Pmix,
    /// It offers no store that we can use. The text says what to do.
    Mute(&'static str),
}

/// A launcher's store of text, shared by the ranks of one job.
pub trait Store: Send {
    /// This rank, and how many there are.
    fn place(&self) -> (usize, usize);

    /// Stores a value of this rank's, and waits until every rank has.
    fn publish(&mut self, key: &str, value: &str, timeout: Duration) -> Result<()>;

    fn fetch(&mut self, rank: usize, key: &str) -> Result<String>;

    fn finalize(&mut self);
}

struct Session {
    store: Box<dyn Store>,
    process: u32,
    exchanges: u32,
    /// Why an exchange failed, after which the ranks are out of step.
    failure: Option<Error>,
}

static SESSION: Mutex<Option<Session>> = Mutex::new(None);

pub fn detect() -> Option<Kind> {
    choose(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

fn choose(variable: impl Fn(&str) -> Option<String>) -> Option<Kind> {
    let has = |name| variable(name).is_some();
    // One launcher may run inside another, whose variables then reach us too.
    if has("PMIX_RANK") && (has("OMPI_COMM_WORLD_SIZE") || !has("PMI_FD")) {
        Some(Kind::Pmix)
    } else if has("PMI_FD") {
        Some(Kind::Pmi)
    } else if has("PMI_PORT") {
        Some(Kind::Mute("the launcher offers PMI on a port; run mpiexec without -pmi-port"))
    } else {
        let tasks = variable("SLURM_STEP_NUM_TASKS").filter(|tasks| tasks != "1");
        tasks.map(|_| Kind::Mute("srun gave its tasks no way to meet; add --mpi=pmi2 or --mpi=pmix"))
    }
}

pub fn exchange(kind: Kind, own: &Address, timeout: Duration) -> Result<(usize, Vec<Address>)> {
    let mut slot = SESSION.lock().unwrap_or_else(PoisonError::into_inner);
    let session = match &mut *slot {
        Some(session) => session,
        None => {
            let store: Box<dyn Store> = match kind {
                Kind::Pmi => Box::new(Pmi::from_environment(timeout)?),
                Kind::Pmix => Box::new(Pmix::open()?),
                Kind::Mute(why) => return Err(Error::new(ErrorKind::Unavailable, why)),
            };
            // SAFETY: the function lives as long as the code that registers it, and does not unwind.
            unsafe { libc::atexit(finalize) };
            slot.insert(Session { store, process: std::process::id(), exchanges: 0, failure: None })
        }
    };
    if session.process != std::process::id() {
        return Err(Error::new(ErrorKind::Unavailable, "a forked child cannot join the job of its parent's launcher"));
    }
    session.failure.clone().map_or(Ok(()), Err)?;
    session.exchanges += 1;
    trade(&mut *session.store, session.exchanges, own, timeout)
        .inspect_err(|error| session.failure = Some(error.clone()))
}

pub fn trade(store: &mut dyn Store, exchange: u32, own: &Address, timeout: Duration) -> Result<(usize, Vec<Address>)> {
    let ((rank, ranks), key) = (store.place(), format!("weftline1-{exchange}"));
    if rank >= ranks || ranks > crate::MAX_RANKS {
        return Err(Error::new(ErrorKind::Protocol, format!("the launcher says that this is rank {rank} of {ranks}")));
    }
    store.publish(&key, &own.to_string(), timeout)?;
    let address = |other| {
        let found =
            if other == rank { Ok(own.clone()) } else { store.fetch(other, &key).and_then(|text| text.parse()) };
        found.map_err(|why| Error::new(why.kind(), format!("cannot get the address of rank {other}: {why}")))
    };
    Ok((rank, (0..ranks).map(address).collect::<Result<_>>()?))
}

pub fn timed_out(timeout: Duration) -> Error {
    let message = format!("not every rank turned up at the launcher within {timeout:?} ({})", crate::TIMEOUT.name);
    Error::new(ErrorKind::TimedOut, message)
}

extern "C" fn finalize() {
    if let Ok(mut slot) = SESSION.try_lock()
        && let Some(session) =
            slot.as_mut().filter(|session| session.process == std::process::id() && session.failure.is_none())
    {
        session.store.finalize();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_launcher_is_chosen() {
        let with = |names: &str| choose(|name| names.split(' ').any(|set| set == name).then(|| "2".into()));
        assert_eq!(with("SLURM_JOB_ID"), None);
        assert_eq!(with("PMIX_RANK SLURM_STEP_NUM_TASKS"), Some(Kind::Pmix));
        assert_eq!(with("PMI_FD PMIX_RANK"), Some(Kind::Pmi));
        assert_eq!(with("PMI_FD PMIX_RANK OMPI_COMM_WORLD_SIZE"), Some(Kind::Pmix));
        assert!(matches!(with("SLURM_STEP_NUM_TASKS"), Some(Kind::Mute(why)) if why.contains("--mpi=pmi2")));
    }
}
