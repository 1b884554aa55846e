"""Small GGUF models of random blocks, beside plain models with the numbers that those stand for.

The names, the settings and the order of rows are spelled out as llama.cpp's converter has them.
"""

import re

import numpy as np

from ..gguf_files import gguf, random_blocks
from ..torch_helpers import torch
from .hub_folders import transformers

Type = gguf.GGMLQuantizationType
BODY = {"vocab_size": 48, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
BODY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
BODY |= {"max_position_embeddings": 64, "rms_norm_eps": 2**-12, "tie_word_embeddings": False}
SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2}
_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0}
_YARN |= {"rope.scaling.original_context_length": 4096, "rope.freq_base": 150000.0}
# The architecture, the options of the configuration, and the settings that the table above lacks.
MODELS = {
    "llama": ("llama", {"attention_bias": True}, {}),
    "mixtral": ("llama", _EXPERTS, {"rope.freq_base": 1e6}),
    "qwen2": ("qwen2", {}, {}),
    "qwen3_moe": (
        "qwen3moe",
        _EXPERTS | {"moe_intermediate_size": 512, "norm_topk_prob": True},
        {},
    ),
    "gpt_oss": ("gpt-oss", _EXPERTS | {"sliding_window": 4}, _YARN),
    "gemma3_text": (
        "gemma3",
        {"sliding_window": 4, "query_pre_attn_scalar": 32, "tie_word_embeddings": True},
        {"rope.freq_base": 1e6},
    ),
}
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "(post_attention|pre_feedforward)_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    r"self_attn.(\w)_proj": r"attn_\1",
    r"self_attn.(\w)_norm": r"attn_\1_norm",
    r"mlp.(gate|router)\.": "ffn_gate_inp.",
    r"mlp.experts.(\w+)_proj_bias": r"ffn_\1_exps.bias",
    r"mlp.experts.(\w+)_proj": r"ffn_\1_exps.weight",
    r"mlp.(\w+)_proj": r"ffn_\1",
}


class Model:
    """Change its `settings` and `tensors`, and then `write` it. `types` go by parts of names."""

    def __init__(self, kind="llama", types=(), usual="Q8_0", **changes):
        self.architecture, options, settings = MODELS[kind]
        options = BODY | options | changes
        self.settings = {key: options[x] for key, x in SETTINGS.items() if x in options} | settings
        self.metadata, self.tensors, self._types = {}, {}, {**dict(types), "": usual}
        config = transformers.AutoConfig.for_model(kind, **options)
        self.plain = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float64, experts_implementation="eager"
        ).eval()
        self._rng = np.random.default_rng(0)
        for key, x in self.plain.named_parameters():
            self._fill(self._name(key), x.data)

    def _name(self, key):
        if self.architecture in ("gemma3", "gpt-oss"):
            key = key.replace("post_attention_layernorm", "post_attention_norm")
        for pattern, name in _NAMES.items():
            key = re.sub(pattern, name, key)
        return key

    def _fill(self, name, x):
        """`x` is a view of the plain model's tensor, which gets the file's numbers."""
        is_oss = self.architecture == "gpt-oss"
        if is_oss and name.endswith("exps.weight"):
            x = x.mT
        if "gate_up" in name:
            gate, up = (x[:, ::2], x[:, 1::2]) if is_oss else x.chunk(2, 1)
            gate.copy_(self._numbers(name.replace("gate_up", "gate"), gate.shape))
            up.copy_(self._numbers(name.replace("gate_up", "up"), up.shape))
            return
        numbers = self._numbers(name, x.shape)
        if self.architecture == "llama" and re.search(r"attn_[qk]\.", name):
            x = x.unflatten(0, (-1, 2, BODY["head_dim"] // 2)).transpose(1, 2)
        x.copy_(numbers.view(x.shape) - int(self.architecture == "gemma3" and "norm" in name))

    def _numbers(self, name, shape):
        kind = next(x for part, x in self._types.items() if part in name)
        if len(shape) == 1 or "bias" in name or "gate_inp" in name:
            kind = "F32"
        elif shape[-1] % gguf.GGML_QUANT_SIZES[Type[kind]][0]:
            kind = "Q5_0"  # as llama.cpp falls back
        if kind in ("F32", "F16", "Q8_0"):
            numbers = self._rng.normal(size=shape) / 16 + ("norm" in name)
            data = gguf.quantize(numbers.astype("f4"), Type[kind])
        else:
            unit = gguf.dequantize(random_blocks(kind, shape, (0, 1)), Type[kind]).std()
            low = -5 - int(np.log2(unit))
            data = self._rng.permutation(random_blocks(kind, shape, (low, low + 1)), axis=-2)
        self.tensors[name] = data, Type[kind]
        return torch.tensor(gguf.dequantize(data, Type[kind]))

    def write(self, folder, **options):
        writer = gguf.GGUFWriter(folder / "model.gguf", self.architecture, **options)
        own = {f"{self.architecture}.{key}": x for key, x in self.settings.items()}
        for key, x in (own | self.metadata).items():
            writer.add_key_value(key, x, gguf.GGUFValueType.get_type(x))
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return min(folder.glob("*.gguf"))
