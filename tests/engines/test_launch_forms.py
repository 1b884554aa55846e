"""All that a launch can ask for, on a real GPU: a grid, clusters, shared memory and structs."""

import numpy as np
import pytest

from blasplan.engines import engine_for
from blasplan.problem.roles import SLOTS
from blasplan.runtime._launch import Function, KernelLaunch
from blasplan.runtime._program import CudaProgram

SHARED = 100_000
TEXT = r"""
struct Args { double scalars[6]; int *out; long long last; };
struct Pair { int x, y; };
struct alignas(128) Map { char bytes[128]; };
extern "C" __global__ void probe(Args args, Pair pair, const __grid_constant__ Map map) {
    extern __shared__ __align__(128) int tile[];
    unsigned at = __cvta_generic_to_shared(tile), barrier = at + 512, across;
    if (threadIdx.x != 3 || threadIdx.y != 1 || threadIdx.z != 2) return;
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;"
                 "mbarrier.arrive.expect_tx.shared.b64 _, [%0], 16;"
                 "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%1], [%2, {%3, 0}], [%0];"
                 "{ .reg .pred p; WAIT: mbarrier.try_wait.parity.shared.b64 p, [%0], 0;"
                 " @!p bra WAIT; }" :: "r"(barrier), "r"(at), "l"(&map), "r"(4) : "memory");
    asm("mov.u32 %0, %%cluster_nctaid.x;" : "=r"(across));
    ((volatile int *)tile)[args.last] = tile[1];
    int *out = args.out + 3 * ((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x);
    out[0] = across, out[1] = pair.x * pair.y, out[2] = ((volatile int *)tile)[args.last];
}
"""


def binary():
    pytest.importorskip("nvmath.bindings", reason="needs the extra [cu13] or [cu12]")
    from blasplan.engines.cuda import compiler

    return compiler.compiled(TEXT, [b"-arch=sm_90a"])[0]


def test_the_probe_compiles():
    assert binary().startswith(b"\x7fELF")


def test_a_kernel_gets_all_that_it_asks_for_launched_or_replayed(cupy_gpu):
    from blasplan.engines.cuda.loader import encoded, load_function

    cupy, engine = cupy_gpu.xp, engine_for(0)
    if engine.machine.capability != (9, 0):
        pytest.skip("the probe is written for Hopper")
    a = cupy.arange(8, dtype="int32") * 10
    out = cupy.empty((4 * 3 * 2, 3), "int32")
    with engine.planning():
        function = Function(load_function(binary(), "probe", SHARED))
        tensor_map = encoded(4, (8, 1), (32,), (4, 1), False)
    structs = [(np.int32([6, 7]).tobytes(), None), (tensor_map, (SLOTS.index("a"), 0))]
    addresses, words = [(SLOTS.index("out"), 0)], [SHARED // 4 - 1]
    step = KernelLaunch(
        function, (4, 3, 2), (5, 2, 3), addresses, words, False, SHARED, (2,), structs
    )
    program, replays = CudaProgram(engine.launcher, step, 0, ()), engine.recorder.replays
    for _ in range(30):
        out.fill(-1)
        program.run({"a": a.data.ptr, "out": out.data.ptr})
        assert out.tolist() == [[2, 42, 50]] * len(out)
    assert engine.recorder.replays > replays
