"""Finding what can be fused, whether or not that gains. `free` are the products not yet taken."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from blasplan.frontend.siblings import MOST_SIBLINGS

from . import activations as formulas
from .graph import (
    ADDS,
    Places,
    Product,
    are_equal,
    aten,
    is_call,
    is_closed,
    is_dense,
    is_static,
    is_vector,
    source_of,
    value,
)
from .rewriting import Fusion

Products = dict[fx.Node, Product]  # by their results


def _is_sound(fusion: Fusion) -> bool:
    """Whether the operator's results can stand for its own, and nothing else needs its work."""
    z = value(fusion.products[0].result)
    return is_closed({*fusion.nodes}, fusion.results) and all(
        value(x).dtype is z.dtype and is_dense(x) and fusion.sizes_of(x) is not None
        for x in fusion.results
    )


def _has_rows_of(node: fx.Node, other: fx.Node) -> bool:
    """So that nothing was broadcast on the way."""
    x, y = value(node), value(other)
    return are_equal((x.numel(), *x.shape[-1:]), (y.numel(), *y.shape[-1:]))


def _kind(p: Product) -> Any:
    """What products have in common if one kernel can serve them."""
    return source_of(p.a)[0], frozenset(p.arrays), frozenset(p.constants.items()), p.is_torchs


def activations(graph: fx.Graph, free: Products) -> Iterator[Fusion]:
    """Gates and other activations. A gate comes before the activation that is a part of it."""
    known: dict[fx.Node, formulas.Formula] = {}
    for node in graph.nodes:
        if node in free:
            known[node] = formulas.start(node, value(node).dtype)
        elif formula := formulas.formula_at(node, known):
            known[node] = formula
    starts = {*free}
    for node, formula in reversed(known.items()):
        results = [*dict.fromkeys([x for x in formula.nodes if x in starts])]
        if node in starts or len(results) > 2 or not all(x in free for x in results):
            continue
        if len({_kind(free[x]) for x in results}) > 1:
            continue
        nodes = [*dict.fromkeys([*[y for x in results for y in free[x].nodes], *formula.nodes])]
        if not all(_has_rows_of(x, node) for x in nodes):
            continue
        for order in [results, results[::-1]][: len(results)]:
            fusion = Fusion([free[x] for x in order], [node], nodes)
            if _is_sound(fusion) and (name := formulas.activation_in(formula, order)):
                yield fusion._replace(activation=name)
                break


def siblings(free: Products, places: Places) -> Iterator[Fusion]:
    """With static shapes, as each length would be planned by itself."""
    kinds: dict[Any, list[Product]] = {}
    for p in sorted(free.values(), key=lambda p: p.result):
        if is_static(p.result):
            kinds.setdefault(_kind(p), []).append(p)
    for rest in kinds.values():
        while len(rest) > 1:
            first, group, moved = rest[0].result, list[Product](), []
            for p in rest:
                views = [places.views_to_move(x, first) for x in p.arrays.values()]
                if None not in views and len(group) < MOST_SIBLINGS:
                    group.append(p)
                    moved += [y for x in views for y in x or ()]
            rest = [p for p in rest if not any(p is x for x in group)]
            nodes = [x for p in group for x in p.nodes]
            if len(group) > 1:
                yield Fusion(group, [p.result for p in group], nodes, moved)


def _with_residual(node: fx.Node, free: Products) -> Fusion | None:
    if not (is_call(node, *ADDS) and len(node.all_input_nodes) == 2):
        return None
    for own, other in node.all_input_nodes, node.all_input_nodes[::-1]:
        result, passed = source_of(own)
        shapes = [getattr(value(x), "shape", ()) for x in (own, other)]
        if result in free and are_equal(*shapes) and value(other).dtype is value(own).dtype:
            p = free[result]
            if _is_sound(fusion := Fusion([p], [node], [*p.nodes, *passed, node], residual=other)):
                return fusion
    return None


def residuals(graph: fx.Graph, free: Products) -> Iterator[Fusion]:
    return filter(None, (_with_residual(node, free) for node in graph.nodes))


def _factors(node: Any, nodes: list[fx.Node], depth: int) -> list[Any]:
    """Of a product of tensors. The nodes that multiply and cast them are added to `nodes`."""
    if not isinstance(node, fx.Node):
        return [node]
    while is_call(node, torch.ops.prims.convert_element_type.default) and node.args[1] in _NORMED:
        nodes.append(node)
        node = node.args[0]
    if not (depth and is_call(node, aten.mul.Tensor)):
        return [node]
    nodes.append(node)
    return [y for x in node.args for y in _factors(x, nodes, depth - 1)]


# float16 has too little range for a sum that is scaled before it is normalized.
_NORMED = torch.bfloat16, torch.float32


def _mean_square(node: Any, nodes: list[fx.Node]) -> tuple[Any, float] | None:
    """x and epsilon, of `rsqrt(mean(x * x) + epsilon)` along rows."""
    if not (is_call(node, aten.rsqrt.default) and is_call(total := node.args[0], *ADDS)):
        return None
    mean, epsilon = total.args[:2]
    if not (is_call(mean, aten.mean.dim) and type(epsilon) is float and len(total.args) == 2):
        return None
    square, *axes = mean.args
    if axes not in ([[-1], True], [[value(square).ndim - 1], True]):
        return None
    nodes += node, total, mean, square
    is_power = is_call(square, aten.pow.Tensor_Scalar) and square.args[1] == 2
    if is_power or (is_call(square, aten.mul.Tensor) and square.args[0] is square.args[1]):
        return _factors(square.args[0], nodes, 0)[0], epsilon
    return None


def with_norm(fusion: Fusion, free: Products) -> tuple[Fusion, Fusion] | None:
    """If its `a` is the RMS norm of a product's sum with a residual: that product, whose epilogue
    then multiplies by the norm's weight too; and this one, which divides by the root."""
    y, nodes = source_of(fusion.products[0].a)[0], list[fx.Node]()
    if value(y).dtype is not torch.bfloat16 or not fusion.is_static:
        return None
    if len(factors := _factors(y, nodes, 2)) != 3:
        return None
    if not (found := next(filter(None, [_mean_square(x, nodes) for x in factors]), None)):
        return None
    (x, epsilon), gains = found, [x for x in factors if is_vector(x, value(y))]
    if not (x in factors and gains and gains[0].op == "placeholder" and gains[0] is not x):
        return None
    if not (first := _with_residual(x, free)) or not are_equal(value(x).shape, value(y).shape):
        return None
    # The sum's cast may have other users. But `y` loses its meaning, so it may have none.
    inner = [node for node in nodes if node.args[:1] != (x,) or node.target is aten.mul.Tensor]
    first = first._replace(results=[x, y], nodes=[*first.nodes, *inner], gain=gains[0])
    reshapes = [node for p in fusion.products for node in source_of(p.a)[1]]
    readers = [p.nodes[0] for p in fusion.products]
    if not (_is_sound(first) and is_closed({y, *reshapes, *readers}, readers)):
        return None
    if any(node in (y, *reshapes) for node in fusion.arrays):
        return None
    return first, fusion._replace(normed=x, epsilon=epsilon)
