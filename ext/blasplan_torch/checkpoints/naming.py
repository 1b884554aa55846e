"""The model's name for each key of a checkpoint, by transformers' rules where they apply."""

import copy
import re
from collections.abc import Collection, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..nn.models import is_pretrained


class Place(NamedTuple):
    name: str  # the first, if a converter makes several tensors
    converter: Any = None
    pattern: str = ""  # the converter's, that the key matches


class Names:
    def __init__(self, model: nn.Module, conversions: Iterable[Any] = ()) -> None:
        self.model: Any = model
        self.state: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
        self.state |= model.named_buffers(remove_duplicate=False)
        self._converters = [x for x in conversions if hasattr(x, "operations")]
        # Some renamings remember the keys that they have seen.
        self._renamings = copy.deepcopy([x for x in conversions if x not in self._converters])
        self.stackers: list[Any] = []
        if is_pretrained(model):
            from .stacking import converters

            self.stackers = converters(model)

    def _renamed(self, key: str, renamings: Any, converters: Any, state: Any) -> Any:
        if not is_pretrained(self.model):
            return key, None
        from transformers.core_model_loading import rename_source_key

        return rename_source_key(key, renamings, converters, self.model.base_model_prefix, state)

    def renamed(self, key: str) -> str:
        """As a converter sees it."""
        return str(self._renamed(key, self._renamings, [], None)[0])

    def is_own(self, key: str) -> bool:
        return self._renamed(key, self._renamings, [], self.state)[0] in self.state

    def place(self, key: str) -> Place:
        """Its name is not in `state` if the model has no place for it."""
        rules = [(self._renamings, self._converters)]
        rules += [([], [])] * (key in self.state) + [(self._renamings, self.stackers)]
        places = []
        for renamings, converters in rules:
            name, pattern = self._renamed(key, renamings, converters, self.state)
            converter = next((x for x in converters if pattern in x.source_patterns), None)
            places.append(Place(name, converter, pattern or ""))
            if name in self.state:
                return places[-1]
        return places[0]

    def heeded(self, missing: Collection[str], unexpected: Collection[str]) -> tuple[Any, Any]:
        """Both without those that the model says to ignore."""
        keys = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
        if is_pretrained(self.model):
            self.model._adjust_missing_and_unexpected_keys(keys)
            config = self.model.config.get_text_config(decoder=True)
            for i in range(getattr(config, "num_nextn_predict_layers", None) or 0):
                layer = f"layers.{config.num_hidden_layers + i}."  # for speculative decoding
                keys.unexpected_keys = {x for x in keys.unexpected_keys if layer not in x}
        return keys.missing_keys, keys.unexpected_keys

    def check_missing(self, missing: Collection[str], *, is_plain: bool) -> None:
        """transformers would make them up, which is right only for a new head.

        Plain checkpoints often lack a vector that only pretraining uses, such as a mask's token.
        """
        head, body = self.model.get_output_embeddings(), {*self.model.base_model.modules()}
        for name in sorted(self.heeded(missing, ())[0]):
            path, _, attribute = name.rpartition(".")
            module = self.model.get_submodule(path)
            is_usual = attribute in ("weight", "bias") or "experts" in path
            is_in_body = module in body and "pooler" not in path and (is_usual or not is_plain)
            if is_in_body or (module is head and attribute == "weight"):
                raise ValueError(f"the tensor {name} is missing from the checkpoint")

    def dtype(self, name: str) -> torch.dtype:
        """That of the model's tensor, unless the model says to keep this one in float32."""
        dtype = self.state[name].dtype
        plan = self.model._get_dtype_plan(dtype) if is_pretrained(self.model) else {}
        return next(
            (x for glob, x in plan.items() if re.search(glob.replace("*", ".*"), name)), dtype
        )
