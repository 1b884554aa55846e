"""What cuBLASLt's heuristic is asked, which takes its bindings but no GPU."""

import pytest

from blasplan.core.dtypes import BF16, F32
from blasplan.steps.cublaslt import Gemm, Matrix
from blasplan.steps.machine import Machine

pytest.importorskip("nvmath.bindings", reason="needs the extra [cu13] or [cu12]")
from blasplan.engines.cuda.lt import questions

H100, ROOM = Machine(True), 1 << 20


def gemm(batch, m, n, k, *, tabled=False):
    extents = {"A": (k, m), "B": (k, n), "D": (m, n)}
    matrices = {role: Matrix(role, 0, BF16, x, x * y, 16) for role, (x, y) in extents.items()}
    return Gemm(
        m, n, k, batch, "T", "N", matrices, "f32", F32, True, "DEFAULT", None, False, tabled
    )


@pytest.mark.parametrize(
    "g, room",
    [
        pytest.param(gemm(16, 256, 256, 512), 0, id="short"),
        pytest.param(gemm(16, 4096, 4096, 128), ROOM, id="long"),
        pytest.param(gemm(16, 256, 256, 515), ROOM, id="unaligned"),
        pytest.param(gemm(1, 256, 256, 512), ROOM, id="one matrix"),
    ],
)
def test_only_a_short_aligned_batch_goes_without_workspace(g, room):
    (first,) = next(questions.rounds(g, ROOM, H100))
    assert first.room == room


def test_only_a_product_that_the_host_cannot_keep_up_with_gets_the_older_kernels():
    def alignments(*sizes):
        return [question.alignment for question in next(questions.rounds(gemm(*sizes), ROOM, H100))]

    assert alignments(4, 96, 80, 72) == [8, 16]
    assert alignments(4, 96, 80, 2048) == alignments(400, 96, 80, 72) == [16]


def test_many_light_tiles_behind_a_table_should_be_wide():
    assert questions.wants_wide_tiles(gemm(2000, 256, 1, 64, tabled=True), H100)
    assert not questions.wants_wide_tiles(gemm(2000, 256, 1, 64), H100)
    assert not questions.wants_wide_tiles(gemm(20, 256, 1, 64, tabled=True), H100)
    assert not questions.wants_wide_tiles(gemm(2000, 256, 1, 2048, tabled=True), H100)
