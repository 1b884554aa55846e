"""Writing compressed-tensors, for the models that transformers reads rightly in it."""

import copy
import dataclasses
import json
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.core_model_loading import revert_weight_conversion

import blasplan as bp

from ...formats.layer import FLOATS, Config
from ...formats.packing import BITS, bytes_of, codes_of
from ...tensors.quantized import QuantizedTensor, is_rearranged, repacked_of

State = dict[str, Tensor]
Layers = dict[str, str | None]  # the model's name for each of the checkpoint's; None for an expert

_EXPERTS = r".*\.experts\.\d+\."
_MICROSCALED = {
    bp.schemes.MXFP4: ("mxfp4-pack-quantized", 4, "group", "torch.uint8"),
    bp.schemes.MXFP8: ("mxfp8-quantized", 8, "group", "torch.uint8"),
    bp.schemes.NVFP4: ("nvfp4-pack-quantized", 4, "tensor_group", "torch.float8_e4m3fn"),
}


def _strategy(x: QuantizedTensor) -> Config | None:
    height, width = x.scheme.block or (None, None)
    if height is None and width is None:
        return {"strategy": "tensor"}
    if height == 1 and width is None:
        return {"strategy": "channel"}
    if height == 1 and width:
        return None if x.shape[-1] % width else {"strategy": "group", "group_size": width}
    return {"strategy": "block", "block_structure": [height, width]} if height and width else None


def _group(x: QuantizedTensor) -> Config | None:
    """The settings that describe a weight, if there are any."""
    scheme, zeros, strategy = x.scheme, x.zero_points, _strategy(x)
    if x.is_transposed or is_rearranged(x) or not strategy:
        return None
    weights = {"type": "float", "num_bits": 8, "symmetric": zeros is None, **strategy}
    if scheme in _MICROSCALED and zeros is None:
        format, bits, name, scales = _MICROSCALED[scheme]
        weights |= {"num_bits": bits, "strategy": name, "scale_dtype": scales}
        return {"format": format, "weights": weights}
    stores = ("native",) if scheme.value_type.bits == 8 else ("bytes", "halves", "runs")
    if x.scales.dtype not in FLOATS or scheme.global_scale or scheme.store not in stores:
        return None
    if scheme.value == "float8_e4m3fn" and zeros is None:
        return {"format": "float-quantized", "weights": weights}
    if scheme.value not in BITS or not scheme.block or scheme.block[0] != 1:
        return None
    if scheme.value.startswith("u") != (zeros is not None):
        return None
    if zeros is not None and (zeros.dtype != torch.uint8 or int(zeros.max()) >> BITS[scheme.value]):
        return None
    weights |= {"type": "int", "num_bits": BITS[scheme.value]}
    return {"format": "pack-quantized", "weights": weights}


def _words(codes: Tensor, bits: int) -> Tensor:
    """The reverse of `unpacked`."""
    codes = pad(codes, (0, -codes.shape[1] % (32 // bits)))
    pairs = codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes
    return bytes_of(pairs).view(torch.int32).view(len(codes), -1)


def _tensors(x: QuantizedTensor) -> State:
    """A layer's, by their ends."""
    scheme, scales = x.scheme, x.scales
    if bits := BITS.get(scheme.value):
        tensors = {
            "weight_packed": _words(codes_of(repacked_of(x).weight), bits),
            "weight_scale": scales,
            "weight_shape": torch.tensor(x.shape, device="cpu"),
        }
        if x.zero_points is not None:
            tensors["weight_zero_point"] = _words(x.zero_points.T, bits).T
        return tensors
    if scheme.scale == "float8_e8m0fnu":
        scales = scales.view(torch.uint8)
    elif scheme.block in (None, (None, None)):
        scales = scales.reshape(1)
    tensors = {
        "weight_packed" if scheme.packing > 1 else "weight": x.values,
        "weight_scale": scales,
    }
    if scheme.global_scale:  # it divides, and in float32 its reciprocal would not give it back
        tensors["weight_global_scale"] = x.global_scale.double().reciprocal().reshape(1)
    return tensors


def _layers(model: Any, modules: dict[str, nn.Module], state: State) -> Layers | None:
    """Tried on the meta device, since a conversion other than splitting experts dequantizes."""
    if any(type(x).__name__ == "Llama4TextExperts" for x in modules.values()):
        return None  # transformers would replace them, and then miss their weights
    trial = {key: x.to("meta") for key, x in state.items()}
    names = {id(x): key.removesuffix(".weight") for key, x in trial.items()}
    reverted = revert_weight_conversion(model, trial)
    found = {key: x for key, x in reverted.items() if isinstance(x, QuantizedTensor)}
    layers = {key.removesuffix(".weight"): names.get(id(x)) for key, x in found.items()}
    for key, name in layers.items():
        if not (isinstance(modules.get(name), nn.Linear) if name else re.match(_EXPERTS, key)):
            return None
    packed = sum(x.numel() for x in state.values() if isinstance(x, QuantizedTensor))
    return layers if packed == sum(x.numel() for x in found.values() if x.ndim == 2) else None


def _serves_experts(tensors: State, groups: dict[str, Any]) -> bool:
    """transformers gives them all one scheme, and drops their zero points and global scales."""
    keys = [key.removesuffix(".weight") for key in tensors if re.match(_EXPERTS, key)]
    first, *others = [groups.get(key) for key in keys] or [None]
    if first:
        weights = first["weights"]
        is_whole = weights["strategy"] in ("tensor", "tensor_group")  # which we could not join
        if is_whole or not weights["symmetric"] or first["format"] == "mxfp8-quantized":
            return False
    return all(x == first for x in others)


def _config_groups(model: Any, layers: Layers, groups: dict[str, Any]) -> list[dict[str, Any]]:
    """The commonest targets the class. transformers needs the model's names, and vLLM the keys."""
    members: dict[str, list[str]] = defaultdict(list)
    for key in sorted(layers, key=lambda key: layers[key] is None):
        members[json.dumps(groups[key])].append(key)
    head = next((n for n, x in model.named_modules() if x is model.get_output_embeddings()), "")
    usual = max(members, key=lambda text: sum(layers[key] is not None for key in members[text]))
    found = []
    for text in sorted(members, key=lambda text: text != usual):
        own = [(key, layers[key]) for key in members[text]]
        names = [x for pair in own for x in (pair if pair[1] else [f"re:{_EXPERTS}"])]
        targets = ["Linear", *{head} & {*names}] if text == usual else [*dict.fromkeys(names)]
        found.append({"targets": targets, **json.loads(text)})
    return found


def _rebuilt(model: Any) -> dict[str, nn.Module]:
    """The modules that a reader will make. Here a `Linear` may have replaced another kind."""
    try:
        with torch.device("meta"):
            return dict(type(model)(copy.deepcopy(model.config)).named_modules())
    except TypeError:  # it needs more than a configuration
        return {}


def written(model: Any, state: State) -> tuple[State, Config] | None:
    """The tensors and the `quantization_config`, or None if the format does not serve."""
    modules = _rebuilt(model)
    if (layers := _layers(model, modules, state)) is None:
        return None
    tensors: Any = revert_weight_conversion(model, state)
    groups = {}
    for key in layers:
        if not (group := _group(x := tensors[f"{key}.weight"])):
            return None
        groups[key] = {**group, "scheme": dataclasses.asdict(x.scheme)}
    if not _serves_experts(tensors, groups):
        return None
    plain = [name for name, x in modules.items() if isinstance(x, nn.Linear)]
    plain += [key[:-7] for key, x in tensors.items() if key.endswith(".weight") and x.ndim == 2]
    for key in layers:
        parts = _tensors(tensors.pop(f"{key}.weight"))
        tensors |= {f"{key}.{part}": x.to("cpu", copy=True) for part, x in parts.items()}
    found = {f"group_{i}": x for i, x in enumerate(_config_groups(model, layers, groups))}
    formats = {group["format"] for group in found.values()}
    return tensors, {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "blasplan_schemes": {name: group.pop("scheme") for name, group in found.items()},
        "config_groups": found,
        "ignore": sorted({*plain} - {*layers, *layers.values()}),
    }
