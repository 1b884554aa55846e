"""The configuration that a file's metadata describes.

transformers' table names most settings. The functions here add those that it drops: RoPE's scaling,
the widths of heads and experts, biases, and all of Mixtral. What neither reads is refused.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from transformers.integrations.ggml import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING

from ...formats.layer import one_of, refuse
from . import rope
from .file import File
from .settings import Options, Settings

# llama.cpp stops at these control tokens too, whichever the file names.
_STOPS = """
    <|eot_id|> <|eom_id|> <|end_of_text|> <|im_end|> <|endoftext|> <end_of_turn> <turn|> <eos>
    <|end|> <|return|> <|call|> <|tool_response>
""".split()  # noqa: SIM905
_CONTROL = 3  # a token's type


def _layers(s: Settings) -> int:
    """The last blocks may be for speculative decoding, and no layers of the model."""
    count = s.count("block_count") - int(s("nextn_predict_layers", 0))
    if not any(name.startswith(f"blk.{count - 1}.") for name in s.file.tensors):
        raise ValueError(f"{s.prefix}block_count needs tensors blk.{count - 1}, which are missing")
    return count


def _tabled(s: Settings, table: str) -> Options:
    tables: Any = GGUF_CONFIG_MAPPING
    names = tables.get(table, tables["llama"])
    given = {name: s(key, None) for key, name in names.items() if name and "rope." not in key}
    for key, name in tables["tokenizer"].items():
        given[name] = s.file.metadata.get(f"tokenizer.{key}")
    options = {name: x for name, x in given.items() if x is not None or name.endswith("token_id")}
    s.expect("attention.causal", True)
    return {
        **GGUF_CONFIG_DEFAULTS_MAPPING.get(table, {}),
        **options,
        "num_hidden_layers": _layers(s),
        "hidden_size": s.count("embedding_length"),
        "vocab_size": s.extent("token_embd.weight", 0),
        "tie_word_embeddings": "output.weight" not in s.file.tensors,
    }


def _attention(s: Settings, may_be_partial: bool = False) -> Options:
    heads = s("attention.head_count_kv", s.count("attention.head_count"))
    return {
        "head_dim": s.head_dim,
        "num_key_value_heads": np.max(heads).item(),  # there may be a count for each layer
        "rope_parameters": rope.parameters(s, may_be_partial),
    }


def _experts(s: Settings, width: str = "moe_intermediate_size") -> Options:
    if not s("expert_count", 0) | s("expert_used_count", 0):
        return {}
    return {
        "num_experts": s.count("expert_count"),
        "num_experts_per_tok": s.count("expert_used_count"),
        width: s.extent("ffn_down_exps.weight", -1),
    }


def _layer_types(s: Settings, tensor: str, name: str) -> list[str]:
    """A layer that has this tensor does something other than attend."""
    return [name if s.has(f"blk.{i}.{tensor}") else "full_attention" for i in range(_layers(s))]


def _llama(s: Settings) -> Options:
    if experts := _experts(s, "intermediate_size"):
        return _attention(s) | experts | {"model_type": "mixtral"}
    biases = {"attention_bias": s.has("attn_output.bias"), "mlp_bias": s.has("ffn_up.bias")}
    return _attention(s) | biases


def _qwen(s: Settings, may_be_partial: bool = False) -> Options:
    options = _attention(s, may_be_partial) | _experts(s)
    if s.has("ffn_down_shexp.weight"):
        options["shared_expert_intermediate_size"] = s.extent("ffn_down_shexp.weight", -1)
    return options


def _qwen35(s: Settings) -> Options:
    options, sections = _qwen(s, may_be_partial=True), s("rope.dimension_sections")[:3]
    options["rope_parameters"] |= {"mrope_section": sections, "mrope_interleaved": True}
    return options | {
        "layer_types": _layer_types(s, "ssm_a", "linear_attention"),
        "linear_conv_kernel_dim": s.count("ssm.conv_kernel"),
        "linear_key_head_dim": s.count("ssm.state_size"),
        "linear_num_key_heads": s.count("ssm.group_count"),
        "linear_num_value_heads": s.count("ssm.time_step_rank"),
        "linear_value_head_dim": s.count("ssm.inner_size") // s.count("ssm.time_step_rank"),
    }


def _gemma(s: Settings, layers_of_27b: int = 46) -> Options:
    """No file says how attention is scaled. llama.cpp knows the one exception by its depth."""
    share = s.count("embedding_length") // s.count("attention.head_count")
    return _attention(s) | {
        "query_pre_attn_scalar": share if _layers(s) == layers_of_27b else s.head_dim,
        **{x: s(x, None) for x in ("attn_logit_softcapping", "final_logit_softcapping")},
    }


def _gemma3(s: Settings) -> Options:
    options = _gemma(s, 62)
    if not s("attention.sliding_window", 0):
        options["layer_types"] = ["full_attention"] * _layers(s)
    local = {"rope_type": "default", "rope_theta": s("rope.freq_base_swa", 10000.0)}
    both = {"full_attention": options["rope_parameters"], "sliding_attention": local}
    return options | {"rope_parameters": both}


def _gemma4(s: Settings) -> Options:
    """Its layers of full attention have wider heads, of which RoPE turns only a part."""
    slides, experts = s("attention.sliding_window_pattern"), _experts(s)
    heads, widths = (np.ravel(s(x)) for x in ("attention.head_count_kv", "feed_forward_length"))
    s.expect("rope.dimension_count", s("attention.key_length"))
    s.expect("rope.dimension_count_swa", s("attention.key_length_swa"))
    turned = np.mean(np.array(s.numbers("rope_freqs.weight")) == 1).item()
    full = {"rope_type": "proportional", "partial_rotary_factor": turned}
    return {
        "enable_moe_block": bool(experts),
        "top_k_experts": experts.pop("num_experts_per_tok", None),
        **experts,
        "num_key_value_heads": heads[0].item(),
        "num_global_key_value_heads": heads[-1].item(),
        "attention_k_eq_v": not s.has(f"blk.{slides.index(False)}.attn_v.weight"),
        "num_kv_shared_layers": s("attention.shared_kv_layers", 0),
        "head_dim": s.count("attention.key_length_swa"),
        "intermediate_size": widths[0].item(),
        "use_double_wide_mlp": bool(widths[-1] != widths[0]),
        "hidden_size_per_layer_input": s("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": s.extent("token_embd.weight", 0),
        "layer_types": ["sliding_attention" if x else "full_attention" for x in slides],
        "final_logit_softcapping": s("final_logit_softcapping", None),
        "rope_parameters": {
            "full_attention": full | {"rope_theta": s("rope.freq_base")},
            "sliding_attention": {"rope_type": "default", "rope_theta": s("rope.freq_base_swa")},
        },
    }


def _phi3(s: Settings) -> Options:
    return _attention(s, may_be_partial=True) | {
        "original_max_position_embeddings": s.count("rope.scaling.original_context_length", 4096),
        "sliding_window": s("attention.sliding_window", 0) or None,
    }


def _gpt_oss(s: Settings) -> Options:
    return _attention(s) | {"sliding_window": s.count("attention.sliding_window")}


def _minimax(s: Settings) -> Options:
    s.expect("expert_gating_func", 2)
    return _attention(s, may_be_partial=True) | {"scoring_func": "sigmoid"}


def _lfm2(s: Settings) -> Options:
    return _attention(s) | {
        "layer_types": _layer_types(s, "shortconv.conv.weight", "conv"),
        "norm_eps": s("attention.layer_norm_rms_epsilon"),
        "block_auto_adjust_ff_dim": False,
    }


def _nemotron(s: Settings) -> Options:
    return _attention(s, may_be_partial=True) | {"norm_eps": s("attention.layer_norm_epsilon")}


def _stablelm(s: Settings) -> Options:
    return _attention(s, may_be_partial=True) | {
        "use_qkv_bias": s.has("attn_q.bias"),
        "use_parallel_residual": not s.has("ffn_norm.weight"),
    }


def _falcon(s: Settings) -> Options:
    groups = s.count("attention.head_count_kv")
    return {
        "rope_parameters": rope.parameters(s),
        "layer_norm_epsilon": s("attention.layer_norm_epsilon"),
        "ffn_hidden_size": s.extent("ffn_up.weight", 0),
        "num_kv_heads": groups,
        "new_decoder_architecture": groups > 1 or s.has("attn_norm_2.weight"),
        "num_ln_in_parallel_attn": 1 + s.has("attn_norm_2.weight"),
    }


def _bloom(s: Settings) -> Options:
    s.expect("attention.head_count_kv", s("attention.head_count"))
    return {}


def _gpt2(s: Settings) -> Options:
    return {"n_positions": s("context_length"), "n_inner": s.extent("ffn_up.weight", 0)}


def _mamba(s: Settings) -> Options:
    s.expect("attention.head_count", 0)
    return {"model_type": "falcon_mamba" if s("ssm.dt_b_c_rms", False) else "mamba"}


# By `general.architecture`: the usual `model_type`, and the options that the table lacks.
_ARCHITECTURES: dict[str, tuple[str, Callable[[Settings], Options]]] = {
    "llama": ("llama", _llama),
    "qwen2": ("qwen2", _qwen),
    "qwen2moe": ("qwen2_moe", _qwen),
    "qwen3": ("qwen3", _qwen),
    "qwen3moe": ("qwen3_moe", _qwen),
    "qwen35": ("qwen3_5_text", _qwen35),
    "qwen35moe": ("qwen3_5_moe_text", _qwen35),
    "gemma": ("gemma", _attention),
    "gemma2": ("gemma2", _gemma),
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
    "phi3": ("phi3", _phi3),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "minimax-m2": ("minimax_m2", _minimax),
    "lfm2": ("lfm2", _lfm2),
    "nemotron": ("nemotron", _nemotron),
    "stablelm": ("stablelm", _stablelm),
    "starcoder2": ("starcoder2", lambda s: _attention(s) | {"use_bias": s.has("attn_q.bias")}),
    "falcon": ("falcon", _falcon),
    "bloom": ("bloom", _bloom),
    "gpt2": ("gpt2", _gpt2),
    "mamba": ("mamba", _mamba),
}


def check_architecture(file: File) -> None:
    one_of(file.architecture, "general.architecture", tuple(_ARCHITECTURES))


def options_of(file: File) -> Options:
    """What config.json would hold."""
    (model_type, read), settings = _ARCHITECTURES[file.architecture], Settings(file)
    options = _tabled(settings, model_type.removesuffix("_text"))
    options |= {"model_type": model_type} | read(settings)
    for key in sorted(settings.unread):
        refuse(
            f"a file with {key}={file.metadata[key]!r:.60}, which may change what it computes",
            "such a file if it is given the model's configuration, as config=",
        )
    return options


def stop_tokens(file: File) -> list[int]:
    """A chat model ends its turn with another token than a text."""
    named: Any = [file.metadata.get(f"tokenizer.ggml.{x}_token_id") for x in ("eos", "eot", "eom")]
    tokens, kinds = (file.metadata.get(f"tokenizer.ggml.{x}", []) for x in ("tokens", "token_type"))
    stops = set(_STOPS) - {"<|end|>" if "<|return|>" in tokens else ""}  # there it ends a thought
    pairs = enumerate(zip(tokens, kinds, strict=False))
    found = [i for i, (token, kind) in pairs if kind == _CONTROL and token in stops]
    return [i for i in dict.fromkeys(named + found) if i is not None]
