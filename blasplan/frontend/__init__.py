"""All that an extension may import, besides the public names of `blasplan`.

This module has what a library needs to register itself, and to take operands apart. The others:

- `arguments`: a product's arguments by kind, and the type and the shape of its result;
- `calls`: running a product from inside an intercepted call;
- `routines`: planning one for a library that runs it later;
- `gradients`: the shapes of a backward pass, and the passes between its products;
- `functions`, `proxies`: tracing an epilogue function, and writing one node by node;
- `backward`: the gradients of a call that has one;
- `contractions`: the stages of an `einsum`, and their derivatives;
- `lists`: running a `grouped_matmul`, whole or a product at a time;
- `siblings`: several products of one matrix in one launch;
- `experts`: the routing and the sum of a layer of experts;
- `estimates`: what a product would cost here, and in torch;
- `precompiling`: compiling the kernels that layers can need, at any length;
- `graphs`: capturing a stream.
"""

from ..arrays.quantized import unchecked
from ..core.dtypes import NF4
from ..core.importing import when_imported
from ..core.limits import ALIGNMENT
from ..core.views import contiguous_strides
from ..operands.formats import BIASES, LEVELS
from ..operands.hooks import compose, peel
from ..operands.libraries import (
    HOST,
    TO_WATCH,
    Bounds,
    Methods,
    Shortcuts,
    device_index,
    device_name,
    moved,
)
from ..operands.schemes import GGUF as GGUF_SCHEMES
from ..operands.tracing import constant, register_tracer
from ..operands.wrappers import Oriented
from .gated import gated_matmul

NF4_LEVELS = LEVELS[NF4]

__all__ = [
    "ALIGNMENT", "BIASES", "GGUF_SCHEMES", "HOST", "LEVELS", "NF4_LEVELS", "TO_WATCH", "Bounds",
    "Methods", "Oriented", "Shortcuts", "compose", "constant", "contiguous_strides", "device_index",
    "device_name", "gated_matmul", "moved", "peel", "register_tracer", "unchecked",
    "when_imported",
]  # fmt: skip
