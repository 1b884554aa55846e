"""A quantized weight as a tensor. Its operators are in `weights/`. The compiler traces this."""

import copy
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import blasplan as bp
from blasplan.frontend import unchecked

from .dtypes import BY_NAME, NAMES
from .lazy import OPERATORS, Handler, Lazy, View
from .operands import PackedOperand, scheme_of, text_of

# The attribute for each array. torch.export follows none whose name a plain tensor has too.
_ATTRIBUTES = {"values": "codes"} | {
    x: x for x in ("scales", "global_scale", "zero_points", "columns")
}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DATA, _REQUIRES_GRAD = (vars(Tensor.__mro__[1])[name] for name in ("data", "requires_grad"))


class Repacked(NamedTuple):
    """A layer's weight. It is wider than `in_features` if the input must be padded with zeros.

    Column j meets feature `columns[j]` of that input, or feature j if there are no `columns`. A
    batch of matrices may have a row of `columns` for each.
    """

    weight: bp.Quantized
    in_features: int
    columns: Tensor | None = None


class Form(NamedTuple):
    """All that a quantized tensor has besides its shape and its arrays."""

    scheme: str  # as text, which is a constant to the compiler
    dtype: torch.dtype
    padding: int
    is_transposed: bool = False
    shared: tuple[str, ...] = ()  # of a slice: the arrays that the rest of its tensor needs too
    has_common_scales: bool = False  # of a shard: a scale must be the same on every rank


class QuantizedTensor(Lazy, bp.Quantized):  # type: ignore[misc]
    """A frozen tensor whose numbers are those of a `Quantized`, in the order that a model has them.

    Its arrays have an axis for each of its own, and are those of the upright weight, whose last
    axis meets the input. Views share them, and writes change them in place. Its strides are always
    those of a contiguous tensor.
    """

    codes: Any = None
    scales: Any = None
    global_scale: Any = None
    zero_points: Any = None
    columns: Any = None
    form: Form
    held: tuple[str, ...]  # the attributes that have an array, which a compiled call asks for
    operands: dict[Any, Any]  # by type, and its transpose: each takes longer to make than a launch

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """As `nn.Parameter`. Libraries that move a parameter make the new one by its class."""
        return nn.Parameter(data, requires_grad)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @property
    def values(self) -> Any:
        return self.codes

    @property
    def scheme(self) -> bp.QuantScheme:
        return scheme_of(self.form.scheme)

    @property
    def is_transposed(self) -> bool:
        return self.form.is_transposed

    @property
    def arrays(self) -> dict[str, Tensor]:
        """Those that it has, by name."""
        return {
            name: x for name, own in _ATTRIBUTES.items() if (x := getattr(self, own)) is not None
        }

    def __tensor_flatten__(self) -> tuple[list[str], Form]:
        return [*self.held], self.form

    @staticmethod
    def __tensor_unflatten__(arrays: Any, form: Form, shape: Any, strides: Any) -> Any:
        return assemble({k: arrays[x] for k, x in _ATTRIBUTES.items() if x in arrays}, form, shape)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<QuantizedTensor {self.scheme} {tuple(self.shape)} {self.dtype} on {self.device}>"

    def __deepcopy__(self, memo: Any) -> Any:
        made = assemble(copy.deepcopy(self.arrays, memo), self.form, self.shape)
        own = {name: x for name, x in vars(self).items() if name not in vars(made)}
        vars(made).update(copy.deepcopy(own, memo))
        return made

    @property
    def data(self) -> Any:
        return _DATA.__get__(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        if not isinstance(new, QuantizedTensor):
            if new.shape != self.shape or not new.is_floating_point():
                raise ValueError(
                    f"{self!r} cannot hold {new.dtype} of shape {tuple(new.shape)}; give its "
                    "module a new parameter instead"
                )
            new = self.to(new.device, new.dtype, copy=True).copy_(new.detach())
        _DATA.__set__(self, new)
        state = {x: getattr(new, x) for x in (*_ATTRIBUTES.values(), "form", "held")}
        vars(self).update(state, operands={})

    @property
    def requires_grad(self) -> bool:
        return bool(_REQUIRES_GRAD.__get__(self))

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        """An optimizer's steps would be rounded away."""
        if requires_grad:
            warnings.warn(
                "a quantized weight stays frozen; to train it, skip or dequantize it", stacklevel=2
            )
        return self

    def share_memory_(self) -> Any:
        for x in self.arrays.values():
            x.share_memory_()
        return self


def assemble(arrays: dict[str, Tensor], form: Form, shape: Any) -> QuantizedTensor:
    made = QuantizedTensor.blank(shape, form.dtype, arrays["values"].device)
    held = {own: arrays[name] for name, own in _ATTRIBUTES.items() if name in arrays}
    vars(made).update(held, form=form, held=tuple(held), operands={})
    return made


def as_tensor(
    weight: bp.Quantized, in_features: int | None = None, columns: Tensor | None = None
) -> QuantizedTensor:
    """For a weight of `(..., out_features, padded in_features)`. See `Repacked` for the rest."""
    if isinstance(weight, QuantizedTensor):
        return weight.detach()  # type: ignore[return-value]
    scheme, shape = weight.scheme, weight.shape
    features = shape[-1] if in_features is None else in_features
    if len(shape) < 2 or not 0 <= features <= shape[-1]:
        raise ValueError(f"a weight of shape {shape} has no matrix of {features} columns")
    if columns is not None and columns.shape not in (shape[-1:], (*shape[:-2], shape[-1])):
        raise ValueError(f"columns has shape {tuple(columns.shape)}, but the weight has {shape}")
    shapes = {
        "values": scheme.values_shape(shape),
        "scales": scheme.scales_shape(shape),
        "global_scale": (),
        "zero_points": scheme.zero_points_shape(shape),
    }
    found = {name: x for name in shapes if (x := getattr(weight, name)) is not None}
    arrays = {name: x.detach().reshape(shapes[name]).contiguous() for name, x in found.items()}
    if columns is not None:
        arrays["columns"] = columns.to(weight.values.device, torch.int32).contiguous()
    form = Form(text_of(scheme), BY_NAME[weight.dtype], shape[-1] - features)
    return assemble(arrays, form, (*shape[:-1], features))


def stored_weight(x: QuantizedTensor, dtype: torch.dtype) -> bp.Quantized:
    """Upright, padded, and in the order of its `columns`."""
    arrays = x.values, x.scales, x.global_scale, x.zero_points
    shape = x.scheme.logical_shape(tuple(x.values.shape), tuple(x.scales.shape))
    return unchecked(arrays, x.scheme, NAMES[dtype], shape)


def repacked_of(x: QuantizedTensor) -> Repacked:
    """The reverse of `as_tensor`, for the upright weight."""
    return Repacked(stored_weight(x, x.dtype), x.shape[-1 - x.is_transposed], x.columns)


def packed_of(x: QuantizedTensor, dtype: torch.dtype, is_transposed: bool) -> PackedOperand:
    """`stored_weight`, as an operator takes it."""
    arrays = x.codes, x.scales, x.global_scale, x.zero_points
    return PackedOperand(arrays, x.form.scheme, dtype, is_transposed)


def is_rearranged(x: QuantizedTensor) -> bool:
    """Whether its stored columns are other than its own."""
    return x.form.padding > 0 or x.columns is not None


def bits(array: Tensor) -> Tensor:
    """As integers, which torch can copy, compare and send on every device."""
    return array.view(_INTEGERS[array.itemsize])


def handles(*operators: Any) -> Callable[[Handler], Handler]:
    """Makes a function the handler of these operators, where their first input is quantized."""

    def register(handler: Handler) -> Handler:
        def guarded(x: Any, *args: Any, **kwargs: Any) -> Any:
            return handler(x, *args, **kwargs) if type(x) is QuantizedTensor else NotImplemented

        OPERATORS.update(dict.fromkeys(operators, guarded))
        return handler

    return register


# As an operand of blasplan's own functions, which know no order of columns.


@bp.unwrap_op.register
def _unwrap(x: QuantizedTensor) -> tuple[str, Any]:
    if not x.form.is_transposed or is_rearranged(x):
        return "N", x
    return "T", x.mT


@bp.stored.register
def _stored(x: QuantizedTensor | View) -> bp.Plain | bp.Packed:
    if not isinstance(x, QuantizedTensor) or x.form.is_transposed or is_rearranged(x):
        return bp.Plain(x.dequantize())
    return bp.Packed(x.values, x.scales, x.scheme, x.form.dtype, x.global_scale, x.zero_points)
