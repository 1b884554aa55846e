"""The settings that each format may have. Any other might change what its tensors mean.

A table maps a setting to the values that are served, or to None if any value passes here: the
format's reader interprets it, the tensors show it, or it only says how the weights were calibrated.
"""

from collections.abc import Mapping
from typing import Any

import blasplan as bp

from .layer import Config, one_of

Settings = Mapping[str, tuple[Any, ...] | None]


def _any(names: str) -> dict[str, tuple[Any, ...] | None]:
    return dict.fromkeys(names.split())


# GPTQModel keeps in `meta` only what does not affect inference.
_GPTQMODEL = _any("""
    quant_method method bits group_size sym desc_act dynamic lm_head meta pack_dtype pack_impl
    damp_percent damp_auto_increment static_groups true_sequential act_group_aware mse hessian
    fallback gptaq foem smooth smoother model_name_or_path model_file_base_name name_or_path
""")
_AUTO_ROUND = _any("""
    autoround_version provider amp batch_size train_bs dataset iters lr minmax_lr nsamples n_samples
    seqlen gradient_accumulate_steps low_gpu_mem_usage scale_dtype enable_minmax_tuning
    enable_norm_bias_tuning enable_quanted_input block_name_to_quantize to_quant_block_names
    quant_block_list act_bits act_data_type act_dynamic act_group_size act_sym static_kv_dtype
    static_kv_granularity static_attention_dtype static_attention_granularity
""")
_TRANSFORMERS = _any("""
    backend tokenizer pad_token_id model_seqlen max_input_length cache_block_outputs
    module_name_preceding_first_block modules_in_block_to_quantize modules_to_not_convert
    use_cuda_fp16 use_exllama disable_exllama exllama_config
""")
_INTEGERS = _GPTQMODEL | _AUTO_ROUND | _TRANSFORMERS | _any("checkpoint_format format")
_INTEGERS["data_type"] = "int", "int_sym", "int_asym", "int_sym_gptq", "rtn_int_sym"
_FP8_TYPES = "e4m3", "e5m2", "float8_e4m3fn", "float8_e5m2"

GPTQ = _INTEGERS
AWQ = _INTEGERS | _any("""
    version w_bit q_group_size zero_point do_fuse fuse_max_seq_len modules_to_fuse
""")
FP8 = _GPTQMODEL | _AUTO_ROUND | dict.fromkeys(("fmt", "format", "checkpoint_format"), _FP8_TYPES)
FP8["scale_fmt"] = "float", "ue8m0"
FP8 |= _any("""
    weight_block_size weight_scale_method weight_scale_semantics weight_per_tensor act_per_tensor
    activation_scheme kv_cache_scheme ignored_layers modules_to_convert modules_to_not_convert
    dequantize expert_dtype data_type packing_format extra_config activation_scale_ub
""")
MXFP4 = _any("quant_method modules_to_not_convert dequantize")

MODELOPT = _any("""
    quant_method quant_library producer group_size config_groups quantized_layers ignore
    exclude_modules kv_cache_scheme kv_cache_quant_algo kv_cache_quantized_layers
    kv_cache_schema_version
""")
MODELOPT["quant_algo"] = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"),
    *("MXFP8", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "MIXED_PRECISION"),
)

BITSANDBYTES = _any("""
    quant_method load_in_4bit _load_in_4bit bnb_4bit_compute_dtype bnb_4bit_quant_storage
    bnb_4bit_quant_type bnb_4bit_use_double_quant llm_int8_enable_fp32_cpu_offload
    llm_int8_has_fp16_weight llm_int8_skip_modules llm_int8_threshold
""")
QUANT_STATE = _any("blocksize dtype shape nested_blocksize nested_dtype nested_offset")
QUANT_STATE["quant_type"] = ("nf4",)

COMPRESSED_TENSORS = _any("""
    quant_method version config_groups format sparsity_config ignore kv_cache_scheme
    quantization_status global_compression_ratio run_compressed dequantize use_optimized_inference
    blasplan_schemes
""")
SPARSITY = _any("targets ignore global_sparsity sparsity_structure registry_requires_subclass")
SPARSITY["format"] = ("dense",)
CONFIG_GROUP = _any("targets weights format input_activations output_activations")
WEIGHTS = _any("""
    type num_bits symmetric strategy group_size block_structure scale_dtype zp_dtype observer
    observer_kwargs
""")
WEIGHTS["actorder"] = True, "group", "dynamic", "weight", "static"


def check(config: Config, known: Settings, where: str) -> None:
    """Refuse what the table lacks, unless it is null, false or empty."""
    for name, value in config.items():
        if value is None or value is False or value in ("", [], (), {}):
            continue
        if name not in known:
            raise bp.UnsupportedError(
                bp.Refusal.SCHEME,
                f"blasplan cannot read a checkpoint with {name}={value!r:.60} in {where}: "
                "that setting may change what the weights mean",
            )
        if choices := known[name]:
            one_of(value, f"{name} in {where}", choices)


def synonyms(config: Config, names: tuple[str, ...], default: Any) -> Any:
    """A setting that tools write under several names, in either case."""
    given = {name: config[name] for name in names if config.get(name) is not None}
    values = [x.lower() if isinstance(x, str) else x for x in given.values()]
    if any(x != values[0] for x in values):
        raise ValueError(f"the settings {given} name one thing, but disagree")
    return values[0] if values else default
