//! Each cause of a hang is named with its ranks, and a healthy job has none.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};
use weftline::{Pattern, Tag};

use crate::common::weftline;
use crate::running::{load, start};

/// Checks the only cause, and returns the report as text. Ranks on hosts of their own must give the same cause.
fn check_cause(report: &Value, cause: &str, ranks: &[usize], waiting: &[usize]) -> String {
    let on_own_host = |process: &Value| {
        let mut process = process.clone();
        process["host"] = format!("node{}", process["rank"]).into();
        process["job"]["name"] = Value::Null;
        json!({"format": 1, "processes": [process]})
    };
    let apart: Vec<Value> = report["processes"].as_array().unwrap().iter().map(on_own_host).collect();
    let text = load(std::slice::from_ref(report), "");
    for report in [report, &serde_json::from_str(&load(&apart, "--json")).unwrap()] {
        let causes = report["causes"].as_array().unwrap().iter();
        let found: Vec<_> = causes.map(|it| json!([it["cause"], it["ranks"], it["waiting"]])).collect();
        assert_eq!(found, [json!([cause, ranks, waiting])], "{text}");
    }
    text
}

#[test]
fn a_cycle_of_blocking_sends_that_are_out_of_credit() {
    let job = start(4, "WEFTLINE_RECEIVE_BUDGET=1MiB", |rank| {
        rank.ready();
        while rank.number < 3 {
            rank.worker.send(rank.peers[(rank.number + 1) % 3], Tag(5), &[0; 1000]).unwrap();
        }
        rank.receive(0, 1);
    });
    let text = check_cause(&job.report_once(&[0, 1, 2, 3], &[]), "send_cycle", &[0, 1, 2], &[0, 1, 2, 3]);
    assert!(text.contains("ranks 0-2 wait for each other in a cycle of sends that are out of credit"), "{text}");
    assert!(text.contains("rank 2: send of 1000 B to rank 0 (tag 5), waiting for credit for "), "{text}");
}

#[test]
fn a_cycle_of_large_sends() {
    let job = start(2, "WEFTLINE_TRANSPORTS=tcp", |rank| {
        rank.ready();
        rank.worker.send(rank.peers[1 - rank.number], Tag(5), &vec![0; 16 << 20]).unwrap();
    });
    let text = check_cause(&job.report_once(&[0, 1], &[]), "send_cycle", &[0, 1], &[0, 1]);
    assert!(text.contains("send of 16 MiB to rank 0 (tag 5), waiting for its receive"), "{text}");
}

#[test]
fn a_receive_whose_source_sent_another_tag() {
    let job = start(3, "", |rank| {
        if rank.number == 1 {
            rank.send(0, 7);
        }
        rank.ready();
        match rank.number {
            0 => rank.receive(1, 8),
            _ => rank.receive(0, 9),
        }
    });
    let text = check_cause(&job.report_once(&[0, 1, 2], &[]), "tag_mismatch", &[0, 1], &[0, 1, 2]);
    assert!(text.contains("Likely cause: rank 0 waits for tag 8 from rank 1, but rank 1 has sent tag 7."), "{text}");
}

#[test]
fn a_probe_whose_source_sent_another_tag() {
    let job = start(2, "", |rank| {
        rank.ready();
        match rank.number {
            0 => {
                while rank.worker.claim(Tag(8)).unwrap().is_none() {
                    rank.worker.wait_for_activity(None);
                }
            }
            _ => rank.send(0, 7),
        }
    });
    let text = check_cause(&job.report_once(&[0], &[]), "tag_mismatch", &[0, 1], &[0]);
    assert!(text.contains("rank 0: probe for a message from any source (tag 8)"), "{text}");
}

#[test]
fn a_rank_that_everyone_waits_for_and_that_is_computing() {
    let job = start(4, "", |rank| {
        rank.ready();
        match rank.number {
            0 => rank.receive(1, 3),
            2 => rank.compute(),
            _ => rank.receive(2, 3),
        }
    });
    let text = check_cause(&job.report_once(&[0, 1, 3], &[2]), "computing", &[2], &[0, 1, 3]);
    assert!(text.contains("Likely cause: ranks 0-1, 3 wait for rank 2 on "), "{text}");
}

#[test]
fn a_rank_that_has_exited() {
    let job = start(3, "", |rank| {
        if rank.number == 2 {
            rank.receive(0, 1);
            rank.receive(1, 1);
            rank.ready();
            std::process::exit(0);
        }
        rank.send(2, 1);
        while rank.worker.recv(rank.from(2, 2), &mut []).is_ok() {}
        rank.ready();
        rank.worker.recv(Pattern::any_tag(), &mut []).unwrap();
    });
    let text = check_cause(&job.report_once(&[0, 1], &[]), "exited", &[2], &[0, 1]);
    assert!(text.contains("2 of 3 ranks") && text.contains("rank 2 has exited, and ranks 0-1 wait for it"), "{text}");
}

#[test]
fn a_rank_that_has_exited_before_it_connected() {
    let job = start(2, "", |rank| {
        rank.ready();
        if rank.number == 1 {
            std::process::exit(0);
        }
        rank.worker.recv(Tag(1), &mut []).unwrap();
    });
    check_cause(&job.report_once(&[0], &[]), "exited", &[1], &[0]);
}

/// This process's TCP sockets then drop each packet whose time to live is below the greatest, which is every one.
fn drop_all_packets() {
    let least: libc::c_int = 255;
    for socket in 0..256 {
        // SAFETY: the call reads one int, and fails on what is no IP socket.
        unsafe { libc::setsockopt(socket, libc::IPPROTO_IP, libc::IP_MINTTL, (&raw const least).cast(), 4) };
    }
}

#[test]
fn a_path_that_is_stalled() {
    let job = start(3, "WEFTLINE_TRANSPORTS=tcp WEFTLINE_TCP_SILENCE=10min", |rank| {
        rank.ready();
        match rank.number {
            0 => {
                rank.send(1, 1);
                rank.receive(1, 2);
                rank.send(1, 3);
                rank.receive(1, 4);
            }
            1 => {
                rank.receive(0, 1);
                drop_all_packets();
                rank.send(0, 2);
                rank.receive(0, 3);
            }
            _ => rank.receive(0, 5),
        }
    });
    // The kernel takes a few retransmissions to tell.
    let mut reports = std::iter::repeat_with(|| job.report_once(&[0, 1, 2], &[])).take(30);
    let report = reports.find(|report| report.to_string().contains("\"stall\":\"")).unwrap();
    let text = check_cause(&report, "stalled_path", &[0, 1], &[0, 1, 2]);
    assert!(text.contains("tcp lo ") && text.contains("nothing was acknowledged"), "{text}");
}

#[test]
fn a_cycle_of_receives() {
    let job = start(3, "", |rank| {
        rank.ready();
        rank.receive(usize::from(rank.number == 0), 1);
    });
    check_cause(&job.report_once(&[0, 1, 2], &[]), "deadlock", &[0, 1], &[0, 1, 2]);
}

#[test]
fn a_busy_job_has_no_fault_and_its_rates_can_be_watched() {
    let job = start(2, "WEFTLINE_TRANSPORTS=shm", |rank| {
        // A receive and a message that wait for the end of the job would be a mismatch in one that stands still.
        let other = 1 - rank.number;
        rank.worker.recv_owned(rank.from(other, 98), vec![], 0);
        rank.send(other, 99);
        rank.ready();
        loop {
            rank.send(other, 1);
            rank.receive(other, 1);
            std::thread::sleep(Duration::from_millis(5));
        }
    });
    let report = job.report();
    assert_eq!(report["causes"], json!([]), "{report}");
    assert!(load(&[report], "").contains("  communicating: ranks 0-1\n\nNo fault was found.\n"));

    let mut watch = weftline(&format!("inspect --watch {}", job.0.id())).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap);
    let shows_traffic = |line: String| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["rank", "0", "rank", "1", "on", _, "shm", .., frames_out, frames_in] => frames_out != "0" && frames_in != "0",
        _ => false,
    };
    assert!(lines.by_ref().take(200).any(shows_traffic));
    drop(job);
    assert_eq!(lines.last().unwrap(), "Every worker has ended.");
    assert!(watch.wait().unwrap().success());
}

#[test]
fn a_master_that_waits_for_its_workers_has_no_fault() {
    let job = start(4, "", |rank| {
        rank.ready();
        if rank.number > 0 {
            rank.compute();
        }
        rank.worker.recv(Tag(1), &mut []).unwrap();
    });
    let report = job.report_once(&[0], &[1, 2, 3]);
    assert_eq!((&report["causes"], &report["notes"][0]["ranks"]), (&json!([]), &json!([1, 2, 3])), "{report}");
}

#[test]
fn idle_servers_have_no_fault() {
    let job = start(2, "", |rank| {
        rank.ready();
        rank.worker.recv(Pattern::any_tag(), &mut []).unwrap();
    });
    assert_eq!(job.report_once(&[0, 1], &[])["causes"], json!([]));
}
