"""What PEFT's adapters need of quantized weights, beyond their being tensors."""

import copy
import functools
from typing import Any

from torch import Tensor, nn

from blasplan.frontend import when_imported

from .._private import modules_of
from ..tensors.lazy import plain
from ..tensors.quantized import QuantizedTensor

Factors = tuple[Tensor, Tensor, float]  # of a low-rank term, and its scale


def base_and_factors(module: nn.Module, name: str) -> tuple[Any, list[Factors]]:
    """A parameter, and what LoRA adds to it. A quantized one stays apart from that, and packed."""
    chains = modules_of(module).get("parametrizations")
    if chains is not None and name in chains:
        chain = chains[name]
        is_lora = all(type(step).__name__ == "_LoraFactorsProxy" for step in chain)
        if is_lora and type(chain.original) is QuantizedTensor:
            return chain.original, [(step.lhs, step.rhs, step.scaling) for step in chain]
    found = getattr(module, name)
    # In a pickle of the first form, a weight of experts has a module to itself.
    return found.weight if isinstance(found, nn.Module) else found, []


def _train_plain_copies(home: Any) -> None:
    """PEFT trains a copy of each module in `modules_to_save`, and knows no way to dequantize it."""
    update = home.ModulesToSaveWrapper.update

    @functools.wraps(update)
    def update_from_plain(self: Any, *args: Any, **kwargs: Any) -> Any:
        original = self.original_module
        frozen = [x for x in original.parameters() if type(x) is QuantizedTensor]
        if not frozen:
            return update(self, *args, **kwargs)
        copies = {id(x): nn.Parameter(x.dequantize()) for x in frozen}
        self.original_module = copy.deepcopy(original, copies)
        try:
            return update(self, *args, **kwargs)
        finally:
            self.original_module = original.requires_grad_(False)

    home.ModulesToSaveWrapper.update = update_from_plain


def _save_plain_heads(home: Any) -> None:
    """PEFT may save a model's head beside its adapters, as safetensors."""
    state_of = home.get_peft_model_state_dict

    @functools.wraps(state_of)
    def plain_state_of(*args: Any, **kwargs: Any) -> Any:
        return {key: plain(x) for key, x in state_of(*args, **kwargs).items()}

    home.get_peft_model_state_dict = plain_state_of


def serve_peft() -> None:
    for home in "peft", "peft.peft_model":
        when_imported(home, _save_plain_heads)
    when_imported("peft.utils.other", _train_plain_copies)
