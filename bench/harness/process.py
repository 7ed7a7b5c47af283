"""Runs one benchmark process and reads its report."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from dataclasses import dataclass, field


@dataclass
class Report:
    gpu: str = ""
    repetitions: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    problem: str = ""
    errors: str = ""

    def read(self, output: str) -> None:
        for line in output.splitlines():
            try:
                entry = json.loads(line)
            except json.JSONDecodeError:
                continue  # A library's own output, or a line that a crash cut short.
            if not isinstance(entry, dict):
                continue
            self.gpu = entry.get("gpu", self.gpu)
            if "benchmark" in entry:
                self.repetitions.setdefault(entry["benchmark"], []).append(entry["figures"])


def run(command: list[str], environment: dict[str, str], seconds: float) -> Report:
    with tempfile.TemporaryDirectory(prefix="poolshim-bench-") as folder:
        try:
            process = subprocess.Popen(
                command,
                env=environment,
                cwd=folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            return Report(problem="failed", errors=str(error))
        return _collect(process, seconds)


def _collect(process: subprocess.Popen[str], seconds: float) -> Report:
    report = Report()
    try:
        output, report.errors = process.communicate(timeout=seconds)
        if process.returncode != 0:
            report.problem = "failed"
            report.errors += f"exit status {process.returncode}"
    except subprocess.TimeoutExpired:
        report.problem = "timed out"
        _stop(process)
        output, report.errors = process.communicate()
    except KeyboardInterrupt:
        _stop(process)
        raise
    report.read(output)
    return report


def _stop(process: subprocess.Popen[str]) -> None:
    """With its children, which would otherwise disturb the next measurement."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
