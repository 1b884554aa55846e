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

_SIZES = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_CONTEXT, _PROMPT, _STEPS = 512, 128, 8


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


def _measure(model: Any) -> tuple[float, ...]:
    torch.cuda.reset_peak_memory_stats()
    step = decoding_step(model)
    if not step().isfinite().all():
        raise AssertionError("the logits are not finite")
    eager = wall_clock(lambda: [step() for _ in range(_STEPS)], _STEPS)
    times = medians({"eager": eager, "graph": graph_clock([step])}, 3)
    weights, peak = model.get_memory_footprint(), torch.cuda.max_memory_allocated()
    return 1e6 / times["eager"], 1e6 / times["graph"], weights / 2**30, peak / 2**30


def run(options: Namespace) -> str:
    from transformers import AutoModelForCausalLM, LlamaConfig

    with side_stream(), torch.no_grad():
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(LlamaConfig(**_SIZES), dtype=torch.bfloat16)
        lines = [("bfloat16, stock", *_measure(model.eval()))]
        blasplan_torch.accelerate(model, weights=bp.schemes.Q4_0)
        lines.append(("Q4_0, accelerated", *_measure(model)))
    header = "Llama 8B", "Tokens a second: eager", "In a CUDA graph", "Weights, GiB", "Peak, GiB"
    return table(header, lines)
