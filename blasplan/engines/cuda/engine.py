"""One GPU: its context, its cuBLASLt handle, its kernels and its scratch."""

import operator
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

from ...core.errors import CudaError, Refusal, UnsupportedError
from ...core.version import VERSION
from ...core.views import Slot
from ...kernels.common.kernel import Kernel
from ...kernels.common.launch import Launch
from ...problem.roles import SLOTS
from ...runtime import _launch
from ...runtime._driver import FUNCTION_NAMES, ContextScope, Driver
from ...runtime._program import CudaProgram, Launcher, Program, Provisional
from ...runtime._replay import Recorder
from ...steps.cublaslt import Gemm
from ...steps.machine import Machine, gpu
from ...steps.schedule import Schedule
from ...steps.step import Loop, Step, walk
from ..interface import Bench, Make, Progress
from .bench import open_bench
from .compiler import marker_for
from .contexts import is_in_green_context, stays_in_current
from .driver import address_of, call, cu, fail, initialise, private_stream
from .loader import Loader
from .lt import library
from .lt.descriptors import launchable
from .lt.vetting import Vetter
from .scratch import PooledScratch, SharedScratch
from .threads import may_capture

Slots = dict[Slot, int]
_NAMED_SLOTS: Slots = {name: number for number, name in enumerate(SLOTS)}


def _launches(steps: Iterable[Step]) -> Iterator[Launch]:
    return (step.launch() for *_, step in walk(steps) if isinstance(step, Kernel))


class CudaEngine:
    def __init__(self, ordinal: int) -> None:
        initialise()
        if ordinal >= (count := call(cu.cuDeviceGetCount)):
            raise CudaError(f"there is no cuda:{ordinal}; this process sees {count} GPUs")
        self.library_version = library.usable_version()
        self._device = call(cu.cuDeviceGet, ordinal)
        self.name: str = call(cu.cuDeviceGetName, 128, self._device).partition(b"\0")[0].decode()
        self.machine = self._measure()
        context = int(call(cu.cuDevicePrimaryCtxRetain, self._device))
        self.driver = Driver({name: address_of(name) for name in FUNCTION_NAMES}, context, fail)
        with self.planning():
            self.driver.handle = library.new_handle(ordinal)
            has_pools = self._attribute("MEMORY_POOLS_SUPPORTED")
            self.scratch = (
                PooledScratch(self.driver, ordinal) if has_pools else SharedScratch(self.driver)
            )
            self.recorder = Recorder(
                self.driver, private_stream(), may_capture, is_in_green_context
            )
        self._stays = partial(stays_in_current, int(self._device), context)
        self.launcher = Launcher(self.driver, self.recorder, self.scratch, self._stays)
        self._vetter = vetter = Vetter(self.driver, self.machine, self.library_version)
        self.vet, self.adapt, self.revive = vetter.vet, vetter.adapt, vetter.revive
        self._kernels = Loader(self.machine, self.planning)

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cu.cuDeviceGetAttribute, attribute, self._device))

    def _measure(self) -> Machine:
        get = self._attribute
        return gpu(
            self.name,
            (get("COMPUTE_CAPABILITY_MAJOR"), get("COMPUTE_CAPABILITY_MINOR")),
            get("MULTIPROCESSOR_COUNT"),
            get("CLOCK_RATE"),
            2 * get("MEMORY_CLOCK_RATE") / 1e3 * get("GLOBAL_MEMORY_BUS_WIDTH") / 8,
            get("SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO"),
        )

    def planning(self) -> AbstractContextManager[None]:
        return ContextScope(self.driver)

    def launching(self) -> AbstractContextManager[None]:
        """The context in which a caller's streams mean what they do to the caller."""
        return nullcontext() if self._stays() else self.planning()

    def load(self, schedule: Schedule, make: Make = operator.call) -> Program:
        slots = _NAMED_SLOTS | {buffer: len(SLOTS) + i for i, buffer in enumerate(schedule.offsets)}
        if len(slots) > _launch.SLOT_LIMIT:
            raise UnsupportedError(Refusal.LIMIT, "it needs too many buffers; raise max_workspace")

        def program(launches: Iterator[Launch]) -> Program:
            steps = [self._load(step, launches, slots, make) for step in schedule.steps]
            whole = steps[0] if len(steps) == 1 else make(_launch.Repeat, steps)
            offsets = tuple(schedule.offsets.values())
            return make(CudaProgram, self.launcher, whole, schedule.scratch_size, offsets)

        kernels, general = self._kernels, list(_launches(schedule.steps))
        best = [kernels.best(x) for x in general]
        kernels.load(kernels.missing([x for x, y in zip(best, general, strict=True) if x is y]))
        if not (awaited := kernels.missing(best)):
            return program(iter(best))
        has_arrived = partial(kernels.has_arrived, awaited, kernels.missing(general))
        return make(Provisional, program(iter(best)), program(iter(general)), has_arrived)

    def precompile(self, name: str, steps: Iterable[Step], progress: Progress) -> None:
        done = marker_for(f"{VERSION} {self.machine} {self.library_version} {name}")
        if not os.path.exists(done):
            self._kernels.precompile(_launches(steps), progress)
            with suppress(OSError):
                done.touch()

    def _load(
        self, step: Step, launches: Iterator[Launch], slots: Slots, make: Make
    ) -> _launch.Launchable:
        """`launches` gives that of each kernel in turn."""
        if isinstance(step, Kernel):
            return self._kernels.launchable(next(launches), slots, make)
        if isinstance(step, Loop):
            body = [self._load(x, launches, slots, make) for x in step.body]
            advances = [(slots[slot], n) for slot, n in step.advances.items() if n]
            return make(_launch.Repeat, body, step.repeats, advances)
        assert isinstance(step, Gemm)
        self._vetter.warn_of(step)
        return launchable(step, self.driver, slots, make)

    def bench(self, stream: int) -> AbstractContextManager[Bench]:
        if call(cu.cuStreamIsCapturing, stream):
            raise UnsupportedError(
                Refusal.DEVICE, "tune cannot run during a capture; call it before"
            )
        return open_bench(self._attribute("L2_CACHE_SIZE"))

    def release(self) -> None:
        self.recorder.forget()
        self.scratch.release()
