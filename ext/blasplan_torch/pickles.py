"""How modules are pickled, and how what earlier releases stored still opens.

A pickle names `blasplan_torch.Linear`, or `blasplan_torch.pickles.load_1` and the model's own
classes. So no private module has to stay where it is.
"""

import sys
import types
from typing import Any

import torch
from torch import nn

import blasplan as bp

from . import ops
from .accelerate import layers, mlp
from .nn.holding import Holder
from .nn.linear import Linear, QuantizedLinear
from .nn.subclassing import Subclass, recipe_of, subclass
from .tensors.quantized import QuantizedTensor, as_tensor, repacked_of

_KINDS = {kind.name: kind for kind in (layers.LINEAR, layers.CONV1D, layers.QUANTIZED, mlp.MLP)}
_CLASSES: dict[str, type] = {"holder": Holder, "quantized linear": QuantizedLinear}


def _class_for(kind: str, base: type | None) -> Any:
    return _CLASSES[kind] if base is None else subclass(_KINDS[kind], base)


def load_1(kind: str, base: type | None = None) -> Any:
    """A module that has no state yet."""
    return object.__new__(_class_for(kind, base))


def _reduce(module: Any, protocol: Any) -> Any:
    if recipe := recipe_of(type(module)):
        return load_1, (recipe.kind.name, recipe.base), module.__getstate__()
    for kind, cls in _CLASSES.items():
        if type(module) is cls:
            return load_1, (kind,), module.__getstate__()
    return object.__reduce_ex__(module, protocol)


Subclass.__reduce_ex__ = Holder.__reduce_ex__ = _reduce  # type: ignore[method-assign]


def load_tensor_1(
    weight: bp.Quantized, in_features: int, columns: Any, is_transposed: bool, is_parameter: bool
) -> Any:
    x: Any = as_tensor(weight, in_features, columns)
    x = x.mT.detach() if is_transposed else x
    return nn.Parameter(x, requires_grad=False) if is_parameter else x


def _reduce_tensor(x: QuantizedTensor, protocol: Any) -> Any:
    return load_tensor_1, (*repacked_of(x), x.is_transposed, isinstance(x, nn.Parameter))


QuantizedTensor.__reduce_ex__ = _reduce_tensor  # type: ignore[assignment]
torch.serialization.add_safe_globals([load_tensor_1])


# Pickles of the first form.


def _first_form(cls: Any) -> type:
    """A class whose instances turn into those of `cls` as they are given their state."""
    dropped = {"_is_left", "_least_input", "_siblings", *["_kept"] * issubclass(cls, Holder)}
    renamed = {"_scheme", "_dtype"} if issubclass(cls, Holder) else set()

    def set_state(module: Any, state: dict[str, Any]) -> None:
        module.__class__ = cls
        kept = [(name, x) for name, x in state.items() if name not in dropped]
        module.__setstate__({f"_blasplan{k}" if k in renamed else k: x for k, x in kept})

    return type(cls.__name__, (nn.Module,), {"__setstate__": set_state})


def _blank(kind: str | None, base: Any, plan: Any) -> Any:
    return object.__new__(base if kind is None else _first_form(_class_for(kind, base)))


class _Dropped:
    def __new__(cls, *fields: Any) -> Any:
        return None


_FIRST_FORM: dict[str, dict[str, Any]] = {
    "linear": {"Linear": Linear, "QuantizedLinear": _first_form(QuantizedLinear)},
    "holding": {"Holder": _first_form(Holder)},
    "acceleration": {},
    "acceleration.mixing": {"blank": _blank},
    "acceleration.layers": {
        "TakenLinear": "linear",
        "TakenConv1D": "conv1d",
        "SharingQuantized": None,
    },
    "acceleration.blocks": {"Block": "mlp", "Sequence": "mlp", "Plan": _Dropped},
    "acceleration.patterns": {"Parts": _Dropped},
    "acceleration.sharing": {"Siblings": _Dropped},
}
for _name, _members in _FIRST_FORM.items():
    _path = f"{__package__}.{_name}"
    vars(sys.modules.setdefault(_path, types.ModuleType(_path))).update(_members)


# Programs of the first form.


def input_name(stored: str) -> str:
    """Code that Inductor compiled ahead may say "a.values" and "a.scales"."""
    return stored.removesuffix(".values").replace(".", "_")


def _define_operators() -> torch.library.Library:
    """Two had some of the inputs of `blasplan::matmul`. The others are calls that nothing reads."""
    library = torch.library.Library("blasplan", "FRAGMENT")
    verdict = (
        "(Tensor a, Tensor b, bool trans_b, Tensor? bias, Tensor? c, str? activation, bool gated, "
        "str? compute, ScalarType dtype, bool is_training) -> Tensor"
    )
    of_einsum = "(str subscripts, Tensor[] operands, ScalarType dtype, str? compute) -> Tensor"
    for name, schema, function in (
        ("quantized_matmul", ops.SCHEMA, ops.matmul),
        ("irregular_matmul", ops.SCHEMA, ops.matmul),
        ("verdict", verdict, lambda a, *_: a.new_empty(0)),
        ("einsum_verdict", of_einsum, lambda _, operands, *__: operands[0].new_empty(0)),
    ):
        library.define(name + schema)
        library.impl(name, function, "CompositeImplicitAutograd")
    return library


_library = _define_operators()  # last, as an import that was cut short could not define them again
