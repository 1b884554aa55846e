"""The operator `blasplan::launch`, which Inductor's code calls in place of `blasplan::matmul`.

That one has 32 inputs and enters Python twice, once for autograd, which takes several times as long
as the launch. Inductor has traced the gradients already, and knows which inputs are constants.
"""

import functools
import json
import urllib.parse
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from blasplan.frontend import arguments

from .. import ops
from ..pickles import input_name
from ..tensors.dtypes import BY_NAME, NAMES, aux_dtype
from ..tensors.operands import assembled, flattened

_INPUTS = "Tensor[] arrays, str call, Scalar? alpha, Scalar? beta, SymInt[] shape"


def call_text(names: list[str], constants: dict[str, Any]) -> str:
    """It has no quotes, so that it may go into C++."""
    return urllib.parse.quote(json.dumps([names, constants], default=NAMES.get), "[]{}:, ")


def as_launch(*inputs: Any, **named: Any) -> Any:
    """`blasplan::matmul`. The names of its arrays, and its constants, become a text."""
    a, b, kwargs, has_aux = ops.call_of(inputs, named)
    shape = arguments.result_shape(a.shape, b.shape, kwargs)
    named = flattened(a, b, kwargs)
    arrays = {name: x for name, x in named.items() if isinstance(x, Tensor)}
    constants = {name: x for name, x in named.items() if name not in arrays}
    numbers = [constants.pop(name, None) for name in arguments.SCALARS]
    call = call_text([*arrays], constants)
    short, launch = ([*arrays.values()], call, *numbers, shape), torch.ops.blasplan.launch
    if has_aux:
        return launch.aux(*short, arguments.product_shape(a.shape, b.shape, kwargs))
    return launch.default(*short), arrays["a"].new_empty(0)


@functools.lru_cache(maxsize=4096)
def parsed(call: str) -> tuple[list[str], dict[str, Any]]:
    names, constants = json.loads(urllib.parse.unquote(call))
    typed = {input_name(k): BY_NAME[x] if k.endswith("dtype") else x for k, x in constants.items()}
    return [*map(input_name, names)], typed


def _call(arrays: list[Tensor], call: str) -> tuple[Any, Any, dict[str, Any]]:
    names, constants = parsed(call)
    return assembled(dict(zip(names, arrays, strict=True), **constants))


def _run(
    arrays: list[Tensor], call: str, alpha: Any, beta: Any, shape: Any, aux: Any = None
) -> Any:
    a, b, kwargs = _call(arrays, call)
    if alpha is not None or beta is not None:
        kwargs = {"alpha": alpha, "beta": beta} | kwargs
    if aux is None:
        return ops.run(a, b, kwargs)
    kwargs["aux"] = arrays[0].new_empty(aux, dtype=aux_dtype(kwargs["out_dtype"]))
    return ops.run(a, b, kwargs), kwargs["aux"]


def _fake(arrays: list[Tensor], call: str, _: Any, __: Any, shape: Any, aux: Any = None) -> Any:
    dtype = parsed(call)[1]["out_dtype"]
    out = arrays[0].new_empty(shape, dtype=dtype)
    return out if aux is None else (out, out.new_empty(aux, dtype=aux_dtype(dtype)))


def _flops(arrays: list[Tensor], call: str, *_: Any, out_val: Any = None) -> int:
    a, b, kwargs = _call(arrays, call)
    return arguments.flops(a.shape, b.shape, kwargs)


def _define() -> torch.library.Library:
    """Two overloads, as Inductor's C++ crashes on a list of one result."""
    library = torch.library.Library("blasplan", "FRAGMENT")
    library.define(f"launch({_INPUTS}) -> Tensor")
    library.define(f"launch.aux({_INPUTS}, SymInt[] aux) -> (Tensor, Tensor)")
    for name in "launch", "launch.aux":
        library.impl(name, _run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"blasplan::{name}", _fake, lib=library)
    register_flop_formula(torch.ops.blasplan.launch, get_raw=True)(_flops)
    return library


_library = _define()  # last, as an import that was cut short could not define them again
