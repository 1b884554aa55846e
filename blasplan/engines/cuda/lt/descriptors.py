"""A `Gemm` as cuBLASLt's descriptors, and as the compiled step that launches it."""

import operator

from ....core.dtypes import BF16
from ....core.views import Slot
from ....runtime._driver import Driver
from ....runtime._matmul import Descriptors, Matmul
from ....steps.cublaslt import Gemm, Matrix
from ...interface import Make
from ..driver import lt

_DATA_TYPES = {
    "float32": 0, "float64": 1, "float16": 2, "int8": 3, "complex64": 4, "complex128": 5,
    "int32": 10, "bfloat16": 14, "float8_e4m3fn": 28, "float8_e5m2": 29, "float4_e2m1fn": 33,
}  # fmt: skip
_COMPUTE_TYPES = {
    "f16": 64, "f32": 68, "f64": 70, "i32": 72,
    "fast_f16": 74, "fast_bf16": 75, "tf32": 77, "bf16x9": 78,
}  # fmt: skip
_OPERATIONS = {"N": 0, "T": 1, "C": 2}

_Desc, _Layout = lt.MatmulDescAttribute, lt.MatrixLayoutAttribute
# The arguments whose addresses are stored in the descriptor.
_POINTERS = {
    "bias": _Desc.BIAS_POINTER,
    "aux": _Desc.EPILOGUE_AUX_POINTER,
    "A_scale": _Desc.A_SCALE_POINTER,
    "B_scale": _Desc.B_SCALE_POINTER,
    "D_scale": _Desc.D_SCALE_POINTER,
    "D_out_scale": _Desc.D_OUT_SCALE_POINTER,
    "amax": _Desc.AMAX_D_POINTER,
}

Attributes = list[tuple[int, int, int]]  # each a key, a value and its size in bytes


def _layout(g: Gemm, role: str, matrix: Matrix) -> tuple[int, int, int, int, Attributes]:
    attributes: Attributes = []
    if g.tabled:
        attributes.append((_Layout.BATCH_MODE, lt.BatchMode.POINTER_ARRAY, 4))
    elif g.batch > 1:
        attributes.append((_Layout.STRIDED_BATCH_OFFSET, matrix.stride, 8))
    if g.batch > 1:
        attributes.append((_Layout.BATCH_COUNT, g.batch, 4))
    return _DATA_TYPES[matrix.dtype.name], *g.extents(role), matrix.ld, attributes


def _operation(g: Gemm) -> Attributes:
    matrices = g.matrices
    attributes = [
        (_Desc.TRANSA, _OPERATIONS[g.trans_a], 4),
        (_Desc.TRANSB, _OPERATIONS[g.trans_b], 4),
    ]
    if g.epilogue != "DEFAULT":
        attributes.append((_Desc.EPILOGUE, lt.Epilogue[g.epilogue], 4))
    if "alpha" in matrices:
        attributes.append((_Desc.POINTER_MODE, lt.PointerMode.DEVICE, 4))
    if bias := matrices.get("bias"):
        attributes.append((_Desc.BIAS_BATCH_STRIDE, bias.stride, 8))
    if aux := matrices.get("aux"):
        attributes.append((_Desc.EPILOGUE_AUX_LD, aux.ld, 8))
        attributes.append((_Desc.EPILOGUE_AUX_BATCH_STRIDE, aux.stride, 8))
    if g.scale_modes and g.scale_modes[0] != "SCALAR_32F":
        mode_a, mode_b = (lt.MatmulMatrixScale[name] for name in g.scale_modes)
        attributes += (_Desc.A_SCALE_MODE, mode_a, 4), (_Desc.B_SCALE_MODE, mode_b, 4)
        if "D_out_scale" in matrices:
            attributes.append((_Desc.D_OUT_SCALE_MODE, mode_a, 4))
    if g.fast_accum:
        attributes.append((_Desc.FAST_ACCUM, 1, 1))
    for role in _POINTERS.keys() & matrices.keys():
        # The heuristic judges alignment by these addresses, and never reads through them.
        attributes.append((_POINTERS[role], 0x10000 + matrices[role].align % 16, 8))
    return attributes


def type_codes(g: Gemm) -> list[int]:
    """Of the sums, of alpha and beta, and of A, B, C and D."""
    a, b, d = (g.matrices[role] for role in "ABD")
    dtypes = g.scale_type, a.dtype, b.dtype, (_addend(g) or d).dtype, d.dtype
    return [_COMPUTE_TYPES[g.compute], *(_DATA_TYPES[dtype.name] for dtype in dtypes)]


def _addend(g: Gemm) -> Matrix | None:
    """C, unless it is laid out as D. One that is never read has 16 bits beside an FP8 result."""
    result = g.matrices["D"]
    return g.matrices.get("C", result._replace(dtype=BF16) if result.dtype.is_fp8 else None)


def descriptors_of(g: Gemm, driver: Driver, make: Make = operator.call) -> Descriptors:
    layouts = [_layout(g, role, g.matrices[role]) for role in "ABD"]
    if addend := _addend(g):
        layouts.append(_layout(g, "C", addend))
    compute, scale = _COMPUTE_TYPES[g.compute], _DATA_TYPES[g.scale_type.name]
    return make(Descriptors, driver, compute, scale, _operation(g), layouts)


def launchable(g: Gemm, driver: Driver, slots: dict[Slot, int], make: Make) -> Matmul:
    """The compiled step for a call that has been vetted."""
    assert g.kernel is not None
    at = {role: (slots[matrix.slot], matrix.offset) for role, matrix in g.matrices.items()}
    if not g.matrices["D"].dtype.is_fp8:
        at.setdefault("C", at["D"])
    addresses: list[tuple[int, ...]] = [
        at.get(role, (-1, 0)) for role in ("A", "B", "C", "D", "workspace", "alpha", "beta")
    ]
    addresses += [(*at[role], attribute) for role, attribute in _POINTERS.items() if role in at]
    _, workspace, opaque, welcome, is_trusted = g.kernel
    descriptors, has_c = descriptors_of(g, driver, make), "C" in g.matrices
    most = None if is_trusted else welcome  # checking takes a third of the time to bind a length
    return make(Matmul, descriptors, opaque, addresses, workspace, most, g.host_alpha, has_c)
