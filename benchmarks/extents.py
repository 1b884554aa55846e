"""`einsum` at extents not seen before: its first call, and a sweep whose bond dimensions change."""

import itertools
import random
import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

import blasplan as bp

from .einsum import Case, check
from .report import table
from .timing import progress, wall_clock

Einsum = Callable[..., Tensor]
Ranges = Mapping[str, int | tuple[int, int]]  # by the labels that share an extent

LIBRARIES: dict[str, Einsum] = {"torch": torch.einsum, "blasplan": bp.einsum}
_WARMING, _COUNT = 5, 30
_STALL = 100_000  # microseconds
_BOND = 20, 300
_HAMILTONIAN = "awb,astc,wsux,xtvy,cyd->buvd"  # on two sites of a matrix product state
_SITES, _ITERATIONS = 40, 10
KINDS: list[tuple[str, str, Ranges]] = [
    ("ij,jk->ik", "f32", dict.fromkeys("ijk", (20, 600))),
    ("bshd,bthd->bhst", "bf16", {"b": (2, 8), "s": (30, 500), "t": (30, 500), "h": 8, "d": 64}),
    ("abk,kcd->acbd", "f64", dict.fromkeys("ac", (8, 60)) | dict.fromkeys("bdk", (4, 30))),
    ("ab,asc,bsd->cd", "f64", dict.fromkeys("abcd", _BOND) | {"s": 2}),
    ("eki,ekl,elj->eij", "f64", {"e": (100, 20_000), "kl": 6, "ij": 12}),
    ("awb,asc,wstv,btd->cvd", "f64", {"ab": _BOND, "cd": _BOND, "wv": 5, "st": 2}),
    (_HAMILTONIAN, "f64", {"ab": _BOND, "cd": _BOND, "wxy": 5, "stuv": 2}),
    ("pi,qj,pqrs,rk,sl->ijkl", "f64", {"pqrs": (10, 40), "ij": (4, 30), "kl": (4, 30)}),
    ("ab,bc,cd,de,ef->af", "f32", dict.fromkeys("abcdef", (20, 500))),
]


def new_cases(subscripts: str, dtype: str, ranges: Ranges, draw: random.Random) -> Iterator[Case]:
    seen = set()
    while True:
        drawn = tuple(n if isinstance(n, int) else draw.randint(*n) for n in ranges.values())
        if drawn not in seen:
            seen.add(drawn)
            extents = {x: n for labels, n in zip(ranges, drawn, strict=True) for x in labels}
            yield Case("", subscripts, extents, dtype)


def _fill_allocator() -> None:
    """So that whoever goes first does not wait for the driver to map memory."""
    sizes = [1 << 30, *[1 << 19] * 64]
    [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]


def _time_once(cases: list[Case]) -> dict[str, list[float]]:
    """The libraries take turns to go first, as the first pays for loading a kernel they share."""
    times: dict[str, list[float]] = {name: [] for name in LIBRARIES}
    for turn, case in enumerate(cases):
        operands = case.operands()
        for name in sorted(LIBRARIES, reverse=turn % 2 == 1):
            times[name].append(
                wall_clock(partial(LIBRARIES[name], case.subscripts, *operands), 1)()
            )
    return times


def _check(cases: list[Case]) -> None:
    for case in cases:
        operands = case.operands()
        check(case, operands, bp.einsum(case.subscripts, *operands))


def _figures(times: list[float]) -> tuple[float, float, float, int]:
    usual = [time for time in times if time < _STALL]
    return statistics.median(usual), statistics.mean(usual), max(usual), len(times) - len(usual)


def first_calls(options: Namespace) -> str:
    """A call that waits for a compiler counts as a stall, and in no other figure."""
    draw, rows = random.Random(options.seed), []
    _fill_allocator()
    for kind in progress("new extents", KINDS):
        cases = list(itertools.islice(new_cases(*kind, draw), _WARMING + _COUNT))
        theirs, ours = (_figures(times[_WARMING:]) for times in _time_once(cases).values())
        _check(cases[::4])
        ratios = ours[0] / theirs[0], ours[1] / theirs[1]
        rows.append((f"`{kind[0]}` {kind[1]}", *theirs, *ours, *ratios))
    header = (
        f"First call at each of {_COUNT} shapes, in wall time",
        *("torch: median", "Arithmetic mean", "Maximum", "Stalls"),
        *("blasplan: median", "Arithmetic mean", "Maximum", "Stalls"),
        *("Times torch's: median", "Arithmetic mean"),
    )
    return table(header, rows)


def _sites(most: int, draw: random.Random) -> list[Case]:
    """Truncation leaves each bond somewhat under its bound, and no two alike."""
    bonds = draw.sample(range(most // 2, most + 1), _SITES + 1)
    fixed = dict.fromkeys("wxy", 5) | dict.fromkeys("stuv", 2)
    return [
        Case("", _HAMILTONIAN, {"a": left, "b": left, "c": right, "d": right} | fixed, "f64")
        for left, right in itertools.pairwise(bonds)
    ]


def _in_order(subscripts: str, *operands: Tensor) -> Tensor:
    """Left to right, which is the usual order here, and spares torch its search on every call."""
    with torch.backends.opt_einsum.flags(enabled=False):
        return torch.einsum(subscripts, *operands)


def _sweep(einsum: Einsum, sites: list[list[Tensor]]) -> None:
    """An eigensolver applies each site's Hamiltonian several times."""
    for left, state, *others in sites:
        for _ in range(_ITERATIONS):
            state = einsum(_HAMILTONIAN, left, state, *others)


def dmrg(options: Namespace, sweeps: int = 3) -> str:
    """The median of some sweeps, each with bond dimensions of its own, after one that warms up."""
    draw, rows = random.Random(options.seed), []
    libraries = {**LIBRARIES, "torch in order": _in_order}
    _fill_allocator()
    for most in progress("DMRG", (128, 256, 512)):
        times: dict[str, list[float]] = {}
        for turn in range(1 + sweeps):
            cases = _sites(most, draw)
            sites = [[x / x.norm() for x in case.operands()] for case in cases]
            for shapes in "new", "known":
                for name in sorted(libraries, reverse=turn % 2 == 1):
                    time = wall_clock(partial(_sweep, libraries[name], sites), 1000)()
                    times.setdefault(f"{name}, {shapes}", []).append(time)
            _check(cases[:2])
        ms = {name: statistics.median(each[1:]) for name, each in sorted(times.items())}
        gains = [ms[f"{name}, new"] / ms["blasplan, new"] for name in ("torch", "torch in order")]
        rows.append((f"{most // 2} to {most}", *ms.values(), *gains))
    title = f"{_SITES} sites, {_ITERATIONS} calls for each, in ms: bond dimensions"
    return table((title, *ms, "Speed-up when new", "Over torch in order"), rows)
