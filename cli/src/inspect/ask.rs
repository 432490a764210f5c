//! Getting snapshots from workers, many at a time.

use std::collections::{HashMap, HashSet};
use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use weftline::snapshot::{SOCKET_PREFIX, Snapshot};
use weftline_core::launch::peer_credentials;

use super::record::{Process, Worker};
use crate::output;

/// A worker that moves nothing for this long counts as standing still.
const OBSERVATION: Duration = Duration::from_secs(1);
/// Sockets that are open at once. The hard limit on descriptors may be 1,024.
const BATCH: usize = 900;
/// Several times the longest snapshot.
const LONGEST_ANSWER: u64 = 64 << 20;

/// By worker id: its snapshot, or `None` if it has not answered. Workers that have gone are left out.
pub type Answers = HashMap<String, Option<Snapshot>>;

/// Asks each worker twice, to tell those that stand still from those that move.
pub fn observe(mut processes: Vec<Process>, timeout: Duration) -> Result<Vec<Process>> {
    let Round { answers: mut first, last_answer } = ask(&processes, |_| true, timeout)?;
    if let Some(last_answer) = last_answer {
        std::thread::sleep(OBSERVATION.saturating_sub(last_answer.elapsed()));
    }
    let mut second = ask(&processes, |worker| matches!(first.get(&worker.id), Some(Some(_))), timeout)?.answers;
    for process in &mut processes {
        process.workers.retain_mut(|worker| {
            (worker.is_moving, worker.snapshot) = match (first.remove(&worker.id), second.remove(&worker.id)) {
                (Some(None), _) => (false, None),
                (Some(Some(before)), Some(Some(now))) => (before.activity != now.activity, Some(now)),
                // It has only just left the library.
                (Some(before), Some(None)) => (true, before),
                _ => return false,
            };
            true
        });
        let rank = process.snapshots().find_map(|snapshot| snapshot.rank);
        process.rank = rank.or(process.rank);
    }
    processes.retain(|process| !process.workers.is_empty());
    Ok(processes)
}

pub struct Round {
    pub answers: Answers,
    last_answer: Option<Instant>,
}

/// A worker that has been asked.
struct Question<'a> {
    process: &'a Process,
    worker: &'a Worker,
    socket: UnixStream,
    answer: Vec<u8>,
    /// When it was asked, or the last piece of its answer came.
    heard: Instant,
}

/// Asks the `wanted` workers once.
pub fn ask(processes: &[Process], wanted: impl Fn(&Worker) -> bool, timeout: Duration) -> Result<Round> {
    let workers = processes.iter().flat_map(|process| process.workers.iter().map(move |worker| (process, worker)));
    let mut unasked = workers.filter(|(_, worker)| wanted(worker));
    let (mut open, mut round) = (Vec::new(), Round { answers: Answers::new(), last_answer: None });
    // Parsing waits until the end, so that it does not use up the others' time.
    let (mut finished, mut answering) = (Vec::new(), HashSet::new());
    // An MPI may never poll some of its workers, so a process that has answered does not get a long timeout for those.
    let deadline = |question: &Question<'_>, answering: &HashSet<u32>| {
        question.heard + if answering.contains(&question.process.pid) { timeout.min(OBSERVATION) } else { timeout }
    };
    loop {
        while open.len() < BATCH
            && let Some((process, worker)) = unasked.next()
        {
            match connect(process, worker) {
                Ok(socket) => open.push(Question { process, worker, socket, answer: vec![], heard: Instant::now() }),
                // Earlier inspections fill its queue.
                Err(Errno::AGAIN) => _ = round.answers.insert(worker.id.clone(), None),
                Err(Errno::CONNREFUSED) => {}
                Err(cause) => return Err(cause).with_context(|| format!("cannot ask {}", process.full_name())),
            }
        }
        let Some(next) = open.iter().map(|question| deadline(question, &answering)).min() else { break };
        let mut set: Vec<_> = open.iter().map(|question| PollFd::new(&question.socket, PollFlags::IN)).collect();
        // An interrupted wait is only a short one.
        _ = rustix::event::poll(
            &mut set,
            Timespec::try_from(next.saturating_duration_since(Instant::now())).ok().as_ref(),
        );
        let are_ready: Vec<bool> = set.iter().map(|entry| !entry.revents().is_empty()).collect();
        let now = Instant::now();
        for (mut question, is_ready) in std::mem::take(&mut open).into_iter().zip(are_ready) {
            if is_ready && question.read_to_end() {
                round.last_answer = Some(now);
                answering.insert(question.process.pid);
                finished.push((question.process, question.worker, question.answer));
            } else if now >= deadline(&question, &answering) {
                round.answers.insert(question.worker.id.clone(), None);
            } else {
                open.push(question);
            }
        }
    }
    // A worker that ends while it is being asked hangs up without a word.
    for (process, worker, answer) in finished.into_iter().filter(|(.., answer)| !answer.is_empty()) {
        match serde_json::from_slice(&answer) {
            Ok(snapshot) => _ = round.answers.insert(worker.id.clone(), Some(snapshot)),
            Err(why) => output::complain(&format!("weftline: {} gave no whole snapshot: {why}\n", process.full_name())),
        }
    }
    Ok(round)
}

fn connect(process: &Process, worker: &Worker) -> Result<UnixStream, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(&socket, &SocketAddrUnix::new_abstract_name(format!("{SOCKET_PREFIX}{}", worker.id).as_bytes())?)?;
    // Once the worker has gone, anybody may take its socket's name.
    let is_its = peer_credentials(socket.as_fd()).is_some_and(|other| other.pid.unsigned_abs() == process.pid);
    if is_its { Ok(socket.into()) } else { Err(Errno::CONNREFUSED) }
}

impl Question<'_> {
    /// Reads what has come. Returns whether the answer is over.
    fn read_to_end(&mut self) -> bool {
        self.heard = Instant::now();
        let room = LONGEST_ANSWER - self.answer.len() as u64;
        !(&self.socket).take(room).read_to_end(&mut self.answer).is_err_and(|it| it.kind() == ErrorKind::WouldBlock)
    }
}
