"""A quantized operand as tensors and constants. The compiler traces this file."""

import functools
import json
import operator
from typing import Any

import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend import constant
from blasplan.frontend.arguments import dtype_name

from .dtypes import BY_NAME, NAMES

# An operand's fields, with their types in an operator's schema.
FIELDS = {
    "values": "Tensor",
    "scales": "Tensor?",
    "global_scale": "Tensor?",
    "zero_points": "Tensor?",
    "scheme": "str?",
    "dtype": "ScalarType?",
    "is_transposed": "bool",
}


class PackedOperand:
    """It answers as the tensor that it stands for would, and is an operand of `bp.matmul`."""

    def __init__(
        self,
        values: Tensor,
        scales: Tensor,
        global_scale: Tensor | None,
        zero_points: Tensor | None,
        scheme: str,
        dtype: torch.dtype,
        is_transposed: bool,
    ) -> None:
        self.arrays = values, scales, global_scale, zero_points
        self.scheme, self.dtype, self.is_transposed = scheme, dtype, is_transposed

    @property
    def fields(self) -> tuple[Any, ...]:
        return (*self.arrays, self.scheme, self.dtype, self.is_transposed)

    def named_fields(self, name: str) -> dict[str, Any]:
        return {f"{name}.{part}": x for part, x in zip(FIELDS, self.fields, strict=True)}

    @property
    def device(self) -> torch.device:
        return self.arrays[0].device

    @property
    def shape(self) -> tuple[int, ...]:
        values, scales, *_ = self.arrays
        shape = scheme_of(self.scheme).logical_shape(tuple(values.shape), tuple(scales.shape))
        return (*shape[:-2], *shape[:-3:-1]) if self.is_transposed else shape

    def new_empty(self, shape: Any, dtype: torch.dtype | None = None) -> Tensor:
        return self.arrays[0].new_empty(shape, dtype=dtype or self.dtype)

    def transposed(self) -> "PackedOperand":
        return PackedOperand(*self.arrays, self.scheme, self.dtype, not self.is_transposed)

    def standing_for(self, dtype: torch.dtype) -> "PackedOperand":
        return PackedOperand(*self.arrays, self.scheme, dtype, self.is_transposed)

    def is_stored_as(self, scheme: bp.QuantScheme, dtype: str) -> bool:
        return self.scheme == text_of(scheme) and NAMES[self.dtype] == dtype

    def as_row(self) -> "PackedOperand":
        """A vector as a matrix."""
        values, scales, overall, zeros = self.arrays
        scales = scales[None] if scales.ndim else scales[None, None]
        zeros = None if zeros is None else zeros[None]
        return PackedOperand(values[None], scales, overall, zeros, self.scheme, self.dtype, False)


Operand = Tensor | PackedOperand


@bp.unwrap_op.register
def _unwrap(x: PackedOperand) -> tuple[str, Any]:
    return ("T", x.transposed()) if x.is_transposed else ("N", x)


@bp.stored.register
def _stored(x: PackedOperand) -> bp.Plain | bp.Packed:
    values, scales, *optional = x.arrays
    return bp.Packed(values, scales, scheme_of(x.scheme), NAMES[x.dtype], *optional)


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


_known_text = functools.lru_cache(maxsize=256)(text_of)


@functools.lru_cache(maxsize=256)
def scheme_of(text: str | bytes) -> bp.QuantScheme:
    return bp.QuantScheme(*json.loads(text))


def from_storage(x: bp.Packed, flag: str) -> PackedOperand:
    """The elements are real, so only a flag's transposition counts."""
    dtype = BY_NAME[dtype_name(x.dtype, "the quantized array")]
    arrays = x.values, x.scales, x.global_scale, x.zero_points
    return PackedOperand(*arrays, _known_text(x.scheme), dtype, flag in "TC")


def from_traced(q: bp.Quantized, flag: str) -> PackedOperand:
    q = bp.Quantized.to(q)  # without what a subclass overrides, which `stored` ignores too
    arrays = q.values, q.scales, q.global_scale, q.zero_points
    return PackedOperand(*arrays, text_of(q.scheme), BY_NAME[q.dtype], flag in "TC")


def arrays_in(*operands: Any) -> list[Any]:
    """The arrays of those operands that are quantized."""
    packed = [x for x in operands if isinstance(x, PackedOperand)]
    return [array for x in packed for array in x.arrays if array is not None]
