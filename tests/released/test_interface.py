"""What the reference of release 88c81ad promised, beyond the programs in its manual."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import blasplan as bp

from .. import reference as ref
from ..backends import NumPy, np_dtype
from .samples import PLANS

E4M3, E5M2, E8M0, E2M1 = "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn"

BASES = {
    "PlanMismatchError": ValueError,
    "OrientationError": bp.PlanMismatchError,
    "UnsupportedError": RuntimeError,
    "CudaError": RuntimeError,
}
# A pickle holds a member's value, so that is frozen too.
REFUSALS = {
    "DTYPE": "an element type, or a pair of them, has no product",
    "COMPUTE": "the compute mode does not suit the operands",
    "LAYOUT": "the strides or the alignment rule it out",
    "SHAPE": "the strategy does not apply to these extents",
    "EPILOGUE": "the epilogue cannot be done this way",
    "LIMIT": "a rank, an extent or a batch count is past its limit",
    "WORKSPACE": "it needs more scratch than is allowed",
    "NO_STORAGE": "an array has no dense memory behind it, or is being traced",
    "GRADIENT": "a gradient would be lost",
    "QUANTIZED": "the strategy does not take this quantized operand",
    "SCHEME": "the quantization scheme is not supported",
    "SCALE_AXIS": "the scales do not run along the packed axis",
    "DEVICE": "the device, or the installed cuBLASLt, lacks the feature",
    "NO_ALGORITHM": "cuBLASLt offers no algorithm that is known to be right",
}
# The arguments of each scheme; then, for a (2, 256, 384) array, its values and its scales.
SCHEMES = {
    "FP8_TENSOR": ((E4M3, None), (384, E4M3), ()),
    "FP8_MATRIX": ((E4M3, (None, None)), (384, E4M3), (2, 1, 1)),
    "FP8_ROW": ((E4M3, (1, None)), (384, E4M3), (2, 256, 1)),
    "FP8_1x128": ((E4M3, (1, 128), "float32", None, "native", True), (384, E4M3), (2, 256, 3)),
    "FP8_128x128": ((E4M3, (128, 128), "float32", None, "native", True), (384, E4M3), (2, 2, 3)),
    "INT8_ROW": (("int8", (1, None)), (384, "int8"), (2, 256, 1)),
    "MXFP8": ((E4M3, (1, 32), E8M0), (384, E4M3), (2, 256, 12)),
    "MXFP4": ((E2M1, (1, 32), E8M0, None, "bytes"), (192, "uint8"), (2, 256, 12)),
    "NVFP4": ((E2M1, (1, 16), E4M3, "float32", "bytes"), (192, "uint8"), (2, 256, 24)),
    "Q4_0": (("int4", (1, 32), "float16", None, "halves"), (192, "uint8"), (2, 256, 12)),
    "Q8_0": (("int8", (1, 32), "float16"), (384, "int8"), (2, 256, 12)),
    "Q8_1": (("int8", (1, 32), "float32"), (384, "int8"), (2, 256, 12)),
}
STRATEGIES = (
    "direct", "fold", "pointer_array", "small", "split_k", "pad", "general",
    "scaled", "blockwise", "dequantize", "quantize",
)  # fmt: skip
ACTIVATIONS = ("relu", "gelu", "gelu_erf", "silu")
COMPUTE_MODES = {
    "f32": "float32",
    "tf32": "float32",
    "fast_f16": "float32",
    "fast_bf16": "float32",
    "bf16x9": "float32",
    "f16": "float16",
    "f64": "float64",
    "i32": "int8",
}
CALL_ARGUMENTS = (
    "out", "c", "alpha", "beta", "bias", "aux", "bias_grad", "a_sum", "b_sum", "out_scale", "amax",
    "stream", "workspace",
)  # fmt: skip
OPTIONS = (
    "activation", "activation_grad", "out_dtype", "compute", "fast_accum", "strategy",
    "max_workspace",
)  # fmt: skip
poisoned = NumPy().poisoned


def random(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [ref.random(rng, shape, dtype) for shape in shapes]


def planned(make):
    """A function like `matmul`, by way of the plan that `make` gives."""

    def call(a, b, **arguments):
        assert bp.supported(a, b, **arguments)
        plan = make(a, b, **arguments)
        return plan(a, b, **{k: v for k, v in arguments.items() if k not in OPTIONS})

    return call


@pytest.fixture(params=["matmul", "plan_matmul", "plan_candidates", "tune"])
def product(request, tuning_folder):
    return {
        "matmul": bp.matmul,
        "plan_matmul": planned(bp.plan_matmul),
        "plan_candidates": planned(lambda *x, **k: bp.plan_candidates(*x, count=2, **k)[0]),
        "tune": planned(lambda *x, **k: bp.tune(*x, budget=0.01, **k)),
    }[request.param]


def test_errors():
    assert all(issubclass(getattr(bp, name), base) for name, base in BASES.items())
    assert all(bp.Refusal(value) is bp.Refusal[name] for name, value in REFUSALS.items())
    a, b = random((4, 4), (4, 5))
    plan = bp.plan_matmul(a, b)
    with pytest.raises(bp.PlanMismatchError):
        plan(a, a)
    with pytest.raises(bp.OrientationError):
        plan(bp.transpose(a), b)
    with pytest.raises(ValueError):
        bp.matmul(b, b)
    with pytest.raises(bp.UnsupportedError) as refused:
        bp.matmul(a.astype(bool), b)
    assert refused.value.reason is bp.Refusal.DTYPE
    assert bp.supported(a.astype(bool), b) is False


def test_none_stands_for_any_argument_left_out(product):
    a, b = random((2, 5, 8), (8, 7))
    ref.assert_product(product(a, b, **dict.fromkeys(CALL_ARGUMENTS + OPTIONS)), a, b)


@pytest.mark.parametrize("scalar", [float, lambda x: np.array(x, np.float32)], ids=["host", "0-d"])
def test_terms_and_scalars(product, scalar):
    a, b, c, bias = random((2, 5, 8), (8, 7), (5, 7), (2, 1, 7))
    out = poisoned((2, 5, 7), "float32")
    assert product(a, b, out=out, c=c, bias=bias, alpha=scalar(0.5), beta=scalar(-2)) is out
    ref.assert_product(out, a / 2, b, plus=bias - 2 * ref.wide(c), twice=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_and_its_gradient(product, activation):
    a, b = random((5, 8), (8, 7), dtype="float64")
    out, bias_grad = poisoned((5, 7), "float64"), poisoned((7,), "float64")
    aux = bp.empty_aux(out=out, activation=activation)
    product(a, b, out=out, activation=activation, aux=aux)
    ref.assert_product(out, a, b, activation=activation)
    z = a @ b
    if activation == "relu":
        assert (aux.shape, aux.dtype) == ((5, 16), np.uint8)
        assert np.array_equal(ref.unpack_mask(aux, z.shape), z >= 0)
    else:
        ref.assert_product(aux, a, b)
    expected = z * (z >= 0 if activation == "relu" else ref.derivative(activation, z))
    found = product(a, b, activation_grad=activation, aux=aux, bias_grad=bias_grad)
    ref.assert_within(found, expected, 1e-9)  # the reference's derivative is a finite difference
    ref.assert_within(bias_grad, expected.sum(0), 1e-9)


def test_sums(product):
    a, b = random((2, 5, 8), (2, 8, 7))
    a_sum, b_sum = poisoned((2, 5), "float32"), poisoned((2, 7), "float32")
    ref.assert_product(product(a, b, a_sum=a_sum, b_sum=b_sum), a, b)
    ref.assert_product(a_sum, a, np.ones(8))
    ref.assert_product(b_sum, b.mT, np.ones(8))


def test_an_fp8_result(product):
    a, b = random((16, 32), (32, 16), dtype=E4M3)
    amax, exact = poisoned((), "float32"), ref.wide(a) @ ref.wide(b)
    found = product(a, b, out_dtype=E4M3, out_scale=4.0, amax=amax, fast_accum=True)
    assert found.dtype == np_dtype(E4M3)
    ref.assert_product(found, 4 * ref.wide(a), b)
    ref.assert_within(amax, np.abs(exact).max(), 32 * ref.TERM_ERROR["f32"])


@pytest.mark.parametrize("mode", COMPUTE_MODES)
def test_a_compute_mode(product, mode):
    a, b = random((5, 8), (8, 12), dtype=COMPUTE_MODES[mode])
    ref.assert_product(product(a, b, compute=mode), a, b, mode=mode)


@pytest.mark.parametrize(
    "left, right, result",
    [
        *((x, x, x) for x in ("float16", "bfloat16", "float32", "float64")),
        *((x, x, x) for x in ("complex64", "complex128")),
        ("int8", "int8", "int32"),
        ("float16", "bfloat16", "float32"),
        ("float64", "complex64", "complex128"),
        (E5M2, "bfloat16", "bfloat16"),
    ],
)
def test_the_type_of_a_result(left, right, result):
    (a,), (b,) = random((5, 8), dtype=left), random((8, 12), dtype=right)
    found = bp.matmul(a, b)
    assert found.dtype == np_dtype(result) and found.flags.c_contiguous
    ref.assert_product(found, a, b)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_strategy_can_be_pinned(strategy):
    assert PLANS["88c81ad"][strategy].call(bp.plan_matmul, "cpu").strategy == strategy


def test_the_members_of_a_plan():
    a, b = random((2, 17, 19), (2, 21, 19), dtype="float16")
    spec = bp.Spec(shape=a.shape, dtype="float16", strides=(323, 19, 1), device="cpu", align=2)
    assert (spec.shape, spec.dtype, spec.strides) == (a.shape, "float16", (323, 19, 1))
    assert (spec.device, spec.align, spec.scheme) == ("cpu", 2, None)
    options = {"alpha": 0.5, "strategy": "pad", "max_workspace": 1 << 20}
    plan = bp.plan_matmul(spec, bp.batched_transpose(b), **options)
    assert isinstance(plan, bp.Plan)
    assert (plan.strategy, plan.trans_a, plan.trans_b) == ("pad", "N", "T")
    assert "pad" in plan.explain()
    assert plan.arrays == {"a": (a.shape, "float16"), "b": (b.shape, "float16")}
    assert options.items() <= plan.options.items() and set(OPTIONS) <= set(plan.options)
    assert 256 < plan.workspace_size <= 1 << 20
    for found in (
        plan(a, bp.batched_transpose(b), workspace=poisoned((plan.workspace_size,), "uint8")),
        bp.matmul(a, bp.batched_transpose(b), **plan.options),
    ):
        ref.assert_product(found, a / 2, b.mT, twice=True)


def test_a_stream_is_an_object_or_a_handle(gpu):
    a, b = random((5, 8), (8, 7))
    x, y, stream = gpu.array(a), gpu.array(b), gpu.stream()
    gpu.synchronize()
    for given in (stream, stream.ptr if hasattr(stream, "ptr") else stream.cuda_stream, 0):
        found = bp.matmul(x, y, stream=given)
        gpu.synchronize()
        ref.assert_product(gpu.host(found), a, b)


def test_the_cache_and_replay(fresh_cache):
    a, b = random((5, 8), (8, 7))
    assert bp.cache_info()[:4] == (0, 0, 0, 1024)
    bp.set_cache_size(n=5)
    for enabled in (False, True, True):
        bp.set_replay(enabled=enabled)
        ref.assert_product(bp.matmul(a, b), a, b)
    info = bp.cache_info()
    assert (info.hits, info.misses, info.currsize, info.maxsize) == (2, 1, 1, 5)
    bp.cache_clear()
    assert bp.cache_info().currsize == 0


@pytest.mark.parametrize(
    "wrap, flag, meaning",
    [
        (bp.transpose, "T", lambda x: x.T),
        (bp.batched_transpose, "T", lambda x: x.T),
        (bp.adjoint, "C", lambda x: x.conj().T),
        (bp.batched_adjoint, "C", lambda x: x.conj().T),
        (lambda x: bp.transpose(bp.adjoint(x)), "R", np.conj),
    ],
)
def test_a_wrapper(wrap, flag, meaning):
    (x,) = random((5, 8), dtype="complex64")
    wrapper, plain = wrap(x=x), meaning(x)
    assert (wrapper.shape, wrapper.ndim, wrapper.dtype) == (plain.shape, 2, x.dtype)
    assert bp.unwrap_op(wrapper)[0] == flag and bp.unwrap_op(x)[0] == "N"
    assert wrapper.parent is bp.unwrap_op(wrapper)[1] is bp.stored(x).array is x
    assert bp.checked_unwrap(wrapper, flag, "a") is bp.apply_operand(wrapper, flag, "a") is x
    assert bp.is_plain(wrapper) and not bp.is_exotic(wrapper)
    ref.assert_product(bp.matmul(wrapper, plain.T), plain, plain.T)


@pytest.mark.parametrize("name", SCHEMES)
def test_a_scheme(name):
    (arguments, (width, values_dtype), scales), shape = SCHEMES[name], (2, 256, 384)
    scheme = getattr(bp.schemes, name)
    assert scheme == bp.QuantScheme(*arguments) == replace(scheme)
    fields = scheme.value, scheme.block, scheme.scale, scheme.global_scale
    assert (*fields, scheme.store, scheme.partial)[: len(arguments)] == arguments
    assert (scheme.values_shape(shape), scheme.values_dtype) == ((2, 256, width), values_dtype)
    assert (scheme.scales_shape(shape), scheme.scales_dtype) == (scales, scheme.scale)
    assert scheme.block_dims(shape) == tuple(np.floor_divide(shape, scales or 1))

    x, y = random(shape, (384, 3))
    made = bp.quantize(x=x, scheme=scheme)
    q = bp.Quantized(
        made.values, made.scales, scheme, dtype="float32", global_scale=made.global_scale
    )
    assert (q.shape, q.ndim, q.dtype, q.scheme) == (shape, 3, "float32", scheme)
    assert (q.values.shape, q.scales.shape) == ((2, 256, width), scales)
    assert bp.is_exotic(q) and not bp.is_plain(q) and bp.stored(q).values is made.values
    numbers = bp.dequantize(q=q)
    ref.assert_within(numbers, x, 0.25)  # the widest half step, that of MXFP4
    ref.assert_product(bp.matmul(q, y), numbers, y)


def test_hooks():
    @dataclass
    class Flipped:
        array: object

    @dataclass
    class Weight:
        values: np.ndarray
        steps: np.ndarray

    applied = []

    @bp.apply_operand.register(Flipped)
    def _(x, trans, name):
        applied.append((trans, name))
        return bp.checked_unwrap(x, trans, name)

    def rectify(x):
        raise AssertionError("it is never called")

    bp.unwrap_op.register(Flipped, lambda x: ("T", x.array))
    bp.stored.register(
        Weight, lambda w: bp.Packed(w.values, w.steps, bp.schemes.INT8_ROW, "float32")
    )
    bp.register_activation(fn=rectify, name="relu")
    (x, steps), (values,) = random((5, 8), (7, 1)), random((7, 8), dtype="int8")
    found = bp.matmul(x, Flipped(Weight(values, steps)), activation=rectify)
    ref.assert_product(found, x, (values * ref.wide(steps)).T, activation="relu")
    assert applied == [("T", "b")]


def test_an_array_library():
    @dataclass(eq=False)
    class Grid:
        cells: np.ndarray
        tracked: bool = False

    def view(x):
        strides = [stride // x.cells.itemsize for stride in x.cells.strides]
        return bp.ArrayView(x.cells.ctypes.data, x.cells.shape, strides, x.cells.dtype, "cpu")

    written, checked = [], []
    bp.register_array_library(
        Grid,
        view=view,
        empty=lambda like, shape, dtype, stream: Grid(poisoned(shape, dtype)),
        stream=lambda device: 0,
        is_lazy=lambda x: False,
        written=written.extend,
        interceptor=bp.Interceptor(
            lambda x: x.tracked,
            lambda any_tracked: any_tracked,
            lambda a, b, arguments, plan: (a, b, arguments, plan),
            lambda x, name: checked.append((x, name)),
        ),
    )
    a, b = map(Grid, random((5, 8), (8, 7)))
    out = bp.matmul(a, b)
    ref.assert_product(out.cells, a.cells, b.cells)
    assert bp.matmul(a, b, out=out) is out and written == [out]
    plan, a.tracked = bp.plan_matmul(a, b), True
    bp.quantize(a, bp.schemes.INT8_ROW)
    assert checked == [(a, "quantize")]
    assert bp.matmul(a, b, alpha=2) == (a, b, {"alpha": 2}, None)
    assert plan(a, b) == (a, b, {}, plan)


def test_the_schemes_of_gguf():
    kinds = pytest.importorskip("gguf").GGMLQuantizationType
    from blasplan_gguf import SCHEMES

    assert (SCHEMES[kinds.Q4_0], SCHEMES[kinds.Q8_0]) == (bp.schemes.Q4_0, bp.schemes.Q8_0)
    assert SCHEMES[kinds.MXFP4] == bp.QuantScheme(E2M1, (1, 32), E8M0, store="halves")
