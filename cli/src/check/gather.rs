//! Bringing the ranks' summaries together, over whichever connections work.
//!
//! Each rank reports to the lowest rank that it is connected to, and tells the others below it that it has nothing for
//! them. A rank with none below it has the summary of all that it can reach: in a healthy job, that is rank 0 alone.

use std::time::Instant;

use anyhow::Result;
use weftline::{EndpointState, Job, Pattern, PeerId, Tag, Worker};

use super::summary::Summary;
use super::trade::others;

/// The tags of one gathering.
#[derive(Clone, Copy)]
pub struct Round {
    pub report: Tag,
    pub verdict: Tag,
}

fn receive(worker: &mut Worker, pattern: Pattern, deadline: Option<Instant>) -> Result<Vec<u8>> {
    loop {
        if let Some(claim) = worker.claim(pattern)? {
            let mut bytes = vec![0; claim.status().len];
            worker.recv(claim, &mut bytes)?;
            return Ok(bytes);
        }
        // A send that has failed shows in the receive from the same peer.
        while worker.next_completion().is_some() {}
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        anyhow::ensure!(worker.wait_for_activity(left), "it has not reported in time");
    }
}

/// Returns whether every rank of the job has succeeded. `conclude` is called where a summary can go no further, before
/// the ranks in it hear the verdict and may exit.
///
/// Where dials have failed, two ranks may disagree on whether they are connected, so then there must be a `deadline`.
pub fn gather(
    worker: &mut Worker,
    job: &Job,
    round: Round,
    mut summary: Summary,
    deadline: Option<Instant>,
    conclude: impl FnOnce(&Summary),
) -> Result<bool> {
    let mut connected: Vec<(usize, PeerId)> = others(job).collect();
    connected.retain(|&(_, peer)| {
        worker.endpoint(peer).is_ok_and(|endpoint| matches!(endpoint.state(), EndpointState::Open))
    });
    let (below, above) = connected.split_at(connected.partition_point(|&(rank, _)| rank < job.rank()));
    for &(_, peer) in below.iter().skip(1) {
        worker.send_owned(peer, round.report, Vec::new(), 0);
    }
    let mut reporters = Vec::new();
    for &(rank, peer) in above {
        match receive(worker, Pattern::tagged(round.report).source(peer), deadline) {
            Ok(report) if report.is_empty() => {}
            Ok(report) => {
                summary.merge(serde_json::from_slice(&report)?);
                reporters.push(peer);
            }
            Err(error) => summary.add_failure((job.rank(), rank), &error.to_string(), None),
        }
    }
    let mut verdict = None;
    if let Some(&(rank, peer)) = below.first() {
        worker.send_owned(peer, round.report, serde_json::to_vec(&summary)?, 0);
        // The rank below has the same deadline, and answers when that has passed.
        let deadline = deadline.map(|deadline| deadline + super::PATIENCE);
        match receive(worker, Pattern::tagged(round.verdict).source(peer), deadline) {
            Ok(answer) => verdict = Some(answer == [1]),
            Err(error) => summary.add_failure((job.rank(), rank), &error.to_string(), None),
        }
    }
    let is_ok = verdict.unwrap_or_else(|| {
        conclude(&summary);
        summary.is_ok(job.size())
    });
    for peer in reporters {
        // A rank that has gone needs no verdict.
        _ = worker.send(peer, round.verdict, &[u8::from(is_ok)]);
    }
    Ok(is_ok)
}
