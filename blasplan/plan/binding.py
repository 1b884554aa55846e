"""Recording how one length is planned, so that the hot path can bind the others of its family.

The checks and the strategies simply run on symbols in place of the lengths. So a bound length has
passed every check, those for known defects too, and has the very steps that planning would give.
"""

from collections.abc import Collection
from contextlib import suppress

from ..core.views import Layout, Shape
from ..engines import engine_for
from ..problem.describe import describe
from ..runtime._binding import Binder, later
from ..runtime._call import Call, Routine
from ..runtime._symbols import Tape, UnrecordableError
from ..steps.schedule import Schedule
from .compiled import by_family, routine_fields


def _narrowed(symbolic: Layout, actual: Layout, lengths: Collection[int]) -> Layout:
    """Symbols are kept for the lengths, and the strides that may follow from them."""
    varies = [extent in lengths for extent in actual.shape]
    shape = [x if kept else int(x) for x, kept in zip(symbolic.shape, varies, strict=True)]
    strides = [
        x if any(varies) and abs(stride) > 1 else int(x)
        for x, stride in zip(symbolic.strides, actual.strides, strict=True)
    ]
    return symbolic._replace(shape=tuple(shape), strides=tuple(strides))


def record(
    call: Call, lengths: Collection[int], excluded: Collection[tuple[Shape, Shape]]
) -> Binder | None:
    """A binder for calls like this one, but for those with the `excluded` shapes of a and b."""
    tape, actual = Tape(), call.reading().arrays
    reading = call.reading(tape)
    arrays = {name: _narrowed(x, actual[name], lengths) for name, x in reading.arrays.items()}
    with suppress(UnrecordableError):
        problem = describe(reading._replace(arrays=arrays))
        if any((arrays["a"].shape, arrays["b"].shape) == shapes for shapes in excluded):
            return None

        def finish(schedule: Schedule) -> Routine:
            program = engine_for(problem.device).load(schedule, later)
            return later(Routine, program, *routine_fields(problem, schedule))

        if (template := by_family(problem, finish)) is not None:
            return Binder(tape, template)
    return None
