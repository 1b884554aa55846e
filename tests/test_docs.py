"""The manual: its code runs, its links lead somewhere, and its reference is complete."""

import re
from pathlib import Path

import pytest

import blasplan as bp
from blasplan.planner.strategies import STRATEGIES
from blasplan.problem import arguments

from .processes import python

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r"^```python( gpu)?\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(name):
    return PAGES[name].read_text(encoding="utf-8")


def pages_with(fence):
    return [name for name in PAGES if f"```{fence}\n" in read(name)]


def run_page(name, folder, with_gpu):
    """Run a page's blocks as one script, whose line numbers are the page's."""
    text, script = read(name), ""
    for block in BLOCK.finditer(text):
        if with_gpu or not block[1]:
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    for library in re.findall(r"^(?:import|from) (torch|cupy|jax|numba)\b", script, re.MULTILINE):
        pytest.importorskip(library, reason=f"{library} is not installed")
    path = folder / f"{name}.py"
    path.write_text(script + "print('the end')\n", encoding="utf-8")
    return python(path, cwd=folder, BLASPLAN_CACHE_DIR=str(folder))


@pytest.mark.parametrize("name", pages_with("python"))
def test_code_runs(name, tmp_path):
    assert run_page(name, tmp_path, with_gpu=False).endswith("the end\n")


@pytest.mark.parametrize("name", pages_with("python gpu"))
def test_gpu_code_runs(name, tmp_path, gpu):
    assert run_page(name, tmp_path, with_gpu=True).endswith("the end\n")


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
