"""The operators, methods and functions of NumPy and torch, in terms of a function's nodes.

Where the two libraries give one method different meanings, its keywords decide, and else the
library of the product's operands.
"""

import dis
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from ..core.dtypes import BY_NAME, name_of
from ..core.errors import Refusal, UnsupportedError
from .proxy import NUMPY, TORCH, Proxy, record, unknown

_ALL = (None, None, None)  # the slice
_LIBRARIES = frozenset(["blasplan", "numpy", "torch", "cupy", "cupyx", "scipy", "jax"])
_MAX_FOLDED_POWER = 16
_METHODS: dict[str, Any] = {}


def is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES


@functools.lru_cache(maxsize=256)
def _literals(code: CodeType) -> frozenset[Any]:
    found = [
        x.argval for x in dis.get_instructions(code) if x.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
    ]
    return frozenset([x for x in found if isinstance(x, int | float)])


def _is_literal(x: Any) -> bool:
    """Whether the user's code has this number written out, so that it may shape a kernel."""
    if type(x) is not int and type(x) is not float:
        return False
    frame: FrameType | None = sys._getframe(2)
    while frame and not is_users(frame):
        frame = frame.f_back
    return frame is not None and x in _literals(frame.f_code)


def constant(x: Proxy, value: float) -> Proxy:
    """On the tape of `x`. Equal nodes are one, so 1.0 is written as a cast of 1."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        return cast(constant(x, int(value)), "float32")
    return x._tape.add(("constant", (), value))


def spelled(names: str, only: dict[str, Any] | None = None) -> Callable[[Any], Any]:
    """Makes a function a method and a function of both libraries, or an entry of one table."""

    def register(function: Any) -> Any:
        for table in [_METHODS, NUMPY, TORCH] if only is None else [only]:
            table.update(dict.fromkeys(names.split(), function))
        return function

    return register


def spelled_apart(names: str) -> Callable[[Any], Any]:
    """Likewise for one whose first parameter is told whose it is: True for torch's, False for
    NumPy's, and None for a method."""

    def register(function: Any) -> Any:
        spelled(names, NUMPY)(functools.partial(function, False))
        spelled(names, TORCH)(functools.partial(function, True))
        spelled(names, _METHODS)(lambda *args, **kwargs: function(None, *args, **kwargs))
        return function

    return register


# Elementwise


def _unary(name: str) -> Callable[..., Proxy]:
    def apply(input: Proxy) -> Proxy:
        return input._tape.add((name, (input._node,), None))

    return apply


def _binary(name: str) -> Callable[..., Proxy]:
    def apply(input: Any, other: Any) -> Proxy:
        tape = (input if isinstance(input, Proxy) else other)._tape
        return tape.add(
            (name, (tape.position_of(input, name), tape.position_of(other, name)), None)
        )

    return apply


def _swapped(function: Callable[..., Proxy]) -> Callable[..., Proxy]:
    return lambda input, other: function(other, input)


for _names in (
    "negative neg __neg__", "abs absolute fabs __abs__", "conj conjugate conj_physical", "exp",
    "expm1", "log", "log1p", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos", "sigmoid expit", "sign",
    "floor", "ceil", "trunc", "rint round around", "invert bitwise_not __invert__", "real", "imag",
):  # fmt: skip
    spelled(_names)(_unary(_names.split()[0]))
for _names in (
    "subtract sub __sub__", "divide div true_divide truediv __truediv__",
    "floor_divide floordiv __floordiv__", "remainder mod __mod__", "bitwise_and and __and__",
    "bitwise_or or __or__", "bitwise_xor xor __xor__", "less lt __lt__", "less_equal le __le__",
    "not_equal ne __ne__", "minimum", "matmul mm mv bmm __matmul__",
):  # fmt: skip
    spelled(_names)(_binary(_names.split()[0]))
_add, _multiply, _maximum = map(_binary, ("add", "multiply", "maximum"))
spelled("greater gt __gt__")(_swapped(NUMPY["less"]))
spelled("greater_equal ge __ge__")(_swapped(NUMPY["less_equal"]))
NUMPY["equal"] = spelled("eq __eq__")(_binary("equal"))  # torch's `equal` compares whole tensors
spelled("multiply mul __mul__")(_multiply)
spelled("positive __pos__ clone copy")(lambda input: Proxy(input._tape, input._node))
spelled("contiguous")(lambda input: input)


@spelled("add __add__")
def add(input: Any, other: Any) -> Proxy:
    """The 1 of a sigmoid that is written out must be known, for it to become the built-in one."""
    if type(input) is int or type(other) is int:
        x, number = (other, input) if type(input) is int else (input, other)
        if number == 1 and next(reversed(x._tape.nodes))[0] == "exp" and _is_literal(number):
            return _add(x, constant(x, 1))
    return _add(input, other)


@spelled("maximum clamp_min")
def maximum(input: Any, other: Any) -> Proxy:
    for x, number in (input, other), (other, input):
        if _is_literal(number) and number == 0 and isinstance(x, Proxy):
            return record("relu", x)
    return _maximum(input, other)


spelled("clamp_max")(NUMPY["minimum"])


@spelled("clip clamp")
def clip(input: Any, min: Any = None, max: Any = None, out: None = None, **named: Any) -> Proxy:
    low, high = named.pop("a_min", min), named.pop("a_max", max)
    _refuse("clip", out=out, **named)
    x = input if low is None else maximum(input, low)
    return x if high is None else record("minimum", x, high)


@spelled("power pow __pow__")
def power(input: Any, exponent: Any) -> Proxy:
    if not (isinstance(input, Proxy) and _is_literal(exponent)):
        return record("power", input, exponent)
    size = abs(exponent)
    if size == 0.5:
        return record("sqrt" if exponent > 0 else "rsqrt", input)
    if size not in range(1, _MAX_FOLDED_POWER + 1):
        return record("power", input, exponent)
    x = result = +(input if type(exponent) is int else input * constant(input, 1.0))
    for bit in f"{int(size):b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result if exponent > 0 else constant(input, 1) / result


def _refuse(name: str, **given: Any) -> None:
    for keyword, value in given.items():
        if value is not None:
            raise TypeError(f"{name} cannot have {keyword} in an epilogue function")


def _assign(x: Proxy, result: Proxy, is_in_place: bool = True) -> Proxy:
    if not is_in_place:
        return result
    if x._is_shared or 0 < x._node <= len(x._tape.kinds):
        if x._is_shared or x._tape.kinds[x._node - 1] == "array":
            raise TypeError(
                "an epilogue function cannot change an argument or a view in place; write "
                "x = x + y in place of x += y"
            )
        return result  # a number is never changed
    x._node = result._node
    return x


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "matmul":
    _operator = _METHODS[f"__{_name}__"]
    _METHODS[f"__r{_name}__"] = TORCH[f"r{_name}"] = _swapped(_operator)
    _METHODS[f"__i{_name}__"] = lambda x, y, apply=_operator: _assign(x, apply(x, y))


@spelled("astype to type")
def cast(input: Proxy, dtype: Any, copy: bool = False) -> Proxy:
    name = name_of(dtype.dtype if isinstance(dtype, Proxy) else dtype)
    if name not in BY_NAME or BY_NAME[name].dlpack is None or "e8m0" in name:
        raise UnsupportedError(Refusal.DTYPE, f"an epilogue function cannot cast to {name}")
    return record("cast", input, parameter=name)


spelled("type_as")(cast)
for _name, _dtype in {
    "float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16",
    "int": "int32", "long": "int64", "bool": "bool",
}.items():  # fmt: skip
    _METHODS[_name] = lambda input, dtype=_dtype: cast(input, dtype)


def _typed(x: Proxy, dtype: Any) -> Proxy:
    return x if dtype is None else cast(x, dtype)


@spelled("where")
def where(condition: Any, input: Any, other: Any) -> Proxy:
    return record("where", condition, input, other)


_METHODS["where"] = lambda input, condition, other: where(condition, input, other)


def _full_like(input: Proxy, fill_value: Any, dtype: Any = None) -> Proxy:
    return cast(record("fill", fill_value, input), input.dtype if dtype is None else dtype)


def _logical(name: str) -> Callable[..., Proxy]:
    return lambda *xs: record(
        name, *[cast(x, "bool") if isinstance(x, Proxy) else bool(x) for x in xs]
    )


def _softplus(x: Proxy) -> Proxy:
    return record("relu", x) + (-abs(x)).exp().log1p()


def _logaddexp(x: Any, y: Any) -> Proxy:
    gap = where(
        x == y, constant(x if isinstance(x, Proxy) else y, 0), x - y
    )  # as of two infinities
    return _maximum(x, y) + (-abs(gap)).exp().log1p()


def _between(x: Proxy, low: float, high: float) -> Proxy:
    return clip(x, constant(x, low), constant(x, high))


def _activation(formula: Callable[..., Proxy], **defaults: Any) -> Callable[..., Proxy]:
    """One of `torch.nn.functional`, whose last parameter is `inplace`."""

    def apply(input: Proxy, *args: Any, **kwargs: Any) -> Proxy:
        given = dict(zip((*defaults, "inplace"), args, strict=False)) | kwargs
        is_in_place = given.pop("inplace", False)
        return _assign(input, formula(input, **defaults | given), is_in_place)

    return apply


def _gelu(input: Proxy, approximate: str = "none") -> Proxy:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu has approximate={approximate!r}; it must be 'none' or 'tanh'")
    return record("gelu" if approximate == "tanh" else "gelu_erf", input)


def _torch_softplus(input: Proxy, beta: Any = 1, threshold: Any = 20) -> Proxy:
    return where((x := input * beta) > threshold, input, _softplus(x) / beta)


def _leaky_relu(x: Proxy, negative_slope: Any) -> Proxy:
    return where(x > constant(x, 0), x, x * negative_slope)


def _hardsigmoid(x: Proxy) -> Proxy:
    return _between(x * constant(x, 1 / 6) + constant(x, 0.5), 0, 1)


_FORMULAS: dict[str, Callable[..., Proxy]] = {
    "square": lambda x: x * x,
    "reciprocal": lambda x: constant(x, 1) / x,
    "exp2": lambda x: (x * constant(x, math.log(2))).exp(),
    "log2": lambda x: x.log() * constant(x, 1 / math.log(2)),
    "log10": lambda x: x.log() * constant(x, 1 / math.log(10)),
    "logaddexp": _logaddexp,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == constant(x, math.inf),
    "isfinite": lambda x: abs(x) < constant(x, math.inf),
    "logical_and": _logical("bitwise_and"),
    "logical_or": _logical("bitwise_or"),
    "logical_xor": _logical("bitwise_xor"),
    "logical_not": _logical("invert"),
    "masked_fill": lambda input, mask, value: where(mask, value, input),
    "full_like": _full_like,
    "zeros_like": lambda x, dtype=None: _full_like(x, constant(x, 0), dtype),
    "ones_like": lambda x, dtype=None: _full_like(x, constant(x, 1), dtype),
    "relu": _activation(_unary("relu")),
    "silu": _activation(_unary("silu")),
    "gelu": _gelu,
    "relu6": _activation(lambda x: _between(x, 0, 6)),
    "hardtanh": _activation(
        lambda x, min_val, max_val: clip(x, min_val, max_val), min_val=-1, max_val=1
    ),
    "leaky_relu": _activation(_leaky_relu, negative_slope=0.01),
    "elu": _activation(lambda x, alpha: where(x > constant(x, 0), x, x.expm1() * alpha), alpha=1),
    "mish": _activation(lambda x: x * _softplus(x).tanh()),
    "hardsigmoid": _activation(_hardsigmoid),
    "hardswish": _activation(lambda x: x * _hardsigmoid(x)),
    "softplus": _torch_softplus,
    "log_sigmoid logsigmoid log_expit": lambda x: -_softplus(-x),
}
for _names, _formula in _FORMULAS.items():
    spelled(_names)(_formula)


# Views


def _view(name: str, x: Proxy, parameter: Any) -> Proxy:
    view = record(name, x, parameter=parameter)
    x._is_shared = view._is_shared = True
    return view


def _entry(entry: Any) -> Any:
    if entry is None or entry is ...:
        return entry and "..."
    if type(entry) is slice:
        ends = entry.start, entry.stop, entry.step
        return tuple([x if x is None else operator.index(x) for x in ends])
    is_array = isinstance(entry, Proxy) and entry._tape.kinds[entry._node - 1 : entry._node] != (
        "int",
    )
    if (
        is_array
        or isinstance(entry, bool)
        or not hasattr(entry, "__index__")
        or getattr(entry, "shape", ())
    ):
        raise TypeError(
            "indexing in an epilogue function takes None, ..., slices and integers; for an array "
            "use take_along_axis or where"
        )
    return operator.index(entry)


@spelled("__getitem__", _METHODS)
def _getitem(x: Proxy, index: Any) -> Proxy:
    return _view("index", x, tuple(map(_entry, index if type(index) is tuple else (index,))))


def _axes(axes: Any) -> tuple[int, ...] | None:
    if axes is None:
        return None
    return (
        tuple(map(operator.index, axes))
        if isinstance(axes, tuple | list)
        else (operator.index(axes),)
    )


def _either(axis: Any, dim: Any, default: Any = None) -> Any:
    """NumPy says `axis`, and torch `dim`."""
    return dim if dim is not None else axis if axis is not None else default


@spelled("unsqueeze expand_dims")
def _unsqueeze(input: Proxy, axis: Any = None, *, dim: Any = None) -> Proxy:
    return _view("unsqueeze", input, operator.index(_either(axis, dim)))


@spelled("squeeze")
def _squeeze(input: Proxy, axis: Any = None, *, dim: Any = None) -> Proxy:
    return _view("squeeze", input, _axes(_either(axis, dim)))


@spelled("swapaxes swapdims")
def _swapaxes(input: Proxy, axis1: int, axis2: int) -> Proxy:
    return _view("swapaxes", input, _axes((axis1, axis2)))


@spelled("permute permute_dims t")
def _permute(input: Proxy, *order: Any, axes: Any = None, dims: Any = None) -> Proxy:
    return _view(
        "transpose",
        input,
        _axes(_either(axes, dims, order[0] if len(order) == 1 else order or None)),
    )


@spelled_apart("transpose")
def _transpose(is_torch: bool | None, input: Proxy, *order: Any, **named: Any) -> Proxy:
    if is_torch or (is_torch is None and input._tape.is_torch and len(order) == 2):
        return _swapaxes(input, *order, *named.values())
    return _permute(input, *order, **named)


@spelled("reshape view")
def _reshape(input: Proxy, *shape: Any) -> Proxy:
    """Only axes of length 1 may come and go."""
    wanted, own = _axes(shape[0] if len(shape) == 1 else shape) or (), input.shape
    rest = math.prod(own) // (-math.prod(wanted) or 1)
    wanted = tuple([rest if n == -1 else n for n in wanted])
    if [n for n in wanted if n != 1] != [n for n in own if n != 1]:
        raise UnsupportedError(
            Refusal.EPILOGUE,
            f"reshape in an epilogue function only adds and drops axes of length 1, so {own} "
            f"cannot become {wanted}",
        )
    return _view("index", _squeeze(input), tuple([None if n == 1 else _ALL for n in wanted]))


def _parts(x: Proxy, axis: int, ends: Sequence[int]) -> tuple[Proxy, ...]:
    """Those before, between and after `ends`."""
    before, after = ((_ALL,) * axis, ()) if axis >= 0 else (("...",), (_ALL,) * (-1 - axis))
    cuts = zip((None, *ends), (*ends, None), strict=True)
    return tuple([_view("index", x, (*before, (*cut, None), *after)) for cut in cuts])


@spelled("chunk")
def _chunk(input: Proxy, chunks: int, dim: int = 0) -> tuple[Proxy, ...]:
    dim, chunks = operator.index(dim), operator.index(chunks)
    if chunks == 2:
        return _view("half", input, (dim, 0)), _view("half", input, (dim, 1))
    if input.shape[dim] % chunks:
        raise ValueError(f"an axis of length {input.shape[dim]} has no {chunks} equal parts")
    size = input.shape[dim] // chunks
    return _parts(input, dim, [size * i for i in range(1, chunks)])


@spelled("array_split tensor_split")
def _sections(input: Proxy, indices_or_sections: Any, axis: Any = None, *, dim: Any = None) -> Any:
    axis = operator.index(_either(axis, dim, 0))
    if isinstance(indices_or_sections, tuple | list):
        return _parts(input, axis, _axes(indices_or_sections) or ())
    return _chunk(input, indices_or_sections, axis)


@spelled("split")
def _split(input: Proxy, split_size_or_sections: Any, dim: int = 0) -> tuple[Proxy, ...]:
    sizes, extent = _axes(split_size_or_sections) or (), input.shape[dim]
    if not isinstance(split_size_or_sections, tuple | list):
        return _parts(input, dim, range(sizes[0], extent, sizes[0]))
    if sum(sizes) != extent:
        raise ValueError(f"split has the sizes {sizes}, but the axis has the length {extent}")
    return _parts(input, dim, [sum(sizes[:i]) for i in range(1, len(sizes))])


NUMPY["split"] = _sections


@spelled("glu")
def _glu(input: Proxy, dim: int = -1) -> Proxy:
    first, second = _chunk(input, 2, dim)
    return first * second.sigmoid()


# Reductions


def _along(name: str, x: Proxy, rest: Sequence[Any], named: dict[str, Any]) -> tuple[Proxy, Any]:
    """`x` in the type that is asked for, and the parameter of its reduction.

    After the axis, torch has `keepdim`. NumPy has `dtype`, `out` and `keepdims`, or the last two.
    """
    axis = _either(named.pop("axis", None), named.pop("dim", None), rest[0] if rest else None)
    keeps = named.pop("keepdims", False) or named.pop("keepdim", False)
    dtype = named.pop("dtype", None)
    for value in rest[1:]:
        if isinstance(value, bool):
            keeps = keeps or value
        elif value is not None:
            dtype = value
    if named:
        _refuse(name, **{keyword: x for keyword, x in named.items() if x is not False})
    return _typed(x, dtype), (_axes(axis), bool(keeps))


def _reduction(name: str) -> Callable[..., Proxy]:
    def apply(input: Proxy, *rest: Any, **named: Any) -> Proxy:
        x, parameter = _along(name, input, rest, named)
        return record(name, x, parameter=parameter)

    return apply


for _names in "sum", "mean", "argmax", "argmin", "logsumexp", "max amax", "min amin":
    spelled(_names)(_reduction(_names.split()[0]))
_amax, _amin, _sum = NUMPY["amax"], NUMPY["amin"], NUMPY["sum"]
spelled("any")(lambda input, *rest, **named: _amax(cast(input, "bool"), *rest, **named))
spelled("all")(lambda input, *rest, **named: _amin(cast(input, "bool"), *rest, **named))
spelled("count_nonzero")(lambda input, *rest, **named: _sum(cast(input, "bool"), *rest, **named))
for _name, _reduced in {
    "add": "sum",
    "maximum": "amax",
    "minimum": "amin",
    "logaddexp": "logsumexp",
}.items():
    NUMPY[f"{_name}.reduce"] = lambda x, axis=0, f=NUMPY[_reduced], **named: f(x, axis, **named)


class Ranked(Proxy):
    """The values that `max`, `min` or `topk` found. In torch they come as a pair with their
    indices, and this serves as that too."""

    __slots__ = ("_indices", "is_pair")

    def __init__(self, name: str, x: Proxy, parameter: Any, is_pair: bool) -> None:
        super().__init__(x._tape, record(name, x, parameter=parameter)._node)
        self._indices, self.is_pair = (f"arg{name}", (x._node,), parameter), is_pair

    @property
    def values(self) -> Proxy:
        return Proxy(self._tape, self._node)

    @property
    def indices(self) -> Proxy:
        return self._tape.add(self._indices)

    def __iter__(self) -> Iterator[Proxy]:
        if not (self.is_pair or self._tape.is_torch):
            raise unknown("iteration")
        return iter((self.values, self.indices))

    def __getitem__(self, index: Any) -> Any:
        is_entry = type(index) is int and (self.is_pair or self._tape.is_torch)
        return tuple(self)[index] if is_entry else _getitem(self, index)


def _extreme(name: str, is_torch: bool | None, input: Proxy, *rest: Any, **named: Any) -> Proxy:
    if is_torch is None:
        is_torch = (
            "dim" in named or "keepdim" in named or (input._tape.is_torch and "axis" not in named)
        )
    other = named.get("other", rest[0] if rest else None)
    if is_torch and (
        isinstance(other, Proxy)
        or not isinstance(input, Proxy)
        or (hasattr(other, "device") and not hasattr(other, "is_integer"))
    ):
        return record(f"{name}imum", input, other)
    x, (axes, keeps) = _along(name, input, rest, named)
    if axes is None or len(axes) != 1:
        return record(name, x, parameter=(axes, keeps))
    return Ranked(name, x, (axes, keeps), is_torch)


for _name in "max", "min":
    spelled_apart(_name)(functools.partial(_extreme, _name))


@spelled("topk")
def _topk(
    input: Proxy,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    axis: Any = None,
) -> Proxy:
    parameter = operator.index(_either(dim, axis)), operator.index(k), bool(largest)
    return Ranked("topk", input, parameter, True)


@spelled("take_along_axis take_along_dim")
def _take(input: Any, indices: Any, axis: Any = None, *, dim: Any = None) -> Proxy:
    return record("take", input, indices, parameter=(operator.index(_either(axis, dim, -1)), True))


@spelled("gather")
def _gather(input: Any, dim: int, index: Any) -> Proxy:
    return record("take", input, index, parameter=(operator.index(dim), False))


@spelled("dot")
def _dot(input: Any, other: Any) -> Proxy:
    result = record("matmul", input, other)
    if other.ndim > 2:
        raise unknown("dot with a batch of matrices")
    return result


@spelled("log_softmax")
def _log_softmax(
    input: Proxy, dim: Any = None, dtype: Any = None, *, axis: Any = None, _stacklevel: int = 0
) -> Proxy:
    """The maximum goes first, as a large one would swallow the logarithm."""
    if (dim := _either(axis, dim)) is None:
        raise TypeError("softmax needs dim in an epilogue function")
    x = _typed(input, dtype)
    x = x - x.amax(dim, True)
    return x - x.logsumexp(dim, True)


spelled("softmax")(lambda *args, **kwargs: _log_softmax(*args, **kwargs).exp())


def _squared(x: Proxy) -> Proxy:
    size = abs(x)
    return size * size


@spelled_apart("var")
def _var(is_torch: bool | None, input: Proxy, *axis: Any, **named: Any) -> Proxy:
    """By default NumPy divides by the number of terms, and torch by one less."""
    if len(axis) > 1:
        raise TypeError("in an epilogue function, var and std take all but the axis by keyword")
    if is_torch is None:
        is_torch = "dim" in named or input._tape.is_torch
    given = [named.pop(name, None) for name in ("ddof", "correction", "unbiased")]
    correction = next((x for x in given if x is not None), int(is_torch))
    x, (axes, keeps) = _along("var", input, axis, named)
    squares = _squared(x - record("mean", x, parameter=(axes, True)))
    count = math.prod(x.shape if axes is None else [x.shape[i] for i in axes])
    return record("sum", squares, parameter=(axes, keeps)) / maximum(
        count - correction * constant(x, 1), constant(x, 0)
    )


spelled_apart("std")(lambda *args, **kwargs: _var(*args, **kwargs).sqrt())


@spelled("vector_norm")
def _vector_norm(x: Proxy, ord: Any = 2, *rest: Any, **named: Any) -> Proxy:
    x, parameter = _along("norm", x, rest, named)
    ord = 2 if ord is None or (isinstance(ord, str) and ord == "fro") else float(ord)
    if ord == 2:
        return record("sum", _squared(x), parameter=parameter).sqrt()
    if ord in (1, math.inf, -math.inf):
        return record(
            "sum" if ord == 1 else "max" if ord > 0 else "min", abs(x), parameter=parameter
        )
    if ord == 0:
        return record("sum", cast(cast(x, "bool"), "float32"), parameter=parameter)
    return record(
        "power", record("sum", record("power", abs(x), ord), parameter=parameter), 1 / ord
    )


@spelled("norm")
def _norm(input: Proxy, ord: Any = None, *rest: Any, p: Any = None, **named: Any) -> Proxy:
    """Along two axes, any but the default would be a norm of matrices."""
    ord, axes = _either(ord, p), _along("norm", input, rest, dict(named))[1][0]
    is_default = ord is None or (isinstance(ord, str) and ord == "fro")
    if not is_default and (input.ndim if axes is None else len(axes)) != 1:
        raise unknown("a norm of a matrix other than Frobenius's")
    return _vector_norm(input, ord, *rest, **named)


@spelled("normalize")
def _normalize(input: Proxy, p: Any = 2, dim: int = 1, eps: Any = 1e-12, out: None = None) -> Proxy:
    return input / _maximum(_vector_norm(input, p, dim, True), eps)


@spelled("rms_norm")
def _rms_norm(input: Proxy, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Proxy:
    shape = _axes(normalized_shape) or ()
    if input.shape[-len(shape) :] != shape:
        raise ValueError(f"normalized_shape is {shape}, but the array has the shape {input.shape}")
    eps = (
        sys.modules["torch"].finfo(getattr(sys.modules["torch"], name_of(input.dtype))).eps
        if eps is None
        else eps
    )
    x = input * ((input * input).mean(tuple(range(-len(shape), 0)), True) + eps).rsqrt()
    return x if weight is None else x * weight


@spelled("layer_norm")
def _layer_norm(
    input: Proxy, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Proxy:
    axes = tuple(range(-len(_axes(normalized_shape) or ()), 0))
    x = _rms_norm(input - input.mean(axes, True), normalized_shape, weight, eps)
    return x if bias is None else x + bias


def _refused(name: str) -> Callable[..., Any]:
    def refuse(*_: Any) -> Any:
        raise unknown(name)

    return refuse


_METHODS |= {
    **{name: property(_METHODS[name]) for name in ("real", "imag")},
    "T": property(_permute),
    "mT": property(lambda x: _swapaxes(x, -1, -2)),
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "dim": lambda x: x.ndim,
    "__iter__": _refused("iteration"),
    "__setitem__": _refused("assignment to an index"),
    **{
        f"__{side}{name}__": _refused(name)
        for name in ("lshift", "rshift", "divmod")
        for side in ("", "r")
    },
}
for _name, _method in _METHODS.items():
    setattr(Proxy, _name, _method)
