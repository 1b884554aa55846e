"""Arrays that only speak DLPack or the CUDA array interface."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import blasplan as bp
from blasplan.operands import foreign

from ..layouts import Maker
from ..reference import assert_product, random


class Packet:
    """It has DLPack's two methods, and no shape or dtype."""

    def __init__(self, array):
        self._array, self.streams = array, []

    def __dlpack__(self, **keywords):
        self.streams.append(keywords["stream"])
        return self._array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class OldPacket(Packet):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


def interface_of(array, **changes):
    return SimpleNamespace(
        __cuda_array_interface__=array.__cuda_array_interface__ | changes, owner=array
    )


def new(*shape, dtype="float32"):
    return random(np.random.default_rng(shape), shape, dtype)


@pytest.mark.parametrize("kind", [Packet, OldPacket])
@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64"])
def test_every_array_of_a_call_may_be_a_packet(engine, kind, dtype):
    a, b, bias = new(3, 10, 8, dtype=dtype), new(6, 8, dtype=dtype), new(6, dtype=dtype)
    out, up = engine.poisoned((3, 6, 5), dtype).swapaxes(1, 2), engine.array
    given = kind(out)
    found = bp.matmul(
        kind(up(a)[:, 1::2]), bp.transpose(kind(up(b))), bias=kind(up(bias)), out=given
    )
    assert found is given
    assert_product(engine.host(out), a[:, 1::2], b.T, plus=bias, twice=True)


def test_a_result_is_of_the_known_library_or_must_be_given(lib):
    a, b = new(4, 8), new(8, 6)
    x, y = lib.array(a), lib.array(b)
    for pair in (Packet(x), y), (x, Packet(y)):
        found = bp.matmul(*pair)
        assert type(found) is type(x)
        assert_product(lib.host(found), a, b)
    with pytest.raises(TypeError, match=r"cannot allocate a .*Packet.* needs out="):
        bp.matmul(Packet(x), Packet(y))
    out = lib.poisoned((4, 6), "float32")
    bp.plan_matmul(Packet(x), Packet(y))(Packet(x), Packet(y), out=out)
    assert_product(lib.host(out), a, b)


def test_packets_hold_indices_and_packed_weights():
    x, q = new(6, 32), bp.quantize(new(2, 8, 32), bp.schemes.Q4_0)
    packed = bp.Quantized(Packet(q.values), Packet(q.scales), q.scheme, dtype=q.dtype)
    found = bp.matmul(x, bp.batched_transpose(packed), offsets=Packet(np.array([2, 6])))
    w = bp.dequantize(q)
    assert_product(found[:2], x[:2], w[0].T)
    assert_product(found[2:], x[2:], w[1].T)


def test_types_that_numpy_cannot_export(torch_lib):
    a = new(8, 16, dtype="bfloat16")
    x, out = torch_lib.array(a), torch_lib.poisoned((8, 8), "bfloat16")
    bp.matmul(Packet(x), Packet(x.T), out=Packet(out))
    assert_product(torch_lib.host(out), a, a.T)


def test_a_gradient_is_not_lost_beside_a_packet(torch_lib):
    x = torch_lib.array(new(4, 4))
    with pytest.raises(TypeError, match=r"Packet.*one library"):
        bp.matmul(Packet(x), x.clone().requires_grad_())


@pytest.mark.parametrize("name", ["out", "a_sum", "workspace"])
def test_a_read_only_export_is_read_and_never_written(name):
    a, target = new(4, 4), np.zeros((4, 4) if name == "out" else 4, np.float32)
    a.flags.writeable = target.flags.writeable = False
    assert_product(bp.matmul(Packet(a), a), a, a)
    with pytest.raises(ValueError, match=f"{name} (is read-only|must be .* writable)"):
        bp.matmul(a, a, **{name: Packet(target)})
    with pytest.raises(bp.UnsupportedError, match="cannot export"):
        bp.matmul(a, a, **{name: OldPacket(target)})
    assert not target.any()


def test_an_export_that_is_a_copy_is_no_output_and_lives_through_the_call():
    class Copying(Packet):
        def __dlpack__(self, **keywords):
            return self._array.__dlpack__(**keywords, copy=True)

    a = new(64, 64)
    assert_product(bp.matmul(Copying(a), Copying(-a), out=np.empty_like(a)), a, -a)
    with pytest.raises(ValueError, match="out is read-only"):
        bp.matmul(a, a, out=Copying(np.empty_like(a)))


def test_overlap_is_seen_and_nothing_is_kept():
    a = new(16, 16)
    x = a.copy()
    bp.matmul(Packet(x), Packet(x), out=Packet(x))
    assert_product(x, a, a)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_what_a_packet_cannot_be():
    a = new(4, 4)
    with pytest.raises(bp.UnsupportedError, match="b has dtype int16"):
        bp.matmul(a, Packet(a.astype(np.int16)))
    with pytest.raises(bp.UnsupportedError, match="b is on a device of DLPack's type 10"):
        bp.matmul(a, SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (10, 0)))
    with pytest.raises(TypeError, match="no unused capsule"):
        bp.matmul(a, SimpleNamespace(__dlpack__=dict, __dlpack_device__=lambda: (1, 0)))


@pytest.fixture
def on_a_mock_gpu(monkeypatch):
    """Describes a host array as if it were on GPU 0, whose orderings are only recorded."""
    orders = []
    gpus = SimpleNamespace(owner=lambda x: 0 if x else None, order=lambda *x: orders.append(x))
    monkeypatch.setattr(foreign, "_gpus", lambda: gpus)

    def describe(array, **changes):
        found = SimpleNamespace(__cuda_array_interface__=array.__array_interface__ | changes)
        return foreign.export(found, "x")

    return describe, orders


def test_what_an_interface_says(on_a_mock_gpu):
    describe, _ = on_a_mock_gpu
    a = new(4, 6)
    assert describe(a).view == (a.ctypes.data, (4, 6), (6, 1), "float32", 0, False, False, False)
    assert describe(a.T).view.strides == [1, 6]
    assert describe(a, data=(256, True)).view.readonly
    assert describe(a[:0], data=(0, False)).view.device is None
    for changes, error, match in (
        ({"stream": 0}, ValueError, "the stream 0"),
        ({"mask": a}, TypeError, "mask"),
        ({"strides": (24, 2)}, bp.UnsupportedError, "whole elements"),
        ({"data": (0, False)}, bp.UnsupportedError, "no GPU's memory"),
    ):
        with pytest.raises(error, match=match):
            describe(a, **changes)


def test_only_other_streams_are_ordered_and_both_ways(on_a_mock_gpu):
    describe, orders = on_a_mock_gpu
    exports = [describe(new(2), stream=stream) for stream in (None, 640, 1, 2)]
    assert (foreign.own_stream(exports), foreign.own_stream(exports[:1])) == (640, 0)
    foreign.before(exports, 0, 640)
    foreign.after(exports, 0, 0)
    assert orders == [(0, 1, 640), (0, 2, 640), (0, 1, 640), (0, 1, 2)]


def test_an_interface_with_strides_and_read_only(cupy_gpu):
    maker = Maker(cupy_gpu)
    a, b, out = maker.random((24, 40)), maker.random((24, 16)), maker.poisoned((40, 16))
    x, y = interface_of(a.array.T), interface_of(b.array, data=(b.array.data.ptr, True))
    bp.matmul(x, y, out=interface_of(out.array))
    assert_product(out.read(), a.values.T, b.values)
    with pytest.raises(ValueError, match="out is read-only"):
        bp.matmul(x, y, out=interface_of(out.array, data=(out.array.data.ptr, True)))
    empty = interface_of(a.array[:0, :0], data=(0, False))
    assert bp.matmul(empty, empty, out=empty) is empty
    host = np.zeros((40, 16), np.float32)
    with pytest.raises(bp.UnsupportedError, match="no GPU's memory"):
        bp.matmul(x, y, out=interface_of(out.array, data=(host.ctypes.data, False)))


SLOW_COPY = """
extern "C" __global__ void slow_copy(const float *from, float *to, int count) {
    for (long long start = clock64(); clock64() - start < 100000000;) {}
    for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}"""


@pytest.fixture
def slow_copy(cupy_gpu):
    """It copies on a stream only after about 50 ms, so whatever does not wait sees old values."""
    cupy, kernel = cupy_gpu.xp, cupy_gpu.xp.RawKernel(SLOW_COPY, "slow_copy")
    kernel.compile()

    def copy(source, target, stream):
        pointers = [np.uint64(x.__cuda_array_interface__["data"][0]) for x in (source, target)]
        with cupy.cuda.Stream.from_external(stream):
            kernel((1,), (256,), (*pointers, np.int32(source.size)))

    return copy


@pytest.mark.parametrize("launched_on", ["its own", "a given one", "CuPy's"])
def test_numba_arrays_from_other_streams(numba_gpu, cupy_gpu, slow_copy, launched_on):
    cuda, values = numba_gpu.cuda, [new(48, 32), new(32, 40)]
    made = [cupy_gpu.stream() for _ in range(4)]  # which, unlike Numba's own, stream 0 ignores
    streams = [cuda.external_stream(stream.ptr) for stream in made]
    sources = [cuda.to_device(x) for x in values]
    a, b = [cuda.to_device(0 * x, stream) for x, stream in zip(values, streams, strict=False)]
    out = cuda.to_device(np.full((48, 40), np.nan, np.float32), streams[2])
    arguments = {
        "its own": {},
        "a given one": {"stream": streams[3]},
        "CuPy's": {"alpha": cupy_gpu.array(1, "float32")},
    }[launched_on]
    bp.matmul(a, b, out=out, **arguments)  # loading a kernel would synchronise
    cuda.synchronize()

    slow_copy(sources[1], b, made[1])
    a.copy_to_device(sources[0], streams[0])
    assert bp.matmul(a, b, out=out, **arguments) is out
    assert not made[1].done
    cupy_gpu.xp.cuda.runtime.memsetAsync(a.__cuda_array_interface__["data"][0], 0, 64, made[0].ptr)
    found = out.copy_to_host(stream=streams[2])
    streams[2].synchronize()
    assert_product(found, *values)


def test_numba_arrays_on_the_default_stream(numba_gpu):
    cuda, a, b = numba_gpu.cuda, new(3, 20, 12, dtype="float64"), new(9, 12, dtype="float64")
    x, y = cuda.to_device(a), cuda.to_device(np.asfortranarray(b))
    out = bp.matmul(x, bp.transpose(y), out=cuda.device_array((3, 20, 9)))
    assert_product(out.copy_to_host(), a, b.T)
    with pytest.raises(TypeError, match="needs out="):
        bp.matmul(x, bp.transpose(y))


def test_a_packet_is_told_the_stream_to_order(cupy_gpu, slow_copy):
    a, (theirs, ours) = new(32, 32), [cupy_gpu.stream() for _ in range(2)]
    source, x, out = cupy_gpu.array(a), cupy_gpu.array(0 * a), cupy_gpu.array(0 * a)
    packet = Packet(x)
    bp.matmul(packet, source, out=out)
    assert packet.streams[-1] == 1
    cupy_gpu.synchronize()
    with theirs:
        slow_copy(source, x, theirs)
        bp.matmul(packet, source, out=out, stream=ours)
    assert packet.streams[-1] == ours.ptr
    ours.synchronize()
    assert_product(cupy_gpu.host(out), a, a)
