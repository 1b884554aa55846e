"""Taking `save_pretrained` over, which would write a folder that loads with random weights.

Neither library asks a layer for anything before it writes, and a quantizer of transformers is asked
only after config.json has been replaced. So the method itself is wrapped.
"""

import copy
import functools
import inspect
from pathlib import Path
from typing import Any

import blasplan as bp
from blasplan.frontend import when_imported

from ..._private import local_tensor
from ...nn.models import METHOD, WAS_QUANTIZED, holds_quantized, is_marked
from ..folder import settings_in


def _given_quantized(state: Any) -> list[str]:
    return [key for key, x in (state or {}).items() if isinstance(local_tensor(x), bp.Quantized)]


def _serve_transformers(home: Any) -> None:
    stock = home.PreTrainedModel.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(stock).bind(self, *args, **kwargs).arguments
        is_ours = getattr(self, "quantization_method", None) == METHOD or holds_quantized(self)
        if not is_ours and WAS_QUANTIZED in vars(self):  # transformers would leave packed files
            is_ours = settings_in(Path(bound["save_directory"])) is not None
        has_adapters = getattr(self, "_hf_peft_config_loaded", False)  # then only those are saved
        if has_adapters or not (is_ours or _given_quantized(bound.get("state_dict"))):
            return stock(self, *args, **kwargs)
        from .model import save

        del bound["self"]
        return save(self, stock, bound.pop("kwargs", {}) | bound)

    home.PreTrainedModel.save_pretrained = save_pretrained


def _keep_settings(home: Any) -> None:
    """A configuration that is saved alone must still describe the weights that lie beside it."""
    stock = home.PreTrainedConfig.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        if is_marked(self):
            self = copy.deepcopy(self)
            del self.quantization_config
            if settings := settings_in(Path(save_directory)):
                self.quantization_config = dict(settings)
        return stock(self, save_directory, *args, **kwargs)

    home.PreTrainedConfig.save_pretrained = save_pretrained


def _refuse_diffusers(home: Any) -> None:
    stock = home.ModelMixin.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if keys := _given_quantized(self.state_dict()):
            raise bp.UnsupportedError(
                bp.Refusal.QUANTIZED,
                f"diffusers cannot read blasplan's quantized weights, such as {keys[0]}. Nothing "
                "was written. Use torch.save on the model or its state_dict, or save only adapters",
            )
        return stock(self, *args, **kwargs)

    home.ModelMixin.save_pretrained = save_pretrained


def serve_save_pretrained() -> None:
    when_imported("transformers.modeling_utils", _serve_transformers)
    when_imported("transformers.configuration_utils", _keep_settings)
    when_imported("diffusers.models.modeling_utils", _refuse_diffusers)
