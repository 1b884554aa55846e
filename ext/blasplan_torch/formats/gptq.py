"""GPTQ: codes packed along K, zero points packed along N, and a group for each column."""

import re
import warnings

import torch
from torch import Tensor

from .layer import FLOATS, WORDS, Config, Layer, Repacked, blocks, group_size, mapping, one_of
from .packing import integers, unpacked
from .settings import synonyms

PARTS = "qweight", "qzeros", "scales", "g_idx"


def _check_symmetric(layer: Layer, bits: int, count: int, n: int, because: str) -> None:
    """The zero point is the middle code. Tools store that, or one less, or a placeholder."""
    if "qzeros" not in layer.tensors:
        return
    width = layer.take("qzeros", WORDS, (count, None), because, may_be_empty=True).shape[1]
    if width not in (n // 32 * bits, n * bits // 32):  # most tools round it down
        width = blocks(n * bits, 32)
    words = layer.take("qzeros", WORDS, (count, width), because, may_be_empty=True)
    stored = set(unpacked(words, bits)[:, :n].unique().tolist()) if width else set()
    if len(stored) > 1 and stored != {(1 << bits - 1) - 1, 1 << bits - 1}:
        raise ValueError(
            f"sym is true, but {layer.label('qzeros')} holds zero points that differ; "
            "set sym to false if they are meant"
        )


def _borrows(config: Config) -> bool | None:
    """Whether the tool that wrote v1 subtracts from whole words. None if no tool is named."""
    if version := config.get("autoround_version"):
        return not re.match(r"0\.[0-5]\b", str(version))
    tools = str(mapping(config.get("meta") or {}, "meta").get("quantizer") or "").lower()
    if "gptqmodel" in tools or "pack_dtype" in config:  # no other tool writes that
        return True
    return False if tools else None


def _from_v1(words: Tensor, bits: int, n: int, config: Config, label: str) -> Tensor:
    """v1 stores each zero point less one, and tools differ in what a 0 does to the rest of a word.

    It borrows from the next field (GPTQModel, and auto-round from 0.6), or fills all the higher
    fields with ones (AutoGPTQ, and auto-round before), or wraps around within its own.
    """
    highest, borrows = (1 << bits) - 1, _borrows(config)
    by_field = ((unpacked(words, bits) + 1) & highest)[:, :n]
    by_word = unpacked((words.long() + 0xFFFFFFFF // highest).int(), bits)[:, :n]
    if borrows or torch.equal(by_field, by_word):
        return by_word
    in_one_word = torch.arange(1, n, device=words.device) % (32 // bits) != 0
    if not by_field[:, 1:][(by_field[:, :-1] == 0) & in_one_word].any():
        raise ValueError(
            f"{label} seems to have lost zero points: AutoGPTQ overwrites those that follow a 0 in "
            "a word; quantize the model again, with sym or as gptq_v2"
        )
    if borrows is None:
        warnings.warn(
            f"{label} has zero points of 0, which tools store differently, and no tool is named. "
            "They are read field by field, which is wrong for GPTQModel's files; name the tool in "
            "the quantization_config, as in meta={'quantizer': ['gptqmodel']}",
            stacklevel=2,
        )
    return by_field


def _groups(layer: Layer, config: Config, k: int, count: int, because: str) -> Tensor | None:
    """Without act-order, g_idx may be missing, or left empty or all zeros."""
    is_given = "g_idx" in layer.tensors and layer.take("g_idx", None, may_be_empty=True).any()
    if not is_given and not config.get("desc_act"):
        return None
    groups = layer.groups("g_idx", k, count, because)
    if not is_given and count > 1:
        raise ValueError(f"desc_act is true, but {layer.label('g_idx')} is all zeros")
    return groups


def read(layer: Layer, config: Config) -> Repacked:
    bits = one_of(config.get("bits"), "bits", (4, 8))
    version = synonyms(config, ("checkpoint_format", "format"), "gptq")
    one_of(version, "checkpoint_format", ("gptq", "gptq_v2"))

    words = layer.take("qweight", WORDS, (None, None))
    k, n = len(words) * 32 // bits, words.shape[1]
    size = group_size(config.get("group_size", 128), k)
    count = blocks(k, size)
    because = f"a {bits}-bit qweight of {tuple(words.shape)} in groups of {size}"
    scales = layer.take("scales", FLOATS, (count, n), because)
    zeros = None
    if one_of(config.get("sym"), "sym", (True, False, None)):
        _check_symmetric(layer, bits, count, n, because)
    else:
        stored = layer.take("qzeros", WORDS, (count, blocks(n * bits, 32)), because)
        zeros = unpacked(stored, bits)[:, :n].T
        is_symmetric = config.get("sym") is None and bool((zeros == 1 << bits - 1).all())
        if version == "gptq" and not is_symmetric:
            zeros = _from_v1(stored, bits, n, config, layer.label("qzeros")).T
    groups = _groups(layer, config, k, count, because)
    return integers(unpacked(words.T, bits), bits, scales.T, zeros, size, groups)
