"""What a traced function computes from arrays of given shapes and types. It checks them too.

The graph of values has fewer forms than a function's. Besides z, argument, number, constant,
cast, positions and the elementwise ones, which all get operands of one type, these are:

    length              the number of terms of a mean
    round(x)            a dtype: the nearest value of that type, in the type of x
    view(x)             a `Place` for each axis of x
    reduce(x[, other])  (kind, axis): that axis stays, with the length 1, k, or the width of `other`

`other` is an index or a matrix. It broadcasts to the axes of x, and has one more after them.
Extents may be symbols.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.dtypes import BOOL, BY_NAME, C64, C128, E8M0, F32, F64, I32, I64, U32, DType
from ..core.errors import Refusal, UnsupportedError
from ..core.limits import MAX_RANK, MAX_TOPK
from ..core.views import M, N, Shape, with_entry
from .traced import ALL, ELEMENTWISE, REDUCTIONS, VIEWS, Function

KINDS = "bool", "int", "float", "complex"
_ALIKE_IN_FLOATS = "add", "subtract", "multiply", "negative", "power", "maximum", "minimum", "abs"


class Site(NamedTuple):
    """What a function is called with."""

    shape: Shape  # of z
    axes: tuple[int, ...]  # for each axis of z, that of the product: M, N, or one before those
    dtype: DType  # of z: int32, or a type of 32 bits or more for each part
    arrays: tuple[tuple[Shape, DType] | None, ...]  # among `epilogue_args`


class Place(NamedTuple):
    """Along one axis, the index is `start + step * i`, where i counts along another's `axis`."""

    axis: int | None
    start: int = 0
    step: int = 1


@dataclass(eq=False, repr=False, slots=True)
class Value:
    name: str
    operands: "tuple[Value, ...]"
    shape: Shape
    dtype: DType  # bool, int32, int64, or the function's real or complex type
    parameter: Any = None
    # If it has an element for each of z, the product's axis for each of its own that has one.
    axes: tuple[int | None, ...] | None = None
    split: str = ""  # "halves" or "alternate", if it is made of such columns of z
    is_number: bool = False  # it is made of Python numbers alone
    as_float: "Value | None" = None  # of such an integer, so that 2 and 2.5 share a kernel


def kind_of(dtype: DType) -> str:
    if dtype is BOOL:
        return "bool"
    return "float" if dtype is E8M0 else "int" if dtype.kind == "raw" else dtype.kind


def is_on_right(left: Value, right: Value) -> bool:
    """Whether what a product reduces is its right factor."""
    return right.axes is not None or (left.axes is None and len(right.shape) > len(left.shape))


def _unsupported(message: str) -> UnsupportedError:
    return UnsupportedError(Refusal.EPILOGUE, message)


def _axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"has the axis {axis}, but the array has {rank} axes")
    return axis % rank


def _axes(axes: Sequence[int] | None, rank: int) -> list[int]:
    found = list(range(rank)) if axes is None else [_axis(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ValueError(f"has the axes {axes}, which repeat")
    return found


def _broadcast(*shapes: Shape) -> Shape:
    found = []
    for axis in range(-max(map(len, shapes)), 0):
        extents = [x[axis] for x in shapes if len(x) >= -axis and x[axis] != 1] or [1]
        if any(extent != extents[0] for extent in extents):
            raise ValueError(
                f"has the shapes {' and '.join(map(str, shapes))}, which do not broadcast"
            )
        found.append(extents[0])
    return tuple(found)


class Graph:
    """`nodes` has a value for each node of the function, and `values` has all, in order."""

    def __init__(self, function: Function, kinds: Sequence[str], site: Site) -> None:
        casts = {x for name, _, x in function.nodes if name == "cast"}
        is_double = bool({F64.name, C128.name} & {site.dtype.name, *casts})
        self.real, self.complex = (F64, C128) if is_double else (F32, C64)
        self._order = BOOL, I32, I64, self.real, self.complex
        self._types = dict(zip(KINDS, (BOOL, I32, self.real, self.complex), strict=True))
        self._kinds, self._site, self._arity = kinds, site, function.arity
        self.values: list[Value] = []
        self.nodes: list[Value] = []
        self.reductions: dict[tuple[Any, ...], Value] = {}  # each is made once
        self.tied: list[int] = []  # the extents that the function only fits as they are
        for position, (name, operands, parameter) in enumerate(function.nodes):
            try:
                self.nodes.append(self._of(name, parameter, *[self.nodes[i] for i in operands]))
            except (TypeError, ValueError, UnsupportedError) as error:
                error.args = *error.args[:-1], f"{name} in an epilogue function {error.args[-1]}"
                vars(error)["node"] = position
                raise
        self.results = [self.nodes[i] for i in function.results]

    def _of(self, name: str, parameter: Any, *operands: Value) -> Value:
        if name in ELEMENTWISE:
            return self._elementwise(name, *operands)
        if name in VIEWS:
            return self._viewed(operands[0], *getattr(self, f"_{name}")(*operands, parameter))
        if name in REDUCTIONS:
            return self._reduction(name, operands[0], *parameter[:2])
        match name, operands:
            case "z", ():
                site = self._site
                return self._new(name, (), site.shape, self._held(site.dtype), None, site.axes)
            case "argument", () if array := self._site.arrays[parameter]:
                return self._new(name, (), array[0], self._held(array[1]), parameter)
            case "argument", ():
                return self._number("number", parameter, self._kinds[parameter])
            case "number", ():
                return self._number(name, self._arity + parameter[0], parameter[1])
            case "constant", ():
                return self._number(name, parameter, type(parameter).__name__)
            case "cast", (x,):
                return self._converted(x, BY_NAME[parameter])
            case "detach", (x,):
                return x
            case "positions", (x,):
                axis = _axis(parameter, len(x.shape))
                count = self._new(name, (), x.shape[axis : axis + 1], I64)
                return self._viewed(
                    count,
                    [Place(axis)],
                    (*[1] * axis, *count.shape, *[1] * (len(x.shape) - axis - 1)),
                )
            case "topk" | "argtopk", (x,):
                return self._topk(name, x, *parameter)
            case "take", (x, index):
                return self._take(x, index, *parameter)
            case "matmul", (x, y):
                return self._matmul(x, y)
        raise TypeError("is not a known operation")

    def _new(self, name: str, operands: tuple[Value, ...], shape: Shape, *rest: Any) -> Value:
        if len(shape) > MAX_RANK:
            raise UnsupportedError(Refusal.LIMIT, f"gives more than {MAX_RANK} axes")
        self.values.append(value := Value(name, operands, shape, *rest))
        return value

    def _like(self, x: Value, name: str, dtype: DType, parameter: Any = None) -> Value:
        return self._new(name, (x,), x.shape, dtype, parameter, x.axes, x.split, x.is_number)

    def _held(self, dtype: DType) -> DType:
        return I64 if dtype in (I64, U32) else self._types[kind_of(dtype)]

    def _number(self, name: str, parameter: Any, kind: str) -> Value:
        dtype = I64 if kind == "int" else self._types.get(kind, BOOL)  # None is never used
        as_float = self._number(name, parameter, "float") if kind in ("bool", "int") else None
        return self._new(name, (), (), dtype, parameter, None, "", True, as_float)

    def _cast(self, x: Value, dtype: DType) -> Value:
        if x.as_float and dtype.kind in ("float", "complex"):
            x = x.as_float
        return x if x.dtype is dtype else self._like(x, "cast", dtype)

    def _converted(self, x: Value, dtype: DType) -> Value:
        if x.dtype is self.complex and dtype.kind != "complex":
            raise TypeError(f"to {dtype} would drop an imaginary part; take .real first")
        x = self._cast(x, self._held(dtype))
        is_narrower = dtype.bits < x.dtype.bits and dtype.kind != "complex"
        return self._like(x, "round", x.dtype, dtype) if is_narrower else x

    def _common(self, operands: Sequence[Value], least: str = "bool") -> DType:
        dtype = max([self._types[least], *[x.dtype for x in operands]], key=self._order.index)
        arrays = [x.dtype for x in operands if not x.is_number]
        return I32 if dtype is I64 and I32 in arrays and I64 not in arrays else dtype

    def _elementwise(self, name: str, *operands: Value) -> Value:
        rule, is_choice = ELEMENTWISE[name], name == "where"
        dtype = self._common(operands[is_choice:], rule.least)
        if dtype is I32 and rule.gives == "bool" and any(x.is_number for x in operands):
            dtype = I64  # the number may lie outside the array's range
        kind = kind_of(dtype)
        is_negated = name in ("subtract", "negative") and dtype is BOOL
        if is_negated or KINDS.index(kind) > KINDS.index(rule.most):
            raise TypeError(f"is not defined for {kind} values")
        if kind == "int" and name in ("floor", "ceil", "trunc", "rint"):
            return operands[0]
        shape = _broadcast(*[x.shape for x in operands])
        full = [x for x in operands if x.axes is not None]
        forms = [((None,) * (len(shape) - len(x.shape)) + (x.axes or ()), x.split) for x in full]
        if any(form != forms[0] for form in forms):
            raise _unsupported("joins unlike parts of z, or z and its transpose")
        if full and (1,) * (len(shape) - len(full[0].shape)) + full[0].shape != shape:
            raise _unsupported(f"would repeat z, to go from the shape {full[0].shape} to {shape}")

        is_number = all(x.is_number for x in operands)
        as_float = None
        if is_number and kind == "int" and name in _ALIKE_IN_FLOATS:
            as_float = self._elementwise(name, *[self._cast(x, self.real) for x in operands])
        types = [BOOL] * is_choice + [dtype] * (len(operands) - is_choice)
        operands = tuple(map(self._cast, operands, types))
        if rule.gives == "bool" or (rule.gives and kind == "complex"):
            dtype = self._types["bool" if rule.gives == "bool" else "float"]
        axes, split = forms[0] if forms else (None, "")
        return self._new(name, operands, shape, dtype, None, axes, split, is_number, as_float)

    # Each kind of view gives a place for each axis of x, and its own shape.

    def _index(self, x: Value, index: tuple[Any, ...]) -> tuple[list[Place], Shape]:
        spare = len(x.shape) - sum(entry is not None and entry != "..." for entry in index)
        if spare < 0 or index.count("...") > 1:
            raise ValueError(f"has too many entries for the shape {x.shape}")
        at = index.index("...") if "..." in index else len(index)
        places: list[Place] = []
        shape: list[int] = []
        for entry in (*index[:at], *[ALL] * spare, *index[at + 1 :]):
            if entry is None:
                shape.append(1)
                continue
            extent = x.shape[len(places)]
            if entry == ALL:
                places.append(Place(len(shape)))
                shape.append(extent)
            elif isinstance(entry, tuple):
                taken = range(int(extent))[slice(*entry)]
                self.tied += extent, len(taken)
                places.append(Place(len(shape), taken.start, taken.step))
                shape.append(len(taken))
            elif -extent <= entry < extent:
                self.tied.append(extent)
                places.append(Place(None, entry % int(extent)))
            else:
                raise ValueError(f"has {entry}, which is out of range for the shape {x.shape}")
        return places, tuple(shape)

    def _half(self, x: Value, parameter: tuple[int, int]) -> tuple[list[Place], Shape]:
        axis, which = _axis(parameter[0], len(x.shape)), parameter[1]
        half, odd = divmod(int(x.shape[axis]), 2)
        if odd:
            raise ValueError(f"needs an even length, but the shape is {x.shape}")
        return self._index(x, (*[ALL] * axis, (which * half, (which + 1) * half, 1)))

    def _unsqueeze(self, x: Value, axis: int) -> tuple[list[Place], Shape]:
        return self._index(x, (*[ALL] * _axis(axis, len(x.shape) + 1), None))

    def _squeeze(self, x: Value, axes: Sequence[int] | None) -> tuple[list[Place], Shape]:
        gone = [axis for axis in _axes(axes, len(x.shape)) if x.shape[axis] == 1]
        return self._index(x, tuple([0 if i in gone else ALL for i in range(len(x.shape))]))

    def _swapaxes(self, x: Value, axes: tuple[int, int]) -> tuple[list[Place], Shape]:
        i, j = (_axis(axis, len(x.shape)) for axis in axes)
        return self._transpose(x, [{i: j, j: i}.get(axis, axis) for axis in range(len(x.shape))])

    def _transpose(self, x: Value, axes: Sequence[int] | None) -> tuple[list[Place], Shape]:
        order = _axes(axes, len(x.shape))[:: -1 if axes is None else 1]
        if len(order) != len(x.shape):
            raise ValueError(f"has the axes {axes}, but the shape is {x.shape}")
        return [Place(order.index(i)) for i in sorted(order)], tuple([x.shape[i] for i in order])

    def _viewed(self, x: Value, places: Sequence[Place], shape: Shape) -> Value:
        if x.axes is None:
            return self._new("view", (x,), shape, x.dtype, tuple(places))
        axes: list[int | None] = [None] * len(shape)
        split = x.split
        for (own, start, step), extent, axis in zip(places, x.shape, x.axes, strict=True):
            count = 1 if own is None else shape[own]
            if own is not None:
                axes[own] = axis
            if count == extent and (step == 1 or count <= 1):
                continue
            if axis != N or split or 2 * count != extent or (start, step) not in (
                (0, 1), (count, 1), (0, 2), (1, 2)
            ):  # fmt: skip
                raise _unsupported(
                    "takes a part of z other than a half or alternate columns; slice the "
                    "operands instead, or use take_along_axis"
                )
            split = "alternate" if step == 2 else "halves"
        return self._new("view", (x,), shape, x.dtype, tuple(places), tuple(axes), split)

    def _reduced(self, kind: str, x: Value, axis: int, width: int = 1, *other: Value) -> Value:
        if x.axes is not None and x.axes[axis] not in (M, N):
            raise _unsupported("is along a batch axis, but z is only reduced along rows or columns")
        is_sum = kind in ("sum", "matmul", "take")
        if x.dtype is self.complex and not is_sum:
            raise TypeError("is not defined for complex values")
        if x.shape[axis] == 0 and kind not in ("sum", "matmul", "logsumexp"):
            raise ValueError(f"is along an empty axis of the shape {x.shape}")
        is_count = kind.startswith("arg") or (x.dtype is BOOL and kind == "sum")
        shape = with_entry(x.shape, axis, width)
        key = kind, x, axis, *(other or [width])
        if key not in self.reductions:
            dtype = I64 if is_count else x.dtype
            self.reductions[key] = self._new("reduce", (x, *other), shape, dtype, (kind, axis))
        return self.reductions[key]

    def _without(self, x: Value, axes: Sequence[int]) -> Value:
        return self._viewed(x, *self._squeeze(x, axes)) if axes else x

    def _reduction(self, name: str, x: Value, given: Sequence[int] | None, keeps: bool) -> Value:
        axes = sorted(_axes(given, len(x.shape)), reverse=True)
        if name.startswith("arg") and len(axes) != 1:
            raise _unsupported("needs one axis")
        if name in ("mean", "logsumexp"):
            x = self._cast(x, self._common([x], "float"))
        count = math.prod([x.shape[axis] for axis in axes])
        for axis in sorted(axes, key=lambda axis: not x.axes or x.axes[axis] not in (M, N)):
            x = self._reduced("sum" if name == "mean" else name, x, axis)
        if name == "mean":
            x = self._elementwise("divide", x, self._new("length", (), (), self.real, count))
        return x if keeps else self._without(x, axes)

    def _topk(self, name: str, x: Value, axis: int, k: int, is_largest: bool) -> Value:
        axis = _axis(axis, len(x.shape))
        if not 0 <= k <= x.shape[axis]:
            raise ValueError(f"has k = {k}, but the axis has the length {x.shape[axis]}")
        if k > MAX_TOPK:
            raise UnsupportedError(Refusal.LIMIT, f"has k = {k}, and the limit is {MAX_TOPK}")
        self.tied.append(k)
        kind = "arg" * (name == "argtopk") + ("largest" if is_largest else "smallest")
        return self._reduced(kind, x, axis, k)

    def _take(self, x: Value, index: Value, axis: int, broadcasts: bool) -> Value:
        axis = _axis(axis, len(x.shape))
        if kind_of(index.dtype) != "int":
            raise TypeError(f"needs an index of integers, not of {kind_of(index.dtype)} values")
        wanted = with_entry(x.shape, axis, 1)
        fits = len(index.shape) == len(wanted) and all(
            n == other or (n == 1 and broadcasts)
            for n, other in zip(index.shape, wanted, strict=True)
        )
        if not fits or index.axes is not None:
            raise _unsupported(
                f"takes one element along the axis {axis}, so the index needs the shape {wanted} "
                f"and not {index.shape}"
            )
        return self._reduced("take", x, axis, 1, self._viewed(index, *self._unsqueeze(index, -1)))

    def _matmul(self, left: Value, right: Value) -> Value:
        if left.axes is not None and right.axes is not None:
            raise _unsupported("has z on both sides")
        is_right = is_on_right(left, right)
        x, v = (right, left) if is_right else (left, right)
        rank, is_vector = len(x.shape), len(v.shape) == 1
        axis = max(0, rank - 1 - is_right)
        inner = 0 if is_vector else -1 if is_right else -2
        if not (x.shape and v.shape) or x.shape[axis] != v.shape[inner]:
            raise ValueError(
                f"has the shapes {left.shape} and {right.shape}, whose inner sizes differ"
            )
        batch = v.shape[:-2]
        if _broadcast(x.shape[:-2], batch) != x.shape[:-2]:
            raise _unsupported(
                f"would repeat an array of the shape {x.shape} over a batch of {batch}"
            )
        dtype = self._common([x, v], "int")
        if kind_of(dtype) == "int":
            raise TypeError("needs a floating operand; cast one")
        width = 1 if is_vector else v.shape[-2 if is_right else -1]
        self.tied.append(width)
        last = [Place(axis)] if is_vector else [Place(axis), Place(rank)][:: -1 if is_right else 1]
        places = [Place(rank - 2 - len(batch) + i) for i in range(len(batch))] + last
        shape = ((1,) * rank + batch + (1, 1))[-rank:]
        other = self._viewed(
            self._cast(v, dtype), places, (*with_entry(shape, axis, x.shape[axis]), width)
        )
        return self._without(
            self._reduced("matmul", self._cast(x, dtype), axis, width, other), [axis] * is_vector
        )
