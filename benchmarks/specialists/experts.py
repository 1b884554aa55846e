"""Whole expert layers, from top-k ids to the summed output, in device time."""

from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from . import operands
from .operands import BF16, FP8, INT4, Layer, Matrices, Routing
from .race import OURS, Entrant, race
from .tables import report


class Shape(NamedTuple):
    experts: int
    top: int
    width: int
    inner: int


SHAPES = Shape(128, 8, 2048, 768), Shape(8, 2, 4096, 14336)  # Qwen3-30B-A3B's and Mixtral's
TOKENS = 1, 64, 512, 4096
KINDS = BF16, FP8, INT4
SPECIALISTS = {
    "fused_moe": Entrant("vllm.fused_moe", (BF16, FP8)),
    "Marlin": Entrant("vllm.marlin", (INT4,)),
    "matmul_ogs": Entrant("triton.experts", (BF16,)),
    "DeepGEMM": Entrant("deepgemm.experts", (FP8,)),
    "Humming": Entrant("humming.experts", (FP8, INT4)),
    "Humming-A16": Entrant("humming.experts_a16", (FP8, INT4)),
}


@cache
def _weights(kind: str, shape: Shape) -> tuple[Matrices, Matrices]:
    torch.manual_seed(0)
    g, _, width, inner = shape
    return operands.weights(kind, g, 2 * inner, width), operands.weights(kind, g, width, inner)


@cache
def _layer(entrant: Entrant, kind: str, shape: Shape) -> Layer:
    return entrant.load()(*_weights(kind, shape))


@cache
def _inputs(shape: Shape, tokens: int) -> tuple[Tensor, list[Routing]]:
    torch.manual_seed(tokens)
    turns = max(3, shape.experts // (tokens * shape.top))
    x = operands.activations(BF16, tokens, shape.width).values
    return x, operands.routings(tokens, shape.experts, shape.top, turns)


class Row(NamedTuple):
    kind: str
    shape: Shape
    tokens: int

    def __str__(self) -> str:
        return f"{self.kind}; {', '.join(map(str, self.shape))}; {self.tokens}"

    def calls(self, entrant: Entrant) -> list[Callable[[], Tensor]]:
        layer = _layer(entrant, self.kind, self.shape)
        x, routings = _inputs(self.shape, self.tokens)
        return [partial(layer, x, routing) for routing in routings]

    def check(self, found: Tensor) -> None:
        x, (*_, routing) = _inputs(self.shape, self.tokens)
        ids, expected = routing.ids.flatten(), torch.zeros_like(x, dtype=torch.float64)
        for expert, visits in enumerate(ids.argsort().split(ids.bincount().tolist())):
            if len(visits):
                pair = _weights(self.kind, self.shape)
                w_in, w_out = (w.map(itemgetter(expert)).exact() for w in pair)
                tokens, shares = visits // self.shape.top, routing.weights.view(-1, 1)[visits]
                gate, up = (x[tokens].double() @ w_in.T).chunk(2, -1)
                expected.index_add_(0, tokens, (silu(gate) * up) @ w_out.T * shares)
        operands.check(found, expected, rounds_to_fp8=self.kind != BF16)


def run(options: Namespace) -> str:
    entrants = {name: x for name, x in SPECIALISTS.items() if name not in options.without}
    entrants[OURS] = Entrant("blasplan.experts", KINDS)
    rows = [[Row(kind, x, tokens) for kind in KINDS for tokens in TOKENS] for x in SHAPES]
    results = race(entrants, rows, options.patience)
    title = "Weights; experts, visited, widths; tokens"
    return report(title, list(entrants), results, {"the best specialist": SPECIALISTS})
