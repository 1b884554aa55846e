"""`accelerate` on models that nobody has seen: fused where that is proved, and right always."""

import copy

import pytest

from ..torch_helpers import torch
from .small_models import assert_close, blasplan_torch, products

nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.usefixtures("taking")
SCALE = 1.0


class Nearly(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Swish(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta = 1.0

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


def module_with(forward, act=None):
    module = type("Unknown", (nn.Module,), {"forward": forward})()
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
    return " ".join(
        "gated" if "gated" in x else x.get("activation", "added" if "c" in x else "plain")
        for x in calls
    )


def used_twice(self, x):
    h = self.a(x)
    return self.act(h) + h


def changed_before_the_gate(self, x):
    gate = self.act(self.a(x))
    x.mul_(2) if not torch.is_grad_enabled() else None
    return gate * self.b(x)


def changed_through_an_alias(self, x):
    alias = x.detach()
    first = self.a(x.clone())
    alias.mul_(2)
    return first + x


def added_in_place(self, x):
    x += self.a(x.clone())
    return x


def with_a_branch(self, x):
    return self.act(self.a(x)) if x.sum() > 0 else self.b(x)


def halves(self, x):
    gate, up = self.a(x).chunk(2, dim=-1)
    return self.act(gate) * up


def swapped_halves(self, x):
    up, gate = self.a(x).chunk(2, dim=-1)
    return self.act(gate) * up


def siblings(self, x):
    return torch.cat([y.view(-1) for y in (self.a(x), self.b(x), self.c(x))])


def siblings_of_a_changed_input(self, x):
    alias, first = x.detach(), self.a(x)
    if not torch.is_grad_enabled():
        torch.mul(alias, 2, out=alias)
    return first - self.b(x) * self.c(x)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda self, x: self.b(self.act(self.a(x))) + x, "silu added"),
        (lambda self, x: x + self.drop(self.a(x)), "added"),
        (lambda self, x: self.a(x) + self.b(x), "plain added"),
        (lambda self, x: self.a(x[0]) + x, "plain"),
        (lambda self, x: self.a(x) + 1, "plain"),
        (lambda self, x: F.gelu(self.a(x)), "gelu_erf"),
        (lambda self, x: F.gelu(self.a(x), approximate="tanh"), "gelu"),
        (lambda self, x, scale=2: torch.relu(self.a(x)) * scale, "relu"),
        (lambda self, x: self.b(x) * self.act(self.a(x)), "gated"),
        (lambda self, x: self.act(self.a(x)) * self.a(x), "plain plain"),
        (lambda self, x: self.act(self.a(x)) * self.b(-x), "silu plain"),
        (used_twice, "plain"),
        (changed_before_the_gate, "plain plain"),
        (changed_through_an_alias, "plain"),
        (added_in_place, "plain"),
        (with_a_branch, "plain"),
        (halves, "gated"),
        (swapped_halves, "plain"),
        (siblings, "plain"),
        (siblings_of_a_changed_input, "plain plain plain"),
    ],
)
def test_patterns(forward, expected):
    assert fused(*both(module_with(forward))) == expected


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (nn.ReLU(inplace=True), "relu"),
        (nn.GELU("tanh"), "gelu"),
        (Swish(), "silu"),
        (Nearly(lambda x: x.clamp(min=0)), "relu"),
        (nn.ReLU6(), "plain"),
        (nn.LeakyReLU(1e-6), "plain"),
        (nn.PReLU(init=0), "plain"),
        (nn.RReLU(0, 0), "relu"),
        (nn.Softmax(-1), "plain"),
        (Nearly(lambda x: x.clamp(0, 1000)), "plain"),
        (Nearly(lambda x: x + (x.relu() - x).detach()), "plain"),
        (Nearly(lambda x: x.relu() * SCALE), "plain"),
    ],
)
def test_an_activation_is_known_by_its_values_and_slopes(activation, expected):
    assert fused(*both(nn.Sequential(nn.Linear(8, 8), activation).double())) == expected


def test_later_changes_take_effect(monkeypatch):
    def forward(self, x):
        return self.drop(self.b(self.act(self.a(x)))) + x * SCALE

    models = both(module_with(forward, Swish()))
    for change, expected in (
        (lambda m: monkeypatch.setitem(globals(), "SCALE", 3.0), "silu plain"),
        (lambda m: setattr(m.act, "beta", 2.0), "plain plain"),
        (lambda m: setattr(m, "act", nn.Tanh()), "plain plain"),
        (lambda m: setattr(m, "a", nn.Identity()), "plain"),
    ):
        for model in models:
            change(model)
        assert fused(*models) == expected


def test_dropout_is_kept_in_training():
    models = both(module_with(lambda self, x: self.drop(self.a(x)) + x))
    assert fused(*[x.train() for x in models]) == "plain"


def test_a_layer_that_is_called_alone_is_only_a_layer():
    stock, model = both(module_with(siblings))
    x = torch.randn(3, 8, dtype=torch.float64)
    with torch.inference_mode():
        model(x), model.a(x), x.mul_(2)
        torch.testing.assert_close(model.b(x), stock.b(x))


def test_under_autocast_a_residual_keeps_torchs_type():
    stock, model = both(module_with(lambda self, x: x + self.a(x)).float())
    for dtype in torch.float32, torch.bfloat16:
        x = torch.randn(3, 8, dtype=dtype)
        with torch.autocast("cpu", torch.bfloat16):
            found, expected = model(x), stock(x)
        assert found.dtype == expected.dtype == dtype
        assert_close({"y": found}, {"y": expected}, 2**-6)


@pytest.mark.parametrize("x", [torch.ones(2, 7).double(), torch.ones(2, 8), torch.ones(()), None])
@pytest.mark.parametrize("forward", [siblings, lambda self, x: self.act(self.a(x)) * self.b(x)])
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
