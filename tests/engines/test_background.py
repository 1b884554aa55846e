"""Kernels that are compiled on other threads, with a stand-in for the driver and with a GPU."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

import blasplan as bp
from blasplan import engines

from ..processes import python
from .test_binding import DEVICE, KEPT, background, calls, remote  # noqa: F401

GENERAL, FIXED = "small_general", "small_fixed"


def join_compilers():
    for thread in threading.enumerate():
        if thread.name.startswith(background.THREAD_NAME):
            thread.join()


@pytest.fixture
def compiler(calls, monkeypatch):  # noqa: F811
    """Nothing is on disk, and other threads compile only once `may_end` is set."""
    state = SimpleNamespace(may_end=threading.Event(), compiled=[], failing=None)

    def binary_of(source, _):
        if threading.current_thread() is not threading.main_thread():
            assert state.may_end.wait(30)
        state.compiled.append(source.name)
        if source.name == state.failing:
            raise bp.CudaError("NVRTC failed")
        return source

    monkeypatch.setattr(background, "binary_of", binary_of)
    monkeypatch.setattr(background, "stored_binary", lambda *_: None)
    yield state
    state.may_end.set()
    join_compilers()


def tiny(side=3, batch=1 << 15):
    a, b, out = (remote(i + 1, (batch, side, side), "float32") for i in range(3))
    return (a, b), {"out": out}


def launched(function=bp.matmul, **sizes):
    operands, arguments = tiny(**sizes)
    function(*operands, **arguments)
    return KEPT.loaded[KEPT.calls[-1][0] - 1].name


def test_a_call_runs_the_general_kernel_until_its_own_has_arrived(compiler):
    assert [launched() for _ in range(3)] == [GENERAL] * 3 and compiler.compiled == [GENERAL]
    compiler.may_end.set()
    join_compilers()
    assert [launched() for _ in range(3)] == [FIXED] * 3 and compiler.compiled == [GENERAL, FIXED]


def test_a_bound_length_gets_it_too(compiler):
    assert launched(batch=33000) == launched(batch=33001) == GENERAL
    compiler.may_end.set()
    join_compilers()
    assert launched(batch=33002) == launched(batch=33000) == FIXED


def test_kernels_are_compiled_one_at_a_time_and_only_while_they_are_called(compiler):
    assert [launched(side=side) for side in (3, 4, 5)] == [GENERAL] * 3
    compiler.may_end.set()
    join_compilers()
    assert compiler.compiled.count(FIXED) == 1 and launched(side=5) == GENERAL
    join_compilers()
    assert compiler.compiled.count(FIXED) == 2 and launched(side=5) == FIXED


def test_a_kernel_on_disk_runs_at_once(compiler, monkeypatch):
    monkeypatch.setattr(background, "stored_binary", lambda source, _: source)
    assert launched() == FIXED and compiler.compiled == []


def test_planning_finishes_all_compilation(compiler):
    operands, arguments = tiny()
    plan = bp.plan_matmul(*operands, **arguments)
    assert compiler.compiled == [FIXED] and launched(plan) == launched() == FIXED


def test_a_capture_waits_for_the_kernel_that_its_graph_will_keep(compiler, monkeypatch):
    assert launched() == GENERAL
    monkeypatch.setattr(KEPT, "capturing", 1)
    threading.Timer(0.05, compiler.may_end.set).start()
    assert launched() == FIXED and compiler.compiled == [GENERAL, FIXED]


def test_a_failure_in_the_thread_is_one_warning(compiler):
    compiler.failing = FIXED
    compiler.may_end.set()
    assert launched() == GENERAL
    join_compilers()
    with pytest.warns(RuntimeWarning, match="small_fixed kernel failed to compile.*NVRTC") as found:
        assert [launched() for _ in range(3)] == [GENERAL] * 3
    assert len(found) == 1 and compiler.compiled.count(FIXED) == 1


def test_several_factors_keep_to_one_kernel(compiler):
    """Whether those are multiplied in float64 depends on the other elements of a thread."""
    parts = remote(4, (1 << 15, 3, 3), "int8"), remote(5, (1 << 15, 3, 1), "float32")
    a, (_, arguments) = bp.Quantized(*parts, bp.schemes.INT8_ROW, dtype="float32"), tiny()
    bp.matmul(a, bp.batched_transpose(a), **arguments, strategy="small")
    assert compiler.compiled == [FIXED]


def steps_for(*sides):
    for side in sides:
        a, b = (bp.Spec((4, side, side), "float32", device="cpu") for _ in range(2))
        plan = bp.plan_matmul(a, b, strategy="small" if side < 8 else "ordered")
        yield from plan._compiled.schedule.steps


def test_precompiling_takes_each_kernel_once_and_leaves_a_failure_to_its_call(
    compiler, tuning_folder
):
    compiler.failing, shown = "simt", []
    compiler.may_end.set()
    precompile = engines.started[DEVICE].precompile
    precompile("some", steps_for(40, 3, 4, 3), lambda jobs: shown.append(len(jobs)) or jobs)
    assert shown == [2] and [source.name for source in KEPT.loaded] == [GENERAL]
    assert launched(side=3, batch=2000) == GENERAL and len(compiler.compiled) == 2


def test_what_was_precompiled_is_not_even_planned_again(compiler, tuning_folder):
    compiler.may_end.set()
    (folder := tuning_folder.parent / "kernels").mkdir()
    precompile = engines.started[DEVICE].precompile
    precompile("some", steps_for(3), iter)
    precompile("some", steps_for(40), iter)
    assert compiler.compiled == [GENERAL]
    precompile("others", steps_for(40), iter)
    assert compiler.compiled == [GENERAL, "simt"] and len(list(folder.iterdir())) == 2


def test_the_kernels_of_one_call_are_compiled_side_by_side(calls, monkeypatch):  # noqa: F811
    both = threading.Barrier(2, timeout=30)
    monkeypatch.setattr(background.os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    monkeypatch.setattr(background, "binary_of", lambda source, _: (both.wait(), source)[1])
    a, b = remote(1, (64, 256), "bfloat16"), remote(2, (256, 8192), "bfloat16")
    bp.matmul(a, b, epilogue=lambda z: z.max(-1), out=remote(3, (64,), "float32"))
    assert [source.name for source in KEPT.loaded] == ["dense", "reduce"]


_EXITING = """
import atexit, os, sys
import blasplan as bp
from blasplan.engines.cuda.background import Background

def source(side):
    x = bp.Spec((1 << 15, side, side), "float32", device="cpu")
    return bp.plan_matmul(x, x, strategy="small")._compiled.schedule.steps[0]._fixed().source

compiler, first, second, last = Background((9, 0)), source(13), source(14), source(15)
atexit.register(lambda: print(Background((9, 0)).poll(last)))
assert compiler.poll(first) is compiler.poll(second) is None
if not (child := os.fork()):
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
"""


def test_a_process_may_fork_and_exit_while_a_kernel_is_being_compiled(tmp_path):
    assert python("-c", _EXITING, BLASPLAN_CACHE_DIR=str(tmp_path)).split() == ["None"] * 2
    assert len(list((tmp_path / "kernels").iterdir())) == 1


@pytest.mark.parametrize("captures", [False, True])
def test_bits_stay_the_same_while_a_kernel_arrives(cupy_gpu, tuning_folder, captures):
    import cupy

    rng, k = np.random.default_rng(0), 7 - captures  # sides that no other test has
    a, b, c = (rng.standard_normal((1 << 14, *x), "float32") for x in ((5, k), (k, 7), (5, 7)))
    expected = 0.3 * a.astype(float) @ b + 0.7 * c
    (a, b, c), outs = map(cupy.asarray, (a, b, c)), cupy.full((40, *c.shape), np.nan, "float32")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for turn, out in enumerate(outs):
            if is_captured := captures and turn == 1:
                stream.begin_capture()
            bp.matmul(a, b, c=c, alpha=0.3, beta=0.7, out=out)
            if is_captured:
                stream.end_capture().launch(stream)
            if turn == 20:
                join_compilers()
        stream.synchronize()
    assert (outs == outs[0]).all()
    np.testing.assert_allclose(outs[0].get(), expected, rtol=0, atol=1e-5)
