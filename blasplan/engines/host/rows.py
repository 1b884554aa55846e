"""The steps over whole rows, in NumPy."""

import numpy as np

from ...core.dtypes import I64
from ...steps.passes import math_type
from ...steps.rows import AddRows, Invert, Weigh
from .indices import gathered_rows, integers
from .memory import Memory
from .pieces import cut


def run_invert(step: Invert, memory: Memory) -> None:
    index = integers(step.views["a_index"], 0, step.terms, memory)
    keys = np.where(index < 0, step.rows, index)
    order = np.argsort(keys, kind="stable")
    bounds = np.searchsorted(keys[order], np.arange(step.rows + 1))
    for role, values in ("out", order), ("offsets", bounds):
        memory.store(step.views[role].pick([0]), values.shape, values)


def run_add_rows(step: AddRows, memory: Memory) -> None:
    views, (rows, columns) = step.views, step.shape
    wide = math_type(views["x"].dtype)
    order = integers(views["a_index"], 0, step.terms, memory)
    bounds = integers(views["offsets"], 0, rows + 1, memory)
    for piece in cut(step.shape, [0]):
        own = bounds[piece.start[0] :][: piece.shape[0] + 1]
        targets = np.repeat(np.arange(piece.shape[0]), np.diff(own))
        index = order[own[0] : own[-1]]
        total = np.zeros(piece.shape, wide.numpy)
        terms = gathered_rows(views["x"], (step.terms, columns), index, wide, memory)
        np.add.at(total, targets, terms)
        memory.store(piece.view(views["out"]), piece.shape, total)


def run_weigh(step: Weigh, memory: Memory) -> None:
    wide = math_type(step.views["x"].dtype, step.views["alpha"].dtype)
    last = step.views.get("offsets")
    end = memory.load(last, (1, 1), I64).item() if last else step.shape[0]
    for piece in cut(step.shape, [0]):
        shape, views = piece.shape, piece.views(step.views)
        is_owned = np.arange(shape[0])[:, None] + piece.start[0] < end
        x, a, weights = (
            np.where(is_owned, memory.load(views[role], shape, wide), 0)
            for role in ("x", "a", "alpha")
        )
        dots = np.broadcast_to(x * a, shape).sum(1, keepdims=True)
        memory.store(views["dots"], (shape[0], 1), dots)
        memory.store(views["out"], shape, x * weights)
        if "aux" in views:
            memory.store(views["aux"], shape, a * weights)
