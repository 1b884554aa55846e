"""A row-major product as one cuBLASLt call, or the reason why it is not one.

cuBLASLt fuses epilogues only for column-major results, so it is asked for the transpose:
D = out.T, A = b.T and B = a.T. Its m is our N, and its n is our M.
"""

from ..core.dtypes import BF16, BIT, F16, F32, F64, DType
from ..core.errors import Refusal, UnsupportedError
from ..core.limits import ALIGNMENT, MAX_BATCH, MAX_EXTENT
from ..core.views import K, M, N, View, round_up
from ..kernels import passes
from ..kernels.passes.step import Pass
from ..products.product import FREE_AXIS, Product
from ..steps.cublaslt import Gemm, Matrix
from ..steps.epilogue import Builtin
from ..steps.step import Step

# cuBLASLt's scale modes for one float32 a matrix, and one for each row of an operand.
SCALAR, OUTER_VECTOR = "SCALAR_32F", "OUTER_VEC_32F"


def _unfused(message: str) -> UnsupportedError:
    return UnsupportedError(Refusal.EPILOGUE, message)


def _leading(view: View, p: Product, inner: int, outer: int) -> int | None:
    """The leading dimension of `view` as columns along `inner`, if it can be read so."""
    rows = p.shape[inner]
    if rows > 1 and view.strides[inner] != 1:
        return None
    ld = view.strides[outer] if p.shape[outer] > 1 else round_up(rows, 128 // view.dtype.bits)
    return ld if rows <= ld <= MAX_EXTENT else None


def _matrix(view: View, ld: int = 0) -> Matrix:
    batch = view.strides[:M]
    offset = view.offset * view.dtype.bits // 8
    # With several batch axes the call goes through a table, and only "stride or none" matters.
    stride = max(batch, key=abs, default=0)
    return Matrix(view.slot, offset, view.dtype, ld, stride, view.alignment(*batch))


def _is_addressable(view: View) -> bool:
    return not view.neg and view.alignment() * 8 >= view.dtype.bits


def contiguous_axis(p: Product, role: str) -> int | None:
    """The axis along which cuBLASLt can read operand `role` in place, if there is one."""
    view, free = p.views[role], FREE_AXIS[role]
    if view.dtype is not p.inputs[role == "b"] or not _is_addressable(view):
        return None
    axes: tuple[int, ...]
    if view.dtype.bits <= 8:  # the narrow types have only kernels that run along K
        axes = (K,)
    elif view.conj:  # conjugating always transposes too
        axes = (M,) if role == "a" else (K,)
    elif f"{role}_sum" in p.views:
        axes = (free,)
    else:
        axes = (K, free) if view.strides[K] == 1 else (free, K)
    return next((axis for axis in axes if _leading(view, p, axis, K + free - axis)), None)


def _operand(p: Product, role: str) -> tuple[str, Matrix]:
    view, axis = p.views[role], contiguous_axis(p, role)
    if axis is None:
        raise UnsupportedError(
            Refusal.LAYOUT,
            f"cuBLASLt cannot read {view.slot} in place, given its type, strides and conjugation",
        )
    ld = _leading(view, p, axis, K + FREE_AXIS[role] - axis)
    assert ld is not None
    transposed = (axis == K) == (role == "b")
    return "N" if not transposed else "C" if view.conj else "T", _matrix(view, ld)


def result_types(p: Product) -> tuple[DType, ...]:
    """The types in which cuBLASLt can write this product."""
    inputs = p.inputs[0]
    if inputs.kind == "float" and inputs.bits <= 8:
        return (BF16, F16, F32)
    return (inputs, F32) if inputs.bits == 16 and p.compute == "f32" else (p.accumulator,)


def result_matrix(p: Product, view: View) -> Matrix | None:
    """`view` as C, D or aux, if its layout allows."""
    ld = _leading(view, p, N, M)
    return _matrix(view, ld) if ld and not view.conj and _is_addressable(view) else None


def _vector(p: Product, view: View, axis: int, dtype: DType) -> Matrix:
    """`view` as a bias, a sum or a scale: one contiguous vector along `axis` for each matrix."""
    across = [other for other in (M, N, K) if other != axis]
    if view.dtype is not dtype or not _is_addressable(view):
        raise _unfused(f"cuBLASLt needs {view.slot} to be {dtype} here, not {view.dtype}")
    if any(view.strides[other] for other in across) or view.strides[axis] != (p.shape[axis] > 1):
        raise _unfused(f"cuBLASLt needs {view.slot} to be contiguous along the result's rows")
    return _matrix(view)


def _epilogue(p: Product, fused: Builtin, matrices: dict[str, Matrix], bias_type: DType) -> str:
    """Add the epilogue's arrays to `matrices`, and name it."""
    views = p.views
    vectors = [role for role in ("bias", "bias_grad", "a_sum", "b_sum") if role in views]
    if not vectors and not fused.activation:
        return "DEFAULT"
    if p.accumulator.kind != "float":
        raise _unfused(f"cuBLASLt has no epilogues for {p.inputs[0]}")
    if fused.activation not in (None, "relu", "gelu"):
        raise _unfused(f"cuBLASLt cannot fuse {fused.activation}")
    if fused.activation == "gelu" and p.may_unfuse and p.accumulator is F64:
        raise _unfused("cuBLASLt's float64 GELU has only ten digits")
    vector = vectors[0] if vectors else None
    allowed = ("bias_grad",) if fused.is_gradient else ("bias",) if fused.activation else vectors
    if len(vectors) > 1 or vector not in (None, *allowed):
        raise _unfused("cuBLASLt has no epilogue for this combination")
    if p.inputs[0].bits <= 8 and ("aux" in views or vector not in (None, "bias")):
        raise _unfused("cuBLASLt fuses only a bias and an activation into narrow products")
    if fused.is_gradient and p.shape[K] == 1:
        raise _unfused("cuBLASLt cannot fuse a gradient when K is 1")

    if vector:
        axis = M if vector == "a_sum" else N
        matrices["bias"] = found = _vector(p, views[vector], axis, bias_type)
        if vector != "bias" and p.batch > 1 and found.stride < p.shape[axis]:
            raise _unfused(f"cuBLASLt needs a separate {vector} for each matrix")
    if aux := views.get("aux"):
        masked = aux.dtype is BIT
        unit = 128 if masked else 8
        saved = result_matrix(p, aux)
        if saved and p.shape[M] == 1:
            saved = saved._replace(ld=round_up(saved.ld, unit))
        if (
            saved is None
            or aux.dtype is not (BIT if fused.activation == "relu" else views["out"].dtype)
            or saved.ld % unit
            or saved.stride % unit
            or (p.batch > 1 and saved.stride < p.shape[M] * saved.ld)
        ):
            raise _unfused("cuBLASLt needs aux in the type and layout that empty_aux() gives")
        matrices["aux"] = saved

    name = (fused.activation or "").upper()
    if fused.is_gradient:
        return f"D{name}_BGRAD" if vector else f"D{name}"
    if vector in ("a_sum", "b_sum"):
        return "BGRADB" if vector == "a_sum" else "BGRADA"
    return "_".join(filter(None, (name, "AUX" if aux else "", "BIAS" if vector else "")))


def _scales(p: Product, matrices: dict[str, Matrix]) -> tuple[str, str] | None:
    """Add the operands' scales to `matrices`, and name their modes."""
    views = p.views
    if "a_global" in views or "b_global" in views:
        raise _unfused("cuBLASLt has no second level of scales")
    suffix = "_blocks" if p.block_modes else "_scale"
    scales = {
        name: views[role + suffix]
        for role, name in (("b", "A_scale"), ("a", "B_scale"))
        if role + suffix in views
    }
    if not scales:
        return None
    if p.inputs[0].kind != "float" or p.inputs[0].bits > 8:
        raise _unfused(f"cuBLASLt does not scale {p.inputs[0]} operands")
    # Scalar scales need this alignment too, from cuBLAS 12.9 to 13.2 (NVIDIA's bug 5728938).
    if any(view.alignment() < ALIGNMENT or view.neg for view in scales.values()):
        raise _unfused("cuBLASLt needs scales to be aligned to 16 bytes")
    matrices.update({name: _matrix(view) for name, view in scales.items()})
    if not p.block_modes and all(v.dtype is F32 and not any(v.strides) for v in scales.values()):
        return SCALAR, SCALAR
    if p.batch > 1 or len(scales) < 2:
        raise _unfused("cuBLASLt takes only one scale for each operand of a batch")
    if p.block_modes:
        if "out_blocks" in views:
            matrices["D_out_scale"] = _matrix(views["out_blocks"])
        return p.block_modes[::-1]
    _vector(p, scales["A_scale"], N, F32)
    _vector(p, scales["B_scale"], M, F32)
    return OUTER_VECTOR, OUTER_VECTOR


def _device_scalars(p: Product, fused: Builtin, matrices: dict[str, Matrix]) -> list[Pass]:
    """Add the scalars that cuBLASLt reads on the device, staging any that it cannot read as is."""
    views = p.views
    wanted: dict[str, tuple[View | str | None, DType]] = {}
    if "alpha" in views and any(views["alpha"].strides):
        raise _unfused("cuBLASLt takes one alpha for the whole call")
    if "alpha" in views or "beta" in views:  # one pointer mode serves both
        wanted["alpha"] = views.get("alpha", "alpha"), p.accumulator
        wanted["beta"] = views.get("beta", "beta" if "c" in views else None), p.accumulator
    if "out_scale" in views or "out_scale" in fused.numbers:
        wanted["D_scale"] = views.get("out_scale", "out_scale"), F32
    staging = []
    for name, (source, dtype) in wanted.items():
        plain = isinstance(source, View) and not (source.conj or source.neg)
        if not (
            isinstance(source, View)
            and plain
            and source.dtype is dtype
            and source.alignment() >= ALIGNMENT
        ):
            staging.append(passes.scalar(source, dtype, name))
            source = staging[-1].views["out"]
        matrices[name] = _matrix(source)
    return staging


def _translate(p: Product, tabled: bool) -> list[Step]:
    views, fused, inputs, out = p.views, p.epilogue.builtin, p.inputs[0], p.views["out"]
    if fused is None:
        raise _unfused("cuBLASLt has no such epilogue")
    if not tabled and len(p.shape) > 4:
        raise UnsupportedError(Refusal.LAYOUT, "the batch axes do not have one stride")
    if not tabled and any(view.strides[0] < 0 for view in views.values()) and len(p.shape) == 4:
        raise UnsupportedError(Refusal.LAYOUT, "cuBLASLt takes no negative batch stride")
    if p.batch > MAX_BATCH:
        raise UnsupportedError(Refusal.LIMIT, "cuBLASLt counts a batch in 32 bits")
    trans_a, a = _operand(p, "b")
    trans_b, b = _operand(p, "a")
    d = result_matrix(p, out)
    if d is None:
        raise UnsupportedError(Refusal.LAYOUT, "cuBLASLt cannot write out with these strides")
    narrow = out.dtype.is_fp8 and inputs.is_fp8 and out.dtype in p.inputs
    if not narrow and out.dtype not in result_types(p):
        raise UnsupportedError(Refusal.DTYPE, f"cuBLASLt cannot turn {inputs} into {out.dtype}")
    matrices = {"A": a, "B": b, "D": d}

    # An FP8 result adds in bfloat16, and FP8 operands take a bfloat16 bias with a float32 result.
    addend = BF16 if narrow else out.dtype
    if c := views.get("c"):
        found = result_matrix(p, c)
        if found is None or c.dtype is not addend:
            raise _unfused("cuBLASLt needs c in the type and the order of the result")
        matrices["C"] = found
    elif narrow and "alpha" in views:
        raise _unfused("cuBLASLt needs a c beside a device alpha when the result is FP8")
    if inputs.kind == "int" and not (fused.arrays | fused.numbers).isdisjoint(("c", "alpha")):
        raise _unfused("cuBLASLt takes only 0 and 1 for alpha and beta in an int32 result")
    epilogue = _epilogue(p, fused, matrices, BF16 if inputs.bits <= 8 and addend is F32 else addend)
    scale_modes = _scales(p, matrices)
    if amax := views.get("amax"):
        matrices["amax"] = _matrix(amax)
    if tabled and (epilogue != "DEFAULT" or narrow or inputs.bits <= 8):
        raise _unfused("cuBLASLt has no epilogues and no narrow types for a pointer array")
    staging = _device_scalars(p, fused, matrices)

    gemm = Gemm(
        m=p.shape[N],
        n=p.shape[M],
        k=p.shape[K],
        batch=p.batch,
        trans_a=trans_a,
        trans_b=trans_b,
        matrices=matrices,
        compute="f32" if p.compute == "f16x3" else p.compute,  # which only a kernel of ours has
        scale_type=p.accumulator,
        host_alpha="alpha" in fused.numbers,
        epilogue=epilogue,
        scale_modes=scale_modes,
        fast_accum=p.fast_accum and inputs.is_fp8 and not p.block_modes,  # those have no fast form
        tabled=tabled,
        may_unfuse=p.may_unfuse,
    )
    return [*staging, gemm]


def translate(p: Product, *, tabled: bool = False) -> list[Step]:
    """The call, after any steps that stage its scalars. `p` must be coalesced."""
    try:
        return _translate(p, tabled)
    except UnsupportedError:
        if 1 not in p.shape[M:K] or p.block_modes or tabled:
            raise
    return _translate(p.transposed(), tabled)  # a vector is a row or a column, as suits
