"""The files of a checkpoint: `config.json`, and safetensors with or without an index."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath
from typing import Any

from torch import Tensor

from .layer import Config, mapping, parsed

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def _json(path: Path) -> Config:
    return parsed(path.read_bytes(), str(path))


def quantization_config(folder: Path) -> Config | None:
    path = folder / "config.json"
    config = _json(path)
    text = mapping(config.get("text_config") or {}, f"text_config in {path}")
    found = config.get("quantization_config") or text.get("quantization_config")
    return None if found is None else mapping(found, f"quantization_config in {path}")


def _open(path: Path, files: ExitStack) -> Any:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise FileNotFoundError(f"the file {path} is missing")
    try:
        return files.enter_context(safe_open(path, "pt"))
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is no safetensors file: {error}") from None


def _is_inside(name: Any) -> bool:
    """By its name alone, as a hub's cache links every file to a place outside the folder."""
    path = PureWindowsPath(name) if isinstance(name, str) else None  # it knows both separators
    return path is not None and not path.anchor and ".." not in path.parts


def _shards(index: Path, files: ExitStack) -> dict[str, Any]:
    names = mapping(_json(index).get("weight_map"), f"weight_map in {index}")
    for key, name in names.items():
        if not _is_inside(name):
            raise ValueError(f"{index} puts {key} in {name!r}, which is no file inside its folder")
    opened = {name: _open(index.parent / name, files) for name in dict.fromkeys(names.values())}
    held = {name: set(file.keys()) for name, file in opened.items()}
    for key, name in names.items():
        if key not in held[name]:
            raise ValueError(f"the tensor {key} is missing from {name}, where {index} puts it")
    return {key: opened[name] for key, name in names.items()}


def _only_file(folder: Path) -> Path:
    """Quantizers often give it a name of their own."""
    paths = list(folder.glob(_SINGLE)) or list(folder.glob("*.safetensors"))
    if len(paths) != 1 or "-of-" in paths[0].name:
        raise FileNotFoundError(
            f"{folder} has neither {_SINGLE} nor {_INDEX}; pickled weights are never read"
        )
    return paths[0]


def open_tensors(folder: Path, files: ExitStack) -> dict[str, Callable[[], Tensor]]:
    """For each key, what gives its tensor while `files` are open. That may be the mapped file."""
    if (folder / _INDEX).exists() and not (folder / _SINGLE).exists():
        homes = _shards(folder / _INDEX, files)
    else:
        file = _open(_only_file(folder), files)
        homes = dict.fromkeys(file.keys(), file)
    return {key: functools.partial(file.get_tensor, key) for key, file in homes.items()}
