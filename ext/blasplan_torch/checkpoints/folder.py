"""The files of a checkpoint: its settings, and safetensors with or without an index."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from torch import Tensor

from ..formats.layer import Config, mapping, parsed

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# Where tools put their settings if config.json has none, and the method that they leave unsaid.
_BESIDE = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


class Entry(NamedTuple):
    """A tensor that has not been read."""

    shape: tuple[int, ...]
    nbytes: int
    is_plain: bool  # whether it holds floats of 16 bits or more
    read: Callable[[], Tensor]


def read_json(path: Path) -> Config:
    return parsed(path.read_bytes(), str(path))


def quantization_config(config: Config, find: Callable[[str], Any]) -> Config | None:
    """From a model's `config`, or else from a file beside it. `find` gives its path, or None."""
    text = mapping(config.get("text_config") or {}, "text_config")
    if found := config.get("quantization_config") or text.get("quantization_config"):
        return _flat(mapping(found, "quantization_config"))
    for name, method in _BESIDE.items():
        if path := find(name):
            return {"quant_method": method, **_flat(read_json(Path(path)))}
    return None


def read_settings(folder: Path) -> Config | None:
    config = read_json(folder / "config.json")
    return quantization_config(config, lambda x: (folder / x).is_file() and folder / x)


def settings_in(folder: Path) -> Config | None:
    """Those of the checkpoint that is about to be replaced, if they can be read."""
    try:
        return read_settings(folder)
    except (OSError, ValueError):
        return None


def _flat(config: Config) -> Config:
    """ModelOpt may put its settings one level down."""
    inner = mapping(config.get("quantization") or {}, "quantization")
    return {key: x for key, x in config.items() if key != "quantization"} | dict(inner)


def entries_of(tensors: Mapping[str, Tensor]) -> dict[str, Entry]:
    return {
        key: Entry(tuple(x.shape), x.nbytes, x.is_floating_point() and x.itemsize > 1, x.detach)
        for key, x in tensors.items()
    }


def open_file(path: Path, files: ExitStack, backend: str) -> dict[str, Entry]:
    """With the backend "mmap" a tensor lies in the mapped file, and with "pread" in new memory."""
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise FileNotFoundError(f"the file {path} is missing")
    try:
        file = files.enter_context(safe_open(path, "pt", backend=backend))
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is no safetensors file: {error}") from None
    entries = {}
    for key in file.keys():  # noqa: SIM118
        header = file.get_slice(key)
        shape, dtype = header.get_shape(), header.get_dtype()
        bits = int([*re.findall(r"\d+", dtype), 8][0])
        is_plain, read = "F" in dtype and bits > 8, functools.partial(file.get_tensor, key)
        entries[key] = Entry(tuple(shape), math.prod(shape) * bits // 8, is_plain, read)
    return entries


def _is_inside(name: Any) -> bool:
    """By its name alone, as a hub's cache links every file to a place outside the folder."""
    path = PureWindowsPath(name) if isinstance(name, str) else None  # it knows both separators
    return path is not None and not path.anchor and ".." not in path.parts


def _shards(index: Path, files: ExitStack) -> dict[str, Entry]:
    names = mapping(read_json(index).get("weight_map"), f"weight_map in {index}")
    for key, name in names.items():
        if not _is_inside(name):
            raise ValueError(f"{index} puts {key} in {name!r}, which is no file inside its folder")
    held = {x: open_file(index.parent / x, files, "mmap") for x in dict.fromkeys(names.values())}
    for key, name in names.items():
        if key not in held[name]:
            raise ValueError(f"the tensor {key} is missing from {name}, where {index} puts it")
    return {key: held[name][key] for key, name in names.items()}


def indexed_files(index: Path) -> set[str]:
    """Those that an index names, or none if it is missing or damaged."""
    try:
        return {*map(str, mapping(read_json(index).get("weight_map"), "weight_map").values())}
    except (OSError, ValueError):
        return set()


def only_file(folder: Path) -> Path | None:
    """Of a checkpoint that has no shards. Quantizers often give it a name of their own."""
    paths: Iterable[Path] = folder.glob("*.safetensors")
    paths = [x for x in paths if not x.name.startswith("adapter_")]
    if (folder / _SINGLE).exists():
        return folder / _SINGLE
    is_alone = len(paths) == 1 and "-of-" not in paths[0].name and not (folder / _INDEX).exists()
    return paths[0] if is_alone else None


def open_folder(folder: Path, files: ExitStack) -> dict[str, Entry]:
    if path := only_file(folder):
        return open_file(path, files, "mmap")
    if not (folder / _INDEX).exists():
        raise FileNotFoundError(
            f"{folder} has neither {_SINGLE} nor {_INDEX}; pickled weights are never read"
        )
    return _shards(folder / _INDEX, files)
