"""Our kernels on one GPU, in the form that launches."""

import ctypes
import functools
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

from ...core.limits import SCRATCH_ALIGNMENT
from ...core.views import Shape, Slot
from ...kernels.common.launch import Launch, Specialization
from ...kernels.common.source import Source
from ...runtime._launch import KernelLaunch
from ...steps.machine import Machine
from ..interface import Make
from .compiler import binary_of
from .driver import call, cu

_MAX_DYNAMIC_SHARED = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_MAP_BYTES = 128


def load_function(binary: bytes, name: str, shared_bytes: int) -> int:
    """A kernel is never unloaded, because a caller's graph may hold it."""
    function = call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, binary), name.encode())
    if shared_bytes:  # above 48 KiB it has to be asked for
        call(cu.cuFuncSetAttribute, function, _MAX_DYNAMIC_SHARED, shared_bytes)
    return int(function)


@functools.lru_cache(maxsize=256)
def encoded(size: int, extents: Shape, strides: Shape, box: Shape, is_swizzled: bool) -> bytes:
    """The bytes of a `TensorMap`. What lies outside its extents is read as zeros."""
    swizzle, promotion = ("128B", "256B") if is_swizzled else ("NONE", "128B")
    found = call(
        cu.cuTensorMapEncodeTiled,
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}"),
        len(extents),
        SCRATCH_ALIGNMENT,  # each launch puts the array's address in its place
        *[list(map(cu.cuuint64_t, numbers)) for numbers in (extents, strides)],
        *[list(map(cu.cuuint32_t, numbers)) for numbers in (box, [1] * len(box))],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        getattr(cu.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{promotion}"),
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(found.getPtr(), _MAP_BYTES)


class Loader:
    """Belongs to one device, which must be current."""

    def __init__(
        self, machine: Machine, context: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._machine, self._context = machine, context
        self._functions: dict[Source, int] = {}
        self._loading = threading.Lock()
        self._specialized: set[Hashable] = set()

    def launchable(self, launch: Launch, slots: dict[Slot, int], make: Make) -> KernelLaunch:
        if launch.specialized and self._is_worth_compiling(launch.specialized):
            launch = launch.specialized.launch
        source = launch.source
        if source not in self._functions:
            binary, name = binary_of(source, self._machine.capability), f"blasplan_{source.name}"
            with self._loading:
                if source not in self._functions:
                    self._functions[source] = load_function(binary, name, launch.shared_bytes)
        maps = [
            (make(self._encoded, *x[0]), (slots[x[1][0]], x[1][1]))
            if x
            else (bytes(_MAP_BYTES), None)
            for x in launch.tensor_maps
        ]
        return make(
            KernelLaunch,
            self._functions[source],
            (launch.grid,),
            (source.threads,),
            [(slots[slot], offset) for slot, offset in launch.addresses],
            launch.words,
            self._machine.has("pdl"),
            launch.shared_bytes,
            (launch.cluster,) * (launch.cluster > 1),
            maps,
            launch.table and (slots[launch.table[0]], launch.table[1]),
            launch.numbers,
        )

    def _encoded(self, *fields: Any) -> bytes:
        """A new length is bound outside planning, perhaps on a thread that has no context."""
        with self._context():
            return encoded(*fields)

    def _is_worth_compiling(self, specialized: Specialization) -> bool:
        if specialized.launch.source in self._functions:
            return True
        for key in specialized.keys():  # noqa: SIM118
            if key in self._specialized:
                return False
            self._specialized.add(key)
        return True
