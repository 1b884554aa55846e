"""An index of a quantized array, as one of its batch axes alone. Compilers trace this file."""

from typing import Any

_ALL = slice(None)


def _is_whole(entry: Any) -> bool:
    return (
        isinstance(entry, slice)
        and entry.start is None
        and entry.stop is None
        and entry.step is None
    )


def batch_index(index: Any, rank: int) -> tuple[Any, ...]:
    """`index` with an entry for each batch axis, and none for the matrix."""
    entries = index if isinstance(index, tuple) else (index,)
    gaps = [at for at, entry in enumerate(entries) if entry is Ellipsis]
    count = len([entry for entry in entries if entry is not None]) - len(gaps)
    if len(gaps) > 1:
        raise IndexError("an index can have only one ellipsis")
    if count > rank:
        raise IndexError(f"the index has {count} entries, but the quantized array has rank {rank}")
    gap = gaps[0] if gaps else len(entries)
    entries = (*entries[:gap], *[_ALL] * (rank - count), *entries[gap + 1 :])
    batch = len(entries) - min(rank, 2)
    if not all(_is_whole(entry) for entry in entries[batch:]):
        raise IndexError(
            f"only the batch axes of a quantized array can be indexed, and it has "
            f"{max(rank - 2, 0)}; for part of a matrix, make a Quantized from parts of its arrays"
        )
    return entries[:batch]


def full_index(batch: tuple[Any, ...], batch_rank: int, rank: int) -> tuple[Any, ...]:
    """For an array of `rank`. Every axis is named, so that no entry can reach into the matrix."""
    return (*batch, *[_ALL] * (rank - batch_rank))
