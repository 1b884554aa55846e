"""Starting cuBLASLt, and what its version rules out."""

from ....core.errors import CudaError, Refusal, UnsupportedError
from ....operands.libraries import release_idle_memory
from ....steps.cublaslt import Gemm
from ..driver import INSTALL, call, cu, lt

_OLDEST, _RECENT = 120800, 120900
_RECENT_MODES = ("OUTER_VEC_32F", "VEC128_32F", "BLK128x128_32F")
_UPGRADE = "pip install --upgrade nvidia-cublas, or nvidia-cublas-cu12 for CUDA 12"


def dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def usable_version() -> int:
    try:
        version: int = lt.get_version()
    except RuntimeError as error:
        raise CudaError(f"cuBLASLt cannot be loaded ({error}); {INSTALL}") from error
    if version < _OLDEST:
        raise CudaError(f"cuBLASLt is {dotted(version)}, but must be {dotted(_OLDEST)}; {_UPGRADE}")
    # cuBLASLt itself would only say that it is not initialised.
    major, minor = divmod(call(cu.cuDriverGetVersion) // 10, 100)
    if major < version // 10000:
        raise CudaError(
            f"cuBLASLt {dotted(version)} needs a driver for CUDA {version // 10000}, but this one "
            f"is for CUDA {major}.{minor}; upgrade the driver, or {INSTALL}"
        )
    return version


def new_handle(device: int) -> int:
    try:
        return int(lt.create())
    except lt.cuBLASLtError:
        release_idle_memory(device)
    try:
        return int(lt.create())
    except lt.cuBLASLtError as error:
        raise CudaError(f"cuBLASLt did not start ({error}); is the GPU out of memory?") from error


def require_features(g: Gemm, version: int) -> None:
    recent = g.tabled or g.compute == "bf16x9" or (g.scale_modes or "-")[0] in _RECENT_MODES
    if recent and version < _RECENT:
        raise UnsupportedError(
            Refusal.DEVICE,
            f"this needs cuBLASLt {dotted(_RECENT)}, not {dotted(version)}; {_UPGRADE}",
        )
