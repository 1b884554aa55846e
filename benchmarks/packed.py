"""Packed weights beside bfloat16 and torch's 4-bit kernel, in device time."""

import json
from argparse import Namespace
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import torch
from torch import Tensor

import blasplan as bp

from .formats import FORMATS, random_weights
from .report import Outcome, summary, table
from .timing import Clock, Work, graph_clock, medians, progress, side_stream
from .workloads import BANDWIDTH, ROTATED_BYTES, TYPES

SHAPES = (14336, 4096), (4096, 14336), (28672, 8192)
ROWS = 1, 4, 16, 64, 512
PART_WAVES = (48, 5120, 13824), (512, 1024, 4096), (512, 2048, 2048), (700, 18944, 3584)  # M, N, K
_MANY_ROWS = 64  # past which tinygemm takes milliseconds, and a few calls fill a graph
_GROUP = 32  # of tinygemm's weights, as Q4_0 has


class Row(NamedTuple):
    format: str
    m: int
    n: int
    k: int
    limit: float
    ours: float
    bf16: float
    tinygemm: float | None

    def outcome(self) -> Outcome:
        name = f"{self.format}, {self.m} x {self.n} x {self.k}"
        return Outcome(name, self.bf16 / self.ours, self.ours / self.limit)


def _size(w: bp.Quantized) -> int:
    return sum(x.nbytes for x in bp.stored(w).arrays.values())


def _copies(size: int) -> range:
    return range(1 + int(ROTATED_BYTES / size))


def _clock(calls: Sequence[Work], m: int) -> Clock:
    return graph_clock([*calls] * max(1, (12 if m <= _MANY_ROWS else 3) // len(calls)))


def _check(name: str, found: Tensor, x: Tensor, exact: Tensor) -> None:
    """The roundings of the terms are independent, so they add up as a root of squares."""
    expected, spread = x.double() @ exact.T, (x.double().square() @ exact.square().T).sqrt()
    if not ((found - expected).abs() <= 2.0**-8 * expected.abs() + 2.0**-5 * spread).all():
        raise AssertionError(f"wrong result for {name}")


def _tinygemm(n: int, k: int) -> list[tuple[Tensor, int, Tensor]]:
    def weights() -> tuple[Tensor, int, Tensor]:
        codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
        scales = torch.rand(k // _GROUP, n, 2, device="cuda", dtype=torch.bfloat16)
        return torch._convert_weight_to_int4pack(codes, 8), _GROUP, scales

    return [weights() for _ in _copies(n * k // 2)]


def _measure(
    n: int, k: int, lengths: Sequence[int] = ROWS, names: Iterable[str] = FORMATS
) -> list[Row]:
    inputs = {m: torch.randn(m, k, device="cuda", dtype=torch.bfloat16) for m in lengths}
    outs = {m: x.new_empty(m, n) for m, x in inputs.items()}
    plain = [inputs[lengths[0]].new_empty(n, k).normal_() for _ in _copies(2 * n * k)]
    tiny, rows = _tinygemm(n, k), []
    firsts = {name: random_weights(FORMATS[name], n, k) for name in names}
    with ThreadPoolExecutor() as pool:  # compiles the kernels
        for m, w in ((m, bp.transpose(w)) for m in lengths for w in firsts.values()):
            pool.submit(bp.plan_matmul, inputs[m], w, out=outs[m])
    for name, first in progress(f"packed {n} x {k}", firsts.items()):
        weights = [first, *(random_weights(FORMATS[name], n, k) for _ in _copies(_size(first)))]
        exact = bp.dequantize(first.to(torch.float64))
        for m, x in inputs.items():
            ours = [partial(bp.matmul, x, bp.transpose(w), out=outs[m]) for w in weights]
            outs[m].fill_(torch.nan)
            _check(name, ours[0](), x, exact)
            calls = {"ours": ours, "bf16": [partial(torch.mm, x, w.T, out=outs[m]) for w in plain]}
            if name == "Q4_0" and m <= _MANY_ROWS:
                calls["tinygemm"] = [partial(torch._weight_int4pack_mm, x, *w) for w in tiny]
            t = medians({who: _clock(each, m) for who, each in calls.items()}, 5)
            moved = _size(first) + x.nbytes + outs[m].nbytes
            limit = max(moved / BANDWIDTH, 2 * m * n * k / TYPES["bf16"][1])
            rows.append(Row(name, m, n, k, limit, t["ours"], t["bf16"], t.get("tinygemm")))
    return rows


def _by_format(rows: list[Row]) -> str:
    def cell(name: str, m: int) -> str:
        speedups = [x.bf16 / x.ours for x in rows if (x.format, x.m) == (name, m)]
        return f"{geometric_mean(speedups):.2f} ({min(speedups):.2f})"

    header = "Speed-up over bf16: mean (worst)", *(f"M = {m}" for m in ROWS)
    return table(header, [(name, *(cell(name, m) for m in ROWS)) for name in FORMATS])


def part_waves(options: Namespace) -> str:
    """Products whose tiles do not fill whole waves."""
    with side_stream():
        rows = [x for m, n, k in PART_WAVES for x in _measure(n, k, [m], ["Q4_0", "Q6_K"])]
    lines = [(x.outcome().name, x.limit, x.bf16, x.ours, x.bf16 / x.ours) for x in rows]
    return table(("Format, M x N x K", "Limit", "bf16 `matmul`", "blasplan", "Speed-up"), lines)


def run(options: Namespace) -> str:
    with side_stream():
        rows = [row for shape in SHAPES for row in _measure(*shape)]
    (options.output / "packed.json").write_text(json.dumps([row._asdict() for row in rows]))
    groups: dict[str, list[Outcome]] = {}
    for row in sorted(rows, key=lambda row: (FORMATS[row.format].width, row.m)):
        title = f"{FORMATS[row.format].width}, M = {row.m if row.m > 4 else '1 and 4'}"
        groups.setdefault(title, []).append(row.outcome())
    lines = [
        (f"{x.n} x {x.k}", x.m, x.limit, x.bf16, x.tinygemm or "", x.ours, x.bf16 / x.ours)
        for x in rows
        if x.format == "Q4_0"
    ]
    header = "Q4_0, N x K", "M", "Limit", "bf16 `matmul`", "tinygemm", "blasplan", "Speed-up"
    return "\n\n".join(
        [table(header, lines), summary("Speed-up over bf16", groups), _by_format(rows)]
    )
