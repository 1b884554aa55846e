"""A stage: one product, whose epilogue computes some roots, and stores or reduces them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core.dtypes import BOOL, I64, POSITION, REAL, DType
from ...core.errors import Refusal, UnsupportedError
from ...core.limits import MAX_DERIVED_OPERATIONS
from ...core.views import K, View, Views, memory_order, scratch_view
from ...functions.places import Places, broadcast, through
from ...functions.values import Place, Value
from ...kernels import passes
from ...problem.roles import NULL
from ...products.product import Product
from ...steps.epilogue import Epilogue
from ...steps.expressions import Expr, load, nodes_of, store
from ...steps.operations import operation
from ...steps.reductions import Reduction
from ...steps.step import Step
from .roots import Root, Roots, base_of, placed

_MAX_VIEWS = 48  # of one stage; a kernel's parameter must hold them all
_KINDS = {"arglargest": "largest", "argsmallest": "smallest"}  # which always give indices

Use = tuple[Value, Places]


class Stage(NamedTuple):
    before: list[Step]
    product: Product


def stage_of(group: Sequence[Root], roots: Roots, p: Product, *z: Expr, dtype: DType) -> Stage:
    """`p`, with another epilogue in the same type. `z` stands for the product's value, or for its
    two halves, and has the type `dtype`."""
    return _Writer(roots, p, z, dtype).stage(group)


def _cast(x: Expr, source: DType, target: DType) -> Expr:
    return x if source is target else Expr("cast", x, target)


def _saturated(x: Expr, dtype: DType) -> Expr:
    return Expr("clamp", x, -limit, limit) if (limit := dtype.saturation) else x


def _number(index: int, dtype: DType) -> Expr:
    if real := REAL.get(dtype):
        return Expr("complex", *[Expr("number", index, real, part) for part in ("", "imaginary ")])
    passed = I64 if dtype is BOOL else dtype
    return _cast(Expr("number", index, passed, ""), passed, dtype)


class _Writer:
    def __init__(self, roots: Roots, p: Product, z: Sequence[Expr], z_type: DType) -> None:
        self._roots, self._p, self._z, self._z_type = roots, p, z, z_type
        self._math, self._rank = p.epilogue.math, len(p.shape)
        self._loads: Views = {}
        self._targets: Views = {}
        self._copies: list[Step] = []

    def stage(self, group: Sequence[Root]) -> Stage:
        exprs, effects, reductions = self._expressions(group), [], []
        for i, root in enumerate(sorted(group, key=lambda root: not root.reduction), 1):
            role = "out" if i == len(group) else f"result{i}"
            x = _cast(exprs[root.value, root.places], root.value.dtype, self._math)
            if len(self._z) > 1 and self._z[0] not in nodes_of([x]):  # a gate is known by that half
                x = Expr("fill", x, self._z[0])
            effects.append(store(role, _saturated(x, root.target.dtype)))
            if root.reduction:
                reductions.append(self._reduction(role, root, root.reduction))
            else:
                self._targets[role] = placed(root.target, root.places, self._rank)
        if len(self._loads) > _MAX_VIEWS:
            raise UnsupportedError(
                Refusal.LIMIT, f"an epilogue function may read {_MAX_VIEWS} views of arrays at once"
            )
        epilogue = Epilogue(self._math, tuple(effects), tuple(reductions))
        views = self._p.views | self._loads | self._targets
        return Stage(self._copies, self._p._replace(views=views, epilogue=epilogue))

    def _reduction(self, role: str, root: Root, x: Value) -> Reduction:
        """What stands in the place of the reduced axis runs along K."""
        axis, other = x.parameter[1], ""
        places = (*root.places[:axis], Place(K), *root.places[axis + 1 :])
        self._targets[role] = placed(root.target, places, self._rank)
        if root.extremes:
            other = f"extremes{len(self._targets)}"
            self._targets[other] = placed(root.extremes, places, self._rank)
        for y in x.operands[1:]:
            other = self._read(*base_of(y, (*root.places, Place(K))))
        kind: Any = _KINDS.get(root.kind, root.kind)
        return Reduction(role, kind, root.axis or K, other, int(x.shape[axis]))

    def _read(self, x: Value, places: Places) -> str:
        """The role of a new view. A loop moves all the views of one array alike, so a view that
        runs another way is of a copy."""
        array = self._roots.arrays[x]
        view = placed(array, places, self._rank)
        if any(y.slot == view.slot and y.strides != view.strides for y in self._loads.values()):
            copy = scratch_view(f"copy of {array.slot}", array.dtype, x.shape, memory_order(array))
            self._copies.append(passes.copy(x.shape, array, copy))
            view = placed(copy, places, self._rank)
        return self._role(view)

    def _role(self, view: View) -> str:
        role = f"arg{len(self._loads)}"
        self._loads[role] = view
        return role

    def _load(self, role: str, dtype: DType) -> Expr:
        return load(role) if dtype is self._math else Expr("load", role, dtype)

    def _expressions(self, group: Sequence[Root]) -> dict[Use, Expr]:
        """One sweep back finds where each value is wanted, and one forward writes it there."""
        roots = self._roots
        written = {x.value for x in group if roots.arrays.get(x.value) is x.target}
        loaded = roots.arrays.keys() - written
        wanted: dict[Value, dict[Places, list[Use]]] = {x: {} for x in roots.values}
        for root in group:
            wanted[root.value][root.places] = []
        count = 0
        for x in reversed(roots.values):
            if x is roots.z or x in loaded or x.name == "reduce":
                continue
            if (count := count + len(wanted[x])) > 2 * MAX_DERIVED_OPERATIONS:
                raise UnsupportedError(
                    Refusal.LIMIT, "an epilogue function needs its values in too many places"
                )
            for places, operands in wanted[x].items():
                for y in x.operands:
                    own = through(x, places) if x.name == "view" else broadcast(y.shape, places)
                    wanted[y].setdefault(own, [])
                    operands.append((y, own))
        exprs: dict[Use, Expr] = {}
        for x, uses in wanted.items():
            for places, operands in uses.items():
                if x is roots.z:
                    exprs[x, places] = self._product(places, x.dtype)
                elif x in loaded:
                    exprs[x, places] = self._load(self._read(x, places), x.dtype)
                else:
                    exprs[x, places] = self._expression(x, places, [exprs[y] for y in operands])
        return exprs

    def _product(self, places: Places, dtype: DType) -> Expr:
        is_second = len(self._z) > 1 and places[-1].start != 0
        return _cast(self._z[is_second], self._z_type, dtype)

    def _expression(self, x: Value, places: Places, operands: list[Expr]) -> Expr:
        match x.name, operands:
            case "view", (y,):
                return y
            case "cast", _ if x.operands[0] is self._roots.z and x.dtype is self._z_type:
                return self._product(places, x.dtype)
            case "cast", (y,):
                return _cast(y, x.operands[0].dtype, x.dtype)
            case "round", (y,):
                return Expr("round", _saturated(y, x.parameter), x.parameter)
            case "number", _:
                return _number(x.parameter, x.dtype)
            case "constant", _:
                return Expr("constant", (int if x.dtype is I64 else float)(x.parameter), x.dtype)
            case "reduce", _:  # of nothing
                return Expr("constant", -math.inf if x.parameter[0] == "logsumexp" else 0, x.dtype)
            case "length" | "positions", _:
                counting = View(NULL, POSITION, (1,) * len(x.shape), x.parameter or 0)
                return self._load(self._role(placed(counting, places, self._rank)), x.dtype)
            case "multiply", _ if self._roots.needs_one_z and x.dtype.kind == "float":
                return Expr("rounded_multiply", *operands)
        return operation(x.name, operands, x.operands[-1].dtype)
