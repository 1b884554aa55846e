"""What it takes to share another library's array: its GPU, and an order between two streams."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from .driver import call, cu, initialise

_NO_TIMING = 2


class Sharing:
    def __init__(self, context_of: Callable[[int], AbstractContextManager[None]]) -> None:
        initialise()
        self._context_of = context_of

    def owner(self, pointer: int) -> int | None:
        ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, device = cu.cuPointerGetAttribute(ordinal, pointer)
        return None if status else int(device)

    def order(self, device: int, first: int, then: int) -> None:
        with self._context_of(device):
            event = call(cu.cuEventCreate, _NO_TIMING)
            try:
                call(cu.cuEventRecord, event, first)
                call(cu.cuStreamWaitEvent, then, event, 0)
            finally:
                cu.cuEventDestroy(event)
