"""AWQ's "gemm" layout: codes and zero points packed along N, even outputs before odd ones."""

from torch import Tensor

from .layer import FLOATS, WORDS, Config, Layer, Repacked, group_size, one_of, refuse
from .packing import integers, unpacked
from .settings import synonyms

PARTS = "qweight", "qzeros", "scales"


def _by_output(words: Tensor) -> Tensor:
    """With a row for each output. A word holds outputs 0, 2, 4, 6, 1, 3, 5 and 7 of its eight."""
    return unpacked(words, 4).view(len(words), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)


def read(layer: Layer, config: Config) -> Repacked:
    one_of(synonyms(config, ("bits", "w_bit"), 4), "bits", (4,))
    version = synonyms(config, ("version", "format", "checkpoint_format"), "gemm")
    one_of(version, "version", ("gemm",))
    if config.get("backend") == "llm-awq":  # other backends name a kernel, and this one a layout
        refuse("a checkpoint whose backend is 'llm-awq'", "AutoAWQ's layout")

    words = layer.take("qweight", WORDS, (None, None))
    k, n = len(words), words.shape[1] * 8
    size = group_size(synonyms(config, ("group_size", "q_group_size"), 128), k)
    if k % size:
        raise ValueError(f"{layer.label('qweight')} has {k} rows, not whole groups of {size}")
    count, because = k // size, f"a qweight of {tuple(words.shape)} in groups of {size}"
    scales = layer.take("scales", FLOATS, (count, n), because)
    zeros = None
    if config.get("zero_point", True) or "qzeros" in layer.tensors:
        zeros = _by_output(layer.take("qzeros", WORDS, (count, n // 8), because))
    return integers(_by_output(words), 4, scales.T, zeros, size)
