"""A model's own gate, as the epilogue function of its experts. The compiler traces this file.

The gate itself is traced on every call. So that nobody can tell, it must have no effects: its code
may reach only torch and `math`, and its `self` is a stand-in with the module's numbers and known
activations. Any other gate is called on the product, as before.
"""

import dis
import functools
import math
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from blasplan.frontend import constant, functions

from .. import _private
from ..autograd import transforms
from ..formulas import FUNCTIONS
from . import activations

_GLOBALS = torch, nn, nn.functional, math
_EFFECTS = "STORE", "DELETE", "IMPORT", "MAKE_FUNCTION"  # how the names of such instructions begin
_NUMBERS = {"float": 1.5, "int": 2}  # a sample of each kind

Settings = tuple[tuple[str, str | None], ...]  # for an attribute: a kind, an activation, or None


class _StandIn:
    """The compiler cannot make a `SimpleNamespace`."""


@functools.lru_cache(maxsize=256)
def _is_without_effects(function: FunctionType, code: Any) -> bool:
    for op in dis.get_instructions(code):
        if op.opname.startswith(_EFFECTS) and "FAST" not in op.opname:
            return False
        if op.opname == "LOAD_GLOBAL" and not any(
            function.__globals__.get(op.argval) is x for x in _GLOBALS
        ):
            return False
    return not (code.co_freevars or function.__defaults__ or function.__kwdefaults__)


@constant
def _names_in(function: Any) -> tuple[str, ...] | None:
    """Of the attributes that it may read, or None if it may have effects."""
    is_pure = type(function) is FunctionType and _is_without_effects(function, function.__code__)
    return function.__code__.co_names if is_pure else None


def _applied(function: Any, settings: Settings, z: Any, *numbers: Any) -> Any:
    own, rest = _StandIn(), list(numbers)
    for name, x in settings:
        setattr(own, name, rest.pop(0) if x in _NUMBERS else x and FUNCTIONS[x])
    return function(own, z)


@functools.lru_cache(maxsize=256)
def _tried(function: Any, code: Any, settings: Settings, columns: int) -> bool:
    a, b = (SimpleNamespace(shape=x, dtype="float32") for x in ((3, 1), (1, columns)))
    call = {"a": a, "b": b, "epilogue_args": [_NUMBERS[x] for _, x in settings if x in _NUMBERS]}
    try:
        traced = functions.trace(functools.partial(_applied, function, settings), call, True)
        forms = functions.result_forms(call | {"epilogue": traced})
    except Exception:  # if it is the gate's own, a call on the product raises it again
        return False
    return traced.function.container == "array" and forms[0][::2] == ((3, columns // 2), True)


@constant
def _can_be_traced(function: Any, settings: Settings, columns: int) -> bool:
    return _tried(function, function.__code__, settings, columns)


def as_epilogue(experts: Any, columns: int) -> dict[str, Any]:
    """The arguments with which a product of so many columns applies the gate, or none."""
    function, state = type(experts)._apply_gate, experts.__dict__
    names = _names_in(function)
    if names is None or "_apply_gate" in state or transforms.is_active():
        return {}
    settings: list[tuple[str, str | None]] = []
    numbers, children = [], _private.modules_of(experts)
    for name in names:
        if name in state or name in children:
            value = getattr(experts, name)
            if type(value) in (float, int):
                settings.append((name, "float" if type(value) is float else "int"))
                numbers.append(value)
            elif (known := activations.name_of(value)) or value is None:
                settings.append((name, known))
    if not _can_be_traced(function, tuple(settings), columns):
        return {}
    epilogue = functools.partial(_applied, function, tuple(settings))
    return {"epilogue": epilogue, "epilogue_args": tuple(numbers)}
