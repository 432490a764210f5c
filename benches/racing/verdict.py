"""What a race's times mean: ratios, losses, missed targets and dips."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import geometric_mean, median
from typing import NamedTuple

from .entrants import LIMIT, OURS, PEERS, PERFTEST
from .rows import LEVEL, LIMIT_TARGETS, MIB, PEER_TARGETS, PERFTEST_TARGETS, SHM_MEAN, TAGGED_ROWS, Row

# A step of a curve is a dip if it costs more than this. Beyond the size, the caches decide rather than the protocol.
DIP, DIPS_UP_TO = 0.85, 2 * MIB
# Distances between the CPUs within this factor count as one placement.
SAME_PLACE = 1.8


class Timing(NamedTuple):
    round: int
    # How far apart the CPUs were, in nanoseconds.
    distance: int
    us: float


def alike(a: float, b: float) -> bool:
    return max(a, b) < SAME_PLACE * min(a, b)


def quotients(above: list[Timing], below: list[Timing]) -> list[float]:
    """Each time above, over the nearest in time below that had the CPUs placed alike."""
    partners = [(a, [b for b in below if alike(a.distance, b.distance)]) for a in above]
    return [a.us / min(bs, key=lambda b: abs(b.round - a.round)).us for a, bs in partners if bs]


def paired(above: list[Timing], below: list[Timing]) -> float:
    return median(quotients(above, below) or [median(a.us for a in above) / median(b.us for b in below)])


class Result(NamedTuple):
    row: Row
    # Each stack's timings at its best tuning.
    times: dict[str, list[Timing]]
    tunings: dict[str, str]

    def ratio(self, stack: str) -> float:
        """Our speed over that stack's."""
        return paired(self.times[stack], self.times[OURS])

    def us(self, stack: str, distance: float) -> float:
        """The median time with the CPUs at that distance, or at any if they never were."""
        times = self.times[stack]
        return median([time.us for time in times if alike(time.distance, distance)] or [time.us for time in times])

    @property
    def best(self) -> str | None:
        """ucx_perftest has a pattern of its own, and stands in only where no driver runs."""
        rivals = [peer for peer in PEERS if peer in self.times] or [PERFTEST] * (PERFTEST in self.times)
        return min(rivals, key=self.ratio, default=None)


def shm_mean(results: list[Result]) -> float | None:
    """The geometric mean of the ratios to the best peer, if every tagged row in shared memory has one."""
    ratios = {result.row: result.ratio(result.best) for result in results if result.best}
    rows = [row for row in TAGGED_ROWS if row.transport == "shm"]
    return geometric_mean(ratios[row] for row in rows) if all(row in ratios for row in rows) else None


def has_failed(results: list[Result]) -> bool:
    return any(faults(results)) or (shm_mean(results) or SHM_MEAN) < SHM_MEAN


def faults(results: list[Result]) -> Iterator[tuple[str, list[Row], str]]:
    """Each shortfall's kind, its rows, and its figures."""
    for result in results:
        row, best = result.row, result.best
        if best and (ratio := result.ratio(best)) < PEER_TARGETS.get(row, LEVEL):
            target = f", target {PEER_TARGETS[row]}x" if row in PEER_TARGETS else ""
            yield "loses" if ratio < LEVEL else "misses", [row], f"{ratio:.2f}x of {best} ({result.tunings[best]}){target}"
        if PERFTEST in result.times and result.ratio(PERFTEST) < PERFTEST_TARGETS.get(row, 0):
            yield "misses", [row], f"{result.ratio(PERFTEST):.2f}x of {PERFTEST}, target {PERFTEST_TARGETS[row]}x"
        if LIMIT in result.times and result.ratio(LIMIT) < LIMIT_TARGETS.get(row, 0):
            yield "misses", [row], f"{result.ratio(LIMIT):.0%} of the limit, target {LIMIT_TARGETS[row]:.0%}"
    for small, large in pairwise(results):
        if small.row.curve == large.row.curve and large.row.size <= min(DIPS_UP_TO, 4 * small.row.size):
            time = paired(large.times[OURS], small.times[OURS])
            bandwidth = large.row.size / small.row.size / time
            if bandwidth < DIP:
                yield "dips", [small.row, large.row], f"the larger size has {bandwidth:.0%} of the bandwidth"
            if time < DIP:
                yield "dips", [small.row, large.row], f"the larger size takes {time:.0%} of the time"
