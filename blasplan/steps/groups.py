"""What the cost model expects of a ragged product, whose groups only the device knows."""

from ..core.views import Shape, ceil_div, with_entry


def as_batch(shape: Shape, ragged: int | None) -> Shape:
    """An even batch with as much work. Where rows are few, some groups get none of them."""
    if not ragged:
        return shape
    groups, total = max(shape[0], 1), shape[ragged]
    if ragged != -1:
        groups = max(1, groups * total // (groups + total), min(groups, total // 4))
    return with_entry((groups, *shape[1:]), ragged, ceil_div(total, groups))
