"""Decoding with a Llama of 8B parameters and random weights, in bfloat16 and in 4 bits."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import blasplan as bp
import blasplan_torch

from .report import table
from .timing import graph_clock, medians, side_stream, wall_clock

SIZES = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_MODELS = {"bfloat16, stock": None, "Q4_0, accelerated": bp.schemes.Q4_0}
_CONTEXT, _PROMPT, _STEPS = 512, 128, 30


def build(sizes: dict[str, Any]) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**sizes, eos_token_id=None)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def decoding_step(model: Any, sequences: int = 1) -> Callable[[], Tensor]:
    """A static cache makes every step cost the same."""
    from transformers import StaticCache

    tokens = torch.randint(model.config.vocab_size, (sequences, _PROMPT + 1), device="cuda")
    cache = StaticCache(model.config, max_cache_len=_CONTEXT)
    model(tokens[:, :_PROMPT], past_key_values=cache)
    position = torch.tensor([[_PROMPT]], device="cuda")
    mask = (torch.arange(_CONTEXT, device="cuda") <= _PROMPT).view(1, 1, 1, -1)
    inputs = {"attention_mask": mask, "position_ids": position, "past_key_values": cache}
    return lambda: model(tokens[:, _PROMPT:], **inputs).logits


def _prepared(weights: bp.QuantScheme | None) -> tuple[Callable[[], Tensor], list[float]]:
    """A model's decoding step; and the GiB of its weights, and of its peak in decoding."""
    others, model = torch.cuda.memory_allocated(), build(SIZES)
    if weights:
        blasplan_torch.accelerate(model, weights=weights)
    torch.cuda.reset_peak_memory_stats()
    step = decoding_step(model)
    if not step().isfinite().all():
        raise AssertionError("the logits are not finite")
    sizes = model.get_memory_footprint(), torch.cuda.max_memory_allocated() - others
    return step, [size / 2**30 for size in sizes]


def run(options: Namespace) -> str:
    with side_stream(), torch.no_grad():
        models = {name: _prepared(weights) for name, weights in _MODELS.items()}
        eager = medians({name: wall_clock(step, 1) for name, (step, _) in models.items()}, _STEPS)
        graph = medians({name: graph_clock([step]) for name, (step, _) in models.items()}, 3)
    lines = [(x, 1e6 / eager[x], 1e6 / graph[x], *sizes) for x, (_, sizes) in models.items()]
    header = "Llama 8B", "Tokens a second: eager", "In a CUDA graph", "Weights, GiB", "Peak, GiB"
    return table(header, lines)
