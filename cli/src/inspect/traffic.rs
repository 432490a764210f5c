//! The picture of the bytes between a job's ranks.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use weftline::snapshot::Peer;

use super::job::Job;
use crate::matrix::{Figure, Matrix};

/// The bytes of one direction and transport, as each end has counted them.
#[derive(Default)]
struct Counts {
    sent: f64,
    received: f64,
}

pub fn draw(path: &Path, job: &Job<'_>) -> Result<()> {
    // Processes without ranks take their rows in order.
    let row_of = |member: usize| job.processes[member].rank.unwrap_or(member);
    let row_of_peer =
        |peer: &Peer| job.member_with_worker(&peer.worker).map(row_of).or(peer.rank.filter(|_| job.has_ranks()));
    let mut counts: HashMap<(usize, usize, &str), Counts> = HashMap::new();
    for (member, process) in job.processes.iter().enumerate() {
        for peer in process.snapshots().flat_map(|snapshot| &snapshot.peers) {
            let (own, Some(other)) = (row_of(member), row_of_peer(peer)) else { continue };
            for lane in &peer.lanes {
                counts.entry((own, other, &lane.transport)).or_default().sent += lane.bytes_sent as f64;
                counts.entry((other, own, &lane.transport)).or_default().received += lane.bytes_received as f64;
            }
        }
    }
    let last = counts.keys().map(|&(from, ..)| from).chain((0..job.processes.len()).map(row_of)).max().unwrap_or(0);
    let mut matrix = Matrix::new(Figure::Bytes, job.size().unwrap_or(0).max(last + 1));
    for ((from, to, transport), Counts { sent, received }) in counts {
        // One end may not have answered, and bytes that are copied directly count only where they were asked for.
        matrix.add(from, to, transport, sent.max(received));
    }
    let kind = if job.has_ranks() { "ranks" } else { "processes" };
    let label = |row: usize| match job.processes.get(row) {
        Some(process) if !job.has_ranks() => process.pid.to_string(),
        _ => row.to_string(),
    };
    matrix.draw(path, &format!("Bytes between the {kind} of {}", job.processes[0].program), label)
}
