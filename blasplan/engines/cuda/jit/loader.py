"""Our kernels on one GPU, as compiled steps."""

import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

from ....core.views import Slot
from ....runtime._launch import Kernel
from ...interface import Make
from ..driver import call, cu
from .compiler import binary_of
from .source import Launch, Quicker, Source
from .tensor_maps import encoded

_MAX_DYNAMIC_SHARED = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


def load_function(binary: bytes, name: str, shared_bytes: int) -> int:
    """A kernel is never unloaded, because a caller's graph may hold it."""
    function = call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, binary), name.encode())
    if shared_bytes:  # above 48 KiB it has to be asked for
        call(cu.cuFuncSetAttribute, function, _MAX_DYNAMIC_SHARED, shared_bytes)
    return int(function)


class Loader:
    """Belongs to one device, which must be current."""

    def __init__(
        self, capability: tuple[int, int], context: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._capability, self._context = capability, context
        self._functions: dict[Source, int] = {}
        self._loading = threading.Lock()
        self._kin: set[Hashable] = set()

    def launchable(self, launch: Launch, slots: dict[Slot, int], make: Make) -> Kernel:
        if launch.quicker and self._is_worth_compiling(launch.quicker):
            launch = launch.quicker.launch
        source = launch.source
        if source not in self._functions:
            binary, name = binary_of(source, self._capability), f"blasplan_{source.kernel}"
            with self._loading:
                if source not in self._functions:
                    self._functions[source] = load_function(binary, name, launch.shared_bytes)
        addresses = [(slots[slot], offset) for slot, offset in launch.addresses]
        structs = [
            (x if isinstance(x, bytes) else make(self._encoded, *x), at and (slots[at[0]], at[1]))
            for x, at in launch.structs
        ]
        starts_early = self._capability >= (9, 0)  # see wait_for_turn in access.cuh
        return make(
            Kernel,
            self._functions[source],
            launch.grid,
            launch.block,
            addresses,
            launch.words,
            starts_early,
            launch.shared_bytes,
            launch.cluster,
            structs,
        )

    def _encoded(self, *fields: Any) -> bytes:
        """A new length is bound outside planning, perhaps on a thread that has no context."""
        with self._context():
            return encoded(*fields)

    def _is_worth_compiling(self, quicker: Quicker) -> bool:
        if quicker.launch.source in self._functions:
            return True
        for relation in quicker.kin():
            if relation in self._kin:
                return False
            self._kin.add(relation)
        return True
