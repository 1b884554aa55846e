"""Which CUDA context a launch belongs in.

Kernels, handles and scratch are made in the device's primary context. But stream 0 means another
stream in each context, so a launch has to stay in the caller's, or it would be out of order.
"""

from ...core.errors import Refusal, UnsupportedError
from .driver import call, cu


def is_in_green_context(stream: int) -> bool:
    """Whether a stream has only part of the GPU. For stream 0 the current context decides."""
    try:
        return bool(int(call(cu.cuStreamGetGreenCtx, stream)))
    except RuntimeError:  # the driver is older than green contexts
        return False


def stays_in_current(device: int, primary: int) -> bool:
    """Whether to launch in the current context, and not to make `primary` current."""
    current = int(call(cu.cuCtxGetCurrent))
    if current == primary:
        return True
    if not current or int(call(cu.cuCtxGetDevice)) != device:
        return False
    if is_in_green_context(0):  # which shares the primary context's kernels and memory
        return True
    raise UnsupportedError(
        Refusal.DEVICE,
        f"the current CUDA context is a private one, as cuCtxCreate makes, but blasplan runs in "
        f"the primary context of cuda:{device} or a green one; use the primary context "
        "(in PyCUDA, import pycuda.autoprimaryctx)",
    )
