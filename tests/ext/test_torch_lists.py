"""`grouped_matmul` under autograd, autocast, transforms, modes and the compiler."""

import pytest

import blasplan as bp

from ..backends import backend
from ..torch_helpers import (
    Flipped,
    assert_same_gradients,
    compiled,
    operators_in,
    refusal,
    tensors,
    torch,
)

CPU = backend("torch-cpu")
SHAPES = (3, 4), (5, 1), (2, 0), (4, 2), (6, 1), (0, 3), (3, 2), (6,), (2, 1)  # a, b and c


def joined(results):
    return torch.cat([x.flatten() for x in results])


def ours(*x, function=bp.grouped_matmul, alpha=0.5, beta=-2):
    return joined(function(x[:3], [x[3], bp.adjoint(x[4]), x[5]], c=x[6:], alpha=alpha, beta=beta))


def loop(*x, alpha=0.5, beta=-2):
    return joined([alpha * x[i] @ b + beta * x[6 + i] for i, b in enumerate((x[3], x[4].mH, x[5]))])


def test_gradients_are_torchs(torch_lib):
    assert_same_gradients(ours, loop, tensors(torch_lib, "float64", *SHAPES))


def test_complex_gradients_and_their_gradients():
    inputs, scalars = tensors(CPU, "complex128", *SHAPES), {"alpha": 1 - 2j, "beta": 3j}
    function = lambda *x: ours(*x, **scalars)  # noqa: E731
    assert_same_gradients(function, lambda *x: loop(*x, **scalars), inputs)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_a_list_is_one_node_and_only_what_is_used_gets_a_gradient():
    a, b, frozen = *tensors(CPU, "float64", (3, 3), (3, 3)), torch.ones(3, 3, dtype=torch.float64)
    first, second, third = bp.grouped_matmul([a, frozen, frozen], [frozen, b, frozen])
    assert first.grad_fn is second.grad_fn and not third.requires_grad
    first.mul_(2).sum().backward()
    assert b.grad is None and torch.equal(a.grad, 6 * frozen)


def test_lazily_conjugated_and_negated_tensors():
    a, b = tensors(CPU, "complex128", (3, 4), (4, 4), requires_grad=False)
    out = [torch.empty_like(a).conj(), torch.empty_like(a)]
    found = bp.grouped_matmul([a.conj(), a], [b, bp.adjoint(b.conj())], out=out)
    torch.testing.assert_close(found, [a.conj() @ b, a @ b.T])
    negated = a.conj().imag
    torch.testing.assert_close(bp.grouped_matmul([negated], [b.real]), [negated @ b.real])


def test_out_has_no_gradient_and_counts_as_written():
    a, b = tensors(CPU, "float64", (3, 3), (3, 3))
    out = [torch.zeros_like(a)]
    assert refusal(bp.grouped_matmul, [a], [b], out=out) is bp.Refusal.GRADIENT
    assert not out[0].any()
    kept = (out[0] * a).sum()
    with torch.no_grad():
        bp.grouped_matmul([a], [b], out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        kept.backward()


def test_errors_under_autograd_name_the_entry():
    a, b = tensors(CPU, "float64", (3, 4), (4, 5))
    with pytest.raises(ValueError, match=r"^entry 1: the inner sizes"):
        bp.grouped_matmul([a, a], [b, a])
    for alpha in 1, torch.tensor(2.0):
        with pytest.raises(TypeError, match=r"^entry 1: .*one type"):
            bp.grouped_matmul([a, a.float()], [b, b.float()], alpha=alpha)


def test_a_learnt_alpha_and_quantized_weights_go_a_product_at_a_time():
    x, w, alpha = tensors(CPU, "float64", (3, 32), (5, 32), ())
    packed = bp.quantize(w.detach().float(), bp.schemes.Q8_0)
    assert_same_gradients(
        lambda x, w, alpha: joined(bp.grouped_matmul([x, w], [w.T, Flipped(x)], alpha=alpha)),
        lambda x, w, alpha: alpha * joined([x @ w.T, w @ x.T]),
        (x, w, alpha),
    )
    x = x.detach().float().requires_grad_()
    joined(bp.grouped_matmul([x, x], [bp.transpose(packed), w.detach().float().T])).sum().backward()
    torch.testing.assert_close(x.grad[0], (bp.dequantize(packed) + w.detach().float()).sum(0))


def test_transforms_and_forward_mode():
    inputs = tensors(CPU, "float64", *SHAPES, requires_grad=False)
    for transform in torch.func.jacrev, torch.func.jacfwd:
        torch.testing.assert_close(transform(ours)(*inputs), transform(loop)(*inputs))


def test_autocast_casts_a_call_but_not_a_plan():
    a, b = tensors(CPU, "float32", (3, 4), (4, 5))
    plan = bp.plan_grouped_matmul([a], [b])
    with torch.autocast("cpu", torch.bfloat16):
        (found,), expected = bp.grouped_matmul([a], [b.bfloat16()]), a @ b
        assert plan([a], [b])[0].dtype is torch.float32
    torch.testing.assert_close(found, expected)
    found.sum().backward()
    assert a.grad.dtype is torch.float32


def test_modes_and_the_profiler_see_a_list():
    from torch.utils.flop_counter import FlopCounterMode

    a, b = tensors(CPU, "float64", (3, 4), (4, 5))
    with FlopCounterMode(display=False) as counter:
        joined(bp.grouped_matmul([a, a], [b, b])).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * (2 * 3 * 4 * 5)
    with torch.profiler.profile() as profile:
        found = bp.grouped_matmul([a], [b])
    assert "blasplan::grouped_matmul" in [event.name for event in profile.events()]
    assert found[0].requires_grad


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_forward_and_backward(torch_lib, backend, uncached):
    assert_same_gradients(compiled(ours, backend), loop, tensors(torch_lib, "float64", *SHAPES))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_compiler_sees_one_operator_each_way(dynamic):
    found = operators_in(ours, *tensors(CPU, "float64", *SHAPES), dynamic=dynamic)
    assert found == ["blasplan.grouped_matmul.default"] * 2


def test_compiled_complex_products_and_plans():
    x = tensors(CPU, "complex128", *SHAPES)
    plan = bp.plan_grouped_matmul(x[:3], [x[3], bp.adjoint(x[4]), x[5]], c=x[6:])
    function = compiled(lambda *x: ours(*x, function=plan, alpha=2j))
    assert_same_gradients(function, lambda *x: loop(*x, alpha=2j), x)
    with pytest.raises(bp.PlanMismatchError, match="entry 0"):
        compiled(lambda *x: ours(*x, function=plan), fullgraph=False)(x[0][:2], *x[1:])


def test_compiled_out_and_quantized_entries():
    x, w = tensors(CPU, "float32", (3, 32), (5, 32), requires_grad=False)
    packed, out = bp.quantize(w, bp.schemes.Q8_0), [torch.full((3, 5), torch.nan) for _ in "ab"]
    for b, exact in (packed, bp.dequantize(packed)), (2 * w, 2 * w):
        compiled(lambda b: bp.grouped_matmul([x, x], [bp.transpose(b), w.T], out=out))(b)
        torch.testing.assert_close(out, [x @ exact.T, x @ w.T])
    with pytest.raises(ValueError, match="shares memory"):
        compiled(lambda: bp.grouped_matmul([x, x], [w.T] * 2, out=[out[0]] * 2), fullgraph=False)()
