"""The formats, by the `quant_method` of a model's `quantization_config`."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from . import (
    awq,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gptq,
    microscaling,
    modelopt,
    native,
    settings,
)
from .layer import FLOATS, Config, Layer, Repacked, mapping, matches, one_of, refuse_unread


class Method(NamedTuple):
    parts: tuple[str, ...]  # the tensors that only a quantized layer has
    read: Callable[[Layer, Config], Repacked]
    known: settings.Settings
    harmless: tuple[str, ...] = ()  # the tensors that a layer may have, and does not need
    is_transposed: bool = False  # whether a tensor of all the experts is `(G, K, N)`


# These only say how to round activations and the KV cache, which are left as they are.
_ACTIVATIONS = (
    *(f"{x}_scale" for x in ("input", "output", "activation", "q", "k", "v", "kv")),
    *(f"{x}_{part}" for x in ("input", "output") for part in ("zero_point", "global_scale")),
)
_METHODS = {
    "gptq": Method(gptq.PARTS, gptq.read, settings.GPTQ),
    "awq": Method(awq.PARTS, awq.read, settings.AWQ),
    "compressed-tensors": Method(
        compressed_tensors.PARTS,
        compressed_tensors.read,
        settings.COMPRESSED_TENSORS,
        (*_ACTIVATIONS, "weight_shape"),
    ),
    **dict.fromkeys(
        ("fp8", "fbgemm_fp8", "mxfp8"), Method(fp8.PARTS, fp8.read, settings.FP8, _ACTIVATIONS)
    ),
    "mxfp4": Method(microscaling.GPT_OSS_PARTS, microscaling.read_gpt_oss, settings.MXFP4),
    "modelopt": Method(
        modelopt.PARTS, modelopt.read, settings.MODELOPT, (*_ACTIVATIONS, "k_bias", "v_bias"), True
    ),
    "blasplan": Method(native.PARTS, native.read, native.SETTINGS),
    "bitsandbytes": Method(bitsandbytes.PARTS, bitsandbytes.read, settings.BITSANDBYTES),
}


def check_known(unused: Iterable[str]) -> None:
    """Of the keys that a model has no place for, none is a part of a quantized weight."""
    ends = [f".{part}" for method in _METHODS.values() for part in method.parts]
    ends += [f"_proj_{part}" for part in ("blocks", "scale", "scale_inv", "weight_scale")]
    if found := [key for key in unused if key.endswith(tuple(ends))]:
        raise ValueError(
            f"the checkpoint has {min(found)}, but no quantization_config that says what it means"
        )


def method_of(config: Config) -> Method:
    """The format, if all of its settings are understood."""
    mapping(config, "quantization_config")
    name = settings.synonyms(config, ("quant_method", "method"), None)
    if name is None and config.get("load_in_4bit"):  # from before there was another method
        name = "bitsandbytes"
    if name is None and "quant_algo" in config:
        name = "modelopt"
    method = _METHODS[one_of(name, "quant_method", tuple(_METHODS))]
    settings.check(config, method.known, "quantization_config")
    return method


def _overrides(config: Config, known: settings.Settings, name: str) -> Config:
    """The settings of the first pattern in `dynamic` that matches a layer's name.

    Without a name none applies, but all must be understood.
    """
    for pattern, changes in mapping(config.get("dynamic") or {}, "dynamic").items():
        if pattern.startswith("-:") or (name and not matches(pattern.removeprefix("+:"), name)):
            continue
        where = f"{pattern!r} in dynamic"
        settings.check(mapping(changes, where), known, where)
        if name:
            return mapping(changes, where)
    return {}


def read_layer(layer: Layer, config: Config) -> tuple[Repacked, Tensor | None]:
    """The weight and the bias."""
    method, bias = method_of(config), None
    repacked = method.read(layer, {**config, **_overrides(config, method.known, layer.name)})
    if layer.tensors.get("bias") is not None:
        bias = layer.take("bias", (*FLOATS, torch.float64), repacked.weight.shape[:1])
    unread = layer.tensors.keys() - layer.taken - set(method.harmless)
    refuse_unread([layer.label(x) for x in sorted(unread) if layer.tensors[x] is not None])
    return repacked, bias
