"""What torch's profiler and its counter of operations see."""

import pytest

import blasplan as bp

from ..operands.test_foreign import Packet
from ..torch_helpers import compiled, tensors, torch

FlopCounterMode = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode
T = bp.batched_transpose


def profiled(work):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        work()
    return [
        x for x in profile.events() if x.name.startswith(("blasplan::matmul ", "blasplan::einsum "))
    ]


def test_products_show_by_name_and_shape(torch_lib):
    x, w = tensors(torch_lib, "float32", (2, 3, 32), (5, 32), requires_grad=False)
    plan, packed = bp.plan_matmul(x, T(w)), bp.quantize(w, bp.schemes.Q8_0)
    found = profiled(lambda: (bp.matmul(x, T(w)), plan(x, T(w)), bp.matmul(x, T(packed))))
    kinds = "float32", "float32", bp.schemes.Q8_0
    assert [event.name for event in found] == [
        f"blasplan::matmul float32[2,3,32] @ {kind}[5,32].T" for kind in kinds
    ]
    assert found[0].input_shapes == [[2, 3, 32], [5, 32]]


@pytest.mark.parametrize("how", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_each_product_of_a_training_step_shows_once(torch_lib, how):
    """torch's own TF32 switch is off, so none of the three is handed to torch."""
    x, w = tensors(torch_lib, "float32", (3, 4), (4, 5))
    function = how(lambda x, w: bp.matmul(x, w, activation="gelu", compute="tf32"))
    expected = torch.autograd.grad(function(x, w).sum(), (x, w))
    assert len(profiled(lambda: function(x, w).sum().backward())) == 3
    torch.testing.assert_close((x.grad, w.grad), expected, rtol=0, atol=0)


def test_an_einsum_shows_forward_and_backward(torch_lib):
    x, w = tensors(torch_lib, "float32", (3, 4), (4, 5))
    found = profiled(lambda: bp.einsum("ij,jk", x, w).sum().backward())
    assert len(found) == 3 and found[0].name == "blasplan::einsum float32[3,4], float32[4,5]"


def test_profiling_leaves_an_array_of_another_library_welcome():
    x, found = torch.ones(2, 2), []
    profiled(lambda: found.append(bp.matmul(Packet(x), x)))
    assert torch.equal(found[0], 2 * x)
    with pytest.raises(TypeError, match="one library"):
        profiled(lambda: bp.matmul(Packet(x), x.clone().requires_grad_()))


def test_under_nsight_a_product_is_a_range(monkeypatch):
    from blasplan_torch import profiling

    ranges, x = [], torch.ones(2, 2)
    monkeypatch.setattr(profiling, "IS_UNDER_NSIGHT", True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", lambda name: ranges.append(name))
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: ranges.append(None))
    assert torch.equal(bp.matmul(x, x), 2 * x)
    assert ranges == ["blasplan::matmul float32[2,2] @ float32[2,2]", None]


def counted(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def test_operations_are_counted_as_torchs_are(torch_lib):
    x, w, bias = tensors(torch_lib, "float32", (2, 3, 32), (6, 32), (6,))
    forward = counted(lambda: x @ w.T)
    assert forward == 2 * 2 * 3 * 32 * 6
    plan, packed = bp.plan_matmul(x, T(w)), bp.quantize(w.detach(), bp.schemes.Q8_0)
    gate = {"bias": bias, "activation": "silu", "gated": True}
    assert counted(lambda: bp.matmul(x, T(w), **gate).sum().backward()) == 3 * forward
    assert counted(lambda: plan(x, T(w)).sum().backward()) == 3 * forward
    assert counted(lambda: bp.matmul(x, T(packed)).sum().backward()) == 2 * forward
    with torch.no_grad():
        assert counted(lambda: bp.matmul(x, T(w), out=x.new_empty(2, 3, 6))) == forward


def test_groups_are_counted_once(torch_lib):
    x, w = tensors(torch_lib, "float32", (5, 4), (3, 4, 6))
    ends, index = (torch.tensor(v, device=x.device) for v in ([2, 2, 7], [0, 1, 2, 3, 4, 0, 1]))
    step = counted(lambda: bp.matmul(x, w, offsets=ends, a_index=index).sum().backward())
    assert step == 3 * 2 * 7 * 4 * 6
