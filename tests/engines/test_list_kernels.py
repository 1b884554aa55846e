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


def launch_of(capability, a, b, arguments):
    with planning_for(capability):
        lists, shared = calls.read(a, b, arguments)
        ((*_, loaded),) = calls.prepare(lists, lists.call(0, shared, True)).tables
    return loaded.schedule.steps[0].launch()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("capability", GENERATIONS, ids=str)
def test_every_type_compiles_without_spills(capability, dtype):
    """Hopper has every layout. On the others, each type meets one."""
    uses, turn = [aligned, odd, strided], GENERATIONS.index(capability) + DTYPES.index(dtype)
    for use in uses if capability == (9, 0) else [uses[turn % 3]]:
        assert faults_of(launch_of(capability, *use(dtype)).source, capability) == [], use


@pytest.mark.parametrize("use", [odd, strided])
def test_the_launcher_fills_the_parameter_that_the_kernel_declares(use):
    from blasplan.engines.cuda import compiler

    launch = launch_of((9, 0), *use("float64"))
    options = compiler.options_for(launch.source, (9, 0))
    ptx, _ = compiler.compiled(launch.source.text(), options, "PTX")
    size = 8 * (6 + len(launch.addresses) + len(launch.words)) + launch.table[1]
    assert f"_list_param_0[{size}]".encode() in ptx


def test_a_gpu_without_tensor_cores_runs_ordinary_products():
    a, b, _ = odd("float32")
    with planning_for((7, 5)):
        assert "list" not in [step.kind for step in bp.plan_grouped_matmul(a, b).steps]
