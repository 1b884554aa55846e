"""blasplan's operators, by which the compiler, a mode or an exported program sees its work.

`autograd/operators.py` gives them their derivatives. The compiler traces `named_inputs`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from blasplan.frontend import arguments, calls, gradients
from blasplan.frontend.arguments import SCALARS

from . import _private, profiling
from ._private import IS_ENABLED, PROFILER
from .formulas import name_of
from .tensors.dtypes import BY_NAME, aux_dtype, result_name
from .tensors.operands import FIELDS, Operand, PackedOperand, assembled, flattened, for_blasplan

# The inputs of `blasplan::matmul`. Stored programs name them, so a new one goes at the end.
INPUTS = {
    **dict.fromkeys(("a", "b"), "Tensor"),
    **dict.fromkeys(("c", "bias", "alpha_array", "beta_array"), "Tensor?"),
    **dict.fromkeys(("alpha", "beta"), "Scalar?"),
    "keep_aux": "bool",
    "activation": "str?",
    "out_dtype": "ScalarType?",
    "compute": "str?",
    "fast_accum": "bool",
    "strategy": "str?",
    "max_workspace": "int?",
    "by_value": "bool",  # a scalar's array on the host stands for its number, as a NumPy scalar's
    **{f"{name}_{field}": kind for name in "ab" for field, kind in FIELDS.items()},
    **dict.fromkeys(("offsets", "a_index"), "Tensor?"),
    **dict.fromkeys(("gated", "batch_invariant"), "bool"),
}
_DEFAULTS = {"Tensor": "", "bool": "=False"}
LISTED = ", ".join([f"{kind} {x}{_DEFAULTS.get(kind, '=None')}" for x, kind in INPUTS.items()])
SCHEMA = f"({LISTED}) -> (Tensor, Tensor)"
_TYPES: dict[str, Any] = {
    **dict.fromkeys(SCALARS, (Tensor, int, float, complex)),
    **dict.fromkeys(("fast_accum", "gated", "batch_invariant"), bool),
    **dict.fromkeys(("compute", "strategy"), str),
    "max_workspace": int,
}


def takes(a: Operand, b: Operand, kwargs: dict[str, Any]) -> bool:
    """Whether the schema can hold these values of its arguments."""
    if not all(isinstance(x, _TYPES[name]) for name, x in kwargs.items() if name in _TYPES):
        return False
    may_be_open = "epilogue" in kwargs and "out_dtype" not in kwargs  # as of FP8 that is reduced
    return result_name(a.dtype, b.dtype, kwargs.get("out_dtype")) != "" or may_be_open


def named_inputs(a: Operand, b: Operand, kwargs: dict[str, Any], keep_aux: bool) -> dict[str, Any]:
    named = flattened(a, b, kwargs)
    named["out_dtype"] = BY_NAME.get(result_name(a.dtype, b.dtype, kwargs.get("out_dtype")))
    if "activation" in kwargs:
        named["activation"], named["keep_aux"] = name_of(kwargs["activation"]), keep_aux
    for name in SCALARS:
        if isinstance(kwargs.get(name), Tensor):
            named[f"{name}_array"] = named.pop(name)
    return named


def in_order(named: dict[str, Any]) -> list[Any]:
    return [named.get(name, False if kind == "bool" else None) for name, kind in INPUTS.items()]


def call_of(inputs: Any, keywords: Any = ()) -> tuple[Any, Any, dict[str, Any], bool]:
    """The operands, `kwargs` with any `by_value`, and whether the second result is `aux`."""
    # torch leaves defaults off the end.
    pairs = *zip(INPUTS, inputs, strict=False), *dict(keywords).items()
    named = {k.removesuffix("_array"): x for k, x in pairs if x is not None and x is not False}
    may_keep = named.pop("keep_aux", False)
    has_aux = may_keep and gradients.needs_aux(named.get("activation"), named.get("gated"))
    return *assembled(named), has_aux


def launch(a: Any, b: Any, kwargs: dict[str, Any], call: Any = None) -> Any:
    """A product that has been intercepted, or is part of one. Only a profiler sees it."""
    if type(a) is PackedOperand or type(b) is PackedOperand:
        a, b = for_blasplan(a), for_blasplan(b)
    if PROFILER[IS_ENABLED] or profiling.IS_UNDER_NSIGHT:
        return calls.run(a, b, kwargs)
    return calls.launch(a, b, kwargs, call)


def by_value(kwargs: dict[str, Any]) -> dict[str, Any]:
    """It takes that flag out, and puts in the numbers that it stands for."""
    if kwargs.pop("by_value", False):
        for name in SCALARS:
            if isinstance(x := kwargs.get(name), Tensor) and x.is_cpu and x.ndim == 0:
                kwargs[name] = x.item()
    return kwargs


def run(a: Operand, b: Operand, kwargs: dict[str, Any]) -> Any:
    """`launch`, for an operator."""
    return launch(a, b, by_value(kwargs))


def _new_aux(like: Tensor, a: Operand, b: Operand, kwargs: dict[str, Any]) -> Tensor:
    shape = arguments.product_shape(a.shape, b.shape, kwargs)
    return like.new_empty(shape, dtype=aux_dtype(kwargs["out_dtype"]))


@torch.library.custom_op("blasplan::matmul", mutates_args=(), schema=SCHEMA)
def matmul(*inputs: Any) -> tuple[Tensor, Tensor]:
    """`bp.matmul`. The second result is `aux` if the backward pass needs that, or else empty."""
    a, b, kwargs, has_aux = call_of(inputs)
    if not has_aux:
        return run(a, b, kwargs), inputs[0].new_empty(0)
    kwargs["aux"] = aux = _new_aux(inputs[0], a, b, kwargs)
    return run(a, b, kwargs), aux


@matmul.register_fake
def _(*inputs: Any) -> tuple[Tensor, Tensor]:
    (a, b, kwargs, has_aux), like = call_of(inputs), inputs[0]
    if a.shape and b.shape:
        _private.check(
            a.shape[-1] == b.shape[-2:][0],
            lambda: f"the inner sizes differ: a has shape {a.shape}, and b has shape {b.shape}",
        )
    shape = arguments.result_shape(a.shape, b.shape, kwargs)
    out = like.new_empty(shape, dtype=kwargs["out_dtype"])
    return out, _new_aux(like, a, b, kwargs) if has_aux else like.new_empty(0)


@register_flop_formula(torch.ops.blasplan.matmul, get_raw=True)
def _matmul_flops(*inputs: Any, out_val: Any = None, **named: Any) -> int:
    a, b, kwargs, _ = call_of(inputs, named)
    return arguments.flops(a.shape, b.shape, kwargs)


@torch.library.custom_op("blasplan::count", mutates_args=())
def count(like: Tensor, flops: int) -> None:
    """Tells a mode of a product that `blasplan::matmul` cannot take."""


count.register_fake(lambda like, flops: None)
register_flop_formula(torch.ops.blasplan.count)(lambda like, flops, **_: flops)


# The next two are each other's gradient. As operators, they keep the compiler from putting atomics
# in their place. Neither reads an index on the host, and an index that names no row adds nothing.


def gathered(x: Tensor, index: Tensor) -> Tensor:
    rows: Tensor = (
        gradients.gather_rows(x, index) if len(x) else x.new_zeros(len(index), x.shape[1])
    )
    return rows


def added(x: Tensor, index: Tensor, count: int) -> Tensor:
    """Row r of `count` is the sum of the rows of `x` whose index is r, in their own order."""
    sums: Tensor
    if x.numel() == 0 or count == 0:
        sums = x.new_zeros((count, x.shape[1]))
    elif len(x) <= gradients.MOST_INVERTED[0] and count <= gradients.MOST_INVERTED[1]:
        sums = gradients.add_indexed_rows(x, index, count)
    else:
        targets, order = index.clamp(-1, count).int().sort(stable=True)
        rows = torch.arange(count + 1, dtype=torch.int32, device=x.device)
        sums = gradients.add_rows(x, order, torch.searchsorted(targets, rows))
    return sums


gather_rows = torch.library.custom_op("blasplan::gather_rows", gathered, mutates_args=())
gather_rows.register_fake(lambda x, index: x.new_empty((index.shape[0], x.shape[1])))
add_rows = torch.library.custom_op("blasplan::add_rows", added, mutates_args=())
add_rows.register_fake(lambda x, index, count: x.new_empty((count, x.shape[1])))


def _layout(x: Tensor) -> Tensor:
    """A meta tensor whose shape and strides are numbers, where those of `x` may be symbols.

    The compiler reads them without a guard, and then drops the call.
    """
    return torch.empty_strided(_private.hints(x.shape), _private.hints(x.stride()), device="meta")


layout = torch.library.custom_op("blasplan::layout", _layout, mutates_args=())
layout.register_fake(_layout)


def begin_alike(x: Tensor, y: Tensor) -> bool:
    """Whether two tensors begin at one address. They need not have memory."""
    try:
        is_alias = _private.is_alias(x, y)
    except RuntimeError:  # a transform's tensor has no storage
        return False
    return bool(is_alias and len({*_private.hints([x.storage_offset(), y.storage_offset()])}) == 1)


def _repeat(x: Tensor, y: Tensor) -> Tensor:
    """Likewise a meta tensor for the compiler. Its length is 1 if they `begin_alike`, or else 0."""
    return torch.empty(int(begin_alike(x, y)), device="meta")


repeat = torch.library.custom_op("blasplan::repeat", _repeat, mutates_args=())
repeat.register_fake(_repeat)
