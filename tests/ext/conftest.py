"""Stand-ins for the GPU that the torch extension's policy asks about. The policy is as shipped."""

import pytest

from blasplan.frontend import estimates, precompiling

H100 = estimates.Machine(is_gpu=True)
_ALL_STEPS = precompiling._all_steps


def forget_verdicts():
    from blasplan_torch import policy
    from blasplan_torch.autograd import node

    for cached in policy._least_work, policy._verdict, node.recipes:
        cached.cache_clear()


def model_gpu(patch, speed=1.0):
    """Every device, the host too, is judged as an H100 whose arithmetic has this speed."""
    patch.setattr(estimates, "machine_of", lambda device: H100._replace(speed=speed))
    forget_verdicts()


def speed_for(work):
    """At which a 16-bit product of fewer multiply-adds is too short to be taken over."""
    return work / 2**34


def model_slow_torch(patch):
    """A GPU on which no product is short, and torch's kernels are always the slower."""
    model_gpu(patch, speed_for(1))
    times = estimates.Times(ours=1, eager=1e6, compiled=1e6, aux=0, steps=1, kernels=1)
    for name in "of_product", "of_contraction":
        patch.setattr(estimates, name, lambda *question: times)


@pytest.fixture(scope="package", autouse=True)
def _one_length():
    """A test runs its models at a length or two, so it is not to wait for the kernels of all."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(precompiling, "_all_steps", lambda *_: ())
        yield


@pytest.fixture
def precompiles(monkeypatch):
    monkeypatch.setattr(precompiling, "_all_steps", _ALL_STEPS)


@pytest.fixture
def patch_gpu(monkeypatch):
    yield monkeypatch
    forget_verdicts()


@pytest.fixture
def modelled(patch_gpu):
    model_gpu(patch_gpu)


@pytest.fixture
def taking(patch_gpu):
    model_slow_torch(patch_gpu)


@pytest.fixture
def device(torch_lib, taking):
    """Each device, as one on which blasplan gains wherever the policy asks."""
    return "cuda" if torch_lib.on_gpu else "cpu"


@pytest.fixture
def uncached(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # it would keep an old backward
