"""Running the backward pass of an epilogue function, on the arrays of any library.

`arguments` are those of a call, with "a" and "b" among them and with a `Traced` as "epilogue".
Gradients go by the names of arguments, and by those of `EXTRAS`.
"""

from collections.abc import Collection, Mapping
from typing import Any

from ...functions.backward import derivation
from ...functions.traced import Function
from ...problem.roles import EXTRAS
from ..functions import call_type, site_in, sorted_out
from .library import Form, Library, Window, halves_of
from .pieces import Product
from .sweeping import Sweeper

__all__ = ["Form", "Library", "Window", "gradients", "halves_of", "saving"]


def _forward(arguments: Mapping[str, Any], wanted: Collection[str]) -> derivation.Forward:
    nodes = {EXTRAS.index(name) + 1 if name in EXTRAS else 0 for name in wanted}
    return derivation.Forward(
        arguments["epilogue"].function,
        sorted_out(arguments["epilogue_args"])[0],
        site_in(arguments),
        arguments.get("activation"),
        bool(arguments.get("gated")),
        tuple(sorted(nodes)),
    )


def saving(
    arguments: Mapping[str, Any], wanted: Collection[str]
) -> tuple[Function, tuple[int, ...]]:
    """The call's function with further results after its own, and which of them all to save.

    It raises if there is no gradient.
    """
    return derivation.saving(_forward(arguments, wanted))


def gradients(
    library: Library,
    arguments: Mapping[str, Any],
    wanted: Collection[str],
    saved: Mapping[int, Any],
    grads: Mapping[int, Any],
) -> dict[str, Any]:
    """Those of `wanted` that are not zero, in torch's convention for complex numbers. Each has its
    argument's shape, and maybe a wider type.

    Args:
        saved, grads: Some of the results and of their gradients, by position. What is needed and
            was not saved is computed again.
    """
    backward = derivation.derived(_forward(arguments, wanted), tuple(grads))
    own = [name for name in wanted if name not in EXTRAS]
    product = Product(library, arguments, backward.site, call_type(arguments), own)
    return Sweeper(library, backward, product, arguments).run(saved, grads)
