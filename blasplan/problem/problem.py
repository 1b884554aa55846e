"""The frozen, normalised description of a product. It is the key of the plan cache."""

from typing import NamedTuple

from ..core.dtypes import DType
from ..core.views import Layout, Shape
from ..operands.schemes import QuantScheme
from .arguments import Options

ZERO_ALPHA = "zero alpha"  # with which, as in BLAS, a and b are not read


class Reading(NamedTuple):
    """A call, without its addresses and the values of its scalars."""

    device: int
    arrays: dict[str, Layout]  # by slot
    readonly: tuple[str, ...]
    trans: tuple[str, str]
    storage: dict[str, tuple[QuantScheme, DType]]  # of the quantized operands
    scalars: dict[str, str]  # each Python number: zero, one, integer, faint, real or complex
    neighbours: tuple[tuple[str, str, int], ...]  # (output, other, bytes apart) where spans meet
    options: Options
    shares_operands: bool = False  # b is the transpose of a in the same memory, but for signs


class Operand(NamedTuple):
    """`a`, `b` or `out` as the caller thinks of it, before any wrapper is applied."""

    shape: Shape
    dtype: DType
    trans: str = "N"
    scheme: QuantScheme | None = None

    @property
    def is_plain(self) -> bool:
        return self.scheme is None

    @property
    def oriented_shape(self) -> Shape:
        shape = self.shape
        return (*shape[:-2], *shape[:-3:-1]) if self.trans in "TC" else shape


class Problem(NamedTuple):
    """Everything that a plan depends on, and nothing else."""

    device: int
    a: Operand
    b: Operand
    out: Operand  # under an epilogue function, the z that it is given
    arrays: tuple[
        tuple[str, Layout], ...
    ]  # by slot; `out` is among them, or else a function's results
    host_scalars: tuple[str, ...]  # the Python numbers that matter: alpha or ZERO_ALPHA, out_scale
    overlapped: tuple[str, ...]  # the inputs that share memory with an output
    options: Options  # with out_dtype and compute filled in
    shares_operands: bool = False  # a hint: the steps must be right for two arrays as well
    has_real_scalars: bool = False  # no Python number is complex; set only for real by complex
