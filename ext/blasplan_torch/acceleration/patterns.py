"""Finding products and their epilogues in the graph of a `forward`."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import fx

from . import fusions
from .recording import read_global

Path = tuple[str, ...]  # attributes from the module on, after "self", or from a global on


class Parts(NamedTuple):
    """What is known about the things that a `forward` calls."""

    layers: frozenset[Path]
    activations: frozenset[Path]
    dropouts: frozenset[Path]


class Match(NamedTuple):
    fusion: Callable[..., Any]
    arguments: tuple[Any, ...]
    nodes: list[fx.Node]  # that it replaces, with the result's last


def _is(node: Any, target: Any) -> bool:
    return isinstance(node, fx.Node) and node.target is target


def path_of(node: Any) -> Path | None:
    if _is(node, read_global):
        return (node.args[1],)
    if _is(node, getattr) and (start := path_of(node.args[0])):
        return (*start, node.args[1])
    return ("self",) if isinstance(node, fx.Node) and node.target == "module_" else None


def callees(graph: fx.Graph) -> set[Path]:
    calls = [node for node in graph.nodes if _is(node, operator.call)]
    return {path for node in calls if (path := path_of(node.args[0]))}


def _calls(node: Any, paths: frozenset[Path], with_keywords: bool = False) -> bool:
    """Whether a node calls one of these on a single input."""
    if not _is(node, operator.call) or len(node.args) != 2 or path_of(node.args[0]) not in paths:
        return False
    is_constant = not any(isinstance(x, fx.Node) for x in node.kwargs.values())
    return not node.kwargs or (with_keywords and is_constant)


def _either_order(node: fx.Node, target: Any) -> list[tuple[Any, Any]]:
    return [node.args, node.args[::-1]] if node.target is target else []


def _halves(gate: Any, up: Any) -> list[fx.Node]:
    """The nodes from `whole` on, if these are `whole.chunk(2, -1)`."""
    if not (_is(gate, operator.getitem) and _is(up, operator.getitem)):
        return []
    chunks = gate.args[0]
    if (gate.args[1], *up.args) != (0, chunks, 1) or not _is(chunks, operator.call):
        return []
    method, *arguments = chunks.args
    is_last_axis = (arguments, chunks.kwargs) in (([2, -1], {}), ([2], {"dim": -1}))
    is_chunk = is_last_axis and _is(method, getattr) and method.args[1] == "chunk"
    return [method.args[0], method, chunks, gate, up] if is_chunk else []


def _gates(node: fx.Node, parts: Parts) -> Iterator[Match]:
    for act, up in _either_order(node, operator.mul):
        if not _calls(act, parts.activations, True):
            continue
        function, gate = act.args
        if _calls(gate, parts.layers) and _calls(up, parts.layers) and gate.args[1] is up.args[1]:
            arguments = gate.args[0], up.args[0], function, act.kwargs, gate.args[1]
            yield Match(fusions.gated, arguments, [gate, up, act, node])
        elif (nodes := _halves(gate, up)) and _calls(nodes[0], parts.layers):
            layer, x = nodes[0].args
            yield Match(fusions.halved, (layer, function, act.kwargs, x), [*nodes, act, node])


def _activations(node: Any, parts: Parts) -> Iterator[Match]:
    if _calls(node, parts.activations, True) and _calls(product := node.args[1], parts.layers):
        layer, x = product.args
        yield Match(fusions.activated, (layer, node.args[0], node.kwargs, x), [product, node])


def _residuals(node: fx.Node, parts: Parts) -> Iterator[Match]:
    for last, residual in _either_order(node, operator.add):
        dropout, product = last.args if _calls(last, parts.dropouts) else (None, last)
        if _calls(product, parts.layers) and isinstance(residual, fx.Node) and residual is not last:
            layer, x = product.args
            nodes = [product, last, node] if dropout else [product, node]
            yield Match(fusions.added, (layer, dropout, x, residual), nodes)


def _is_closed(match: Match) -> bool:
    """Whether no other node needs a value of these, or runs between them and might change one."""
    *inner, last = match.nodes
    if not all(user in match.nodes for node in inner for user in node.users):
        return False
    if any(node in inner for node in match.arguments if isinstance(node, fx.Node)):
        return False
    node = min(inner)
    while (node := node.next) is not last:
        if node not in inner and path_of(node) is None:
            return False
    return True


def fuse(graph: fx.Graph, parts: Parts) -> list[fx.Node]:
    """Replace each pattern by one node, and return those."""
    made = []
    for finder in (_gates, _activations, _residuals):
        for node in list(graph.nodes):
            if match := next(filter(_is_closed, finder(node, parts)), None):
                with graph.inserting_after(node):
                    made.append(graph.call_function(match.fusion, match.arguments))
                node.replace_all_uses_with(made[-1])
                for each in sorted(match.nodes, reverse=True):
                    graph.erase_node(each)
    return made
