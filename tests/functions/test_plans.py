"""Functions in plans: their numbers, their kernels, the cache, pickles, graphs and tuning."""

import pickle
import pickletools
import re

import numpy as np
import pytest

import blasplan as bp
from blasplan.kernels.common.kernel import Kernel
from blasplan.planner.search import Search
from blasplan.steps.step import walk

from .. import reference as ref
from ..backends import NumPy
from ..function_problems import RandomFunctionProblem, assert_close, quarters
from ..quantized_problems import planning_for

_rng = np.random.default_rng(0)
A, B, V = (quarters(_rng, shape, "float32") for shape in ((40, 16), (16, 48), (48,)))
Z = ref.wide(A) @ B


def kernel(z, v, width, offset=0.25):
    return np.exp(-abs(z - offset) / width**2) @ v, (z * v).mean(-1)


def sources_of(plan):
    steps = [step for *_, step in walk(plan._compiled.schedule.steps) if isinstance(step, Kernel)]
    return {step.launch().source for step in steps}


def spec(*shape, dtype="bfloat16"):
    return bp.Spec(shape, dtype, device="cpu")


def test_matmul_sees_current_numbers_and_a_plan_keeps_its_own(engine, fresh_cache):
    a, b, v = map(engine.array, (A, B, V))
    settings = {"offset": 0.5}

    def function(z, v, width):
        return kernel(z, v, width, settings["offset"])

    plan = bp.plan_matmul(a, b, epilogue=function, epilogue_args=(v, 1.5))
    out = engine.poisoned((40,), "float32"), engine.poisoned((40,), "float32")
    for offset, width in [(0.5, 1.5)] * 20 + [(-1.0, 1.5)] * 20 + [(-1.0, 2.5)]:  # replay sets in
        settings["offset"] = offset
        bp.matmul(a, b, epilogue=function, epilogue_args=(v, width), out=out)
        assert_close([engine.host(x) for x in out], kernel(Z, V, width, offset))
    assert bp.cache_info().misses == 1
    for width in 2.5, 2, True:
        found = plan(a, b, epilogue_args=(v, width))
        assert_close([engine.host(x) for x in found], kernel(Z, V, width, 0.5))


def test_a_call_of_a_plan_may_leave_numbers_out():
    plan = bp.plan_matmul(A, B, epilogue=lambda z, s, none: z * s, epilogue_args=(3, None))
    found = plan(A, B), plan(A, B, epilogue_args=(0.5, None)), bp.matmul(A, B, **plan.options)
    assert_close(found, (Z * 3, Z * 0.5, Z * 3))


def test_a_plan_checks_its_call():
    plan = bp.plan_matmul(A, B, epilogue=lambda z, v, k: (z * v).topk(k), epilogue_args=(V, 3))
    assert plan(A, B, epilogue_args=(V, 3)).indices.shape == (40, 3)
    for extras in None, (V,), (V, 4), (V[:1], 3), (2.0, 3), (None, 3):
        with pytest.raises(bp.PlanMismatchError):
            plan(A, B, epilogue_args=extras)
    with pytest.raises(TypeError, match="epilogue is fixed in a plan"):
        plan(A, B, epilogue=abs)
    assert "-> float32[40,3], int64[40,3] on cpu" in plan.explain()


def test_a_new_number_or_length_makes_no_new_kernel():
    def sources(m, n, width, power):
        return sources_of(
            bp.plan_matmul(
                spec(m, 64),
                bp.transpose(spec(n, 64)),
                epilogue=lambda z, v, width: kernel(abs(z) ** power, v, width, z.shape[-1]),
                epilogue_args=(spec(n), width),
            )
        )

    with planning_for((9, 0)):
        first = sources(4096, 4096, 1.5, 1.7)
        assert first == sources(4096, 4096, 2, 2) == sources(4000, 4040, 0, 0.5)
    assert not any(
        re.search(
            r"1\.[57]|4096\)|kernel|width", x.text().split("Epilogue {")[-1].split("extern")[0]
        )
        for x in first
    )


def test_only_a_number_that_is_written_in_its_place_shapes_a_kernel():
    def nodes(function):
        return bp.plan_matmul(A, B, epilogue=function).options["epilogue"].function.nodes

    def capturing(power, floor):
        return lambda z: np.maximum((2 * z) ** power - z.max(0), floor) + np.maximum(floor, z)

    assert nodes(capturing(2, 0)) == nodes(capturing(3, 1))
    names = {name for name, *_ in nodes(lambda z: np.maximum(0, z**2) + np.power(z, -3))}
    assert "relu" in names and names.isdisjoint(["power", "number"])


def test_a_new_length_is_bound_and_not_planned(monkeypatch, fresh_cache):
    rng = np.random.default_rng(0)

    def check(m, n):
        a, b, v = (quarters(rng, shape, "float32") for shape in ((m, 16), (16, n), (n,)))
        found = bp.matmul(a, b, epilogue=kernel, epilogue_args=(v, 2.0))
        assert_close(found, kernel(ref.wide(a) @ b, v, 2.0))

    check(1001, 521)
    monkeypatch.setattr(bp.plan.cache, "describe", None)
    monkeypatch.setattr(Search, "solve", None)
    check(1003, 523)


def _swiglu(z, bias):
    z = z + bias
    gate, up = np.split(z, 2, -1)
    return up * (gate / (1 + np.exp(-gate)))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda z, bias: bias + z, {}),
        (lambda z, bias: np.maximum(z + bias[None], 0), {"activation": "relu"}),
        (lambda z, bias: (z + bias).clip(min=0), {"activation": "relu"}),
        (lambda z, bias: (z + bias).gelu(approximate="tanh"), {"activation": "gelu"}),
        (lambda z, bias: (y := z + bias).sigmoid() * y, {"activation": "silu"}),
        (_swiglu, {"activation": "silu", "gated": True}),
    ],
)
def test_a_function_that_spells_a_builtin_epilogue_becomes_it(function, arguments):
    def made_of(plan):
        kinds = [(x.kind, getattr(x, "epilogue", None)) for x in plan.steps]
        return plan.route, kinds, sources_of(plan)

    a, b, bias = spec(512, 512), spec(512, 1024), spec(1024)
    with planning_for((9, 0)):
        spelled = bp.plan_matmul(a, b, epilogue=function, epilogue_args=(bias,))
        assert made_of(spelled) == made_of(bp.plan_matmul(a, b, bias=bias, **arguments))


@pytest.mark.parametrize(
    "function", [lambda z, c, v: z + c + v, lambda z, c, v: c + (v + z), lambda z, c, v: z + c]
)
def test_a_residual_becomes_c(engine, function):
    a, b, c, v = map(engine.array, (A, B, Z[::-1].astype(A.dtype), V))
    found = bp.matmul(a, b, epilogue=function, epilogue_args=(c, v), strategy="direct")
    assert_close([engine.host(found)], [function(Z, Z[::-1], V)])


def test_a_first_factor_may_become_alpha(engine):
    a, b, v = map(engine.array, (A, B, V))
    plan = bp.plan_matmul(
        a, b, epilogue=lambda z, v, t: z / t + v, epilogue_args=(v, 4.0), strategy="direct"
    )
    assert plan.route[0] == ("general", "scaled")
    found = plan(a, b, alpha=3, epilogue_args=(v, 8.0))
    assert_close([engine.host(found)], [3 * Z / 8 + V])


def test_a_plan_pickles_without_its_function(engine):
    a, b, v = map(engine.array, (A, B, V))
    factor = 2**60 + 1, 0.5j

    def function(z, v, width):
        return *kernel(z, v, width), z.argmax(-1) + factor[0], (z * factor[1]).sum(-1)

    stored = pickle.dumps(bp.plan_matmul(a, b, epilogue=function, epilogue_args=(v, 1.5)))
    names = [
        x for _, x, _ in pickletools.genops(stored) if str(x).startswith(("blasplan", "tests"))
    ]
    assert names == ["blasplan.pickles"]
    found = pickle.loads(stored)(a, b, epilogue_args=(v, 3.0))
    assert_close([engine.host(x) for x in found], function(Z, V, 3.0))


def test_every_candidate_gives_the_result(engine):
    problem = RandomFunctionProblem(3, engine, ["bfloat16"])
    call = problem.call
    plans = bp.plan_candidates(problem.a, problem.b, count=4, **call)
    assert len({str(plan.route) for plan in plans}) > 1
    fixed = "epilogue", "activation", "gated"
    for plan in plans:
        problem.verify(plan(problem.a, problem.b, **{k: call[k] for k in call if k not in fixed}))


@pytest.mark.filterwarnings("error")
def test_tuning_is_kept_for_that_function_alone(engine, tuning_folder):
    a, b, v = map(engine.array, (A, B, V))
    for function in kernel, lambda z, v, width: np.exp(z * 99) > v / width:
        plan = bp.tune(a, b, epilogue=function, epilogue_args=(v, 1.5), budget=0.05)
        bp.plan.tuning.store._winners.clear()
        bp.cache_clear()
        assert bp.plan_matmul(a, b, epilogue=function, epilogue_args=(v, 2.5)).route == plan.route
    assert len(list(tuning_folder.iterdir())) == 2


def test_a_graph_keeps_its_numbers_and_reads_its_arrays(gpu):
    a, b, v = map(gpu.array, (A, B, V * 0))
    out, stream = (gpu.poisoned((40,), "float32"), gpu.poisoned((40,), "float32")), gpu.stream()
    bp.matmul(a, b, epilogue=kernel, epilogue_args=(v, 9.0), out=out)
    gpu.synchronize()
    replay = gpu.capture(
        stream, lambda: bp.matmul(a, b, epilogue=kernel, epilogue_args=(v, 1.5), out=out)
    )
    v[...] = gpu.array(V)
    gpu.synchronize()
    replay()
    gpu.synchronize()
    assert_close([gpu.host(x) for x in out], kernel(Z, V, 1.5))


def _everything(z, v, i, mask, s, n):
    """Each primitive, in each kind of type."""
    x = np.sin(z) + np.cos(z) * np.tanh(z) + np.log(abs(z) + s) + np.expm1(z / 4) + z % s + z // s
    x = x + abs(z) ** s + (-1 - abs(z)) ** n / 50 + np.sqrt(z * z) * np.sign(z) + np.log1p(z * z)
    x = x + np.floor(z) + np.ceil(z) + np.trunc(z) + np.rint(z) + (z * 99).astype(np.float16)
    k = i // n + i % -n + i**n % 5 + abs(i) + np.sign(i) + (~i & n | i ^ n) + np.maximum(i, n)
    is_kept = ~mask & (z < v) | np.minimum(mask, z != v) ^ np.isinf(z / v)
    return np.where(is_kept, np.maximum(x, v), np.minimum(k - z.astype(np.int8), x))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_primitive(engine, dtype):
    extras = V, _rng.integers(-9, 9, 48), _rng.random((40, 1)) < 0.5, 1.5, 3
    a, b, *given = [engine.array(x) if np.ndim(x) else x for x in (A.astype(dtype), B, *extras)]
    found = bp.matmul(a, b, epilogue=_everything, epilogue_args=given)
    with np.errstate(all="ignore"):
        expected = _everything(Z, *extras)
    assert_close([engine.host(found)], [expected])


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)], ids=str)
def test_the_kernels_of_functions_compile(capability):
    pytest.importorskip("nvmath.bindings", reason="needs the extra [cu13] or [cu12]")
    from blasplan.engines.cuda import compiler

    def others(z, s):
        return (np.exp(z * s) / (z - s)).conj().mean(-1), abs(z * s).argmax(0), z.erf().rsqrt()

    with planning_for(capability):
        extras = V, V.astype(int), V > 0, 1.5, 3
        found = sources_of(bp.plan_matmul(A, B, epilogue=_everything, epilogue_args=extras))
        found |= sources_of(bp.plan_matmul(A, B, epilogue=others, epilogue_args=(1j,)))
        for seed in range(capability[0], capability[0] + 2):
            problem = RandomFunctionProblem(seed, NumPy())
            found |= sources_of(bp.plan_matmul(problem.a, problem.b, **problem.call))
    assert all(compiler.binary_of(source, capability).startswith(b"\x7fELF") for source in found)
