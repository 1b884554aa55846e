"""`accelerate` on modules that nobody has seen: fused only in an MLP, and right always."""

import abc
import copy
import functools
import inspect
import types

import pytest

import blasplan as bp

from ..torch_helpers import compiled, torch
from .conftest import model_gpu, speed_for
from .small_models import assert_close, blasplan_torch, products

ACT2FN = pytest.importorskip("transformers.activations").ACT2FN
nn, F = torch.nn, torch.nn.functional
accelerate, report = blasplan_torch.accelerate, blasplan_torch.report
pytestmark = pytest.mark.usefixtures("taking")
Q8 = bp.QuantScheme("int8", (1, None))


class Swish(nn.Module):
    beta = 1.0

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


def module_with(forward, act=None, bases=(nn.Module,)):
    module = type("Unknown", bases, {"forward": forward})()
    module.a, module.b, module.c = (nn.Linear(8, 8) for _ in range(3))
    module.act, module.drop = act or nn.SiLU(), nn.Dropout(0.5)
    return module.double().eval()


def both(stock):
    return stock, blasplan_torch.accelerate(copy.deepcopy(stock))


def run(module, needs_grad):
    torch.manual_seed(0)
    x = 4 * torch.randn(2, 3, 8, dtype=torch.float64)
    with torch.set_grad_enabled(needs_grad):
        y = module(x)
    names, parameters = zip(*module.named_parameters(), strict=True)
    grads = torch.autograd.grad(y.sin().sum(), parameters, allow_unused=True) if needs_grad else ()
    found = {name: grad for name, grad in zip(names, grads, strict=False) if grad is not None}
    return {"x": x, "y": y.detach(), **found}


def fused(stock, model):
    """What the products of inference do, once the results and gradients are found to be right."""
    assert_close(run(model, True), run(stock, True), 1e-12)
    with products() as calls:
        assert_close(run(model, False), run(stock, False), 1e-12)
    return " ".join("gated" if "gated" in x else x.get("activation", "plain") for x in calls)


def two_layers(self, x):
    return self.b(self.act(self.a(x)))


def gate(self, x):
    return self.c(self.act(self.a(x)) * self.b(x))


def gate_in_steps(self, hidden):
    """With a layer before it, and its up product first."""
    hidden = self.c(hidden)
    up, gate = self.b(hidden), self.a(hidden)
    return self.drop(up * self.act(gate))


def used_twice(self, x):
    h = self.a(x)
    return self.act(h) * h


def with_a_dropped_call(self, x):
    self.drop(x)
    return self.act(self.a(x))


def with_an_unused_result(self, x):
    h, _ = self.a(x), self.a(x)
    return self.act(h) * h


def with_an_unused_multiply(self, x):
    h = self.act(self.a(x))
    _ = h * x
    return h


def with_a_branch(self, x):
    h = self.a(x)
    return h if self.drop is self.act else self.act(h)


def with_a_handler(self, x):
    try:
        return self.act(self.a(x))
    except RuntimeError:
        return x


def with_a_store(self, x):
    self.last = h = self.a(x)
    return self.act(h)


def with_a_power(self, x):
    return self.act(self.a(x * (-1) ** torch.arange(8)))


def with_an_iterator(self, x):
    q, k = map(F.normalize, (x, x))
    return self.act(self.a(q * k))


def with_a_transposed_residual(self, x):
    t = x.transpose(0, 1)
    return (t + self.act(self.a(t.contiguous()))).transpose(0, 1).view(2, -1)


def act(x):
    return x.cos()


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (two_layers, "silu plain"),
        (gate, "gated plain"),
        (gate_in_steps, "plain gated"),
        (lambda self, x: self.act(self.b(self.act(self.a(x)))), "silu silu"),
        (lambda self, x: self.act(self.a(x)) * self.a(x), "gated"),
        (lambda self, x: self.a(self.act(x)) * self.b(x), "plain plain"),
        (lambda self, x: self.act(self.a(x)) * self.b(self.c(x)), "plain plain plain"),
        (lambda self, x: self.act(self.a(x)) * self.b(x) * self.c(x), "plain plain plain"),
        (lambda self, x: self.act(self.a(x)) * self.b(-x), "plain plain"),
        (lambda self, x: self.act(self.a(x)) * x, "plain"),
        (lambda self, x: self.act(self.a(x)) * 2, "plain"),
        (lambda self, x: self.act(self.a(x)) + x, "plain"),
        (lambda self, x: self.act(self.a(input=x)), ""),
        (lambda self, x: F.gelu(self.a(x)), "plain"),
        (lambda self, x: act(self.act(self.a(x))), "plain"),
        (lambda self, x, scale=2: self.act(self.a(x)) * scale, "plain"),
        (used_twice, "plain"),
        (with_a_dropped_call, "plain"),
        (with_an_unused_result, "plain plain"),
        (with_an_unused_multiply, "plain"),
        (with_a_branch, "plain"),
        (with_a_handler, "plain"),
        (with_a_store, "plain"),
        (with_a_power, "plain"),
        (with_an_iterator, "plain"),
        (with_a_transposed_residual, "plain"),
    ],
)
def test_only_calls_of_children_and_one_multiply_are_an_mlp(forward, expected):
    stock, model = both(module_with(forward))
    assert fused(stock, model) == expected
    assert (type(model) is type(stock)) == (set(expected.split()) <= {"plain"})


def test_looking_at_a_forward_runs_nothing_of_it(capsys):
    def forward(self, x):
        print("called")
        return self.act(self.a(x))

    model = module_with(forward)
    model.a.register_forward_hook(lambda *_: print("hooked"))
    accelerate(model)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (nn.ReLU(inplace=True), "relu"),
        (nn.GELU(), "gelu_erf"),
        (nn.GELU("tanh"), "gelu"),
        (type("Inherits", (nn.SiLU,), {})(), "silu"),
        (type("Overrides", (nn.SiLU,), {"forward": lambda self, x: x.tanh()})(), "plain"),
        (type("Calls", (nn.SiLU,), {"__call__": lambda self, x: x.tanh()})(), "plain"),
        (type("SiLU", (nn.Tanh,), {"__module__": nn.SiLU.__module__})(), "plain"),
        (Swish(), "plain"),
        (nn.ReLU6(), "plain"),
        (ACT2FN["silu"], "silu"),
        (ACT2FN["gelu"], "gelu_erf"),
        (ACT2FN["gelu_new"], "gelu"),
        (ACT2FN["gelu_pytorch_tanh"], "gelu"),
        (ACT2FN["gelu_python"], "plain"),
        (ACT2FN["quick_gelu"], "plain"),
    ],
)
def test_an_activation_is_known_by_its_class(activation, expected):
    assert fused(*both(nn.Sequential(nn.Linear(8, 8), activation).double())) == expected


def doubled(function):
    return functools.wraps(function)(lambda *args: 2 * function(*args))


def patch_class(path):
    def change(patch, stock, model):
        cls = type(stock.get_submodule(path))
        patch.setattr(cls, "forward", doubled(cls.forward))

    return change


def on_both(change):
    return lambda patch, *models: [change(patch, model) for model in models]


def patch_type(path):
    """Through the accelerated module, whose class is not the stock one."""

    @on_both
    def change(patch, model):
        cls = type(model.get_submodule(path))
        patch.setattr(cls, "forward", doubled(inspect.unwrap(cls.forward)))

    return change


def patch_instance(path):
    @on_both
    def change(patch, model):
        module = model.get_submodule(path)
        module.forward = doubled(module.forward)

    return change


def patch_call(patch, stock, model):
    patch.setattr(nn.Linear, "__call__", doubled(nn.Module.__call__), raising=False)


def reload_source(patch, stock, model):
    """As IPython's autoreload does."""
    patch.setattr(type(stock).forward, "__code__", with_a_power.__code__)


def doubling_hook(module, inputs, output):
    return 2 * output


CHANGES = {
    **{f"class of {path!r}": patch_class(path) for path in ("", "a", "act")},
    **{f"instance {path!r}": patch_instance(path) for path in ("", "a", "b", "act")},
    "own type of a layer": patch_type("a"),
    "__call__": patch_call,
    "source": reload_source,
    "functional.linear": lambda patch, *_: patch.setattr(F, "linear", doubled(F.linear)),
    "hook": on_both(lambda _, m: m.act.register_forward_hook(doubling_hook)),
    "setting": on_both(lambda _, m: setattr(m.act, "approximate", "tanh")),
    "new activation": on_both(lambda _, m: setattr(m, "act", nn.Tanh())),
    "new layer": on_both(lambda _, m: setattr(m, "a", nn.Identity())),
    "function for a child": on_both(lambda _, m: vars(m).update(act=torch.cos)),
    "tensor for a weight": on_both(lambda _, m: vars(m.a).update(weight=m.a.weight.data.cos())),
}


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("forward", [two_layers, gate])
def test_a_change_takes_effect_whenever_it_comes(forward, change, is_early):
    stock = module_with(types.FunctionType(forward.__code__, globals()), nn.GELU())
    model, before = copy.deepcopy(stock), run(stock, False)["y"]
    if not is_early:
        fused(stock, accelerate(model))
    with pytest.MonkeyPatch.context() as patch:
        CHANGES[change](patch, stock, model)
        if is_early:
            accelerate(model)
        assert not torch.equal(run(stock, False)["y"], before)
        fused(stock, model)
        fused(stock, accelerate(model))


def test_a_short_input_leaves_longer_ones_and_quantized_weights_their_fusion(patch_gpu):
    model_gpu(patch_gpu, speed_for(2 * 3 * 8 * 8 * 16 + 200))  # just over the work of `run`
    stock, model = both(module_with(gate))
    assert fused(stock, model) == ""
    x = torch.randn(7, 8, dtype=torch.float64)
    with torch.no_grad(), products() as calls:
        torch.testing.assert_close(model(x), stock(x))
    assert "gated" in calls[0]
    with torch.no_grad(), products() as calls:
        accelerate(model.float(), weights=Q8)(x[:1].float())
    assert "gated" in calls[0]


def test_a_patch_that_is_undone_gives_the_fusions_back():
    models = both(module_with(gate))
    with pytest.MonkeyPatch.context() as patch:
        patch_class("a")(patch, *models)
        assert fused(*models) == ""
    assert fused(*models) == "gated plain"


@pytest.mark.parametrize("path", ["", "a"])
def test_a_later_patch_reaches_compiled_code(monkeypatch, path):
    stock, model = both(module_with(gate))
    function, x = compiled(model), torch.randn(3, 8, dtype=torch.float64)
    function(x)
    patch_class(path)(monkeypatch, stock, model)
    torch.testing.assert_close(function(x), stock(x))


def test_a_later_patch_reaches_a_quantized_layer(monkeypatch):
    model, x = accelerate(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), weights=Q8), torch.randn(3, 8)
    before = model(x)
    assert torch.equal(model[0](input=x).relu(), before)
    monkeypatch.setattr(nn.Linear, "forward", doubled(nn.Linear.forward))
    assert torch.equal(model(x), 2 * before)


@pytest.mark.parametrize("weights", [None, Q8], ids=str)
def test_every_name_but_ours_is_the_models_to_use(weights):
    stock = module_with(gate)
    model = accelerate(copy.deepcopy(stock), weights=weights)
    for ours, theirs in (model, stock), (model.a, stock.a):
        added = {name for name in {*dir(ours)} - {*dir(theirs)} if not name.startswith("__")}
        assert all(name.startswith("_blasplan_") for name in added)


def test_a_quantized_layer_that_is_copied_under_a_patch_follows_it(monkeypatch):
    model = accelerate(module_with(two_layers).float(), weights=Q8)
    x, forward = torch.randn(3, 8), nn.Linear.forward
    with monkeypatch.context() as patch:
        patch.setattr(nn.Linear, "forward", lambda self, x: forward(self, x) + 1)
        copied = copy.deepcopy(model)
        shifted = model.b(model.act(model.a(x)))
        torch.testing.assert_close(copied(x), shifted)
    torch.testing.assert_close(copied(x), model(x))
    assert not torch.allclose(model(x), shifted)


def test_a_layer_with_a_base_before_torchs_is_quantized():
    class Layer(abc.ABC, nn.Linear):
        pass

    layer, x = accelerate(Layer(8, 8), weights=Q8), torch.randn(3, 8)
    torch.testing.assert_close(layer(x), F.linear(x, bp.dequantize(layer.weight), layer.bias))


def test_a_hook_may_leave_its_output_on_a_quantized_layer():
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(3, 8)
    model[0].register_forward_hook(lambda module, _, y: setattr(module, "activation", y))
    expected = model(x)
    accelerate(model, weights=Q8)
    for _ in range(2):
        torch.testing.assert_close(model(x), expected, rtol=0, atol=0.02)


def test_a_quantized_layer_keeps_its_class():
    class Doubled(nn.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    model, x = nn.Sequential(Doubled(8, 8), nn.ReLU()), torch.randn(3, 8)
    expected = model(x)
    for each in accelerate(model, weights=Q8), copy.deepcopy(model):
        assert isinstance(each[0], Doubled) and isinstance(each[0].weight, bp.Quantized)
        torch.testing.assert_close(each(x), expected, rtol=0, atol=0.04)


def test_no_registry_learns_of_a_subclass():
    names = []

    class Registered(nn.Module):
        def __init_subclass__(cls):
            names.append(cls.__name__)

    class Registering(type):
        def __init__(cls, name, *rest):
            names.append(name)

    for base in Registered, Registering("Base", (nn.Module,), {}):
        model = module_with(two_layers, bases=(base,))
        before = names.copy()
        assert fused(*both(model)) == "plain plain" and names == before


def test_an_abstract_base_is_no_obstacle():
    assert fused(*both(module_with(two_layers, bases=(abc.ABC, nn.Module)))) == "silu plain"


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch has no TorchScript")
def test_scripted_members_are_left_alone():
    members = nn.Linear(8, 8), torch.jit.script(nn.ReLU()), torch.jit.script(nn.Linear(8, 8))
    stock = nn.Sequential(*members, nn.Linear(8, 8), nn.SiLU()).double()
    assert fused(*both(stock)) == "plain silu" and report(accelerate(stock, weights=Q8))


def test_a_replica_computes_with_its_own_weights():
    """`nn.DataParallel` copies each module's attributes, and then replaces its parameters."""
    layer, x = accelerate(nn.Linear(8, 8)), torch.randn(3, 8)
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = 2 * layer.weight, 2 * layer.bias
    torch.testing.assert_close(replica(x), 2 * layer(x))


def test_keywords_and_the_signature_stay():
    stock, model = both(module_with(gate_in_steps))
    x = torch.randn(3, 8, dtype=torch.float64)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    torch.testing.assert_close(model(hidden=x), stock(hidden=x))


def test_dropout_is_kept_in_training():
    assert fused(*[x.train() for x in both(module_with(gate_in_steps))]) == "plain gated"


@pytest.mark.parametrize("forward", [gate, two_layers])
def test_functional_calls_and_their_gradients(forward):
    x = torch.randn(3, 8, dtype=torch.float64)

    def gradients(model):
        parameters = {name: 2 * p.detach() for name, p in model.named_parameters()}
        return torch.func.grad(lambda p: torch.func.functional_call(model, p, x).sum())(parameters)

    assert_close(*map(gradients, both(module_with(forward))), 1e-12)


def test_under_autocast_the_result_has_torchs_type(torch_lib):
    """On a GPU, transformers' NewGELU gives float32."""
    device, x = torch_lib.device, torch.randn(3, 8, device=torch_lib.device)
    for tail in [], [nn.Linear(8, 8)]:
        models = both(nn.Sequential(nn.Linear(8, 8), ACT2FN["gelu_new"], *tail).to(device))
        with torch.autocast(x.device.type, torch.bfloat16):
            expected, found = (model(x) for model in models)
        assert found.dtype == expected.dtype
        assert_close({"y": found}, {"y": expected}, 2**-5)


@pytest.mark.parametrize("x", [torch.ones(2, 7).double(), torch.ones(2, 8), torch.ones(()), None])
@pytest.mark.parametrize("forward", [two_layers, gate])
def test_errors_are_torchs(forward, x):
    errors = []
    for model in both(module_with(forward)):
        with torch.no_grad(), pytest.raises((RuntimeError, TypeError)) as caught:
            model(x)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


def test_a_change_in_place_before_the_backward_pass_is_noticed():
    model = both(module_with(lambda self, x: self.act(self.a(x)) * self.b(x)))[1]
    y = model(torch.ones(8, dtype=torch.float64, requires_grad=True))
    model.b.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_subclass_with_its_own_forward_is_left_alone():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    models = both(nn.Sequential(Doubled(8, 8), nn.ReLU()).double())
    assert fused(*models) == "" and "its own forward" in blasplan_torch.report(models[1])


def test_a_parametrized_layer_is_left_to_torch():
    models = both(module_with(lambda self, x: self.act(self.a(x)) * self.b(x)))
    for model in models:
        nn.utils.parametrizations.weight_norm(model.b).parametrizations.weight.original0.data *= 2
    assert fused(*models) == "plain"
