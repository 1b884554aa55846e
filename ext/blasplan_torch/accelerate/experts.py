"""The experts implementation "blasplan" of transformers: a layer of experts as two ragged products.

The compiler traces this file. Nothing in it reads the routing on the host.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

import blasplan as bp
from blasplan.frontend import constant, when_imported
from blasplan.frontend.experts import first_product

from .. import mixture, policy
from ..autograd.operators import FOLLOWED
from ..nn.adapters import Factors, base_and_factors
from ..nn.subclassing import forward_of, origin
from ..tensors.dtypes import FP8, compute_for
from ..tensors.operands import needs_gradient
from ..tensors.quantized import QuantizedTensor, is_rearranged
from ..weights.copies import to_stored_order
from ..weights.products import operand
from . import activations, gates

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


def biases_of(experts: Any) -> list[Tensor | None]:
    names = weight_names(experts)
    return [getattr(experts, f"{x}_bias")[:, None] if experts.has_bias else None for x in names]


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


def fused_gate(experts: Any, up: Any) -> dict[str, Any]:
    """The arguments that make the model's own gate that epilogue, if it can be."""
    columns = up.shape[-1 if experts.is_transposed else -2]
    return gates.as_epilogue(experts, columns) if experts.has_gate else {}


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


def _is_packed(weight: Any, is_transposed: bool) -> bool:
    """And in the orientation in which it is multiplied."""
    return type(weight) is QuantizedTensor and weight.form.is_transposed == is_transposed


def operand_of(weight: Any, is_transposed: bool, dtype: Any) -> Any:
    if _is_packed(weight, is_transposed):
        return operand(weight, dtype)
    return weight if is_transposed else bp.batched_transpose(weight)


def _is_as_stored(weight: Any, is_transposed: bool) -> bool:
    """Whether a product needs nothing done to its rows first."""
    return type(weight) is not QuantizedTensor or (
        _is_packed(weight, is_transposed) and not is_rearranged(weight)
    )


def _product(
    x: Tensor,
    weight: Any,
    factors: list[Factors],
    is_transposed: bool,
    chosen: Callable[[], Tensor],
    **kwargs: Any,
) -> Any:
    """Each row by the matrix of its `chosen` expert, and by LoRA's factors beside that."""
    for left, right, scale in factors:
        down, up = (left, right) if is_transposed else (right.mT, left.mT)
        ragged = {name: kwargs[name] for name in ("offsets", "compute")}
        inner = bp.matmul(x.to(down.dtype), down, a_index=kwargs.get("a_index"), **ragged)
        term = bp.matmul(inner, up, alpha=scale * kwargs.get("alpha", 1), **ragged)
        kwargs |= {"c": term + kwargs["c"] if "c" in kwargs else term, "beta": 1}
    if _is_packed(weight, is_transposed) and is_rearranged(weight):
        columns = weight.columns
        if columns is not None and columns.ndim > 1:  # each expert has an order of its own
            x = FOLLOWED.gather_rows(x, kwargs.pop("a_index")) if "a_index" in kwargs else x
            columns = columns[chosen()]
            x = to_stored_order(x[:, None], weight.form.padding, columns)[:, 0]
        else:
            x = to_stored_order(x, weight.form.padding, columns)
    return bp.matmul(x, operand_of(weight, is_transposed, x.dtype), **kwargs)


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

    biases, routing = biases_of(experts), mixture.route(top_k_index, count)
    ragged: dict[str, Any] = {"offsets": routing.offsets, "compute": compute_for(x, experts)}

    def chosen() -> Tensor:
        """The expert of each row, or any for a row that has none."""
        return top_k_index.reshape(-1)[routing.order].long().clamp(0, count - 1)

    name, is_transposed = fused_activation(experts), experts.is_transposed
    first = {"a_index": routing.tokens, "bias": biases[0], "activation": name, **ragged}
    first["gated"] = name is not None and experts.has_gate
    # Fused, a gate would multiply again in the backward pass, and have no second derivative.
    if name is None and not needs_gradient(x, up, biases[0], *[y for f in up_factors for y in f]):
        first |= fused_gate(experts, up)
    # Then nothing lies between the products, and the first may round its result for the second.
    is_bare = ragged["compute"] == FP8 and name and not (up_factors or down_factors)
    if is_bare and _is_as_stored(up, is_transposed) and _is_as_stored(down, is_transposed):
        b, following = [operand_of(w, is_transposed, x.dtype) for w in (up, down)]
        h = first_product(x, b, following, top_k_weights, **first)
    else:
        h, following = _product(x, up, up_factors, is_transposed, chosen, **first), None

    def second(h: Any, **more: Any) -> Any:
        if type(h) is bp.Quantized:
            return bp.matmul(h, following, **more, **ragged)
        return _product(h, down, down_factors, is_transposed, chosen, **more, **ragged)

    if name is None and "epilogue" not in first:
        h = experts._apply_gate(h) if experts.has_gate else experts.act_fn(h)
    has_norm = getattr(experts, "has_post_expert_norm", False)
    if not (has_norm or experts.has_bias):
        return mixture.mix(second, h, routing, top_k_weights).to(hidden_states.dtype)
    y = second(h, bias=biases[1])
    y = experts._apply_post_expert_norm(y, chosen()) if has_norm else y
    return mixture.weighted_sum(y, routing, top_k_weights).to(hidden_states.dtype)


def offer_experts() -> None:
    when_imported(_HOME, lambda home: home.ExpertsInterface.register(NAME, forward))
