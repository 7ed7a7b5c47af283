"""The results as a Markdown table."""

from __future__ import annotations

from .configurations import BARE, Configuration
from .results import Results
from .rows import Row
from .targets import PEER_MARGIN, ratio

HEADINGS = ["Work", "Bare", "poolshim", "Peers", "Target", "Result"]


def table(rows: list[Row], results: Results) -> str:
    lines = [HEADINGS, ["---"] * len(HEADINGS), *(_line(row, results) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _line(row: Row, results: Results) -> list[str]:
    return [
        row.title,
        _cell(row, row.baseline, results),
        "; ".join(_cell(row, each, results) for each in row.ours),
        "; ".join(_cell(row, each, results) for each in row.peers),
        _target(row),
        _verdict(row, results),
    ]


def _cell(row: Row, configuration: Configuration, results: Results) -> str:
    label = "" if configuration is BARE else f"{configuration.name} "
    value = results.median(row, configuration)
    if value is None:
        return label + (results.cell(row.benchmark, configuration).problem or "no figure")
    text = label + row.unit.show(value)
    baseline = results.median(row, row.baseline)
    if baseline is None or configuration is row.baseline:
        return text
    if row.target is None:
        return f"{text} ({ratio(baseline, value)})"
    return f"{text} ({row.target.compare(baseline, value, row.unit)})"


def _target(row: Row) -> str:
    if row.target is None:
        return ""
    return row.target.describe(row.unit) + (f", {PEER_MARGIN}x each peer" if row.peers else "")


def _verdict(row: Row, results: Results) -> str:
    if row.target is None:
        return ""
    medians = {each: results.median(row, each) for each in row.configurations}
    known = {each: value for each, value in medians.items() if value is not None}

    misses = []
    for ours in (each for each in row.ours if each in known):
        if row.baseline in known and not row.target.is_met(known[row.baseline], known[ours]):
            misses.append(ours.name)
        misses += [
            f"{ours.name} against {peer.name}"
            for peer in row.peers
            if peer in known and known[peer] < PEER_MARGIN * known[ours]
        ]
    if misses:
        return f"**missed**: {', '.join(misses)}"
    if any(each not in known for each in (row.baseline, *row.ours)):
        return "not measured"
    unknown_peers = [peer.name for peer in row.peers if peer not in known]
    return f"met, without {', '.join(unknown_peers)}" if unknown_peers else "met"
