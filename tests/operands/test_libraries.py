"""What a library's registration says, and the devices and streams that it is told of."""

from types import SimpleNamespace

import numpy as np
import pytest

import blasplan as bp
from blasplan.operands import libraries

from ..layouts import Maker
from ..reference import assert_product, random


@pytest.fixture
def register(monkeypatch):
    """Registers a new class that holds a NumPy array, for one test."""
    monkeypatch.setattr(libraries, "_libraries", dict(libraries._libraries))

    class Held:
        def __init__(self, array):
            self.array = array

    def view(x):
        return libraries.library_of(np.ndarray).view(x.array)

    def empty(like, shape, dtype, stream):
        return Held(np.empty(shape, dtype))

    def register(**keywords):
        bp.register_array_library(Held, **{"view": view, "empty": empty, **keywords})
        return Held

    return register


def test_another_device_is_named_before_another_library(register):
    x = np.ones((4, 4), "float32")
    held = register(view=lambda _: bp.ArrayView(256, (4, 4), (4, 1), "float32", "cuda:0"))(x)
    with pytest.raises(ValueError, match="b is on cpu, but a is on cuda:0"):
        bp.matmul(held, x)


def test_idle_memory_is_asked_of_every_library_that_can_give_it(register):
    asked = []
    register(release=asked.append)
    libraries.release_idle_memory(0)
    assert asked == [0]


def test_any_library_may_be_read_by_its_attributes(register):
    cls = register(view=None, shortcuts=libraries.Shortcuts(has_attributes=True))
    cls.__getattr__ = lambda x, name: getattr(x.array, name)
    cls.data = property(lambda x: SimpleNamespace(ptr=x.array.ctypes.data, device_id=-1))
    a = random(np.random.default_rng(0), (4, 6), "float32")
    assert_product(bp.matmul(cls(a), cls(a.T)).array, a, a.T)


def test_a_registration_while_a_type_is_being_learnt_takes_effect(register):
    def is_ordinary(cls):  # asked while the type is learnt, when another thread might register
        register(written=written.append)
        return False

    torch = pytest.importorskip("torch", reason="torch is not installed")
    cls = register(is_lazy=bool, shortcuts=libraries.Shortcuts(is_ordinary=is_ordinary))
    cls.__dlpack_c_exchange_api__, written = torch.Tensor.__dlpack_c_exchange_api__, []
    a, out = cls(np.ones((2, 2))), cls(np.empty((2, 2)))
    bp.plan_matmul(a, bp.Spec((2, 2), "float64"))
    bp.matmul(a, a, out=out)
    assert written == [(out,)]


def test_cuda_without_an_ordinal_is_the_current_gpu(monkeypatch):
    monkeypatch.setattr(libraries, "_current_gpu", None)
    libraries.register_current_gpu(lambda: 3)
    devices = [bp.Spec(4, "float32", device=name).device for name in ("cuda", "cuda:0", 1, "cpu")]
    assert devices == ["cuda:3", "cuda:0", "cuda:1", "cpu"]


@pytest.mark.parametrize("allocates", [False, True])
@pytest.mark.parametrize("handle", [1, 2])
def test_the_handles_of_the_default_streams(gpu, handle, allocates):
    new = Maker(gpu)
    a, b, out = new.random((2, 40, 24)), new.random((24, 16)), new.poisoned((2, 40, 16))
    gpu.synchronize()
    with gpu.using(gpu.stream()):
        for _ in range(4):  # results are freed, and their memory is handed out again
            found = bp.matmul(a.array, b.array, out=None if allocates else out.array, stream=handle)
    gpu.synchronize()
    assert_product(gpu.host(found), a.values, b.values)


def reserved(gpu):
    if hasattr(gpu, "torch"):
        return gpu.torch.cuda.memory_reserved()
    return gpu.xp.get_default_memory_pool().total_bytes()


def test_idle_memory_goes_back_but_not_during_a_capture(gpu):
    new, size = Maker(gpu), 64 << 20
    a, out = new.random((16, 16)), new.poisoned((16, 16))
    library = libraries.library_of(type(a.array))
    library.release(0)
    library.empty(a.array, (size,), "uint8", None)
    before = reserved(gpu)
    library.release(0)
    assert reserved(gpu) < before

    def work():
        bp.matmul(a.array, a.array, out=out.array)
        library.release(0)

    library.empty(a.array, (size,), "uint8", None)
    gpu.synchronize()
    gpu.capture(gpu.stream(), work)()
    gpu.synchronize()
    assert_product(out.read(), a.values, a.values)
