"""What cuBLASLt refuses. The host engine refuses the same, so that it accepts what a GPU would."""

from collections.abc import Iterator

from ..core.dtypes import BIT, E5M2
from ..core.errors import Refusal, UnsupportedError
from ..core.limits import MAX_BATCH, MAX_EXTENT
from ..steps.cublaslt import Gemm


def _rules(g: Gemm) -> Iterator[tuple[bool, str]]:
    matrices = g.matrices
    a, b = matrices["A"].dtype, matrices["B"].dtype
    narrow = a.bits <= 8
    yield 0 < min(g.m, g.n, g.k) <= max(g.m, g.n, g.k) <= MAX_EXTENT, "extents that fit int32"
    yield 0 < g.batch <= MAX_BATCH, "a batch count that fits int32"
    yield a is b or (a.is_fp8 and b.is_fp8), "A and B of one type"
    yield not (a is b is E5M2), "one FP8 operand in e4m3"
    for role in matrices.keys() & set("ABCD"):
        matrix, rows = matrices[role], g.extents(role)[0]
        yield matrix.ld >= rows, f"a leading dimension of {role} that covers its rows"
        yield g.tabled or matrix.stride >= 0, "batch strides that are not negative"
        if narrow:
            bits, unit = matrix.dtype.bits, 4 if a.kind == "int" else 16
            aligned = not any(
                n % (8 * unit) for n in (matrix.align * 8, matrix.ld * bits, rows * bits)
            )
            yield aligned, f"{role} aligned to {unit} bytes throughout"
    if narrow:
        yield (g.trans_a, g.trans_b) == ("T", "N"), "narrow operands to run along K"
        yield a.kind != "int" or g.m % 4 == 0, "m to be a multiple of 4 for int8"
    if g.epilogue != "DEFAULT":
        yield a.kind == "float" and not g.tabled, "a strided product of floats for an epilogue"
        yield g.epilogue != "BGRADA" or g.trans_a == "N", "A untransposed for BGRADA"
        yield g.epilogue != "BGRADB" or g.trans_b == "T", "B transposed for BGRADB"
    if aux := matrices.get("aux"):
        unit = 128 if aux.dtype is BIT else 8
        yield aux.ld >= g.m and not (aux.ld % unit or aux.stride % unit), "a padded aux"
    if g.scale_modes and g.scale_modes[0] != "SCALAR_32F":
        yield g.batch == 1, "a single matrix for scales other than scalars"
        yield g.scale_modes != ("BLK128x128_32F",) * 2, "one operand scaled by rows"
        yield "128" not in g.scale_modes[0] or g.m % 4 == g.n % 4 == 0, "m and n in fours"


def check(g: Gemm) -> None:
    for met, need in _rules(g):
        if not met:
            raise UnsupportedError(Refusal.LAYOUT, f"cuBLASLt needs {need}")
