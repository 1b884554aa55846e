"""The order in which operands are contracted, as a path in NumPy's form."""

import contextlib
import functools
import itertools
import math
import operator
from typing import Any, NamedTuple

from ..core.limits import MAX_BYTES
from ..problem.arguments import one_of
from .subscripts import Contraction

Path = tuple[tuple[int, ...], ...]
Optimizer = str | bool | Path | tuple[str, int]  # the last limits an intermediate's elements

OPTIMIZERS = ("auto", "auto-hq", "greedy", "optimal", "dp", "branch-all", "branch-2", "branch-1")
# For so few operands "auto" tries every order, and counts an intermediate's trip through memory
# as this many multiply-adds an element.
_FEW, _ELEMENT_COST = 6, 32


def optimizer_of(optimize: Any) -> Optimizer:
    """`optimize` in a form that can be hashed. A path may be one of `numpy.einsum_path`."""
    if optimize is None or isinstance(optimize, bool):
        return "auto" if optimize else False
    if isinstance(optimize, str):
        return one_of("optimize", optimize, OPTIMIZERS)
    if not isinstance(optimize, list | tuple):
        raise TypeError(f"optimize is {optimize!r}; it must be a name, True, False or a path")
    if len(optimize) == 2 and isinstance(optimize[0], str) and optimize[0] != "einsum_path":
        return one_of("optimize", optimize[0], OPTIMIZERS), int(min(optimize[1], MAX_BYTES))
    return tuple([tuple(map(operator.index, x)) for x in optimize if x != "einsum_path"])


class _Subset(NamedTuple):
    """Two operands or more, as a mask of their positions. Sets of labels go by their numbers."""

    mask: int
    labels: int  # that their intermediate has
    splits: list[tuple[int, int, int]]  # the masks of two parts, and the labels of both together


class _Orders(NamedTuple):
    """Every order for some subscripts, whatever the extents."""

    label_sets: list[frozenset[str]]
    subsets: list[_Subset]  # each after its parts
    summed_ahead: set[int]  # the masks of the operands that alone have some summed label


@functools.lru_cache(maxsize=256)
def _orders(whole: Contraction) -> _Orders:
    terms, numbers = whole.terms, dict[frozenset[str], int]()
    masks, kept, subsets = list[list[int]](), dict[int, frozenset[str]](), []
    for size in range(len(terms) + 1):
        masks.append([])
        for chosen in itertools.combinations(range(len(terms)), size):
            others = [term for i, term in enumerate(terms) if i not in chosen]
            masks[size].append(mask := sum([1 << i for i in chosen]))
            own = frozenset("".join([terms[i] for i in chosen]))
            kept[mask] = own.intersection("".join([whole.result, *others]))
            splits = [
                (x, mask ^ x, numbers.setdefault(kept[x] | kept[mask ^ x], len(numbers)))
                for part in range(1, size // 2 + 1)
                for x in masks[part]
                if x & mask == x and (2 * part < size or x < mask ^ x)
            ]
            if splits:
                subsets.append(_Subset(mask, numbers.setdefault(kept[mask], len(numbers)), splits))
    summed_ahead = {1 << i for i, term in enumerate(terms) if kept[1 << i] != {*term}}
    return _Orders(list(numbers), subsets, summed_ahead)


def _cheapest(whole: Contraction, extents: dict[str, int], limit: int | None) -> Path:
    """By dynamic programming over the subsets of the operands."""
    label_sets, subsets, summed_ahead = _orders(whole)
    sizes = [math.prod(map(extents.__getitem__, labels)) for labels in label_sets]
    costs: list[float] = [0] * (1 << len(whole.terms))
    parts = {}
    for mask, labels, splits in subsets:
        least = math.inf
        if limit is None or sizes[labels] <= limit:
            for first, second, both in splits:
                if (cost := costs[first] + costs[second] + sizes[both]) < least:
                    least, parts[mask] = cost, (first, second)
        costs[mask] = least + _ELEMENT_COST * sizes[labels]
    if mask not in parts:
        return _cheapest(whole, extents, None)
    live, path = [1 << i for i in range(len(whole.terms))], []

    def add(mask: int) -> None:
        for part in parts.get(mask, ()):
            add(part)
        if joined := parts.get(mask, [mask] * (mask in summed_ahead)):
            path.append(tuple(map(live.index, joined)))
            live[:] = [*[x for x in live if x not in joined], mask]

    add(mask)
    return tuple(path)


def path_of(whole: Contraction, extents: dict[str, int], optimize: Optimizer) -> Path:
    """Where no order of pairs keeps to a limit, NumPy does without intermediates. We cannot, so
    the limit is then dropped."""
    count, limit = len(whole.terms), None
    if isinstance(optimize, tuple):
        if not (optimize and isinstance(optimize[0], str)):
            return optimize
        optimize, limit = optimize
    if count <= 2 or not optimize:
        return (tuple(range(count)),)
    extents = {label: extent or 1 for label, extent in extents.items()}
    if optimize == "auto" and count <= _FEW:
        return _cheapest(whole, extents, limit)
    import opt_einsum  # only now, as it takes longer to import than a product takes to plan

    terms, find = [*map(frozenset, whole.terms)], opt_einsum.paths.get_path_fn(optimize)
    search = functools.partial(find, terms, frozenset(whole.result), extents)
    with contextlib.suppress(RuntimeError):
        if limit is not None and max(map(len, path := search(limit))) <= 2:
            return tuple(map(tuple, path))
    return tuple(map(tuple, search(None)))
