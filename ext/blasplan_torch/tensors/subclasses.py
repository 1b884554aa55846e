"""Telling subclasses that only carry a tensor from those that give its memory another meaning.

Nothing declares which kind a class is. So one that overrides torch's operations is put to a test:
a tiny instance, with the same attributes, must compute what a plain tensor does.
"""

import contextvars
import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import blasplan as bp

from .. import _private
from .dtypes import BY_NAME

BARE = (Tensor, torch.nn.Parameter)
_DEFAULTS = {
    "__torch_function__": (
        vars(Tensor)["__torch_function__"].__func__,
        _private.disabled_torch_function,
    ),
    "__torch_dispatch__": (Tensor.__torch_dispatch__,),
    "__matmul__": (Tensor.__matmul__,),
    "__rmatmul__": (Tensor.__rmatmul__,),
}
_OPERATIONS = (torch.matmul, operator.matmul, torch.mm, functional.linear, operator.add)
_SIMPLE = (bool, int, float, str, type(None), torch.dtype)

_is_testing = contextvars.ContextVar("blasplan_torch.is_testing", default=False)


@functools.lru_cache(maxsize=256)
def is_ordinary(cls: type) -> bool:
    """Whether a class leaves torch's operations as they are."""
    methods = {name: getattr(cls, name) for name in _DEFAULTS}
    return all(getattr(f, "__func__", f) in _DEFAULTS[name] for name, f in methods.items())


def means_its_memory(x: Tensor, view: bp.ArrayView) -> bool:
    cls, state = type(x), vars(x)
    if is_ordinary(cls) or _is_testing.get():  # its `matmul` may be blasplan's
        return True
    if not all(type(value) in _SIMPLE for value in state.values()):  # it may change unseen
        return contextvars.copy_context().run(_passes, x, view)
    # A class switches its overrides off inside its own operations, and there it means its memory.
    place = _verdicts(cls, view.dtype, _private.overrides_in_force(), *state.items())
    if not place:
        place.append(contextvars.copy_context().run(_passes, x, view))
    return place[0]


@functools.lru_cache(maxsize=256)
def _verdicts(*key: Any) -> list[bool]:
    """The place for the one verdict on tensors that are alike."""
    return []


def _passes(x: Tensor, view: bp.ArrayView) -> bool:
    if _private.count_dispatch_modes():  # a mode must see the same operations on every run
        with _private.without_dispatch_modes():
            return _passes(x, view)
    _is_testing.set(True)
    dtype = BY_NAME[view.dtype]
    if dtype.itemsize == 1 or not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.float32
    plain, other = torch.tensor(
        [[[1.25, -2.5], [3.0, 0.375]], [[-1.0, 2.0], [0.5, 4.0]]], dtype=dtype, device="cpu"
    )
    try:
        with _private.without_subclass_functions():
            sample = _private.make_subclass(type(x), plain)
            for name, value in vars(x).items():
                is_alias = type(value) is Tensor and value.data_ptr() == view.pointer
                vars(sample)[name] = plain if is_alias else value
        return all(
            _are_equal(f(sample, other), f(plain, other))
            and _are_equal(f(other, sample), f(other, plain))
            for f in _OPERATIONS
        )
    except Exception:  # whatever it needs beyond its memory, blasplan would leave out
        return False


def _are_equal(found: Tensor, expected: Tensor) -> bool:
    with _private.without_subclass_functions():
        return torch.equal(found, expected)
