"""Modules that hold a quantized weight. The compiler traces `operand`."""

import copyreg
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import blasplan as bp

from .._private import CheckedModule, buffers_of
from ..tensors.dtypes import BY_NAME, compute_for
from ..tensors.operands import scheme_of, text_of

PARTS = {f"weight_{part}": part for part in ("values", "scales", "zero_points", "global_scale")}
_parts_of = operator.itemgetter(*PARTS)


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

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """So that a `forward` which was written for a plain weight can still multiply by it."""
        return _linear(*args, **kwargs or {}) if func is functional.linear else NotImplemented

    def __reduce__(self) -> Any:
        """As a plain `Quantized`, which `torch.load` accepts."""
        return copyreg.dispatch_table[bp.Quantized](self.to())


def _linear(input: Tensor, weight: bp.Quantized, bias: Tensor | None = None) -> Any:
    b = bp.transpose(weight.to(dtype=input.dtype))
    return bp.matmul(input, b, bias=bias, compute=compute_for(input))


class Holder(CheckedModule):
    """The arrays of its weight are buffers, which follow its moves but not its casts.

    It is mixed into the classes of other people's layers, so its own names have a prefix.
    """

    weight_values: Tensor
    _blasplan_scheme: bp.QuantScheme
    _blasplan_dtype: torch.dtype
    _blasplan_operand: tuple[torch.dtype, tuple[Any, ...], Any] | None = None

    @property
    def weight(self) -> bp.Quantized:
        return _quantized(self, self._blasplan_dtype, _Weight)

    def reset_parameters(self) -> None:
        """There is nothing to draw: the weight is given."""

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"scheme={self._blasplan_scheme}"]))

    def get_extra_state(self) -> Tensor:
        """The scheme, as bytes that safetensors can store. Other schemes may have like arrays."""
        text = text_of(self._blasplan_scheme)
        return torch.tensor([*text.encode()], dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """It was checked before any array was copied."""

    def _blasplan_misfits(self, state: dict[str, Any], prefix: str, extra: Tensor) -> list[str]:
        """Arrays of another scheme, or of another type, which torch would round to ours."""
        self._blasplan_operand, own_scheme = None, self._blasplan_scheme
        misfits = [
            f"{prefix}{name} is {x.dtype}, but this layer holds {own.dtype}"
            for name, own in self.named_buffers(recurse=False)
            if isinstance(x := state.get(prefix + name), Tensor) and x.dtype != own.dtype
        ]
        if not extra.is_meta and (scheme := scheme_of(bytes(extra.tolist()))) != own_scheme:
            misfits.append(f"{prefix}weight is in {scheme}, but this layer holds {own_scheme}")
        return misfits

    def _blasplan_conversion(self, convert: Callable[[Tensor], Tensor]) -> Any:
        arrays = _parts_of(buffers_of(self))

        def without_casts(x: Tensor) -> Tensor:
            if not any(x is array for array in arrays):
                return convert(x)
            sample = convert(x.new_empty(0))
            return convert(x) if sample.dtype == x.dtype else x.to(sample.device)

        self._blasplan_operand = None  # or it would keep the old memory
        self._blasplan_dtype = convert(arrays[0].new_empty(0, dtype=self._blasplan_dtype)).dtype
        return without_casts

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_blasplan_operand": None}  # type: ignore[no-untyped-call]


def hold(holder: Holder, weight: bp.Quantized) -> Holder:
    holder._blasplan_scheme, holder._blasplan_dtype = weight.scheme, BY_NAME[weight.to().dtype]
    for name, part in PARTS.items():
        array = getattr(weight, part)
        holder.register_buffer(name, None if array is None else array.detach().contiguous())
    return holder


def _quantized(holder: Any, dtype: torch.dtype, cls: type[bp.Quantized]) -> bp.Quantized:
    return cls(
        holder.weight_values,
        holder.weight_scales,
        holder._blasplan_scheme,
        dtype=dtype,
        global_scale=holder.weight_global_scale,
        zero_points=holder.weight_zero_points,
    )


def operand(holder: Holder, dtype: torch.dtype) -> Any:
    """The weight as `b`. It takes longer to make than a launch, so it is kept with its buffers."""
    if torch.compiler.is_compiling():
        return bp.batched_transpose(_quantized(holder, dtype, bp.Quantized))
    kept, parts = holder._blasplan_operand, _parts_of(buffers_of(holder))
    if kept is None or kept[0] is not dtype or not all(map(operator.is_, kept[1], parts)):
        made = bp.batched_transpose(_quantized(holder, dtype, bp.Quantized))
        kept = holder._blasplan_operand = dtype, parts, made
    return kept[2]
