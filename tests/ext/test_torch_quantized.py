"""A `Quantized` under autograd, autocast and `torch.compile`."""

import itertools
import pickle
import weakref
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import blasplan as bp
from blasplan import schemes as s

from .. import reference as ref
from ..backends import backend
from ..processes import python
from ..quantized_problems import NAMED, SCHEMES, each
from ..stored_arrays import random_quantized
from ..torch_helpers import (
    FUNCTIONS,
    Flipped,
    assert_same_gradients,
    compiled,
    refusal,
    tensors,
    torch,
)

CPU = backend("torch-cpu")
T = bp.batched_transpose


def weights(lib, shape, scheme=s.Q4_0, dtype="float64", **types):
    """A `Quantized` with zero points, and its numbers as a float64 tensor."""
    q, numbers = random_quantized(lib, scheme, shape, dtype, **{"zero_points": "uint8"} | types)
    return q, lib.array(numbers)


def assert_near(lib, found, left, right, dtype="bfloat16"):
    """The quantized one of the two is rounded to `dtype`, and the sums are in float32."""
    left, right = (ref.wide(lib.host(x)) for x in (left, right))
    term = 1.01 * float(ml_dtypes.finfo(dtype).eps) + 2 * ref.TERM_ERROR["f32"]
    assert found.dtype == getattr(torch, dtype)
    ref.assert_within(lib.host(found), left @ right, term * (np.abs(left) @ np.abs(right)))


@pytest.mark.parametrize("scheme", each(SCHEMES))
def test_the_gradient_beside_every_scheme(scheme):
    q, w = weights(CPU, (2, 16, 32), scheme)
    assert_same_gradients(
        lambda x, y: bp.matmul(x, T(q)) + bp.matmul(q, y),
        lambda x, y: x @ w.mT + w @ y,
        tensors(CPU, "float64", (2, 16, 32), (2, 32, 16)),
    )


def eager(function):
    return function


PLAIN_SHAPES = [(32,), (3, 32), (2, 3, 32), (4, 1, 3, 32), (0, 32)]
PACKED_SHAPES = [(32,), (5, 32), (2, 5, 32), (1, 1, 5, 32)]


@pytest.mark.parametrize(
    ("plain", "packed", "wrap"),
    [
        *itertools.product(PLAIN_SHAPES, PACKED_SHAPES, [eager]),
        ((32,), (2, 5, 32), compiled),
        ((2, 3, 32), (32,), compiled),
        ((4, 1, 3, 32), (2, 5, 32), compiled),
    ],
)
def test_broadcasting_and_vectors_on_either_side(plain, packed, wrap):
    (q, w), inputs = weights(CPU, packed), tensors(CPU, "float64", plain)

    def flip(x):
        return x if x.ndim == 1 else x.mT if isinstance(x, torch.Tensor) else T(x)

    assert_same_gradients(
        wrap(lambda x: torch.cat([bp.matmul(x, flip(q)).ravel(), bp.matmul(q, flip(x)).ravel()])),
        lambda x: torch.cat([(x @ flip(w)).ravel(), (w @ flip(x)).ravel()]),
        inputs,
    )


@pytest.mark.parametrize("activation", [None, *FUNCTIONS])
@pytest.mark.parametrize("side", ["left", "right"])
def test_gradcheck_to_the_second_derivative(side, activation):
    q, _ = weights(CPU, (2, 3, 8), s.INT8_ROW)
    shape = (3, 8) if side == "left" else (8, 3)

    def function(x, c, bias):
        operands = (x, T(q)) if side == "left" else (q, x)
        return bp.matmul(*operands, c=c, bias=bias, alpha=0.5, beta=-2, activation=activation)

    inputs = tensors(CPU, "float64", shape, (3, 1), (2, 1, 3))
    for checked in (function, compiled(function, "eager")):  # the others differentiate only once
        assert torch.autograd.gradcheck(checked, inputs)
        assert torch.autograd.gradgradcheck(checked, inputs)


def test_blocks_across_k_a_plan_and_scalars_as_arrays(torch_lib):
    q, w = weights(torch_lib, (8, 32))
    inputs = x, c = tensors(torch_lib, "float64", (2, 3, 8), (32,))
    (alpha,) = tensors(torch_lib, "float64", (), requires_grad=False)
    plan = bp.plan_matmul(x, q, c=c, alpha=alpha, beta=alpha, activation="silu")
    assert_same_gradients(
        lambda x, c: plan(x, q, c=c, alpha=alpha, beta=alpha),
        lambda x, c: FUNCTIONS["silu"](alpha * (x @ w + c)),
        inputs,
    )


def test_a_complex_operand_and_a_strangers_wrapper():
    q, w = weights(CPU, (5, 32))
    assert_same_gradients(
        lambda x: bp.matmul(bp.adjoint(x), Flipped(q), alpha=2j),
        lambda x: 2j * x.mH @ w.T.to(x.dtype),
        tensors(CPU, "complex128", (32, 3)),
    )


@pytest.mark.parametrize("wrap", [eager, compiled])
def test_a_bias_beside_two_quantized_operands(wrap):
    (a, left), (b, right) = weights(CPU, (3, 32), s.FP8_ROW), weights(CPU, (5, 32), s.NVFP4)
    assert_same_gradients(
        wrap(lambda bias: bp.matmul(a, T(b), bias=bias, activation="gelu")),
        lambda bias: FUNCTIONS["gelu"](left @ right.T + bias),
        tensors(CPU, "float64", (5,)),
    )


@pytest.mark.parametrize("wrap", [eager, compiled])
def test_only_the_packed_arrays_are_kept_for_the_backward_pass(wrap):
    (q, _), (x,), saved = weights(CPU, (64, 64)), tensors(CPU, "float64", (3, 64)), []
    function = wrap(lambda x: bp.matmul(x, T(q)))
    function(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        hidden = 2 * x
        y, alive = function(hidden), weakref.ref(hidden)
    del hidden
    assert {t.data_ptr() for t in saved} == {t.data_ptr() for t in bp.stored(q).arrays.values()}
    assert alive() is None and y.requires_grad


def test_a_change_to_the_weights_before_the_backward_pass_is_noticed():
    (q, _), (x,) = weights(CPU, (5, 32)), tensors(CPU, "float64", (3, 32))
    y = bp.matmul(x, T(q))
    q.zero_points.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_selective_checkpoint_sees_the_operator():
    from torch.utils import checkpoint

    (q, w), seen = weights(CPU, (5, 32)), set()

    def policy(ctx, operator, *args, **kwargs):
        seen.add(str(operator))
        return checkpoint.CheckpointPolicy.MUST_SAVE

    assert_same_gradients(
        lambda x: checkpoint.checkpoint(
            lambda x: bp.matmul(x, T(q)).sin(),
            x,
            use_reentrant=False,
            context_fn=lambda: checkpoint.create_selective_checkpoint_contexts(policy),
        ),
        lambda x: (x @ w.T).sin(),
        tensors(CPU, "float64", (3, 32)),
    )
    assert "blasplan.matmul.default" in seen


@pytest.mark.parametrize("name", ["values", "scales", "global_scale", "zero_points"])
def test_the_arrays_of_a_quantized_operand_get_no_gradient(name):
    q, w = weights(CPU, (5, 32), SCHEMES["FP8_ROW-global"], zero_points="float32")
    (x,) = tensors(CPU, "float64", (3, 32))
    getattr(q, name).requires_grad_()

    def function(x):
        return bp.matmul(x, T(q))

    for call in (function, compiled(function, fullgraph=False)):
        assert refusal(call, x) is refusal(call, x.detach()) is bp.Refusal.GRADIENT
        with torch.no_grad():
            ref.assert_product(*map(CPU.host, (call(x), x, w.T)))


def test_what_hinders_a_plain_gradient_hinders_this_one():
    (q, _), (x, out) = weights(CPU, (5, 32)), tensors(CPU, "float64", (3, 32), (3, 5))
    assert refusal(bp.matmul, x, T(q), out=out.detach()) is bp.Refusal.GRADIENT
    with pytest.raises(TypeError, match="Spec has no elements"):
        bp.matmul(x, T(bp.Spec((5, 32), "float64", scheme=s.Q4_0)))


@pytest.mark.parametrize("wrap", [eager, compiled])
def test_autocast(torch_lib, wrap):
    q, w = weights(torch_lib, (64, 128), dtype="float32", scales="bfloat16")
    x, grad = tensors(torch_lib, "float32", (2, 3, 128), (2, 3, 64))
    with torch.autocast(x.device.type, torch.bfloat16):
        y = wrap(lambda x: bp.matmul(x, T(q)))(x)
    assert_near(torch_lib, y, x.bfloat16(), w.T)
    y.backward(grad.bfloat16())
    assert x.grad.dtype == torch.float32 and q.dtype == "float32"
    assert_near(torch_lib, x.grad.bfloat16(), grad.bfloat16(), w)


def test_autocast_leaves_float64_and_plans_alone():
    (q, w), (x,) = weights(CPU, (5, 32)), tensors(CPU, "float64", (3, 32))
    single = x.float(), T(q.to("float32"))
    plan = bp.plan_matmul(*single)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_gradients(lambda x: bp.matmul(x, T(q)), lambda x: x @ w.T, (x,))
        assert plan(*single).dtype == torch.float32


class Experts(torch.nn.Module):
    """One weight is an attribute, and the other is made from buffers."""

    def __init__(self, up, down):
        super().__init__()
        self.up, self.scheme = up, down.scheme
        for name, x in bp.stored(down).arrays.items():
            self.register_buffer(name, x)

    def forward(self, x, bias):
        hidden = bp.matmul(x, T(self.up[1]), bias=bias, activation="gelu")
        down = bp.Quantized(
            self.values, self.scales, self.scheme, dtype=x.dtype, zero_points=self.zero_points
        )
        return bp.matmul(hidden, T(down[1:].to(x.device)))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_module_compiles_once_for_every_length(torch_lib, backend, uncached):
    (up, first), (down, second) = weights(torch_lib, (2, 64, 32)), weights(torch_lib, (3, 8, 64))
    module = compiled(Experts(up, down), backend, dynamic=True)
    for rows in (5, 7):
        with torch._dynamo.config.patch(error_on_recompile=rows == 7):
            assert_same_gradients(
                module,
                lambda x, bias: FUNCTIONS["gelu"](x @ first[1].T + bias) @ second[1:].mT,
                tensors(torch_lib, "float64", (2, rows, 32), (64,)),
            )


def test_one_function_takes_every_scheme_as_an_argument():
    """A graph must be guarded by the scheme: the last two have arrays like those before them."""
    function = compiled(lambda x, q: bp.matmul(x, T(q)))
    (x,) = tensors(CPU, "float16", (3, 128), requires_grad=False)
    similar = SCHEMES["Q4_0-bytes"], replace(s.Q4_0, store="bytes", value="float4_e2m1fn")
    with torch._dynamo.config.patch(recompile_limit=32):
        for scheme in (*NAMED.values(), *similar):
            q, w = weights(CPU, (16, 128), scheme, "bfloat16")
            assert_near(CPU, function(x, q), x, w.T, "float32")
            assert bp.matmul(x, T(q)).dtype == torch.float32


@pytest.mark.parametrize("name", ["FP8_TENSOR", "NVFP4", "MXFP4-words", "Q4_K"])
def test_one_that_is_built_and_gathered_in_a_graph_can_leave_it(name):
    if name == "Q4_K":
        scheme = bp.QuantScheme("uint4", (1, 256), "q4_k", store="planes")
        rng = np.random.default_rng(0)
        parts = [rng.integers(0, 48, (3, 4, 2, n), np.uint8) for n in (128, 16)]
        q = bp.Quantized(*map(torch.from_numpy, parts), scheme, dtype="float64")
    else:
        q, _ = weights(CPU, (3, 4, 512), SCHEMES[name])
    (x,), picks, scheme = tensors(CPU, "float64", (512,)), torch.tensor([2, 0]), q.scheme

    def function(arrays):
        picked = bp.Quantized(**arrays, scheme=scheme, dtype="float32").to(x.dtype)[picks]
        return bp.matmul(picked, x), picked

    y, picked = compiled(function)(bp.stored(q).arrays)
    expected = bp.dequantize(q)[picks]
    assert (picked.shape, picked.dtype, picked.scheme) == ((2, 4, 512), "float64", scheme)
    assert torch.equal(bp.dequantize(picked), expected)
    ref.assert_product(*map(CPU.host, (y, expected, x)))


def test_a_subclass_stays_in_the_graph():
    class Weight(bp.Quantized):
        dtype = torch.float64

    q, w = weights(CPU, (5, 32))
    own = Weight(**bp.stored(q)._asdict())
    function = compiled(lambda x: bp.matmul(x, T(own)))
    assert_same_gradients(function, lambda x: x @ w.T, tensors(CPU, "float64", (3, 32)))


def test_mistakes_in_a_graph_give_the_usual_errors():
    (q, _), (x,) = weights(CPU, (5, 64)), tensors(CPU, "float64", (3, 64))

    def product(scales, scheme=q.scheme):
        return bp.matmul(x, T(bp.Quantized(q.values, scales, scheme, dtype=x.dtype)))

    with pytest.raises(ValueError, match=r"have shape \(4, 2\), but Q4_0 needs"):
        compiled(product)(q.scales[1:])
    with pytest.raises(TypeError, match="scheme is 'Q4_0'"):
        compiled(product, fullgraph=False)(q.scales, "Q4_0")
    with pytest.raises(RuntimeError, match="inner sizes differ"):
        compiled(lambda: bp.matmul(x, q))()


def test_a_plan_breaks_the_graph_and_still_works():
    (q, w), inputs = weights(CPU, (5, 32)), tensors(CPU, "float64", (3, 32))
    plan = bp.plan_matmul(*inputs, T(q))
    function = compiled(lambda x: plan(x, T(q)), fullgraph=False)
    assert_same_gradients(function, lambda x: x @ w.T, inputs)


def test_opcheck():
    from blasplan_torch import ops
    from blasplan_torch.tensors.operands import packed

    (q, _), (x, bias) = weights(CPU, (5, 32)), tensors(CPU, "float64", (2, 3, 32), (5,))
    named = ops.named_inputs(x, packed(q, "T"), {"bias": bias, "activation": "silu"}, True)
    assert set(torch.library.opcheck(ops.matmul, (*ops.in_order(named),)).values()) == {"SUCCESS"}


def test_the_first_call_of_all_may_build_one_in_a_graph():
    script = """if True:
        import torch, blasplan as bp
        values, scales = torch.randint(-9, 9, (2, 4, 8), dtype=torch.int8), torch.rand(2, 4)
        def function(x):
            q = bp.Quantized(values, scales, bp.schemes.INT8_ROW, dtype=x.dtype)
            return bp.matmul(x, bp.transpose(q[1]))
        x = torch.randn(3, 8)
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        found = compiled(x)
        torch._dynamo.config.error_on_recompile = True
        print(torch.equal(found, function(x)), torch.equal(found, compiled(x)))
    """
    assert python("-c", script) == "True True\n"


def test_a_plan_with_a_quantized_operand_stays_in_the_graph():
    (q, w), inputs = weights(CPU, (5, 32)), tensors(CPU, "float64", (3, 32))
    plan = pickle.loads(pickle.dumps(bp.plan_matmul(inputs[0], T(q), activation="silu")))
    function = compiled(lambda x: plan(x, T(q)))
    assert_same_gradients(function, lambda x: FUNCTIONS["silu"](x @ w.T), inputs)
    for other in w, bp.quantize(w, bp.schemes.FP8_ROW), weights(CPU, (6, 32))[0]:
        with pytest.raises(bp.PlanMismatchError):
            compiled(lambda x, other=other: plan(x, T(other)), fullgraph=False)(*inputs)


def test_a_lora_adapter_learns_on_a_frozen_quantized_base(torch_lib):
    shapes = (48, 64), (64, 64), (32, 64), (4, 64), (64, 4)
    x, first, second, down, up = tensors(torch_lib, "float32", *shapes, requires_grad=False)
    base = [bp.quantize(w / 4, bp.schemes.Q4_0) for w in (first, second)]
    plain = [bp.dequantize(q) for q in base]

    def network(product, frozen, down, up):
        hidden = product(x, frozen[0]) + product(product(x, down), up)
        return product(FUNCTIONS["silu"](hidden), frozen[1])

    def losses(product, frozen):
        adapter = [(down / 4).requires_grad_(), torch.zeros_like(up).requires_grad_()]
        optimizer, found = torch.optim.SGD(adapter, 0.5, momentum=0.8), []
        for _ in range(60):
            optimizer.zero_grad()
            found.append((network(product, frozen, *adapter) - target).square().mean())
            found[-1].backward()
            optimizer.step()
        return torch.stack(found).detach()

    target = network(torch.nn.functional.linear, plain, down / 4, up)
    found = losses(lambda x, w: bp.matmul(x, T(w)), base)
    assert found[-1] < found[0] / 10
    torch.testing.assert_close(found, losses(torch.nn.functional.linear, plain), rtol=1e-3, atol=0)
