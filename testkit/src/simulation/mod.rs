//! The real protocol in virtual time, from a seed.
//!
//! A *schedule* is a few workers on a `network` whose links delay, die and come back. They post random operations,
//! pause, close, abort and die, and then all links heal and the rest drains. The `model` judges what came of it.
//! A few seeds run a costlier schedule without faults instead, which checks `fairness` or the receive `budget`.
//! Nothing reads a clock or shares a thread, so a seed always gives the same run.
//!
//! [`Hosts`] offers the same network to tests that bring their own programs.

mod actor;
mod budget;
mod cluster;
mod datagrams;
mod fairness;
mod hosts;
mod model;
mod network;
mod port;
mod tally;

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;

use self::actor::Actor;
pub use self::hosts::Hosts;
use self::model::Model;
use self::network::{CONNECT_TIMEOUT, Fate, Kind, Link, World};
pub use self::tally::Tally;

/// After this long without news, no timer of the protocol or the network is still to come.
const QUIET: Duration = Duration::from_secs(60);
const MOST_ROUNDS: usize = 100_000;
/// The networks to choose from: how many rails there are of each [`Kind`].
const RAILS: [[usize; 2]; 8] = [[1, 0], [2, 0], [0, 1], [0, 2], [1, 1], [1, 1], [2, 1], [1, 2]];

/// The same for a schedule whose first device rail carries datagrams. Its other rails come and go with the traffic.
const RAILS_WITH_DATAGRAMS: [[usize; 2]; 4] = [[1, 0], [2, 0], [3, 0], [2, 1]];

/// A quarter of the first million schedules have datagram lanes, and all later ones.
fn has_datagrams(seed: u64) -> bool {
    seed % 4 == 2 || seed >= 1_000_000
}

/// Runs the schedule of `seed`, and panics if a promise is broken. With `trace`, it prints each step.
pub fn run(seed: u64, trace: bool) -> Tally {
    match seed % 400 {
        _ if seed >= 1_000_000 => run_with_faults(seed, trace),
        199 | 399 => fairness::run(seed, trace),
        398 => budget::run(seed, trace),
        _ => run_with_faults(seed, trace),
    }
}

fn run_with_faults(seed: u64, trace: bool) -> Tally {
    let mut schedule = Schedule::new(seed, trace);
    if schedule.random.u8(..4) == 0 {
        schedule.cross_dials();
    }
    let longest = 16 << schedule.random.u32(..5);
    (0..schedule.random.usize(longest / 2..longest)).for_each(|_| schedule.step());
    schedule.drain();
    schedule.actors.iter_mut().for_each(|actor| actor.account(&mut schedule.model));
    let mut tally = schedule.model.judge();
    tally += schedule.world.lock().tally;
    tally
}

struct Schedule {
    random: Rng,
    world: Arc<Mutex<World>>,
    actors: Vec<Actor>,
    model: Model,
    /// The links that may be cut.
    frail: Vec<Link>,
}

impl Schedule {
    fn new(seed: u64, trace: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let count = if random.u8(..16) == 0 { random.usize(4..=12) } else { random.usize(2..=3) };
        let networks = if has_datagrams(seed) { &RAILS_WITH_DATAGRAMS[..] } else { &RAILS };
        let rails = networks[random.usize(..networks.len())];
        let world = Arc::new(Mutex::new(World::new(count, rails, random.fork())));
        if has_datagrams(seed) {
            world.lock().mishap_percent = [1, 5, 20][random.usize(..3)];
        }
        world.lock().tracing = trace;
        let mut actors: Vec<_> = (0..count).map(|host| Actor::new(host, &world, &mut random)).collect();
        let cards: Vec<_> = actors.iter().map(Actor::card).collect();
        actors.iter_mut().for_each(|actor| actor.meet(&cards));
        let mut frail: Vec<_> = [Kind::Socket, Kind::Device]
            .into_iter()
            .flat_map(|kind| (0..rails[kind as usize]).map(move |rail| Link { kind, rail }))
            .collect();
        // In a calm schedule one link is down in short outages alone and nobody leaves, so nothing may fail.
        let calm = random.bool();
        frail.drain(..usize::from(calm));
        let mut model = Model::new(count, calm, trace);
        model.has_datagrams = has_datagrams(seed);
        model.trace(format_args!("{count} workers, rails {rails:?}, calm: {calm}"));
        Self { random, world, actors, model, frail }
    }

    fn step(&mut self) {
        let (random, model) = (&mut self.random, &mut self.model);
        let (host, other) = (random.usize(..self.actors.len()), random.usize(..self.actors.len()));
        let actor = &mut self.actors[host];
        match random.u8(..100) {
            0..30 => actor.operate(other, random, model),
            30..34 => {
                let Some(link) = random.choice(self.frail.iter().copied()) else { return };
                let up = self.world.lock().toggle(host, link);
                model.trace(format_args!("{host}: {link:?} is up: {up}"));
            }
            34..37 if !model.calm => actor.disturb(other, random, model),
            37 if !model.calm && random.u8(..3) == 0 => {
                let fate = if random.bool() { Fate::Killed } else { Fate::Vanished };
                model.trace(format_args!("{host}: {fate:?}"));
                self.world.lock().end(host, fate);
                actor.die(model);
            }
            // Nobody makes progress meanwhile, as if all were computing.
            38..44 => {
                let time = Duration::from_millis([1, 600, 1500, 4000, 31_000, 3_600_000][random.usize(..6)]);
                self.pass(time);
            }
            44..64 => _ = self.round(),
            64 if random.bool() => self.outage([host, other]),
            _ => _ = self.turn(host),
        }
    }

    /// Hosts 0 and 1 dial each other at once. Where there are two transports, one of them cannot dial on the first.
    fn cross_dials(&mut self) {
        let mut world = self.world.lock();
        if !world.rails.contains(&0) {
            let host = self.random.usize(..2);
            world.hosts[host].cannot_dial = Some(Kind::Device);
            self.model.trace(format_args!("{host}: cannot dial on its device"));
        }
        drop(world);
        self.exchange([0, 1]);
    }

    /// Each of the two hosts sends the other a message.
    fn exchange(&mut self, [first, second]: [usize; 2]) {
        self.actors[first].send_any(second, &mut self.random, &mut self.model);
        self.actors[second].send_any(first, &mut self.random, &mut self.model);
    }

    /// All links go down while `pair` is talking, for less time than any wire or dial waits.
    fn outage(&mut self, pair: [usize; 2]) {
        let mut world = self.world.lock();
        let limit = if world.rails[Kind::Device as usize] > 0 { Kind::Device.timeout() } else { CONNECT_TIMEOUT };
        world.begin_outage();
        drop(world);
        self.model.trace(format_args!("all links go down"));
        self.exchange(pair);
        // The rest of the limit is for the turns, which take time too.
        let length = limit * self.random.u32(30..95) / 100;
        let pauses = self.random.u32(2..8);
        for _ in 0..pauses {
            for host in pair {
                self.turn(host);
            }
            self.pass(length / pauses);
        }
        self.round();
        self.model.trace(format_args!("the outage ends"));
        self.world.lock().end_outage();
    }

    fn pass(&mut self, time: Duration) {
        let now = self.world.lock().advance(time);
        self.model.now = now;
    }

    fn turn(&mut self, host: usize) -> bool {
        let time = Duration::from_micros(self.random.u64(..200));
        self.pass(time);
        let now = self.world.lock().instant();
        self.actors[host].progress(now, &mut self.model)
    }

    fn round(&mut self) -> bool {
        (0..self.actors.len()).fold(false, |moved, host| self.turn(host) | moved)
    }

    /// Heals the links, and receives whatever comes until all is quiet.
    fn drain(&mut self) {
        self.model.trace(format_args!("all links heal"));
        self.world.lock().heal();
        let mut quiet = Duration::ZERO;
        for _ in 0..MOST_ROUNDS {
            let received =
                self.actors.iter_mut().fold(false, |any, actor| actor.receive_the_rest(&mut self.model) | any);
            if self.round() | received {
                quiet = Duration::ZERO;
            } else if quiet > QUIET {
                return;
            } else {
                let time = (7 * quiet).clamp(Duration::from_millis(1), QUIET / 2);
                quiet += time;
                self.pass(time);
            }
        }
        panic!("the workers never come to rest");
    }
}
