"""A module that holds a quantized weight."""

import copyreg
import operator
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

import blasplan as bp

from .dtypes import BY_NAME
from .packed import scheme_of, text_of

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

    def __reduce__(self) -> Any:
        """As a plain `Quantized`, which `torch.load` accepts."""
        return copyreg.dispatch_table[bp.Quantized](self.to())


class Holder(nn.Module):
    """The arrays of its weight are buffers, which follow its moves but not its casts."""

    weight_values: Tensor

    def _hold(self, weight: bp.Quantized) -> Self:
        self._scheme, self._dtype = weight.scheme, BY_NAME[weight.to().dtype]
        self._kept: tuple[torch.dtype, tuple[Any, ...], Any] | None = None
        for name, part in PARTS.items():
            array = getattr(weight, part)
            self.register_buffer(name, None if array is None else array.detach().contiguous())
        return self

    @property
    def weight(self) -> bp.Quantized:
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
            return bp.batched_transpose(self._quantized(dtype, bp.Quantized))
        kept, parts = self._kept, _parts_of(self._buffers)
        if kept is None or kept[0] is not dtype or not all(map(operator.is_, kept[1], parts)):
            operand = bp.batched_transpose(self._quantized(dtype, bp.Quantized))
            kept = self._kept = dtype, parts, operand
        return kept[2]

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

    def get_extra_state(self) -> Tensor:
        """The scheme, as bytes that safetensors can store. Other schemes may have like arrays."""
        return torch.tensor([*text_of(self._scheme).encode()], dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """It was checked before any array was copied."""

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Report arrays of another scheme, or of another type, which torch would round to ours."""
        errors = [
            f"{prefix}{name} is {given.dtype}, but this layer holds {own.dtype}"
            for name, own in self.named_buffers(recurse=False)
            if isinstance(given := state_dict.get(prefix + name), Tensor)
            and given.dtype != own.dtype
        ]
        stored = state_dict.setdefault(f"{prefix}_extra_state", self.get_extra_state())
        if not stored.is_meta and (scheme := scheme_of(bytes(stored.tolist()))) != self._scheme:
            errors.append(f"{prefix}weight is in {scheme}, but this layer holds {self._scheme}")
        args[-1].extend(errors)
        if not errors:
            self._kept = None
            super()._load_from_state_dict(state_dict, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kept": None}  # type: ignore[no-untyped-call]
