"""Our kernels compile for each generation of GPU, which takes NVRTC but no GPU."""

import random

import numpy as np
import pytest

import blasplan as bp
from blasplan.kernels.common.kernel import Kernel
from blasplan.kernels.common.source import Source
from blasplan.kernels.passes import step as passes
from blasplan.kernels.small.step import Small
from blasplan.kernels.small.tiles import fixed_tile
from blasplan.steps.step import walk

from .. import problems, quantized_problems, ragged_problems
from .. import reference as ref
from ..backends import NumPy
from ..layouts import Maker
from ..problems import STRATEGIES, RandomProblem
from ..quantized_problems import RandomQuantizedProblem, each, planning_for

pytest.importorskip("nvmath.bindings", reason="needs the extra [cu13] or [cu12]")
from blasplan.engines.cuda import compiler


def sources(steps):
    """Those that run in the end, whatever has run before."""
    found = [step for *_, step in walk(steps) if isinstance(step, Kernel)]
    launches = [x._fixed() if isinstance(x, Small) and x.is_fixed else x.launch() for x in found]
    return [launch.source for launch in launches]


def sources_of(a, b, **arguments):
    return set(sources(bp.plan_matmul(a, b, **arguments)._compiled.schedule.steps))


def random_sources(seed):
    draw, found = random.Random(seed), {}
    kinds = [(RandomProblem, name) for name in STRATEGIES]
    for kind, strategy in [*kinds, *[(RandomQuantizedProblem, "quantize")] * 2] * 2:
        problem = kind(draw, NumPy(), strategy)
        if bp.supported(problem.a, problem.b, **problem.arguments):
            plan = bp.plan_matmul(problem.a, problem.b, **problem.arguments)
            found |= dict.fromkeys(sources(plan._compiled.schedule.steps))
    return list(found)


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (9, 0), (10, 0)], ids=str)
def test_the_kernels_of_random_problems_compile(capability):
    with planning_for(capability):
        found = random_sources(capability[0])
    assert {"pass", "quantize"} <= {source.name for source in found}
    assert all(compiler.binary_of(source, capability).startswith(b"\x7fELF") for source in found)


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)], ids=str)
def test_the_kernels_for_large_problems_compile(capability):
    def spec(shape, dtype, scheme=None):
        return bp.Spec(shape, dtype, scheme=scheme, device="cpu")

    tiny, rows = (
        spec((1 << 15, 3, 3), "complex64"),
        spec((512, 512), "float16", bp.schemes.INT8_ROW),
    )
    found = sources_of(tiny, tiny, strategy="small")
    found |= sources_of(rows, bp.transpose(rows), activation="silu")
    assert {source.name for source in found} == {"small_fixed", "pass"}
    assert all(compiler.binary_of(source, capability).startswith(b"\x7fELF") for source in found)


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)], ids=str)
def test_the_kernels_of_ragged_problems_compile(capability):
    draw, found = random.Random(capability[0]), set()
    cases = [("ordered", {"form": form}) for form in (*ragged_problems.FORMS, None)]
    for strategy, fixed in [*cases, ("gate", {}), ("gather", {})]:
        problem = ragged_problems.RandomRaggedProblem(
            draw, NumPy(), strategy, extents=(9, 8, 7), sizes=[2, 3], **fixed
        )
        found |= sources_of(problem.a, problem.b, **problem.arguments | {"max_workspace": None})
    assert {"simt", "gather", "pass"} <= {source.name for source in found}
    assert all(compiler.binary_of(source, capability).startswith(b"\x7fELF") for source in found)


def test_no_layout_or_length_makes_another_batch_invariant_kernel():
    def kernels(m, strides, align):
        a, out = (bp.Spec((m, 8), "float16", strides=strides, align=align) for _ in range(2))
        b, bias = empty("float16", 8, 8), empty("float16", 8)
        return sources_of(a, b, out=out, bias=bias, batch_invariant=True, strategy="ordered")

    assert kernels(1, (8, 1), 16) == kernels(999, (1, 999), 2) == kernels(64, (9, 1), 4)


def empty(dtype, *shape):
    return np.empty(shape, dtype)


SWEEPS = {
    "keys": lambda t, n: (empty(t, 4096, 1, 32), empty(t, 4096, 32, 32)[:, :n].mT),
    "values": lambda t, n: (empty(t, 4096, 1, n), empty(t, 4096, 32, 32)[:, :n]),
    "M": lambda t, n: (empty(t, 4096, n, 32), empty(t, 4096, 32, 32)),
    "N": lambda t, n: (empty(t, 4096, 8, 32), empty(t, 4096, 32, n)),
    "K": lambda t, n: (empty(t, 4096, 16, n), empty(t, 4096, n, 16)),
    "M and K": lambda t, n: (empty(t, 4096, n, n), empty(t, 4096, n, 32)),
    "all": lambda t, n: (empty(t, 4096, n, n), empty(t, 4096, n, n)),
    "heads": lambda t, n: (
        empty(t, 512, n, 8, 32).swapaxes(1, 2),
        empty(t, 512, n, 8, 32).transpose(0, 2, 3, 1),
    ),
    "a pass": lambda t, n: (empty(t, 256, 64, 64), empty(t, 256, n, 64).mT),
}


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("operands", each(SWEEPS))
def test_short_lengths_share_a_few_kernels(operands, dtype):
    with planning_for((9, 0)):
        found = [sources_of(*operands(dtype, n), activation="silu") for n in range(1, 33)]
    assert all(found) and len(set().union(*found)) <= 4


@pytest.mark.parametrize(
    "shape, kernel",
    [
        ((1 << 15, 3, 7, 5), "small_fixed"),
        ((1 << 15, 1, 16, 32), "small_fixed"),
        ((1 << 17, 13, 13, 13), "small_fixed"),
        ((1 << 16, 13, 9, 11), "small_fixed"),
        ((1 << 13, 4, 4, 4), "small_general"),
        ((1 << 14, 13, 9, 11), "small_general"),
        ((1 << 20, 1, 13, 32), "small_general"),
    ],
)
def test_only_much_work_on_fixed_sides_gets_a_kernel_of_its_own(shape, kernel):
    batch, m, n, k = shape
    a, b = (bp.Spec(x, "float32", device="cpu") for x in ((batch, m, k), (batch, k, n)))
    assert [source.name for source in sources_of(a, b, strategy="small")] == [kernel]


def by_each_small_kernel(make, monkeypatch, a, b, shape, dtype, **arguments):
    """The result of the general one, and that of the one with fixed sides."""
    for name in "_general", "_fixed":
        monkeypatch.setattr(Small, "launch", getattr(Small, name))
        bp.cache_clear()
        out = make.poisoned(shape, dtype)
        bp.matmul(a.array, b.array, out=out.array, strategy="small", **arguments)
        yield out.read()
    bp.cache_clear()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex128"])
@pytest.mark.parametrize("sides", [(5, 1, 32), (1, 16, 19), (9, 13, 20), (16, 8, 32)], ids=str)
def test_both_small_kernels_give_the_same_bits(engine, fresh_cache, monkeypatch, dtype, sides):
    (m, n, k), make = sides, Maker(engine)
    a = make.random((70, m, k), dtype, [m * 32, 32, 1])
    b = make.random((70, k, n), dtype, [n * 32, 1, 32] if n % 2 else None)
    general, fixed = by_each_small_kernel(make, monkeypatch, a, b, (70, m, n), dtype)
    ref.assert_product(general, a.values, b.values)
    assert general.tobytes() == fixed.tobytes()


@pytest.mark.parametrize(
    "dtype, sides, more",
    [
        ("float32", (3, 3, 3), {"activation": "gelu"}),
        ("float32", (9, 13, 1), {"activation": "silu"}),
        ("float32", (300, 3, 64), {}),
        ("float16", (300, 4, 128), {"activation": "gelu_erf"}),
        ("float64", (7, 5, 6), {"activation": "gelu"}),
        ("complex64", (5, 6, 7), {}),
    ],
    ids=str,
)
def test_they_do_with_an_epilogue_too(engine, fresh_cache, monkeypatch, dtype, sides, more):
    (m, n, k), make = sides, Maker(engine)
    a, b, c = (make.random((70, *x), dtype) for x in ((m, k), (k, n), (m, n)))
    more = more | {"alpha": 0.3, "beta": 0.7, "c": c.array, "bias": make.random((n,), dtype).array}
    general, fixed = by_each_small_kernel(make, monkeypatch, a, b, (70, m, n), dtype, **more)
    assert np.isfinite(general).all() and general.tobytes() == fixed.tobytes()


@pytest.mark.parametrize("dtype", ["bfloat16", "complex64"])
@pytest.mark.parametrize("m, n, k, shift", [(3, 3, 3, 0), (13, 7, 9, 1), (5, 1, 7, 3)])
def test_unaligned_rows_that_make_one_run(engine, fresh_cache, monkeypatch, dtype, m, n, k, shift):
    """The small kernel has those in shared memory. The last of several blocks is short."""
    monkeypatch.setattr(Small, "is_fixed", True)
    make = Maker(engine)
    a, b, c = (make.random((601, *x), dtype, None, shift) for x in ((m, k), (n, k), (m, n)))
    given = {"c": c.array, "out": c.array, "strategy": "small"}
    (source,) = sources_of(a.array, bp.batched_transpose(b.array), **given)
    assert dict(source.call.args[1].fields)["matrices"] > 0
    monkeypatch.setattr(Small, "launch", Small._fixed)
    bp.cache_clear()
    bp.matmul(a.array, bp.batched_transpose(b.array), **given)
    bp.cache_clear()
    ref.assert_product(c.read(), a.values, b.values.swapaxes(1, 2), plus=c.values)


@pytest.mark.parametrize("huge", [0, 1 << 24])
@pytest.mark.parametrize("strategy", ["general", "pad", "dequantize", "scaled"])
def test_the_kernels_for_large_passes_are_right(engine, fresh_cache, monkeypatch, strategy, huge):
    """Random problems are small, so by themselves they would meet only the plainest kernel."""
    for name, size in (("_TINY", 0), ("_TINY_WITH_AMAX", 0), ("HUGE", huge)):
        monkeypatch.setattr(passes, name, size)
    draw, plain = random.Random(f"{strategy} {huge}"), strategy in STRATEGIES
    kind, tests = (
        (RandomProblem, problems) if plain else (RandomQuantizedProblem, quantized_problems)
    )
    ran = [tests.run(kind(draw, engine, strategy)) for _ in range(6)]
    bp.cache_clear()
    assert any(ran)


def source_of(name, arch_specific=False):
    return Source(name, "", None, (), 1, False, arch_specific=arch_specific)


def test_a_kernel_that_would_spill_is_compiled_for_fewer_blocks(tmp_path, monkeypatch):
    monkeypatch.setenv("BLASPLAN_CACHE_DIR", str(tmp_path))
    with planning_for((9, 0)):
        plan = bp.plan_einsum("ki,jk->ji", empty("complex64", 8, 20000), empty("complex64", 128, 8))
    (source,) = sources(plan._routines[0].schedule.steps)
    options = [*compiler.options_for(source, (9, 0)), b"-Xptxas=-v", b"-no-cache"]
    logs, compiled = [], compiler.compiled
    assert " 0 bytes spill stores" not in compiled(source.text(), options)[1]
    monkeypatch.setattr(compiler, "options_for", lambda *_: options)
    monkeypatch.setattr(compiler, "compiled", lambda *x: logs.append(compiled(*x)) or logs[-1])
    binary = compiler.binary_of(source, (9, 0))
    assert [log for found, log in logs if found == binary and " 0 bytes spill stores" in log]


def test_an_empty_log_is_not_written_over_bytes_that_python_shares():
    options = compiler.options_for(source_of("idle"), (9, 0))
    assert compiler.compiled('extern "C" __global__ void idle() {}', options)[1] == "\0"
    assert [bytes([code])[0] for code in range(256)] == list(range(256))


def test_a_source_may_ask_for_the_features_of_one_architecture(monkeypatch):
    text = 'extern "C" __global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }'
    monkeypatch.setattr(Source, "text", lambda source: text)
    source = source_of("fence", arch_specific=True)
    assert compiler.binary_of(source, (9, 0)).startswith(b"\x7fELF")
    with pytest.raises(bp.CudaError, match="wgmma"):
        compiler.binary_of(source._replace(arch_specific=False), (9, 0))


@pytest.fixture
def nvrtc_12_8(monkeypatch):
    known = (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120)
    monkeypatch.setattr(compiler, "_known_architectures", lambda: known)


@pytest.mark.parametrize(
    "capability, name",
    [((8, 7), "sm_87"), ((8, 8), "sm_86"), ((10, 3), "sm_100"), ((12, 1), "sm_120")],
)
def test_an_unknown_gpu_gets_an_earlier_one_of_its_generation(nvrtc_12_8, capability, name):
    assert compiler.architecture_for(source_of("pass"), capability) == name


@pytest.mark.parametrize("capability, specific", [((11, 0), False), ((10, 3), True)])
def test_no_other_architecture_stands_in(nvrtc_12_8, capability, specific):
    with pytest.raises(bp.CudaError, match="capability {}.{}; install a newer".format(*capability)):
        compiler.architecture_for(source_of("pass", specific), capability)


def test_a_real_nvrtc_compiles_for_a_minor_version_that_it_lacks():
    assert compiler.binary_of(random_sources(0)[0], (9, 9)).startswith(b"\x7fELF")


@pytest.mark.parametrize("n", [1, 5])
def test_a_thread_of_the_small_kernel_takes_fewer_rows_when_they_are_long(n):
    assert fixed_tile(28, n, 2, 32)[0] == 4
    assert fixed_tile(28, n, 31, 32)[0] < 4  # four would thrash the L1 cache


def test_the_disk_cache_serves_a_kernel_unless_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("BLASPLAN_CACHE_DIR", str(tmp_path))
    source, compiled, compile_ = random_sources(0)[0], [], compiler.compiled
    monkeypatch.setattr(compiler, "compiled", lambda *x: compiled.append(x) or compile_(*x))
    binary = compiler.binary_of(source, (9, 0))
    assert compiler.binary_of(source, (9, 0)) == binary and len(compiled) == 1
    (path,) = (tmp_path / "kernels").iterdir()
    path.write_bytes(path.read_bytes()[:-100])
    assert compiler.binary_of(source, (9, 0)) == binary and len(compiled) == 2
