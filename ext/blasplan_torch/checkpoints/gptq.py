"""GPTQ: codes packed along K, zero points packed along N, and a group for each column."""

from .layer import (
    FLOATS,
    WORDS,
    Config,
    Layer,
    Repacked,
    blocks,
    group_size,
    mapping,
    matches,
    one_of,
)
from .packing import integers, unpacked

PARTS = "qweight", "qzeros", "scales", "g_idx"


def _settings(config: Config, name: str) -> Config:
    """The first pattern of `dynamic` that matches a layer's name overrides the model's settings."""
    for pattern, changes in mapping(config.get("dynamic") or {}, "dynamic").items():
        if name and not pattern.startswith("-:") and matches(pattern.removeprefix("+:"), name):
            return {**config, **mapping(changes, f"{pattern!r} in dynamic")}
    return config


def read(layer: Layer, config: Config) -> Repacked:
    config = _settings(config, layer.name)
    bits = one_of(config.get("bits"), "bits", (4, 8))
    version = config.get("checkpoint_format") or config.get("format") or "gptq"
    version = "marlin" if config.get("is_marlin_format") else version
    one_of(version, "checkpoint_format", ("gptq", "gptq_v2"))

    words = layer.take("qweight", WORDS, (None, None))
    k, n = len(words) * 32 // bits, words.shape[1]
    size = group_size(config.get("group_size", 128), k)
    count = blocks(k, size)
    because = f"a {bits}-bit qweight of {tuple(words.shape)} in groups of {size}"
    scales = layer.take("scales", FLOATS, (count, n), because)
    zeros = unpacked(layer.take("qzeros", WORDS, (count, blocks(n * bits, 32)), because), bits)
    if version == "gptq":  # it stores one less, and so a zero point of 0 as the highest code
        zeros = (zeros + 1) & (1 << bits) - 1
    has_groups = config.get("desc_act") or "g_idx" in layer.tensors
    groups = layer.groups("g_idx", k, count, because) if has_groups else None
    return integers(unpacked(words.T, bits), bits, scales.T, zeros[:, :n].T, size, groups)
