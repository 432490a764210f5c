//! Exchanging addresses through the store of an MPI launcher or a batch system.
//!
//! A process has one session with its launcher, from its first exchange until it exits. If it exits with any status but
//! 0, it has the launcher end the job.

use std::ffi::{c_int, c_void};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use weftline_core::{Address, Error, ErrorKind, Result};

use crate::pmi::Pmi;
use crate::pmix::Pmix;
use crate::tree::{self, Courier};

/// Variables with which launchers that we cannot speak to give a job's size, or else a rank.
const SIZE_VARIABLES: [&str; 7] = [
    "PMI_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "MPIRUN_NPROCS",
    "MP_PROCS",
    "JSM_NAMESPACE_SIZE",
    "FLUX_JOB_SIZE",
];
const RANK_VARIABLES: [&str; 5] = ["PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE", "TORCHELASTIC_RUN_ID"];
/// In a job of up to this many ranks, fetching every address takes no more requests than the tree does.
const FETCH_ALL_UP_TO: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Pmi,
    Pmix,
    /// It offers no store that we can use. The text says what to do.
    Mute(&'static str),
    /// It has left this variable, and is none that we know how to speak to.
    Unknown(&'static str),
}

/// A launcher's store of text, shared by the ranks of one job.
pub trait Store: Send {
    /// This rank, and how many there are.
    fn place(&self) -> (usize, usize);

    /// Stores a value of this rank's, and waits until every rank has.
    fn publish(&mut self, key: &str, value: &str, timeout: Duration) -> Result<()>;

    fn fetch(&mut self, rank: usize, key: &str) -> Result<String>;

    fn finalize(&mut self);

    /// Has the launcher end the job, since this rank exits with `status`.
    fn abort(&mut self, status: i32);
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
    } else if variable("SLURM_STEP_NUM_TASKS").is_some_and(|tasks| tasks != "1") {
        Some(Kind::Mute("srun gave its tasks no way to meet; add --mpi=pmi2 or --mpi=pmix"))
    } else if let Some((name, size)) = SIZE_VARIABLES.into_iter().find_map(|name| Some((name, variable(name)?))) {
        (size != "1").then_some(Kind::Unknown(name))
    } else {
        RANK_VARIABLES.into_iter().find(|name| has(name)).map(Kind::Unknown)
    }
}

pub fn exchange(
    kind: Kind,
    own: &Address,
    courier: &mut dyn Courier,
    timeout: Duration,
) -> Result<(usize, Vec<Address>)> {
    let mut slot = SESSION.lock().unwrap_or_else(PoisonError::into_inner);
    let session = match &mut *slot {
        Some(session) => session,
        None => {
            let store: Box<dyn Store> = match kind {
                Kind::Pmi => Box::new(Pmi::from_environment(timeout)?),
                Kind::Pmix => Box::new(Pmix::open()?),
                Kind::Mute(why) => return Err(Error::new(ErrorKind::Unavailable, why)),
                Kind::Unknown(name) => {
                    let cure = "set WEFTLINE_RANK, WEFTLINE_RANKS and WEFTLINE_RENDEZVOUS for each rank";
                    let message = format!("{name} shows a launcher that offers neither PMI_FD nor PMIx; {cure}");
                    return Err(Error::new(ErrorKind::Unavailable, message));
                }
            };
            // SAFETY: the function lives as long as the code that registers it, and does not unwind.
            unsafe { on_exit(end_session, std::ptr::null_mut()) };
            slot.insert(Session { store, process: std::process::id(), exchanges: 0, failure: None })
        }
    };
    if session.process != std::process::id() {
        return Err(Error::new(ErrorKind::Unavailable, "a forked child cannot join the job of its parent's launcher"));
    }
    session.failure.clone().map_or(Ok(()), Err)?;
    session.exchanges += 1;
    trade(&mut *session.store, session.exchanges, own, Some(courier), timeout)
        .inspect_err(|error| session.failure = Some(error.clone()))
}

/// Publishes `own` and gets every rank's address: through the courier if it can, and otherwise one by one.
pub fn trade(
    store: &mut dyn Store,
    exchange: u32,
    own: &Address,
    courier: Option<&mut dyn Courier>,
    timeout: Duration,
) -> Result<(usize, Vec<Address>)> {
    let ((rank, ranks), key) = (store.place(), format!("weftline1-{exchange}"));
    if rank >= ranks || ranks > crate::MAX_RANKS {
        return Err(Error::new(ErrorKind::Protocol, format!("the launcher says that this is rank {rank} of {ranks}")));
    }
    store.publish(&key, &own.to_string(), timeout)?;
    if let Some(courier) = courier.filter(|_| ranks > FETCH_ALL_UP_TO) {
        let gathered = gather(store, &format!("{key}-courier"), own, courier, timeout);
        courier.close();
        if let Some(addresses) = gathered?.filter(|all| all.len() == ranks && all[rank] == *own) {
            return Ok((rank, addresses));
        }
    }
    let address = |other| {
        let found =
            if other == rank { Ok(own.clone()) } else { store.fetch(other, &key).and_then(|text| text.parse()) };
        found.map_err(|why| why.restate(why.kind(), format!("cannot get the address of rank {other}: {why}")))
    };
    Ok((rank, (0..ranks).map(address).collect::<Result<_>>()?))
}

/// Gathers the addresses along the tree. It gives `None` where the network is too broken for that.
///
/// The courier opens only now that every rank has its own worker, so it takes no port that one of those needs.
fn gather(
    store: &mut dyn Store,
    key: &str,
    own: &Address,
    courier: &mut dyn Courier,
    timeout: Duration,
) -> Result<Option<Vec<Address>>> {
    store.publish(key, &courier.open().map_or("none".into(), |address| address.to_string()), timeout)?;
    let (rank, ranks) = store.place();
    let (parent, children) = tree::neighbours(rank, ranks);
    let texts = parent.iter().chain(&children).map(|&other| store.fetch(other, key)).collect::<Result<Vec<_>>>()?;
    let Ok(neighbours) = texts.iter().map(|text| text.parse()).collect::<Result<Vec<Address>>>() else {
        return Ok(None);
    };
    let (parent, children) = neighbours.split_at(usize::from(parent.is_some()));
    let lines = courier.all_gather(parent.first(), children, format!("{own}\n").as_bytes(), timeout);
    Ok(lines.and_then(|lines| String::from_utf8(lines).ok()?.lines().map(|line| line.parse().ok()).collect()))
}

pub fn timed_out(timeout: Duration) -> Error {
    let message = format!("not every rank turned up at the launcher within {timeout:?} ({})", crate::TIMEOUT.name);
    Error::new(ErrorKind::TimedOut, message)
}

unsafe extern "C" {
    /// As `atexit`, and the handler gets the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

extern "C" fn end_session(status: c_int, _: *mut c_void) {
    let Ok(mut slot) = SESSION.try_lock() else { return };
    let Some(session) = slot.as_mut().filter(|session| session.process == std::process::id()) else { return };
    match status & 0xff {
        0 if session.failure.is_none() => session.store.finalize(),
        0 => {}
        status => session.store.abort(status),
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

    #[test]
    fn a_launcher_that_cannot_be_spoken_to_is_noticed_unless_its_job_has_one_rank() {
        for name in SIZE_VARIABLES.into_iter().chain(RANK_VARIABLES) {
            assert_eq!(choose(|asked| (asked == name).then(|| "2".into())), Some(Kind::Unknown(name)));
        }
        assert_eq!(choose(|asked| ["PMI_SIZE", "PMI_RANK"].contains(&asked).then(|| "1".into())), None);
    }
}
