"""One registration makes your own lazy transpose an operand, planned and planless."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from device import check, xp

import blasplan as bp


@dataclass
class LinearWeight:
    """Stored as (outputs, inputs), and used as (inputs, outputs)."""

    array: Any


@bp.unwrap_op.register
def _(weight: LinearWeight) -> tuple[str, Any]:
    return "T", weight.array


rng = np.random.default_rng(0)
x, w = rng.normal(size=(4, 32, 64)), rng.normal(size=(4, 16, 64))
inputs, weight = xp.asarray(x, "float32"), LinearWeight(xp.asarray(w, "float32"))

check(bp.matmul(inputs, weight), x @ w.mT)

plan = bp.plan_matmul(inputs, weight)
print(plan.explain())
check(plan(inputs, weight), x @ w.mT)
