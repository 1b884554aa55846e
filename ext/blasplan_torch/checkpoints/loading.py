"""Filling a model from a folder. Everything is read and checked before the model is touched."""

import functools
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..accelerate import accelerate
from ..accelerate.mlp import forget_sizes
from ..formats import native
from ..formats.layer import FLOATS
from ..nn import models
from ..nn.linear import Linear
from ..nn.subclassing import original_class
from ..tensors.dtypes import COMPUTE
from ..tensors.quantized import QuantizedTensor
from .folder import open_folder, read_json, read_settings
from .naming import Names
from .routing import Routes
from .stored import gathered

Model = TypeVar("Model", bound=nn.Module)
Change = Callable[[], object]

_PLAIN = *FLOATS, torch.float64


def load_checkpoint(model: Model, folder: str | os.PathLike[str], *, device: Any = "cpu") -> Model:
    """Fill `model` from `config.json` and safetensors files, and return it.

    Layers that are quantized there become a `Linear`. Tensors keep the model's types and devices,
    except that those on the meta device go to `device`. After an error, the model is as it was.
    """
    models.check_transformers(model)
    path, conversions = Path(folder), models.conversions(model)
    with ExitStack() as files, torch.no_grad(), torch.device("cpu"):
        settings = read_settings(path)
        if native.is_native(settings):
            conversions = models.renamings(conversions)
        names = Names(model, conversions)
        routes = Routes(names, gathered(open_folder(path, files), settings, names.is_own))
        for key in routes.unused_weights():
            routes.refuse_unplaced(key)
        changes = [*_Loader(routes, torch.device(device)).changes(), *_generation(model, path)]
        if unused := routes.unused:
            warnings.warn(
                f"the model has no place for {len(unused)} of the tensors in {folder}, "
                f"such as {min(unused)}",
                stacklevel=2,
            )
        for change in changes:
            change()
    _take_over(model, names.state)
    return model


def _generation(model: Any, folder: Path) -> Iterator[Change]:
    path = folder / "generation_config.json"
    if models.is_pretrained(model) and model.can_generate() and path.is_file():
        settings = type(model.generation_config).from_dict(dict(read_json(path)))
        yield functools.partial(setattr, model, "generation_config", settings)


def _take_over(model: nn.Module, before: dict[str, Tensor]) -> None:
    """The modules that have been given a quantized weight."""
    made: dict[nn.Module, nn.Module] = {}
    for name, x in list(model.named_parameters(remove_duplicate=False)):
        if isinstance(x, QuantizedTensor) and x is not before[name]:
            path = name.rpartition(".")[0]
            old = model.get_submodule(path)
            made[old] = made.get(old) or _running(old)
            if made[old] is not old:
                model.set_submodule(path, made[old])
    forget_sizes(model)
    models.mark(model)


def _running(old: Any) -> nn.Module:
    """A subclass of a layer keeps its class, which may compute something else."""
    if original_class(old) not in (nn.Linear, Linear) and not models.is_conv1d(old):
        return accelerate(old, precompile=False)  # type: ignore[no-any-return]
    weight = old.weight.mT if models.is_conv1d(old) else old.weight
    bias = None if old.bias is None else old.bias.detach()
    fusion: Any = (
        {"activation": old.activation, "gated": old.gated} if isinstance(old, Linear) else {}
    )
    new = Linear.from_quantized(weight, bias, compute=vars(old).get(COMPUTE), **fusion)
    new.train(old.training)
    if weight is old.weight:  # which may be tied
        new.weight = weight
    return new


class _Loader:
    """It yields the changes that fill a model, and makes none."""

    def __init__(self, routes: Routes, device: torch.device) -> None:
        self.routes, self.names, self.device = routes, routes.names, device
        self.model, self.state = self.names.model, self.names.state
        self.sources = {name: route for route in routes.routes.values() for name in route.names}
        self.made: dict[str, Tensor] = {}  # with another tensor, by one conversion

    def _home(self, name: str) -> torch.device:
        return self.device if self.state[name].is_meta else self.state[name].device

    def _setter(self, name: str, value: Tensor) -> Change:
        return functools.partial(setattr, *models.owner_of(self.model, name), value)

    def changes(self) -> Iterator[Change]:
        """Tied tensors stay tied."""
        ties, tied = models.declared_ties(self.model), defaultdict(list)
        for name, x in self.state.items():
            tied[id(self.state.get(ties.get(name, name), x))].append(name)
        saved = self.model.state_dict(keep_vars=True)
        needed = self.names.heeded(saved, ())[0]
        for names in models.with_progress(self.model, tied.values()):
            if any(name in saved and name in self.sources for name in names):
                yield from self._fill(names)
            elif not needed.isdisjoint(names) or (names[0] in saved and saved[names[0]].is_meta):
                raise ValueError(f"the tensor {names[0]} is missing from the checkpoint")
            elif self.state[names[0]].is_meta:
                yield from self._assign(names, models.computed_buffer(self.model, names[0]))

    def _read(self, name: str) -> Tensor:
        """A plain tensor stays in the mapped file."""
        route, wanted = self.sources[name], self.state[name].dtype
        if name not in self.made:
            device = self._home(name) if self.routes.is_quantized(route) else torch.device("cpu")
            self.made |= self.routes.read(route, device)
        x = self.made.pop(name)
        if x.dtype != wanted and not (x.dtype in _PLAIN and wanted in _PLAIN):
            key = self.routes.keys(route)[0]
            raise ValueError(f"{key} is {x.dtype}, but the model needs {wanted}")
        return x

    def _fill(self, names: list[str]) -> Iterator[Change]:
        values = {name: self._read(name) for name in names if name in self.sources}
        first, *others = values
        apart = [name for name in others if not _are_same(values[name], values[first])]
        for name in apart:  # the checkpoint was saved untied, whatever its configuration says
            yield from self._assign([name], values[name])
        names, old = [name for name in names if name not in apart], self.state[first]
        is_quantized = any(isinstance(x, QuantizedTensor) for x in (old, values[first]))
        if old.is_meta or is_quantized or old.dtype != self.names.dtype(first):
            yield from self._assign(names, values[first])
        else:  # in place, for an optimizer's sake and to need no second copy
            yield functools.partial(old.copy_, values[first])
            yield from (self._setter(name, old) for name in names)

    def _assign(self, names: list[str], value: Tensor) -> Iterator[Change]:
        old, is_plain = self.state[names[0]], not isinstance(value, QuantizedTensor)
        new = value.to(self._home(names[0]), self.names.dtype(names[0]), copy=is_plain)
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad and is_plain)
        return (self._setter(name, new) for name in names)


def _are_same(x: Tensor, y: Tensor) -> bool:
    return type(x) is type(y) and x.device == y.device and torch.equal(x, y)
