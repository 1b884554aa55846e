"""A file's tensors as a model's weights, with all undone that llama.cpp's converter did to them.

A block never spans two rows, so rows are reordered and joined as bytes, and stay packed.
"""

import re
import warnings
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

import blasplan as bp
import blasplan_gguf

from ...formats.layer import Repacked, refuse_unread
from ...nn.models import is_transposed
from . import rope
from .file import FLOATS, Array, File, TensorInfo

# The names that gguf's table lacks, or has only for another layout of the model's.
_NAMES = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.e_score_correction_bias": "exp_probs_b.bias",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
# Tensors that may have the rows of several, one after another.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_NORMS_PLUS_ONE = "gemma", "gemma2", "gemma3", "nemotron", "qwen35", "qwen35moe"


def _role(name: str) -> str:
    return re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)


def _misshapen(tensor: TensorInfo, wanted: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"the tensor {tensor.name} has shape {tensor.shape}, but the file's settings make a model "
        f"that needs {wanted}"
    )


def _swapped(count: int, *grid: int) -> Array:
    """The numbers up to `count`, laid out in a grid whose middle two axes are then swapped."""
    return np.arange(count).reshape(grid).swapaxes(1, 2).ravel()


def _value_heads(config: Any, count: int, width: int) -> Array:
    """Qwen3.5's come last. A file deals them out to the key heads, which the model has in runs."""
    before = count - config.linear_num_value_heads * width
    heads = _swapped(count - before, 1, -1, config.linear_num_key_heads, width)
    return np.concatenate([np.arange(before), before + heads])


def _row_order(architecture: str, config: Any, role: str, count: int) -> Array | None:
    """For each row of the model's, the row of the file's."""
    if architecture == "llama" and role in ("attn_q", "attn_k"):  # RoPE's pairs are neighbours
        return _swapped(count, -1, config.head_dim // 2, 2, 1)
    if architecture in ("falcon", "bloom") and role == "attn_qkv":  # all q, all k, and all v
        width, rows = config.hidden_size // config.num_attention_heads, np.arange(count)
        keys = (count - config.hidden_size) // 2
        parts = np.split(rows, [config.hidden_size, config.hidden_size + keys])
        return np.hstack([x.reshape(keys // width, -1) for x in parts]).ravel()
    if architecture.startswith("qwen35"):
        if role in ("attn_qkv", "attn_gate", "ssm_conv1d"):
            return _value_heads(config, count, config.linear_value_head_dim)
        if role in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
            return _value_heads(config, count, 1)
    return None


def _loaded(stored: TensorInfo, data: Array, dtype: torch.dtype) -> Any:
    """A `Quantized` or a plain tensor on the host, from rows such as `stored` has."""
    shape = np.array([stored.shape[-1], *data.shape[-2::-1]])
    name, size = stored.name, int(shape.prod())
    tensor = gguf.ReaderTensor(
        name, stored.kind, shape, size, data.nbytes, 0, data, gguf.ReaderField(0, name)
    )
    return blasplan_gguf.load(tensor, like=torch.empty(0, dtype=dtype, device="cpu"))


def _plain(stored: TensorInfo, dtype: torch.dtype) -> Tensor:
    """What is plain in the file keeps its type, as a layer may stay float32."""
    x = _loaded(stored, stored.read(), getattr(torch, FLOATS.get(stored.kind, ""), dtype))
    return bp.dequantize(x) if isinstance(x, bp.Quantized) else x  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Weight:
    """A tensor of the model's. transformers reads a plain one as it does a slice of safetensors."""

    parts: list[TensorInfo]  # two for the experts' gate and up
    meta: Tensor  # with its output features before its input features, as the file has it
    is_transposed: bool  # in the model
    architecture: str
    config: Any

    def __post_init__(self) -> None:
        """The converter drops axes of 1."""
        wanted = [n // len(self.parts) if i == 1 else n for i, n in enumerate(self.meta.shape)]
        for part in self.parts:
            if [n for n in part.shape if n != 1] != [n for n in wanted if n != 1]:
                raise _misshapen(part, tuple(wanted))

    @property
    def is_packed(self) -> bool:
        kind, *others = {part.kind for part in self.parts}
        is_matrix = self.meta.ndim == len(self.parts[0].shape) > 1
        return kind in blasplan_gguf.SCHEMES and is_matrix and not others

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def get_shape(self) -> list[int]:
        return [*(self.meta.mT if self.is_transposed else self.meta).shape]

    def __getitem__(self, index: Any) -> Any:
        x: Any = self.read(torch.device("cpu"))
        return x[index]

    def _rows(self, parts: list[Tensor], role: str) -> Tensor:
        if len(parts) > 1:  # gpt-oss has its gate and up in alternate rows
            return torch.stack(parts, 2 if self.architecture == "gpt-oss" else 1).flatten(1, 2)
        order = _row_order(self.architecture, self.config, role, len(parts[0]))
        return parts[0] if order is None else parts[0][torch.from_numpy(order)]

    def read(self, device: torch.device) -> Tensor | Repacked:
        first, dtype, order = self.parts[0], self.meta.dtype, None
        role = _role(first.name)
        if role == "ssm_out" and self.architecture.startswith("qwen35"):
            order = _value_heads(self.config, first.shape[-1], self.config.linear_value_head_dim)
        if self.is_packed:
            data = self._rows([torch.from_numpy(part.read()) for part in self.parts], role)
            columns = None
            if order is not None and (np.diff(order) != 1).any():
                columns = torch.tensor(np.argsort(order), dtype=torch.int32, device=device)
            weight = _loaded(first, data.numpy(), dtype).to(device)
            return Repacked(weight, first.shape[-1], columns)
        if len({part.kind for part in self.parts}) > 1:
            names = " and ".join(f"{part.name} ({part.kind.name})" for part in self.parts)
            warnings.warn(f"{names} are dequantized, as no one scheme holds both", stacklevel=1)
        x = self._rows([_plain(part, dtype) for part in self.parts], role)
        x = (x if order is None else x[:, order]).reshape(self.meta.shape)
        if role == "ssm_a":
            x = x.float().neg().log()
        is_norm = first.name.endswith("norm.weight") and role != "ssm_norm"
        if is_norm and self.architecture in _NORMS_PLUS_ONE:
            x = x.float() - 1
        return (x.mT.contiguous() if self.is_transposed else x).to(device)


def _name(key: str, table: gguf.TensorNameMap, prefix: str) -> str:
    """The file's for a key of the model's."""
    for ending, name in _NAMES.items():
        if key.endswith(ending) and (block := re.search(r"\.\d+\.", key)):
            return f"blk{block[0]}{name}"
    names = (table.get_name(x, (".weight", ".bias")) for x in (key, key.removeprefix(prefix)))
    return next(filter(None, names), key)


def _unfused(tensors: dict[str, TensorInfo], wanted: dict[str, Tensor]) -> dict[str, TensorInfo]:
    """`wanted` has the model's tensors, by the file's names."""
    found = dict(tensors)
    for name, whole in tensors.items():
        role = _role(name)
        names = [name.replace(role, part) for part in _FUSED.get(role, ())]
        if names and all(x in wanted and x not in tensors for x in names):
            rows, offset = [len(wanted[x]) for x in names], found.pop(name).offset
            if sum(rows) != whole.shape[0]:
                raise _misshapen(whole, (sum(rows), *whole.shape[1:]))
            for part, count in zip(names, rows, strict=True):
                shape = count, *whole.shape[1:]
                found[part] = whole._replace(name=part, shape=shape, offset=offset)
                offset += found[part].nbytes
    return found


def weights_of(model: Any, file: File) -> dict[str, Weight]:
    """By the keys of a language model on the meta device, which must need all the tensors."""
    config, architecture, state = model.config, file.architecture, model.state_dict()
    kind = next(x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table, weights = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    places = {key: _name(key, table, f"{model.base_model_prefix}.") for key in state}
    tensors = _unfused(file.tensors, {places[key]: x for key, x in state.items()})
    for key, meta in state.items():
        names = [places[key]]
        if names[0] not in tensors and key in model.all_tied_weights_keys:
            continue
        if names[0] not in tensors and "gate_up" in names[0]:
            names = [names[0].replace("gate_up", half) for half in ("gate", "up")]
        for name in names:
            if name not in tensors:
                raise ValueError(f"the tensor {name} is missing from the file")
        parts = [tensors[name] for name in names]
        flips = is_transposed(model, key) and not key.endswith("bias")
        weights[key] = Weight(parts, meta.mT if flips else meta, flips, architecture, config)
    used = {part.name for x in weights.values() for part in x.parts} | {*rope.TENSORS}
    blocks = range(config.num_hidden_layers, file.metadata.get(f"{architecture}.block_count", 0))
    spare = tuple(f"blk.{i}." for i in blocks)  # for speculative decoding
    refuse_unread([x for x in tensors if x not in used and not x.startswith(spare)][:4])
    return weights
