"""What `compute="fp8"` costs a real model: its perplexity, and its loss as it is fine-tuned.

A small model's layers would not gain from FP8, and on the host none does. So here every product of
its layers, forward and backward, is pinned to that strategy. The head stays in bfloat16, and the
rest of the model in float32. It needs no GPU: `python -m benchmarks.fp8_quality`.
"""

import math
from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

import blasplan as bp

from . import perplexity
from .report import table

_PINNED = {"compute": "fp8", "strategy": "fp8"}  # which raises if it cannot round a product
_STEPS, _RATE = 16, 1e-4


class _Product(torch.autograd.Function):
    """A layer's three products. blasplan's own backward pass would not keep the pin."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, options: dict[str, str]) -> Tensor:
        ctx.given = x, weight, options
        return bp.matmul(x, bp.transpose(weight), **options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, options = ctx.given
        return bp.matmul(grad, weight, **options), bp.matmul(grad.T, x, **options), None


def _forward(layer: nn.Linear, scheme: Any, options: dict[str, str], x: Tensor) -> Tensor:
    weight = layer.weight.bfloat16()
    weight = bp.quantize(weight, scheme) if scheme else weight
    y = _Product.apply(x.flatten(0, -2).bfloat16(), weight, options).unflatten(0, x.shape[:-1])
    return y.float() if layer.bias is None else y + layer.bias


def _load(name: str, options: dict[str, str], scheme: Any = None) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            is_head = layer is model.get_output_embeddings()
            layer.forward = partial(
                _forward, layer, *((None, {}) if is_head else (scheme, options))
            )
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


@torch.no_grad()
def _perplexity(model: Any, windows: Tensor) -> float:
    batches = windows.to(model.device).split(max(1, 1024 // windows.shape[1]))
    return math.exp(sum(model(x, labels=x).loss.item() * len(x) for x in batches) / len(windows))


def _fine_tune(model: Any, windows: Tensor) -> list[float]:
    optimizer, losses = torch.optim.AdamW(model.parameters(), _RATE, fused=True), []
    for x in windows[:, None].to(model.device):
        loss = model(x, labels=x).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def run(options: Namespace) -> str:
    windows = perplexity.windows_of(options, options.windows + _STEPS)
    held_out, trained = windows[:-_STEPS], windows[-_STEPS:]
    columns = []
    for mode in {}, _PINNED:
        packed = _perplexity(_load(options.model, mode, bp.schemes.Q4_0), held_out)
        model = _load(options.model, mode)
        plain = _perplexity(model, held_out)
        columns.append([plain, packed, *_fine_tune(model, trained), _perplexity(model, held_out)])
    if columns[0][0] == columns[1][0]:
        raise AssertionError("no product was rounded")
    labels = ["Perplexity", "Perplexity with Q4_0 weights"]
    labels += [*(f"Loss at step {i + 1}" for i in range(_STEPS)), "Perplexity after those steps"]
    rows = [
        (label, f"{x:.3f}", f"{y:.3f}", f"{y / x - 1:+.1%}")
        for label, x, y in zip(labels, *columns, strict=True)
    ]
    return (
        f"{options.model} on {len(held_out)} windows of {options.context} tokens. "
        "Each step of AdamW takes one further window.\n\n"
        + table(("", "bfloat16", '`compute="fp8"`', "Difference"), rows)
    )


if __name__ == "__main__":
    parser = ArgumentParser(prog="python -m benchmarks.fp8_quality", description=__doc__)
    perplexity.add_options(parser)
    parser.set_defaults(windows=8, context=256)
    print(run(parser.parse_args()))
