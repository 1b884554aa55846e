"""A Llama of 8B parameters that decodes under `torch.compile` with a static cache, in wall time."""

from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

import blasplan as bp
from blasplan_torch import accelerate

from .generation import check_logits, check_replayed, sharing
from .llama import SIZES, build
from .report import table
from .timing import medians, wall_clock

_CONTEXT, _PROMPT, _TOKENS, _ROUNDS = 512, 128, 128, 5
_GROUP = 32  # weights that share a scale, as in Q4_0
PEER, OURS = "torch's int4 kernel", "Q4_0"


class Int4Linear(nn.Module):
    """A layer without a bias, on `_weight_int4pack_mm`."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        groups = layer.weight.detach().float().unflatten(1, (-1, _GROUP))
        low, high = groups.aminmax(dim=-1, keepdim=True)
        scales = ((high - low) / 15).clamp_min(1e-9)
        codes = ((groups - low) / scales).round().flatten(1).to(torch.uint8)
        pairs = codes[:, ::2] << 4 | codes[:, 1::2]
        self.codes = nn.Buffer(torch._convert_weight_to_int4pack(pairs, 8))
        both = torch.cat([scales, low + 8 * scales], -1).transpose(0, 1)
        self.scales = nn.Buffer(both.to(layer.weight.dtype).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        y = torch._weight_int4pack_mm(x.flatten(0, -2), self.codes, _GROUP, self.scales)
        return y.unflatten(0, x.shape[:-1])


def _with_int4(model: Any) -> Any:
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                setattr(module, name, Int4Linear(child))
    return model


WAYS: dict[str, Callable[[Any], Any]] = {
    "bfloat16, stock": lambda model: model,
    PEER: _with_int4,
    OURS: partial(accelerate, weights=bp.schemes.Q4_0),
    f"{OURS}, graphs": partial(accelerate, weights=bp.schemes.Q4_0, graphs=True),
}


@cache
def _cache_of(model: Any) -> Any:
    """With a new one, each call would capture the step again."""
    from transformers import StaticCache

    return StaticCache(model.config, max_cache_len=_CONTEXT)


def generate(model: Any, new: int, **options: Any) -> Any:
    """transformers compiles the decoding step by itself, into a CUDA graph."""
    tokens = torch.arange(_PROMPT, device=model.device)[None]
    options |= {"attention_mask": torch.ones_like(tokens), "past_key_values": _cache_of(model)}
    _cache_of(model).reset()
    return model.generate(tokens, max_new_tokens=new, **options)


def check(model: Any) -> None:
    """Against itself uncompiled."""
    check_logits(*[partial(generate, model, 5, disable_compile=x) for x in (False, True)])


def token_times(models: dict[str, Any], rounds: int = _ROUNDS) -> dict[str, float]:
    """In milliseconds, for each after the first."""
    clocks = {
        f"{name} {new}": wall_clock(partial(generate, model, new), 1000)
        for name, model in models.items()
        for new in (1, 1 + _TOKENS)
    }
    times = medians(clocks, rounds)
    return {x: (times[f"{x} {1 + _TOKENS}"] - times[f"{x} 1"]) / _TOKENS for x in models}


def decoding(options: Namespace) -> str:
    stock = build(SIZES)
    models = {name: way(sharing(stock)) for name, way in WAYS.items()}
    for model in models.values():
        generate(model, 4)
    check_replayed(models[f"{OURS}, graphs"])
    for model in models.values():
        check(model)
    times = token_times(models)
    _cache_of.cache_clear()
    lines = [(name, time, times[PEER] / time) for name, time in times.items()]
    header = "Each token, ms", f"Speed-up over {PEER}"
    return table(("Llama 8B, compiled `generate`", *header), lines)
