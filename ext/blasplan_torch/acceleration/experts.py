"""The experts implementation "blasplan" of transformers: a layer of experts as two ragged products.

The compiler traces this file. Nothing in it reads the routing on the host.
"""

import inspect
import math
import sys
from typing import Any

import torch
from torch import Tensor, nn

import blasplan as bp
from blasplan.frontend.gradients import add_rows

from .. import takeover
from ..holding import Holder
from ..importing import when_imported
from ..precision import compute_for
from ..subclasses import BARE
from . import brevity, probing
from .bytecode import is_straight
from .mixing import is_bare

NAME = "blasplan"
HOME = "transformers.integrations.moe"
_GATE = "_blasplan_gate"  # on a module of experts: the activation that it was found to apply
FORMER = "_blasplan_former"  # and the implementation that it had before
_FLAGS = "has_gate", "has_bias", "is_transposed"
_HALVES = torch.bfloat16, torch.float16
_is_traced = torch.compiler.is_dynamo_compiling


def is_experts(module: nn.Module) -> bool:
    """Whether a module takes its implementation from transformers' own table of them."""
    forward = type(module).forward
    if not all(name in vars(module) for name in _FLAGS) or not inspect.isfunction(forward):
        return False
    table = getattr(sys.modules.get(HOME), "ALL_EXPERTS_FUNCTIONS", None)
    return table is not None and any(x.cell_contents is table for x in forward.__closure__ or ())


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _gate_of(experts: Any) -> str | None:
    """A probe speaks only for a gate that has no branch, and no tensor that may change."""
    gate = getattr(experts._apply_gate, "__func__", None)
    state = {*experts._parameters, *experts._buffers, *experts._modules} - {"act_fn"}
    if gate is None or not is_straight(gate) or state & set(gate.__code__.co_names):
        return None
    return probing.gate_of(experts._apply_gate)


def examine(experts: Any) -> None:
    """Find out whether what lies between the two products can be an epilogue of the first."""
    activation, name = getattr(experts, "act_fn", None), None
    if isinstance(activation, nn.Module):
        probing.examine(activation)
    if known := probing.proven(activation):
        name = _gate_of(experts) if experts.has_gate else known
    vars(experts)[_GATE] = name, activation


def fused_activation(experts: Any) -> str | None:
    if _GATE not in experts.__dict__:
        if torch.compiler.is_compiling():
            return None
        examine(experts)
    name, activation = experts.__dict__[_GATE]
    if name is None or experts.act_fn is not activation:
        return None
    return name if not isinstance(activation, nn.Module) or is_bare(activation) else None


def _operand(experts: Any, weight: Any, dtype: torch.dtype) -> Any:
    if isinstance(weight, Holder):
        return weight._operand(dtype)
    return weight if experts.is_transposed else bp.batched_transpose(weight)


def _is_worthwhile(x: Tensor, weights: list[Any]) -> bool:
    if isinstance(weights[0], Holder):
        return True
    return (
        type(x) in BARE
        and all(type(weight) in BARE for weight in weights)
        and takeover.is_served(x)
        and takeover.result_dtype(weights[0]) in _HALVES
        and takeover.is_unobserved()
    )


def _is_left_to_compile(experts: Any, rows: Any, weight: Any) -> bool:
    """Whether they are brief, and had torch's grouped product, which costs the host less."""
    return (
        experts.__dict__.get(FORMER) == "grouped_mm"
        and type(weight) in BARE
        and weight.dtype is torch.bfloat16
        and brevity.is_brief_when_compiled(rows * math.prod(weight.shape[1:]), brevity.LEAST_WORK)
    )


def _as_before(experts: Any, *inputs: Tensor) -> Any:
    former = experts.__dict__.get(FORMER, "grouped_mm")
    if former == "eager":
        return type(experts).forward.__wrapped__(experts, *inputs)
    # Not from sys.modules, which the compiler of torch 2.11 fails on if it grows meanwhile.
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    return ALL_EXPERTS_FUNCTIONS[former](experts, *inputs)


class _Sum(torch.autograd.Function):
    """The sum of each token's rows. Its gradient is a gather, with no atomics."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor, bounds: Tensor, tokens: Tensor) -> Any:
        ctx.save_for_backward(tokens)
        return add_rows(rows, places, bounds)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.index_select(0, *ctx.saved_tensors), None, None, None


def _sum(rows: Tensor, order: Tensor, tokens: Tensor, numbers: Tensor, shape: torch.Size) -> Any:
    """Over the choices of each token, whose rows are in this `order`."""
    if torch.compiler.is_compiling() or not takeover.is_unobserved() or not rows.numel():
        unsorted = torch.empty_like(rows).index_copy(0, order, rows)
        return unsorted.view(*shape, rows.shape[1]).sum(1)
    places = torch.empty_like(order).scatter_(0, order, numbers)
    bounds = numbers[: len(order) + 1 : shape[-1]]
    if rows.requires_grad:
        return _Sum.apply(rows, places, bounds, tokens)  # type: ignore[no-untyped-call]
    return add_rows(rows, places, bounds)


def forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """An index past the last expert, as expert parallelism gives, is in no group and adds zero."""
    names = weight_names(experts)
    weights = [getattr(experts, name) for name in names]
    is_left = _is_traced() and _is_left_to_compile(experts, top_k_index.numel(), weights[0])
    if is_left or not _is_worthwhile(hidden_states, weights):
        return _as_before(experts, hidden_states, top_k_index, top_k_weights)
    is_packed = isinstance(weights[0], Holder)
    x = hidden_states if is_packed else hidden_states.to(weights[0].dtype)
    count = (weights[0].weight_values if is_packed else weights[0]).shape[0]
    first, second = (_operand(experts, weight, x.dtype) for weight in weights)
    biases = [
        getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else None for name in names
    ]

    chosen, order = top_k_index.reshape(-1).sort(stable=True)
    numbers = torch.arange(count + order.shape[0], device=order.device)
    ends = torch.searchsorted(chosen, numbers[:count], right=True)
    ragged: dict[str, Any] = {"offsets": ends, "compute": compute_for(x)}
    tokens, routing = (
        order // top_k_index.shape[-1],
        top_k_weights.reshape(-1, 1).index_select(0, order),
    )

    name = fused_activation(experts)
    is_gated = name is not None and experts.has_gate
    h = bp.matmul(
        x, first, a_index=tokens, bias=biases[0], activation=name, gated=is_gated, **ragged
    )
    if name is None:
        h = experts._apply_gate(h) if experts.has_gate else experts.act_fn(h)
    has_norm = getattr(experts, "has_post_expert_norm", False)
    if has_norm or experts.has_bias:
        y = bp.matmul(h, second, bias=biases[1], **ragged)
        if has_norm:
            y = experts._apply_post_expert_norm(y, chosen.clamp(max=count - 1))
        y = y * routing
    else:
        y = bp.matmul(h, second, alpha=routing, **ragged)
    return _sum(y, order, tokens, numbers, top_k_index.shape).to(hidden_states.dtype)


def offer_experts() -> None:
    when_imported(HOME, lambda home: home.ExpertsInterface.register(NAME, forward))
