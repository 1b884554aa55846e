"""The metadata of a GGUF file, and where its tensors lie.

`gguf.GGUFReader` makes an array of each token, which takes many seconds and much memory, and it
names no tensor when it fails.
"""

import math
import os
import re
import struct
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from ...formats.layer import positive, refuse

Array = np.ndarray[Any, Any]

FLOATS = {Type.F16: "float16", Type.BF16: "bfloat16", Type.F32: "float32", Type.F64: "float64"}
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # by their GGUFValueType
_SPLIT = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


class TensorInfo(NamedTuple):
    name: str
    kind: Type
    shape: tuple[int, ...]  # in NumPy's order
    path: str
    offset: int

    @property
    def nbytes(self) -> int:
        width, size = gguf.GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // width * size

    def read(self) -> Array:
        """Its numbers if it is plain, and else the bytes of each row."""
        data = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        self.check_end(self.offset + len(data))
        return data.view(FLOATS.get(self.kind, "uint8")).reshape(*self.shape[:-1], -1)

    def check_end(self, size: int) -> None:
        if size < (end := self.offset + self.nbytes):
            raise ValueError(
                f"the tensor {self.name} ends at byte {end}, but {self.path} is truncated to "
                f"{size} bytes; fetch it again"
            )


class File(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))


class _Header:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size = file, os.fstat(file.fileno()).st_size
        self.last = "its start"

    def _bytes(self, count: int) -> bytes:
        if count > self.size or len(data := self.file.read(count)) < count:
            raise ValueError(f"{self.file.name} is truncated or damaged at {self.last}")
        return data

    def numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._bytes(struct.calcsize(f"<{codes}")))

    def array(self, code: str, count: int) -> list[Any]:
        return list(np.frombuffer(self._bytes(count * struct.calcsize(code)), f"<{code}").tolist())

    def text(self) -> str:
        return self._bytes(*self.numbers("Q")).decode(errors="replace")

    def name(self) -> str:
        self.last = self.text()
        return self.last

    def value(self, kind: int) -> Any:
        if kind == gguf.GGUFValueType.STRING:
            return self.text()
        if kind == gguf.GGUFValueType.ARRAY:
            kind, count = self.numbers("IQ")
            if kind in _NUMBERS:
                return self.array(_NUMBERS[kind], count)
            return [self.value(kind) for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"{self.last} in {self.file.name} has the unknown type {kind}")
        return self.numbers(_NUMBERS[kind])[0]

    def tensor(self) -> TensorInfo:
        name, shape = self.name(), tuple(reversed(self.array("Q", *self.numbers("I"))))
        kind, offset = self.numbers("IQ")
        if kind not in gguf.GGML_QUANT_SIZES:
            refuse(f"the tensor {name}, whose type is {kind}", "the types that gguf knows")
        if not shape or 0 in shape or shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            raise ValueError(f"the tensor {name} has shape {shape}, unfit for {Type(kind).name}")
        return TensorInfo(name, Type(kind), shape, self.file.name, offset)


def _part(path: str) -> File:
    with open(path, "rb") as file:
        header = _Header(file)
        magic, version, tensor_count, key_count = header.numbers("4sIQQ")
        if magic != b"GGUF":
            raise ValueError(f"{path} is no GGUF file: it starts with {magic!r}")
        if version not in (2, 3):
            what = f"of version {version}" if version < 1 << 16 else "big-endian"
            refuse(f"{path}, which is {what}", "little-endian files of versions 2 and 3")
        metadata = {header.name(): header.value(*header.numbers("I")) for _ in range(key_count)}
        tensors = [header.tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        start = file.tell() + -file.tell() % positive(alignment, "general.alignment")
    tensors = [x._replace(offset=start + x.offset) for x in tensors]
    for tensor in tensors:
        tensor.check_end(header.size)
    return File(metadata, {x.name: x for x in tensors})


def read(name: str, fetch: Callable[[str], str]) -> File:
    """With all its parts, if it is split. `fetch` gives the path for a file's name."""
    names = [name]
    if split := _SPLIT.search(name):
        stem, count = name[: split.start()], int(split[1])
        names = [f"{stem}-{i + 1:05}-of-{count:05}.gguf" for i in range(count)] or names
    parts = [_part(fetch(x)) for x in names]
    metadata = parts[0].metadata
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise ValueError(
            f"split.count in {name} is {count}, so its parts must be named as "
            f"*-00001-of-{count:05}.gguf is"
        )
    return File(metadata, {key: x for part in parts for key, x in part.tensors.items()})
