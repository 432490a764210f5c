//! Finding the processes that have workers, and what /proc says of each. Nothing here needs a process to answer.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, geteuid};
use weftline::snapshot::SOCKET_PREFIX;
use weftline_core::launch::{self, RANK_VARIABLES};

use super::record::{Launch, Process, State, Worker};
use crate::{output, words};

/// Workers' ids, by what a descriptor of their listening socket links to.
type Sockets = HashMap<PathBuf, String>;

/// The processes that have workers, among `chosen` and their descendants, or else among this user's.
pub fn processes(chosen: &[Pid]) -> Result<Vec<Process>> {
    let namespace_of = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).ok();
    let (own_namespace, mut sockets_by_namespace) = (namespace_of("self"), HashMap::new());
    let (mut found, mut elsewhere) = (Vec::new(), BTreeSet::new());
    let candidates = candidates(chosen)?;
    for &pid in &candidates {
        let namespace = namespace_of(&pid.to_string());
        let is_near = namespace == own_namespace;
        let sockets = sockets_by_namespace.entry(namespace).or_insert_with(|| listening_sockets(pid));
        match workers_of(pid, sockets) {
            Err(cause) if chosen.contains(&pid) => {
                bail!("cannot look at process {pid}: {cause}; only its own user and root can inspect it")
            }
            Ok(workers) if !workers.is_empty() && is_near => found.extend(describe(pid, workers)),
            Ok(workers) if !workers.is_empty() => _ = elsewhere.insert(pid.as_raw_pid() as usize),
            _ => {}
        }
    }
    if let Some(first) = elsewhere.first() {
        let (pids, cure) = (words::runs(&elsewhere), format!("nsenter --net --target {first} weftline inspect"));
        output::complain(&format!(
            "weftline: left out, as they are in another network namespace: {pids}; try `{cure}`\n"
        ));
    }
    for Process { job, .. } in &mut found {
        let has_launcher = |pid: &Pid| Some(pid.as_raw_pid().unsigned_abs()) == job.launcher;
        job.is_all_here &= elsewhere.is_empty() && (chosen.is_empty() || candidates.iter().any(has_launcher));
    }
    let names = || chosen.iter().map(Pid::to_string).collect::<Vec<_>>().join(", ");
    ensure!(chosen.is_empty() || !found.is_empty(), "process {} has no weftline worker, nor has a descendant", names());
    Ok(found)
}

fn candidates(chosen: &[Pid]) -> Result<Vec<Pid>> {
    let pid_of = |entry: io::Result<fs::DirEntry>| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?);
    let all: Vec<Pid> = fs::read_dir("/proc").context("cannot list /proc")?.filter_map(pid_of).collect();
    if let Some(absent) = chosen.iter().find(|pid| !all.contains(pid)) {
        bail!("there is no process {absent}");
    }
    let is_wanted = |&pid: &Pid| match chosen {
        [] => fs::metadata(format!("/proc/{pid}")).is_ok_and(|folder| folder.uid() == geteuid().as_raw()),
        _ => std::iter::successors(Some(pid), |&pid| launch::parent_of(pid)).any(|pid| chosen.contains(&pid)),
    };
    Ok(all.into_iter().filter(is_wanted).collect())
}

/// The workers' sockets in the network namespace of a process.
fn listening_sockets(pid: Pid) -> Sockets {
    const LISTENS: &str = "00010000";
    let table = read(pid, "net/unix").unwrap_or_default();
    let socket = |line: &str| {
        let [_, _, _, LISTENS, _, _, inode, name] = line.split_ascii_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        Some((format!("socket:[{inode}]").into(), name.strip_prefix('@')?.strip_prefix(SOCKET_PREFIX)?.to_owned()))
    };
    table.lines().filter_map(socket).collect()
}

fn workers_of(pid: Pid, sockets: &Sockets) -> io::Result<Vec<Worker>> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))?.take_while(|_| !sockets.is_empty());
    let ids = descriptors.filter_map(|entry| sockets.get(&fs::read_link(entry.ok()?.path()).ok()?));
    let worker = |id: &String| Worker { id: id.clone(), is_moving: false, snapshot: None };
    Ok(ids.collect::<BTreeSet<_>>().into_iter().map(worker).collect())
}

fn read(pid: Pid, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).ok()?).into_owned())
}

fn program_of(pid: Pid) -> Option<String> {
    Some(read(pid, "comm")?.trim_end_matches('\n').into())
}

/// `None` if the process has ended meanwhile.
fn describe(pid: Pid, workers: Vec<Worker>) -> Option<Process> {
    let state_of = |thread: io::Result<fs::DirEntry>| {
        // The state follows the thread's name, which stands in parentheses and may hold any character.
        let stat = read(pid, &format!("task/{}/stat", thread.ok()?.file_name().display()))?;
        Some(match stat.rsplit_once(") ")?.1.chars().next()? {
            'R' => State::Running,
            'T' | 't' => State::Stopped,
            _ => State::Sleeping,
        })
    };
    let state = fs::read_dir(format!("/proc/{pid}/task")).ok()?.filter_map(state_of).min()?;
    let program = program_of(pid)?;
    let (rank, job) = launch_of(pid, &read(pid, "environ")?).unzip();
    let (host, pid, job) = (launch::host_name(), pid.as_raw_pid().unsigned_abs(), job.unwrap_or_default());
    Some(Process { host, pid, program, state, rank, job, workers })
}

/// The rank and the job that a launcher has put in a process's environment.
fn launch_of(pid: Pid, environment: &str) -> Option<(usize, Launch)> {
    let variables: HashMap<&str, &str> = environment.split('\0').filter_map(|entry| entry.split_once('=')).collect();
    let get = |name: &str| variables.get(name).copied().filter(|value| !value.is_empty());
    let number = |text: &str| Some(text.trim().parse::<u32>().ok()? as usize);
    let (variable, rank) = RANK_VARIABLES.into_iter().find_map(|name| Some((name, get(name)?)))?;
    let (name, size) = match variable {
        "WEFTLINE_RANK" => (get("WEFTLINE_RENDEZVOUS").map(String::from), get("WEFTLINE_RANKS")),
        "PMI_RANK" => (get("PMI_JOBID").map(String::from), get("PMI_SIZE")),
        "SLURM_PROCID" => {
            let step = get("SLURM_JOB_ID").zip(get("SLURM_STEP_ID"));
            (step.map(|(job, step)| format!("{job}.{step}")), get("SLURM_STEP_NUM_TASKS"))
        }
        _ => (get("PMIX_NAMESPACE").map(String::from), get("OMPI_COMM_WORLD_SIZE").or(get("SLURM_STEP_NUM_TASKS"))),
    };
    let launcher = launch::launcher_above(launch::parent_of(pid), variable, OsStr::new(rank));
    let is_all_here = match get("OMPI_COMM_WORLD_LOCAL_SIZE").or(get("MPI_LOCALNRANKS")) {
        _ if variable == "WEFTLINE_RANK" => launcher.and_then(program_of).is_some_and(|name| name == "weftline"),
        local_size => local_size.is_some() && local_size == size,
    };
    let launcher = launcher.map(|launcher| launcher.as_raw_pid().unsigned_abs());
    Some((number(rank)?, Launch { name, launcher, size: size.and_then(number), is_all_here }))
}
