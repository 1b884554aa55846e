"""Indexing, moving and copying a `Quantized`."""

import copy
import pickle
import sys
from dataclasses import replace

import numpy as np
import pytest

import blasplan as bp
from blasplan import schemes as s

from ..backends import backend
from ..quantized_problems import NAMED, SCHEMES, each
from ..stored_arrays import assert_stands_for, quantized, random_arrays, random_quantized

HOST = backend("numpy")
SHAPE = (4, 3, 16, 64)
ALL = slice(None)
VIEWS = [
    2, -1, np.int64(1), slice(1, 3), slice(None, None, 2), slice(2, 2), (1, -2), (ALL, 0), (), ...,
    None, (0, None), (1, ...), (..., 2, ALL, ALL), (..., None, ALL, ALL), (0, 1, ALL, ALL),
]  # fmt: skip
GATHERS = [
    [3, 0, 0], (ALL, [2, 1]), ([0, 3], [1, 2]), ([1, 2], None, 0), np.array([[0, 1], [3, 2]]),
    np.array([True, False, False, True]),
]  # fmt: skip


def parts(q):
    return [x for x in (q.values, q.scales, q.global_scale, q.zero_points) if x is not None]


def assert_indexes(q, numbers):
    for index in (*VIEWS, *GATHERS, slice(None, None, -1)):
        assert_stands_for(HOST, q[index], numbers[index])
        assert (q[index].scheme, q[index].dtype) == (q.scheme, q.dtype)
    for index in VIEWS:
        for part, whole in zip(parts(q[index]), parts(q), strict=True):
            assert np.shares_memory(part, whole) or not part.size


@pytest.mark.parametrize("scheme", each(SCHEMES))
def test_every_scheme_is_indexed_as_its_numbers_are(scheme):
    assert_indexes(*random_quantized(HOST, scheme, SHAPE, zero_points="int8"))


@pytest.mark.parametrize(
    ("scheme", "shape", "changes"),
    [
        (s.FP8_TENSOR, SHAPE, {"scales": (1,), "zero_points": (1,) * 5}),
        (s.FP8_MATRIX, SHAPE, {"scales": (4, 3), "zero_points": (4, 3, 1)}),
        (s.INT8_ROW, SHAPE, {"scales": (4, 3, 16), "zero_points": (4, 3, 16)}),
        (s.Q4_0, SHAPE, {"values": (4, 3, 16, 2, 16)}),
        (s.Q8_0, (4, 3, 16, 32), {"values": (4, 3, 16, 1, 32), "zero_points": (4, 3, 16)}),
        (s.NVFP4, SHAPE, {"global_scale": (1,), "values": (4, 3, 16, 4, 8)}),
    ],
    ids=str,
)
def test_every_form_of_the_arrays(scheme, shape, changes):
    arrays, numbers = random_arrays(scheme, shape, zero_points="float16")
    arrays |= {name: arrays[name].reshape(form) for name, form in changes.items()}
    assert_indexes(quantized(HOST, arrays, scheme), numbers)


@pytest.mark.parametrize(("batch", "form"), [((4, 1), (4,)), ((1, 1), ()), ((1,), (1,) * 5)])
def test_scales_without_their_batch_axes_of_length_1(batch, form):
    arrays, numbers = random_arrays(s.FP8_MATRIX, (*batch, 8, 16))
    q = quantized(HOST, arrays | {"scales": arrays["scales"].reshape(form)}, s.FP8_MATRIX)
    for index in (-1, (..., 0, ALL, ALL), [0, 0]):
        assert_stands_for(HOST, q[index], numbers[index])


@pytest.mark.parametrize("name", ["FP8_ROW", "MXFP4-words"])
def test_every_library_gathers_types_that_it_cannot_compute_with(lib, name):
    q, numbers = random_quantized(lib, SCHEMES[name], SHAPE)
    picks = np.array([3, 0, 0], np.int32)
    assert_stands_for(lib, q[lib.array(picks)], numbers[picks])
    assert_stands_for(lib, q[:, [2, 1]], numbers[:, [2, 1]])
    view = q[1:3]
    assert_stands_for(lib, view, numbers[1:3])
    q.scales[1:3].view(lib.array([0], "uint8").dtype)[...] = 0
    assert not lib.host(view.scales).view(np.uint8).any()


def test_length_and_iteration():
    q, numbers = random_quantized(HOST, s.Q4_0, (3, 8, 32))
    assert len(q) == 3 and q[:0]
    for expert, expected in zip(q, numbers, strict=True):
        assert_stands_for(HOST, expert, expected)
    with pytest.raises(TypeError, match="no batch axis"):
        list(q[0])


@pytest.mark.parametrize("shape", [(64,), (8, 64)])
def test_a_new_axis(shape):
    q, numbers = random_quantized(HOST, s.Q4_0, shape, zero_points="uint8")
    assert_stands_for(HOST, q[None], numbers[None])


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ((0, 0), "only the batch axes"),
        ((..., 0), "only the batch axes"),
        ((ALL, slice(4)), "only the batch axes"),
        ((..., None), "only the batch axes"),
        ((ALL, [0, 1]), "only the batch axes"),
        ((0, ALL, ALL, ALL), "has rank 3"),
        ((..., 0, ...), "one ellipsis"),
        (np.ones((3, 8), bool), "too many indices"),
        (3, "out of bounds"),
    ],
)
def test_indices_that_are_refused(index, message):
    with pytest.raises(IndexError, match=message):
        random_quantized(HOST, s.INT8_ROW, (3, 8, 32))[0][index]


def test_specs_are_neither_indexed_nor_moved():
    q = bp.Quantized(
        bp.Spec((2, 4, 8), "int8"), bp.Spec((2, 4), "float32"), s.INT8_ROW, dtype="half"
    )
    for call in (lambda: q[0], lambda: q.to("cpu")):
        with pytest.raises(TypeError, match="its values are a Spec"):
            call()


def test_to_its_own_device_copies_nothing(lib):
    q, _ = random_quantized(lib, s.NVFP4, SHAPE, zero_points="int8")
    for device in (lib.device, q.values.device):
        assert all(x is y for x, y in zip(parts(q.to(device)), parts(q), strict=True))


def test_to_a_dtype_changes_no_array(lib):
    q, _ = random_quantized(lib, s.Q4_0, SHAPE, zero_points="float32")
    own = lib.array([0], "float16").dtype
    for found in (q.to(own), q.to("float16"), q.to(dtype=np.float16), q.to(lib.device, own)):
        assert (found.dtype, found.shape, found.scheme) == ("float16", q.shape, q.scheme)
        assert all(x is y for x, y in zip(parts(found), parts(q), strict=True))
    assert q.dtype == "float32"
    with pytest.raises(TypeError, match="stands for one of"):
        q.to(lib.array([0], "int8").dtype)
    with pytest.raises((TypeError, ValueError), match="device is"):
        q.to(q.scales)


def test_numpy_needs_cupy_for_a_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match="need CuPy"):
        random_quantized(HOST, s.Q4_0, SHAPE)[0].to("cuda:0")


def test_to_a_gpu_and_back(gpu):
    is_torch = hasattr(gpu, "torch")
    host = backend("torch-cpu") if is_torch else HOST
    arrays, numbers = random_arrays(s.NVFP4, SHAPE, zero_points="bfloat16")
    placed = {name: host.array(x) for name, x in arrays.items()}
    placed["scales"] = host.array(arrays["scales"].swapaxes(2, 3)).swapaxes(2, 3)
    q = bp.Quantized(**placed, scheme=s.NVFP4, dtype="float32")
    there = q.to("cuda", non_blocking=True)
    assert_stands_for(gpu, there, numbers)
    back = there.to("cpu")
    assert_stands_for(host, back, numbers)
    strides = [x.scales.stride() if is_torch else x.scales.strides for x in (q, there, back)]
    assert strides[0] == strides[1] == strides[2]


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q))]
)
@pytest.mark.parametrize("scheme", each(NAMED))
def test_copies_keep_every_array(scheme, clone):
    q, numbers = random_quantized(HOST, scheme, (2, 16, 64), zero_points="uint8")
    found = clone(q)
    assert_stands_for(HOST, found, numbers)
    assert_stands_for(HOST, found[1], numbers[1])
    assert np.shares_memory(found.zero_points, q.zero_points) == (clone is copy.copy)


def test_a_subclass_can_be_copied():
    class Labelled(bp.Quantized):
        pass

    scheme = replace(s.INT8_ROW, scale="float16")
    arrays, numbers = random_arrays(scheme, (4, 8), zero_points="int8")
    q = Labelled(**arrays, scheme=scheme, dtype="float32")
    q.label = "up"
    assert_stands_for(HOST, q, numbers)
    assert_stands_for(HOST, copy.deepcopy(q), numbers)
    assert copy.deepcopy(q).label == "up"
