import pytest


def take_everything(patch):
    """Take every product that can be taken, on the host too, whether or not that gains."""
    from blasplan_torch import enabling, gains, takeover
    from blasplan_torch import layers as nodes
    from blasplan_torch.acceleration import brevity, layers

    patch.setattr(takeover, "serves_host", True)
    patch.setattr(takeover, "_verdicts", {})
    patch.setattr(layers, "is_commonplace", lambda layer, weight: False)
    patch.setattr(brevity, "LEAST_WORK", 0)
    for module in (takeover, enabling):
        patch.setattr(module, "expects_gain", lambda *args, **kwargs: True)
    patch.setattr(gains, "expects_no_gain", lambda *args, **kwargs: False)
    patch.setattr(nodes, "_recipes", {})
    patch.setattr(enabling, "einsum_gains", lambda *args, **kwargs: True)


@pytest.fixture
def uncached(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # it would keep an old backward


@pytest.fixture
def taking(monkeypatch):
    take_everything(monkeypatch)


@pytest.fixture
def device(torch_lib, taking):
    """Each device, with every product taken."""
    return "cuda" if torch_lib.on_gpu else "cpu"
