#!/usr/bin/env python3
"""Count what a tagged message costs on the software ConnectX, for weftline and for UCX, both at their defaults.

One program, drivers/counts.c, runs on each through UCP. The counts stand in for speed, which a model cannot show.
The run fails if one of weftline's has grown beyond its figure in counts.json. After a change that is meant, run this
with --update and commit the result.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from racing import install

ROOT = Path(__file__).resolve().parent.parent
RECORD = ROOT / "benches/counts.json"
SIZES = [8, 256, 1024, 8192, 16384, 65536, 1 << 20, 4 << 20]
# Each count, with its decimals and the share by which it may pass its figure. Instructions depend on the compiler, and
# on the C library's choice of copy routine.
COUNTS = {"instructions": (0, 0.25), "doorbells": (2, 0.01), "copies": (0, 0), "trips": (1, 0), "registrations": (2, 0), "system calls": (0, 0)}
# Shared memory would win between two workers of one process. Ours keeps TCP beside it, and so can fail over.
SETTINGS = {"UCX": {"UCX_TLS": "rc_x"}, "weftline": {"WEFTLINE_TRANSPORTS": "mlx5,tcp", "WEFTLINE_TCP_IF_INCLUDE": "lo"}}

Table = dict[str, dict[str, float]]


def count(program: Path, stack: str) -> Table:
    """For each size, each count."""
    preload = f"$LD_PRELOAD:{ROOT}/target/release/libweftline_ucp.so" if stack == "weftline" else "$LD_PRELOAD"
    command = [f"{ROOT}/target/debug/connectx-run", "--devices", "1", "--", "sh", "-c", f'LD_PRELOAD="{preload}" exec "$@"', "sh"]
    output = subprocess.check_output([*command, program, *map(str, SIZES)], env=os.environ | SETTINGS[stack], text=True, timeout=900)
    lines = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return {str(line["size"]): {name: round(line[name], decimals) for name, (decimals, _) in COUNTS.items()} for line in lines}


def print_table(ours: Table, theirs: Table) -> None:
    """Each cell has weftline's count and then UCX's, in bold where ours is higher."""
    print("| bytes |", " | ".join(COUNTS), "|\n|" + "---|" * (len(COUNTS) + 1))
    for size, counts in ours.items():
        cells = [(f"{own:g} / {theirs[size][name]:g}", own > theirs[size][name]) for name, own in counts.items()]
        print(f"| {size} |", " | ".join(f"**{text}**" if is_higher else text for text, is_higher in cells), "|")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--update", action="store_true", help="record today's counts")
    parser.add_argument("--peers", type=Path, default=ROOT / "target/peers", help="a conda prefix with UCX; it is made if it is missing")
    arguments = parser.parse_args()
    version = install.peers(arguments.peers)["UCX"]
    for build in ["-p weftline-connectx", "--release -p weftline-ucp --features mlx5"]:
        subprocess.run(["cargo", "build", "--locked", *build.split()], cwd=ROOT, check=True)
    with tempfile.TemporaryDirectory() as folder:
        program = install.build("counts", arguments.peers, Path(folder))
        ours, theirs = count(program, "weftline"), count(program, "UCX")
    print(f"weftline / UCX {version}")
    print_table(ours, theirs)
    if arguments.update:
        RECORD.write_text("{\n" + ",\n".join(f'  "{size}": {json.dumps(counts)}' for size, counts in ours.items()) + "\n}\n")
    recorded: Table = json.loads(RECORD.read_text())
    grown = [
        f"{name} at {size} bytes: {ours[size][name]:g}, recorded {figure:g}"
        for size, figures in recorded.items()
        for name, figure in figures.items()
        if ours[size][name] > figure * (1 + COUNTS[name][1])
    ]
    print(*(f"TOO MANY {line}" for line in grown), sep="\n")
    return int(bool(grown))


if __name__ == "__main__":
    sys.exit(main())
