"""blasplan as a quantizer of transformers. Importing this file imports that package.

Only the quantizer is registered, and no configuration. So transformers uses it when it is handed a
`Config`, and never for what it finds in a checkpoint.
"""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import blasplan as bp

from ..nn.models import METHOD, WAS_QUANTIZED, holds_quantized, owner_of, renamings
from ..nn.offloading import home_of
from ..tensors.quantized import QuantizedTensor
from .converting import Converter, Request


class Config(QuantizationConfigMixin):
    def __init__(self, request: Request | None = None) -> None:
        self.quant_method, self.request = METHOD, request  # type: ignore[assignment]

    def __deepcopy__(self, memo: Any) -> "Config":
        return Config()

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """It is never `pre_quantized`, so transformers reads no tensor before it is asked for."""

    is_trainable = is_compileable = True
    quantization_config: Config

    def __init__(self, quantization_config: Config | None = None, **kwargs: Any) -> None:
        super().__init__(quantization_config or Config(), pre_quantized=False)

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """It is called again once a `device_map` such as "auto" has been worked out."""
        self._device_map = device_map
        if hasattr(self, "_converter"):
            self._converter.device_map = device_map

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._model, self._files = model, kwargs["checkpoint_files"] or []
        self._shapes = {name: x.shape for name, x in model.state_dict().items()}

    def update_weight_conversions(self, weight_conversions: Any, *_: Any) -> list[Any]:
        request: Any = self.quantization_config.request
        self._originals = weight_conversions
        if request.has_own_names:
            weight_conversions = renamings(weight_conversions)
        self._converter = Converter(self._model, weight_conversions, self._files, request)
        self._converter.device_map = self._device_map
        self._conversions = [self._converter.gathering(), self._converter, *weight_conversions]
        return self._conversions

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        sizes = self._converter.sizes if hasattr(self, "_converter") else {}
        return sizes.get(param_name, param.element_size())

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        for name, x in model.state_dict().items():  # older releases leave this to the quantizer
            if x.shape != self._shapes.get(name, x.shape):
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}, "
                    f"but the model needs {tuple(self._shapes[name])}"
                )
        self._conversions[:] = self._originals  # an adapter may yet be loaded with them
        vars(model).pop("_weight_conversions", None)  # so that saving reverts the usual ones
        self._converter.finish()
        vars(self).clear()
        Quantizer.__init__(self)
        model.config.quantization_config = self.quantization_config.to_dict()
        if not holds_quantized(model):
            self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        return model

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """Its weights stay frozen if others are, as under an adapter."""
        plain = [x for x in model.parameters() if not isinstance(x, bp.Quantized)]
        trains = all(x.requires_grad for x in plain if x.ndim > 1 and x.is_floating_point())
        places = defaultdict(list)  # of each weight, so that tied ones stay tied
        for key, x in model.named_parameters(remove_duplicate=False):
            if isinstance(x, bp.Quantized):
                places[id(x)].append(owner_of(model, key))
        for owners in places.values():
            made = nn.Parameter(getattr(*owners[0]).to(dtype).dequantize(), trains)
            for module, name in owners:
                setattr(module, name, made)
                if (home := home_of(module, name)) and home.key in home.state:
                    home.state[home.key] = home.state[home.key].to(made.dtype).dequantize()
        for module in model.modules():
            if getattr(module, "quantization_method", None) == METHOD:
                self.remove_quantization_config(module)  # type: ignore[no-untyped-call]
                vars(module)[WAS_QUANTIZED] = True
        return model


def _allow(name: str) -> None:
    """transformers refuses these casts for any quantized model, but our weights follow them."""
    refusing = getattr(PreTrainedModel, name)

    @functools.wraps(refusing)
    def cast(self: Any, *args: Any) -> Any:
        is_ours = getattr(self, "quantization_method", None) == METHOD
        return (getattr(nn.Module, name) if is_ours else refusing)(self, *args)

    setattr(PreTrainedModel, name, cast)


def _count_packed_bytes() -> None:
    """transformers multiplies each parameter's count of elements by the size of its type."""
    unpacked: Any = PreTrainedModel.get_memory_footprint

    @functools.wraps(unpacked)
    def footprint(self: Any, *args: Any, **kwargs: Any) -> Any:
        packed = [x for x in self.parameters() if isinstance(x, QuantizedTensor)]
        saved = sum(x.nbytes - sum(array.nbytes for array in x.arrays.values()) for x in packed)
        return unpacked(self, *args, **kwargs) - saved

    PreTrainedModel.get_memory_footprint = footprint  # type: ignore[method-assign]


def _resize_plain_embeddings() -> None:
    """transformers gives an embedding's parameter new data, which a packed one cannot hold."""
    resize = PreTrainedModel._get_resized_embeddings

    @functools.wraps(resize)
    def resized(self: Any, embedding: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(packed := embedding.weight, QuantizedTensor):
            return resize(self, embedding, *args, **kwargs)
        embedding.weight = nn.Parameter(packed.dequantize(), requires_grad=False)
        try:
            return resize(self, embedding, *args, **kwargs)
        finally:
            if embedding.weight.shape == packed.shape:
                embedding.weight = packed

    PreTrainedModel._get_resized_embeddings = resized  # type: ignore[method-assign, assignment]


_allow("half")
_allow("float")
_count_packed_bytes()
_resize_plain_embeddings()
