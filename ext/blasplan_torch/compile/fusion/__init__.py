"""The graph pass. It runs on Inductor's functional graph, after the user's passes and its own."""

import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import fx

import blasplan as bp

from ... import _private, policy
from . import costs, matching
from .graph import Places, product_at
from .rewriting import Fusion, rewrite


def _fusions(graph: fx.Graph, takes_torchs: bool) -> Iterator[Fusion]:
    """Those that gain. No product is in two of them."""
    places = Places(graph)
    found = [product_at(node, takes_torchs) for node in graph.nodes]
    free = {x.result: x for x in found if x and costs.is_on_gpu(x)}
    groups: list[Fusion] = []

    def keep(*fusions: Fusion, instead_of: Fusion | None = None) -> bool:
        nodes = [node for x in fusions for node in x.nodes]
        if not (places.are_together(nodes) and costs.gains(fusions, instead_of)):
            return False
        for product in [product for x in fusions for product in x.products]:
            free.pop(product.result, None)
        groups[:] = [*[x for x in groups if x is not instead_of], *fusions]
        return True

    for fusion in matching.activations(graph, free):
        keep(fusion)
    for fusion in matching.siblings(free, places):
        keep(fusion)
    for fusion in [*groups, *[Fusion([x], [x.result], x.nodes) for x in free.values()]]:
        is_kept = any(x is fusion for x in groups)
        is_open = is_kept or fusion.products[0].result in free
        if is_open and (pair := matching.with_norm(fusion, free)):
            keep(*pair, instead_of=fusion if is_kept else None)
    for fusion in matching.residuals(graph, free):
        keep(fusion)
    yield from groups


def _run(takes_torchs: bool, module: fx.GraphModule) -> None:
    if not _private.allows_rewrites():
        return
    # Our operator takes the host longer than the calls of cuBLAS that it would replace.
    takes_torchs &= policy.is_captured()
    rewrite(module.graph, [*_fusions(module.graph, takes_torchs)])


@functools.cache
def _digest() -> str:
    """Of the code that decides what a graph becomes, and that reads the operator's constants."""
    here = Path(__file__).parent
    paths = sorted([*here.glob("*.py"), *here.parent.glob("*.py")])
    return hashlib.sha256(b"".join([path.read_bytes() for path in paths])).hexdigest()


def request(device: torch.device, takes_torchs: bool, is_for_graph: bool) -> None:
    """For the frame that is being traced. `takes_torchs` includes torch's own products."""
    key = bp.__version__, _digest(), repr(policy.machine_of(device)), takes_torchs, is_for_graph
    run = functools.partial(_run, takes_torchs)
    _private.add_graph_pass(device.type, run, key, replaces=takes_torchs)
