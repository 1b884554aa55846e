"""Such a call as a flat list: a text, the inputs of `blasplan::matmul`, and further tensors."""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from blasplan.frontend.functions import EXTRAS, Function, Traced

from .. import ops

FIRST_ARRAY = 1 + len(ops.INPUTS)
_NAMES = [name.removesuffix("_array") for name in ops.INPUTS]


class Epilogue(NamedTuple):
    """What the text says. The tensors are the arrays among `epilogue_args`; and then, in a
    backward pass, the results that were saved and the gradients that are given."""

    function: Function
    numbers: tuple[complex, ...]
    kinds: tuple[str, ...]  # of `epilogue_args`
    saved: tuple[int, ...] = ()  # among the results
    given: tuple[int, ...] = ()  # likewise
    wanted: tuple[int, ...] = ()  # among the flat inputs

    def text(self) -> str:
        """It has no quotes, so that it may go into Inductor's C++."""
        rest = json.dumps(self[1:], separators=(",", ":"), default=str)
        return f"{_written(self.function)};{_quoted(rest)}"

    def names(self) -> list[str]:
        """Of the flat inputs of a forward call."""
        return ["", *_NAMES, *[EXTRAS[i] for i, kind in enumerate(self.kinds) if kind == "array"]]


def _quoted(text: str) -> str:
    return text.replace('"', "'")


@functools.lru_cache(maxsize=256)
def _written(function: Function) -> str:
    return _quoted(function.text())


@functools.lru_cache(maxsize=256)
def _function(text: str) -> Function:
    return Function.parse(text.replace("'", '"'))


@functools.lru_cache(maxsize=1024)
def parsed(text: str) -> Epilogue:
    function, rest = text.split(";")
    numbers, *others = json.loads(rest.replace("'", '"'))
    numbers = [complex(x) if isinstance(x, str) else x for x in numbers]
    return Epilogue(_function(function), *map(tuple, (numbers, *others)))


def arguments_of(inputs: Sequence[Any]) -> dict[str, Any]:
    """Those of `matmul`, with "a" and "b" among them."""
    epilogue, arrays = parsed(inputs[0]), iter(inputs[FIRST_ARRAY:])
    a, b, kwargs, _ = ops.call_of(inputs[1:FIRST_ARRAY])
    pairs = zip(epilogue.kinds, epilogue.numbers, strict=False)
    extras = [
        next(arrays) if kind == "array" else None if kind == "none" else x for kind, x in pairs
    ]
    traced = Traced(epilogue.function, epilogue.numbers)
    return kwargs | {"a": a, "b": b, "epilogue": traced, "epilogue_args": tuple(extras)}


def run(arguments: dict[str, Any]) -> list[Tensor]:
    """It uses `arguments` up."""
    found = ops.run(arguments.pop("a"), arguments.pop("b"), arguments)
    return list(found) if isinstance(found, tuple | list) else [found]
