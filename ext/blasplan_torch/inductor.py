"""The operator `blasplan::launch`, which Inductor's code calls in place of a product operator.

Those have up to 32 inputs and enter Python twice, once for autograd, which takes several times as
long as the launch. Inductor has traced the gradients already, and knows which inputs are constants.
"""

import functools
import json
import urllib.parse
from typing import Any

import torch
from torch import Tensor
from torch._inductor import decomposition
from torch.utils.flop_counter import register_flop_formula

import blasplan as bp

from . import irregular_ops, operators, products
from .arguments import SCALARS
from .bypass import bypass
from .dtypes import BY_NAME, NAMES
from .packed import FIELDS, Operand, PackedOperand

_library = torch.library.Library("blasplan", "FRAGMENT")
_library.define(
    "launch(Tensor[] arrays, str call, SymInt[] shape, SymInt[]? aux, Scalar? alpha, Scalar? beta) "
    "-> Tensor[]"
)
launch = torch.ops.blasplan.launch.default


def _text(names: list[str], constants: dict[str, Any]) -> str:
    """With no quotes in it, as Inductor may put it in C++ as it is."""
    return urllib.parse.quote(json.dumps([names, constants], default=NAMES.get), "[]{}:, ")


@functools.lru_cache(maxsize=4096)
def _parsed(call: str) -> tuple[list[str], dict[str, Any]]:
    names, constants = json.loads(urllib.parse.unquote(call))
    return names, {key: BY_NAME[x] if key.endswith("dtype") else x for key, x in constants.items()}


def _packed(given: dict[str, Any], name: str) -> PackedOperand:
    return PackedOperand(*[given.pop(f"{name}.{part}", None) for part in FIELDS])


def _arguments(arrays: list[Tensor], call: str) -> tuple[Operand, Operand, dict[str, Any]]:
    names, constants = _parsed(call)
    given = dict(zip(names, arrays, strict=True), **constants)
    a = given.pop("a") if "a" in given else _packed(given, "a")
    return a, given.pop("b") if "b" in given else _packed(given, "b"), given


@torch.library.impl("blasplan::launch", "CompositeExplicitAutograd", lib=_library)
def _run(arrays: list[Tensor], call: str, shape: Any, aux: Any, *numbers: Any) -> list[Tensor]:
    a, b, given = _arguments(arrays, call)
    if numbers != (None, None):
        given = dict(zip(SCALARS, numbers, strict=True)) | given
    if given.pop("by_value"):
        irregular_ops.read_scalars(given)
    if aux is None:
        return [bypass(bp.matmul, a, b, **given)]
    kept = arrays[0].new_empty(aux, dtype=products.aux_dtype(given["out_dtype"]))
    return [bypass(bp.matmul, a, b, aux=kept, **given), kept]


@torch.library.register_fake(launch, lib=_library)  # type: ignore[untyped-decorator]
def _(arrays: list[Tensor], call: str, shape: Any, aux: Any, *numbers: Any) -> list[Tensor]:
    return irregular_ops.new_results(arrays[0], _parsed(call)[1]["out_dtype"], shape, aux)


@register_flop_formula(torch.ops.blasplan.launch, get_raw=True)
def _count(arrays: list[Tensor], call: str, *_: Any, out_val: Any = None) -> int:
    a, b, given = _arguments(arrays, call)
    return operators.operations(a.shape, b.shape, given)


def _as_launch(*inputs: Any) -> tuple[Tensor, Tensor]:
    a, b, given, keep_aux = irregular_ops.call_of(inputs)
    shapes = irregular_ops.result_shapes(a, b, given, keep_aux)
    numbers = [None if isinstance(given[x], Tensor) else given.pop(x) for x in SCALARS]
    for name, x in ("a", a), ("b", b):
        given |= x.named_fields(name) if isinstance(x, PackedOperand) else {name: x}
    arrays = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    constants = {name: x for name, x in given.items() if name not in arrays and x is not None}
    out, *kept = launch([*arrays.values()], _text([*arrays], constants), *shapes, *numbers)
    return out, kept[0] if kept else a.new_empty(0)


def register() -> None:
    decomposition.decompositions.update({x._opoverload: _as_launch for x in operators.PRODUCTS})
    decomposition.fast_random_decomps.cache_clear()  # its copy of that table
