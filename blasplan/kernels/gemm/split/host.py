"""The split-precision mainloop's arithmetic, in NumPy. It rounds where tensor cores truncate."""

from dataclasses import dataclass

import numpy as np

from ....core.dtypes import BF16
from ....core.views import K, Shape, Views, with_entry
from ...host.memory import Array
from ...host.product import HostProduct
from .tiles import K_TILE

PROMOTED_K = 2048  # after which the total of the k-tiles is promoted in its turn
_SCALE = 2.0**23  # see pieces.cuh


def _pieces(x: Array, count: int) -> list[Array]:
    """The largest comes first. They are widened, so that their products and sums are exact."""
    wide = np.promote_types(x.dtype, np.float64)
    rest, found = np.ascontiguousarray(x).view(np.float32) * np.float32(_SCALE), []
    for _ in range(count):
        piece = rest.astype(BF16.numpy).astype(np.float32)
        found.append(piece.view(x.dtype).astype(wide))
        rest = rest - piece
    return found


@dataclass
class HostSplit(HostProduct):
    pieces: int = 3

    def _span(self, a: Array, b: Array) -> Array:
        def promoted(total: Array, partial: Array) -> Array:
            rounded = partial.astype(a.dtype).astype(partial.dtype)
            return np.asarray(total + rounded / _SCALE**2, a.dtype)

        x, y = _pieces(a, self.pieces), [z.mT for z in _pieces(b, self.pieces)]
        step, total = K_TILE >> np.iscomplexobj(a), np.zeros((), a.dtype)
        for k in range(0, a.shape[K], step):
            total = promoted(total, x[0][..., k : k + step] @ y[0][..., k : k + step, :])
        corrections = [x[i] @ y[j] for i in range(len(x)) for j in range(len(y) - i) if i + j]
        total = promoted(total, np.sum(corrections, 0))
        if (is_lost := ~np.isfinite(total)).any():  # see special.cuh
            total[is_lost] = (a.astype(x[0].dtype) @ b.mT)[is_lost]
        return total

    def _sums(self, right: str, shape: Shape, views: Views) -> Array:
        total = np.zeros(shape[:K], self.sums.numpy)
        for first in range(0, shape[K], PROMOTED_K):
            part = with_entry(shape, K, min(PROMOTED_K, shape[K] - first))
            total += self._span(*[self._operand(role, part, views, first) for role in ("a", right)])
        return total[..., None].astype(self.epilogue.math.numpy, copy=False)
