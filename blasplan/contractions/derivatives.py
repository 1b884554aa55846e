"""The contractions that differentiating and mapping make of one, for the extensions to run."""

from collections.abc import Sequence

from .subscripts import Contraction, unused_labels


def gradient_of(contraction: Contraction, position: int) -> Contraction:
    """From the result's gradient and the other operands to that of one, which has no label twice.

    The labels that this operand alone has are left out, as its gradient is constant along them.
    """
    terms, result = contraction
    inputs = result, *terms[:position], *terms[position + 1 :]
    return Contraction(inputs, "".join([x for x in terms[position] if x in "".join(inputs)]))


def batched(contraction: Contraction, axes: Sequence[int | None]) -> Contraction:
    """With one more label: at these axes of the operands, and first in the result."""
    label = next(unused_labels(str(contraction)))
    terms = [
        term if axis is None else term[:axis] + label + term[axis:]
        for term, axis in zip(contraction.terms, axes, strict=True)
    ]
    return Contraction(tuple(terms), label + contraction.result)
