"""What each release let torch store still opens. `torch_samples.py` made the files."""

import io

import pytest

from ..torch_helpers import torch
from .test_stored import DATA

samples = pytest.importorskip("tests.released.torch_samples", reason="it needs transformers")
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture(params=["host", "h200"])
def folder(request):
    return DATA / "2bd56e8" / request.param / "torch"


@pytest.fixture
def results(folder, torch_lib):
    return torch.load(folder / "results.pt", torch_lib.device)


@pytest.mark.parametrize("name", samples.MODULES)
def test_a_pickled_module_computes_what_it_did(name, folder, results, torch_lib):
    module = torch.load(folder / f"{name}.model.pt", torch_lib.device, weights_only=False)
    torch.save(module, file := io.BytesIO())
    for opened in module, torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        x = results["input"].clone().requires_grad_()
        torch.testing.assert_close(y := opened(x), results[name], **CLOSE)
        assert torch.autograd.grad(y.sum(), x)[0].any()
        with torch.no_grad():
            torch.testing.assert_close(opened(x), results[name], **CLOSE)


@pytest.mark.parametrize("name", samples.MODULES)
def test_a_state_dict_loads_into_a_new_module(name, folder, results, torch_lib):
    torch.manual_seed(1)
    module = samples.MODULES[name]().to(torch_lib.device)
    assert not torch.allclose(module(results["input"]), results[name])
    module.load_state_dict(torch.load(folder / f"{name}.state.pt", torch_lib.device))
    torch.testing.assert_close(module(results["input"]), results[name], **CLOSE)


@pytest.mark.parametrize("name", samples.EXPORTED)
def test_an_exported_program_computes_what_it_did(name, torch_lib):
    folder = DATA / "2bd56e8" / ("h200" if torch_lib.on_gpu else "host") / "torch"
    results, program = torch.load(folder / "results.pt"), torch.export.load(folder / f"{name}.pt2")
    x = results["input"].requires_grad_()
    torch.testing.assert_close(y := program.module()(x), results[name], **CLOSE)
    gradient = torch.autograd.grad(y.sum(), x)[0]
    torch.testing.assert_close(gradient, results[f"{name} gradient"], **CLOSE)
