"""Saving a quantized model: its state becomes plain tensors, which transformers then writes."""

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor, Replicate
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict

import blasplan as bp

from ..._private import local_tensor
from ...formats import native
from ...formats.layer import Config
from ...nn.models import is_transposed
from ...tensors.quantized import QuantizedTensor, assemble, repacked_of
from ...weights.views import extents, stored_axis
from ..folder import indexed_files
from . import compressed
from .compressed import State
from .staging import staged

_WRAPPED = re.compile(r"\.(base_layer|original_module)\.")


def _gathered(x: DTensor) -> Tensor:
    """Array by array, since `full_tensor` would dequantize a weight."""
    shard, arrays = x.to_local(), {}
    if not isinstance(shard, QuantizedTensor):
        return x.full_tensor()

    def placement(name: str, own: Any) -> Any:
        if own.is_replicate() or name not in (extents(shard, own.dim, shard.shape[own.dim]) or ()):
            return Replicate()
        stride = {"split_factor": own.split_factor} if hasattr(own, "split_factor") else {}
        return type(own)(stored_axis(shard, own.dim), **stride)

    for name, array in shard.arrays.items():
        as_bytes = array.contiguous()[..., None].view(torch.uint8)
        whole = DTensor.from_local(
            as_bytes, x.device_mesh, [placement(name, p) for p in x.placements]
        )
        arrays[name] = whole.full_tensor().contiguous().view(array.dtype)[..., 0]
    return assemble(arrays, shard.form._replace(shared=()), x.shape)


def _whole(model: Any, key: str, x: Tensor) -> Tensor:
    if isinstance(x, DTensor):
        return _gathered(x).cpu()
    return load_offloaded_parameter(model, key) if x.is_meta else x


def _saved(model: Any, state: State) -> State:
    """transformers would drop these tensors later, and by keys that may have changed."""
    memory = {key: local_tensor(x) for key, x in state.items()}
    memory = {key: x.values if isinstance(x, QuantizedTensor) else x for key, x in memory.items()}
    kept = remove_tied_weights_from_state_dict(memory, model)
    ignored = model._keys_to_ignore_on_save or ()
    return {key: _whole(model, key, state[key]) for key in kept if key not in ignored}


def _native(model: Any, state: State) -> tuple[State, Config]:
    tensors = {}
    for key, x in state.items():
        if not isinstance(x, QuantizedTensor):
            tensors[key] = x
        elif x.is_transposed == is_transposed(model, key):
            tensors |= native.tensors_of(key, repacked_of(x))
        else:
            raise bp.UnsupportedError(
                bp.Refusal.SCALE_AXIS,
                f"{key} is quantized along its output features, which no checkpoint holds",
            )
    return tensors, native.CONFIG


def _stand_in(model: Any, settings: Config | None) -> Any:
    """The same modules, but with no quantizer, sharding or offloading for transformers to undo."""
    twin = object.__new__(type(model))
    vars(twin).update(vars(model), hf_quantizer=None, config=copy.deepcopy(model.config))
    vars(twin).pop("hf_device_map", None)
    for config in twin.config, twin.config.get_text_config(decoder=True):
        vars(config).pop("quantization_config", None)
        vars(config).pop("distributed_config", None)
    if settings:
        twin.config.quantization_config = dict(settings)
    return twin


def _old_weights(folder: Path, variant: str | None) -> re.Pattern[str]:
    """Files with transformers' names, and shards of any name that the old index has."""
    end = f".{variant}" if variant else ""
    index = f"model.safetensors.index{end}.json"
    shards = [x for x in indexed_files(folder / index) if x.endswith(".safetensors")]
    usual = rf"model{re.escape(end)}(-\d+-of-\d+)?\.safetensors"
    return re.compile("|".join([usual, *map(re.escape, [index, *shards])]))


@torch.no_grad()
def save(model: Any, stock: Callable[..., None], options: dict[str, Any]) -> None:
    """`options` are the arguments of `stock`, which is transformers' `save_pretrained`."""
    folder, state = Path(options.pop("save_directory")), options.pop("state_dict", None)
    if options.get("distributed_checkpoint"):
        raise ValueError("distributed_checkpoint cannot hold quantized weights; leave it out")
    state = model.state_dict() if state is None else state
    if key := next((key for key in state if _WRAPPED.search(key)), None):
        raise ValueError(
            f"the model still has PEFT's layers, as in {key}, so it could not be loaded again. "
            "Save the PeftModel for the adapter, or what its merge_and_unload() returns"
        )
    if (folder / "adapter_config.json").exists():
        raise ValueError(
            f"{folder} holds an adapter, which loading would add to this model even if it is "
            "merged already; remove adapter_config.json, or use another folder"
        )
    is_sharded = any(isinstance(x, DTensor) for x in state.values())
    state, settings = _saved(model, state), None
    is_first = not (distributed.is_initialized() and distributed.get_rank())
    try:
        if is_first and options.get("is_main_process", True):
            if any(isinstance(x, QuantizedTensor) for x in state.values()):
                state, settings = compressed.written(model, state) or _native(model, state)
                options["save_original_format"] = False  # the keys are final
            with staged(folder, _old_weights(folder, options.get("variant")).fullmatch) as scratch:
                stock(_stand_in(model, settings), scratch, state_dict=state, **options)
    finally:
        if is_sharded:  # so every rank has called, and may read the folder next
            distributed.barrier()
