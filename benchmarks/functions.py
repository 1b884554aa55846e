"""What an epilogue function costs: beside the built-in that it spells, to trace, and to compile."""

import time
import timeit
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import blasplan as bp

from .report import Outcome, summary, table
from .specialists.reductions import DEVICE, assert_near, exp_times, nearest, top_10
from .timing import compile_ahead, graph_clock, medians, side_stream, wall_clock

_SHAPES = (4096, 4096, 4096), (8192, 3072, 768), (16, 14336, 4096), (1001, 2002, 515)
_CALLS = 200


def _swiglu(z: Any) -> Any:
    gate, up = z.chunk(2, -1)
    return functional.silu(gate) * up


def _clamped_gate(z: Any) -> Any:
    gate, up = z[..., 0::2].clamp(max=7.0), z[..., 1::2].clamp(-7.0, 7.0)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


# The function; the arguments that mean the same; and those of them that are its arrays.
_SPELLINGS: dict[str, tuple[Callable[..., Any], dict[str, Any], tuple[str, ...]]] = {
    "Bias and ReLU": (lambda z, bias: (z + bias).relu(), {"activation": "relu"}, ("bias",)),
    "Bias and GELU": (
        lambda z, bias: functional.gelu(z + bias, approximate="tanh"),
        {"activation": "gelu"},
        ("bias",),
    ),
    "Factor and residual": (lambda z, c: 0.5 * z + c, {"alpha": 0.5}, ("c",)),
    "SiLU gate": (_swiglu, {"activation": "silu", "gated": True}, ()),
}


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def _operands(m: int, n: int, k: int) -> tuple[Tensor, Tensor]:
    return _random(m, k) * k**-0.5, _random(n, k).T


def _fused(a: Tensor, b: Tensor, function: Any, *extras: Any) -> Callable[[], Any]:
    return partial(bp.matmul, a, b, epilogue=function, epilogue_args=extras)


def built_in(options: Namespace) -> str:
    cases = {}
    for m, n, k in _SHAPES:
        (a, b), arrays = _operands(m, n, k), {"bias": _random(n), "c": _random(m, n)}
        for name, (function, arguments, names) in _SPELLINGS.items():
            own = {x: arrays[x] for x in names}
            cases[f"{name}; {m}, {n}, {k}"] = (
                partial(bp.matmul, a, b, **arguments, **own),
                _fused(a, b, function, *own.values()),
                function(a.double() @ b.double(), *own.values()),
            )
    compile_ahead([call for *calls, _ in cases.values() for call in calls])
    lines = []
    for name, (*calls, expected) in cases.items():
        with side_stream():
            for call in calls:
                assert_near(call(), expected, 2**-7)
            clocks = {str(i): graph_clock([call] * 4) for i, call in enumerate(calls)}
            theirs, ours = medians(clocks, 15).values()
        lines.append((name, theirs, ours, theirs / ours))
    outcomes = {"The built-in": [Outcome(line[0], line[-1], None) for line in lines]}
    header = "Epilogue; M, N, K", "Built-in", "Function", "Speed-up"
    return f"{table(header, lines)}\n\n{summary('Speed-up over', outcomes)}"


def tracing(options: Namespace) -> str:
    """Wall time, for a product so small that the host is the bound."""
    (a, b), v = _operands(64, 128, 64), _random(128).float()
    cases = {
        "Bias and GELU": (_SPELLINGS["Bias and GELU"][0], v),
        "Nearest centre": (nearest, v),
        "`exp(z) @ v`": (exp_times, v),
        "Top 10": (top_10,),
        "A clamped gate": (_clamped_gate,),
    }
    compile_ahead([_fused(a, b, *case) for case in cases.values()])

    def clock(call: Callable[[], Any]) -> Any:
        return wall_clock(partial(timeit.timeit, call, number=_CALLS), _CALLS)

    lines = []
    for name, (function, *extras) in cases.items():
        plan = bp.plan_matmul(a, b, epilogue=function, epilogue_args=extras)
        calls = partial(plan, a, b, epilogue_args=extras), _fused(a, b, function, *extras)
        planned, traced = medians({str(i): clock(x) for i, x in enumerate(calls)}, 11).values()
        lines.append((name, planned, traced, traced - planned))
    return table(("Function", "`plan(a, b)`", "`matmul(a, b)`", "Tracing adds"), lines)


def compiling(options: Namespace) -> str:
    """First calls of functions that no other part has. The cache on disk was empty."""
    cases = {
        "`tanh(z) * v`": lambda z, v: torch.tanh(z) * v,
        "`argmax(abs(z) + v)`": lambda z, v: (z.abs() + v).argmax(-1),
        "`topk(z * v, 5)`": lambda z, v: (z * v).topk(5),
        "`softmax(z + v)`": lambda z, v: (z + v).softmax(-1),
    }
    (a, b), v, lines = _operands(8192, 8192, 256), _random(8192), []
    for name, function in cases.items():
        seconds = []
        for rows in 8192, 7000:
            start = time.perf_counter()
            _fused(a[:rows], b, function, v)()
            seconds.append(time.perf_counter() - start)
        lines.append((name, *[1e3 * x for x in seconds]))
    return table(("Function", "First call, ms", "First at another length, ms"), lines)
