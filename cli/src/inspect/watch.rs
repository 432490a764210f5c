//! `--watch`: the rates of each peer and transport, every second.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::Result;
use weftline::snapshot::{Bytes, Snapshot};

use super::ask::{Answers, ask};
use super::job::{Job, sort_into_jobs};
use super::record::Process;
use crate::output;

const INTERVAL: Duration = Duration::from_secs(1);
/// Without `--verbose`, only the busiest rows of a job are shown.
const MOST_ROWS: usize = 16;

/// Bytes out and in, and then frames out and in: counts, or rates.
type Flow = [u64; 4];

/// A worker's last snapshot, and when it came.
type History = BTreeMap<String, (Snapshot, Instant)>;

pub fn main(processes: &[Process], timeout: Duration, shows_all: bool) -> Result<()> {
    let (jobs, mut history) = (sort_into_jobs(processes), History::new());
    for round in 0.. {
        let now = Instant::now();
        let answers = ask(processes, |_| true, timeout)?.answers;
        if answers.is_empty() {
            break;
        }
        if round > 0 {
            if std::io::stdout().is_terminal() {
                output::clear_screen();
            }
            let most = if shows_all { usize::MAX } else { MOST_ROWS };
            jobs.iter().try_for_each(|job| output::print(&table(job, &history, &answers, now, most)))?;
        }
        history.extend(answers.into_iter().filter_map(|(id, snapshot)| Some((id, (snapshot?, now)))));
        std::thread::sleep(INTERVAL.saturating_sub(now.elapsed()));
    }
    output::print("Every worker has ended.\n")
}

/// By peer's id and transport.
fn flows(snapshot: &Snapshot) -> BTreeMap<(&str, &str), Flow> {
    let mut flows = BTreeMap::new();
    for peer in &snapshot.peers {
        for lane in &peer.lanes {
            let flow = [lane.bytes_sent, lane.bytes_received, lane.frames_sent, lane.frames_received];
            add(flows.entry((peer.worker.as_str(), lane.transport.as_str())).or_default(), flow);
        }
    }
    flows
}

fn add(sum: &mut Flow, flow: Flow) {
    *sum = std::array::from_fn(|at| sum[at].saturating_add(flow[at]));
}

fn table(job: &Job<'_>, history: &History, answers: &Answers, now: Instant, most: usize) -> String {
    let (mut rows, mut totals) = (Vec::new(), BTreeMap::<&str, Flow>::new());
    for process in &job.processes {
        for id in process.workers.iter().map(|worker| &worker.id) {
            let (Some(Some(snapshot)), Some((old, then))) = (answers.get(id), history.get(id)) else { continue };
            let (before, seconds) = (flows(old), (now - *then).as_secs_f64());
            let peers: BTreeMap<&str, _> = snapshot.peers.iter().map(|peer| (peer.worker.as_str(), peer)).collect();
            for (key @ (peer, transport), flow) in flows(snapshot) {
                let before = before.get(&key).copied().unwrap_or_default();
                let rates = std::array::from_fn(|at| (flow[at].saturating_sub(before[at]) as f64 / seconds) as u64);
                add(totals.entry(transport).or_default(), rates);
                rows.push((process.name(), job.name_of(peers[peer]), transport, rates));
            }
        }
    }
    rows.sort_by_key(|&(.., [sent, received, ..])| std::cmp::Reverse(sent.saturating_add(received)));

    let mut text = job.title() + "\n";
    let mut write_row = |own: &str, peer: &str, transport: &str, [a, b, c, d]: [String; 4]| {
        let transport = output::one_line(transport);
        _ = writeln!(text, "{own:15} {peer:24} {transport:9} {a:>10} {b:>10} {c:>12} {d:>12}");
    };
    let figures = |[a, b, c, d]: Flow| [Bytes(a).to_string(), Bytes(b).to_string(), c.to_string(), d.to_string()];
    write_row("", "peer", "transport", ["out/s", "in/s", "frames out/s", "frames in/s"].map(String::from));
    for (transport, rates) in totals {
        write_row("all", "all", transport, figures(rates));
    }
    for (own, peer, transport, rates) in rows.iter().take(most) {
        write_row(own, peer, transport, figures(*rates));
    }
    if rows.len() > most {
        _ = writeln!(text, "and {} slower ones, which --verbose shows", rows.len() - most);
    }
    let is_outside = |&member: &usize| {
        let mut own = job.processes[member].workers.iter().filter_map(|worker| answers.get(&worker.id)).peekable();
        own.peek().is_some() && own.all(Option::is_none)
    };
    let outside: Vec<usize> = (0..job.processes.len()).filter(is_outside).collect();
    if !outside.is_empty() {
        _ = writeln!(text, "outside the library: {}", job.list(outside));
    }
    text + "\n"
}
