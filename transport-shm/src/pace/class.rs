//! The trials by which one class of sizes finds its fastest way. Its clock is the count of its bytes.

use std::time::Duration;

use super::{WAYS, Way};

/// The least bytes in which a way settles, and that are then timed together as one run.
const SETTLING: usize = 5 << 18;
const RUN: usize = 2 << 20;
/// The runs that a class makes in its first way before it tries another, and the most that a trial makes.
const FIRST_RUNS: u64 = 4;
const LONGEST_TRIAL: u64 = 6;
/// How many runs a leader's way is kept for, after the last sign of its own traffic.
const FOLLOWED_RUNS: u64 = 2;
/// A trial goes on while each run costs at most this share of the one before. The first is measured against twice the
/// cost of the best way.
const IMPROVEMENT: f32 = 0.85;
/// A way is tried again after this many runs, times the share by which it is expected to be slower.
const RETRY_FACTOR: f32 = 256.0;
const SOONEST_RETRY: f32 = 8.0;
const LATEST_RETRY: f32 = 256.0;
/// A copy by the receiver alone saves only the invitation, so it costs at least this share of a shared one.
const LEAST_ALONE: f32 = 0.7;
/// Another way must be this much cheaper to take over.
const MARGIN: f32 = 0.96;
/// A trial that was lost by less than the second factor is void once the winner's cost has fallen by the first. Page
/// faults or a busy host then slowed both ways, and may have hidden the difference.
const RECOVERY: f32 = 1.5;
const CLEAR_LOSS: f32 = 2.0;

/// Arrivals by one way that are being timed together.
#[derive(Clone, Copy)]
struct Run {
    way: Way,
    /// The bytes that must still arrive before the timing starts.
    settling: usize,
    bytes: usize,
    time: Duration,
}

impl Run {
    fn new(way: Way) -> Self {
        Self { way, settling: SETTLING, bytes: 0, time: Duration::ZERO }
    }
}

/// What is known of one way.
#[derive(Clone, Copy)]
struct Record {
    /// The nanoseconds for a byte of late. It is infinite until the way has been timed.
    cost: f32,
    /// Its lowest cost, which each lost trial moves towards `cost`. A way that was fast before a disturbance is thus
    /// tried again soon.
    hoped_cost: f32,
    /// What the best way cost when this one last lost to it, until that trial is void.
    lost_to: Option<f32>,
    /// Trials in a row that it has lost.
    losses: u8,
    /// The value of `Class::begun` at which it is tried again.
    retry_at: u64,
}

#[derive(Clone, Copy)]
pub struct Class {
    records: [Record; WAYS.len()],
    /// The bytes of all messages so far.
    begun: u64,
    best: Way,
    /// The way of new messages. If it is not the best, it is on trial, until `begun` reaches `chosen_until` at most.
    chosen: Way,
    chosen_until: u64,
    /// The trial goes on if its next run costs less than this.
    promising_below: f32,
    run: Run,
    /// A leader's way, which overrules the choice, and the value of `begun` when it was last heard.
    followed: Option<(Way, u64)>,
}

/// The bytes of a run of messages of `len` bytes. It has several, as two often end together.
fn run_len(len: usize) -> u64 {
    RUN.max(4 * len) as u64
}

impl Class {
    /// It starts with the first of the ways.
    pub fn new(ways: &[Way]) -> Self {
        let record = |way: Way| {
            let retry_at = if ways.contains(&way) { 0 } else { u64::MAX };
            // A ring's first figures include its page faults, so it is tried again soon if it loses.
            let hoped_cost = if way.uses_ring() { 0.0 } else { f32::INFINITY };
            Record { cost: f32::INFINITY, hoped_cost, lost_to: None, losses: 0, retry_at }
        };
        Self {
            records: WAYS.map(record),
            begun: 0,
            best: ways[0],
            chosen: ways[0],
            chosen_until: 0,
            promising_below: 0.0,
            run: Run::new(ways[0]),
            followed: None,
        }
    }

    pub fn begun(&self) -> u64 {
        self.begun
    }

    /// The way of the next message.
    pub fn way(&self) -> Way {
        self.followed.map_or(self.chosen, |(way, _)| way)
    }

    pub fn follow(&mut self, way: Way) {
        self.followed = Some((way, self.begun));
    }

    fn cost(&self, way: Way) -> f32 {
        self.records[way as usize].cost
    }

    /// Whether it is time for a trial of this way.
    fn is_due(&self, way: Way) -> bool {
        let could_win = way != Way::Alone || LEAST_ALONE * self.cost(Way::Shared) < self.cost(self.best);
        way != self.best && could_win && self.records[way as usize].retry_at <= self.begun
    }

    /// Counts `bytes` that have begun, in messages of `len`, and chooses for the next.
    pub fn advance(&mut self, bytes: usize, len: usize) {
        if self.begun == 0 || self.followed.is_some() {
            (self.chosen, self.run) = (self.best, Run::new(self.best));
            self.chosen_until = self.begun + SETTLING as u64 + FIRST_RUNS * run_len(len);
        }
        self.begun += bytes as u64;
        self.followed.take_if(|&mut (_, heard_at)| self.begun >= heard_at + FOLLOWED_RUNS * run_len(len));
        if self.begun < self.chosen_until {
            return;
        }
        // A trial needs a figure to be compared with.
        let due = WAYS.into_iter().find(|&way| self.cost(self.best).is_finite() && self.is_due(way));
        self.chosen = due.unwrap_or(self.best);
        if let Some(way) = due {
            self.chosen_until = self.begun + LONGEST_TRIAL * run_len(len);
            self.promising_below = IMPROVEMENT * 2.0 * self.cost(self.best);
            // This stands if the trial brings no figure.
            self.records[way as usize].retry_at = self.begun + LATEST_RETRY as u64 * run_len(len);
        }
    }

    /// Notes `bytes` that have arrived in `time`, which is absent if they came after a pause.
    pub fn note(&mut self, way: Way, bytes: usize, time: Option<Duration>, len: usize) {
        if self.followed.is_some() {
            return;
        }
        if way == self.best && way != self.chosen {
            // They were on their way before the trial, which must not end for them.
            self.chosen_until += bytes as u64;
        }
        let run = &mut self.run;
        if run.way != way {
            *run = Run::new(way);
        }
        if run.settling > 0 {
            run.settling = run.settling.saturating_sub(bytes);
        } else if let Some(time) = time {
            (run.bytes, run.time) = (run.bytes + bytes, run.time + time);
            if run.bytes as u64 >= run_len(len) {
                let cost = std::mem::take(&mut run.time).as_nanos() as f32 / std::mem::take(&mut run.bytes) as f32;
                if way == self.best { self.judge_best(cost, len) } else { self.judge_trial(way, cost, len) }
            }
        }
    }

    /// Takes a run of the best way. Another way is due for a trial if the best has become slower than that one was, or
    /// if its last trial is void.
    fn judge_best(&mut self, cost: f32, len: usize) {
        let best = &mut self.records[self.best as usize];
        let before = best.cost;
        // Page faults and interrupts only ever add time, so the figure rises more slowly than it falls.
        best.cost = match before {
            f32::INFINITY => cost,
            _ if cost > before => before + (cost.min(2.0 * before) - before) / 8.0,
            _ => (before + 3.0 * cost) / 4.0,
        };
        best.hoped_cost = best.hoped_cost.min(best.cost);
        let (now, soon) = (best.cost, self.begun + run_len(len));
        for rival in &mut self.records {
            let is_void = rival.lost_to.is_some_and(|then| RECOVERY * now < then && rival.cost < CLEAR_LOSS * then);
            if is_void || (MARGIN * before..MARGIN * now).contains(&rival.cost) {
                (rival.retry_at, rival.lost_to) = (rival.retry_at.min(soon), None);
            }
        }
    }

    fn judge_trial(&mut self, way: Way, cost: f32, len: usize) {
        let record = &mut self.records[way as usize];
        (record.cost, record.hoped_cost) = (cost, record.hoped_cost.min(cost));
        let has_won = cost < MARGIN * self.cost(self.best);
        let loser = if has_won { std::mem::replace(&mut self.best, way) } else { way };
        let goes_on = !has_won && cost < self.promising_below;
        self.promising_below = IMPROVEMENT * cost;
        if self.chosen == way && !goes_on {
            self.chosen = self.best;
            // The best way has a fresh figure before the next trial is compared with it.
            self.chosen_until = self.begun + SETTLING as u64 + run_len(len);
        }
        let winner = &mut self.records[self.best as usize];
        (winner.losses, winner.lost_to) = (0, None);
        let (winning_cost, record) = (winner.cost, &mut self.records[loser as usize]);
        record.lost_to = Some(winning_cost);
        if !has_won && !goes_on {
            record.hoped_cost = (record.hoped_cost + cost) / 2.0;
            record.losses = record.losses.saturating_add(1);
        }
        let soonest = SOONEST_RETRY * f32::from(1 + record.losses.min(8));
        let runs = (RETRY_FACTOR * (record.hoped_cost / winning_cost - 1.0)).clamp(soonest, LATEST_RETRY);
        record.retry_at = self.begun + runs as u64 * run_len(len);
    }
}
