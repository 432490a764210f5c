//! What peers cost: idle endpoints, idle connections beside a busy one, and setting connections up.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use weftline::{Address, Pattern, PeerId, Result, Tag, Worker};
use weftline_benches::{median, pin};
use weftline_core::{Hint, Secret};

/// Tells a process its job, and for how many peers. Memory is measured in fresh processes.
const ROLE: &str = "SCALE_ROLE";
const ENDPOINTS: usize = 100_000;
const IDLE_PEERS: usize = 255;

fn start(role: &str, peers: usize, transport: &str) -> Child {
    let mut command = Command::new(std::env::current_exe().expect("it exists"));
    command.env(ROLE, format!("{role} {peers}")).env("WEFTLINE_TRANSPORTS", transport);
    command.stdout(Stdio::piped()).spawn().expect("it starts")
}

fn figures(child: Child) -> Vec<f64> {
    let output = child.wait_with_output().expect("it ends").stdout;
    String::from_utf8_lossy(&output).split_whitespace().map(|word| word.parse().expect("it is a figure")).collect()
}

/// The heap and the shared memory that this process has touched.
fn resident_bytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("/proc is there");
    let lines = status.lines().filter(|line| line.starts_with("RssAnon:") || line.starts_with("RssShmem:"));
    1024.0 * lines.filter_map(|line| line.split_whitespace().nth(1)?.parse::<f64>().ok()).sum::<f64>()
}

/// Prints the bytes of an endpoint whose address is as long as this host's.
fn idle_endpoints(count: usize) -> Result<()> {
    let mut worker = weftline::context()?.worker()?;
    let of = |transport| worker.address().hints(transport).map(move |bytes| Hint { transport, bytes: bytes.into() });
    let (hints, before) = ((0..=u8::MAX).flat_map(of).collect::<Vec<_>>(), resident_bytes());
    for _ in 0..count {
        worker.add_peer(&Address::new(Secret::generate()?, &hints));
    }
    println!("{} {}", (resident_bytes() - before) / count as f64, worker.address().as_bytes().len());
    Ok(())
}

/// Workers that each print their address and answer one message, and then do nothing until they are killed.
fn spokes(count: usize) -> Result<()> {
    pin(&[1]);
    let context = weftline::context()?;
    let mut workers = (0..count).map(|_| context.worker()).collect::<Result<Vec<_>>>()?;
    workers.iter().for_each(|worker| println!("{}", worker.address()));
    let mut unfinished: Vec<_> = workers.iter_mut().collect();
    while !unfinished.is_empty() {
        unfinished.retain_mut(|worker| {
            // Arming makes each poll a look at the sockets, as for a worker that is woken by them.
            worker.arm().expect("it has a descriptor");
            let Some(status) = worker.probe(Tag(0)).expect("it names no peer") else { return true };
            worker.send(status.peer, Tag(0), &[]).is_err()
        });
    }
    std::thread::sleep(Duration::from_secs(600));
    Ok(())
}

/// A process of spokes.
struct Wheel(Child, Vec<Address>);

impl Wheel {
    fn start(count: usize, transport: &str) -> Result<Self> {
        let mut child = start("spokes", count, transport);
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines().map_while(Result::ok);
        Ok(Self(child, lines.take(count).map(|line| line.parse()).collect::<Result<_>>()?))
    }

    /// Trades a message with each spoke.
    fn connect(&self, hub: &mut Worker) -> Result<()> {
        for address in &self.1 {
            let spoke = hub.add_peer(address);
            hub.send_owned(spoke, Tag(0), Vec::new(), 0);
            hub.recv_owned(Pattern::tagged(Tag(0)).source(spoke), Vec::new(), 0);
        }
        (0..2 * self.1.len()).try_for_each(|_| hub.wait_any(None).expect("it has no timeout").result().map(drop))
    }
}

impl Drop for Wheel {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

/// Prints the microseconds and the bytes that each of `count` connections takes.
fn set_up(count: usize, transport: &str) -> Result<()> {
    let (wheel, mut hub) = (Wheel::start(count, transport)?, weftline::context()?.worker()?);
    pin(&[0]);
    let (before, start) = (resident_bytes(), Instant::now());
    wheel.connect(&mut hub)?;
    let time = start.elapsed().as_secs_f64() * 1e6;
    println!("{} {}", time / count as f64, (resident_bytes() - before) / count as f64);
    Ok(())
}

/// The seconds of some round trips. The receives name no source, so every lane has to be watched.
fn ping_pong(pair: &mut [(Worker, PeerId); 2], rounds: usize) -> Result<f64> {
    let play = |side, (worker, peer): &mut (Worker, PeerId)| {
        pin(&[side]);
        let (mut token, mut start) = ([0; 8], Instant::now());
        for step in side..2 * (rounds + rounds / 10) + side {
            start = if step == 2 * (rounds / 10) { Instant::now() } else { start };
            if step % 2 == 0 { worker.send(*peer, Tag(1), &token)? } else { _ = worker.recv(Tag(1), &mut token)? }
        }
        Ok(start.elapsed().as_secs_f64())
    };
    let [first, second] = pair;
    std::thread::scope(|scope| {
        scope.spawn(|| play(1, second));
        scope.spawn(|| play(0, first)).join().expect("it does not panic")
    })
}

/// The latency between two workers that each have idle peers, over that between two that have none.
fn crowding(transport: &str) -> Result<f64> {
    let context = weftline::builder().set("WEFTLINE_TRANSPORTS", transport).set("WEFTLINE_LINGER", "0").build()?;
    let pair = || -> Result<_> {
        let (mut first, mut second) = (context.worker()?, context.worker()?);
        let peers = (first.add_peer(second.address()), second.add_peer(first.address()));
        Ok([(first, peers.0), (second, peers.1)])
    };
    let (rounds, mut ratios) = (if transport == "shm" { 100_000 } else { 3000 }, Vec::new());
    // Where a ring's pages lie matters too, so there are several pairs of each kind.
    for _ in 0..7 {
        let (mut alone, mut crowded, mut wheels) = (pair()?, pair()?, Vec::new());
        for (worker, _) in &mut crowded {
            wheels.push(Wheel::start(IDLE_PEERS, transport)?);
            wheels[wheels.len() - 1].connect(worker)?;
        }
        for _ in 0..5 {
            ratios.push(ping_pong(&mut crowded, rounds)? / ping_pong(&mut alone, rounds)?);
        }
    }
    Ok(median(ratios))
}

fn main() -> Result<()> {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).expect("up to the hard limit is allowed");
    if let Ok(role) = std::env::var(ROLE) {
        let (role, count) = role.split_once(' ').and_then(|(role, count)| Some((role, count.parse().ok()?))).unwrap();
        return match role {
            "endpoints" => idle_endpoints(count),
            "spokes" => spokes(count),
            _ => set_up(count, &std::env::var("WEFTLINE_TRANSPORTS").unwrap_or_default()),
        };
    }
    let idle = figures(start("endpoints", ENDPOINTS, "shm,tcp"));
    println!("{ENDPOINTS} idle endpoints take {:.0} bytes each, with addresses of {} bytes", idle[0], idle[1]);
    for transport in ["shm", "tcp"] {
        let ratio = crowding(transport)?;
        println!(
            "{transport}: latency with {IDLE_PEERS} idle peers is {ratio:.2}x that with none (median of 35 turns)"
        );
        let turns = [(); 9].map(|()| [25, 250].map(|peers| figures(start("hub", peers, transport))));
        for (at, peers) in [25, 250].into_iter().enumerate() {
            let [time, bytes] = [0, 1].map(|figure| median(turns.iter().map(|turn| turn[at][figure])));
            let kib = bytes / 1024.0;
            println!("{transport}: each of {peers} connections takes {time:.0} us and {kib:.1} KiB (median of 9)");
        }
    }
    Ok(())
}
