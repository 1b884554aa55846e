"""Checking a quantized operand's arrays against its scheme, and viewing them."""

import dataclasses
import functools
from collections.abc import Mapping

from ..core.dtypes import BF16, BY_NAME, E8M0, F16, F32, I8, I32, U8, U32, DType
from ..core.errors import Refusal, UnsupportedError
from ..core.views import Layout, Shape, Slot, View, Views, with_entry
from ..operands.schemes import QuantScheme
from .problem import Operand

# Checkpoints keep these types in the integers that every library has.
_STAND_INS = {E8M0: U8, U32: I32}
_FLOATS = F32, F16, BF16  # a scheme that names one of these takes scales of any of them
_ZERO_POINT_TYPES = *_FLOATS, I8, U8, I32


def _has_type(layout: Layout, name: str) -> bool:
    return layout.dtype in (BY_NAME[name], _STAND_INS.get(BY_NAME[name]))


def _fits_grid(shape: Shape, grid: Shape) -> bool:
    """Scales may leave off trailing axes of length 1; a single scale may have any rank."""
    ones = grid[len(shape) :] if shape == grid[: len(shape)] else (*shape, *grid)
    return all(extent == 1 for extent in ones)


@functools.lru_cache(maxsize=256)
def with_scales(scheme: QuantScheme, given: DType) -> QuantScheme:
    """The scheme with the type of a checkpoint's own scales, where it can take that."""
    is_taken = given in _FLOATS and BY_NAME.get(scheme.scale) in _FLOATS
    return dataclasses.replace(scheme, scale=given.name) if is_taken else scheme


def scales_needed(scheme: QuantScheme, shape: Shape) -> str:
    overall = f" and a {scheme.global_scale} global_scale of shape ()" * bool(scheme.global_scale)
    return (
        f"{scheme} needs {scheme.scales_dtype} scales of shape {scheme.scales_shape(shape)}"
        f"{overall} for an array of {shape}"
    )


def check_packed(
    name: str, scheme: QuantScheme, dtype: DType, arrays: Mapping[str, Layout], label: str = ""
) -> Operand:
    """The operand that the arrays in the slots of `name` stand for. Errors call it `label`."""
    values, scales, overall = arrays[name], arrays[f"{name}_scales"], arrays.get(f"{name}_global")
    zeros, is_written = arrays.get(f"{name}_zeros"), name == "out"
    name = label or name
    if is_written:
        scheme.require_writable()
    scheme.require_support()
    if dtype.kind != "float" or dtype.bits < 16:
        raise TypeError(f"{name} stands for {dtype}; its dtype must be a float of 16 bits or more")
    scheme = with_scales(scheme, scales.dtype)
    if not _has_type(values, scheme.values_dtype):
        raise TypeError(
            f"the values of {name} are {values.dtype}, but {scheme} needs {scheme.values_dtype}; "
            "view them as that type"
        )
    shape = scheme.logical_shape(values.shape, scales.shape)
    scheme.values_shape(shape)
    grid = scheme.scales_shape(shape)
    needed = functools.partial(scales_needed, scheme, shape)
    if not _has_type(scales, scheme.scales_dtype):
        raise TypeError(f"the scales of {name} are {scales.dtype}, but {needed()}")
    if not _fits_grid(scales.shape, grid):
        raise ValueError(f"the scales of {name} have shape {scales.shape}, but {needed()}")
    if scheme.global_scale is None and overall is not None:
        raise ValueError(f"{name} has a global_scale, but {scheme} has only one level of scales")
    if scheme.global_scale and not (overall and overall.dtype is F32 and set(overall.shape) <= {1}):
        raise ValueError(f"the global_scale of {name} is missing or malformed; {needed()}")
    if zeros:
        _check_zero_points(name, scheme, shape, zeros, is_written)
    if scheme.format.store.unit > 1 or scheme.packing > 1 or len(values.shape) > len(shape):
        _check_contiguous(f"packed values of {name}", values)
    if scheme.format.record:
        _check_contiguous(f"scales of {name}", scales)
    return Operand(shape, dtype, "N", scheme)


def _check_contiguous(label: str, layout: Layout) -> None:
    if layout.strides[-1] != 1 and layout.shape[-1] > 1 and 0 not in layout.shape:
        raise UnsupportedError(
            Refusal.LAYOUT,
            f"the {label} have stride {layout.strides[-1]} along their last axis, "
            "which must be 1; make them contiguous",
        )


def _check_zero_points(
    name: str, scheme: QuantScheme, shape: Shape, zeros: Layout, is_written: bool
) -> None:
    if is_written:
        raise UnsupportedError(
            Refusal.SCHEME, f"{name} has zero_points, which blasplan never writes; leave them out"
        )
    if scheme.format.record:
        raise ValueError(f"{name} has zero_points, but the scales of {scheme} take their place")
    if zeros.dtype not in _ZERO_POINT_TYPES:
        raise TypeError(
            f"the zero_points of {name} are {zeros.dtype}, but must be one of {_ZERO_POINT_TYPES}"
        )
    if not _fits_grid(zeros.shape, grid := scheme.zero_points_shape(shape)):
        raise ValueError(
            f"the zero_points of {name} have shape {zeros.shape}, "
            f"but need one for each block: {grid}"
        )


def _values_view(scheme: QuantScheme, shape: Shape, slot: Slot, values: Layout) -> View:
    """In values if a byte holds one or two of them, and else in bytes."""
    rank, unit, dtype = len(shape), scheme.format.store.unit, scheme.value_type
    dtype, packing = (dtype, scheme.packing) if dtype.bits in (4, 8) else (U8, 1)
    strides = tuple(stride * packing for stride in values.strides[:rank])
    blocks = None
    if len(values.shape) > rank:
        blocks = with_entry((1,) * rank, -1, scheme.block_dims(shape)[-1])
    elif unit > 2:
        strides = with_entry(strides, -1, unit * scheme.value_type.bits // dtype.bits)
        blocks = with_entry((1,) * rank, -1, unit)
    elif packing > 1:
        strides = with_entry(strides, -1, 1)
    return View(slot, dtype, strides, 0, values.align, False, values.neg, blocks)


def _grid_view(dims: Shape, dtype: DType, slot: Slot, layout: Layout) -> View:
    """Of an array with one entry, or one record, for each block."""
    strides = (layout.strides + (0,) * len(dims))[: len(dims)]
    blocks = tuple(size if stride else 1 for size, stride in zip(dims, strides, strict=True))
    return View(slot, dtype, strides, 0, layout.align, False, layout.neg, blocks)


def packed_views(name: str, operand: Operand, arrays: Mapping[str, tuple[Slot, Layout]]) -> Views:
    """Views over the operand's own axes: `name`, and it with "_blocks", "_zeros", "_global"."""
    scheme, shape = operand.scheme, operand.shape
    assert scheme is not None
    dims = scheme.block_dims(shape)
    views = {
        name: _values_view(scheme, shape, *arrays[name]),
        f"{name}_blocks": _grid_view(dims, BY_NAME[scheme.scales_dtype], *arrays[f"{name}_scales"]),
    }
    if zeros := arrays.get(f"{name}_zeros"):
        views[f"{name}_zeros"] = _grid_view(dims, zeros[1].dtype, *zeros)
    if scheme.global_scale:
        slot, overall = arrays[f"{name}_global"]
        strides = (0,) * len(shape)
        views[f"{name}_global"] = View(slot, F32, strides, 0, overall.align, False, overall.neg)
    return views
