//! An inspection in words: for each job a summary that fits a screen, and the snapshots.

use std::fmt::Write;

use indexmap::IndexMap;

use super::diagnosis::{Diagnosis, Finding};
use super::job::Job;
use super::waits::{Graph, Standing};

/// The lines that say who waits for whom, in all and for one member.
const MOST_WAITS: usize = 10;
const MOST_WAITS_OF_A_MEMBER: usize = 3;

pub fn summary(graph: &Graph<'_>, diagnosis: &Diagnosis) -> String {
    let mut text = graph.job.title() + "\n";
    for (standing, words) in [
        (Standing::Waiting, "waiting"),
        (Standing::Outside, "outside the library"),
        (Standing::Idle, "making progress, with no operation"),
        (Standing::Moving, "communicating"),
    ] {
        if graph.members_that_are(standing).next().is_some() {
            _ = writeln!(text, "  {words}: {}", graph.job.list(graph.members_that_are(standing)));
        }
    }
    text += if diagnosis.causes.is_empty() { "\nNo fault was found.\n" } else { "\n" };
    for (place, cause) in diagnosis.causes.iter().enumerate() {
        write_finding(&mut text, if place == 0 { "Likely cause" } else { "Also" }, cause);
    }
    for note in &diagnosis.notes {
        write_finding(&mut text, "Note", note);
    }
    text + &waits(graph)
}

fn write_finding(text: &mut String, title: &str, finding: &Finding) {
    _ = writeln!(text, "{title}: {}.", finding.text);
    for line in &finding.evidence {
        _ = writeln!(text, "  {line}");
    }
}

/// Members whose waits read the same share a line. The oldest waits come first, as the others tend to follow from them.
fn waits(graph: &Graph<'_>) -> String {
    let mut lines: IndexMap<String, (Vec<usize>, u64)> = IndexMap::new();
    for member in graph.members() {
        for wait in graph.waits[member].iter().take(MOST_WAITS_OF_A_MEMBER) {
            let line = format!("{}, waiting for {}", graph.describe(wait), wait.group.waits_for);
            let (members, age) = lines.entry(line).or_default();
            members.push(member);
            *age = wait.group.age_ms.unwrap_or(0).max(*age);
        }
    }
    lines.sort_by_key(|_, (members, age)| std::cmp::Reverse((*age / 1000, members.len())));
    let mut text = String::from(if lines.is_empty() { "" } else { "\nWho waits for whom:\n" });
    for (line, (members, age)) in lines.iter().take(MOST_WAITS) {
        _ = writeln!(text, "  {}: {line} for {:.1} s", graph.job.list(members.iter().copied()), *age as f64 / 1e3);
    }
    if lines.len() > MOST_WAITS {
        let rest = lines.values().skip(MOST_WAITS).flat_map(|(members, _)| members.iter().copied());
        _ = writeln!(text, "  and further waits of {}", graph.job.list(rest));
    }
    text
}

pub fn snapshots(job: &Job<'_>) -> String {
    let mut text = String::new();
    for process in &job.processes {
        for worker in &process.workers {
            _ = write!(text, "\n{}: ", process.full_name());
            let Some(mut snapshot) = worker.snapshot.clone() else {
                _ = writeln!(text, "worker {:.8} does not answer", crate::output::one_line(&worker.id));
                continue;
            };
            // The line names the rank already.
            snapshot.rank = None;
            for peer in &mut snapshot.peers {
                peer.name = job.name_of(peer);
            }
            _ = writeln!(text, "{snapshot}");
        }
    }
    text
}
