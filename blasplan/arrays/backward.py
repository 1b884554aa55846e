"""The sweeps that lie between the products of a backward pass.

They are for the extensions, which pass arrays that fit each other, and take no gradient of them.
"""

from typing import Any

from ..core.dtypes import I32, U8
from ..core.views import View, scratch_view
from ..engines import engine_for
from ..kernels import passes
from ..kernels.rows.indexed import AddRows, Gather
from ..kernels.rows.sort import sort
from ..kernels.rows.weigh import Weigh
from ..operands.hooks import unhooked
from ..problem.problem import Reading
from ..runtime import _call
from ..runtime._call import Routine
from ..steps.epilogue import Epilogue, gate, storing
from ..steps.expressions import ACCUMULATOR, Expr, load, store
from ..steps.operations import gradients
from ..steps.step import Step
from . import sweeps
from .sweeps import Arrays, Made, Make, result, view


def _run(make: Make, option: Any, a: Any, b: Any, /, **arrays: Any) -> Any:
    return sweeps.run(make, option, _call.read(unhooked(a), unhooked(b), arrays))


def _column(arrays: Arrays, slot: str) -> View:
    return view(arrays, slot).restride((arrays[slot].strides[0], 0))


def _ungate(reading: Reading, activation: str) -> Made:
    arrays = reading.arrays
    half, whole = arrays["a"].shape, arrays["b"].shape
    z, out = view(arrays, "b"), result(arrays, whole)
    views = {"x": view(arrays, "a"), "aux": z, "out": out}
    views |= {"up": z.skip(-1, half[-1]), "up_out": out.skip(-1, half[-1])}
    halves = load("aux"), load("up")
    first, second = gradients(gate(activation, *halves), ACCUMULATOR, halves)
    epilogue = Epilogue(passes.math_type(z.dtype), (store("up_out", second), store("out", first)))
    return whole, passes.sweep("ungate", half, views, epilogue)


def before_gate(grad: Any, z: Any, activation: str) -> Any:
    """The gradient of `z`, given that of `activation(z[..., :N]) * z[..., N:]`."""
    return _run(_ungate, activation, grad, z)


def _scale(reading: Reading, _: None) -> Made:
    arrays = reading.arrays
    shape, alpha = arrays["a"].shape, view(arrays, "b")
    alpha = alpha.restride((0,) * (len(shape) - len(alpha.strides)) + alpha.strides)
    views = {"x": view(arrays, "a"), "alpha": alpha, "out": result(arrays, shape)}
    wide = passes.math_type(alpha.dtype, arrays["a"].dtype)
    epilogue = storing(wide, Expr("scale", ACCUMULATOR, load("alpha")))
    return shape, passes.sweep("scale", shape, views, epilogue)


def scaled(x: Any, alpha: Any) -> Any:
    """`x` times an array that broadcasts to it, in the type of `x`."""
    return _run(_scale, None, x, alpha)


def _weigh(reading: Reading, _: None) -> Made:
    arrays = reading.arrays
    slots = {"x": "a", "a": "b", "alpha": "c", "out": "out", "aux": "aux", "dots": "a_sum"}
    views = {role: view(arrays, slot) for role, slot in slots.items() if slot in arrays}
    shape, ends = arrays["a"].shape, arrays.get("offsets")
    if ends and ends.shape == (0,):  # there is no last end to read, and no row is in a group
        return shape, *[passes.clear(shape, views[x]) for x in ("out", "aux", "dots") if x in views]
    if ends:
        views["offsets"] = view(arrays, "offsets").skip(0, ends.shape[0] - 1).restride((0, 0))
    return shape, Weigh(shape, views)


def weigh(grad: Any, rows: Any, alpha: Any, offsets: Any, dots: Any, weighted: Any) -> None:
    """Multiply each row of `grad` by its `alpha` in place, and of `rows` into `weighted`.

    The column `dots` receives the products of their rows from before that. Past the last of
    `offsets` all is zero. That and `weighted` may be None, and no array may be empty.
    """
    _run(_weigh, None, grad, rows, c=alpha, offsets=offsets, out=grad, a_sum=dots, aux=weighted)


def _gather(reading: Reading, _: None) -> Made:
    arrays = reading.arrays
    count, columns = arrays["a"].shape
    shape = arrays["a_index"].shape[0], columns
    views = {"x": view(arrays, "a"), "out": result(arrays, shape)}
    if arrays["a"].dtype.bits == 8 and not arrays["a"].neg:  # every bit pattern must survive
        views = {role: x._replace(dtype=U8) for role, x in views.items()}
    return shape, Gather(shape, views | {"a_index": _column(arrays, "a_index")}, count)


def gather_rows(x: Any, index: Any) -> Any:
    """`x[index]`, of an `x` with rows, and zeros for an index that names none."""
    return _run(_gather, None, x, x, a_index=index)


def _add(reading: Reading, _: None) -> Made:
    arrays = reading.arrays
    terms, columns = arrays["a"].shape
    shape = arrays["offsets"].shape[0] - 1, columns
    views = {"x": view(arrays, "a"), "out": result(arrays, shape)}
    views |= {slot: _column(arrays, slot) for slot in ("a_index", "offsets")}
    return shape, AddRows(shape, views, terms)


def _add_indexed(reading: Reading, count: int) -> Made:
    arrays = reading.arrays
    terms, columns = arrays["a"].shape
    order = scratch_view("order", I32, (terms, 1), [0])
    bounds = scratch_view("bounds", I32, (count + 1, 1), [0])
    shape, sorting = (
        (count, columns),
        {"x": view(arrays, "a_index"), "order": order, "ends": bounds},
    )
    views = {"x": view(arrays, "a"), "out": result(arrays, shape)}
    steps: list[Step] = [
        *sort((terms,), sorting, count, engine_for(reading.device).machine, has_zero=True),
        AddRows(shape, views | {"a_index": order, "offsets": bounds}, terms),
    ]
    return shape, *steps


def add_indexed_rows(x: Any, index: Any, count: int) -> Any:
    """Row r of `count` is the sum of the rows of `x` whose index is r, in their own order.

    `x` has some rows. Beyond `MOST_INVERTED`, sort the index and call `add_rows`.
    """
    return _run(_add_indexed, count, x, x, a_index=index)


def add_rows(x: Any, order: Any, bounds: Any) -> Any:
    """Row r is the sum of `x[order[bounds[r] : bounds[r + 1]]]`, of an `x` with rows."""
    return _run(_add, None, x, x, a_index=order, offsets=bounds)


def row_adder(x: Any, order: Any, bounds: Any) -> Routine:
    """What `add_rows` runs, with its arrays in the slots "a", "a_index" and "offsets"."""
    return sweeps.routine(_add, None, _call.read(x, x, {"a_index": order, "offsets": bounds}))
