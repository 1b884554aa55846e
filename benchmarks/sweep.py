"""The cost model on trial: the default against `torch.matmul` on seeded random shapes."""

import json
import math
import random
from argparse import Namespace
from functools import partial

import blasplan as bp

from .peers import peer_clock
from .report import Outcome, summary
from .timing import graph_clock, medians, progress, side_stream
from .workloads import Workload, arguments, checked_plan

_FAMILIES = ("dense", "broadcast", "tiny", "long k", "odd", "epilogue")
_FLOOR = 10  # microseconds; under this a launch is all there is to measure


def _between(draw: random.Random, low: int, high: int, multiple: int = 1) -> int:
    return multiple * max(1, round(low * (high / low) ** draw.random() / multiple))


def _draw(draw: random.Random, family: str) -> Workload:
    size = partial(_between, draw)
    dtype = draw.choice(["bf16", "bf16", "f16", "f32", "f32", "f64"])
    left = right = (size(1, 256),)
    m, n, k = size(16, 4096, 8), size(32, 4096, 8), size(32, 4096, 8)
    if family == "broadcast":
        x, y = size(2, 128), size(2, 32)
        left, right = draw.choice(
            [((x, y), (x, 1)), ((x, y), (1, y)), ((x, 1), (1, y)), ((x,), ()), ((), (x,))]
        )
        m, n = draw.choice([(1, n), (m, 1), (size(2, 64), n), (size(16, 512, 8), size(32, 512, 8))])
    elif family == "tiny":
        dtype = draw.choice(["bf16", "f16", "f32", "f64", "c64"])
        left = right = (size(1 << 11, 1 << 20),)
        m, n, k = size(2, 32), draw.choice([1, size(2, 32), size(2, 32)]), size(2, 32)
    elif family == "long k":
        left = right = (size(1, 32),)
        m, n, k = size(8, 256, 8), size(8, 256, 8), size(2048, 131072, draw.choice([1, 8, 256]))
    elif family == "odd":
        dtype = draw.choice(["bf16", "bf16", "f16", "f32"])
        m, n, k = (size(24, 4096, multiple) for multiple in draw.sample([1, 1, 1, 2, 8, 8], 3))
    elif family == "epilogue":
        dtype = draw.choice(["bf16", "f16"])
    views = draw.choice(["", "", "T"]), draw.choice(["", "T"])
    a, b = ((k, m) if views[0] else (m, k)), ((n, k) if views[1] else (k, n))
    return Workload(family, (*left, *a), (*right, *b), dtype, views)


def shapes(count: int, seed: int) -> list[Workload]:
    """Products that an H100 could do in 2 to 300 microseconds, and that torch can expand."""
    draw = random.Random(seed)
    found: list[Workload] = []
    while len(found) < count:
        w = _draw(draw, _FAMILIES[len(found) % len(_FAMILIES)])
        expanded = math.prod(w.a[:-2]) * math.prod(w.b) + math.prod(w.b[:-2]) * math.prod(w.a)
        if 2 < w.limit() < 300 and (w.family != "broadcast" or expanded < 1 << 30):
            found.append(w)
    return found


def _measure(workload: Workload, candidates: int) -> dict[str, float]:
    """The times of torch and of each plan, by its explanation. The default is the first."""
    rotation = workload.rotation()
    x = rotation[0]
    clocks = {}
    for plan in bp.plan_candidates(x.a, x.b, count=candidates, **arguments(x)):
        checked_plan(x, plan)
        clocks[plan.explain()] = graph_clock([partial(plan, a, b, bias=v) for a, b, v in rotation])
    return medians(clocks | {"torch": peer_clock("torch", rotation)}, 3)


def run(options: Namespace) -> str:
    records = []
    for workload in progress("sweep", shapes(options.shapes, options.seed)):
        with side_stream():
            records.append((workload, _measure(workload, options.candidates)))
    (options.output / "sweep.json").write_text(json.dumps(records, indent=1))
    groups: dict[str, list[Outcome]] = {family: [] for family in (*_FAMILIES, "all")}
    for w, times in records:
        ours, theirs = next(iter(times.values())), times["torch"]
        if max(ours, theirs) > _FLOOR:
            for name in (w.family, "all"):
                groups[name].append(Outcome(f"{w} {w.dtype}", theirs / ours, ours / w.limit()))
    return (
        f"{summary('Speed-up over `torch.matmul`', groups)}\n\n"
        f"Of {len(records)} shapes, these {len(groups['all'])} take over {_FLOOR} us, and "
        f"{sum(x.speedup < 0.9 for x in groups['all'])} of them are under 0.9."
    )
