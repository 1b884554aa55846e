"""Our part in transformers' loader: a converter that makes the quantized weights.

transformers loads the rest. It would cast FP8 and read ahead of what has been quantized, so the
converter leaves its reads undone, and reads the files itself.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, WeightTransform
from transformers.integrations.accelerate import get_device

import blasplan as bp

from ..accelerate.choosing import verdicts
from ..accelerate.quantizing import note_reasons
from ..nn.models import owner_of
from ..nn.offloading import home_of, on_disk
from .naming import Names
from .routing import Route, Routes
from .sharding import shard_of
from .stored import Stored


class Request(NamedTuple):
    """What to load."""

    # The checkpoint, given the files that transformers found, and `Names.is_own`.
    open: Callable[[list[str], Callable[[str], bool]], Mapping[str, Stored]]
    options: Mapping[str, Any] = {}  # of transformers' `from_pretrained`
    scheme: bp.QuantScheme | None = None  # for the weights that are plain in the files
    skip: Iterable[str] = ()
    has_own_names: bool = False  # whether its tensors are the model's, and need no converter


class Gathering(WeightRenaming):
    """Gives all the tensors of a layer the key of its weight, to which the model's rules apply."""

    def __init__(self, keys: Mapping[str, str]) -> None:
        super().__init__("blasplan", "blasplan")
        self._keys = keys

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self._keys.get(source_key, source_key), None


class Converter(WeightConverter):
    def __init__(self, model: Any, conversions: list[Any], files: list[str], request: Request):
        WeightTransform.__init__(self, "blasplan", "blasplan")
        self.operations, self.force_cpu = [], False
        self.device_map: Any = None
        self._offload_folder = request.options.get("offload_folder")
        self._offloaded: dict[str, Tensor] = {}
        self._names, self._scheme = Names(model, conversions), request.scheme
        self._routes = routes = Routes(self._names, request.open(files, self._names.is_own))
        packed = {x for r in routes.routes.values() if routes.is_quantized(r) for x in r.names}
        plan = verdicts(model, request.scheme, request.skip) if request.scheme is not None else {}
        plan = {name: x for name, x in plan.items() if name not in packed}
        note_reasons(model, plan)
        self._chosen = {name: x.is_transposed for name, x in plan.items() if not x.why_plain}
        if request.scheme and not self._chosen:
            raise ValueError("weights would quantize nothing: the checkpoint is quantized already")
        self._check_unplaced()
        self._check_missing(is_plain=not packed)
        self._mismatched = self._misshapen()
        if not request.options.get("ignore_mismatched_sizes"):
            for name, shape in self._mismatched.items():
                routes.check_shape(routes.routes[name], name, shape)
        taken = {*packed, *self._chosen, *self._mismatched}
        self._own = {
            name: route
            for name, route in routes.routes.items()
            if taken.intersection(route.names) or routes.is_stacked(route)
        }
        self._targets = {
            self._names.renamed(key): name for name, x in self._own.items() for key in x.sources
        }
        self.sizes = {x: size for r in self._own.values() for x, size in self._sizes(r).items()}

    def _check_missing(self, *, is_plain: bool) -> None:
        model, found = self._names.model, {x for r in self._routes.routes.values() for x in r.names}
        ties = model.all_tied_weights_keys
        sources = {ties.get(name, name) for name in found}
        missing = [name for name in model.state_dict() if ties.get(name, name) not in sources]
        self._names.check_missing(missing, is_plain=is_plain)

    def _misshapen(self) -> dict[str, tuple[int, ...]]:
        """The plain tensors, which some releases of transformers leave to a quantizer to check."""
        shapes = {
            name: self._routes.stored[next(iter(route.sources))].shape
            for name, route in self._routes.routes.items()
            if route.converter is None
        }
        return {
            k: x for k, x in shapes.items() if x is not None and x != self._names.state[k].shape
        }

    def _check_unplaced(self) -> None:
        """A model may leave out a head or a tower, but no part of a module that it has."""
        model, routes = self._names.model, self._routes
        children = dict(model.named_children()) | dict(model.base_model.named_children())
        prefix = f"{model.base_model_prefix}."
        for key, name in routes.unused_weights().items():
            if name.removeprefix(prefix).partition(".")[0] in children:
                routes.refuse_unplaced(key)

    def _sizes(self, route: Route) -> dict[str, float]:
        """The bytes for each element, by which transformers shares out the devices' memory."""
        if self._scheme and self._chosen.keys() & route.names:
            sample = bp.quantize(torch.zeros(128, 256, device="cpu"), self._scheme)
            size = (sample.values.nbytes + sample.scales.nbytes) / math.prod(sample.shape)
            return {name: size for name in route.names if name in self._chosen}
        nbytes = sum(self._routes.stored[key].nbytes for key in route.sources)
        return dict.fromkeys(
            route.names, nbytes / sum(self._names.state[x].numel() for x in route.names)
        )

    def gathering(self) -> Gathering:
        """The spare tensors of a plain layer come here too, so that no converter takes them."""
        stored, own = self._routes.stored, {x for r in self._own.values() for x in r.sources}
        sink = min(own, default=None)
        return Gathering(
            {
                key: name if x.is_quantized or name in self._routes.unplaced else sink or key
                for name, x in stored.items()
                for key in x.keys
                if key != name
            }
        )

    def __deepcopy__(self, memo: Any) -> "Converter":
        return self  # it collects nothing

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        target = self._targets.get(source_key)
        return (source_key, None) if target is None else (target, "blasplan")

    def add_tensor(self, *_: Any, **__: Any) -> None:
        pass

    def convert(self, layer_name: str, *args: Any, **options: Any) -> dict[str, Tensor]:
        loading_info = options["loading_info"]
        if (shape := self._mismatched.get(layer_name)) is not None:  # it is initialized anew
            wanted = self._names.state[layer_name].shape
            loading_info.mismatched_keys.add((layer_name, torch.Size(shape), wanted))
            loading_info.missing_keys.discard(layer_name)
            return {}
        route, places = self._own[layer_name], self.device_map or {"": "cpu"}
        device = torch.device(get_device(places, layer_name, valid_torch_device=True))
        if self._scheme and self._chosen.keys() & route.names:
            read = self._routes.read_quantized(route, device, self._scheme, self._chosen)
        else:
            read = self._routes.read(route, device)
        made = {}
        for name, x in read.items():
            module, attribute = owner_of(self._names.model, name)
            blank, is_packed = getattr(module, attribute), isinstance(x, bp.Quantized)
            x = x.to(get_device(places, name, valid_torch_device=True), self._names.dtype(name))
            if isinstance(blank, DTensor):
                blank.requires_grad_(blank.requires_grad and not is_packed)
                x = shard_of(x, blank)
            if is_packed:
                # Some initializers write to a cast of the weight, which has lost its own flag.
                module._is_hf_initialized = not any(True for _ in module.buffers())
                x = nn.Parameter(x, requires_grad=False)
            if is_packed and get_device(places, name) == "disk":  # safetensors cannot hold it
                self._offloaded[name] = on_disk(x.detach(), name, self._offload_folder)
                setattr(module, attribute, nn.Parameter(x.to("meta"), requires_grad=False))
                loading_info.missing_keys.discard(name)
            else:
                made[name] = x
        return made

    def finish(self) -> None:
        """Once the model has been dispatched."""
        for name, x in self._offloaded.items():
            home: Any = home_of(*owner_of(self._names.model, name))
            home.state[home.key] = x
