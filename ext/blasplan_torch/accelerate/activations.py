"""The activation modules that a product may take the place of. The compiler traces this file."""

import functools
from typing import Any

from torch import nn
from torch.nn import functional

from blasplan.frontend import constant

from .._private import is_bare
from ..formulas import NAMED
from ..nn.subclassing import forward_of, origin

# By the module and the class in which their `forward` was written.
_CLASSES = {
    "torch.nn.modules.activation": {"ReLU": "relu", "SiLU": "silu", "GELU": "by approximate"},
    "transformers.activations": {
        "SiLUActivation": "silu",
        "NewGELUActivation": "gelu",
        "FastGELUActivation": "gelu",
        "GELUActivation": "by act",
        "GELUTanh": "by act",
    },
}
_FORWARDS = {
    (home, f"{cls}.forward"): name for home in _CLASSES for cls, name in _CLASSES[home].items()
}
_GELUS = {"none": "gelu_erf", "tanh": "gelu"}


@constant
def _entry(forward: Any) -> str:
    return _FORWARDS.get(origin(forward) or ("", ""), "")


def _of_function(function: Any) -> str | None:
    if type(function) is functools.partial:
        is_tanh = function.keywords == {"approximate": "tanh"} and not function.args
        return "gelu" if is_tanh and function.func is functional.gelu else None
    for known, name in NAMED:
        if function is known:
            return name
    return None


def name_of(activation: Any) -> str | None:
    """What a call of this module or function does now, if that is known and may be left out."""
    if not isinstance(activation, nn.Module):
        return _of_function(activation)
    entry = _entry(getattr(type(activation), "forward", None)) if is_bare(activation) else ""
    if entry == "by approximate":
        return _GELUS.get(str(activation.approximate))
    return _of_function(activation.act) if entry == "by act" else entry or None


def takes_several_kernels(module: Any) -> bool:
    """Whether it is worth replacing even where torch runs its layer."""
    return _entry(getattr(type(module), "forward", None)) == "gelu"


def is_known(module: Any) -> bool:
    """Whether its class is one of those above."""
    return bool(_entry(forward_of(type(module)))) if isinstance(module, nn.Module) else False
