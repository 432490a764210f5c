#!/usr/bin/env python3
"""Race weftline's verbs transport against UCX and perftest, turn and turn about, between two ports of one host.

    micromamba create -y -p PEER -c conda-forge ucx
    cargo build --release --features verbs
    ci/rxe-vm -- benches/race_rdma.py --peer PEER --weftline target/release/weftline

Every program runs on CPUs 0 and 1. A row's ratio is the median, over the rounds, of the best UCX time over ours.
UCX caches registrations, so large messages also run with our cache on. Exits 1 where UCX is faster than either.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from statistics import median
from typing import NamedTuple


class Row(NamedTuple):
    test: str
    size: int
    iterations: int


class Ports(NamedTuple):
    devices: list[str]
    gid: str


ROWS = [Row("tag-latency", 8, 2000), Row("tag-stream", 8, 5000), Row("tag-stream", 64 << 10, 300), Row("tag-stream", 1 << 20, 30)]
UCX_TUNINGS = [{}, {"UCX_RNDV_SCHEME": "put_zcopy"}, {"UCX_RNDV_THRESH": "inf"}]
ports = itertools.count(13400)


def pair(commands: list[list[str]], environments: list[dict[str, str]], port: str) -> str:
    """Starts the server, waits until it listens, and returns what the client printed."""
    server = subprocess.Popen(commands[0], env=os.environ | environments[0], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while not subprocess.check_output(["ss", "-Hltn", f"sport = :{port}"]) and server.poll() is None:
            time.sleep(0.1)
        return subprocess.check_output(commands[1], env=os.environ | environments[1], text=True, timeout=60)
    finally:
        server.kill()
        server.wait()


def ucx_us(prefix: str, where: Ports, row: Row, tuning: dict[str, str]) -> float:
    program, port = f"{prefix}/bin/ucx_perftest", str(next(ports))
    base = tuning | {"UCX_TLS": "rc_verbs,ud_verbs", "UCX_IB_GID_INDEX": where.gid}
    test = {"tag-latency": "tag_lat", "tag-stream": "tag_bw"}[row.test]
    work = ["-t", test, "-s", str(row.size), "-n", str(row.iterations), "-w", str(row.iterations // 10)]
    commands = [[program, "-p", port, "-c", "0"], [program, "127.0.0.1", "-p", port, "-c", "1", "-f", "-v", *work]]
    output = pair(commands, [base | {"UCX_NET_DEVICES": f"{device}:1"} for device in where.devices], port)
    return 1e6 / float(output.splitlines()[-1].split(",")[-1])


def perftest_us(where: Ports, row: Row) -> float:
    port, latency = str(next(ports)), row.test == "tag-latency"
    program = ["ib_send_lat"] if latency else ["ib_write_bw", "-t", str(max(1, min(64, (1 << 20) // row.size)))]
    work = [*program, "-F", "-x", where.gid, "-p", port, "-s", str(row.size), "-n", str(row.iterations)]
    commands = [["taskset", "-c", str(cpu), *work, "-d", device] for cpu, device in enumerate(where.devices)]
    output = pair([commands[0], [*commands[1], "127.0.0.1"]], [{}, {}], port)
    figures = next(line.split() for line in output.splitlines() if line.split()[:1] == [str(row.size)])
    return float(figures[5]) if latency else 1 / float(figures[4])


def weftline_us(program: str, where: Ports, row: Row, cache: str) -> float:
    port = str(next(ports))
    work = ["--transport", "verbs", "--test", row.test, "--size", str(row.size), "--iterations", str(row.iterations)]
    server = ["taskset", "-c", "0", program, "perf", "--listen", f"127.0.0.1:{port}"]
    client = ["taskset", "-c", "1", program, "perf", "--connect", f"127.0.0.1:{port}", "--json", *work]
    settings = [{"WEFTLINE_VERBS_DEVICES": device, "WEFTLINE_VERBS_CACHE": cache} for device in where.devices]
    output = pair([server, client], settings, port)
    return json.loads(output)["mean_us"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", required=True, help="a conda prefix that holds ucx_perftest")
    parser.add_argument("--weftline", required=True)
    parser.add_argument("--devices", nargs=2, default=["rxe0", "rxe1"])
    parser.add_argument("--gid", default="1", help="the GID index for UCX and perftest")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("rows", nargs="*", help="for example tag-latency or tag-stream/65536")
    args = parser.parse_args()
    where, lost = Ports(args.devices, args.gid), False
    for row in ROWS:
        name = f"{row.test}/{row.size}"
        if not name.startswith(tuple(args.rows or [""])):
            continue
        tunings = UCX_TUNINGS if row.size > 8192 else UCX_TUNINGS[:1]
        best = min(tunings, key=lambda tuning: ucx_us(args.peer, where, row, tuning)) if tunings[1:] else tunings[0]
        caches = ["auto", "userfaultfd"] if row.size > 8192 else ["auto"]
        turns = [
            [
                ucx_us(args.peer, where, row, best),
                *(weftline_us(args.weftline, where, row, cache) for cache in caches),
                perftest_us(where, row),
            ]
            for _ in range(args.rounds)
        ]
        ucx, *ours, bare = (median(times) for times in zip(*turns))
        ratios = [median(turn[0] / turn[1 + at] for turn in turns) for at in range(len(caches))]
        columns = (f"ours ({cache}) {us:.1f} us, {ratio:.2f}x" for cache, us, ratio in zip(caches, ours, ratios))
        print(f"{name}: perftest {bare:.1f} us", f"UCX {best or ''} {ucx:.1f} us", *columns, sep="; ", flush=True)
        lost |= max(ratios) < 1
    return int(lost)


if __name__ == "__main__":
    sys.exit(main())
