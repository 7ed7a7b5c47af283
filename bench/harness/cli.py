"""Runs the benchmarks bare, under the shim and on its peers, and prints one Markdown table.

A figure is the median of its repetitions, and a ratio is the bare figure divided by it. The exit
status is 1 if a measurement failed; a missed target only shows in the table.
"""

from __future__ import annotations

import argparse
import importlib.util
import math
import sys
from pathlib import Path

from .configurations import SHIM
from .programs import BENCH
from .results import Results
from .rows import ROWS, Row
from .runner import Runner, plan
from .table import table


def main() -> int:
    arguments = _parse_arguments()
    rows = _select(arguments.filter, everything=arguments.load is not None)
    if arguments.load:
        results = _load(arguments.load)
        rows = [row for row in rows if results.has(row)]
    else:
        runner = Runner(arguments.build.resolve(), arguments.process_limit, arguments.time_limit)
        results = runner.run(plan(rows, arguments.rounds))

    print(f"GPU: {results.gpu}. Measured in {results.seconds:.0f} s.\n\n{table(rows, results)}")
    try:
        _write_files(arguments, rows, results)
    except (OSError, ValueError) as error:
        sys.exit(f"bench: {error}")
    return 1 if results.has_failures() and not arguments.load else 0


def _select(words: list[str], everything: bool) -> list[Row]:
    if words:
        return [row for row in ROWS if any(map(row.matches, words))]
    return [row for row in ROWS if row.by_default or everything]


def _load(path: Path) -> Results:
    try:
        return Results.load(path)
    except (OSError, ValueError, LookupError, TypeError) as error:
        sys.exit(f"bench: cannot read {path} as the output of --json: {error}")


def _write_files(arguments: argparse.Namespace, rows: list[Row], results: Results) -> None:
    if not arguments.load:
        results.save(arguments.json or arguments.build / "bench.json")
    if arguments.chart:
        from .chart import draw  # Nothing else needs matplotlib.

        draw(rows, results, arguments.chart)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--build",
        type=Path,
        default=BENCH.parent / "build",
        metavar="FOLDER",
        help="a Release build with the target poolshim_bench (default: %(default)s)",
    )
    parser.add_argument(
        "--filter",
        nargs="+",
        default=[],
        metavar="WORD",
        help="only rows with one of these in their title or benchmark name; "
        "`live_` selects the slow rows on scaling, which do not run by default",
    )
    parser.add_argument(
        "--rounds",
        type=int,
        default=1,
        metavar="N",
        help="run every process N times, to settle a difference of a few percent",
    )
    parser.add_argument(
        "--process-limit",
        type=float,
        default=25,
        metavar="SECONDS",
        help="stop a process after this long (default: %(default)s)",
    )
    parser.add_argument(
        "--time-limit",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="stop measuring after this long, and report what there is",
    )
    raw = parser.add_mutually_exclusive_group()
    raw.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help="where the raw figures go (default: bench.json in the build folder)",
    )
    raw.add_argument("--load", type=Path, metavar="FILE", help="run nothing; report these figures")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draw a chart with matplotlib")
    return parser


def _parse_arguments() -> argparse.Namespace:
    """Refuses now what would otherwise fail after the measurements."""
    parser = _make_parser()
    arguments = parser.parse_args()
    for word in arguments.filter:
        if not any(row.matches(word) for row in ROWS):
            names = ", ".join(dict.fromkeys(row.benchmark for row in ROWS))
            parser.error(f"--filter {word} matches no title, and none of: {names}")
    if min(arguments.rounds, arguments.process_limit, arguments.time_limit) <= 0:
        parser.error("--rounds and the limits must be above 0")
    if not arguments.load and not (arguments.build / SHIM).exists():
        parser.error(f"{arguments.build / SHIM} is missing; build the project, or pass --build")
    for path in (arguments.json, arguments.chart):
        if path and not path.parent.is_dir():
            parser.error(f"cannot write {path}, since {path.parent} is not a folder")
    if arguments.chart and importlib.util.find_spec("matplotlib") is None:
        parser.error("--chart needs matplotlib 3.7 or later; install it with pip")
    return arguments
