"""What our own kernels do to a result on its way out, and the terms in which they are described."""

import math
from typing import NamedTuple

from ..core.constants import Constant
from ..core.dtypes import DType
from ..core.views import Shape, View, Views
from .cost import LAUNCH, Machine

# The views that multiply a value, in this order.
FACTORS = ("a_scale", "a_global", "b_scale", "b_global", "alpha")


class Formula(NamedTuple):
    """What a step does with each value `x`, given its views by role:

        y = x * factors + beta * c + bias
        y = activation(y), with y saved in aux; or y * activation'(aux) for a gradient
        y = y * up
        amax = max(amax, |y|)
        out = y * out_scale, saturated

    A term whose view is absent is left out. `beta` is the host's unless it has a view. In a
    `gated` one, `up` is no view but the second half of the columns of y, which `out` lacks.
    """

    math: DType
    factor: str | None = None  # the host scalar that multiplies x
    activation: str | None = None
    gradient: bool = False
    host_out_scale: bool = False
    limit: Constant | None = None  # the magnitude at which `out` saturates
    finite_amax: bool = False  # leave infinities out of amax
    may_unfuse: bool = False  # where cuBLASLt's own epilogue is less exact than a pass
    gated: bool = False


def traffic(shape: Shape, views: Views) -> int:
    return sum([math.prod(view.extents(shape)) * view.dtype.bits // 8 for view in views.values()])


def sweep_time(shape: Shape, views: Views, machine: Machine) -> float:
    x, out = views.get("x"), views.get("out")
    crossed = x and out and 1 in out.strides and x.strides[out.strides.index(1)] not in (0, 1)
    return LAUNCH + traffic(shape, views) * (2.5 if crossed else 1.25) / machine.bandwidth


def array_text(view: View) -> str:
    return f"{view.slot} ({view.dtype})"


def product_text(shape: Shape, ragged: int | None = None) -> str:
    *batch, m, n, k = shape
    count = f"{batch[0]} groups in" if ragged else f"{math.prod(batch)} x"
    return f"{count} ({m} x {k}) @ ({k} x {n})"


def sweep_text(views: Views) -> str:
    source = array_text(views["x"]) if "x" in views else "a constant"
    return f"{source} -> {array_text(views.get('out') or views['amax'])}"


def applied(views: Views, formula: Formula) -> str:
    names = [str(views[role].slot) for role in ("weight", *FACTORS, "c", "bias") if role in views]
    if formula.activation:
        names.append(formula.activation + "'" * formula.gradient)
    names += [role for role in ("aux", "amax", "out_scale") if role in views]
    if "up" in views and not formula.activation:  # then it is only one more factor
        names.append(str(views["up"].slot))
    elif formula.gated or "up" in views:
        names.append("a gate")
    return f", with {', '.join(names)}" if names else ""
