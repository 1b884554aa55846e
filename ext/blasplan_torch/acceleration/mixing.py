"""Changing what a module does, while it stays the same object with the same class name.

Its class becomes a subclass of its own, so hooks, ties, `isinstance` and the keys of its state stay
as they are.
"""

import functools
from collections.abc import Hashable
from typing import Any, ClassVar, Self, cast

from torch import nn


class Mixin(nn.Module):
    _recipe: ClassVar[tuple[Any, ...]]

    @classmethod
    def _members(cls, base: type[nn.Module], plan: Any) -> dict[str, Any]:
        """Further attributes for the subclass of `base`."""
        return {}

    def _prepare(self) -> None:
        """Work out ahead what each call would find. What goes stale may cost only speed."""

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._prepare()
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """No module exports the subclass, so a copy or a pickle says how to make it."""
        if "_recipe" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        return blank, self._recipe, self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _subclass(mixin: Any, base: Any, plan: Hashable) -> type[nn.Module]:
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {**names, "_recipe": (mixin, base, plan), **mixin._members(base, plan)}
    return type(base.__name__, (mixin, base), members)


def blank(mixin: Any, base: Any, plan: Hashable) -> nn.Module:
    return object.__new__(_subclass(mixin, base, plan))


def original_class(module: nn.Module) -> type[nn.Module]:
    cls: type[nn.Module] = vars(type(module)).get("_recipe", (None, type(module)))[1]
    return cls


def mix(module: nn.Module, mixin: type[Mixin], plan: Hashable = None) -> None:
    """Put `mixin` before the module's class, in place of any earlier one."""
    classes: tuple[Any, Any] = mixin, original_class(module)
    module.__class__ = _subclass(*classes, plan)
    cast(Mixin, module)._prepare()


def is_parametrized(module: nn.Module) -> bool:
    """Such a module is torch's: to read its weight may change a state, and torch needs the class
    that it gave the module to take the parametrization off."""
    return "parametrizations" in module._modules


def may_mix(module: nn.Module) -> bool:
    return "forward" not in vars(module) and not is_parametrized(module)


def is_bare(module: nn.Module) -> bool:
    """Whether a call of the module is only a call of its class's `forward`, which nobody sees."""
    state = module.__dict__
    return not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or "_compiled_call_impl" in state
        or any(_GLOBAL_HOOKS)
    )


_GLOBAL_HOOKS = [
    getattr(nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
