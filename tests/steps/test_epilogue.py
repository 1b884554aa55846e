"""What is derived from an epilogue's graph."""

import itertools

import numpy as np
import pytest

from blasplan.core.dtypes import F32, F64
from blasplan.kernels.host.epilogue import finish
from blasplan.kernels.host.memory import Memory
from blasplan.steps.epilogue import Builtin, Epilogue, storing
from blasplan.steps.expressions import ACCUMULATOR, Expr, load, store
from blasplan.steps.operations import COMPOSITES, PRIMITIVES, gradients

from .. import reference as ref

X = np.random.default_rng(0).uniform(0.01, 6, 200) * np.resize([1, -1], 200)


def value_of(x):
    return finish(Epilogue(F64, (x,)), X.shape, {}, Memory({}, {}), X)


@pytest.mark.parametrize("name", ref.ACTIVATIONS)
def test_an_activation_and_its_gradient(name):
    function = Expr(name, ACCUMULATOR)
    ref.assert_within(value_of(function), ref.ACTIVATIONS[name](X), 1e-14)
    (slope,) = gradients(function, ACCUMULATOR * 0 + 1, [ACCUMULATOR])
    ref.assert_within(value_of(slope), ref.derivative(name, X), 1e-10)


def test_the_gradients_along_two_paths_add_up():
    function = Expr("silu", ACCUMULATOR) * ACCUMULATOR
    (slope,) = gradients(function, ACCUMULATOR * 0 + 1, [ACCUMULATOR])
    expected = ref.derivative("silu", X) * X + ref.ACTIVATIONS["silu"](X)
    ref.assert_within(value_of(slope), expected, 1e-9)


def test_no_operation_is_defined_twice():
    assert PRIMITIVES.keys().isdisjoint(COMPOSITES)


def test_the_arguments_can_be_read_back_from_their_graph():
    options = [("alpha",), ("c",), ("c", "beta"), ("bias",), ("amax",), ("a_scale", "b_scale")]
    for picks in itertools.product(*[((), x) for x in options]):
        arrays = frozenset(itertools.chain(["out", "aux"], *picks))
        for name, how in itertools.product(ref.ACTIVATIONS, [(0, 0), (1, 0), (0, 1)]):
            arguments = Builtin(F32, arrays, frozenset(["out_scale"]), name, *map(bool, how), 448.0)
            assert arguments.epilogue().builtin == arguments


@pytest.mark.parametrize(
    "x",
    [
        Expr("relu", ACCUMULATOR) + load("bias"),
        Expr("relu", Expr("relu", ACCUMULATOR)),
        Expr("exp", ACCUMULATOR),
        ACCUMULATOR * load("bias"),
    ],
    ids=repr,
)
def test_cublaslt_is_offered_no_other_graph(x):
    assert storing(F32, x).builtin is None


def test_a_gate_is_cut_where_its_halves_meet():
    arrays = frozenset(["bias", "aux", "amax"])
    before, after = Builtin(F32, arrays, activation="silu", is_gated=True).epilogue().around_gate()
    assert before == Builtin(F32, frozenset(["bias"])).epilogue()
    gated = Expr("silu", ACCUMULATOR) * load("up")
    assert after.effects == (Expr("amax", gated, False), store("out", gated))
