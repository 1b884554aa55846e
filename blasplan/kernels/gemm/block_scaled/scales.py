"""The operands that the block-scaled mainloop can read, and the views of their scales."""

from ....core.errors import Refusal
from ....core.limits import ALIGNMENT
from ....core.views import K, N, Views
from ....products.product import FREE_AXIS, Product
from ....steps.epilogue import UP
from ..launch import SWIZZLED
from ..panels import PANEL

SCALES = {"a": "a_blocks", "b": "b_blocks", "b" + UP: "b_blocks" + UP}


def block_of(views: Views, role: str) -> tuple[int, int]:
    """An operand's rows, and the part of K, that share a scale. 0 stands for all."""
    if not (scales := views.get(SCALES[role])):
        return 0, 0
    blocks, axes = scales.blocks or (1,) * 3, (FREE_AXIS[role[0]], K)
    rows, k = (blocks[axis] if scales.strides[axis] else 0 for axis in axes)
    return rows, k


def promotes_columns(views: Views) -> bool:
    """Whether each column of a partial sum has a scale of its own, which takes a register."""
    columns, k = block_of(views, "b")
    return bool(columns % PANEL and k)


def cuts_blocks(p: Product, role: str, rows: int) -> bool:
    """Whether groups, indices or a gate would part so many rows that share a scale."""
    is_joined = role == "b" and p.epilogue.is_gated and not p.has_halves_apart
    is_parted = p.ragged == FREE_AXIS[role] or p.gathered_role == role
    return rows > 1 and (is_parted or (is_joined and p.shape[N] // 2 % rows != 0))


def refusal_of(p: Product, role: str) -> tuple[Refusal, str] | None:
    """Why the mainloop cannot read this 8-bit operand where it lies."""
    values, (rows, k) = p.twinned[role], block_of(p.views, role)
    if values.blocks or values.neg or f"{role}_zeros" in p.views:
        return Refusal.QUANTIZED, "it needs bare values, without zero points"
    if k % SWIZZLED:
        return Refusal.SCHEME, f"it needs blocks of a multiple of {SWIZZLED} along K"
    if cuts_blocks(p, role, rows):
        return Refusal.SCHEME, "groups, indices or a gate would cut its blocks"
    if values.strides[K] != 1 or values.alignment(*values.strides[:K]) < ALIGNMENT:
        return Refusal.LAYOUT, "it needs aligned rows along K in both operands"
    return None
