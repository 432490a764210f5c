//! The chooser, on costs that were recorded from `weftline perf` with each way forced.

use super::*;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The microseconds of one message in the steady state, in the order of `WAYS`.
type Costs = [f64; 4];

/// The processor and the test, the size, and its costs. Those of a ping-pong are for a round trip.
const RECORDED: [(&str, usize, Costs); 12] = [
    ("Zen 5, stream", 36 * KIB, [1.5, 4.2, 6.7, 2.0]),
    ("Zen 5, stream", 256 * KIB, [7.2, 14.6, 25.2, 7.5]),
    ("Zen 5, stream", 16 * MIB, [1576.0, 1814.0, 2300.0, 1042.0]),
    ("Zen 5, exchange", MIB, [32.1, 44.5, 43.2, 45.2]),
    ("Zen 5, ping-pong", 64 * KIB, [4.3, 13.6, 14.3, 4.2]),
    ("Emerald Rapids, stream", 256 * KIB, [26.0, 16.0, 25.0, 26.0]),
    ("Emerald Rapids, stream", MIB, [135.0, 70.0, 148.0, 135.0]),
    ("Emerald Rapids, stream", 4 * MIB, [593.0, 322.0, 1202.0, 593.0]),
    ("Emerald Rapids, touched stream", 64 * KIB, [9.4, 12.9, 15.2, 9.4]),
    ("Emerald Rapids, exchange", 64 * KIB, [8.8, 6.6, 7.0, 8.8]),
    ("Emerald Rapids, ping-pong", 256 * KIB, [64.4, 37.2, 49.4, 64.4]),
    ("Emerald Rapids, touched ping-pong", 64 * KIB, [21.8, 34.8, 40.4, 21.8]),
];

/// A worker and its clock. As on those machines, the first mebibyte after a change of way costs twice the steady state,
/// the first two through the ring cost ten times, and one message in fifty is interrupted.
struct Receiver {
    pace: Pace,
    now: Instant,
    last_way: Way,
    bytes_since_change: usize,
    bytes_through_ring: usize,
    noise: fastrand::Rng,
}

impl Receiver {
    fn new(seed: u64) -> Self {
        let (now, noise) = (Instant::now(), fastrand::Rng::with_seed(seed));
        Self { pace: Pace::new(now), now, last_way: Way::Ring, bytes_since_change: 0, bytes_through_ring: 0, noise }
    }

    /// Lets the time of `bytes` pass. Returns their microseconds, without the noise.
    fn spend(&mut self, way: Way, bytes: usize, steady_us: f64) -> f64 {
        if std::mem::replace(&mut self.last_way, way) != way {
            self.bytes_since_change = 0;
        }
        let factor = match way.uses_ring() && self.bytes_through_ring < 2 * MIB {
            true => 10.0,
            false if self.bytes_since_change < MIB => 2.0,
            false => 1.0,
        };
        self.bytes_since_change += bytes;
        self.bytes_through_ring += if way.uses_ring() { bytes } else { 0 };
        let interruption = if self.noise.u8(..50) == 0 { 2.0 } else { 0.0 };
        self.now += Duration::from_secs_f64(steady_us * (factor + interruption + 0.1 * self.noise.f64()) / 1e6);
        steady_us * factor
    }

    /// Receives one message, whose cost depends on its way. Returns the microseconds.
    fn receive(&mut self, len: usize, cost: impl Fn(Way) -> f64) -> f64 {
        let mut way = self.pace.begin(len, self.now);
        if len <= HUGE {
            let us = self.spend(way, len, cost(way));
            self.pace.note_message(way, len, self.now);
            return us;
        }
        let steps = len / (128 * KIB);
        let mut step = || {
            let us = self.spend(way, len / steps, cost(way) / steps as f64);
            way = self.pace.note_progress(way, len / steps, self.now);
            us
        };
        (0..steps).map(|_| step()).sum()
    }

    /// The time for `volume` bytes of messages, over the time of the fastest way.
    fn slowdown(&mut self, volume: usize, len: usize, costs: Costs) -> f64 {
        let us: f64 = (0..volume / len).map(|_| self.receive(len, |way| costs[way as usize])).sum();
        us / (volume / len) as f64 / costs.into_iter().fold(f64::MAX, f64::min)
    }
}

#[test]
fn each_recorded_case_comes_close_to_its_fastest_way() {
    for (name, len, costs) in RECORDED {
        for seed in 0..8 {
            let mut receiver = Receiver::new(seed);
            receiver.slowdown(128 * MIB, len, costs);
            let slowdown = receiver.slowdown(4096 * MIB, len, costs);
            assert!(slowdown < 1.06, "{name}, {len} bytes, seed {seed}: {slowdown}");
        }
    }
}

#[test]
fn a_change_of_the_fastest_way_is_noticed() {
    // The same stream with the cores near and far, as recorded on the two processors.
    let (near, far) = (RECORDED[1].2, RECORDED[5].2);
    for seed in 0..8 {
        let mut receiver = Receiver::new(seed);
        for costs in [near, far, near, far] {
            receiver.slowdown(640 * MIB, 256 * KIB, costs);
            let slowdown = receiver.slowdown(1024 * MIB, 256 * KIB, costs);
            assert!(slowdown < 1.06, "{costs:?}, seed {seed}: {slowdown}");
        }
    }
}

#[test]
fn pauses_of_the_program_do_not_mislead() {
    for (name, len, costs) in [RECORDED[1], RECORDED[5]] {
        let mut receiver = Receiver::new(1);
        let mut burst = || {
            receiver.now += Duration::from_millis(receiver.noise.u64(1..50));
            receiver.slowdown(3 * len, len, costs)
        };
        let slowdown = (0..5000).map(|_| burst()).sum::<f64>() / 5000.0;
        assert!(slowdown < 1.06, "{name}: {slowdown}");
    }
}

/// While one of the two copies directly, it fills no ring, and either way costs the other as much as a direct copy.
#[test]
fn two_workers_in_an_exchange_change_their_way_together() {
    let len = 256 * KIB;
    for costs @ [ring, shared, ..] in [[7.2, 14.6, 14.6, 7.2], [26.0, 16.0, 16.0, 26.0]] {
        let (mut leader, mut follower, mut heard) = (Receiver::new(1), Receiver::new(2), Advice::default());
        let mut exchange = || {
            follower.pace.follow(std::mem::replace(&mut heard, leader.pace.advice()), heard);
            let ways = [&leader, &follower].map(|side| side.pace.advice().way_for(len));
            let cost = if ways[0] == ways[1] { costs[ways[0] as usize] } else { f64::max(ring, shared) };
            leader.receive(len, |_| cost) + follower.receive(len, |_| cost)
        };
        let slowdown = (0..16_000).map(|_| exchange()).sum::<f64>() / 32_000.0 / ring.min(shared);
        assert!(slowdown < 1.06, "{costs:?}: {slowdown}");
    }
}
