"""Running the Python blocks of a Markdown page."""

import re

import pytest

from .processes import python

BLOCK = re.compile(r"^```python( gpu)?\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def each_with(fence, pages):
    """Parametrize `page` over those that have such a block."""
    found = {name: x for name, x in pages.items() if f"```{fence}\n" in x.read_text("utf-8")}
    return pytest.mark.parametrize("page", found.values(), ids=found.keys())


def assert_runs(page, folder, with_gpu):
    """Run a page's blocks as one script, whose line numbers are the page's."""
    text, script = page.read_text("utf-8"), ""
    for block in BLOCK.finditer(text):
        if with_gpu or not block[1]:
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    for library in re.findall(r"^(?:import|from) (torch|cupy|jax|numba)\b", script, re.MULTILINE):
        pytest.importorskip(library, reason=f"{library} is not installed")
    path = folder / f"{page.name}.py"
    path.write_text(script + "print('the end')\n", encoding="utf-8")
    assert python(path, cwd=folder, BLASPLAN_CACHE_DIR=str(folder)).endswith("the end\n")
