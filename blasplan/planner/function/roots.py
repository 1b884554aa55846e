"""Which of a function's values go to memory, and in what order.

What is reduced does, and a later stage loads it like any argument. All else is computed where it is
needed, from z and from arrays.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ...core.dtypes import BOOL, F32, F64, I32, I64, DType
from ...core.views import View, Views, scratch_view
from ...functions.places import Places, broadcast, through
from ...functions.values import Graph, Place, Value
from ...kernels.passes import math_type
from ...problem.roles import EXTRAS, RESULTS

_EXACT_COUNT = 1 << 24  # in float32
_PICKS = "max", "min", "largest", "smallest", "take"  # the reductions that give an element
# The operations for which a difference in the last place may decide.
_STEEP = (
    "less", "less_equal", "equal", "not_equal", "sign", "floor", "ceil", "trunc", "remainder",
    "floor_divide", "sqrt", "rsqrt", "log", "power",
)  # fmt: skip


def base_of(x: Value, places: Places | None = None) -> tuple[Value, Places]:
    """What `x` is a view of. By default its places are along the axes of `x`."""
    places = broadcast(x.shape, places or tuple(map(Place, range(len(x.shape)))))
    while x.name == "view":
        x, places = x.operands[0], through(x, places)
    return x, places


def placed(view: View, places: Places, rank: int) -> View:
    """An array's own view, over the axes of a stage."""
    strides, offset = [0] * rank, view.offset
    for stride, (axis, start, step) in zip(view.strides, places, strict=True):
        offset += stride * start
        if axis is not None:
            strides[axis] += stride * step
    return view._replace(strides=tuple(strides), offset=offset)


def _reduces(x: Value) -> bool:
    """A reduction along an empty axis is only a constant."""
    return x.name == "reduce" and x.operands[0].shape[x.parameter[1]] > 0


class Root(NamedTuple):
    """A value that a stage computes, and then stores or reduces."""

    value: Value
    target: View  # over the axes of the value, or those of the reduction
    reduction: Value | None = None
    extremes: View | None = None  # beside a target that gets their indices

    @property
    def has_z(self) -> bool:
        return self.value.axes is not None

    @property
    def kind(self) -> str:
        return self.reduction.parameter[0] if self.reduction else "store"

    @property
    def axes(self) -> Sequence[int | None]:
        """The stage's axis for each of the value's. One that is reduced is M or N."""
        if self.value.axes is not None:
            return self.value.axes
        rank = len(self.value.shape)
        order = list(range(rank))
        if self.reduction and (axis := self.reduction.parameter[1]) < rank - 2:
            order.insert(-1, order.pop(axis))
        return [order.index(i) - rank - 1 for i in range(rank)]

    @property
    def axis(self) -> int | None:
        """That of the stage along which it is reduced."""
        return self.axes[self.reduction.parameter[1]] if self.reduction else None

    @property
    def places(self) -> Places:
        return broadcast(self.value.shape, tuple(map(Place, self.axes)))

    def math(self, least: DType | None) -> DType:
        """In which it is stored or reduced exactly, beside a product that needs `least`."""
        dtype, reduction = self.value.dtype, self.reduction
        if dtype in (BOOL, I32) and least is I32:
            return I32
        if dtype is BOOL:
            terms = self.value.shape[reduction.parameter[1]] if reduction else 1
            dtype = F64 if terms > _EXACT_COUNT else F32
        elif dtype in (I32, I64) and reduction:
            dtype = F64
        elif dtype in (I32, I64) and least:
            dtype = F64 if self.target.dtype in (I32, I64) else F32
        return math_type(least or dtype, dtype)


class Roots:
    """Those of one function, whose arguments and results are in `slots`.

    Attributes:
        ordered: Each root, with the number of times that z must have been reduced before it.
        values: Those that the results need, in order.
        arrays: Those of them that lie in memory.
        z: The one that stands for the product.
        needs_one_z: Whether z is compared with an element of itself, as in `z == z.max()`, so that
            every stage must see the same bits.
    """

    def __init__(self, graph: Graph, slots: Views) -> None:
        self.z, self.arrays, self._graph = graph.nodes[0], dict[Value, View](), graph
        pairs = zip(graph.results, RESULTS, strict=False)
        results = [(x, slots[name]) for x, name in pairs if 0 not in x.shape]
        self._users: dict[Value, list[Value | None]] = {x: [None] for x, _ in results}
        for x in reversed(graph.values):
            if x in self._users and (x.name != "reduce" or _reduces(x)):
                for operand in x.operands:
                    self._users.setdefault(operand, []).append(x)
        self.values = [x for x in graph.values if x in self._users]
        stored = [Root(x, out) for x, out in results if not self._reduces_into(x, out)]

        others = {base_of(y)[0] for x in self.values if _reduces(x) for y in x.operands[1:]}
        depths: dict[Value, int] = {}
        self.ordered: list[tuple[int, Root]] = []
        self._found_together: set[Value] = set()
        for x in self.values:
            depths[x] = depth = max([depths.get(y, 0) for y in x.operands], default=0)
            if x.name == "argument":
                self.arrays[x] = slots[EXTRAS[x.parameter]]
            elif _reduces(x):
                if x not in self._found_together:
                    self.ordered.append((depth, self._reduction(x)))
                depths[x] += x.operands[0].axes is not None
            elif x.name == "positions" or x in others:
                self.ordered.append((depth, Root(x, self._buffer(x, "values of the epilogue"))))
        last = max(depths.values(), default=0) + 1
        self.ordered += [(depths[x.value] if x.has_z else last, x) for x in stored]
        self.needs_one_z = self._compares_with_an_element()

    def _compares_with_an_element(self) -> bool:
        picked: set[Value] = set()
        for x in self.values:
            is_pick = _reduces(x) and x.parameter[0] in _PICKS and x.operands[0].axes is not None
            if is_pick or not picked.isdisjoint(x.operands):
                picked.add(x)
                is_cut = x.name == "cast" and x.dtype in (BOOL, I32, I64)
                if x.axes is not None and (x.name in _STEEP or is_cut):
                    return True
        return False

    def _buffer(self, x: Value, label: str = "reduced values") -> View:
        if x not in self.arrays:
            self.arrays[x] = scratch_view(label, x.dtype, x.shape, range(len(x.shape)))
        return self.arrays[x]

    def _reduction(self, x: Value) -> Root:
        """Extremes and their indices are found together, and the largest few only so."""
        source, (kind, axis) = x.operands[0], x.parameter
        if (order := kind.removeprefix("arg")) not in ("max", "min", "largest", "smallest"):
            return Root(source, self._buffer(x), x)
        keys = [(name, source, axis, x.shape[axis]) for name in (order, f"arg{order}")]
        values, indices = (
            y if y in self._users else None for y in map(self._graph.reductions.get, keys)
        )
        self._found_together.update(filter(None, (values, indices)))
        extremes = self._buffer(values) if values else None
        if indices:
            return Root(source, self._buffer(indices, "indices"), indices, extremes)
        if order in ("max", "min"):
            return Root(source, self._buffer(x), x)
        return Root(source, scratch_view("indices", I64, x.shape, range(len(x.shape))), x, extremes)

    def _reduces_into(self, result: Value, out: View) -> bool:
        """If a result is all of a reduction, that writes it."""
        x, places = base_of(result)
        is_whole = all(
            step == 1 and extent == (1 if axis is None else result.shape[axis])
            for (axis, _, step), extent in zip(places, x.shape, strict=True)
        )
        if not (is_whole and _reduces(x) and x not in self.arrays and x.dtype is out.dtype):
            return False
        strides = [0 if axis is None else out.strides[axis] for axis, *_ in places]
        self.arrays[x] = out.restride(tuple(strides))
        return True

    def _next_operation(self, *names: str) -> tuple[Value, Value] | None:
        """If z has one use, which is one of these: its value, and its other operand."""
        user, *more = self._users.get(self.z, [None])
        if more or not user or user.name not in names:
            return None
        is_alike = user.dtype is self.z.dtype and len(user.shape) == len(self.z.shape)
        return (user, user.operands[user.operands[0] is self.z]) if is_alike else None

    def take_factor(self) -> tuple[str, Value] | None:
        """The operation and the number, if z is first multiplied or divided by one. From then on,
        z is their result."""
        if not (found := self._next_operation("multiply", "divide")):
            return None
        user, number = found
        if not number.is_number or (user.name == "divide" and user.operands[0] is number):
            return None
        self.z = user
        return user.name, number

    def next_term(self, rank: int) -> tuple[Value, View] | None:
        """If an argument that has no other use is added to z: their sum, and its view."""
        if not (found := self._next_operation("add")):
            return None
        user, term = found
        x, places = base_of(term, broadcast(user.shape, tuple(map(Place, user.axes or ()))))
        while term is not x and len(self._users[term]) == 1:
            term = term.operands[0]
        if x.name != "argument" or self.arrays[x].dtype.kind == "raw" or self._users[term][1:]:
            return None
        return user, placed(self.arrays[x], places, rank)
