"""The chart of speed-ups."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_TICKS = (0.5, 1, 2, 4, 8, 16, 32)


def draw(path: Path, bars: Sequence[tuple[str, float, float]]) -> None:
    """Each of `bars` is a name, then its speed-ups over torch and over the best peer."""
    figure = Figure((9, 0.32 * len(bars) + 1), layout="constrained")
    axes = figure.subplots()
    names, *series = zip(*bars, strict=True)
    styles = (-0.2, "over torch.matmul", "#2a6f97"), (0.2, "over the best peer", "#e9a03b")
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
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "blasplan"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
