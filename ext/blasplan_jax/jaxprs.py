"""Epilogue functions that are spelled with `jax.numpy`, `jax.nn` or `jax.lax`.

Those take none of blasplan's proxies. So JAX traces such a function, and its jaxpr is run on them.
A proxy may be smaller than its variable, to whose shape it then broadcasts.
"""

import functools
import math
import operator
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

import blasplan as bp
from blasplan.frontend.proxies import (
    TRANSLATORS,
    add_place,
    is_integer,
    number_beside,
    record,
    unknown,
)

_JAX = jax.__file__.removesuffix("__init__.py")
_NODES = "abs conj cos erf exp expm1 floor ceil imag log log1p real rsqrt sign sin sqrt tanh"
_OPERATORS = "add sub mul neg pow lt le gt ge eq ne xor"
# Primitives that broadcast their operands, and have no parameter that matters.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(record, name) for name in _NODES.split()},
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "copy": operator.pos,
    "max": np.maximum,
    "min": np.minimum,
    "exp2": np.exp2,
    "square": np.square,
    "is_finite": np.isfinite,
    "logistic": lambda x: x.sigmoid(),
    "erfc": lambda x: 1 - x.erf(),
    "clamp": lambda low, x, high: x.clip(low, high),
    "stop_gradient": lambda x: x.detach(),
}
# Functions of JAX's that are not taken apart, for their gradients or for primitives that we lack.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "relu": lambda x: x.relu(),
    "relu6": lambda x: x.relu6(),
    "logaddexp": np.logaddexp,
    "remainder": operator.mod,
    "floor_divide": operator.floordiv,
}
_REDUCTIONS = {
    "reduce_sum": "sum", "reduce_max": "amax", "reduce_min": "amin", "reduce_or": "any",
    "reduce_and": "all", "argmax": "argmax", "argmin": "argmin",
}  # fmt: skip
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
_ALL = slice(None)


def _power(x: Any, exponent: int) -> Any:
    if exponent <= 1:
        return x if exponent == 1 else 1 / _power(x, -exponent)
    half = _power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _sliced(x: Any, starts: Any, limits: Any, strides: Any) -> Any:
    slices = map(slice, starts, limits, strides or [1] * x.ndim)
    return x[
        tuple([_ALL if y == slice(0, n, 1) else y for y, n in zip(slices, x.shape, strict=True)])
    ]


def _dot(x: Any, y: Any, contracted: Any, batch: Any) -> Any:
    """As `lax.dot_general` gives it, or None for factors that `@` cannot take."""
    rows = [i for i in range(x.ndim) if i not in (*contracted[0], *batch[0])]
    columns = [i for i in range(y.ndim) if i not in (*contracted[1], *batch[1])]
    if len(contracted[0]) != 1 or (max if batch[0] else min)(len(rows), len(columns)) > 1:
        return None
    x = x.permute((*batch[0], *rows, *contracted[0]))
    y = y.permute((*batch[1], *columns[:-1], *contracted[1], *columns[-1:]))
    if batch[0]:
        found = (x if rows else x[..., None, :]) @ (y if columns else y[..., None])
        return found[..., _ALL if rows else 0, _ALL if columns else 0]
    if rows and len(columns) > 1:
        return (x @ y).permute((-2, *range(len(columns) - 1), -1))
    return x @ y


def _shaped(name: str, params: dict[str, Any], shape: Any, xs: list[Any]) -> Any:
    """A primitive that depends on its operands' shapes, or None if we lack it."""
    match name, xs:
        case _, [x] if name in _REDUCTIONS:
            return getattr(x, _REDUCTIONS[name])(params["axes"])
        case "top_k", [x]:
            return list(x.topk(params["k"], params.get("axis", -1)))
        case "reshape" | "squeeze", [x] if name == "squeeze" or not params["dimensions"]:
            return x.reshape(shape)
        case "transpose", [x]:
            return x.permute(params["permutation"])
        case "rev", [x]:
            flipped, back = params["dimensions"], slice(None, None, -1)
            return x[tuple([back if axis in flipped else _ALL for axis in range(x.ndim)])]
        case "slice", [x]:
            return _sliced(x, params["start_indices"], params["limit_indices"], params["strides"])
        case "split", [x]:
            return list(x.split(list(map(int, params["sizes"])), params["axis"]))
        case "dot_general", [x, y]:
            return _dot(x, y, *params["dimension_numbers"])
    return None


class _Interpreter:
    def __init__(self, z: Any) -> None:
        self._z, self._values, self._made_by = z, dict[Any, Any](), dict[Any, Any]()

    def run(self, closed: Any, inputs: Sequence[Any]) -> list[Any]:
        """Its results, each in its variable's shape."""
        if any(np.ndim(x) or isinstance(x, jax.core.Tracer) for x in closed.consts):
            raise TypeError("the epilogue function captured an array; pass it in epilogue_args")
        jaxpr, values = closed.jaxpr, [*map(self._number, closed.consts), *inputs]
        self._values.update(zip((*jaxpr.constvars, *jaxpr.invars), values, strict=True))
        for eqn in jaxpr.eqns:
            try:
                found = self._equation(eqn)
            except (TypeError, ValueError, bp.UnsupportedError) as error:
                add_place(error, source_info_util.summarize(eqn.source_info))
                raise
            found = found if isinstance(found, list) else [found]
            self._values.update(zip(eqn.outvars, found, strict=True))
            self._made_by.update(dict.fromkeys(eqn.outvars, eqn))
        return list(map(self._read, jaxpr.outvars))

    def _number(self, x: Any) -> Any:
        return number_beside(self._z, np.asarray(x)[()])

    def _read(self, x: Any) -> Any:
        return self._number(x.val) if isinstance(x, Literal) else self._values[x]

    def whole(self, x: Any, variable: Any) -> Any:
        """In the very shape of its variable."""
        if (own := x.shape) == (shape := variable.aval.shape):
            return x
        if shape == self._z.shape:
            return record("fill", x, self._z != self._z)
        if math.prod(own) != math.prod(shape):
            raise TypeError(f"an epilogue function cannot broadcast {own} to {shape} by itself")
        return x.reshape(shape)

    def _equation(self, eqn: Any) -> Any:
        name, params, aval = eqn.primitive.name, eqn.params, eqn.outvars[0].aval
        xs = list(map(self._read, eqn.invars))
        if name in _CALLS:
            return self._call(eqn, params[_CALLS[name]], xs)
        if name == "add" and (found := self._logsumexp(eqn)) is not None:
            return found
        if name in _ELEMENTWISE:
            return _ELEMENTWISE[name](*xs)
        match name, xs:
            case "div", [x, y] if not np.issubdtype(aval.dtype, np.integer):
                return x / y
            case "select_n", [condition, x, y]:
                return np.where(condition, y, x)
            case "integer_pow", [x] if params["y"]:
                return _power(x, params["y"])
            case "round", [x] if params["rounding_method"] == 1:  # to the nearest even
                return x.rint()
            case "convert_element_type", [x]:
                is_weak = aval.weak_type and aval.dtype == np.float64
                return x + 0.0 if is_weak else x.astype(aval.dtype)
            case "broadcast_in_dim", [x]:
                own = params["broadcast_dimensions"][::-1][: x.ndim]
                return (
                    x[tuple([_ALL if i in own else None for i in range(aval.ndim)])] if own else x
                )
            case "iota", [] if (n := aval.shape[params["dimension"]]) in self._z.shape:
                counting = record("positions", self._z, parameter=self._z.shape.index(n))
                return counting.reshape(n, *[1] * (aval.ndim - 1 - params["dimension"]))
        found = _shaped(name, params, aval.shape, list(map(self.whole, xs, eqn.invars)))
        if found is None:
            raise unknown(f"JAX's {name}")
        return list(map(self.whole, found if isinstance(found, list) else [found], eqn.outvars))

    def _call(self, eqn: Any, closed: Any, xs: list[Any]) -> Any:
        info = closed.jaxpr.debug_info
        is_jaxs = (info.func_filename or "").startswith(_JAX)
        name = eqn.params.get("name", info.func_name) if is_jaxs else None
        if name in _FUNCTIONS:
            return _FUNCTIONS[name](*xs)
        if name == "take_along_axis":
            x, index = map(self.whole, xs, eqn.invars)
            pairs = enumerate(zip(x.shape, eqn.outvars[0].aval.shape, strict=False))
            if len(axes := [axis for axis, (n, taken) in pairs if n != taken]) == 1:
                return x.take_along_dim(index, axes[0])
        if eqn.primitive.name == "custom_jvp_call" and not is_jaxs:
            raise unknown("a function with a derivative of its own")
        return _Interpreter(self._z).run(closed, xs)

    def _behind(self, x: Any, name: str) -> Any:
        """The equation of this name that makes `x`, but for new axes and a needless `abs`."""
        eqn = None if isinstance(x, Literal) else self._made_by.get(x)
        if eqn and eqn.primitive.name in ("broadcast_in_dim", *["abs"] * (name == "reduce_sum")):
            return self._behind(eqn.invars[0], name)
        return eqn if eqn and eqn.primitive.name == name else None

    def _logsumexp(self, eqn: Any) -> Any:
        """JAX's is `log(sum(exp(x - m))) + m`, which would compute the product once more for m."""
        chain = [eqn]
        for name in "log", "reduce_sum", "exp", "sub":
            chain.append(chain[-1] and self._behind(chain[-1].invars[0], name))
        if not chain[-1]:
            return None
        (x, shift), axes, shape = (
            chain[-1].invars,
            chain[2].params["axes"],
            eqn.invars[1].aval.shape,
        )
        kept = tuple([1 if axis in axes else n for axis, n in enumerate(x.aval.shape)])
        source = self._behind(shift, "stop_gradient")
        if (
            source is None
            or source is not self._behind(eqn.invars[1], "stop_gradient")
            or chain[2].invars[0].aval.shape != x.aval.shape
            or shift.aval.shape != kept
            or not eqn.invars[0].aval.shape == shape in (kept, chain[2].outvars[0].aval.shape)
        ):
            return None
        return self.whole(self._read(x), x).logsumexp(axes, True).reshape(shape)


def _translated(function: Callable[..., Any], z: Any, *extras: Any) -> Any:
    """`function` on proxies. An integer among `extras` may be an axis, so it is fixed."""
    inputs = [x for x in (z, *extras) if x is not None]
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
    fixed = [operator.index(x) if is_integer(x) else None for x in inputs]

    def flat(*tracers: Any) -> Any:
        given = iter([x if y is None else y for x, y in zip(tracers, fixed, strict=True)])
        return function(*[None if x is None else next(given) for x in (z, *extras)])

    has_doubles = jax.dtypes.canonicalize_dtype(float) == np.float64
    with jax.enable_x64(has_doubles or z.dtype in (np.float64, np.complex128)):
        try:
            closed, shapes = jax.make_jaxpr(flat, return_shape=True)(*types)
        except (jax.errors.JAXTypeError, AttributeError) as error:
            raise TypeError(
                "an epilogue function that uses jax.numpy must run under jax.jit, so it cannot "
                f"also use NumPy's functions or torch's methods, or branch on a value: {error}"
            ) from error
    interpreter = _Interpreter(z)
    results = map(interpreter.whole, interpreter.run(closed, inputs), closed.jaxpr.outvars)
    return jax.tree.unflatten(jax.tree.structure(shapes), list(results))


def _translator(function: Callable[..., Any], error: Exception) -> Any:
    """If it met an array of JAX's, or failed in JAX, which may leave a note for its frames."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    notes = [*getattr(error, "__notes__", ()), str(error.__cause__)]
    is_jaxs = (
        issubclass(vars(error).get("array_type", object), jax.Array | jax.core.Tracer)
        or any(file.startswith(_JAX) for file in files)
        or any("JAX" in note for note in notes)
    )
    return functools.partial(_translated, function) if is_jaxs else None


TRANSLATORS.append(_translator)
