"""The step that is one strided sweep over memory."""

import math
from dataclasses import dataclass

import numpy as np

from ...core.dtypes import C64, F32, F64, U8, promote
from ...core.views import Shape, View, Views, ceil_div, coalesce, with_entry
from ...steps.epilogue import storing
from ..common.kernel import LONG_SUM, Fused
from ..common.launch import HUGE, Grid, Launch, arrays, launch, power_of_two, row_accesses
from ..common.source import THREADS, struct, template
from ..host.epilogue import finish
from ..host.memory import Array, Memory
from ..host.pieces import pieces

# So that few kernels get compiled, a pass over fewer elements than this gives each its own thread.
_TINY = 1 << 16
_TINY_WITH_AMAX = 1 << 12  # where each warp costs an atomic
_PLENTY = 1 << 20  # elements; with fewer, a sum too gives each its own thread


@dataclass
class Pass(Fused):
    """Its accumulator is the view "x", summed over the last axis of `shape`.

    That is zero without the view, and outside `valid`.
    """

    kind = "pass"
    purpose: str
    valid: Shape | None = None

    def text(self) -> str:
        return f"pass, {self.purpose}: {self.sweep_text(math.prod(self.shape[:-1]))}"

    def _coalesced(self) -> tuple[Shape, Views, Shape]:
        """With at least one axis left before the last; and how much of each is valid."""
        views, zeros = dict(self.views), (0,) * len(self.shape)
        # A cut axis must stay whole, so it gets a phantom view that remembers where the cut is.
        cuts = [(axis, n) for axis, n in enumerate(self.valid or ()) if n < self.shape[axis]]
        views.update({f"cut {axis}": View("", U8, with_entry(zeros, axis, n)) for axis, n in cuts})
        shape, views = coalesce(self.shape, views, 1, "out" if "out" in views else "x")
        valid = shape
        for axis, n in cuts:
            valid = with_entry(valid, views.pop(f"cut {axis}").strides.index(n), n)
        if len(shape) == 1:
            return (1, *shape), {r: x.with_first_axis() for r, x in views.items()}, (1, *valid)
        return shape, views, valid

    def launch(self) -> Launch:
        shape, views, valid = self._coalesced()
        inner, terms = len(shape) - 2, shape[-1]
        columns, size = shape[inner], math.prod(shape[:-1])
        width = min(_width(views, columns, size, terms), self.epilogue.most_copies)
        accesses, striped = row_accesses(views, inner, width, coarse=size < HUGE)
        grid: list[tuple[int | None, int, int]] = [(inner, ceil_div(columns, width), valid[inner])]
        grid += [(axis, shape[axis], valid[axis]) for axis in reversed(range(inner))]
        if width == 1 and size < _PLENTY:  # one kernel serves the usual ranks
            grid += [(None, 1, 1)] * (3 - len(grid))

        # To transpose, neighbouring threads follow the source, and each stores a run of the target.
        source = views["x"].strides[:-1] if "x" in views else ()
        if lane := width > 1 and not striped and 1 in source[:inner] and abs(source[inner]) > 1:
            grid.insert(0, grid.pop(inner - source.index(1)))

        rounds = 16 if "amax" in views and size > _PLENTY else 1  # fewer threads, so fewer atomics
        is_long = self.epilogue.math in (F32, C64) and terms > LONG_SUM
        config = struct(
            "PassConfig",
            width=width,
            lane=int(lane),
            is_striped=striped,
            rounds=rounds,
            summing="LONG_SUM" if is_long else "SHORT_SUM" if terms > 1 else "NO_SUM",
            is_padded=self.valid is not None,
        )
        axes, extents, inside = zip(*grid, strict=True)
        return launch(
            "passes/pass",
            template("pass", config, *arrays(views, "x"), "Epilogue"),
            views,
            accesses,
            Grid([*axes, -1], extents, columns, terms, inside, THREADS * rounds),
            epilogue=self.epilogue,
        )

    def _sum(self, source: View, shape: Shape, memory: Memory) -> Array:
        """Straight from memory, as the terms may be many, and in float64."""
        wide = self.epilogue.math
        terms = np.broadcast_to(memory.array(source, source.extents(shape)), shape)
        total = terms.sum(-1, (wide if wide.kind == "int" else promote(wide, F64)).numpy)
        total = np.asarray(total, wide.numpy)[..., None]
        total = total.conj() if source.conj else total
        return -total if source.neg else total

    @property
    def _needs_no_temporary(self) -> bool:
        x, views = self.views.get("x"), self.views.values()
        return (
            x is not None
            and self.epilogue == storing(x.dtype)
            and self.shape[-1] == 1
            and not (self.valid or any(v.conj or v.neg or v.dtype.bits < 8 for v in views))
        )

    def run(self, memory: Memory) -> None:
        wide, results = self.epilogue.math, (*self.shape[:-1], 1)
        kept = len(results) if self._needs_no_temporary else 1
        for piece in pieces(results, self.views.get("out") or self.views["x"], kept):
            shape, views = piece.shape, piece.views(self.views)
            if (source := views.get("x")) is None:
                x = np.zeros((), wide.numpy)
            elif self.shape[-1] > 1:
                x = self._sum(source, (*shape[:-1], self.shape[-1]), memory)
            elif self.valid:
                x, ends = np.zeros(shape, wide.numpy), zip(self.valid, piece.start, strict=True)
                if (inside := x[tuple([slice(max(0, n - i)) for n, i in ends])]).size:
                    inside[...] = memory.load(source, inside.shape, wide)
            else:
                x = memory.load(source, shape, wide)
            finish(self.epilogue, shape, views, memory, x)


def _width(views: Views, columns: int, size: int, terms: int) -> int:
    """How many elements of a row one thread takes."""
    amax = views.get("amax")
    if (
        size < (_TINY_WITH_AMAX if amax else _TINY)
        or (terms > 1 and size < _PLENTY)
        or (columns <= 4 and size < HUGE)
        or (amax and any(amax.strides[-2:]))
    ):
        return 1
    return power_of_two(columns, min(8, 256 // max([view.dtype.bits for view in views.values()])))
