"""Humming, which quantizes activations by row. Its experts use vLLM's sorting and gating."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from humming import ops
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation, apply_moe_activation
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

from ..operands import BLOCK, FP8, INT4, Layer, Matrices, Product, Routing

_E4M3 = "float8e4m3"


def _repacked(w: Matrices, activations: str) -> HummingLayer:
    """Each row has its own scales, as after Humming's loader of FP8 checkpoints."""
    *experts, n, k = w.shape
    with w.values.device:
        layer = HummingLayer(
            shape_n=n,
            shape_k=k,
            weight_config={"dtype": _E4M3 if w.kind == FP8 else "uint4", "group_size": BLOCK},
            input_config={"dtype": activations},
            num_experts=experts[0] if experts else None,
            torch_dtype=torch.bfloat16,
        )
    layer.load_from_tensors({"weight": w.values.view(torch.int32), "weight_scale": w.row_scales()})
    layer.transform()
    return layer


def _configs(layer: HummingLayer, rows: int, gemm_type: str) -> dict[str, Any]:
    """Its heuristics' choice. Left alone, it would also compile those for all other lengths."""
    tuning = get_heuristics_config(layer.humming_metas[""], rows, gemm_type=gemm_type)
    return {"compute_config": {"gemm_type": gemm_type}, "tuning_config": tuning}


def product(w: Matrices) -> Product:
    layer = _repacked(w, _E4M3)

    def on(x: Matrices) -> Callable[[], Tensor]:
        configs = _configs(layer, len(x.values), "dense")
        # In 0.1.6 a block multicasts its next tile into memory that its partner's epilogue may
        # still be using. With 4-bit weights the results show it.
        if w.kind == INT4:
            configs["tuning_config"] = configs["tuning_config"] | {"multi_cast_size_a": 1}
        return partial(layer, x.values, **configs)

    return on


def experts(w_in: Matrices, w_out: Matrices, activations: str = _E4M3) -> Layer:
    first, second = _repacked(w_in, activations), _repacked(w_out, activations)

    def layer(x: Tensor, routing: Routing) -> Tensor:
        tokens, top = routing.ids.shape
        configs = [_configs(each, tokens * top, "indexed") for each in (first, second)]
        block = configs[0]["tuning_config"]["block_shape"][0]
        rows, owners, total = moe_align_block_size(routing.ids, block, w_in.shape[0])
        order = {"sorted_ids": rows, "expert_ids": owners, "num_tokens_padded": total}
        z = first(x, top_k=top, **order, **configs[0])
        apply_moe_activation(MoEActivation.SILU, h := z.new_empty(len(z), w_out.shape[-1]), z)
        y = second(h, **order, **configs[1])
        return ops.moe_fused_mul_sum(y.view(tokens, top, -1), routing.weights)

    return layer


experts_a16 = partial(experts, activations="bfloat16")
