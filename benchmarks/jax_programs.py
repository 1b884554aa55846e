"""Products under `jax.jit`, beside the same plans called directly and beside jax.numpy."""

import os
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import blasplan as bp

from .report import Outcome, summary, table
from .timing import Clock, graph_clock, medians, progress, side_stream

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU

import jax
import jax.numpy as jnp

_COPIES = 8  # products in a program, each with operands of its own
_BURST = 12e3  # microseconds of work between two readings of the clock
T = bp.batched_transpose


class Case(NamedTuple):
    name: str
    arrays: Callable[[], dict[str, Any]]
    options: dict[str, Any]
    peer: Callable[..., Any]  # takes the arrays by name


def _random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def _layer(m: int, n: int, k: int) -> dict[str, Any]:
    return {"a": _random(m, k), "b": _random(n, k)}


def _linear(a: Any, b: Any) -> Any:
    return jnp.matmul(a, b.mT, precision="highest" if a.dtype == jnp.float32 else None)


def _experts() -> dict[str, Any]:
    ends = torch.tensor([100, 900, 1000, 1500, 2800, 3000, 3700, 4096], dtype=torch.int32)
    return {"a": _random(4096, 2048), "b": _random(8, 1536, 2048), "offsets": ends.cuda()}


def _cases() -> Iterator[Case]:
    yield Case("bf16 4096x4096x4096", partial(_layer, 4096, 4096, 4096), {}, _linear)
    yield Case(
        "bf16 512x4096x1024, bias and GELU",
        lambda: _layer(512, 4096, 1024) | {"bias": _random(4096)},
        {"activation": "gelu"},
        lambda a, b, bias: jax.nn.gelu(_linear(a, b) + bias),
    )
    yield Case("bf16 197x50257x768", partial(_layer, 197, 50257, 768), {}, _linear)
    yield Case(
        "Q4_0 16x8192x8192, beside bf16",
        lambda: {"a": _random(16, 8192), "b": bp.quantize(_random(8192, 8192), bp.schemes.Q4_0)},
        {},
        _linear,
    )
    yield Case(
        "f32 500,000 of 6x6x6",
        lambda: {name: _random(500_000, 6, 6, dtype=torch.float32) for name in "ab"},
        {},
        _linear,
    )
    yield Case(
        "bf16 4096x1536x2048 in 8 groups",
        _experts,
        {},
        lambda a, b, offsets: jax.lax.ragged_dot(a, b.mT, jnp.diff(offsets, prepend=0)),
    )


def _program_clock(function: Callable[..., Any], inputs: list[Any], each: float) -> Clock:
    """Time for one product, less what it takes to start the first program and wait for the last."""
    program = jax.jit(lambda inputs: [function(**arrays) for arrays in inputs])
    turns = max(3, round(_BURST / each / _COPIES))
    jax.block_until_ready(program(inputs))

    def after(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            results = None  # so that their memory is used again
            results = program(inputs)
        jax.block_until_ready(results)
        return (time.perf_counter() - start) * 1e6

    return lambda: (after(1 + turns) - after(1)) / turns / _COPIES


def _measure(case: Case) -> dict[str, float]:
    def product(a: Any, b: Any, **arrays: Any) -> Any:
        return bp.matmul(a, T(b), **arrays, **case.options)

    def unpacked(x: Any) -> Any:
        return bp.dequantize(x) if isinstance(x, bp.Quantized) else x

    tensors = [case.arrays() for _ in range(_COPIES)]
    plain = [{name: unpacked(x) for name, x in each.items()} for each in tensors]
    calls = [partial(product, **each, out=product(**each)) for each in tensors]
    once = graph_clock(calls)
    each = once()
    direct = graph_clock(calls * max(1, round(_BURST / 2 / each / _COPIES)))
    ours, theirs = jax.tree.map(jnp.from_dlpack, (tensors, plain))
    clocks = {
        "direct": direct,
        "jit": _program_clock(product, ours, each),
        "peer": _program_clock(case.peer, theirs, 4 * each),
    }
    return medians(clocks, 7)


def run(options: Namespace) -> str:
    import blasplan_jax  # noqa: F401  # so that a Quantized of tensors is a pytree

    with side_stream():
        rows = {case.name: _measure(case) for case in progress("jax", list(_cases()))}
    header = "M x N x K", "Direct", "Under jit", "Over direct", "jax.numpy", "Speed-up"
    cells = [
        (
            name,
            t["direct"],
            t["jit"],
            f"{t['jit'] / t['direct']:.3f}",
            t["peer"],
            t["peer"] / t["jit"],
        )
        for name, t in rows.items()
    ]
    groups = {
        label: [Outcome(name, t[other] / t["jit"], None) for name, t in rows.items()]
        for label, other in (("The same plan, called directly", "direct"), ("jax.numpy", "peer"))
    }
    return f"{table(header, cells)}\n\n{summary('Under jit, against', groups)}"
