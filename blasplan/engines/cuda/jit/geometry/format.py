"""What the kernels that include format.cuh have in common."""

import itertools

from .....core.dtypes import E4M3, E5M2, I8
from .....core.views import View, Views
from .....operands.formats import BIASES, LEVELS, Format, Record
from .....steps.decoding import block_of, has_gaps, segment_of
from ..source import Access, Constants


def constants_of(format: Format, views: Views, length: int) -> Constants:
    """For rows of `length` values."""
    value, record, codes = format.value, format.record or Record(0, 0), views["codes"]
    bits, runs, starts = zip(*format.store.planes, strict=True)
    gaps = has_gaps(codes, format, length)
    return {
        "CODING": 0 if value in BIASES else 1 if value in LEVELS else 2 + (E4M3, E5M2).index(value),
        "CODE_BITS": value.bits,
        "CODE_BIAS": BIASES.get(value, 0),
        "CODE_FLIP": BIASES[I8] * (value is I8),
        "LEVELS": tuple(map(float, LEVELS.get(value, (0,) * 16))),
        "UNIT": format.store.unit,
        "PLANES": len(bits),
        "PLANE_BITS": bits,
        "PLANE_RUNS": runs,
        "PLANE_STARTS": starts,
        "SEGMENT_BYTES": int(value.nbytes(segment_of(codes))) if gaps else 0,
        "BLOCK_ROWS": int(block_of(views, -2)) or 1,
        "BLOCK_COLUMNS": format.span if format.record else int(block_of(views, -1)),
        "RECORD_BYTES": record.size,
        "RECORD_D": record.d,
        "RECORD_M": record.m,
        "RECORD_SIGN": record.sign,
        "RECORD_PARTS": record.parts,
        "RECORD_BIAS": record.bias,
        "RECORD_FLIP": record.flip,
        "RECORD_SCALES": tuple(itertools.chain(*record.scales)),
        "RECORD_MINIMA": tuple(itertools.chain(*record.minima)),
    }


def in_pieces(role: str, view: View, size: int) -> Access:
    """Of a view that the kernel addresses by itself, and loads `size` bytes at a time."""
    return Access(role, view.dtype, "STRIDED", size, False, view.neg)
