"""What `torch.compile` traces in place of a blasplan call. Importing this imports the compiler."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend import arguments, constant, contractions, unchecked
from blasplan.frontend.arguments import INDICES, OPTIONS, PARTS, SCALARS, TERMS
from blasplan.frontend.experts import layer
from blasplan.frontend.lists import LISTS, GroupedPlan, entry_arguments

from .. import _private, conversions, einsum, formulas, grouped, mixture, ops, policy
from ..autograd import operators, transforms
from ..tensors import operands
from ..tensors.dtypes import BY_NAME, FLOATS, NAMES, result_name
from ..tensors.operands import PackedOperand, needs_gradient
from ..tensors.quantized import QuantizedTensor, is_rearranged, packed_of
from ..tensors.subclasses import BARE, is_ordinary
from . import inductor

_NUMBERS = int, float, complex

torch.compiler.allow_in_graph(operators.transformed)
torch.compiler.allow_in_graph(mixture.transformed_sum)
_private.decompose_in_inductor(torch.ops.blasplan.matmul.default, inductor.as_launch)


class _Unwrappers:
    """The compiler cannot trace `singledispatch`, but can trace a function that it finds here."""


@constant
def _find_unwrapper(cls: type) -> str:
    name = f"for_{id(cls)}"
    setattr(_Unwrappers, name, staticmethod(bp.unwrap_op.dispatch(cls)))
    return name


@constant
def _has_own_hook(cls: type) -> bool:
    return bp.apply_operand.dispatch(cls) is not bp.apply_operand.default


def _unwrap(x: Any) -> Any:
    if _has_own_hook(type(x)):  # which must run on every call, so this is no tensor to trace
        return "N", x
    return getattr(_Unwrappers, _find_unwrapper(type(x)))(x)


@constant
def _needs_reading(cls: type) -> bool:
    """Whether the operator might miss a subclass's meaning. A wrapper cannot help but apply it."""
    if any(hook.dispatch(cls) is not hook.default for hook in (bp.stored, bp.apply_operand)):
        return True
    return not (is_ordinary(cls) or hasattr(cls, "__tensor_flatten__"))


@constant
def _is_quantized(cls: type) -> bool:
    """Or a subclass that is stored in the same way."""
    is_alike = bp.stored.dispatch(cls) is bp.stored.dispatch(bp.Quantized)
    return is_alike and not _has_own_hook(cls)


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="only a product of tensors or Quantized with c, bias, alpha, beta, offsets, a_index and "
    "a plain out is an operator, and a plan's must be as planned"
)
def outside_the_graph(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    # A NumPy scalar that has been through a graph comes out of it as an array.
    names = *arguments.NUMBERS, *OPTIONS
    numbers = {name: x[()] for name, x in kwargs.items() if name in names and _is_numpy_scalar(x)}
    return function(*args, **kwargs | numbers)


def _is_numpy_scalar(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.ndim == 0


def _is_as_planned(plan: bp.Plan, a: Any, b: Any, passed: dict[str, Any]) -> bool:
    """Strides are left out, because in a graph the compiler chooses them."""
    named = {**passed, "a": a, "b": b}
    tensors = {name: x for name, x in named.items() if isinstance(x, Tensor)}
    for name, (scheme, dtype) in arguments.planned_storage(plan).items():
        x = named[name]
        if not isinstance(x, PackedOperand) or NAMES[x.dtype] != dtype:
            return False
        if x.scheme != operands.text_of(scheme):
            return False
        parts = zip(PARTS, x.arrays, strict=True)
        tensors |= {name + part: array for part, array in parts if array is not None}
    for name, (shape, dtype) in plan.arrays.items():
        x = tensors.pop(name, None)
        if x is None or tuple(x.shape) != shape or NAMES[x.dtype] != dtype:
            return False
    options = [name for name in OPTIONS if passed.get(name) is not None]
    return not options and list(tensors) in ([], ["out"])


def _resolved(x: Any) -> tuple[str, Any]:
    """An operand's flag, and its parent as a tensor or a `PackedOperand`, or else None."""
    flag, parent = operands.peel(x, _unwrap)
    if isinstance(parent, QuantizedTensor):
        if is_rearranged(parent):
            return flag, parent.dequantize()
        return flag, packed_of(parent, parent.dtype, flag in "TC")
    if type(parent) is PackedOperand:
        return flag, parent.mH if flag in "TC" else parent
    if _is_quantized(type(parent)):  # without what a subclass overrides, which `stored` ignores too
        return flag, operands.packed(bp.Quantized.to(parent), flag)
    is_plain = isinstance(parent, Tensor) and not _needs_reading(type(parent))
    return flag, parent if is_plain else None


def _product(a: Any, b: Any, passed: dict[str, Any], plan: bp.Plan | None) -> Any:
    """The result, or None for a call that the operator cannot take, or that is a mistake."""
    (flag_a, left), (flag_b, right) = _resolved(a), _resolved(b)
    if left is None or right is None:
        return None
    kwargs, frozen = arguments.completed(passed, plan), operands.arrays_in(left, right)
    arrays = [*frozen, *[kwargs[name] for name in (*TERMS, *INDICES, "out") if name in kwargs]]
    arrays += [kwargs[name] for name in SCALARS if isinstance(kwargs.get(name), Tensor)]
    out, is_transformed = kwargs.pop("out", None), transforms.is_active()
    needs_grad = needs_gradient(left, right, *arrays)
    if (
        not all(isinstance(x, Tensor) and not _needs_reading(type(x)) for x in arrays)
        or needs_gradient(*frozen)
        or arguments.without_gradient(kwargs)
        or (out is not None and (needs_grad or is_transformed))
        or (plan is not None and (flag_a, flag_b) != (plan.trans_a, plan.trans_b))
        or (plan is not None and not _is_as_planned(plan, left, right, passed))
    ):
        return None
    left = operands.oriented(flag_a, left) if isinstance(left, Tensor) else left
    right = operands.oriented(flag_b, right) if isinstance(right, Tensor) else right
    for name in SCALARS:
        if _is_numpy_scalar(kwargs.get(name)):
            kwargs.update({name: torch.as_tensor(kwargs[name], device="cpu"), "by_value": True})
    if out is not None:
        kwargs = {"out_dtype": out.dtype, **kwargs}
    elif plan is None and _private.is_any_autocast_enabled():
        left, right, kwargs = operands.autocast(left, right, kwargs)
    if not ops.takes(left, right, kwargs):
        return None
    if is_transformed:
        is_differentiated = torch.is_grad_enabled() or _private.is_forward_mode()
        return operators.matmul(left, right, kwargs, is_differentiated)
    if plan is None and out is None and policy.leaves_to_compiler(left, right, kwargs):
        return formulas.product(left, right, kwargs)
    result = operators.matmul(left, right, kwargs, needs_grad)
    if out is None:
        return result
    return out.copy_(result) if (result.shape, result.dtype) == (out.shape, out.dtype) else None


def product(a: Any, b: Any, passed: dict[str, Any], plan: bp.Plan | None) -> Any:
    if torch.compiler.is_dynamo_compiling():  # else it gave this frame up, but not those below
        result = _product(a, b, passed, plan)
        if result is not None:
            return result
    return outside_the_graph(bp.matmul if plan is None else plan, (a, b), passed)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(fields: tuple[Any, ...], *tensors: Tensor, **update: Any) -> Any:
    """The order is found on the compiler's fake tensors, and each stage becomes an operator."""
    return einsum.intercept(contractions.Request(*fields), tensors, update)


def _contract(request: Any, given: Sequence[Any], **kwargs: Any) -> Any:
    return contractions.contract(request, given, kwargs)


def _contraction(request: Any, given: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result, or None for a call that the operator cannot take."""
    peeled = [operands.peel(x, _unwrap) for x in given]
    arrays = [parent for _, parent in peeled]
    arrays += [x for k, x in kwargs.items() if k not in SCALARS or type(x) not in _NUMBERS]
    # Outside torch.func, the compiler's later passes do not say that forward mode is on.
    are_dual = _private.is_forward_mode() and not _private.are_transforms_active()
    if are_dual or not (given and all(type(x) in BARE for x in arrays)):
        return None
    tensors = [operands.oriented(flag, parent) for flag, parent in peeled]
    update = {name: x for name, x in kwargs.items() if name != "out"}
    if (out := kwargs.get("out")) is None:
        return _in_graph(tuple(request), *tensors, **update)
    subscripts, optimize, out_dtype, *rest = request
    if needs_gradient(*arrays) or torch.is_autocast_enabled():
        return None
    if out_dtype not in (None, out.dtype, NAMES[out.dtype]):
        return None
    result = _in_graph((subscripts, optimize, out.dtype, *rest), *tensors, **update)
    return out.copy_(result) if result.shape == out.shape else None


def contraction(request: Any, given: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_dynamo_compiling():
        result = _contraction(request, given, kwargs)
        if result is not None:
            return result
    return outside_the_graph(_contract, (request, given), kwargs)


def _is_matrix(x: Any) -> bool:
    return x is not None and (x if isinstance(x, Tensor) else x.arrays[0]).ndim == 2


def _listed(a: list[Any], b: list[Any], kwargs: dict[str, Any]) -> list[Any]:
    """One operator if that can take them, and else one for each product."""
    dtype = result_name(a[0].dtype, b[0].dtype, None)
    if (
        all(isinstance(x, Tensor) for x in (*a, *b))
        and grouped.takes(kwargs)
        and dtype
        and ("out_dtype" not in kwargs or NAMES[kwargs["out_dtype"]] == dtype)
        and not (transforms.is_active() or _private.is_forward_mode())
    ):
        return list(grouped.operator(a, b, kwargs.get("c", []), *grouped.settings_of(kwargs)))
    if "out_dtype" in kwargs and _private.is_any_autocast_enabled():  # which must not cast these
        return [None]
    return [_product(a[i], b[i], entry_arguments(kwargs, i), None) for i in range(len(a))]


def _lists(a: Any, b: Any, passed: dict[str, Any], plan: GroupedPlan | None) -> Any:
    """The results, or None for a call that the operators cannot take, or that is a mistake."""
    kwargs = dict(passed)
    given = [a, b, *[kwargs[name] for name in LISTS if name in kwargs]]
    if "stream" in kwargs or not all(type(x) in (list, tuple) and len(x) == len(a) for x in given):
        return None
    if not a:
        return []
    pairs = [_resolved(x) for pair in zip(a, b, strict=True) for x in pair]
    out, c = kwargs.pop("out", []), list(kwargs.get("c", []))
    if not all(_is_matrix(x) for _, x in pairs) or any(type(x) not in BARE for x in (*out, *c)):
        return None
    both = [operands.oriented(flag, x) if isinstance(x, Tensor) else x for flag, x in pairs]
    if plan is None and not out and _private.is_any_autocast_enabled():
        both, c = ([operands.cast(x, None) for x in each] for each in (both, c))
    plain, others = [x for x in both if isinstance(x, Tensor)], [*c, *out, *kwargs.values()]
    types = [NAMES[each[0].dtype] if each else None for each in (plain, out, c)]
    forms = [(*x.shape, pairs[i][0], False) for i, x in enumerate(plain)]
    if (
        any(x.dtype != each[0].dtype for each in (plain, out, c) for x in each)
        or (out and (needs_gradient(*plain, *others) or transforms.is_active()))
        or len({id(x) for x in out}) < len(out)
        or (plan is not None and not plan.suits(forms, *types))
    ):
        return None
    kwargs |= {"c": c} if c else {}
    if fixed := types[1] or (plan is not None and plan.types[1]):
        kwargs["out_dtype"] = BY_NAME[fixed]
    results = _listed(both[::2], both[1::2], kwargs)
    if any(x is None or (out and x.shape != out[i].shape) for i, x in enumerate(results)):
        return None
    return [x.copy_(y) for x, y in zip(out, results, strict=True)] if out else results


def lists(a: Any, b: Any, passed: dict[str, Any], plan: GroupedPlan | None) -> Any:
    if torch.compiler.is_dynamo_compiling():
        results = _lists(a, b, passed, plan)
        if results is not None:
            return results
    if plan is not None:
        passed = {name: x for name, x in passed.items() if name != "compute"}
    return outside_the_graph(bp.grouped_matmul if plan is None else plan, (a, b), passed)


def experts(arrays: Any, options: dict[str, Any]) -> Any:
    if torch.compiler.is_dynamo_compiling() and all(type(x) in BARE for x in arrays[3:]):
        return layer(mixture.MIXER, arrays, **options)
    return outside_the_graph(bp.experts, arrays, options)


@constant
def _is_writable(scheme: str) -> bool:
    try:
        operands.scheme_of(scheme).require_writable()
    except bp.UnsupportedError:
        return False
    return True


def _may_convert(*arrays: Any) -> bool:
    """Or else the eager call refuses to lose a derivative, or reads a subclass."""
    is_transformed = transforms.is_active() or _private.is_forward_mode()
    return not (is_transformed or any(type(x) not in BARE or needs_gradient(x) for x in arrays))


def _quantized(x: Any, scheme: Any) -> Any:
    """The result, or None for a call that the operator cannot take, or that is a mistake."""
    if not (_may_convert(x) and x.dtype in FLOATS and isinstance(scheme, bp.QuantScheme)):
        return None
    if not _is_writable(text := operands.text_of(scheme)):
        return None
    scheme.values_shape(tuple(x.shape))  # which raises if its blocks do not fit
    values, scales, *overall = conversions.quantize(x.detach(), text)
    arrays = values, scales, overall[0] if overall else None, None
    return unchecked(arrays, scheme, NAMES[x.dtype], tuple(x.shape))


def _dequantized(q: Any) -> Any:
    if isinstance(q, QuantizedTensor):
        return q.dequantize()
    if not _is_quantized(type(q)):
        return None
    x = operands.packed(bp.Quantized.to(q), "N")
    if not _may_convert(*operands.arrays_in(x)):
        return None
    arrays = [None if array is None else array.detach() for array in x.arrays]
    return conversions.dequantize(arrays, x.scheme, x.dtype)


def conversion(x: Any, *scheme: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        result = _quantized(x, *scheme) if scheme else _dequantized(x)
        if result is not None:
            return result
    return outside_the_graph(bp.quantize if scheme else bp.dequantize, (x, *scheme), {})
