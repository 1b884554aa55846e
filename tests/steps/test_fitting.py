"""The script that fits the cost model finds constants that it was not told."""

import copy
import tomllib
from importlib import resources

import pytest

import blasplan as bp
from benchmarks import fitting
from blasplan.steps.machine import Machine
from blasplan.steps.step import time_of

from ..quantized_problems import planning_for


@pytest.fixture
def machine():
    shipped = copy.deepcopy(Machine(True).rates)
    yield Machine(True)
    Machine(True).rates.update(shipped)


def test_it_recovers_a_changed_rate_and_keeps_the_comments(machine):
    specs = [bp.Spec((n, n), "float32", device="cpu") for n in (64, 256, 1024, 2048, 8192)]
    with planning_for((9, 0)):
        steps = [bp.plan_matmul(x, x, strategy="ordered")._compiled.schedule.steps for x in specs]
    rates, untouched = machine.rates["simt"], dict(machine.rates["dense"])
    rates["rate"], shipped = 3e6, rates["rate"]
    samples = [(each, time_of(each, machine)) for each in steps]
    rates["rate"] = shipped
    fitting.fit(samples, machine)

    text = (resources.files("blasplan.steps") / "rates/h100.toml").read_text("utf-8")
    written = fitting.with_rates(text, machine.rates)
    assert tomllib.loads(written)["simt"]["rate"] == pytest.approx(3e6, rel=0.02)
    assert tomllib.loads(written)["dense"] == untouched
    assert written.count("#") == text.count("#")
