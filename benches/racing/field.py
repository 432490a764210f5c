"""Who runs in each row, and where."""

import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, cached_property
from pathlib import Path

from . import install, tunings
from .entrants import LIMIT, OURS, PEERS, PERFTEST, BareVerbs, Crew, Ends, Entrant, Floor, UcxPerftest, Weftline
from .rows import FLOORS, KIB, PERFTEST_TARGETS, SENDERS, Row

# By stack and tuning.
Entrants = dict[tuple[str, str], Entrant]
RAIL_RATE = "1gbit"


class Field:
    """Builds and starts what the rows ask for. `built` is an empty folder, and `cleanup` ends what was started."""

    def __init__(self, weftline: str, prefix: Path, built: Path, devices: list[str], gid: str, cleanup: ExitStack) -> None:
        self.weftline, self.prefix, self.built, self.devices, self.gid, self.cleanup = weftline, prefix, built, devices, gid, cleanup
        self.perftest, self.key_file = prefix / "bin/ucx_perftest", {"WEFTLINE_KEY_FILE": str(built / "key")}
        self.program: Callable[[str], Path] = cache(lambda name: install.build(name, prefix, built))
        self.crews: dict[tuple[Path, int, frozenset[tuple[str, str]]], Crew] = {}

    def of(self, row: Row) -> Entrants:
        if row.is_collective:
            return self.in_collectives(row)
        if row.route:
            return self.under_mpi(row)
        return {"rails": self.on_rails, "verbs": self.on_verbs}.get(row.transport, self.on_this_host)(row)

    def crew(self, driver: Path, settings: tunings.Settings, ranks: int = 2) -> Crew:
        key = (driver, ranks, frozenset(settings.items()))
        if key not in self.crews:
            self.crews[key] = Crew(self.prefix, driver, self.built, settings, ranks)
            self.cleanup.callback(self.crews[key].stop)
        return self.crews[key]

    def on_this_host(self, row: Row) -> Entrants:
        entrants: Entrants = {(OURS, "default"): Weftline(self.weftline)}
        entrants |= {(LIMIT, name): Floor(self.program("floor"), name) for name in FLOORS.get(row, [])}
        if row in PERFTEST_TARGETS:
            for tuning in ["default", "large segments"][: 2 if row.transport == "tcp" and row.size > 8 * KIB else 1]:
                ends = Ends([], []).with_settings(tunings.TUNINGS["UCX", row.transport][tuning])
                entrants[PERFTEST, tuning] = UcxPerftest(self.perftest, ends)
        ranks = 1 + SENDERS if row.test == "tag-fan-in" else 2
        for peer, driver in PEERS.items() if row.test.startswith("tag") else []:
            tuned = tunings.TUNINGS[peer, row.transport]
            entrants |= {(peer, name): self.crew(self.program(driver), settings, ranks) for name, settings in tuned.items()}
        return entrants

    def under_mpi(self, row: Row) -> Entrants:
        ours = tunings.through_route(row.route, row.medium, Path(self.weftline).parent)
        stacks = {OURS: ours} | tunings.UNDER_MPI[row.medium]
        return {(stack, "default"): self.crew(self.program("mpi"), settings) for stack, settings in stacks.items()}

    def in_collectives(self, row: Row) -> Entrants:
        driver = Path(self.weftline).with_name(tunings.COLLECTIVES_DRIVER)
        entrants: Entrants = {(OURS, "default"): self.crew(driver, {"WEFTLINE_TRANSPORTS": "tcp"} if row.transport == "tcp" else {})}
        for name, settings in tunings.mpi_collectives(row.test, row.transport).items():
            entrants["Open MPI", name] = self.crew(self.program("mpi"), settings)
        return entrants

    def on_rails(self, row: Row) -> Entrants:
        def weftline(devices: str) -> Weftline:
            settings = self.key_file | {"WEFTLINE_TRANSPORTS": "tcp", "WEFTLINE_TCP_IF_INCLUDE": devices}
            return Weftline(self.weftline, self.two_hosts.with_settings(settings))

        entrants: Entrants = {(OURS, "default"): weftline("eth*"), (LIMIT, "one rail"): weftline("eth0")}
        for name, settings in tunings.RAILS_TUNINGS.items():
            entrants[PERFTEST, name] = UcxPerftest(self.perftest, self.two_hosts.with_settings(settings))
        return entrants

    @cached_property
    def two_hosts(self) -> Ends:
        """Two network namespaces, which two shaped links join. Each lasts while its `cat` does."""
        holders = [self.start(["unshare", "--net", "sh", "-c", "echo && exec cat"]) for _ in range(2)]
        for holder in holders:
            assert holder.stdout
            holder.stdout.readline()
        server, client = ([*f"nsenter --net --target {holder.pid}".split()] for holder in holders)
        for rail in range(2):
            link = f"ip link add eth{rail} type veth peer name eth{rail} netns {holders[1].pid}"
            subprocess.run([*server, *link.split()], check=True)
            for number, host in enumerate([server, client], 1):
                commands = f"ip link set lo up && ip link set eth{rail} up && ip address add 10.{rail}.0.{number}/24 dev eth{rail}"
                shape = f"tc qdisc add dev eth{rail} root tbf rate {RAIL_RATE} burst 128kb latency 50ms"
                subprocess.run([*host, "sh", "-c", f"{commands} && {shape}"], check=True)
        return Ends(server, client, "10.0.0.1")

    def on_verbs(self, row: Row) -> Entrants:
        def on_each_device(settings: tunings.Settings, name: str, suffix: str = "") -> Ends:
            return Ends([], []).with_settings(*(settings | {name: device + suffix} for device in self.devices))

        entrants: Entrants = {
            (OURS, "default"): Weftline(self.weftline, on_each_device(self.key_file, "WEFTLINE_VERBS_DEVICES")),
            (LIMIT, "perftest"): BareVerbs(self.devices, self.gid),
        }
        for name, settings in list(tunings.VERBS_TUNINGS.items())[: None if row.size > 8 * KIB else 1]:
            settings = settings | tunings.prefixed("UCX_", TLS="rc_verbs,ud_verbs", IB_GID_INDEX=self.gid)
            entrants[PERFTEST, name] = UcxPerftest(self.perftest, on_each_device(settings, "UCX_NET_DEVICES", ":1"))
        return entrants

    def start(self, command: list[str]) -> "subprocess.Popen[bytes]":
        """Starts a process that ends when its input does."""
        return self.cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0))

    @cached_property
    def probe(self) -> "subprocess.Popen[bytes]":
        return self.start([str(self.program("placement"))])

    def distance(self) -> int:
        """The nanoseconds that a cache line now takes between the two CPUs."""
        assert self.probe.stdin and self.probe.stdout
        self.probe.stdin.write(b"\n")
        return int(self.probe.stdout.readline())
