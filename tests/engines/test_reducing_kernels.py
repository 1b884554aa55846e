"""The kernels that reduce compile for each generation of GPU, and keep their state in registers."""

import pytest

from blasplan.steps.step import walk

from ..backends import NumPy
from ..quantized_problems import planning_for
from ..reduction_problems import BOTH, FUSED, Reducing
from .test_tiled_kernels import GENERATIONS, faults_of


def assert_no_spills(plan, capability):
    steps = [x for *_, x in walk(plan._compiled.schedule.steps) if hasattr(x, "launch")]
    for source in {step.launch().source for step in steps if step.epilogue.reductions}:
        faults = faults_of(source, capability)
        # The split-precision mainloop promotes a long sum in local memory.
        assert [x for x in faults if "stack" not in x or source.name != "split"] == [], source.name


@pytest.mark.parametrize("number", range(len(FUSED)), ids=[f"{x[0]} {x[1]}" for x in FUSED])
def test_fused_reductions_compile_without_spills(number):
    """Every other one for Hopper, and the rest for the other generations in turn."""
    strategy, *case = FUSED[number]
    others = [x for x in GENERATIONS if x != (9, 0) and (x > (8, 0) or strategy != "block_scaled")]
    capability = others[number // 2 % len(others)] if number % 2 else (9, 0)
    with planning_for(capability):
        assert_no_spills(Reducing(NumPy(), *case).plan(strategy), capability)


@pytest.mark.parametrize("capability", [(7, 5), *GENERATIONS], ids=str)
def test_the_sweep_compiles_without_spills(capability):
    name = ("extremes", "sums", "smallest")[sum(capability) % 3]
    with planning_for(capability):
        plan = Reducing(NumPy(), name, BOTH, (40, 50, 8), "float32").plan("reduce", "in chunks")
    assert_no_spills(plan, capability)
