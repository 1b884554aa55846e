"""Products whose tiles stream-K cuts in each of its ways."""

import re

import numpy as np

import blasplan as bp

from . import reference as ref
from .layouts import Maker
from .packed_weights import KINDS, Weights, least_k, plan_of

# Each with the format of its weights.
VARIANTS = [(f"{tile}/stream-K", name) for tile, name in KINDS]
# The batch, the tiles down and across, and K. No extent is a whole number of tiles.
CUTS = {
    "many parts, and idle blocks": (1, 1, 2, 2600),
    "shares that straddle tiles": (2, 2, 6, 1700),
    "a whole wave, and then over a tile each": (7, 1, 41, 600),
}


def check(lib, number, cut, calls=1):
    """With a bias, and a workspace that holds noise at first. Returns the result of each call."""
    (variant, name), (batch, down, across, k), new = VARIANTS[number], CUTS[cut], Maker(lib, number)
    height, width = map(int, re.findall(r"\d+", variant)[:2])
    m, n, dtype = (
        down * height - 3,
        across * width - 8,
        "float32" if "fma" in variant else "float16",
    )
    w = Weights(lib, name, (n, least_k(name, k)), dtype)
    b, right, error = w.array, w.numbers.T, w.term_error(dtype)
    k = len(right)
    x = new.random((batch, m, k), dtype, ((m + 1) * k, k, 1))  # a gap, so that it is not folded
    bias, out = new.random((n,), "float32"), new.poisoned((batch, m, n), "float32")
    operands, given = (x.array, bp.transpose(b)), {"bias": bias.array, "out": out.array}
    plan = plan_of(*operands, variant, **given)
    assert plan.route[0][1] == variant
    noise = np.frombuffer(new.rng.bytes(plan.workspace_size), np.uint8)
    workspace, results = new.of(noise), []
    for _ in range(calls):
        out = new.poisoned((batch, m, n), "float32")
        plan(*operands, workspace=workspace.array, **given | {"out": out.array})
        results.append(out.read())
    workspace.read()  # nothing around it was written
    left = ref.wide(x.values)
    size = abs(left) @ abs(right) + abs(bias.values)
    ref.assert_within(results[0], left @ right + bias.values, error * size)
    return results
