"""The one argument list of `matmul` and its siblings, and the tables behind its options."""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypedDict

from ..core.dtypes import F16, F32, F64, I32, DType, as_dtype
from ..functions.traced import Function, Traced
from ..operands.extensions import load_extension


class CallArguments(TypedDict, total=False):
    """What may change from one call of a plan to the next."""

    out: Any
    c: Any
    alpha: Any
    beta: Any
    bias: Any
    offsets: Any
    a_index: Any
    aux: Any
    bias_grad: Any
    a_sum: Any
    b_sum: Any
    out_scale: Any
    amax: Any
    epilogue_args: Sequence[Any]
    stream: Any
    workspace: Any


class Arguments(CallArguments, total=False):
    """The keyword arguments of `matmul`, `plan_matmul`, `supported` and the rest."""

    activation: str | Callable[..., Any] | None
    activation_grad: str | Callable[..., Any] | None
    out_dtype: Any
    compute: str | None
    fast_accum: bool
    strategy: str | None
    max_workspace: int | None
    gated: bool
    batch_invariant: bool
    epilogue: Callable[..., Any] | Traced | None


class Options(NamedTuple):
    """What is fixed in a plan."""

    activation: str | None = None
    activation_grad: str | None = None
    out_dtype: DType | None = None
    compute: str | None = None
    fast_accum: bool = False
    strategy: str | None = None
    max_workspace: int | None = None
    gated: bool = False
    batch_invariant: bool = False
    epilogue: Function | None = None
    epilogue_args: tuple[str, ...] = ()  # the kind of each


ACTIVATIONS = ("relu", "gelu", "gelu_erf", "silu")

# Each compute mode, and the real type in which it sums.
COMPUTE_MODES = dict.fromkeys(("f32", "f16x3", "tf32", "fast_f16", "fast_bf16", "bf16x9"), F32)
COMPUTE_MODES |= {"fp8": F32, "f16": F16, "f64": F64, "i32": I32}

_activation_names: dict[Callable[..., Any], str] = {}


def register_activation(fn: Callable[..., Any], name: str) -> None:
    """Let the function `fn` stand for the activation called `name`. It is never called."""
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {fn!r}")
    _activation_names[fn] = one_of("name", name, ACTIVATIONS)
    options_of.cache_clear()


def activation_name(activation: str | Callable[..., Any]) -> str:
    """The name of an activation that is given by name or as a registered function."""
    if not callable(activation):
        return one_of("activation", activation, ACTIVATIONS)
    load_extension(getattr(activation, "__module__", None) or "builtins")
    if activation not in _activation_names:
        raise ValueError(
            f"{activation!r} is not a known activation; give one of {ACTIVATIONS}, "
            "or call blasplan.register_activation(fn, name) first"
        )
    return _activation_names[activation]


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}")
    return value


def byte_count(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"max_workspace is {value!r}; it must be a whole number of bytes")
    if value < 0:
        raise ValueError(f"max_workspace is {value}; it must be 0 or more")
    return operator.index(value)


def _flag(name: str, value: Any) -> bool:
    if value not in (False, True):
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "activation": activation_name,
    "activation_grad": activation_name,
    "out_dtype": lambda value: as_dtype(value, "the result"),
    "compute": lambda value: one_of("compute", value, COMPUTE_MODES),
    "strategy": str,  # the planner, which knows the names, checks it
    "max_workspace": byte_count,
    **{name: functools.partial(_flag, name) for name in ("fast_accum", "gated", "batch_invariant")},
}


@functools.lru_cache(maxsize=256, typed=True)
def options_of(**given: Any) -> Options:
    """Check the options that a caller gave, and bring them to one spelling."""
    return Options(**{name: _PARSERS[name](value) for name, value in given.items()})
