"""compressed-tensors: signed integers, packed along K or one to a byte, FP8, NVFP4 and MX."""

import torch
from torch import Tensor

import blasplan as bp

from . import microscaling, settings
from .layer import (
    FLOATS,
    FP8,
    INDICES,
    WORDS,
    Config,
    Layer,
    Repacked,
    blocks,
    extents,
    group_size,
    mapping,
    matches,
    one_of,
    positive,
    refuse,
)
from .packing import floats, integers, unpacked

PARTS = "weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx"
_PACKED = "pack-quantized"
_FORMATS = _PACKED, "float-quantized", "int-quantized", "naive-quantized"
_MICROSCALED = {"nvfp4-pack-quantized": 4, "mxfp4-pack-quantized": 4, "mxfp8-quantized": 8}  # bits


def _closeness(group: Config, name: str) -> int:
    """A target that names a layer counts for more than a pattern, and that more than a class."""
    targets = group.get("targets") or []
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise ValueError(f"targets is {targets!r}, but must be a list of names")
    if not name:
        return 0
    patterns = [target[3:] for target in targets if target.startswith("re:")]
    is_matched = any(matches(pattern, name) for pattern in patterns)
    return 3 if name in targets else 2 if is_matched else int("Linear" in targets)


def _candidates(config: Config, name: str) -> dict[str, Config]:
    """The groups that may hold this layer. Without its name, that is all of them."""
    given = mapping(config.get("config_groups"), "config_groups")
    groups = {key: group for key, group in given.items() if mapping(group, key).get("weights")}
    if not groups:
        raise ValueError("none of the config_groups has quantized weights")
    ranks = {key: _closeness(group, name) for key, group in groups.items()}
    return {key: group for key, group in groups.items() if ranks[key] == max(ranks.values())}


def _block(weights: Config, k: int) -> tuple[int, int] | None:
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategies = "tensor", "channel", "group", "block"
    strategy = one_of(weights.get("strategy") or implied, "strategy", strategies)
    if strategy == "block":
        return extents(weights.get("block_structure"), "block_structure")
    return None if strategy == "tensor" else (1, group_size(size if strategy == "group" else -1, k))


def _unsigned(x: Tensor, bits: int, label: str) -> Tensor:
    if x.min() < -(1 << bits - 1) or x.max() > (1 << bits - 1) - 1:
        raise ValueError(f"{label} has values that do not fit in {bits} bits")
    return x.view(torch.uint8) + (1 << bits - 1)


def _codes(layer: Layer, bits: int, is_packed: bool) -> Tensor:
    if not is_packed:
        codes = layer.take("weight", (torch.int8,), (None, None))
        return _unsigned(codes, bits, layer.label("weight"))
    shape = layer.take("weight_shape", INDICES, (2,)).tolist()
    n, k = extents(shape, layer.label("weight_shape"))
    because = f"{bits} bits and a weight_shape of {(n, k)}"
    words = layer.take("weight_packed", WORDS, (n, blocks(k * bits, 32)), because)
    return unpacked(words, bits)[:, :k]


def _zeros(layer: Layer, bits: int, grid: tuple[int, ...] | None, because: str) -> Tensor:
    """They are packed along N, except by older releases and for a whole tensor or blocks."""
    part = "weight_zero_point"
    if grid and layer.take(part, (*WORDS, torch.int8)).dtype in WORDS:
        words = layer.take(part, WORDS, (blocks(grid[0] * bits, 32), grid[1]), because)
        return unpacked(words.T, bits)[:, : grid[0]].T
    return _unsigned(layer.grid(part, (torch.int8,), grid, because), bits, layer.label(part))


def _groups(layer: Layer, weights: Config, k: int, count: int, because: str) -> Tensor | None:
    part = "weight_g_idx"
    is_reordered = weights.get("actorder") in (True, "group", "dynamic") and count > 1
    if not is_reordered and (
        part not in layer.tensors or bool((layer.take(part, INDICES) == -1).all())  # never set
    ):
        return None
    return layer.groups(part, k, count, because)


def _microscaled(layer: Layer, weights: Config, format: str) -> Repacked:
    bits = one_of(weights.get("num_bits", 8), f"num_bits in {format}", (_MICROSCALED[format],))
    one_of(weights.get("type", "int"), f"type in {format}", ("float",))
    one_of(weights.get("symmetric", True), f"symmetric in {format}", (True,))
    size = weights.get("group_size")
    if format.startswith("nvfp4"):
        parts = "weight_packed", "weight_global_scale"
        return microscaling.nvfp4(layer, *parts, positive(size, "group_size"), divides=True)
    one_of(size, f"group_size in {format}", (32,))
    return microscaling.mx(layer, "weight_packed" if bits == 4 else "weight", "weight_scale", bits)


def _read_as(layer: Layer, group: Config, format: str | None) -> Repacked:
    weights = group["weights"]
    is_float = one_of(weights.get("type", "int"), "type", ("int", "float")) == "float"
    format = one_of(group.get("format") or format, "format", (*_FORMATS, *_MICROSCALED))
    if format and format in _MICROSCALED:
        return _microscaled(layer, weights, format)
    bits = one_of(weights.get("num_bits", 8), "num_bits", (8,) if is_float else (4, 8))
    if is_float:
        values = layer.take("weight", FP8, (None, None))
    else:
        values = _codes(layer, bits, format == _PACKED)
    n, k = values.shape
    block = _block(weights, k)
    grid = tuple(map(blocks, (n, k), block)) if block else None
    because = f"a weight of {(n, k)} in blocks of {block or (n, k)}"
    scales = layer.grid("weight_scale", FLOATS, grid, because)
    groups = _groups(layer, weights, k, scales.shape[1], because)
    has_zeros = not weights.get("symmetric", True) or "weight_zero_point" in layer.tensors
    if is_float:
        has_offsets = has_zeros and bool(layer.take("weight_zero_point", None).float().any())
        if has_offsets or groups is not None:
            refuse("FP8 with a weight_zero_point or a weight_g_idx", "those for integers")
        return floats(values, scales, block)
    height, size = block or (n, k)
    rows = torch.arange(n, device=values.device) // height
    zeros = _zeros(layer, bits, grid, because)[rows] if has_zeros else None
    return integers(values, bits, scales[rows], zeros, size, groups)


def _meaning(x: bp.QuantScheme, shape: tuple[int, ...]) -> tuple[object, ...]:
    store = "runs" if x.store == "halves" else x.store  # a block of 32 is one run
    return x.value, x.scale, x.global_scale, x.block_dims(shape), store


def _as_saved(found: Repacked, fields: Config) -> Repacked:
    """Several schemes may name the same arrays. `save_pretrained` notes which the weight had."""
    old = found.weight
    try:
        scheme = bp.QuantScheme(**fields)
        if _meaning(scheme, old.shape) != _meaning(old.scheme, old.shape):
            return found
    except (TypeError, ValueError) as error:
        raise ValueError(f"blasplan_schemes has no scheme for this weight: {error}") from None
    scales = old.scales.reshape(scheme.scales_shape(old.shape))
    arrays = old.values, scales, scheme
    weight = bp.Quantized(
        *arrays, dtype=old.dtype, global_scale=old.global_scale, zero_points=old.zero_points
    )
    return found._replace(weight=weight)


def read(layer: Layer, config: Config) -> Repacked:
    sparsity = mapping(config.get("sparsity_config") or {}, "sparsity_config")
    settings.check(sparsity, settings.SPARSITY, "sparsity_config")
    found, errors = {}, {}
    for key, group in _candidates(config, layer.name).items():
        settings.check(group, settings.CONFIG_GROUP, f"{key} of config_groups")
        settings.check(mapping(group["weights"], "weights"), settings.WEIGHTS, f"{key}'s weights")
        try:
            found[key] = _read_as(layer, group, config.get("format"))
        except (ValueError, bp.UnsupportedError) as error:
            errors[key] = error
    if not found and len(errors) == 1:
        raise errors.popitem()[1]
    if not found:
        causes = "; ".join(f"in {key}, {error}" for key, error in errors.items())
        raise ValueError(f"the layer fits none of the config_groups: {causes}")
    if len({repacked.weight.scheme for repacked in found.values()}) > 1:
        raise ValueError(
            f"{layer.label('weight_scale')} fits the config_groups {list(found)}, which differ; "
            "leave only the layer's own group in the configuration"
        )
    key, repacked = found.popitem()
    notes = mapping(config.get("blasplan_schemes") or {}, "blasplan_schemes")
    return _as_saved(repacked, notes[key]) if key in notes else repacked
