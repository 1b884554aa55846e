"""A linear layer that is one product, with a plain weight or a quantized one."""

import copyreg
import operator
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

import blasplan as bp
from blasplan.problem.arguments import activation_name

from .activations import name_of
from .checkpoints.layer import Layer, Repacked
from .checkpoints.methods import read_layer
from .dtypes import BY_NAME

Activation = str | Callable[..., Any] | None

_PARTS = {f"weight_{part}": part for part in ("values", "scales", "zero_points", "global_scale")}
_parts_of = operator.itemgetter(*_PARTS)
_MODULES: dict[type, str] = {nn.ReLU: "relu", nn.SiLU: "silu"}


def _name(activation: Activation) -> str | None:
    if activation is None:
        return None
    if type(activation) is nn.GELU:
        return "gelu" if activation.approximate == "tanh" else "gelu_erf"
    return _MODULES.get(type(activation)) or activation_name(name_of(activation))


def _gated_matmul(a: Any, b: Any, /, **arguments: Any) -> Any:
    return bp.matmul(a, b, gated=True, **arguments)


class Linear(nn.Linear):
    """A `torch.nn.Linear` whose bias and `activation` are fused into its product.

    The result has the type of the input. If it is `gated`, the first half of the `out_features`
    is activated and multiplies the second, so the result has half as many.
    """

    gated = False  # also of a layer that was saved without this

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

    def _product(self, x: Tensor, operand: Any, dtype: torch.dtype | None = None) -> Tensor:
        bias, activation = self.bias, self.activation
        matmul = _gated_matmul if self.gated else bp.matmul  # even a false flag takes host time
        result: Tensor = matmul(x, operand, bias=bias, activation=activation, out_dtype=dtype)
        return result

    def extra_repr(self) -> str:
        fused = f", activation={self.activation}" if self.activation else ""
        return super().extra_repr() + fused + ", gated=True" * self.gated


class _Weight(bp.Quantized):
    """Models cast and move their activations by these attributes, so they are in torch's terms."""

    __slots__ = ()
    requires_grad = False

    @property
    def dtype(self) -> Any:
        return BY_NAME[self._dtype]

    @property
    def device(self) -> Any:
        return self.values.device

    def __reduce__(self) -> Any:
        """As a plain `Quantized`, which `torch.load` accepts."""
        return copyreg.dispatch_table[bp.Quantized](self.to())


class QuantizedLinear(Linear):
    """The arrays of its weight are buffers, which follow the layer's moves but not its casts.

    The weight meets the input after that is padded with zeros, and put in the order of `columns`.
    """

    weight_values: Tensor
    columns: Tensor | None

    def __init__(
        self, repacked: Repacked, bias: Tensor | None, activation: Activation, gated: bool = False
    ) -> None:
        nn.Module.__init__(self)  # the classes between would allocate a plain weight
        weight, self.in_features, columns = repacked
        self.out_features = weight.shape[0]
        self._fuse(activation, gated)
        self._scheme, self._padding = weight.scheme, weight.shape[1] - self.in_features
        self._dtype = BY_NAME[weight.to().dtype]
        self._kept: tuple[torch.dtype, tuple[Any, ...], Any] | None = None
        for name, part in _PARTS.items():
            array = getattr(weight, part)
            self.register_buffer(name, None if array is None else array.detach().contiguous())
        self.register_buffer("columns", columns)
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias has shape {tuple(bias.shape)}, but needs {weight.shape[:1]}")
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias.detach().contiguous(), requires_grad=False)
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> bp.Quantized:  # type: ignore[override]
        return self._quantized(self._dtype, _Weight)

    def _quantized(self, dtype: torch.dtype, cls: type[bp.Quantized]) -> bp.Quantized:
        return cls(
            self.weight_values,
            self.weight_scales,
            self._scheme,
            dtype=dtype,
            global_scale=self.weight_global_scale,
            zero_points=self.weight_zero_points,
        )

    def _operand(self, dtype: torch.dtype) -> Any:
        """Making one takes longer than a launch, so it is kept for as long as its buffers stay."""
        if torch.compiler.is_compiling():
            return bp.transpose(self._quantized(dtype, bp.Quantized))
        kept, parts = self._kept, _parts_of(self._buffers)
        if kept is None or kept[0] is not dtype or not all(map(operator.is_, kept[1], parts)):
            kept = self._kept = dtype, parts, bp.transpose(self._quantized(dtype, bp.Quantized))
        return kept[2]

    def forward(self, input: Tensor) -> Tensor:
        x, columns = input, self._buffers["columns"]
        if (self._padding or columns is not None) and x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"the input has shape {tuple(x.shape)}, but needs {self.in_features} features"
            )
        if self._padding:
            x = nn.functional.pad(x, (0, self._padding))
        if columns is not None:
            x = x.index_select(-1, columns)
        return self._product(x, self._operand(x.dtype))

    def reset_parameters(self) -> None:
        """There is nothing to draw: the weight is given."""

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self._scheme}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = [x for x in self._buffers.values() if x is not None]

        def without_casts(x: Tensor) -> Tensor:
            if not any(x is buffer for buffer in buffers):
                return fn(x)
            sample = fn(x.new_empty(0))
            return fn(x) if sample.dtype == x.dtype else x.to(sample.device)

        self._kept = None  # or it would keep the old memory
        self._dtype = fn(buffers[0].new_empty(0, dtype=self._dtype)).dtype
        super()._apply(without_casts, recurse)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Report arrays of another type, which torch would round to ours as it copies them."""
        errors = [
            f"{prefix}{name} is {given.dtype}, but this layer holds {own.dtype}"
            for name, own in self.named_buffers(recurse=False)
            if isinstance(given := state_dict.get(prefix + name), Tensor)
            and given.dtype != own.dtype
        ]
        args[-1].extend(errors)
        if not errors:
            self._kept = None
            super()._load_from_state_dict(state_dict, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kept": None}  # type: ignore[no-untyped-call]
