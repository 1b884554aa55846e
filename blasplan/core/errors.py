"""The exceptions that blasplan raises, and the named reasons for a refusal."""

import enum


class Refusal(enum.Enum):
    """Why a well-formed request cannot be served."""

    DTYPE = "an element type, or a pair of them, has no product"
    COMPUTE = "the compute mode does not suit the operands"
    LAYOUT = "the strides or the alignment rule it out"
    SHAPE = "the strategy does not apply to these extents"
    EPILOGUE = "the epilogue cannot be done this way"
    LIMIT = "a rank, an extent or a batch count is past its limit"
    WORKSPACE = "it needs more scratch than is allowed"
    NO_STORAGE = "an array has no dense memory behind it, or is being traced"
    GRADIENT = "a gradient would be lost"
    QUANTIZED = "the strategy does not take this quantized operand"
    SCHEME = "the quantization scheme is not supported"
    SCALE_AXIS = "the scales do not run along the packed axis"
    DEVICE = "the device, or the installed cuBLASLt, lacks the feature"
    NO_ALGORITHM = "cuBLASLt offers no algorithm that is known to be right"


class UnsupportedError(RuntimeError):
    """A well-formed request that cannot be served. No output has been touched.

    To raise one later, keep its `args`. The error itself would make a cycle with its frames, which
    would hold the call's arrays until the collector runs.
    """

    def __init__(self, reason: Refusal, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason

    def __str__(self) -> str:
        return str(self.args[1])


class PlanMismatchError(ValueError):
    """A plan was called with arguments other than those it was made for."""


class OrientationError(PlanMismatchError):
    """An operand's wrapper differs from the one that was planned."""


class CudaError(RuntimeError):
    """The CUDA driver, cuBLASLt or NVRTC failed, or is missing."""


def name_entry(error: Exception, index: int) -> Exception:
    """Make an error about one product say which entry of the lists that is."""
    if error.args and isinstance(error.args[-1], str):
        error.args = *error.args[:-1], f"entry {index}: {error.args[-1]}"
    return error
