"""The operator `blasplan::launch_fused`, which the graph pass puts in place of several nodes."""

import functools
import json
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

import blasplan as bp
from blasplan.frontend import gated_matmul, siblings
from blasplan.frontend.siblings import Layer, Norm

from .. import formulas, ops
from ..tensors.dtypes import NAMES
from ..tensors.memory import empty_each
from ..tensors.operands import assembled, for_blasplan
from .inductor import parsed


class Form(NamedTuple):
    """The constants of a call. Its further arrays are those of each product in turn."""

    products: Sequence[str]  # each as `blasplan::launch` has it, but without `a`
    widths: Sequence[int]  # of the results
    activation: str | None = None  # of one product; or of the first of two, which is then a gate
    epsilon: float = 0

    def text(self) -> str:
        return urllib.parse.quote(json.dumps(self), "[]{}:, ")


@functools.lru_cache(maxsize=1024)
def _form(text: str) -> Form:
    return Form(*json.loads(urllib.parse.unquote(text)))


def layers_of(form: Form, arrays: Sequence[Any]) -> list[Layer]:
    found, rest = [], iter(arrays)
    for names, constants in map(parsed, form.products):
        _, b, kwargs = assembled(dict(zip(names, rest, strict=False), a=None, **constants))
        bias, compute = kwargs.get("bias"), kwargs.get("compute")
        found.append(Layer(for_blasplan(b), bias, form.activation, compute))
    if form.activation and len(found) == 2:
        return [found[0]._replace(up=found[1].b, bias_up=found[1].bias)]
    return found


@functools.lru_cache(maxsize=1024)
def _layers_for(text: str) -> Callable[[Sequence[Any]], list[Layer]]:
    return functools.partial(layers_of, _form(text))


def _sum_and_scaled(z: Any, residual: Any, gain: Any) -> Any:
    total = z + residual
    return total, total * gain


def residual_arguments(residual: Any, gain: Any) -> dict[str, Any]:
    """Those of `matmul`."""
    if gain is None:
        return {} if residual is None else {"c": residual}
    return {"epilogue": _sum_and_scaled, "epilogue_args": (residual, gain)}


def _alone(a: Tensor, layer: Layer, **more: Any) -> Any:
    b, bias, activation, compute, up, bias_up = layer
    if up is None:
        more |= {"bias": bias, "activation": activation, "compute": compute}
        return ops.launch(a, b, {name: x for name, x in more.items() if x is not None})
    try:
        if not more:
            options: Any = {"activation": activation, "compute": compute}
            return gated_matmul(a, b, up, biases=(bias, bias_up), **options)
    except bp.UnsupportedError:  # as for weights with unlike strides
        pass
    first = _alone(a, Layer(b, bias, None, compute), **more)
    second = _alone(a, Layer(up, bias_up, None, compute), **more)
    return formulas.FUNCTIONS[str(activation)](first) * second


def _run(
    a: Tensor, arrays: list[Tensor], text: str, residual: Any, gain: Any, normed: Any
) -> list[Tensor]:
    """The compiler chooses the layouts, and if no one kernel suits those, each product has its own.

    With `gain`, the sum with `residual` is followed by itself times `gain`. With `normed`, each row
    of `a` is divided by the root mean square of that row of `normed`.
    """
    form, layers = _form(text), _layers_for(text)
    if normed is None and (gain is not None or len(form.widths) == 1):
        found = _alone(a, layers(arrays)[0], **residual_arguments(residual, gain))
        return [found] if gain is None else [*found]
    rows, norm = a.shape[0], None if normed is None else Norm(normed, form.epsilon)
    shapes: list[Any] = [(rows, n) for n in form.widths]
    outs = empty_each(a, shapes, [(n, 1) for n in form.widths], NAMES[a.dtype])
    if siblings.multiply(a, arrays, layers, norm, outs):
        return outs
    if normed is not None:
        a = (a * (normed.float().square().mean(-1, True) + form.epsilon).rsqrt()).to(a.dtype)
    return [_alone(a, layer) for layer in layers(arrays)]


def _new(a: Tensor, arrays: list[Tensor], text: str, *_: Any) -> list[Tensor]:
    return [a.new_empty((a.shape[0], width)) for width in _form(text).widths]


def _flops(a: Tensor, arrays: list[Tensor], text: str, *_: Any, out_val: Any = None) -> int:
    form = _form(text)
    return 2 * a.numel() * sum([*form.widths, *form.widths][: len(form.products)])


def _define() -> torch.library.Library:
    library = torch.library.Library("blasplan", "FRAGMENT")
    library.define(
        "launch_fused(Tensor a, Tensor[] arrays, str form, Tensor? residual, Tensor? gain, "
        "Tensor? normed) -> Tensor[]",
        tags=[torch.Tag.needs_fixed_stride_order],
    )
    library.impl("launch_fused", _run, "CompositeExplicitAutograd")
    torch.library.register_fake("blasplan::launch_fused", _new, lib=library)
    register_flop_formula(torch.ops.blasplan.launch_fused, get_raw=True)(_flops)
    return library


_library = _define()
