#!/usr/bin/env python3
"""Hold the instructions of each fast path, as callgrind counts them, to the figures in instructions.json.

A count covers both sides of one 8-byte operation on x86-64, outside the kernel. The figures are those of the
release of Rust in ci/compiler. Another release inlines differently, and so is held to a wider limit. After a change
that is meant, or with a new release in ci/compiler, run this with --update and commit the result.

The rows of a connection that can fail over are also held to those of one that cannot. The mlx5 rows run on the
software ConnectX, whose own instructions are not counted.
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
FAILOVER_ALLOWANCE = 0.15
# The start of the names of rows that can fail over, and of the rows that they are held to.
FAILOVER_ROWS = {"tcp two-rails ": "tcp ", "mlx5 default ": "mlx5 no-failover "}

# Runs its arguments where two links join the namespaces a and b. All of it ends with the process.
TWO_RAILS = """
mount -t tmpfs tmpfs /run
ip netns add a
ip netns add b
for rail in 0 1; do
    ip -n a link add "rail$rail" type veth peer name "rail$rail" netns b
    ip -n a address add "10.0.$rail.1/24" dev "rail$rail"
    ip -n b address add "10.0.$rail.2/24" dev "rail$rail"
    for host in a b; do ip -n $host link set "rail$rail" addrgenmode none up; done
done
until [ "$(ip -all netns exec ip link | grep -c 'state UP')" = 4 ]; do sleep 0.1; done
exec "$@"
"""


def build(arguments: str) -> str:
    command = f"cargo build --locked {arguments} --message-format json-render-diagnostics"
    messages = map(json.loads, subprocess.check_output(command.split(), cwd=ROOT, text=True).splitlines())
    return next(str(message["executable"]) for message in messages if message.get("executable"))


def count(launcher: list[str], program: list[str]) -> dict[str, int]:
    """The least of each path's batches, since the kernel may deliver a packet one poll late."""
    counts: dict[str, int] = {}
    with tempfile.TemporaryDirectory() as folder:
        options = "--quiet --tool=callgrind --toggle-collect=counted --toggle-collect=await_device --dump-after=counted"
        valgrind = ["valgrind", *options.split(), f"--callgrind-out-file={folder}/batch"]
        batches = subprocess.check_output([*launcher, *valgrind, *program], text=True, timeout=900)
        for number, line in enumerate(batches.splitlines(), 1):
            name, operations = line.rsplit(" ", 1)
            total = re.search(r"^totals: ([1-9]\d*)", Path(folder, f"batch.{number}").read_text(), re.MULTILINE)
            if not total:
                sys.exit(f"callgrind counted nothing for {name}")
            each = round(int(total[1]) / int(operations))
            counts[name] = min(each, counts.get(name, each))
    return counts


def count_all() -> dict[str, int]:
    program = build("--release -p weftline-benches --features mlx5 --bin fast-paths")
    in_namespaces = ["unshare", "--map-root-user", "--mount", "--net", "sh", "-ec", TWO_RAILS, "sh"]
    on_the_model = [build("-p weftline-connectx"), "--devices", "1", "--plain-registers", "--"]
    return (
        count([], [program, "local"])
        | count(in_namespaces, [program, "rails", "/run/netns/a", "/run/netns/b"])
        | count(on_the_model, [program, "mlx5"])
    )


def failover_costs(counts: dict[str, int]) -> dict[str, float]:
    """For each row that can fail over, the share by which it exceeds its twin that cannot."""
    return {
        name: now / counts[twin + name.removeprefix(start)] - 1
        for name, now in counts.items()
        for start, twin in FAILOVER_ROWS.items()
        if name.startswith(start)
    }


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
    counts = count_all()
    if update:
        RECORD.write_text(json.dumps(counts, indent=2) + "\n")
    recorded: dict[str, int] = json.loads(RECORD.read_text())
    if counts.keys() != recorded.keys():
        sys.exit(f"{RECORD.name} and the program differ in {sorted(counts.keys() ^ recorded.keys())}; run with --update")
    grown = [name for name, now in counts.items() if now > recorded[name] * (1 + tolerance) + SLACK]
    print(f"Rust {compiler} may exceed the figures of Rust {reference} by {tolerance:.0%}")
    costs = failover_costs(counts)
    costly = [name for name, cost in costs.items() if cost > FAILOVER_ALLOWANCE + (0 if is_reference else TOLERANCE)]
    for name, now in counts.items():
        cost = f", failover adds {costs[name]:.1%}" if name in costs else ""
        print(f"{name:36} {now:5} instructions, recorded {recorded[name]:5}{cost}{'  TOO MANY' * (name in grown + costly)}")
    return int(bool(grown + costly))


if __name__ == "__main__":
    sys.exit(main())
