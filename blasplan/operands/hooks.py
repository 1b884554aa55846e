"""The three hooks by which a type becomes an operand: orientation twice, and storage."""

import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, ParamSpec, Self, TypeVar

from ..core.errors import OrientationError
from .extensions import load_extensions_for
from .schemes import QuantScheme
from .tracing import untraced

P = ParamSpec("P")
R = TypeVar("R")

# A flag's position holds its meaning: bit 0 transposes and bit 1 conjugates.
FLAGS = ("N", "T", "R", "C")
_HOW_TO_PASS = {
    "N": "bare",
    "T": "in batched_transpose()",
    "C": "in batched_adjoint()",
    "R": "in both batched_transpose() and batched_adjoint()",
}
_MAX_NESTING = 64

# What the hot path has learnt about each type. Any registration empties it.
learnt: dict[type | None, Any] = {}


class Hook(Generic[P, R]):
    """A `functools.singledispatch` function that the hot path can go around while it is unused."""

    def __init__(self, default: Callable[P, R]) -> None:
        functools.update_wrapper(self, default)
        self.default = default
        self._registrar = functools.singledispatch(default)
        self._dispatcher = functools.singledispatch(default)
        self.registry = self._registrar.registry

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if not args:
            raise TypeError(f"{self.default.__name__} takes its operand by position")
        return self.dispatch(type(args[0]))(*args, **kwargs)

    def dispatch(self, cls: type) -> Callable[..., R]:
        """The implementation that serves `cls`."""
        load_extensions_for(cls)
        return self._dispatcher.dispatch(cls)

    def register(self, cls: Any, func: Callable[..., R] | None = None) -> Any:
        """Add an implementation, in any of the ways that `singledispatch` allows."""
        result = self._registrar.register(cls, func)
        if func is None and result is not cls:
            return functools.partial(self.register, cls)
        # A dispatcher fails if it gains an entry while another thread is looking a type up.
        dispatcher = functools.singledispatch(self.default)
        for entry in self.registry.copy().items():
            dispatcher.register(*entry)
        self._dispatcher = dispatcher
        learnt.clear()
        return result


@Hook
def unwrap_op(x: Any, /) -> tuple[str, Any]:
    """Peel one wrapper off `x` and return `(flag, parent)`; a bare array gives `("N", x)`.

    The flag is "N" (as it is), "T" (transposed), "C" (transposed and conjugated) or "R"
    (conjugated). Teach it a new wrapper with `@unwrap_op.register(MyWrapper)`.
    """
    return "N", x


def compose(outer: str, inner: str) -> str:
    return FLAGS[FLAGS.index(outer) ^ FLAGS.index(inner)]


def peel(x: Any) -> tuple[str, Any]:
    """Peel every wrapper off `x`."""
    total = "N"
    for _ in range(_MAX_NESTING):
        flag, parent = unwrap_op(x)
        if flag not in FLAGS:
            raise ValueError(
                f"unwrap_op gave the flag {flag!r} for a {type(x).__name__}; "
                f"it must give one of {FLAGS}"
            )
        total = compose(total, flag)
        if parent is x:
            return total, x
        x = parent
    raise ValueError(f"unwrap_op keeps finding wrappers in a {type(x).__name__}, and no array")


def checked_unwrap(x: Any, trans: str, name: str) -> Any:
    """Strip the wrappers off `x`, which must add up to the flag `trans`, and return the parent."""
    flag, parent = peel(x)
    if flag != trans:
        raise OrientationError(
            f"{name} has orientation {flag!r}, but the plan was made for {trans!r}; "
            f"pass it {_HOW_TO_PASS.get(trans, 'as planned')}, or make another plan"
        )
    return parent


class Applied:
    """An operand whose `apply_operand` has run, and given `parent`. No hook runs on it again."""

    __slots__ = ("flag", "parent")

    def __init__(self, flag: str, parent: Any) -> None:
        self.flag = flag
        self.parent = parent


@unwrap_op.register
def _(x: Applied) -> tuple[str, Any]:
    return x.flag, x.parent


@Hook
def apply_operand(x: Any, /, trans: str, name: str) -> Any:
    """Return the parent of operand `name` for a plan made with the flag `trans`."""
    checked_unwrap(x, trans, name)
    if type(x) is Applied:
        return x.parent
    flag, parent = unwrap_op(x)  # one layer at a time, as an inner one may have a hook of its own
    return x if parent is x else apply_operand(parent, compose(trans, flag), name)


_APPLY_HOOKS = apply_operand.registry  # the default, and any that are registered


def unhooked(x: Any) -> Any:
    """An operand in a form on which no `apply_operand` runs, for a call that is part of another."""
    if len(_APPLY_HOOKS) == 1 or type(x) is Applied:
        return x
    flag, parent = peel(x)
    is_hooked = any(
        apply_operand.dispatch(type(y)) is not apply_operand.default for y in (x, parent)
    )
    return Applied(flag, parent) if is_hooked else x


class Plain(NamedTuple):
    """Storage in which each element of `array` is the number it appears to be."""

    array: Any


class _Parts(NamedTuple):
    values: Any
    scales: Any
    scheme: QuantScheme
    dtype: Any
    global_scale: Any = None


class Packed(_Parts):
    """Storage as quantized `values` and `scales`, laid out by `scheme`, standing for `dtype`.

    It unpacks into five, so `zero_points` is an attribute and no member of the tuple.
    """

    zero_points: Any = None

    def __new__(
        cls,
        values: Any,
        scales: Any,
        scheme: QuantScheme,
        dtype: Any,
        global_scale: Any = None,
        zero_points: Any = None,
    ) -> Self:
        self = tuple.__new__(cls, (values, scales, scheme, dtype, global_scale))
        self.zero_points = zero_points
        return self

    def _asdict(self) -> dict[str, Any]:
        extra = {} if self.zero_points is None else {"zero_points": self.zero_points}
        return super()._asdict() | extra

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._asdict() | changes)

    __replace__ = _replace

    @property
    def arrays(self) -> dict[str, Any]:
        """The arrays that it has, by name."""
        parts = self._asdict().items()
        return {name: x for name, x in parts if name not in ("scheme", "dtype") and x is not None}

    @property
    def shape(self) -> tuple[int, ...]:
        return self.scheme.logical_shape(tuple(self.values.shape), tuple(self.scales.shape))


@Hook
def stored(x: Any, /) -> Plain | Packed:
    """Say how `x` is stored, or raise `UnsupportedError`. Register it for a new container."""
    return Plain(x)


@untraced
def is_plain(x: Any) -> bool:
    """Whether the memory behind `x`, wrapped or not, holds elements of `x.dtype`."""
    return isinstance(stored(peel(x)[1]), Plain)


def is_exotic(x: Any) -> bool:
    """Whether `x`, wrapped or not, is stored as something other than its `dtype`."""
    return not is_plain(x)
