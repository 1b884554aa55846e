"""Ragged, gated and batch-invariant products beside torch's, in device time."""

import itertools
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

import blasplan as bp

from .report import Outcome, summary, table
from .timing import Work, graph_clock, medians, progress, side_stream
from .workloads import BANDWIDTH, TYPES

# G, N and K, and the rows of all groups.
GROUPED = {
    (128, 1536, 2048): (64, 512, 8192, 65536),
    (128, 2048, 768): (64, 8192),
    (8, 14336, 4096): (32, 8192),
    (64, 128, 128): (262144,),
}
# The weights have 2N rows.
GATED = (16, 8192, 2048), (200, 5632, 3072), (512, 8192, 2048), (4096, 4096, 4096)
# The experts, those that a token visits, the model's width and theirs; and the tokens.
LAYERS = {(128, 8, 2048, 768): (1024, 8192), (8, 2, 4096, 14336): (4096,)}
_FEW_ROWS = 8  # in a group, up to which 4-bit experts are timed
T = bp.batched_transpose


class Row(NamedTuple):
    kind: str
    name: str
    limit: float | None
    peer: float
    ours: float


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def uneven_ends(groups: int, rows: int, seed: int) -> Tensor:
    """Uneven groups: the longest has three or four times the mean."""
    rng = np.random.default_rng(seed)
    sizes = rng.multinomial(rows, rng.dirichlet([2.0] * groups))
    return torch.tensor(np.cumsum(sizes), dtype=torch.int32, device="cuda")


def _timed(peer: Work, ours: Work) -> tuple[float, float]:
    """The inputs are not rotated: the least that a product reads is 39 MB."""
    found = medians({"peer": graph_clock([peer] * 3), "ours": graph_clock([ours] * 3)}, 5)
    return found["peer"], found["ours"]


def _limit(size: float, multiplies: int) -> float:
    return max(size / BANDWIDTH, 2 * multiplies / TYPES["bf16"][1])


def _check(found: Tensor, x: Tensor, y: Tensor, slack: float = 2.0**-10) -> None:
    """That it is `x @ y`, whose terms are about 1 in size."""
    expected = x.double() @ y.double()
    if not ((found - expected).abs() <= 2.0**-8 * expected.abs() + slack * len(y) ** 0.5).all():
        raise AssertionError(f"wrong result of shape {tuple(found.shape)}")


def _grouped(g: int, n: int, k: int, t: int, seed: int) -> Iterator[Row]:
    x, w, dy, ends = _random(t, k), _random(g, n, k), _random(t, n), uneven_ends(g, t, seed)
    bounds = itertools.pairwise([0, *ends.tolist()])
    parts, name = [slice(*pair) for pair in bounds], f"{g}, {n}, {k}; {t}"
    used, rows = sum(part.stop > part.start for part in parts) / g, x.nbytes + dy.nbytes
    forms = {"forward": (x, w.mT), "input gradient": (dy, w), "weight gradient": (dy.T, x)}
    for kind, (a, b) in forms.items():
        peer = partial(torch._grouped_mm, a, b, ends)
        out = peer().fill_(torch.nan)
        (ours := partial(bp.matmul, a, b, offsets=ends, out=out))()
        for i, part in enumerate(parts):
            _check(*((out[part], a[part], b[i]) if b.ndim == 3 else (out[i], a[:, part], b[part])))
        size = rows + w.nbytes * (used if b.ndim == 3 else 1)
        yield Row(kind, name, _limit(size, t * n * k), *_timed(peer, ours))
    if t <= _FEW_ROWS * g:
        packed, out = bp.quantize(w, bp.schemes.Q4_0), torch.full_like(dy, torch.nan)
        (ours := partial(bp.matmul, x, T(packed), offsets=ends, out=out))()
        for part, exact in zip(parts, bp.dequantize(packed), strict=True):
            _check(out[part], x[part], exact.T, 2.0**-5)
        limit = _limit(rows + used * w.numel() * 4.5 / 8, t * n * k)
        peer = partial(torch._grouped_mm, x, w.mT, ends)
        yield Row("4-bit experts", name, limit, *_timed(peer, ours))


def _report(title: str, peer: str, rows: list[Row]) -> str:
    groups: dict[str, list[Outcome]] = {}
    for x in rows:
        outcome = Outcome(x.name, x.peer / x.ours, x.limit and x.ours / x.limit)
        groups.setdefault(x.kind, []).append(outcome)
    lines = [
        (x.kind, x.name, x.limit or "", x.peer, x.ours, x.peer / x.ours)
        for kind in groups
        for x in rows
        if x.kind == kind
    ]
    header = "Product", title, "Limit", peer, "blasplan", "Speed-up"
    return "\n\n".join([table(header, lines), summary(f"Speed-up over {peer}", groups)])


def products(options: Namespace) -> str:
    cases = [(*shape, t) for shape, lengths in GROUPED.items() for t in lengths]
    with side_stream():
        rows = [row for x in progress("ragged", cases) for row in _grouped(*x, options.seed)]
    return _report("G, N, K; T", "`_grouped_mm`", rows)


def _gate(z: Tensor) -> Tensor:
    gate, up = z.chunk(2, -1)
    return silu(gate) * up


def _agree(found: Tensor, expected: Tensor) -> None:
    """Within the roundings of torch's own intermediates."""
    if not (found - expected).float().norm() <= 2.0**-5 * expected.float().norm():
        raise AssertionError(f"wrong result of shape {tuple(found.shape)}")


def _gated(m: int, n: int, k: int) -> Iterator[Row]:
    x, w, name = _random(m, k), _random(2 * n, k), f"{m}, {n}, {k}"
    size, multiplies = x.nbytes + w.nbytes + 2 * m * n, 2 * m * n * k
    gated = partial(bp.matmul, x, T(w), activation="silu", gated=True)
    _agree(gated(), _gate(x.double() @ w.double().T))
    yield Row("gated", name, _limit(size, multiplies), *_timed(lambda: _gate(x @ w.T), gated))
    invariant = partial(bp.matmul, x, T(w), batch_invariant=True)
    _check(invariant(), x, w.T)
    limit = _limit(size + 2 * m * n, multiplies)
    yield Row("batch-invariant", name, limit, *_timed(lambda: x @ w.T, invariant))


def gates(options: Namespace) -> str:
    with side_stream():
        return _report("M, N, K", "torch", [row for shape in GATED for row in _gated(*shape)])


def _layer(g: int, top: int, width: int, inner: int, tokens: int, seed: int) -> Row:
    """From the tokens to each visit's weighted result. Routing, and the last sum, are left out."""
    t, name = tokens * top, f"{g}, {top}, {width}, {inner}; {tokens}"
    x, routing, dy = _random(tokens, width), _random(t, 1), _random(t, width)
    w13, w2 = _random(g, 2 * inner, width) / width**0.5, _random(g, width, inner) / inner**0.5
    ends, token = uneven_ends(g, t, seed), torch.randperm(t, device="cuda") // top
    leaves = x, w13, w2, routing

    def peer() -> Tensor:
        h = _gate(torch._grouped_mm(x.index_select(0, token), w13.mT, ends))
        return torch._grouped_mm(h, w2.mT, ends) * routing

    def ours() -> Any:
        h = bp.matmul(x, T(w13), offsets=ends, a_index=token, activation="silu", gated=True)
        return bp.matmul(h, T(w2), offsets=ends, alpha=routing)

    def trained(forward: Any) -> tuple[Tensor, ...]:
        return torch.autograd.grad(forward(), leaves, dy)

    _agree(ours(), peer())
    for leaf in leaves:
        leaf.requires_grad_()
    for pair in zip(trained(ours), trained(peer), strict=True):
        _agree(*pair)
    return Row("training", name, None, *_timed(partial(trained, peer), partial(trained, ours)))


def layers(options: Namespace) -> str:
    cases = [(*shape, tokens) for shape, counts in LAYERS.items() for tokens in counts]
    with side_stream():
        rows = [_layer(*x, options.seed) for x in progress("expert layers", cases)]
    return _report("Experts, visited, widths; tokens", "`_grouped_mm`", rows)
