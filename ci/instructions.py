#!/usr/bin/env python3
"""Hold the instructions of each fast path, as callgrind counts them, to the figures in instructions.json.

A count covers both sides of one 8-byte operation on x86-64, outside the kernel. The figures are those of the
release of Rust in ci/compiler. Another release inlines differently, and so is held to a wider limit. After a change
that is meant, or with a new release in ci/compiler, run this with --update and commit the result.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RECORD = ROOT / "ci/instructions.json"
# Room for hash seeds and for the C library's choice of copy routine.
TOLERANCE, SLACK = 0.03, 2
OTHER_COMPILER_TOLERANCE = 0.25


def build() -> str:
    command = "cargo build --locked --release -p weftline-benches --bin fast-paths --message-format json-render-diagnostics"
    messages = map(json.loads, subprocess.check_output(command.split(), cwd=ROOT, text=True).splitlines())
    return next(str(message["executable"]) for message in messages if message.get("executable"))


def count(program: str) -> dict[str, int]:
    """The least of each path's batches, since the kernel may deliver a packet one poll late."""
    counts: dict[str, int] = {}
    with tempfile.TemporaryDirectory() as folder:
        options = f"--quiet --tool=callgrind --toggle-collect=counted --dump-after=counted --callgrind-out-file={folder}/batch"
        batches = subprocess.check_output(["valgrind", *options.split(), program], text=True, timeout=300)
        for number, line in enumerate(batches.splitlines(), 1):
            name, operations = line.rsplit(" ", 1)
            total = re.search(r"^totals: ([1-9]\d*)", Path(folder, f"batch.{number}").read_text(), re.MULTILINE)
            if not total:
                sys.exit(f"callgrind counted nothing for {name}")
            each = round(int(total[1]) / int(operations))
            counts[name] = min(each, counts.get(name, each))
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--update", action="store_true", help="record today's counts")
    update = parser.parse_args().update
    reference = (ROOT / "ci/compiler").read_text().strip()
    compiler = subprocess.check_output(["rustc", "--version"], cwd=ROOT, text=True).split()[1]
    is_reference = compiler.startswith(f"{reference}.")
    if update and not is_reference:
        parser.error(f"the figures are those of Rust {reference}, and this is {compiler}; use that, or change ci/compiler")
    tolerance = TOLERANCE if is_reference else OTHER_COMPILER_TOLERANCE
    counts = count(build())
    if update:
        RECORD.write_text(json.dumps(counts, indent=2) + "\n")
    recorded: dict[str, int] = json.loads(RECORD.read_text())
    if counts.keys() != recorded.keys():
        sys.exit(f"{RECORD.name} and the program differ in {sorted(counts.keys() ^ recorded.keys())}; run with --update")
    grown = [name for name, now in counts.items() if now > recorded[name] * (1 + tolerance) + SLACK]
    print(f"Rust {compiler} may exceed the figures of Rust {reference} by {tolerance:.0%}")
    for name, now in counts.items():
        print(f"{name:28} {now:5} instructions, recorded {recorded[name]:5}{'  TOO MANY' * (name in grown)}")
    return int(bool(grown))


if __name__ == "__main__":
    sys.exit(main())
