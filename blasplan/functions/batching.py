"""A function for one more axis, as `vmap` needs it."""

from collections.abc import Sequence
from typing import Any

from .traced import ALL, REDUCTIONS, Function, Node
from .values import Graph


class _Batcher:
    """Every value that is not a mere number gets the new axis, first. It may have the length 1."""

    def __init__(self, function: Function, graph: Graph, added: Sequence[int]) -> None:
        self._values, self.nodes = graph.nodes, list(function.nodes[: function.arity + 1])
        self.new = list(range(function.arity + 1))  # for each of the function's nodes
        self._has_axis = [x.name in ("z", "argument") for x in graph.nodes[: function.arity + 1]]
        if added:
            self.new[0] = self._add("squeeze", (0,), tuple(added))
        for name, operands, parameter in function.nodes[function.arity + 1 :]:
            has_axis = any(self._has_axis[x] for x in operands)
            node = name, tuple([self.new[x] for x in operands]), parameter
            self.new.append(
                self._add(*self._moved(name, operands, parameter) if has_axis else node)
            )
            self._has_axis.append(has_axis)

    def _add(self, *node: Any) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def padded(self, node: int, rank: int) -> int:
        """With the new axis, and then `rank` more."""
        added = [None] * (rank - len(self._values[node].shape))
        own = ALL if self._has_axis[node] else None, *added
        return self.new[node] if own == (ALL,) else self._add("index", (self.new[node],), own)

    def _moved(self, name: str, operands: tuple[int, ...], parameter: Any) -> Node:
        value, rank = self._values[len(self.new)], len(self._values[operands[0]].shape)
        x = (self.new[operands[0]],)

        def moved(axes: Sequence[int] | None) -> tuple[int, ...]:
            return tuple([axis + (axis >= 0) for axis in (range(rank) if axes is None else axes)])

        match name:
            case "index":
                return name, x, (ALL, *parameter)
            case "unsqueeze" | "positions":
                return name, x, moved([parameter])[0]
            case "squeeze" | "swapaxes":
                return name, x, moved(parameter)
            case "transpose":
                return name, x, (0, *moved(parameter)[:: -1 if parameter is None else 1])
            case "half" | "topk" | "argtopk":
                return name, x, (*moved(parameter[:1]), *parameter[1:])
            case "take":
                both = tuple([self.padded(y, rank) for y in operands])
                return name, both, (*moved(parameter[:1]), True)
            case "matmul":
                return self._product(operands)
        if name in REDUCTIONS:
            return name, x, (moved(parameter[0]), *parameter[1:])
        rank = len(value.shape)
        own = [
            self.padded(y, rank) if self._values[y].shape or self._has_axis[y] else self.new[y]
            for y in operands
        ]
        return name, tuple(own), parameter

    def _product(self, operands: tuple[int, ...]) -> Node:
        """A vector becomes a matrix, and loses that axis again."""
        ranks = [len(self._values[x].shape) for x in operands]
        rank, factors, added = max(*ranks, 2), [], []
        for x, own, axis in zip(operands, ranks, (-2, -1), strict=True):
            factor = self.padded(x, rank - (own == 1))
            factors.append(self._add("unsqueeze", (factor,), axis) if own == 1 else factor)
            added += [axis] * (own == 1)
        return "squeeze", (self._add("matmul", tuple(factors), None),), tuple(added)


def batched(function: Function, graph: Graph, added: Sequence[int]) -> Function:
    """z has further axes of length 1, which are `added`."""
    found = _Batcher(function, graph, added)
    results = [found.padded(x, len(graph.nodes[x].shape)) for x in function.results]
    return function._replace(nodes=tuple(found.nodes), results=tuple(results))
