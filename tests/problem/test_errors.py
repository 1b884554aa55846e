"""Malformed arguments, requests that cannot be served, and what is left after either."""

import math
import pickle
import subprocess
import sys

import numpy as np
import pytest

import blasplan as bp
from blasplan import Refusal

from ..layouts import Maker
from ..reference import assert_product

ENTRIES = [bp.matmul, bp.plan_matmul, bp.plan_candidates, bp.tune]


class Array:
    """Stands for an array of the library under test."""

    def __init__(self, *shape, dtype="float32", strides=None):
        self.layout = shape, dtype, strides


def of_type(dtype, out=None):
    return {
        "a": Array(2, 3, 4, dtype=dtype),
        "b": Array(4, 5, dtype=dtype),
        "out": Array(2, 3, 5, dtype=out or dtype),
    }


RESULT = Array(2, 3, 5)
GELU, SLOPE = {"activation": "gelu"}, {"activation_grad": "gelu", "aux": RESULT}

# Each is a change to a (2, 3, 4) @ (4, 5) product into `out`, and the start of the complaint.
BAD_VALUES = [
    ({"a": Array()}, "a is 0-d"),
    ({"b": Array(3, 5)}, "the inner sizes differ"),
    ({"b": Array(3, 4, 5)}, r"the batch axes \(2,\) of a and \(3,\) of b"),
    ({"out": Array(3, 5)}, r"out has shape \(3, 5\), but .* \(2, 3, 5\)"),
    ({"out": Array(1, 2, 3, 5)}, "out has shape"),
    ({"bias": Array(3)}, r"bias has shape \(3,\), which does not broadcast"),
    ({"c": Array(1, 2, 3, 5)}, "c has shape"),
    ({"beta": 0.5}, "beta was given, but it needs c"),
    ({"alpha": math.nan}, "alpha is NaN"),
    ({"c": RESULT, "beta": np.float32("nan")}, "beta is NaN"),
    ({"alpha": Array(2)}, "alpha has shape"),
    ({"activation": "tanh"}, "activation is 'tanh'; it must be one of 'relu'"),
    ({"compute": "half"}, "compute is 'half'"),
    ({"strategy": "fastest"}, "strategy is 'fastest'"),
    ({"max_workspace": -1}, "max_workspace is -1"),
    (GELU | SLOPE, "activation and activation_grad exclude each other"),
    ({"activation_grad": "gelu"}, "activation_grad needs aux"),
    ({"aux": RESULT}, "aux was given, but it needs activation"),
    (GELU | {"aux": Array(3, 5)}, "aux has shape .*empty_aux"),
    ({"activation": "relu", "aux": Array(2, 3, 1, dtype="uint8")}, r"aux has .* \(2, 3, 16\)"),
    ({"bias_grad": Array(5)}, "bias_grad was given, but it needs activation_grad"),
    (SLOPE | {"bias_grad": Array(3)}, r"bias_grad has shape \(3,\), but needs \(2, 5\)"),
    ({"a_sum": Array(2, 4)}, "a_sum has shape"),
    ({"b_sum": Array(2, 5, strides=(0, 1))}, "b_sum overlaps itself"),
    ({"out_scale": 2.0}, "out_scale was given, but it needs an FP8 result"),
    ({"amax": Array()}, "amax was given, but it needs an FP8 result"),
]
BAD_TYPES = [
    ({"a": [[1.0]]}, "a is a list"),
    ({"b": None}, "b is a NoneType"),
    ({"bias": 1.0}, "bias is a float"),
    ({"alpha": "2"}, "alpha is a str.*pass a number"),
    ({"bias": bp.transpose(np.ones((5, 3)))}, "bias cannot be a wrapper"),
    ({"out": bp.transpose(np.ones((5, 3)))}, "out cannot be a wrapper"),
    ({"c": bp.Spec((3, 5), "float32", scheme=bp.schemes.FP8_ROW)}, "c is quantized"),
    ({"gamma": 1}, "there is no argument 'gamma'"),
    ({"alpha": 1j}, "alpha is complex"),
    ({"bias": Array(5, dtype="complex64")}, "bias is complex64"),
    ({"out_dtype": "float16"}, "out is float32, but out_dtype is float16"),
    ({"out_dtype": "real"}, "'real' is not a dtype"),
    (of_type("complex64", "float32"), "the product of complex64 .* cannot be stored as float32"),
    (of_type("float32", "int32"), "the product of float32 .* cannot be stored as int32"),
    (of_type("int8", "int32") | {"alpha": 0.5}, "alpha is real"),
    (of_type("int8", "int32") | GELU, "gelu cannot give an int32 result"),
    (of_type("float8_e4m3fn") | {"out": None}, "FP8 operands have no default result type"),
    ({"activation": "relu", "aux": RESULT}, "aux is float32, but relu needs a uint8 mask"),
    ({"activation": ["relu"]}, "activation is a list"),
    ({"max_workspace": 1e6}, "max_workspace is 1000000.0"),
    ({"fast_accum": "yes"}, "fast_accum is 'yes'"),
    ({"stream": "default"}, "stream is 'default'"),
]
UNSUPPORTED = [
    (of_type("int64"), Refusal.DTYPE, "a has dtype int64; convert it"),
    (of_type("int32"), Refusal.DTYPE, "a is int32"),
    (of_type("uint8"), Refusal.DTYPE, "a is uint8"),
    (of_type("int8"), Refusal.DTYPE, "an int8 result would wrap"),
    (of_type("complex64") | GELU, Refusal.EPILOGUE, "gelu is not defined"),
    (of_type("float64") | {"compute": "tf32"}, Refusal.COMPUTE, "compute='tf32' cannot"),
    ({"compute": "f16"}, Refusal.COMPUTE, "compute='f16' cannot"),
    ({"compute": "i32"}, Refusal.COMPUTE, "compute='i32' cannot"),
    ({"strategy": "direct", "activation": "silu"}, Refusal.EPILOGUE, "strategy 'direct' cannot"),
    ({"b": Array(4, 5, dtype="float16"), "max_workspace": 0}, Refusal.WORKSPACE, "the copy of b"),
]


@pytest.fixture
def call(lib):
    """Calls a function on the changed product. No array may have been written afterwards."""
    placed = []

    def make(x):
        placed.append(Maker(lib).random(*x.layout))
        return placed[-1].array

    def calling(function, change):
        arguments = of_type("float32") | change
        arguments = {n: make(x) if isinstance(x, Array) else x for n, x in arguments.items()}
        return function(arguments.pop("a"), arguments.pop("b"), **arguments)

    yield calling
    for each in placed:
        each.assert_untouched()


@pytest.mark.parametrize(
    ("error", "change", "words"),
    [
        pytest.param(error, change, words, id=words)
        for error, cases in [(ValueError, BAD_VALUES), (TypeError, BAD_TYPES)]
        for change, words in cases
    ],
)
def test_a_malformed_argument_raises_everywhere(call, error, change, words):
    for function in (*ENTRIES, bp.supported):
        with pytest.raises(error, match=f"^{words}"):
            call(function, change)


@pytest.mark.parametrize(
    ("change", "reason", "words"), UNSUPPORTED, ids=[c[2] for c in UNSUPPORTED]
)
def test_a_refusal_has_a_name(call, change, reason, words):
    assert call(bp.supported, change) is False
    for function in ENTRIES:
        with pytest.raises(bp.UnsupportedError, match=f"^{words}") as caught:
            call(function, change)
        assert caught.value.reason is reason


def test_supported_touches_nothing(call):
    assert call(bp.supported, GELU | {"aux": RESULT, "a_sum": Array(3)}) is True


def test_two_outputs_cannot_share_memory(lib):
    new = Maker(lib)
    x, out = new.random((8, 8)).array, new.poisoned((8, 8))
    with pytest.raises(ValueError, match="are both written, and share memory"):
        bp.matmul(x, x, out=out.array, a_sum=out.array[3])
    out.assert_untouched()


def spec(*shape, strides=None):
    return bp.Spec(shape, "float32", strides=strides, device="cpu")


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (spec(*[1] * 33), spec(1), "a has 33 axes, and the limit is 32"),
        (spec(2), spec(2, 2**31), "b has an axis of 2147483648"),
        (spec(2**80, 2), spec(2), "a has an axis of"),
        (spec(2**30, 2**30), spec(2**30), "a has .* bytes"),
        (spec(2, 2, strides=(2**70, 1)), spec(2), "a has .* bytes"),
        (spec(2**16, 1, 1, 1), spec(2**15, 1, 1), "the batch has 2147483648 matrices"),
        (spec(2**30, 1), spec(1, 2**30), "the result has .* bytes"),
    ],
)
def test_a_size_past_a_limit_is_refused(a, b, words):
    with pytest.raises(bp.UnsupportedError, match=words) as caught:
        bp.plan_matmul(a, b)
    assert caught.value.reason is Refusal.LIMIT


def test_the_highest_rank_works(engine):
    new = Maker(engine)
    a, b = new.random((2, 1, *[1] * 26, 2, 1, 3, 4)), new.random((2, *[1] * 26, 1, 2, 4, 5))
    assert_product(engine.host(bp.matmul(a.array, b.array)), a.values, b.values)


@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        (np.ones((2, 2), ">f4"), bp.UnsupportedError, "dtype >f4"),
        (np.ones((2, 2), object), bp.UnsupportedError, "dtype object"),
        (np.ones((2, 2), "f4,i1")["f0"], bp.UnsupportedError, "not whole elements"),
        (np.ma.ones((2, 2)), TypeError, "would lose its mask"),
    ],
)
def test_numpy_arrays_that_cannot_be_read(x, error, words):
    with pytest.raises(error, match=words):
        bp.matmul(x, x)


@pytest.mark.parametrize(
    ("attempt", "error", "words"),
    [
        (lambda x: bp.supported(x, x, stream=0), ValueError, "the arrays are on the host"),
        (lambda x: bp.plan_candidates(x, x, count=0), ValueError, "count is 0"),
        (lambda x: bp.tune(x, x, budget=0), ValueError, "budget is 0"),
        (lambda x: bp.Spec((2, -1), "float32"), ValueError, "negative extent"),
        (lambda x: bp.Spec((2, 2), "float32", strides=(1,)), ValueError, "do not match"),
        (lambda x: bp.Spec((2, 2), "float32", align=24), ValueError, "power of two"),
        (lambda x: bp.Spec((2, 2), "float32", device="tpu"), ValueError, "device is 'tpu'"),
        (lambda x: bp.Spec((2, 2), "real"), TypeError, "not a dtype"),
        (lambda x: bp.matmul(x, bp.Spec((2, 2), "f8", device=0)), ValueError, "b is on cuda:0"),
    ],
)
def test_other_misuse(attempt, error, words):
    with pytest.raises(error, match=words):
        attempt(np.ones((2, 2)))


def test_the_error_classes():
    assert issubclass(bp.OrientationError, bp.PlanMismatchError)
    assert issubclass(bp.PlanMismatchError, ValueError)
    error = pickle.loads(pickle.dumps(bp.UnsupportedError(Refusal.LIMIT, "too large")))
    assert (error.reason, str(error)) == (Refusal.LIMIT, "too large")


def test_numpy_users_import_no_other_library():
    script = (
        "import sys, numpy, blasplan; blasplan.matmul(numpy.eye(2), numpy.eye(2));"
        "print({'torch', 'cupy', 'cuda', 'nvmath'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_advice_for_the_adjoint_of_a_vector_keeps_the_conjugate():
    with pytest.raises(ValueError, match=r"x\.conj\(\)"):
        bp.adjoint(np.ones(3, complex))


def test_every_type_that_is_advised_for_an_operand_is_served():
    with pytest.raises(bp.UnsupportedError, match="one of") as refused:
        bp.matmul(np.ones((2, 2), np.int64), np.ones((2, 2)))
    for name in str(refused.value).partition("one of ")[2].split(", "):
        assert bp.supported(bp.Spec((2, 2), name), np.ones((2, 2)))
