"""`einsum` beside torch's, CuPy's and JAX's: on contractions from science, and on random ones."""

import math
import os
import random
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import cupy
import torch
from torch import Tensor

import blasplan as bp

from .peers import as_cupy
from .report import Outcome, summary, table
from .timing import Clock, graph_clock, medians, progress, queue_clock, side_stream, wall_clock
from .workloads import BANDWIDTH, ROTATED_BYTES, TYPES

Rotation = list[list[Tensor]]
DRAWN = 24  # random contractions


class Case(NamedTuple):
    name: str
    subscripts: str
    extents: dict[str, int]
    dtype: str

    def __str__(self) -> str:
        extents = " ".join(f"{label}={n}" for label, n in self.extents.items())
        return f"`{self.subscripts}` {extents} {self.dtype}"

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of the operands, and last of the result."""
        terms = self.subscripts.replace("->", ",").split(",")
        return [tuple(self.extents[label] for label in term) for term in terms]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes)) * TYPES[self.dtype][0].itemsize

    def operands(self) -> list[Tensor]:
        make = partial(torch.empty, dtype=TYPES[self.dtype][0], device="cuda")
        return [make(shape).uniform_(-1, 1) for shape in self.shapes[:-1]]

    def rotation(self) -> Rotation:
        """Sets of operands that push each other out of the cache, and at least six calls' worth."""
        sets = [self.operands() for _ in range(min(16, 1 + int(ROTATED_BYTES / self.size)))]
        return sets * math.ceil(6 / len(sets))


def _case(name: str, subscripts: str, dtype: str, **extents: int) -> Case:
    return Case(name, subscripts, extents, dtype)


CASES = [
    _case("attention's scores", "bshd,bthd->bhst", "bf16", b=16, s=512, t=512, h=12, d=64),
    _case("a matrix for each head", "bshd,hde->bshe", "bf16", b=32, s=512, h=16, d=128, e=128),
    _case("element stiffness", "eki,ekl,elj->eij", "f64", e=200_000, k=6, l=6, i=12, j=12),
    _case("a gate on a qubit", "ij,ajb->aib", "c64", i=2, j=2, a=4096, b=4096),
    _case("a diagonal factor", "fij,fj,fkj->fik", "f32", f=500_000, i=8, j=8, k=8),
    _case("a Kalman prediction", "ij,fjk,lk->fil", "f32", f=1_000_000, i=6, j=6, k=6, l=6),
    _case("attention's values", "bhst,bthd->bshd", "bf16", b=16, s=512, t=512, h=12, d=64),
    _case("a tensor network", "ab,asc,bsd->cd", "f64", a=512, b=512, c=512, d=512, s=4),
    _case("quadrature", "eqia,eq,eqja->eij", "f64", e=100_000, q=8, i=8, j=8, a=3),
    _case("a rotation of points", "fij,fpj->fpi", "f32", f=2048, p=4096, i=3, j=3),
]
_EXTENTS = 2, 3, 4, 6, 8, 12, 16, 24, 32, 50, 64, 100, 128, 256, 500, 1024, 4096, 20_000, 100_000


def random_cases(seed: int) -> Iterator[Case]:
    """Two operands, of 16 to 200 MB with the result. Half have their axes in any order at all."""
    draw = random.Random(seed)
    while True:
        batch, rows, columns, terms = (
            labels[: draw.choice(counts)]
            for labels, counts in (
                ("bc", (0, 1, 1, 2)),
                ("ip", (0, 1, 1, 1, 2)),
                ("jq", (0, 1, 1, 1, 2)),
                ("kl", (0, 1, 1, 1, 1, 2, 2)),
            )
        )
        is_tidy, written = draw.random() < 0.5, []
        for sides in (rows, terms), (terms, columns), (rows, columns):
            tidy = batch + "".join(draw.sample(sides, 2))
            written.append(tidy if is_tidy else "".join(draw.sample(tidy, len(tidy))))
        extents = {label: draw.choice(_EXTENTS) for label in batch + rows + columns + terms}
        dtype = draw.choice(["f32", "f32", "f64", "f64", "bf16", "c64"])
        case = Case("", "{},{}->{}".format(*written), extents, dtype)
        arithmetic = 2 * math.prod(extents.values()) / TYPES[dtype][1]
        if all(written[:2]) and 16e6 < case.size < 200e6 and arithmetic < 1000:
            yield case


def check(case: Case, operands: list[Tensor], found: Tensor, term: float = 2.0**-20) -> None:
    """Every element against float64, allowing one rounding for each operand."""
    wide = [x.to(torch.complex128 if x.is_complex() else torch.float64) for x in operands]
    error = (found - torch.einsum(case.subscripts, *wide)).abs()
    sizes = torch.einsum(case.subscripts, *map(torch.abs, wide))
    term = 2.0**-49 if case.dtype == "f64" else term
    if not (error <= (term + len(operands) * torch.finfo(found.dtype).eps) * sizes).all():
        raise ArithmeticError(f"a wrong result for {case}")


def _ours(case: Case, rotation: Rotation) -> Clock:
    out = bp.einsum(case.subscripts, *rotation[0]).fill_(math.nan)
    check(case, rotation[0], bp.einsum(case.subscripts, *rotation[0], out=out))
    return graph_clock([partial(bp.einsum, case.subscripts, *x) for x in rotation])


def _torch(case: Case, rotation: Rotation) -> Clock:
    """Its result may have any strides, where ours must be C-contiguous."""
    return graph_clock([partial(torch.einsum, case.subscripts, *x) for x in rotation])


def _contiguous(case: Case, rotation: Rotation) -> Clock:
    calls = [lambda x=x: torch.einsum(case.subscripts, *x).contiguous() for x in rotation]
    return graph_clock(calls)


def _cupy(case: Case, rotation: Rotation) -> Clock:
    stream = cupy.cuda.Stream.from_external(torch.cuda.current_stream())

    def call(operands: list[Any]) -> None:
        with stream:
            cupy.einsum(case.subscripts, *operands, optimize=True)

    calls = [partial(call, [as_cupy(x) for x in operands]) for operands in rotation]
    calls[0]()
    return queue_clock(calls[:3])


@cache
def _jitted(subscripts: str) -> Any:
    """One program for several sets of operands, so that its start counts for little."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_enable_x64", True)
    einsum = partial(jax.numpy.einsum, subscripts, precision="highest")
    return jax, jax.jit(lambda rotation: [einsum(*operands) for operands in rotation])


def _jax(case: Case, rotation: Rotation, repeats: int = 10) -> Clock:
    """Wall time, as XLA has a stream of its own."""
    jax, function = _jitted(case.subscripts)
    torch.cuda.synchronize()
    arrays = [[jax.dlpack.from_dlpack(x) for x in operands] for operands in rotation[:2]]

    def loop() -> None:
        for _ in range(repeats):
            results = function(arrays)
        jax.block_until_ready(results)

    loop()
    return wall_clock(loop, repeats * len(arrays))


Peers = dict[str, Callable[[Case, Rotation], Clock]]
PEERS: Peers = {"torch": _torch, "CuPy": _cupy, "jax.jit": _jax}


def measure(case: Case, peers: Peers) -> dict[str, float]:
    with side_stream():
        rotation = case.rotation()
        clocks = {"blasplan": _ours(case, rotation)}
        for name, make in peers.items():
            try:
                clocks[name] = make(case, rotation)
            except Exception as error:  # each library has its own ways to refuse
                print(f"{name} sits out {case}: {str(error)[:100]}", file=sys.stderr)
        times = medians(clocks, 5)
    cupy.get_default_memory_pool().free_all_blocks()
    return times


def _report(cases: list[Case], peers: Peers) -> str:
    rows, groups = [], {name: list[Outcome]() for name in peers}
    for case in progress("einsum", cases):
        times, limit = measure(case, peers), case.size / BANDWIDTH
        ours, name = times.pop("blasplan"), f"{case.name} {case}".strip()
        rows.append((name, limit, ours, *[times.get(x, "") for x in peers], times["torch"] / ours))
        for peer, time in times.items():
            groups[peer].append(Outcome(case.name or str(case), time / ours, ours / limit))
    header = "Contraction", "Memory limit", "blasplan", *peers, "Over torch"
    return f"{table(header, rows)}\n\n{summary('Speed-up over', groups)}"


def named(options: Namespace) -> str:
    return _report(CASES, PEERS)


def drawn(options: Namespace) -> str:
    cases = random_cases(options.seed)
    peers: Peers = {"torch": _torch, "torch, contiguous": _contiguous}
    return _report([next(cases) for _ in range(DRAWN)], peers)


def interleaved(options: Namespace) -> str:
    """A linear layer over features that each have a few components, as in equivariant networks."""
    cases = [_case("", "zui,uw->zwi", "f32", z=100_000, u=128, w=128, i=i) for i in range(3, 10)]
    return _report(cases, {"torch, contiguous": _contiguous, "torch": _torch})


def per_call(options: Namespace, calls: int = 300) -> str:
    """Wall time for arrays so small that only the host counts."""

    def clock(function: Callable[..., Any], subscripts: str, operands: list[Any]) -> Clock:
        def loop() -> None:
            for _ in range(calls):
                function(subscripts, *operands)

        return wall_clock(loop, calls)

    rows = []
    for subscripts in "ij,jk->ik", "bshd,bthd->bhst", "fij,fj,fkj->fik", "eki,ekl,elj->eij":
        extents = dict.fromkeys(filter(str.isalpha, subscripts), 8)
        tensors = Case("", subscripts, extents, "f32").operands()
        clocks = {
            "blasplan": clock(bp.einsum, subscripts, tensors),
            "torch": clock(torch.einsum, subscripts, tensors),
        }
        times = medians(clocks, 3)
        rows.append((f"`{subscripts}`", times["blasplan"], times["torch"]))
    return table(("A small call", "blasplan", "torch"), rows)
