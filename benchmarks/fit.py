"""The cost model's constants for the GPU at hand, from timed candidates for random products."""

import copy
import itertools
import random
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import resources
from typing import Any

import numpy as np
import torch

import blasplan as bp
from blasplan.engines import engine_for

from . import einsum, fitting, sweep
from .formats import FORMATS, random_weights
from .ragged import uneven_ends
from .report import table
from .timing import graph_clock, medians, progress, side_stream
from .workloads import ROTATED_BYTES, arguments

Rotation = list[tuple[tuple[Any, ...], dict[str, Any]]]  # operands, and the other arguments
_CANDIDATES = 4  # plans for each product
_AT_ONCE = 8  # products whose kernels are compiled side by side


def _packed(draw: random.Random) -> Rotation:
    m, n, k = int(2 ** draw.uniform(0, 10)), 256 * draw.randint(4, 64), 256 * draw.randint(4, 32)
    format = FORMATS[draw.choice(["Q4_0", "Q4_0", "Q4_K", "Q8_0", "FP8_ROW"])]
    x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
    copies = range(min(16, 2 + int(ROTATED_BYTES / (n * k))))
    return [((x, bp.transpose(random_weights(format, n, k))), {}) for _ in copies]


def _ragged(draw: random.Random) -> Rotation:
    groups, rows = draw.choice([8, 32, 128]), int(2 ** draw.uniform(6, 14))
    n, k, dtype = 128 * draw.randint(2, 12), 128 * draw.randint(2, 12), torch.bfloat16
    shapes = draw.choice([((rows, k), (groups, k, n)), ((k, rows), (rows, n))])
    ends = {"offsets": uneven_ends(groups, rows, draw.randrange(1000))}
    return [(tuple(torch.randn(x, device="cuda", dtype=dtype) for x in shapes), ends) for _ in "ab"]


def _products(options: Namespace) -> Iterator[Rotation]:
    draw = random.Random(options.seed)
    for number, workload in enumerate(sweep.shapes(options.shapes, options.seed)):
        yield [((x.a, x.b), arguments(x)) for x in workload.rotation()]
        if number % 3:
            yield (_packed if number % 3 == 1 else _ragged)(draw)


def _sample(plan: Any, rotation: Rotation, schedule: Any) -> fitting.Sample:
    arrays = [(x, {k: v for k, v in more.items() if k != "activation"}) for x, more in rotation]
    clock = graph_clock([partial(plan, *operands, **more) for operands, more in arrays])
    return schedule.steps, medians({"": clock}, 3)[""]


def _samples(options: Namespace) -> Iterator[fitting.Sample]:
    def candidates(rotation: Rotation) -> list[bp.Plan]:
        operands, more = rotation[0]
        return bp.plan_candidates(*operands, count=_CANDIDATES, **more)

    products = _products(options)
    with ThreadPoolExecutor() as pool:
        while some := list(itertools.islice(products, _AT_ONCE)):
            for rotation, plans in zip(some, list(pool.map(candidates, some)), strict=True):
                yield from (_sample(plan, rotation, plan._compiled.schedule) for plan in plans)
    cases = list(itertools.islice(einsum.random_cases(options.seed), options.shapes // 6))
    for case in progress("contractions", cases):
        rotation = [(tuple(operands), {}) for operands in case.rotation()]
        plan = bp.plan_einsum(case.subscripts, *rotation[0][0])
        yield _sample(plan, rotation, plan._routines[0].schedule)


def run(options: Namespace) -> str:
    """It fits to two thirds of the plans, and judges by the rest. It writes `rates.toml`."""
    with side_stream():
        samples = list(_samples(options))
    machine, unseen = engine_for(0).machine, samples[::3]
    before, shipped = fitting.errors(unseen, machine), copy.deepcopy(machine.rates)
    fitting.fit([x for number, x in enumerate(samples) if number % 3], machine)
    after = fitting.errors(unseen, machine)
    text = (resources.files("blasplan.steps") / "rates/h100.toml").read_text("utf-8")
    (options.output / "rates.toml").write_text(fitting.with_rates(text, machine.rates))
    machine.rates.update(shipped)
    rows = [
        (name, *np.exp(np.quantile(abs(found), [0.5, 0.9, 1])))
        for name, found in (("shipped", before), ("fitted", after))
    ]
    title = f"Factor by which {len(unseen)} estimates are out"
    return table((title, "Median", "Nine in ten", "Worst"), rows)
