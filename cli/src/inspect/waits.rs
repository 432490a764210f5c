//! Who waits for whom in one job.
//!
//! Only a member that has stood still counts as waiting. A busy program has unfinished operations all the time.

use std::collections::{BTreeSet, HashMap};

use weftline::snapshot::{Group, Kind, Matching, MpiEnvelope, Peer, Snapshot};

use super::departures::Departures;
use super::job::Job;
use super::record::Process;

/// What a member is doing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// None of its workers has answered.
    Outside,
    Moving,
    /// It makes progress, and has no unfinished operation.
    Idle,
    Waiting,
}

/// Whom an operation waits for, or whom a message is from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Target {
    Member(usize),
    /// Any source, or a rank of a communicator whose members are not known.
    Anyone,
    /// A place among the job's [`Departures`].
    Gone(usize),
    /// A worker that was not inspected, with its rank if that is known.
    Unseen(Option<usize>),
}

/// A group of operations or of messages, with its other end.
#[derive(Clone, Copy)]
pub struct Edge<'a> {
    pub snapshot: &'a Snapshot,
    pub group: &'a Group,
    /// The connection, if the group names a peer.
    pub peer: Option<&'a Peer>,
    pub target: Target,
}

pub struct Graph<'a> {
    pub job: &'a Job<'a>,
    /// By member. Only one that is waiting has waits and messages; its waits are oldest first for each worker.
    pub standings: Vec<Standing>,
    pub waits: Vec<Vec<Edge<'a>>>,
    pub messages: Vec<Vec<Edge<'a>>>,
    pub gone: Departures<'a>,
    /// By member: those that wait for it by name.
    waiters: Vec<Vec<usize>>,
}

impl<'a> Graph<'a> {
    pub fn new(job: &'a Job<'a>) -> Self {
        let gone = Departures::of(job);
        let waiters = vec![Vec::new(); job.processes.len()];
        let mut graph = Self { job, standings: vec![], waits: vec![], messages: vec![], gone, waiters };
        for process in &job.processes {
            graph.add_member(process);
        }
        graph
    }

    fn add_member(&mut self, process: &'a Process) {
        let is_moving = process.workers.iter().any(|worker| worker.is_moving);
        let (mut waits, mut messages) = (Vec::new(), Vec::new());
        for snapshot in process.snapshots().filter(|_| !is_moving) {
            let peers: HashMap<_, _> = snapshot.peers.iter().map(|peer| (peer.worker.as_str(), peer)).collect();
            let edge = |group: &'a Group| {
                let peer = group.peer.as_deref().and_then(|id| peers.get(id).copied());
                Edge { snapshot, group, peer, target: self.target_of(group, peer) }
            };
            waits.extend(snapshot.operations.groups.iter().map(edge));
            messages.extend(snapshot.unexpected.groups.iter().map(edge));
        }
        // A program that has other operations is only looking, and does not wait for its probe.
        if waits.iter().any(|wait| wait.group.kind != Kind::Probe) {
            waits.retain(|wait| wait.group.kind != Kind::Probe);
        }
        for wait in &waits {
            if let Target::Member(awaited) = wait.target {
                self.waiters[awaited].push(self.standings.len());
            }
        }
        self.standings.push(match process.snapshots().next() {
            None => Standing::Outside,
            Some(_) if is_moving => Standing::Moving,
            Some(_) if waits.is_empty() => Standing::Idle,
            Some(_) => Standing::Waiting,
        });
        self.waits.push(waits);
        self.messages.push(messages);
    }

    fn target_of(&self, group: &Group, peer: Option<&Peer>) -> Target {
        let (member, gone, rank) = match (group.peer.as_deref(), group.matching) {
            (Some(id), _) => (self.job.member_with_worker(id), self.gone.with_worker(id), peer.and_then(|it| it.rank)),
            (None, Matching::Mpi(MpiEnvelope { communicator: 0, source: Some(rank), .. })) => {
                (self.job.member_with_rank(rank), self.gone.with_rank(rank), Some(rank))
            }
            (None, _) => return Target::Anyone,
        };
        member.map(Target::Member).or(gone.map(Target::Gone)).unwrap_or(Target::Unseen(rank))
    }

    pub fn members(&self) -> std::ops::Range<usize> {
        0..self.standings.len()
    }

    pub fn members_that_are(&self, standing: Standing) -> impl Iterator<Item = usize> {
        self.members().filter(move |&member| self.standings[member] == standing)
    }

    /// Every wait, with the member whose it is.
    pub fn all_waits(&self) -> impl Iterator<Item = (usize, &Edge<'a>)> {
        self.waits.iter().enumerate().flat_map(|(member, waits)| waits.iter().map(move |wait| (member, wait)))
    }

    /// The members that have a wait for such a target.
    pub fn waiting_for(&self, is_target: impl Fn(Target) -> bool) -> BTreeSet<usize> {
        self.all_waits().filter(|(_, wait)| is_target(wait.target)).map(|(member, _)| member).collect()
    }

    pub fn is_awaited_by_name(&self, member: usize) -> bool {
        !self.waiters[member].is_empty()
    }

    /// Whether each rank of the job is a member or is gone, so that no other could send to any source.
    pub fn is_whole(&self) -> bool {
        self.job.has_ranks()
            && self.job.size().is_some_and(|size| self.standings.len() + self.gone.ranks().len() >= size)
    }

    /// These members, and all that wait for one of them by name, directly or through others.
    pub fn with_waiters(&self, members: impl IntoIterator<Item = usize>) -> BTreeSet<usize> {
        let (mut found, mut open) = (BTreeSet::new(), Vec::from_iter(members));
        while let Some(member) = open.pop() {
            if found.insert(member) {
                open.extend(&self.waiters[member]);
            }
        }
        found
    }

    /// A cycle of waits that `counts`, each with its member. Each waits for the next, and the last for the first.
    pub fn cycle(&self, counts: impl Fn(usize, &Edge<'a>) -> bool) -> Option<Vec<(usize, &Edge<'a>)>> {
        let mut is_done = vec![false; self.standings.len()];
        // A depth-first search. For each member on the path: its place there, and the index of its current wait.
        let mut places = vec![None; self.standings.len()];
        for start in self.members() {
            let mut path = vec![(start, 0)];
            while let Some(&(member, index)) = path.last() {
                let depth = path.len() - 1;
                places[member] = Some(depth);
                let Some(wait) = self.waits[member].get(index).filter(|_| !is_done[member]) else {
                    is_done[member] = true;
                    path.pop();
                    continue;
                };
                match wait.target {
                    Target::Member(next) if !is_done[next] && counts(member, wait) => match places[next] {
                        Some(place) => {
                            return Some(
                                path[place..].iter().map(|&(at, index)| (at, &self.waits[at][index])).collect(),
                            );
                        }
                        None => path.push((next, 0)),
                    },
                    _ => path[depth].1 += 1,
                }
            }
        }
        None
    }

    /// An edge's group in words, with its other end named as the job knows it.
    pub fn describe(&self, edge: &Edge<'_>) -> String {
        edge.group.describe(&self.other_end(edge))
    }

    pub fn other_end(&self, edge: &Edge<'_>) -> String {
        match edge.target {
            Target::Member(member) => self.job.processes[member].name(),
            Target::Gone(place) => self.gone.all[place].name.clone(),
            _ => edge.snapshot.other_end(edge.group),
        }
    }
}
