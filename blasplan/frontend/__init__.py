"""All that an extension may import, besides the public names of `blasplan`.

This module has what a library needs to register itself, and to take operands apart. The others:

- `arguments`: a product's arguments by kind, and the type and the shape of its result;
- `calls`: running a product from inside an intercepted call;
- `gradients`: the shapes of a backward pass, and the passes between its products;
- `contractions`: the stages of an `einsum`, and their derivatives;
- `estimates`: what a product would cost here, and in a library that calls cuBLAS.
"""

from ..core.dtypes import NF4
from ..core.limits import ALIGNMENT
from ..operands.formats import LEVELS
from ..operands.hooks import peel
from ..operands.libraries import TO_WATCH, Bounds, Methods, Shortcuts
from ..operands.tracing import constant, register_tracer
from ..operands.wrappers import Oriented
from .gated import gated_matmul

NF4_LEVELS = LEVELS[NF4]

__all__ = [
    "ALIGNMENT", "NF4_LEVELS", "TO_WATCH", "Bounds", "Methods", "Oriented", "Shortcuts", "constant",
    "gated_matmul", "peel", "register_tracer",
]  # fmt: skip
