"""torch's functions for the activations that blasplan has."""

import torch
from torch.nn import functional

ACTIVATIONS = (
    (torch.relu, "relu"),
    (functional.relu, "relu"),
    (functional.gelu, "gelu_erf"),
    (functional.silu, "silu"),
)
