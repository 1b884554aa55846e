import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

import blasplan as bp
from blasplan.plan.tuning import store
from blasplan.planner.search import Search

from .backends import BACKENDS, OTHERS, MissingBackendError, backend

# Workers share the GPU, of which JAX would take three quarters at once.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests, not skip them")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # workers share it, and so their compiled kernels
        folder = tempfile.TemporaryDirectory(prefix="blasplan-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["BLASPLAN_CACHE_DIR"] = folder.name


def _load(request, name):
    try:
        return backend(name)
    except MissingBackendError as error:
        if request.config.getoption("--require-gpu"):
            pytest.fail(str(error), pytrace=False)
        pytest.skip(str(error))


def _params(*names):
    return [pytest.param(n, marks=[pytest.mark.gpu] * (BACKENDS | OTHERS)[n].on_gpu) for n in names]


@pytest.fixture(scope="session", params=_params(*BACKENDS))
def lib(request):
    """Each array library, on each device that it has."""
    return _load(request, request.param)


@pytest.fixture(scope="session", params=_params("numpy", "cupy"))
def engine(request):
    """One array library for each engine."""
    return _load(request, request.param)


@pytest.fixture(scope="session", params=_params("cupy", "torch-cuda"))
def gpu(request):
    return _load(request, request.param)


@pytest.fixture(scope="session", params=_params("torch-cpu", "torch-cuda"))
def torch_lib(request):
    return _load(request, request.param)


@pytest.fixture(scope="session", params=_params("torch-cuda"))
def torch_gpu(request):
    return _load(request, request.param)


@pytest.fixture(scope="session", params=_params("cupy"))
def cupy_gpu(request):
    return _load(request, request.param)


@pytest.fixture(scope="session", params=_params("jax-cpu", "jax-cuda"))
def _jax_backend(request):
    return _load(request, request.param)


@pytest.fixture
def jax_lib(_jax_backend):
    """JAX, with each of its devices in turn as the default."""
    with _jax_backend.jax.default_device(_jax_backend.place):
        yield _jax_backend


@pytest.fixture(scope="session", params=_params("numba"))
def numba_gpu(request):
    return _load(request, request.param)


@pytest.fixture
def fresh_cache():
    size = bp.cache_info().maxsize
    bp.cache_clear()
    yield
    bp.set_cache_size(size)


@pytest.fixture
def tuning_folder(tmp_path, monkeypatch, fresh_cache):
    """An empty place for tuning results, none of which outlive the test."""
    monkeypatch.setenv("BLASPLAN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(store, "_winners", {})
    yield tmp_path / "tuning"
    bp.cache_clear()


@pytest.fixture
def gram_products(monkeypatch, fresh_cache):
    """A list that receives each Gram product for which a route is searched."""
    found, solve = [], Search.solve

    def noting(search, p, **options):
        found.extend([p] * p.is_gram)
        return solve(search, p, **options)

    monkeypatch.setattr(Search, "solve", noting)
    return found
