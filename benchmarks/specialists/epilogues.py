"""Epilogue functions and `linear_cross_entropy` beside their peers, in device time.

Calls are queued while the GPU spins, because graphs would keep all of a peer's gigabytes at once.
"""

import gc
import math
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import blasplan as bp
from blasplan.engines import engine_for

from ..timing import Clock, queue_clock, wall_clock
from . import loss, reductions
from .race import OURS, Entrant, race
from .tables import if_complete, text_of

_PRODUCTS = tuple(kind for kind in reductions.FAMILIES if kind != reductions.HUGE)
_ALL = *reductions.FAMILIES, *loss.KINDS
PEERS = {
    "compile": Entrant("torch.compiled", _ALL, 4),  # a loss's two rows meet in one process
    "jax": Entrant("jax.jitted", _PRODUCTS, 2),
    "flash-kmeans": Entrant("flash_kmeans.nearest", (_PRODUCTS[0], reductions.HUGE), 1),
    "Liger": Entrant("liger.loss", loss.KINDS, 1),
    "Liger, larger chunks": Entrant("liger.in_quarters", loss.KINDS, 1),
}
_OURS = Entrant("blasplan.fused", _ALL, 1)
_HEAD_START = 30_000_000  # clock cycles, in which the host can queue all the chunks of a loss
_TURN = 2000  # microseconds, for which short calls are repeated


def _peak(call: Callable[[], Any], is_ours: bool) -> float:
    """In MiB, with the gradients, and with the scratch that torch does not see."""
    torch.cuda.synchronize()
    bp.cache_clear()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    scratch = engine_for(0).scratch.reserved() if is_ours else 0
    return (torch.cuda.max_memory_allocated() - before + scratch) / 2**20


def _clock(call: Callable[[], Any], is_torch: bool, count: int) -> Clock:
    """JAX's stream is its own, so there the host waits once for all the calls."""
    if is_torch:
        return queue_clock([call] * count, _HEAD_START // count)
    return wall_clock(
        lambda: _results([call() for _ in range(count)][-1])[0].block_until_ready(), count
    )


def _results(found: Any) -> list[Any]:
    return [*found] if isinstance(found, tuple | list) else [] if found is None else [found]


def _prepare(row: Any, entrant: Entrant) -> Clock:
    (call,), is_ours = row.calls(entrant), entrant == _OURS
    if row.kind == loss.MEMORY:  # its twin has been checked
        call()
        peak = _peak(call, is_ours)
        return lambda: peak
    found = _results(call())
    is_torch = all(isinstance(x, Tensor) for x in found)
    if found:
        row.check(found if is_torch else [torch.from_dlpack(x) for x in found], not is_ours)
    clocks: list[Clock] = []

    def clock() -> float:
        """Its first turn finds out how many calls make one."""
        if not clocks:
            once = min(_clock(call, is_torch, 1)() for _ in range(2))
            clocks.append(_clock(call, is_torch, min(math.ceil(_TURN / once), 8)))
        return clocks[0]()

    return clock


def run(options: Namespace) -> str:
    entrants = {
        "Bare products": Entrant("torch.bare", (*_PRODUCTS, loss.TIME), 1),
        "eager": Entrant("torch.eager", (*_PRODUCTS, *loss.KINDS), 1),
        **{name: x for name, x in PEERS.items() if name not in options.without},
        OURS: _OURS,
    }
    results = race(entrants, [reductions.ROWS, *loss.ROWS.values()], options.patience, _prepare)
    torches, ligers = {"torch": ["eager", "compile"]}, {"Liger": list(PEERS)[-2:]}
    others = {name: [name] for name in ("jax", "flash-kmeans")}
    parts = [("Function; M, N, K", reductions.ROWS, torches | others)]
    parts += [("Tokens, width, classes", rows, torches | ligers) for rows in loss.ROWS.values()]
    texts = []
    for title, rows, rivals in parts:
        names = [name for name, x in entrants.items() if rows[0].kind in x.kinds]
        texts.append(text_of(title, names, results.of(rows), rivals))
    return if_complete("\n\n".join(texts), results)
