"""Epilogue functions under torch.compile and torch.export."""

import io

import numpy as np
import pytest

import blasplan as bp

from ..backends import backend
from ..torch_helpers import assert_same_gradients, compiled, noting, operators_in, tensors, torch
from .function_gradients import fused, plainly

blasplan_torch = pytest.importorskip("blasplan_torch")
F = torch.nn.functional
HOST = backend("torch-cpu")


def counted(function, **options):
    """It compiled, and a list that gets each graph."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return noting([])(graph, inputs)

    return compiled(function, backend, **options), graphs


def soft(z, w):
    return (torch.tanh(z * w / 3) * 3).logsumexp(-1)


def gate(z, w):
    n = z.shape[-1] // 2
    z += w
    return F.silu(z[..., :n]) * z[..., n:].clamp(max=0.5) ** 2 / z.shape[0]


FUNCTIONS = {
    "soft": soft,
    "gate": gate,
    "norm": lambda z, w: F.layer_norm(z, w.shape, w).view(-1, 6).var(-1),
    "kernel": lambda z, w: torch.exp(-z * z) @ w,
    "best": lambda z, w: (z - w).max(-1).values + z.topk(2).values[:, 1],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_and_its_gradients_compile_whole(name):
    function, graphs = counted(fused(FUNCTIONS[name]), dynamic=name != "norm" or None)
    for rows in 5, 7, 9:
        inputs = tensors(HOST, "float64", (rows, 4), (4, 6), (6,))
        assert_same_gradients(function, plainly(FUNCTIONS[name]), inputs)
    assert len(graphs) == 1 + (name == "norm")


def test_it_is_one_operator_each_way():
    inputs = tensors(HOST, "float32", (5, 4), (4, 6), (6,))
    found = operators_in(fused(soft, alpha=2), *inputs)
    assert found == ["blasplan.fused.default", "blasplan.fused_backward.default"]


def test_inductor_trains_through_it(torch_lib, uncached):
    inputs = tensors(torch_lib, "float64", (5, 4), (6, 4), (6,))

    def loss(a, w, v):
        return bp.matmul(a, bp.transpose(w), bias=v, epilogue=soft, epilogue_args=(v,))

    expected = lambda a, w, v: soft(F.linear(a, w, v), v)  # noqa: E731
    assert_same_gradients(compiled(loss, "inductor"), expected, inputs)


def test_numpys_functions_compile():
    def function(z, w):
        y = np.where(z > 0, np.exp(-z), w).astype(np.float32)
        return np.maximum(y, 0.5).sum(axis=-1, keepdims=True).T, np.argmin(z * w, axis=0)

    inputs = tensors(HOST, "float32", (5, 4), (4, 6), (6,), requires_grad=False)
    torch.testing.assert_close(compiled(fused(function))(*inputs), fused(function)(*inputs))


class Capped(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.cap, self.act = torch.nn.Parameter(weight), 2.0, torch.nn.Tanh()

    def capped(self, z, power):
        return (self.cap * self.act(z / self.cap) * power).logsumexp(-1)

    def forward(self, x, power=1.5):
        return bp.matmul(x, self.weight, epilogue=lambda z: self.capped(z, power))


def test_captured_numbers_are_seen_and_stop_compiling(torch_lib):
    x, w = tensors(torch_lib, "float64", (5, 4), (4, 6))
    module = Capped(w.detach())
    function, graphs = counted(module)
    for step in range(12):
        module.cap, power = 2.0 + step, 0.5 * step + 0.25
        assert_same_gradients(
            lambda x: function(x, power),  # noqa: B023
            lambda x: module.capped(x @ w, power),  # noqa: B023
            (x,),
        )
    assert len(graphs) <= 3


def test_numpys_scalars_are_numbers(torch_lib):
    def call(a, b, given, captured):
        return fused(lambda z, t: (z * t / captured).logsumexp(-1))(a, b, given)

    a, b = tensors(torch_lib, "float32", (5, 4), (4, 6), requires_grad=False)
    function = compiled(call)
    for numbers in (np.float32(2), np.float64(3)), (np.float32(-1), np.float64(0.5)):
        torch.testing.assert_close(function(a, b, *numbers), call(a, b, *numbers))


def test_a_number_that_shapes_the_function_is_guarded():
    a, b = tensors(HOST, "float32", (5, 4), (4, 6), requires_grad=False)
    function = compiled(fused(lambda z, k: z.topk(k)), dynamic=True)
    for k in 2, 3, 2:
        found = function(a, b, k)
        torch.testing.assert_close((found.values, found.indices), tuple((a @ b).topk(k)))


def test_a_plan_compiles_with_its_function():
    a, b, w = tensors(HOST, "float64", (5, 4), (4, 6), (6,))
    function = lambda z, w, t: soft(z * 0.5, w * t)  # noqa: E731
    plan = bp.plan_matmul(a, b, epilogue=function, epilogue_args=(w, 2.0))
    planned = compiled(lambda a, b, w, t: plan(a, b, epilogue_args=(w, t)))
    for t in 2.0, 3.0, 0.5:
        assert_same_gradients(
            lambda *x: planned(*x, t),  # noqa: B023
            lambda *x: plainly(function)(*x, t),  # noqa: B023
            (a, b, w),
        )
    with pytest.raises(bp.PlanMismatchError):
        compiled(lambda: plan(a, b, epilogue_args=(w[:1], 2.0)), fullgraph=False)()


def test_out_autocast_and_a_quantized_weight_stay_in_the_graph(torch_lib):
    a, w = tensors(torch_lib, "float32", (5, 32), (6, 32), requires_grad=False)
    q = bp.quantize(w, bp.schemes.Q4_0)

    def both(a, out):
        bp.matmul(a, bp.transpose(q), epilogue=lambda z: (z.argmax(-1), z + 1), out=out)
        with torch.autocast(a.device.type, torch.bfloat16):
            return bp.matmul(a, w.T, epilogue=lambda z: (z.relu(), z.sum(0)))

    outs = [(a.new_zeros(5).long(), a.new_zeros(5, 6).half()) for _ in range(2)]
    found, expected = compiled(both)(a, outs[0]), both(a, outs[1])
    torch.testing.assert_close((found, outs[0]), (expected, outs[1]), rtol=0, atol=0)
    assert [x.dtype for x in found] == [torch.bfloat16, torch.float32]


def test_enabled_leaves_a_functions_own_product(taking):
    a, b, v = map(torch.rand, ((64, 32), (32, 64), (64, 16)))
    function = FUNCTIONS["kernel"]
    with blasplan_torch.enabled():
        found = compiled(fused(function))(a / 8, b, v)
    torch.testing.assert_close(found, function(a / 8 @ b, v))


def test_a_checkpointed_call_compiles():
    def function(z, w, t):
        return soft(z * t / z.shape[0], w)

    def saving(*inputs):
        return torch.utils.checkpoint.checkpoint(fused(function), *inputs, 3.0, use_reentrant=False)

    inputs = tensors(HOST, "float64", (5, 4), (4, 6), (6,))
    assert_same_gradients(
        compiled(saving, dynamic=True), lambda *x: plainly(function)(*x, 3), inputs
    )


def test_transforms_compile():
    def per_sample(call):
        gradient = torch.func.grad(lambda b, x, w: call(x, b, w).sum())
        return torch.vmap(gradient, (None, 0, None))

    a, b, w = tensors(HOST, "float64", (3, 5, 4), (4, 6), (6,), requires_grad=False)
    found = compiled(per_sample(fused(soft)))(b, a, w)
    torch.testing.assert_close(found, per_sample(plainly(soft))(b, a, w))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda z, v: z.cumsum(-1), "cumsum"),
        (lambda z, v: z if z.sum() > 0 else -z, "branch"),
        (lambda z, v: z + torch.ones(6, device=v.device), "captured or made"),
    ],
)
def test_a_mistake_gets_the_eager_error(function, words):
    a, b, v = torch.ones(5, 4), torch.ones(4, 6), torch.ones(6)
    with pytest.raises(TypeError, match=words):
        compiled(fused(lambda z: function(z, v)), fullgraph=False)(a, b)


def test_a_function_that_breaks_the_graph_runs_eagerly():
    def talking(z):
        print("traced")
        return z.exp().sum(-1)

    a, b = torch.rand(5, 4), torch.rand(4, 6)
    for function in talking, lambda z: z.max(axis=-1):  # which is NumPy's method
        found = compiled(fused(function), fullgraph=False)(a, b)
        torch.testing.assert_close(found, fused(function)(a, b))


def test_an_exported_program_holds_the_function():
    x, w, longer = tensors(HOST, "float64", (5, 4), (4, 6), (9, 4))
    module, stored = Capped(w.detach()), io.BytesIO()
    shapes = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(module, (x.detach(),), dynamic_shapes=shapes, strict=True)
    calls = [str(x.target) for x in program.graph.nodes if x.op == "call_function"]
    assert [x for x in calls if "getitem" not in x] == ["blasplan.fused.default"]
    torch.export.save(program, stored)
    stored.seek(0)
    loaded = torch.export.load(stored).module()
    assert_same_gradients(loaded, lambda x: module.capped(x @ w, 1.5), (longer,))
