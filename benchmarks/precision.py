"""Large float32 and complex64 products, in device time, each time with its `accuracy.error`."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import blasplan as bp

from .accuracy import check, error
from .peers import PEERS
from .report import Outcome, summary, table
from .timing import (
    Clock,
    compile_ahead,
    graph_clock,
    medians,
    progress,
    queue_clock,
    side_stream,
    wall_clock,
)
from .workloads import NT, TN, TYPES, Operands, Workload

ROWS = [
    Workload("square", (2048, 2048), (2048, 2048), "f32"),
    Workload("square", (4096, 4096), (4096, 4096), "f32"),
    Workload("square", (8192, 8192), (8192, 8192), "f32"),
    Workload("square", (2048, 2048), (2048, 2048), "c64"),
    Workload("square", (4096, 4096), (4096, 4096), "c64"),
    Workload("transposed", (4096, 3072), (6144, 3072), "f32", NT),
    Workload("transposed", (16384, 2048), (16384, 3072), "f32", TN),
    Workload("transposed", (3072, 4096), (3072, 4096), "c64", NT),
    Workload("batched", (8, 2048, 2048), (8, 2048, 2048), "f32"),
    Workload("batched", (32, 1024, 1024), (32, 1024, 1024), "f32", NT),
    Workload("batched", (4, 2048, 2048), (4, 2048, 2048), "c64"),
    Workload("odd", (2049, 2051), (2051, 2053), "f32"),
    Workload("odd", (5001, 3003), (3003, 4099), "f32"),
    Workload("odd", (4096, 768), (50257, 768), "f32", NT),
    Workload("odd", (3001, 2503), (2503, 2051), "c64"),
]
JAX_ROWS = ROWS[1], ROWS[8]  # few, as XLA tunes each mode for each shape
JAX_MODES = "BF16_BF16_F32_X6", "BF16_BF16_F32_X3", "TF32_TF32_F32_X3"
# Our ways: `compute`, the 16-bit products in one of float32, and what rounding does to a term.
_OURS = {"blasplan": (None, 6, 0.0), "f16x3": ("f16x3", 3, 2.0**-20)}
_ROUNDS = 5
_JAX_CALLS = 8  # in one turn

Contender = tuple[str, Tensor, Clock]  # its name, its first product, and its clock
Peers = Callable[[list[Operands]], Iterator[Contender]]


class _Row(NamedTuple):
    workload: Workload
    strategy: str
    operations: int
    times: dict[str, float]
    errors: dict[str, float]

    def outcome(self, way: str, peer: str) -> Outcome:
        limit = self.operations * _OURS[way][1] / TYPES["bf16"][1]
        name = f"{self.workload} {self.workload.dtype}"
        return Outcome(name, self.times[peer] / self.times[way], self.times[way] / limit)


def _ours(rotation: list[Operands]) -> Iterator[Contender]:
    a, b, _ = rotation[0]
    for name, (compute, _, rounding) in _OURS.items():
        product = partial(bp.matmul, compute=compute)
        out = product(a, b, out=product(a, b).fill_(torch.nan))
        check(out, a, b, rounding)
        yield name, out, graph_clock([partial(product, x.a, x.b) for x in rotation])


def _peer(name: str, rotation: list[Operands]) -> Iterator[Contender]:
    start, capturable = PEERS[name]
    calls = list(map(start(), rotation))
    yield name, calls[0](), (graph_clock if capturable else queue_clock)(calls)


def _jax(rotation: list[Operands]) -> Iterator[Contender]:
    """XLA's stream takes no event of ours, so this is the wall time of calls that queue up."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU
    import jax
    import jax.numpy as jnp

    torch.cuda.synchronize()
    pairs = [(jnp.from_dlpack(x.a), jnp.from_dlpack(x.b)) for x in rotation]

    def loop(program: Callable[..., object]) -> None:
        jax.block_until_ready([program(*pairs[i % len(pairs)]) for i in range(_JAX_CALLS)])

    for mode in JAX_MODES:
        program = jax.jit(partial(jnp.matmul, precision=mode))
        found = torch.from_dlpack(program(*pairs[0]).block_until_ready())
        yield mode, found, wall_clock(partial(loop, program), _JAX_CALLS)


def _measure(workload: Workload, rotation: list[Operands], peers: Sequence[Peers]) -> _Row:
    a, b, _ = rotation[0]
    clocks, errors = {}, {}
    for contenders in (_ours, partial(_peer, "torch"), *peers):
        for name, found, clock in contenders(rotation):
            clocks[name], errors[name] = clock, error(found, a, b)
    operations = (8 if a.is_complex() else 2) * a.numel() * b.shape[-1]
    strategy = bp.plan_matmul(a, b).strategy
    return _Row(workload, strategy, operations, medians(clocks, _ROUNDS), errors)


def _report(rows: list[_Row]) -> str:
    names = list(rows[0].times)
    header = (
        *("a @ b", "Type", "Strategy", "TFLOP/s"),
        *(f"{name} (error)" for name in names),
        *(f"{way} over torch" for way in _OURS),
    )
    lines = [
        (
            *(x.workload, x.workload.dtype, x.strategy, x.operations / x.times["blasplan"] / 1e6),
            *(f"{x.times[name]:.0f} ({x.errors[name]:.3g})" for name in names),
            *(x.outcome(way, "torch").speedup for way in _OURS),
        )
        for x in rows
    ]
    groups = {
        f"{way} over {peer}": [x.outcome(way, peer) for x in rows]
        for way in _OURS
        for peer in names
        if peer not in _OURS
    }
    return f"{table(header, lines)}\n\n{summary('Speed-up', groups)}"


def _compare(workloads: Sequence[Workload], peers: Sequence[Peers]) -> str:
    rotations = {workload: workload.rotation() for workload in workloads}
    compile_ahead(
        partial(bp.matmul, x.a, x.b, compute=compute)
        for x, *_ in rotations.values()
        for compute, *_ in _OURS.values()
    )
    rows = []
    for workload in progress("precision", workloads):
        with side_stream():
            rows.append(_measure(workload, rotations.pop(workload), peers))
    return _report(rows)


def products(options: Namespace) -> str:
    return _compare(ROWS, [partial(_peer, "cupy")] if "cupy" in options.peers else [])


def beside_jax(options: Namespace) -> str:
    return _compare(JAX_ROWS, [_jax])
