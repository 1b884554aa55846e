"""A linear layer that is one product, with a plain weight or a quantized one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import blasplan as bp
from blasplan.frontend.arguments import activation_name

from .. import formulas
from .._private import weight_and_bias
from ..formats.layer import Layer
from ..formats.methods import read_layer
from ..tensors.dtypes import COMPUTE, check_compute, compute_for
from ..tensors.quantized import QuantizedTensor, as_tensor
from ..weights import products

Activation = str | Callable[..., Any] | None

_MODULES: dict[type, str] = {nn.ReLU: "relu", nn.SiLU: "silu"}


def _name(activation: Activation) -> str | None:
    if activation is None:
        return None
    if type(activation) is nn.GELU:
        return "gelu" if activation.approximate == "tanh" else "gelu_erf"
    return _MODULES.get(type(activation)) or activation_name(formulas.name_of(activation))


class Linear(nn.Linear):
    """A `torch.nn.Linear` whose bias and `activation` are fused into its product.

    The result has the type of the input. If it is `gated`, the first half of the `out_features`
    is activated and multiplies the second, so the result has half as many. It follows torch's
    TF32 setting, and `compute` is as for `accelerate`.
    """

    __module__ = "blasplan_torch"  # as pickles name it

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: Activation = None,
        gated: bool = False,
        compute: str | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        if gated and activation is None:
            raise ValueError("gated was given, but it needs activation")
        if gated and self.out_features % 2:
            raise ValueError(f"gated needs an even out_features, not {self.out_features}")
        self.activation, self.gated = _name(activation), bool(gated)
        self.compute = compute

    @property
    def compute(self) -> str | None:
        return vars(self).get(COMPUTE)

    @compute.setter
    def compute(self, compute: str | None) -> None:
        check_compute(compute)
        vars(self)[COMPUTE] = compute

    @staticmethod
    def from_quantized(
        weight: bp.Quantized,
        bias: Tensor | None = None,
        *,
        activation: Activation = None,
        gated: bool = False,
        compute: str | None = None,
    ) -> "Linear":
        """A layer with a frozen weight of `(out_features, in_features)`, whose memory it shares."""
        if not isinstance(weight, bp.Quantized) or not isinstance(weight.values, Tensor):
            raise TypeError("weight must be a blasplan.Quantized that holds torch tensors")
        if weight.ndim != 2:
            raise ValueError(f"weight has shape {weight.shape}, but must be a matrix")
        return _holding(
            as_tensor(weight), bias, activation=activation, gated=gated, compute=compute
        )

    @staticmethod
    def from_checkpoint(
        tensors: Mapping[str, Tensor],
        config: Mapping[str, Any],
        *,
        activation: Activation = None,
        gated: bool = False,
        compute: str | None = None,
    ) -> "Linear":
        """A layer from its tensors in a checkpoint, and the model's `quantization_config`."""
        repacked, bias = read_layer(Layer(tensors), config)
        weight = as_tensor(*repacked)
        return _holding(weight, bias, activation=activation, gated=gated, compute=compute)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        if weight is None:
            weight, bias = self.weight, self.bias
        kwargs: Any = {"activation": self.activation} if self.activation else {}
        if self.gated:  # even a false flag takes host time
            kwargs["gated"] = True
        result: Tensor
        if type(weight) is QuantizedTensor and not weight.form.is_transposed:
            result = products.linear(input, weight, bias, self, **kwargs)
        elif hasattr(type(weight), "__tensor_flatten__"):  # a wrapper, such as a DTensor
            result = formulas.product(input, weight.mT, kwargs | {"bias": bias})
        else:
            compute = compute_for(input, self)
            if weight.dtype != input.dtype and not torch.is_autocast_enabled(input.device.type):
                kwargs["out_dtype"] = input.dtype
                compute = None if weight.dtype.to_real() is torch.float64 else compute
            result = bp.matmul(input, bp.transpose(weight), bias=bias, compute=compute, **kwargs)
        return result

    @property
    def columns(self) -> Tensor | None:
        """Of a quantized weight with act-order: the feature that each stored column meets."""
        return getattr(self.weight, "columns", None)

    def reset_parameters(self) -> None:
        """A quantized weight is given, so then there is nothing to draw."""
        if not isinstance(self.weight, QuantizedTensor):
            super().reset_parameters()

    def extra_repr(self) -> str:
        fused = f", activation={self.activation}" if self.activation else ""
        scheme = f", scheme={self.weight.scheme}" if isinstance(self.weight, bp.Quantized) else ""
        compute = f", compute={self.compute}" if self.compute else ""
        return super().extra_repr() + fused + ", gated=True" * self.gated + scheme + compute


def _holding(weight: Tensor, bias: Tensor | None, **options: Any) -> Linear:
    rows, columns = weight.shape
    if bias is not None and bias.shape != (rows,):
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but needs {(rows,)}")
    if bias is not None and not isinstance(bias, nn.Parameter):
        bias = nn.Parameter(bias.detach().contiguous(), requires_grad=False)
    layer = Linear(columns, rows, False, "meta", **options)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.register_parameter("bias", bias)
    watch_loading(layer)
    return layer


def watch_loading(module: nn.Module, scheme: bp.QuantScheme | None = None) -> None:
    """For a module with a quantized weight, or a plain one that may be stored in `scheme`."""
    from ..pickles import load_state_1  # which imports this file

    is_quantized = any(isinstance(x, QuantizedTensor) for x in module.parameters(recurse=False))
    if (scheme or is_quantized) and not vars(module).get("_blasplan_has_hook"):
        module.register_load_state_dict_pre_hook(functools.partial(load_state_1, scheme))
        vars(module)["_blasplan_has_hook"] = True
