"""Keeping only the algorithms that are known to be right, wherever they come from."""

from collections.abc import Iterator

from ....core.errors import Refusal, UnsupportedError
from ....core.limits import ALIGNMENT, LIBRARY_WORKSPACE
from ....runtime._driver import Driver
from ....runtime._matmul import Descriptors
from ....steps.cublaslt import Algorithm, Gemm, VettedAlgorithm
from ....steps.machine import Machine
from ... import rules
from ..driver import lt
from . import defects, questions
from .algorithms import capability, fields_of, opaque_of
from .defects import Defect, Response
from .descriptors import descriptors_of
from .heuristics import Heuristics, Offer
from .library import dotted, require_features


class Vetter:
    """Belongs to one device, which must be current."""

    def __init__(self, driver: Driver, machine: Machine, version: int) -> None:
        self._driver, self._machine, self.version = driver, machine, version
        known = {r: defects.affecting(version, machine.capability, r) for r in Response}
        self._excluding = known[Response.EXCLUDE] + known[Response.UNFUSE]
        self._warning = known[Response.WARN]
        self._heuristics = Heuristics(driver, machine, known[Response.SPARE_CAPTURE])

    def vet(self, g: Gemm, room: int) -> Iterator[VettedAlgorithm]:
        """The heuristic's safe offers, best first."""
        self._check_call(g)
        descriptors = descriptors_of(g, self._driver)
        struck: list[Defect] = []
        found = False
        may_unfuse = g.may_unfuse and room >= LIBRARY_WORKSPACE  # a pass may need scratch
        for offers in self._rounds(g, descriptors, room, struck):
            for opaque, workspace in offers:
                offered = VettedAlgorithm(fields_of(opaque), workspace, opaque)
                kernel, defect = self._mended(g, offered)
                if defect:
                    struck.append(defect)
                    if defect.response is Response.UNFUSE and may_unfuse and not found:
                        raise self._refusal(defect)
                elif (
                    workspace <= room
                    and (welcome := descriptors.workspace_for(kernel.opaque)) is not None
                    and _may_add(g, kernel.opaque)
                ):
                    found = True
                    yield kernel._replace(welcome=welcome, is_trusted=True)
            if found:
                return
        raise self._refusal(struck[0] if struck else None)

    def _rounds(
        self, g: Gemm, descriptors: Descriptors, room: int, struck: list[Defect]
    ) -> Iterator[Iterator[Offer]]:
        ask = self._heuristics.offers
        for asked in questions.rounds(g, room, self._machine):
            yield (offer for question in asked for offer in ask(g, descriptors, question))
        for decoy in {defect.decoy for defect in struck if defect.decoy}:
            other = decoy(g)
            yield iter(ask(other, descriptors_of(other, self._driver), questions.Question(room)))

    def adapt(self, g: Gemm, kernel: VettedAlgorithm) -> VettedAlgorithm:
        """A kernel that was chosen for other extents, mended if it is wrong for these."""
        self._check_call(g)
        kernel, defect = self._mended(g, kernel)
        if defect:
            raise self._refusal(defect)
        assert kernel.algorithm is not None
        uses_workspace = kernel.welcome or kernel.algorithm.split_k > 1
        if uses_workspace and not questions.only_counts_tiles(kernel.algorithm):
            return kernel._replace(is_trusted=False)  # a shorter K may be cut into more parts
        return kernel

    def revive(
        self, g: Gemm, algorithm: Algorithm, workspace: int | None, room: int
    ) -> VettedAlgorithm:
        try:
            opaque = opaque_of(algorithm, g, self._driver.handle)
        except lt.cuBLASLtError:
            raise self._refusal(None) from None
        welcome = descriptors_of(g, self._driver).workspace_for(opaque)
        if welcome is None or not _may_add(g, opaque):
            raise self._refusal(None)
        needed = 0 if questions.only_counts_tiles(algorithm) else welcome
        if workspace is None:
            is_spared = welcome > room or questions.spares_counter(g, self._machine)
            workspace = needed if is_spared else welcome
        workspace = max(workspace, needed)
        if workspace > room:
            raise self._refusal(None)
        for role in "ABCD":  # cuBLASLt's own check sees no addresses
            least = capability(opaque, f"MIN_ALIGNMENT_{role}_BYTES")
            if min(least, ALIGNMENT) > g.matrices.get(role, g.matrices["D"]).align:
                raise self._refusal(None)
        return self.adapt(g, VettedAlgorithm(algorithm, workspace, opaque, welcome))

    def warn_of(self, g: Gemm) -> None:
        """Say once what may go wrong with a call that is going to run all the same."""
        for defect in self._warning:
            if g.kernel and g.kernel.algorithm and defect.strikes(g, g.kernel.algorithm):
                defects.warn_once(defect)

    def _check_call(self, g: Gemm) -> None:
        require_features(g, self.version)
        if g.matrices["A"].dtype.bits <= 8:  # some of these are only refused at the launch
            rules.check(g)

    def _mended(self, g: Gemm, kernel: VettedAlgorithm) -> tuple[VettedAlgorithm, Defect | None]:
        """With the defect that still strikes it, if any."""
        while (defect := self._defect(g, kernel)) and defect.mend and kernel.algorithm:
            algorithm = defect.mend(kernel.algorithm)
            try:
                opaque = opaque_of(algorithm, g, self._driver.handle)
            except lt.cuBLASLtError:
                break
            kernel = kernel._replace(algorithm=algorithm, opaque=opaque, is_trusted=False)
        return kernel, defect

    def _defect(self, g: Gemm, kernel: VettedAlgorithm) -> Defect | None:
        assert kernel.algorithm is not None
        return next((d for d in self._excluding if d.strikes(g, kernel.algorithm)), None)

    def _refusal(self, defect: Defect | None) -> UnsupportedError:
        why = f": {defect}" if defect else ""
        return UnsupportedError(
            Refusal.NO_ALGORITHM, f"cuBLASLt {dotted(self.version)} has no algorithm for it{why}"
        )


def _may_add(g: Gemm, opaque: bytes) -> bool:
    return "C" not in g.matrices or bool(capability(opaque, "OUT_OF_PLACE_RESULT_SUPPORT"))
