"""The contractions that differentiating and mapping make of one, for the extensions to run."""

from collections.abc import Sequence

from .subscripts import Contraction, unused_labels


def gradient_of(contraction: Contraction, position: int) -> Contraction:
    """From the result's gradient and the other operands to that of one.

    It has each label once, and none that this operand alone has: along those it is constant.
    """
    terms, result = contraction
    inputs = result, *terms[:position], *terms[position + 1 :]
    labels = [x for x in dict.fromkeys(terms[position]) if x in "".join(inputs)]
    return Contraction(inputs, "".join(labels))


def gradient_shape(gradient: Contraction, term: str, shape: Sequence[int]) -> list[int]:
    """In which the result of `gradient_of` broadcasts to an operand."""
    axes = [term.index(label) for label in gradient.result]
    return [extent if axis in axes else 1 for axis, extent in enumerate(shape)]


def batched(contraction: Contraction, axes: Sequence[int | None]) -> Contraction:
    """With one more label: at these axes of the operands, and first in the result."""
    label = next(unused_labels(str(contraction)))
    terms = [
        term if axis is None else term[:axis] + label + term[axis:]
        for term, axis in zip(contraction.terms, axes, strict=True)
    ]
    return Contraction(tuple(terms), label + contraction.result)
