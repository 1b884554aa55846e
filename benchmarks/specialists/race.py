"""Timing in which each library has its own process, so that a crash loses no other's figures.

The processes compile side by side. Then they take turns on the GPU, as `medians` asks them.
"""

import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import chain
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..timing import Clock, compile_ahead, graph_clock, medians, side_stream

OURS = "blasplan"
_ROUNDS = 7
_TURN = 20  # seconds, after which a replay is taken to hang


class Entrant(NamedTuple):
    function: str  # in `libraries`, as "module.name"
    kinds: tuple[str, ...]  # of the rows that it takes
    processes: int = 0  # among which its rows are dealt; by default there is one for each group

    def load(self) -> Callable[..., Any]:
        module, name = self.function.split(".")
        return getattr(import_module(f"{__package__}.libraries.{module}"), name)


class Row(Protocol):
    kind: str

    def calls(self, entrant: Entrant) -> Sequence[Callable[[], Tensor]]:
        """Enough of them that no weight is in the L2 cache when its turn comes again."""

    def check(self, found: Tensor) -> None:
        """Raise unless this is the result of the last of the calls."""


Prepare = Callable[[Any, Entrant], Clock]  # for a row, whose result it checks


def _checked_clock(row: Row, entrant: Entrant) -> Clock:
    """What is checked comes from a replay of the graph that will be timed."""
    *others, last = row.calls(entrant)
    results: list[Tensor] = []
    clock = graph_clock([*others, lambda: results.append(last())])
    results[-1].fill_(math.nan)
    clock()
    row.check(results[-1])
    return clock


def _serve(
    pipe: Connection, name: str, entrant: Entrant, rows: Sequence[Row], prepare: Prepare
) -> None:
    """Send None for each row that is ready, or else the reason. Then time the rows asked for.

    The processes share the GPU's memory. So idle memory goes back after a row, and on a None.
    """
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries log where the tables go
    if name == OURS:
        with suppress(Exception):  # it comes up again, at its row
            compile_ahead([row.calls(entrant)[0] for row in rows])
    clocks = {}
    with side_stream():
        for row in rows:
            try:
                clocks[row] = prepare(row, entrant)
                torch.cuda.empty_cache()
                pipe.send(None)
            except ModuleNotFoundError as error:
                pipe.send(f"{error.name} is not installed")
            except Exception as error:  # each library has its own ways to refuse
                print(f"{name}, {row}: {traceback.format_exc(-4)}", file=sys.stderr)
                pipe.send(f"{type(error).__name__}: {error}".splitlines()[0][:120])
        while True:
            row = pipe.recv()
            pipe.send(torch.cuda.empty_cache() if row is None else clocks[row]())


class _Worker:
    def __init__(self, name: str, entrant: Entrant, rows: Sequence[Row], prepare: Prepare) -> None:
        context = get_context("spawn")
        self.name, self.rows, self._end = name, rows, ""
        self.reasons: dict[Row, str | None] = {}  # for which rows have no time
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, name, entrant, rows, prepare))
        self.process.start()
        theirs.close()

    def _receive(self, seconds: float) -> Any:
        """Its next message, or why there will be no more."""
        if not self._end:
            with suppress(EOFError, OSError):
                if self._pipe.poll(max(seconds, 0)):
                    return self._pipe.recv()
                self._end = "it took too long"
            self._end = self._end or "its process crashed"
            self.process.kill()
        return self._end

    def wait(self, deadline: float) -> None:
        self.reasons = {row: self._receive(deadline - time.monotonic()) for row in self.rows}

    def ask(self, row: Row | None) -> Any:
        with suppress(OSError):
            self._pipe.send(row)
        return self._receive(_TURN)

    def clock(self, row: Row) -> float:
        if isinstance(answer := self.ask(row), str):
            self.reasons[row] = answer
            return math.nan
        return answer

    def has(self, row: Row) -> bool:
        return row in self.rows and not self.reasons[row]


class Results(NamedTuple):
    times: dict[Row, dict[str, float]]  # by row, and by library
    absences: dict[tuple[str, str], list[Row]]  # by library and reason

    def of(self, rows: Sequence[Row]) -> "Results":
        absences = {key: [x for x in each if x in rows] for key, each in self.absences.items()}
        return Results({x: self.times[x] for x in rows}, {k: x for k, x in absences.items() if x})


def _shares(entrant: Entrant, groups: Sequence[Sequence[Row]]) -> Iterable[Sequence[Row]]:
    shares = [[row for row in group if row.kind in entrant.kinds] for group in groups]
    if count := entrant.processes:
        shares = [list(chain(*shares))[start::count] for start in range(count)]
    return filter(None, shares)


def race(
    entrants: Mapping[str, Entrant],
    groups: Sequence[Sequence[Row]],
    patience: float,
    prepare: Prepare = _checked_clock,
) -> Results:
    """The processes have `patience` seconds to get ready."""
    workers, results, start = [], Results({row: {} for row in chain(*groups)}, {}), time.monotonic()
    try:
        for name, entrant in entrants.items():
            workers += [_Worker(name, entrant, rows, prepare) for rows in _shares(entrant, groups)]
        for worker in workers:
            worker.wait(start + patience)
        print(f"ready after {time.monotonic() - start:.0f} s", file=sys.stderr)
        for row, cells in results.times.items():
            ready = [x for x in workers if x.has(row)]
            times = medians({x.name: partial(x.clock, row) for x in ready}, _ROUNDS)
            cells.update({x.name: times[x.name] for x in ready if x.has(row)})
            for worker in ready:
                worker.ask(None)
    finally:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join()
    for worker in workers:
        for row, reason in worker.reasons.items():
            if reason:
                results.absences.setdefault((worker.name, reason), []).append(row)
    return results
