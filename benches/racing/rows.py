"""What is raced, and what each row is to reach."""

from fnmatch import fnmatch
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20
SENDERS = 4
# weftline's buffers are in library memory, and the other stacks run their plain stream.
LIBRARY_STREAM = "tag-library-stream"
# Sums of doubles in place; broadcasts whose root alternates; broadcasts from one root, which may run ahead.
SIZED_COLLECTIVES = ["allreduce", "broadcast", "broadcast-stream"]


class Row(NamedTuple):
    # shm, tcp, rails or verbs. Under Open MPI the route comes first, as in ucp-shm and ofi-tcp.
    transport: str
    test: str
    size: int
    touch: bool = False

    @property
    def route(self) -> str:
        """Empty where each stack is driven through its own interface."""
        return self.transport.rpartition("-")[0]

    @property
    def medium(self) -> str:
        return self.transport.rpartition("-")[2]

    @property
    def is_collective(self) -> bool:
        return self.test in ("barrier", *SIZED_COLLECTIVES)

    @property
    def curve(self) -> str:
        return f"{self.transport}/{self.test}{'+touch' * self.touch}"

    @property
    def name(self) -> str:
        return f"{self.curve}/{self.size}"

    @property
    def window(self) -> int:
        """The defaults of `weftline perf`."""
        most, room = (4096, 16 * MIB) if self.test in ("tag-posted", "tag-unexpected") else (64, MIB)
        return 1 if self.test.endswith("latency") or self.is_collective else max(2, min(most, room // self.size))

    @property
    def messages_each(self) -> int:
        """How many messages share the time of one iteration."""
        twice = self.test in ("tag-latency", "am-latency", "put-latency", "tag-exchange")
        return SENDERS if self.test == "tag-fan-in" else 2 if twice else 1

    def fits(self, wanted: str) -> bool:
        """`wanted` is a name, the first parts of one, a glob, or the word `collectives`."""
        if wanted == "collectives":
            return self.is_collective
        return fnmatch(self.name, wanted) or fnmatch(self.name, wanted.rstrip("/") + "/*")


# The least ratio of the best peer's time to ours, in a row that has no target of its own.
LEVEL = 0.97
# The least geometric mean of those ratios, over the tagged rows in shared memory that use ordinary buffers.
SHM_MEAN = 1.25
MPI_TESTS = [("tag-latency", 8), ("tag-latency", 4 * KIB), ("tag-stream", 8), ("tag-stream", 64 * KIB), ("tag-stream", MIB), ("tag-posted", 8)]
MPI_TARGETS = {
    "ucp-shm": [1.2, 1.1, 1.3, 1.3, 1.5, 1.2],
    "ucp-tcp": [1.1, 1.05, 5.0, 1.15, 1.0, 1.2],
    "ofi-shm": [1.0, 1.1, 1.3, 1.2, 1.1, 1.2],
    "ofi-tcp": [1.0, 1.1, 1.3, 1.2, 1.1, 1.2],
}
MPI_ROWS = {Row(route, *test): target for route, targets in MPI_TARGETS.items() for test, target in zip(MPI_TESTS, targets, strict=True)}
LIBRARY_ROW, RAILS_ROW = Row("shm", LIBRARY_STREAM, MIB), Row("rails", "tag-stream", MIB)
PEER_TARGETS = {Row("shm", "tag-stream", 8): 3.0, Row("tcp", "tag-stream", 8): 10.0, LIBRARY_ROW: 1.5} | MPI_ROWS
VERBS_ROWS = [Row("verbs", "tag-latency", 8), *(Row("verbs", "tag-stream", size) for size in (8, 64 * KIB, MIB))]
# The least ratio of ucx_perftest's time to ours.
PERFTEST_TARGETS = {
    Row("shm", "tag-latency", 8): 1.2,
    Row("shm", "tag-latency", 4 * KIB): 1.1,
    Row("shm", "tag-stream", 8): 2.0,
    Row("shm", "tag-stream", 256): 1.5,
    Row("shm", "tag-stream", 64 * KIB): 1.3,
    Row("shm", "tag-stream", MIB): 1.5,
    Row("shm", "am-latency", 8): 1.2,
    Row("shm", "am-stream", 8): 2.0,
    Row("shm", "put-latency", 8): 1.0,
    Row("shm", "put-stream", 8): 1.2,
    Row("tcp", "tag-latency", 8): 1.1,
    Row("tcp", "tag-stream", 8): 10.0,
    Row("tcp", "tag-stream", 64 * KIB): 1.2,
    Row("tcp", "tag-stream", MIB): 1.1,
    Row("tcp", "put-stream", 8): 10.0,
    Row("tcp", "get-latency", 8): 1.1,
    Row("tcp", "fetch-add-latency", 8): 1.1,
}
# The figures of floor.c, of which the best bounds a row.
FLOORS = {
    Row("shm", "tag-latency", 8): ["shm_ring_latency_us"],
    Row("shm", "tag-stream", 8): ["shm_ring_mmsg_per_s"],
    Row("shm", "tag-stream", MIB): ["both_sides_copy_gb_per_s", "two_copies_gb_per_s"],
    LIBRARY_ROW: ["mapped_copy_gb_per_s"],
    Row("tcp", "tag-latency", 8): ["tcp_latency_us"],
    Row("tcp", "tag-stream", MIB): ["tcp_gb_per_s"],
}
# The least share of its limit's speed that a row is to reach. Two rails are held against one.
LIMIT_TARGETS = {
    Row("shm", "tag-latency", 8): 1 / 1.25,
    Row("shm", "tag-stream", MIB): 0.9,
    Row("tcp", "tag-latency", 8): 1 / 1.1,
    Row("tcp", "tag-stream", MIB): 0.9,
    RAILS_ROW: 1.8,
}

# Each transport's curve has a size on either side of each of its protocol switches.
COMMON = [8, 64, 256, KIB, 4 * KIB, 8 * KIB, 16 * KIB, 32 * KIB, 36 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 64 * MIB]
CURVES = {
    "shm": sorted([*COMMON, 896, 5 * KIB, 9 * KIB, 128 * KIB, 16 * MIB]),
    "tcp": sorted([*COMMON, 7 * KIB, 14 * KIB, 128 * KIB, 1152 * KIB]),
}
PATTERNS = [
    ("tag-latency", True, [4 * KIB, 32 * KIB, 64 * KIB, MIB]),
    ("tag-stream", True, [256, 4 * KIB, 32 * KIB, 64 * KIB, MIB]),
    ("tag-exchange", False, [8, 4 * KIB, 64 * KIB, MIB, 16 * MIB]),
    ("tag-fan-in", False, [8, 4 * KIB, 256 * KIB]),
    ("tag-posted", False, [8, KIB]),
    ("tag-unexpected", False, [8, KIB]),
]
TAGGED_ROWS = [
    Row(transport, test, size, touch)
    for transport, curve in CURVES.items()
    for test, touch, sizes in [("tag-latency", False, curve), ("tag-stream", False, curve), *PATTERNS]
    for size in sizes
]
OTHER_ROWS = [row for row in PERFTEST_TARGETS if row not in TAGGED_ROWS]
COLLECTIVE_CURVE = [8, 64, KIB, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB]
COLLECTIVE_ROWS = [
    Row(transport, test, size)
    for transport in CURVES
    for test, sizes in [("barrier", [0]), *((test, COLLECTIVE_CURVE) for test in SIZED_COLLECTIVES)]
    for size in sizes
]
ROWS = [*TAGGED_ROWS, LIBRARY_ROW, *OTHER_ROWS, *MPI_ROWS, *COLLECTIVE_ROWS, RAILS_ROW, *VERBS_ROWS]
