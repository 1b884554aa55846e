"""One table of hooks, for every array library: eagerly, in a plan, and under each transform.

Each hook triples what it is given, so one that is passed by, or applied twice, shows in the result.
"""

from dataclasses import dataclass

import numpy as np
import pytest

import blasplan as bp

from .. import reference as ref

RNG = np.random.default_rng(0)
X, W = ref.random(RNG, (2, 5, 32), "float32"), ref.random(RNG, (32, 7), "float32")


@dataclass
class Applies:
    data: object


@dataclass
class AppliesFlipped:
    data: object


@dataclass
class Unwraps:
    data: object


@dataclass
class Stores:
    data: object


@dataclass
class Refuses:
    data: object


def refuse(x, trans, name):
    raise KeyError(f"{name} as {trans}")


for cls in Applies, Refuses:
    bp.unwrap_op.register(cls, lambda x: ("N", x.data))
bp.unwrap_op.register(AppliesFlipped, lambda x: ("T", x.data))
bp.unwrap_op.register(Unwraps, lambda x: ("N", 3 * x.data))
for cls in Applies, AppliesFlipped:
    bp.apply_operand.register(cls, lambda x, trans, name: 3 * bp.checked_unwrap(x, trans, name))
bp.apply_operand.register(Refuses, refuse)
bp.stored.register(Stores, lambda x: bp.Plain(3 * x.data))


def flipped(x):
    return x.swapaxes(-1, -2)


HOOKS = {
    "apply_operand": Applies,
    "apply_operand with a flag": lambda x: AppliesFlipped(flipped(x)),
    "apply_operand in a wrapper": lambda x: bp.batched_transpose(Applies(flipped(x))),
    "apply_operand around a wrapper": lambda x: Applies(bp.batched_transpose(flipped(x))),
    "unwrap_op": Unwraps,
    "stored": Stores,
}


@pytest.fixture(params=[(hook, side) for hook in HOOKS for side in "ab"], ids=" on ".join)
def product(request):
    """`3 * x @ w`, by `matmul` or by `function`."""
    hook, side = HOOKS[request.param[0]], request.param[1]

    def call(x, w, function=bp.matmul, **options):
        return function(*((hook(x), w) if side == "a" else (x, hook(w))), **options)

    return call


def by_plan(a, b):
    return bp.plan_matmul(a, b)(a, b)


def assert_tripled(found):
    ref.assert_product(np.asarray(found), 3 * ref.wide(X), W, mode="f32")


def assert_gradients(grad_x, grad_w, activation=None):
    """Of the sum of the result."""
    z = 3 * ref.wide(X) @ ref.wide(W)
    grad = 3 * (ref.derivative(activation, z) if activation else np.ones_like(z))
    np.testing.assert_allclose(grad_x, grad @ ref.wide(W).T, atol=1e-4)
    np.testing.assert_allclose(grad_w, (ref.wide(X).mT @ grad).sum(0), atol=1e-4)


@pytest.mark.parametrize("function", [bp.matmul, by_plan])
def test_eagerly(lib, product, function):
    for _ in range(2):  # the second time, its signature is known
        assert_tripled(lib.host(product(lib.array(X), lib.array(W), function)))


def test_an_error_of_a_hook_reaches_the_caller(lib):
    with pytest.raises(KeyError, match="b as N"):
        bp.matmul(lib.array(X), Refuses(lib.array(W)))


@pytest.mark.parametrize("function", [bp.matmul, by_plan])
@pytest.mark.parametrize("transform", ["eager", "jit", "vmap", "jvp"])
def test_under_jax(jax_lib, product, function, transform):
    jax, x, w = jax_lib.jax, jax_lib.array(X), jax_lib.array(W)
    transforms = {
        "eager": lambda f: f(x),
        "jit": lambda f: jax.jit(f)(x),
        "vmap": lambda f: jax.vmap(f)(x),
        "jvp": lambda f: jax.jvp(f, (x + 1,), (x,))[1],
    }
    assert_tripled(transforms[transform](lambda x: product(x, w, function)))


@pytest.mark.parametrize("activation", [None, "silu"])
def test_gradients_in_jax(jax_lib, product, activation):
    def loss(x, w):
        return product(x, w, activation=activation).sum()

    found = jax_lib.jax.grad(loss, (0, 1))(jax_lib.array(X), jax_lib.array(W))
    assert_gradients(*found, activation)


def test_an_error_of_a_hook_reaches_the_caller_under_jit(jax_lib):
    with pytest.raises(KeyError, match="a as N"):
        jax_lib.jax.jit(lambda x: bp.matmul(Refuses(x), jax_lib.array(W)))(jax_lib.array(X))


def test_converting_a_jax_array_takes_what_its_hook_gives(jax_lib):
    q = bp.quantize(Applies(jax_lib.array(X)), bp.schemes.Q8_0)
    np.testing.assert_allclose(bp.dequantize(q), 3 * X, atol=3 / 127)


@pytest.mark.parametrize("transform", ["vmap", "jvp", "compile", "profile", "count flops"])
def test_under_torch(torch_lib, product, transform):
    from torch.utils.flop_counter import FlopCounterMode

    torch, x, w = torch_lib.torch, torch_lib.array(X), torch_lib.array(W)

    def within(context, f):
        with context:
            return f(x)

    transforms = {
        "vmap": lambda f: torch.vmap(f)(x),
        "jvp": lambda f: torch.func.jvp(f, (x + 1,), (x,))[1],
        "compile": lambda f: torch.compiler.reset() or torch.compile(f, backend="aot_eager")(x),
        "profile": lambda f: within(torch.profiler.profile(activities=cpu), f),
        "count flops": lambda f: within(FlopCounterMode(display=False), f),
    }
    cpu = [torch.profiler.ProfilerActivity.CPU]
    assert_tripled(torch_lib.host(transforms[transform](lambda x: product(x, w))))


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("transform", ["autograd", "func"])
def test_gradients_in_torch(torch_lib, product, activation, transform):
    def loss(x, w):
        return product(x, w, activation=activation).sum()

    torch, inputs = torch_lib.torch, [torch_lib.array(x).clone() for x in (X, W)]
    if transform == "func":
        found = torch.func.grad(loss, (0, 1))(*inputs)
    else:
        found = torch.autograd.grad(loss(*[x.requires_grad_() for x in inputs]), inputs)
    assert_gradients(*map(torch_lib.host, found), activation)


def test_under_autocast(torch_lib, product):
    torch, x, w = torch_lib.torch, torch_lib.array(X), torch_lib.array(W)
    with torch.autocast(x.device.type, torch.bfloat16):
        found = torch_lib.host(product(x, w))
    assert found.dtype.name == "bfloat16"
    ref.assert_product(found, 3 * ref.wide(X), W, mode="fast_bf16")
