"""`(M,K) @ (N,K)T` on the FP8 tensor cores, in device time."""

from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..workloads import ROTATED_BYTES
from . import operands
from .operands import BF16, FP8, INT4, Matrices, Product
from .race import OURS, Entrant, race
from .tables import report

SHAPES = (4096, 4096), (14336, 4096), (4096, 14336)
MANY, FEW = (512, 4096), (1, 16, 64, 128)
# The kinds of the activations and of the weights, and the numbers of rows.
FAMILIES = {
    "Both FP8": (FP8, FP8, MANY),
    "FP8 weights": (BF16, FP8, MANY),
    "4-bit weights": (BF16, INT4, MANY),
    "Both FP8, few rows": (FP8, FP8, FEW),
}
SPECIALISTS = {
    "DeepGEMM": Entrant("deepgemm.product", tuple(x for x in FAMILIES if FAMILIES[x][1] == FP8)),
    "Humming": Entrant("humming.product", tuple(x for x in FAMILIES if FAMILIES[x][0] == BF16)),
}
_PLAIN = "bf16 `matmul`"
_FEW_CALLS = 12  # at least, in a graph, so that it outlasts the launch of the next


@cache
def _weights(kind: str, n: int, k: int) -> Matrices:
    torch.manual_seed(0)
    return operands.weights(kind, n, k)


@cache
def _activations(kind: str, m: int, k: int) -> Matrices:
    torch.manual_seed(m)
    return operands.activations(kind, m, k)


@cache
def _products(entrant: Entrant, kind: str, n: int, k: int) -> list[Product]:
    w = _weights(kind, n, k)
    copies = 1 + int(ROTATED_BYTES / w.values.nbytes)
    return [entrant.load()(w.map(torch.clone)) for _ in range(copies)]


def _after_another_kernel(call: Callable[[], Tensor], counter: Tensor) -> Tensor:
    """Back to back, launches would overlap more than they can in a model."""
    counter.add_(1)
    return call()


class Row(NamedTuple):
    kind: str
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.kind}; {self.m}, {self.n}, {self.k}"

    def calls(self, entrant: Entrant) -> list[Callable[[], Tensor]]:
        left, right, _ = FAMILIES[self.kind]
        x = _activations(left, self.m, self.k)
        calls = [product(x) for product in _products(entrant, right, self.n, self.k)]
        if self.m not in FEW:
            return calls
        counter = torch.zeros(1, device="cuda")
        spaced = [partial(_after_another_kernel, call, counter) for call in calls]
        return spaced * -(-_FEW_CALLS // len(calls))

    def check(self, found: Tensor) -> None:
        left, right, _ = FAMILIES[self.kind]
        x, w = _activations(left, self.m, self.k), _weights(right, self.n, self.k)
        operands.check(found, x.exact() @ w.exact().T, rounds_to_fp8=left == BF16)


def run(options: Namespace) -> str:
    entrants = {
        _PLAIN: Entrant("torch.product", tuple(FAMILIES)),
        **{name: x for name, x in SPECIALISTS.items() if name not in options.without},
        f"{OURS}, scales along K": Entrant("blasplan.product_as_stored", ("Both FP8",)),
        OURS: Entrant("blasplan.product", tuple(FAMILIES)),
    }
    rows = [[Row(name, m, *x) for name in FAMILIES for m in FAMILIES[name][2]] for x in SHAPES]
    results = race(entrants, rows, options.patience)
    rivals = {"bf16": [_PLAIN], "the best specialist": SPECIALISTS}
    return report("Operands; M, N, K", list(entrants), results, rivals)
