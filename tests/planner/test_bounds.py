"""The lower bounds by which the search spares itself proposals, and which must change no pick."""

import random

import pytest

import blasplan as bp
from blasplan.planner import search
from blasplan.products.proposal import Bound

from ..quantized_problems import planning_for


def explained(seed):
    draw = random.Random(seed)
    unit = draw.choice([1, 2, 8])
    m, n, k = (unit * round(2 ** draw.uniform(3, most) / unit) for most in (11, 11, 15))
    left, right = draw.choice([((), ()), ((6,), (6,)), ((8, 4), (8, 1)), ((600,), (600,))])
    dtype = draw.choice(["float16", "bfloat16", "float32", "float64", "complex64"])
    a = bp.Spec((*left, m, k), dtype, device="cpu")
    b = bp.batched_transpose(bp.Spec((*right, n, k), dtype))
    options = draw.choice([{}, {}, {"bias": bp.Spec(n, dtype)}, {"max_workspace": 1 << 20}])
    return bp.plan_matmul(a, b, **options).explain()


@pytest.fixture
def offered(monkeypatch):
    """Receives each proposal's strategy and cost, and the bound that came before it."""
    found, ask = [], search.Search._ask

    def noting(self, strategy, *rest):
        least = 0
        for offer in ask(self, strategy, *rest):
            if isinstance(offer, Bound):
                least = offer.cost
            else:
                found.append((strategy.name, offer.cost, least))
            yield offer

    monkeypatch.setattr(search.Search, "_ask", noting)
    return found


@pytest.mark.parametrize("capability", [(9, 0), (8, 0)])
def test_bounds_hold_and_change_no_pick(monkeypatch, offered, capability):
    with planning_for(capability):
        pruned = [explained(seed) for seed in range(120)]
    count, offered[:] = len(offered), []
    monkeypatch.setattr(search, "_Ranking", lambda f=search._Ranking, **_: f(heeds_bounds=False))
    with planning_for(capability):
        assert [explained(seed) for seed in range(120)] == pruned
    assert len(offered) > count
    assert [(name, cost, least) for name, cost, least in offered if cost < least] == []
    assert {name for name, _, least in offered if least} >= {"dense", "pad", "split", "split_k"}
