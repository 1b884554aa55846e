"""Reading subscripts by NumPy's rules, and checking them against the operands' shapes."""

import contextlib
import functools
import itertools
import operator
import re
import string
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..core.errors import Refusal, UnsupportedError
from ..core.limits import MAX_RANK

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # as NumPy numbers them
_ELLIPSIS = "..."
# A label is a letter, or one of the later characters with which opt_einsum goes on. The ellipsis
# as one character is none, as it would silently stand for a single axis.
_LABELS = r"[a-zA-Z \xaa\xb5\xba\xc0-\u2025\u2027-\U0010ffff]*"


class Contraction(NamedTuple):
    """Subscripts in full: one label for each axis, and one extent for each label."""

    terms: tuple[str, ...]
    result: str

    def __str__(self) -> str:
        return f"{','.join(self.terms)}->{self.result}"

    def extents(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        return dict(zip("".join(self.terms), itertools.chain(*shapes), strict=True))

    def result_shape(self, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        extents = self.extents(shapes)
        return tuple([extents[label] for label in self.result])


def written(text: str) -> Contraction:
    """The contraction that `str` gave this text for."""
    terms, result = text.split("->")
    return Contraction(tuple(terms.split(",")), result)


def _more_letters() -> Iterator[str]:
    return filter(str.isalpha, map(chr, itertools.count(0x100)))


def unused_labels(used: str) -> Iterator[str]:
    """Letters for as long as there are any."""
    return (x for x in itertools.chain(reversed(_LETTERS), _more_letters()) if x not in used)


def from_sublists(arguments: Sequence[Any]) -> tuple[str, tuple[Any, ...]]:
    """The subscripts and the operands of NumPy's other form: `a, [0, 1], b, [1, 2], [0, 2]`."""
    if len(arguments) < 2:
        raise ValueError("einsum needs subscripts and at least one operand")
    sublists = [*arguments[1::2], *arguments[len(arguments) // 2 * 2 :]]
    numbers = sorted({operator.index(x) for sublist in sublists for x in sublist if x is not ...})
    if numbers and numbers[0] < 0:
        raise ValueError(f"a subscript is {numbers[0]}; it must be 0 or more")
    more = _more_letters()  # in rising order too, which an implicit result follows
    letters = {n: _LETTERS[n] if n < len(_LETTERS) else next(more) for n in numbers}

    def label(entry: Any) -> str:
        return _ELLIPSIS if entry is ... else letters[operator.index(entry)]

    text = ",".join(["".join(map(label, sublist)) for sublist in arguments[1::2]])
    if len(arguments) % 2:
        text += f"->{''.join(map(label, arguments[-1]))}"
    return text, tuple(arguments[:-1:2])


def of_tensordot(left: Sequence[int], right: Sequence[int], axes: Any) -> str:
    """The subscripts of `tensordot`, for operands of these shapes."""
    if _is_number(axes):
        if operator.index(axes) < 0:
            raise ValueError(f"axes is {axes}; it must be 0 or more, or a pair of sequences")
        axes = range(-axes, 0), range(axes)
    first, second = (_axes(x, len(shape)) for x, shape in zip(axes, (left, right), strict=True))
    if [left[axis] for axis in first] != [right[axis] for axis in second]:
        raise ValueError(
            f"the axes {first} of the shape {tuple(left)} do not match {second} of {tuple(right)}"
        )
    labels = _LETTERS + "αβγδεζηθικλμ"  # for two arrays of MAX_RANK
    a, b = labels[: len(left)], list(labels[len(left) :][: len(right)])
    for one, other in zip(first, second, strict=True):
        b[other] = a[one]
    return f"{a},{''.join(b)}->{''.join([x for x in (*a, *b) if (x in a) != (x in b)])}"


def _is_number(x: Any) -> bool:
    return not isinstance(x, Sequence) and getattr(x, "ndim", 0) == 0


def _axes(given: Any, rank: int) -> list[int]:
    axes = [operator.index(axis) for axis in ([given] if _is_number(given) else given)]
    found = [axis % rank for axis in axes if -rank <= axis < rank]
    if len({*found}) < len(axes):
        raise ValueError(f"the axes {axes} are not distinct axes of an array of rank {rank}")
    return found


def _term(text: str, owner: str) -> str:
    if not re.fullmatch(rf"{_LABELS}(\.\.\.{_LABELS})?", text):
        raise ValueError(
            f"{owner} has the subscripts {text!r}; they must be letters, with at most one '...'"
        )
    return text.replace(" ", "")


def _spelt_out(term: str, rank: int, spare: str, position: int) -> str:
    """The ellipsis takes the last of the labels `spare`."""
    hidden = rank - len(term.replace(_ELLIPSIS, ""))
    if hidden < 0 or (hidden and _ELLIPSIS not in term):
        raise ValueError(
            f"operand {position} has {rank} axes, but its subscripts {term!r} name "
            f"{rank - hidden}; give each axis a letter, or let '...' stand for some"
        )
    return term.replace(_ELLIPSIS, spare[len(spare) - hidden :])


def _result(text: str | None, named: str, spare: str) -> str:
    if text is None:
        return spare + "".join(sorted([label for label in named if named.count(label) == 1]))
    text = _term(text, "the result")
    for label in text.replace(_ELLIPSIS, ""):
        if label not in named:
            raise ValueError(f"the result has the subscript {label!r}, but no operand does")
        if text.count(label) > 1:
            raise ValueError(f"the result has the subscript {label!r} more than once")
    return text.replace(_ELLIPSIS, spare)


def _extents(terms: Sequence[str], shapes: Sequence[Sequence[int]], spare: str) -> dict[str, int]:
    extents: dict[str, int] = {}
    for position, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        for label, extent in zip(term, shape, strict=True):
            name = "an axis under '...'" if label in spare else repr(label)
            if extent != shape[term.index(label)]:
                raise ValueError(
                    f"operand {position} repeats {name}, but those axes of its shape "
                    f"{tuple(shape)} differ"
                )
            if extents.get(label, 1) == 1:
                extents[label] = extent
            elif extent != 1 and extent != extents[label]:
                raise ValueError(
                    f"{name} has extent {extent} in operand {position}, and {extents[label]} "
                    "before it; they must be equal, or one of them 1"
                )
    return extents


def _parsed(subscripts: str, shapes: Sequence[Sequence[int]]) -> Contraction:
    inputs, arrow, output = subscripts.partition("->")
    terms = [_term(text, f"operand {i}") for i, text in enumerate(inputs.split(","))]
    if len(terms) != len(shapes):
        raise ValueError(
            f"the subscripts {subscripts!r} are for {len(terms)} operands, "
            f"but {len(shapes)} were given"
        )
    named, fresh = "".join(terms).replace(_ELLIPSIS, ""), unused_labels(subscripts)
    hidden = [len(x) - len(term) + len(_ELLIPSIS) for term, x in zip(terms, shapes, strict=True)]
    count = max([0, *(n for n, term in zip(hidden, terms, strict=True) if _ELLIPSIS in term)])
    spare = "".join(itertools.islice(fresh, count))
    terms = [_spelt_out(term, len(shapes[i]), spare, i) for i, term in enumerate(terms)]
    result = _result(output if arrow else None, named, spare)
    if len(result) > MAX_RANK:
        raise UnsupportedError(
            Refusal.LIMIT, f"the result has {len(result)} axes, and the limit is {MAX_RANK}"
        )
    extents = _extents(terms, shapes, spare)
    terms = [
        "".join([x if n == extents[x] else next(fresh) for x, n in zip(term, shape, strict=True)])
        for term, shape in zip(terms, shapes, strict=True)
    ]
    return Contraction(tuple(terms), result)


_remembered = functools.lru_cache(maxsize=1024)(_parsed)


def parse(subscripts: str, shapes: Sequence[Sequence[int]]) -> Contraction:
    """An axis of extent 1 that broadcasts gets a label of its own, and so is summed away."""
    with contextlib.suppress(ValueError):  # which is raised again below, with the true extents
        alike = tuple([tuple([1 if n == 1 else 2 for n in shape]) for shape in shapes])
        whole = _remembered(subscripts, alike)
        labels = "".join(whole.terms)
        if len({*zip(labels, itertools.chain(*shapes), strict=True)}) == len({*labels}):
            return whole
    return _parsed(subscripts, shapes)
