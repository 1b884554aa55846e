"""`graphs=True`: a subclass of the model's class, whose `generate` has its steps replayed.

It overrides `generate` and `forward`, and the loop between them is transformers' own.
`get_compiled_call` serves only where that loop asks for it, as it then draws one more token than it
returns. `custom_generate` is given neither the streamer nor the tokenizer.

Only `graphs` and `capture` may be imported without transformers.
"""

import functools
import sys
import warnings
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from ..nn.models import check_version, is_pretrained
from ..nn.subclassing import Kind, original_class, recipe_of, subclass
from . import capture
from .graphs import Graphs

GRAPHS = "_blasplan_graphs"  # on a model: its `Graphs`
_LEAST_VERSION = 5, 17  # of transformers
_decoding: ContextVar[Any] = ContextVar("blasplan.decoding", default=None)  # the innermost call's


def _forward_for(base: Any, original: Any) -> Any:
    def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        decoding = None if torch.compiler.is_compiling() else _decoding.get()
        if decoding is None or decoding.model is not model or args:
            return base.forward(model, *args, **kwargs)
        return decoding(kwargs)

    return forward


def _generate_for(base: Any) -> dict[str, Any]:
    @functools.wraps(base.generate)
    def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        graphs = vars(model).get(GRAPHS)
        if graphs is None or torch.compiler.is_compiling() or not capture.has_graphs(model.device):
            return base.generate(model, *args, **kwargs)
        from .decoding import Decoding

        decoding = Decoding(model, functools.partial(base.forward, model), graphs)
        outer = _decoding.set(decoding)
        try:
            return base.generate(model, *args, **kwargs)
        finally:
            _decoding.reset(outer)
            decoding.finish()

    @functools.wraps(base.get_compiled_call)
    def get_compiled_call(model: Any, config: Any) -> Any:
        stock, decoding = base.get_compiled_call(model, config), _decoding.get()
        if decoding is None or decoding.model is not model or stock == model.__call__:
            return stock
        from transformers import CompileConfig

        from .compiled import CompiledDecoding

        settings = (config or CompileConfig()).to_dict()
        if settings["backend"] == "cudagraphs":
            return stock
        return CompiledDecoding(model, stock, settings, vars(model)[GRAPHS])

    return {"generate": generate, "get_compiled_call": get_compiled_call}


GENERATOR = Kind("generator", _forward_for, _generate_for)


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
        each.__class__ = cls = original_class(each)
        if graphs:
            vars(each)[GRAPHS] = Graphs()
            if not any(map(recipe_of, cls.__mro__)):  # as when FSDP has subclassed ours
                each.__class__ = subclass(GENERATOR, cls)
