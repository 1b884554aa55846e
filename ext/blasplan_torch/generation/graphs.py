"""The graphs that a model keeps between calls of `generate`."""

import contextlib
import math
import threading
import warnings
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch

_MOST_GRAPHS = 32


class UnsuitedError(Exception):
    """Its message says why a graph cannot serve."""


class Graphs:
    """A call takes a step out of here while it uses it, so no two threads ever share one."""

    def __init__(self) -> None:
        self._idle: dict[Hashable, Any] = {}  # the least recently used first
        self._fingerprint: list[Any] = []  # of the model that they were captured from
        self._lock = threading.Lock()
        self.is_pure = False  # a step of that model has been seen to leave it as it was
        self._failure: str | None = None  # why that model cannot be captured
        self._warned: str | None = None  # the latest failure, of whichever model
        self.reason: str | None = None  # why the latest call ran without a graph

    def __str__(self) -> str:
        sizes = [step.size for step in list(self._idle.values())]
        kept = f"graphs kept: {len(sizes)}, with {sum(sizes) / 2**20:.0f} MiB of cache"
        return kept + (f"; the latest call ran without, as {self.reason}" if self.reason else "")

    def follow(self, state: Any) -> None:
        """Drop the graphs if the model has changed, or as soon as its memory is freed. It raises
        if that model can have none."""
        if state.obstacle:
            raise UnsuitedError(state.obstacle)
        with self._lock:
            if state.fingerprint != self._fingerprint:
                self._idle.clear()
                self._fingerprint, self.is_pure, self._failure = state.fingerprint, False, None
            idle = self._idle
            self._watch = weakref.ref(state.storages[0], lambda _: idle.clear())
        if self._failure:
            raise UnsuitedError(self._failure)

    @contextlib.contextmanager
    def remembering_failure(self, model: Any) -> Iterator[None]:
        """Of a capture, until the model changes. Any error becomes an `UnsuitedError`."""
        try:
            yield
        except torch.OutOfMemoryError:
            self.shrink(0)
            raise UnsuitedError("there was no memory for a graph and its cache") from None
        except Exception as error:
            reason = str(error).partition("\n")[0]
            if not isinstance(error, UnsuitedError):
                reason = f"its step cannot be captured ({reason})"
            if reason != self._warned:
                name = type(model).__name__
                warnings.warn(f"{name} generates without a CUDA graph, as {reason}", stacklevel=3)
            self._failure = self._warned = reason
            raise UnsuitedError(reason) from None

    def take(self, key: Hashable) -> Any:
        with self._lock:
            return self._idle.pop(key, None)

    def give(
        self, key: Hashable, step: Any, fingerprint: list[Any], room: float = math.inf
    ) -> None:
        with self._lock:
            if fingerprint == self._fingerprint:
                self._idle[key] = step
        self.shrink(room)

    def shrink(self, room: float) -> None:
        """To so many bytes."""
        with self._lock:
            steps = list(self._idle.items())
            while len(steps) > _MOST_GRAPHS or sum([x.size for _, x in steps]) > max(room, 0):
                self._idle.pop(steps.pop(0)[0], None)
