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
from torch.utils.flop_counter import register_flop_formula

from . import bypass, irregular_ops, operators, products
from .arguments import SCALARS
from .dtypes import BY_NAME, NAMES
from .packed import FIELDS, Operand, PackedOperand

_INPUTS = "Tensor[] arrays, str call, Scalar? alpha, Scalar? beta, SymInt[] shape"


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


def _run(
    arrays: list[Tensor], call: str, alpha: Any, beta: Any, shape: Any, aux: Any = None
) -> Any:
    a, b, given = _arguments(arrays, call)
    if alpha is not None or beta is not None:
        given = {"alpha": alpha, "beta": beta} | given
    if given.pop("by_value"):
        irregular_ops.read_scalars(given)
    if aux is None:
        return bypass.matmul(a, b, **given)
    kept = arrays[0].new_empty(aux, dtype=products.aux_dtype(given["out_dtype"]))
    return bypass.matmul(a, b, aux=kept, **given), kept


def _fake(
    arrays: list[Tensor], call: str, alpha: Any, beta: Any, shape: Any, aux: Any = None
) -> Any:
    results = irregular_ops.new_results(arrays[0], _parsed(call)[1]["out_dtype"], shape, aux)
    return results[0] if aux is None else results


def _count(arrays: list[Tensor], call: str, *_: Any, out_val: Any = None) -> int:
    a, b, given = _arguments(arrays, call)
    return operators.operations(a.shape, b.shape, given)


def _as_launch(*inputs: Any) -> Any:
    a, b, given, keep_aux = irregular_ops.call_of(inputs)
    shape, aux = irregular_ops.result_shapes(a, b, given, keep_aux)
    numbers = [None if isinstance(given[x], Tensor) else given.pop(x) for x in SCALARS]
    for name, x in ("a", a), ("b", b):
        given |= x.named_fields(name) if isinstance(x, PackedOperand) else {name: x}
    arrays = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    constants = {name: x for name, x in given.items() if name not in arrays and x is not None}
    short = [*arrays.values()], _text([*arrays], constants), *numbers, shape
    launch = torch.ops.blasplan.launch
    return (launch.default(*short), a.new_empty(0)) if aux is None else launch.aux(*short, aux)


def register() -> None:
    """This imports the compiler. Code that was compiled ahead needs only the operator."""
    from torch._inductor import decomposition

    decomposition.decompositions.update({x._opoverload: _as_launch for x in operators.PRODUCTS})
    decomposition.fast_random_decomps.cache_clear()  # its copy of that table


def _define() -> torch.library.Library:
    """Two overloads, as Inductor's C++ crashes on a list of one result."""
    library = torch.library.Library("blasplan", "FRAGMENT")
    library.define(f"launch({_INPUTS}) -> Tensor")
    library.define(f"launch.aux({_INPUTS}, SymInt[] aux) -> (Tensor, Tensor)")
    for name in "launch", "launch.aux":
        library.impl(name, _run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"blasplan::{name}", _fake, lib=library)
    register_flop_formula(torch.ops.blasplan.launch, get_raw=True)(_count)
    return library


_library = _define()  # last, as an import that was cut short could not define them again
