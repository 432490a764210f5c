"""How each stack is driven. An entrant times a row, in microseconds for each message."""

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

from .rows import LIBRARY_STREAM, MIB, SENDERS, Row
from .tunings import Settings

OURS, PERFTEST, LIMIT = "weftline", "ucx_perftest", "limit"
PEERS = {"UCX": "ucx", "Open MPI": "mpi", "libfabric": "fabric"}
PATIENCE = 10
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
# The other stacks' drivers live through the whole race, and weftline starts anew for each timing.
WARM_UP = "50ms"


class Failed(Exception):
    """Another stack did not finish a row."""


class Entrant(Protocol):
    def us(self, row: Row, count: int) -> float: ...


class Ends(NamedTuple):
    """Where a server and its client run: the words before each one's command, and the server's address."""

    server: list[str]
    client: list[str]
    address: str = "127.0.0.1"

    def with_settings(self, server: Settings, client: Settings | None = None) -> "Ends":
        def words(settings: Settings) -> list[str]:
            return ["env", *(f"{name}={value}" for name, value in settings.items())]

        return Ends(self.server + words(server), self.client + words(client or server), self.address)

    def run(self, port: int, server: list[str], client: list[str]) -> str:
        """Starts the client once the server listens, and returns what the client printed."""
        with subprocess.Popen(["taskset", "-c", "0", *self.server, *server], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                while process.poll() is None and f":{port:04X} " not in Path(f"/proc/{process.pid}/net/tcp").read_text():
                    time.sleep(0.002)
                return subprocess.check_output(["taskset", "-c", "1", *self.client, *client], text=True, timeout=120)
            except (OSError, subprocess.SubprocessError) as error:
                raise Failed(str(error)) from error
            finally:
                process.kill()


class Weftline(NamedTuple):
    program: str
    # Without them, the command starts its own partners.
    ends: Ends | None = None

    def us(self, row: Row, count: int) -> float:
        transport = "tcp" if row.transport == "rails" else row.transport
        work = f"--transport {transport} --test {row.test} --size {row.size} --window {row.window} --iterations {count} --json"
        work += f" --warm-up {WARM_UP}"
        perf, arguments, start = [self.program, "perf"], work.split() + ["--touch"] * row.touch, time.monotonic()
        if self.ends:
            at = f"{self.ends.address}:{(port := next(numbers))}"
            output = self.ends.run(port, [*perf, "--listen", at], [*perf, "--connect", at, *arguments])
        else:
            output = subprocess.check_output([*perf, *arguments, f"--senders={SENDERS}", "--cpus=0,1"], text=True, timeout=60)
        us: float = json.loads(output)["mean_us"]
        if us * 1e-6 * count * row.messages_each > time.monotonic() - start:
            raise SystemExit(f"{row.name}: weftline reports more time than its run took")
        return us


class Floor(NamedTuple):
    program: Path
    name: str

    def us(self, row: Row, count: int) -> float:
        value = float(subprocess.check_output([str(self.program), self.name], timeout=60).split()[1])
        return value if self.name.endswith("_us") else row.size / value / 1e3 if self.name.endswith("gb_per_s") else 1 / value


class UcxPerftest(NamedTuple):
    program: Path
    ends: Ends

    def us(self, row: Row, count: int) -> float:
        start = [str(self.program), "-p", str(port := next(numbers))]
        work = f"{self.ends.address} -c 1 -f -v -s {row.size} -n {count} -w {count // 3 + 1} -t"
        output = self.ends.run(port, [*start, "-c", "0"], [*start, *work.split(), *PERFTEST_TESTS[row.test]])
        return 1e6 / float(output.splitlines()[-1].split(",")[-1])


class BareVerbs(NamedTuple):
    """ib_send_lat or ib_write_bw."""

    devices: list[str]
    gid: str

    def us(self, row: Row, count: int) -> float:
        port, is_latency, ends = next(numbers), row.test == "tag-latency", Ends([], [])
        program = "ib_send_lat" if is_latency else f"ib_write_bw -t {max(1, min(64, MIB // row.size))}"
        work = f"{program} -F -x {self.gid} -p {port} -s {row.size} -n {max(count, 5)} -d".split()
        output = ends.run(port, [*work, self.devices[0]], [*work, self.devices[1], ends.address])
        figures = next(line.split() for line in output.splitlines() if line.split()[:1] == [str(row.size)])
        return float(figures[5]) if is_latency else 1 / float(figures[4])


class Crew:
    """The ranks of a driver over one tuning of one stack. They sleep between their turns. `folder` takes their socket and log."""

    def __init__(self, prefix: Path, program: Path, folder: Path, settings: Settings, ranks: int) -> None:
        self.prefix, self.program, self.settings, self.size = prefix, program, settings, ranks
        self.log = folder / f"{program.name}.log"
        self.processes: list[subprocess.Popen[bytes]] = []
        self.ranks: list[socket.socket] = []

    def start(self) -> None:
        path = str(self.log.with_suffix(f".{next(numbers)}"))
        line = [str(self.program), path, str(self.size)]
        commands = [[*line, str(rank)] for rank in range(self.size)]
        if self.program.name == "mpi":
            launch = f"--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle {int(self.size > 2)}"
            commands = [[str(self.prefix / "bin/mpirun"), *launch.split(), "-n", str(self.size), *line]]
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, self.log.open("a") as log:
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
            raise ConnectionError(f"a rank ended: {self.log.read_text()[-200:].strip()}")
        return answers

    def us(self, row: Row, count: int) -> float:
        try:
            if not self.ranks:
                self.start()
            test = "tag-stream" if row.test == LIBRARY_STREAM else row.test
            self.tell(f"{test} {row.size} {count} {row.window} {int(row.touch)}".encode())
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
