"""GGUF files of random blocks. Importing this skips a test file where gguf is not installed."""

import numpy as np
import pytest

gguf = pytest.importorskip("gguf")
blasplan_gguf = pytest.importorskip("blasplan_gguf")

# The bytes of a block at which its float16 scales start.
_FLOATS = {
    "Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q8_0": [0], "Q2_K": [80, 82],
    "Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "IQ4_NL": [0], "IQ4_XS": [0],
}  # fmt: skip
TYPES = [*_FLOATS, "MXFP4"]
_DECODED = {"IQ1_S": [0], "IQ2_XXS": [0], "IQ2_S": [0], "IQ3_S": [0], "TQ2_0": [64]}
DECODED_TYPES = list(_DECODED)  # some of those that the kernels lack


def random_blocks(name, shape, exponents=(-27, 4)):
    """Any bytes, but for finite scales of either sign: by default, subnormal ones and zeros too."""
    width, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    rng, grid = np.random.default_rng(len(shape)), (*shape[:-1], shape[-1] // width)
    blocks = rng.integers(0, 256, (*grid, size), np.uint8)
    for at in (_FLOATS | _DECODED).get(name, ()):
        scales = 2 ** rng.uniform(*exponents, (*grid, 1)) * rng.choice([-1, 1], (*grid, 1))
        blocks[..., at : at + 2] = scales.astype(np.float16).view(np.uint8)
    if name == "MXFP4":
        blocks[..., 0] = 127 + rng.integers(*exponents, grid)
        blocks.reshape(-1, size)[:2, 0] = 0, 1  # which are subnormal in float32, once halved
    return blocks.reshape(*shape[:-1], -1)


def write(path, arrays, order="LITTLE"):
    """Each key of `arrays` starts with the name of its type."""
    writer = gguf.GGUFWriter(path, "llama", endianess=gguf.GGUFEndian[order])
    for name, array in arrays.items():
        writer.add_tensor(name, array, raw_dtype=gguf.GGMLQuantizationType[name.split()[0]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def numbers_of(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)
