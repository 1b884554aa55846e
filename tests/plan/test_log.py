"""What the logger "blasplan" hears, and the hint in `explain`."""

import logging
import re

import numpy as np
import pytest

import blasplan as bp
from blasplan.engines.cuda import compiler

from ..quantized_problems import planning_for


@pytest.fixture
def heard(caplog, fresh_cache):
    def messages():
        found = [x.getMessage() for x in caplog.records if x.name == "blasplan"]
        caplog.clear()
        assert all(re.search(r" in \d+\.\d+ ms$", message) for message in found)
        return found

    caplog.set_level(logging.INFO, "blasplan")
    return messages


@pytest.mark.parametrize("rows", [8, 101])
def test_planning_is_told_once(heard, rows):
    a, b = np.ones((rows, 4), "float32"), np.ones((4, 5), "float32")
    bp.matmul(a, b)
    (message,) = heard()
    assert message.startswith(f"planned float32[{rows},4] @ float32[4,5] ->")
    bp.matmul(a, b)
    assert heard() == []


def test_evictions_are_told(heard):
    bp.set_cache_size(2)
    for side in range(2, 6):
        bp.matmul(*[np.ones((side, side))] * 2)
    assert sum(message.startswith("evicted 1 of 2 plans") for message in heard()) == 2


def test_compiling_is_told_unless_the_disk_has_the_kernel(heard, tuning_folder):
    x = bp.Spec((50000, 4, 4), "float32", device="cpu")
    with planning_for((9, 0)):
        source = bp.plan_matmul(x, x)._compiled.schedule.steps[0].launch().source
    heard()
    for _ in range(2):
        compiler.binary_of(source, (9, 0))
    (message,) = heard()
    assert message.startswith(f"compiled the {source.name} kernel for sm_90")


@pytest.mark.parametrize(
    "side, dtype, compute, capability, is_hinted",
    [
        (2048, "float32", None, (9, 0), True),
        (2048, "float32", None, (7, 5), False),
        (2048, "float32", "tf32", (9, 0), False),
        (2048, "bfloat16", None, (9, 0), False),
        (16, "float32", None, (9, 0), False),
    ],
)
def test_explain_mentions_tf32_where_it_is_much_faster(side, dtype, compute, capability, is_hinted):
    x = bp.Spec((side, side), dtype, device="cpu")
    with planning_for(capability):
        assert ('compute="tf32"' in bp.plan_matmul(x, x, compute=compute).explain()) == is_hinted
