"""Real models of transformers, at a small size and with random weights."""

import contextlib
import copy
import functools

import pytest

import blasplan as bp
from blasplan import frontend

from ..torch_helpers import torch

transformers = pytest.importorskip("transformers", reason="transformers is not installed")
blasplan_torch = pytest.importorskip("blasplan_torch")

VOCABULARY = 67
_BODY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
_TEXT = {**_BODY, "vocab_size": VOCABULARY, "num_attention_heads": 4, "pad_token_id": 0}
_DECODER = {**_TEXT, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": None}
_EXPERTS = {**_DECODER, "num_local_experts": 4, "num_experts_per_tok": 2}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "biased llama": ("LlamaForCausalLM", {**_DECODER, "mlp_bias": True, "attention_bias": True}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_embd": 64, "n_layer": 1, "n_head": 4, "vocab_size": VOCABULARY}
        | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        | dict.fromkeys(["bos_token_id", "eos_token_id"]),
    ),
    "phi3": ("Phi3ForCausalLM", _DECODER),
    "bert": ("BertForMaskedLM", {**_TEXT, **_NO_DROPOUT}),
    "vit": (
        "ViTForImageClassification",
        {**_BODY, **_NO_DROPOUT, "num_attention_heads": 4, "image_size": 16, "patch_size": 8},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 1, "num_heads": 4}
        | {"vocab_size": VOCABULARY, "dropout_rate": 0.0, "decoder_start_token_id": 0},
    ),
    "qwen3 moe": (
        "Qwen3MoeForCausalLM",
        {**_DECODER, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "gpt-oss": ("GptOssForCausalLM", {**_EXPERTS, "head_dim": 16}),
}
UNUSUAL = {  # whose layers or experts have a `forward` of their own
    "falcon": ("FalconForCausalLM", _TEXT),
    "llama4": ("Llama4ForCausalLM", {**_EXPERTS, "head_dim": 16, "intermediate_size_mlp": 96}),
}


def build(name, device="cpu", dtype=torch.float32, **changes):
    architecture, settings = (MODELS | UNUSUAL)[name]
    cls = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = cls(cls.config_class(**settings | changes))
    for parameter in model.parameters():  # biases start as zeros, and weights too small to matter
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    return model.to(device, dtype).eval()


def pair(name, device="cpu", dtype=torch.float32, **changes):
    """A stock model, and a copy that is accelerated."""
    stock = build(name, device, dtype, **changes)
    return stock, blasplan_torch.accelerate(copy.deepcopy(stock))


def batch(model, shape=(2, 5), seed=0):
    generator, first = torch.Generator().manual_seed(seed), next(model.parameters())
    if model.main_input_name == "pixel_values":
        pixels = torch.randn((shape[0], 3, 16, 16), generator=generator).to(first)
        return {"pixel_values": pixels, "labels": torch.arange(shape[0], device=first.device) % 2}
    tokens = torch.randint(2, VOCABULARY, shape, generator=generator).to(first.device)
    return {"input_ids": tokens, "labels": tokens}


def outcome(model, inputs):
    """The logits, and the gradient of each parameter that has one."""
    model.zero_grad()
    output = model(**inputs)
    if output.loss.requires_grad:
        output.loss.backward()
    grads = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"logits": output.logits.detach(), **grads}


def assert_close(found, expected, tolerance=2e-5):
    """Element by element, relative to each tensor's largest element."""
    assert found.keys() == expected.keys()
    floor = 1e-3 * max(x.abs().max().item() for x in expected.values())  # some cancel to noise
    for name, x in expected.items():
        bound = tolerance * max(x.abs().max().item(), floor)
        torch.testing.assert_close(
            found[name].to(x), x, rtol=0, atol=bound, msg=f"{name}: {{}}".format
        )


@contextlib.contextmanager
def products():
    """The arguments of each outermost product or einsum that succeeds. A gate's have "gated"."""
    calls, depth = [], [0]

    def spy(function, marks, *operands, **arguments):
        depth[0] += 1
        try:
            result = function(*operands, **arguments)
        finally:
            depth[0] -= 1
        if not depth[0]:
            given = {k: x for k, x in arguments.items() if x is not None and x is not False}
            calls.append(given | marks)
        return result

    with pytest.MonkeyPatch.context() as patch:
        for home, name in (bp, "matmul"), (bp, "einsum"), (frontend, "gated_matmul"):
            marks = {"gated": True} if home is frontend else {}
            patch.setattr(home, name, functools.partial(spy, getattr(home, name), marks))
        yield calls


def with_plain_weights(model):
    """A copy in which each quantized weight is a frozen plain one, with the same numbers."""
    packed = [x for x in model.parameters() if isinstance(x, bp.Quantized)]
    assert packed
    return copy.deepcopy(model, {id(x): torch.nn.Parameter(x.dequantize(), False) for x in packed})
