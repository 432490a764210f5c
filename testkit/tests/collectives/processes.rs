//! The collectives between real processes, over shared memory and TCP.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};
use weftline::{ErrorKind, Job, Result, Worker};
use weftline_collectives::Group;

use crate::model::{COLLECTIVES, Collective};

const RANKS: usize = 6;
const VICTIM: usize = 3;
/// After this long, a rank has hung.
const HANG: Duration = Duration::from_secs(240);

/// The test starts itself again for each rank.
#[test]
fn results_a_kill_and_early_exits() {
    let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build().unwrap();
    if std::env::var_os("WEFTLINE_RENDEZVOUS").is_some() {
        return context.worker().unwrap().with_timeout(HANG, run_rank).unwrap();
    }
    for transport in ["shm", "tcp"] {
        let folder = tempfile::tempdir().unwrap();
        let start = |rank: usize| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args(["--exact", "processes::results_a_kill_and_early_exits"]).stdout(Stdio::piped());
            command.env("WEFTLINE_RANK", rank.to_string()).env("WEFTLINE_RANKS", RANKS.to_string());
            command.env("WEFTLINE_RENDEZVOUS", folder.path()).env("WEFTLINE_TRANSPORTS", transport).spawn().unwrap()
        };
        let ranks: Vec<_> = (0..RANKS).map(start).collect();
        let outputs: Vec<_> = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();
        for (rank, output) in outputs.iter().enumerate() {
            let is_right = if rank == VICTIM { output.status.signal() == Some(9) } else { output.status.success() };
            assert!(is_right, "rank {rank} over {transport}: {}", String::from_utf8_lossy(&output.stdout));
        }
    }
}

fn run_rank(worker: &mut Worker) -> Result<()> {
    let job = Job::join(worker)?;
    let mut world = Group::world(worker, &job)?;
    for collective in COLLECTIVES {
        for len in [1, collective.long_len(), 30_011] {
            collective.check(&mut world, worker, 4, len)?;
        }
    }

    let mut survivors = world.split(worker, usize::from(job.rank() == VICTIM), 0)?;
    let error = loop {
        match Collective::Allreduce.check(&mut world, worker, 0, 30_011) {
            Ok(()) if job.rank() == VICTIM => kill_process(getpid(), Signal::KILL).unwrap(),
            Ok(()) => {}
            Err(error) => break error,
        }
    };
    assert_eq!(error.kind(), ErrorKind::PeerFailed, "{error}");

    // Ranks that have done their part exit while the root still waits, which must not fail it.
    survivors.barrier(worker)?;
    if survivors.rank() == 1 {
        std::thread::sleep(Duration::from_millis(300));
    }
    Collective::Gather.check(&mut survivors, worker, 0, 1)
}
