"""The box kernel, which otherwise only large arrays reach."""

import random

import pytest

import blasplan as bp
from blasplan.contractions import pricing, scheduling, sweeps
from blasplan.kernels.contraction.step import Contraction

from ..backends import NumPy
from ..quantized_problems import planning_for
from .random_contractions import RandomContraction, random_subscripts

CASES = [
    ("abc->cba", [(37, 5, 70)], "bfloat16"),
    ("ab->", [(301, 203)], "float32"),
    ("bk,bk->b", [(50, 1001), (50, 1001)], "float64"),
    ("ijb,jkb->ikb", [(3, 5, 999), (5, 3, 999)], "complex64"),
    ("eqia,eq,eqja->eij", [(40, 8, 7, 3), (40, 8), (40, 8, 7, 3)], "float32"),
    ("kil,ljk,i->ji", [(70, 33, 50), (50, 41, 70), (33,)], "float16"),
    ("ij,ji,j->ij", [(99, 65), (65, 99), (65,)], "complex128"),
]


@pytest.fixture(autouse=True)
def boxes_first(monkeypatch):
    monkeypatch.setattr(sweeps, "WORTH_COMPILING", 0)
    monkeypatch.setattr(scheduling, "by_family", lambda *_: None)
    monkeypatch.setattr(scheduling, "proposals", lambda x, gpu: pricing.proposals(x[:1], gpu))
    with planning_for((9, 0)):
        yield


@pytest.mark.parametrize(("subscripts", "shapes", "dtype"), CASES, ids=[x[0] for x in CASES])
def test_each_kind_of_contraction(engine, subscripts, shapes, dtype):
    problem = RandomContraction(random.Random(0), engine, subscripts, shapes, dtype, tidy=1)
    assert bp.plan_einsum(subscripts, *problem.arrays).steps[0].kind == "contraction"
    problem.check(with_out=True)
    for _ in range(1 if engine.on_gpu else 8):
        problem.check(True, problem.random_update())


@pytest.mark.parametrize("seed", range(4))
def test_random_contractions(engine, seed):
    draw = random.Random(seed)
    while True:
        subscripts, shapes = random_subscripts(draw, 2 + seed % 2, (2, 3, 1, 5, 8, 17, 40))
        if all(len(shape) > 1 for shape in shapes) and len({*subscripts} - {*",->."}) < 5:
            break
    RandomContraction(draw, engine, subscripts, shapes).check(with_out=True)


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)], ids=str)
def test_it_compiles(capability):
    pytest.importorskip("nvmath.bindings", reason="needs the extra [cu13] or [cu12]")
    from blasplan.engines.cuda import compiler

    for subscripts, shapes, dtype in CASES[capability[0] % 3 :: 2]:
        problem = RandomContraction(random.Random(0), NumPy(), subscripts, shapes, dtype, tidy=1)
        for update in {}, {"alpha": 2, "beta": 3, "c": problem.poisoned().array}:
            plan = bp.plan_einsum(subscripts, *problem.arrays, **update)
            step = plan._routines[0].schedule.steps[0]
            assert isinstance(step, Contraction)
            assert compiler.binary_of(step.launch().source, capability).startswith(b"\x7fELF")
