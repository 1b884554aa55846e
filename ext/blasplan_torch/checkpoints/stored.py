"""A checkpoint as if it were plain: the tensors of a quantized layer are one weight."""

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import blasplan as bp

from ..formats import native
from ..formats.layer import Config, Layer, refuse
from ..formats.methods import Method, method_of, read_layer
from ..tensors.quantized import Repacked
from .folder import Entry
from .joining import joined


class Stored(NamedTuple):
    """A tensor, under the key that a plain checkpoint has for it."""

    keys: tuple[str, ...]  # those in the files that it stands for
    nbytes: int
    is_quantized: bool
    read: Callable[[torch.device], Tensor | Repacked]  # a quantized weight is `(..., N, K)`
    unread: tuple[str, ...] = ()  # those of its keys that it has no use for, though they may matter
    shape: tuple[int, ...] | None = None  # if that is known before it is read


def _plain(key: str, entry: Entry) -> Stored:
    return Stored((key,), entry.nbytes, False, lambda x: entry.read().to(x), (), entry.shape)


def _stacked(layer: Layer, config: Config) -> Repacked:
    """From tensors that have a first axis for the experts, unless all of them share one."""
    count, tensors = len(max(layer.tensors.values(), key=Tensor.numel)), layer.tensors
    if method_of(config).is_transposed:
        tensors = {part: x.mT if x.ndim == 3 else x for part, x in tensors.items()}
    matrices = []
    for i in range(count):
        own = {part: x[i] if x.shape[:1] == (count,) else x for part, x in tensors.items()}
        matrices.append(read_layer(Layer(own, layer.name, layer.stem), config)[0])
    rows = torch.arange(count * matrices[0].weight.shape[0]).view(count, -1)
    return joined(matrices, rows, torch.float32) or refuse("experts that differ so", "like ones")


def _read(key: str, parts: Mapping[str, Entry], config: Config, device: torch.device) -> Repacked:
    tensors = {part: entry.read().to(device, copy=True) for part, entry in parts.items()}
    name = key.removesuffix(".weight")
    is_fused = name == key  # then its parts are spelled as in `down_proj_weight_scale_2`
    stem = ".weight" if not is_fused else "_weight" if "weight_scale_2" in parts else ""
    layer = Layer(tensors, name, stem)
    is_stack = is_fused or any(x.ndim == 3 for x in tensors.values())
    try:
        if is_stack and not native.is_native(config):
            return _stacked(layer, config)
        return read_layer(layer, config)[0]
    except bp.UnsupportedError as error:
        raise bp.UnsupportedError(error.reason, f"{name}: {error}") from None


def _owner(key: str, names: Container[str]) -> str:
    """The longest of the names that the key lies under, if any."""
    name = key.rpartition(".")[0]
    while name and name not in names:
        name = name.rpartition(".")[0]
    return name


def _layers(
    entries: Mapping[str, Entry], method: Method, is_own: Callable[[str], bool]
) -> dict[str, dict[str, str]]:
    """The keys of each layer's tensors, by their ends. Its bias is left to the model."""
    ends = tuple(f".{part}" for part in (*method.parts, "weight"))
    names = {
        key.removesuffix(next(filter(key.endswith, ends)))
        for key, entry in entries.items()
        if key.endswith(ends)
        and (len(entry.shape) > 1 if key.endswith(".weight") else not is_own(key))
    }
    names = {name for name in names if not _owner(name, names) or is_own(f"{name}.weight")}
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for key in entries:
        name = _owner(key, names)
        part = key.removeprefix(f"{name}.")
        if name and part != "bias" and (part == "weight" or not is_own(key)):
            layers[f"{name}.weight"][part] = key
    return layers


def _experts(entries: Mapping[str, Entry], method: Method) -> dict[str, dict[str, str]]:
    """Likewise for experts in one tensor, such as `down_proj_blocks` and `down_proj_scales`."""
    names = {
        key.removesuffix("_blocks").removesuffix("_packed").removesuffix("_scales")
        for key, entry in entries.items()
        if len(entry.shape) > 2 and not entry.is_plain and "experts" in key
    }
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for name in [x for x in names if not any(x.startswith(f"{other}_") for other in names)]:
        for key in entries:
            end = key.removeprefix(name)
            if key == name or (key.startswith(f"{name}_") and end != "_bias"):
                is_whole = end.startswith("_weight") or end[1:] in method.harmless
                found[name][end[1:] if is_whole else f"weight{end}"] = key
    return found


def gathered(
    entries: Mapping[str, Entry], config: Config | None, is_own: Callable[[str], bool]
) -> dict[str, Stored]:
    """`is_own` says whether the model has a tensor for a key as it is."""
    if config is None:
        return {key: _plain(key, entry) for key, entry in entries.items()}
    method, stored, rest = method_of(config), {}, dict(entries)
    finders: Any = functools.partial(_layers, is_own=is_own), _experts
    for find in [native.weights_among] if native.is_native(config) else finders:
        for name, keys in find(rest, method).items():
            parts = {part: rest.pop(key) for part, key in keys.items()}
            weight, others = parts.get("weight"), parts.keys() - {"weight", *method.harmless}
            if weight and weight.is_plain and others.isdisjoint(method.parts):
                unread = tuple(sorted(keys[part] for part in others))
                stored[name] = _plain(name, weight)._replace(keys=(*keys.values(),), unread=unread)
            else:
                nbytes = sum(entry.nbytes for entry in parts.values())
                read = functools.partial(_read, name, parts, config)
                stored[name] = Stored((*keys.values(),), nbytes, True, read)
    return {key: _plain(key, entry) for key, entry in rest.items()} | stored
