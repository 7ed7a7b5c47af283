"""Measures rows, one process at a time."""

from __future__ import annotations

import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from . import process
from .configurations import PEERS, Configuration
from .programs import Program
from .results import LEFT_OUT, Results
from .rows import Batch, Row


@dataclass
class Job:
    program: Program
    configuration: Configuration
    benchmarks: list[str] = field(default_factory=list)


def plan(rows: list[Row], rounds: int) -> list[Job]:
    """The configurations of a batch take turns, so that drift in the machine affects them alike."""
    batches: dict[Batch, dict[Configuration, Job]] = {}
    for row in rows:
        jobs = batches.setdefault(row.batch, {})
        for each in row.configurations:
            job = jobs.setdefault(each, Job(each.program or row.batch.program, each))
            if row.benchmark not in job.benchmarks:
                job.benchmarks.append(row.benchmark)
    in_turns = [
        job
        for batch, jobs in batches.items()
        for _ in range(rounds * batch.processes)
        for job in jobs.values()
    ]
    # The peers go last: a slow one must not use up the time of the other rows.
    return sorted(in_turns, key=lambda job: job.configuration in PEERS)


class Runner:
    def __init__(self, build: Path, process_seconds: float, total_seconds: float) -> None:
        self._build = build
        self._process_seconds = process_seconds
        self._start = time.monotonic()
        self._deadline = self._start + total_seconds
        self._results = Results()

    def run(self, jobs: list[Job]) -> Results:
        for job in jobs:
            while pending := self._pending(job):
                job = Job(job.program, job.configuration, self._attempt(job, pending))
        self._results.seconds = time.monotonic() - self._start
        return self._results

    def _pending(self, job: Job) -> list[str]:
        """What has failed once is not tried again in a later round."""
        cell = self._results.cell
        return [name for name in job.benchmarks if not cell(name, job.configuration).problem]

    def _attempt(self, job: Job, names: list[str]) -> list[str]:
        """Returns the benchmarks that did not get their turn, because one before them failed."""
        seconds = min(self._process_seconds, self._deadline - time.monotonic())
        if job.program.is_left_out(self._build):
            self._blame(job, names, LEFT_OUT)
            return []
        if seconds <= 0:
            self._blame(job, names, "not run")
            return []

        report = self._start_process(job, names, seconds)
        missing = [name for name in names if not self._record(job, name, report)]
        if missing or report.problem:
            self._blame(job, missing[:1] or names[-1:], report.problem or "failed")
        return missing[1:]

    def _start_process(self, job: Job, names: list[str], seconds: float) -> process.Report:
        configuration = job.configuration
        command = job.program.command(self._build) + [configuration.prefix + n for n in names]
        start = time.monotonic()
        report = process.run(command, configuration.environment(self._build), seconds)
        heading = f"{time.monotonic() - start:.1f} s, {configuration.name}: {' '.join(names)}"
        notes = [*report.errors.splitlines()[-4:], report.problem]
        print(f"bench: {heading}", *filter(None, notes), sep="\n  ", file=sys.stderr)
        if report.gpu:
            self._results.gpu = report.gpu
        return report

    def _record(self, job: Job, name: str, report: process.Report) -> bool:
        repetitions = report.repetitions.get(job.configuration.prefix + name, [])
        samples = self._results.cell(name, job.configuration).samples
        for figures in repetitions:
            for figure, value in figures.items():
                samples.setdefault(figure, []).append(value)
        return bool(repetitions)

    def _blame(self, job: Job, names: list[str], problem: str) -> None:
        for name in names:
            self._results.cell(name, job.configuration).problem = problem
