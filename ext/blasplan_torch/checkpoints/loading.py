"""Filling a model from a folder. Everything is read and checked before the model is touched."""

import functools
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import blasplan as bp

from ..nn.linear import Linear
from ..nn.subclassing import original_class
from ..tensors.quantized import as_tensor
from . import models
from .folder import open_tensors, quantization_config
from .layer import FLOATS, Config, Layer, refuse, refuse_unread
from .methods import method_of, read_layer

Model = TypeVar("Model", bound=nn.Module)
Change = Callable[[], object]

_PLAIN = *FLOATS, torch.float64
_FORWARDS = nn.Linear.forward, Linear.forward
_EXPERT = re.compile(r"\.experts\.\d+\.")


def load_checkpoint(model: Model, folder: str | os.PathLike[str], *, device: Any = "cpu") -> Model:
    """Fill `model` from `config.json` and safetensors files, and return it.

    Layers that are quantized there become a `Linear`. Tensors keep the model's types and devices,
    except that those on the meta device go to `device`. After an error, the model is as it was.
    """
    models.check_transformers(model)
    with ExitStack() as files, torch.no_grad(), torch.device("cpu"):
        config = quantization_config(Path(folder))
        loader = _Loader(model, open_tensors(Path(folder), files), config, torch.device(device))
        changes = [*loader.layers(), *loader.tensors()]
        loader.check_plain_layers()
        if loader.unused:
            warnings.warn(
                f"the model has no place for {len(loader.unused)} of the tensors in {folder}, "
                f"such as {min(loader.unused)}",
                stacklevel=2,
            )
        for change in changes:
            change()
    return model


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or models.is_conv1d(module)


class _Loader:
    """It yields the changes that fill a model, and makes none."""

    def __init__(
        self,
        model: nn.Module,
        readers: dict[str, Callable[[], Tensor]],
        config: Config | None,
        device: torch.device,
    ) -> None:
        self.model, self.readers, self.config, self.device = model, readers, config, device
        self.parts = method_of(config).parts if config else ()
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.state: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
        self.state |= model.named_buffers(remove_duplicate=False)
        self.replaced: set[nn.Module] = set()
        self.unused = set(readers)
        # The checkpoint's keys by the model's names, and those of each linear layer by their ends.
        self.keys: dict[str, str] = {}
        self.layer_keys: dict[nn.Module, dict[str, str]] = defaultdict(dict)
        for key, names in models.spellings(model, readers).items():
            self._place(key, names)

    def _place(self, key: str, names: list[str]) -> None:
        for name in names:
            path = name.rpartition(".")[0]
            while path and path not in self.modules:
                path = path.rpartition(".")[0]
            if is_in_layer := bool(path) and _is_linear(self.modules[path]):
                self.layer_keys[self.modules[path]][name.removeprefix(f"{path}.")] = key
            if is_in_layer or name in self.state:
                self.keys[name] = key
                return
        if _EXPERT.search(key) and self._has_fused_experts:
            refuse(
                f"{key} into a model whose experts are fused into one tensor",
                "a tensor for each expert only into a linear layer for each expert",
            )
        if key.endswith(tuple(f".{part}" for part in self.parts)):
            raise ValueError(
                f"{key} is part of the quantization, but of no linear layer in the model"
            )

    @functools.cached_property
    def _has_fused_experts(self) -> bool:
        return any(".experts." in name and x.ndim == 3 for name, x in self.state.items())

    def _home(self, x: Tensor) -> torch.device:
        return self.device if x.is_meta else x.device

    def _setter(self, name: str, value: nn.Module | Tensor) -> Change:
        path, _, attribute = name.rpartition(".")
        return functools.partial(setattr, self.modules[path], attribute, value)

    def layers(self) -> Iterator[Change]:
        """Replace the linear layers that the checkpoint holds quantized."""
        made: dict[nn.Module, nn.Module] = {}
        for module, keys in self.layer_keys.items():
            if self.config and self._is_quantized(keys):
                made[module] = self._layer(module, keys, self.config)
                self.unused -= set(keys.values())
        self.replaced = set(made)
        return (self._setter(name, made[x]) for name, x in self.modules.items() if x in made)

    def check_plain_layers(self) -> None:
        """A quantizer may give a tensor, such as an input's scale, to a layer that it skips."""
        if self.config:
            spared = "bias", *method_of(self.config).harmless
            keys = {x[part] for x in self.layer_keys.values() for part in x if part not in spared}
            refuse_unread(sorted(keys & self.unused)[:1])

    def _is_quantized(self, keys: dict[str, str]) -> bool:
        if any(part in keys for part in self.parts):
            return True
        return "weight" in keys and self.readers[keys["weight"]]().dtype not in _PLAIN

    def _layer(self, old: Any, keys: dict[str, str], config: Config) -> nn.Module:
        part, key = next(iter(keys.items()))
        name, is_conv1d = key.removesuffix(f".{part}"), models.is_conv1d(old)
        if not is_conv1d and original_class(old).forward not in _FORWARDS:
            refuse(f"{name} into a {type(old).__name__}, which has its own forward", "plain layers")
        device = self._home(old.weight)
        tensors = {part: self.readers[key]().to(device, copy=True) for part, key in keys.items()}
        try:
            repacked, bias = read_layer(Layer(tensors, name), config)
        except bp.UnsupportedError as error:
            raise bp.UnsupportedError(error.reason, f"{name}: {error}") from None
        shape = repacked.weight.shape[0], repacked.in_features
        wanted = (old.nf, old.nx) if is_conv1d else (old.out_features, old.in_features)
        if shape != wanted:
            raise ValueError(
                f"the tensors {sorted(keys.values())} make a weight of shape {shape}, "
                f"but the model needs {wanted}"
            )
        if old.bias is not None and bias is None:
            raise ValueError(f"the tensor {name}.bias is missing")
        if old.bias is None and bias is not None and bias.any():  # GPTQ often saves one of zeros
            raise ValueError(f"the checkpoint has {name}.bias, but the model's layer has no bias")
        fusion = (old.activation, old.gated) if isinstance(old, Linear) else (None, False)
        bias = None if old.bias is None else bias
        layer = Linear.from_quantized(
            as_tensor(*repacked), bias, activation=fusion[0], gated=fusion[1]
        )
        return layer.to(old.weight.dtype).train(old.training)

    def tensors(self) -> Iterator[Change]:
        """Fill the parameters and buffers outside those layers. Tied ones stay tied."""
        ties, tied = models.declared_ties(self.model), defaultdict(list)
        for name, x in self.state.items():
            if self.modules[name.rpartition(".")[0]] not in self.replaced:
                tied[id(self.state.get(ties.get(name, name), x))].append(name)
        saved = self.model.state_dict(keep_vars=True)
        for names in tied.values():
            self.unused -= {self.keys[name] for name in names if name in self.keys}
            if any(name in saved for name in names):
                yield from self._fill(names)
            elif self.state[names[0]].is_meta:
                yield from self._assign(names, models.computed_buffer(self.model, names[0]))

    def _read(self, name: str) -> Tensor:
        key, old = self.keys[name], self.state[name]
        x = self.readers[key]()
        if x.dtype != old.dtype and not (x.dtype in _PLAIN and old.dtype in _PLAIN):
            raise ValueError(f"{key} is {x.dtype}, but the model needs {old.dtype}")
        if x.shape != old.shape:
            raise ValueError(
                f"{key} has shape {tuple(x.shape)}, but the model needs {tuple(old.shape)}"
            )
        return x

    def _fill(self, names: list[str]) -> Iterator[Change]:
        values = {name: self._read(name) for name in names if name in self.keys}
        if not values:
            raise ValueError(f"the tensor {names[0]} is missing from the checkpoint")
        first, *others = values
        apart = [name for name in others if not torch.equal(values[name], values[first])]
        for name in apart:  # the checkpoint was saved untied, whatever its configuration says
            yield from self._assign([name], values[name])
        names, old = [name for name in names if name not in apart], self.state[first]
        if old.is_meta:
            yield from self._assign(names, values[first])
        else:  # in place, for an optimizer's sake and to need no second copy
            yield functools.partial(old.copy_, values[first])
            yield from (self._setter(name, old) for name in names)

    def _assign(self, names: list[str], value: Tensor) -> Iterator[Change]:
        old = self.state[names[0]]
        new = value.to(self._home(old), old.dtype, copy=True)
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad)
        return (self._setter(name, new) for name in names)
