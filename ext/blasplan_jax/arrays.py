"""JAX's arrays and devices, in blasplan's terms."""

import functools
from typing import Any

import jax
import numpy as np

import blasplan as bp
from blasplan.frontend import ALIGNMENT, HOST, contiguous_strides, device_index
from blasplan.frontend.arguments import Shape


def _ordinal(device: Any) -> int:
    if device.platform == "cpu":
        return HOST
    if device.platform != "gpu":
        raise bp.UnsupportedError(
            bp.Refusal.DEVICE, f"an array is on {device}; put it on the CPU or an NVIDIA GPU"
        )
    return int(device.local_hardware_id)


def first_device(platform: str) -> int:
    """Where to plan a program for one of XLA's platforms."""
    return HOST if platform == "cpu" else _ordinal(jax.local_devices(backend=platform)[0])


@functools.lru_cache(maxsize=64)
def _device_of(sharding: Any) -> int:
    return min(map(_ordinal, sharding.addressable_devices))


def view(x: Any) -> bp.ArrayView:
    """XLA lays an array out as a call asks, and a traced one has no device yet."""
    device = None
    if not isinstance(x, jax.core.Tracer):
        device = _device_of(x.sharding)
    elif not all(isinstance(extent, int) for extent in x.shape):
        raise bp.UnsupportedError(
            bp.Refusal.SHAPE, f"an array has the symbolic shape {x.shape}; give it fixed extents"
        )
    name = "cpu" if device == HOST else device
    return bp.ArrayView(ALIGNMENT, x.shape, contiguous_strides(x.shape), x.dtype, name)


def as_jax(x: Any) -> Any:
    """A NumPy array becomes a constant, in the type that JAX's own functions would give it."""
    return jax.numpy.asarray(x) if isinstance(x, np.ndarray) else x


def move(x: Any, device: Any, non_blocking: bool) -> Any:
    if isinstance(device, str | int):
        ordinal = device_index(device)
        found = jax.local_devices(backend="cpu" if ordinal == HOST else "cuda")
        if not (found := [each for each in found if _ordinal(each) == ordinal]):
            raise ValueError(f"device is {device!r}, which is not one of JAX's")
        device = found[0]
    return jax.device_put(x, device)


def new_type(shape: Shape, dtype: str, inputs: Any) -> Any:
    """The abstract value of a result, given those of the call's inputs."""
    wanted = np.dtype(dtype)
    if jax.dtypes.canonicalize_dtype(wanted) != wanted:
        raise bp.UnsupportedError(
            bp.Refusal.DTYPE, f"JAX has no {dtype} for the result; switch jax_enable_x64 on"
        )
    first = inputs[0]  # XLA gathers the arrays of a call that it cannot partition
    whole = first.sharding.update(spec=jax.P())
    return first.update(shape=shape, dtype=wanted, weak_type=False, sharding=whole)
