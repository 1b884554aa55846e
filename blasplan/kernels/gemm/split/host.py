"""The split-precision mainloop's arithmetic, in NumPy. It rounds where tensor cores truncate."""

from dataclasses import dataclass

import numpy as np

from ....core.dtypes import I32
from ....core.views import K, M, N, Shape, Views, with_entry
from ...host.memory import Array
from ...host.product import HostProduct
from .tiles import EXACT, K_TILE, Splitting

PROMOTED_K = 2048  # after which the total of the k-tiles is promoted in its turn
_BFLOAT16_EXPONENT = 23  # see pieces.cuh


def _pieces(x: Array, exponents: Array | int, splitting: Splitting) -> list[Array]:
    """The largest comes first. They are widened, so that their products and sums are exact."""
    if x.dtype.kind == "c":
        parts = zip(*[_pieces(y, exponents, splitting) for y in (x.real, x.imag)], strict=True)
        return [np.stack(both, -1).view(np.complex128)[..., 0] for both in parts]
    rest, found = np.ldexp(x, exponents), []
    for _ in range(splitting.pieces):
        piece = rest.astype(splitting.dtype.numpy).astype(np.float32)
        found.append(np.ascontiguousarray(piece, np.float64))
        rest = rest - piece
    return found


def _scaled(x: Array, exponents: Array | int) -> Array:
    return (x * np.ldexp(1.0, exponents)).astype(x.dtype)


@dataclass
class HostSplit(HostProduct):
    splitting: Splitting = EXACT

    def _exponents(self, role: str, shape: Shape, views: Views) -> Array | int:
        if (view := views.get(f"{role}_exponents")) is None:
            return _BFLOAT16_EXPONENT
        axes = [*range(len(shape) - 3), M if role == "a" else N, K]
        return self.memory.load(view.pick(axes), tuple([view.extents(shape)[i] for i in axes]), I32)

    def _span(self, a: Array, b: Array, of_a: Array | int, of_b: Array | int) -> Array:
        x, y = _pieces(a, of_a, self.splitting), _pieces(b, of_b, self.splitting)
        pairs = [(x[i], y[j]) for i in range(len(x)) for j in range(len(y) - i)]
        step, total = K_TILE >> (a.dtype.kind == "c"), np.zeros((), a.dtype)
        is_constant = isinstance(of_a, int)
        exponents = -(of_a + (of_b if isinstance(of_b, int) else of_b.swapaxes(-1, -2)))
        for k in range(0, a.shape[K], step):
            left, right = (np.concatenate([z[..., k : k + step] for z in zs], K) for zs in zip(*pairs, strict=True))
            partial = (left @ right.swapaxes(-1, -2)).astype(a.dtype)
            total = total + (_scaled(partial, exponents) if is_constant else partial)
        total = total if is_constant else _scaled(total, exponents)
        if (is_lost := ~np.isfinite(total)).any():  # see special.cuh
            wide = x[0].dtype
            total = np.where(is_lost, a.astype(wide) @ b.astype(wide).swapaxes(-1, -2), total)
        return total.astype(a.dtype)

    def _sums(self, right: str, shape: Shape, views: Views) -> Array:
        total = np.zeros(shape[:K], self.sums.numpy)
        exponents = [self._exponents(role, shape, views) for role in "ab"]
        for first in range(0, shape[K], PROMOTED_K):
            part = with_entry(shape, K, min(PROMOTED_K, shape[K] - first))
            a, b = (self._operand(role, part, views, first) for role in ("a", right))
            total += self._span(a, b, *exponents)
        return total[..., None].astype(self.epilogue.math.numpy, copy=False)
