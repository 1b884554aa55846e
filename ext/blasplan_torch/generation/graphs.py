"""The graphs that a model keeps between calls of `generate`."""

import threading
import weakref
from collections.abc import Hashable
from typing import Any

_MOST_GRAPHS = 32


class Graphs:
    """A call takes a step out of here while it uses it, so no two threads ever share one."""

    def __init__(self) -> None:
        self._idle: dict[Hashable, Any] = {}  # the least recently used first
        self._fingerprint: list[Any] = []  # of the model that they were captured from
        self._lock = threading.Lock()
        self.is_pure = False  # a step of that model has been seen to leave it as it was
        self.failure: str | None = None  # why that model cannot be captured
        self.warned: str | None = None  # the latest failure, of whichever model
        self.reason: str | None = None  # why the latest call ran without a graph

    def __str__(self) -> str:
        sizes = [step.size for step in list(self._idle.values())]
        kept = f"graphs kept: {len(sizes)}, with {sum(sizes) / 2**20:.0f} MiB of cache"
        return kept + (f"; the latest call ran without, as {self.reason}" if self.reason else "")

    def follow(self, fingerprint: list[Any], storage: Any) -> None:
        """Drop the graphs if the model has changed, or as soon as this memory of its is freed."""
        with self._lock:
            if fingerprint != self._fingerprint:
                self._idle.clear()
                self._fingerprint, self.is_pure, self.failure = fingerprint, False, None
            idle = self._idle
            self._watch = weakref.ref(storage, lambda _: idle.clear())

    def take(self, key: Hashable) -> Any:
        with self._lock:
            return self._idle.pop(key, None)

    def give(self, key: Hashable, step: Any, fingerprint: list[Any], room: int) -> None:
        with self._lock:
            if fingerprint == self._fingerprint:
                self._idle[key] = step
        self.shrink(room)

    def shrink(self, room: int) -> None:
        """To so many bytes."""
        with self._lock:
            steps = list(self._idle.items())
            while len(steps) > _MOST_GRAPHS or sum([x.size for _, x in steps]) > max(room, 0):
                self._idle.pop(steps.pop(0)[0], None)
