"""`from_pretrained`: transformers' own, with blasplan as its quantizer."""

import copy
import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

import blasplan as bp

from ..accelerate import accelerate
from ..formats import native
from ..formats.layer import Config
from ..formats.methods import check_known, method_of
from ..generation import check_graphs
from ..nn.models import check_version, is_marked
from ..tensors.dtypes import check_compute
from .folder import Entry, entries_of, only_file, open_file, quantization_config, read_json
from .naming import Names
from .stored import Stored, gathered

_LEAST_VERSION = 5, 17  # of transformers, whose earlier releases lack some hooks of a quantizer
_PLACING = "device_map", "distributed_config", "tp_plan", "tp_size"
_HUB = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "token",
    "subfolder",
)


def _configs(name: str, auto_class: Any, more: dict[str, Any]) -> tuple[Any, Config | None]:
    """The model's configuration, which takes its options out of `more`, and the quantization's."""
    from transformers import AutoConfig, PreTrainedConfig
    from transformers.utils.hub import cached_file

    hub = {key: more[key] for key in _HUB if key in more}

    def find(file: str) -> str | None:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)

    if not find("config.json") and (adapter := find("adapter_config.json")):
        name = read_json(Path(adapter))["base_model_name_or_path"]
    config = more.pop("config", None) or name
    if isinstance(config, PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        reader = getattr(auto_class, "config_class", None) or AutoConfig
        config, unused = reader.from_pretrained(config, return_unused_kwargs=True, **more)
        for key in more.keys() - {*unused, *hub, "trust_remote_code", "code_revision"}:
            del more[key]
    settings = None if is_marked(config) else quantization_config(config.to_dict(), find)
    if settings is None and (own := find("config.json")):  # a given one need not know the files
        settings = quantization_config(read_json(Path(own)), find)
    for part in config, config.get_text_config(decoder=True):
        vars(part).pop("quantization_config", None)
    folder = Path(name, hub.get("subfolder", ""))
    if settings and not more.get("variant") and (file := only_file(folder)):
        config.transformers_weights = file.name
    return config, settings


def _checkpoint(
    settings: Config | None, files: ExitStack, paths: list[str], is_own: Callable[[str], bool]
) -> Mapping[str, Stored]:
    """Safetensors are not mapped, or the plain model would fill the process's memory after all."""
    from transformers.modeling_utils import load_state_dict

    entries: dict[str, Entry] = {}
    for path in paths:
        is_safe = path.endswith(".safetensors")
        entries |= (
            open_file(Path(path), files, "pread") if is_safe else entries_of(load_state_dict(path))
        )
    return gathered(entries, settings, is_own)


def _load(
    name: str,
    auto_class: Any,
    dtype: Any,
    quantizer: Callable[[Any], Any],
    has_weights: bool,
    more: dict[str, Any],
) -> tuple[Any, Any]:
    """The model and transformers' loading info. `quantizer` gives the `quantization_config`."""
    from safetensors import SafetensorError

    from .converting import Request

    config, settings = _configs(name, auto_class, more)
    if settings is not None:
        method_of(settings)  # before anything large is downloaded
    with ExitStack() as files:
        if settings is not None or has_weights:
            opener = functools.partial(_checkpoint, settings, files)
            request = Request(opener, has_own_names=native.is_native(settings))
            more["quantization_config"] = quantizer(request)
        try:
            model, info = auto_class.from_pretrained(
                name, config=config, dtype=dtype, output_loading_info=True, **more
            )
        except SafetensorError as error:  # which does not say of which file
            for path in Path(name, more.get("subfolder", "")).glob("*.safetensors"):
                open_file(path, files, "mmap")
            raise ValueError(f"a file of {name} is damaged: {error}") from None
        except json.JSONDecodeError:  # nor does this
            for path in Path(name, more.get("subfolder", "")).glob("*.index*.json"):
                read_json(path)
            raise
    if "quantization_config" not in more:
        check_known(info["unexpected_keys"])
        Names(model).check_missing(info["missing_keys"], is_plain=True)
    vars(model.config).pop("transformers_weights", None)
    return model, info


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    auto_class: Any = None,
    weights: bp.QuantScheme | None = None,
    skip: Iterable[str] = (),
    compute: str | None = None,
    graphs: bool | None = None,
    precompile: bool = True,
    device: Any = None,
    dtype: Any = "auto",
    gguf_file: str | None = None,
    **more: Any,
) -> Any:
    """An accelerated model of transformers in eval mode, whose quantized weights stay packed.

    Args:
        name: A model on the hub, or a folder.
        auto_class: An auto class or a model's class. By default it is `AutoModelForCausalLM`.
        weights: A scheme in which to quantize plain weights as they are read.
        skip: Patterns for the names of modules that `weights` leaves plain.
        compute: A mode that the layers may use, as for `accelerate`.
        graphs: Whether `generate` replays its decoding step as a CUDA graph.
        precompile: Whether to compile now what its layers can need, as for `accelerate`.
        device: By default the GPU, if there is one and no `device_map`.
        dtype: The type of the activations and of the plain weights.
        gguf_file: A GGUF file in the folder, to read in place of its other files.
        more: Options of transformers' `from_pretrained`.
    """
    import transformers

    check_version(_LEAST_VERSION)
    from .converting import Request
    from .quantizer import Config as QuantizerConfig

    name, auto_class = os.fspath(name), auto_class or transformers.AutoModelForCausalLM
    check_compute(compute)
    check_graphs(graphs)
    if more.pop("quantization_config", None) is not None:
        raise ValueError("quantization_config would choose another quantizer; give weights instead")
    if not (placing := [key for key in _PLACING if more.get(key) is not None]):
        more["device_map"] = {"": torch.empty(0, device=_default(device)).device}
    elif device is not None:
        raise ValueError(f"device and {placing[0]} were both given; give one of them")
    if skip and weights is None:
        raise ValueError("skip was given, but it needs weights")
    dtype = more.pop("torch_dtype", dtype)
    wants_info = more.pop("output_loading_info", False)

    def quantizer(request: Request) -> QuantizerConfig:
        return QuantizerConfig(request._replace(options=dict(more), scheme=weights, skip=skip))

    if gguf_file is None:
        model, info = _load(name, auto_class, dtype, quantizer, weights is not None, more)
    else:
        from .gguf.model import load

        hub = {key: more.pop(key) for key in _HUB if key in more}
        model, info = load(name, os.fspath(gguf_file), auto_class, dtype, quantizer, hub, more)
    accelerate(model, compute=compute, graphs=graphs, precompile=precompile)
    return (model, info) if wants_info else model


def _default(device: Any) -> Any:
    return ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
