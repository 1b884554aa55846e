"""When an operand is worth copying, and how its copy is laid out."""

from ..core.limits import ALIGNMENT
from ..core.views import K, M, N, Shape, View, scratch_view
from ..steps.cublaslt import uses_tensor_cores
from .product import FREE_AXIS, Product


def is_aligned(view: View) -> bool:
    """Whether every row of every matrix starts on a 16-byte boundary."""
    return view.alignment(*[stride for stride in view.strides if stride != 1]) >= ALIGNMENT


def copy_of(p: Product, role: str, shape: Shape, axis: int, label: str = "copy") -> View:
    """Scratch for an operand, contiguous along `axis`. Broadcast batch axes stay broadcast."""
    view = p.views[role]
    batch = [a for a, stride in enumerate(view.strides[:M]) if stride]
    order = [*batch, K + FREE_AXIS[role] - axis, axis]
    return scratch_view(f"{label} of {view.slot}", p.inputs[role == "b"], shape, order)


def closest_axis(p: Product, role: str) -> int:
    """The axis along which a copy of the operand is best laid out."""
    free, strides = FREE_AXIS[role], p.views[role].strides
    if p.inputs[0].bits <= 8 or not strides[free]:
        return K
    return K if 0 < abs(strides[K]) <= abs(strides[free]) else free


def _needs_alignment(p: Product) -> bool:
    dtype = p.inputs[0]
    return dtype.bits <= 8 or (1 not in p.shape[M:K] and uses_tensor_cores(dtype, p.compute))


def _is_fast(p: Product) -> bool:
    unit = 128 // p.inputs[0].bits
    for role, free in (*FREE_AXIS.items(), ("out", N)):
        view = p.views[role]
        if p.shape[K if view.strides[K] == 1 else free] % unit or not is_aligned(view):
            return False
    return True


def is_slowed(p: Product) -> bool:
    """Whether cuBLASLt would be faster with everything aligned."""
    return _needs_alignment(p) and not _is_fast(p)
