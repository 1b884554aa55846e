"""What a format's reader is given and what it returns, with the checks that all of them need."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

import blasplan as bp

from ..tensors.quantized import Repacked as Repacked

Config = Mapping[str, Any]

FLOATS = torch.float16, torch.bfloat16, torch.float32
FP8 = torch.float8_e4m3fn, torch.float8_e5m2
INDICES = torch.int32, torch.int64
WORDS = (torch.int32,)


@dataclass(frozen=True)
class Layer:
    """One layer's tensors, and its name in the checkpoint if that is known."""

    tensors: Mapping[str, Tensor]
    name: str = ""
    stem: str = ".weight"  # how its keys spell the "weight" that most parts begin with
    taken: set[str] = field(default_factory=set)  # the tensors that have been read

    def label(self, part: str) -> str:
        if self.name and part.startswith("weight"):
            return self.name + self.stem + part.removeprefix("weight")
        return f"{self.name}.{part}" if self.name else part

    def take(
        self,
        part: str,
        dtypes: Sequence[torch.dtype] | None,
        shape: Sequence[int | None] | None = None,
        because: str = "",
        *,
        may_be_empty: bool = False,
    ) -> Tensor:
        """A tensor that must be there, as described. None stands for anything."""
        x, label = self.tensors.get(part), self.label(part)
        if x is None:
            raise ValueError(f"the tensor {label} is missing")
        if not isinstance(x, Tensor):
            raise TypeError(f"{label} is a {type(x).__name__}, but must be a torch tensor")
        if dtypes and x.dtype not in dtypes:
            raise ValueError(f"{label} is {x.dtype}, but must be {' or '.join(map(str, dtypes))}")
        if shape is not None and not _fits(x.shape, shape):
            wanted = str(tuple(shape)).replace("None", "any")
            raise ValueError(
                f"{label} has shape {tuple(x.shape)}, but needs {wanted}"
                + (f" for {because}" if because else "")
            )
        if not x.numel() and not may_be_empty:
            raise ValueError(f"{label} is empty, with shape {tuple(x.shape)}")
        self.taken.add(part)
        return x.detach()

    def grid(
        self, part: str, dtypes: Sequence[torch.dtype], shape: Sequence[int] | None, because: str
    ) -> Tensor:
        """A matrix with an entry for each block. Without a shape there is one, of any rank."""
        rank = self.take(part, dtypes).ndim
        return self.take(part, dtypes, shape or (1,) * rank, because).reshape(shape or (1, 1))

    def groups(self, part: str, width: int, count: int, because: str) -> Tensor:
        """The tensor that says in which of `count` groups each column is."""
        groups = self.take(part, INDICES, (width,), because).long()
        if groups.min() < 0 or groups.max() >= count:
            raise ValueError(f"{self.label(part)} names a group outside 0 to {count - 1}")
        return groups


def _fits(found: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(found) == len(wanted) and all(
        extent in (None, n) for n, extent in zip(found, wanted, strict=True)
    )


def blocks(extent: int, size: int) -> int:
    """How many blocks cover an extent."""
    return -(-extent // size)


def refuse(what: str, instead: str) -> NoReturn:
    raise bp.UnsupportedError(bp.Refusal.SCHEME, f"blasplan cannot read {what}; it reads {instead}")


def refuse_unread(labels: Sequence[str]) -> None:
    """A layer would compute something else without a tensor that belongs to it."""
    if labels:
        raise bp.UnsupportedError(
            bp.Refusal.SCHEME,
            f"blasplan has no use for {', '.join(labels)}, which may change what a layer computes",
        )


def one_of(value: Any, name: str, choices: Sequence[Any]) -> Any:
    """A setting for which only these values are served."""
    if value not in choices:
        refuse(f"a checkpoint whose {name} is {value!r}", ", ".join(map(repr, choices)))
    return choices[choices.index(value)]


def positive(value: Any, name: str) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} is {value!r}, but must be a positive integer")
    return value


def extents(value: Any, name: str) -> tuple[int, int]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(f"{name} is {value!r}, but must be two extents")
    return positive(value[0], f"an extent in {name}"), positive(value[1], f"an extent in {name}")


def group_size(value: Any, width: int) -> int:
    return width if value == -1 else positive(value, "group_size")


def mapping(value: Any, name: str) -> Config:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dictionary, but is {value!r:.60}")
    return value


def parsed(text: bytes, name: str) -> Config:
    """A JSON object, in any encoding that JSON may have."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    return mapping(value, name)


def matches(pattern: str, name: str) -> bool:
    """Whether a regular expression in a configuration matches the start of a layer's name."""
    try:
        return re.match(pattern, name) is not None
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
