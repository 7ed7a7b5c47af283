"""What a figure under the shim must be beside its baseline. Less is always better."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from .units import Unit, digits

PEER_MARGIN = 2


def ratio(baseline: float, value: float) -> str:
    return f"{digits(baseline / value)}x" if value > 0 else "no ratio"


class Target(Protocol):
    def describe(self, unit: Unit) -> str: ...

    def compare(self, baseline: float, value: float, unit: Unit) -> str: ...

    def is_met(self, baseline: float, value: float) -> bool: ...


@dataclass(frozen=True)
class Faster:
    times: float

    def describe(self, unit: Unit) -> str:
        return f"{digits(self.times)}x"

    def compare(self, baseline: float, value: float, unit: Unit) -> str:
        return ratio(baseline, value)

    def is_met(self, baseline: float, value: float) -> bool:
        return baseline >= self.times * value


@dataclass(frozen=True)
class WorseByAtMost:
    percent: int

    def describe(self, unit: Unit) -> str:
        return f"at most +{self.percent}%" if self.percent else "no worse"

    def compare(self, baseline: float, value: float, unit: Unit) -> str:
        return f"{value / baseline - 1:+.1%}"

    def is_met(self, baseline: float, value: float) -> bool:
        return 100 * value <= (100 + self.percent) * baseline


@dataclass(frozen=True)
class AddsAtMost:
    amount: float

    def describe(self, unit: Unit) -> str:
        return f"at most +{unit.show(self.amount)}"

    def compare(self, baseline: float, value: float, unit: Unit) -> str:
        return ("+" if value >= baseline else "") + unit.show(value - baseline)

    def is_met(self, baseline: float, value: float) -> bool:
        return value - baseline <= self.amount
