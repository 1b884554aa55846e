"""torch's functions for the activations that blasplan has."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from blasplan.frontend import constant
from blasplan.frontend.arguments import activation_name

ACTIVATIONS = (
    (torch.relu, "relu"),
    (functional.relu, "relu"),
    (functional.gelu, "gelu_erf"),
    (functional.silu, "silu"),
)
FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    **{name: function for function, name in ACTIVATIONS},
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
}


def name_of(activation: Any) -> Any:
    """The name of an activation that may be given as a function."""
    if not callable(activation):
        return activation
    for known, name in ACTIVATIONS:
        if activation is known:
            return name
    return registered_name(activation)


@constant
def registered_name(activation: Any) -> Any:
    return activation_name(activation)
