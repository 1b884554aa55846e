"""`plan_grouped_matmul`: what a plan keeps, what it checks, and its pickle."""

import pickle

import pytest

import blasplan as bp

from .. import reference as ref
from ..backends import NumPy
from .test_values import assert_products, operands

SHAPES = [(3, 5, 7), (66, 9, 20), (0, 2, 2)]


def specs(lib, arrays):
    return [bp.Spec(x.shape, x.dtype, device=lib.device) for x in arrays]


def test_a_plan_from_specs_serves_any_strides_and_survives_a_pickle(lib):
    a, b, x, y = operands(lib, SHAPES)
    made = bp.plan_grouped_matmul(specs(lib, a), specs(lib, b), alpha=3)
    loaded = pickle.loads(pickle.dumps(made))
    bp.cache_clear()
    assert loaded.explain() == made.explain() and loaded.steps == made.steps
    assert_products(lib, loaded(x, y), [3 * z for z in a], b)
    assert_products(lib, made([lib.array(z.T).T for z in a], y, alpha=1), a, b)


def test_a_pickle_names_no_private_module():
    _, _, x, y = operands(NumPy(), SHAPES)
    assert b"blasplan.lists" not in pickle.dumps(bp.plan_grouped_matmul(x, y))


def test_a_plan_keeps_beta_and_may_be_given_out(engine):
    a, b, x, y = operands(engine, SHAPES)
    c = bp.grouped_matmul(x, y)
    assert bp.plan_grouped_matmul(x, y, c=c, beta=2)(x, y, c=c, out=c)[1] is c[1]
    for found, p, q in zip(c, a, b, strict=True):
        ref.assert_product(engine.host(found), 3 * p, q)


def test_a_plan_names_what_differs(engine):
    _, b, x, y = operands(engine, SHAPES)
    plan, (_, _, *narrow) = bp.plan_grouped_matmul(x, y), operands(engine, SHAPES, "float32")
    wide = [engine.poisoned((m, n), "complex128") for m, n, _ in SHAPES]
    calls = {
        "have 2 entries": lambda: plan(x[:2], y[:2]),
        "entry 1: a is a 65 x 20": lambda: plan([x[0], x[1][1:], x[2]], y),
        "a is float32": lambda: plan(*narrow),
        "out is complex128": lambda: plan(x, y, out=wide),
        "c is float64": lambda: plan(x, y, c=plan(x, y)),
        "out is left out": lambda: bp.plan_grouped_matmul(x, y, out=plan(x, y))(x, y),
    }
    for words, call in calls.items():
        with pytest.raises(bp.PlanMismatchError, match=words):
            call()
    with pytest.raises(bp.OrientationError, match="entry 0: b"):
        plan(x, [bp.transpose(engine.array(b[0].T)), *y[1:]])


def test_planning_checks_every_entry():
    a, b = [bp.Spec((3, 4), "float32")] * 2, [bp.Spec((n, 5), "float32") for n in (4, 6)]
    with pytest.raises(ValueError, match="entry 1: the inner sizes differ"):
        bp.plan_grouped_matmul(a, b)
