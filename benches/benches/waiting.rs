//! What waiting costs: a sleeper's share of a core, a token among more ranks than cores, and threads against processes.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use weftline::{Job, Pattern, PeerId, Result, Tag, Worker};
use weftline_benches::{median, pin};

/// Tells a process which rank's job to do.
const ROLE: &str = "WAITING_ROLE";

/// Passes a token round the ring for a while, and returns the microseconds of a hop.
fn ring(worker: &mut Worker, rank: usize, peers: &[PeerId], laps: usize) -> Result<f64> {
    let (next, previous) = (peers[(rank + 1) % peers.len()], peers[(rank + peers.len() - 1) % peers.len()]);
    let (mut token, mut start) = ([0; 8], Instant::now());
    for lap in 0..laps + laps / 10 {
        if lap == laps / 10 {
            start = Instant::now();
        }
        if rank == 0 {
            worker.send(next, Tag(1), &token)?;
        }
        worker.recv(Pattern::tagged(Tag(1)).source(previous), &mut token)?;
        if rank > 0 {
            worker.send(next, Tag(1), &token)?;
        }
    }
    Ok(start.elapsed().as_secs_f64() * 1e6 / (laps * peers.len()) as f64)
}

fn pair_laps(transport: &str) -> usize {
    if transport == "shm" { 200_000 } else { 5000 }
}

fn play(role: &str) -> Result<()> {
    let mut worker = weftline::context()?.worker()?;
    let job = Job::join(&mut worker)?;
    let own = [job.rank()];
    pin(if role == "pair" { &own } else { &[0, 1] });
    let laps = if role == "pair" { pair_laps(&std::env::var("WEFTLINE_TRANSPORTS").unwrap_or_default()) } else { 2000 };
    let mut figure = ring(&mut worker, job.rank(), job.peers(), laps)?;
    if role == "sleep" {
        let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).expect("it is not negative");
        let (before, nap) = (used(), Duration::from_secs(2 + job.rank() as u64));
        worker.wait_any(Some(nap));
        figure = 100.0 * (used() - before).div_duration_f64(nap);
    }
    println!("{figure}");
    Ok(())
}

/// Rank 0's figure.
fn in_processes(role: &str, ranks: usize, transport: &str) -> f64 {
    let folder = tempfile::tempdir().expect("there is a temporary folder");
    let start = |rank: usize| {
        let mut command = Command::new(std::env::current_exe().expect("it exists"));
        command.env(ROLE, role).env("WEFTLINE_TRANSPORTS", transport).env("WEFTLINE_RENDEZVOUS", folder.path());
        command.env("WEFTLINE_RANK", rank.to_string()).env("WEFTLINE_RANKS", ranks.to_string());
        command.stdout(Stdio::piped()).spawn().expect("it starts")
    };
    let ranks: Vec<_> = (0..ranks).map(start).collect();
    let outputs: Vec<_> = ranks.into_iter().map(|rank| rank.wait_with_output().expect("it ends").stdout).collect();
    String::from_utf8_lossy(&outputs[0]).trim().parse().expect("rank 0 prints its figure")
}

fn pair_in_threads(transport: &str) -> Result<f64> {
    let context = weftline::builder().set("WEFTLINE_TRANSPORTS", transport).build()?;
    let workers = [context.worker()?, context.worker()?];
    let addresses = workers.each_ref().map(|worker| worker.address().clone());
    let run = |rank, mut worker: Worker| {
        pin(&[rank]);
        let peers = addresses.each_ref().map(|address| worker.add_peer(address));
        ring(&mut worker, rank, &peers, pair_laps(transport))
    };
    let [first, second] = workers;
    std::thread::scope(|scope| {
        scope.spawn(|| run(1, second));
        scope.spawn(|| run(0, first)).join().expect("it does not panic")
    })
}

fn main() -> Result<()> {
    if let Ok(role) = std::env::var(ROLE) {
        return play(&role);
    }
    for transport in ["shm", "tcp"] {
        println!("{transport}: a sleeping worker uses {:.3}% of a core", in_processes("sleep", 2, transport));
        let hop = median((0..5).map(|_| in_processes("ring", 8, transport)));
        println!("{transport}: 8 ranks on 2 cores pass a token in {hop:.1} us a hop (median of 5)");
        let ratio = |_| Ok(pair_in_threads(transport)? / in_processes("pair", 2, transport));
        let ratio = median((0..21).map(ratio).collect::<Result<Vec<_>>>()?);
        println!(
            "{transport}: a hop between two threads' workers takes {ratio:.2}x one between processes (median of 21 turns)"
        );
    }
    Ok(())
}
