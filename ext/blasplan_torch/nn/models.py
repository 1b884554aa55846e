"""What blasplan must know about a model, most of it about those of transformers.

That package is never imported for a model that does not come from it.
"""

import copy
import re
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import blasplan as bp

from .._private import local_tensor

T = TypeVar("T")

_LEAST_VERSION = 5, 7  # the first in which another package can implement the experts
METHOD = "blasplan"  # transformers' name for our quantizer
WAS_QUANTIZED = "_blasplan_was_quantized"  # on a model after `dequantize`
_TRANSPOSED = "Llama4TextExperts", "AriaGroupedExpertsGemm"  # which have no `is_transposed`


def owner_of(model: nn.Module, key: str) -> tuple[Any, str]:
    """The module that has the tensor with this full name, and its own name for it."""
    path, _, name = key.rpartition(".")
    return model.get_submodule(path) if path else model, name  # a scripted one has no such method


def _is_a(module: nn.Module, home: str, name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(f"transformers.{home}"), name, ()))


def is_pretrained(module: nn.Module) -> bool:
    return _is_a(module, "modeling_utils", "PreTrainedModel")


def check_version(least: tuple[int, int] = _LEAST_VERSION) -> None:
    """Refuse a release of transformers that is too old."""
    version = sys.modules["transformers"].__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < least:
        needed = ".".join(map(str, least))
        raise ImportError(f"blasplan needs transformers {needed} or later, but found {version}")


def check_transformers(model: nn.Module) -> None:
    if any(map(is_pretrained, model.modules())):
        check_version()


def is_marked(config: Any) -> bool:
    """Whether it is a quantized model's, which does not say how the weights are stored."""
    return bool(getattr(config, "quantization_config", None) == {"quant_method": METHOD})


def holds_quantized(model: nn.Module) -> bool:
    return any(isinstance(local_tensor(x), bp.Quantized) for x in model.parameters())


def mark(model: nn.Module) -> None:
    """Tell transformers of the quantized weights in the outermost of its models in `model`."""
    if not is_pretrained(model):
        for child in model.children():
            mark(child)
    elif holds_quantized(model) and getattr(model, "hf_quantizer", None) is None:
        from ..checkpoints.quantizer import Quantizer

        vars(model).update(is_quantized=True, quantization_method=METHOD, hf_quantizer=Quantizer())
        vars(model.config).setdefault("quantization_config", {"quant_method": METHOD})


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is `(K, N)`."""
    return _is_a(module, "pytorch_utils", "Conv1D")


def is_transposed(model: nn.Module, name: str) -> bool:
    """Whether a weight of the model's is `(..., in_features, out_features)`."""
    module, _ = owner_of(model, name)
    is_known = type(module).__name__ in _TRANSPOSED or is_conv1d(module)
    return bool(getattr(module, "is_transposed", is_known))


def declared_ties(model: nn.Module) -> dict[str, str]:
    """The tensor to which each is tied. These outlast `to_empty`, which unties the tensors."""
    return dict(getattr(model, "all_tied_weights_keys", {}))


def conversions(model: Any) -> list[Any]:
    """The rules by which transformers makes a model's tensors from those of a checkpoint."""
    if not is_pretrained(model):
        return []
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model)


def renamings(conversions: list[Any]) -> list[Any]:
    """Those that leave a tensor as it is."""
    return [x for x in conversions if not hasattr(x, "operations")]


def with_progress(model: nn.Module, items: Collection[T]) -> Iterable[T]:
    """Under transformers' bar, which its settings can turn off."""
    if not is_pretrained(model):
        return items
    from transformers.utils.logging import tqdm

    return tqdm(items, desc="Loading weights")  # type: ignore[no-any-return]


def _initializer(model: nn.Module, path: str) -> Callable[[Any], Any]:
    """That of the nearest model of transformers around a module, or else torch's convention."""
    steps = path.split(".")
    for depth in range(len(steps), -1, -1):
        owner: Any = model.get_submodule(".".join(steps[:depth]))
        if is_pretrained(owner):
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
