"""What became of the products inside `enabled()`, for `report` and the log."""

import functools
import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from blasplan.frontend import constant

from .tensors.dtypes import NAMES
from .tensors.subclasses import BARE

_logger = logging.getLogger("blasplan")
_MOST_ROWS = 1024  # after which calls on new shapes are counted together
_OTHERS = ("other shapes",)


def _forms(arguments: Iterable[Any]) -> tuple[Any, ...]:
    """Each tensor's type and shape, and any subscripts. No tensor is kept."""
    forms: list[Any] = []
    for x in arguments:
        if type(x) in BARE and not x.is_nested:
            forms.append((x.dtype, x.shape))
        elif isinstance(x, Tensor):
            forms.append(type(x).__name__)
        elif type(x) is str:
            forms.append(x)
        elif type(x) is list or type(x) is tuple:
            forms += _forms(x)
    return tuple(forms)


def _text(forms: tuple[Any, ...]) -> str:
    return ", ".join(
        x if isinstance(x, str) else f"{NAMES[x[0]]}[{','.join(map(str, x[1]))}]" for x in forms
    )


@functools.lru_cache(maxsize=4 * _MOST_ROWS)
def _log_once(function: str, forms: tuple[Any, ...], why: str) -> None:
    _logger.info("left %s(%s) to torch: %s", function, _text(forms), why)


@constant
def log_traced(function: str, why: str) -> None:
    """A graph's calls are not counted, and its lengths may be symbols."""
    _logger.info("left %s to torch while compiling: %s", function, why)


class Tally:
    def __init__(self) -> None:
        self._counts: Counter[tuple[str, tuple[Any, ...], str | None]] = Counter()

    def add(self, function: str, arguments: Iterable[Any], why: str | None) -> None:
        """`why` it was left to torch, if it was."""
        key = function, _forms(arguments), why
        if len(self._counts) >= _MOST_ROWS and key not in self._counts:
            key = function, _OTHERS, why
        self._counts[key] += 1
        if why and _logger.isEnabledFor(logging.INFO):
            _log_once(*key)

    def rows(self) -> list[tuple[str, ...]]:
        """The commonest first."""
        return [
            (function, str(count), _text(forms), "torch" if why else "blasplan", why or "it gains")
            for (function, forms, why), count in self._counts.most_common()
        ]
