//! Large jobs, long queues, bad inspectors, and what an answer may hold.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

use serde_json::{Value, json};
use weftline::snapshot::{Kind, Queue, SOCKET_PREFIX, Wait};
use weftline::{Access, Pattern, SendOptions, Tag, Worker};

use crate::common::weftline;
use crate::running::{load, start};

fn worker() -> Worker {
    let builder = weftline::builder().set("WEFTLINE_TRANSPORTS", "tcp").set("WEFTLINE_TCP_IF_INCLUDE", "lo");
    builder.build().unwrap().worker().unwrap()
}

fn connect(worker: &Worker) -> UnixStream {
    let name = format!("{SOCKET_PREFIX}{}", worker.snapshot().worker);
    UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap()
}

/// That is when a worker is sure to note ages.
fn prepare_to_sleep(worker: &mut Worker) {
    while worker.arm().unwrap().is_zero() {}
}

/// What the worker answers, while it waits as a program does.
fn answer_of(worker: &mut Worker) -> String {
    let (inspector, waker) = (connect(worker), worker.waker());
    let (sender, answers) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        sender.send(std::io::read_to_string(inspector).unwrap()).unwrap();
        waker.wake();
    });
    loop {
        worker.wait_for_activity(None);
        if let Ok(answer) = answers.try_recv() {
            return answer;
        }
    }
}

#[test]
fn the_summary_of_256_ranks_fits_a_screen() {
    let job = start(256, "WEFTLINE_SPIN=0", |rank| {
        rank.ready();
        match rank.number {
            100 => rank.compute(),
            number => rank.receive((number + 1) % 256, number as u64),
        }
    });
    let waiting: Vec<usize> = (0..256).filter(|&rank| rank != 100).collect();
    let text = load(&[job.report_once(&waiting, &[100])], "");
    assert!(text.contains("Likely cause: ranks 0-99, 101-255 wait for rank 100 on "), "{text}");
    assert!(text.lines().count() <= 24, "{text}");
}

#[test]
fn a_million_operations_are_counted_in_a_short_answer_that_visits_few() {
    let (mut worker, silent) = (worker(), worker());
    let peer = worker.add_peer(silent.address());
    for number in 0..500_000 {
        worker.recv_owned(Tag(number), Vec::new(), 0);
        worker.send_owned(peer, Tag(number), Vec::new(), 0);
    }
    let answer = answer_of(&mut worker);
    let snapshot: weftline::snapshot::Snapshot = serde_json::from_str(&answer).unwrap();
    let Queue { groups, omitted, .. } = &snapshot.operations;
    let visited: u64 = groups.iter().map(|group| group.count).sum();
    assert!(visited + omitted == 1_000_000 && visited <= 2 * 8192, "{snapshot}");
    for expected in [(Kind::Receive, Wait::Message), (Kind::Send, Wait::Connection)] {
        assert!(groups.iter().any(|group| (group.kind, group.waits_for) == expected), "{snapshot}");
    }
    assert!(answer.len() < 8 << 10 && snapshot.to_string().lines().count() <= 24, "{snapshot}");
}

#[test]
fn receives_and_messages_are_counted_as_deep_queues_are_matched_out_of_order() {
    let mut worker = worker();
    let own = worker.add_peer(&worker.address().clone());
    let receives: Vec<_> = (0..20_000).map(|tag| worker.recv_owned(Tag(tag), Vec::new(), 0)).collect();
    for tag in (19_000..29_000).rev() {
        worker.send(own, Tag(tag), &[]).unwrap();
    }
    worker.wait(receives[19_000]).unwrap();
    assert!(worker.cancel(receives[0]));
    let _claim = worker.claim(Tag(20_000)).unwrap().unwrap();
    let text = worker.snapshot().to_string();
    for line in ["unfinished operations: 18999\n", "unexpected messages: 9000\n", "claimed message of 0 B"] {
        assert!(text.contains(line), "{line}\n{text}");
    }
}

#[test]
fn inspectors_that_do_not_read_or_write_nonsense_or_leave_hold_up_no_message_and_no_other_inspector() {
    let mut worker = worker();
    let own = worker.add_peer(&worker.address().clone());
    // So many peers make an answer that is longer than a socket's buffer.
    let strangers = (0..2000).map(|_| weftline::Address::new(weftline_core::Secret::generate().unwrap(), &[]));
    for stranger in strangers {
        let stranger = worker.add_peer(&stranger);
        worker.recv_owned(Pattern::any_tag().source(stranger).patient(), Vec::new(), 0);
    }
    let mut inspectors: Vec<_> = (0..30).map(|_| connect(&worker)).collect();
    inspectors[..10].iter_mut().for_each(|inspector| inspector.write_all(&[0xff; 10_000]).unwrap());
    inspectors.drain(5..15);
    let last = inspectors.last_mut().unwrap();
    last.set_nonblocking(true).unwrap();
    while last.read(&mut [0]).is_err() {
        worker.send(own, Tag(2), b"through").unwrap();
        assert_eq!(worker.recv(Tag(2), &mut [0; 7]).unwrap().len, 7);
    }
    inspectors.pop();
    let answer = answer_of(&mut worker);
    assert!(answer.len() > 512 << 10, "{}", answer.len());
    assert_eq!(serde_json::from_str::<Value>(&answer).unwrap()["operations"]["omitted"], json!(0));
}

#[test]
fn an_answer_tells_what_each_operation_waits_for_and_holds_no_payload_secret_or_key() {
    let (mut worker, mut other) = (worker(), worker());
    let (peer, back) = (worker.add_peer(other.address()), other.add_peer(worker.address()));
    other.send_owned(back, SendOptions::tagged(Tag(1)).user_data(0x5ec2e7_5ec2e7), b"confidential".to_vec(), 0);
    while worker.probe(Tag(1)).unwrap().is_none() {
        other.progress();
    }
    let memory = other.context().allocate(64, Access::ALL).unwrap();
    let key = worker.context().unpack_key(&memory.pack_key()).unwrap();
    worker.put_owned(peer, key.at(0), b"confidential".to_vec(), 0);
    worker.send_owned(peer, SendOptions::tagged(Tag(2)).synchronous(), b"confidential".to_vec(), 0);
    worker.recv_owned(Pattern::tagged(Tag(0x300)).mask(0xf00).source(peer), Vec::with_capacity(64), 0);
    worker.recv_owned(Pattern::collective(Tag(4)), Vec::new(), 0);
    worker.recv_owned(Pattern::plain(), Vec::new(), 0);
    prepare_to_sleep(&mut worker);

    let (snapshot, answer) = (worker.snapshot(), answer_of(&mut worker));
    let text = snapshot.to_string().replace(&format!("worker {}", other.address().id()), "B");
    for line in [
        "put of 12 B to B, waiting for an acknowledgement for ",
        "send of 12 B to B (tag 2), waiting for its receive for ",
        "receive of 64 B from B (tag 0x300 under mask 0xf00), waiting for a message for ",
        "message of 12 B from B (tag 1)\n",
        "from any source (a collective), ",
        "from any source (no tag), ",
        "B: open; ",
        "tcp lo 127.0.0.1",
    ] {
        assert!(text.contains(line), "{line}\n{text}");
    }
    std::thread::sleep(Duration::from_millis(100));
    assert!(worker.snapshot().operations.groups.iter().all(|group| group.age_ms >= Some(100)), "{text}");
    let secrets = [&worker, &other].map(|worker| hex::encode(&worker.address().as_bytes()[1..9]));
    let hidden = ["confidential".into(), "5ec2e7".into(), 0x5ec2e7_5ec2e7_u64.to_string()];
    assert!(!secrets.iter().chain(&hidden).any(|secret| answer.contains(secret)), "{answer}");
}

#[test]
fn a_long_wait_is_logged_once_by_a_worker_that_sleeps() {
    let mut job = start(1, "WEFTLINE_REPORT_AFTER=100ms", |rank| {
        rank.ready();
        let receive = rank.worker.recv_owned(Tag(8), Vec::new(), 0);
        while rank.worker.snapshot().operations.groups[0].age_ms < Some(400) {
            rank.worker.wait_timeout(receive, Duration::from_millis(100)).unwrap();
        }
        prepare_to_sleep(&mut rank.worker);
        rank.worker.cancel(receive);
        rank.worker.recv(Tag(9), &mut []).unwrap();
    });
    let lines = BufReader::new(job.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    let log: Vec<String> = lines.take_while(|line| !line.contains("any source (tag 9)")).collect();
    let count = |text| log.iter().filter(|line| line.contains(text)).count();
    let report = "warning: an operation has waited for 100ms (WEFTLINE_REPORT_AFTER): worker ";
    assert_eq!([count(report), count("any source (tag 8)")], [2, 1], "{log:#?}");
}

#[test]
fn wrong_processes_and_settings_are_refused_with_the_cause() {
    let mut bystander = std::process::Command::new("cat").stdin(std::process::Stdio::piped()).spawn().unwrap();
    for (line, status, cause) in [
        (&*format!("inspect {}", bystander.id()), 1, "has no weftline worker"),
        ("inspect 2000000000", 1, "there is no process 2000000000"),
        ("inspect node1.json", 2, "to read files, use --load"),
        ("WEFTLINE_REPORT_AFTER=soon info", 2, "expected a time such as 200us, 1.5s or 2min, or off"),
    ] {
        let output = weftline(line).output().unwrap();
        assert!(output.status.code() == Some(status), "{line}: {output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{line}: {output:?}");
    }
    bystander.wait().unwrap();
}
