"""The same programs under `jax.jit`. As in torch, a product has its operands' type."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # others share the GPU
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.15")

import jax
import jax.numpy as jnp
import torch

from .. import reductions

_FUNCTIONS = {
    reductions.nearest: lambda z, norms: (norms - 2 * z).argmin(-1),
    reductions.logsumexp: lambda z: jax.nn.logsumexp(z.astype("float32"), -1),
    reductions.exp_times: lambda z, v: jnp.dot(jnp.exp(z.astype(v.dtype)), v, precision="highest"),
    reductions.top_10: lambda z: jax.lax.top_k(z, 10),
}


def jitted(row: reductions.Row) -> Callable[[], Any]:
    def program(a: Any, b: Any, *extras: Any) -> Any:
        precision = "highest" if a.dtype == "float32" else None  # or it would use TF32
        return _FUNCTIONS[row.function](jnp.matmul(a, b.T, precision=precision), *extras)

    operands = row.operands()
    torch.cuda.synchronize()
    return partial(jax.jit(program), *map(jnp.from_dlpack, operands))
