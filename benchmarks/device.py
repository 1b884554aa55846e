"""Device time for 23 products that stand for six families, beside five peers."""

import sys
from argparse import Namespace
from statistics import geometric_mean

from .chart import draw
from .peers import FUSED, peer_clock
from .report import table, verdict
from .timing import graph_clock, medians, progress, side_stream
from .workloads import Workload, checked_plan, with_blasplan

NT, TN = ("", "T"), ("T", "")
# Each product and its target: a speed-up over torch or the best peer, or a bound over the limit.
ROWS = [
    (Workload("dense", (96, 512, 64), (96, 512, 64), "bf16", NT), 0.97, "torch"),
    (Workload("dense", (64, 32, 2048), (64, 1408, 2048), "bf16", NT), 0.97, "torch"),
    (Workload("dense", (4, 2048, 2048), (4, 2048, 2048), "bf16"), 0.97, "torch"),
    (Workload("dense", (64, 256, 256), (64, 256, 256), "f32"), 0.97, "torch"),
    (Workload("broadcast", (128, 4, 1, 128), (128, 1, 4096, 128), "bf16", NT), 0.95, "best"),
    (
        Workload("broadcast", (16, 512, 12, 64), (16, 512, 12, 64), "bf16", ("H", "HT")),
        1.15,
        "best",
    ),
    (Workload("broadcast", (32, 16, 64, 512), (1, 16, 512, 512), "bf16"), 1.4, "best"),
    (Workload("broadcast", (64, 1, 64, 256), (1, 64, 256, 64), "f32"), 0.88, "best"),
    (Workload("broadcast", (4096, 4096), (192, 4096, 1), "f32"), 0.95, "best"),
    (Workload("tiny", (2**20, 3, 3), (2**20, 3, 3), "f32"), 1.3, "limit"),
    (Workload("tiny", (2**21, 4, 4), (2**21, 4, 1), "f32"), 1.15, "limit"),
    (Workload("tiny", (2**19, 8, 8), (2**19, 8, 8), "f64"), 1.15, "limit"),
    (Workload("tiny", (2**17, 16, 16), (2**17, 16, 16), "f32"), 1.3, "limit"),
    (Workload("tiny", (2**20, 3, 3), (2**20, 3, 3), "c64"), 1.3, "limit"),
    (Workload("long k", (16, 16384, 64), (16, 16384, 64), "f32", TN), 4, "best"),
    (Workload("long k", (8, 32768, 32), (8, 32768, 32), "f64", TN), 3.5, "best"),
    (Workload("long k", (4, 32768, 128), (4, 32768, 128), "bf16", TN), 1.3, "best"),
    (Workload("odd", (4, 1023, 1027), (4, 1027, 1025), "bf16"), 1.7, "best"),
    (Workload("odd", (2048, 768), (50257, 768), "bf16", NT), 3, "torch"),
    (Workload("odd", (384, 197, 197), (384, 197, 64), "f16"), 0.97, "torch"),
    (Workload("epilogue", (8, 512, 1024), (8, 1024, 4096), "bf16"), 1.25, "best"),
    (Workload("epilogue", (64, 128, 256), (64, 256, 512), "bf16"), 1.25, "best"),
    (Workload("epilogue", (32, 1024, 128), (32, 128, 1024), "bf16"), 1.8, "best"),
]


def _measure(workload: Workload, peers: list[str]) -> tuple[str, dict[str, float]]:
    rotation = workload.rotation()
    strategy = checked_plan(rotation[0]).strategy
    clocks = {"blasplan": graph_clock([with_blasplan(x) for x in rotation])}
    for name in peers:
        if name == FUSED and workload.family != "epilogue":
            continue
        try:
            clocks[name] = peer_clock(name, rotation)
        except Exception as error:  # each library has its own ways to refuse
            print(f"{name} sits out {workload}: {str(error)[:100]}", file=sys.stderr)
    return strategy, medians(clocks, 15)


def run(options: Namespace) -> str:
    lines, bars, by_hand = [], [], []
    for workload, target, against in progress("device", ROWS):
        with side_stream():
            strategy, times = _measure(workload, options.peers)
        ours, limit = times.pop("blasplan"), workload.limit()
        if FUSED in times:
            by_hand.append(f"{times.pop(FUSED):.1f}")
        best = min(times, key=times.__getitem__)
        ratios = {"torch": times["torch"] / ours, "best": times[best] / ours, "limit": ours / limit}
        outcome = f"{against} {verdict(ratios[against], target, at_most=against == 'limit')}"
        name = workload.family, str(workload), workload.dtype
        lines.append(
            (*name, strategy, limit, ours, times["torch"], f"{times[best]:.1f} {best}", outcome)
        )
        print(*lines[-1], file=sys.stderr)
        bars.append((" ".join(name[1:]), ratios["torch"], ratios["best"], ratios["limit"]))
    draw(options.output / "speedups.svg", [bar[:3] for bar in bars])
    torch, peer, limit = (geometric_mean(column) for column in list(zip(*bars, strict=True))[1:])
    header = (
        "Family",
        "a @ b",
        "Type",
        "Strategy",
        "Limit",
        "blasplan",
        "torch",
        "Best peer",
        "Target",
    )
    return (
        f"{table(header, lines)}\n\nGeometric means: against `torch.matmul` {verdict(torch, 3.5)}, "
        f"against the best peer {verdict(peer, 1.7)}, and {limit:.2f} times the limit."
        f"\n\nWith nvmath's own fused epilogue, the last rows take {', '.join(by_hand)} us."
    )
