"""JAX arrays as operands: eagerly and compiled, with plans, packed weights and refusals."""

import numpy as np
import pytest

import blasplan as bp

from .. import reference as ref
from ..fp8_rounding import PINNED, rounded
from ..processes import python

jax = pytest.importorskip("jax", reason="JAX is not installed")
jnp = jax.numpy
T = bp.batched_transpose
on_the_cpu = pytest.mark.parametrize("_jax_backend", ["jax-cpu"], indirect=True)


@pytest.fixture
def new(jax_lib):
    rng = np.random.default_rng(0)
    return lambda *shape, dtype="float32": jax_lib.array(ref.random(rng, shape, dtype))


def check(found, a, b, **keywords):
    assert isinstance(found, jax.Array)
    ref.assert_product(np.asarray(found), np.asarray(a), np.asarray(b), **keywords)


def refused(reason, match):
    return pytest.raises(bp.UnsupportedError, match=match, check=lambda x: x.reason is reason)


def calls_in(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().as_text().count('target="blasplan')


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "complex64", "int8"])
def test_eagerly_and_compiled(jax_lib, new, dtype):
    a, b = new(3, 40, 64, dtype=dtype), new(48, 64, dtype=dtype)
    for function in bp.matmul, jax.jit(bp.matmul):
        found = function(a, T(b))
        assert found.devices() == {jax_lib.place}
        check(found, a, np.asarray(b).T)


@pytest.mark.parametrize("shapes", [[(0, 4), (4, 3)], [(2, 0), (0, 3)], [(5,), (5,)]])
def test_empty_arrays_and_vectors(new, shapes):
    a, b = [new(*shape) for shape in shapes]
    check(bp.matmul(a, b), a, b)


def test_jax_names_its_own_activations(new):
    a, b, bias = new(8, 16), new(16, 24), new(24)
    for name in "relu", "gelu", "silu":
        plan = bp.plan_matmul(a, b, bias=bias, activation=getattr(jax.nn, name))
        check(plan(a, b, bias=bias), a, b, plus=np.asarray(bias), activation=name, plan=plan)


def test_an_fp8_result_and_a_fused_derivative(new):
    a, b, z = new(16, 32, dtype="bfloat16"), new(32, 16, dtype="bfloat16"), new(16, 16)
    found = bp.matmul(a, b, out_dtype="float8_e4m3fn", out_scale=jnp.float32(4))
    check(found, 4 * ref.wide(a), b, mode="f32")
    found = jax.vmap(lambda a: bp.matmul(a, b, activation_grad="silu", aux=z, out_dtype="float32"))(
        jnp.stack([a, -a])
    )
    expected = ref.wide(a) @ ref.wide(b) * ref.derivative("silu", ref.wide(z))
    ref.assert_within(np.asarray(found), np.stack([expected, -expected]), 1e-4)


def test_special_values_keep_their_rules(jax_lib, new):
    c, nan = new(4, 4), jax_lib.array(np.full((4, 4), np.nan, np.float32))
    for function in bp.matmul, bp.plan_matmul(nan, nan, c=c):
        np.testing.assert_array_equal(jax.jit(lambda x, f=function: f(x, x, c=c, alpha=0))(nan), c)
    tiny = jax_lib.array(np.full((4, 4), 2.0**-140, np.float32))
    np.testing.assert_array_equal(bp.matmul(tiny, jax_lib.array(np.eye(4), "float32")), tiny)


def test_a_transpose_is_not_copied_and_vmap_is_one_product(new):
    a, b = new(5, 3, 16, 8), new(3, 5, 16, 24)

    def function(a, b):
        return bp.matmul(a.transpose(1, 0, 2, 3).mT, b)

    check(jax.jit(function)(a, b), np.asarray(a).transpose(1, 0, 3, 2), b)
    text = jax.jit(jax.vmap(bp.matmul, (1, 0))).lower(a.mT, b).compile().as_text()
    text += jax.jit(function).lower(a, b).compile().as_text()
    assert text.count("custom-call(") == 2
    assert not any(f" {name}(" in text for name in ("transpose", "copy", "fusion", "while"))


def test_a_plan_keeps_its_route_and_checks_its_arrays(jax_lib, new):
    a, b = new(8, 4096), new(4096, 8)
    host = np.asarray(a), np.asarray(b)
    assert bp.supported(a, b) and not bp.supported(a, b, compute="i32")
    for plan in bp.plan_candidates(a, b, count=3, alpha=2.0):
        text = jax.jit(plan).lower(a, b).as_text()
        assert all(strategy in text for strategy, _ in plan.route)
        check(jax.jit(plan)(a, b), 2 * host[0], host[1])
    check(plan(a, b, alpha=-4), -4 * host[0], host[1])
    with pytest.raises(bp.PlanMismatchError, match="shape"):
        jax.jit(plan)(a[1:], b)
    with pytest.raises(bp.OrientationError):
        plan(a, T(b.T))
    gradient = jax.grad(lambda a: plan(a, b).sum())(a)
    check(gradient, np.full((8, 8), 2, np.float32), host[1].T)


def test_a_plan_for_the_host_is_made_again_for_another_device(new):
    a, b = new(40, 24), new(24, 16)
    plan = bp.plan_matmul(np.asarray(a), np.asarray(b), alpha=2)
    check(jax.jit(plan)(a, b), 2 * np.asarray(a), b)


def test_scratch_in_a_loop_with_changing_buffers(new):
    """On a GPU, XLA captures such a program, and replays it."""
    w = new(33, 33) / 4

    @jax.jit
    def chain(x):
        for _ in range(6):
            x = bp.matmul(x, w, strategy="pad") + 1
        return jax.lax.fori_loop(0, 3, lambda _, x: bp.matmul(x, w, strategy="pad") + 1, x)

    assert bp.plan_matmul(new(65, 33), w, strategy="pad").workspace_size
    inputs = [new(65, 33) for _ in range(5)]
    for x, found in zip(inputs, [chain(x) for x in inputs], strict=True):
        expected = ref.wide(x)
        for _ in range(9):
            expected = expected @ ref.wide(w) + 1
        ref.assert_within(np.asarray(found), expected, 1e-4)


def test_an_expert_layer_and_its_gradients_in_bfloat16(jax_lib, new):
    x, w = new(24, 64, dtype="bfloat16"), new(4, 96, 64, dtype="bfloat16") / 4
    token, ends = np.random.default_rng(0).integers(0, 24, 50), np.array([7, 7, 30, 47])
    indices = {"a_index": jax_lib.array(token, "int32"), "offsets": jax_lib.array(ends, "int32")}

    def ours(x, w):
        return bp.matmul(x, T(w), **indices, activation="silu", gated=True)

    def theirs(x, w):
        group = np.searchsorted(ends, np.arange(47), "right")
        gate, up = jnp.split(jnp.einsum("tk,tnk->tn", x[token[:47]], w[group]), 2, -1)
        return jnp.pad(jax.nn.silu(gate) * up, ((0, 3), (0, 0)))

    def both_ways(function, x, w):
        result, backward = jax.vjp(function, x, w)
        return result, *backward(jnp.ones_like(result))

    found = jax.jit(both_ways, static_argnums=0)(ours, x, w)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(both_ways, static_argnums=0)(theirs, ref.wide(x), ref.wide(w))
    for mine, wanted in zip(found, map(np.asarray, expected), strict=True):
        assert mine.dtype == jnp.bfloat16
        ref.assert_within(np.asarray(mine), wanted, 2.0**-7 * np.abs(wanted).max())


@on_the_cpu
def test_bad_indices_are_errors_on_the_host(new):
    a, b = new(6, 4), new(2, 4, 3)
    with pytest.raises(ValueError, match=r"^offsets"):
        bp.matmul(a, b, offsets=jnp.array([5, 2]))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="a_index"):
        jax.jit(lambda i: bp.matmul(a, b, a_index=i))(jnp.array([6])).block_until_ready()
    check(bp.matmul(a, b), a, b)


@pytest.mark.parametrize("name", ["Q4_0", "FP8_ROW", "NVFP4"])
def test_quantized_weights(new, name):
    scheme, x, w = getattr(bp.schemes, name), new(3, 8, 64), new(3, 16, 64)
    on_host = bp.quantize(np.asarray(w), scheme)
    numbers = bp.dequantize(on_host)
    q = jax.jit(bp.quantize, static_argnums=1)(w, scheme)
    assert (q.shape, q.dtype, q.scheme) == (w.shape, "float32", scheme)
    np.testing.assert_array_equal(bp.dequantize(q), numbers)

    def layer(x, q):
        return bp.matmul(x, T(q))

    check(jax.jit(layer)(x, q), x, numbers.swapaxes(1, 2))
    check(jax.grad(lambda x: layer(x, q).sum())(x), np.ones((3, 8, 16), np.float32), numbers)
    if not scheme.global_scale:
        check(jax.vmap(layer)(x, q), x, numbers.swapaxes(1, 2))
        assert calls_in(jax.vmap(layer), x, q) == 1


@on_the_cpu
def test_a_quantized_array_is_indexed_moved_and_scanned(new):
    x, w = new(8, 64), new(3, 16, 64)
    q = jax.vmap(lambda w: bp.quantize(w, bp.schemes.Q8_0))(w).to("cpu")
    numbers = bp.dequantize(bp.quantize(np.asarray(w), bp.schemes.Q8_0)).swapaxes(1, 2)
    check(jax.jit(lambda q, i: bp.matmul(x, T(q[i])))(q, 2), x, numbers[2])
    check(jax.lax.map(lambda q: bp.matmul(x, T(q)), q), x, numbers)
    zeros = jnp.ones(q.scales.shape)
    shifted = bp.Quantized(q.values, q.scales, q.scheme, dtype=q.dtype, zero_points=zeros)
    numbers = bp.dequantize(jax.tree.map(np.asarray, shifted)).swapaxes(1, 2)
    check(jax.vmap(lambda q: bp.matmul(x, T(q)))(shifted), x, numbers)


@on_the_cpu
def test_no_gradient_is_dropped(new):
    x, scheme = new(4, 32), bp.schemes.Q8_0
    q = bp.quantize(x, scheme)

    def rescaled(s):
        return bp.Quantized(q.values, q.scales * s.astype("float16"), scheme, dtype="float32")

    for match, function in {
        "^quantize": lambda s: bp.quantize(x * s, scheme).scales,
        "^dequantize": lambda s: bp.dequantize(rescaled(s)),
        "quantized b": lambda s: bp.matmul(x, T(rescaled(s))),
        "activation_grad": lambda s: bp.matmul(x, T(x * s), activation_grad="gelu", aux=x[:, :4]),
        "out_scale": lambda s: bp.matmul(x, T(x), out_scale=s, out_dtype="float8_e5m2"),
    }.items():
        with refused(bp.Refusal.GRADIENT, match):
            jax.jvp(function, (jnp.float32(1),), (jnp.float32(1),))


@on_the_cpu
@pytest.mark.parametrize("function", [bp.matmul, bp.plan_matmul])
def test_what_would_be_written_is_refused_by_name(new, function):
    x, row = new(4, 4), new(4)
    for name, arguments in {
        "out": {"out": x},
        "aux": {"aux": x, "activation": "gelu"},
        "a_sum": {"a_sum": row},
        "b_sum": {"b_sum": row},
        "bias_grad": {"bias_grad": row, "aux": x, "activation_grad": "gelu"},
        "amax": {"amax": new(), "out_dtype": "float8_e5m2"},
        "workspace": {"workspace": row},
    }.items():
        with refused(bp.Refusal.NO_STORAGE, f"^{name} would be written.*immutable"):
            function(x, x, **arguments)
        assert not bp.supported(x, x, **arguments)
    with refused(bp.Refusal.NO_STORAGE, "immutable"):
        bp.empty_aux(x, "gelu")


@on_the_cpu
def test_malformed_calls_raise_as_with_numpy(new):
    x = new(4, 4)
    for function in bp.matmul, jax.jit(bp.matmul), jax.grad(bp.matmul):
        with pytest.raises(ValueError, match="inner sizes differ"):
            function(x, x[1:])
    with refused(bp.Refusal.NO_STORAGE, "immutable"):
        bp.matmul(x, x, out=np.zeros((4, 4), "float32"))
    with pytest.raises(TypeError, match="only be used for planning"):
        bp.matmul(x, bp.Spec((4, 4), "float32"))
    with pytest.raises(ValueError, match="stream"):
        jax.jit(lambda x: bp.matmul(x, x, stream=1))(x)
    with refused(bp.Refusal.DTYPE, "jax_enable_x64"):
        bp.matmul(x, x, out_dtype="float64")


FIRST = """
import sys, jax, numpy as np, blasplan as bp
x = np.random.default_rng(0).normal(size=(33, 33)).astype("f")
x = jax.device_put(x, jax.devices(sys.argv[1])[0])
function = jax.jit(lambda x: bp.matmul(x, x, alpha=2.0, strategy="pad"))
def check(found):
    np.testing.assert_allclose(found, 2 * np.asarray(x, float) @ np.asarray(x, float), atol=1e-4)
"""


def test_an_executable_needs_nothing_of_the_process_that_compiled_it(jax_lib, tmp_path):
    save = """
from jax.experimental import serialize_executable as s
import pickle
pickle.dump(s.serialize(function.lower(x).compile()), open("program", "wb"))
check(function(x))
"""
    load = """
from jax.experimental import serialize_executable as s
import pickle, blasplan_jax
check(s.deserialize_and_load(*pickle.load(open("program", "rb")), backend=sys.argv[1])(x))
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
check(function(x))
assert any(event.endswith("/cache_hits") for event in hits)
big = jax.numpy.tile(x, (20, 20))
for _ in range(20):  # which are still running at exit
    big = bp.matmul(big, big)
print("done")
"""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    platform = jax_lib.device.partition(":")[0]
    python("-c", FIRST + save, platform, cwd=tmp_path, **settings)
    assert python("-c", FIRST + load, platform, cwd=tmp_path, **settings) == "done\n"


def test_a_first_call_and_sharded_arrays():
    script = """
import jax, numpy as np, blasplan as bp
x, w = np.random.default_rng(0).normal(size=(2, 8, 8)).astype("f")
first = jax.jit(bp.matmul)(x, bp.transpose(jax.numpy.asarray(w)))  # before any extension is loaded
np.testing.assert_allclose(first, x @ w.T, atol=1e-5)
for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), axis_types=(kind,))):
        specs = jax.P("rows"), jax.P()
        by_hand = jax.shard_map(bp.matmul, in_specs=specs, out_specs=specs[0])
        for f in bp.matmul, by_hand:
            step = jax.value_and_grad(lambda x, w: (f(x, w) ** 2).sum() / 2, (0, 1))
            _, (dx, dw) = jax.jit(step)(*jax.device_put((x, w), specs))
            np.testing.assert_allclose(dx, x @ w @ w.T, atol=1e-4)
            np.testing.assert_allclose(dw, x.T @ x @ w, atol=1e-4)
print("done")
"""
    assert python("-c", script, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2") == "done\n"


@pytest.mark.parametrize("is_jitted", [False, True])
def test_numpy_arrays_are_constants(jax_lib, is_jitted):
    rng = np.random.default_rng(0)
    x, w, v = rng.uniform(-1, 1, (6, 32)).astype("f4"), rng.uniform(-1, 1, (6, 32)), np.arange(6.0)
    q = bp.quantize(w.astype("f4"), bp.schemes.Q8_0)
    rounded, index = ref.wide(w.astype("f4")), np.array([5, 0, 0])
    cases = [
        (lambda x: bp.matmul(x, w.T, bias=v), x @ rounded.T + v),
        (lambda x: bp.matmul(w[::2], bp.transpose(x), alpha=np.array(2.0)), 2 * rounded[::2] @ x.T),
        (lambda x: bp.matmul(w, w.T, c=x[:, :6]), rounded @ rounded.T + x[:, :6]),
        (lambda x: bp.matmul(x, bp.transpose(q), a_index=index), x[index] @ bp.dequantize(q).T),
        (lambda x: bp.einsum("ik,jk,j->i", w, x, v), rounded @ x.T @ v),
    ]
    for function, expected in cases:
        found = (jax_lib.jax.jit(function) if is_jitted else function)(jax_lib.array(x))
        assert found.devices() == {jax_lib.place}
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def test_fp8_reaches_the_product_and_both_gradients(new):
    a, b = new(16, 272, dtype="bfloat16"), new(272, 24, dtype="bfloat16")
    found = jax.jit(lambda a, b: bp.matmul(a, b, out_dtype="float32", **PINNED))(a, b)
    check(found, rounded(a), rounded(b.T, 128).T, mode="fp8")
    gradients = jax.grad(lambda a, b: bp.matmul(a, b, compute="fp8").sum(), (0, 1))
    assert str(jax.make_jaxpr(gradients)(a, b)).count("compute=fp8") == 3
    ones = np.ones((16, 24))
    for found, factors in zip(gradients(a, b), [(ones, b.T), (a.T, ones)], strict=True):
        check(found, *factors)
