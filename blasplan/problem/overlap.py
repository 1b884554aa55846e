"""Whether strided arrays share memory, decided exactly from their layouts."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from ..core.views import Layout
from .problem import Reading
from .roles import written_slots

_EFFORT = 100_000  # the question is NP-hard in general; past this we assume an overlap
_ORIGIN = 1 << 60


def _phantom(layout: Layout, address: int) -> np.ndarray[Any, Any]:
    """An array with this layout over memory that is never read."""
    size = layout.dtype.nbytes(1)
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{size}",
        "shape": layout.shape,
        "strides": tuple(stride * size for stride in layout.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share(x: np.ndarray[Any, Any], y: np.ndarray[Any, Any]) -> bool:
    return np.may_share_memory(x, y, max_work=_EFFORT)  # type: ignore[arg-type]


def overlap(x: Layout, y: Layout, distance: int) -> bool:
    """Whether `x` shares memory with a `y` that starts `distance` bytes later."""
    return _share(_phantom(x, _ORIGIN), _phantom(y, _ORIGIN + distance))


def _overlaps_itself(layout: Layout) -> bool:
    if 0 in layout.shape:
        return False
    reach = 1
    for stride, extent in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if extent > 1 and stride < reach:
            break
        reach += (extent - 1) * stride
    else:
        return False
    # Two indices that collide first differ on some axis, and can be shifted so that one is 0.
    x = _phantom(layout, _ORIGIN)
    for _ in layout.shape:
        if _share(x[:1], x[1:]):
            return True
        x = x[0, ...]
    return False


def overlapped_inputs(reading: Reading) -> tuple[str, ...]:
    """Check the outputs, and name the inputs that they would overwrite."""
    arrays = reading.arrays
    written = written_slots(reading.options)
    for name in written.intersection(arrays):
        if name in reading.readonly:
            raise ValueError(f"{name} is read-only; pass an array that can be written")
        if _overlaps_itself(arrays[name]):
            raise ValueError(
                f"{name} overlaps itself (shape {arrays[name].shape}, strides "
                f"{arrays[name].strides}); give each element its own memory"
            )
    overlapped = set()
    for name, other, distance in reading.neighbours:
        in_place = (name, other, distance) == ("out", "c", 0) and arrays[name] == arrays[other]
        if name not in written or in_place or not overlap(arrays[name], arrays[other], distance):
            continue
        if other in written:
            raise ValueError(f"{name} and {other} are both written, and share memory; part them")
        overlapped.add(other)
    return tuple(sorted(overlapped))
