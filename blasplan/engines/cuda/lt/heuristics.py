"""Asking cuBLASLt's heuristic for algorithms, and remembering its answers."""

import ctypes
import functools
import weakref
from typing import Any, NamedTuple

from ....core.errors import CudaError
from ....runtime._driver import Driver
from ....runtime._matmul import Descriptors
from ....runtime._table import Table
from ....steps.cublaslt import Gemm
from ....steps.machine import Machine
from ..driver import cu, lt
from . import questions
from .algorithms import Opaque, fields_of
from .defects import Defect
from .questions import Question

_CANDIDATES = 8
_REMEMBERED = 4096
_LEGACY_STREAM = 1


class _Result(ctypes.Structure):
    _fields_ = (
        ("algorithm", Opaque),
        ("workspace", ctypes.c_size_t),
        ("state", ctypes.c_int),
        ("waves", ctypes.c_float),
        ("reserved", ctypes.c_int * 4),
    )


class Offer(NamedTuple):
    opaque: bytes
    workspace: int


class _Preference:
    """Nothing changes it once it is made, so threads may share it."""

    def __init__(self, room: int, reduction: int, *alignments: int) -> None:
        self.handle, names = lt.matmul_preference_create(), lt.MatmulPreferenceAttribute
        weakref.finalize(self, lt.matmul_preference_destroy, self.handle).atexit = False
        self._set(names.MAX_WORKSPACE_BYTES, ctypes.c_uint64(room))
        self._set(names.REDUCTION_SCHEME_MASK, ctypes.c_uint32(reduction))
        for i, align in enumerate(alignments):  # it sees no addresses, so it would assume 256
            self._set(names.MIN_ALIGNMENT_A_BYTES + i, ctypes.c_uint32(align))

    def _set(self, attribute: int, value: Any) -> None:
        address, size = ctypes.addressof(value), ctypes.sizeof(value)
        lt.matmul_preference_set_attribute(self.handle, attribute, address, size)


class Heuristics:
    """Belongs to one device, which must be current. `hazards` are the defects of asking."""

    def __init__(self, driver: Driver, machine: Machine, hazards: list[Defect]) -> None:
        self._driver, self._machine, self._hazards = driver, machine, hazards
        # A query takes up to a fifth of the time to plan.
        self._answers: Table[list[Offer]] = Table(_REMEMBERED)
        self._preference = functools.lru_cache(maxsize=256)(_Preference)

    def offers(self, g: Gemm, descriptors: Descriptors, question: Question) -> list[Offer]:
        key = questions.subject(g), question
        if (entry := self._answers.get(key)) is None:
            answer = self._query(g, descriptors, question)
            if questions.wants_wide_tiles(g, self._machine):
                answer.sort(key=lambda offer: questions.has_narrow_tiles(fields_of(offer.opaque)))
            entry = self._answers.add(key, answer)
        return entry.value

    def _query(self, g: Gemm, descriptors: Descriptors, question: Question) -> list[Offer]:
        # Asking about the legacy stream fails, harmlessly, while a blocking stream is capturing.
        if self._hazards and cu.cuStreamIsCapturing(_LEGACY_STREAM)[0]:
            raise CudaError(f"with this cuBLASLt, {self._hazards[0]}")
        matrices, most = g.matrices, question.alignment
        alignments = [min(most, matrices.get(role, matrices["D"]).align) for role in "ABCD"]
        results, count = (_Result * _CANDIDATES)(), ctypes.c_int()
        try:
            preference = self._preference(question.room, question.reduction, *alignments)
            lt.matmul_algo_get_heuristic(
                self._driver.handle,
                *descriptors.handles,
                preference.handle,
                _CANDIDATES,
                ctypes.addressof(results),
                ctypes.addressof(count),
            )
        except lt.cuBLASLtError as error:
            if error.status not in (7, 15):  # INVALID_VALUE and NOT_SUPPORTED are refusals
                raise CudaError(f"cuBLASLt's heuristic failed: {error}") from error
        sound = [result for result in results[: count.value] if result.state == 0]
        return [Offer(bytes(result.algorithm), result.workspace) for result in sound]
