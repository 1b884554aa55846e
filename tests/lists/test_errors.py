"""A bad list is refused by its entry's number, and no output is touched."""

import itertools
import random

import numpy as np
import pytest

import blasplan as bp
from blasplan.core.limits import MAX_LIST
from blasplan.lists import overlap

from .. import reference as ref
from ..layouts import Maker


class Lists:
    def __init__(self, lib, count=4):
        self.make = make = Maker(lib)
        self.placed = [make.poisoned((3, 5)) for _ in range(count)]
        shapes = {"a": (3, 32), "b": (32, 5), "c": (3, 5)}
        self.arrays = {k: [make.random(x).array for _ in range(count)] for k, x in shapes.items()}
        self.arrays["out"] = [x.array for x in self.placed]

    def assert_refused(self, error, words, **more):
        arguments = self.arrays | more
        with pytest.raises(error, match=words):
            bp.grouped_matmul(arguments.pop("a"), arguments.pop("b"), **arguments)
        for placed in self.placed:
            placed.assert_untouched()


BAD = {
    "inner sizes": ("b", (31, 5), "float32", ValueError),
    "must be a matrix": ("a", (2, 3, 32), "float32", ValueError),
    "rank 1": ("b", (32,), "float32", ValueError),
    "one type": ("b", (32, 5), "float64", TypeError),
    "all of out one type": ("out", (3, 5), "float64", TypeError),
    "result has shape": ("out", (5, 3), "float32", ValueError),
    "does not broadcast": ("c", (2, 5), "float32", ValueError),
}


@pytest.mark.parametrize("entry", [1, 3])
@pytest.mark.parametrize("words", BAD)
def test_one_bad_entry(lib, words, entry):
    (name, shape, dtype, error), lists = BAD[words], Lists(lib)
    lists.arrays[name][entry] = lists.make.random(shape, dtype).array
    lists.assert_refused(error, f"^entry {entry}: .*{words}")


@pytest.mark.parametrize("name", ["b", "out", "c"])
def test_unequal_lengths(lib, name):
    lists = Lists(lib)
    lists.assert_refused(ValueError, f"{name} has length 3, so entry 3", **{name: [None] * 3})


def test_what_is_no_list_or_no_array(lib):
    lists = Lists(lib)
    a = lists.arrays["a"]
    for bad in a[0], iter(a), dict(enumerate(a)), 3:
        lists.assert_refused(TypeError, "must be a list of matrices", a=bad)
    lists.assert_refused(TypeError, "entry 2: a is a NoneType", a=[*a[:2], None, a[3]])
    lists.assert_refused(TypeError, "Spec has no elements", a=[*a[:3], bp.Spec((3, 32), "float32")])
    lists.assert_refused(TypeError, "entry 0: c cannot be a wrapper", c=[bp.transpose(a[0])] * 4)


def test_bad_scalars_and_options(lib):
    lists = Lists(lib)
    lists.assert_refused(TypeError, "alpha is complex", alpha=1j)
    lists.assert_refused(ValueError, "beta is NaN", beta=float("nan"))
    lists.assert_refused(ValueError, "must be one number", alpha=lists.arrays["c"][0])
    lists.assert_refused(ValueError, "beta was given, but it needs c", c=None, beta=2)
    lists.assert_refused(ValueError, "compute is 'f8'", compute="f8")


def test_a_bad_quantized_entry_after_good_ones(lib):
    lists = Lists(lib)
    packed = bp.quantize(lists.make.random((5, 64)).array, bp.schemes.Q8_0)
    lists.arrays["b"][3] = bp.transpose(packed)
    lists.assert_refused(ValueError, "^entry 3: the inner sizes differ")


def test_two_libraries(torch_lib):
    lists = Lists(torch_lib)
    lists.arrays["b"][2] = np.ones((32, 5), "float32")
    lists.assert_refused(ValueError if torch_lib.on_gpu else TypeError, "^entry 2: b is")


def test_too_many_entries():
    x = [np.ones((1, 1))] * (MAX_LIST + 1)
    with pytest.raises(bp.UnsupportedError, match=f"the limit is {MAX_LIST}") as caught:
        bp.grouped_matmul(x, x)
    assert caught.value.reason is bp.Refusal.LIMIT


def test_outputs_that_cannot_be_written():
    x, out = np.ones((2, 2)), np.zeros((2, 2))
    frozen = np.zeros((2, 2))
    frozen.flags.writeable = False
    repeated = np.lib.stride_tricks.as_strided(np.zeros(3), (2, 2), (8, 8))
    for bad, words in (frozen, "read-only"), (repeated, "overlaps itself"):
        with pytest.raises(ValueError, match=f"^entry 1: out .*{words}"):
            bp.grouped_matmul([x, x], [x, x], out=[out, bad])
    assert not out.any()


def test_outputs_that_overlap(lib):
    lists = Lists(lib)
    out, a, c = (lists.arrays[name] for name in ("out", "a", "c"))
    lists.assert_refused(ValueError, r"out\[1\] shares .* out\[3\]", out=[*out[:3], out[1]])
    lists.assert_refused(ValueError, r"out\[3\] shares .* a\[0\]", out=[*out[:3], a[0][:, 4:9]])
    lists.assert_refused(ValueError, r"out\[0\] shares .* c\[2\]", c=[*c[:2], out[0], c[3]])
    lists.assert_refused(ValueError, r"out\[2\] shares .* alpha", alpha=out[2][1:2, 1])


def test_an_output_over_the_scales_of_another_entry():
    packed = bp.quantize(np.ones((6, 32), "float32"), bp.schemes.INT8_ROW)
    a, b = [np.ones((2, 32), "float32")] * 2, [bp.transpose(packed), np.ones((32, 3), "float32")]
    with pytest.raises(ValueError, match=r"out\[1\] shares memory with b\[0\]"):
        bp.grouped_matmul(a, b, out=[np.ones((2, 6), "float32"), packed.scales.reshape(2, 3)])


CUTS = {
    "a grid": lambda x: [x[i : i + 2, j : j + 3] for i in range(0, 60, 2) for j in range(0, 60, 3)],
    "columns": lambda x: [x[:, j : j + 1] for j in range(60)],
    "interleaved": lambda x: [x[i::3, j::5] for i in range(3) for j in range(5)],
    "a pinwheel": lambda x: [x[:20, :40], x[:40, 40:], x[40:, 20:], x[20:, :20], x[20:40, 20:40]],
    "transposed": lambda x: [x[:30, :30].T, x[30:, :30], x[:, 30:].T],
}


@pytest.mark.parametrize("cut", CUTS)
def test_blocks_of_one_matrix_are_apart(engine, cut):
    make = Maker(engine)
    whole = make.poisoned((60, 60), "float64")
    out = CUTS[cut](whole.array)
    a, b = ([make.random(x, "float64") for x in each] for each in _operand_shapes(out))
    bp.grouped_matmul([x.array for x in a], [x.array for x in b], out=out)
    for found, x, y in zip(CUTS[cut](whole.read()), a, b, strict=True):
        ref.assert_product(found, x.values, y.values)


def _operand_shapes(out):
    return [(x.shape[0], 2) for x in out], [(2, x.shape[1]) for x in out]


@pytest.mark.parametrize("cut", ["a grid", "columns", "interleaved"])
def test_regular_blocks_are_never_compared_in_pairs(monkeypatch, cut):
    monkeypatch.setattr(overlap, "overlap", None)
    overlap._check_once.cache_clear()
    out = CUTS[cut](np.zeros((61, 60))[1:])
    bp.plan_grouped_matmul(*[[np.ones(x) for x in each] for each in _operand_shapes(out)], out=out)


def test_overlap_is_found_exactly():
    draw, whole, verdicts = random.Random(0), np.zeros(400), set()

    def block():
        width = draw.choice([20, 20, 20, 10, 40])
        x = whole[draw.choice([0, 0, 7]) :][:360].reshape(-1, width)
        top, left, steps = draw.randrange(len(x)), draw.randrange(width), [1, 1, 1, 2, -1]
        x = x[top :: draw.choice(steps), left :: draw.choice(steps)]
        x = x[: draw.randrange(1, 8), : draw.randrange(1, 5)]
        return x.T if draw.random() < 0.2 else x

    for _ in range(1500):
        out, shared = [block() for _ in range(draw.randrange(1, 6))], block()
        a, b = ([np.ones(x) for x in each] for each in _operand_shapes(out))
        a, b = [*a, shared], [*b, np.ones((shared.shape[1], 1))]
        meets = any(np.shares_memory(*pair) for pair in itertools.combinations([*out, shared], 2))
        try:
            bp.plan_grouped_matmul(a, b, out=[*out, np.ones((len(shared), 1))])
        except ValueError as error:
            assert meets and "shares memory" in str(error)
        else:
            assert not meets
        verdicts.add(meets)
    assert verdicts == {False, True}
