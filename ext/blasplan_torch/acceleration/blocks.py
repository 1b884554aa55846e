"""Modules that call linear layers, with a `forward` that fuses those calls.

The compiler always gets the original `forward`, in which it fuses for itself.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, fx, nn

from . import fusions, patterns, probing, sharing
from .bytecode import calls_on_one_input
from .joining import join
from .layers import (
    SharingQuantized,
    TakenLinear,
    activates_apart,
    is_layer,
    is_left_bare,
    least_input,
)
from .mixing import Mixin, may_mix, mix, original_class
from .patterns import Parts, Path
from .recording import record

Names = tuple[str, ...]
_is_traced = torch.compiler.is_dynamo_compiling


class Plan(NamedTuple):
    """What a block's class is made from."""

    parts: Parts | None = None  # if its forward is recorded
    siblings: tuple[Names, ...] = ()


class Site(NamedTuple):
    """One fusion in a block, by the paths of what it calls."""

    fusion: Callable[..., Any]
    callees: list[Path]
    keywords: dict[str, Any]
    takes_input: bool  # its layers are called on the block's first argument


def resolve(module: nn.Module, path: Path) -> Any:
    """What a path names. Only modules and namespaces are searched, so no property is run."""
    scope = getattr(original_class(module).forward, "__globals__", {})
    found = module if path[0] == "self" else scope.get(path[0])
    for name in path[1:]:
        found = getattr(found, "__dict__", {}).get("_modules", {}).get(name, _own(found, name))
    return found


def _own(owner: Any, name: str) -> Any:
    return getattr(owner, "__dict__", {}).get(name)


def _is_activation(x: Any) -> bool:
    return probing.examine(x) if isinstance(x, nn.Module) else probing.proven(x) is not None


@functools.cache
def _fused_graph(forward: Any, parts: Parts) -> tuple[fx.Graph | None, list[Site]]:
    graph, sites = record(forward), []
    for node in patterns.fuse(graph, parts) if graph else []:
        count = {fusions.gated: 3}.get(node.target, 2)  # type: ignore[arg-type]
        paths = [path for x in node.args[:count] if (path := patterns.path_of(x))]
        keywords = next((dict(x) for x in node.args if isinstance(x, dict)), {})
        x = node.args[2 if node.target is fusions.added else -1]
        takes_input = x in node.graph.find_nodes(op="placeholder")[2:3]
        sites.append(Site(node.target, paths, keywords, takes_input))  # type: ignore[arg-type]
    return graph, sites


def _replaying(original: Any, graph: fx.Graph) -> Any:
    run, scope = type(fx.GraphModule({}, graph)).forward, original.__globals__

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_traced() or (
            args and type(args[0]) is Tensor and args[0].numel() < self._least_input
        ):
            return original(self, *args, **kwargs)
        return run(None, scope, self, *args, **kwargs)

    return forward


def _with_siblings(original: Any) -> Any:
    current = sharing.current

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() or _is_traced():
            return original(self, *args, **kwargs)
        outer = current.call
        try:
            current.call = self._modules, {}
            return original(self, *args, **kwargs)
        finally:
            current.call = outer

    return forward


def _layers(module: nn.Module, groups: tuple[Names, ...]) -> Iterator[list[Any]]:
    for names in groups:
        layers = [module._modules.get(name) for name in names]
        if all(map(is_layer, layers)):
            yield layers


def _least_input(block: nn.Module, site: Site) -> float:
    """The elements of the block's first argument under which a site changes nothing."""
    layer, *others = [resolve(block, path) for path in site.callees]
    if not site.takes_input:
        return 0
    if site.fusion is fusions.added:
        return least_input(layer)
    name = probing.proven(others[-1], site.keywords)
    if name is None or not probing.is_one_kernel(others[-1]):
        return 0
    is_apart = site.fusion is fusions.activated and activates_apart(layer, name)
    return math.inf if is_apart else least_input(layer)


class Block(Mixin):
    # Below this the original `forward` runs: even to find that a site does not gain would slow a
    # model that waits for the host.
    _least_input: float = 0
    _sites: ClassVar[list[Site]]
    _groups: ClassVar[tuple[Names, ...]]

    @classmethod
    def _members(cls, base: type[nn.Module], plan: Plan) -> dict[str, Any]:
        graph, sites = _fused_graph(base.forward, plan.parts) if plan.parts else (None, [])
        forward = _replaying(base.forward, graph) if graph else base.forward
        if plan.siblings:
            forward = _with_siblings(forward)
        if forward is not base.forward:
            forward = functools.wraps(base.forward)(forward)
        return {"forward": forward, "_sites": sites, "_groups": plan.siblings}

    def _prepare(self) -> None:
        self._least_input = min([_least_input(self, site) for site in self._sites], default=0)
        gates = [site.callees[:2] for site in self._sites if site.fusion is fusions.gated]
        groups = [[resolve(self, path) for path in paths] for paths in gates]
        for layers in (*groups, *_layers(self, self._groups)):
            if all(map(is_layer, layers)):
                join(layers)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if all(vars(child) for child in self.children()):  # else a cycle of references leads here
            self._prepare()


class Sequence(Mixin):
    """An `nn.Sequential`, whose members may change at any time."""

    def forward(self, input: Any) -> Any:
        if _is_traced():
            return super().forward(input)
        modules: list[Any] = list(self._modules.values())[::-1]
        while modules:
            module = modules.pop()
            if modules and is_layer(module) and probing.proven(modules[-1]):
                input = fusions.activated(module, modules.pop(), {}, input)
            else:
                input = module(input)
        return input


def _parts(module: nn.Module, forward: Any) -> Parts | None:
    if (graph := record(forward)) is None:
        return None
    found = {path: resolve(module, path) for path in patterns.callees(graph)}
    tests = is_layer, _is_activation, lambda x: type(x) is nn.Dropout
    parts = Parts(*[frozenset(path for path, x in found.items() if test(x)) for test in tests])
    return parts if _fused_graph(forward, parts)[1] else None


def _siblings(module: Any, forward: Any, taken: set[str]) -> Iterator[Names]:
    """Those of the commonest width come last, as they can be a batch."""
    children = module._modules
    names = [name for name, x in children.items() if is_layer(x) and isinstance(x, nn.Linear)]
    names = [name for name in names if not is_left_bare(children[name])]
    for run in calls_on_one_input(forward, names):
        run = [name for name in dict.fromkeys(run) if name not in taken]
        if len(run) > 1:
            taken.update(run)
            widths = [children[name].out_features for name in run]
            common = max(widths, key=widths.count)
            yield tuple(sorted(run, key=lambda name: children[name].out_features == common))


def _introduce(layers: list[Any], names: Names) -> None:
    """Sharing takes the host as long as one launch. Quantized layers are for the device's sake."""
    batch = [x for x in layers if x.out_features == layers[-1].out_features]
    for layer in layers:
        is_plain = isinstance(layer, TakenLinear)
        is_batched = layer in batch and len(batch) > 1 + is_plain
        if not is_plain:
            mix(layer, SharingQuantized)
        layer._siblings = sharing.Siblings(names, len(batch) * is_batched)


def fuse_within(module: nn.Module) -> None:
    """Fuse what a module's own `forward` does with its layers."""
    forward = original_class(module).forward
    if not may_mix(module) or not any(map(is_layer, module.children())):
        return
    if forward is nn.Sequential.forward:
        pairs = itertools.pairwise(module._modules.values())
        if [after for layer, after in pairs if is_layer(layer) and _is_activation(after)]:
            mix(module, Sequence)
        return
    parts = _parts(module, forward)
    sites = _fused_graph(forward, parts)[1] if parts else []
    siblings = tuple(_siblings(module, forward, {path[-1] for x in sites for path in x.callees}))
    if parts or siblings:
        for names in siblings:
            _introduce([module.get_submodule(name) for name in names], names)
        mix(module, Block, Plan(parts, siblings))
