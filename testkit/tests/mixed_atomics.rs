//! One counter under fetch-adds from processes that map it and processes that reach it over TCP, at once.

use std::process::Command;
use std::sync::atomic::Ordering;

use weftline::{Access, Atomic, Job, Tag};

const TRANSPORTS: [&str; 5] = ["shm,tcp", "shm", "tcp", "shm", "tcp"];
const OVER_TCP: usize = 3000;

/// Those that map the counter go on until those on TCP, who count themselves out in the second word, have finished.
fn play() -> weftline::Result<()> {
    let context = weftline::context()?;
    let mut worker = context.worker()?;
    let job = Job::join(&mut worker)?;
    let (owner, mut room) = (job.peers()[0], vec![0; 64 << 20]);
    if job.rank() == 0 {
        let (memory, mut values) = (context.allocate(16, Access::ALL)?, Vec::new());
        job.peers()[1..].iter().try_for_each(|&peer| worker.send(peer, Tag(1), &memory.pack_key()))?;
        for _ in 1..job.size() {
            let len = worker.recv(Tag(2), &mut room)?.len;
            values.extend(room[..len].as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)));
        }
        values.sort_unstable();
        assert!(values.len() > 2 * OVER_TCP && values.into_iter().eq(0..memory.atomic_u64(0)?.load(Ordering::SeqCst)));
        return Ok(());
    }
    let len = worker.recv(Tag(1), &mut room)?.len;
    let (key, mut values) = (context.unpack_key(&room[..len])?, Vec::new());
    let mapped = key.local_pointer().is_some();
    assert_eq!(mapped, TRANSPORTS[job.rank()] == "shm");
    while values.len() < if mapped { room.len() } else { 8 * OVER_TCP } {
        values.extend(worker.fetch_atomic(owner, key.at(0), Atomic::add(1u64))?.to_le_bytes());
        if mapped && worker.fetch_atomic(owner, key.at(8), Atomic::add(0u64))? == 2 {
            break;
        }
        std::thread::yield_now();
    }
    worker.fetch_atomic(owner, key.at(8), Atomic::add(u64::from(!mapped)))?;
    worker.send(owner, Tag(2), &values)
}

#[test]
fn fetch_adds_over_shm_and_tcp_at_once_return_each_value_once() {
    if std::env::var_os("WEFTLINE_RANK").is_some() {
        return play().unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let start = |(rank, transports): (usize, &str)| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env("WEFTLINE_RANK", rank.to_string()).env("WEFTLINE_RANKS", TRANSPORTS.len().to_string());
        command
            .env("WEFTLINE_RENDEZVOUS", folder.path())
            .env("WEFTLINE_TRANSPORTS", transports)
            .env("WEFTLINE_TCP_IF_INCLUDE", "lo");
        command.arg("--nocapture").stdout(std::process::Stdio::null()).spawn().unwrap()
    };
    let mut ranks: Vec<_> = TRANSPORTS.into_iter().enumerate().map(start).collect();
    let mut failed = false;
    for rank in ranks.iter_mut().rev() {
        if failed {
            rank.kill().unwrap();
        }
        failed |= !rank.wait().unwrap().success();
    }
    assert!(!failed);
}
