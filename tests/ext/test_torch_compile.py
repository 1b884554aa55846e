"""blasplan under `torch.compile`, and the operators behind that."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import blasplan as bp

from ..backends import backend
from ..processes import python
from ..reference import assert_product
from ..torch_helpers import (
    FUNCTIONS,
    Flipped,
    assert_same_gradients,
    compiled,
    noting,
    tensors,
    torch,
)

CPU = backend("torch-cpu")


def experts(x, up, up_bias, down, down_bias):
    hidden = bp.matmul(x, up, bias=up_bias, activation="gelu")
    return bp.matmul(hidden, bp.batched_transpose(down), bias=down_bias)


def torch_experts(x, up, up_bias, down, down_bias):
    return FUNCTIONS["gelu"](x @ up + up_bias) @ down.mT + down_bias


def expert_inputs(lib, tokens):
    return tensors(lib, "float64", (2, tokens, 4), (2, 4, 8), (2, 1, 8), (2, 6, 8), (2, 1, 6))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_forward_and_backward(torch_lib, backend, uncached):
    assert_same_gradients(compiled(experts, backend), torch_experts, expert_inputs(torch_lib, 3))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("alpha", [0.1, -3, 2j, np.float64(3)])
def test_inductors_short_operator_takes_every_kind_of_scalar(alpha, dynamic):
    found, inputs = [], tensors(CPU, "complex128", (2, 3, 4), (4, 5))
    rewriting = noting(found, as_inductor=True)
    function = compiled(lambda a, b: bp.matmul(a, b, alpha=alpha), rewriting, dynamic=dynamic)
    assert_same_gradients(function, lambda a, b: a @ b * alpha, inputs)
    assert found == ["blasplan.launch.default"] * 3


def assert_right_with_inductors(setting, lib):
    def product(a, b):
        return bp.matmul(a, b, alpha=0.5, activation="gelu", batch_invariant=True)

    function = compiled(product, "inductor", options={setting: True})
    forms = tensors(lib, "float64", (3, 4), (4, 5))
    torch.manual_seed(0)
    for _ in range(4):  # a graph is warmed up, recorded, and then replayed
        inputs = [torch.randn_like(x, requires_grad=True) for x in forms]
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_gradients(function, lambda a, b: FUNCTIONS["gelu"](0.5 * a @ b), inputs)
    torch.compiler.reset()


def test_inductors_code_in_cpp(uncached):
    assert_right_with_inductors("cpp_wrapper", CPU)


def test_inductors_cuda_graphs(torch_lib, uncached):
    assert_right_with_inductors("triton.cudagraphs", torch_lib)


def test_dynamic_shapes(torch_lib):
    function = compiled(experts, dynamic=True)
    for tokens in (3, 5):
        assert_same_gradients(function, torch_experts, expert_inputs(torch_lib, tokens))


@pytest.mark.parametrize("name", ["relu", "gelu", "silu"])
def test_torch_functions_as_activations(torch_lib, name):
    function = getattr(torch.nn.functional, name)
    assert_same_gradients(
        compiled(lambda a, b, c: bp.matmul(a, b, c=c, alpha=0.5, beta=3, activation=function)),
        lambda a, b, c: function(0.5 * a @ b + 3 * c),
        tensors(torch_lib, "float64", (2, 3, 4), (4, 5), (3, 1)),
    )


def test_a_registered_function_as_activation(torch_lib):
    def swish(x):
        return x * x.sigmoid()

    bp.register_activation(swish, "silu")
    assert_same_gradients(
        compiled(lambda a, b: bp.matmul(a, b, activation=swish)),
        lambda a, b: swish(a @ b),
        tensors(torch_lib, "float64", (2, 3, 4), (4, 5)),
    )


def test_shapes_that_do_not_fit(torch_lib):
    a, b = tensors(torch_lib, "float32", (3, 4), (5, 4))
    with pytest.raises(RuntimeError, match="inner sizes differ"):
        compiled(lambda: bp.matmul(a, b))()


def test_complex_adjoint(torch_lib):
    assert_same_gradients(
        compiled(lambda a, b: bp.matmul(bp.batched_adjoint(a), b, alpha=2j)),
        lambda a, b: 2j * a.mH @ b,
        tensors(torch_lib, "complex128", (2, 4, 3), (4, 5)),
    )


def test_a_strangers_wrapper(torch_lib):
    assert_same_gradients(
        compiled(lambda a, b: bp.matmul(a, Flipped(b))),
        lambda a, b: a @ b.mT,
        tensors(torch_lib, "float64", (2, 3, 4), (5, 4)),
    )


def test_plan(torch_lib):
    inputs = x, w, bias = tensors(torch_lib, "float64", (2, 3, 4), (5, 4), (5,))
    plan = bp.plan_matmul(x, bp.transpose(w), bias=bias, alpha=2, activation="silu")
    assert_same_gradients(
        compiled(lambda x, w, bias: plan(x, bp.transpose(w), bias=bias)),
        lambda x, w, bias: FUNCTIONS["silu"](2 * x @ w.T + bias),
        inputs,
    )
    with pytest.raises(bp.OrientationError):
        compiled(lambda: plan(x, w.T, bias=bias), fullgraph=False)()


def test_out(torch_lib):
    a, b, out = tensors(torch_lib, "float32", (2, 3, 4), (4, 5), (2, 3, 5), requires_grad=False)
    assert compiled(lambda: bp.matmul(a, b, out=out))() is out
    assert_product(*map(torch_lib.host, (out, a, b)))
    with pytest.raises(ValueError, match="out has shape"):
        compiled(lambda: bp.matmul(a[0], b, out=out), fullgraph=False)()
    with pytest.raises(bp.UnsupportedError, match="requires a gradient"):
        a.requires_grad_()
        compiled(lambda: bp.matmul(a, b, out=out), fullgraph=False)()


def test_autocast(torch_lib):
    a, b = tensors(torch_lib, "float32", (2, 8, 16), (16, 8))
    with torch.autocast(a.device.type, torch.bfloat16):
        y = compiled(lambda a, b: bp.matmul(a, b))(a, b)
    assert y.dtype == torch.bfloat16
    assert_product(*map(torch_lib.host, (y, a.bfloat16(), b.bfloat16())))


def test_other_arguments_break_the_graph_and_still_work(torch_lib):
    a, b, total = tensors(torch_lib, "float32", (3, 4), (4, 5), (5,), requires_grad=False)
    out = compiled(lambda: bp.matmul(a, b, b_sum=total), fullgraph=False)()
    assert_product(*map(torch_lib.host, (out, a, b)))
    assert_product(*map(torch_lib.host, (total, b.new_ones(4), b)))


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_opcheck_matmul(torch_lib, activation):
    a, b, c, bias = tensors(torch_lib, "float32", (2, 3, 4), (4, 5), (3, 5), (5,))
    options = {"beta": 2, "keep_aux": True, "activation": activation, "out_dtype": torch.float32}
    bp.matmul(a, b)  # which loads the operator
    report = torch.library.opcheck(torch.ops.blasplan.matmul.default, (a, b, c, bias), options)
    assert set(report.values()) == {"SUCCESS"}


def test_a_plan_checks_its_arrays(torch_lib):
    x, w, bias = tensors(torch_lib, "float32", (2, 3, 4), (4, 5), (5,), requires_grad=False)
    plan = bp.plan_matmul(x, w, bias=bias)
    for call in (
        lambda: plan(x, w),
        lambda: plan(x, w, bias=bias, c=bias),
        lambda: plan(x[:1], w, bias=bias),
        lambda: plan(x.double(), w, bias=bias),
    ):
        with pytest.raises(bp.PlanMismatchError):
            compiled(call, fullgraph=False)()


def test_an_apply_hook_is_not_left_out(torch_lib):
    class Doubled:
        def __init__(self, inner):
            self.inner = inner

    bp.unwrap_op.register(Doubled, lambda x: ("N", x.inner))
    bp.apply_operand.register(Doubled, lambda x, trans, name: 2 * x.inner)
    assert_same_gradients(
        compiled(lambda x, w: bp.matmul(x, Doubled(w)), fullgraph=False),
        lambda x, w: 2 * x @ w,
        tensors(torch_lib, "float64", (3, 4), (4, 5)),
    )


def assert_as_eagerly(function, *inputs, **options):
    found, expected = compiled(function, **options)(*inputs), function(*inputs)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tolist() == expected.tolist()


NUMPY_SCALARS = [
    np.float64(0.1), np.float32(0.3), np.float16(3), np.int64(-2), np.uint8(3), np.complex64(2),
]  # fmt: skip


@pytest.mark.parametrize("scalar", NUMPY_SCALARS, ids=repr)
def test_numpy_scalars_stay_in_the_graph(torch_lib, scalar):
    number = scalar.real.item()
    assert_same_gradients(
        compiled(lambda a, b, c: bp.matmul(a, b, c=c, alpha=scalar, beta=scalar)),
        lambda a, b, c: number * (a @ b + c),
        tensors(torch_lib, "complex128" if scalar.dtype.kind == "c" else "float64", *[(3, 3)] * 3),
    )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_numpy_scalar_is_a_number_read_on_every_call(torch_lib, backend):
    a, c = tensors(torch_lib, "float32", (4, 4), (4, 4), requires_grad=False)
    function = compiled(lambda c, beta: bp.matmul(a, a, c=c, beta=beta), backend)
    assert torch.equal(function(c, np.float64(2)), bp.matmul(a, a, c=c, beta=2))
    assert not function(c * torch.nan, np.float64(0)).isnan().any()


@pytest.mark.parametrize(
    "arguments",
    [
        lambda a: {"alpha": 1 / np.sqrt(a.shape[-1])},
        lambda a: {"alpha": 1 / np.sqrt(64), "b_sum": a.new_empty(16)},
        lambda a: {"alpha": np.longdouble(2)},
        lambda a: {"max_workspace": np.int64(1 << 20), "fast_accum": np.False_},
        lambda a: {"out_dtype": torch.float8_e4m3fn, "out_scale": np.float32(0.5)},
        lambda a: {"out_dtype": np.float64},
        lambda a: {"out_dtype": np.dtype("float16")},
        lambda a: {"out_dtype": ml_dtypes.bfloat16},
        lambda a: {"out_dtype": "half"},
    ],
)
def test_numpys_spellings_of_arguments(torch_lib, arguments):
    (a,) = tensors(torch_lib, "float32", (16, 16), requires_grad=False)
    assert_as_eagerly(lambda a: bp.matmul(a, a, **arguments(a)), a, fullgraph=False)


TYPES = [
    "float16", "bfloat16", "float32", "float64", "complex64", "int8", "float8_e4m3fn",
    "float8_e5m2",
]  # fmt: skip


@pytest.mark.parametrize("autocast", [False, True])
def test_every_pair_of_types(autocast):
    values = torch.randint(-3, 4, (16, 16), generator=torch.Generator().manual_seed(0))
    arrays = [values.to(getattr(torch, name)) for name in TYPES]
    pairs = list(itertools.product(arrays, arrays))
    refused = [(a, b) for a, b in pairs if "float8" in str(a.dtype) and "float8" in str(b.dtype)]
    pairs = [(a, b) for a, b in pairs if not any(a is x and b is y for x, y in refused)]

    def products():
        results = [bp.matmul(a, b) for a, b in pairs]
        return results + [bp.matmul(a, b, out_dtype="float32") for a, b in refused]

    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        torch.testing.assert_close(compiled(products)(), products(), rtol=0, atol=0)
    with pytest.raises(TypeError, match="no default result type"):
        compiled(lambda: bp.matmul(*refused[0]), fullgraph=False)()


def quantized(x):
    return bp.quantize(x, bp.schemes.INT8_ROW)


def rebuilt(q):
    return bp.Quantized(q.values, q.scales * 2, q.scheme, dtype=q.dtype)


def with_aux(x):
    aux = bp.empty_aux(x, "gelu")
    return bp.matmul(x, x, activation="gelu", aux=aux) + aux


BESIDE_THE_OPERATOR = {
    "Quantized": lambda x: bp.dequantize(rebuilt(quantized(x))),
    "empty_aux": with_aux,
    "supported": lambda x: x * bp.supported(x, x) + bp.supported(x, x, compute="i32"),
    "plan_matmul": lambda x: bp.plan_matmul(x, bp.transpose(x), alpha=2)(x, bp.transpose(x)),
    "Spec": lambda x: bp.plan_matmul(bp.Spec(x.shape, x.dtype, device=x.device), x)(x, x),
    "candidates": lambda x: bp.plan_candidates(x, x, count=1)[0](x, x),
    "wrapper": lambda x: x[: bp.transpose(x[:3]).shape[1]].to(bp.adjoint(x).dtype),
    "is_plain": lambda x: x * bp.is_plain(bp.transpose(x)) + bp.is_exotic(quantized(x)),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", BESIDE_THE_OPERATOR)
def test_whatever_works_eagerly_works(torch_lib, name):
    (x,) = tensors(torch_lib, "float32", (32, 32), requires_grad=False)
    bp.cache_clear()
    assert_as_eagerly(BESIDE_THE_OPERATOR[name], x, fullgraph=False)


def test_the_compiler_sees_nothing_below_a_call_that_it_leaves_out(torch_lib):
    (x,) = tensors(torch_lib, "float32", (32, 32), requires_grad=False)
    q, watchers = quantized(x), []

    class Spy:
        pass

    @bp.stored.register(Spy)
    def _(_):
        watchers.append(torch._C._dynamo.eval_frame.get_eval_frame_callback())
        return bp.stored(q)

    spy = Spy()
    compiled(lambda x: bp.matmul(spy, spy) + bp.dequantize(spy) + x, fullgraph=False)(x)
    assert set(watchers) == {None}


@pytest.mark.parametrize(
    ("call", "fullgraph"),
    [
        ("bp.matmul(x, bp.transpose(x))", True),
        ("bp.matmul(x, x, alpha=scale)", False),
        ("bp.dequantize(bp.quantize(x, FP8_ROW))", True),
    ],
)
def test_the_first_call_of_all_may_be_compiled(call, fullgraph):
    script = f"""if True:
        import numpy, torch, blasplan as bp
        from blasplan.schemes import FP8_ROW
        x, scale, function = torch.randn(8, 8), numpy.float64(2), lambda x: {call}
        compiled = torch.compile(function, backend="aot_eager", fullgraph={fullgraph})
        found = compiled(x)
        torch._dynamo.config.error_on_recompile = {fullgraph}
        print(torch.equal(found, function(x)), torch.equal(found, compiled(x)))
    """
    assert python("-c", script) == "True True\n"


def test_compiled_autograd_follows_an_eager_forward_pass(torch_lib):
    inputs = expert_inputs(torch_lib, 3)
    loss, expected = (
        experts(*inputs).sum(),
        torch.autograd.grad(torch_experts(*inputs).sum(), inputs),
    )
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    torch.testing.assert_close([x.grad for x in inputs], [*expected], rtol=1e-12, atol=1e-12)
