"""`grouped_matmul`, as the compiler traces it."""

from typing import Any

import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend.lists import LISTS, GroupedPlan, entry_arguments

from .. import _private, grouped
from ..autograd import transforms
from ..tensors import operands
from ..tensors.dtypes import BY_NAME, NAMES, result_name
from ..tensors.operands import needs_gradient
from ..tensors.subclasses import BARE
from .products import traced_product
from .tracing import outside_the_graph, resolved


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
    return [traced_product(a[i], b[i], entry_arguments(kwargs, i), None) for i in range(len(a))]


def _lists(a: Any, b: Any, passed: dict[str, Any], plan: GroupedPlan | None) -> Any:
    """The results, or None for a call that the operators cannot take, or that is a mistake."""
    kwargs = dict(passed)
    given = [a, b, *[kwargs[name] for name in LISTS if name in kwargs]]
    if "stream" in kwargs or not all(type(x) in (list, tuple) and len(x) == len(a) for x in given):
        return None
    if not a:
        return []
    pairs = [resolved(x) for pair in zip(a, b, strict=True) for x in pair]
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
