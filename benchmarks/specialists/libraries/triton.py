"""Triton's `matmul_ogs`, as vLLM bundles it, with the gate, the gather and the scatter fused."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from vllm.utils.import_utils import import_triton_kernels

from ..operands import Layer, Matrices, Routing


@triton.jit
def _gate(z):
    gate, up = tl.split(tl.reshape(z, (z.shape[0], z.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * up


def experts(w_in: Matrices, w_out: Matrices) -> Layer:
    import_triton_kernels()  # gives the bundled copy its usual name
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
    from triton_kernels.routing import routing as sort

    gate = FusedActivation(FnSpecs("silu_gate", _gate, ()), (), reduction_n=2)
    interleaved = torch.stack(w_in.values.chunk(2, 1), 2).flatten(1, 2)

    def layer(x: Tensor, routing: Routing) -> Tensor:
        data, gather, scatter = sort(routing.logits, routing.ids.shape[1], expt_indx=routing.ids)
        h = matmul_ogs(x, interleaved.mT, None, data, gather_indx=gather, fused_activation=gate)
        return matmul_ogs(
            h, w_out.values.mT, None, data, scatter_indx=scatter, gammas=data.gate_scal
        )

    return layer
