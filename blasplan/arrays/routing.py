"""What lies around the products of a layer of experts: sorting its ids, and summing its rows."""

from typing import Any, NamedTuple

from ..core.errors import Refusal, UnsupportedError
from ..core.limits import MAX_EXTENT, MAX_GROUPS
from ..engines import engine_for
from ..kernels import passes
from ..kernels.rows.sort import sort
from ..kernels.rows.sum import SumRows
from ..operands.spec import Spec
from ..problem.problem import Reading
from ..runtime import _call
from ..runtime._call import Call, Routine
from ..steps.step import Step
from . import sweeps
from .sweeps import Made, result, view

ID_TYPES = "int64", "int32", "uint32", "int8", "uint8"  # any other integers must be converted


class Routing(NamedTuple):
    """The rows of the ragged products: one for each id, sorted by expert, and stably.

    The ids that name no expert come last, and so are in no group. All four arrays are int32.
    """

    offsets: Any  # the running end of each expert's rows
    tokens: Any  # the token of each row
    order: Any  # the position of each row's id among all ids, or -1 if it names no expert
    places: Any  # the row of each id, in their shape, or -1 likewise


ROUTING_SLOTS = Routing("a_sum", "aux", "b_sum", "out")
_ROLES = Routing("ends", "tokens", "order", "places")


def routing_shapes(shape: Any, count: int) -> Routing:
    """For ids of this shape, and so many experts."""
    rows = shape[0] * shape[1]
    return Routing((count,), (rows,), (rows,), (shape[0], shape[1]))


def _sort(reading: Reading, _: None) -> Made:
    arrays = reading.arrays
    shape, (count,) = arrays["a_index"].shape, arrays[ROUTING_SLOTS.offsets].shape
    views = {role: view(arrays, slot) for role, slot in zip(_ROLES, ROUTING_SLOTS, strict=True)}
    if 0 in shape:
        return (count,), passes.clear((count,), views["ends"])
    machine = engine_for(reading.device).machine
    return shape, *sort(shape, views | {"x": view(arrays, "a_index")}, count, machine)


def route(ids: Any, count: int) -> Routing:
    """Of ids of `(tokens, choices)` and of one of `ID_TYPES`, among `count` experts."""
    arrays, shapes = {"a_index": ids}, routing_shapes(ids.shape, count)
    if count > MAX_GROUPS or shapes.order[0] > MAX_EXTENT:
        raise UnsupportedError(
            Refusal.LIMIT,
            f"there are {count} experts and {shapes.order[0]} ids, and the limits are "
            f"{MAX_GROUPS} and {MAX_EXTENT}; split them",
        )
    allocate = _call.read_all((), arrays).allocate
    routing = Routing(*[allocate(shape, "int32") for shape in shapes])
    arrays.update(zip(ROUTING_SLOTS, routing, strict=True))
    sweeps.run(_sort, None, _call.read_all((), arrays))
    return routing


def router(arrays: dict[str, Any]) -> Routine:
    """What `route` runs, with the ids in the slot "a_index" and its results in `ROUTING_SLOTS`."""
    return sweeps.routine(_sort, None, _call.read_all((), arrays))


def _sum(reading: Reading, _: None) -> Made:
    arrays = reading.arrays
    (count, columns), (rows, terms) = arrays["a"].shape, arrays["a_index"].shape
    shape = rows, columns
    views = {"x": view(arrays, "a"), "out": result(arrays, shape)}
    if count == 0 or terms == 0:
        return shape, passes.clear(shape, views["out"])
    views |= {slot: view(arrays, slot) for slot in ("a_index", "alpha") if slot in arrays}
    return shape, SumRows(shape, views, terms, count)


def steps_around(ids: Spec, count: int, rows: Spec, weights: Spec) -> list[Step]:
    """Those of `route(ids, count)`, and of `sum_rows` by the places that it gives."""
    routing = Routing(*[Spec(shape, "int32") for shape in routing_shapes(ids.shape, count)])
    sorting = _call.read_all((), {"a_index": ids, **dict(zip(ROUTING_SLOTS, routing, strict=True))})
    summing = read_sum(rows, routing.places, weights)
    return [*_sort(sorting.reading(), None)[1:], *_sum(summing.reading(), None)[1:]]


def read_sum(x: Any, index: Any, weights: Any) -> Call:
    return _call.read_all((x,), {"a_index": index, "alpha": weights})


def sum_rows(x: Any, index: Any, weights: Any = None, call: Call | None = None) -> Any:
    """Row r is the sum of `weights[r, j] * x[index[r, j]]`, over each j whose int32 index names a
    row. `call` is what `read_sum` gave, if that is at hand."""
    return sweeps.run(_sum, None, call or read_sum(x, index, weights))


def row_summer(arrays: dict[str, Any]) -> Routine:
    """What `sum_rows` runs, with its arrays in the slots "a", "a_index" and "alpha"."""
    return sweeps.routine(_sum, None, read_sum(arrays["a"], arrays["a_index"], arrays["alpha"]))
