"""Mistakes with `offsets`, `a_index`, `gated`, `batch_invariant` and an array as `alpha`."""

import numpy as np
import pytest

import blasplan as bp
from blasplan import Refusal
from blasplan.core.limits import MAX_GROUPS

from ..backends import backend
from ..layouts import Maker


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


ENDS, INDEX = np.array([2, 2, 6]), np.array([0, 5, 1])
ROWS, DENSE = (zeros(6, 4), zeros(3, 4, 8)), (zeros(6, 4), zeros(4, 8))
COLUMNS = zeros(3, 5, 4), zeros(4, 8)
GATED = {"activation": "relu", "gated": True}


@pytest.mark.parametrize(
    "operands, arguments, error, words",
    [
        (ROWS, {"offsets": [2, 2, 6]}, TypeError, "offsets is a list"),
        (ROWS, {"offsets": zeros(3)}, TypeError, "offsets is float32, but must be int32 or int64"),
        (ROWS, {"offsets": ENDS[None]}, ValueError, "must have one axis"),
        (ROWS, {"offsets": np.array([0, *ENDS])}, ValueError, "4 ends, but b has 3 matrices"),
        ((zeros(3, 6, 4), ROWS[1]), {"offsets": ENDS}, ValueError, "with offsets they must be"),
        (ROWS, {"offsets": ENDS, "bias": zeros(3, 6, 8)}, ValueError, r"each group is \(3, 1, 8\)"),
        (ROWS, {"offsets": ENDS, "c": zeros(3, 1, 8)}, ValueError, "c has shape"),
        (ROWS, {"offsets": ENDS, "out": zeros(3, 6, 8)}, ValueError, "out has shape"),
        (COLUMNS, {"a_index": INDEX}, ValueError, "with a_index must be a matrix"),
        (DENSE, {"a_index": zeros(3, dtype="int8")}, TypeError, "a_index is int8"),
        (DENSE, {"alpha": zeros(6)}, ValueError, "alpha has shape .* does not broadcast"),
        (DENSE, {"alpha": zeros(6, 1, dtype="complex64")}, TypeError, "alpha is complex64"),
        (DENSE, {"c": zeros(8), "beta": zeros(6, 1)}, ValueError, "must be one number"),
        (DENSE, {"gated": True}, ValueError, "needs activation"),
        (DENSE, {"gated": "yes"}, TypeError, "gated is 'yes'"),
        (DENSE, {"batch_invariant": 2}, TypeError, "batch_invariant is 2"),
        ((zeros(6, 4), zeros(4, 7)), GATED, ValueError, "even number of columns, but b has 7"),
        ((zeros(6, 4), zeros(4)), GATED, ValueError, "even number of columns"),
        (DENSE, GATED | {"aux": zeros(6, 4)}, ValueError, r"floating array of shape \(6, 8\)"),
        (DENSE, GATED | {"aux": zeros(6, 16, dtype="uint8")}, TypeError, "aux is uint8"),
    ],
)
def test_malformed_arguments(operands, arguments, error, words):
    for function in bp.matmul, bp.supported:
        with pytest.raises(error, match=words):
            function(*operands, **arguments)


SHARED_SCALE = bp.Spec((6, 8), "float32", scheme=bp.schemes.FP8_TENSOR)


@pytest.mark.parametrize(
    "operands, arguments, reason",
    [
        ((zeros(2, 3), zeros(3, 2)), {"offsets": zeros(MAX_GROUPS + 1, dtype="int32")}, "LIMIT"),
        (ROWS, {"offsets": ENDS, "b_sum": zeros(8)}, "EPILOGUE"),
        (DENSE, {"a_index": INDEX, "a_sum": zeros(3)}, "EPILOGUE"),
        (DENSE, {"batch_invariant": True, "out_dtype": "complex64"}, "DTYPE"),
        (DENSE, {"batch_invariant": True, "out": SHARED_SCALE}, "QUANTIZED"),
        (ROWS, {"offsets": ENDS, "strategy": "general"}, "SHAPE"),
        (DENSE, {"batch_invariant": True, "strategy": "split_k"}, "SHAPE"),
        (DENSE, GATED | {"strategy": "direct"}, "SHAPE"),
        (DENSE, {"alpha": zeros(6, 1), "strategy": "direct"}, "EPILOGUE"),
        (DENSE, {"strategy": "gate"}, "EPILOGUE"),
        (DENSE, {"strategy": "gather"}, "SHAPE"),
        (ROWS, {"offsets": ENDS.astype("uint64")}, "DTYPE"),
        (DENSE, {"bias": zeros(8, dtype="int64")}, "DTYPE"),
        (DENSE, {"out_dtype": "int64"}, "DTYPE"),
    ],
)
def test_named_refusals(operands, arguments, reason):
    with pytest.raises(bp.UnsupportedError) as caught:
        bp.plan_matmul(*operands, **arguments)
    assert caught.value.reason is Refusal[reason]


def test_int64_is_no_operand(lib):
    x = lib.array(zeros(2, 2), "int64")
    with pytest.raises(bp.UnsupportedError, match="a has dtype int64; convert it"):
        bp.matmul(x, x)


@pytest.mark.parametrize("library", ["numpy", "torch-cpu"])
@pytest.mark.parametrize(
    "ends, index, words",
    [
        ([2, 1, 3], [0, 1, 2], r"offsets\[1\] is 1"),
        ([-1, 1, 3], [0, 1, 2], r"offsets\[0\] is -1"),
        ([1, 2, 4], [0, 1, 2], r"offsets\[2\] is 4"),
        ([1, 2, 2**32 + 3], [0, 1, 2], r"offsets\[2\] is 4294967299"),
        ([1, 2, 2], [0, 1, 6], r"a_index\[2\] is 6, but a has 6 rows"),
        ([1, 2, 3], [0, -1, 2], r"a_index\[1\] is -1"),
    ],
)
def test_the_host_checks_every_call_before_it_writes(library, ends, index, words):
    pytest.importorskip(library.partition("-")[0])
    new = Maker(lib := backend(library))
    a, b = (new.random(x.shape).array for x in ROWS)
    outputs = {"out": new.poisoned((3, 8), "float8_e4m3fn"), "amax": new.poisoned(())}
    arguments = {name: x.array for name, x in outputs.items()}
    with pytest.raises(ValueError, match=words):
        bp.matmul(a, b, offsets=lib.array(ends), a_index=lib.array(index), **arguments)
    for output in outputs.values():
        output.assert_untouched()
