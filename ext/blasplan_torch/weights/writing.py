"""Writing to a quantized tensor. Its arrays change in place, or after an error not at all."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

import blasplan as bp

from ..tensors.dtypes import FLOATS
from ..tensors.lazy import plain
from ..tensors.quantized import QuantizedTensor, bits, handles
from .copies import to_stored_order
from .encoding import Arrays, either, encoded, is_by_rows

aten = torch.ops.aten


def _storage(x: QuantizedTensor) -> str:
    """Tensors of one shape have like arrays if this is the same."""
    facts = {
        f"zero points of {getattr(x.zero_points, 'dtype', None)}": x.zero_points is not None,
        "reordered columns": x.columns is not None,
        f"{x.form.padding} columns of padding": x.form.padding,
        "transposed": x.is_transposed,
    }
    return ", ".join([str(x.scheme), *[fact for fact, holds in facts.items() if holds]])


def check_source(x: QuantizedTensor, source: QuantizedTensor) -> None:
    """Nothing is rounded twice unasked."""
    if _storage(source) != _storage(x):
        raise ValueError(
            f"the source is in {_storage(source)}, but this weight holds {_storage(x)}; "
            "to round it again, copy its dequantize()"
        )


def _fill(x: QuantizedTensor, arrays: Arrays, non_blocking: bool = False) -> None:
    own = {name: bits(array) for name, array in x.arrays.items()}
    for name in {*x.form.shared} & {*arrays}:
        if not torch.equal(own[name], bits(arrays[name]).to(x.device)):
            raise ValueError(
                f"this part of a weight in {x.scheme} shares its {name} with the other parts; "
                "write to the whole weight, as in weight[index] = ..."
            )
    for name, array in arrays.items():
        own[name].copy_(bits(array), non_blocking)
    torch.autograd.graph.increment_version(x.codes)  # for a backward pass that has saved them


def _quantized(x: QuantizedTensor, upright: Tensor, old: Arrays) -> Arrays:
    if x.columns is not None and not x.columns.sort().values.diff().all():
        raise ValueError("this weight joins rows of several act-orders; dequantize() it to write")
    numbers = to_stored_order(upright, x.form.padding, x.columns)
    try:
        x.scheme.require_writable()
    except bp.UnsupportedError:
        return encoded(numbers, x.scheme, old)
    if "zero_points" in old:
        return encoded(numbers, x.scheme, old)
    made = bp.quantize(numbers, x.scheme)
    return {name: getattr(made, name) for name in old}


@handles(aten.copy_.default)
def _copy(x: QuantizedTensor, source: Tensor, non_blocking: bool = False) -> Any:
    """Rows whose numbers stay the same are not rounded again."""
    if x.is_meta:
        return x
    if type(source) is QuantizedTensor and source.shape == x.shape:
        check_source(x, source)
        _fill(x, source.arrays, non_blocking)
        return x
    source = plain(source).detach()
    new = source.to(x.device, source.dtype if source.dtype in FLOATS else x.dtype).expand(x.shape)
    is_same = (new.to(x.dtype) == x.dequantize()).all(-1 - x.is_transposed)
    if not is_same.all():
        if x.form.has_common_scales:
            raise ValueError(
                f"this shard of a weight in {x.scheme} shares a scale with the other ranks; write "
                "to the weight before it is sharded"
            )
        old = {name: array for name, array in x.arrays.items() if name != "columns"}
        arrays = _quantized(x, new.mT if x.is_transposed else new, old)
        _fill(x, either(is_same, old, arrays) if is_by_rows(x.scheme) else arrays)
    return x


def _update(operator: Any, x: QuantizedTensor, other: Any, **options: Any) -> Any:
    """As in merging an adapter, whose changes may be far smaller than the steps between levels."""
    if x.is_meta:
        return x
    old = x.dequantize()
    new = operator(old.clone(), plain(other), **options)
    wanted, made = (y.sub_(old).float().flatten() for y in (new.clone(), x.copy_(new).dequantize()))
    if wanted.dot(made) < wanted.dot(wanted) / 2:
        warnings.warn(
            f"most of a change to a weight was lost in rounding it to {x.scheme}; to keep all of "
            "an adapter, leave it unmerged or dequantize the model first",
            stacklevel=1,
        )
    return x


for _operator in aten.add_.Tensor, aten.sub_.Tensor:
    handles(_operator)(functools.partial(_update, _operator))
