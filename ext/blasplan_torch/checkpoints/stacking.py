"""Conversions that transformers lacks. Importing this file imports that package.

Quantizers write a linear layer for each expert, also where the plain checkpoint has one tensor.
"""

from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import (
    Concatenate,
    ConversionOps,
    MergeModulelist,
    WeightConverter,
)


class _Interleave(ConversionOps):
    def convert(self, input_dict: Any, source_patterns: Any, target_patterns: Any, **_: Any) -> Any:
        pair = torch.stack([input_dict.pop(x) for x in source_patterns], 2)
        return {target_patterns[0]: pair.flatten(1, 2)}


def converters(model: nn.Module) -> list[WeightConverter]:
    """They give weights of `(experts, out_features, in_features)`, whatever the model has."""
    is_concatenated = all(getattr(x, "is_concatenated", True) for x in model.modules())
    join, made = Concatenate(1) if is_concatenated else _Interleave(), []
    for part, end in ("weight", ""), ("bias", "_bias"):
        gate, up, down = (f"experts.*.{name}_proj.{part}" for name in ("gate", "up", "down"))
        made += [
            WeightConverter([gate, up], f"experts.gate_up_proj{end}", [MergeModulelist(0), join]),
            WeightConverter(down, f"experts.down_proj{end}", [MergeModulelist(0)]),
        ]
    return made
