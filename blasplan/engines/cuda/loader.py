"""Our kernels on one GPU, in the form that launches."""

import ctypes
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, suppress
from typing import Any

from ...core.errors import CudaError
from ...core.limits import SCRATCH_ALIGNMENT
from ...core.views import Shape, Slot
from ...kernels.common.launch import Launch
from ...kernels.common.source import Source
from ...runtime._launch import Function, KernelLaunch
from ...steps.machine import Machine
from ..interface import Make, Progress
from .background import Background, compile_all
from .driver import call, cu

_MAX_DYNAMIC_SHARED = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_MAP_BYTES = 128

Kernels = dict[Source, int]  # with the bytes of dynamic shared memory that each needs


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
    """Belongs to one device. Kernels are loaded only on the thread that needs them."""

    def __init__(
        self, machine: Machine, context: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._machine, self._context = machine, context
        self._functions: dict[Source, Function] = {}
        self._loading = threading.Lock()
        self._specialized: set[Hashable] = set()
        self._background = Background(machine.capability)

    def _function(self, source: Source) -> Function:
        return self._functions.get(source) or self._functions.setdefault(source, Function())

    def best(self, launch: Launch) -> Launch:
        """Its specialization, if that is worth compiling."""
        if (specialized := launch.specialized) is None:
            return launch
        if specialized.launch.source not in self._functions:
            for key in specialized.keys():  # noqa: SIM118
                if key in self._specialized:
                    return launch
                self._specialized.add(key)
        return specialized.launch

    def missing(self, launches: Iterable[Launch]) -> Kernels:
        return self._unloaded({x.source: x.shared_bytes for x in launches})

    def _unloaded(self, kernels: Kernels) -> Kernels:
        return {x: size for x, size in kernels.items() if not self._function(x).handle}

    def load(self, kernels: Kernels) -> None:
        if len(kernels := self._unloaded(kernels)) > 1:
            with suppress(RuntimeError):  # there are no new threads while the interpreter exits
                self._side_by_side(kernels, kernels, iter)
        for source, shared_bytes in self._unloaded(kernels).items():
            self._load(source, self._background.wait(source), shared_bytes)

    def has_arrived(self, awaited: Kernels, stand_ins: Kernels, must_wait: bool) -> bool:
        """Whether the awaited kernels are loaded now. If not, their stand-ins are."""
        if must_wait:
            self.load(awaited)
        for source, shared_bytes in self._unloaded(awaited).items():
            if (binary := self._background.poll(source)) is None:
                self.load(stand_ins)
                return False
            self._load(source, binary, shared_bytes)
        return True

    def precompile(self, launches: Iterable[Launch], progress: Progress) -> None:
        kernels: Kernels = {}

        def distinct() -> Iterator[Source]:
            for launch in launches:
                if launch.source not in kernels and self.missing([launch]):
                    kernels[launch.source] = launch.shared_bytes
                    yield launch.source

        self._side_by_side(distinct(), kernels, progress)

    def _side_by_side(self, sources: Iterable[Source], sizes: Kernels, progress: Progress) -> None:
        """One that fails stays missing, for the call that needs it to report."""
        with closing(compile_all(sources, self._machine.capability, progress)) as jobs:
            for source, job in jobs:
                with suppress(CudaError):
                    self._load(source, job.result(), sizes[source])

    def _load(self, source: Source, binary: bytes, shared_bytes: int) -> None:
        function = self._function(source)
        with self._loading, self._context():
            if not function.handle:
                function.handle = load_function(binary, f"blasplan_{source.name}", shared_bytes)

    def launchable(self, launch: Launch, slots: dict[Slot, int], make: Make) -> KernelLaunch:
        """Its kernel must be loaded before it runs."""
        source = launch.source
        maps = [
            (make(self._encoded, *x[0]), (slots[x[1][0]], x[1][1]))
            if x
            else (bytes(_MAP_BYTES), None)
            for x in launch.tensor_maps
        ]
        return make(
            KernelLaunch,
            self._function(source),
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
