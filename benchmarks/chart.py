"""The charts of speed-ups. `python -m benchmarks.chart models.json models.svg` needs no GPU."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_TICKS = (0.5, 1, 2, 4, 8, 16, 32)
_COLOURS = "#2a6f97", "#e9a03b", "#5b9a58", "#8e5ea2", "#c8553d"


def _save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "blasplan"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def draw(path: Path, bars: Sequence[tuple[str, float, float]]) -> None:
    """Each of `bars` is a name, then its speed-ups over torch and over the best peer."""
    figure = Figure((9, 0.32 * len(bars) + 1), layout="constrained")
    axes = figure.subplots()
    names, *series = zip(*bars, strict=True)
    styles = (-0.2, "over torch.matmul", _COLOURS[0]), (0.2, "over the best peer", _COLOURS[1])
    for ratios, (shift, label, colour) in zip(series, styles, strict=True):
        places = [row + shift for row in range(len(bars))]
        axes.barh(places, [r - 1 for r in ratios], 0.4, left=1, label=label, color=colour)
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}x" for tick in _TICKS])
    axes.minorticks_off()
    axes.set_yticks(range(len(bars)), names, fontsize=8)
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("blasplan's speed-up in device time")
    axes.legend(loc="lower right")
    _save(figure, path)


def draw_models(results: Path, path: Path) -> None:
    """From the rows that the section "models" has saved."""
    rows = json.loads(results.read_text())
    ratios = [row["stock"] / row["accelerated"] for row in rows]
    figure = Figure((8, 0.24 * len(rows) + 0.8), layout="constrained")
    axes = figure.subplots()
    for mode, colour in zip(dict.fromkeys(row["mode"] for row in rows), _COLOURS, strict=False):
        places = [i for i, row in enumerate(rows) if row["mode"] == mode]
        bars = axes.barh(places, [ratios[i] - 1 for i in places], left=1, label=mode, color=colour)
        axes.bar_label(bars, [f"{ratios[i]:.2f}x" for i in places], padding=3, fontsize=8)
    axes.set_xlim(min(ratios) - 0.15, max(ratios) + 0.15)
    axes.set_yticks(range(len(rows)), [f"{x['model']}: {x['phase']}" for x in rows], fontsize=8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("The accelerated model's speed-up over the stock one")
    axes.legend(loc="center right")
    _save(figure, path)


if __name__ == "__main__":
    draw_models(*map(Path, sys.argv[1:]))
