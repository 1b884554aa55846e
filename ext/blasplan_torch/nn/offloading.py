"""Quantized weights that a `device_map` offloads, which the package `accelerate` then fetches."""

import os
import tempfile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Home(NamedTuple):
    """Where the hook of an offloaded module looks for a tensor before it looks on the disk."""

    state: dict[str, Tensor]
    key: str
    device: Any  # on which the module runs


def home_of(module: nn.Module, name: str) -> Home | None:
    hook = getattr(module, "_hf_hook", None)
    for each in getattr(hook, "hooks", [hook]):
        source: Any = getattr(each, "weights_map", None)
        key = name
        while hasattr(source, "dataset"):
            source, key = source.dataset, source.prefix + key
        if isinstance(state := getattr(source, "state_dict", source), dict):
            return Home(state, key, each.execution_device)
    return None


def on_disk(x: Tensor, name: str, folder: str | os.PathLike[str] | None) -> Tensor:
    """A copy in a mapped file, which has no name and so goes when the copy does."""
    if folder is None:
        raise ValueError(f"the device_map puts {name} on the disk, which needs an offload_folder")
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        torch.save(x, file.name)
        return torch.load(file.name, mmap=True, weights_only=True)  # type: ignore[no-any-return]
