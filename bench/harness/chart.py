"""The results as an SVG chart of how many times as fast as the bare driver each one is."""

from __future__ import annotations

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .configurations import BARE, COMPAT, FAST, PEERS, VGPU, Configuration
from .results import Results
from .rows import Row
from .targets import Faster, ratio
from .units import NANOSECONDS

COLOURS = {
    FAST: "#0b5cad",
    VGPU: "#5fa8e8",
    COMPAT: "#1b9e77",
    **dict(zip(PEERS, ("#e69f00", "#b8541a", "#cc79a7", "#8c8c8c"))),
}

Bars = dict[Configuration, float]


def draw(rows: list[Row], results: Results, path: Path) -> None:
    groups = [(row, bars) for row in rows if (bars := _speedups(row, results))]
    if not groups:
        raise ValueError("none of these rows has a speed-up to draw")

    height = sum(len(bars) + 1 for _, bars in groups)
    figure = Figure(figsize=(10, 1.4 + 0.15 * height), layout="constrained")
    axes = figure.subplots()
    top = 0
    middles = []
    for row, bars in groups:
        _draw_group(axes, row, bars, top)
        middles.append(top + (len(bars) - 1) / 2)
        top += len(bars) + 1
    axes.set_yticks(middles, [row.title.replace("`", "") for row, _ in groups])
    axes.set_ylim(height - 1, -1)
    _decorate(axes, results.gpu)

    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles))
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=8, frameon=False)
    # The same figures give the same file, with its text kept as text.
    with matplotlib.rc_context({"svg.hashsalt": "poolshim", "svg.fonttype": "none"}):
        figure.savefig(path, format="svg", metadata={"Date": None})


def _speedups(row: Row, results: Results) -> Bars:
    is_about_speed = row.target is None or isinstance(row.target, Faster)
    if not is_about_speed or row.unit is not NANOSECONDS:
        return {}
    bare = results.median(row, BARE)
    times = {each: results.median(row, each) for each in (*row.ours, *row.peers)}
    return {each: bare / time for each, time in times.items() if bare and time}


def _draw_group(axes: Axes, row: Row, bars: Bars, top: int) -> None:
    for y, (configuration, speedup) in enumerate(bars.items(), start=top):
        axes.barh(y, speedup - 1, left=1, color=COLOURS[configuration], label=configuration.name)
        end = max(speedup, 1)
        if isinstance(row.target, Faster) and configuration in row.ours:
            axes.vlines(row.target.times, y - 0.5, y + 0.5, color="black", label="target")
            end = max(end, row.target.times)
        axes.text(1.08 * end, y, ratio(speedup, 1), va="center", fontsize=8)


def _decorate(axes: Axes, gpu: str) -> None:
    axes.set_xscale("log")
    axes.use_sticky_edges = False
    axes.margins(x=0.08)
    axes.xaxis.set_major_formatter("{x:,g}x")
    axes.set_xlabel(f"The bare driver's time divided by each one's, on {gpu}")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.tick_params(axis="y", length=0)
    for side in ("top", "right", "left"):
        axes.spines[side].set_visible(False)
