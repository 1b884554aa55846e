"""The operator `blasplan::quantized_matmul`: `blasplan::matmul`, with quantized operands.

It takes the inputs of that one, with values as `a` or `b`, and then their other fields.
"""

from typing import Any

import torch
from torch import Tensor

from . import ops
from .packed import FIELDS, Operand, PackedOperand

_COUNT = len(FIELDS) - 1
PLAIN = (None, None, None, None, None, False)
_MORE = [f"{kind} {x}_{name}" for x in "ab" for name, kind in [*FIELDS.items()][1:]]
INPUTS = ", ".join([ops.INPUTS, *_MORE])


def _fields(x: Operand) -> tuple[Any, ...]:
    return x.fields if isinstance(x, PackedOperand) else (x, *PLAIN)


def _operand(first: Tensor, rest: tuple[Any, ...]) -> Operand:
    return first if rest[0] is None else PackedOperand(first, *rest)


def gathered(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The inputs as those of `blasplan::matmul`, with each operand in one piece."""
    a, b, *rest = inputs[: -2 * _COUNT]
    return _operand(a, inputs[-2 * _COUNT : -_COUNT]), _operand(b, inputs[-_COUNT:]), *rest


@torch.library.custom_op(
    "blasplan::quantized_matmul",
    mutates_args=(),
    schema=f"({INPUTS}) -> (Tensor, Tensor)",
)
def quantized_matmul(*inputs: Any) -> tuple[Tensor, Tensor]:
    return ops.run(*gathered(inputs))


@quantized_matmul.register_fake
def _(*inputs: Any) -> tuple[Tensor, Tensor]:
    return ops.fake(*gathered(inputs))


def inputs_of(a: Operand, b: Operand, given: dict[str, Any], keep_aux: bool) -> tuple[Any, ...]:
    left, right, rest = _fields(a), _fields(b), ops.other_inputs(a, b, given, keep_aux)
    return left[0], right[0], *rest, *left[1:], *right[1:]


def call_matmul(a: Operand, b: Operand, given: dict[str, Any], keep_aux: bool) -> Tensor:
    out: Tensor = quantized_matmul(*inputs_of(a, b, given, keep_aux))[0]
    return out
