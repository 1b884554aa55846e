"""Recognizing the `forward` of an MLP from its bytecode, none of which is run."""

import dis
import re
from types import FunctionType
from typing import Any, NamedTuple

_SELF = object()


class Gate(NamedTuple):
    """`activation(gate(x)) * up(x)`"""

    gate: Any
    activation: Any
    up: Any


def flattened(steps: Any) -> list[Any]:
    return [part for step in steps for part in (step if type(step) is Gate else [step])]


def _multiplied(x: Any, y: Any) -> Any:
    for activated, up in (x, y), (y, x):
        if len(activated) == len(up) + 1 > 1 and activated[:-2] == up[:-1]:
            return *up[:-1], Gate(activated[-2], activated[-1], up[-1])
    return None


def steps_of(forward: Any) -> list[Any]:
    """The name of each child that it calls in turn, with at most one `Gate` of names among them.

    It is empty for a function that does anything else, or has an instruction that is not known.
    """
    code = forward.__code__ if type(forward) is FunctionType else None
    if code is None or code.co_argcount != 2 or code.co_kwonlyargcount:
        return []
    # A tensor is the tuple of the steps that make it, in which a call is its place in `calls`.
    variables = dict(zip(code.co_varnames, (_SELF, ()), strict=False))
    stack: list[Any] = []
    calls: list[str] = []
    *body, last = dis.get_instructions(code)
    is_gated = False
    for op in body:
        types = [type(x) for x in stack[-2:]]
        if moves := re.findall("(LOAD|STORE)_FAST", op.opname):  # two, since Python 3.13
            for move, name in zip(moves, op.argval if moves[1:] else [op.argval], strict=True):
                if move == "STORE":
                    variables[name] = stack.pop()
                else:
                    stack.append(variables.get(name))
        elif op.opname in ("LOAD_METHOD", "LOAD_ATTR") and stack[-1] is _SELF:
            stack[-1] = op.argval
        elif op.opname == "CALL" and op.arg == 1 and types == [str, tuple]:
            calls.append(stack.pop(-2))
            stack[-1] += (len(calls) - 1,)
        elif op.opname == "BINARY_OP" and op.argrepr == "*" and types == [tuple] * 2:
            stack[-2:], is_gated = [None if is_gated else _multiplied(*stack[-2:])], True
        elif op.opname not in ("RESUME", "PRECALL", "NOP"):
            return []
    steps = stack[-1] if last.opname == "RETURN_VALUE" and type(stack[-1]) is tuple else ()
    is_whole = sorted(flattened(steps)) == [*range(len(calls))] and {*calls} == {*code.co_names}
    if not is_whole or is_gated != (Gate in map(type, steps)):
        return []
    return [Gate(*[calls[i] for i in x]) if type(x) is Gate else calls[x] for x in steps]
