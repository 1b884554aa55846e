"""Runs of axes that merge into one, and so can be a side of a matrix."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ..core.limits import MAX_EXTENT
from ..core.views import Shape, View

Run = list[int]  # axes, slowest first, that every view steps over as over one


def runs_of(shape: Shape, axes: Sequence[int], views: Sequence[View]) -> list[Run]:
    """The fewest runs that cover these axes, longest first."""
    if len(axes) < 2:
        return [list(axes)] * len(axes)
    strides = list(zip(*[view.strides for view in views], strict=True))
    runs: list[Run] = []
    length, outer = 0, None  # of the last run, and its strides
    for axis in sorted(axes, key=lambda axis: [*map(abs, strides[axis])], reverse=True):
        extent = shape[axis]
        if outer == tuple([x * extent for x in strides[axis]]) and length * extent <= MAX_EXTENT:
            runs[-1].append(axis)
        else:
            runs.append([axis])
            length = 1
        length, outer = length * extent, strides[axis]
    return sorted(runs, key=partial(_length, shape), reverse=True) if runs[1:] else runs


def _length(shape: Shape, axes: Sequence[int]) -> int:
    return math.prod(map(shape.__getitem__, axes))


def sides_of(shape: Shape, axes: Sequence[int], views: Sequence[View]) -> list[Run]:
    """The runs that are worth trying as a side of the matrices: the longest, and dense ones."""
    if len(runs := runs_of(shape, axes, views)) < 2:
        return runs or [[]]
    return [runs[0], *[run for run in runs[1:] if 1 in [x.strides[run[-1]] for x in views]]]


class Axes(NamedTuple):
    """The part that each axis plays in a product."""

    batch: list[int]
    rows: Run
    columns: Run
    terms: Run
    lengths: list[int]  # of those four


def axes_of(shape: Shape, rows: Run, columns: Run, terms: Run) -> Axes:
    sides = rows + columns + terms
    parts = [axis for axis in range(len(shape)) if axis not in sides], rows, columns, terms
    return Axes(*parts, [_length(shape, x) for x in parts])
