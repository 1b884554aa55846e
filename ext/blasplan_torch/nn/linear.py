"""A linear layer that is one product, with a plain weight or a quantized one."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import blasplan as bp
from blasplan.frontend.arguments import activation_name

from .._private import bias_of, buffers_of
from ..checkpoints.layer import Layer, Repacked
from ..checkpoints.methods import read_layer
from ..formulas import name_of
from ..tensors.dtypes import compute_for
from .holding import Holder, hold, operand

Activation = str | Callable[..., Any] | None

_MODULES: dict[type, str] = {nn.ReLU: "relu", nn.SiLU: "silu"}


def _name(activation: Activation) -> str | None:
    if activation is None:
        return None
    if type(activation) is nn.GELU:
        return "gelu" if activation.approximate == "tanh" else "gelu_erf"
    return _MODULES.get(type(activation)) or activation_name(name_of(activation))


class Linear(nn.Linear):
    """A `torch.nn.Linear` whose bias and `activation` are fused into its product.

    The result has the type of the input. If it is `gated`, the first half of the `out_features`
    is activated and multiplies the second, so the result has half as many. It follows torch's
    TF32 setting.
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
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._fuse(activation, gated)

    def _fuse(self, activation: Activation, gated: bool) -> None:
        if gated and activation is None:
            raise ValueError("gated was given, but it needs activation")
        if gated and self.out_features % 2:
            raise ValueError(f"gated needs an even out_features, not {self.out_features}")
        self.activation, self.gated = _name(activation), bool(gated)

    @staticmethod
    def from_quantized(
        weight: bp.Quantized,
        bias: Tensor | None = None,
        *,
        activation: Activation = None,
        gated: bool = False,
    ) -> "Linear":
        """A layer with a frozen weight of `(out_features, in_features)`, whose memory it shares."""
        if not isinstance(weight, bp.Quantized) or not isinstance(weight.values, Tensor):
            raise TypeError("weight must be a blasplan.Quantized that holds torch tensors")
        if weight.ndim != 2:
            raise ValueError(f"weight has shape {weight.shape}, but must be a matrix")
        return QuantizedLinear(Repacked(weight, weight.shape[1]), bias, activation, gated)

    @staticmethod
    def from_checkpoint(
        tensors: Mapping[str, Tensor],
        config: Mapping[str, Any],
        *,
        activation: Activation = None,
        gated: bool = False,
    ) -> "Linear":
        """A layer from its tensors in a checkpoint, and the model's `quantization_config`."""
        return QuantizedLinear(*read_layer(Layer(tensors), config), activation, gated)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype == input.dtype or torch.is_autocast_enabled(input.device.type):
            return self._product(input, bp.transpose(weight))
        return self._product(input, bp.transpose(weight), input.dtype)

    def _product(self, x: Tensor, b: Any, dtype: torch.dtype | None = None) -> Tensor:
        kwargs: Any = {"activation": self.activation, "compute": compute_for(x)}
        if self.gated:  # even a false flag takes host time
            kwargs["gated"] = True
        result: Tensor = bp.matmul(x, b, bias=bias_of(self), out_dtype=dtype, **kwargs)
        return result

    def extra_repr(self) -> str:
        fused = f", activation={self.activation}" if self.activation else ""
        return super().extra_repr() + fused + ", gated=True" * self.gated


class QuantizedLinear(Holder, Linear):  # type: ignore[misc]
    """Its weight meets the input once that is padded with zeros, and in the order of `columns`."""

    columns: Tensor | None
    _padding = 0

    def __init__(
        self, repacked: Repacked, bias: Tensor | None, activation: Activation, gated: bool = False
    ) -> None:
        nn.Module.__init__(self)  # the classes between would allocate a plain weight
        weight, self.in_features, columns = repacked
        self.out_features = weight.shape[0]
        self._fuse(activation, gated)
        self._padding = weight.shape[1] - self.in_features
        hold(self, weight)
        self.register_buffer("columns", columns)
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias has shape {tuple(bias.shape)}, but needs {weight.shape[:1]}")
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias.detach().contiguous(), requires_grad=False)
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        x, columns = input, buffers_of(self)["columns"]
        if (self._padding or columns is not None) and x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"the input has shape {tuple(x.shape)}, but needs {self.in_features} features"
            )
        if self._padding:
            x = nn.functional.pad(x, (0, self._padding))
        if columns is not None:
            x = x.index_select(-1, columns)
        return self._product(x, operand(self, x.dtype))

    def is_only_a_product(self) -> bool:
        """Of its input as it is, and with no more than a bias."""
        return not (self.activation or self._padding) and buffers_of(self)["columns"] is None
