"""The forward-mode derivative of any product.

Before its activation a product is linear in each argument. So each tangent takes its argument's
place in one more product, and these are added in float32 or wider.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import formulas
from .packed import Operand

_HANDED_ON = "offsets", "a_index", "compute", "max_workspace", "by_value"


def of_product(
    a: Operand,
    b: Operand,
    given: dict[str, Any],
    tangents: dict[str, Tensor],
    z: Tensor | None,
    product: Callable[..., Tensor],
) -> tuple[Tensor, Tensor]:
    """Those of the result and of the pre-activation `z`, given those of arguments by name."""
    dtype = given["out_dtype"]
    wide = dtype if dtype.itemsize >= 4 else torch.float32
    shared = {name: given[name] for name in _HANDED_ON} | {"out_dtype": wide}
    # With an alpha of zero a product reads no operand, and only spreads its terms over the groups.
    changes = {
        "a": {"alpha": given["alpha"]},
        "b": {"alpha": given["alpha"]},
        "alpha": {},
        "c": {"alpha": 0, "beta": given["beta"]},
        "beta": {"alpha": 0, "c": given["c"]},
        "bias": {"alpha": 0},
    }
    first, *others = [
        product(**{"a": a, "b": b, name: tangent}, **changes[name], **shared)
        for name, tangent in tangents.items()
    ]
    before = after = sum(others, first)
    if z is not None:
        after = formulas.after_activation(before, z.to(wide), given["activation"], given["gated"])
    return after.to(dtype), before if z is None else before.to(z.dtype)
