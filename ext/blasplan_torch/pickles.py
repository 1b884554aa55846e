"""How modules are pickled, and how what earlier releases stored still opens.

A pickle names `blasplan_torch.Linear`, or `blasplan_torch.pickles.load_1` and the model's own
classes. So no private module has to stay where it is.
"""

import copyreg
import sys
import types
from typing import Any

import torch
from torch import nn

import blasplan as bp
from blasplan.frontend import when_imported

from . import ops
from ._private import buffers_of
from .accelerate import layers, mlp
from .generation import GENERATOR
from .generation.graphs import Graphs
from .nn.linear import Linear, watch_loading
from .nn.subclassing import Subclass, recipe_of, subclass
from .tensors.operands import scheme_of
from .tensors.quantized import QuantizedTensor, as_tensor, bits, repacked_of
from .weights.writing import check_source

_KINDS = {kind.name: kind for kind in (layers.LINEAR, layers.CONV1D, mlp.MLP, GENERATOR)}


def load_1(kind: str, base: type) -> Any:
    """A module that has no state yet."""
    return object.__new__(subclass(_KINDS[kind], base))


def _reduce(module: Any, protocol: Any) -> Any:
    if recipe := recipe_of(type(module)):
        return load_1, (recipe.kind.name, recipe.base), module.__getstate__()
    return object.__reduce_ex__(module, protocol)


Subclass.__reduce_ex__ = _reduce  # type: ignore[method-assign]


def load_tensor_1(
    arrays: dict[str, Any],
    scheme: str,
    dtype: torch.dtype,
    in_features: int,
    is_transposed: bool,
    is_parameter: bool,
) -> Any:
    """Each array is its bits and its type, as `pickle` cannot read torch's 8-bit floats."""
    typed = {name: x.view(own) for name, (x, own) in arrays.items()}
    columns = typed.pop("columns", None)
    weight = bp.Quantized(scheme=scheme_of(scheme), dtype=dtype, **typed)
    x: Any = as_tensor(weight, in_features, columns)
    x = x.mT.detach() if is_transposed else x
    return nn.Parameter(x, requires_grad=False) if is_parameter else x


def _reduce_tensor(x: QuantizedTensor, protocol: Any) -> Any:
    arrays = {name: (bits(y), y.dtype) for name, y in x.arrays.items()}
    form = x.form.scheme, x.dtype, repacked_of(x).in_features, x.is_transposed
    return load_tensor_1, (arrays, *form, isinstance(x, nn.Parameter))


QuantizedTensor.__reduce_ex__ = _reduce_tensor  # type: ignore[assignment]
torch.serialization.add_safe_globals([load_tensor_1])


def load_quantizer_1() -> Any:
    """That of a quantized model of transformers."""
    from .checkpoints.quantizer import Quantizer

    return Quantizer()


when_imported(
    f"{__package__}.checkpoints.quantizer",
    lambda home: copyreg.pickle(home.Quantizer, lambda _: (load_quantizer_1, ())),
)


def load_graphs_1() -> Any:
    """A copy of a model captures its own."""
    return Graphs()


copyreg.pickle(Graphs, lambda _: (load_graphs_1, ()))


# States and pickles of the first form, in which the arrays of a weight were buffers.


def _weight(state: dict[str, Any], prefix: str, scheme: Any, dtype: Any, features: Any) -> Any:
    """It takes its arrays out of the state."""
    parts = "values", "scales", "global_scale", "zero_points"
    arrays: dict[str, Any] = {part: state.pop(f"{prefix}weight_{part}", None) for part in parts}
    weight = bp.Quantized(scheme=scheme, dtype=dtype, **arrays)
    return as_tensor(weight, features, state.pop(f"{prefix}columns", None))


def _upgrade(own: Any, key: str, start: str, scheme: Any, state: Any) -> None:
    is_transposed = getattr(own, "is_transposed", False)
    form = getattr(own, "scheme", scheme), own.dtype, own.shape[-1 - is_transposed]
    x = _weight(state, start, *form)
    x = x.mT if is_transposed else x
    state[key] = x if isinstance(own, QuantizedTensor) else x.dequantize()


def load_state_1(scheme: Any, module: nn.Module, state: Any, prefix: str, *rest: Any) -> None:
    """A hook before `load_state_dict`. `scheme` is for a weight that is plain now.

    If a weight does not fit, none of the module's parameters changes.
    """
    own, (metadata, *_, errors) = dict(module.named_parameters(recurse=False)), rest
    for name, x in own.items():
        key, start = prefix + name, prefix if name == "weight" else f"{prefix}{name}."
        try:
            if f"{start}weight_values" in state:
                _upgrade(x, key, start, scheme, state)
            is_copied = isinstance(x, QuantizedTensor) and not metadata.get(
                "assign_to_params_buffers"
            )
            if is_copied and isinstance(state.get(key), QuantizedTensor):
                check_source(x, state[key])  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            errors.append(f"{key} cannot be loaded: {error}")
            state.update({prefix + name: x for name, x in own.items()})


def _first_form(cls: Any, is_quantized: bool = False) -> type:
    """A class whose instances turn into those of `cls` as they are given their state."""
    dropped = {"_is_left", "_least_input", "_siblings", *["_kept", "_padding"] * is_quantized}

    def set_state(module: Any, state: dict[str, Any]) -> None:
        module.__class__ = cls
        module.__setstate__({name: x for name, x in state.items() if name not in dropped})
        if is_quantized:
            own = vars(module)
            form = own.pop("_scheme"), own.pop("_dtype"), own.get("in_features")
            module.weight = nn.Parameter(_weight(buffers_of(module), "", *form), False)
            watch_loading(module)

    return type(cls.__name__, (nn.Module,), {"__setstate__": set_state})


def _blank(kind: str | None, base: Any, plan: Any) -> Any:
    return object.__new__(base if kind is None else _first_form(subclass(_KINDS[kind], base)))


class _Dropped:
    def __new__(cls, *fields: Any) -> Any:
        return None


_FIRST_FORM: dict[str, dict[str, Any]] = {
    "linear": {"Linear": Linear, "QuantizedLinear": _first_form(Linear, True)},
    "holding": {"Holder": _first_form(nn.Module, True)},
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
