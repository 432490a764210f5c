//! Shares large messages among lanes by what each really delivers. No I/O and no clock.
//!
//! A lane's rate is the bytes acknowledged on it over the time during which it had any in flight. Each
//! lane gets the share that lets all of them finish together, within a window that starts small and at
//! most doubles each round trip, so that a slow lane is found out before much is stuck in it.

use std::time::{Duration, Instant};

const MIN_CHUNK: usize = 16 << 10;
const MAX_CHUNK: usize = 512 << 10;
const FIRST_WINDOW: usize = 64 << 10;
/// The seconds of data that a lane may have in flight, beyond two round trips.
const QUEUE: f64 = 0.02;
/// The seconds of data in one chunk.
const CHUNK: f64 = 0.002;
/// The seconds of busy time that a rate remembers.
const MEMORY: f64 = 0.1;

/// What is known of one lane.
#[derive(Clone)]
pub struct Gauge {
    in_flight: usize,
    ramp: usize,
    bytes: f64,
    busy: f64,
    shortest_trip: f64,
    /// The last acknowledgement, or the first send after a pause.
    since: Option<Instant>,
}

impl Default for Gauge {
    fn default() -> Self {
        Self::UNUSED
    }
}

impl Gauge {
    /// That of a lane that has carried no chunk.
    pub const UNUSED: Self =
        Self { in_flight: 0, ramp: FIRST_WINDOW, bytes: 0.0, busy: 0.0, shortest_trip: 1.0, since: None };

    pub fn sent(&mut self, len: usize, now: Instant) {
        if self.in_flight == 0 {
            self.since = Some(now);
        }
        self.in_flight += len;
    }

    pub fn acknowledged(&mut self, len: usize, sent: Instant, now: Instant) {
        self.in_flight -= len;
        self.ramp = self.ramp.saturating_add(len);
        self.shortest_trip = self.shortest_trip.min((now - sent).as_secs_f64());
        self.bytes += len as f64;
        self.busy += self.since.replace(now).map_or(0.0, |since| (now - since).as_secs_f64());
        if self.busy > MEMORY {
            self.bytes *= MEMORY / self.busy;
            self.busy = MEMORY;
        }
    }

    /// Bytes a second, once anything was acknowledged.
    pub fn rate(&self) -> Option<f64> {
        (self.busy > 0.0).then(|| self.bytes / self.busy)
    }

    /// The busy time and the rate, were all that is in flight acknowledged `now`.
    fn at_best(&self, now: Instant) -> (f64, f64) {
        let waited = self.since.filter(|_| self.in_flight > 0).map_or(0.0, |since| (now - since).as_secs_f64());
        let busy = self.busy + waited;
        (busy, (self.bytes + self.in_flight as f64) / busy)
    }

    /// Whether this lane has been seen for long enough, and `other` carrying enough, to call it far slower.
    /// Waiting counts, since a slow lane's first acknowledgement may come long after the message has ended.
    pub fn is_far_slower_than(&self, other: &Self, now: Instant) -> bool {
        let (busy, own) = self.at_best(now);
        let other_rate = other.rate().map_or(0.0, |rate| rate.min(other.at_best(now).1));
        busy > QUEUE && other.ramp > 8 * FIRST_WINDOW && 4.0 * own < other_rate
    }

    /// Whether the lane cannot be judged yet, but can be after a little more waiting.
    pub fn is_on_trial(&self, now: Instant) -> bool {
        self.in_flight > 0 && self.at_best(now).0 <= QUEUE
    }

    /// Forgets the rate of a lane that has been passed over for long, so that it is tried again. The slower
    /// it was, the longer that takes: a try costs about 2% of the time.
    pub fn refresh(&mut self, now: Instant) {
        if let (0, Some(rate), Some(since)) = (self.in_flight, self.rate(), self.since)
            && now - since > Duration::from_secs_f64((50.0 * FIRST_WINDOW as f64 / rate).clamp(0.1, 10.0))
        {
            *self = Self::default();
        }
    }

    fn window(&self, rate: f64) -> usize {
        let queued = (rate * (QUEUE + 2.0 * self.shortest_trip)) as usize;
        queued.max(2 * MIN_CHUNK).min(self.ramp)
    }
}

/// Picks a lane for the next chunk of `backlog` bytes, and the most that the chunk may hold.
/// `lanes` yields each lane's name, its gauge, and whether its transport has room.
pub fn choose<'a, L: Copy>(
    lanes: impl Iterator<Item = (L, &'a Gauge, bool)> + Clone,
    backlog: usize,
) -> Option<(L, usize)> {
    // A lane that has not been measured is taken to be as good as the best, and its small window keeps it honest.
    let best = lanes.clone().filter_map(|lane| lane.1.rate()).reduce(f64::max).unwrap_or(1e9);
    let rate = |gauge: &Gauge| gauge.rate().unwrap_or(best);
    let finish = |gauge: &Gauge| (gauge.in_flight + backlog.min(MIN_CHUNK)) as f64 / rate(gauge);
    let work = backlog + lanes.clone().map(|lane| lane.1.in_flight).sum::<usize>();
    let all_finish = work as f64 / lanes.clone().map(|lane| rate(lane.1)).sum::<f64>();
    let worthwhile = lanes.clone().map(|lane| finish(lane.1)).reduce(f64::min)?.max(all_finish);
    let (lane, gauge, _) = lanes
        .filter(|&(_, gauge, room)| room && gauge.in_flight < gauge.window(rate(gauge)) && finish(gauge) <= worthwhile)
        .min_by(|a, b| finish(a.1).total_cmp(&finish(b.1)))?;
    let share = ((all_finish * rate(gauge)) as usize).saturating_sub(gauge.in_flight);
    let chunk = ((CHUNK * rate(gauge)) as usize).min(gauge.window(rate(gauge)) / 2);
    Some((lane, share.min(chunk).clamp(MIN_CHUNK, MAX_CHUNK)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends `total` bytes over links of (bytes a second, round trip), and returns the seconds that it took.
    fn simulate(links: &[(f64, f64)], total: usize) -> f64 {
        let start = Instant::now();
        let at = |seconds: f64| start + Duration::from_secs_f64(seconds);
        let (mut gauges, mut free_at) = (vec![Gauge::default(); links.len()], vec![0.0; links.len()]);
        let (mut now, mut backlog, mut flights) = (0.0, total, Vec::new());
        loop {
            while backlog > 0
                && let Some((lane, len)) = choose(gauges.iter().enumerate().map(|(i, gauge)| (i, gauge, true)), backlog)
            {
                let len = len.min(backlog);
                backlog -= len;
                gauges[lane].sent(len, at(now));
                free_at[lane] = f64::max(free_at[lane], now) + len as f64 / links[lane].0;
                flights.push((free_at[lane] + links[lane].1, lane, len, now));
            }
            flights.sort_by(|a, b| b.0.total_cmp(&a.0));
            let Some((arrival, lane, len, sent)) = flights.pop() else { break };
            now = arrival;
            gauges[lane].acknowledged(len, at(sent), at(now));
        }
        assert_eq!(backlog, 0);
        now
    }

    #[test]
    fn lanes_of_any_mix_of_speeds_come_near_their_sum() {
        let total = 256 << 20;
        for links in [
            vec![(1e8, 1e-4); 2],
            vec![(1e9, 1e-4), (1e8, 1e-4)],
            vec![(1e6, 1e-4), (1e9, 1e-4)],
            vec![(1e9, 1e-5), (3e8, 1e-3), (1e10, 1e-5)],
            vec![(1e7, 0.05), (1e7, 1e-4)],
        ] {
            let ideal = total as f64 / links.iter().map(|link| link.0).sum::<f64>();
            let took = simulate(&links, total);
            assert!(took < 1.1 * ideal, "{links:?} took {took} s, and could take {ideal} s");
        }
    }

    #[test]
    fn a_lane_is_judged_by_what_it_leaves_unacknowledged() {
        let start = Instant::now();
        let at = |milliseconds| start + Duration::from_millis(milliseconds);
        let (mut slow, mut fast) = (Gauge::default(), Gauge::default());
        slow.sent(FIRST_WINDOW, start);
        fast.sent(8 << 20, start);
        fast.acknowledged(8 << 20, start, at(8));
        assert!(slow.is_on_trial(at(10)) && !slow.is_far_slower_than(&fast, at(10)));
        assert!(!slow.is_on_trial(at(30)) && slow.is_far_slower_than(&fast, at(30)));
        assert!(!fast.is_far_slower_than(&slow, at(30)));

        // A peer that stops reading holds up every lane alike.
        fast.sent(1 << 20, at(8));
        assert!(!fast.is_far_slower_than(&fast.clone(), at(5000)));
    }

    #[test]
    fn a_lane_that_was_passed_over_is_tried_again() {
        let start = Instant::now();
        let mut gauge = Gauge::default();
        gauge.sent(FIRST_WINDOW, start);
        gauge.acknowledged(FIRST_WINDOW, start, start + Duration::from_millis(64));
        gauge.refresh(start + Duration::from_secs(1));
        assert!(gauge.rate().is_some());
        gauge.refresh(start + Duration::from_secs(4));
        assert!(gauge.rate().is_none());
    }
}
