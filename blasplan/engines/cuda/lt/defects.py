"""The known ways in which cuBLASLt goes wrong, and what blasplan does about each.

The ids are NVIDIA's, from the release notes of the CUDA toolkit and of cuBLAS. Versions are as
`cublasLtGetVersion` gives them: 130100 is 13.1.0.

A condition may be given symbolic extents and strides, so it only does arithmetic on them and
compares them. It looks at them last, as each comparison narrows the lengths that share a route.
"""

import enum
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from ....core.dtypes import BF16, C128, E2M1, F16, F32, I8
from ....core.limits import MAX_UNSPLIT_K
from ....steps.cublaslt import Algorithm, Gemm

NVJET = 66  # the algorithm that serves nearly everything on Hopper and later
_OLDER = (23, 24)  # those for operands that are not aligned
# 20, 21, 23, 24 and 67 do not. New versions bring new ones, so only these are relied on.
_KEEP_NAN_IN_RELU = (11, 12, 13, 14, 16, 22, 41, 42, 43, 55, 56, 63, NVJET)
_VECTOR = 13
_SMALL_CLUSTERS = (2, 3, 5)  # the shapes 1x1x1, 2x1x1 and 1x2x1
_SMALL_BYTES = 1 << 20  # above NVIDIA's "a few hundred KB"

# The depth of a stage for each cublasLtMatmulStages_t. Any other is taken to be 8, the least.
_STAGE_DEPTHS = {
    **{1 + 6 * row + i: 16 << row for row in range(4) for i in range(6)},
    25: 32,
    27: 16,
    33: 16,
    34: 32,
    35: 64,
    36: 128,
    37: 256,
    38: 768,
}

_UNFIXED = 10**9
_ALWAYS = ((0, _UNFIXED),)
_UNTIL_CUDA_13_2 = ((0, 130400),)  # 13.4.0 is the first version known to be from CUDA 13.2
_PATCHED_SINCE_12_9 = ((120900, 120902), (130000, 130101), (130200, 130202))

_TENSOR_MEMORY = ("10.x", "11.x")
_BLACKWELL = (*_TENSOR_MEMORY, "12.x")

_NO_CURE = "no version is known to be free of it"
_PATCH = (
    "upgrade to cuBLAS 12.8.5, 12.9.2, 13.1.1, or 13.2.2 or later: "
    "pip install --upgrade nvidia-cublas, or nvidia-cublas-cu12 for CUDA 12"
)
_NO_EMULATION = "unset CUBLAS_EMULATE_DOUBLE_PRECISION"


def _upgrade(version: str) -> str:
    return f"upgrade to cuBLAS {version}, which needs CUDA 13: pip install --upgrade nvidia-cublas"


class Response(enum.Enum):
    EXCLUDE = "an algorithm that it strikes is never used; failing all, another strategy is"
    UNFUSE = "likewise, but if it strikes the best algorithm, a pass does that part instead"
    WARN = "it depends on what no plan can know, and excluding would leave the GPU nothing to run"
    SPARE_CAPTURE = "the heuristic must not be asked while a blocking stream is capturing"
    NONE = "it needs a kind of call that a `Gemm` cannot describe"


class Defect(NamedTuple):
    id: str
    effect: str
    versions: tuple[tuple[int, int], ...]  # each from the first affected up to the first fixed
    gpus: tuple[str, ...] | None  # compute capabilities, such as "12.1" or "10.x"; None for all
    cure: str  # what the user can do; for Response.NONE, why there is no need
    strikes: Callable[[Gemm, Algorithm], bool] = lambda g, algorithm: False
    response: Response = Response.EXCLUDE
    # If every offer is struck, the heuristic's offers for this call can serve the real one.
    decoy: Callable[[Gemm], Gemm] | None = None
    # An algorithm that is nearly as fast, needs no more workspace, and may escape it.
    mend: Callable[[Algorithm], Algorithm] | None = None

    def __str__(self) -> str:
        return f"{self.effect} ({self.id}); {self.cure}"


def _drops_tail(g: Gemm, algorithm: Algorithm) -> bool:
    splits, depth = algorithm.split_k, _STAGE_DEPTHS.get(algorithm.stages, 8)
    return algorithm.id == NVJET and splits > 1 and g.k % splits > 0 and g.k // splits % depth == 0


def _with_one_part_less(algorithm: Algorithm) -> Algorithm:
    parts = algorithm.split_k - 1
    return algorithm._replace(split_k=parts, reduction=algorithm.reduction if parts > 1 else 0)


def _may_lose_nan_in_relu(g: Gemm, algorithm: Algorithm) -> bool:
    """With a split K, the kernel that adds up the parts does ReLU, and keeps NaN."""
    is_unproven = algorithm.id not in _KEEP_NAN_IN_RELU and algorithm.split_k <= 1
    return g.epilogue in ("RELU", "RELU_BIAS") and is_unproven


def _sums_too_long(g: Gemm, algorithm: Algorithm) -> bool:
    """Where the result is so small, torch gets a split K and its digits. Vectors' kernels split."""
    is_whole = algorithm.split_k <= 1 and g.matrices["A"].dtype in (F16, BF16, F32)
    is_long = is_whole and g.compute != "f16" and g.k > MAX_UNSPLIT_K
    return is_long and g.batch == 1 and 1 not in (g.m, g.n) and g.m * g.n <= 256 * 256


def _has_huge_rows(g: Gemm, algorithm: Algorithm) -> bool:
    return algorithm.id == NVJET and any(
        m.ld * m.dtype.bits >= 8 * 2**31 for m in g.matrices.values()
    )


def _shares_gpu(g: Gemm, algorithm: Algorithm) -> bool:
    is_large = algorithm.id == NVJET and algorithm.cluster_shape not in _SMALL_CLUSTERS
    return is_large and os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "100") != "100"


def _is_emulated(g: Gemm) -> bool:
    return g.compute == "f64" and os.environ.get("CUBLAS_EMULATE_DOUBLE_PRECISION") == "1"


def _is_vector_product(g: Gemm) -> bool:
    return g.m == 1 or g.n == 1


def _shares_small_input(g: Gemm, _: Algorithm) -> bool:
    def is_shared_and_small(role: str) -> bool:
        matrix, (rows, columns) = g.matrices[role], g.extents(role)
        span = matrix.ld * (columns - 1) + rows
        whole = matrix.stride * (g.batch - 1) + span
        return matrix.stride < span and whole * matrix.dtype.bits < 8 * _SMALL_BYTES

    inputs = [role for role in "ABC" if role in g.matrices]
    return not g.tabled and g.batch > 1 and any(map(is_shared_and_small, inputs))


def _adds_to_long_vector(g: Gemm, _: Algorithm) -> bool:
    longest = 3_145_680
    return "C" in g.matrices and (
        (g.trans_a != "N" and g.n == 1 and g.m > longest)
        or (g.trans_b != "N" and g.m == 1 and g.n > longest)
    )


def _spans_too_far(g: Gemm, algorithm: Algorithm) -> bool:
    a = g.matrices["A"]
    return algorithm.id == 68 and a.dtype is F32 and a.ld * g.extents("A")[1] >= 2**31


def _with_unaligned_a(g: Gemm) -> Gemm:
    a = g.matrices["A"]
    return g._replace(matrices=g.matrices | {"A": a._replace(ld=a.ld // 4 * 4 + 5)})


def _without_vectors(g: Gemm) -> Gemm:
    """An odd extent in place of 1 gets kernels that take any layout."""
    g = g._replace(m=33 if g.m == 1 else g.m, n=33 if g.n == 1 else g.n)
    wider = {
        role: matrix._replace(ld=max(matrix.ld, g.extents(role)[0]))
        for role, matrix in g.matrices.items()
        if role in ("A", "B", "C", "D")
    }
    return g._replace(matrices=g.matrices | wider)


def _seen(effect: str, *fields: Any) -> Defect:
    """One that NVIDIA has not listed. `fields` are those from `strikes` on."""
    return Defect("seen on an H100", effect, _ALWAYS, None, _NO_CURE, *fields)


DEFECTS = (
    # NVIDIA fixed this in CUDA 13.4 update 1. Avoiding it costs so little that we always do.
    Defect(
        "6580689",
        "split-K drops the end of K",
        ((120603, _UNFIXED),),
        ("9.0", *_TENSOR_MEMORY),
        "another strategy cuts K differently",
        _drops_tail,
        mend=_with_one_part_less,
    ),
    Defect(
        "CUB-9572",
        "rows of 2 GiB or more are misread",
        ((120603, 120805), *_PATCHED_SINCE_12_9),
        ("9.0", *_TENSOR_MEMORY),
        _PATCH,
        _has_huge_rows,
    ),
    Defect(
        "5720478",
        "emulated complex128 overflows an index",
        _UNTIL_CUDA_13_2,
        None,
        f"{_NO_EMULATION}, or {_upgrade('13.4')}",
        lambda g, _: g.scale_type is C128 and _is_emulated(g) and 2 * g.m * g.n + g.m >= 2**32,
    ),
    # Batches are said to be refused too. The heuristic tells us when one is.
    Defect(
        "5541380",
        "int8 products of more than 65536 columns are refused",
        ((130002, 130200),),
        None,
        _upgrade("13.2"),
        lambda g, _: g.matrices["A"].dtype is I8 and g.n > 65536,
    ),
    Defect(
        "6862950",
        "large clusters go wrong on a part of a GPU",
        ((120603, _UNFIXED),),
        ("9.0",),
        "unset CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
        _shares_gpu,
    ),
    Defect(
        "CUB-8874",
        "int8 products can be wrong",
        ((0, 130002),),
        None,
        _upgrade("13.0.2"),
        lambda g, _: g.matrices["A"].dtype is I8,
    ),
    Defect(
        "5104822",
        "a vector product with a bias is wrong",
        ((0, 120804),),
        None,
        _PATCH,
        lambda g, _: "bias" in g.matrices and _is_vector_product(g),
    ),
    Defect(
        "5113092",
        "a vector product of over 2^31 elements leaves its arrays",
        ((0, 120804),),
        None,
        _PATCH,
        lambda g, _: _is_vector_product(g) and g.m * g.n * g.k >= 2**31,
    ),
    Defect(
        "6040940",
        "a batch whose matrices share a small input reads past it",
        ((130100, 130601),),
        ("12.0", "12.1"),
        _upgrade("13.6.1"),
        _shares_small_input,
    ),
    # Any kernel may have written them, so a pass applies them instead: it waits for its turn.
    Defect(
        "CUB-10409",
        "an alpha or a beta on the device may be read before it has been written",
        ((130100, 130601),),
        ("10.x", "12.x"),
        f"pass them as Python numbers, or {_upgrade('13.6.1')}",
        lambda g, _: "alpha" in g.matrices,
    ),
    Defect(
        "CUB-10445",
        "adding C to a very long vector product is wrong",
        ((130600, 130601),),
        ("12.0", "12.1"),
        _upgrade("13.6.1"),
        _adds_to_long_vector,
    ),
    # From RAFT's tracker. The algorithm may be the only offer, but needs an aligned lda.
    Defect(
        "raft#3097",
        "a float32 operand that spans 2^31 elements fails at the launch",
        ((130600, 130601),),
        None,
        _upgrade("13.6.1"),
        _spans_too_far,
        decoy=_with_unaligned_a,
    ),
    Defect(
        "CUB-9577",
        "NVFP4 products are wrong unless N is a multiple of 64",
        _UNTIL_CUDA_13_2,
        ("10.3",),
        _upgrade("13.4"),
        lambda g, _: g.matrices["A"].dtype is E2M1 and g.m % 64 > 0,
    ),
    Defect(
        "CUB-10573",
        "NVFP4 products in stages of 768 are wrong",
        ((130501, 130602), (130700, 130701)),
        ("10.3", "10.7"),
        _upgrade("13.8"),
        lambda g, algorithm: (
            algorithm.id == NVJET and algorithm.stages == 38 and g.matrices["A"].dtype is E2M1
        ),
    ),
    _seen(
        "the older split-K kernels round to float16, and overflow, before they add a bias",
        lambda g, algorithm: (
            algorithm.id in _OLDER
            and algorithm.split_k > 1
            and "bias" in g.matrices
            and g.matrices["D"].dtype is F16
        ),
    ),
    Defect(
        "seen on an H200",
        "a long sum that is not split loses digits, 1% of a million terms",
        _ALWAYS,
        None,
        "leave strategy and max_workspace out",
        _sums_too_long,
    ),
    _seen(
        "the ReLU of some kernels turns NaN into 0",
        _may_lose_nan_in_relu,
        Response.UNFUSE,
    ),
    _seen(
        "all but the newest kernels set the ReLU mask's bit for a NaN",
        lambda g, algorithm: (
            "RELU_AUX" in g.epilogue and (algorithm.id != NVJET or algorithm.split_k > 1)
        ),
        Response.UNFUSE,
    ),
    _seen(
        "the vector and split-K kernels lose NaN when an alpha on the device is 0",
        lambda g, algorithm: (
            "alpha" in g.matrices
            and not g.host_alpha
            and (algorithm.id == _VECTOR or algorithm.split_k > 1)
        ),
        Response.UNFUSE,
        _without_vectors,
    ),
    # Not a bug, but the schemes other than "none" and "compute type" round each partial sum.
    Defect(
        "by design",
        "split-K keeps partial sums in the output type",
        _ALWAYS,
        None,
        _NO_CURE,
        lambda _, algorithm: algorithm.split_k > 1 and algorithm.reduction not in (0, 2),
    ),
    # The planner makes none of the next five calls. They are excluded in case it learns to.
    Defect(  # a scale of C would be applied by a pass
        "CUB-9627",
        "an FP8 product hangs if the scale of C is 0",
        ((120603, 120805), *_PATCHED_SINCE_12_9),
        ("9.0",),
        _PATCH,
        lambda g, algorithm: algorithm.id == NVJET and "C_scale" in g.matrices,
    ),
    Defect(  # every leading dimension covers its rows
        "5845724",
        "a C that is broadcast along its columns is misread",
        _UNTIL_CUDA_13_2,
        None,
        _upgrade("13.4"),
        lambda g, _: "C" in g.matrices and g.matrices["C"].ld == 0,
    ),
    Defect(  # those modes are only given 32-bit operands
        "CUB-9942",
        "the modes that narrow float32 read other types as float32",
        ((0, 130600),),
        None,
        _upgrade("13.6"),
        lambda g, _: g.compute not in ("f32", "f16", "i32") and g.matrices["A"].dtype.bits < 32,
    ),
    Defect(  # a pass does the epilogue of an integer product
        "CUB-10066",
        "int8 products with an epilogue are wrong",
        ((0, 130600),),
        _BLACKWELL,
        _upgrade("13.6"),
        lambda g, _: g.matrices["A"].dtype is I8 and g.epilogue != "DEFAULT",
    ),
    Defect(  # our own kernel quantizes a result to NVFP4
        "6059292",
        "an NVFP4 result ignores its global scale",
        ((130400, 130401),),
        _TENSOR_MEMORY,
        _upgrade("13.4.1"),
        lambda g, algorithm: algorithm.id == NVJET and g.matrices["D"].dtype is E2M1,
    ),
    Defect(
        "5807900",
        "a product can be wrong while another kernel that uses Tensor Memory is running",
        ((120800, 120805), *_PATCHED_SINCE_12_9),
        _TENSOR_MEMORY,
        _PATCH,
        lambda _, algorithm: algorithm.id == NVJET,
        Response.WARN,
    ),
    Defect(
        "CUB-9633",
        "emulated float64 can be wrong while another kernel that uses Tensor Memory is running",
        ((130100, _UNFIXED),),
        _BLACKWELL,
        _NO_EMULATION,
        lambda g, _: _is_emulated(g),
        Response.WARN,
    ),
    Defect(
        "5846563",
        "a 16-bit product may fail with an illegal memory access",
        _UNTIL_CUDA_13_2,
        ("12.1",),
        _upgrade("13.4"),
        lambda g, _: g.matrices["A"].dtype in (F16, BF16),
        Response.WARN,
    ),
    Defect(
        "5846563",
        "an FP8 product may fail with an illegal memory access",
        _UNTIL_CUDA_13_2,
        ("8.9", "12.0"),
        _upgrade("13.4"),
        lambda g, _: g.matrices["A"].dtype.is_fp8,
        Response.WARN,
    ),
    Defect(
        "6435705",
        "a product with one row or one column may fail as not supported",
        ((130501, 130601),),
        None,
        _upgrade("13.6.1"),
        lambda g, _: 1 in (g.m, g.n),
        Response.WARN,
    ),
    Defect(
        "6288786",
        "planning would ruin the capture of a blocking stream",
        ((130501, 130601),),
        None,
        "make the same call once before the capture, capture a non-blocking stream, or "
        + _upgrade("13.6.1"),
        response=Response.SPARE_CAPTURE,
    ),
    Defect(
        "4910924",
        "the sums of A and B are wrong beside a row-major result",
        ((0, 120803),),
        None,
        "blasplan describes every matrix as column-major",
        response=Response.NONE,
    ),
    *(
        Defect(id, effect, versions, gpus, "blasplan makes no grouped call", response=Response.NONE)
        for id, effect, versions, gpus in (
            ("CUB-9529", "groups with k = 0 are skipped", _UNTIL_CUDA_13_2, None),
            (
                "6681084",
                "groups are wrong with an alpha and a beta on the host",
                ((130400, 130402), (130500, 130602), (130700, 130800)),
                ("9.0",),
            ),
            ("6456362", "groups hang on a reused workspace", ((130400, 130601),), ("9.0",)),
            ("6798616", "groups can be wrong", ((130700, _UNFIXED),), _BLACKWELL),
        )
    ),
)


def affecting(
    version: int, capability: tuple[int, int], response: Response = Response.EXCLUDE
) -> list[Defect]:
    """The defects of one library version on one GPU that call for `response`."""
    major, minor = capability
    names = {f"{major}.{minor}", f"{major}.x"}
    return [
        defect
        for defect in DEFECTS
        if defect.response is response
        and any(first <= version < fixed for first, fixed in defect.versions)
        and (defect.gpus is None or not names.isdisjoint(defect.gpus))
    ]


@functools.cache
def warn_once(defect: Defect) -> None:
    warnings.warn(f"with this cuBLASLt on this GPU, {defect}", RuntimeWarning, stacklevel=2)
