"""Operators under `torch.func` and in forward mode, which a custom operator cannot do by itself.

torch peels one transform after another off an autograd function, until its forward pass is given
ordinary tensors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .. import _private
from .gradients import in_memory


def is_active() -> bool:
    return _private.are_transforms_active() or _private.is_forward_mode()


def in_turn(function: Callable[..., Any], size: int, dims: Any, inputs: Sequence[Any]) -> Any:
    """One call for each index of the mapped axis. If there is none, zeros give the shapes."""

    def at(i: int, x: Any, dim: int | None) -> Any:
        return x if dim is None else x.select(dim, i) if size else x.sum(dim).to(x.dtype)

    results = [function(*map(functools.partial(at, i), inputs, dims)) for i in range(max(1, size))]
    if isinstance(results[0], Tensor):
        return torch.stack(results)[:size], 0
    return tuple([torch.stack(x)[:size] for x in zip(*results, strict=True)]), 0


def transformable(
    forward: Callable[..., Any],
    save: Callable[[Any, Any, Any], None],
    backward: Callable[..., Any],
    tangent: Callable[[list[Any], list[Any]], Any],
    mapped: Callable[[int, Any, list[Any]], Any] | None = None,
) -> Callable[..., Any]:
    """`forward` as a function that every transform can take.

    Args:
        save, backward: As for `torch.library.register_autograd`.
        tangent: Given the inputs and then the outputs, and the tangent of each input or None.
        mapped: Given the size of a mapped axis, its place in each input, and the inputs. Where it
            gives None, there is one call for each index.
    """

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        save(ctx, inputs, output)
        values = *inputs, *(output if isinstance(output, tuple) else [output])
        ctx.constants = [None if isinstance(x, Tensor) else x for x in values]
        ctx.save_for_forward(*[x if isinstance(x, Tensor) else None for x in values])

    def jvp(ctx: Any, *tangents: Any) -> Any:
        # torch switches forward mode off in here for the transforms around this one too, whose
        # derivatives of the tangent would silently be zero.
        with _private.forward_mode(True):
            pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
            values = [y if x is None else unpack_dual(x, level=0).primal for x, y in pairs]
            return tangent(values, [x if x is None else in_memory(x) for x in tangents])

    def vmap(info: Any, dims: Any, *inputs: Any) -> Any:
        found = mapped and mapped(info.batch_size, dims, list(inputs))
        return found or in_turn(made.apply, info.batch_size, dims, inputs)

    methods: dict[str, Any] = {"setup_context": setup_context, "jvp": jvp, "vmap": vmap}
    methods |= {"forward": lambda *inputs: forward(*inputs), "backward": backward}
    members = {name: staticmethod(method) for name, method in methods.items()}
    made: Any = type("Blasplan", (torch.autograd.Function,), members)
    return made.apply  # type: ignore[no-any-return]
