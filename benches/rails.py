#!/usr/bin/env python3
"""Compare one shaped rail with two, turn and turn about, between two network namespaces.

    benches/rails.py --weftline target/release/weftline [--rate 1gbit]

Needs root, iproute2 and nftables. Exits 1 if two rails give less than 1.8 times the bandwidth of one.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "ci"))
import netcases

TARGET = 1.8
LINKS = """
a eth0 left 10.0.0.1/24
a eth1 right 10.1.0.1/24
b eth0 left 10.0.0.2/24
b eth1 right 10.1.0.2/24
"""


def megabytes_per_s(program: str, devices: str, size: str) -> float:
    perf = ["env", "WEFTLINE_TRANSPORTS=tcp", f"WEFTLINE_TCP_IF_INCLUDE={devices}", program, "perf"]
    work = ["--test", "tag-stream", "--size", size, "--iterations", "100", "--json"]
    with subprocess.Popen(netcases.on_host("b", *perf, "--listen", "10.0.0.2:13370"), stderr=subprocess.PIPE) as server:
        try:
            assert server.stderr is not None
            server.stderr.readline()
            caller = netcases.on_host("a", *perf, "--connect", "10.0.0.2:13370", *work)
            return json.loads(subprocess.check_output(caller, timeout=120))["megabytes_per_s"]
        finally:
            server.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--weftline", required=True, type=os.path.abspath)
    parser.add_argument("--rate", default="1gbit", help="each rail's rate, as tc takes it")
    parser.add_argument("--size", default="1MiB")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    netcases.isolate()
    shape = f"tc qdisc add dev $d root tbf rate {args.rate} burst 128kb latency 50ms"
    commands = "\n".join(f"{host}: for d in eth0 eth1; do {shape}; done" for host in "ab")
    try:
        netcases.build({"links": LINKS, "ranks": ["a", "b"], "commands": commands})
        turns = [[megabytes_per_s(args.weftline, d, args.size) for d in ("eth0", "eth*")] for _ in range(args.rounds)]
    finally:
        netcases.tear_down()
    one, two = (median(column) for column in zip(*turns, strict=True))
    ratio = median(both / single for single, both in turns)
    print(f"{args.rate}, {args.size}: one rail {one:.0f} MB/s, two {two:.0f} MB/s, {ratio:.2f}x, target {TARGET}x")
    return 0 if ratio >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
