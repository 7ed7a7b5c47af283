"""Figures as text, to three digits."""

from __future__ import annotations

from dataclasses import dataclass


def digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Unit:
    names: tuple[str, ...]
    step: int = 1000

    def show(self, value: float) -> str:
        power = 0
        while power + 1 < len(self.names) and abs(value) >= self.step ** (power + 1):
            power += 1
        return f"{digits(value / self.step**power)} {self.names[power]}".rstrip()


NANOSECONDS = Unit(("ns", "µs", "ms", "s"))
BYTES = Unit(("B", "KiB", "MiB", "GiB"), step=1024)
NUMBER = Unit(("",))
