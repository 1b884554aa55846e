"""What becomes one operator, and putting it into the graph."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ..fused import Form
from .graph import RESHAPES, Product, are_equal, aten, is_static, value


class Fusion(NamedTuple):
    """Products of one `a`. Its last four fields are as `blasplan::launch_fused` has them."""

    products: Sequence[Product]
    results: Sequence[fx.Node]
    nodes: Sequence[fx.Node]  # whose work it does, the results among them
    moved: Sequence[fx.Node] = ()  # views of weights that have to come before it
    activation: str | None = None
    epsilon: float = 0
    residual: fx.Node | None = None
    gain: fx.Node | None = None
    normed: fx.Node | None = None

    @property
    def arrays(self) -> list[fx.Node]:
        return [x for product in self.products for x in product.arrays.values()]

    @property
    def form(self) -> Form:
        widths = [int(value(x).shape[-1]) for x in self.results]
        return Form([x.text() for x in self.products], widths, self.activation, self.epsilon)

    def sizes_of(self, result: fx.Node) -> Any:
        """Its shape, as numbers and nodes, or None if the graph has none for some extent."""
        shape = value(result).shape
        if sum([type(n) is not int for n in shape]) <= 1 and 0 not in [*filter(_is_int, shape)]:
            return [n if type(n) is int else -1 for n in shape]
        for node in self.nodes:
            if not node > result and are_equal(value(node).shape, shape):
                if node.target in RESHAPES:
                    return node.args[1]
                if node.target is torch.ops.blasplan.launch.default:
                    return node.args[4]
        return None

    @property
    def is_static(self) -> bool:
        return all(map(is_static, self.results))


def _is_int(x: Any) -> bool:
    return type(x) is int


def _added(graph: fx.Graph, target: Any, *args: Any) -> fx.Node:
    node = graph.call_function(target, args)
    node.meta["val"] = target(*fx.map_arg(args, value))
    return node


def _as_matrix(graph: fx.Graph, node: fx.Node | None) -> fx.Node | None:
    if node is None or value(node).ndim == 2:
        return node
    return _added(graph, aten.reshape.default, node, [-1, int(value(node).shape[-1])])


def _insert(graph: fx.Graph, fusion: Fusion) -> None:
    """Each result stays in the graph as a reshape, so that other fusions may still name it."""
    first = min(fusion.results)
    for node in fusion.moved:
        if node > first:
            first.prepend(node)
    sizes = [fusion.sizes_of(x) for x in fusion.results]
    with graph.inserting_before(first), value(first).fake_mode:
        earliest = min(x.a for x in fusion.products)
        a, residual, normed = (_as_matrix(graph, x) for x in (earliest, *fusion[-3::2]))
        inputs = a, fusion.arrays, fusion.form.text(), residual, fusion.gain, normed
        call = _added(graph, torch.ops.blasplan.launch_fused.default, *inputs)
        call.meta["custom"] = first.meta.get("custom", {})
        for i, result in enumerate(fusion.results):
            own = _added(graph, operator.getitem, call, i)
            result.target, result.args, result.kwargs = aten.reshape.default, (own, sizes[i]), {}
            result.meta.pop("eager_input_vals", None)
            # Inductor tells aliases by the fake tensors' storage, which later views share.
            own.meta["val"] = value(call)[i] = value(result).view(value(own).shape)


def rewrite(graph: fx.Graph, fusions: Sequence[Fusion]) -> None:
    unused = {y for x in fusions for node in x.nodes for y in (node, *node.all_input_nodes)}
    for fusion in fusions:
        _insert(graph, fusion)
    for node in sorted(unused, reverse=True):
        if not node.users and not node.is_impure():
            graph.erase_node(node)
