"""The geometry of quantized storage: where each value and each scale sits."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal

from ..core.dtypes import (
    BF16,
    BY_NAME,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    F16,
    F32,
    I4,
    I8,
    NF4,
    DType,
    name_of,
)
from ..core.errors import Refusal, UnsupportedError
from .formats import BIASES, LEVELS, RECORDS, STORES, Format
from .tracing import untraced

Shape = tuple[int, ...]

# Each store, and the type of the array that holds the values.
_ORDERED = "halves", "runs", "planes"  # the stores that reorder values
_STORES = {"native": None, "bytes": "uint8", "words": "uint32"} | dict.fromkeys(_ORDERED, "uint8")
_VALUE_TYPES = [dtype.name for dtype in (E4M3, E5M2, *BIASES, *LEVELS)]
_WRITTEN_TYPES = [dtype.name for dtype in (E4M3, E5M2, I8, E2M1, I4)]
_SCALE_TYPES = [*(dtype.name for dtype in (F32, F16, BF16, E4M3, E8M0)), *RECORDS]


@dataclass(frozen=True)
class QuantScheme:
    """How a quantized array is stored. An element is `(value - zero_point) * scale * global_scale`.

    - `value`, `scale`: the types of a value and of a block's scale. The scale may also be one of
      GGUF's records, such as "q4_k": bytes with a scale and a minimum for each part of a block.
    - `block`: a block's extents along the last two axes, where None is the whole axis. None in
      place of the pair makes the whole array one block.
    - `global_scale`: the type of a second scale for the whole array, if there is one.
    - `store`: "native" has one value to an element. "bytes" and "words" pack neighbours along the
      last axis into uint8 or uint32, lowest bits first. "halves" is GGUF's order for a block of
      32: its first half lies in the low nibbles of 16 bytes, and its second half in the high.
      "runs" has that order in every 32 values of a longer block. "planes" is for GGUF's K types.
    - `partial`: whether the last block along an axis may be cut short.
    """

    value: str
    block: tuple[int | None, int | None] | None
    scale: str = "float32"
    global_scale: str | None = None
    store: Literal["native", "bytes", "words", "halves", "runs", "planes"] = "native"
    partial: bool = False

    @untraced
    def __post_init__(self) -> None:
        for name in ("value", "scale", "global_scale"):
            given = getattr(self, name)
            if given is not None and not (isinstance(given, str) and given in RECORDS):
                object.__setattr__(self, name, name_of(given))
        if self.value not in BY_NAME:
            raise ValueError(f"value is {self.value!r}; it must be one of {_VALUE_TYPES}")
        if self.store not in _STORES:
            raise ValueError(f"store is {self.store!r}; it must be one of {list(_STORES)}")
        if self.block is not None:
            given = self.block if isinstance(self.block, Sequence) else ()
            block = tuple(None if size is None else operator.index(size) for size in given)
            if len(block) != 2 or any(size is not None and size < 1 for size in block):
                raise ValueError(f"block is {self.block}; it must be two extents, or None for all")
            object.__setattr__(self, "block", block)

    def __str__(self) -> str:
        """Its name, or that of the most similar built-in scheme and whatever differs from it."""
        if self.value not in _WRITTEN_TYPES:  # so none of those is similar
            names = [name for name, known in GGUF.items() if known == self]
            rest = [f"{f.name}={x}" for f in fields(self)[1:] if (x := vars(self)[f.name])]
            return names[0] if names else f"{self.value}({', '.join(rest)})"
        differences = {
            name: [f"{k}={v}" for k, v in vars(self).items() if v != getattr(known, k)]
            for name, known in NAMED.items()
        }
        name = min(NAMED, key=lambda n: (len(differences[n]), NAMED[n].block != self.block))
        return f"{name}({', '.join(differences[name])})" if differences[name] else name

    @property
    def value_type(self) -> DType:
        return BY_NAME[self.value]

    @property
    def values_dtype(self) -> str:
        """The dtype of the array of values."""
        return _STORES[self.store] or self.value

    @property
    def scales_dtype(self) -> str:
        """The dtype of the array of scales."""
        return "uint8" if self.scale in RECORDS else self.scale

    @property
    def format(self) -> Format:
        """Where the bits lie, for a scheme that is supported."""
        store, record = STORES[self.store, self.value_type.bits], RECORDS.get(self.scale)
        return Format(self.value_type, store, record, self._width or 1 if record else 1)

    @property
    def _width(self) -> int | None:
        return self.block[1] if self.block else None

    @property
    def _unit(self) -> tuple[int, int]:
        """A number of values that fill whole elements of their array, and that of the elements."""
        if store := self.store in _ORDERED and STORES.get((self.store, self.value_type.bits)):
            return store.unit, self.value_type.nbytes(store.unit)
        return self.packing, 1

    @property
    def packing(self) -> int:
        """How many values one element of the array of values holds."""
        return max(1, BY_NAME[self.values_dtype].bits // self.value_type.bits)

    def block_dims(self, shape: Shape) -> Shape:
        """The extent of a block along each axis of an array of this logical shape."""
        sizes = (None,) * len(shape) if self.block is None else (1,) * len(shape) + self.block
        sizes = sizes[len(sizes) - len(shape) :]
        for extent, size in zip(shape, sizes, strict=True):
            if size and extent % size and not self.partial:
                raise ValueError(
                    f"{self} needs whole blocks of {size}, but the shape {tuple(shape)} has an "
                    f"axis of {extent}; pad it to {extent + -extent % size}"
                )
        return tuple(size or max(extent, 1) for extent, size in zip(shape, sizes, strict=True))

    def zero_points_shape(self, shape: Shape) -> Shape:
        """The shape of the array of zero points, if there is one: one entry for each block."""
        if self.block is None:
            return ()
        return tuple(-(-n // size) for n, size in zip(shape, self.block_dims(shape), strict=True))

    def scales_shape(self, shape: Shape) -> Shape:
        """The shape of the array of scales: one entry for each block, or a record's bytes."""
        record = RECORDS.get(self.scale)
        return self.zero_points_shape(shape) + ((record.size,) if record else ())

    def values_shape(self, shape: Shape) -> Shape:
        """The shape of the array of values."""
        self.block_dims(shape)
        if not shape:
            raise ValueError("a quantized array needs at least one axis")
        unit, elements = self._unit
        if shape[-1] % unit:
            raise ValueError(
                f"{self} needs a last axis that is a multiple of {unit}, "
                f"but the shape is {tuple(shape)}"
            )
        return (*shape[:-1], shape[-1] // unit * elements)

    def logical_shape(self, values: Shape, scales: Shape) -> Shape:
        """The shape that values of this shape stand for.

        Values may come as `(..., blocks, elements of one block)`, so that a format that puts
        each scale beside its block needs no copy.
        """
        if not values:
            raise ValueError("a quantized array needs at least one axis")
        unit, elements = self._unit
        width = -(-values[-1] * unit // elements)
        grid = scales[:-1] if self.scale in RECORDS else scales
        if grid and values[:-1] == grid and self.block == (1, width) and not self.partial:
            return (*values[:-2], values[-2] * width)
        return (*values[:-1], width)

    def require_support(self) -> None:
        """Raise `UnsupportedError` unless blasplan can compute with this scheme."""
        width, bits, record = self._width, self.value_type.bits, RECORDS.get(self.scale)
        has_any_width = self.value_type is NF4  # its blocks run on from one row into the next
        if self.packing > 1 and width is not None and width % self.packing and not has_any_width:
            raise UnsupportedError(
                Refusal.SCALE_AXIS,
                f"blocks of {self.block} do not run along the packed last axis; store the array "
                "with its blocks along that axis, and pass it through batched_transpose()",
            )
        stores = [store for store, size in STORES if size == bits]
        unit = self._unit[0] if self.store in _ORDERED else 1
        needs = {
            f"a value type among {_VALUE_TYPES}": self.value in _VALUE_TYPES,
            f"a scale type among {_SCALE_TYPES}": self.scale in _SCALE_TYPES,
            "a float32 global scale": self.global_scale in (None, F32.name),
            f"{bits}-bit values to be packed in a store among {stores}": self.store in stores,
            "4-bit blocks to be a multiple of 8 wide": bits != 4
            or (width or 8) % 8 == 0
            or has_any_width,
            f"blocks to be a multiple of {unit} wide in this store": (width or unit) % unit == 0,
            "whole blocks of (1, 32) for the store 'halves'": self.store != "halves"
            or (self.block, self.partial) == ((1, 32), False),
            "whole blocks of (1, 256) under a record with parts, and else of (1, 32)": not record
            or (self.block, self.partial) == ((1, 256 if record.scales else 32), False),
            "one of GGUF's stores, and no global scale, with a record": not record
            or (unit > 1 and not self.global_scale),
        }
        for need, met in needs.items():
            if not met:
                raise UnsupportedError(Refusal.SCHEME, f"blasplan needs {need}, unlike {self}")

    def require_writable(self) -> None:
        """Raise `UnsupportedError` unless blasplan can also quantize to this scheme."""
        self.require_support()
        is_usual = self.value in _WRITTEN_TYPES and self.scale not in RECORDS
        if not is_usual or self.store in ("runs", "planes"):
            raise UnsupportedError(
                Refusal.SCHEME,
                f"blasplan reads {self}, but cannot quantize to it; use one of blasplan.schemes",
            )


FP8_TENSOR = QuantScheme(E4M3.name, None)
FP8_MATRIX = QuantScheme(E4M3.name, (None, None))
FP8_ROW = QuantScheme(E4M3.name, (1, None))
FP8_1x128 = QuantScheme(E4M3.name, (1, 128), partial=True)
FP8_128x128 = QuantScheme(E4M3.name, (128, 128), partial=True)
INT8_ROW = QuantScheme(I8.name, (1, None))
MXFP8 = QuantScheme(E4M3.name, (1, 32), E8M0.name)
MXFP4 = QuantScheme(E2M1.name, (1, 32), E8M0.name, store="bytes")
NVFP4 = QuantScheme(E2M1.name, (1, 16), E4M3.name, F32.name, store="bytes")
Q4_0 = QuantScheme(I4.name, (1, 32), F16.name, store="halves")
Q8_0 = QuantScheme(I8.name, (1, 32), F16.name)
Q8_1 = QuantScheme(I8.name, (1, 32), F32.name)

NAMED = {name: value for name, value in globals().items() if isinstance(value, QuantScheme)}

# By GGUF's names for them.
GGUF = {
    "Q4_0": Q4_0,
    "Q4_1": QuantScheme("uint4", (1, 32), "q4_1", store="halves"),
    "Q5_0": QuantScheme("int5", (1, 32), F16.name, store="halves"),
    "Q5_1": QuantScheme("uint5", (1, 32), "q4_1", store="halves"),
    "Q8_0": Q8_0,
    "Q2_K": QuantScheme("uint2", (1, 256), "q2_k", store="planes"),
    "Q3_K": QuantScheme("int3", (1, 256), "q3_k", store="planes"),
    "Q4_K": QuantScheme("uint4", (1, 256), "q4_k", store="planes"),
    "Q5_K": QuantScheme("uint5", (1, 256), "q4_k", store="planes"),
    "Q6_K": QuantScheme("int6", (1, 256), "q6_k", store="planes"),
    "IQ4_NL": QuantScheme("iq4", (1, 32), F16.name, store="halves"),
    "IQ4_XS": QuantScheme("iq4", (1, 256), "iq4_xs", store="runs"),
    "MXFP4": replace(MXFP4, store="halves"),
}
