"""The kernels for lists compile for each generation of GPU, and keep their state in registers."""

import pytest

import blasplan as bp
from blasplan.lists import calls

from ..quantized_problems import planning_for
from .test_tiled_kernels import GENERATIONS, faults_of

DTYPES = "float16", "bfloat16", "float32", "float64", "complex64", "complex128"


def spec(shape, dtype, **more):
    return bp.Spec(shape, dtype, device="cpu", **more)


def aligned(dtype):
    return [spec((64, 64), dtype)], [bp.adjoint(spec((64, 64), dtype))], {}


def odd(dtype):
    return [spec((33, 35), dtype)], [spec((35, 37), dtype)], {}


def strided(dtype):
    a, b, out = (spec((33, 33), dtype, strides=x) for x in ((2, 99), (99, 3), (1, 33)))
    return [a], [b], {"out": [out], "c": [spec(33, dtype)], "alpha": spec((), "float32")}


def launches_of(capability, a, b, arguments):
    with planning_for(capability):
        lists, shared = calls.read(a, b, arguments)
        tables = calls.prepare(lists, lists.call(0, shared, True)).tables
    return [loaded.schedule.steps[0].launch() for *_, loaded in tables]


@pytest.mark.parametrize("use", [aligned, odd, strided])
@pytest.mark.parametrize("dtype", DTYPES)
def test_hopper_has_room_for_every_block_that_is_planned(dtype, use):
    (launch,) = launches_of((9, 0), *use(dtype))
    assert faults_of(launch.source, (9, 0)) == []


@pytest.mark.parametrize("capability", [x for x in GENERATIONS if x != (9, 0)], ids=str)
def test_other_gpus_spill_nothing(capability):
    """Each type meets one layout. The compiler may settle for one block on an SM, and the split
    mainloop has a frame for special values."""
    uses = [aligned, odd, strided]
    each = [uses[i % 3](dtype) for i, dtype in enumerate(DTYPES, GENERATIONS.index(capability))]
    sources = [launch.source for call in each for launch in launches_of(capability, *call)]
    assert len(sources) == len(DTYPES)
    for source in sources:
        faults = faults_of(source._replace(blocks_per_sm=1), capability)
        assert [x for x in faults if "frame" not in x or source.name != "split_list"] == []


@pytest.mark.parametrize("use", [odd, strided])
def test_the_launcher_fills_the_parameter_that_the_kernel_declares(use):
    from blasplan.engines.cuda import compiler

    (launch,) = launches_of((9, 0), *use("float64"))
    options = compiler.options_for(launch.source, (9, 0))
    ptx, _ = compiler.compiled(launch.source.text(), options, "PTX")
    size = 8 * (6 + len(launch.addresses) + len(launch.words)) + launch.table[1]
    assert f"_list_param_0[{size}]".encode() in ptx


def test_a_gpu_without_tensor_cores_runs_ordinary_products():
    a, b, _ = odd("float32")
    with planning_for((7, 5)):
        assert "list" not in [step.kind for step in bp.plan_grouped_matmul(a, b).steps]
