//! The causes of a hang, read off a job's graph of waits.
//!
//! A finding is a *cause* if the job cannot be expected to go on by itself, or if most of it waits for a few ranks.
//! It is a *note* if a healthy job looks the same at times.

use std::collections::{BTreeSet, HashMap};

use serde::Serialize;
use weftline::snapshot::{Kind, Matching, MpiEnvelope, Peer, PeerState, Wait};

use super::record::State;
use super::waits::{Edge, Graph, Standing, Target};
use crate::{output, words};

/// The lines of evidence under a finding.
const MOST_LINES: usize = 4;

/// In the order in which they are printed: each may explain those after it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    StalledPath,
    SendCycle,
    TagMismatch,
    Exited,
    Deadlock,
    Computing,
    Idle,
    NotInspected,
}

#[derive(Serialize)]
pub struct Finding {
    cause: Cause,
    /// The ranks at which the trouble lies, and those that wait because of it. Process ids stand in for missing ranks.
    ranks: BTreeSet<usize>,
    waiting: BTreeSet<usize>,
    pub text: String,
    pub evidence: Vec<String>,
    #[serde(skip)]
    is_likely: bool,
}

pub struct Diagnosis {
    /// The likeliest first.
    pub causes: Vec<Finding>,
    pub notes: Vec<Finding>,
}

impl Diagnosis {
    pub fn of(graph: &Graph<'_>) -> Self {
        let examination = Examination::new(graph);
        let mut findings = vec![
            examination.stalled_path(),
            examination.send_cycle(),
            examination.tag_mismatch(),
            examination.exited(),
        ];
        // Those explain the cycles that they bring about.
        if !findings.iter().flatten().any(|finding| finding.is_likely) {
            findings.push(examination.deadlock());
        }
        findings.extend([examination.computing(), examination.idle(), examination.not_inspected()]);
        let (causes, notes) = findings.into_iter().flatten().partition(|finding| finding.is_likely);
        Self { causes, notes }
    }
}

struct Examination<'a> {
    graph: &'a Graph<'a>,
    /// The members that may yet act by themselves, and all that wait for one, or for a worker that was not inspected.
    hopeful: BTreeSet<usize>,
    moving: usize,
}

/// The first few of `lines`, and then how many more there are.
fn first_lines(lines: impl ExactSizeIterator<Item = String>) -> Vec<String> {
    let rest = lines.len().saturating_sub(MOST_LINES);
    lines.take(MOST_LINES).chain((rest > 0).then(|| format!("and {rest} more"))).collect()
}

fn one_or_many<'t>(count: usize, one: &'t str, many: &'t str) -> &'t str {
    if count == 1 { one } else { many }
}

fn envelope(edge: &Edge<'_>) -> Option<MpiEnvelope> {
    if let Matching::Mpi(envelope) = edge.group.matching { Some(envelope) } else { None }
}

/// Whether the program has chosen the group's tag.
fn has_own_tag(edge: &Edge<'_>) -> bool {
    match edge.group.matching {
        Matching::Mpi(envelope) => !envelope.is_collective,
        matching => matches!(matching, Matching::Tagged { .. } | Matching::OtherTags),
    }
}

impl<'a> Examination<'a> {
    fn new(graph: &'a Graph<'a>) -> Self {
        let active: Vec<usize> =
            graph.members_that_are(Standing::Outside).chain(graph.members_that_are(Standing::Moving)).collect();
        let unseen = graph.waiting_for(|target| matches!(target, Target::Unseen(_)));
        let anyone_may_act = !active.is_empty() || !graph.is_whole();
        let anyone = graph.waiting_for(|target| target == Target::Anyone && anyone_may_act);
        let hopeful = graph.with_waiters(active.into_iter().chain(unseen).chain(anyone));
        Self { graph, hopeful, moving: graph.members_that_are(Standing::Moving).count() }
    }

    fn name(&self, member: usize) -> String {
        self.graph.job.processes[member].name()
    }

    /// `ranks 0-2 wait`.
    fn they_wait(&self, members: &BTreeSet<usize>) -> String {
        format!("{} {}", self.graph.job.list(members.iter().copied()), one_or_many(members.len(), "waits", "wait"))
    }

    fn wait_line(&self, member: usize, wait: &Edge<'_>) -> String {
        format!("{}: {}", self.name(member), wait.group.describe_wait(&self.graph.other_end(wait)))
    }

    /// A likely finding at these members, for which all wait that wait for one of them.
    fn finding(&self, cause: Cause, members: &BTreeSet<usize>, text: String, evidence: Vec<String>) -> Finding {
        let (graph, job) = (self.graph, self.graph.job);
        let waiting = graph.with_waiters(members.iter().copied());
        let waiting = job.numbers(waiting.into_iter().filter(|&member| graph.standings[member] == Standing::Waiting));
        Finding { cause, ranks: job.numbers(members.iter().copied()), waiting, text, evidence, is_likely: true }
    }

    /// The transport's word that a path does not deliver, or a wait for a connection with a worker that makes progress.
    fn stalled_path(&self) -> Option<Finding> {
        let (graph, job) = (self.graph, self.graph.job);
        let mut stalls: Vec<(usize, &Peer, String)> = Vec::new();
        for member in graph.members() {
            for peer in job.processes[member].snapshots().flat_map(|snapshot| &snapshot.peers) {
                let lane = peer.lanes.iter().find_map(|lane| Some((lane, lane.stall.as_ref()?)));
                if let Some((lane, stall)) = lane {
                    stalls.push((member, peer, format!("{} {}: {stall}", lane.transport, lane.path)));
                } else if peer.state == PeerState::Searching {
                    let tried = peer.reason.as_deref().unwrap_or_default();
                    stalls.push((member, peer, format!("it has lost its last path, and looks for another: {tried}")));
                }
            }
        }
        for (member, wait) in graph.all_waits() {
            let (Some(peer), Target::Member(other)) = (wait.peer, wait.target) else { continue };
            let stands_still = job.processes[other]
                .workers
                .iter()
                .any(|worker| worker.id == peer.worker && worker.snapshot.is_some() && !worker.is_moving);
            if stands_still && matches!(peer.state, PeerState::Connecting | PeerState::Failed) {
                let tried = peer.reason.as_deref().unwrap_or_default();
                stalls.push((member, peer, format!("there is no connection, although both make progress: {tried}")));
            }
        }
        stalls.sort_by_key(|&(member, peer, _)| (member, &peer.worker));
        stalls.dedup_by_key(|&mut (member, peer, _)| (member, &peer.worker));

        let far_end = |peer: &Peer| match job.member_with_worker(&peer.worker) {
            Some(member) => job.processes[member].full_name(),
            None => output::one_line(&peer.name),
        };
        let &(first, first_peer, _) = stalls.first()?;
        let text = format!("the path from {} to {} is stalled", job.processes[first].full_name(), far_end(first_peer));
        let line = |(member, peer, why): &(usize, &Peer, String)| {
            output::one_line(&format!("{} to {}: {}", self.name(*member), peer.name, why))
        };
        let ends = stalls.iter().flat_map(|(member, peer, _)| [Some(*member), job.member_with_worker(&peer.worker)]);
        let mut finding =
            self.finding(Cause::StalledPath, &ends.flatten().collect(), text, first_lines(stalls.iter().map(line)));
        finding.ranks.extend(stalls.iter().filter_map(|(_, peer, _)| peer.rank).filter(|_| job.has_ranks()));
        Some(finding)
    }

    fn cycle_finding(&self, cause: Cause, cycle: &[(usize, &Edge<'_>)], text: &str) -> Finding {
        let members: BTreeSet<usize> = cycle.iter().map(|&(member, _)| member).collect();
        let verb = one_or_many(members.len(), "waits for itself", "wait for each other");
        let text = format!("{} {verb} {text}", self.graph.job.list(members.iter().copied()));
        self.finding(cause, &members, text, first_lines(cycle.iter().map(|&(at, wait)| self.wait_line(at, wait))))
    }

    fn send_cycle(&self) -> Option<Finding> {
        let is_blocked_send = |wait: &Edge<'_>| {
            wait.group.kind == Kind::Send && matches!(wait.group.waits_for, Wait::Credit | Wait::Receive)
        };
        let cycle = self.graph.cycle(|_, wait| is_blocked_send(wait))?;
        let lacks_credit = cycle.iter().any(|(_, wait)| wait.group.waits_for == Wait::Credit);
        let why = if lacks_credit { "are out of credit" } else { "each need their receive" };
        let text = format!("in a cycle of sends that {why}; post the receives first, or use MPI_Sendrecv or a scope");
        // A rank that also waits for something else may be about to post its receive once it has that.
        let waits_for_more = |member: usize| !self.graph.waits[member].iter().all(is_blocked_send);
        let is_likely = !cycle.iter().any(|&(member, _)| waits_for_more(member) && self.hopeful.contains(&member));
        Some(Finding { is_likely, ..self.cycle_finding(Cause::SendCycle, &cycle, &text) })
    }

    /// A member's first receive that has not matched although its source has sent a message, and that message.
    fn mismatch_of(&self, member: usize) -> Option<(&'a Edge<'a>, &'a Edge<'a>)> {
        let messages = || {
            let all = self.graph.messages[member].iter().rev();
            all.filter(|message| message.group.kind == Kind::Message && has_own_tag(message))
        };
        let source_of = |edge: &Edge<'_>| envelope(edge).and_then(|it| Some((it.communicator, it.source?)));
        let by_sender: HashMap<_, _> = messages().map(|message| (message.target, message)).collect();
        let by_source: HashMap<_, _> = messages().map(|message| (source_of(message), message)).collect();
        let oldest = messages().next_back()?;
        let receives = self.graph.waits[member].iter().filter(|wait| wait.group.waits_for == Wait::Message);
        receives.filter(|wait| has_own_tag(wait)).find_map(|wait| match (wait.target, source_of(wait)) {
            (Target::Anyone, None) => Some((wait, oldest)),
            (Target::Anyone, source) => Some((wait, *by_source.get(&source)?)),
            (Target::Unseen(None), _) => None,
            (sender, _) => Some((wait, *by_sender.get(&sender)?)),
        })
    }

    /// Whether the sender of a message cannot be expected to send `receiver` another.
    fn is_done_sending(&self, sender: Target, receiver: usize) -> bool {
        let Target::Member(sender) = sender else {
            return matches!(sender, Target::Gone(place) if !self.graph.gone.all[place].has_failed);
        };
        match self.graph.standings[sender] {
            Standing::Moving => false,
            Standing::Idle => true,
            Standing::Outside => self.graph.job.processes[sender].state == State::Sleeping,
            Standing::Waiting => {
                !self.hopeful.contains(&sender)
                    || self.graph.waits[sender].iter().all(|wait| wait.target == Target::Member(receiver))
            }
        }
    }

    fn tag_mismatch(&self) -> Option<Finding> {
        let graph = self.graph;
        let waiting = graph.members_that_are(Standing::Waiting);
        let all: Vec<_> = waiting.filter_map(|member| Some((member, self.mismatch_of(member)?))).collect();
        let (likely, unlikely): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|(member, (_, message))| self.is_done_sending(message.target, *member));
        let is_likely = !likely.is_empty();
        let mismatches = if is_likely { likely } else { unlikely };
        let &(first, (wait, message)) = mismatches.first()?;
        let text = format!(
            "{} waits for {} from {}, but {} has sent {}",
            self.name(first),
            wait.group.matching,
            graph.other_end(wait),
            graph.other_end(message),
            message.group.matching
        );
        let line = |&(member, (wait, message)): &(usize, (&Edge<'_>, &Edge<'_>))| {
            format!("{}; unreceived: {}", self.wait_line(member, wait), graph.describe(message))
        };
        let receivers = mismatches.iter().map(|&(member, _)| member).collect();
        let mut finding = self.finding(Cause::TagMismatch, &receivers, text, first_lines(mismatches.iter().map(line)));
        for (_, (_, message)) in &mismatches {
            match message.target {
                Target::Member(sender) => finding.ranks.extend(graph.job.numbers([sender])),
                _ => finding.ranks.extend(message.peer.and_then(|peer| peer.rank)),
            }
        }
        Some(Finding { is_likely, ..finding })
    }

    fn exited(&self) -> Option<Finding> {
        let graph = self.graph;
        let place_of = |target| if let Target::Gone(place) = target { Some(place) } else { None };
        let mut places: BTreeSet<usize> = graph.all_waits().filter_map(|(_, wait)| place_of(wait.target)).collect();
        let mut waiting = graph.waiting_for(|target| place_of(target).is_some());
        // Ranks may finish at different times, so one that has left in good order is blamed only if no other can send.
        let of_anyone = graph.waiting_for(|target| target == Target::Anyone);
        if places.is_empty() && self.moving == 0 && !of_anyone.is_empty() {
            let is_hopeless = of_anyone.is_disjoint(&self.hopeful);
            places.extend(graph.gone.ranks().filter(|&place| graph.gone.all[place].has_failed || is_hopeless));
            waiting = of_anyone;
        }
        let gone: Vec<_> = places.into_iter().map(|place| &graph.gone.all[place]).collect();
        let (first, ranks) = (gone.first()?, gone.iter().filter_map(|it| it.rank).collect::<BTreeSet<_>>());
        let (waiting, count) = (graph.with_waiters(waiting), ranks.len().max(1));
        let text = format!(
            "{} {} {}, and {} for {}",
            if ranks.is_empty() { first.name.clone() } else { words::ranks(&ranks) },
            one_or_many(count, "has", "have"),
            match (gone.iter().all(|it| it.has_failed), graph.job.is_all_here()) {
                (true, true) => "exited",
                (true, false) => "exited or become unreachable",
                (false, _) => "exited or finalized",
            },
            self.they_wait(&waiting),
            one_or_many(count, "it", "them")
        );
        let evidence = first_lines(gone.iter().map(|it| it.evidence.clone()));
        Some(Finding { ranks, ..self.finding(Cause::Exited, &waiting, text, evidence) })
    }

    fn deadlock(&self) -> Option<Finding> {
        let graph = self.graph;
        if let Some(cycle) = graph.cycle(|member, _| !self.hopeful.contains(&member)) {
            return Some(self.cycle_finding(Cause::Deadlock, &cycle, "in a cycle"));
        }
        let members: BTreeSet<usize> = graph.members().collect();
        if !self.hopeful.is_empty() || graph.members_that_are(Standing::Waiting).count() < members.len() {
            return None;
        }
        // Servers that have no request to serve all wait for any source.
        let names_source =
            |wait: &Edge<'_>| wait.peer.is_some() || envelope(wait).is_some_and(|it| it.source.is_some());
        let is_likely = graph.all_waits().any(|(_, wait)| names_source(wait));
        let text = "every rank waits, and none is left to send".into();
        Some(Finding { is_likely, ..self.finding(Cause::Deadlock, &members, text, Vec::new()) })
    }

    /// A finding that others wait for the members with this standing. `says` is for one of them, and for several.
    fn awaited(&self, cause: Cause, standing: Standing, says: [&str; 2]) -> Option<(Finding, BTreeSet<usize>)> {
        let (graph, job) = (self.graph, self.graph.job);
        let (named, unnamed): (BTreeSet<usize>, _) =
            graph.members_that_are(standing).partition(|&member| graph.is_awaited_by_name(member));
        let counts_anyone = standing == Standing::Outside && job.has_ranks();
        let of_anyone = graph.waiting_for(|target| target == Target::Anyone && counts_anyone);
        let awaited = if named.is_empty() && !of_anyone.is_empty() { unnamed } else { named };
        let &first = awaited.first()?;
        let waiting = &graph.with_waiters(awaited.iter().copied().chain(of_anyone)) - &awaited;
        let text = format!(
            "{} for {}, which {}",
            self.they_wait(&waiting),
            if awaited.len() == 1 { job.processes[first].full_name() } else { job.list(awaited.iter().copied()) },
            one_or_many(awaited.len(), says[0], says[1])
        );
        let is_likely = waiting.len() >= awaited.len() + self.moving;
        let (ranks, waiting) = (job.numbers(awaited.iter().copied()), job.numbers(waiting));
        Some((Finding { cause, ranks, waiting, text, evidence: Vec::new(), is_likely }, awaited))
    }

    fn computing(&self) -> Option<Finding> {
        let says = ["is outside the library", "are outside the library"];
        let (finding, awaited) = self.awaited(Cause::Computing, Standing::Outside, says)?;
        let line = |&member: &usize| {
            let process = self.graph.job.processes[member];
            let doing = match process.state {
                State::Running => "is computing",
                State::Sleeping => "sleeps, or is blocked in a system call",
                State::Stopped => "was stopped by a signal or a debugger",
            };
            format!("{} {doing}; `gdb -p {}` on {} shows where", process.name(), process.pid, process.host)
        };
        Some(Finding { evidence: first_lines(awaited.iter().map(|member| output::one_line(&line(member)))), ..finding })
    }

    fn idle(&self) -> Option<Finding> {
        let says = [
            "makes progress but has no operation: it has skipped a call, or is in MPI_Finalize",
            "make progress but have no operation: they have skipped a call, or are in MPI_Finalize",
        ];
        self.awaited(Cause::Idle, Standing::Idle, says).map(|(finding, _)| finding)
    }

    fn not_inspected(&self) -> Option<Finding> {
        let graph = self.graph;
        let unseen = graph.all_waits().filter(|(_, wait)| matches!(wait.target, Target::Unseen(_)));
        let unseen: Vec<_> = unseen.map(|(_, wait)| wait).collect();
        let rank_of = |wait: &&Edge<'_>| if let Target::Unseen(rank) = wait.target { rank } else { None };
        let (first, ranks) = (unseen.first()?, unseen.iter().filter_map(rank_of).collect::<BTreeSet<_>>());
        let waiting = graph.with_waiters(graph.waiting_for(|target| matches!(target, Target::Unseen(_))));
        let text = format!(
            "{} for {}, which {} not inspected; unless {} exited, gather --json from every host",
            self.they_wait(&waiting),
            if ranks.is_empty() { graph.other_end(first) } else { words::ranks(&ranks) },
            one_or_many(ranks.len().max(1), "was", "were"),
            one_or_many(ranks.len().max(1), "it has", "they have"),
        );
        Some(Finding { ranks, is_likely: false, ..self.finding(Cause::NotInspected, &waiting, text, Vec::new()) })
    }
}
