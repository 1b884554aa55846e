"""The working form of a problem, which strategies rewrite until a step can do it."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from ..core.dtypes import BF16, BIT, C64, C128, E5M2, F32, F64, DType, promote
from ..core.views import K, M, N, Scratch, Shape, View, Views, are_mirrored, coalesce, with_entry
from ..operands.schemes import QuantScheme
from ..problem.arguments import COMPUTE_MODES
from ..problem.roles import SUMS
from ..steps.epilogue import SCALES, UP, Epilogue, storing
from ..steps.expressions import nodes_of
from ..steps.packed import parts_of

T = TypeVar("T")

FREE_AXIS = {"a": M, "b": N}

_MIRRORED = {
    f"{this}{suffix}": f"{that}{suffix}"
    for this, that in ("ab", "ba")
    for suffix in ("", "_scale", "_global", "_blocks", "_zeros", "_sum", "_index")
}


class Product(NamedTuple):
    """Views over the axes `(*batch, M, N, K)`, by role, and what to compute from them.

    Each view has stride 0 along the axes that it does not have: `a` along N, `out` along K, a
    bias along M. So folding, slicing and transposing treat them all alike. An output with stride 0
    along an axis is summed over it.

    A ragged product has the shape `(G, M, N, K)`, and its view "offsets" has the running ends of
    the G parts of the axis `ragged`. A view "a_index" or "b_index" varies along that operand's free
    axis, and says which of its `gathered` rows stands there. A gated product has all 2N columns in
    its shape and its views, but for `out`. Where the halves lie apart, a view has only the first,
    and its twin the second: "b_up" for "b", and so on.
    """

    shape: Shape
    views: Views
    epilogue: Epilogue
    compute: str
    inputs: tuple[DType, DType]  # the types in which cuBLASLt reads a and b
    fast_accum: bool = False
    schemes: Mapping[str, QuantScheme] = {}  # of the operands that are still quantized
    block_modes: tuple[str, str] | None = None  # once the "_blocks" views are laid out for cuBLASLt
    ragged: int | None = None  # M, N or K
    gathered: int | None = None
    batch_invariant: bool = False
    may_unfuse: bool = False  # where cuBLASLt's own epilogue is less exact than a pass
    shares_operands: bool = False  # the slots of a and b are expected to have one address
    has_real_scalars: bool = False  # the Python numbers in its epilogue are known to be real
    may_use_fp8: bool = False  # as `compute="fp8"` permits; `compute` itself is then "f32"

    @property
    def is_plain(self) -> bool:
        """Whether the views of a, b and out hold the numbers to multiply. Ask this first."""
        return not self.schemes

    @property
    def is_irregular(self) -> bool:
        """Whether it is ragged, gathered, gated or batch-invariant. Ask this first too."""
        return bool(self.ragged or self.gathered or self.epilogue.is_gated or self.batch_invariant)

    @property
    def is_gram(self) -> bool:
        """Whether `b` is expected to be the transpose of `a`; its adjoint if their `conj` differ.

        A call may still bring two arrays, so a step must compare the addresses before it mirrors.
        """
        if not (self.shares_operands and self.is_plain) or self.gathered or self.epilogue.is_gated:
            return False
        if self.epilogue.reductions:
            return False
        a, b = self.views["a"], self.views["b"]
        is_copied = isinstance(a.slot, Scratch) or isinstance(b.slot, Scratch)
        return not is_copied and self.ragged in (None, K) and are_mirrored(self.shape, a, b)

    @property
    def gathered_role(self) -> str | None:
        return None if not self.gathered else "a" if "a_index" in self.views else "b"

    @property
    def out_shape(self) -> Shape:
        """The extents of `out`: groups of rows or columns share one matrix, and a gate halves N."""
        shape = with_entry(self.shape, 0, 1) if self.ragged in (M, N) else self.shape
        return with_entry(shape, N, shape[N] // 2) if self.epilogue.is_gated else shape

    @property
    def has_function(self) -> bool:
        """Whether its epilogue is one that cuBLASLt leaves to a pass."""
        return self.epilogue.builtin is None

    @property
    def reduces(self) -> str:
        """If it has reductions, whether they are "whole", or cut into "parts" for a kernel."""
        first = self.epilogue.reductions[:1]
        return "" if not first else "parts" if self.views[first[0].role].blocks else "whole"

    @property
    def has_sums(self) -> bool:
        return not self.views.keys().isdisjoint(SUMS)

    @property
    def has_mask(self) -> bool:
        """Whether "aux" is ReLU's mask of bits, which no kernel of ours reads or writes."""
        return "aux" in self.views and self.views["aux"].dtype is BIT

    @property
    def has_halves_apart(self) -> bool:
        return "b" + UP in self.views

    @property
    def twinned(self) -> Views:
        """Under a gate, with a twin for every view that has both halves. Each is taken to be only
        as aligned as its twin. But `b` has none if its halves are alternate neighbours."""
        if not (halved := self.epilogue.halved):
            return self.views
        views = dict(self.views)
        loads = [x.args[0] for x in nodes_of([halved]) if x.name == "load"]
        saves = [x.args[0] for x in self.epilogue.effects if halved in x.args]
        for role in {*parts_of("b"), *loads, *saves} & views.keys():
            twin = views.get(role + UP) or views[role].skip(N, self.shape[N] // 2)
            align = min(views[role].alignment(), twin.alignment())
            views[role], views[role + UP] = (x._replace(align=align) for x in (views[role], twin))
        if joined := self._alternating:
            views["b"] = joined
            del views["b" + UP]
        return dict(sorted(views.items()))

    @property
    def _alternating(self) -> View | None:
        b, up = self.views["b"], self.views.get("b" + UP)
        is_read = self.is_plain and b.dtype.bits >= 16 and self.gathered_role != "b"
        if (
            not is_read
            or self.reduces
            or b.strides[N] != 2
            or up != b._replace(offset=b.offset + 1)
        ):
            return None
        return b.restride(with_entry(b.strides, N, 1))

    @property
    def batch(self) -> int:
        return math.prod(self.shape[:M])

    @property
    def accumulator(self) -> DType:
        """The type in which the terms are added up."""
        return accumulator(self.compute, self.inputs[0])

    def is_packed_along_k(self, role: str) -> bool:
        """Whether neighbours along K are neighbours in the memory of this operand's values."""
        values = self.views[role]
        if values.blocks and max(values.blocks) > 1:
            return values.blocks[K] > 1
        return values.strides[FREE_AXIS[role]] != 1

    def over(self, shape: Shape, views: Views) -> "Product":
        return tuple.__new__(Product, (shape, views, *self[2:]))  # as in `View.restride`

    def without(self, *roles: str) -> "Product":
        return self.over(self.shape, {r: v for r, v in self.views.items() if r not in roles})

    def bare(self, out: View) -> "Product":
        """Just `a @ b`, written to `out`."""
        views = {role: v for role, v in self.views.items() if role in _TERMS}
        views["out"] = out
        wide = out.dtype if out.dtype.bits >= 32 else F32
        return Product(self.shape, views, storing(wide), *self[3:])

    def with_scales(self, views: Views) -> "Product":
        """Over these views, with those of them that scale an operand as factors of the result."""
        return Product(self.shape, views, self.epilogue.with_scales(views), *self[3:])

    def may_cut(self, axis: int) -> bool:
        """Whether a part along this axis is a product of the same kind."""
        whole = [-4, self.ragged] if self.ragged else []
        whole += [
            x.axis for x in self.epilogue.reductions if not self.views[x.role].strides[x.axis]
        ]
        if self.epilogue.is_gated:
            whole.append(N)
        if (role := self.gathered_role) and role in self.schemes:
            whole.append(FREE_AXIS[role])
        return axis % len(self.shape) - len(self.shape) not in whole

    def stays(self, role: str, axis: int) -> bool:
        """Whether this view is the same in each part along an axis, where its index moves."""
        return role == self.gathered_role and (axis - FREE_AXIS[role]) % len(self.shape) == 0

    def take(self, axis: int, start: int, size: int) -> "Product":
        """The part from `start` along one axis."""
        views = self.views
        if start:
            views = {role: view.skip(axis, start) for role, view in views.items()}
        if size == 1:
            views = {
                r: v.restride(with_entry(v.strides, axis, 0), v.blocks) for r, v in views.items()
            }
        if (role := self.gathered_role) and self.stays(role, axis):
            views = views | {role: self.views[role]}
        return self.over(with_entry(self.shape, axis, size), views)

    def coalesced(self) -> "Product":
        """With as few batch axes as the strides allow."""
        if self.ragged:
            return self
        shape, views = coalesce(self.shape, self.views, 3, "out")
        return self if views is self.views else self.over(shape, views)

    def transposed(self) -> "Product":
        """The same numbers, as `out.T = b.T @ a.T`."""
        assert not self.epilogue.is_gated
        axes = [*range(len(self.shape) - 3), N, M, K]
        scales = [_MIRRORED[role] for role in self.epilogue.loads if role in SCALES]
        return Product(
            tuple([self.shape[axis] for axis in axes]),
            {_MIRRORED.get(role, role): view.pick(axes) for role, view in self.views.items()},
            (self.epilogue.with_scales(scales) if scales else self.epilogue).transposed(),
            self.compute,
            self.inputs[::-1],
            self.fast_accum,
            {_MIRRORED.get(role, role): scheme for role, scheme in self.schemes.items()},
            self.block_modes,
            M + N - self.ragged if self.ragged and self.ragged != K else self.ragged,
            *self[9:],
        )

    def row_major(self) -> "Product":
        """Transposed if need be, so that N is the axis along which the result lies closest."""
        if self.epilogue.is_gated or self.epilogue.reductions or self.batch_invariant:
            return self
        rows, columns = map(abs, self.views["out"].strides[M:K])
        flip = (0 < rows < columns or (rows == 1 and not columns)) and "out" not in self.schemes
        return self.transposed() if flip else self


_TERMS = ("a", "b", "a_blocks", "b_blocks", "a_index", "b_index", "offsets")


def remembering(function: Callable[[Product], T]) -> Callable[[Product], T]:
    """For the variants of a strategy, which all ask about the same product. It cannot be hashed."""
    known: dict[int, tuple[Product, T]] = {}

    def remembered(p: Product) -> T:
        if id(p) not in known:
            known[id(p)] = p, function(p)
        return known[id(p)][1]

    return remembered


def accumulator(compute: str, inputs: DType) -> DType:
    real = COMPUTE_MODES[compute]
    if inputs.kind != "complex":
        return real
    return C128 if real is F64 else C64


def input_types(a: DType, b: DType, compute: str, has_fp8: bool) -> tuple[DType, DType]:
    """The types to which a and b must be cast for cuBLASLt."""
    if a.is_fp8 and b.is_fp8 and compute == "f32":
        return (a, b) if has_fp8 and (a, b) != (E5M2, E5M2) else (BF16, BF16)
    common = promote(a, b)
    if compute == "f64":
        common = promote(common, F64)
    elif common.kind == "int" and compute != "i32":
        common = BF16  # holds every int8
    return common, common
