//! Starting a job whose ranks run a closure of the current test, and inspecting it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use weftline::{Job, Pattern, PeerId, Tag, Worker};

use crate::common::{objects, weftline};

const READY: &str = "this rank is ready";

pub struct Running(pub Child);

pub struct Rank {
    pub worker: Worker,
    pub number: usize,
    pub peers: Vec<PeerId>,
}

impl Rank {
    pub fn from(&self, source: usize, tag: u64) -> Pattern {
        Pattern::tagged(Tag(tag)).source(self.peers[source])
    }

    pub fn send(&mut self, to: usize, tag: u64) {
        self.worker.send(self.peers[to], Tag(tag), &[1; 4]).unwrap();
    }

    pub fn receive(&mut self, source: usize, tag: u64) {
        self.worker.recv(self.from(source, tag), &mut [0; 4]).unwrap();
    }

    /// Makes no progress.
    pub fn compute(&self) -> ! {
        loop {
            std::thread::park();
        }
    }

    /// Each rank calls this once, before the test goes on.
    pub fn ready(&self) {
        println!("{READY}");
    }
}

/// Starts the ranks, which each run the calling test again up to this call, and then `body`. After that they make
/// progress until they are ended.
pub fn start<F: FnOnce(&mut Rank)>(ranks: usize, settings: &str, body: F) -> Running {
    if std::env::var_os("WEFTLINE_RANK").is_some() {
        weftline::log_to_stderr().unwrap();
        let mut worker = weftline::context().unwrap().worker().unwrap();
        let job = Job::join(&mut worker).unwrap();
        let mut rank = Rank { worker, number: job.rank(), peers: job.peers().to_vec() };
        body(&mut rank);
        loop {
            rank.worker.wait_any(None);
        }
    }
    let test = std::any::type_name::<F>().trim_start_matches("inspect::").trim_end_matches("::{{closure}}");
    let mut command = weftline(format!("{settings} run -n {ranks} --timeout 10min").trim());
    command.arg(std::env::current_exe().unwrap()).args(["--exact", "--nocapture", test]);
    let mut running = Running(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    let lines = BufReader::new(running.0.stdout.as_mut().unwrap()).lines();
    let ready = lines.filter(|line| line.as_ref().unwrap().contains(READY)).take(ranks).count();
    assert_eq!(ready, ranks, "{}", std::io::read_to_string(running.0.stderr.take().unwrap()).unwrap());
    running
}

pub fn text(line: &str) -> String {
    let output = weftline(line).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// What `inspect --load` prints for these reports, each in a file of its own.
pub fn load(reports: &[Value], flags: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let mut line = format!("inspect {flags} --load").replace("  ", " ");
    for (number, report) in reports.iter().enumerate() {
        let path = folder.path().join(number.to_string());
        std::fs::write(&path, report.to_string()).unwrap();
        line += &format!(" {}", path.display());
    }
    text(&line)
}

impl Running {
    /// The report, with time enough for every rank that makes progress to answer, however busy the host is.
    pub fn report(&self) -> Value {
        objects(&format!("inspect --json --timeout 5min {}", self.0.id())).remove(0)
    }

    /// The first report in which these ranks are waiting and those have not answered. A job takes a moment to hang.
    pub fn report_once(&self, waiting: &[usize], outside: &[usize]) -> Value {
        let start = Instant::now();
        loop {
            let report = objects(&format!("inspect --json {}", self.0.id())).remove(0);
            let is_as_expected = |process: &Value| {
                let (rank, worker) = (process["rank"].as_u64().unwrap() as usize, &process["workers"][0]);
                let waits = worker["snapshot"]["operations"]["groups"].get(0).is_some();
                worker["is_moving"] == false
                    && worker["snapshot"].is_null() == outside.contains(&rank)
                    && waits == waiting.contains(&rank)
            };
            if report["processes"].as_array().unwrap().iter().all(is_as_expected) {
                return report;
            }
            assert!(start.elapsed() < Duration::from_secs(120), "{report}");
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
        self.0.wait().unwrap();
    }
}
