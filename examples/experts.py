"""A mixture-of-experts layer with its router."""

from typing import Any

import numpy as np
from device import check, xp

import blasplan as bp

TOKENS, WIDTH, HIDDEN, EXPERTS, CHOSEN = 50, 64, 96, 8, 2


def route(scores: Any) -> tuple[Any, Any]:
    """Each token's best experts, and their weights, which add up to 1."""
    experts = xp.argsort(-scores, axis=1)[:, :CHOSEN]
    best = xp.take_along_axis(scores, experts, 1)
    weights = xp.exp(best - best[:, :1])
    return experts, weights / weights.sum(1, keepdims=True)


def by_loop(x: Any, w13: Any, w2: Any, experts: Any, weights: Any) -> Any:
    """What `bp.experts` computes, on the host, one expert at a time."""
    total = np.zeros_like(x)
    for expert in range(EXPERTS):
        tokens, choices = np.nonzero(experts == expert)
        gate, up = np.split(x[tokens] @ w13[expert].T, 2, axis=1)
        h = gate / (1 + np.exp(-gate)) * up
        total[tokens] += weights[tokens, choices, None] * (h @ w2[expert].T)
    return total


rng = np.random.default_rng(0)
x = rng.normal(size=(TOKENS, WIDTH))
w13 = rng.normal(size=(EXPERTS, 2 * HIDDEN, WIDTH)) / WIDTH**0.5  # the gate's rows come first
w2 = rng.normal(size=(EXPERTS, WIDTH, HIDDEN)) / HIDDEN**0.5
router = xp.asarray(rng.normal(size=(WIDTH, EXPERTS)) / WIDTH**0.5, "float32")

arrays = [xp.asarray(array, "float32") for array in (x, w13, w2)]
experts, weights = route(bp.matmul(arrays[0], router))
found = bp.experts(arrays[0], arrays[1], arrays[2], experts, weights, activation="silu")
check(found, by_loop(x, w13, w2, np.array(experts.tolist()), np.array(weights.tolist())))
