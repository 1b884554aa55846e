"""Products under `jax.jit`, beside the same plans called directly and beside jax.numpy."""

import itertools
import os
import random
import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import DeviceType, ProfilerActivity, profile

import blasplan as bp

from .report import Outcome, summary, table
from .timing import CAPTURE_MODE, Work, progress, side_stream

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU

import jax
import jax.numpy as jnp

_COPIES = 8  # products in a program, each with operands of its own
_ROUNDS = 15
_NO_COMMAND_BUFFERS = {"xla_gpu_enable_command_buffer": ""}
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


def _device_times(programs: dict[str, Work]) -> dict[str, float]:
    """The median time for one product, from a program's first kernel to the end of its last.

    XLA's stream takes no event of ours, so the profiler is the clock, and a spin parts the runs.
    """
    turns = [*programs] * _ROUNDS
    random.Random(0).shuffle(turns)
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for name in turns:
            torch.cuda._sleep(1)
            torch.cuda.synchronize()
            jax.block_until_ready(programs[name]())
            torch.cuda.synchronize()
    events = [x for x in profiler.events() if x.device_type == DeviceType.CUDA]
    events.sort(key=lambda x: x.time_range.start)
    runs = [
        [x.time_range for x in run]
        for is_spin, run in itertools.groupby(events, lambda x: "spin_kernel" in x.name)
        if not is_spin
    ]
    times: dict[str, list[float]] = {name: [] for name in programs}
    for name, run in zip(turns, runs, strict=True):
        times[name].append((max(x.end for x in run) - run[0].start) / _COPIES)
    return {name: statistics.median(each) for name, each in times.items()}


def _compiled(function: Callable[..., Any], inputs: list[Any], **options: Any) -> Work:
    program = jax.jit(lambda inputs: [function(**arrays) for arrays in inputs], **options)
    jax.block_until_ready(program(inputs))
    return partial(program, inputs)


def _measure(case: Case) -> dict[str, float]:
    def product(a: Any, b: Any, **arrays: Any) -> Any:
        return bp.matmul(a, T(b), **arrays, **case.options)

    def unpacked(x: Any) -> Any:
        return bp.dequantize(x) if isinstance(x, bp.Quantized) else x

    tensors = [case.arrays() for _ in range(_COPIES)]
    plain = [{name: unpacked(x) for name, x in each.items()} for each in tensors]
    calls = [partial(product, **each, out=product(**each)) for each in tensors]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=CAPTURE_MODE):
        for call in calls:
            call()
    ours, theirs = jax.tree.map(jnp.from_dlpack, (tensors, plain))
    programs = {
        "direct": graph.replay,
        "jit": _compiled(product, ours),
        "uncaptured": _compiled(product, ours, compiler_options=_NO_COMMAND_BUFFERS),
        "peer": _compiled(case.peer, theirs),
    }
    return _device_times(programs)


def run(options: Namespace) -> str:
    import blasplan_jax  # noqa: F401  # so that a Quantized of tensors is a pytree

    with side_stream():
        rows = {case.name: _measure(case) for case in progress("jax", list(_cases()))}
    header = "M x N x K", "Direct", "Under jit", "Without command buffers", "jax.numpy"
    cells = [(name, *times.values()) for name, times in rows.items()]
    groups = {
        label: [Outcome(name, t[other] / t["jit"], None) for name, t in rows.items()]
        for label, other in (("The same plan, called directly", "direct"), ("jax.numpy", "peer"))
    }
    return f"{table(header, cells)}\n\n{summary('Under jit, against', groups)}"
