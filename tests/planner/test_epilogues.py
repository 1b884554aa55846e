"""Whatever is done to a product on its way out, fused or not, and every type it may have."""

import numpy as np
import pytest

import blasplan as bp

from .. import reference as ref
from ..layouts import Maker, dense_strides
from ..reference import assert_product, assert_within, wide

M, N, K = 24, 136, 32  # N is past one 128-bit group of a mask

# cuBLASLt's name for each epilogue, the option that asks for it, and the arrays that it takes.
EPILOGUES = {
    "DEFAULT": ({}, ""),
    "BIAS": ({}, "bias"),
    "RELU": ({"activation": "relu"}, ""),
    "RELU_BIAS": ({"activation": "relu"}, "bias"),
    "RELU_AUX": ({"activation": "relu"}, "aux"),
    "RELU_AUX_BIAS": ({"activation": "relu"}, "aux bias"),
    "GELU": ({"activation": "gelu"}, ""),
    "GELU_BIAS": ({"activation": "gelu"}, "bias"),
    "GELU_AUX": ({"activation": "gelu"}, "aux"),
    "GELU_AUX_BIAS": ({"activation": "gelu"}, "aux bias"),
    "DRELU": ({"activation_grad": "relu"}, "aux"),
    "DRELU_BGRAD": ({"activation_grad": "relu"}, "aux bias_grad"),
    "DGELU": ({"activation_grad": "gelu"}, "aux"),
    "DGELU_BGRAD": ({"activation_grad": "gelu"}, "aux bias_grad"),
    "BGRADA": ({}, "b_sum"),
    "BGRADB": ({}, "a_sum"),
}
UNFUSABLE = {
    f"{option} {name}": ({option: name}, arrays)
    for name in ("silu", "gelu_erf")
    for option, arrays in (("activation", "aux bias"), ("activation_grad", "aux bias_grad"))
}
STRATEGIES = [None, "general", "fold", "pointer_array", "small", "split_k", "pad"]


def check_epilogue(lib, options, names, batch, dtype, strategy, shared_b=False):
    """Run one epilogue on random data, check all that it writes, and return the plan."""
    n = 24 if strategy == "small" else N
    new, names, shape = Maker(lib), names.split(), (*batch, M, n)
    forward, backward = options.get("activation"), options.get("activation_grad")
    by_columns = dense_strides((*batch, M, K), [*range(len(batch)), -1, -2])  # as BGRADB needs
    a = new.random((*batch, M, K), dtype, by_columns if "a_sum" in names else None)
    b = new.random((K, n) if shared_b else (*batch, K, n), dtype)
    shapes = {"bias_grad": (*batch, n), "a_sum": (*batch, M), "b_sum": (*batch, n)}
    x = {name: new.poisoned(shapes[name], dtype) for name in names if name in shapes}
    x["out"] = new.poisoned(shape, dtype)
    if "bias" in names:
        x["bias"] = new.random((*batch, 1, n), dtype)
    if "aux" in names:
        layout = (
            ((*batch, M, 16 + 16 * (n > 128)), "uint8")
            if "relu" in options.values()
            else (shape, dtype)
        )
        x["aux"] = (new.random if backward else new.poisoned)(*layout)
    arrays = {name: placed.array for name, placed in x.items()}
    plan = bp.plan_matmul(a.array, b.array, strategy=strategy, **options, **arrays)
    plan(a.array, b.array, **arrays)

    left, right = wide(a.values), wide(b.values)
    bias = wide(x["bias"].values) if "bias" in x else 0
    unit = ref.TERM_ERROR["f64" if dtype == "float64" else "f32"]
    y, size = left @ right + bias, np.abs(left) @ np.abs(right) + np.abs(bias)
    error, leeway = unit * size, ref.leeway(plan)
    if "16" in dtype and leeway.rounds_twice:
        error = error + ref.rounding(dtype, np.abs(left @ right) + np.abs(bias))
    elif dtype == "bfloat16" and strategy != "direct":
        error = error + ref.rounding(dtype, left @ right)
    if forward == "relu" and "aux" in x:
        certain = np.abs(y) > error
        assert np.array_equal(ref.unpack_mask(x["aux"].read(), shape)[certain], (y > 0)[certain])
    elif forward and "aux" in x:
        assert_within(x["aux"].read(), y, error, "aux")
    if forward:
        y, error = ref.ACTIVATIONS[forward](y), 1.2 * error + leeway.gelu * np.abs(y)
    elif backward == "relu":
        y = y * ref.unpack_mask(x["aux"].values, shape)
    elif backward:
        error = 1.2 * error + 1e-10 * size + leeway.slope * np.abs(y)
        y = y * ref.derivative(backward, wide(x["aux"].values))
    assert_within(x["out"].read(), y, error)
    sums = {
        "bias_grad": (y, error + ref.rounding(dtype, y), -2),
        "a_sum": (left, 0, -1),
        "b_sum": (np.broadcast_to(right, (*batch, K, n)), 0, -2),
    }
    for name in sums.keys() & x.keys():
        terms, each, axis = sums[name]
        bound = (each + unit * np.abs(terms)).sum(axis)
        assert_within(x[name].read(), terms.sum(axis), bound, name)
    return plan


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("batch", [(), (3,)], ids=["single", "batched"])
@pytest.mark.parametrize("name", EPILOGUES)
def test_cublaslt_fuses_its_epilogues(engine, name, batch, dtype):
    plan = check_epilogue(engine, *EPILOGUES[name], batch, dtype, "direct")
    call, *rest = plan.steps
    # Most kernels get the mask wrong for a NaN, and some for float64 lose it. So a pass does ReLU.
    may_part = name.startswith("RELU") and ("AUX" in name or dtype == "float64")
    if engine.on_gpu and may_part and rest:
        fused = "BIAS" if "BIAS" in name else "DEFAULT"
        assert (plan.route, call.epilogue) == ([("direct", "relu apart")], fused)
    else:
        assert (call.epilogue, rest) == (name, [])


@pytest.mark.parametrize("name", ["GELU_AUX_BIAS", "DGELU_BGRAD"])
def test_float64_gelu_keeps_all_its_digits_by_default(engine, name):
    plan = check_epilogue(engine, *EPILOGUES[name], (3,), "float64", None)
    assert ref.leeway(plan) == ref.Leeway()


@pytest.mark.parametrize("name", EPILOGUES | UNFUSABLE)
def test_an_epilogue_means_the_same_in_every_strategy(engine, name):
    for strategy in STRATEGIES:
        check_epilogue(engine, *(EPILOGUES | UNFUSABLE)[name], (2,), "float32", strategy, True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("name", UNFUSABLE)
def test_other_activations_take_a_pass(lib, name, dtype):
    plan = check_epilogue(lib, *UNFUSABLE[name], (3,), dtype, None)
    assert ("pass", name.split()[1]) in [(step.kind, step.activation) for step in plan.steps]


@pytest.mark.parametrize(
    ("dtype", "shape", "fused"),
    [
        ("float32", (N,), True),
        ("float32", (3, 1, N), True),
        ("float32", (M, 1), False),
        ("float32", (3, M, N), False),
        ("float32", (), False),
        ("complex64", (N,), False),
        ("complex128", (3, M, 1), False),
    ],
)
def test_a_bias_broadcasts(lib, dtype, shape, fused):
    new = Maker(lib)
    a, b, bias = (new.random(s, dtype) for s in [(3, M, K), (3, K, N), shape])
    out = new.poisoned((3, M, N), dtype)
    bp.matmul(a.array, b.array, bias=bias.array, out=out.array)
    assert_product(out.read(), a.values, b.values, plus=bias.values)
    assert bp.supported(a.array, b.array, bias=bias.array, strategy="direct") == fused


@pytest.mark.parametrize("shape", [(N,), (1, 3, N), (2, 1, N)])
def test_sums_run_over_the_batch_axes_that_they_lack(engine, shape):
    new = Maker(engine)
    a, b, total = new.random((2, 3, M, K)), new.random((2, 3, K, N)), new.poisoned(shape)
    bp.matmul(a.array, b.array, b_sum=total.array)
    axes = (*(axis for axis, n in enumerate(((1, 1, *shape))[-3:-1]) if n == 1), 2)
    expected, size = (x.sum(axes).reshape(shape) for x in (wide(b.values), np.abs(b.values)))
    assert_within(total.read(), expected, ref.TERM_ERROR["f32"] * size)


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("on_device", ["", "alpha", "beta", "alpha beta"])
def test_scalars_are_read_on_every_call(lib, on_device, activation):
    new = Maker(lib)
    a, b, c = new.random((3, M, K)), new.random((3, K, N)), new.random((3, M, N))
    held = {name: lib.array(7.0, "float32") for name in on_device.split()}
    out = new.poisoned((3, M, N))
    for alpha, beta in [(0.5, -2.0), (0.5, -2.0), (0.5, -2.0), (-1.25, 0.25), (0.0, 1.0)]:
        scalars = {"alpha": alpha, "beta": beta}
        for name, array in held.items():
            array[...] = scalars[name]
        arguments = {"c": c.array, "activation": activation, "out": out.array}
        bp.matmul(a.array, b.array, **arguments, **scalars | held)
        plus = beta * wide(c.values)
        assert_product(out.read(), alpha * a.values, b.values, plus=plus, activation=activation)


@pytest.mark.parametrize("strategy", ["direct", *STRATEGIES])
def test_a_device_beta_of_zero_ignores_nan(engine, strategy):
    new = Maker(engine)
    a, b = new.random((2, M, K)), new.random((K, N))
    c, out = (engine.poisoned((2, M, N), "float32") for _ in range(2))
    bp.matmul(a.array, b.array, c=c, beta=engine.array(0, "float32"), out=out, strategy=strategy)
    assert_product(engine.host(out), a.values, b.values)


def test_complex_scalars(lib):
    new = Maker(lib)
    a, b, c = (new.random(shape, "complex128") for shape in [(2, 5, 7), (7, 3), (5, 3)])
    for kind in (complex, np.complex64, lambda value: lib.array(value, "complex64")):
        found = bp.matmul(a.array, b.array, c=c.array, alpha=kind(1 - 2j), beta=kind(0.5j))
        assert_product(lib.host(found), (1 - 2j) * a.values, b.values, plus=0.5j * c.values)


@pytest.mark.parametrize("strategy", ["direct", *STRATEGIES])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
class TestRelu:
    """The operands are made so that the pre-activation is exactly `signs`."""

    def relu(self, lib, signs, dtype, strategy, **arguments):
        a, b = lib.array(signs, dtype), lib.array(np.eye(signs.shape[-1]), dtype)
        out = lib.poisoned(signs.shape, dtype)
        bp.matmul(a, b, activation="relu", strategy=strategy, out=out, **arguments)
        return wide(lib.host(out))

    def test_the_mask_has_the_low_bit_first_and_is_set_at_zero(self, engine, dtype, strategy):
        signs = np.random.default_rng(0).integers(-1, 2, (2, 8, 24))
        aux = engine.poisoned((2, 8, 16), "uint8")
        assert np.array_equal(self.relu(engine, signs, dtype, strategy, aux=aux), signs > 0)
        expected = np.packbits(signs >= 0, axis=-1, bitorder="little")
        assert np.array_equal(engine.host(aux)[..., :3], expected)

    def test_nan_comes_through(self, engine, dtype, strategy):
        signs = np.ones((2, 8, 24))
        signs[1, 3] = np.nan
        assert np.array_equal(self.relu(engine, signs, dtype, strategy), signs, equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "activation", "aux_shape", "aux_dtype"),
    [
        ((3, 5, 128), "float16", "relu", (3, 5, 16), "uint8"),
        ((5, 129), "float32", "relu", (5, 32), "uint8"),
        ((7,), "float32", "relu", (16,), "uint8"),
        ((3, 5, 37), "bfloat16", "gelu", (3, 5, 37), "bfloat16"),
        ((5, 8), "float8_e4m3fn", "silu", (5, 8), "bfloat16"),
        ((), "float64", "gelu_erf", (), "float64"),
    ],
)
def test_empty_aux(lib, shape, dtype, activation, aux_shape, aux_dtype):
    out = lib.poisoned(shape, dtype)
    aux = bp.empty_aux(out, activation)
    assert type(aux) is type(out)
    assert (tuple(aux.shape), lib.host(aux).dtype.name) == (aux_shape, aux_dtype)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_empty_aux_is_padded_for_fusion(lib, activation):
    new = Maker(lib)
    a, b, out = new.random((3, 37, 29)), new.random((3, 29, 51)), new.poisoned((3, 37, 51))
    arguments = {"aux": bp.empty_aux(out.array, activation), "out": out.array}
    bp.matmul(a.array, b.array, activation=activation, strategy="direct", **arguments)
    assert_product(out.read(), a.values, b.values, activation=activation)


def test_a_function_may_stand_for_an_activation():
    def swish(x):
        raise AssertionError("a registered activation is never called")

    x = np.random.default_rng(0).uniform(-1, 1, (4, 4))
    with pytest.raises(ValueError, match="register_activation"):
        bp.matmul(x, x, activation=swish)
    for name in ("gelu", "silu"):
        bp.register_activation(swish, name)
        assert_product(bp.matmul(x, x, activation=swish), x, x, activation=name)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("cure", ["alpha", "device alpha", "alpha, then silu", "bias", "c"])
def test_float16_does_not_overflow_early(engine, strategy, cure):
    a = engine.array(np.full((2, 8, 20), 64), "float16")
    b = engine.array(np.full((20, 9), 64), "float16")  # each sum is 81920, past float16's 65504
    arguments = {
        "alpha": {"alpha": 0.5},
        "device alpha": {"alpha": engine.array(0.5, "float32")},
        "alpha, then silu": {"alpha": 0.5, "activation": "silu"},
        "bias": {"bias": engine.array(np.full((8, 1), -40960), "float16")},
        "c": {"c": engine.array(np.full(9, 20480), "float16"), "beta": -2},
    }[cure]
    for strides in [(72, 9, 1), (144, 18, 2)]:
        out = Maker(engine).poisoned((2, 8, 9), "float16", strides)
        bp.matmul(a, b, out=out.array, strategy=strategy, **arguments)
        assert np.array_equal(out.read(), np.full((2, 8, 9), 40960))


@pytest.mark.parametrize(
    ("a", "b", "arguments", "result", "mode"),
    [
        *[(t, t, {}, t, "f32") for t in ("float16", "bfloat16", "float32", "complex64")],
        *[(t, t, {}, t, "f64") for t in ("float64", "complex128")],
        ("float16", "bfloat16", {}, "float32", "f32"),
        ("float16", "float32", {}, "float32", "f32"),
        ("float32", "float64", {}, "float64", "f64"),
        ("bfloat16", "complex64", {}, "complex64", "f32"),
        ("float64", "complex64", {}, "complex128", "f64"),
        ("int8", "float16", {}, "float16", "f32"),
        ("int8", "int8", {}, "int32", "i32"),
        ("int8", "int8", {"out_dtype": "float32"}, "float32", "i32"),
        ("bfloat16", "bfloat16", {"out_dtype": "float32"}, "float32", "f32"),
        ("float32", "float32", {"out_dtype": np.float16}, "float16", "f32"),
        ("float32", "float32", {"out_dtype": "complex64"}, "complex64", "f32"),
        ("float16", "float16", {"compute": "f16"}, "float16", "f16"),
        ("float16", "float16", {"compute": "tf32", "out_dtype": "float32"}, "float32", "f32"),
        ("float32", "float32", {"compute": "f64", "out_dtype": "float64"}, "float64", "f64"),
        ("complex64", "complex64", {"compute": "tf32"}, "complex64", "tf32"),
        *[
            ("float32", "float32", {"compute": mode}, "float32", mode)
            for mode in ("f32", "f16x3", "tf32", "fast_f16", "fast_bf16", "bf16x9")
        ],
    ],
)
def test_types_and_compute_modes(lib, a, b, arguments, result, mode):
    new = Maker(lib)
    a, b = new.random((2, M, K), a), new.random((2, K, N), b)
    found = lib.host(bp.matmul(a.array, b.array, **arguments))
    assert found.dtype.name == result
    assert_product(found, a.values, b.values, mode=mode)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, 1), (1, 1)),
        ((5, 7), (7, 3)),
        ((3, 17, 33), (33, 130)),
        ((2, 1, 9, 64), (3, 64, 1)),
        ((4099,), (4099,)),
        ((70001, 4), (4, 4)),
        ((4, 4), (4, 70001)),
    ],
)
def test_int8_is_exact_at_any_shape(lib, a, b):
    new = Maker(lib)
    a, b = new.random(a, "int8"), new.random(b, "int8")
    expected = np.asarray(a.values.astype(np.int64) @ b.values)
    out, bias = new.poisoned(expected.shape, "int32"), new.random(expected.shape[-1:], "int32")
    bp.matmul(a.array, b.array, out=out.array)
    assert np.array_equal(out.read(), expected)
    bp.matmul(a.array, b.array, alpha=-3, bias=bias.array, activation="relu", out=out.array)
    assert np.array_equal(out.read(), np.maximum(-3 * expected + bias.values, 0))


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_an_expanded_operand_is_summed_once_for_each_matrix(engine, rows, batch):
    new = Maker(engine)
    own, shared = new.random((3, rows, 8)), new.random((3, 8, 16), strides=(0, 16, 1))
    expected = ref.wide(shared.values).sum(1 if batch else (0, 1))
    for name, a, b in (
        ("b_sum", own.array, shared.array),
        ("a_sum", bp.batched_transpose(shared.array), bp.batched_transpose(own.array)),
    ):
        for plan in bp.plan_candidates(a, b, **{name: new.poisoned((*batch, 16)).array}):
            plan(a, b, **{name: (total := new.poisoned((*batch, 16))).array})
            ref.assert_within(total.read(), expected, 1e-5)
