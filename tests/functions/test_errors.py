"""What a function may not do is refused by name, with the user's line, and touches no output."""

import gc
import inspect
import math

import numpy as np
import pytest

import blasplan as bp
from blasplan.core.limits import MAX_OPERATIONS
from blasplan.functions.traced import Function
from blasplan.steps import expressions

A, B, V = np.ones((6, 4)), np.ones((4, 8)), np.ones(8)


def assigning(z, v):
    z[0] = 0


def changing(z, v):
    v *= 2


def changing_a_view(z, v):
    z[:, :4].clip(0).__iadd__(1), z.__iadd__(1)


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda z, v: z + V, TypeError, "add was given an array that .* captured"),
        (lambda z, v: V * z, TypeError, "multiply was given an array"),
        (lambda z, v: z @ V, TypeError, "matmul was given an array"),
        (lambda z, v: z + "1", TypeError, "add was given a str"),
        (lambda z, v: z if z.sum() > 0 else -z, TypeError, "cannot branch"),
        (lambda z, v: max(z, v), TypeError, "cannot branch"),
        (lambda z, v: math.exp(z), TypeError, "cannot become a Python number"),
        (lambda z, v: np.asarray(z), TypeError, "cannot become a real array"),
        (lambda z, v: np.sort(z), TypeError, "NumPy's sort is not an operation"),
        (lambda z, v: np.arctan(z), TypeError, "NumPy's arctan is not an operation"),
        (lambda z, v: np.add.outer(z, v), TypeError, "add.outer is not an operation"),
        (lambda z, v: z.cumsum(-1), TypeError, "cumsum is not an operation"),
        (lambda z, v: z << 1, TypeError, "lshift is not an operation"),
        (lambda z, v: [*z], TypeError, "iteration is not an operation"),
        (lambda z, v: np.exp(z, out=z), TypeError, "exp cannot have out"),
        (lambda z, v: np.exp(z, where=v), TypeError, "exp cannot take these arguments"),
        (lambda z, v: z.sum(-1, initial=1), TypeError, "sum cannot have initial"),
        (lambda z, v: z[v > 0], TypeError, "use take_along_axis or where"),
        (lambda z, v: z & v, TypeError, "bitwise_and .* not defined for float"),
        (lambda z, v: np.tanh(z * 1j), TypeError, "tanh .* not defined for complex"),
        (lambda z, v: np.take_along_axis(z, v[:6, None], 1), TypeError, "index of integers"),
        (assigning, TypeError, "assignment to an index"),
        (changing, TypeError, "in place"),
        (changing_a_view, TypeError, "in place"),
        (lambda z, v: z * v[:3], ValueError, r"multiply .* shapes \(6, 8\) and \(3,\)"),
        (lambda z, v: z.sum(2), ValueError, "sum .* axis 2"),
        (lambda z, v: z.T @ v, ValueError, "matmul .* inner sizes"),
        (lambda z, v: z.topk(9), ValueError, "topk .* k = 9"),
        (lambda z, v: (z * v[:0, None, None].max()), ValueError, "max .* empty axis"),
        (lambda z, v: z[:, :3], bp.UnsupportedError, "index .* other than a half"),
        (lambda z, v: z[0], bp.UnsupportedError, "index .* other than a half"),
        (lambda z, v: z[:, :4] * z[:, ::2], bp.UnsupportedError, "unlike parts of z"),
        (lambda z, v: z[..., None] * v, bp.UnsupportedError, "would repeat z"),
        (lambda z, v: z @ z.T, bp.UnsupportedError, "z on both sides"),
        (lambda z, v: z.argmax(), bp.UnsupportedError, "argmax .* one axis"),
        (lambda z, v: z.reshape(8, 6), bp.UnsupportedError, "reshape"),
        (lambda z, v: z.astype(np.uint16), bp.UnsupportedError, "cast to uint16"),
    ],
)  # fmt: skip
def test_an_error_names_the_operation_and_the_line(function, error, words):
    line = function.__code__.co_firstlineno + (function.__name__ != "<lambda>")
    out = np.full((6, 8), np.nan)
    with pytest.raises(error, match=words) as raised:
        bp.matmul(A, B, epilogue=function, epilogue_args=(V,), out=out)
    assert str(raised.value).startswith(f"{__file__}, line {line}: ")
    assert np.isnan(out).all()


def test_the_line_is_that_of_the_operation_in_a_helper():
    def helper(z):
        y = z * 2
        return y.sum(5)

    def function(z):
        return helper(z).shape

    with pytest.raises(ValueError, match=f"line {inspect.getsourcelines(helper)[1] + 2}: sum"):
        bp.matmul(A, B, epilogue=function)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"epilogue": "exp"}, TypeError, "must be a function"),
        ({"epilogue_args": (1,)}, ValueError, "needs epilogue"),
        ({"epilogue": np.add, "epilogue_args": V}, TypeError, "must be a tuple"),
        ({"epilogue": np.add, "epilogue_args": ["1"]}, TypeError, r"epilogue_args\[0\] is a str"),
        ({"epilogue": lambda z: 1.0}, TypeError, "gives a float"),
        ({"epilogue": lambda z: (z, (z, z))}, TypeError, "gives a tuple"),
        ({"epilogue": abs, "out": (A @ B, A @ B)}, ValueError, "out has 2 arrays"),
        ({"epilogue": abs, "out": A}, ValueError, r"out\[0\] has shape"),
        ({"epilogue": abs, "out": np.ones((6, 8), int)}, TypeError, "cannot hold the float"),
        ({"epilogue": abs, "out": A @ B, "out_dtype": "float32"}, TypeError, "give one of them"),
        ({"epilogue": lambda z: (z, z), "out": (A @ B,) * 2}, ValueError, "share memory"),
    ],
)
def test_malformed_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        bp.supported(A, B, **arguments)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"epilogue": lambda z: (z,) * 9}, "LIMIT"),
        ({"epilogue": lambda z, *_: z, "epilogue_args": (1,) * 17}, "LIMIT"),
        ({"epilogue": lambda z, v: v.topk(33), "epilogue_args": (np.ones(40),)}, "LIMIT"),
        ({"epilogue": np.add, "epilogue_args": (V.astype(np.uint64),)}, "DTYPE"),
        ({"epilogue": abs, "a_sum": np.ones(6)}, "EPILOGUE"),
        ({"epilogue": abs, "activation": "gelu", "aux": A @ B}, "EPILOGUE"),
        ({"epilogue": abs, "out": bp.quantize(A @ B, bp.schemes.INT8_ROW)}, "QUANTIZED"),
        ({"epilogue": np.sum, "batch_invariant": True}, "EPILOGUE"),
        ({"epilogue": np.sum, "strategy": "direct"}, "EPILOGUE"),
        ({"epilogue": lambda z: z.mean(0), "max_workspace": 0}, "WORKSPACE"),
    ],
)
def test_refusals(arguments, reason):
    assert not bp.supported(A, B, **arguments)
    with pytest.raises(bp.UnsupportedError) as raised:
        bp.matmul(A, B, **arguments)
    assert raised.value.reason.name == reason


def test_a_batch_axis_of_z_is_not_reduced_alone():
    with pytest.raises(bp.UnsupportedError, match="along a batch axis"):
        bp.matmul(np.ones((2, 6, 4)), B, epilogue=lambda z: z.sum(0))


def test_a_value_of_another_call_is_refused():
    kept = []
    bp.matmul(A, B, epilogue=lambda z: kept.append(z) or z)
    for function in lambda z: z + kept[0], lambda z: kept[0]:
        with pytest.raises(TypeError, match="another call"):
            bp.matmul(A, B, epilogue=function)


def doubling(count):
    """Written out as a tree, it would have 2 ** count leaves."""

    def function(z):
        for _ in range(count):
            z = np.maximum(z, z)
        return z

    return function


def test_the_limit_on_operations():
    assert (bp.matmul(A, B, epilogue=doubling(MAX_OPERATIONS - 1)) == 4).all()
    with pytest.raises(bp.UnsupportedError, match=f"may have {MAX_OPERATIONS} op") as raised:
        bp.matmul(A, B, epilogue=doubling(10**9))
    assert raised.value.reason is bp.Refusal.LIMIT


def test_expressions_that_nothing_holds_are_forgotten():
    gc.collect()
    before, x = len(expressions._made), expressions.ACCUMULATOR
    for i in range(20_000):
        x = x + i
    assert len(expressions.nodes_of([expressions.rewritten(x, lambda _: None)])) == 20_001
    del x
    assert len(expressions._made) <= before


@pytest.mark.parametrize(
    "nodes", ['["z",[],null],["system",[0],null]', '["z",[],null],["exp",[1],null]']
)
def test_a_stored_function_has_only_known_operations(nodes):
    with pytest.raises(ValueError, match="not an epilogue function"):
        Function.parse(f'[[{nodes}],[1],"array",0]')


@pytest.mark.parametrize("trained", ["a", "argument"])
def test_a_captured_tensor_is_refused_and_no_gradient_is_dropped(trained):
    torch = pytest.importorskip("torch")
    a, b, v = map(torch.tensor, (A, B, V))
    (a if trained == "a" else v).requires_grad_()
    with pytest.raises(TypeError, match="captured"):
        bp.matmul(a, b, epilogue=lambda z: v * z)
    with pytest.raises(bp.UnsupportedError) as raised:
        bp.matmul(a, b, epilogue=torch.mul, epilogue_args=(v,), out=(torch.tensor(A @ B),))
    assert raised.value.reason is bp.Refusal.GRADIENT
