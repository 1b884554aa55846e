"""Which sweeps give the gradients of a function's z and arguments, and in what order.

Arguments and reduced values are stored, and each has an array for its gradient. That of a reduced
value must be complete before it is spread over what was reduced, so there is a sweep for each time
that a reduced value is used again. z and the arguments get theirs in the last.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core.dtypes import REAL
from ...core.errors import Refusal, UnsupportedError
from ...core.limits import MAX_RESULTS
from ...core.views import M, N, Shape, with_entry
from ..places import Places, broadcast, through
from ..proxy import record
from ..traced import REDUCTIONS, VIEWS, Function, Node
from ..values import Graph, Place, Site, is_on_right
from .sweeps import Array, Laid, Outer, Output, Scattered, Sweep, Writer, axes_of, passes_gradient

_REDUCING = frozenset([*REDUCTIONS, "topk", "argtopk", "take", "matmul"])


class Forward(NamedTuple):
    """A call, as far as its function's gradient depends on it."""

    function: Function
    kinds: tuple[str, ...]
    site: Site
    activation: str | None
    gated: bool
    wanted: tuple[int, ...]  # 0 for z, and i + 1 for `epilogue_args[i]`


class Backward(NamedTuple):
    function: Function  # the forward one with its activation, and with more nodes
    site: Site  # of that
    graph: Graph
    sweeps: tuple[Sweep, ...]
    needed: tuple[int, ...]  # the nodes other than arguments whose values they read


class _Root(NamedTuple):
    """A gradient that is known, and the node into which it goes."""

    source: Array
    node: int


def _with_activation(call: Forward) -> tuple[Function, Site]:
    """The same function of the pre-activation. Its nodes come right after the arguments."""
    function, site, start = call.function, call.site, call.function.arity + 1
    if not call.activation:
        return function, site
    added: list[Node] = [(call.activation, (0,), None)]
    if call.gated:
        site = site._replace(shape=with_entry(site.shape, -1, 2 * site.shape[-1]))
        added = [("half", (0,), (-1, which)) for which in (0, 1)]
        added += [(call.activation, (start,), None), ("multiply", (start + 2, start + 1), None)]
    new = [start + len(added) - 1, *range(1, start)]
    new += range(start + len(added), len(function.nodes) + len(added))
    rest = [(name, tuple([new[x] for x in xs]), y) for name, xs, y in function.nodes[start:]]
    nodes, results = (*function.nodes[:start], *added, *rest), [new[x] for x in function.results]
    return function._replace(nodes=nodes, results=tuple(results)), site


def _with_ranks(function: Function, graph: Graph) -> tuple[Function, dict[int, list[int]]]:
    """With nodes that say which elements each reduction chose, and for each reduction those:
    positions along one of its axes, and then the indices and the extremes along that."""
    nodes, found = list(function.nodes), {}

    def add(*node: Any) -> int:
        if node not in nodes:
            nodes.append(node)
        return nodes.index(node)

    for position, (name, operands, parameter) in enumerate(function.nodes):
        if name not in ("max", "min", "topk", "take"):
            continue
        x, value = operands[:1], graph.nodes[operands[0]]
        axes = axes_of(nodes[position], len(value.shape))
        axes = [axis for axis in axes if value.axes is None or value.axes[axis] in (M, N)]
        if not axes:
            continue
        found[position] = [add("positions", x, axes[-1])]
        along = parameter if name == "topk" else ((axes[-1],), True)
        if name != "take":
            found[position] += add(f"arg{name}", x, along), add(name, x, along)
    return function._replace(nodes=tuple(nodes)), found


class _Derivation:
    def __init__(self, call: Forward) -> None:
        self._kinds = kinds = call.kinds
        ranked, ranks = _with_ranks(call.function, Graph(call.function, kinds, call.site))
        self.function, self.site = _with_activation(call._replace(function=ranked))
        self.unshifted, self.shift = ranked, len(self.function.nodes) - len(ranked.nodes)
        self._ranks = {i + self.shift: [j + self.shift for j in x] for i, x in ranks.items()}
        try:
            self.graph = Graph(self.function, kinds, self.site)
        except UnsupportedError:
            raise UnsupportedError(
                Refusal.GRADIENT,
                "a gated product has no gradient if its epilogue function halves z again",
            ) from None
        self._nodes, self._values = nodes, values = self.function.nodes, self.graph.nodes
        self._stored = {0, *[i for i, kind in enumerate(kinds, 1) if kind == "array"]}
        self._stored |= {i for i, x in enumerate(nodes) if x[0] in (*_REDUCING, "positions")}
        self._stored |= {self._factors(i)[1] for i in range(len(nodes)) if self._width(i) != 1}
        # For each node, the stored ones to which it passes a gradient that someone wants.
        self._reads: list[frozenset[int]] = []
        self._behind: dict[int, frozenset[int]] = {}  # likewise, as if it were not stored
        for i, (name, operands, _) in enumerate(nodes):
            passed = operands if passes_gradient(name, values[i].dtype) else ()
            self._behind[i] = reads = frozenset().union(*[self._reads[x] for x in passed])
            is_wanted = i in call.wanted and passes_gradient(name, values[i].dtype)
            is_leaf = i in self._stored and (reads or is_wanted)
            self._reads.append(frozenset([i]) if is_leaf else reads)
        self.sweeps: list[Sweep] = []

    def _factors(self, node: int) -> tuple[int, int]:
        """Of a product: what it reduces, and the narrow matrix."""
        left, right = self._nodes[node][1]
        is_swapped = is_on_right(self._values[left], self._values[right])
        return (right, left) if is_swapped else (left, right)

    def _product(self, node: int) -> Any:
        value = self._values[node]
        return value if value.name == "reduce" else value.operands[0]

    def _width(self, node: int) -> int:
        return self._product(node).operands[1].shape[-1] if self._nodes[node][0] == "matmul" else 1

    def _root(self, node: int) -> _Root:
        """Of a stored node."""
        name, operands, _ = self._nodes[node]
        x = self._factors(node)[0] if name == "matmul" else operands[0]
        return _Root(Array("gradient", node), x if name in _REDUCING else node)

    def _domain(self, root: _Root) -> tuple[Shape, str | None]:
        value, shape = self._values[root.node], self.site.shape
        if value.axes is None:
            return value.shape, None
        return with_entry(shape, -1, shape[-1] // 2) if value.split else shape, value.split

    def derive(self, given: Sequence[int]) -> None:
        """From the gradients of these results."""
        roots = [(0, _Root(Array("result", i), self.function.results[i])) for i in given]
        levels = dict.fromkeys(frozenset().union(*[self._reads[x.node] for _, x in roots]), 1.0)
        for node in reversed(range(len(self._nodes))):
            if node in levels and not self._behind[node]:
                levels[node] = math.inf
            elif node in levels:
                roots.append((int(levels[node]), self._root(node)))
                levels |= {x: max(levels.get(x, 0), levels[node] + 1) for x in self._behind[node]}
        over_z = sorted({level for level, root in roots if self._domain(root)[1] is not None})
        open_roots: dict[tuple[Shape, str | None], list[_Root]] = {}
        for level in sorted({level for level, _ in roots}):
            for root in [x for own, x in roots if own == level and self._is_reached(x)]:
                self._count_ties(root)
                if (domain := self._domain(root))[1] is not None:
                    open_roots.setdefault(domain, []).append(root)
                elif not self._is_passed_on(root):
                    self._write(domain, [root], levels.keys())
            if level in over_z:
                following = next((x for x in over_z if x > level), math.inf)
                targets = {x for x, own in levels.items() if level < own <= following}
                for domain, each in open_roots.items():
                    self._write(domain, each, targets)

    def _is_reached(self, root: _Root) -> bool:
        written = [output.target.array for sweep in self.sweeps for output in sweep.outputs]
        is_known = root.source.role == "result" or root.source in written
        return is_known and 0 not in self._values[root.node].shape

    def _writer(self, domain: tuple[Shape, str | None], targets: Any) -> Writer:
        return Writer(
            self.function, self.graph, self.site, domain, self._stored, targets, self._kinds
        )

    def _is_passed_on(self, root: _Root) -> bool:
        """A result that is a view of a stored node needs no function."""
        node, shape = root.node, self._values[root.node].shape
        own = places = broadcast(shape, tuple(map(Place, range(len(shape)))))
        while self._nodes[node][0] in VIEWS and node not in self._stored:
            node, places = self._nodes[node][1][0], through(self._values[node], places)
        if root.source.role != "result" or self._reads[node] != {node}:
            return False
        writer = self._writer((shape, None), ())
        target = writer.laid(Array("gradient", node), broadcast(self._values[node].shape, places))
        inputs, outputs = (writer.laid(root.source, own),), (Output(target),)
        self.sweeps.append(Sweep(shape, None, None, (), inputs, outputs))
        return True

    def _write(self, domain: tuple[Shape, str | None], roots: list[_Root], targets: Any) -> None:
        writer = self._writer(domain, targets)
        for source, node in roots:
            places = writer.places(node)
            if source.role == "result" or source.position == node:
                x = writer.value(node, places, source.role != "result")
                writer.seed(x, functools.partial(writer.read, writer.laid(source, places)))
            elif self._nodes[source.position][0] == "matmul":
                self._through_product(writer, source.position, targets)
            elif 0 not in self._values[source.position].shape:
                spread = functools.partial(self._spread, writer, source.position)
                writer.seed(writer.value(node, places), spread)
        try:
            self.sweeps += writer.sweeps()
        except UnsupportedError as error:
            if error.reason is not Refusal.LIMIT or len(roots) == 1:
                raise
            for half in roots[::2], roots[1::2]:  # gradients add up
                self._write(domain, half, targets)

    def _reduced(self, writer: Writer, node: int) -> Places:
        """The places of a reduction's result, along the axes of what it reduces."""
        places = writer.places(self._nodes[node][1][0])
        axes, keeps = axes_of(self._nodes[node], len(places)), len(self._values[node].shape)
        if keeps == len(places):
            return tuple([Place(None) if i in axes else x for i, x in enumerate(places)])
        return tuple([x for i, x in enumerate(places) if i not in axes])

    def _is_shared(self, node: int) -> bool:
        """Whether equal extremes share a reduction's gradient."""
        name, _, parameter = self._nodes[node]
        return name in ("max", "min") and node in self._ranks and not any(parameter[2:])

    def _is_chosen(self, writer: Writer, node: int) -> Any:
        """z may round otherwise when it is computed again, so the index always counts."""
        name, operands, _ = self._nodes[node]
        places, ranks = writer.places(operands[0]), self._ranks[node]
        positions = writer.value(ranks[0], places)
        if name == "take":
            index, length = writer.value(operands[1], places), self._values[ranks[0]].shape
            return positions == record(
                "where", index < 0, index + writer.number(math.prod(length)), index
            )
        is_first = positions == writer.value(ranks[1], places)
        if not self._is_shared(node):
            return is_first
        extreme = writer.value(node, self._reduced(writer, node))
        if len(axes_of(self._nodes[node], len(places))) > 1:
            is_first = is_first & (writer.value(ranks[2], places) == extreme)
        return is_first | (writer.value(operands[0], places) == extreme)

    def _count_ties(self, root: _Root) -> None:
        if root.source.role == "gradient" and self._is_shared(node := root.source.position):
            writer = self._writer(self._domain(root), ())
            ties = writer.laid(Array("ties", node), self._reduced(writer, node))
            writer.output(ties, self._is_chosen(writer, node).float())
            self.sweeps += writer.sweeps()

    def _spread(self, writer: Writer, node: int) -> Any:
        """The gradient of what a reduction reduces."""
        name, (x, *_), parameter = self._nodes[node]
        shape, places, own = self._values[x].shape, writer.places(x), self._reduced(writer, node)
        axes = axes_of(self._nodes[node], len(shape))
        if name == "topk" and parameter[1] > 1:
            return writer.read(self._scattered(writer, node, places, axes[0]))
        grad = writer.read(writer.laid(Array("gradient", node), own))
        if name == "mean":
            return grad * writer.number(1 / math.prod([shape[axis] for axis in axes]))
        if name == "logsumexp":
            return grad * (writer.value(x, places) - writer.value(node, own)).exp()
        if self._is_shared(node):
            grad = grad / writer.read(writer.laid(Array("ties", node), own))
        if node not in self._ranks:
            return grad
        return record("where", self._is_chosen(writer, node), grad, 0)

    def _scattered(self, writer: Writer, node: int, places: Places, axis: int) -> Scattered:
        """The gradient of what `topk` ranks."""
        (positions, indices, _), k = self._ranks[node], self._values[node].shape[axis]
        wide = (*places[:axis], Place(len(writer.shape)), *places[axis + 1 :])
        return Scattered(
            writer.laid(Array("gradient", node), wide, k),
            writer.laid(Array("value", indices), wide, k),
            writer.laid(
                Array("value", positions), broadcast(self._values[positions].shape, places)
            ),
            places[axis].axis or 0,
        )

    def _through_product(self, writer: Writer, node: int, targets: Any) -> None:
        """One with a vector is a sum of terms. A wider one takes two more products a piece."""
        (x, v), product, width = self._factors(node), self._product(node), self._width(node)
        if width == 0:
            return
        places, axis, other = writer.places(x), product.parameter[1], product.operands[1]
        last = Place(None if width == 1 else len(writer.shape))
        of_v = through(other, broadcast(other.shape, (*places, last)))
        is_vector = len(self._values[v].shape) == 1
        own = (*places[:axis], *[last] * (not is_vector), *places[axis + 1 :])
        terms, source = writer.value(x, places), Array("gradient", node)
        is_real = product.dtype in REAL and self._values[x].dtype not in REAL
        if width == 1:
            terms = writer.apply("multiply", [terms, writer.value(v, of_v)], product.dtype)
            writer.seed(terms, lambda: writer.read(writer.laid(source, own)))
            return
        grad = writer.laid(source, own, width)

        def spread() -> Any:
            found = writer.read(Outer(grad, writer.laid(Array("value", v), of_v, width)))
            return found.real if is_real else found

        writer.seed(terms, spread)
        if v in targets:
            writer.output(writer.laid(Array("gradient", v), of_v, width), terms, grad)

    def needed(self) -> tuple[int, ...]:
        inputs = [x for sweep in self.sweeps for x in sweep.inputs]
        laid = [y for x in inputs for y in ([x] if isinstance(x, Laid) else x)]
        found = {x.array.position for x in laid if isinstance(x, Laid) and x.array.role == "value"}
        return tuple(sorted([node for node in found if node > self.function.arity]))


@functools.lru_cache(maxsize=256)
def derived(call: Forward, given: tuple[int, ...]) -> Backward:
    """`given` are the results that have a gradient."""
    found = _Derivation(call)
    found.derive(given)
    return Backward(found.function, found.site, found.graph, tuple(found.sweeps), found.needed())


@functools.lru_cache(maxsize=256)
def saving(call: Forward) -> tuple[Function, tuple[int, ...]]:
    """The function with further results, and those of its results that the backward pass can use.

    They are reductions of z, which it would otherwise compute again.
    """
    found = _Derivation(call)
    found.derive(range(len(call.function.results)))
    results, saved = list(call.function.results), []
    for node in found.needed():
        name, operands, _ = found.function.nodes[node]
        if name not in _REDUCING or all(found.graph.nodes[x].axes is None for x in operands):
            continue
        if (node := node - found.shift) not in results and len(results) < MAX_RESULTS:
            results.append(node)
        saved += [results.index(node)] if node in results else []
    return found.unshifted._replace(results=tuple(results), container="tuple"), tuple(saved)
