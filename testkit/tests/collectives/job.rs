//! A job of simulated ranks that all run one program.

use std::cell::{Cell, RefCell};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use weftline::{PeerId, Result, Worker};
use weftline_testkit::simulation::Hosts;

use crate::turns::{Task, VirtualClock};

/// The time from one round of turns to the next. It grows up to the longest while no frame is sent.
const ROUND: Duration = Duration::from_micros(256);
const LONGEST_ROUND: Duration = Duration::from_millis(200);
/// Every failure of a host is noticed well within this time.
const HANG: Duration = Duration::from_secs(300);
/// With no spin, a worker yields as soon as it has to wait. A small budget lets senders run out of credit.
const SETTINGS: [(&str, &str); 2] = [("WEFTLINE_SPIN", "0"), ("WEFTLINE_RECEIVE_BUDGET", "256KiB")];

pub struct Rank {
    pub number: usize,
    pub worker: Worker,
    pub peers: Vec<PeerId>,
    death: Rc<Cell<Option<Death>>>,
}

#[derive(Clone, Copy)]
struct Death {
    rank: usize,
    rounds_left: usize,
    vanishes: bool,
}

impl Rank {
    /// Has this rank die after so many more rounds, wherever it is then.
    pub fn die_in(&self, rounds: usize, vanishes: bool) {
        self.death.set(Some(Death { rank: self.number, rounds_left: rounds, vanishes }));
    }
}

pub struct Job {
    size: usize,
    name: String,
    pub random: Rng,
}

impl Job {
    /// The size and the name make the seed, so no two jobs may have both alike.
    pub fn new(size: usize, name: impl std::fmt::Debug) -> Self {
        let (name, mut hasher) = (format!("{name:?} on {size} ranks"), DefaultHasher::new());
        name.hash(&mut hasher);
        Self { size, name, random: Rng::with_seed(hasher.finish()) }
    }

    /// Gives each rank's result, or `None` if it died. It panics if a rank hangs.
    ///
    /// When its program ends, a rank either exits or lives on. One that lives on after an error makes no more progress.
    pub fn run<R: 'static>(mut self, program: impl Fn(&mut Rank) -> Result<R> + 'static) -> Vec<Option<Result<R>>> {
        // A test's output is shown when it fails, and its last line then names the job.
        println!("{}", self.name);
        let clock = VirtualClock::start();
        let (hosts, workers) = Hosts::new(self.size, self.random.u64(..), &SETTINGS);
        let addresses: Vec<_> = workers.iter().map(|worker| worker.address().clone()).collect();
        let results = Rc::new(RefCell::new(Vec::from_iter((0..self.size).map(|_| None))));
        let (program, death, is_over) = (Rc::new(program), Rc::new(Cell::new(None)), Rc::new(Cell::new(false)));

        let mut tasks = Vec::new();
        for (number, mut worker) in workers.into_iter().enumerate() {
            let peers = addresses.iter().map(|address| worker.add_peer(address)).collect();
            let mut rank = Rank { number, worker, peers, death: death.clone() };
            let (program, results, is_over) = (program.clone(), results.clone(), is_over.clone());
            let lives_on = self.random.u8(..4) > 0;
            let body = move || {
                let result = program(&mut rank);
                let makes_progress = result.is_ok();
                results.borrow_mut()[number] = Some(result);
                while lives_on && !is_over.get() {
                    if makes_progress {
                        rank.worker.progress();
                    }
                    std::thread::yield_now();
                }
            };
            tasks.push((number, Task::new(Box::new(body))));
        }

        let (mut elapsed, mut quiet_rounds, mut frames) = (Duration::ZERO, 0u32, 0);
        while !tasks.is_empty() {
            self.random.shuffle(&mut tasks);
            tasks.retain_mut(|(_, task)| !task.take_turn());
            match death.take() {
                Some(Death { rank, rounds_left: 0, vanishes }) => {
                    if vanishes {
                        hosts.vanish(rank)
                    } else {
                        hosts.kill(rank)
                    }
                    tasks.retain(|&(number, _)| number != rank);
                }
                later => death.set(later.map(|death| Death { rounds_left: death.rounds_left - 1, ..death })),
            }
            let ranks = tasks.iter().map(|&(number, _)| number);
            let waiting: Vec<_> = ranks.filter(|&number| results.borrow()[number].is_none()).collect();
            assert!(elapsed < HANG, "{}: ranks {waiting:?} hang", self.name);
            is_over.set(waiting.is_empty());

            let before = std::mem::replace(&mut frames, hosts.frames());
            quiet_rounds = if frames == before { quiet_rounds + 1 } else { 0 };
            let time = LONGEST_ROUND.min(ROUND * (1 << (quiet_rounds / 2).min(10)));
            clock.advance(time);
            hosts.advance(time);
            elapsed += time;
        }
        results.take()
    }

    /// As [`run`](Self::run), for a job in which nothing may fail.
    pub fn run_to_success<R: 'static>(self, program: impl Fn(&mut Rank) -> Result<R> + 'static) -> Vec<R> {
        self.run(program).into_iter().map(|result| result.expect("no rank dies").unwrap()).collect()
    }
}
