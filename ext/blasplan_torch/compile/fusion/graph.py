"""Reading Inductor's graph: its products, the reshapes around them, and what may be reordered."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ... import _private
from ...tensors.dtypes import HALVES
from ...tensors.operands import FIELDS, assembled
from ..inductor import call_text, parsed

aten = torch.ops.aten
RESHAPES = aten.reshape.default, aten.view.default, _private.UNSAFE_VIEW
CAST = torch.ops.prims.convert_element_type.default
ADDS = aten.add.Tensor, aten.add.Scalar
_OF_A_LAYER = {"a", "b", "bias", "out_dtype", "compute", *[f"b_{field}" for field in FIELDS]}
_WIDE = torch.float32, torch.float64


def value(node: fx.Node) -> Any:
    """Its fake tensor."""
    return node.meta.get("val")


def is_call(x: Any, *targets: Any) -> bool:
    """Of one of these, with no keyword such as `alpha`."""
    return isinstance(x, fx.Node) and x.target in targets and not x.kwargs


def are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Two shapes, whatever their symbols come to. It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    return bool(statically_known_true(sym_eq(tuple(first), tuple(second))))


def is_static(node: fx.Node) -> bool:
    return all(type(extent) is int for extent in value(node).shape)


def is_reshape(x: Any) -> bool:
    """That keeps the rows. A slice may take all there is, as of the last token when decoding."""
    if is_call(x, aten.slice.Tensor, aten.alias.default):
        return are_equal(value(x).shape, value(x.args[0]).shape)
    return is_call(x, *RESHAPES) and are_equal(value(x).shape[-1:], value(x.args[0]).shape[-1:])


def is_cast(x: Any, dtype: torch.dtype) -> bool:
    """That keeps as many digits as this type has."""
    return is_call(x, CAST) and x.args[1] in (dtype, *_WIDE)


def source_of(node: fx.Node, dtype: torch.dtype | None = None) -> tuple[fx.Node, list[fx.Node]]:
    """What it is a reshape of, and the nodes on the way. With a type, casts are passed too."""
    passed = []
    while is_reshape(node) or (dtype and is_cast(node, dtype)):
        passed.append(node)
        node = node.all_input_nodes[0]
    return node, passed


def is_closed(nodes: Collection[fx.Node], results: Collection[fx.Node]) -> bool:
    """Whether only their results are used elsewhere."""
    return all(user in nodes for node in nodes if node not in results for user in node.users)


def is_dense(node: fx.Node) -> bool:
    """In C order, as a result of ours is."""
    x, step = value(node), 1
    for extent, stride in zip(x.shape[::-1], x.stride()[::-1], strict=True):
        if not (are_equal([extent], [1]) or are_equal([stride], [step])):
            return False
        step = step * extent
    return True


def is_vector(x: Any, like: Tensor) -> bool:
    """With an element for each column."""
    found = value(x) if isinstance(x, fx.Node) else None
    is_alike = isinstance(found, Tensor) and found.dtype is like.dtype
    return is_alike and are_equal(found.shape, like.shape[-1:])  # type: ignore[union-attr]


class Product(NamedTuple):
    """`a @ b + bias`, of a matrix `b` whose shape is static."""

    result: fx.Node
    nodes: list[fx.Node]  # from the product itself to its result
    a: fx.Node
    arrays: dict[str, fx.Node]  # the others, by the names of the operator's inputs
    constants: dict[str, Any]
    is_torchs: bool

    def text(self) -> str:
        return call_text([*self.arrays], self.constants)


def _with_bias(p: Product) -> Product:
    """Inductor takes a bias out of `addmm`, to fuse it with what follows."""
    nodes = [*p.nodes]
    while len(nodes[-1].users) == 1 and "bias" not in p.arrays:
        before, node = nodes[-1], next(iter(nodes[-1].users))
        nodes.append(node)
        if is_call(node, *ADDS) and value(before).ndim > 1:
            others = [
                x for x in node.all_input_nodes if x is not before and is_vector(x, value(before))
            ]
            if others and is_dense(node):
                return p._replace(result=node, nodes=nodes, arrays=p.arrays | {"bias": others[0]})
        if not is_reshape(node):
            break
    return p


def product_at(node: fx.Node, takes_torchs: bool) -> Product | None:
    args: Any = node.args
    constants: dict[str, Any] = {}
    if is_call(node, torch.ops.blasplan.launch.default) and args[2:4] == (None, None):
        names, constants = parsed(args[1])
        arrays = dict(zip(names, args[0], strict=True))
    elif takes_torchs and is_call(node, aten.mm.default, aten.addmm.default):
        arrays = dict(zip(("bias", "a", "b")[-len(args) :], args, strict=True))
    else:
        return None
    values, result = {name: value(x) for name, x in arrays.items()}, value(node)
    a, b, _ = assembled(values | constants)
    if (
        not {*arrays, *constants} <= _OF_A_LAYER
        or not (len(b.shape) == 2 and all(type(n) is int and n for n in b.shape) and a.ndim > 1)
        or not (a.dtype is b.dtype is result.dtype and a.dtype in (*HALVES, torch.float32))
        or not (constants or a.dtype in HALVES)  # else torch's switches say how it rounds
        or not (is_dense(node) and ("bias" not in arrays or is_vector(arrays["bias"], result)))
    ):
        return None
    return _with_bias(Product(node, [node], arrays.pop("a"), arrays, constants, not constants))


class Places:
    """The nodes' order. Work may move anywhere between two writes, within one stream."""

    def __init__(self, graph: fx.Graph) -> None:
        self._stretches, writes = {}, 0
        for node in graph.nodes:
            writes += _private.may_write(node)
            self._stretches[node] = writes, node.meta.get("custom", {}).get("stream")

    def are_together(self, nodes: Iterable[fx.Node]) -> bool:
        return len({self._stretches[node] for node in nodes}) == 1

    def views_to_move(self, node: fx.Node, before: fx.Node) -> list[fx.Node] | None:
        """Those that have to move up for `node` to be known there. None if that would take work."""
        if node < before or node.op == "placeholder":
            return []
        if not _private.is_view(node) or len(node.all_input_nodes) != 1:
            return None
        earlier = self.views_to_move(node.all_input_nodes[0], before)
        return None if earlier is None else [*earlier, node]
