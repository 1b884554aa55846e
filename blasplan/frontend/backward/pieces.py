"""Cutting a product into pieces, whose gradients take a bounded amount of memory."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from ...core.dtypes import BF16, F16, F32, REAL, DType, promote
from ...core.limits import LEAST_PIECE_BYTES, PIECE_BYTES
from ...core.views import M, N, Shape
from ...functions.values import Site
from ...problem.irregular import ragged_axis
from ..arguments import DIFFERENTIABLE, INDICES
from .library import Library, Window, typed

Cuts = dict[int, int]  # the length of a piece, along each axis of z that it does not span

_KEPT = *DIFFERENTIABLE, *INDICES, "compute", "fast_accum", "max_workspace"
_LEAST_PIECES = 8  # unless they would have less than LEAST_PIECE_BYTES
_LEAST_SIDE = 512  # with fewer rows or columns, a piece's products are bound by memory


class Product:
    """What gives z before any activation, at this `site`.

    Attributes:
        result: The call's result type.
        wanted: Those of its arguments that need a gradient.
    """

    def __init__(
        self,
        library: Library,
        arguments: Mapping[str, Any],
        site: Site,
        result: DType,
        wanted: Sequence[str],
    ) -> None:
        self._library, self._site, self.result, self.wanted = library, site, result, wanted
        self.arguments = {name: arguments[name] for name in _KEPT if name in arguments}

    @property
    def gradient_type(self) -> DType:
        """Of z. float16 lacks the range that wider operands may need."""
        inputs = promote(*[typed(self.arguments[name].dtype) for name in "ab"])
        is_narrowed = self.result is F16 and inputs is not F16 and inputs.bits >= 16
        return BF16 if self.result.is_fp8 else F32 if is_narrowed else self.result

    def needs_type(self, first: DType | None) -> bool:
        """Whether a call needs `out_dtype`, given the type of its first result with z's axes."""
        return first is None or (self.result in REAL and first not in REAL)

    def axes(self, name: str) -> dict[int, int]:
        """For each axis of z along which an argument varies, its own."""
        shape, known = getattr(self.arguments[name], "shape", ()), self._site.axes
        axes: Sequence[int | None] = (*[None] * len(shape), *known)[len(known) :]
        if name in INDICES or (name == "a" and "a_index" in self.arguments):
            axes = [M] * (name == "a_index")
        elif name in ("a", "b"):
            last = [M, None] if name == "a" else [None, N]
            axes = [*range(M - len(shape) + 2, M), *last] if len(shape) > 1 else []
        pairs = [(axis, own) for own, axis in enumerate(axes) if axis in known]
        return {known.index(axis): own for axis, own in pairs if shape[own] != 1}

    def cuts(self, shape: Shape, size: int, spanned: Container[int]) -> Cuts:
        """For pieces that hold `size` bytes for each element of this shape.

        An operand that a cut leaves whole has its gradient summed, so the best cut leaves the
        smaller one whole. A quantized `b` is never cut, and a quantized `a` is decoded.
        """
        library, arguments = self._library, self.arguments
        share = self.gradient_type.nbytes(math.prod(self._site.shape)) // _LEAST_PIECES
        if size * math.prod(shape) <= (most := min(PIECE_BYTES, max(LEAST_PIECE_BYTES, share))):
            return {}
        if not (library.is_plain(arguments["a"]) or "a_index" in arguments):
            arguments["a"] = library.dequantize(arguments["a"])
        axes, order = {name: self.axes(name) for name in "ab"}, []
        for i, axis in enumerate(self._site.axes):
            is_fixed = i in spanned or (axis < M and "offsets" in arguments)
            if not is_fixed and (library.is_plain(arguments["b"]) or i not in axes["b"]):
                summed = [math.prod(arguments[name].shape) for name in "ab" if i not in axes[name]]
                order.append((sum(summed), i, _LEAST_SIDE if axis >= M else 1))
        return _lengths(shape, [x[1:] for x in sorted(order)], most // size)

    def window(self, name: str, piece: Window) -> Window:
        return {own: piece[axis] for axis, own in self.axes(name).items() if axis in piece}

    def within(self, piece: Window) -> dict[str, Any]:
        """The arguments of a piece's product."""
        library, found = self._library, dict(self.arguments)
        for name in found if piece else ():
            if window := self.window(name, piece):
                found[name] = library.window(found[name], window)
        if piece and "offsets" in found:
            ragged = ragged_axis(tuple(found["a"].shape), tuple(found["b"].shape))
            if ragged != "K" and (cut := piece.get("MN".index(ragged))):
                found["offsets"] = library.module.clip(found["offsets"] - cut[0], 0, cut[1])
        return found


def _lengths(shape: Shape, order: Sequence[tuple[int, int]], most: int) -> Cuts:
    """For at most `most` elements. `order` has each axis to cut, and a length worth keeping."""
    piece = list(shape)
    for axis, least in [*order, *[(axis, 1) for axis, _ in order]]:
        length = max(least, most * piece[axis] // math.prod(piece))
        if length < piece[axis]:
            piece[axis] = length - length % next(n for n in (256, 8, 1) if n <= length)
    return {axis: n for axis, n in enumerate(piece) if n != shape[axis]}


def in_turn(
    library: Library, shape: Shape, cuts: Cuts, step: Callable[[Window, Any], Any], state: Any
) -> Any:
    """`state = step(piece, state)` for each piece, in a fixed order."""
    if not cuts:
        return step({}, state)
    (axis, length), *rest = cuts.items()
    count, left = divmod(shape[axis], length)

    def inner(i: Any, state: Any, own: int = length) -> Any:
        cut = {axis: (i * length, own, 1)}
        return in_turn(library, shape, dict(rest), lambda x, y: step(cut | x, y), state)

    state = library.loop(count, inner, state)
    return inner(count, state, left) if left else state
