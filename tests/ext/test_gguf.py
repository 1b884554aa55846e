"""Tensors from a GGUF file as operands, against the numbers that the `gguf` package finds."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import blasplan as bp

from .. import reference as ref
from ..gguf_files import blasplan_gguf, gguf, random_blocks, write

QUANTIZED = ["Q4_0", "Q8_0", "MXFP4"]
PLAIN = ["F16", "BF16", "F32", "F64"]
UNKNOWN = ["IQ2_XXS", "TQ1_0"]
SHAPES = {"matrix": (24, 96), "experts": (3, 5, 64), "one block": (7, 32), "vector": (64,)}


def weights(shape):
    rng = np.random.default_rng(0)
    sizes = np.repeat(2 ** rng.uniform(-4, 4, (*shape[:-1], shape[-1] // 32)), 32, -1)
    return (rng.normal(size=shape) * sizes).astype(np.float32)


def encoded(name, shape):
    if name == "F64":
        return weights(shape).astype(np.float64)
    return gguf.quantize(weights(shape), gguf.GGMLQuantizationType[name])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    arrays = {
        f"{name} {label}": encoded(name, shape)
        for name in (*QUANTIZED, *PLAIN)
        for label, shape in SHAPES.items()
    }
    arrays |= {f"{name} matrix": random_blocks(name, (4, 256)) for name in UNKNOWN}
    return write(tmp_path_factory.mktemp("gguf") / "weights.gguf", arrays)


@pytest.fixture(scope="module")
def big_endian(tmp_path_factory):
    """The writer swaps arrays of floats, and leaves the floats within arrays of bytes to us."""
    arrays = {name: encoded(name, SHAPES["matrix"]) for name in (*QUANTIZED, *PLAIN)}
    for name, block in (("BF16", 2), ("Q4_0", 18), ("Q8_0", 34)):
        floats = arrays[name].reshape(-1, block)[:, :2]
        floats[:] = floats[:, ::-1].copy()
    path = write(tmp_path_factory.mktemp("gguf") / "big.gguf", arrays, "BIG")
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


@pytest.fixture(scope="module")
def tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def load(lib, tensor):
    """The tensor with its bytes in `lib`, and what it stands for."""
    numbers = gguf.dequantize(tensor.data, tensor.tensor_type)
    return tensor._replace(data=lib.array(tensor.data)), numbers


@pytest.mark.parametrize("kind", QUANTIZED)
@pytest.mark.parametrize("label", SHAPES)
def test_the_numbers_are_exactly_those_of_gguf(lib, tensors, kind, label):
    tensor, numbers = load(lib, tensors[f"{kind} {label}"])
    assert bp.is_exotic(tensor)
    assert np.array_equal(lib.host(bp.dequantize(tensor)), numbers)


@pytest.mark.parametrize("kind", [*QUANTIZED, "F16", "F32", "BF16"])
@pytest.mark.parametrize("label", ["matrix", "experts", "one block"])
def test_products(lib, tensors, kind, label):
    tensor, numbers = load(lib, tensors[f"{kind} {label}"])
    assert bp.is_exotic(tensor) == (kind in QUANTIZED)
    w, rng = bp.batched_transpose(tensor), np.random.default_rng(1)
    assert w.shape == numbers.mT.shape
    x = ref.random(rng, (2, 1, 6, numbers.shape[-1]), "float32")
    out = lib.poisoned((x @ numbers.mT).shape, "float32")
    bp.plan_matmul(lib.array(x), w, out=out)(lib.array(x), w, out=out)
    ref.assert_product(lib.host(out), x, numbers.mT)
    ref.assert_product(lib.host(bp.matmul(tensor, lib.array(x[0, 0, 0]))), numbers, x[0, 0, 0])


@pytest.mark.parametrize("kind", QUANTIZED)
def test_the_mapped_file_is_read_in_place(tensors, kind):
    tensor = tensors[f"{kind} matrix"]
    packed = bp.stored(tensor)
    assert np.shares_memory(packed.values, tensor.data)
    assert np.shares_memory(packed.scales, tensor.data)
    assert np.array_equal(bp.dequantize(tensor), gguf.dequantize(tensor.data, tensor.tensor_type))


@pytest.mark.parametrize("kind", QUANTIZED)
def test_gguf_reads_what_blasplan_quantizes(lib, kind):
    kind = gguf.GGMLQuantizationType[kind]
    q = bp.quantize(lib.array(weights((6, 96))), blasplan_gguf.SCHEMES[kind])
    parts = [lib.host(x).view(np.uint8).reshape(6, 3, -1) for x in (q.scales, q.values)]
    numbers = gguf.dequantize(np.concatenate(parts, -1).reshape(6, -1), kind)
    assert np.array_equal(lib.host(bp.dequantize(q)), numbers)


@pytest.mark.parametrize("kind", UNKNOWN)
def test_other_types_are_no_operands(tensors, kind):
    tensor, x = tensors[f"{kind} matrix"], np.ones(256, np.float32)
    assert not bp.supported(tensor, x)
    with pytest.raises(bp.UnsupportedError, match=f"'{kind} matrix' is {kind}.*load") as refused:
        bp.matmul(tensor, x)
    assert refused.value.reason is bp.Refusal.SCHEME


@pytest.mark.parametrize("kind", PLAIN)
def test_plain_tensors_are_read_from_their_bytes_too(lib, tensors, kind):
    tensor = tensors[f"{kind} matrix"]
    moved = tensor._replace(data=lib.array(tensor.data.view(np.uint8)))
    numbers = tensor.data if kind == "F64" else gguf.dequantize(tensor.data, tensor.tensor_type)
    found = bp.matmul(moved, lib.array(np.eye(96, dtype=np.float32)))
    assert np.array_equal(lib.host(found), numbers)


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", *PLAIN])
def test_a_big_endian_file_is_refused_wherever_its_bytes_go(lib, big_endian, kind):
    tensor, x = big_endian[kind], np.ones(96, np.float32)
    as_bytes, mislabelled = (tensor.data.view(t) for t in (np.uint8, tensor.data.dtype.name))
    for w, vector in (
        (tensor, x),
        (tensor._replace(data=lib.array(as_bytes)), lib.array(x)),
        (tensor._replace(data=lib.array(mislabelled)), lib.array(x)),
    ):
        assert not bp.supported(w, vector)
        loading = partial(blasplan_gguf.load, tensor, like=vector)
        for call in (partial(bp.matmul, w, vector), partial(bp.dequantize, w), loading):
            with pytest.raises(bp.UnsupportedError, match=f"'{kind}'.*byte order") as refused:
                call()
            assert refused.value.reason is bp.Refusal.DTYPE


def test_mxfp4_has_no_byte_order(lib, tensors, big_endian):
    (tensor, _), (_, numbers) = load(lib, big_endian["MXFP4"]), load(lib, tensors["MXFP4 matrix"])
    assert np.array_equal(lib.host(bp.dequantize(tensor)), numbers)


def test_swapped_data_is_refused_in_a_native_tensor_and_bare(tensors):
    tensor, x = tensors["F32 matrix"], np.ones(96, np.float32)
    swapped = tensor.data.astype(tensor.data.dtype.newbyteorder())
    for w in (tensor._replace(data=swapped), swapped):
        with pytest.raises(bp.UnsupportedError) as refused:
            bp.matmul(w, x)
        assert refused.value.reason is bp.Refusal.DTYPE


def test_the_extension_loads_by_itself(path):
    program = (
        "import sys, gguf, blasplan as bp;"
        "print(bp.batched_transpose(gguf.GGUFReader(sys.argv[1]).tensors[0]).shape)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, path], text=True)
    assert printed.strip() == "(96, 24)"
