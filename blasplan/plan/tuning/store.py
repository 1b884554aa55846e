"""Tuning results, in memory and as JSON files. docs/tuning.md describes the format.

Each result has a file of its own, replaced atomically, so processes never undo each other's work.
"""

import contextlib
import functools
import hashlib
import json
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from ...core import log
from ...core.errors import UnsupportedError
from ...core.files import cache_folder, write_atomically
from ...core.limits import MAX_EXTENT
from ...core.version import VERSION
from ...core.views import Shape
from ...engines import engine_for
from ...operands.schemes import QuantScheme
from ...planner.planning import Choice
from ...planner.strategies import STRATEGIES
from ...problem.problem import Problem
from ...runtime._signature import longest_like
from ...steps.cublaslt import Algorithm
from ...steps.schedule import Leg
from ..compiled import Compiled, compile_default, compile_problem

FORMAT = 1
_MAX_RECORD_BYTES = 1 << 20

_winners: dict[Problem, Choice] = {}  # of this process, whether or not they could be saved


class Result(NamedTuple):
    winner: Compiled
    microseconds: float
    default_microseconds: float


def _scheme(scheme: QuantScheme | None) -> dict[str, Any] | None:
    if scheme is None:
        return None
    fields = {"value": scheme.value, "block": scheme.block and list(scheme.block)}
    return fields | {
        "scale": scheme.scale,
        "global_scale": scheme.global_scale,
        "store": scheme.store,
    }


def _key(problem: Problem) -> dict[str, Any]:
    """Spelled out field by field, because stored files depend on every name and value here."""
    engine, options = engine_for(problem.device), problem.options
    operands, function = {"a": problem.a, "b": problem.b, "out": problem.out}, options.epilogue
    return {
        "gpu": engine.name,
        "multiprocessors": engine.machine.multiprocessors if engine.machine.is_gpu else 0,
        "cublaslt": engine.library_version,
        "operands": {
            name: {"dtype": x.dtype.name, "trans": x.trans, "scheme": _scheme(x.scheme)}
            for name, x in operands.items()
        },
        "arrays": {
            name: {
                "dtype": x.dtype.name,
                "shape": list(x.shape),
                "strides": list(x.strides),
                "align": x.align,
                "conj": x.conj,
                "neg": x.neg,
            }
            for name, x in problem.arrays
        },
        "host_scalars": list(problem.host_scalars),
        "overlapped": list(problem.overlapped),
        "activation": options.activation,
        "activation_grad": options.activation_grad,
        "compute": options.compute,
        "fast_accum": options.fast_accum,
        "strategy": options.strategy,
        "max_workspace": options.max_workspace,
        # An option that came later is left out at its default, so that earlier keys still hold.
        **{name: True for name in ("gated", "batch_invariant") if getattr(options, name)},
        **({"shares_operands": True} if problem.shares_operands else {}),
        **({"epilogue": [function.text(), *options.epilogue_args]} if function else {}),
    }


def _path(folder: Path, key: dict[str, Any]) -> Path:
    text = json.dumps(key, sort_keys=True, separators=(",", ":"))
    return folder / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.json"


def save(result: Result) -> None:
    problem, choice = result.winner.problem, result.winner.choice
    _winners[problem] = choice
    key = _key(problem)
    record = {
        "format": FORMAT,
        "blasplan": VERSION,
        "key": key,
        "shares_operands": problem.shares_operands,
        "strategy": choice.strategy,
        "variant": choice.variant,
        "route": result.winner.schedule.route,
        "algorithms": [a and a._asdict() for a in result.winner.schedule.algorithms],
        "workspaces": choice.workspaces,
        "microseconds": round(result.microseconds, 2),
        "default_microseconds": round(result.default_microseconds, 2),
    }
    path = _path(cache_folder("tuning"), key)
    try:
        write_atomically(path, json.dumps(record, indent=1).encode())
    except OSError as error:
        warnings.warn(
            f"the tuning result holds for this process only, as {path} cannot be written "
            f"({error}); set BLASPLAN_CACHE_DIR to a folder that can",
            stacklevel=3,
        )


def _read(path: Path) -> Any:
    if not path.is_file():  # to open a pipe would wait for ever
        raise ValueError("it is not a file")
    with path.open("rb") as file:
        content = file.read(_MAX_RECORD_BYTES + 1)
    if len(content) > _MAX_RECORD_BYTES:
        raise ValueError(f"it has more than {_MAX_RECORD_BYTES} bytes")
    return json.loads(content)  # from bytes, it takes a BOM and UTF-16 as editors write them


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= MAX_EXTENT:
        raise TypeError(f"{value!r:.40} is no count")
    return value


def _algorithm(fields: Any) -> Algorithm:
    return Algorithm(*map(_count, Algorithm(**fields)))


def _parse(record: Any, key: dict[str, Any]) -> Choice:
    if not isinstance(record, dict) or "format" not in record:
        raise ValueError("it is not a tuning record")
    if record["format"] != FORMAT:
        raise ValueError(f"it has format {record['format']!r}, and this blasplan reads {FORMAT}")
    if missing := {"key", "strategy", "variant", "algorithms"} - record.keys():
        raise ValueError(f"it lacks the field {min(missing)!r}")
    if record["key"] != key:
        raise ValueError("it is for another problem, GPU or cuBLASLt")
    strategy, pinned = record["strategy"], key["strategy"]
    if strategy is not None and (strategy not in STRATEGIES or pinned not in (None, strategy)):
        raise ValueError(f"it names the strategy {strategy!r}")
    try:
        algorithms = tuple(None if a is None else _algorithm(a) for a in record["algorithms"])
    except TypeError:
        raise ValueError("its algorithms are malformed") from None
    try:
        route = tuple(Leg(*map(str, leg)) for leg in record.get("route", ()))
        workspaces = tuple(map(_count, record.get("workspaces", ())))
    except TypeError:
        raise ValueError("its route or its workspaces are malformed") from None
    wanted = Leg(strategy or pinned, record["variant"])
    if (
        route
        and wanted.strategy
        and not any(wanted in (leg, (leg.strategy, None)) for leg in route)
    ):
        route = ()  # the strategy was changed by hand, or had no product left to do
    return Choice(strategy, record["variant"], algorithms, route or None, workspaces)


@functools.lru_cache(maxsize=4)
def _shapes_in(folder: Path, modified: int) -> dict[Shape, list[tuple[Shape, Shape]]]:
    """The shapes of a and b in a folder's results, by their family. `modified` dates the answer."""
    found: dict[Shape, list[tuple[Shape, Shape]]] = {}
    for path in folder.glob("*.json"):
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError, RecursionError):
            arrays = _read(path)["key"]["arrays"]
            a, b = (tuple(map(_count, arrays[name]["shape"])) for name in "ab")
            found.setdefault(_family(a, b), []).append((a, b))
    return found


def _family(a: Shape, b: Shape) -> Shape:
    return tuple([longest_like(extent, is_coarse=True) for extent in a + b])


def _shapes_of(problem: Problem) -> tuple[Shape, Shape]:
    arrays = dict(problem.arrays)
    return arrays["a"].shape, arrays["b"].shape


def tuned_shapes(problem: Problem) -> list[tuple[Shape, Shape]]:
    """The shapes near those of `problem` that may have a result, and so must not just be bound."""
    family, folder = _family(*_shapes_of(problem)), cache_folder("tuning")
    shapes = [x for x in map(_shapes_of, list(_winners)) if _family(*x) == family]
    with contextlib.suppress(OSError):
        shapes += _shapes_in(folder, folder.stat().st_mtime_ns).get(family, ())
    return shapes


def _stored_winner(problem: Problem, record: Any, key: dict[str, Any]) -> Compiled | None:
    """None if the route that another release timed is gone, or was never recorded."""
    choice, is_ours = _parse(record, key), record.get("blasplan") == VERSION
    was_default = record.get("microseconds") == record.get("default_microseconds")
    if was_default and not (is_ours or choice.strategy or choice.route):
        return None
    try:
        # An algorithm is only ever taken from those that the engine has just vetted.
        compiled = compile_problem(problem, choice)
    except UnsupportedError:
        if is_ours:
            raise
        return None
    if compiled.schedule.algorithms == choice.algorithms:
        return compiled
    if is_ours:
        raise ValueError("cuBLASLt no longer offers its algorithm, or that is known to be wrong")
    return None


def _find(problem: Problem, folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """The file that has a problem's result, and its key.

    A record without "shares_operands" was tuned for one array or for two, and serves both.
    """
    if not os.access(folder, os.F_OK):
        return None
    if os.path.exists(path := _path(folder, key := _key(problem))):
        return path, key
    if problem.shares_operands and (
        found := _find(problem._replace(shares_operands=False), folder)
    ):
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
            return None if "shares_operands" in _read(found[0]) else found
    return None


def compile_best(problem: Problem) -> Compiled:
    """The tuned plan for a problem if there is a sound one, and else the default."""
    choice, folder = _winners.get(problem), cache_folder("tuning")
    if choice is not None:
        return compile_problem(problem, choice)
    if found := _find(problem, folder):
        path, key = found
        try:
            winner = _stored_winner(problem, _read(path), key)
        except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
            cause = f"it is not valid JSON: {error}"
        except (OSError, ValueError, TypeError, UnsupportedError) as error:
            cause = str(error)
        else:
            if winner is None:
                log.logger.info("the tuning result %s gives way to this release's default", path)
            return winner or compile_default(problem)
        message = f"ignoring the tuning result {path} ({cause}); tune again, or delete it"
        warnings.warn(message, stacklevel=5)
    return compile_default(problem)
