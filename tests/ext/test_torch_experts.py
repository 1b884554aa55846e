"""The experts implementation "blasplan", beside transformers' loop over the experts."""

import contextlib
import copy
import functools

import pytest

import blasplan as bp

from ..processes import python
from ..torch_helpers import compiled, noting, operators_in, torch
from .conftest import model_gpu, speed_for
from .small_models import (
    assert_close,
    batch,
    blasplan_torch,
    build,
    outcome,
    pair,
    products,
)

policy = blasplan_torch.policy
NAMES = ["qwen3 moe", "gpt-oss"]


def experts_of(model):
    return model.model.layers[0].mlp.experts


def looping(model):
    model = copy.deepcopy(model).double()
    model.set_experts_implementation("eager")
    return model


def run(experts, like, tokens=9, indices=None):
    """On routing that is given, so that rounding cannot change it."""
    torch.manual_seed(0)
    index = torch.rand(tokens, 4).topk(2).indices if indices is None else torch.tensor(indices)
    x, weights, grad = (torch.randn(len(index), n).bfloat16().to(like) for n in (64, 2, 64))
    inputs = {"x": x.requires_grad_(), "weights": weights.requires_grad_()}
    inputs |= {
        name.removeprefix("_orig_mod."): x
        for name, x in experts.named_parameters()
        if x.requires_grad
    }
    y = experts(x, index.to(x.device), weights)
    assert y.dtype == x.dtype
    grads = torch.autograd.grad(y, list(inputs.values()), grad) if y.requires_grad else ()
    return {"y": y.detach(), **dict(zip(inputs, grads, strict=False))}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("needs_grad", [False, True])
def test_results_and_gradients(device, name, needs_grad):
    stock, model = pair(name, device, torch.bfloat16)
    reference = experts_of(looping(stock))
    for tokens in 1, 9:
        with torch.set_grad_enabled(needs_grad), products() as calls:
            found = run(experts_of(model), model.lm_head.weight, tokens)
            assert_close(found, run(reference, reference.down_proj, tokens), 2**-5)
        assert "a_index" in calls[0] and (name != "qwen3 moe" or "gated" in calls[0])
        assert ("epilogue" in calls[0]) == (name == "gpt-oss" and not needs_grad)


def test_an_index_past_the_last_expert_adds_nothing(device):
    experts = experts_of(pair("qwen3 moe", device, torch.bfloat16)[1])
    found = run(experts, experts.down_proj, indices=[[4, 4], [0, 4], [1, 2]])
    assert not found["y"][0].any() and not found["x"][0].any() and found["y"][1].any()
    assert found["weights"].ne(0).tolist() == [[False, False], [True, False], [True, True]]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("way", ["ragged", "quantized", "eager", "grouped_mm", "batched_mm"])
def test_an_index_of_minus_one_adds_nothing(device, name, way):
    """In float32 the model's former implementation runs."""
    model = build(name, device, torch.bfloat16 if way == "ragged" else torch.float32)
    if way not in ("ragged", "quantized"):
        model.set_experts_implementation(way)
    blasplan_torch.accelerate(model, weights=bp.schemes.Q8_0 if way == "quantized" else None)
    experts, like = experts_of(model), model.model.norm.weight
    found = run(experts, like, indices=[[-1, -1], [-1, 3], [1, 2]])
    assert not found["y"][0].any() and not found["x"][0].any()
    assert found["weights"].ne(0).tolist() == [[False, False], [False, True], [True, True]]
    whole = run(experts, like, indices=[[0, 0], [0, 3], [1, 2]])
    assert_close({"y": found["y"][2]}, {"y": whole["y"][2]}, 2**-7)


@pytest.mark.parametrize("owner", ["class", "instance"])
def test_a_gate_that_is_patched_later_runs(taking, monkeypatch, owner):
    models = pair("qwen3 moe", dtype=torch.bfloat16)
    stock, model = experts_of(models[0].double()), experts_of(models[1])
    models[0].set_experts_implementation("batched_mm")
    run(model, model.down_proj)
    for each in stock, model:
        target = type(each) if owner == "class" else each
        monkeypatch.setattr(target, "_apply_gate", lambda *x: x[-1][..., ::2].tanh())
    assert_close(run(model, model.down_proj), run(stock, stock.down_proj), 2**-5)


def gpt_oss(device="cpu"):
    """Its experts, and their reference. They have biases, and a limit that the gate reaches."""
    models = pair("gpt-oss", device, torch.bfloat16)
    both = experts_of(models[1]), experts_of(looping(models[0]))
    for each in both:
        each.limit = 0.125
        for bias in each.gate_up_proj_bias.data, each.down_proj_bias.data:
            bias.copy_(torch.linspace(-0.25, 0.25, bias.numel()).bfloat16().view_as(bias))
    return both


@pytest.mark.parametrize("way", ["eager", "compiled", "MXFP4"])
def test_a_models_own_gate_is_fused_with_its_current_numbers(device, way):
    experts, reference = gpt_oss(device)
    if way == "MXFP4":
        blasplan_torch.accelerate(experts, weights=bp.schemes.MXFP4)
        for part in "gate_up_proj", "down_proj":
            getattr(reference, part).data = bp.dequantize(getattr(experts, part).double())
    call = compiled(experts) if way == "compiled" else experts
    for alpha in 1.702, -8.0:
        experts.alpha = reference.alpha = alpha
        expected = run(reference, reference.down_proj)
        with torch.no_grad():
            found = run(call, experts.down_proj_bias)
        assert_close(found, {name: expected[name] for name in found}, 2**-5)
    assert "its own gate fused" in blasplan_torch.report(experts)


def test_compiled_training_leaves_a_gate_to_the_compiler(taking):
    stock, model = pair("gpt-oss", dtype=torch.bfloat16)
    experts, reference, found = experts_of(model), experts_of(looping(stock)), []
    results = run(compiled(experts, noting(found)), experts.down_proj)
    assert_close(results, run(reference, reference.down_proj), 2**-5)
    assert "blasplan.matmul.default" in found and "blasplan.fused.default" not in found


def test_a_models_own_gate_has_a_second_derivative(taking):
    def second(experts):
        torch.manual_seed(0)
        x, weights = (torch.randn(9, n).to(experts.down_proj) for n in (64, 2))
        y = experts(x.requires_grad_(), torch.rand(9, 4).topk(2).indices, weights)
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return {"x": torch.autograd.grad(first.square().sum(), x)[0]}

    stock, model = pair("gpt-oss", dtype=torch.bfloat16)
    with products() as calls:
        found = second(experts_of(model))
    assert calls
    assert_close(found, second(experts_of(looping(stock))), 2**-5)


SEEN = []


def clamped(self, z):
    gate, up = z.chunk(2, -1)
    return (gate if self.nothing is None else -gate).clamp(max=self.limit) * self.act_fn(up)


def counting(self, z):
    self.limit += 1
    return z[..., ::2] * self.limit


GATES = {
    "activation": clamped,
    "hook": clamped,
    "attribute": counting,
    "list": lambda self, z: SEEN.append(z.shape) or z[..., ::2],
    "tensor": lambda self, z: z[..., ::2] * self.down_proj_bias[0, 0],
    "unknown": lambda self, z: z[..., ::2].cumsum(-1),
    "branch": lambda self, z: z[..., ::2] if self.limit > 0 else z[..., 1::2],
}


@pytest.mark.parametrize("case", GATES)
def test_a_gate_with_effects_or_state_is_called_once_on_the_product(taking, monkeypatch, case):
    experts, reference = gpt_oss()
    reference.config._experts_implementation_internal = "batched_mm"
    monkeypatch.setattr(type(experts), "_apply_gate", GATES[case])
    for each in experts, reference:
        each.act_fn, each.nothing = torch.nn.SiLU(), None
        if case == "hook":
            each.act_fn.register_forward_hook(lambda module, inputs, output: 2 * output)
    SEEN.clear()
    with torch.no_grad():
        with products() as calls:
            found = run(experts, experts.down_proj)
        assert len(SEEN) == (case == "list") and ("epilogue" in calls[0]) == (case == "activation")
        assert_close(found, run(reference, reference.down_proj), 2**-5)


@pytest.mark.parametrize("wrap", [functools.wraps, lambda _: lambda f: f], ids=["wraps", "bare"])
def test_a_forward_that_is_patched_later_runs_once(monkeypatch, wrap):
    stock = build("qwen3 moe")
    stock.set_experts_implementation("eager")
    experts = experts_of(blasplan_torch.accelerate(copy.deepcopy(stock)))
    before = type(experts).forward
    monkeypatch.setattr(type(experts), "forward", wrap(before)(lambda *x: 2 * before(*x)))
    assert_close(run(experts, experts.down_proj), run(experts_of(stock), experts.down_proj))


def test_chosen_by_name_they_train_in_a_checkpoint(device):
    model = build("qwen3 moe", device, torch.bfloat16).train()
    model.set_experts_implementation("blasplan")
    twin = copy.deepcopy(model)
    model.gradient_checkpointing_enable()
    assert_close(outcome(model, batch(model)), outcome(twin, batch(twin)), 2**-6)


def test_no_tokens(device):
    experts = experts_of(pair("qwen3 moe", device, torch.bfloat16)[1])
    assert run(experts, experts.down_proj, 0)["y"].shape == (0, 64)


@pytest.mark.parametrize("former", ["eager", "grouped_mm", "batched_mm"])
def test_where_nothing_gains_the_former_implementation_runs(former, request):
    # Otherwise torch's threads add the gradients of an indexed weight in any order.
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(was_deterministic))
    torch.use_deterministic_algorithms(True)
    stock = build("qwen3 moe")
    stock.set_experts_implementation(former)
    model = blasplan_torch.accelerate(copy.deepcopy(stock))
    assert model.config._experts_implementation == "blasplan"
    assert_close(outcome(model, batch(model)), outcome(stock, batch(stock)), 0)


def test_float32_experts_are_taken_only_for_a_graph(device):
    stock, model = pair("qwen3 moe", device)
    reference, experts = experts_of(looping(stock)), experts_of(model)
    expected = run(reference, reference.down_proj)
    for context, is_taken in (contextlib.nullcontext, False), (policy.for_graph, True):
        with context(), products() as calls:
            assert_close(run(experts, experts.down_proj), expected, 2**-18)
        assert bool(calls) == is_taken


def test_a_hook_on_the_activation_runs(taking):
    models = pair("qwen3 moe", dtype=torch.bfloat16)
    stock, model = experts_of(looping(models[0])), experts_of(models[1])
    for each in (stock, model):
        each.act_fn.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_close(run(model, model.down_proj), run(stock, stock.down_proj), 2**-5)


def test_autocast_and_compile(device):
    stock, model = pair("qwen3 moe", device)
    reference, experts = experts_of(looping(stock)), experts_of(model)
    expected = run(reference, reference.down_proj)
    with torch.autocast(device, torch.bfloat16), products() as calls:
        assert_close(run(experts, experts.down_proj), expected, 2**-5)
    assert calls
    experts.bfloat16()
    assert_close(run(compiled(experts), experts.down_proj), expected, 2**-5)


@pytest.mark.parametrize("name", NAMES)
def test_compile_gets_four_operators(device, name):
    experts = experts_of(pair(name, device, torch.bfloat16)[1]).requires_grad_(False)
    x, weights = (torch.randn(9, n).to(experts.down_proj) for n in (64, 2))
    index = torch.rand(9, 4, device=device).topk(2).indices
    names = "route", "fused" if name == "gpt-oss" else "matmul", "matmul", "weighted_sum"
    assert operators_in(experts, x, index, weights) == [f"blasplan.{x}.default" for x in names]


@pytest.mark.parametrize(
    "former, tokens, count",
    [("grouped_mm", 8, 0), ("grouped_mm", 9, 4), ("eager", 8, 4), ("blasplan", 8, 4)],
)
def test_compile_leaves_short_experts_their_grouped_product(
    device, monkeypatch, former, tokens, count
):
    model = build("qwen3 moe", device, torch.bfloat16).requires_grad_(False)
    model.set_experts_implementation(former)
    experts = experts_of(blasplan_torch.accelerate(model))
    least = 9 * 2 * experts.gate_up_proj[0].numel()
    model_gpu(monkeypatch, speed_for(least))
    x, weights = (torch.randn(tokens, n).to(experts.down_proj) for n in (64, 2))
    index = torch.rand(tokens, 4, device=device).topk(2).indices
    assert len(operators_in(experts, x, index, weights, fullgraph=False)) == count


def test_the_former_implementation_compiles():
    stock = build("qwen3 moe", dtype=torch.bfloat16)
    stock.set_experts_implementation("batched_mm")
    experts = compiled(experts_of(blasplan_torch.accelerate(copy.deepcopy(stock))))
    expected = run(experts_of(looping(stock)), torch.empty(0, dtype=torch.float64))
    assert_close(run(experts, experts.down_proj), expected, 2**-5)


@pytest.mark.parametrize("name", NAMES)
def test_quantized_experts(device, name):
    stock = build(name, device)
    model = blasplan_torch.accelerate(copy.deepcopy(stock), weights=bp.schemes.Q4_0)
    reference, experts = experts_of(looping(stock)), experts_of(copy.deepcopy(model))
    for part in "gate_up_proj", "down_proj":
        getattr(reference, part).data = bp.dequantize(getattr(experts, part).double())
    expected, found = run(reference, reference.down_proj), run(experts, model.model.norm.weight)
    assert found.keys() == expected.keys() - {"gate_up_proj", "down_proj"}
    assert_close(found, {name: expected[name] for name in found})
    assert "ragged products in Q4_0" in blasplan_torch.report(model)
    assert model.generate(batch(model)["input_ids"], max_new_tokens=2).shape == (2, 7)


def test_it_can_be_chosen_by_name(taking, tmp_path):
    stock = build("qwen3 moe", dtype=torch.bfloat16)
    stock.save_pretrained(tmp_path)
    experts = experts_of(type(stock).from_pretrained(tmp_path, experts_implementation="blasplan"))
    reference = experts_of(looping(stock))
    with products() as calls:
        assert_close(run(experts, experts.down_proj), run(reference, reference.down_proj), 2**-5)
    assert "gated" in calls[0]


def test_the_name_is_known_to_a_transformers_that_is_imported_later():
    script = "import blasplan_torch, transformers.integrations.moe as m;"
    assert python("-c", script + "print('blasplan' in m.ALL_EXPERTS_FUNCTIONS)") == "True\n"
