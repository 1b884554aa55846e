"""The experts implementation "blasplan" of transformers: a layer of experts as two ragged products.

The compiler traces this file. Nothing in it reads the routing on the host.
"""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

import blasplan as bp
from blasplan.frontend import constant, when_imported
from blasplan.frontend.gradients import add_rows

from .. import policy
from ..autograd.operators import FOLLOWED
from ..nn.adapters import Factors, base_and_factors
from ..nn.subclassing import forward_of, origin
from ..tensors.dtypes import compute_for
from ..tensors.quantized import QuantizedTensor, is_rearranged
from ..weights.copies import to_stored_order
from ..weights.products import operand
from . import activations

NAME = "blasplan"
_HOME = "transformers.integrations.moe"
_FORMER = "_blasplan_former"  # on a module of experts: the implementation that it had before
_REPLACED = None, "auto", "eager", "grouped_mm", "batched_mm", NAME  # others are chosen on purpose
_FLAGS = "has_gate", "has_bias", "is_transposed"


def is_experts(module: nn.Module) -> bool:
    """Whether a module takes its implementation from transformers' own table of them."""
    forward = forward_of(type(module))
    if not all(name in vars(module) for name in _FLAGS) or not inspect.isfunction(forward):
        return False
    table = getattr(sys.modules.get(_HOME), "ALL_EXPERTS_FUNCTIONS", None)
    return table is not None and any(x.cell_contents is table for x in forward.__closure__ or ())


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def may_take(module: Any) -> bool:
    return is_experts(module) and module.config._experts_implementation in _REPLACED


def take(modules: list[Any]) -> None:
    """They share their configuration, so all are read before it is changed."""
    for module in modules:
        if (former := module.config._experts_implementation) != NAME:
            vars(module)[_FORMER] = former or "eager"
    for module in modules:
        module.config._experts_implementation_internal = NAME


@constant
def _is_default_gate(function: Any) -> bool:
    return origin(function) == (_HOME, "_default_apply_gate")


def fused_activation(experts: Any) -> str | None:
    """What lies between the two products, if that can be the epilogue of the first."""
    if experts.has_gate and (
        "_apply_gate" in experts.__dict__ or not _is_default_gate(type(experts)._apply_gate)
    ):
        return None
    return activations.name_of(experts.act_fn)


def _as_before(experts: Any, x: Tensor, index: Tensor, weights: Tensor) -> Any:
    """transformers' implementations know no negative index."""
    inputs = x, index.clamp(min=0), weights.masked_fill(index < 0, 0)
    former, own = experts.__dict__.get(_FORMER, "grouped_mm"), type(experts).forward
    if former == "eager" and hasattr(own, "__wrapped__"):
        while hasattr(own, "__wrapped__"):  # down to the model's own loop over the experts
            own = own.__wrapped__
        return own(experts, *inputs)
    # Not from sys.modules, which the compiler of torch 2.11 fails on if it grows meanwhile.
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    return ALL_EXPERTS_FUNCTIONS["grouped_mm" if former == "eager" else former](experts, *inputs)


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
    if torch.compiler.is_compiling() or not policy.is_unobserved() or not rows.numel():
        unsorted = torch.empty_like(rows).index_copy(0, order, rows)
        return unsorted.view(*shape, rows.shape[1]).sum(1)
    places = torch.empty_like(order).scatter_(0, order, numbers)
    bounds = numbers[: len(order) + 1 : shape[-1]]
    if rows.requires_grad:
        return _Sum.apply(rows, places, bounds, tokens)  # type: ignore[no-untyped-call]
    return add_rows(rows, places, bounds)


def _product(
    x: Tensor,
    weight: Any,
    factors: list[Factors],
    is_transposed: bool,
    chosen: Tensor,
    **kwargs: Any,
) -> Any:
    """Each row by the matrix of its `chosen` expert, and by LoRA's factors beside that."""
    for left, right, scale in factors:
        down, up = (left, right) if is_transposed else (right.mT, left.mT)
        ragged = {name: kwargs[name] for name in ("offsets", "compute")}
        inner = bp.matmul(x.to(down.dtype), down, a_index=kwargs.get("a_index"), **ragged)
        term = bp.matmul(inner, up, alpha=scale * kwargs.get("alpha", 1), **ragged)
        kwargs |= {"c": term + kwargs["c"] if "c" in kwargs else term, "beta": 1}
    if type(weight) is not QuantizedTensor or weight.form.is_transposed != is_transposed:
        return bp.matmul(x, weight if is_transposed else bp.batched_transpose(weight), **kwargs)
    if is_rearranged(weight):
        columns = weight.columns
        if columns is not None and columns.ndim > 1:  # each expert has an order of its own
            x = FOLLOWED.gather_rows(x, kwargs.pop("a_index")) if "a_index" in kwargs else x
            columns = columns[chosen.clamp(max=len(columns) - 1)]
            x = to_stored_order(x[:, None], weight.form.padding, columns)[:, 0]
        else:
            x = to_stored_order(x, weight.form.padding, columns)
    return bp.matmul(x, operand(weight, x.dtype), **kwargs)


def forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """An index that names no expert, as -1 or one past the last, is in no group and adds zero."""
    names = weight_names(experts)
    (up, up_factors), (down, down_factors) = [base_and_factors(experts, name) for name in names]
    if type(up) is QuantizedTensor or type(down) is QuantizedTensor:
        x, count = hidden_states, (up.codes if type(up) is QuantizedTensor else up).shape[0]
    elif policy.takes_experts(
        hidden_states,
        [up, down],
        top_k_index.numel(),
        experts.__dict__.get(_FORMER) == "grouped_mm",
    ):
        x, count = hidden_states.to(up.dtype), up.shape[0]
    else:
        return _as_before(experts, hidden_states, top_k_index, top_k_weights)
    biases = [
        getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else None for name in names
    ]

    unsigned = top_k_index & torch.iinfo(top_k_index.dtype).max  # so a negative one sorts last
    chosen, order = unsigned.reshape(-1).sort(stable=True)
    numbers = torch.arange(count + order.shape[0], device=order.device)
    ends = torch.searchsorted(chosen, numbers[:count], right=True)
    ragged: dict[str, Any] = {"offsets": ends, "compute": compute_for(x, experts)}
    tokens = order // top_k_index.shape[-1]
    routing = top_k_weights.reshape(-1, 1).index_select(0, order)

    name = fused_activation(experts)
    is_gated = name is not None and experts.has_gate
    first = up, up_factors, experts.is_transposed, chosen
    second = down, down_factors, experts.is_transposed, chosen
    h = _product(
        x, *first, a_index=tokens, bias=biases[0], activation=name, gated=is_gated, **ragged
    )
    if name is None:
        h = experts._apply_gate(h) if experts.has_gate else experts.act_fn(h)
    has_norm = getattr(experts, "has_post_expert_norm", False)
    if has_norm or experts.has_bias:
        y = _product(h, *second, bias=biases[1], **ragged)
        if has_norm:
            y = experts._apply_post_expert_norm(y, chosen.clamp(max=count - 1))
        y = y * routing
    else:
        y = _product(h, *second, alpha=routing, **ragged)
    return _sum(y, order, tokens, numbers, top_k_index.shape).to(hidden_states.dtype)


def offer_experts() -> None:
    when_imported(_HOME, lambda home: home.ExpertsInterface.register(NAME, forward))
