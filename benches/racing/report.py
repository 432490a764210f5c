"""A saved race, and its tables in Markdown."""

import json
from pathlib import Path
from statistics import median, median_low
from typing import Any

from .entrants import LIMIT, OURS, PEERS, PERFTEST
from .rows import CURVES, KIB, LEVEL, MIB, Row
from .verdict import Result, Timing, alike, faults, quotients, shm_mean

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
    if not row.size:
        return ""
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
    best = result.best
    assert best
    apart = [quotients([t for t in result.times[best] if alike(t.distance, place)], result.times[OURS]) for place in places]
    verdict = [marked(f"{result.ratio(best):.2f}x", result.ratio(best) < LEVEL), *(f"{median(q):.2f}" if q else "" for q in apart)]
    return start(result, list(PEERS), places) + verdict


def in_collectives(result: Result, places: list[float]) -> list[str]:
    ratio = result.ratio("Open MPI")
    return [*start(result, ["Open MPI"], places), result.tunings["Open MPI"], marked(f"{ratio:.2f}x", ratio < LEVEL)]


def against_limit(result: Result, places: list[float]) -> list[str]:
    return [*start(result, [LIMIT], places), f"`{result.tunings[LIMIT]}`", f"{result.ratio(LIMIT):.0%}"]


def against_perftest(result: Result, places: list[float]) -> list[str]:
    return [*start(result, [PERFTEST], places), marked(f"{result.ratio(PERFTEST):.2f}x", result.ratio(PERFTEST) < LEVEL)]


def sections(tables: dict[str, str]) -> str:
    return "".join(f"\n## {title}\n\n{body}" for title, body in tables.items() if body)


def figures(about: dict[str, Any], results: list[Result]) -> str:
    first, places = ["test", "size", OURS], placements(results)
    heading = [*first, *PEERS, "ratio to the best", *(f"at {place} ns" for place in places)]
    driven = [result for result in results if result.best in PEERS and not result.row.is_collective]
    peers = ", ".join(f"{peer} {version}" for peer, version in about["peers"].items())
    level = sum(result.best is not None and result.ratio(result.best) >= LEVEL for result in results)
    text = f"{about['rounds']} rounds on {about['machine']}, against {peers}.\n"
    text += f"A ratio is the other's time over weftline's, so above 1 is better. It is {LEVEL} or more in {level} of {len(results)} rows.\n"
    if mean := shm_mean(results):
        text += f"The geometric mean of the tagged rows in shared memory is {mean:.2f}x.\n"
    text += f"Times are microseconds for each message, with the CPUs {places[0]} ns apart, as they mostly were.\n"
    return text + sections(
        {
            "Against the other stacks": table(heading, [against_peers(result, places) for result in driven if not result.row.route]),
            "Under Open MPI": table(heading, [against_peers(result, places) for result in driven if result.row.route]),
            "Collectives on two ranks": table(
                [*first, "Open MPI", "its best tuning", "ratio"],
                [in_collectives(result, places) for result in results if result.row.is_collective and result.best],
            ),
            "Against ucx_perftest": table(
                [*first, PERFTEST, "ratio"], [against_perftest(result, places) for result in results if PERFTEST in result.times]
            ),
            "Against the limits": table(
                [*first, "limit", "which", "share of its speed"],
                [against_limit(result, places) for result in results if LIMIT in result.times],
            ),
        }
    )


def shortfalls(about: dict[str, Any], results: list[Result]) -> str:
    lines = [[kind, rows[0].curve, " to ".join(map(size, rows)), by] for kind, rows, by in faults(results)]
    failures = "".join(f"- {line}\n" for line in about["failures"])
    return sections({"Shortfalls": table(["", "test", "size", "by"], lines), "Runs that did not finish": failures})


def curves(results: list[Result]) -> str:
    """The two plain curves of each stack, as the lines that `weftline perf --load` reads."""
    plain = [result for result in results if result.row.test in ("tag-latency", "tag-stream") and not result.row.touch]
    plain = [result for result in plain if result.row.transport in CURVES]
    usual = placements(results)[0]
    points = [
        {"format": 1, "label": stack, "mean_us": result.us(stack, usual)} | result.row._asdict()
        for result in plain
        for stack in [OURS, *PEERS]
        if stack in result.times
    ]
    return "".join(json.dumps(point) + "\n" for point in points)
