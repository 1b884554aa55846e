"""The programs in each release's manual still run. They check their own results."""

from ..pages import assert_runs, each_with
from .test_stored import DATA

PAGES = {f"{x.parents[1].name} {x.stem}": x for x in sorted(DATA.glob("*/programs/*.md"))}


@each_with("python", PAGES)
def test_code_runs(page, tmp_path):
    assert_runs(page, tmp_path, with_gpu=False)


@each_with("python gpu", PAGES)
def test_gpu_code_runs(page, tmp_path, gpu):
    assert_runs(page, tmp_path, with_gpu=True)
