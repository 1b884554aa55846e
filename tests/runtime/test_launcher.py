"""The compiled launcher, against a stand-in for the driver and cuBLASLt that records each call."""

import ctypes
import struct
from ctypes import CFUNCTYPE, c_int, c_void_p

import numpy as np
import pytest

import blasplan as bp
from blasplan.problem.roles import SLOTS
from blasplan.runtime._driver import FUNCTION_NAMES, ContextScope, Driver
from blasplan.runtime._launch import Function, KernelLaunch, Repeat
from blasplan.runtime._matmul import Descriptors, Matmul
from blasplan.runtime._program import CudaProgram, Launcher
from blasplan.runtime._replay import Recorder

CONTEXT, HANDLE, POOL, RECORDER, STREAM, SCRATCH = 11, 12, 13, 14, 15, 0x700000
GREEN = 16  # a context, and a stream
POINTERS = {"a": 0x1000, "b": 0x2000, "out": 0x3000, "bias": 0x4000, "alpha": 0x5000}
A, B, OUT, BIAS, ALPHA = (SLOTS.index(name) for name in POINTERS)
KEPT = []  # whatever is destroyed late still calls its stand-in
NOWHERE, FIRST_BUFFER = (-1, 0), len(SLOTS)
_ARITIES = {
    "cublasLtMatmul": 16,
    "cublasLtMatmulAlgoCheck": 8,
    "cublasLtMatrixLayoutCreate": 5,
    "cuGraphAddKernelNode": 5,
}
NOTED = ("cuCtxPushCurrent", "cuCtxPopCurrent", "cuStreamBeginCapture")
SCALE_TYPES = {"f": 0, "d": 1, "e": 2, "F": 4, "D": 5, "i": 10}


def put(address, value):
    c_void_p.from_address(address).value = value


class StandIn:
    """`calls` has each function's name, with its arguments or what they pointed to at the time."""

    def __init__(self, pool=POOL):
        self.calls, self.failing, self.instances, self.layouts = [], None, 0, 0
        self.context, self.capturing, self.scalar_type = CONTEXT, 0, "f"
        self.pool, self.is_alone, self.needed = pool, True, 0
        self._callbacks = {name: self._callback(name) for name in FUNCTION_NAMES}
        KEPT.append(self)
        addresses = {name: ctypes.cast(f, c_void_p).value for name, f in self._callbacks.items()}
        self.driver = Driver(addresses, CONTEXT, self.fail)
        self.driver.handle = HANDLE
        self.recorder = Recorder(self.driver, RECORDER, lambda: self.is_alone, self.is_confined)
        self.launcher = Launcher(self.driver, self.recorder, self, lambda: self.context == GREEN)

    def is_confined(self, stream):
        return stream == GREEN

    def _callback(self, name):
        def function(*arguments):
            noted = getattr(self, name, lambda *_: () if name in NOTED else None)(*arguments)
            if noted is not None:
                self.calls.append((name, *noted))
            return 2 * (name == self.failing)

        return CFUNCTYPE(c_int, *[c_void_p] * _ARITIES.get(name, 4))(function)

    def names(self):
        return [name for name, *_ in self.calls]

    def run(self, steps, *, scratch=0, scalars=(1, 1, 1), times=1):
        program = CudaProgram(self.launcher, Repeat(steps), scratch, (256,) * bool(scratch))
        self.calls.clear()
        for _ in range(times):
            program.run(POINTERS, STREAM, scalars)
        return program

    def cuCtxGetCurrent(self, context, *_):
        put(context, self.context)

    def cuStreamIsCapturing(self, _, status, *__):
        c_int.from_address(status).value = self.capturing

    def cublasLtMatmulDescCreate(self, result, *_):
        put(result, 21)

    def cublasLtMatrixLayoutCreate(self, result, dtype, rows, *_):
        put(result, rows)
        self.layouts += 1

    def cublasLtMatrixLayoutDestroy(self, *_):
        self.layouts -= 1

    def cublasLtMatmulAlgoCheck(self, *arguments):
        put(arguments[-1] + 64, self.needed)

    def cuTensorMapReplaceAddress(self, tensor_map, address, *_):
        assert tensor_map % 128 == 0
        put(tensor_map, address)

    def cuStreamEndCapture(self, _, graph, *__):
        put(graph, 98)
        return ()

    def cuGraphCreate(self, graph, *_):
        put(graph, 98)

    def cuGraphAddKernelNode(self, node, graph, before, count, _):
        previous = c_void_p.from_address(before).value if count else None
        put(node, len(self.calls) + 1)
        return (previous,)

    def cuGraphInstantiateWithFlags(self, result, graph, *_):
        assert graph == 98
        put(result, 99)
        self.instances += 1

    def cuGraphExecDestroy(self, *_):
        self.instances -= 1

    def cuMemAllocFromPoolAsync(self, result, *rest):
        put(result, SCRATCH)
        return rest

    def cuMemFreeAsync(self, address, stream, *_):
        return address, stream

    def cublasLtMatmulDescSetAttribute(self, descriptor, key, value, size):
        return descriptor, key & 0xFFFFFFFF, c_void_p.from_address(value).value, size

    def cublasLtMatmul(self, handle, descriptor, alpha, a, la, b, lb, beta, c, lc, d, ld, *rest):
        dtype = np.dtype(self.scalar_type)
        alpha, beta = (
            x
            if x in POINTERS.values()
            else np.frombuffer(ctypes.string_at(x, dtype.itemsize), dtype)[0]
            for x in (alpha, beta)
        )
        assert (handle, descriptor, la, lb, lc, ld) == (HANDLE, 21, 22, 23, 25, 24)
        assert ctypes.string_at(rest[0], 64) == bytes(range(64))
        return alpha, a, b, beta, c, d, *rest[1:]

    def cuLaunchKernelEx(self, config, function, parameters, _):
        blocks, _, _, threads, _, _, _, stream = struct.unpack("7IP", ctypes.string_at(config, 40))
        self.config = struct.unpack("7IPPI", ctypes.string_at(config, 52))
        if function == 32:
            structs = [c_void_p.from_address(parameters + 8 * i).value for i in (1, 2)]
            return tuple(ctypes.string_at(address, 16) for address in structs)
        block = ctypes.string_at(c_void_p.from_address(parameters).value, 72)
        return function, blocks, threads, stream, *struct.unpack("d40x2P8s", block)

    def cuGraphLaunch(self, graph, stream, *_):
        assert (graph, stream) == (99, STREAM)
        return ()

    def fail(self, function, status):
        raise bp.CudaError(f"{function} gave {status}")

    def lend_to_capture(self, stream, size):
        return SCRATCH + size

    def run_with(self, stream, size, launch):
        launch(SCRATCH + 2 * size)

    def make_room(self):
        self.calls.append(("make_room",))

    def matmul(self, *more, workspace=NOWHERE, alpha=NOWHERE, host=True):
        addresses = [(B, 8), (A, 0), (OUT, 0), (OUT, 16), workspace, alpha, NOWHERE, *more]
        layouts = [(0, rows, 1, 1, []) for rows in (22, 23, 24, 25)]
        descriptors = Descriptors(self.driver, 68, SCALE_TYPES[self.scalar_type], [], layouts)
        size = 64 * (workspace != NOWHERE)
        return Matmul(descriptors, bytes(range(64)), addresses, size, size, host, host)


def kernel(target=OUT):
    return KernelLaunch(
        Function(31), [5], [256], [(A, 4), (target, 0)], struct.unpack("q", b"constant"), False
    )


@pytest.fixture
def cuda():
    yield StandIn()
    bp.set_replay(True)


@pytest.mark.parametrize(
    "letter, alpha, beta",
    [
        ("e", 1, 0),
        ("f", 0.5, -3),
        ("d", 0.1, 2),
        ("i", 7, -3),
        ("F", 1j, 2 - 1j),
        ("D", 0.1j, 2),
    ],
)
def test_cublaslt_gets_the_addresses_and_scalars_of_its_type(cuda, letter, alpha, beta):
    cuda.scalar_type = letter
    cuda.run([cuda.matmul(host=host) for host in (True, False)], scalars=(alpha, beta, 1))
    assert cuda.calls == [
        ("cublasLtMatmul", x, 0x2008, 0x1000, y, 0x3000, 0x3010, None, None, STREAM)
        for x, y in ((alpha, beta), (1, 0))
    ]


def test_the_bias_goes_into_the_descriptor_and_a_device_alpha_is_not_read(cuda):
    cuda.run([cuda.matmul((BIAS, 2, 8), alpha=(ALPHA, 0))])
    assert cuda.calls[0] == ("cublasLtMatmulDescSetAttribute", 21, 8, 0x4002, 8)
    assert cuda.calls[1][:2] == ("cublasLtMatmul", 0x5000)


def test_a_loop_moves_its_slots_on_and_back(cuda):
    cuda.run([Repeat([kernel()], 3, [(OUT, 32)]), kernel()], scalars=(2.5, 1, 1))
    assert cuda.calls == [
        ("cuLaunchKernelEx", 31, 5, 256, STREAM, 2.5, 0x1004, 0x3000 + step, b"constant")
        for step in (0, 32, 64, 0)
    ]


def test_scratch_is_taken_and_returned_in_stream_order(cuda):
    cuda.run([cuda.matmul(workspace=(FIRST_BUFFER, 0))], scratch=512)
    taken, used, returned = cuda.calls
    assert taken == ("cuMemAllocFromPoolAsync", 512, POOL, STREAM)
    assert used[-3:] == (SCRATCH + 256, 64, STREAM)
    assert returned == ("cuMemFreeAsync", SCRATCH, STREAM)


def test_a_capture_gets_scratch_of_its_own_and_is_never_recorded(cuda):
    cuda.capturing = 1
    cuda.run([kernel(FIRST_BUFFER)], scratch=512, times=40)
    assert {(name, call[-2]) for name, *call in cuda.calls} == {("cuLaunchKernelEx", SCRATCH + 768)}


@pytest.mark.parametrize(
    "failing, calls",
    [
        ("cuMemAllocFromPoolAsync", ["make_room", "cuMemAllocFromPoolAsync"]),
        ("cublasLtMatmul", ["cublasLtMatmul", "cuMemFreeAsync"]),
    ],
)
def test_a_failure_stops_the_steps_and_restores_the_context(cuda, failing, calls):
    cuda.context, cuda.failing = 77, failing
    with pytest.raises(bp.CudaError, match="gave 2"):
        cuda.run([cuda.matmul(), kernel()], scratch=512)
    assert cuda.names() == [
        "cuCtxPushCurrent",
        "cuMemAllocFromPoolAsync",
        *calls,
        "cuCtxPopCurrent",
    ]


def test_a_launch_stays_in_a_green_context_and_is_never_replayed_there(cuda):
    program = cuda.run([cuda.matmul()], times=40)
    cuda.context = GREEN
    cuda.calls.clear()
    for _ in range(40):
        program.run(POINTERS, STREAM)
    assert cuda.names() == ["cublasLtMatmul"] * 40


def test_a_stream_of_a_green_context_is_never_replayed(cuda):
    program = cuda.run([cuda.matmul()], times=0)
    for _ in range(40):
        program.run(POINTERS, GREEN)
    assert cuda.names() == ["cublasLtMatmul"] * 40


def test_a_call_that_recurs_is_recorded_once_and_runs_once_each_time(cuda):
    program = cuda.run([cuda.matmul()], times=40)
    start = cuda.names().index("cuCtxPushCurrent")
    assert cuda.calls[start + 2][-1] == RECORDER
    assert cuda.names() == [
        *["cublasLtMatmul"] * start,
        *["cuCtxPushCurrent", "cuStreamBeginCapture", "cublasLtMatmul"],
        *["cuStreamEndCapture", "cuCtxPopCurrent"],
        *["cuGraphLaunch"] * (40 - start),
    ]
    cuda.calls.clear()
    program.run(POINTERS | {"bias": 0x4010}, STREAM)
    program.run(POINTERS, STREAM + 1)
    program.run(POINTERS, STREAM, (2, 1, 1))
    bp.set_replay(False)
    program.run(POINTERS, STREAM)
    assert cuda.names() == ["cublasLtMatmul"] * 4


def test_recordings_are_bounded_and_can_be_dropped(cuda):
    program = cuda.run([kernel()])
    for step in range(1, 1200):
        for _ in range(40):
            program.run(POINTERS | {"a": 0x10000 + 16 * step}, STREAM)
    assert cuda.names().count("cuGraphAddKernelNode") > 512 >= cuda.instances > 0
    cuda.recorder.forget()
    assert cuda.instances == 0


def test_buffers_that_never_recur_are_never_recorded(cuda):
    program = cuda.run([cuda.matmul()])
    for step in range(1, 5000):
        program.run(POINTERS | {"a": 0x10000 + 16 * step}, STREAM)
    assert set(cuda.names()) == {"cublasLtMatmul"}


def test_beside_busy_threads_only_steps_that_need_no_capture_are_recorded(cuda):
    cuda.is_alone = False
    cuda.run([kernel(), cuda.matmul()], times=40)
    assert set(cuda.names()) == {"cuLaunchKernelEx", "cublasLtMatmul"}
    cuda.run([kernel(), kernel()], times=40)
    first = cuda.names().index("cuGraphAddKernelNode")
    assert [call[1] for call in cuda.calls[first : first + 2]] == [None, first + 1]  # in a chain
    assert "cuStreamBeginCapture" not in cuda.names() and cuda.names()[-1] == "cuGraphLaunch"


def test_a_gpu_without_pools_gets_its_scratch_from_python():
    cuda = StandIn(pool=0)
    cuda.run([kernel(FIRST_BUFFER)], scratch=512)
    assert [call[-2] for call in cuda.calls] == [SCRATCH + 1024 + 256]


def test_an_algorithm_that_does_not_suit_is_refused_and_leaks_nothing(cuda):
    cuda.needed = 65
    with pytest.raises(bp.UnsupportedError, match="does not suit"):
        cuda.matmul(workspace=(FIRST_BUFFER, 0))
    cuda.needed, cuda.failing = 0, "cublasLtMatmulAlgoCheck"
    with pytest.raises(bp.UnsupportedError, match="does not suit"):
        cuda.matmul()
    assert cuda.layouts == 0


def test_a_kernel_gets_its_geometry_and_its_structs(cuda):
    structs = [(b"0123456789abcdef", None), (bytes(8) + b"the rest" + bytes(112), (B, 16))]
    cuda.run([KernelLaunch(Function(32), [4, 3, 2], [32, 5], [], [], True, 70000, [2], structs)])
    *geometry, _, _, count = cuda.config
    assert (geometry, count) == ([4, 3, 2, 32, 5, 1, 70000], 2)
    assert cuda.calls[0][1:] == (b"0123456789abcdef", struct.pack("P", 0x2010) + b"the rest")


def test_a_table_ends_the_parameter_and_is_never_replayed(cuda):
    table, slot = ctypes.create_string_buffer(32000), SLOTS.index("offsets")
    steps = KernelLaunch(
        Function(31), [4], [32], [(A, 0), (B, 0)], [], True, table=(slot, len(table))
    )
    program = CudaProgram(cuda.launcher, steps, 0, ())
    for turn in range(40):
        table.value = b"turn %03d" % turn
        program.run(POINTERS | {"offsets": ctypes.addressof(table)}, STREAM)
        assert cuda.calls[-1][0] == "cuLaunchKernelEx" and cuda.calls[-1][-1] == table.value


def test_a_scope_pops_its_context_whatever_happens(cuda):
    with pytest.raises(KeyboardInterrupt), ContextScope(cuda.driver):
        raise KeyboardInterrupt
    assert cuda.names() == ["cuCtxPushCurrent", "cuCtxPopCurrent"]
