"""The two clocks: device time from graph replays, and wall time from back-to-back calls."""

import contextlib
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
Work = Callable[[], object]
Clock = Callable[[], float]  # runs some work once more, and gives its microseconds

CAPTURE_MODE = "thread_local"  # a thread of JAX's now and then ruins a global one
_HEAD_START = 1_000_000  # clock cycles for which the GPU spins while the host queues a call


def progress(title: str, items: Collection[T]) -> Iterator[T]:
    shown = -float("inf")
    for number, item in enumerate(items, 1):
        if time.monotonic() - shown > 2:
            shown = time.monotonic()
            print(f"{title}: {number} of {len(items)}", file=sys.stderr, flush=True)
        yield item


def _each(calls: Sequence[Work]) -> None:
    for call in calls:
        call()


def compile_ahead(calls: Iterable[Work]) -> None:
    """Make each call once, from many threads, so that their kernels are compiled side by side."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(_each, [[call] for call in calls]))
    torch.cuda.synchronize()


def _between_events(work: Work) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def graph_clock(calls: Sequence[Work]) -> Clock:
    """Device time for one of `calls`, from a graph of them all."""
    graph = torch.cuda.CUDAGraph()
    calls[0]()
    graph.capture_begin(capture_error_mode=CAPTURE_MODE)
    _each(calls)
    graph.capture_end()

    def clock() -> float:
        graph.replay()  # keeps the GPU busy while the host launches the timed replay
        return _between_events(graph.replay) / len(calls)

    return clock


def queue_clock(calls: Sequence[Work], head_start: int = _HEAD_START) -> Clock:
    """The same for calls that cannot be captured: they are queued while the GPU spins."""

    def clock() -> float:
        torch.cuda._sleep(head_start * len(calls))
        return _between_events(lambda: _each(calls)) / len(calls)

    return clock


def wall_clock(loop: Work, calls: int) -> Clock:
    """Wall time for one of the `calls` that `loop` makes, with one synchronise after them all."""

    def clock() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        loop()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / calls

    return clock


def _wait_for_kernels() -> None:
    """Those that blasplan compiles in the background, or a short warm-up would not warm it up."""
    for thread in threading.enumerate():
        if thread.name.startswith("blasplan compiler"):
            thread.join()


def medians(clocks: Mapping[str, Clock], rounds: int) -> dict[str, float]:
    """Take turns in shuffled order, so that drifting clocks favour nobody. One round warms up."""
    times: dict[str, list[float]] = {name: [] for name in clocks}
    order, shuffler = list(clocks), random.Random(0)
    for _ in range(rounds + 1):
        shuffler.shuffle(order)
        for name in order:
            times[name].append(clocks[name]())
            _wait_for_kernels()
    return {name: statistics.median(each[1:]) for name, each in times.items()}


@contextlib.contextmanager
def side_stream() -> Iterator[None]:
    """The default stream cannot be captured."""
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
