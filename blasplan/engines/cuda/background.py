"""Compiling kernels on other threads. Those run only NVRTC, which releases the GIL. They load
nothing and have no context, so they cannot disturb a capture."""

import os
import warnings
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from ...kernels.common.source import Source
from ..interface import Progress
from .compiler import binary_of, stored_binary

THREAD_NAME = "blasplan compiler"
_MOST_THREADS = 32  # each takes a few hundred megabytes

Job = Future[bytes]


def compile_all(
    sources: Iterable[Source], capability: tuple[int, int], progress: Progress
) -> Generator[tuple[Source, Job], None, None]:
    """On every core. The first are being compiled while `sources` works out the rest."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    pool = ThreadPoolExecutor(min(cores or 1, _MOST_THREADS), THREAD_NAME)
    try:
        yield from progress([(x, pool.submit(binary_of, x, capability)) for x in sources])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Background:
    """Compiles one kernel at a time and has no queue, so the interpreter's exit waits for one at
    most. A daemon thread would be left inside NVRTC while that is torn down."""

    def __init__(self, capability: tuple[int, int]) -> None:
        self._capability = capability
        self._jobs: dict[Source, Job | None] = {}  # None until it is started
        self._latest: Job | None = None
        self._failed: set[Source] = set()

    def poll(self, source: Source) -> bytes | None:
        """Its binary, if that takes no waiting. Asking is what gets it compiled."""
        if source in self._failed:
            return None
        if source not in self._jobs and (binary := stored_binary(source, self._capability)):
            return binary
        if (job := self._jobs.setdefault(source, None)) is None:
            self._start(source)
        elif job.done() and (error := job.exception()):
            self._failed.add(source)
            message = f"the {source.name} kernel failed to compile, so a slower one runs: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        elif job.done():
            return self.wait(source)
        return None

    def _start(self, source: Source) -> None:
        if self._latest is None or self._latest.done():
            pool = ThreadPoolExecutor(1, THREAD_NAME)
            with suppress(RuntimeError):  # there are no new threads while the interpreter exits
                self._jobs[source] = self._latest = pool.submit(binary_of, source, self._capability)
            pool.shutdown(wait=False)

    def wait(self, source: Source) -> bytes:
        job = self._jobs.pop(source, None)
        return job.result() if job else binary_of(source, self._capability)
