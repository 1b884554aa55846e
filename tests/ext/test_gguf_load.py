"""Every GGUF type, in place and through `load`, against the numbers that `gguf` finds."""

import os

import numpy as np
import pytest

import blasplan as bp

from .. import reference as ref
from ..backends import np_dtype
from ..gguf_files import (
    DECODED_TYPES,
    TYPES,
    blasplan_gguf,
    gguf,
    numbers_of,
    random_blocks,
    read,
    write,
)
from ..quantized_problems import term_error

load = blasplan_gguf.load
SHAPES = {"matrix": (24, 768), "experts": (3, 5, 512), "vector": (256,)}
HOST = np.empty(0, np.float32)


@pytest.fixture(scope="module")
def tensors(tmp_path_factory):
    arrays = {
        f"{name} {label}": random_blocks(name, shape)
        for name in TYPES + DECODED_TYPES
        for label, shape in SHAPES.items()
    }
    return read(write(tmp_path_factory.mktemp("gguf") / "blocks.gguf", arrays))


def assert_same_bits(found, tensor):
    expected = numbers_of(tensor)
    if tensor.tensor_type.name == "MXFP4":  # gguf's table has no -0, unlike the OCP's
        found, expected = found + 0, expected + 0
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert np.array_equal(found.view(np.uint32), expected.view(np.uint32))


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("label", SHAPES)
def test_the_host_decodes_every_rank_bit_for_bit(tensors, kind, label):
    tensor = tensors[f"{kind} {label}"]
    assert_same_bits(bp.dequantize(tensor), tensor)
    assert_same_bits(bp.dequantize(load(tensor, like=HOST)), tensor)


@pytest.mark.parametrize("kind", TYPES)
def test_every_library_decodes_bit_for_bit(lib, tensors, kind):
    tensor, like = tensors[f"{kind} experts"], lib.array(np.ones(1), "float32")
    q = load(tensor, like=like)
    assert (q.shape, q.dtype) == (SHAPES["experts"], "float32")
    assert type(q.values) is type(q.scales) is type(like) and q.scales.device == like.device
    assert_same_bits(lib.host(bp.dequantize(q)), tensor)


@pytest.mark.parametrize("kind", ["Q6_K", "MXFP4"])
def test_jax_decodes_bit_for_bit(jax_lib, tensors, kind):
    tensor = tensors[f"{kind} experts"]
    q = load(tensor, like=jax_lib.array(np.ones(1), "float32"))
    assert q.values.device == q.scales.device == jax_lib.place
    assert_same_bits(np.asarray(bp.dequantize(q)), tensor)


@pytest.mark.parametrize("kind", TYPES)
def test_the_layout(lib, tensors, kind):
    tensor = tensors[f"{kind} experts"]
    q = load(tensor, like=lib.array(np.ones(1), "bfloat16"))
    assert q.dtype == "bfloat16"
    assert str(q.scheme) == ("MXFP4(store=halves)" if kind == "MXFP4" else kind)
    assert q.values.nbytes + q.scales.nbytes == tensor.n_bytes
    assert tuple(q.values.shape) == q.scheme.values_shape(q.shape)
    in_memory = q.scales.swapaxes(1, 2) if kind in ("Q2_K", "Q3_K", "Q6_K") else q.scales
    for x in (q.values, in_memory):
        assert x.is_contiguous() if hasattr(x, "is_contiguous") else x.flags.c_contiguous


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("label", SHAPES)
def test_nothing_is_shared(tensors, kind, label):
    tensor = tensors[f"{kind} {label}"]
    q = load(tensor, like=HOST)
    for x, y in ((q.values, q.scales), (q.values, tensor.data), (q.scales, tensor.data)):
        assert not np.may_share_memory(x, y)


@pytest.mark.parametrize("kind", ["Q5_1", "Q6_K"])
def test_experts_can_be_picked(tensors, kind):
    tensor = tensors[f"{kind} experts"]
    loaded, packed = load(tensor, like=HOST), bp.stored(tensor)
    for q in (loaded, bp.Quantized(packed.values, packed.scales, packed.scheme, dtype="float32")):
        for index in (1, slice(1, None), [2, 0], (None, -1)):
            assert np.array_equal(bp.dequantize(q[index]), numbers_of(tensor)[index])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_unquantized_tensors_are_plain_copies(lib, tmp_path, dtype):
    rng, like = np.random.default_rng(0), lib.array(np.ones(1), dtype)
    numbers = {
        "F32 norm": ref.random(rng, (7,), "float32"),
        "F16 matrix": ref.random(rng, (3, 8), "float16"),
        "BF16 experts": ref.random(rng, (2, 3, 8), "bfloat16"),
        "F64 matrix": ref.random(rng, (3, 8), "float64"),
    }
    arrays = numbers | {"BF16 experts": numbers["BF16 experts"].view(np.uint8)}
    for name, tensor in read(write(tmp_path / "plain.gguf", arrays)).items():
        found = load(tensor, like=like)
        assert type(found) is type(like)
        assert (found.dtype, found.device) == (like.dtype, like.device)
        assert np.array_equal(lib.host(found), numbers[name].astype(np_dtype(dtype)))
        assert not (isinstance(found, np.ndarray) and np.may_share_memory(found, tensor.data))


@pytest.mark.parametrize("kind", DECODED_TYPES)
@pytest.mark.parametrize("label", SHAPES)
def test_a_type_that_the_kernels_lack_is_decoded(lib, tensors, kind, label):
    tensor, like = tensors[f"{kind} {label}"], lib.array(np.ones(1), "bfloat16")
    found = load(tensor, like=like)
    assert (type(found), found.dtype, found.device) == (type(like), like.dtype, like.device)
    assert np.array_equal(lib.host(found), numbers_of(tensor).astype(np_dtype("bfloat16")))


def test_a_long_tensor_is_decoded_to_its_end(tmp_path):
    arrays = {"IQ3_S experts": random_blocks("IQ3_S", (3, 700, 256))}
    (tensor,) = read(write(tmp_path / "long.gguf", arrays)).values()
    assert_same_bits(load(tensor, like=HOST), tensor)


def test_a_type_that_nothing_decodes(tmp_path):
    arrays = {"Q8_K matrix": random_blocks("Q8_K", (2, 256)), "I32 ids": np.ones((2, 4), np.int32)}
    for name, tensor in read(write(tmp_path / "other.gguf", arrays)).items():
        with pytest.raises(bp.UnsupportedError, match=f"'{name}' is {name.split()[0]}, which"):
            load(tensor, like=HOST)


def test_a_block_of_a_q4_k_m_model(engine, tmp_path):
    """llama.cpp keeps norms in F32, and gives Q6_K to the weights that matter most."""
    shapes = {
        "Q4_K token_embd.weight": (48, 256),
        "Q4_K blk.0.attn_q.weight": (256, 256),
        "Q6_K blk.0.attn_v.weight": (64, 256),
        "Q4_K blk.0.ffn_up.weight": (512, 256),
        "Q6_K blk.0.ffn_down.weight": (256, 512),
        "Q6_K output.weight": (48, 256),
    }
    rng = np.random.default_rng(0)
    arrays = {name: random_blocks(name[:4], shape, (-14, -10)) for name, shape in shapes.items()}
    arrays["F32 output_norm.weight"] = norm = ref.random(rng, (256,), "float32")
    tensors, like = read(write(tmp_path / "model.gguf", arrays)), engine.array([1], "bfloat16")
    model = {name: load(tensor, like=like) for name, tensor in tensors.items()}
    ref.assert_within(engine.host(model["F32 output_norm.weight"]), norm, 0)
    for name, (n, k) in shapes.items():
        x, out = ref.random(rng, (3, k), "bfloat16"), engine.poisoned((3, n), "bfloat16")
        operands = engine.array(x), bp.transpose(model[name])
        plan = bp.plan_matmul(*operands, out=out)
        plan(*operands, out=out)
        x, w = ref.wide(x), ref.wide(numbers_of(tensors[name])).T
        error = term_error(engine, plan, ["bfloat16"]) * (np.abs(x) @ np.abs(w))
        ref.assert_within(engine.host(out), x @ w, error, name)


def test_a_file_that_is_cut_short_while_it_is_open(tmp_path):
    arrays = {f"Q4_K {name}": random_blocks("Q4_K", (64, 512)) for name in ("first", "last")}
    first, last = read(path := write(tmp_path / "cut.gguf", arrays)).values()
    os.truncate(path, last.data_offset + 100)
    assert_same_bits(bp.dequantize(load(first, like=HOST)), first)
    for call in (lambda: load(last, like=HOST), lambda: bp.dequantize(last)):
        with pytest.raises(ValueError, match=r"'Q4_K last' ends at byte \d+, but .* truncated"):
            call()


@pytest.mark.parametrize("kind", ["Q6_K", "IQ3_S"])
def test_data_that_is_cut_short(tensors, kind):
    tensor = tensors[f"{kind} matrix"]
    for data in (tensor.data[:-1], tensor.data[:, :-1], np.hsplit(tensor.data, 3)[0]):
        with pytest.raises(ValueError, match=f"'{kind} matrix' .* truncated"):
            load(tensor._replace(data=data), like=HOST)


def test_mistakes_in_the_arguments(tensors):
    tensor = tensors["Q4_K matrix"]
    for given, like, message in (
        (tensor.data, HOST, "takes a tensor of a gguf.GGUFReader"),
        (tensor, "float16", "like is a str"),
        (tensor, np.empty(0, np.int64), "like is int64, but the tensor 'Q4_K matrix'"),
    ):
        with pytest.raises(TypeError, match=message):
            load(given, like=like)


@pytest.mark.parametrize("kind", sorted(set(TYPES) - {"Q4_0", "Q8_0", "MXFP4"}))
def test_nothing_is_quantized_to_a_type_that_is_only_read(kind):
    scheme = blasplan_gguf.SCHEMES[gguf.GGMLQuantizationType[kind]]
    with pytest.raises(bp.UnsupportedError, match=f"reads {kind}, but cannot quantize") as refused:
        bp.quantize(np.ones((2, 256), np.float32), scheme)
    assert refused.value.reason is bp.Refusal.SCHEME
