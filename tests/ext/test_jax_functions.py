"""Epilogue functions on JAX's arrays: their spellings, gradients, and JAX's transformations."""

import functools
import pickle

import numpy as np
import pytest

import blasplan as bp

from ..function_problems import quarters
from .function_gradients import RandomGradientProblem, cut_small, fused, plainly

jax = pytest.importorskip("jax", reason="JAX is not installed")
jnp, lax, nn = jax.numpy, jax.lax, jax.nn


@pytest.fixture(autouse=True)
def exact_reference():
    with jax.default_matmul_precision("highest"):
        yield


def arrays(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(quarters(rng, shape, "float32")) for shape in shapes]


def assert_close(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(x, y, rtol=2e-5, atol=2e-5)


def with_gradients(function, count=3):
    def total(*inputs):
        results = function(*inputs)
        return sum([jnp.sin(0.3 * x).sum() for x in jax.tree.leaves(results)]), results

    return jax.jit(jax.grad(total, tuple(range(count)), has_aux=True))


def soft(z, w):
    return nn.logsumexp(jnp.tanh(z * w), -1)


def check_random(seed, monkeypatch):
    if seed % 2:
        cut_small(monkeypatch)
    problem = RandomGradientProblem(seed)

    def both(named):
        def call(*inputs):
            return problem.call(named | dict(zip(problem.wanted, inputs, strict=True)))

        results, back = jax.vjp(call, *[named[name] for name in problem.wanted])
        return results, back(tuple(problem.cotangents(results)))

    with jax.enable_x64(problem.dtype == "float64"):
        named = {name: jnp.asarray(x) for name, x in problem.arrays.items()}
        problem.verify(*jax.device_get(jax.jit(functools.partial(both, named))()))


@pytest.mark.parametrize("seed", range(3))
def test_random_functions(seed, jax_lib, monkeypatch):
    for each in range(seed, 3 if jax_lib.on_gpu else 9, 3):
        check_random(each, monkeypatch)


SPELLED = {
    "loss": lambda z, w, i, v: (
        nn.logsumexp(z, -1, keepdims=True)
        - jnp.take_along_axis(z, i[:, None], -1)
        + (nn.one_hot(i, 6) * nn.log_softmax(z * w)).mean()
    ),
    "gates": lambda z, w, i, v: (
        nn.gelu(z[..., 0::2]) * nn.silu(z[:, 1::2]) * w[::-2],
        nn.glu(z) / jnp.sqrt(3.0) + nn.gelu(z[:, :3], approximate=False),
    ),
    "kinks": lambda z, w, i, v: jnp.where(z > w, nn.relu(z), 0.5) + jnp.clip(z, -0.5, 1) * (z % 2),
    "smooth": lambda z, w, i, v: nn.softplus(z) ** -2 + jnp.var(z, 0) + jnp.round(z) * z**3,
    "ranks": lambda z, w, i, v: (*lax.top_k(z + jnp.arange(6) / 64, 2), z.max(0), jnp.argmin(z, 1)),
    "products": lambda z, w, i, v: (
        nn.softmax(z) @ v,
        jnp.einsum("ij,j->i", jnp.exp(z), w),
        v.T @ lax.stop_gradient(z).T * jnp.linalg.norm(z + 3, axis=-1)[-1],
        jnp.ones_like(z).sum(0),
    ),
}


@pytest.mark.parametrize("name", SPELLED)
def test_jaxs_own_functions(name):
    a, b, w, v = arrays((5, 4), (4, 6), (6,), (6, 3))
    index = jnp.array([0, 5, 2, 2, 1])
    found, expected = (
        with_gradients(lambda a, b, w, f=f: f(SPELLED[name])(a, b, w, index, v))(a, b, w)
        for f in (fused, plainly)
    )
    assert_close(found, expected)


def test_jaxs_logsumexp_is_one_reduction():
    a, b, w = arrays((5, 4), (4, 6), (6,))
    ours = bp.plan_matmul(
        a, b, epilogue=lambda z, w: np.tanh(z * w).logsumexp(-1), epilogue_args=[w]
    )
    assert bp.plan_matmul(a, b, epilogue=soft, epilogue_args=[w]).explain() == ours.explain()


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda x, tangent: (jnp.round(x[0]), tangent[0]))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda z: jnp.cumsum(z, -1), r"test_jax_functions.py:\d+.* cumsum is not"),
        (lambda z: np.exp(jnp.tanh(z)), "must run under jax.jit"),
        (lambda z: jnp.exp(z) if jnp.sum(z) > 0 else z, "branch on a value"),
        (lambda z: jnp.exp(z) + np.arange(4.0), "captured an array"),
        (straight_through, "derivative of its own"),
    ],
)
def test_what_cannot_be_translated_is_named(function, words):
    with pytest.raises(TypeError, match=words):
        fused(function)(*arrays((3, 2), (2, 4)))


def test_a_refusal_names_the_line():
    with pytest.raises(bp.UnsupportedError, match=r"test_jax_functions.py:\d+.* a part of z"):
        fused(lambda z: jnp.exp(z)[:, 1:])(*arrays((3, 2), (2, 4)))


def test_eager_calls_see_every_number():
    a, b = arrays((5, 4), (4, 6))
    for captured, given, k in (0.0, 2.0, 1), (-0.0, 2.0, 2), (1.5, jnp.float32(3), 2):

        def function(z, t, k, captured=captured):
            return lax.top_k(z * t + jnp.arange(6) / 64, k)[1], 1 / (jnp.abs(z) * captured)

        assert_close(fused(function)(a, b, given, k), plainly(function)(a, b, given, k))


def test_a_plan_keeps_its_function_and_takes_new_numbers():
    a, b, w = arrays((5, 4), (4, 6), (6,))
    function = lambda z, w, t: (soft(z * t, w), jnp.argmax(z, 0))  # noqa: E731
    plan = pickle.loads(
        pickle.dumps(bp.plan_matmul(a, b, epilogue=function, epilogue_args=(w, 1.0)))
    )
    found = with_gradients(lambda a, b, w: plan(a, b, epilogue_args=(w, 0.5)))(a, b, w)
    assert_close(found, with_gradients(lambda *x: plainly(function)(*x, 0.5))(a, b, w))
    assert_close(plan(a, b, epilogue_args=(w, 0.5)), found[1])


@pytest.mark.parametrize(
    ("shapes", "axes"),
    [
        ([(2, 5, 4), (4, 6), (6,)], (0, None, None)),
        ([(5, 4), (4, 2, 6), (2, 6)], (None, 1, 0)),
        ([(2, 4), (4, 6), (6,)], (0, None, None)),
        ([(5, 4), (4, 6), (6, 2)], (None, None, 1)),
    ],
)
def test_vmap_inside_and_outside_grad(shapes, axes):
    def function(z, w):
        return soft(z, w), jnp.exp(z) @ w, z.max(0), w.sum()

    inputs = arrays(*shapes)
    for transform in (
        lambda f: with_gradients(jax.vmap(f, axes)),
        lambda f: jax.vmap(with_gradients(f), axes),
    ):
        assert_close(transform(fused(function))(*inputs), transform(plainly(function))(*inputs))
    is_looped = "scan" in str(jax.make_jaxpr(jax.vmap(fused(function), axes))(*inputs))
    assert is_looped == (axes[:2] == (None, None))


def test_complex_wrappers_and_a_quantized_weight(monkeypatch):
    cut_small(monkeypatch)
    x, y, w, weight = arrays((24, 32), (6, 32), (6,), (6, 32))
    function = lambda z, w: (jnp.exp(z * w / 16).sum(0).imag, abs(z + 9).max(-1))  # noqa: E731
    inputs = x * (1 + 0.5j) + x[::-1], y * (0.25 - 1j), w + 1j
    found = with_gradients(lambda a, b, w: fused(function)(a, bp.adjoint(b), w))(*inputs)
    assert_close(found, with_gradients(lambda a, b, w: function(a @ b.conj().T, w))(*inputs))
    q = bp.quantize(weight, bp.schemes.Q4_0)
    found = with_gradients(lambda a, w: fused(soft)(a, bp.transpose(q), w), 2)(x, w)
    assert_close(found, with_gradients(lambda a, w: soft(a @ bp.dequantize(q).T, w), 2)(x, w))


def test_reverse_mode_nests_and_forward_mode_is_refused():
    def gelus(z):
        return z.gelu() + z.gelu("tanh") + z.silu() + z.logsumexp(-1, True)

    def same(z):
        return nn.gelu(z, False) + nn.gelu(z) + nn.silu(z) + nn.logsumexp(z, -1, keepdims=True)

    a, b, w = arrays((3, 4), (4, 6), (6,))
    found, expected = (
        jax.jit(jax.jacrev(jax.grad(lambda w, f=f: jnp.sin(f(a, b * w)).sum())))(w)
        for f in (fused(gelus), plainly(same))
    )
    assert_close(found, expected)
    call = functools.partial(fused(soft), a, b)
    for refused in (
        jax.jacfwd(call),
        jax.hessian(call),
        jax.jit(lambda w: jax.jvp(call, (w,), (w,))),
    ):
        with pytest.raises(bp.UnsupportedError, match="forward mode") as caught:
            refused(w)
        assert caught.value.reason is bp.Refusal.GRADIENT


def test_a_gradient_holds_a_part_of_z(jax_lib):
    inputs = [jax.ShapeDtypeStruct(x, jnp.float32) for x in ((16384, 16), (16, 32768), (32768,))]
    memory = with_gradients(fused(soft)).lower(*inputs).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 16384 * 32768 * 4 / 4


def test_an_executable_is_made_again_from_its_text(jax_lib):
    from jax.experimental import serialize_executable

    from blasplan_jax import custom_calls

    inputs = arrays((5, 4), (4, 6), (6,))
    function = lambda z, w: soft(z * 0.375, w)  # noqa: E731
    stored = serialize_executable.serialize(
        with_gradients(fused(function)).lower(*inputs).compile()
    )
    custom_calls._load.cache_clear()
    custom_calls._routine.cache_clear()
    loaded = serialize_executable.deserialize_and_load(
        *stored, backend=jax_lib.place.client, execution_devices=[jax_lib.place]
    )
    assert_close(loaded(*inputs), with_gradients(plainly(function))(*inputs))


def test_gradients_inside_shard_map_scan_and_checkpoint(monkeypatch):
    cut_small(monkeypatch)
    mesh = jax.make_mesh(
        (1,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:1]
    )

    def sharded(f):
        def scanned(a, b, w):
            return lax.map(jax.checkpoint(lambda x: f(x, b, w)), a)

        return jax.shard_map(
            scanned, mesh=mesh, in_specs=(jax.P("rows"), jax.P(), jax.P()), out_specs=jax.P("rows")
        )

    inputs = jax.device_put(arrays((2, 20, 4), (4, 12), (12,)), jax.devices("cpu")[0])
    assert_close(*[with_gradients(sharded(f(soft)))(*inputs) for f in (fused, plainly)])
