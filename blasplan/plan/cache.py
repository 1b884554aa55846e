"""The plan cache. It is keyed exactly by `Problem`, and by the signatures that lead to one."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

from ..core import log
from ..core.errors import Refusal, UnsupportedError
from ..engines import default_device
from ..operands.libraries import ANY_DEVICE
from ..planner.families import has_coarse_families, lengths
from ..problem.describe import describe
from ..problem.problem import Problem
from ..runtime._call import Call, Routine
from ..runtime._router import Router
from ..runtime._table import Entry, Series, Table, tier_of_next
from . import binding
from .compiled import Compiled, family_model
from .explain import summary
from .tuning.store import compile_best, tuned_shapes

T = TypeVar("T", bound=Hashable)
R = TypeVar("R", bound=Routine)

_DEFAULT_SIZE = 1024
_MAX_SERIES = 4096


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    currsize: int
    maxsize: int


class _Refused(NamedTuple):
    reason: Refusal
    message: str


_Held = Routine | _Refused


def problem_of(call: Call) -> Problem:
    reading = call.reading()
    if reading.device == ANY_DEVICE:
        reading = reading._replace(device=default_device())
    try:
        return describe(reading)
    except (TypeError, ValueError, UnsupportedError) as error:
        if call.traced:
            call.traced.locate(error)
        raise


class PlanCache:
    """Its router finds known signatures, and binds new lengths, without coming here."""

    def __init__(self) -> None:
        self._table: Table[_Held] = Table(_DEFAULT_SIZE)
        self._series: OrderedDict[int, Series] = OrderedDict()
        self.router = Router(self._table, self._routine)

    def compiled(self, call: Call) -> Compiled:
        """With its steps, which a length that was only bound does not have yet."""
        problem = problem_of(call)
        entry = self._table.get(problem) or self._table.get(call.key())
        entry = entry or self._add(problem, _planned(problem))
        if type(entry.value) is Routine:
            entry.value = _planned(problem)
            self._table.link(problem, entry)
        compiled = self._opened(call, entry)
        assert isinstance(compiled, Compiled)
        return compiled

    def find(self, signature: Hashable) -> Any:
        """The routine that `made` has put under this signature, or None."""
        entry = self._table.get(signature)
        return entry and entry.value

    def made(self, task: T, make: Callable[[T], R], signature: Hashable = None) -> R:
        """The routine for a task that is no single product. A signature then leads to it too."""
        entry: Any = self._table.get(task)
        if entry is None:
            self._table.misses += 1
            start = log.clock()
            entry = self._table.add(task, make(task))
            log.report(
                start, "planned a contraction into %s%s", entry.value.dtype, entry.value.shape
            )
        if signature is not None:
            self._table.link(signature, entry)
        return entry.value  # type: ignore[no-any-return]

    def _routine(self, call: Call) -> Routine:
        problem = problem_of(call)
        entry = self._table.get(problem)
        entry = entry or self._add(problem, self._bound(call, problem) or _planned(problem))
        return self._opened(call, entry)

    def _bound(self, call: Call, problem: Problem) -> Routine | None:
        """The routine from a new binder, which then serves the rest of the family."""
        if call.has_spec or not (varying := lengths(problem)):
            return None
        start = log.clock()
        binder = binding.record(call, varying, tuned_shapes(problem))
        if binder is None or (routine := binder.bind(call)) is None:
            return None
        family = call.family_key(has_coarse_families(problem))
        self._table.add_binder(family, binder, self._series_of(problem, varying))
        if log.is_heard():
            log.report(start, "planned %s, and the lengths near it,", summary(problem))
        return routine

    def _add(self, problem: Problem, value: _Held) -> "Entry[_Held]":
        self._table.misses += 1
        series = self._series_of(problem, problem.a.shape + problem.b.shape)
        return self._table.add(problem, value, tier_of_next(series))

    def _opened(self, call: Call, entry: "Entry[_Held]") -> Routine:
        if isinstance(value := entry.value, _Refused):
            raise UnsupportedError(*value)
        if not call.has_spec:
            self._table.link(call.key(), entry)
        return value

    def _series_of(self, problem: Problem, varying: Iterable[int]) -> tuple[Series, ...]:
        """Those in which one of these extents varies, wherever it stands in a and b."""
        extents, known, found = problem.a.shape + problem.b.shape, self._series, []
        for extent in set(varying) - {1}:
            key = hash((problem.options, *[None if n == extent else n for n in extents]))
            found.append(known.pop(key, Series()))
            known[key] = found[-1]
        while len(known) > _MAX_SERIES:
            known.popitem(last=False)
        return tuple(found)

    def forget(self, problem: Problem) -> None:
        """Bound lengths do not know their problems, so they all go."""
        self._table.drop_where(lambda x: not isinstance(x, Compiled) or x.problem == problem)

    def info(self) -> CacheInfo:
        table = self._table
        return CacheInfo(table.hits, table.misses, len(table), table.maxsize)

    def clear(self) -> None:
        self._table.clear()
        self._series = OrderedDict()
        family_model.cache_clear()

    def resize(self, maxsize: int) -> None:
        self._table.resize(maxsize)


def _planned(problem: Problem) -> Compiled | _Refused:
    start = log.clock()
    try:
        compiled = compile_best(problem)
    except UnsupportedError as error:
        return _Refused(error.reason, str(error))
    if log.is_heard():
        log.report(start, "planned %s as %r", summary(problem), compiled.strategy)
    return compiled


CACHE = PlanCache()
