//! What a worker holds, and how fast it polls, after it has exchanged a message with each of very many peers. It runs on
//! the software ConnectX. The argument is the number of peers, which is 100,000 by default.
//!
//! Each peer is a real worker with default settings. The model has no room for all at once, so they come in processes
//! of about a hundred, each of which is killed once its exchanges are over. No word of that reaches the worker that is
//! measured, to which they stay quiet peers until its probes find them gone, at four a second.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use weftline::{Address, Context, EndpointState, Pattern, PeerId, Result, Tag, Worker};
use weftline_connectx::{Fabric, counters, holdings};

const ROLE: &str = "PEERS_ROLE";
const BATCH: usize = 125;
const FEW: usize = 1000;
/// The last acknowledgements of an exchange have been sent once nothing has moved for this long.
const QUIET: Duration = Duration::from_millis(25);

fn context(port: &str) -> Result<Context> {
    let builder = weftline::builder().set("WEFTLINE_TRANSPORTS", "mlx5").set("WEFTLINE_VERBS_DEVICES", port);
    builder.set("WEFTLINE_LINGER", "0").build()
}

fn again(role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().expect("it exists"));
    command.args(std::env::args().skip(1)).env(ROLE, role);
    command
}

/// Workers that each print their address, and answer each message until they are killed.
fn be_peers() -> Result<()> {
    let context = context("mlx5_1")?;
    let mut workers = (0..BATCH).map(|_| context.worker()).collect::<Result<Vec<_>>>()?;
    workers.iter().for_each(|worker| println!("{}", worker.address()));
    loop {
        let mut moved = false;
        for worker in &mut workers {
            moved |= worker.progress();
            if let Some(status) = worker.probe(Tag(0))? {
                worker.recv(Tag(0), &mut [0u8; 8])?;
                worker.send_owned(status.peer, Tag(0), vec![0u8; 8], 0);
            }
        }
        if !moved {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// A process of peers.
struct Batch(Child);

impl Drop for Batch {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

/// The worker that is measured.
struct Hub {
    worker: Worker,
    peers: Vec<PeerId>,
    /// The first batch lives on, and is stopped. So the direct peers, which are in it, keep their connections.
    first: Option<Batch>,
}

impl Hub {
    fn new(context: &Context, peers: usize) -> Result<Self> {
        Ok(Self { worker: context.worker()?, peers: Vec::with_capacity(peers), first: None })
    }

    /// Exchanges a message with new peers until it has had `count`.
    fn meet(&mut self, count: usize) -> Result<()> {
        while self.peers.len() < count {
            let mut batch = Batch(again("peers").stdout(Stdio::piped()).spawn().expect("it starts"));
            let lines = BufReader::new(batch.0.stdout.take().expect("it is piped")).lines().map_while(Result::ok);
            for address in lines.take(BATCH).map(|line| line.parse()).collect::<Result<Vec<Address>>>()? {
                let peer = self.worker.add_peer(&address);
                self.worker.send_owned(peer, Tag(0), vec![0u8; 8], 0);
                self.worker.recv_owned(Pattern::tagged(Tag(0)).source(peer), vec![0u8; 8], 0);
                self.peers.push(peer);
            }
            for _ in 0..2 * BATCH {
                self.worker.wait_any(None).expect("it has no timeout").result()?;
            }
            let mut last_move = Instant::now();
            while last_move.elapsed() < QUIET {
                if self.worker.progress() {
                    last_move = Instant::now();
                }
                while self.worker.next_event().is_some() {}
                self.worker.wait_for_activity(Some(QUIET / 5));
            }
            if self.first.is_none() {
                let process = rustix::process::Pid::from_child(&batch.0);
                rustix::process::kill_process(process, rustix::process::Signal::STOP).expect("it is our child");
                self.first = Some(batch);
            }
        }
        Ok(())
    }

    fn connected(&mut self) -> usize {
        let is_open = |&&peer: &&PeerId| {
            self.worker.endpoint(peer).is_ok_and(|endpoint| matches!(endpoint.state(), EndpointState::Open))
        };
        self.peers.iter().filter(is_open).count()
    }

    /// The nanoseconds of processor time that an idle poll takes, over a time that holds one round of probes.
    fn poll_time(&mut self) -> f64 {
        let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).expect("it is not negative");
        let (start, before, mut polls) = (Instant::now(), used(), 0u32);
        while start.elapsed() < Duration::from_millis(250) {
            (0..1000).for_each(|_| _ = self.worker.progress());
            polls += 1000;
        }
        (used() - before).as_nanos() as f64 / f64::from(polls)
    }
}

/// The heap that this process has touched.
fn resident_bytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("/proc is there");
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).expect("Linux has had it since 4.5");
    1024.0 * line.trim_end_matches("kB").trim().parse::<f64>().expect("it is a number")
}

fn measure(many: usize) -> Result<()> {
    let context = context("mlx5_0")?;
    let (mut large, mut rows) = (Hub::new(&context, many)?, Vec::new());
    for count in [FEW, many] {
        let before = (large.peers.len(), counters().expect("it is on the model").doorbells);
        large.meet(count)?;
        let datagrams =
            (counters().expect("it is on the model").doorbells - before.1) as f64 / (count - before.0) as f64;
        let (connected, held) = (large.connected(), holdings(0));
        println!(
            "{count} peers, {connected} still connected: {} QPs, {} KiB pinned; {datagrams:.1} packets for each new peer",
            held.queue_pairs,
            held.pinned_bytes >> 10
        );
        rows.push((connected, resident_bytes(), held));
    }
    let bytes = (rows[1].1 - rows[0].1) / (rows[1].0 - rows[0].0) as f64;
    println!("each quiet peer takes {bytes:.0} bytes, with an address of {}", large.worker.address().as_bytes().len());

    let mut small = Hub::new(&context, FEW)?;
    small.meet(FEW)?;
    let mut turns: Vec<_> = (0..21).map(|_| (large.poll_time(), small.poll_time())).collect();
    turns.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
    let ([least, median, most], ratio) = ([0, 10, 20].map(|at| turns[at]), |(large, small): (f64, f64)| large / small);
    println!(
        "an idle poll takes {:.1} ns with {many} peers, {:.2}x that with {FEW} (21 turns, from {:.2}x to {:.2}x)",
        median.0,
        ratio(median),
        ratio(least),
        ratio(most)
    );
    let (few, all) = (rows[0].2, rows[1].2);
    assert!(
        all.queue_pairs <= few.queue_pairs && all.pinned_bytes <= few.pinned_bytes,
        "it holds more with more peers"
    );
    assert!(bytes < 2048.0, "a quiet peer takes 2 KiB or more");
    Ok(())
}

fn main() -> Result<()> {
    let most = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: most, maximum: most },
    )
    .expect("up to the hard limit is allowed");
    let many = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(100_000usize);
    match std::env::var(ROLE).as_deref() {
        Ok("peers") => be_peers(),
        Ok(_) => measure(many.max(2 * FEW).next_multiple_of(BATCH)),
        Err(_) => {
            let fabric = Fabric::builder().build().expect("the model is built beside this program");
            assert!(again("hub").envs(fabric.env()).status().expect("it starts").success());
            Ok(())
        }
    }
}
