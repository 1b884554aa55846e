"""When the machine lets blasplan down: no driver, an old library, no memory, an exit."""

import pytest

import blasplan as bp
from blasplan.engines import engine_for

from ..layouts import Maker
from ..processes import python
from ..reference import assert_product

ON_A_GPU = """
import blasplan as bp
x = bp.Spec((4, 4), "float32", device="cuda")
try:
    bp.plan_matmul(x, x)
except bp.CudaError as error:
    print(error)
print(bp.plan_matmul(bp.Spec((4, 4), "float32"), bp.Spec((4, 4), "float32")))
"""


def test_a_missing_package_is_named_with_the_extra_that_has_it():
    said = python("-c", f"import sys; sys.modules['nvmath'] = None\n{ON_A_GPU}")
    assert "needs the package" in said and "[cu13]" in said and "on cpu" in said


def test_without_a_gpu_the_message_names_the_driver():
    pytest.importorskip("nvmath.bindings")
    said = python("-c", ON_A_GPU, CUDA_VISIBLE_DEVICES="")
    assert "Install the NVIDIA driver" in said and "on cpu" in said


def test_too_old_a_cublaslt_says_what_to_upgrade(monkeypatch):
    pytest.importorskip("nvmath.bindings")
    from blasplan.engines.cuda.lt import library

    monkeypatch.setattr(library.lt, "get_version", lambda: 120403)
    with pytest.raises(bp.CudaError, match=r"12\.4\.3, but must be 12\.8\.0; pip install"):
        library.usable_version()


def test_too_old_a_driver_is_named(monkeypatch):
    pytest.importorskip("nvmath.bindings")
    from blasplan.engines.cuda.lt import library

    monkeypatch.setattr(library.cu, "cuDriverGetVersion", lambda: (0, 12080))
    monkeypatch.setattr(library.lt, "get_version", lambda: 120901)
    assert library.usable_version() == 120901
    monkeypatch.setattr(library.lt, "get_version", lambda: 130100)
    with pytest.raises(bp.CudaError, match=r"driver for CUDA 13, but this one is for CUDA 12\.8"):
        library.usable_version()


def test_planning_spares_a_capture_that_its_version_would_ruin(cupy_gpu, fresh_cache, monkeypatch):
    from blasplan.engines.cuda.lt.vetting import Vetter

    engine, new = engine_for(0), Maker(cupy_gpu)
    monkeypatch.setattr(engine, "vet", Vetter(engine.driver, engine.machine, 130600).vet)
    a, out = new.random((64, 64)), new.poisoned((64, 64))
    plan = bp.plan_matmul(a.array, a.array)

    def work():
        with pytest.raises(bp.CudaError, match="once before the capture"):
            bp.matmul(a.array[:32], a.array)
        plan(a.array, a.array, out=out.array)

    cupy_gpu.capture(cupy_gpu.xp.cuda.Stream(), work)()
    cupy_gpu.synchronize()
    assert_product(out.read(), a.values, a.values)
    assert bp.supported(a.array[:32], a.array)


def test_a_feature_of_a_later_cublaslt_is_named_or_worked_around(gpu, fresh_cache, monkeypatch):
    monkeypatch.setattr(engine_for(0)._vetter, "version", 120804)
    new = Maker(gpu)
    a, b = new.random((5, 1, 160, 24)), new.random((1, 6, 24, 136))
    with pytest.raises(bp.UnsupportedError, match=r"needs cuBLASLt 12\.9\.0.*pip install"):
        bp.matmul(a.array, b.array, strategy="pointer_array")
    assert_product(gpu.host(bp.matmul(a.array, b.array)), a.values, b.values)


def test_running_out_of_memory_is_clear_and_passes(cupy_gpu):
    """A scale for a whole array needs the whole result as scratch: 256 GiB here."""
    cupy, side = cupy_gpu.xp, 1 << 18
    operands = bp.Spec((side, 16), "float32"), bp.Spec((16, side), "float32")
    plan = bp.plan_matmul(
        *operands, out=bp.Spec((side, side), "float32", scheme=bp.schemes.FP8_TENSOR)
    )
    assert plan.workspace_size > cupy.cuda.Device().mem_info[1]
    with pytest.raises(bp.CudaError, match=r"out of memory.*max_workspace"):
        plan._compiled.program.run({})  # its scratch is taken before any array is touched
    a = Maker(cupy_gpu).random((3, 16, 4099))
    found = bp.matmul(a.array, bp.batched_transpose(a.array), strategy="split_k")
    assert_product(cupy_gpu.host(found), a.values, a.values.mT)


LIVE_AT_EXIT = """
import sys
import blasplan as bp
from tests.backends import backend
sys.stderr = sys.stdout
lib = backend(sys.argv[1])
a = lib.array([[[1.0] * 4099] * 16] * 3, "float32")
plan = bp.plan_matmul(a, bp.batched_transpose(a), strategy="split_k")
out = plan(a, bp.batched_transpose(a))
work = lambda: [plan(a, bp.batched_transpose(a), out=out) for _ in range(30)]
work()
graph = lib.capture(lib.stream(), work)
graph()
print("done")
"""


@pytest.mark.parametrize("name", ["cupy", "torch-cuda"])
def test_the_interpreter_exits_cleanly_with_plans_graphs_and_replays(cupy_gpu, name):
    assert python("-c", LIVE_AT_EXIT, name) == "done\n"
