//! The command under a launcher that speaks PMI, and under ones that it cannot speak to.

#[expect(dead_code)]
mod common;

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Output, Stdio};
use std::sync::{Barrier, Mutex};

use common::weftline;

/// Serves one rank until it hangs up. Returns its commands.
fn serve(socket: UnixStream, store: &Mutex<HashMap<String, String>>, barrier: &Barrier) -> Vec<String> {
    let answer = |line: &String| {
        let words: HashMap<_, _> = line.split(' ').filter_map(|word| word.split_once('=')).collect();
        let answer = match words["cmd"] {
            "init" => "response_to_init".into(),
            "get_maxes" => "maxes vallen_max=1024".into(),
            "get_my_kvsname" => "my_kvsname kvsname=job".into(),
            "put" => (store.lock().unwrap().insert(words["key"].into(), words["value"].into()), "put_result".into()).1,
            "barrier_in" => (barrier.wait(), "barrier_out".into()).1,
            "get" => format!("get_result value={}", store.lock().unwrap()[words["key"]]),
            "finalize" => "finalize_ack".into(),
            _ => return,
        };
        writeln!(&socket, "cmd={answer}").unwrap();
    };
    BufReader::new(&socket).lines().map_while(Result::ok).inspect(answer).collect()
}

/// Runs `check` with each rank's own settings. Returns each one's output and its commands to the launcher.
fn launch(ranks: usize, settings: impl Fn(usize) -> &'static str) -> Vec<(Output, Vec<String>)> {
    let (store, barrier) = (Mutex::default(), Barrier::new(ranks));
    std::thread::scope(|scope| {
        let start = |rank: usize| {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let mut command = weftline(&format!("{} check --bytes 1k", settings(rank)));
            command.env("PMI_FD", "0").env("PMI_RANK", rank.to_string()).env("PMI_SIZE", ranks.to_string());
            let child =
                command.stdin(OwnedFd::from(theirs)).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
            (child, scope.spawn(|| serve(ours, &store, &barrier)))
        };
        let started: Vec<_> = (0..ranks).map(start).collect();
        started.into_iter().map(|(child, server)| (child.wait_with_output().unwrap(), server.join().unwrap())).collect()
    })
}

#[test]
fn a_ranks_requests_to_its_launcher_do_not_grow_with_the_job() {
    let most_requests = |ranks| {
        let ranks = launch(ranks, |_| "WEFTLINE_TRANSPORTS=all");
        for (output, commands) in &ranks {
            assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
            assert_eq!(commands.last().unwrap(), "cmd=finalize");
        }
        ranks.iter().map(|(_, commands)| commands.len()).max()
    };
    assert_eq!(most_requests(8), most_requests(40));
}

/// The ranks with TCP alone cannot reach those with shared memory alone, so the tree is broken too.
#[test]
fn a_broken_job_still_meets_says_what_failed_once_and_has_the_launcher_end_it() {
    let ranks = launch(8, |rank| ["WEFTLINE_TRANSPORTS=shm", "WEFTLINE_TRANSPORTS=tcp"][rank % 2]);
    for (rank, (output, commands)) in ranks.iter().enumerate() {
        assert_eq!((output.status.code(), commands.last().unwrap().as_str()), (Some(1), "cmd=abort exitcode=1"));
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(said.matches("cannot reach peer").count(), usize::from(rank < 2), "rank {rank}: {said}");
    }
}

#[test]
fn a_launcher_that_cannot_be_spoken_to_is_an_error_and_no_job_of_one() {
    for name in ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "PALS_RANKID"] {
        let output = weftline("check").env(name, "4").output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && said.contains(name) && said.contains("WEFTLINE_RENDEZVOUS"),
            "{said}"
        );
    }
}
