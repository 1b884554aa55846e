"""What a plan is made of. Both engines run exactly the same steps.

A step is a call of cuBLASLt, one of our kernels, or a loop over other steps.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from ..core.views import Buffer, Slot
from .machine import Machine


class Step(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def views(self) -> Mapping[str, Buffer]:
        """Its arrays, by role."""

    def time(self, machine: Machine) -> float: ...
    def text(self) -> str:
        """Its line in `explain`."""


@dataclass
class Loop:
    """Run `body` again and again, moving each slot on by its number of bytes in between."""

    repeats: int
    advances: dict[Slot, int]
    body: list[Step]
    kind = "loop"

    @property
    def views(self) -> Mapping[str, Buffer]:
        return {}

    def time(self, machine: Machine) -> float:
        return self.repeats * time_of(self.body, machine)

    def text(self) -> str:
        return f"{self.repeats} times:"


def time_of(steps: Iterable[Step], machine: Machine) -> float:
    return sum([step.time(machine) for step in steps]) if machine.is_estimating else 0


def walk(steps: Iterable[Step], depth: int = 0) -> Iterator[tuple[int, int, Step]]:
    """Every step, those in loops too, with its depth in loops and its number there."""
    for number, step in enumerate(steps, 1):
        yield depth, number, step
        if isinstance(step, Loop):
            yield from walk(step.body, depth + 1)
