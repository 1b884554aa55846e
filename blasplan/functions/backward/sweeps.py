"""A sweep is one elementwise function over a shape, whose results are summed into arrays.

Every array that it reads or adds to is laid along the axes of that shape, so it can be cut into
pieces. Views of values become views of those arrays, and leave no node behind.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from ...core.dtypes import REAL, DType
from ...core.errors import Refusal, UnsupportedError
from ...core.limits import MAX_DERIVED_OPERATIONS, MAX_EXTRAS, MAX_RESULTS
from ...core.views import M, N, Shape
from ..places import Places, broadcast, through
from ..proxy import Proxy, Tape, record
from ..spellings.elementwise import constant
from ..traced import ALL, REDUCTIONS, VIEWS, Function, Node
from ..values import Graph, Place, Site, kind_of
from . import rules

ALTERNATE = "alternate"

_COMPARISONS = "less", "less_equal", "equal", "not_equal"
_Key = tuple[int, Places, bool]  # a node, its places, and whether it is to be compared with z


class Array(NamedTuple):
    """A node's "value", its "gradient", or how many "ties" it has. Or the gradient of a "result",
    or of "z" or one of its halves."""

    role: str
    position: int


class Laid(NamedTuple):
    """An array along the axes of a sweep: a window of it, flipped, transposed and reshaped."""

    array: Array
    shape: Shape  # it broadcasts to the sweep's, and may have one more axis at the end
    window: tuple[tuple[int, tuple[int, int, int]], ...] = ()  # axes, each with start, length, step
    flipped: tuple[int, ...] = ()
    order: tuple[int, ...] = ()  # empty if it stays


def laid(array: Array, own: Shape, places: Places, extents: Shape) -> Laid:
    """An array of the shape `own`, in a sweep over these extents."""
    shape, window, flipped = [1] * len(extents), [], []
    for i, (axis, start, step) in enumerate(places):
        length = 1
        if axis is not None:
            shape[axis] = length = extents[axis]
        if step < 0:
            start += step * (length - 1)
            flipped.append(i)
        if length != own[i]:
            window.append((i, (start, length, abs(step))))
    axes = [x.axis for x in places if x.axis is not None]
    order = (
        [] if axes == sorted(axes) else sorted(range(len(own)), key=lambda i: places[i].axis or 0)
    )
    return Laid(array, tuple(shape), tuple(window), tuple(flipped), tuple(order))


class Scattered(NamedTuple):
    """An input that has zeros, but `values` where `positions` are among `indices`."""

    values: Laid
    indices: Laid
    positions: Laid
    axis: int


class Outer(NamedTuple):
    """An input that is `left` times the conjugate of `right`, summed over their width."""

    left: Laid
    right: Laid


Input = Laid | Scattered | Outer


class Output(NamedTuple):
    """One of a sweep's results. It is summed to the shape of its target, and added to that."""

    target: Laid
    summed: tuple[int, ...] = ()  # the axes that the function has summed already
    factor: Laid | None = None  # if there is one, it multiplies the result's conjugate first


class Sweep(NamedTuple):
    shape: Shape
    split: str | None  # as in a `Value`; None if the sweep is not over z
    function: Function | None  # None if the one input is the one output
    numbers: tuple[complex, ...]  # captured after those of the forward function
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    spanned: frozenset[int] = frozenset()  # the axes that no piece may cut

    @property
    def halves(self) -> int:
        """How many of the first outputs make z's gradient: none, one, or two under a split."""
        return sum([x.target.array.role == "z" for x in self.outputs])


class _Tape(Tape):
    """Its inputs come in any order, and Python's real numbers are constants."""

    __slots__ = ()

    def position_of(self, x: Any, name: str) -> int:
        if type(x) in (int, float):
            x = constant(Proxy(self, 0), x)
        return super().position_of(x, name)


class Writer:
    """Writes the sweeps over one shape.

    Args:
        stored: The nodes that are read from memory.
        targets: Those whose gradients are wanted, and 0 for z.
    """

    def __init__(
        self,
        function: Function,
        graph: Graph,
        site: Site,
        domain: tuple[Shape, str | None],
        stored: Container[int],
        targets: Container[int],
        kinds: Sequence[str],
    ) -> None:
        self._function, self._graph, self._site, self._kinds = function, graph, site, kinds
        (self.shape, self.split), self._stored, self._targets = domain, stored, targets
        self._count = function.count_numbers()
        nodes: dict[Node, int] = {("z", (), None): 0}
        self._tape = _Tape(nodes, (), [0] * self._count, site, False, 16 * MAX_DERIVED_OPERATIONS)
        self._known: dict[_Key, Proxy] = {}
        self._spanned = {len(self.shape) - 1} if self.split else set()
        self._types: dict[int, DType] = {}  # of the forward nodes on the tape
        self._moving: set[int] = set()  # those that depend on a target
        self._leaves: dict[int, Laid] = {}  # the targets among them
        self._gradients: dict[int, Any] = {}
        self._outputs: list[tuple[Output, Proxy]] = []
        self._halves = [Laid(Array("z", i), self.shape) for i in range(1 + bool(self.split))]
        self._like: Any = None if self.split is None else self._z(0)

    def places(self, node: int) -> Places:
        """Of a node that has an element for each of the sweep."""
        value = self._graph.nodes[node]
        axes: Sequence[int | None] = range(len(value.shape))
        if value.axes is not None:
            axes = [None if axis is None else self._site.axes.index(axis) for axis in value.axes]
        return broadcast(value.shape, tuple(map(Place, axes)))

    def laid(self, array: Array, places: Places, *width: int) -> Laid:
        node = self._function.results[array.position] if array.role == "result" else array.position
        return laid(array, self._graph.nodes[node].shape, places, (*self.shape, *width))

    def read(self, x: Input) -> Any:
        return self._tape.add(("argument", (), x))

    def number(self, value: float) -> Any:
        """One that may change with a length, and so is not compiled in."""
        return Proxy(self._tape, Tape.position_of(self._tape, value, "a gradient"))

    def value(self, node: int, places: Places, is_computed: bool = False) -> Any:
        """A node's, where its axes have these places. With `is_computed`, even a stored one."""
        key = node, broadcast(self._graph.nodes[node].shape, places), False
        if is_computed:
            return self._computed(node, [self._value(x) for x in self._operands(key)])
        return self._value(key)

    def _value(self, key: _Key) -> Proxy:
        stack = [key]
        while key not in self._known:
            node, places, is_compared = top = stack[-1]
            if node in self._stored:
                found = self._chosen_again(node, places) if is_compared else None
                self._known[stack.pop()] = self._leaf(node, places) if found is None else found
            elif missing := [x for x in self._operands(top) if x not in self._known]:
                stack += missing
            else:
                xs = [self._known[x] for x in self._operands(top)]
                self._known[stack.pop()] = self._computed(node, xs)
        return self._known[key]

    def _operands(self, key: _Key) -> list[_Key]:
        (node, places, is_compared), values = key, self._graph.nodes
        name, xs, _ = self._function.nodes[node]
        own = through(values[node], places) if name in VIEWS else places
        is_compared |= name in _COMPARISONS and values[node].axes is not None
        return [(x, broadcast(values[x].shape, own), is_compared) for x in xs]

    def _chosen_again(self, node: int, places: Places) -> Any:
        """An element of z that is compared with z. The saved one might not equal itself, as z may
        round otherwise when it is computed again. None if the node is no such element."""
        name, operands, _ = own = self._function.nodes[node]
        if name not in ("max", "min", "topk", "take"):
            return None
        x, value = operands[0], self._graph.nodes[operands[0]]
        if value.axes is None or value.split != self.split:
            return None
        around, (axis, *more) = self.places(x), axes_of(own, len(value.shape))
        if len(places) < len(around):
            places = (*places[:axis], Place(None), *places[axis:])
        if more or (along := around[axis].axis) is None or places[axis].axis is not None:
            return None
        if (*places[:axis], around[axis], *places[axis + 1 :]) != around:
            return None
        self._spanned.add(along)
        terms = self._value((x, around, True))
        if name == "take":
            return record(name, terms, self.value(operands[1], around), parameter=(along, True))
        if name != "topk":
            return record(name, terms, parameter=((along,), True))
        rank = places[axis].start
        found = record(name, terms, parameter=(along, rank + 1, own[2][2]))
        return record("index", found, parameter=(*[ALL] * along, (rank, rank + 1, 1)))

    def _z(self, which: int) -> Any:
        """Its type follows that of the sweep's first result, so the forward type is restored."""
        z: Any = Proxy(self._tape, 0)
        if self.split:
            z = z[..., which::2] if self.split == ALTERNATE else z.chunk(2, -1)[which]
        if self._site.dtype not in REAL and any(x.dtype in REAL for x in self._graph.nodes):
            z = z.real
        return z.int() if self._site.dtype.kind == "int" else z

    def _leaf(self, node: int, places: Places) -> Proxy:
        if node:
            x = self.read(self.laid(Array("value", node), places))
            target = self.laid(Array("gradient", node), places)
        else:
            which = bool(self.split) and places[-1].start != 0
            x, target = self._z(which), self._halves[which]
        self._types[x._node] = self._graph.nodes[node].dtype
        if node in self._targets:
            self._moving.add(x._node)
            self._leaves[x._node] = target
        return x  # type: ignore[no-any-return]

    def _computed(self, node: int, operands: list[Proxy]) -> Proxy:
        name, _, parameter = self._function.nodes[node]
        if name in VIEWS:
            return operands[0]
        if name == "argument":
            name, parameter = "number", (parameter, self._kinds[parameter])
        elif name == "number":
            parameter = self._function.arity + parameter[0], parameter[1]
        return self.apply(name, operands, self._graph.nodes[node].dtype, parameter)

    def apply(self, name: str, xs: Sequence[Proxy], dtype: DType, parameter: Any = None) -> Proxy:
        """An operation through which gradients pass."""
        y = self._tape.add((name, tuple([x._node for x in xs]), parameter))
        self._types[y._node] = dtype
        if passes_gradient(name, dtype) and any(x._node in self._moving for x in xs):
            self._moving.add(y._node)
        return y

    def seed(self, x: Proxy, gradient: Callable[[], Any]) -> None:
        """Add to the gradient of `x`, which has an element for each of the sweep."""
        self._like = x if self._like is None else self._like
        if x._node in self._moving:
            self._add(x._node, gradient())

    def _add(self, position: int, part: Any) -> None:
        known = self._gradients.get(position)
        self._gradients[position] = part if known is None else known + part

    def output(self, target: Laid, x: Any, factor: Laid | None = None) -> None:
        """A reduction of z must be along rows or columns. Other sums are left to the caller."""
        like = x if self._like is None else self._like
        summed = [axis for axis, n in enumerate(self.shape) if n != target.shape[axis]]
        is_fused = self.split is None or any(self._site.axes[axis] in (M, N) for axis in summed)
        x = record("fill", x, like.real if self._is_complex(like._node) else like)
        if factor or not (summed and is_fused):
            self._outputs.append((Output(target, (), factor), x))
        else:
            self._outputs.append((Output(target, tuple(summed)), x.sum(summed, True)))

    def _is_complex(self, position: int) -> bool:
        return self._types.get(position, self._site.dtype) in REAL

    def _go_back(self) -> None:
        nodes = list(self._tape.nodes)
        for position in sorted(self._moving - self._leaves.keys(), reverse=True):
            if (grad := self._gradients.get(position)) is None:
                continue
            name, operands, parameter = nodes[position]
            is_complex = any(map(self._is_complex, operands))
            proxies = [Proxy(self._tape, x) for x in (position, *operands)]
            parts = rules.gradients(name, parameter, is_complex, grad, *proxies)
            may_be_complex = is_complex or self._is_complex(position) or name == "imag"
            for x, part in zip(operands, parts, strict=True):
                if part is not None and x in self._moving:
                    self._add(x, part.real if may_be_complex and not self._is_complex(x) else part)

    def sweeps(self) -> list[Sweep]:
        """Several, if there are more results than one function may have."""
        self._go_back()
        found = {}
        for position, target in self._leaves.items():
            if (grad := self._gradients.get(position)) is not None:
                dtype = self._types[position]
                found[target] = grad.to(dtype.name) if dtype in REAL else grad
        others, self._outputs = self._outputs, []
        for target in self._halves if found.keys() & self._halves else ():
            self.output(target, found.pop(target, 0))
        for target, grad in found.items():
            self.output(target, grad)
        outputs = self._outputs + others
        starts = range(0, len(outputs), MAX_RESULTS)
        return [self._sweep(outputs[start : start + MAX_RESULTS]) for start in starts]

    def _sweep(self, outputs: list[tuple[Output, Proxy]]) -> Sweep:
        # One cast to float64, though nothing reads it, makes a whole function compute in that.
        widening = constant(Proxy(self._tape, 0), 0).to(self._graph.real.name)
        nodes, used = list(self._tape.nodes), {0, widening._node, *[x._node for _, x in outputs]}
        for position in reversed(range(len(nodes))):
            if position in used:
                used.update(nodes[position][1])
        order = sorted(used, key=lambda i: (i > 0 and nodes[i][0] != "argument", i))
        inputs = tuple([nodes[i][2] for i in order if nodes[i][0] == "argument"])
        for count, limit, what in (
            (len(inputs), MAX_EXTRAS, "arrays or views"),
            (len(order), MAX_DERIVED_OPERATIONS, "operations"),
        ):
            if count > limit:
                raise UnsupportedError(
                    Refusal.LIMIT,
                    f"the gradient of this epilogue function needs {count} {what} at once, and "
                    f"the limit is {limit}",
                )
        new = {old: position for position, old in enumerate(order)}
        kept = [
            (name, tuple([new[x] for x in operands]), i - 1 if name == "argument" else parameter)
            for i, (name, operands, parameter) in enumerate([nodes[old] for old in order])
        ]
        results = tuple([new[x._node] for _, x in outputs])
        function = Function(tuple(kept), results, "tuple", len(inputs))
        numbers, targets = tuple(self._tape.numbers[self._count :]), tuple([x for x, _ in outputs])
        spanned = frozenset(self._spanned)
        return Sweep(self.shape, self.split, function, numbers, inputs, targets, spanned)


def axes_of(node: Node, rank: int) -> list[int]:
    """Those that a reduction other than a product is along."""
    name, _, (axes, *_) = node
    axes = range(rank) if axes is None else axes if name in REDUCTIONS else [axes]
    return sorted([axis % rank for axis in axes])


def passes_gradient(name: str, dtype: DType) -> bool:
    return name not in rules.FLAT and kind_of(dtype) in ("float", "complex")
