"""What the race against the specialists rests on: the same numbers for all, and honest tables."""

import pytest

import blasplan as bp

torch = pytest.importorskip("torch")

from benchmarks.specialists import dense, loss, operands, race, reductions, tables  # noqa: E402
from benchmarks.specialists.libraries import blasplan as ours  # noqa: E402


@pytest.mark.parametrize("kind", [operands.FP8, operands.INT4])
def test_blasplan_gets_the_numbers_that_results_are_checked_against(kind):
    torch.manual_seed(0)
    if kind == operands.FP8:
        values, scales = torch.randn(3, 256, 384).to(torch.float8_e4m3fn), torch.rand(3, 2, 3)
    else:
        values, scales = torch.randint(256, (3, 8, 192), dtype=torch.uint8), torch.rand(3, 8, 3)
    w = operands.Matrices(kind, values, (scales + 0.5).bfloat16().float())
    assert torch.equal(bp.dequantize(ours._operand(w).to(torch.float64)), w.exact())


def test_an_empty_cell_is_explained_and_one_of_ours_fails_the_part(capsys):
    row, names = dense.Row("Both FP8", 1, 2, 3), ["a", "b", "c", race.OURS]
    results = race.Results({row: {"a": 6.0, "b": 4.0, race.OURS: 2.0}}, {("c", "crashed"): [row]})
    text = tables.report("Row", names, results, {"the best": names[:3]})
    assert "| 6.00 | 4.00 |  | 2.00 | 2.00 |" in text
    assert "c misses 1 of its rows, first (Both FP8; 1, 2, 3): crashed" in text

    results = race.Results({row: {"a": 6.0}}, {(race.OURS, "wrong"): [row]})
    with pytest.raises(RuntimeError, match="no time"):
        tables.report("Row", names, results, {"the best": names[:3]})
    assert "| 6.00 |" in capsys.readouterr().out


@pytest.mark.parametrize("kind", [*reductions.FAMILIES, loss.TIME])
def test_a_reduced_result_passes_its_check_and_a_shifted_one_does_not(kind):
    row = loss.Row(kind, 200, 32, 300) if kind == loss.TIME else reductions.Row(kind, 200, 300, 32)
    for program, is_rounded in (row.fused, False), (row.plain, True):
        found = row.call(program)()
        *others, last = found if isinstance(found, tuple) else [found]
        row.check([*others, last], is_rounded)
        with pytest.raises(ArithmeticError):
            row.check([*others, last.roll(1, 0)], is_rounded)
