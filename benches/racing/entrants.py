"""How each stack is set and driven. An entrant times a row, in microseconds for each message."""

import itertools
import json
import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from .rows import KIB, LIMITS, PERFTEST_TARGETS, SENDERS, Row

OURS, PERFTEST, LIMIT = "weftline", "ucx_perftest", "limit"
PEERS = {"UCX": "ucx", "Open MPI": "mpi", "libfabric": "fabric"}
PATIENCE = 10
Settings = dict[str, str]


def prefixed(prefix: str, **values: object) -> Settings:
    return {prefix + name: str(value) for name, value in values.items()}


UCX_SHM, UCX_TCP = prefixed("UCX_", TLS="sm"), prefixed("UCX_", TLS="tcp", NET_DEVICES="lo")
UCX_SEGMENTS = prefixed("UCX_TCP_", TX_SEG_SIZE="256K", RX_SEG_SIZE="256K")
UCX_FIFO = prefixed("UCX_MM_", FIFO_SIZE=256, SEG_SIZE="33K")
MPI_SHM = prefixed("OMPI_MCA_", pml="ob1", btl="sm,self")
MPI_TCP = prefixed("OMPI_MCA_", pml="ob1", btl="tcp,self", btl_tcp_if_include="lo")
FABRIC_SHM = prefixed("FI_", PROVIDER="shm", SHM_TX_SIZE=8192, SHM_RX_SIZE=8192)
FABRIC_TCP = prefixed("FI_", PROVIDER="tcp", TCP_IFACE="lo", TCP_MAX_SAVED=8192)
# Every tuning of a peer runs, and a row counts its best.
TUNINGS: dict[tuple[str, str], dict[str, Settings]] = {
    ("UCX", "shm"): {
        "default": UCX_SHM,
        "large FIFO": UCX_SHM | UCX_FIFO,
        "all eager": UCX_SHM | UCX_FIFO | {"UCX_RNDV_THRESH": "inf"},
    },
    ("UCX", "tcp"): {
        "default": UCX_TCP,
        "large segments": UCX_TCP | UCX_SEGMENTS,
        "all eager": UCX_TCP | UCX_SEGMENTS | {"UCX_RNDV_THRESH": "inf"},
    },
    ("Open MPI", "shm"): {
        "default": MPI_SHM,
        "large eager": MPI_SHM | prefixed("OMPI_MCA_btl_sm_", eager_limit=33 * KIB, max_send_size=64 * KIB, fbox_size=64 * KIB),
        "two copies": MPI_SHM | {"OMPI_MCA_smsc": "^cma"},
    },
    ("Open MPI", "tcp"): {
        "default": MPI_TCP,
        "large eager": MPI_TCP | prefixed("OMPI_MCA_btl_tcp_", eager_limit=1200 * KIB, max_send_size=1200 * KIB),
    },
    ("libfabric", "shm"): {
        "default": {"FI_PROVIDER": "shm"},
        "deep queues": FABRIC_SHM,
        "two copies": FABRIC_SHM | {"FI_SHM_DISABLE_CMA": "1"},
    },
    ("libfabric", "tcp"): {
        "default": FABRIC_TCP,
        "large buffers": FABRIC_TCP | prefixed("FI_TCP_", STAGING_SBUF_SIZE=64 * KIB, PREFETCH_RBUF_SIZE=64 * KIB),
    },
}
PERFTEST_TESTS = {
    "tag-latency": ["tag_lat"],
    "tag-stream": ["tag_bw"],
    "am-latency": ["ucp_am_lat"],
    "am-stream": ["ucp_am_bw"],
    "put-latency": ["ucp_put_lat"],
    "put-stream": ["ucp_put_bw"],
    "get-latency": ["ucp_get", "-O", "1"],
    "fetch-add-latency": ["ucp_fadd", "-O", "1"],
}
numbers = itertools.count(13400)


class Failed(Exception):
    """A peer did not finish a row."""


class Entrant(Protocol):
    def us(self, row: Row, count: int) -> float: ...


class Weftline(NamedTuple):
    program: str

    def us(self, row: Row, count: int) -> float:
        work = f"--transport {row.transport} --test {row.test} --size {row.size} --window {row.window} --iterations {count}"
        command = [self.program, "perf", *work.split(), f"--senders={SENDERS}", "--cpus=0,1", "--json", *["--touch"] * row.touch]
        start = time.monotonic()
        us: float = json.loads(subprocess.check_output(command, timeout=60))["mean_us"]
        if us * 1e-6 * count * row.messages_each > time.monotonic() - start:
            raise SystemExit(f"{row.name}: weftline reports more time than its run took")
        return us


class Floor(NamedTuple):
    program: Path

    def us(self, row: Row, count: int) -> float:
        name = LIMITS[row][0]
        value = float(subprocess.check_output([str(self.program), name], timeout=60).split()[1])
        return value if name.endswith("_us") else row.size / value / 1e3 if name.endswith("gb_per_s") else 1 / value


class Perftest(NamedTuple):
    program: Path
    settings: Settings

    def us(self, row: Row, count: int) -> float:
        program, port, env = str(self.program), next(numbers), os.environ | self.settings
        server = subprocess.Popen([program, "-p", str(port), "-c", "0"], env=env, stdout=subprocess.DEVNULL)
        try:
            while f":{port:04X} " not in Path("/proc/net/tcp").read_text() and server.poll() is None:
                time.sleep(0.002)
            work = f"127.0.0.1 -p {port} -c 1 -f -v -s {row.size} -n {count} -w {count // 10 + 1} -t"
            output = subprocess.check_output([program, *work.split(), *PERFTEST_TESTS[row.test]], env=env, text=True, timeout=60)
        except subprocess.SubprocessError as error:
            raise Failed(str(error)) from error
        finally:
            server.kill()
            server.wait()
        return 1e6 / float(output.splitlines()[-1].split(",")[-1])


class Crew:
    """The ranks of drivers/patterns.c over one tuning of one peer. They sleep between their turns."""

    def __init__(self, prefix: Path, program: Path, settings: Settings, ranks: int) -> None:
        self.prefix, self.program, self.settings, self.size = prefix, program, settings, ranks
        self.processes: list[subprocess.Popen[bytes]] = []
        self.ranks: list[socket.socket] = []

    def start(self) -> None:
        path = f"{self.program}.{next(numbers)}"
        line = [str(self.program), path, str(self.size)]
        commands = [[*line, str(rank)] for rank in range(self.size)]
        if self.program.name == "mpi":
            launch = f"--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle {int(self.size > 2)}"
            commands = [[str(self.prefix / "bin/mpirun"), *launch.split(), "-n", str(self.size), *line]]
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, open(f"{self.program}.log", "a") as log:
            listener.bind(path)
            listener.listen()
            listener.settimeout(PATIENCE)
            env = os.environ | self.settings
            self.processes = [
                subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log) for command in commands
            ]
            self.ranks = [listener.accept()[0] for _ in range(self.size)]
        for name in sorted(self.gather()):
            self.tell(name[1:])

    def tell(self, message: bytes) -> None:
        for rank in self.ranks:
            rank.send(message)

    def gather(self) -> list[bytes]:
        for rank in self.ranks:
            rank.settimeout(PATIENCE)
        answers = [rank.recv(8192) for rank in self.ranks]
        if not all(answers):
            raise ConnectionError(f"a rank ended: {Path(f'{self.program}.log').read_text()[-200:].strip()}")
        return answers

    def us(self, row: Row, count: int) -> float:
        try:
            if not self.ranks:
                self.start()
            self.tell(f"{row.test} {row.size} {count} {row.window} {int(row.touch)}".encode())
            seconds = float(min(self.gather()).split()[1])
            self.tell(b"\n")
        except OSError as error:
            self.stop()
            raise Failed(str(error)) from error
        return seconds * 1e6 / count / row.messages_each

    def stop(self) -> None:
        """SIGTERM lets mpirun end its ranks, and libfabric remove its files."""
        for process in self.processes:
            process.send_signal(signal.SIGTERM)
        for rank in self.ranks:
            rank.close()
        for process in self.processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
            process.kill()
        self.processes, self.ranks = [], []


class Field:
    """All entrants. `built` holds the drivers and floor.c's program."""

    def __init__(self, weftline: str, prefix: Path, built: Path) -> None:
        self.weftline, self.prefix, self.built = Weftline(weftline), prefix, built
        self.probe = subprocess.Popen(built / "placement", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.crews = {
            (peer, transport, tuning, ranks): Crew(prefix, built / PEERS[peer], settings, ranks)
            for (peer, transport), tunings in TUNINGS.items()
            for tuning, settings in tunings.items()
            for ranks in (2, 1 + SENDERS)
        }

    def of(self, row: Row) -> dict[tuple[str, str], Entrant]:
        """A row's entrants, by stack and tuning."""
        entrants: dict[tuple[str, str], Entrant] = {(OURS, "default"): self.weftline}
        if row in LIMITS:
            entrants[LIMIT, LIMITS[row][0]] = Floor(self.built / "floor")
        if row in PERFTEST_TARGETS:
            for tuning in ["default", "large segments"][: 2 if row.transport == "tcp" and row.size > 8 * KIB else 1]:
                entrants[PERFTEST, tuning] = Perftest(self.prefix / "bin/ucx_perftest", TUNINGS["UCX", row.transport][tuning])
        for (peer, transport, tuning, ranks), crew in self.crews.items():
            if row.test.startswith("tag") and transport == row.transport and (ranks > 2) == (row.test == "tag-fan-in"):
                entrants[peer, tuning] = crew
        return entrants

    def distance(self) -> int:
        """The nanoseconds that a cache line now takes between the two CPUs."""
        assert self.probe.stdin and self.probe.stdout
        self.probe.stdin.write(b"\n")
        return int(self.probe.stdout.readline())

    def stop(self) -> None:
        self.probe.communicate()
        for crew in self.crews.values():
            crew.stop()
