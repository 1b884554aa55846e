"""The routes of a float32 model's products on an H100. They are planned, and none is computed."""

from functools import partial

import pytest

import blasplan as bp
from blasplan.frontend import arguments, calls
from blasplan.plan.cache import problem_of
from blasplan.plan.estimates import likely_steps

from ..torch_helpers import compiled, noting, torch
from .conftest import H100
from .small_models import blasplan_torch, transformers

VOCABULARY, TOKENS = 1001, (64, 64)
MODELS = {  # at their real widths, and the linear layers in one block and the head
    "BertForMaskedLM": 8,
    "GPT2LMHeadModel": 5,
}


@pytest.fixture
def planned(modelled, monkeypatch):
    """The kinds of the steps of each product. Its result is zero."""
    found = []

    def launch(a, b, kwargs, call=None):
        steps = likely_steps(problem_of(calls.read(a, b, kwargs)), H100)
        found.append([step.kind for step in steps])
        return torch.zeros(arguments.result_shape(a.shape, b.shape, kwargs))

    monkeypatch.setattr(calls, "launch", launch)
    return found


def build(name):
    cls = getattr(transformers, name)
    return cls(cls.config_class(num_hidden_layers=1, vocab_size=VOCABULARY)).eval()


@pytest.mark.parametrize("way", ["eager", "compiled", "enabled"])
@pytest.mark.parametrize("name", MODELS)
def test_every_product_of_a_training_step_is_split(planned, name, way):
    model, tokens = build(name), torch.zeros(TOKENS, dtype=torch.long)
    forward = partial(model, tokens, labels=tokens, use_cache=False)
    if way == "enabled":
        with blasplan_torch.enabled():
            loss = forward().loss
    else:
        blasplan_torch.accelerate(model)
        loss = (compiled(forward, noting([], True), False) if way == "compiled" else forward)().loss
    assert planned == [["split"]] * MODELS[name]  # with no copy, and no pass for the epilogue
    loss.backward()
    assert len(planned) == 3 * MODELS[name]
    assert all("split" in kinds and "gemm" not in kinds for kinds in planned)


@pytest.mark.parametrize("name", MODELS)
def test_every_product_of_inference_is_split(planned, monkeypatch, name):
    model = blasplan_torch.accelerate(build(name))
    monkeypatch.setattr(bp, "matmul", lambda a, b, **kwargs: calls.launch(a, b, kwargs))
    with torch.no_grad():
        model(torch.zeros(TOKENS, dtype=torch.long), use_cache=False)
    assert planned == [["split"]] * MODELS[name]


@pytest.mark.parametrize("inputs, outputs", [(768, 768), (768, 3072), (3072, 768)])
def test_tf32_stays_one_call_of_cublaslt(planned, inputs, outputs):
    layer = blasplan_torch.Linear(inputs, outputs, compute="tf32")
    layer(torch.zeros(*TOKENS, inputs, requires_grad=True)).sum().backward()
    assert len(planned) == 3 and all("gemm" in x and "split" not in x for x in planned)
