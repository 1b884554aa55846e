"""MLPs: modules whose whole `forward` is calls of their children, and at most one multiply.

Such a `forward` is a list of names. Whatever those name at the time of a call is called in turn,
but a layer and its activation become one product where nobody would see the difference. The
compiler always gets the original, in which it fuses for itself.
"""

import itertools
import operator
from typing import Any

import torch
from torch import Tensor, nn

from blasplan import Quantized

from .. import policy
from .._private import children_of, is_any_autocast_enabled, weight_and_bias
from ..nn.subclassing import Kind, forward_of, has_plain_attributes, origin, original_class
from . import activations, layers
from .parsing import Gate, flattened, steps_of

_OF_SEQUENTIAL = "torch.nn.modules.container", "Sequential.forward"
# On an MLP: the type of its last input on a GPU, and `_least_input`. To find that out at every call
# would slow a model that waits for the host. If it is out of date, only a fusion is missed.
_LEAST = "_blasplan_least_input"
_is_traced = torch.compiler.is_dynamo_compiling


def _replaceable(activation: Any, members: Any, following: int) -> str | None:
    """Under autocast an activation may widen its result, unless a layer narrows that again."""
    if is_any_autocast_enabled() and not any(map(layers.fusable, members[following:][:1])):
        return None
    return activations.name_of(activation)


def _in_turn(members: Any, x: Any) -> Any:
    i, count = 0, len(members)
    while i < count:
        member, i = members[i], i + 1
        kind = layers.fusable(member) if i < count else None
        if kind and (name := _replaceable(members[i], members, i + 1)):
            x, i = layers.activated(member, kind, members[i], name, x), i + 1
        else:
            x = member(x)
    return x


def _least_input(members: Any) -> int:
    """The elements under which it does not pay to fuse the first of these with the second."""
    layer, activation, *_ = members
    if not layers.is_taken(layer) or activations.takes_several_kernels(activation):
        return 0
    return policy.least_input(weight_and_bias(layer)[0])


def forget_sizes(model: nn.Module) -> None:
    """For when its weights have been replaced."""
    for module in model.modules():
        vars(module).pop(_LEAST, None)


def _for_sequential(base: Any, original: Any) -> Any:
    def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_usual = base.forward is original and len(args) == 1 and not kwargs
        if not is_usual or _is_traced() or type(args[0]) is not Tensor:
            return base.forward(module, *args, **kwargs)
        return _in_turn([*module], args[0])

    return forward


def _forward_for(base: Any, original: Any) -> Any:
    if origin(original) == _OF_SEQUENTIAL:
        return _for_sequential(base, original)
    if len(names := flattened(steps := steps_of(original))) < 2:
        return None
    code, pick, used = original.__code__, operator.itemgetter(*names), frozenset(names)
    at = next((i for i, step in enumerate(steps) if type(step) is Gate), None)
    has_one_site = not at and len(steps) <= 4  # the rest is at most a layer and a dropout

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if base.forward is not original or len(args) != 1 or kwargs:
            return base.forward(module, *args, **kwargs)
        if _is_traced() or type(x := args[0]) is not Tensor:
            return original(module, *args)
        dtype, least = module.__dict__.get(_LEAST, (None, 0))
        is_known = x.dtype is dtype
        # A tool that reloads source files gives the same function new code.
        if (is_known and x.numel() < least) or original.__code__ is not code:
            return original(module, x)
        if not used <= (children := children_of(module, used)).keys():
            return original(module, x)
        members = pick(children)
        if not is_known and policy.is_on_gpu(x):
            module.__dict__[_LEAST] = x.dtype, _least_input(members) if has_one_site else 0
        if at is None:
            return _in_turn(members, x)
        gate, activation, up = members[at : at + 3]
        kinds = layers.fusable(gate), layers.fusable(up)
        if not (kinds[0] and kinds[1] and (name := _replaceable(activation, members, at + 3))):
            return original(module, x)
        x, rest = _in_turn(members[:at], x) if at else x, members[at + 3 :]
        x = layers.gated(gate, up, kinds, activation, name, x, rest)
        if type(x) is Quantized:
            x, rest = layers.on_rounded(rest[0], x), rest[1:]
        return _in_turn(rest, x)

    return forward


MLP = Kind("mlp", _forward_for)


def sites(module: Any) -> list[tuple[tuple[Any, ...], Any, Any]]:
    """Where an MLP may fuse, now or once a hook is gone: one layer or two, an activation, and after
    a gate the module that follows, if any."""
    if not any(map(layers.is_taken, module.children())):
        return []
    cls, children = original_class(module), children_of(module, frozenset())
    names = flattened(steps := steps_of(forward_of(cls)))
    if origin(forward_of(cls)) == _OF_SEQUENTIAL:
        members = [*module]
    elif children.keys() >= {*names} and has_plain_attributes(cls, names):
        members = [Gate(*map(children.get, x)) if type(x) is Gate else children[x] for x in steps]
    else:
        return []
    found: list[Any] = [
        ((x.gate, x.up), x.activation, after) if type(x) is Gate else ((x,), after, None)
        for x, after in itertools.pairwise([*members, None])
    ]
    return [x for x in found if all(map(layers.is_taken, x[0])) and activations.is_known(x[1])]
