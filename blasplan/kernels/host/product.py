"""A product of plain operands with its epilogue, in NumPy."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from ...core.dtypes import F64, DType, promote
from ...core.views import K, M, N, Shape, Views, are_mirrored, with_entry
from ...steps.epilogue import UP, Epilogue
from .epilogue import finish
from .indices import by_groups, gathered_rows, integers
from .memory import Array, Memory
from .pieces import PIECE, PROMOTED_K, Piece, cut, pieces

_FACTORS = "weight", "a_blocks", "b_blocks"  # by which two views of one array may still differ


@dataclass
class HostProduct:
    """`gathered` and the views that go with it are as in a `Product`. Under a gate it has twins."""

    views: Views
    epilogue: Epilogue
    sums: DType
    memory: Memory
    gathered: int | None = None
    batch_invariant: bool = False

    def _operand(self, role: str, shape: Shape, views: Views, first: int) -> Array:
        """From `first` along K, over `(*batch, M or N, K)`."""
        free = M if role[0] == "a" else N
        view = views[role].skip(K, first)
        if self.gathered and (index := views.get(f"{role[0]}_index")):
            matrix = view.restride((self.views[role].strides[free], view.strides[K]))
            rows = integers(index, free, shape[free], self.memory)
            return gathered_rows(matrix, (self.gathered, shape[K]), rows, self.sums, self.memory)
        axes = [*range(len(shape) - 3), free, K]
        values = self.memory.load(view.pick(axes), tuple([shape[i] for i in axes]), self.sums)
        if role == "a" and (weight := views.get("weight")):
            extents = tuple([shape[i] for i in axes])
            values = values * self.memory.load(weight.skip(K, first).pick(axes), extents, self.sums)
        return np.broadcast_to(values, (*values.shape[:-2], shape[free], shape[K]))

    def _sums(self, right: str, shape: Shape, views: Views) -> Array:
        """The total is in float64, so that its error does not grow with K."""
        wide = self.sums if self.sums.kind == "int" else promote(self.sums, F64)
        total = np.zeros(shape[:K], wide.numpy)
        depth = min(PROMOTED_K, 2 * PIECE // (math.prod(shape[:M]) * max(shape[M:K])) or 1)
        for first in range(0, shape[K], depth):
            part = with_entry(shape, K, min(depth, shape[K] - first))
            a, b = (self._operand(role, part, views, first) for role in ("a", right))
            if self.batch_invariant:  # BLAS chooses its order by the extents and the alignment
                for k in range(part[K]):
                    total += a[..., :, None, k] * b[..., None, :, k]
            else:
                total += a @ b.swapaxes(-1, -2)
        return total[..., None].astype(self.epilogue.math.numpy, copy=False)

    def _multiply_gram(self, shape: Shape, views: Views) -> None:
        """In square pieces. If a and b are one array, those below the diagonal are mirrored."""
        a, b, side = views["a"], views["b"], min(shape[M], math.isqrt(PIECE))
        is_shared = self.memory.address(a) == self.memory.address(b)
        is_hermitian = a.conj != b.conj

        def sums(piece: Piece) -> Array:
            return self._sums("b", with_entry(piece.shape, K, shape[K]), piece.views(views))

        def mirrored(x: Array) -> Array:
            return (x.conj() if is_hermitian else x).swapaxes(M, N)

        for batch in cut(shape[:M], range(len(shape) - 3), PIECE // side**2):
            for i, j in itertools.combinations_with_replacement(range(0, shape[M], side), 2):
                m, n = (min(side, shape[M] - start) for start in (i, j))
                above = Piece((*batch.start, i, j, 0), (*batch.shape, m, n, 1))
                found = {above: (x := sums(above))}
                if i != j:
                    below = Piece((*batch.start, j, i, 0), (*batch.shape, n, m, 1))
                    found[below] = mirrored(x) if is_shared else sums(below)
                elif is_shared:
                    np.copyto(x, mirrored(x), where=np.tri(m, k=-1, dtype=bool)[..., None])
                    if is_hermitian and np.iscomplexobj(x):
                        x.imag[..., range(m), range(m), :] = 0
                for piece, x in found.items():
                    finish(self.epilogue, piece.shape, piece.views(views), self.memory, x)

    def _multiply(self, shape: Shape, views: Views) -> None:
        is_special = self.gathered or self.batch_invariant or self.epilogue.is_gated
        is_regular = shape[K] and not is_special and views.keys().isdisjoint(_FACTORS)
        if is_regular and are_mirrored(shape, views["a"], views["b"]):
            self._multiply_gram(shape, views)
            return
        halves = ["b", "b" + UP][: 1 + self.epilogue.is_gated]
        for piece in pieces(with_entry(shape, K, 1), views["out"], 1):
            own, whole = piece.views(views), with_entry(piece.shape, K, shape[K])
            sums = [self._sums(role, whole, own) for role in halves]
            finish(self.epilogue, piece.shape, own, self.memory, *sums)

    def run(self, shape: Shape, ragged: int | None = None) -> None:
        views = dict(self.views)
        if self.epilogue.is_gated and "b" + UP not in views:  # its columns alternate
            even = views["b"].restride(with_entry(views["b"].strides, N, 2))
            views |= {"b": even, "b" + UP: even._replace(offset=even.offset + 1)}
        for role, free in ("a", M), ("a_blocks", M), ("b", N), ("b_blocks", N):
            if role in views and f"{role[0]}_index" in views:  # so that only the index moves
                view = views[role]
                views[role] = view.restride(with_entry(view.strides, free, 0), view.blocks)
        by_groups(shape, views, ragged, self.epilogue, self.memory, self._multiply)
