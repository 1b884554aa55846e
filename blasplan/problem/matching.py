"""Whether a call is the one that a plan was made for."""

from collections.abc import Collection

from ..core.errors import PlanMismatchError
from ..operands.libraries import ANY_DEVICE, device_name
from .problem import Problem, Reading
from .roles import EXTRAS, RESULTS
from .storage import with_scales

_FIX = "make another plan, or call blasplan.matmul"
_FIELDS = {
    "dtype": "dtype",
    "shape": "shape",
    "strides": "strides",
    "conj": "lazy conjugation",
    "neg": "lazy negation",
}


def check_arrays(
    planned: Problem, reading: Reading, has_out: bool, scalars: Collection[str]
) -> None:
    if reading.device not in (planned.device, ANY_DEVICE):
        raise PlanMismatchError(
            f"the arrays are on {device_name(reading.device)}, but the plan was made for "
            f"{device_name(planned.device)}; {_FIX}"
        )
    for name, operand in (("a", planned.a), ("b", planned.b), ("out", planned.out)):
        scheme, dtype = reading.storage.get(name, (None, operand.dtype))
        if dtype is not operand.dtype and operand.scheme:
            raise PlanMismatchError(
                f"{name} stands for {dtype}, but the plan was made for {operand.dtype}; {_FIX}"
            )
        if scheme and (scales := reading.arrays.get(f"{name}_scales")):
            scheme = with_scales(scheme, scales.dtype)
        if scheme != operand.scheme and name in reading.arrays:
            raise PlanMismatchError(
                f"{name} is stored as {scheme or 'plain'}, but the plan was made for "
                f"{operand.scheme or 'plain'}; {_FIX}"
            )
    expected = dict(planned.arrays)
    for name in expected.keys() - reading.arrays.keys():
        if has_out or name not in ("out", *RESULTS):
            raise PlanMismatchError(f"the plan was made with an array as {name}; pass one")
    kinds = zip(reading.options.epilogue_args, planned.options.epilogue_args, strict=True)
    for name, (mine, theirs) in zip(EXTRAS, kinds, strict=False):
        if (mine == "none") != (theirs == "none"):
            raise PlanMismatchError(f"{name} is {mine}, but the plan was made for {theirs}; {_FIX}")
    if "out_scale" in reading.scalars and "out_scale" not in scalars:
        raise PlanMismatchError(f"the plan was made without out_scale; {_FIX}")
    for name, found in reading.arrays.items():
        if name not in expected:
            raise PlanMismatchError(f"the plan was made without an array as {name}; {_FIX}")
        for field, words in _FIELDS.items():
            mine, theirs = getattr(found, field), getattr(expected[name], field)
            if mine != theirs:
                raise PlanMismatchError(
                    f"{name} has {words} {mine}, but the plan was made for {theirs}; {_FIX}"
                )


def is_served_by(problem: Problem, planned: Problem) -> bool:
    """Whether the planned steps are right for a problem with the same arrays."""
    return (
        problem.options.compute == planned.options.compute
        and problem.options.epilogue_args == planned.options.epilogue_args
        and set(problem.overlapped) <= set(planned.overlapped)
        and set(problem.host_scalars) <= set(planned.host_scalars)
        and problem.has_real_scalars >= planned.has_real_scalars
        and all(
            found.align >= expected.align
            for (_, found), (_, expected) in zip(problem.arrays, planned.arrays, strict=True)
        )
    )
