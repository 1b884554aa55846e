"""Each spelling means what it means on a real array of its library."""

import numpy as np
import pytest

import blasplan as bp
from blasplan.functions.traced import ELEMENTWISE
from blasplan.steps.operations import COMPOSITES, PRIMITIVES

from ..function_problems import as_tuple, assert_close, quarters

torch = pytest.importorskip("torch")
F = torch.nn.functional

_rng = np.random.default_rng(0)
A, B = _rng.normal(size=(2, 9, 6)), _rng.normal(size=(6, 12))
V, INDEX = quarters(_rng, 12), _rng.integers(0, 12, (2, 9, 1))


def in_place(z, v, i):
    y = x = z * 2
    x += v
    x /= 3
    return y, z


def swiglu(z, v, i):
    gate, up = (z + v).chunk(2, -1)
    return F.silu(gate) * up


def unpacked(z, v, i):
    values, indices = z.max(dim=-1)
    return values + z.min(-1, True)[0].squeeze(-1), indices, z.topk(4).indices[..., 1:]


NUMPY = [
    lambda z, v, i: (z**2, z**-3, abs(z) ** 0.5, abs(z) ** v, 2**z, z**0, (i % 3) ** (i % 4)),
    lambda z, v, i: (z // 0.3, z % -0.3, i // -5, -i % 5, 7 / i[..., 0].clip(1), ~i ^ 5 | i & 3),
    lambda z, v, i: (np.square(z), np.reciprocal(z), np.exp2(z), np.log2(abs(z)), np.log10(z * z)),
    lambda z, v, i: (np.expm1(z), np.ceil(z), np.trunc(z), np.rint(z), np.round(z), z.copy()),
    lambda z, v, i: (np.float32(0.5) < z, np.float64(2) * z, np.logical_xor(z > 0, v), z * True),
    lambda z, v, i: (np.isnan(np.log(z)), np.isinf(z / v), np.isfinite(z / v), np.ones_like(z)),
    lambda z, v, i: (z.clip(max=0.5), np.clip(z, a_min=v, a_max=None), np.full_like(z, 2.5) * z),
    lambda z, v, i: (z.max(-1), z.min(axis=-2, keepdims=True), z.max(), z.sum((-1, -2)), z.mean()),
    lambda z, v, i: (z.var(-1), np.std(z, axis=-2, ddof=1), np.add.reduce(z, -1), z.all(-1)),
    lambda z, v, i: (np.linalg.norm(z), np.linalg.norm(z, 1, -1), np.linalg.norm(z, 3, axis=-2)),
    lambda z, v, i: (np.linalg.norm(z, np.inf, -1), np.count_nonzero(z > 0, axis=-1), z.dot(v)),
    lambda z, v, i: (np.swapaxes(z, -1, -2), z.T, np.transpose(z, (1, 0, 2)), z[:, None], z.mT @ i),
    lambda z, v, i: np.multiply(*np.split(z, 2, -1)) * np.split(v, [6])[1],
    lambda z, v, i: z * v.reshape(1, -1) + np.expand_dims(np.squeeze(i), -1) / z.shape[-1],
    lambda z, v, i: (np.take_along_axis(z, i, axis=-1), v.astype(z.dtype) * len(z) * z.ndim),
    in_place,
]  # fmt: skip
TORCH = [
    lambda z, v, i: (z.erf(), torch.rsqrt(z * z), z.pow(2), torch.special.expit(z), z.neg().exp()),
    lambda z, v, i: (F.relu(z), F.gelu(z), F.gelu(z, approximate="tanh"), F.silu(z), F.glu(z)),
    lambda z, v, i: (F.leaky_relu(z, 0.2), F.elu(z), F.mish(z), F.softplus(z, 2), F.logsigmoid(z)),
    lambda z, v, i: (F.hardswish(z), F.hardsigmoid(z), F.hardtanh(z), F.relu6(z * 4)),
    lambda z, v, i: torch.nn.Sequential(torch.nn.GELU(), torch.nn.ReLU(inplace=True))(z),
    lambda z, v, i: (z.clamp(min=0), torch.clamp(z, -1, 1), z.clamp_max(0.5), torch.max(z, v)),
    lambda z, v, i: (z.masked_fill(v > 0, -1), z.where(z.lt(v), v), torch.where(z >= 0, 1.0, z)),
    lambda z, v, i: (z.half().double(), z.long(), z.bool(), z.to(torch.bfloat16), i.type_as(z)),
    lambda z, v, i: (z.sum(-1, True), torch.mean(z, dim=-2), z.amax(dim=(-1, -2)), z.argmin(-1)),
    lambda z, v, i: z.max(-1),
    lambda z, v, i: torch.min(z, dim=-2, keepdim=True),
    lambda z, v, i: z.topk(3),
    lambda z, v, i: torch.topk(z, 2, dim=-2, largest=False).values,
    lambda z, v, i: (z.softmax(-1), F.log_softmax(z, dim=-2), torch.logsumexp(z, -1, keepdim=True)),
    lambda z, v, i: (z * 0 - 1e30).softmax(dim=-1),
    lambda z, v, i: (z.var(-1), torch.std(z, dim=-2, correction=0), z.norm(dim=-1), z.norm(p=1)),
    lambda z, v, i: (F.normalize(z, dim=-1), F.layer_norm(z, (12,), v, v), F.rms_norm(z, (12,))),
    lambda z, v, i: (z.gather(-1, i), torch.take_along_dim(z, i, dim=-1), torch.matmul(z, v)),
    lambda z, v, i: (z.transpose(-1, -2), z.permute(2, 0, 1), z.unsqueeze(1) / z.size(-1)),
    lambda z, v, i: (torch.sub(*z.split(6, -1)), torch.mul(*torch.split(z, [6, 6], dim=-1))),
    swiglu,
    unpacked,
    in_place,
]  # fmt: skip


def check(function, convert):
    a, b, *extras = map(convert, (A, B, V, INDEX))
    with np.errstate(all="ignore"):
        expected = function(a @ b, *extras)
    found = bp.matmul(a, b, epilogue=function, epilogue_args=extras)
    assert isinstance(found, tuple) == isinstance(expected, tuple)
    wanted = [
        x.double() if getattr(x, "dtype", 0) is torch.bfloat16 else x for x in as_tuple(expected)
    ]
    assert_close(as_tuple(found), wanted)
    return found


@pytest.mark.parametrize("function", NUMPY, ids=range(len(NUMPY)))
def test_numpy(function):
    check(function, np.asarray)


@pytest.mark.parametrize("function", TORCH, ids=range(len(TORCH)))
def test_torch(function):
    check(function, torch.tensor)


def test_a_pair_has_the_names_that_torch_gives_it():
    found = check(lambda z, v, i: z.topk(2), torch.tensor)
    assert found.values is found[0] and found.indices.dtype is torch.int64


def test_a_keyword_says_whose_method_is_meant():
    z = A @ B
    with_axis = bp.matmul(torch.tensor(A), torch.tensor(B), epilogue=lambda z: z.max(axis=-1))
    assert_close([with_axis], [z.max(-1)])
    assert_close(bp.matmul(A, B, epilogue=lambda z: z.max(dim=-1)), [z.max(-1), z.argmax(-1)])


def test_cupy(cupy_gpu):
    def function(z, v, xp=cupy_gpu.xp):
        x = xp.where(xp.abs(z) > 1, xp.tanh(z), xp.maximum(z, v) * xp.exp(-z * z))
        return xp.clip(x, -0.5, 0.5), xp.sum(x, axis=-1), xp.argmax(z, -1), xp.max(x, axis=-1)

    a, b, v = map(cupy_gpu.array, (A, B, V))
    found = bp.matmul(a, b, epilogue=function, epilogue_args=(v,))
    assert_close([x.get() for x in found], function(A @ B, V, np))


def test_every_operation_has_its_code():
    assert ELEMENTWISE.keys() <= PRIMITIVES.keys() | COMPOSITES.keys()
