"""The examples, and an extension that is installed as a package of its own."""

import zipfile
from pathlib import Path

import pytest

from .processes import python

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(lib, name, *arguments):
    """Run an example on the device of `lib`, where it must find its own result right."""
    hidden = {} if lib.on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    output = python(EXAMPLES / name, *arguments, **hidden)
    assert f"float64 on {'cuda' if lib.on_gpu else 'cpu'}" in output
    return output


@pytest.mark.parametrize("name", ["new_wrapper.py", "new_container.py", "new_array_library.py"])
def test_extending(engine, name):
    assert "matches" in run_example(engine, name)


def test_experts(engine):
    assert "matches" in run_example(engine, "experts.py")


@pytest.mark.parametrize("name", ["kmeans.py", "gaussian_process.py"])
def test_epilogue_functions(engine, name):
    run_example(engine, name)


SCIENCE = pytest.mark.parametrize("name", ["finite_elements.py", "kalman.py"])


@SCIENCE
def test_einsum(lib, name):
    library = type(lib.array(0.0)).__module__.partition(".")[0]
    assert f"from {library} matches" in run_example(lib, name, library)


@SCIENCE
def test_einsum_with_jax(jax_lib, name):
    assert "from jax matches" in run_example(jax_lib, name, "jax")


def test_block_sparse(lib):
    library = type(lib.array(0.0)).__module__.partition(".")[0]
    assert f"from {library} matches" in run_example(lib, "block_sparse.py", library)


def test_dask(engine):
    pytest.importorskip("dask.distributed", reason="dask is not installed")
    assert "2 worker processes" in run_example(engine, "dask_batch.py")


def test_distilgpt2_with_random_weights(torch_lib):
    assert "logits match" in run_example(torch_lib, "distilgpt2.py", "--random-weights")


@pytest.mark.network
def test_distilgpt2_with_real_weights(torch_lib):
    assert "logits match" in run_example(torch_lib, "distilgpt2.py")


def test_accelerating_a_model_with_random_weights(torch_lib):
    hidden = {} if torch_lib.on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    output = python(EXAMPLES / "one_line.py", "--random-weights", **hidden)
    assert ("gelu fused" if torch_lib.on_gpu else "it is not on a GPU") in output
    assert "the same text" in output


@pytest.mark.network
def test_accelerating_a_model_with_real_weights():
    assert "the same text" in python(EXAMPLES / "one_line.py")


def test_a_quantized_model_with_random_weights(torch_lib):
    pytest.importorskip("peft", reason="peft is not installed")
    output = run_example(torch_lib, "quantized_model.py", "--random-weights")
    assert "Reloaded 15 quantized weights" in output and "is Coral Harbour." in output


@pytest.mark.network
def test_a_quantized_model_with_real_weights(torch_lib):
    pytest.importorskip("peft", reason="peft is not installed")
    assert "is Coral Harbour." in run_example(torch_lib, "quantized_model.py")


WHEEL = {
    "flipped.py": "class Flipped:\n    def __init__(self, array):\n        self.array = array\n",
    "blasplan_flipped.py": "import blasplan, flipped\n"
    "blasplan.unwrap_op.register(flipped.Flipped, lambda x: ('T', x.array))\n",
    "flipped-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: flipped\nVersion: 1\n",
    "flipped-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "flipped-1.dist-info/entry_points.txt": "[blasplan.extensions]\nflipped = blasplan_flipped\n",
    "flipped-1.dist-info/RECORD": "",
}
USER = """
import sys
import numpy as np
import blasplan as bp
from flipped import Flipped

a, b = np.random.default_rng(0).normal(size=(2, 3, 4))
bp.matmul(a, b.T)
print("blasplan_flipped" in sys.modules)
np.testing.assert_allclose(bp.matmul(a, Flipped(b)), a @ b.T, rtol=0, atol=1e-14)
print("blasplan_flipped" in sys.modules)
"""


def test_an_installed_extension_loads_when_its_type_first_appears(tmp_path):
    wheel, target = tmp_path / "flipped-1-py3-none-any.whl", tmp_path / "target"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in WHEEL.items():
            archive.writestr(name, text)
    python("-m", "pip", "install", "--no-index", "--target", target, wheel)
    assert python("-c", USER, path=[target]).split() == ["False", "True"]
