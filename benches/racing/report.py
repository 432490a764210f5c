"""A saved race, and its tables in Markdown."""

import json
from pathlib import Path
from statistics import median, median_low
from typing import Any

from .entrants import LIMIT, OURS, PEERS, PERFTEST
from .rows import KIB, LIMITS, MIB, PERFTEST_TARGETS, Row
from .verdict import Result, Timing, alike, faults, quotients

FORMAT = 1


def save(path: Path, about: dict[str, Any], results: list[Result]) -> None:
    """One JSON object a line: what ran where, and then each row, whose times are [round, distance, us]."""
    rows = [
        row._asdict() | {"tunings": tunings, "times": {s: [t._replace(us=float(f"{t.us:.4g}")) for t in times[s]] for s in times}}
        for row, times, tunings in results
    ]
    path.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in [{"format": FORMAT} | about, *rows]))


def load(path: Path) -> tuple[dict[str, Any], list[Result]]:
    try:
        about, *rows = map(json.loads, path.read_text().splitlines())
        if about["format"] != FORMAT:
            raise SystemExit(f"{path} has format {about['format']}, and this script reads {FORMAT}")
        times = [{stack: [Timing(*time) for time in times] for stack, times in row["times"].items()} for row in rows]
        return about, [Result(Row(*(row[f] for f in Row._fields)), t, row["tunings"]) for row, t in zip(rows, times)]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"{path} is not a saved race: {error!r}") from error


def size(row: Row) -> str:
    unit, name = next(pair for pair in [(MIB, "MiB"), (KIB, "KiB"), (1, "B")] if row.size % pair[0] == 0)
    return f"{row.size // unit} {name}"


def us(result: Result, stack: str, distance: float) -> str:
    value = result.us(stack, distance) if stack in result.times else 0
    return "" if not value else f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def placements(results: list[Result]) -> list[float]:
    """The usual distance between the CPUs, and the other one if there was one."""
    distances = [time.distance for result in results for times in result.times.values() for time in times]
    usual = median_low(distances or [1])
    others = [distance for distance in distances if not alike(distance, usual)]
    return [usual, median_low(others)] if others else [usual]


def table(heading: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [heading, ["---"] * len(heading), *rows]) if rows else ""


def marked(text: str, falls_short: bool) -> str:
    return f"**{text}**" if falls_short else text


def start(result: Result, stacks: list[str], places: list[float]) -> list[str]:
    return [result.row.curve, size(result.row), *(us(result, stack, places[0]) for stack in [OURS, *stacks])]


def against_peers(result: Result, places: list[float]) -> list[str]:
    if not (best := result.best):
        return start(result, list(PEERS), places)
    apart = [quotients([t for t in result.times[best] if alike(t.distance, place)], result.times[OURS]) for place in places]
    verdict = [marked(f"{result.ratio(best):.2f}x", result.ratio(best) < 1), *(f"{median(q):.2f}" if q else "" for q in apart)]
    return start(result, list(PEERS), places) + verdict


def against_limit(result: Result, places: list[float]) -> list[str]:
    (name, target), share = LIMITS[result.row], result.ratio(LIMIT)
    verdict = [marked(f"{share:.0%}", share < (target or 0)), f"{target:.0%}" if target else ""]
    return [*start(result, [LIMIT], places), f"`{name}`", *verdict]


def against_perftest(result: Result, places: list[float]) -> list[str]:
    target, ratio = PERFTEST_TARGETS[result.row], result.ratio(PERFTEST)
    return [*start(result, [PERFTEST], places), marked(f"{ratio:.2f}x", ratio < target), f"{target}x"]


def markdown(about: dict[str, Any], results: list[Result]) -> str:
    first, places = ["test", "size", OURS], placements(results)
    sections = {
        "Shortfalls": table(
            ["", "test", "size", "by"],
            [[kind, rows[0].curve, " to ".join(map(size, rows)), figures] for kind, rows, figures in faults(results)],
        ),
        "Against the limits": table(
            [*first, "limit", "from floor.c", "share of its speed", "target"],
            [against_limit(result, places) for result in results if LIMIT in result.times],
        ),
        "Against ucx_perftest": table(
            [*first, PERFTEST, "ratio", "target"],
            [against_perftest(result, places) for result in results if PERFTEST in result.times],
        ),
        "Against the peers": table(
            [*first, *PEERS, "ratio to the best", *(f"at {place} ns" for place in places)],
            [against_peers(result, places) for result in results if result.row.test.startswith("tag")],
        ),
    }
    peers = ", ".join(f"{peer} {version}" for peer, version in about["peers"].items())
    won = sum(result.best is not None and result.ratio(result.best) >= 1 for result in results)
    text = f"{about['rounds']} rounds on {about['machine']}, against {peers}.\n"
    text += f"weftline is the fastest in {won} of {len(results)} rows.\n"
    text += f"Times are microseconds for each message, with the CPUs {places[0]} ns apart, as they mostly were.\n"
    text += "".join(f"\n## {title}\n\n{body}" for title, body in sections.items() if body)
    return text + "\n## Runs that did not finish\n\n" * bool(about["failures"]) + "".join(f"- {line}\n" for line in about["failures"])


def curves(results: list[Result]) -> str:
    """The two plain curves of each stack, as the lines that `weftline perf --load` reads."""
    plain = [result for result in results if result.row.test in ("tag-latency", "tag-stream") and not result.row.touch]
    usual = placements(results)[0]
    points = [
        {"format": 1, "label": stack, "mean_us": result.us(stack, usual)} | result.row._asdict()
        for result in plain
        for stack in [OURS, *PEERS]
        if stack in result.times
    ]
    return "".join(json.dumps(point) + "\n" for point in points)
