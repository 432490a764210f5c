"""MPI jobs that hang for a known cause, which `weftline inspect` must name. cli/tests/inspect has the same without MPI."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import netcases
from mpi_jobs import CONTAINED, Mpi, compiled, require

SECONDS = 120
# No rank gives up on a lost peer while it is inspected, and Open MPI lets one exit without MPI_Finalize.
PATIENT = (
    "WEFTLINE_LINGER=10min",
    "WEFTLINE_TCP_SILENCE=10min",
    "OMPI_MCA_orte_allowed_exit_without_sync=1",
    "PRTE_MCA_prte_allowed_exit_without_sync=1",
)
# The launcher does not hear of a rank's exit while this shell stays.
STAYS = ("sh", "-c", '"$@"; exec sleep 600', "-")


@dataclass(frozen=True)
class Hang:
    cause: str
    ranks: list[int]
    says: str
    settings: tuple[str, ...] = ()


HANGS = {
    "sends": Hang("send_cycle", [0, 1, 2], "that are out of credit", ("WEFTLINE_RECEIVE_BUDGET=1MiB",)),
    "synchronous": Hang("send_cycle", [0, 1, 2], "to rank 0 (tag 5 on MPI_COMM_WORLD), waiting for its receive"),
    "tags": Hang("tag_mismatch", [0, 3], "for tag 8 on MPI_COMM_WORLD from rank 3, but rank 3 has sent tag 7 on MPI_COMM_WORLD"),
    "probe": Hang("tag_mismatch", [0, 3], "but rank 3 has sent tag 7 on communicator "),
    "computing": Hang("computing", [2], "(a collective on "),
    "exited": Hang("exited", [2], "rank 2 has exited, and ranks 0-1, 3 wait for it"),
    "stalled": Hang("stalled_path", [0, 3], "nothing was acknowledged", ("WEFTLINE_TRANSPORTS=tcp",)),
}


@contextmanager
def running(command: list[str]) -> Iterator[tuple[int, Path]]:
    """Give the id of the job's first process and its log, once the four ranks are ready."""
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen([*CONTAINED, *command], stdout=log, stderr=log) as job:
        try:
            wait_for(Path(log.name), "this rank is ready", 4)
            yield job.pid, Path(log.name)
        finally:
            job.kill()


def wait_for(log: Path, text: str, count: int) -> None:
    deadline = time.monotonic() + SECONDS
    while log.read_text().count(text) < count:
        require(time.monotonic() < deadline, f"the log does not have {text!r} {count} times", log.read_text())
        time.sleep(0.1)


def inspect(*arguments: str, user: tuple[str, ...] = (netcases.AS_USER,)) -> str:
    result = subprocess.run([*user, "weftline", "inspect", *arguments], text=True, capture_output=True, timeout=SECONDS)
    require(result.returncode == 0, "inspect has failed", result.stderr)
    return result.stdout


def judge(reports: str) -> tuple[list[dict], str]:
    """The causes in some reports, and the same as text."""
    Path("reports.json").write_text(reports)
    return json.loads(inspect("--json", "--load", "reports.json"))["causes"], inspect("--load", "reports.json")


def launch(mpi: Mpi, name: str, *settings: str) -> list[str]:
    return [netcases.AS_USER, *mpi.all_on_weftline(*PATIENT, *settings), "-n", "4", *STAYS, compiled(mpi, "hang"), name]


def names_the_cause(mpi: Mpi, name: str) -> str:
    """A job takes a moment to hang, and the kernel a few retransmissions to tell a stall, so it is asked again."""
    hang, deadline = HANGS[name], time.monotonic() + SECONDS
    with running(launch(mpi, name, *hang.settings)) as (pid, log):
        while True:
            causes, text = judge(inspect("--json", str(pid)))
            if [(cause["cause"], cause["ranks"]) for cause in causes] == [(hang.cause, hang.ranks)] and hang.says in text:
                return str(causes[0]["text"])
            require(time.monotonic() < deadline, f"inspect does not say {hang}", log.read_text()[-1000:] + text[:5000])


def healthy(mpi: Mpi) -> str:
    with running(launch(mpi, "healthy")) as (pid, _):
        causes, text = judge(inspect("--json", "--timeout", "1min", str(pid)))
    require(not causes and "communicating: ranks 0-3" in text, "inspect finds fault with a healthy job", text)
    return ""


def reports_unasked(mpi: Mpi) -> str:
    """The log names ranks and tags, and leaves out the receives that an MPI always has."""
    with running(launch(mpi, "tags", "WEFTLINE_REPORT_AFTER=2s")) as (_, log):
        wait_for(log, "receive of 1000 B from rank 3 (tag 8 on MPI_COMM_WORLD), waiting for a message", 1)
        wait_for(log, "message of 1000 B from rank 3 (tag 7 on MPI_COMM_WORLD)", 1)
        require("unfinished operations: 1\n    receive of 1000 B" in log.read_text(), "rank 0 lists more", log.read_text())
    return ""


def across_hosts(mpich: Mpi, case: dict) -> str:
    """Each host is a network namespace, in which `inspect` is given no process."""
    netcases.build(case)
    try:
        program = [compiled(mpich, "hang"), "tags"]
        ranks = [word for host in "ab" for word in [":", "-n", "2", *netcases.on_host(host, *program)]]
        with running([*mpich.all_on_weftline(), *ranks[1:]]):
            hosts = [tuple(netcases.on_host(host)) for host in "ab"]
            causes, text = judge("".join(inspect("--json", "--timeout", "1min", user=host) for host in hosts))
    finally:
        netcases.tear_down()
    require("4 ranks on a (ranks 0-1), b (ranks 2-3)" in text, "the hosts' ranks are not one job", text)
    require([(cause["cause"], cause["ranks"]) for cause in causes] == [("tag_mismatch", [0, 3])], "the cause is wrong", text)
    return ""


# Prints how many bytes the worker with the id in its argument answers.
ASKS = """import socket, sys
asker = socket.socket(socket.AF_UNIX)
asker.connect("\\0weftline-inspect-1-" + sys.argv[1])
print(len(asker.makefile().read()))"""


def only_its_user_may_ask(mpi: Mpi) -> str:
    with running(launch(mpi, "tags")) as (pid, _):
        worker = json.loads(inspect("--json", str(pid)))["processes"][0]["workers"][0]["id"]
        ask = ["/usr/bin/python3", "-c", ASKS, worker]
        own, other = (int(subprocess.check_output(ask, user=user, cwd="/", timeout=SECONDS)) for user in [os.getuid(), 12345])
    require(own > 0 and other == 0, "who is answered is wrong", f"its user got {own} bytes, and another {other}")
    return ""
