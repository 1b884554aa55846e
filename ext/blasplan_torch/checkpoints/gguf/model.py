"""Handing a file to transformers' loader, as a configuration and a state that is read lazily."""

import copy
import os
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.utils.hub import cached_file

from ..converting import Request
from ..stored import Stored
from .config import check_architecture, options_of, stop_tokens
from .file import FLOATS, File, read
from .weights import weights_of


def _config(file: File, more: dict[str, Any], hub: dict[str, Any]) -> Any:
    """It takes its options out of `more`."""
    given = more.pop("config", None)
    if isinstance(given, PreTrainedConfig):
        config = copy.deepcopy(given)
    else:
        config = (
            AutoConfig.from_pretrained(given, **hub)
            if given
            else AutoConfig.for_model(**options_of(file))
        )
        for key in [key for key in more if hasattr(config, key)]:
            setattr(config, key, more.pop(key))
    config = config.get_text_config(decoder=True)
    vars(config).pop("quantization_config", None)
    return config


def _dtype(file: File, device_map: Any) -> torch.dtype:
    """A quantized file names none. On a GPU, float32 would leave the tensor cores idle."""
    kinds = {FLOATS.get(x.kind) for x in file.tensors.values()}
    if None not in kinds:
        return getattr(torch, min(kinds, key=str))  # type: ignore[arg-type, no-any-return]
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    is_on_gpu = torch.cuda.is_available() and any(str(x) != "cpu" for x in places)
    return torch.bfloat16 if is_on_gpu else torch.float32


def load(
    name: str,
    gguf_file: str,
    auto_class: Any,
    dtype: Any,
    quantizer: Callable[[Request], Any],
    hub: dict[str, Any],
    more: dict[str, Any],
) -> tuple[Any, Any]:
    """The model and transformers' loading info. `quantizer` gives the `quantization_config`."""
    file = read(gguf_file, lambda x: x if os.path.isabs(x) else str(cached_file(name, x, **hub)))
    check_architecture(file)
    config = _config(file, more, hub)
    dtype = _dtype(file, more.get("device_map")) if dtype in ("auto", None) else dtype
    with torch.device("meta"):
        language_model: Any = AutoModelForCausalLM
        blank = language_model.from_config(copy.deepcopy(config), dtype=dtype)
        if hasattr(auto_class, "from_config"):  # an auto class needs the name of a folder
            auto_class = type(auto_class.from_config(copy.deepcopy(config)))
    weights = weights_of(blank, file)
    stored = {key: Stored((key,), x.nbytes, x.is_packed, x.read) for key, x in weights.items()}
    model, info = auto_class.from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=dtype,
        quantization_config=quantizer(Request(lambda *_: stored, has_own_names=True)),
        output_loading_info=True,
        **more,
    )
    model.name_or_path = model.config.name_or_path = name
    if model.can_generate() and not more.get("generation_config") and (stops := stop_tokens(file)):
        model.generation_config.eos_token_id = stops
    return model, info
