"""vLLM's expert layers. `fused_experts` finds the tuned configurations that vLLM ships."""

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.scalar_type import scalar_types

from ..operands import BLOCK, FP8, Layer, Matrices


def fused_moe(w_in: Matrices, w_out: Matrices) -> Layer:
    config = None
    if w_in.kind == FP8:
        config = fp8_w8a8_moe_quant_config(w_in.scales, w_out.scales, block_shape=[BLOCK, BLOCK])
    return lambda x, routing: fused_experts(
        x, w_in.values, w_out.values, routing.weights, routing.ids, quant_config=config
    )


def _repacked(w: Matrices) -> tuple[Tensor, Tensor]:
    g, n, k = w.shape
    words = w.values.view(torch.int32).mT.contiguous()
    values = ops.gptq_marlin_moe_repack(
        words, perm=words.new_empty(g, 0), size_k=k, size_n=n, num_bits=4
    )
    return values, marlin_utils.marlin_moe_permute_scales(w.scales.bfloat16().mT, k, n, BLOCK)


def marlin(w_in: Matrices, w_out: Matrices) -> Layer:
    (w1, w1_scale), (w2, w2_scale) = _repacked(w_in), _repacked(w_out)
    workspace = marlin_utils.marlin_make_workspace_new(w1.device, max_blocks_per_sm=4)
    return lambda x, routing: fused_marlin_moe(
        x,
        w1,
        w2,
        bias1=None,
        bias2=None,
        w1_scale=w1_scale,
        w2_scale=w2_scale,
        topk_weights=routing.weights,
        topk_ids=routing.ids,
        quant_type_id=scalar_types.uint4b8.id,
        workspace=workspace,
    )
