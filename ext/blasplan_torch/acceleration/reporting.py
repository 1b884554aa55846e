"""`report`."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from blasplan.frontend import ALIGNMENT

from .. import takeover
from ..checkpoints.models import is_conv1d
from ..holding import Holder
from ..linear import Linear
from ..subclasses import BARE
from . import experts, fusions, joining, probing
from .accelerating import mixin_for
from .blocks import Block, Sequence, Site, resolve
from .layers import Taken, activates_apart, is_layer, is_left_bare, is_open, least_input
from .mixing import is_parametrized
from .quantizing import WHY_PLAIN

_HEADER = "Module", "Count", "Shape", "Runs as", "Why"
_WATCHED = "not fused, as a hook, an adapter or a parametrization needs the separate calls"
_FEWER = "fewer launches"
Note = tuple[str, str]  # what a layer is fused with, and why or why not


def _joined(layers: list[Any], what: str) -> Note:
    if not all(map(is_open, layers)):
        return "", _WATCHED
    if joining.joint_of(layers) is None:
        return "", f"not joined, as {joining.obstacle(layers) or 'their weights were replaced'}"
    return what, _FEWER


def _of_site(block: nn.Module, site: Site) -> Iterator[tuple[Any, Note]]:
    layer, *others = callees = [resolve(block, path) for path in site.callees]
    name = "residual" if site.fusion is fusions.added else probing.proven(others[-1], site.keywords)
    if site.fusion is fusions.gated:
        note = _joined(callees[:2], f"one product, gated by {name}") if name else ("", _WATCHED)
        yield from ((x, note) for x in callees[:2])
    elif not (name and site.fusion is fusions.activated and activates_apart(layer, name)):
        kind = "gate " * (site.fusion is fusions.halved)
        yield layer, _of_layer_and(layer, name and f"{name} {kind}fused")


def _of_layer_and(layer: Any, what: str | None) -> Note:
    return (what, _FEWER) if what and is_open(layer) else ("", _WATCHED)


def _of_siblings(layers: dict[str, Any]) -> Iterator[tuple[Any, Note]]:
    is_joined, why = _joined(list(layers.values()), "one product")
    for name, layer in layers.items():
        is_batched = is_joined and layer._siblings.batch
        others = ", ".join(x for x in list(layers)[-(is_batched or 0) :] if x != name)
        what = f"one product with {others}" + " for one row" * (not is_batched)
        yield layer, (is_joined and what, why)


def _notes(module: Any) -> Iterator[tuple[Any, Note]]:
    if isinstance(module, Sequence):
        for layer, after in itertools.pairwise(module._modules.values()):
            if (
                is_layer(layer)
                and (name := probing.proven(after))
                and not activates_apart(layer, name)
            ):
                yield layer, _of_layer_and(layer, f"{name} fused")
    elif isinstance(module, Block):
        for site in module._sites:
            yield from _of_site(module, site)
        for names in module._groups:
            yield from _of_siblings({name: module._modules.get(name) for name in names})


def _of_experts(module: Any) -> tuple[str, str, str]:
    first = getattr(module, experts.weight_names(module)[0])
    is_packed = isinstance(first, Holder)
    shape = " x ".join(map(str, (first.weight if is_packed else first).shape))
    if (used := module.config._experts_implementation) != experts.NAME:
        return shape, "torch", f"the experts implementation is {used}"
    name = experts.fused_activation(module)
    way = f"ragged products{f' in {first._scheme}' if is_packed else ''}"
    way += f", {name} {'gate ' * module.has_gate}fused" if name else ""
    if is_packed:
        return shape, way, "less memory to read"
    if not takeover.is_served(first):
        return shape, "torch", "it is not on a GPU"
    if first.itemsize > 2:
        return shape, "torch", "ragged products gain in 16 bits, or under autocast"
    return shape, way, "no gathered or ungated copy is written"


def _of_layer(layer: Any, note: Note) -> tuple[str, str, str]:
    if is_parametrized(layer) and not isinstance(layer, Holder | Linear):
        names = ("nx", "nf") if is_conv1d(layer) else ("in_features", "out_features")
        return " to ".join(str(getattr(layer, x)) for x in names), "torch", "it is parametrized"
    weight = layer.weight
    sides = (
        weight.shape[:: 1 if is_conv1d(layer) else -1] if not nn.parameter.is_lazy(weight) else ()
    )
    shape, (fusion, why) = " to ".join(map(str, sides)), note
    few = "torch's for few rows" * bool(least_input(layer))
    if isinstance(layer, Holder):
        way, whys = f"blasplan in {layer._scheme}", ["less memory to read", why]
    elif isinstance(layer, Linear):
        way, whys = "blasplan", ["it is a blasplan_torch.Linear"]
    elif not isinstance(layer, Taken):
        return shape, "torch", "not accelerated" if mixin_for(layer) else "it has its own forward"
    elif type(weight) not in BARE:
        return shape, "torch", f"its weight is a {type(weight).__name__}"
    elif not takeover.is_served(weight):
        way, whys = "torch", ["it is not on a GPU"]
        fusion = fusion and f"then {fusion}"
    elif weight.itemsize == 2 and any(n * 2 % ALIGNMENT for n in sides):
        way, whys = "blasplan", ["torch is slow on unaligned rows", why]
    elif fusion:
        way, whys = "blasplan", [why, few]
    elif is_left_bare(layer):
        way, whys = "torch", ["its kernel is the best for these widths", why]
    else:
        way, whys = "blasplan", ["planned for its shape, in inference", why, few]
    return shape, ", ".join(filter(None, [way, fusion])), "; ".join(filter(None, whys))


def report(model: nn.Module) -> str:
    """A table of how each linear layer and each layer of experts runs now, and why."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    notes = {id(layer): note for module in model.modules() for layer, note in _notes(module)}
    rows: Counter[tuple[str, ...]] = Counter()
    names: dict[tuple[str, ...], str] = {}
    for name, module in model.named_modules():
        if experts.is_experts(module):
            shape, way, why = _of_experts(module)
        elif isinstance(module, nn.Linear) or is_conv1d(module):
            note = notes.get(id(module), ("", _WATCHED if name.endswith("base_layer") else ""))
            shape, way, why = _of_layer(module, note)
        else:
            continue
        if plain := vars(module).get(WHY_PLAIN):
            why += f"; not quantized, as {plain}"
        row = re.sub(r"(?<![^.])\d+(?![^.])", "*", name), shape, way, why
        rows[row] += 1
        names[row] = row[0] if row in names else name or "(the model)"
    lines = [_HEADER, *[(names[row], str(count), *row[1:]) for row, count in rows.items()]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
