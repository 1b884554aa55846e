"""A call's operands and arguments, as tensors and constants. The compiler traces this file.

`kwargs` are the keyword arguments of `bp.matmul`, less those that are None.
"""

import functools
import json
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend import Methods, Oriented, constant
from blasplan.frontend.arguments import TERMS, dtype_name

from .dtypes import BY_NAME, NAMES, autocast_dtype, result_name
from .memory import on_stream
from .subclasses import BARE

# What a quantized operand has besides its values, with the types in an operator's schema.
FIELDS = {
    "scales": "Tensor?",
    "global_scale": "Tensor?",
    "zero_points": "Tensor?",
    "scheme": "str?",
    "dtype": "ScalarType?",
    "is_transposed": "bool",
}
_KEYS = {name: tuple([f"{name}_{field}" for field in FIELDS]) for name in "ab"}
_WIDER_THAN_FLOAT16 = torch.bfloat16, torch.float32, torch.float64


class PackedOperand:
    """A quantized operand. It answers as the tensor that it stands for would."""

    def __init__(self, arrays: Any, scheme: str, dtype: torch.dtype, is_transposed: bool) -> None:
        self.arrays = arrays  # the values, the scales, and a global scale and zero points or None
        self.scheme, self.dtype, self.is_transposed = scheme, dtype, is_transposed

    @property
    def device(self) -> Any:
        return self.arrays[0].device

    @property
    def shape(self) -> tuple[int, ...]:
        values, scales, *_ = self.arrays
        shape = scheme_of(self.scheme).logical_shape(tuple(values.shape), tuple(scales.shape))
        return (*shape[:-2], *shape[:-3:-1]) if self.is_transposed else shape

    @property
    def mH(self) -> "PackedOperand":
        return PackedOperand(self.arrays, self.scheme, self.dtype, not self.is_transposed)

    def as_row(self) -> "PackedOperand":
        """A vector as a matrix."""
        values, scales, overall, zeros = self.arrays
        scales = scales[None] if scales.ndim else scales[None, None]
        arrays = values[None], scales, overall, None if zeros is None else zeros[None]
        return PackedOperand(arrays, self.scheme, self.dtype, False)


Operand = Tensor | PackedOperand


@bp.stored.register
def _stored(x: PackedOperand) -> bp.Plain | bp.Packed:
    assert not x.is_transposed
    values, scales, *optional = x.arrays
    return bp.Packed(values, scales, scheme_of(x.scheme), NAMES[x.dtype], *optional)


def for_blasplan(x: Any) -> Any:
    """An operand as blasplan's own functions take it."""
    return Oriented("T", x.mH) if type(x) is PackedOperand and x.is_transposed else x


@constant
def _dumped(*fields: Any) -> str:
    return json.dumps(fields)


def text_of(scheme: bp.QuantScheme) -> str:
    """Each field is read here, so that a graph is guarded by it. No extent may stay a symbol."""
    block = scheme.block
    sizes = None if block is None else tuple([n if n is None else operator.index(n) for n in block])
    return _dumped(
        scheme.value, sizes, scheme.scale, scheme.global_scale, scheme.store, bool(scheme.partial)
    )


_cached_text_of = functools.lru_cache(maxsize=256)(text_of)


@functools.lru_cache(maxsize=256)
def scheme_of(text: str | bytes) -> bp.QuantScheme:
    return bp.QuantScheme(*json.loads(text))


def packed(q: Any, flag: str) -> PackedOperand:
    """Of a `Packed`, or of a `Quantized` while that is traced. Its elements are real."""
    arrays = q.values, q.scales, q.global_scale, q.zero_points
    if torch.compiler.is_dynamo_compiling():
        return PackedOperand(arrays, text_of(q.scheme), BY_NAME[q.dtype], flag in "TC")
    dtype = BY_NAME[dtype_name(q.dtype)]
    return PackedOperand(arrays, _cached_text_of(q.scheme), dtype, flag in "TC")


def arrays_in(*operands: Any) -> list[Any]:
    """The arrays of those operands that are quantized."""
    found = [x for x in operands if isinstance(x, PackedOperand)]
    return [array for x in found for array in x.arrays if array is not None]


def flattened(a: Operand, b: Operand, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call by the names of the operator's inputs. A quantized operand's own has its values."""
    named = {**kwargs, "a": a, "b": b}
    for name, x in ("a", a), ("b", b):
        if isinstance(x, PackedOperand):
            named[name], fields = x.arrays[0], (*x.arrays[1:], x.scheme, x.dtype, x.is_transposed)
            named.update({k: y for k, y in zip(_KEYS[name], fields, strict=True) if y is not None})
    return named


def assembled(named: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The reverse of `flattened`. It takes the operands out of `named`, which leaves `kwargs`."""
    operands = []
    for name, keys in _KEYS.items():
        x = named.pop(name)
        if keys[0] in named:
            *arrays, scheme, dtype, is_transposed = [named.pop(key, None) for key in keys]
            x = PackedOperand((x, *arrays), scheme, dtype, bool(is_transposed))
        operands.append(x)
    return operands[0], operands[1], named


def peel(x: Any, unwrap: Callable[[Any], tuple[str, Any]]) -> tuple[str, Any]:
    """The flag that the wrappers around `x` add up to, and what is inside them."""
    transposed = conjugated = False
    while type(x) not in BARE:
        flag, parent = (x.flag, x.parent) if type(x) is Oriented else unwrap(x)
        transposed, conjugated = transposed != (flag in "TC"), conjugated != (flag in "RC")
        if parent is x:
            break
        x = parent
    return "NTRC"[transposed + 2 * conjugated], x


def oriented(flag: str, parent: Any) -> Any:
    """torch's own view for a flag, which autograd follows."""
    parent = parent.mT if flag in "TC" else parent
    return parent.conj() if flag in "RC" else parent


def cast(x: Any, stream: Any) -> Any:
    """An operand or a term as autocast would have it."""
    if not isinstance(x, (Tensor, PackedOperand)) or (dtype := autocast_dtype(x)) is x.dtype:
        return x
    if isinstance(x, PackedOperand):
        return PackedOperand(x.arrays, x.scheme, dtype, x.is_transposed)
    return x.to(dtype) if stream is None else on_stream(stream, x.device, x.to, dtype)


def autocast(a: Operand, b: Operand, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    stream = kwargs.get("stream")
    terms = {name: cast(kwargs[name], stream) for name in TERMS if name in kwargs}
    return cast(a, stream), cast(b, stream), {**kwargs, **terms}


def needs_gradient(*values: Any) -> bool:
    for x in values:
        if isinstance(x, Tensor) and x.requires_grad:
            return torch.is_grad_enabled()
    return False


def narrows_to_float16(a: Operand, b: Operand, kwargs: dict[str, Any]) -> bool:
    """Whether a float16 result comes of wider numbers, whose range the backward pass needs."""
    terms = [kwargs.get(name) for name in (*TERMS, "alpha") if "activation" in kwargs]
    types = [a.dtype, b.dtype, *[x.dtype for x in terms if isinstance(x, Tensor)]]
    return result_name(a.dtype, b.dtype, kwargs.get("out_dtype")) == "float16" and any(
        dtype in _WIDER_THAN_FLOAT16 for dtype in types
    )


# torch cannot gather these types on every device.
_STAND_INS = {torch.uint32: torch.int32, torch.float4_e2m1fn_x2: torch.uint8}


def _select(x: Tensor, index: tuple[Any, ...]) -> Tensor:
    if x.dtype not in _STAND_INS:
        return x[index]
    part = x.view(_STAND_INS[x.dtype])[index]
    # Inductor cannot write these types either, and a `Quantized` takes their stand-ins.
    return part if torch.compiler.is_dynamo_compiling() else part.view(x.dtype)


def _move(x: Tensor, device: Any, non_blocking: bool) -> Tensor:
    if not isinstance(device, str | int | torch.device):
        raise TypeError(f"device is a {type(device).__name__}; give one such as 'cuda' or x.device")
    return x.to(device=device, non_blocking=non_blocking)


METHODS = Methods(_select, _move)  # how a `Quantized` indexes and moves its tensors
