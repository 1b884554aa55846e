"""Large batches of square matrices, with every side up to 64."""

import json
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import blasplan as bp

from . import einsum
from .peers import peer_clock
from .report import Outcome, summary, table
from .timing import graph_clock, medians, progress, side_stream
from .workloads import TYPES, Workload, checked_plan

_BYTES = 100e6  # in each operand
_NAMED = (24, "f32"), (33, "f32"), (33, "f64"), (50, "f64"), (16, "c64"), (49, "bf16")


def _squares(side: int, dtype: str) -> Workload:
    shape = int(_BYTES / side**2 / TYPES[dtype][0].itemsize), side, side
    return Workload("middling", shape, shape, dtype)


def beside_peers(options: Namespace) -> str:
    rows = []
    for side, dtype in _NAMED:
        workload = _squares(side, dtype)
        case = einsum.Case("", "bij,bjk->bik", dict.fromkeys("ijk", side), dtype)
        case.extents["b"] = workload.a[0]
        times = einsum.measure(case, einsum.PEERS)
        found = [times.get(name, "") for name in ("blasplan", *einsum.PEERS)]
        rows.append((f"{side} {dtype}", workload.limit(), *found))
    return table(("Side and type", "Limit", "blasplan", *einsum.PEERS), rows)


def _compile(workload: Workload) -> None:
    spec = bp.Spec(workload.a, TYPES[workload.dtype][0], device="cuda")
    bp.plan_matmul(spec, spec)


def _measure(workload: Workload) -> Outcome:
    rotation = workload.rotation()
    plan = checked_plan(rotation[0])
    ours = graph_clock([partial(plan, x.a, x.b) for x in rotation])
    times = medians({"blasplan": ours, "torch": peer_clock("torch", rotation)}, 3)
    name = f"{workload.a[-1]} {workload.dtype}"
    return Outcome(name, times["torch"] / times["blasplan"], times["blasplan"] / workload.limit())


def every_side(options: Namespace) -> str:
    workloads = [_squares(side, x) for x in ("bf16", "f32", "f64", "c64") for side in range(2, 65)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(_compile, workloads))
    groups: dict[str, list[Outcome]] = {}
    for workload in progress("middling", workloads):
        with side_stream():  # for each, or the dead graphs' pools would pile up to 50 GB
            groups.setdefault(workload.dtype, []).append(_measure(workload))
    (options.output / "middling.json").write_text(json.dumps(groups, indent=1))
    far = [f"{x.name} ({x.distance:.2f})" for g in groups.values() for x in g if x.distance > 1.4]
    return (
        f"{summary('Speed-up over `torch.matmul`', groups)}\n\n"
        f"Over 1.4 times the limit: {', '.join(far) or 'none'}."
    )
