"""The two engines, which run the same steps: NumPy on the host, and CUDA."""

import functools
import threading
from typing import cast

from ..core.errors import CudaError
from ..operands.foreign import Gpus, register_gpus
from ..operands.libraries import HOST, register_current_gpu
from .host import HostEngine
from .interface import Bench, Engine

__all__ = ["Bench", "Engine", "default_device", "engine_for", "started"]

started: dict[int, Engine] = {HOST: HostEngine()}
_starting = threading.Lock()


def engine_for(device: int) -> Engine:
    """CUDA is imported and initialised only here, when a GPU is first needed."""
    if device not in started:
        from .cuda.engine import CudaEngine

        with _starting:
            if device not in started:
                started[device] = CudaEngine(device)
    return started[device]


def default_device() -> int:
    """The current GPU, or the host where there is none to use."""
    try:
        from .cuda.driver import initialise

        initialise()
    except CudaError:
        return HOST
    return _current_gpu()


def _current_gpu() -> int:
    """It starts nothing, so a process may still fork. Before CUDA is used, GPU 0 is current."""
    try:
        from .cuda.driver import cu

        status, device = cu.cuCtxGetDevice()
    except RuntimeError:  # there is no driver, or there are no bindings
        return 0
    return 0 if status else int(device)


@functools.cache
def _gpus() -> Gpus:
    from .cuda.engine import CudaEngine
    from .cuda.sharing import Sharing

    return Sharing(lambda device: cast(CudaEngine, engine_for(device)).launching())


register_current_gpu(_current_gpu)
register_gpus(_gpus)
