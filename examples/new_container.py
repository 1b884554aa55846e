"""The `stored` hook makes your own quantized container an operand, with no copy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from device import check, xp

import blasplan as bp


@dataclass
class Int8Weight:
    """As many checkpoints have it: int8 values, and one step size for each row."""

    values: Any  # (..., N, K)
    steps: Any  # (..., N)


@bp.stored.register
def _(weight: Int8Weight) -> bp.Packed:
    return bp.Packed(weight.values, weight.steps[..., None], bp.schemes.INT8_ROW, "float32")


rng = np.random.default_rng(0)
x = rng.normal(size=(4, 32, 64))
values, steps = rng.integers(-127, 128, (4, 16, 64)), rng.uniform(0.01, 0.02, (4, 16))
inputs = xp.asarray(x, "float32")
weight = Int8Weight(xp.asarray(values, "int8"), xp.asarray(steps, "float32"))

print(bp.plan_matmul(inputs, bp.batched_transpose(weight)).explain())
check(bp.matmul(inputs, bp.batched_transpose(weight)), x @ (values * steps[..., None]).mT)
