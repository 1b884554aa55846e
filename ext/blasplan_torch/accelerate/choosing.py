"""Which of a model's weights `weights=` quantizes, and why each other one stays plain; and which
layers `compute="fp8"` leaves alone."""

import fnmatch
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import blasplan as bp

from .._private import parameters_of
from ..nn.models import declared_ties, is_conv1d, is_transposed
from ..tensors.dtypes import FLOATS
from ..tensors.quantized import QuantizedTensor
from ..tensors.subclasses import BARE
from . import experts

_ROUTER = re.compile("rout(er|ing)|gating(?!mlp)|moegate|topkgate", re.IGNORECASE)
_HEADS = "classifier", "score", "head"
_NO_PRODUCTS = nn.Embedding, nn.EmbeddingBag, nn.Conv1d, nn.Conv2d, nn.Conv3d
_NO_PRODUCTS += nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d  # type: ignore[assignment]
_MOST_LISTED = 6


class Verdict(NamedTuple):
    """On one matrix, or one batch of them."""

    size: int
    is_transposed: bool
    why_plain: str | None
    is_meant: bool  # if it stays plain: that was asked for, or is the default


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _language_heads(model: nn.Module) -> list[nn.Module]:
    heads = [
        x.get_output_embeddings()  # type: ignore[operator]
        for x in model.modules()
        if hasattr(type(x), "get_output_embeddings")
    ]
    return [x for x in heads if isinstance(x, nn.Module)]


def _spared(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The modules that stay plain by default, with all that is in them."""
    language_heads = _language_heads(model)
    for owner in model.modules():
        if experts.is_experts(owner) and not experts.may_take(owner):
            yield owner, "its experts implementation reads plain weights"
        children = dict(owner.named_children())
        is_mixture = any("experts" in name for name in children)
        body = getattr(owner, getattr(type(owner), "base_model_prefix", ""), None)
        for name, child in children.items():
            is_gate = is_mixture and name.endswith("gate")
            if name in getattr(type(owner), "adapter_layer_names", ()):
                yield child, "it is an adapter"
            elif is_gate or _ROUTER.search(f"{name} {type(child).__name__}"):
                yield child, "it is a router"
            elif (body is not None and child is not body) or (owner is model and name in _HEADS):
                is_model = (hasattr(type(x), "base_model_prefix") for x in child.modules())
                if not (any(is_model) or any(x in language_heads for x in child.modules())):
                    yield child, "it is a head"


def kept_in_16_bits(model: nn.Module) -> set[nn.Module]:
    """Heads and routers, whose results decide between close scores."""
    roots = [*_language_heads(model), *[module for module, _ in _spared(model)]]
    return {x for root in roots for x in root.modules()}


def _obstacle(module: nn.Module, name: str, x: Tensor, scheme: bp.QuantScheme) -> str | None:
    is_layer = name == "weight" and (isinstance(module, nn.Linear) or is_conv1d(module))
    are_experts = "Experts" in type(module).__name__ or "is_transposed" in vars(module)
    if not ((is_layer and x.ndim == 2) or (are_experts and x.ndim == 3)):
        return "it is no weight of a linear layer or of experts"
    if type(x) not in BARE or x.dtype not in FLOATS:
        return f"its weight is a {type(x).__name__} of {x.dtype}"
    try:
        scheme.values_shape(tuple((x.mT if is_transposed(module, name) else x).shape))
    except ValueError:
        return f"{scheme} does not divide its weight"
    return None


def _skipped(names: Iterable[str], skip: Iterable[str]) -> set[str]:
    """A pattern may match a parameter, or any module around it."""
    paths = {name: [name[: x.start()] for x in re.finditer(r"\.|$", name)] for name in names}
    found: set[str] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip has {pattern!r}, but takes patterns such as '*.down_proj'")
        matches = re.compile(fnmatch.translate(pattern)).match
        own = {name for name, parts in paths.items() if any(map(matches, parts))}
        if not own:
            warnings.warn(f"the pattern {pattern!r} in skip matches no module", stacklevel=2)
        found |= own
    return found


def _listed(verdicts: dict[str, Verdict]) -> str:
    """The largest first, and only the first of each kind of layer."""
    kinds: dict[Any, list[str]] = {}
    for name, verdict in sorted(verdicts.items(), key=lambda item: -item[1].size):
        kinds.setdefault((re.sub("[0-9]+", "", name), verdict.why_plain), []).append(name)
    found = [
        first + f" and {len(rest)} like it" * bool(rest) + f" ({why})"
        for (_, why), (first, *rest) in kinds.items()
    ]
    return ", ".join(found[:_MOST_LISTED]) + ", and more" * (len(found) > _MOST_LISTED)


def verdicts(model: nn.Module, scheme: bp.QuantScheme, skip: Iterable[str]) -> dict[str, Verdict]:
    """On each plain matrix, by its full name. It raises if none would be quantized."""
    if not isinstance(scheme, bp.QuantScheme):
        raise TypeError(f"weights is {scheme!r}; give a scheme, such as blasplan.schemes.Q4_0")
    bp.quantize(torch.empty((0, 0), device="cpu"), scheme)  # which refuses some schemes
    own: dict[str, tuple[nn.Module, str, Any]] = {
        _joined(path, name): (module, name, x)
        for path, module in model.named_modules()
        for name, x in parameters_of(module).items()
        if x is not None
    }
    skipped, ties = _skipped(own, skip), declared_ties(model)
    uses, tied = Counter(id(x) for *_, x in own.values()), {*ties, *ties.values()}
    spared = {x: why for module, why in _spared(model) for x in module.modules()}
    embedded = {id(x) for module, _, x in own.values() if isinstance(module, _NO_PRODUCTS)}
    found, packed = {}, [x for *_, x in own.values() if type(x) is QuantizedTensor]
    for key, (module, name, x) in own.items():
        if nn.parameter.is_lazy(x) or x.ndim < 2 or "bias" in name or type(x) is QuantizedTensor:
            continue
        meant = "it is in skip" if key in skipped else spared.get(module)
        is_tied = uses[id(x)] > 1 or key in tied
        why = meant or ("its weight is tied" if is_tied else _obstacle(module, name, x, scheme))
        is_embedding = id(x) in embedded or id(own.get(ties.get(key, ""), [0])[-1]) in embedded
        if not isinstance(module, _NO_PRODUCTS):
            is_meant = bool(meant) or is_embedding
            found[key] = Verdict(x.numel(), is_transposed(module, name), why, is_meant)

    if all(x.why_plain for x in found.values()) and not any(x.scheme == scheme for x in packed):
        why = "it is quantized already" if packed else _listed(found) or "it has no linear layer"
        raise ValueError(f"weights={scheme} would quantize nothing in the model: {why}")
    unasked = {key: x for key, x in found.items() if x.why_plain and not x.is_meant}
    whole = sum(x.size for x in found.values()) + sum(x.numel() for x in packed)
    if (share := sum(x.size for x in unasked.values()) / max(whole, 1)) > 0.1:
        message = f"{share:.0%} of the model's matrices, by size, stay plain: {_listed(unasked)}"
        warnings.warn(message, stacklevel=4)
    return found
