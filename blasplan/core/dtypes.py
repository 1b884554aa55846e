"""Element types, under their NumPy and ml_dtypes names."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from .errors import Refusal, UnsupportedError


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class DType:
    """An element type. There is one instance of each, so they compare by identity."""

    name: str
    kind: Literal["float", "complex", "int", "raw"]
    bits: int
    numpy: np.dtype[Any]  # holds one element; types narrower than a byte are widened to one
    dlpack: int | None  # the DLPack type code, or None where arrays cannot have this type

    def __repr__(self) -> str:
        return self.name

    @property
    def is_fp8(self) -> bool:
        return self is E4M3 or self is E5M2

    @property
    def largest(self) -> float:
        return float((ml_dtypes.iinfo if "int" in self.name else ml_dtypes.finfo)(self.numpy).max)

    @property
    def saturation(self) -> float | None:
        """The magnitude to which a result is clamped, if it does not overflow to infinity."""
        return self.largest if self.is_fp8 else None

    def nbytes(self, count: int) -> int:
        return -(-count * self.bits // 8)


F16 = DType("float16", "float", 16, np.dtype(np.float16), 2)
BF16 = DType("bfloat16", "float", 16, np.dtype(ml_dtypes.bfloat16), 4)
F32 = DType("float32", "float", 32, np.dtype(np.float32), 2)
F64 = DType("float64", "float", 64, np.dtype(np.float64), 2)
C64 = DType("complex64", "complex", 64, np.dtype(np.complex64), 5)
C128 = DType("complex128", "complex", 128, np.dtype(np.complex128), 5)
I8 = DType("int8", "int", 8, np.dtype(np.int8), 0)
I32 = DType("int32", "int", 32, np.dtype(np.int32), 0)
E4M3 = DType("float8_e4m3fn", "float", 8, np.dtype(ml_dtypes.float8_e4m3fn), 10)
E5M2 = DType("float8_e5m2", "float", 8, np.dtype(ml_dtypes.float8_e5m2), 12)
# The rest only ever hold scales, packed values, masks, indices and pointers.
I64 = DType("int64", "raw", 64, np.dtype(np.int64), 0)
E8M0 = DType("float8_e8m0fnu", "raw", 8, np.dtype(ml_dtypes.float8_e8m0fnu), 14)
U8 = DType("uint8", "raw", 8, np.dtype(np.uint8), 1)
U32 = DType("uint32", "raw", 32, np.dtype(np.uint32), 1)
I16 = DType("int16", "raw", 16, np.dtype(np.int16), 0)
BOOL = DType("bool", "raw", 8, np.dtype(np.bool_), 6)
POSITION = DType("own_address", "raw", 8, U8.numpy, None)  # of elements that are not in memory
POINTER = DType("uint64", "raw", 64, np.dtype(np.uint64), None)
E2M1 = DType("float4_e2m1fn", "float", 4, np.dtype(ml_dtypes.float4_e2m1fn), None)
I4 = DType("int4", "int", 4, np.dtype(ml_dtypes.int4), None)  # stored plus 8, as GGUF does
BIT = DType("bit", "raw", 1, np.dtype(np.bool_), None)
# Codes that are only ever decoded, by the tables in operands/formats.py.
I3, I5, I6 = (DType(f"int{bits}", "raw", bits, U8.numpy, None) for bits in (3, 5, 6))
U2, U4, U5 = (DType(f"uint{bits}", "raw", bits, U8.numpy, None) for bits in (2, 4, 5))
NF4, IQ4 = (DType(name, "raw", 4, U8.numpy, None) for name in ("nf4", "iq4"))

EXACT = I64, I16, BOOL  # only indices, and the arrays of an epilogue function, may have these
ALL = (
    F16, BF16, F32, F64, C64, C128, I8, I32, E4M3, E5M2, E8M0, U8, U32, POINTER, E2M1, I4, BIT,
    I3, I5, I6, U2, U4, U5, NF4, IQ4, POSITION, *EXACT,
)  # fmt: skip
BY_NAME = {dtype.name: dtype for dtype in ALL}
REAL = {C64: F32, C128: F64}  # the type of each complex type's parts

_OF_ARRAYS: dict[object, DType] = {
    key: dtype for dtype in ALL if dtype.dlpack is not None for key in (dtype.name, dtype.numpy)
}
_OF_ARRAYS["float4_e2m1fn_x2"] = U8  # torch's name for a byte of two FP4 values
_MAY_BE_INT32 = "out", "the result", "c", "bias", "alpha", "beta"  # as an operand may not


def name_of(dtype: Any) -> str:
    """The name of a dtype given as a string, or as NumPy, CuPy or torch spell it."""
    if isinstance(dtype, str) and (dtype in BY_NAME or dtype in _OF_ARRAYS):
        return dtype
    try:
        return str(np.dtype(dtype))
    except TypeError:
        library, dot, name = str(dtype).rpartition(".")
        if isinstance(dtype, str) or not (dot and library.isidentifier()):
            raise TypeError(f"{dtype!r} is not a dtype; give a name such as 'float32'") from None
        return name


def as_dtype(dtype: Any, owner: str, exact: tuple[DType, ...] | None = None) -> DType:
    """The type of an array's elements. `owner` names the array in the error, and `exact` has
    those of `EXACT` that it may have."""
    found = _OF_ARRAYS.get(dtype) or _OF_ARRAYS.get(name_of(dtype))
    if found is None or (found in EXACT and found not in (exact or ())):
        types = [d for d in ALL if d.kind != "raw" and d.dlpack is not None]
        types = [d for d in types if d is not I32 or owner in _MAY_BE_INT32]
        usable = ", ".join(map(str, (I32, I64) if exact == (I64,) else [*types, *(exact or ())]))
        raise UnsupportedError(
            Refusal.DTYPE, f"{owner} has dtype {name_of(dtype)}; convert it to one of {usable}"
        )
    return found


def promote(x: DType, y: DType) -> DType:
    """The narrowest type that holds every value of both."""
    if x is y:
        return x
    pair = (x, y)
    double = F64 in pair or C128 in pair
    if x.kind == "complex" or y.kind == "complex":
        return C128 if double else C64
    if double:
        return F64
    if x.kind == y.kind == "int":
        return I32
    if x.bits != y.bits and I32 not in pair:
        return x if x.bits > y.bits else y
    return BF16 if x.bits == y.bits == 8 else F32
