"""The raw figures of a run, which are all that the table and the chart need."""

from __future__ import annotations

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .configurations import Configuration
from .rows import Row

LEFT_OUT = "not installed"


@dataclass
class Cell:
    """One benchmark in one configuration. Times are in nanoseconds."""

    samples: dict[str, list[float]] = field(default_factory=dict)
    problem: str = ""


@dataclass
class Results:
    gpu: str = "none"
    seconds: float = 0
    cells: dict[str, Cell] = field(default_factory=dict)

    def cell(self, benchmark: str, configuration: Configuration) -> Cell:
        return self.cells.setdefault(_key(benchmark, configuration), Cell())

    def has(self, row: Row) -> bool:
        return all(_key(row.benchmark, each) in self.cells for each in row.configurations)

    def median(self, row: Row, configuration: Configuration) -> float | None:
        cell = self.cell(row.benchmark, configuration)
        if cell.problem or row.figure not in cell.samples:
            return None
        return statistics.median(cell.samples[row.figure]) / row.divisor

    def has_failures(self) -> bool:
        return any(cell.problem not in ("", LEFT_OUT) for cell in self.cells.values())

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> Results:
        saved = json.loads(path.read_text())
        cells = {key: Cell(**cell) for key, cell in saved["cells"].items()}
        return Results(saved["gpu"], saved["seconds"], cells)


def _key(benchmark: str, configuration: Configuration) -> str:
    return f"{benchmark}/{configuration.name}"
