"""How far a product is from float64's, and a table of that for float32 on hard data."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import blasplan as bp

from .report import table
from .timing import compile_ahead

_SAMPLED_ROWS = 128
# The side of the result, and K. cuBLAS cuts the K of a small result, which makes it more exact.
_SHAPES = (2048, 128), (2048, 512), (2048, 4096), (2048, 65536), (256, 16384)
_Pair = tuple[Tensor, Tensor]


def _exact(a: Tensor, b: Tensor) -> _Pair:
    """`a @ b` and `|a| @ |b|`, in double precision."""
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    a, b = a.to(wide), b.to(wide)
    return a @ b, a.abs() @ b.abs()


def error(found: Tensor, a: Tensor, b: Tensor) -> float:
    """The root mean square over `|a| @ |b|`, in units of 2^-24, on a sample of the rows."""
    rows = slice(None, None, a.shape[-2] // _SAMPLED_ROWS | 1)  # odd, so all over a tile
    expected, size = _exact(a[..., rows, :], b)
    return ((found[..., rows, :] - expected).abs() / size).square().mean().sqrt().item() * 2**24


def check(found: Tensor, a: Tensor, b: Tensor, rounding: float = 0.0) -> None:
    """Every element, even of a long sum of one sign. A term may be off by `rounding` of itself."""
    expected, size = _exact(a, b)
    eps = torch.finfo(found.dtype).eps
    term = rounding + (8 + a.shape[-1] ** 0.5) * min(eps, 2.0**-23)
    if not ((found - expected).abs() <= term * size + eps * expected.abs()).all():
        raise AssertionError(f"wrong {found.dtype} result of shape {tuple(found.shape)}")


def _powers(octaves: int, *shape: int) -> Tensor:
    return torch.empty(shape, device="cuda").uniform_(-octaves, octaves).exp2()


def _opposed(a: Tensor, b: Tensor) -> _Pair:
    scales = _powers(20, len(b), 1)
    return a * scales.T, b / scales


# Each makes its kind of data from normal operands.
_DATA: dict[str, Callable[[Tensor, Tensor], _Pair]] = {
    "normal": lambda a, b: (a, b),
    "positive": lambda a, b: (a.abs(), b.abs()),
    "wide: each element by 2^±20": lambda a, b: (
        a * _powers(20, *a.shape),
        b * _powers(20, *b.shape),
    ),
    "positive, and each element by 2^±12": lambda a, b: (
        a.abs() * _powers(12, *a.shape),
        b.abs() * _powers(12, *b.shape),
    ),
    "badly scaled: M and N by 2^±40": lambda a, b: (
        a * _powers(40, len(a), 1),
        b * _powers(40, b.shape[1]),
    ),
    "badly scaled: K by 2^±20, inversely in `b`": _opposed,
}
_WAYS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cuBLAS": torch.matmul,
    "blasplan": bp.matmul,
    "f16x3": partial(bp.matmul, compute="f16x3"),
}


def errors(options: Namespace) -> str:
    new = partial(torch.randn, device="cuda")
    normal = [(new(side, k), new(k, side)) for side, k in _SHAPES]
    compile_ahead([partial(way, *pair) for way in _WAYS.values() for pair in normal])

    def cell(a: Tensor, b: Tensor) -> str:
        return " / ".join([f"{error(way(a, b), a, b):.3g}" for way in _WAYS.values()])

    lines = [(name, *[cell(*make(*pair)) for pair in normal]) for name, make in _DATA.items()]
    routes = [", ".join([leg for leg, _ in bp.plan_matmul(*pair).route]) for pair in normal]
    header = f"Error: {' / '.join(_WAYS)}", *[f"{n} x {n}, K = {k}" for n, k in _SHAPES]
    return table(header, [*lines, ("blasplan's route", *routes)])
