"""Reports to scripts/bench as bench/main.cpp does: one JSON object a repetition."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable


def report(benchmark: str, **figures: float) -> None:
    print(json.dumps({"benchmark": benchmark, "figures": figures}), flush=True)


def time_warm(benchmark: str, work: Callable[[], object], repetitions: int) -> None:
    """Times `work`, which must wait for the GPU itself, after one call that is not timed."""
    work()
    times = []
    for _ in range(repetitions):
        start = time.perf_counter_ns()
        work()
        times.append(time.perf_counter_ns() - start)
    for nanoseconds in times:
        report(benchmark, time=nanoseconds)


def run_named(*benchmarks: Callable[[], None]) -> None:
    """Runs the benchmarks named on the command line, or else all."""
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    for name in sys.argv[1:] or by_name:
        by_name[name]()
