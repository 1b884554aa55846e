"""What is planned for a contraction, what a plan offers, and what is refused."""

import pickle
import random
import string

import numpy as np
import opt_einsum
import pytest

import blasplan as bp
from blasplan.contractions import stages
from blasplan.core.dtypes import F32
from blasplan.problem.arguments import Options

from ..quantized_problems import planning_for
from .random_contractions import RandomContraction, assert_right


def gpu_plan(subscripts, *shapes, dtype="float32", **options):
    specs = [bp.Spec(shape, dtype, device="cpu") for shape in shapes]
    with planning_for((9, 0)):
        return bp.plan_einsum(subscripts, *specs, **options)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "dtype", "kinds"),
    [
        ("bshd,hde->bshe", [(8, 256, 4, 128), (4, 128, 128)], "bfloat16", ["gemm"]),
        ("abk,kcd->cdab", [(30, 40, 200), (200, 20, 50)], "float64", ["gemm"]),
        ("ij,ajb->aib", [(2, 2), (512, 2, 512)], "complex64", ["small"]),
        ("fij,fj,fkj->fik", [(9999, 6, 6), (9999, 6), (9999, 6, 6)], "float32", ["small"]),
        ("f,fij,fjk->fik", [(9999,), (9999, 6, 6), (9999, 6, 6)], "float32", ["small"]),
        ("fij,fjk,fi->fik", [(9999, 6, 6), (9999, 6, 2), (9999, 6)], "float32", ["small"]),
        (
            "eki,ekl,elj->eij",
            [(9999, 6, 12), (9999, 6, 6), (9999, 6, 12)],
            "float64",
            ["small"] * 2,
        ),
        ("abi,icd,dej->abcej", [(64, 4, 64)] * 3, "float32", ["gemm"] * 2),
        ("i,j,ij->ij", [(99,), (77,), (99, 77)], "float32", ["pass"]),
    ],
)
def test_nothing_is_copied_that_strides_can_express(subscripts, shapes, dtype, kinds):
    steps = gpu_plan(subscripts, *shapes, dtype=dtype).steps
    assert [step.kind.replace("contraction", "small") for step in steps] == kinds


def test_the_order_is_opt_einsums_or_the_callers():
    shapes = (50, 50), (50, 50), (50,)
    assert gpu_plan("ij,jk,k", *shapes).stages == ["jk,k->j", "ij,j->i"]
    for optimize in False, [(0, 1), (0, 1)], ["einsum_path", (0, 1, 2)]:
        assert gpu_plan("ij,jk,k", *shapes, optimize=optimize).stages[0] == "ij,jk->ik"


def test_fifty_operands_are_ordered_greedily(monkeypatch):
    """An exhaustive search would not end."""
    for name in "optimal", "branch", "dynamic_programming":
        monkeypatch.delattr(opt_einsum.paths, name)
    labels = string.ascii_letters
    subscripts = ",".join(labels[i] + labels[i + 1] + labels[(i + 7) % 51] for i in range(50))
    found = stages.stages_of(subscripts, "auto", ((2, 2, 2),) * 50, (F32,) * 50, Options())
    assert sum(len(stage.inputs) - 1 for stage in found) == 49


def test_a_plan_is_called_explained_and_pickled(engine):
    shapes = [(4, 5), (5, 6), (6, 3)]
    problem = RandomContraction(random.Random(1), engine, "ij,jk,kl", shapes, "float32", tidy=1)
    plan = bp.plan_einsum(
        "ij,jk,kl", *[bp.Spec(x, "float32", device=engine.device) for x in shapes]
    )
    assert plan.operands == tuple((shape, "float32") for shape in shapes)
    assert f"float32[6,3] -> float32[4,3] on {engine.device}" in repr(plan)
    assert "stages: jk,kl->jl; ij,jl->il" in plan.explain()
    assert len(plan.route) == len(plan.steps) == 2
    again = pickle.loads(pickle.dumps(plan))
    assert again.explain() == plan.explain()
    assert_right(engine.host(again(*problem.arrays)), "ij,jk,kl", problem.values)

    a, b, c = problem.arrays
    for operands in (a, b), (a[1:], b, c), (a, b, engine.array(problem.values[2], "float64")):
        with pytest.raises(bp.PlanMismatchError):
            plan(*operands)


def test_a_repeated_call_is_planned_once(fresh_cache, monkeypatch):
    x = np.ones((3, 4))
    for _ in range(3):
        bp.einsum("ij,kj", x, x)
    plan = bp.plan_einsum("ij,kj", x, x)
    assert bp.cache_info()[:3] == (3, 1, 1)
    bp.cache_clear()
    monkeypatch.delattr("blasplan.contractions.compiled.schedule_of")
    np.testing.assert_array_equal(plan(x, x), 4)
    assert bp.cache_info().currsize == 0


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(2, 2)]),
        ("ij", [(2, 2), (2, 2)]),
        ("", []),
        ("i", [(2, 2)]),
        ("ijk", [(2, 2)]),
        ("ij...k", [(2, 2)]),
        ("i1", [(2, 2)]),
        ("i°", [(2, 2)]),
        ("i..", [(2, 2)]),
        ("i. ..", [(2, 2)]),
        ("...i...", [(2, 2)]),
        ("ij-i", [(2, 2)]),
        ("ij- >i", [(2, 2)]),
        ("ij->i->i", [(2, 2)]),
        ("ij->i,j", [(2, 2)]),
        ("ij->k", [(2, 2)]),
        ("ij->ii", [(2, 2)]),
        ("ii", [(2, 3)]),
        ("ii", [(1, 3)]),
        ("ij,jk", [(2, 3), (4, 2)]),
        ("i,i", [(0,), (2,)]),
        ("...,...", [(2, 3), (2,)]),
    ],
)
def test_malformed_subscripts_raise_what_numpy_does(subscripts, shapes):
    operands = [np.ones(shape) for shape in shapes]
    for function in np.einsum, bp.einsum, bp.plan_einsum:
        with pytest.raises(ValueError):
            function(subscripts, *operands)


X = np.ones((32, 32), np.float32)


@pytest.mark.parametrize(
    ("operands", "arguments", "error", "words"),
    [
        ((X, X, X, "X"), {}, TypeError, "operand 3 is a str"),
        ((X, X, X, None), {}, TypeError, "operand 3 is a NoneType"),
        ((X, X, X, X.astype(int)), {}, bp.UnsupportedError, "operand 3 has dtype int64"),
        ((X, X, X, X.astype("i4")), {}, bp.UnsupportedError, "operand 3 is int32"),
        ((X,) * 4, {"beta": 2}, ValueError, "beta was given, but it needs c"),
        ((X,) * 4, {"c": X[:, :3]}, ValueError, "does not broadcast"),
        ((X,) * 4, {"c": X, "beta": X}, ValueError, "must be one number"),
        ((X,) * 4, {"c": bp.transpose(X)}, TypeError, "c cannot be a wrapper"),
        ((X,) * 4, {"alpha": 1j}, TypeError, "alpha is complex"),
        ((X,) * 4, {"alpha": np.nan}, ValueError, "alpha is NaN"),
        ((X,) * 4, {"max_workspace": -1}, ValueError, "0 or more"),
        ((X,) * 4, {"max_workspace": 1e9}, TypeError, "whole number"),
        ((X,) * 4, {"max_workspace": 0}, bp.UnsupportedError, "more than max_workspace"),
        ((X, X, X, bp.quantize(X, bp.schemes.INT8_ROW)), {}, bp.UnsupportedError, "quantized"),
        ((X, X, X, bp.Spec((32, 32), "float32")), {}, TypeError, "only be used for planning"),
        ((X,) * 4, {"out": np.ones(3, "f")}, ValueError, r"out has shape \(3,\)"),
        ((X,) * 4, {"out": X.copy(), "out_dtype": "float64"}, TypeError, "give one of them"),
        ((X,) * 4, {"out": np.broadcast_to(X, X.shape)}, ValueError, "read-only"),
        ((X, X, X, X + 0j), {"out_dtype": "float32"}, TypeError, "cannot be stored"),
        ((X,) * 4, {"optimize": "best"}, ValueError, "optimize is 'best'"),
        ((X,) * 4, {"optimize": [(0, 4)]}, ValueError, "4 operands are left"),
        ((X,) * 4, {"optimize": [(0, 1)]}, ValueError, "leaves 3 operands"),
        ((X,) * 4, {"compute": "i32"}, bp.UnsupportedError, "cannot multiply"),
        ((X,) * 4, {"stream": 0}, ValueError, "on the host"),
    ],
)
def test_refusals_name_their_cause(operands, arguments, error, words):
    with pytest.raises(error, match=words):
        bp.einsum("ab,bc,cd,de", *operands, **arguments)


@pytest.mark.parametrize("parts", [3, 5, 9])
def test_large_matrices_that_are_interleaved_are_not_multiplied_one_by_one(parts):
    """Each would move the memory of them all."""
    plan = gpu_plan("zui,uw->zwi", (20_000, 96, parts), (96, 160))
    for step in plan.steps:
        if step.kind != "contraction":
            assert {"input 0", "out"}.isdisjoint(slot for slot, _ in step.arrays.values())
