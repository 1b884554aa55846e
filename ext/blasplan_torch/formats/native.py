"""blasplan's own format, which holds any weight: its arrays as they are, under the model's names.

The values take the weight's own key. They are flat, so a loader that ignores this format finds a
misshapen tensor, and raises.
"""

import dataclasses
import json
import math
from collections.abc import Collection

import torch
from torch import Tensor

import blasplan as bp

from ..tensors.dtypes import BY_NAME
from ..tensors.quantized import Repacked
from . import settings
from .layer import WORDS, Config, Layer, parsed, positive
from .packing import bytes_of

CONFIG: Config = {"quant_method": "blasplan", "version": 1}
SETTINGS: settings.Settings = {name: (value,) for name, value in CONFIG.items()}
_ENDS = ".form", ".scales", ".zero_points", ".global_scale", ".columns"
PARTS = tuple(f"weight{end}" for end in _ENDS)
_BYTES = (torch.uint8,)


def is_native(config: Config | None) -> bool:
    return config is not None and config.get("quant_method") == CONFIG["quant_method"]


def tensors_of(key: str, repacked: Repacked) -> dict[str, Tensor]:
    weight, in_features, columns = repacked
    more = {"zero_points": weight.zero_points, "global_scale": weight.global_scale}
    more = {name: x for name, x in (more | {"columns": columns}).items() if x is not None}
    form = {
        "scheme": dataclasses.asdict(weight.scheme),
        "shape": weight.shape,
        "in_features": in_features,
        "arrays": [*more],
    }
    return {
        key: bytes_of(weight.values.cpu()),
        f"{key}.scales": bytes_of(weight.scales.cpu()),
        f"{key}.form": torch.tensor([*json.dumps(form).encode()], dtype=torch.uint8, device="cpu"),
    } | {f"{key}.{name}": x.flatten().to("cpu", copy=True) for name, x in more.items()}


def weights_among(keys: Collection[str], _: object) -> dict[str, dict[str, str]]:
    """The keys of each weight's tensors, by their parts."""
    pairs = [key.rpartition(".")[::2] for key in keys]
    names = [x for x, end in pairs if x in keys or (end == "form" and f"{x}.scales" in keys)]
    return {
        name: {f"weight{end}": name + end for end in ("", *_ENDS) if name + end in keys}
        for name in names
    }


def _form(layer: Layer) -> tuple[bp.QuantScheme, tuple[int, ...], int, set[str]]:
    label = layer.label("weight.form")
    form = parsed(bytes(layer.take("weight.form", _BYTES, (None,)).tolist()), label)
    try:
        scheme, features = bp.QuantScheme(**form["scheme"]), positive(form["in_features"], label)
        *batch, n, k = (positive(extent, "an extent") for extent in form["shape"])
        scheme.require_support()
        scheme.values_shape((n, k))
        return scheme, (*batch, n, k), features, set(form["arrays"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{label} describes no weight: {error!r}") from None


def read(layer: Layer, config: Config) -> Repacked:
    scheme, shape, in_features, arrays = _form(layer)
    because, optional, columns = f"a weight of {shape} in {scheme}", {}, None

    def from_bytes(part: str, extents: tuple[int, ...], name: str) -> Tensor:
        size = math.prod(extents) * BY_NAME[name].itemsize
        return layer.take(part, _BYTES, (size,), because).view(BY_NAME[name]).view(extents)

    values = from_bytes("weight", scheme.values_shape(shape), scheme.values_dtype)
    scales = from_bytes("weight.scales", scheme.scales_shape(shape), scheme.scales_dtype)
    for name, extents in ("zero_points", scheme.zero_points_shape(shape)), ("global_scale", ()):
        if name in arrays:
            flat = layer.take(f"weight.{name}", None, (math.prod(extents),), because)
            optional[name] = flat.view(extents)
    if "columns" in arrays:
        is_shared = layer.take("weight.columns", WORDS).numel() == shape[-1]
        extents = shape[-1:] if is_shared else (*shape[:-2], shape[-1])
        columns = layer.groups("weight.columns", math.prod(extents), shape[-1], because)
        columns = columns.int().view(extents)
    weight = bp.Quantized(values, scales, scheme, dtype=torch.float32, **optional)
    return Repacked(weight, in_features, columns)
