"""What each release let torch store still opens. `torch_samples.py` made the files."""

import io
import re

import pytest

import blasplan as bp
from blasplan.schemes import Q4_0

from ..processes import python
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


def test_a_pickle_opens_in_a_process_that_has_imported_only_torch(folder):
    script = """if True:
        import sys, torch
        results, layer = (torch.load(x, "cpu", weights_only=False) for x in sys.argv[1:])
        found = layer(results["input"])
        torch.testing.assert_close(found, results["layer_gptq"], rtol=1e-4, atol=1e-5)
    """
    python("-c", script, folder / "results.pt", folder / "layer_gptq.model.pt")


def test_code_that_inductor_compiled_ahead_still_launches():
    """The text is from a package that 2bd56e8 made of a quantized layer."""
    call = (
        "[[%22bias%22, %22a%22, %22b.values%22, %22b.scales%22], {%22activation%22: %22silu%22, "
        "%22out_dtype%22: %22float32%22, %22fast_accum%22: false, %22by_value%22: false, "
        "%22gated%22: false, %22batch_invariant%22: false, %22b.scheme%22: %22[%5C%22int4%5C%22, "
        "[1, 32], %5C%22float16%5C%22, null, %5C%22halves%5C%22, false]%22, "
        "%22b.dtype%22: %22float32%22, %22b.is_transposed%22: true}]"
    )
    torch.manual_seed(0)
    x, bias, q = torch.randn(6, 32), torch.randn(16), bp.quantize(torch.randn(16, 32), Q4_0)
    found = torch.ops.blasplan.launch([bias, x, q.values, q.scales], call, None, None, [6, 16])
    expected = torch.nn.functional.silu(x.double() @ bp.dequantize(q).double().T + bias)
    torch.testing.assert_close(found, expected.float())


def test_a_call_whose_result_nothing_reads_still_runs():
    verdict = torch.ops.blasplan.einsum_verdict("ij,jk", [torch.ones(2, 2)] * 2, torch.half, None)
    assert verdict.shape == (0,)


@pytest.mark.parametrize("name", samples.EXPORTED)
def test_what_is_exported_now_opens_and_names_no_former_operator(name, torch_lib):
    module = samples.EXPORTED[name]().to(torch_lib.device)
    x = torch.randn(samples.ROWS, samples.WIDTH, device=torch_lib.device, requires_grad=True)
    torch.export.save(torch.export.export(module, (x,), strict=True), file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue()))
    named = set(re.findall(r"ops\.blasplan\.(\w+)", program.graph_module.code))
    assert named and named <= {"matmul", "contract", "layout"}
    found, expected = program.module()(x), module(x)
    torch.testing.assert_close(found, expected, **CLOSE)
    gradients = [torch.autograd.grad(y.sin().sum(), x) for y in (found, expected)]
    torch.testing.assert_close(*gradients, **CLOSE)
