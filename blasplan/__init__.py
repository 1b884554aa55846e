"""A planner for batched matrix products on NVIDIA GPUs.

import blasplan as bp

y = bp.matmul(x, bp.batched_transpose(w), bias=v, activation="gelu")
print(bp.plan_matmul(x, bp.batched_transpose(w), bias=v, activation="gelu").explain())
"""

import pkgutil
import sys

# In a clone this folder shadows an installed copy, which is the one with the compiled modules.
__path__ = pkgutil.extend_path(__path__, __name__)

from . import pickles as pickles  # which teaches pickle our classes
from . import schemes
from .api import (
    cache_clear,
    cache_info,
    einsum,
    grouped_matmul,
    matmul,
    plan_candidates,
    plan_einsum,
    plan_grouped_matmul,
    plan_matmul,
    set_cache_size,
    set_replay,
    supported,
    tensordot,
    tune,
)
from .arrays import Quantized, dequantize, empty_aux, quantize
from .core.errors import CudaError, OrientationError, PlanMismatchError, Refusal, UnsupportedError
from .core.version import VERSION as _VERSION
from .mixture import experts
from .operands.hooks import (
    Packed,
    Plain,
    apply_operand,
    checked_unwrap,
    is_exotic,
    is_plain,
    stored,
    unwrap_op,
)
from .operands.libraries import ArrayView, Interceptor, register_array_library
from .operands.schemes import QuantScheme
from .operands.spec import Spec
from .operands.wrappers import adjoint, batched_adjoint, batched_transpose, transpose
from .plan.plan import Plan
from .problem.arguments import register_activation

__version__ = _VERSION

# Loading the compiled modules has switched the GIL on, unless the user forbids that.
if not getattr(sys, "_is_gil_enabled", lambda: True)():
    raise ImportError("blasplan's caches need the GIL; run without PYTHON_GIL=0 or -X gil=0")

__all__ = [
    "ArrayView", "CudaError", "Interceptor", "OrientationError", "Packed", "Plain", "Plan",
    "PlanMismatchError", "QuantScheme", "Quantized", "Refusal", "Spec", "UnsupportedError",
    "adjoint", "apply_operand", "batched_adjoint", "batched_transpose", "cache_clear", "cache_info",
    "checked_unwrap", "dequantize", "einsum", "empty_aux", "experts", "grouped_matmul",
    "is_exotic", "is_plain", "matmul", "plan_candidates", "plan_einsum", "plan_grouped_matmul",
    "plan_matmul", "quantize", "register_activation", "register_array_library", "schemes",
    "set_cache_size", "set_replay", "stored", "supported", "tensordot", "transpose", "tune",
    "unwrap_op",
]  # fmt: skip
