"""Keeping `save_pretrained` from writing a folder that would load with random weights."""

import functools
from typing import Any

import blasplan as bp
from blasplan.frontend import when_imported

# Neither asks a layer for anything before it writes, so the method itself has to be wrapped.
_SAVERS = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
}


def _quantized_names(model: Any, state_dict: Any) -> list[str]:
    """Of the modules whose quantized weights would be written."""
    if getattr(model, "_hf_peft_config_loaded", False):  # then only the adapters are
        return []
    state = model.state_dict() if state_dict is None else state_dict
    return [key.rpartition(".")[0] for key, x in state.items() if isinstance(x, bp.Quantized)]


def _guard(name: str, home: Any) -> None:
    cls = getattr(home, name)
    save = cls.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if names := _quantized_names(self, kwargs.get("state_dict")):
            raise bp.UnsupportedError(
                bp.Refusal.QUANTIZED,
                f"save_pretrained cannot write blasplan's quantized weights, such as that of "
                f"{names[0]}: from_pretrained would put random ones in their place. Nothing was "
                "written. Use torch.save on the model or its state_dict, or save only the adapters",
            )
        return save(self, *args, **kwargs)

    cls.save_pretrained = save_pretrained


def guard_save_pretrained() -> None:
    for home, name in _SAVERS.items():
        when_imported(home, functools.partial(_guard, name))
