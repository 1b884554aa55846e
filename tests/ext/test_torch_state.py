"""Saving and loading models with quantized weights: nothing is lost or misread in silence."""

import dataclasses
import io

import pytest

import blasplan as bp

from ..torch_helpers import torch
from .small_models import batch, blasplan_torch, build, transformers

accelerate, Linear, nn = blasplan_torch.accelerate, blasplan_torch.Linear, torch.nn
Q4_0 = bp.schemes.Q4_0


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_adapters_are_saved(tmp_path, is_wrapped):
    peft = pytest.importorskip("peft", reason="peft is not installed")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    model, base = (accelerate(build("llama"), weights=Q4_0) for _ in range(2))
    if is_wrapped:
        model = peft.get_peft_model(model, config)
    else:
        model.add_adapter(config)
    model.save_pretrained(tmp_path)
    again, inputs = peft.PeftModel.from_pretrained(base, tmp_path), batch(base)
    assert isinstance(base, transformers.PreTrainedModel)
    assert torch.equal(again(**inputs).logits, model(**inputs).logits)


def by_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("change", [{"store": "bytes"}, {"value": "float4_e2m1fn"}], ids=str)
def test_state_loads_only_into_its_own_scheme(change):
    torch.manual_seed(0)
    schemes = Q4_0, Q4_0, dataclasses.replace(Q4_0, **change)
    saved, like, other = (accelerate(nn.Sequential(nn.Linear(64, 8)), weights=x) for x in schemes)
    state, x = by_torch(saved.state_dict()), torch.randn(3, 64)
    like.load_state_dict(state)
    assert torch.equal(like(x), saved(x))
    before = other(x)
    with pytest.raises(RuntimeError, match=r"0\.weight.* is in Q4_0, but this weight holds"):
        other.load_state_dict(state)
    assert torch.equal(other(x), before)


def test_an_attribute_called_activation_is_not_taken_for_one():
    torch.manual_seed(0)
    x = torch.randn(3, 64)
    for value in x, "relu":
        layer = nn.Linear(64, 8)
        layer.activation, expected = value, layer(x)
        found = accelerate(layer, weights=bp.schemes.Q8_0)(x)
        torch.testing.assert_close(found, expected, rtol=0, atol=0.02)
