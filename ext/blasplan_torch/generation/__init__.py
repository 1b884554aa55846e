"""`graphs=True`: transformers' own loop of greedy search and sampling, with its steps replayed.

Only `graphs` and `capture` may be imported without transformers.
"""

import functools
import sys
import warnings
from typing import Any

from torch import nn

from ..nn.models import check_version, is_pretrained
from . import capture
from .graphs import Graphs

GRAPHS = "_blasplan_graphs"  # on a model: its `Graphs`
_LEAST_VERSION = 5, 17  # of transformers


def _generators(model: nn.Module) -> list[Any]:
    modules: list[Any] = list(model.modules())
    return [x for x in modules if is_pretrained(x) and x.can_generate()]


def check_graphs(graphs: object) -> None:
    if graphs is not None and not isinstance(graphs, bool):
        raise TypeError(f"graphs is {graphs!r}, but must be True or False")
    if graphs and "transformers" in sys.modules:
        check_version(_LEAST_VERSION)


def set_graphs(model: nn.Module, graphs: bool) -> None:
    """Either way, the graphs that it has are dropped."""
    generators = _generators(model)
    if graphs and not generators:
        warnings.warn(
            "graphs does nothing, as no model of transformers here generates", stacklevel=3
        )
    for each in generators:
        vars(each).pop(GRAPHS, None)
        if graphs:
            vars(each)[GRAPHS] = new_graphs()


def new_graphs() -> Graphs:
    _wrap_loop()
    return Graphs()


@functools.cache
def _wrap_loop() -> None:
    """`get_compiled_call` would not tell when a call ends, and it changes how the loop stops."""
    from transformers import GenerationMixin

    from .decoding import Decoding

    mixin: Any = GenerationMixin
    original = mixin._sample

    @functools.wraps(original)
    def sample(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        graphs, config = vars(model).get(GRAPHS), kwargs.get("generation_config")
        if graphs is None or config is None or not capture.has_graphs(model.device):
            return original(model, *args, **kwargs)
        decoding = Decoding(model, graphs)
        try:
            return original(decoding, *args, **kwargs)
        finally:
            decoding.finish(config.return_dict_in_generate)

    mixin._sample = sample
