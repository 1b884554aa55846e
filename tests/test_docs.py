"""The manual: its code runs, its links lead somewhere, and its reference is complete."""

import re
from pathlib import Path

import pytest

import blasplan as bp
from blasplan.planner.strategies import STRATEGIES
from blasplan.problem import arguments

from .pages import BLOCK, assert_runs, each_with

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def read(name):
    return PAGES[name].read_text(encoding="utf-8")


@each_with("python", PAGES)
def test_code_runs(page, tmp_path):
    assert_runs(page, tmp_path, with_gpu=False)


@each_with("python gpu", PAGES)
def test_gpu_code_runs(page, tmp_path, gpu):
    assert_runs(page, tmp_path, with_gpu=True)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files(name):
    targets = re.findall(r"\]\(([^):#]+)[)#]", BLOCK.sub("", read(name)))
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(bp.__all__, id="public names"),
        pytest.param([name for name in vars(bp.Plan) if name[0] != "_"], id="plan members"),
        pytest.param(list(arguments.Arguments.__annotations__), id="arguments"),
        pytest.param([*arguments.ACTIVATIONS, *arguments.COMPUTE_MODES], id="option values"),
        pytest.param(list(bp.Refusal.__members__), id="refusals"),
        pytest.param(list(STRATEGIES), id="strategies"),
        pytest.param(bp.schemes.__all__, id="schemes"),
    ],
)
def test_the_reference_is_complete(names):
    documented = re.findall(r'`"?(\w+)', read("reference.md"))
    assert set(names) - set(documented) == set()
