"""From an epilogue function's values to stages: products whose epilogues store and reduce them.

What is reduced goes to memory, and a later stage loads it like any argument. All else is computed
where it is needed. A stage that does not need the product has K = 0.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..core.dtypes import BOOL, F32, F64, I32, I64, POSITION, REAL, DType
from ..core.errors import Refusal, UnsupportedError
from ..core.limits import MAX_DERIVED_OPERATIONS
from ..core.views import K, Shape, View, Views, memory_order, scratch_view
from ..functions.values import Graph, Place, Value
from ..kernels import passes
from ..problem.roles import EXTRAS, NULL, RESULTS
from ..products.product import Product
from ..steps.epilogue import Epilogue
from ..steps.expressions import Expr, load, nodes_of, store
from ..steps.operations import operation
from ..steps.reductions import Reduction
from ..steps.step import Step

Places = tuple[Place, ...]  # for each axis of a value, along which axis of a stage it runs

_MAX_VIEWS = 48  # of one stage; a kernel's parameter must hold them all
_EXACT_COUNT = 1 << 24  # in float32
SUMMING = "sum", "matmul", "take"  # the reductions that need no order


class Root(NamedTuple):
    """A value that a stage computes, and then stores or reduces."""

    value: Value
    target: View  # over the axes of the value, or those of the reduction
    reduction: Value | None = None
    values: View | None = None  # beside a target that gets indices

    @property
    def kind(self) -> str:
        return self.reduction.parameter[0] if self.reduction else "store"

    @property
    def axes(self) -> Sequence[int | None]:
        """The stage's axis for each of the value's."""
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
        extents = zip(self.axes, self.value.shape, strict=True)
        return tuple([Place(None if extent == 1 else axis) for axis, extent in extents])

    def math(self, least: DType | None) -> DType:
        """In which it is stored or reduced exactly, beside a product that needs `least`."""
        dtype = self.value.dtype
        if dtype in (BOOL, I32) and least is I32:
            return I32
        if dtype is BOOL:
            is_long = (
                self.reduction and self.value.shape[self.reduction.parameter[1]] > _EXACT_COUNT
            )
            dtype = F64 if is_long else F32
        elif dtype in (I32, I64) and (least or self.reduction):
            dtype = F64 if self.reduction or self.target.dtype.bits >= 32 else F32
        return passes.math_type(least or dtype, dtype)


class Stage(NamedTuple):
    copies: list[Step]  # that go before it
    product: Product


def _broadcast(shape: Shape, places: Places) -> Places:
    own = zip(shape, places[len(places) - len(shape) :], strict=True)
    return tuple([Place(None) if extent == 1 else place for extent, place in own])


def _through(view: Value, places: Places) -> Places:
    """Those of its operand."""
    found = []
    for own, start, step in view.parameter:
        outer = Place(None) if own is None else places[own]
        found.append(
            Place(
                outer.axis,
                start + step * outer.start,
                1 if outer.axis is None else step * outer.step,
            )
        )
    return tuple(found)


def _base(x: Value, places: Places) -> tuple[Value, Places]:
    """What `x` is a view of."""
    places = _broadcast(x.shape, places)
    while x.name == "view":
        x, places = x.operands[0], _through(x, places)
    return x, places


def _placed(view: View, places: Places, rank: int) -> View:
    strides, offset = [0] * rank, view.offset
    for stride, (axis, start, step) in zip(view.strides, places, strict=True):
        offset += stride * start
        if axis is not None:
            strides[axis] += stride * step
    return view._replace(strides=tuple(strides), offset=offset)


def _own(x: Value) -> Places:
    return tuple([Place(axis) for axis in range(len(x.shape))])


def _is_of_nothing(x: Value) -> bool:
    return x.name == "reduce" and x.operands[0].shape[x.parameter[1]] == 0


class Stages:
    """`roots` are in an order in which they can be computed, each with the number of times that
    the product must have been reduced before it."""

    def __init__(self, graph: Graph, slots: Views) -> None:
        self.z, self._arrays = graph.nodes[0], dict[Value, View]()
        pairs = zip(graph.results, RESULTS, strict=False)
        results = [(x, slots[name]) for x, name in pairs if 0 not in x.shape]
        self._users: dict[Value, list[Value | None]] = {x: [None] for x, _ in results}
        for x in reversed(graph.values):
            for operand in x.operands if x in self._users and not _is_of_nothing(x) else ():
                self._users.setdefault(operand, []).append(x)
        self._values = [x for x in graph.values if x in self._users]
        stored = [Root(x, out) for x, out in results if not self._reduces_into(x, out)]

        others = {
            _base(y, _own(y))[0] for x in self._values if x.name == "reduce" for y in x.operands[1:]
        }
        depths: dict[Value, int] = {}
        reduced: set[Value] = set()
        self.roots: list[tuple[int, Root]] = []
        for x in self._values:
            depths[x] = depth = max([depths.get(y, 0) for y in x.operands], default=0)
            if x.name == "argument":
                self._arrays[x] = slots[EXTRAS[x.parameter]]
            elif x.name == "reduce" and not _is_of_nothing(x):
                if x not in reduced:
                    self.roots.append((depth, self._reduction(x, graph, reduced)))
                depths[x] += x.operands[0].axes is not None
            elif x.name == "positions" or x in others:
                self.roots.append((depth, Root(x, self._buffer(x, "values of the epilogue"))))
        last = max(depths.values(), default=0) + 1
        self.roots += [(last if x.value.axes is None else depths[x.value], x) for x in stored]

    def _reduction(self, x: Value, graph: Graph, done: set[Value]) -> Root:
        """Extremes and their indices are found together, and the largest few only so."""
        source, (kind, axis) = x.operands[0], x.parameter
        if (ranking := kind.removeprefix("arg")) not in ("max", "min", "largest", "smallest"):
            return Root(source, self._buffer(x, "reduced values"), x)
        keys = [(name, source, axis, x.shape[axis]) for name in (ranking, f"arg{ranking}")]
        values, indices = (
            y if (y := graph.reductions.get(key)) in self._users else None for key in keys
        )
        done.update(filter(None, (values, indices)))
        found = self._buffer(values, "reduced values") if values else None
        if indices:
            return Root(source, self._buffer(indices, "indices"), indices, found)
        if ranking in ("max", "min"):
            return Root(source, self._arrays[x], x)
        return Root(source, scratch_view("indices", I64, x.shape, range(len(x.shape))), x, found)

    def _buffer(self, x: Value, label: str) -> View:
        if x not in self._arrays:
            self._arrays[x] = scratch_view(label, x.dtype, x.shape, range(len(x.shape)))
        return self._arrays[x]

    def _reduces_into(self, result: Value, out: View) -> bool:
        """If a result is all of a reduction, that writes it."""
        x, places = _base(result, _own(result))
        is_whole = all(
            step == 1 and extent == (1 if axis is None else result.shape[axis])
            for (axis, _, step), extent in zip(places, x.shape, strict=True)
        )
        is_free = x.name == "reduce" and x not in self._arrays and not _is_of_nothing(x)
        if is_taken := is_free and is_whole and x.dtype is out.dtype:
            strides = [0 if axis is None else out.strides[axis] for axis, *_ in places]
            self._arrays[x] = out.restride(tuple(strides))
        return is_taken

    def take_bias(self, rank: int) -> View | None:
        """An argument that is added to z before anything else. From then on, z is that sum."""
        user, *more = self._users.get(self.z, [None])
        if more or not user or user.name != "add" or user.dtype is not self.z.dtype:
            return None
        axes = zip(self.z.axes or (), self.z.shape, strict=True)
        places = tuple([Place(None if extent == 1 else axis) for axis, extent in axes])
        term = user.operands[user.operands[0] is self.z]
        if len(user.shape) > len(self.z.shape):
            return None
        x, places = _base(term, places)
        if x.name != "argument" or self._arrays[x].dtype.kind == "raw":
            return None
        self.z = user
        return _placed(self._arrays[x], places, rank)

    def stage(self, roots: Sequence[Root], p: Product, z: Sequence[Expr], z_type: DType) -> Stage:
        """`p`, with an epilogue in its type for these roots. `z` is what stands for the product's
        value, or for its two halves."""
        return _Writer(self, p, z, z_type).stage(roots)


class _Writer:
    """Writes the epilogue of one stage, and collects its views."""

    def __init__(self, stages: Stages, p: Product, z: Sequence[Expr], z_type: DType) -> None:
        self._stages, self._p, self._z, self._z_type = stages, p, z, z_type
        self._math, self._rank = p.epilogue.math, len(p.shape)
        self._views: Views = {}
        self._copies: list[Step] = []

    def stage(self, roots: Sequence[Root]) -> Stage:
        exprs = self._expressions(roots)
        stores: dict[str, Expr] = {}
        reductions: list[Reduction] = []
        targets: Views = {}
        for i, root in enumerate(sorted(roots, key=lambda root: not root.reduction), 1):
            role = "out" if i == len(roots) else f"result{i}"
            x = _cast(exprs[root.value, root.places], root.value.dtype, self._math)
            if len(self._z) > 1 and self._z[0] not in nodes_of([x]):  # a gate is known by that half
                x = Expr("fill", x, self._z[0])
            if limit := root.target.dtype.saturation:
                x = Expr("clamp", x, -limit, limit)
            stores[role], targets[role] = x, self._target(root, root.target)
            if not root.reduction:
                continue
            other = f"values{i}" if root.values else ""
            if root.values:
                targets[other] = self._target(root, root.values)
            for y in root.reduction.operands[1:]:
                other = self._read(*_base(y, (*root.places, Place(K))))
            kind = root.kind if root.kind in ("argmax", "argmin") else root.kind.removeprefix("arg")
            width = int(root.reduction.shape[root.reduction.parameter[1]])
            reductions.append(Reduction(role, kind, root.axis, other, width))  # type: ignore[arg-type]
        if len(self._views) > _MAX_VIEWS:
            raise UnsupportedError(
                Refusal.LIMIT, f"an epilogue function may read {_MAX_VIEWS} arrays or views at once"
            )
        effects = tuple([store(role, x) for role, x in stores.items()])
        epilogue = Epilogue(self._math, effects, tuple(reductions))
        views = self._p.views | self._views | targets
        return Stage(self._copies, self._p._replace(views=views, epilogue=epilogue))

    def _target(self, root: Root, view: View) -> View:
        places = root.places
        if root.reduction:  # its own axis, if it has one, runs along K
            axis = root.reduction.parameter[1]
            places = (*places[:axis], Place(K), *places[axis + 1 :])
        return _placed(view, places, self._rank)

    def _read(self, x: Value, places: Places) -> str:
        """The role of a new view. A loop moves all the views of one array alike, so a view that
        runs another way is of a copy."""
        array = self._stages._arrays[x]
        view = _placed(array, places, self._rank)
        if any(v.slot == view.slot and v.strides != view.strides for v in self._views.values()):
            copy = scratch_view(f"copy of {array.slot}", array.dtype, x.shape, memory_order(array))
            self._copies.append(passes.copy(x.shape, array, copy))
            view = _placed(copy, places, self._rank)
        return self._role(view)

    def _role(self, view: View) -> str:
        self._views[role := f"arg{len(self._views)}"] = view
        return role

    def _load(self, role: str, dtype: DType) -> Expr:
        return load(role) if dtype is self._math else Expr("load", role, dtype)

    def _expressions(self, roots: Sequence[Root]) -> dict[tuple[Value, Places], Expr]:
        """One sweep back finds where each value is wanted, and one forward writes it there."""
        stages = self._stages
        written = {x.value for x in roots if stages._arrays.get(x.value) is x.target}
        leaves = {stages.z, *stages._arrays} - written
        wanted: dict[Value, dict[Places, list[tuple[Value, Places]]]] = {}
        for root in roots:
            wanted.setdefault(root.value, {})[root.places] = []
        count = 0
        for x in reversed(stages._values):
            for places, operands in wanted.get(x, {}).items():
                for y in () if x in leaves or x.name == "reduce" else x.operands:
                    own = _through(x, places) if x.name == "view" else _broadcast(y.shape, places)
                    wanted.setdefault(y, {}).setdefault(own, [])
                    operands.append((y, own))
                if (count := count + 1) > 2 * MAX_DERIVED_OPERATIONS:
                    raise UnsupportedError(
                        Refusal.LIMIT, "an epilogue function needs its values in too many places"
                    )
        exprs: dict[tuple[Value, Places], Expr] = {}
        for x in stages._values:
            for places, operands in wanted.get(x, {}).items():
                if x is stages.z:
                    z = self._z[len(self._z) > 1 and places[-1].start != 0]
                    exprs[x, places] = _cast(z, self._z_type, x.dtype)
                elif x in leaves:
                    exprs[x, places] = self._load(self._read(x, places), x.dtype)
                else:
                    exprs[x, places] = self._expression(x, places, [exprs[y] for y in operands])
        return exprs

    def _expression(self, x: Value, places: Places, operands: list[Expr]) -> Expr:
        match x.name, operands:
            case "view", (y,):
                return y
            case "cast", (y,):
                if y.name == "cast" and y.args[0] in self._z and x.dtype is self._z_type:
                    return y.args[0]  # type: ignore[no-any-return]
                return _cast(y, x.operands[0].dtype, x.dtype)
            case "round", (y,):
                limit = x.parameter.saturation
                return Expr("round", Expr("clamp", y, -limit, limit) if limit else y, x.parameter)
            case "number", _:
                return _number(x.parameter, x.dtype)
            case "constant", _:
                return Expr(
                    "constant", x.parameter if x.dtype is I64 else float(x.parameter), x.dtype
                )
            case "reduce", _:  # of nothing
                return Expr("constant", -math.inf if x.parameter[0] == "logsumexp" else 0, x.dtype)
            case "length" | "positions", _:
                counting = View(NULL, POSITION, (1,) * len(x.shape), x.parameter or 0)
                return self._load(self._role(_placed(counting, places, self._rank)), x.dtype)
        return operation(x.name, operands, x.operands[-1].dtype)


def _cast(x: Expr, source: DType, target: DType) -> Expr:
    return x if source is target else Expr("cast", x, target)


def _number(index: int, dtype: DType) -> Expr:
    if real := REAL.get(dtype):
        return Expr("complex", *[Expr("number", index, real, part) for part in ("", "imaginary ")])
    return (
        _cast(Expr("number", index, I64, ""), I64, dtype)
        if dtype is BOOL
        else Expr("number", index, dtype, "")
    )
