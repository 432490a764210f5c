//! How much of a large transfer each of a peer's lanes gets. No I/O and no clock.
//!
//! The lanes take pieces in turn, and each one's pieces are in proportion to what it delivers: at first the speed of
//! its slower port, and then what was measured. Every share is posted at once, so that the transfer needs no further
//! call.

use std::time::Instant;

use crate::port_address::MAX_RAILS;

/// The fastest lane's pieces are no shorter than this.
const MIN_STRIPE: usize = 128 << 10;
/// A lane whose ports are more than this many times slower than another's, such as management ports, gets no share.
pub const SLOWEST_SHARING: u64 = 4;
/// However slow a lane was measured to be, it keeps this part of its nominal share, and so is measured again.
const LEAST_SHARE: f64 = 1.0 / 16.0;
/// What is left of a gauge's past after each piece.
const DECAY: f64 = 0.75;

/// What a lane has delivered of late, over the time for which it had pieces in flight.
#[derive(Default)]
pub struct Gauge {
    bytes: f64,
    seconds: f64,
    last_completion: Option<Instant>,
}

impl Gauge {
    pub fn note(&mut self, len: usize, posted: Instant, now: Instant) {
        let start = self.last_completion.replace(now).map_or(posted, |last| last.max(posted));
        self.bytes = self.bytes * DECAY + len as f64;
        self.seconds = self.seconds * DECAY + (now - start).as_secs_f64();
    }
}

#[derive(Clone, Copy, Default)]
struct Lane {
    /// 0 where there is no lane.
    bandwidth: u64,
    /// The part of that which it delivers, once measured.
    efficiency: Option<f64>,
}

/// A peer's lanes, by the peer's rail.
#[derive(Default)]
pub struct Shares {
    lanes: [Lane; MAX_RAILS],
    count: usize,
}

impl Shares {
    pub fn add(&mut self, remote_rail: usize, bandwidth: u64, gauge: &Gauge) {
        // Ports that do not report their speed count as equal.
        let bandwidth = bandwidth.max(1);
        let efficiency = (gauge.seconds > 0.0).then(|| gauge.bytes / gauge.seconds / bandwidth as f64);
        self.lanes[remote_rail] = Lane { bandwidth, efficiency };
        self.count += 1;
    }

    pub fn is_lone(&self) -> bool {
        self.count == 1
    }

    /// The most that one piece of a transfer of `len` bytes may hold, on the lane to `rail` that has so many
    /// `channels`, or `None` if the lane gets no share. `suits` says which rails the transfer's key is for.
    #[inline]
    pub fn longest_piece(
        &self,
        (rail, channels): (usize, usize),
        len: usize,
        max_transfer: usize,
        suits: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let suited = (0..MAX_RAILS).filter(|&rail| suits(rail)).map(|rail| self.lanes[rail]);
        let fastest = suited.clone().map(|lane| lane.bandwidth).max()?;
        let is_sharing = |lane: &Lane| lane.bandwidth.saturating_mul(SLOWEST_SHARING) >= fastest;
        if !is_sharing(&self.lanes[rail]) {
            return None;
        }
        if len < 2 * MIN_STRIPE {
            return Some(max_transfer);
        }
        let sharing = suited.filter(is_sharing);
        let best = sharing.clone().filter_map(|lane| lane.efficiency).reduce(f64::max).unwrap_or(1.0);
        let rate = |lane: Lane| lane.bandwidth as f64 * lane.efficiency.unwrap_or(best).max(best * LEAST_SHARE);
        let (total, highest) = (sharing.clone().map(rate).sum::<f64>(), sharing.map(rate).fold(0.0, f64::max));
        let fastest_piece = (len as f64 * highest / total / channels as f64).max(MIN_STRIPE as f64);
        let piece = fastest_piece.min(max_transfer as f64) * rate(self.lanes[rail]) / highest;
        Some((piece as usize).max(1).next_multiple_of(4096).min(max_transfer))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const MIB: usize = 1 << 20;

    fn pieces(lanes: &[(u64, &Gauge)], len: usize) -> Vec<Option<usize>> {
        let mut shares = Shares::default();
        for (rail, (bandwidth, gauge)) in lanes.iter().enumerate() {
            shares.add(rail, *bandwidth, gauge);
        }
        (0..lanes.len()).map(|rail| shares.longest_piece((rail, 1), len, MIB, |_| true).map(|len| len >> 10)).collect()
    }

    fn measured(micros: u64) -> Gauge {
        let (mut gauge, posted) = (Gauge::default(), Instant::now());
        gauge.note(MIB, posted, posted + Duration::from_micros(micros));
        gauge
    }

    #[test]
    fn pieces_follow_the_ports_speeds_until_the_lanes_are_measured() {
        let new = &Gauge::default();
        assert_eq!(pieces(&[(300, new), (100, new), (25, new)], MIB), [Some(768), Some(256), None]);
        assert_eq!(pieces(&[(300, new), (100, new)], 200_000), [Some(1024); 2]);
        assert_eq!(pieces(&[(100, &measured(700)), (100, &measured(100))], MIB), [Some(128), Some(896)]);
        assert_eq!(pieces(&[(100, new), (100, &measured(100))], MIB), [Some(512); 2]);
    }

    #[test]
    fn a_lane_that_was_measured_during_a_pause_still_gets_a_piece() {
        assert_eq!(pieces(&[(100, &measured(100)), (100, &measured(9_000_000))], 17 * MIB), [Some(1024), Some(64)]);
    }
}
