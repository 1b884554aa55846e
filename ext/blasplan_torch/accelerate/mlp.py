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

from .._private import children_of, is_any_autocast_enabled
from ..nn.subclassing import Kind, Run, forward_of, has_plain_attributes, origin, original_class
from . import activations, layers
from .parsing import Gate, flattened, steps_of

_OF_SEQUENTIAL = "torch.nn.modules.container", "Sequential.forward"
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


def _runner(original: Any) -> Run | None:
    if origin(original) == _OF_SEQUENTIAL:
        return lambda module, x: (
            original(module, x) if _is_traced() or type(x) is not Tensor else _in_turn([*module], x)
        )
    if len(names := flattened(steps := steps_of(original))) < 2:
        return None
    code, pick, used = original.__code__, operator.itemgetter(*names), frozenset(names)
    at = next((i for i, step in enumerate(steps) if type(step) is Gate), None)

    def run(module: nn.Module, x: Any) -> Any:
        # A tool that reloads source files gives the same function new code.
        if _is_traced() or type(x) is not Tensor or original.__code__ is not code:
            return original(module, x)
        if not used <= (children := children_of(module, used)).keys():
            return original(module, x)
        members = pick(children)
        if at is None:
            return _in_turn(members, x)
        gate, activation, up = members[at : at + 3]
        kinds = layers.fusable(gate), layers.fusable(up)
        if not (kinds[0] and kinds[1] and (name := _replaceable(activation, members, at + 3))):
            return original(module, x)
        x = layers.gated(gate, up, kinds, activation, name, _in_turn(members[:at], x) if at else x)
        return _in_turn(members[at + 3 :], x)

    return run


MLP = Kind("mlp", _runner)


def sites(module: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """Where an MLP may fuse, now or once a hook is gone: one layer or two, and an activation."""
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
    found: list[Any] = [((x.gate, x.up), x.activation) for x in members if type(x) is Gate]
    found += [((layer,), after) for layer, after in itertools.pairwise(members)]
    return [x for x in found if all(map(layers.is_taken, x[0])) and activations.is_known(x[1])]
