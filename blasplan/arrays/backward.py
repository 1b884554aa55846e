"""The sweeps that lie between the products of a backward pass.

They are for the extensions, which pass arrays that fit each other, and take no gradient of them.
"""

from collections.abc import Callable
from typing import Any

from ..core.dtypes import I32, U8
from ..core.views import Layout, Shape, View, contiguous_strides, scratch_view
from ..kernels import passes
from ..kernels.rows.indexed import AddRows, Gather, Invert
from ..kernels.rows.weigh import Weigh
from ..operands.hooks import unhooked
from ..planner.lowering import view_of
from ..runtime import _call
from ..runtime._call import Call, Routine
from ..runtime._table import Table
from ..steps.epilogue import Epilogue, gate, storing
from ..steps.expressions import ACCUMULATOR, Expr, load, store
from ..steps.operations import gradients
from ..steps.step import Step
from .making import routine_of

Arrays = dict[str, Layout]
Made = tuple[Shape, *tuple[Step, ...]]  # the result's shape, and the steps that fill it
Make = Callable[[Arrays, Any], Made]

_routines: "Table[Routine]" = Table(512)


def _run(make: Make, option: Any, a: Any, b: Any, /, **arrays: Any) -> Any:
    """The arrays travel under the names of a product's, so that the hot path can read them."""
    call = _call.read(unhooked(a), unhooked(b), arrays)
    key = make, option, call.key()
    if (entry := _routines.get(key)) is None:
        entry = _routines.add(key, _routine(make, option, call))
    return call.run(entry.value)


def _routine(make: Make, option: Any, call: Call) -> Routine:
    reading = call.reading()
    shape, *steps = make(reading.arrays, option)
    return routine_of(steps * (0 not in shape), reading.device, shape, reading.arrays["a"].dtype)


def _view(arrays: Arrays, slot: str) -> View:
    return view_of(slot, arrays[slot])


def _column(arrays: Arrays, slot: str) -> View:
    return _view(arrays, slot).restride((arrays[slot].strides[0], 0))


def _result(arrays: Arrays, shape: Shape) -> View:
    return View("out", arrays["a"].dtype, contiguous_strides(shape))


def _ungate(arrays: Arrays, activation: str) -> Made:
    half, whole = arrays["a"].shape, arrays["b"].shape
    z, out = _view(arrays, "b"), _result(arrays, whole)
    views = {"x": _view(arrays, "a"), "aux": z, "out": out}
    views |= {"up": z.skip(-1, half[-1]), "up_out": out.skip(-1, half[-1])}
    halves = load("aux"), load("up")
    first, second = gradients(gate(activation, *halves), ACCUMULATOR, halves)
    epilogue = Epilogue(passes.math_type(z.dtype), (store("up_out", second), store("out", first)))
    return whole, passes.sweep("ungate", half, views, epilogue)


def before_gate(grad: Any, z: Any, activation: str) -> Any:
    """The gradient of `z`, given that of `activation(z[..., :N]) * z[..., N:]`."""
    return _run(_ungate, activation, grad, z)


def _scale(arrays: Arrays, _: None) -> Made:
    shape, alpha = arrays["a"].shape, _view(arrays, "b")
    alpha = alpha.restride((0,) * (len(shape) - len(alpha.strides)) + alpha.strides)
    views = {"x": _view(arrays, "a"), "alpha": alpha, "out": _result(arrays, shape)}
    wide = passes.math_type(alpha.dtype, arrays["a"].dtype)
    epilogue = storing(wide, Expr("scale", ACCUMULATOR, load("alpha")))
    return shape, passes.sweep("scale", shape, views, epilogue)


def scaled(x: Any, alpha: Any) -> Any:
    """`x` times an array that broadcasts to it, in the type of `x`."""
    return _run(_scale, None, x, alpha)


def _weigh(arrays: Arrays, _: None) -> Made:
    slots = {"x": "a", "a": "b", "alpha": "c", "out": "out", "aux": "aux", "dots": "a_sum"}
    views = {role: _view(arrays, slot) for role, slot in slots.items() if slot in arrays}
    if ends := arrays.get("offsets"):
        views["offsets"] = _view(arrays, "offsets").skip(0, ends.shape[0] - 1).restride((0, 0))
    return arrays["a"].shape, Weigh(arrays["a"].shape, views)


def weigh(grad: Any, rows: Any, alpha: Any, offsets: Any, dots: Any, weighted: Any) -> None:
    """Multiply each row of `grad` by its `alpha` in place, and of `rows` into `weighted`.

    The column `dots` receives the products of their rows from before that. Past the last of
    `offsets` all is zero. That and `weighted` may be None, and no array may be empty.
    """
    _run(_weigh, None, grad, rows, c=alpha, offsets=offsets, out=grad, a_sum=dots, aux=weighted)


def _gather(arrays: Arrays, _: None) -> Made:
    count, columns = arrays["a"].shape
    shape = arrays["a_index"].shape[0], columns
    views = {"x": _view(arrays, "a"), "out": _result(arrays, shape)}
    if arrays["a"].dtype.bits == 8 and not arrays["a"].neg:  # every bit pattern must survive
        views = {role: view._replace(dtype=U8) for role, view in views.items()}
    return shape, Gather(shape, views | {"a_index": _column(arrays, "a_index")}, count)


def gather_rows(x: Any, index: Any) -> Any:
    """`x[index]`, of an `x` with rows, and zeros for an index that names none."""
    return _run(_gather, None, x, x, a_index=index)


def _add(arrays: Arrays, _: None) -> Made:
    terms, columns = arrays["a"].shape
    shape = arrays["offsets"].shape[0] - 1, columns
    views = {"x": _view(arrays, "a"), "out": _result(arrays, shape)}
    views |= {slot: _column(arrays, slot) for slot in ("a_index", "offsets")}
    return shape, AddRows(shape, views, terms)


def _add_indexed(arrays: Arrays, count: int) -> Made:
    terms, columns = arrays["a"].shape
    order = scratch_view("order", I32, (terms, 1), [0])
    bounds = scratch_view("bounds", I32, (count + 1, 1), [0])
    shape, inverse = (count, columns), {"out": order, "offsets": bounds}
    views = {"x": _view(arrays, "a"), "out": _result(arrays, shape)}
    return (
        shape,
        Invert((count, terms), {"a_index": _column(arrays, "a_index"), **inverse}),
        AddRows(shape, views | {"a_index": order, "offsets": bounds}, terms),
    )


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
    return _routine(_add, None, _call.read(x, x, {"a_index": order, "offsets": bounds}))
