"""Packed formats as data: where the bits of each value and each scale lie, and what they mean.

Both engines decode from these tables, in `dequantize` and in a product alike.
"""

from typing import NamedTuple

from ..core.dtypes import E2M1, I3, I4, I5, I6, I8, IQ4, NF4, U2, U4, U5, U8, DType


class Plane(NamedTuple):
    """Some bits of every code. `run` neighbours lie in as many bytes, from the byte `start` on.

    The next `run` take the next higher bits of the same bytes, until those are full.
    """

    bits: int
    run: int
    start: int = 0

    def place(self, index: int) -> int:
        """The position, in bits, of this plane's part of a code."""
        layer, within = divmod(index, self.run)
        group, level = divmod(layer, 8 // self.bits)
        return 8 * (self.start + group * self.run + within) + level * self.bits


class Store(NamedTuple):
    """How every `unit` values fill whole bytes. The first plane has a code's lowest bits."""

    unit: int
    planes: tuple[Plane, ...]


_BYTES, _NIBBLES = Store(1, (Plane(8, 1),)), Store(2, (Plane(4, 1),))
_HALVES = Store(32, (Plane(4, 16),))

# By a scheme's store and the bits of its values.
STORES = {
    ("native", 8): _BYTES,
    ("bytes", 8): _BYTES,
    ("words", 8): _BYTES,
    ("bytes", 4): _NIBBLES,
    ("words", 4): _NIBBLES,
    ("halves", 4): _HALVES,
    ("runs", 4): _HALVES,
    ("halves", 5): Store(32, (Plane(4, 16, 4), Plane(1, 1))),
    ("planes", 2): Store(256, (Plane(2, 32),)),
    ("planes", 3): Store(256, (Plane(2, 32, 32), Plane(1, 32))),
    ("planes", 4): Store(256, (Plane(4, 32),)),
    ("planes", 5): Store(256, (Plane(4, 32, 32), Plane(1, 32))),
    ("planes", 6): Store(256, (Plane(4, 64), Plane(2, 32, 128))),
}

# An integer is its code less this. That of int8 is so once its highest bit is flipped.
BIASES = {I3: 4, I4: 8, I5: 16, I6: 32, I8: 128, U2: 0, U4: 0, U5: 0, U8: 0}

# The value of each code.
LEVELS: dict[DType, tuple[float, ...]] = {
    E2M1: (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6),
    IQ4: (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    NF4: (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
}  # fmt: skip

# A small integer in a record, as the position and the width of its low bits, then of its high ones.
Field = tuple[int, int, int, int]


class Record(NamedTuple):
    """The bytes that hold a block's scales, where one number is not enough.

    A block has equal parts, each with an integer for its scale and perhaps one for its minimum:

        element = value * (d * scales[part]) + sign * (m * minima[part])

    `d` and `m` are float16, at these bytes. Without any integers, the block is one part.
    """

    size: int
    d: int
    m: int = 0
    sign: int = 0  # 0 where there is no minimum
    scales: tuple[Field, ...] = ()
    minima: tuple[Field, ...] = ()
    bias: int = 0  # taken from the integer of each scale
    flip: int = 0  # the bits of it that are flipped before that

    @property
    def parts(self) -> int:
        return len(self.scales) or 1


def _fields(indices: range, low: Plane, high: Plane | None = None) -> tuple[Field, ...]:
    return tuple(
        (low.place(i), low.bits, *((high.place(i), high.bits) if high else (0, 0))) for i in indices
    )


def _six_bits(whole: int, nibble: int) -> tuple[Field, ...]:
    """Four have a byte each, whose top two bits complete the nibbles of the other four."""
    first = [(8 * (whole + i), 6, 0, 0) for i in range(4)]
    return (*first, *[(8 * (12 + i) + nibble, 4, 8 * (whole + i) + 6, 2) for i in range(4)])


# Each is a block of the GGUF type of that name, less its values.
RECORDS = {
    "q4_1": Record(4, 0, 2, 1),
    "q2_k": Record(
        20, 16, 18, -1, _fields(range(16), Plane(4, 16)), _fields(range(16, 32), Plane(4, 16))
    ),
    "q3_k": Record(14, 12, scales=_fields(range(16), Plane(4, 8), Plane(2, 4, 8)), bias=32),
    "q4_k": Record(16, 0, 2, -1, _six_bits(4, 0), _six_bits(8, 4)),
    "q6_k": Record(18, 16, scales=_fields(range(16), Plane(8, 1)), bias=128, flip=128),
    "iq4_xs": Record(8, 0, scales=_fields(range(8), Plane(4, 1, 4), Plane(2, 1, 2)), bias=32),
}


class Format(NamedTuple):
    """All that it takes to decode, given where the arrays lie."""

    value: DType
    store: Store = _BYTES
    record: Record | None = None
    span: int = 1  # the values that a record scales
