"""A tape gives exactly what the recorded code would, or nothing."""

import math
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blasplan as bp
from blasplan.runtime import _call
from blasplan.runtime._binding import Binder, Recording, later
from blasplan.runtime._symbols import Tape, UnrecordableError

OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, operator.and_, operator.or_, min, max),
    lambda x, y: x // (y or 1),
    lambda x, y: sum(divmod(x, y or 1)),
    lambda x, y: x << y % 9,
    lambda x, y: x >> y % 9,
    lambda x, y: abs(-x).bit_length() + (y - 99).bit_length(),
    lambda x, y: x if x >= y or x == 7 else y + (x != y) + (x <= 3),
    lambda x, y: math.gcd(x, 12) + y,
]
extents = st.lists(st.integers(2, 300), min_size=3, max_size=3)
programs = st.lists(st.tuples(st.sampled_from(OPERATIONS), *[st.integers(0, 99)] * 2), max_size=6)


def call_of(shape):
    return _call.read_one(bp.Spec(shape, "float32", device="cpu"), {})


def run(program, shape):
    values = [*shape, -5, 8]
    for operation, i, j in program:
        values.append(operation(values[i % len(values)], values[j % len(values)]))
    return tuple(values)


def recorded(function, shape):
    tape = Tape()
    return Binder(tape, later(tuple, function(call_of(shape).reading(tape).arrays["a"].shape)))


@given(programs, extents, extents)
def test_a_tape_repeats_the_code_or_declines(program, first, second):
    try:
        binder = recorded(lambda shape: run(program, shape), first)
    except UnrecordableError:
        assert max(map(abs, run(program, first))) >= 2**62
        return
    assert binder.bind(call_of(first)) == run(program, first)
    assert binder.bind(call_of(second)) in (None, run(program, second))


def test_only_comparisons_narrow_a_tape():
    binder = recorded(lambda s: [s[0] * s[1] - 1, "long" if s[0] > 10 else "short"], (20, 3))
    assert binder.bind(call_of((11, 500))) == (5499, "long")
    assert binder.bind(call_of((10, 3))) is None


def test_a_long_tape_repeats_the_code():
    def sums(shape):
        return [shape[0] * i + shape[1] for i in [*range(700), *range(700)]]

    assert recorded(sums, (20, 3)).bind(call_of((7, 5))) == tuple(sums((7, 5)))


def test_a_number_beyond_the_registers_declines():
    binder = recorded(lambda s: [s[0] * s[0] * s[0]], (20,))
    assert binder.bind(call_of((2**20,))) == (2**60,)
    assert binder.bind(call_of((2**22,))) is None


@pytest.mark.parametrize("use", [hash, lambda x: x * 0.5, lambda x: x < np.inf])
def test_what_a_tape_cannot_repeat_is_an_error(use):
    with pytest.raises(UnrecordableError):
        use(Tape().word(0, 5))


def test_a_recording_fills_in_words_and_blanks_on_its_own_branch():
    tape, blanks = Tape(), [object(), object()]
    x, y = tape.word(0, 6), tape.word(1, 4)
    value = {blanks[1]: (max(x, y) * 2, blanks[0]), "fixed": 7}
    recording = Recording(tape, 2, value, blanks)
    assert recording.replay((9, 5), lambda: ["p", "q"]) == {"q": (18, "p"), "fixed": 7}
    assert recording.replay((5, 9), pytest.fail) is None
