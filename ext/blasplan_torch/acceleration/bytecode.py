"""What a module's code shows about it, without being run."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

# The instructions of code that only reads, calls and computes: no branch, no `with`, no `is`, and
# no store but to a local.
_STRAIGHT = (
    *("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"),
    *("STORE_FAST", "PRECALL", "CALL", "KW_NAMES", "PUSH_NULL", "BINARY_", "UNARY_NEGATIVE"),
    *("BUILD_TUPLE", "BUILD_SLICE", "UNPACK_SEQUENCE", "RETURN_VALUE", "RESUME", "POP_TOP"),
    *("SWAP", "COPY", "EXTENDED_ARG", "NOP"),
)
_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD"
_DESCRIPTIVE = "dtype", "device", "shape"  # which a quantized weight has too


def _is_in_place(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_OP" and step.argrepr.endswith("=")


@functools.cache
def _steps(code: CodeType) -> list[dis.Instruction]:
    padding = "EXTENDED_ARG", "PRECALL", "NOP"
    return [step for step in dis.get_instructions(code) if step.opname not in padding]


def is_straight(function: Any) -> bool:
    """Whether a function does the same operations on every call, and none of them in place."""
    if not inspect.isfunction(function) or function.__closure__:
        return False
    code = function.__code__
    if code.co_kwonlyargcount or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        return False
    return all(x.opname.startswith(_STRAIGHT) and not _is_in_place(x) for x in _steps(code))


def global_names(function: Any) -> list[str]:
    return sorted({x.argval for x in _steps(function.__code__) if x.opname == "LOAD_GLOBAL"})


def _may_change(step: dis.Instruction, variable: str) -> bool:
    """Whether a step might change a variable, or the tensor that it names."""
    if "_FAST" in step.opname:
        return variable in (step.argval if isinstance(step.argval, tuple) else (step.argval,))
    if step.opname in _ATTRIBUTES:
        return bool(step.argval.endswith("_"))
    return _is_in_place(step) or step.opname in ("STORE_SUBSCR", "STORE_SLICE")


def calls_on_one_input(function: Any, names: list[str]) -> Iterator[list[str]]:
    """Runs of calls `self.name(x)` of one variable, between which nothing can have changed it."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    steps = _steps(code) if code else []
    runs: dict[str, list[str]] = {}
    argument = -1
    for i, step in enumerate(steps[:-2]):
        is_call = steps[i + 1].opname.startswith("LOAD_FAST") and steps[i + 2].opname == "CALL"
        if is_call and step.opname in _ATTRIBUTES and step.argval in names:
            argument = i + 1
            runs.setdefault(steps[argument].argval, []).append(step.argval)
        elif i != argument:
            yield from [runs.pop(x) for x in list(runs) if _may_change(step, x)]
    yield from runs.values()


@functools.cache
def weights_read(cls: type) -> frozenset[str]:
    """The names of the layers whose weight a class computes with, in place of calling them."""
    found = set()
    for name, method in [item for base in cls.__mro__ for item in vars(base).items()]:
        is_setup = any(word in name for word in ("init", "reset", "resize", "tie", "embeddings"))
        if is_setup or not inspect.isfunction(method):
            continue
        code = getattr(inspect.unwrap(method), "__code__", method.__code__)
        read = [x.argval if x.opname in _ATTRIBUTES else None for x in _steps(code)]
        for layer, attribute, then in zip(read, read[1:], read[2:], strict=False):
            if layer and attribute == "weight" and then not in _DESCRIPTIVE:
                found.add(layer)
    return frozenset(found)
