"""The table of cuBLASLt's defects, and that nothing gets past it."""

import operator
import warnings
from typing import NamedTuple

import numpy as np
import pytest

import blasplan as bp
from blasplan.core.dtypes import BF16, C128, E2M1, E4M3, E5M2, F16, F32, F64, I8
from blasplan.engines.cuda.lt import defects
from blasplan.engines.cuda.lt.defects import Response
from blasplan.engines.host import HostEngine
from blasplan.steps.cublaslt import Algorithm, Gemm, Matrix

from ..layouts import Maker
from ..reference import assert_product

NVJET = Algorithm(66, 10, 1, 0, 0, 0, 35, 0, 2)
SPLIT = NVJET._replace(split_k=9, reduction=2)
OTHER = NVJET._replace(id=23)

GPUS = {8.0, 8.6, 8.9, 9.0, 10.0, 10.3, 10.7, 11.0, 12.0, 12.1}
TENSOR_MEMORY = {10.0, 10.3, 10.7, 11.0}
BLACKWELL = TENSOR_MEMORY | {12.0, 12.1}
VERSIONS = [
    "12.6.3", "12.8.3", "12.8.4", "12.8.5", "12.9.0", "12.9.1", "12.9.2", "13.0.0", "13.0.2",
    "13.1.0", "13.1.1", "13.2.0", "13.2.1", "13.2.2", "13.3.0", "13.4.0", "13.4.1", "13.4.2",
    "13.5.1", "13.6.0", "13.6.1", "13.6.2", "13.7.0", "13.8.0", "13.11.0",
]  # fmt: skip
UNPATCHED = "12.9.0-12.9.1 13.0.0-13.1.0 13.2.0-13.2.1"
EMULATION = {"CUBLAS_EMULATE_DOUBLE_PRECISION": "1"}


def gemm(dtype=F16, *, ld=8192, stride=1 << 30, out=None, extra=(), **fields):
    """`ld` and `stride` are those of A. `extra` has the leading dimensions of further matrices."""
    lds = {"B": 8192, "D": 8192, **dict(extra)}
    matrices = {role: Matrix(role, 0, dtype, own, 1 << 30, 16) for role, own in lds.items()}
    matrices["A"] = Matrix("A", 0, dtype, ld, stride, 16)
    matrices["D"] = matrices["D"]._replace(dtype=out or dtype)
    plain = Gemm(256, 16, 4096, 1, "T", "N", matrices, "f32", F32, True, "DEFAULT", None, False)
    return plain._replace(**fields)


def complex128(**fields):
    return gemm(C128, compute="f64", scale_type=C128, **fields)


def shared(stride, **fields):
    return gemm(**{"m": 64, "k": 64, "ld": 64, "batch": 4} | fields, stride=stride)


def adding(**fields):
    return gemm(extra={"C": 8192}, **fields)


class Row(NamedTuple):
    """A call is a `Gemm`, or that and an algorithm. Ranges of versions include both ends."""

    id: str
    versions: str
    gpus: set
    struck: tuple = ()
    spared: tuple = ()
    response: Response = Response.EXCLUDE
    environment: dict | None = None  # without which nothing is struck


ROWS = [
    Row(
        "6580689",
        "12.6.3-",
        {9.0} | TENSOR_MEMORY,
        [(gemm(k=11528), SPLIT), (gemm(k=9 * 128 + 1), SPLIT._replace(stages=36))],
        [
            gemm(k=11528),
            (gemm(k=11520), SPLIT),
            (gemm(k=11528 + 9), SPLIT),
            (gemm(k=9 * 64 + 1), SPLIT._replace(stages=36)),
            (gemm(k=11528), SPLIT._replace(id=23)),
        ],
    ),
    Row(
        "CUB-9572",
        f"12.6.3-12.8.4 {UNPATCHED}",
        {9.0} | TENSOR_MEMORY,
        [gemm(ld=2**30), gemm(E4M3, ld=2**31), gemm(extra={"C": 2**30})],
        [gemm(ld=2**30 - 1), gemm(E4M3, ld=2**30), (gemm(ld=2**30), OTHER)],
    ),
    Row(
        "CUB-9627",
        f"12.6.3-12.8.4 {UNPATCHED}",
        {9.0},
        [gemm(E4M3, extra={"C": 256, "C_scale": 0})],
        [gemm(E4M3, extra={"C": 256}), (gemm(E4M3, extra={"C": 256, "C_scale": 0}), OTHER)],
    ),
    Row("5845724", "-13.3.0", GPUS, [gemm(extra={"C": 0})], [gemm(), adding()]),
    Row(
        "CUB-9942",
        "-13.5.1",
        GPUS,
        [gemm(out=F32, compute=mode) for mode in ("tf32", "fast_f16", "fast_bf16", "bf16x9")],
        [gemm(out=F32), gemm(F32, compute="tf32")],
    ),
    Row(
        "5720478",
        "-13.3.0",
        GPUS,
        [complex128(m=2**16, n=2**15)],
        [complex128(m=2**16, n=2**15 - 1), gemm(F64, compute="f64", m=2**16, n=2**15)],
        environment=EMULATION,
    ),
    Row("5541380", "13.0.2-13.1.1", GPUS, [gemm(I8, n=65537)], [gemm(I8, n=65536), gemm(n=65537)]),
    Row(
        "6862950",
        "12.6.3-",
        {9.0},
        [(gemm(), NVJET._replace(cluster_shape=4))],
        [gemm(), (gemm(), OTHER._replace(cluster_shape=4))],
        environment={"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "50"},
    ),
    Row("CUB-8874", "-13.0.0", GPUS, [gemm(I8), (gemm(I8), OTHER)], [gemm(E4M3)]),
    Row(
        "5104822",
        "-12.8.3",
        GPUS,
        [gemm(m=1, extra={"bias": 0}), gemm(n=1, extra={"bias": 0})],
        [gemm(n=1), gemm(n=2, extra={"bias": 0})],
    ),
    Row(
        "5113092",
        "-12.8.3",
        GPUS,
        [gemm(m=1, n=2**19), gemm(m=2**19, n=1)],
        [gemm(m=2**19 - 1, n=1), gemm(m=2**19, n=2)],
    ),
    Row("4910924", "-12.6.3", GPUS, response=Response.NONE),
    Row(
        "5807900",
        f"12.8.3-12.8.4 {UNPATCHED}",
        TENSOR_MEMORY,
        [gemm()],
        [(gemm(), OTHER)],
        Response.WARN,
    ),
    Row(
        "CUB-9633",
        "13.1.0-",
        BLACKWELL,
        [gemm(F64, compute="f64"), complex128()],
        [gemm(F32)],
        Response.WARN,
        EMULATION,
    ),
    Row(
        "CUB-10066",
        "-13.5.1",
        BLACKWELL,
        [gemm(I8, epilogue="RELU")],
        [gemm(I8), gemm(epilogue="RELU")],
    ),
    Row(
        "6040940",
        "13.1.0-13.6.0",
        {12.0, 12.1},
        [shared(0), shared(64 * 64 - 1), shared(0, m=4096)],
        [shared(64 * 64), shared(0, batch=1), shared(0, tabled=True), shared(0, m=8192)],
    ),
    Row(
        "CUB-10409",
        "13.1.0-13.6.0",
        BLACKWELL - {11.0},
        [gemm(extra={"alpha": 0, "beta": 0})],
        [adding()],
    ),
    Row(
        "5846563",
        "-13.3.0",
        {12.1},
        [gemm(F16), gemm(BF16)],
        [gemm(F32), gemm(E4M3)],
        Response.WARN,
    ),
    Row("5846563", "-13.3.0", {8.9, 12.0}, [gemm(E4M3), gemm(E5M2)], [gemm()], Response.WARN),
    Row(
        "CUB-10445",
        "13.6.0-13.6.0",
        {12.0, 12.1},
        [adding(m=3145681, n=1), adding(m=1, n=3145681, trans_b="T")],
        [
            adding(m=3145680, n=1),
            adding(m=3145681, n=2),
            adding(m=3145681, n=1, trans_a="N"),
            adding(m=1, n=1, k=3145681),
            gemm(m=3145681, n=1),
        ],
    ),
    Row("6435705", "13.5.1-13.6.0", GPUS, [gemm(m=1), gemm(n=1)], [gemm()], Response.WARN),
    Row("6288786", "13.5.1-13.6.0", GPUS, response=Response.SPARE_CAPTURE),
    Row(
        "raft#3097",
        "13.6.0-13.6.0",
        GPUS,
        [
            (gemm(F32, ld=16, m=2**27, k=2), OTHER._replace(id=68)),
            (gemm(F32, ld=16, m=2, k=2**27, trans_a="N"), OTHER._replace(id=68)),
        ],
        [
            (gemm(F32, ld=16, m=2**27 - 1, k=2), OTHER._replace(id=68)),
            (gemm(F16, ld=16, m=2**27, k=2), OTHER._replace(id=68)),
            (gemm(F32, ld=16, m=2**27, k=2), OTHER),
        ],
    ),
    Row("CUB-9577", "-13.3.0", {10.3}, [gemm(E2M1, m=96)], [gemm(E2M1, m=64), gemm(E4M3, m=96)]),
    Row(
        "CUB-10573",
        "13.5.1-13.6.1 13.7.0-13.7.0",
        {10.3, 10.7},
        [(gemm(E2M1), NVJET._replace(stages=38))],
        [
            gemm(E2M1),
            (gemm(E4M3), NVJET._replace(stages=38)),
            (gemm(E2M1), OTHER._replace(stages=38)),
        ],
    ),
    Row(
        "6059292",
        "13.4.0-13.4.0",
        TENSOR_MEMORY,
        [gemm(E2M1)],
        [gemm(E2M1, out=BF16), (gemm(E2M1), OTHER)],
    ),
    Row("CUB-9529", "-13.3.0", GPUS, response=Response.NONE),
    Row("6681084", "13.4.0-13.4.1 13.5.1-13.6.1 13.7.0-13.7.0", {9.0}, response=Response.NONE),
    Row("6456362", "13.4.0-13.6.0", {9.0}, response=Response.NONE),
    Row("6798616", "13.7.0-", BLACKWELL, response=Response.NONE),
    Row(
        "seen on an H100",
        "-",
        GPUS,
        [(gemm(extra={"bias": 0}), SPLIT._replace(id=24))],
        [
            (gemm(extra={"bias": 0}), SPLIT),
            (gemm(extra={"bias": 0}), OTHER),
            (gemm(BF16, extra={"bias": 0}), SPLIT._replace(id=24)),
        ],
    ),
    Row(
        "seen on an H200",
        "-",
        GPUS,
        [gemm(k=1 << 20), gemm(F32, k=(1 << 16) + 1, m=256, n=256)],
        [
            (gemm(k=9 << 20), SPLIT),
            *(gemm(k=1 << 20, **x) for x in ({"batch": 2}, {"n": 1}, {"n": 512})),
            gemm(F64, k=1 << 20),
            gemm(k=1 << 16),
        ],
    ),
    Row(
        "by design",
        "-",
        GPUS,
        [(gemm(), SPLIT._replace(reduction=scheme)) for scheme in (1, 4)],
        [(gemm(), SPLIT), (gemm(), NVJET._replace(reduction=4))],
    ),
]
each_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.id)


def number(version):
    major, minor, patch = map(int, version.split("."))
    return 10000 * major + 100 * minor + patch


def affecting(version, gpu, response=Response.EXCLUDE):
    return defects.affecting(number(version), divmod(round(10 * gpu), 10), response)


def versions_of(row):
    ends = [part.split("-") for part in row.versions.split()]
    return {
        version
        for version in VERSIONS
        for first, last in ends
        if number(first or version) <= number(version) <= number(last or version)
    }


def defect_of(row):
    found = affecting(min(versions_of(row)), min(row.gpus), row.response)
    return next(defect for defect in found if defect.id == row.id)


def named(id):
    return next(defect for defect in defects.DEFECTS if defect.id == id)


def calls(listed):
    return [(call, NVJET) if isinstance(call, Gemm) else call for call in listed]


def test_every_defect_with_an_id_of_nvidias_has_a_row():
    assert {d for d in defects.DEFECTS if not d.id.startswith(("seen", "by"))} <= set(
        map(defect_of, ROWS)
    )


@pytest.mark.parametrize(
    "g, struck, spared",
    [
        (
            gemm(epilogue="RELU_BIAS"),
            [(20, 1), (21, 1), (23, 1), (24, 1), (67, 1), (99, 1)],
            [(66, 1), (23, 4)],
        ),
        (gemm(epilogue="RELU_AUX"), [(23, 1), (55, 1), (66, 4)], [(66, 1)]),
        (gemm(extra={"alpha": 0}, host_alpha=False), [(13, 1), (66, 4)], [(66, 1), (12, 1)]),
        (gemm(extra={"alpha": 0}, epilogue="GELU"), [], [(13, 1), (23, 1), (66, 4)]),
    ],
    ids=["relu", "mask", "array alpha", "array beta"],
)
def test_kernels_that_mistreat_nan_are_unfused(g, struck, spared):
    rows = defects.affecting(131100, (9, 0), defects.Response.UNFUSE)
    algorithms = {x: Algorithm(x[0], 0, x[1], *[0] * 6) for x in struck + spared}
    assert [
        x for x, algorithm in algorithms.items() if any(d.strikes(g, algorithm) for d in rows)
    ] == struck


@each_row
def test_versions_and_gpus(row):
    defect = defect_of(row)
    found = {
        (v, gpu) for v in VERSIONS for gpu in GPUS if defect in affecting(v, gpu, row.response)
    }
    assert found == {(version, gpu) for version in versions_of(row) for gpu in row.gpus}


class Symbol:
    """An integer that offers only arithmetic and comparisons."""

    def __init__(self, value):
        self.value = value

    def __bool__(self):
        raise TypeError("a symbol must be compared")


def _lifted(function, result):
    return lambda x, y: result(function(x.value, getattr(y, "value", y)))


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    setattr(Symbol, f"__{_name}__", _lifted(getattr(operator, _name), Symbol))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Symbol, f"__{_name}__", _lifted(getattr(operator, _name), bool))
Symbol.__radd__, Symbol.__rmul__, Symbol.__hash__ = Symbol.__add__, Symbol.__mul__, None


def symbolic(g):
    matrices = {
        r: m._replace(ld=Symbol(m.ld), stride=Symbol(m.stride)) for r, m in g.matrices.items()
    }
    extents = {name: Symbol(getattr(g, name)) for name in ("m", "n", "k", "batch")}
    return g._replace(matrices=matrices, **extents)


@pytest.mark.parametrize("form", [Gemm._replace, symbolic], ids=["integers", "symbols"])
@pytest.mark.parametrize("row", [row for row in ROWS if row.struck], ids=lambda row: row.id)
def test_conditions(row, form, monkeypatch):
    def strikes(listed):
        return {defect_of(row).strikes(form(g), algorithm) for g, algorithm in calls(listed)}

    for name, value in (row.environment or {}).items():
        monkeypatch.delenv(name, raising=False)
        assert strikes(row.struck) == {False}
        monkeypatch.setenv(name, value)
    assert (strikes(row.struck), strikes(row.spared)) == ({True}, {False})


@pytest.mark.parametrize("dtype", [F16, BF16, F32, E4M3])
def test_no_version_or_gpu_is_left_without_ordinary_products(dtype):
    excluding = {defect for v in VERSIONS for gpu in GPUS for defect in affecting(v, gpu)}
    ordinary = gemm(dtype), gemm(dtype, batch=8, extra={"C": 256, "bias": 0})
    assert [d.id for d in excluding for g in ordinary if d.strikes(g, NVJET)] == []


@each_row
def test_cuda_12_is_only_advised_where_it_has_the_fix(row):
    if "nvidia-cublas-cu12" in defect_of(row).cure:
        assert "12.9.2" not in versions_of(row)
    elif "upgrade" in defect_of(row).cure:
        assert "CUDA 13" in defect_of(row).cure
        advised = defect_of(row).cure.split("cuBLAS ")[1].split(",")[0]
        advised += ".0" * (2 - advised.count("."))
        assert max(map(number, versions_of(row))) < number(advised)


def test_a_warning_comes_once_and_names_the_upgrade():
    defects.warn_once.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            defects.warn_once(named("5807900"))
    (warning,) = caught
    assert "5807900" in str(warning.message) and "13.1.1" in str(warning.message)


@pytest.mark.parametrize("ld", [16, 17, 19])
def test_the_decoy_differs_only_in_a_longer_unaligned_lda(ld):
    g = gemm(F32, ld=ld, m=2**27, k=2)
    decoy = named("raft#3097").decoy(g)
    asked = decoy.matrices["A"].ld
    assert asked > ld and asked % 4
    assert decoy == gemm(F32, ld=asked, m=2**27, k=2)


@pytest.fixture
def struck(monkeypatch, fresh_cache):
    """Makes the host refuse what 13.1.0 must on a GPU of capability 12.0, and lists the ids."""
    found, vet = [], HostEngine.vet

    def screened(self, g, *rest):
        for defect in affecting("13.1.0", 12.0):
            if defect.strikes(g, NVJET):
                found.append(defect.id)
                raise bp.UnsupportedError(bp.Refusal.NO_ALGORITHM, str(defect))
        return vet(self, g, *rest)

    monkeypatch.setattr(HostEngine, "vet", screened)
    yield found
    bp.cache_clear()


def test_the_planner_goes_around_device_scalars(struck):
    a, b, c = np.random.default_rng(0).uniform(-1, 1, (3, 5, 27, 27)).astype(np.float32)
    out, alpha, beta = np.full_like(c, np.nan), np.array(0.5, "f4"), np.array(2, "f4")
    bp.matmul(a, b, c=c, alpha=alpha, beta=beta, out=out)
    assert set(struck) == {"CUB-10409"}
    assert_product(out, a / 2, b, plus=2 * c)


def test_the_planner_goes_around_a_shared_input(struck):
    rng = np.random.default_rng(0)
    a, b = (rng.uniform(-1, 1, shape).astype(np.float32) for shape in ((23, 29), (5, 29, 31)))
    out = bp.matmul(a, b, out=np.full((5, 23, 31), np.nan, np.float32))
    assert set(struck) == {"6040940"}
    assert_product(out, a, b)


@pytest.mark.parametrize("k", [11528, 8200, 16392, 23048])
def test_no_candidate_drops_the_end_of_k(gpu, k):
    new = Maker(gpu)
    tail = np.zeros((16, k), np.float16)
    tail[:, -8:] = new.rng.uniform(1, 2, (16, 8))
    a, b = new.of(tail), new.random((256, k), "float16")
    for plan in bp.plan_candidates(a.array, bp.transpose(b.array), count=32):
        out = new.poisoned((16, 256), "float16")
        plan(a.array, bp.transpose(b.array), out=out.array)
        assert_product(out.read(), a.values, b.values.T)
