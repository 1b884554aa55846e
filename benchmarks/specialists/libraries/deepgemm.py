"""DeepGEMM, with vLLM's kernels for quantizing, gating and permuting."""

from collections.abc import Callable

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import deep_gemm_utils
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.utils import deep_gemm

from ..operands import BF16, BLOCK, Layer, Matrices, Product, Routing

Scaled = tuple[Tensor, Tensor]


def _result(x: Scaled, w: Matrices) -> Tensor:
    return x[0].new_empty(len(x[0]), w.shape[-2], dtype=torch.bfloat16)


def product(w: Matrices) -> Product:
    def multiply(x: Scaled) -> Tensor:
        deep_gemm.fp8_gemm_nt(x, (w.values, w.scales), out := _result(x, w))
        return out

    def bind(x: Matrices) -> Callable[[], Tensor]:
        if x.kind == BF16:
            layout = {"column_major_scales": True, "tma_aligned_scales": True}
            return lambda: multiply(fp8_utils.per_token_group_quant_fp8(x.values, BLOCK, **layout))
        scales = deep_gemm.get_col_major_tma_aligned_tensor(x.scales)
        return lambda: multiply((x.values, scales))

    return bind


def _grouped(x: Scaled, w: Matrices, experts: Tensor) -> Tensor:
    out = _result(x, w)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(x, (w.values, w.scales), out, experts)
    return out


def experts(w_in: Matrices, w_out: Matrices) -> Layer:
    def layer(x: Tensor, routing: Routing) -> Tensor:
        quantized = fp8_utils.per_token_group_quant_fp8(x, BLOCK)
        values, scales, owners, places, alignment = deep_gemm_utils.deepgemm_moe_permute(
            *quantized, routing.ids, w_in.shape[0], expert_map=None, expert_tokens_meta=None
        )
        with deep_gemm.mk_alignment_scope(alignment):
            z = _grouped((values, scales), w_in, owners)
            y = _grouped(fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(z), w_out, owners)
        out = torch.empty_like(x)
        deep_gemm_utils.deepgemm_unpermute_and_reduce(
            y, routing.ids, routing.weights, places, expert_map=None, output=out
        )
        return out

    return layer
