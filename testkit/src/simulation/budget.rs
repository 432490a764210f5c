//! What a receiver holds for its senders stays within its budget, and credit goes to the senders that use it.
//!
//! Senders send bursts, leave and come back, while the receiver receives now and then. A send that has finished and
//! that no receive has matched was eager, so its bytes are the receiver's to hold.

use std::sync::Arc;

use fastrand::Rng;
use weftline::{ErrorKind, Pattern, SendOptions, Tag};

use super::Tally;
use super::cluster::Cluster;

const RECEIVER: usize = 0;
/// What a message costs beyond its length.
const OVERHEAD: usize = 128;
/// The credit that each connection has outside the budget.
const BASE_CREDIT: usize = 128 << 10;
/// A peer whose earlier connections left more than this unreceived may be refused another.
const MOST_LEFT_BEHIND: usize = 1 << 20;
/// The sends that are posted before the network settles.
const BATCH: usize = 128;

#[derive(Clone, Copy, Default)]
struct Sender {
    connections: usize,
    is_connected: bool,
    /// The cost of its sends that have succeeded and are not received.
    held: usize,
    /// How many of its sends are not received, finished or not.
    unreceived: usize,
}

struct Message {
    sender: usize,
    succeeded: bool,
    received: bool,
}

struct Schedule {
    cluster: Cluster,
    budget: usize,
    /// The bytes of every message, few enough to be eager.
    payload: Arc<[u8]>,
    /// By host. The receiver's entry is unused.
    senders: Vec<Sender>,
    /// By the number that is a send's context and user data.
    messages: Vec<Message>,
    tracing: bool,
    tally: Tally,
}

/// Runs the schedule of `seed`, and panics if the receiver holds too much or keeps credit back.
pub fn run(seed: u64, tracing: bool) -> Tally {
    let random = &mut Rng::with_seed(seed);
    // The default budget takes long to fill.
    let budget = if random.u8(..16) == 0 { 32 << 20 } else { [0, 256 << 10, 2 << 20][random.usize(..3)] };
    let hosts = random.usize(3..=6);
    let cluster = Cluster::new(hosts, budget, random);
    let len = match cluster.rails {
        [0, 1] => 16_000,
        [0, _] => 2500,
        _ => 1000,
    };
    let mut schedule = Schedule {
        cluster,
        budget,
        payload: vec![0; len].into(),
        senders: vec![Sender::default(); hosts],
        messages: Vec::new(),
        tracing,
        tally: Tally::default(),
    };
    schedule.trace(format_args!("rails {:?}, a budget of {budget}, messages of {len}", schedule.cluster.rails));
    for _ in 0..random.usize(6..20) {
        let sender = random.usize(1..hosts);
        match random.u8(..10) {
            0..3 => schedule.burst(sender, usize::MAX),
            3 => schedule.burst(sender, random.usize(..budget + BASE_CREDIT)),
            4..6 => {
                schedule.burst(sender, usize::MAX);
                schedule.depart(sender, random.bool());
            }
            6 => schedule.depart(sender, random.bool()),
            7 => schedule.receive(sender, usize::MAX),
            8 => schedule.receive(sender, random.usize(..=schedule.senders[sender].unreceived)),
            _ => schedule.cluster.idle(),
        }
    }
    schedule.check_that_credit_returns(random.usize(1..hosts));
    Tally { digest: schedule.cluster.now().as_micros() as u64, ..schedule.tally }
}

impl Schedule {
    fn trace(&self, line: std::fmt::Arguments<'_>) {
        if self.tracing {
            let held: Vec<_> = self.senders.iter().map(|sender| sender.held).collect();
            println!("{:12.6} {line}; held: {held:?}", self.cluster.now().as_secs_f64());
        }
    }

    fn cost(&self) -> usize {
        self.payload.len() + OVERHEAD
    }

    /// Returns false if the sender is refused.
    fn connect(&mut self, host: usize) -> bool {
        let Err(error) = self.cluster.connect(host, RECEIVER) else {
            self.senders[host].connections += 1;
            self.senders[host].is_connected = true;
            return true;
        };
        self.trace(format_args!("{host} cannot connect: {error}"));
        let Sender { held, unreceived, .. } = self.senders[host];
        let envelopes = unreceived - held / self.cost();
        let left = held + envelopes * OVERHEAD;
        assert!(error.kind() == ErrorKind::Refused && left > MOST_LEFT_BEHIND, "{host} left {left} bytes: {error}");
        self.tally.refusals += 1;
        self.cluster.idle();
        false
    }

    /// Sends until the receiver holds `most` bytes for this sender, or sends no longer finish.
    fn burst(&mut self, host: usize, most: usize) {
        if !self.senders[host].is_connected && !self.connect(host) {
            return;
        }
        let peer = self.cluster.peers[host][RECEIVER];
        while self.senders[host].held < most {
            let hoped = self.senders[host].held + BATCH * self.cost();
            for _ in 0..BATCH {
                let number = self.messages.len() as u64;
                self.messages.push(Message { sender: host, succeeded: false, received: false });
                let options = SendOptions::from(Tag(0)).user_data(number);
                self.cluster.workers[host].send_owned(peer, options, self.payload.clone(), number);
            }
            self.senders[host].unreceived += BATCH;
            self.settle();
            if self.senders[host].held < hoped {
                self.tally.exhaustions += 1;
                break;
            }
        }
        self.trace(format_args!("{host} has sent a burst"));
    }

    fn depart(&mut self, host: usize, aborts: bool) {
        if !self.senders[host].is_connected {
            return;
        }
        let mut endpoint = self.cluster.endpoint(host, RECEIVER);
        if aborts {
            endpoint.abort();
        } else {
            endpoint.start_close();
        }
        self.senders[host].is_connected = false;
        self.tally.departures += u64::from(self.senders[host].held > 0);
        self.cluster.idle();
        self.settle();
        self.trace(format_args!("{host} has left, by an abort: {aborts}"));
    }

    /// Receives up to `most` of the sender's messages.
    fn receive(&mut self, host: usize, most: usize) {
        let (pattern, cost) = (Pattern::any_tag().source(self.cluster.peers[RECEIVER][host]), self.cost());
        let (worker, sender) = (&mut self.cluster.workers[RECEIVER], &mut self.senders[host]);
        for _ in 0..most {
            // The error says that the sender has left, and that nothing of it is waiting.
            let Ok(Some(claim)) = worker.claim_arrived(pattern) else {
                assert_eq!(sender.held, 0, "finished sends of {host} were lost");
                sender.unreceived = 0;
                break;
            };
            let message = &mut self.messages[claim.status().user_data.unwrap() as usize];
            message.received = true;
            sender.unreceived -= 1;
            if message.succeeded {
                sender.held -= cost;
            }
            worker.recv_owned(claim, Vec::with_capacity(self.payload.len()), 0);
        }
        self.settle();
        self.trace(format_args!("messages of {host} were received"));
    }

    /// Lets the network settle, counts the sends that have finished, and checks the budget.
    fn settle(&mut self) {
        self.cluster.settle();
        let cost = self.cost();
        for (host, worker) in self.cluster.workers.iter_mut().enumerate() {
            while let Some(completion) = worker.next_completion() {
                if host == RECEIVER {
                    continue;
                }
                if let Err(error) = completion.result() {
                    assert!(!self.senders[host].is_connected, "a send of {host} failed: {error}");
                    continue;
                }
                let message = &mut self.messages[completion.context() as usize];
                message.succeeded = true;
                if !message.received {
                    self.senders[message.sender].held += cost;
                }
            }
        }
        let beyond_budget = |sender: &Sender| match sender.connections {
            0 => 0,
            1 => BASE_CREDIT,
            _ => 2 * BASE_CREDIT + MOST_LEFT_BEHIND,
        };
        let bound = self.budget + self.senders.iter().map(beyond_budget).sum::<usize>();
        let held: usize = self.senders.iter().map(|sender| sender.held).sum();
        assert!(held <= bound, "the receiver holds {held} bytes, and its bound is {bound}");
    }

    /// Once all is received and quiet, one sender can use half of the budget.
    fn check_that_credit_returns(&mut self, host: usize) {
        for sender in 1..self.senders.len() {
            self.receive(sender, usize::MAX);
        }
        self.cluster.idle();
        self.burst(host, (self.budget / 2).max(1));
        let held = self.senders[host].held;
        assert!(held > 0 && held >= self.budget / 2, "a lone sender got {held} bytes of a budget of {}", self.budget);
    }
}
