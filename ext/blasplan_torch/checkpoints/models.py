"""What loading must know about a model, most of it about those of transformers.

That package is never imported for a model that does not come from it.
"""

import copy
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

_LEAST_VERSION = 5, 7  # the first in which another package can implement the experts


def _is_a(module: nn.Module, home: str, name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(f"transformers.{home}"), name, ()))


def _is_pretrained(module: nn.Module) -> bool:
    return _is_a(module, "modeling_utils", "PreTrainedModel")


def check_transformers(model: nn.Module) -> None:
    """Refuse a model from a release of transformers that is too old."""
    if any(map(_is_pretrained, model.modules())):
        version = sys.modules["transformers"].__version__
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _LEAST_VERSION:
            least = ".".join(map(str, _LEAST_VERSION))
            raise ImportError(f"blasplan needs transformers {least} or later, but found {version}")


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is `(K, N)`."""
    return _is_a(module, "pytorch_utils", "Conv1D")


def declared_ties(model: nn.Module) -> dict[str, str]:
    """The tensor to which each is tied. These outlast `to_empty`, which unties the tensors."""
    return dict(getattr(model, "all_tied_weights_keys", {}))


def spellings(model: Any, keys: Iterable[str]) -> dict[str, list[str]]:
    """The names that the model may have for each key of a checkpoint, the likeliest first."""
    if not _is_pretrained(model):
        return {key: [key] for key in keys}
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    rules = [x for x in get_model_conversion_mapping(model) if isinstance(x, WeightRenaming)]
    prefix, found = f"{model.base_model_prefix}.", {}
    for key in sorted(keys):
        renamed = key
        for rule in rules:
            renamed = rule.rename_source_key(renamed)[0]
        found[key] = [
            name for x in (renamed, key) for name in (x, x.removeprefix(prefix), prefix + x)
        ]
    return found


def _initializer(model: nn.Module, path: str) -> Callable[[Any], Any]:
    """That of the nearest model of transformers around a module, or else torch's convention."""
    steps = path.split(".")
    for depth in range(len(steps), -1, -1):
        owner: Any = model.get_submodule(".".join(steps[:depth]))
        if _is_pretrained(owner):
            return owner._init_weights  # type: ignore[no-any-return]
    return lambda module: getattr(module, "reset_parameters", lambda: None)()


def computed_buffer(model: nn.Module, name: str) -> Tensor:
    """The value of a buffer on the meta device that no checkpoint holds, such as `inv_freq`.

    A copy of its module is initialized twice, from zeros and from ones. If the results differ,
    the initializer does not compute this buffer.
    """
    path, _, attribute = name.rpartition(".")
    module, initialize, results = model.get_submodule(path), _initializer(model, path), []
    for fill in (0, 1):
        stand_ins: dict[int, Any] = {
            id(x): nn.Parameter(x.to("meta"), requires_grad=False) for x in module.parameters()
        }
        stand_ins |= {id(x): torch.full_like(x, fill, device="cpu") for x in module.buffers()}
        twin = copy.deepcopy(module, stand_ins)
        initialize(twin)
        results.append(twin.get_buffer(attribute))
    if results[0].is_meta or not torch.equal(*results):
        raise ValueError(
            f"the buffer {name} is on the meta device, but neither the checkpoint nor its module's "
            "initializer gives it a value; create that buffer on a real device"
        )
    return results[0]
