"""The step that is one of our kernels, and the terms in which such steps are described."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from ...core.views import K, M, Shape, View, Views, ceil_div, with_entry
from ...problem.roles import NULL
from ...steps.epilogue import UP, Epilogue
from ...steps.machine import Machine
from ...steps.reductions import span_of
from ..host.memory import Memory
from .launch import Launch

# The K past which a float32 sum is promoted: in a tile's accumulator, and where that costs less.
LONG_K, LONG_SUM = 1 << 14, 1 << 10
LONGEST_GROUP = 3  # against the mean
_SECTOR = 32  # bytes; memory moves no less at a time


@dataclass
class Kernel(ABC):
    """Its extents and strides may be symbols, which `launch` may only compute with and compare,
    or else turn into an `int`. So all lengths that take the same branches share a kernel."""

    kind: ClassVar[str]
    shape: Shape
    views: Views

    @abstractmethod
    def launch(self) -> Launch:
        """How a GPU runs it."""

    @abstractmethod
    def run(self, memory: Memory) -> None:
        """The same in NumPy."""

    @abstractmethod
    def text(self) -> str: ...

    def time(self, machine: Machine) -> float:
        """Of a sweep, unless a kernel is bound by more than its traffic."""
        x, out = self.views.get("x"), self.views.get("out")
        crosses = x and out and 1 in out.strides and x.strides[out.strides.index(1)] not in (0, 1)
        factor = "transposed_traffic" if crosses else "traffic"
        return memory_time(traffic(self.shape, self.views), machine, factor)


@dataclass
class Fused(Kernel):
    """One that ends in an epilogue."""

    epilogue: Epilogue

    @property
    def unreduced(self) -> Views:
        """The views that no reduction names."""
        named = [role for x in self.epilogue.reductions for role in x.roles]
        return {r: x for r, x in self.views.items() if r not in named} if named else self.views

    def reduced_traffic(self, shape: Shape) -> int:
        """The bytes of the others."""
        total = 0
        for x in self.epilogue.reductions:
            for view in [self.views[role] for role in x.roles]:
                extents = view.extents(with_entry(shape, K, x.width))
                counts = map(ceil_div, extents, view.blocks) if view.blocks else extents
                total += view.dtype.nbytes(math.prod(counts))
        return total

    def instructions(self, lanes: int = 4) -> float:
        """That its epilogue takes for each element, if so many lanes share a line."""
        own = 0.0
        for x in self.epilogue.reductions:
            span = min(span_of(x, self.views, self.shape), self.shape[x.axis])
            own += x.instructions(span) * (lanes / 4 if x.is_topk else 1)
        return self.epilogue.instructions + own

    def moved(self, shape: Shape) -> int:
        return traffic(shape, self.unreduced) + self.reduced_traffic(shape)

    def epilogue_text(self) -> str:
        views, epilogue = self.views, self.epilogue
        read = [role for role in ("weight", *epilogue.loads) if role in views and role != "aux"]
        names = [str(views[role].slot) for role in read if role != "up" or not epilogue.activation]
        if not epilogue.builtin:  # a function may read one array in several ways
            names = [name for name in dict.fromkeys(names) if name != NULL]
        if epilogue.activation:
            names.append(epilogue.activation + "'" * ("aux" in epilogue.loads))
        names += [role for role in ("aux", "amax") if role in views]
        names += ["a gate"] * (epilogue.is_gated or bool("up" in views and epilogue.activation))
        names += [f"{x.kind} along {'MN'[x.axis - M]}" for x in epilogue.reductions]
        return f", with {', '.join(names)}" if names else ""

    def sweep_text(self, count: int) -> str:
        views, epilogue = self.views, self.epilogue
        source = "a constant" if epilogue.builtin or not epilogue.loads else "a function"
        source = array_text(views["x"]) if "x" in views else source
        target = array_text(views[(epilogue.stores or ["amax"])[-1]])
        return f"{source} -> {target}, {count} elements{self.epilogue_text()}"

    def product_text(self, ragged: int | None = None, operands: str = "") -> str:
        *batch, m, n, k = self.shape
        count = f"{batch[0]} groups in" if ragged else f"{math.prod(batch)} x"
        result = array_text(self.views["out"]) + self.epilogue_text()
        return f"{count} ({m} x {k}) @ ({k} x {n}){operands} -> {result}"


def array_text(view: View) -> str:
    return f"{view.slot} ({view.dtype})"


def sweep_text(views: Views) -> str:
    source = array_text(views["x"]) if "x" in views else "a constant"
    return f"{source} -> {array_text(views.get('out') or views['amax'])}"


def traffic(shape: Shape, views: Views) -> int:
    """In bytes. Under a gate `shape` has both halves, so the twins do not count."""
    own = [view for role, view in views.items() if not role.endswith(UP)]
    return sum([math.prod(view.extents(shape)) * view.dtype.bits // 8 for view in own])


def interleaving(shape: Shape, role: str, view: View) -> int:
    """How many times over a kernel moves an array, if it takes one matrix at a time.

    Each matrix with an element in a sector moves all of it, and reads it first to write a part.
    """
    if not any(view.strides[:M]):
        return 1
    nearest = min([abs(s) for s in view.strides[M:] if s], default=0)
    between = [n for n, s in zip(shape, view.strides[:M], strict=False) if 0 < abs(s) < nearest]
    times = min(math.prod(between), 8 * _SECTOR // view.dtype.bits)
    return 2 * times if role == "out" and between else times


def memory_time(size: float, machine: Machine, factor: str = "traffic") -> float:
    """Of a sweep that moves so many bytes."""
    return machine.launch + size * machine.rates["pass"][factor] / machine.bandwidth


def as_batch(shape: Shape, ragged: int | None) -> Shape:
    """An even batch with as much work as a ragged product, whose groups only the device knows.

    Where rows are few, some groups get none of them: as many as if each row drew its group.
    """
    if not ragged:
        return shape
    groups, total = max(shape[0], 1), shape[ragged]
    if ragged != K:
        groups = max(1, round(groups * (1 - (1 - 1 / groups) ** total)))
    return with_entry((groups, *shape[1:]), ragged, ceil_div(total, groups))
