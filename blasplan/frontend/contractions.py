"""An `einsum` as stages, which a library can record one by one, and the derivatives of a stage."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from ..contractions.calls import contract, stages_for
from ..contractions.stages import Request, Stage, through
from ..contractions.subscripts import Contraction, unused_labels, written
from ..core.dtypes import BY_NAME, F64, DType, as_dtype, promote
from .arguments import Shape

__all__ = [
    "Contraction", "Request", "Stage", "batched", "by_stages", "contract", "gradient", "written",
]  # fmt: skip

T = TypeVar("T")
Names = tuple[str, ...]


class _Form(NamedTuple):
    shape: Shape
    dtype: DType


def by_stages(
    request: Request,
    operands: Sequence[T],
    forms: Sequence[tuple[Shape, Any]],
    do: Callable[[Stage, list[T]], T],
) -> T:
    """Do the stages in turn, in the order that suits operands of these shapes and types."""
    typed = [_Form(shape, as_dtype(x, f"operand {i}")) for i, (shape, x) in enumerate(forms)]
    return through(stages_for(request, typed), operands, do)


def _gradient_of(contraction: Contraction, position: int) -> Contraction:
    """From the result's gradient and the other operands to that of one.

    It has each label once, and none that this operand alone has: along those it is constant.
    """
    terms, result = contraction
    inputs = result, *terms[:position], *terms[position + 1 :]
    labels = [x for x in dict.fromkeys(terms[position]) if x in "".join(inputs)]
    return Contraction(inputs, "".join(labels))


def batched(contraction: Contraction, axes: Sequence[int | None]) -> Contraction:
    """With one more label: at these axes of the operands, and first in the result."""
    label = next(unused_labels(str(contraction)))
    terms = [
        term if axis is None else term[:axis] + label + term[axis:]
        for term, axis in zip(contraction.terms, axes, strict=True)
    ]
    return Contraction(tuple(terms), label + contraction.result)


@functools.lru_cache(maxsize=1024)
def _request(stage: Contraction, compute: str, position: int, dtype: str, inputs: Names) -> Any:
    common = functools.reduce(promote, [BY_NAME[name] for name in inputs])
    is_real_part = common.kind == "complex" and BY_NAME[dtype].kind != "complex"
    # The forward stage's compute mode may not suit other types.
    suits = {*inputs} == {dtype} or (compute == "tf32" and promote(common, F64) is not common)
    backward = _gradient_of(stage, position)
    return Request(backward, "auto", None if is_real_part else dtype, compute if suits else None)


def gradient(
    stage: Contraction, compute: str, position: int, form: tuple[Shape, str], inputs: Names
) -> tuple[Request, Shape]:
    """What gives the gradient of one operand of a stage, which has this shape and type.

    Its `inputs`, of these types, are the result's gradient and the other operands. Its result takes
    the shape that is returned, and then broadcasts to the operand. It is complex if an input is.
    """
    request = _request(stage, compute, position, form[1], inputs)
    axes = [stage.terms[position].index(label) for label in request.subscripts.result]
    return request, tuple([extent if axis in axes else 1 for axis, extent in enumerate(form[0])])
