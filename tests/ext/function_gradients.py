"""Random calls with an epilogue function, and their gradients by torch's autograd in float64.

The functions are spelled with torch's methods, which a traced value of any library has. All numbers
are small multiples of 1/4, and only exact values are compared or ranked. So there are many ties.
"""

import random

import numpy as np

import blasplan as bp
from blasplan.frontend.backward import pieces

from .. import reference as ref
from ..backends import np_dtype
from ..function_problems import as_tuple, quarters
from ..torch_helpers import FUNCTIONS, torch

EXACT = [
    lambda x, y: x - 2 * y,
    lambda x, y: x * y.sign() + abs(y),
    lambda x, y: x.maximum(y) - x.minimum(-y),
    lambda x, y: x.clamp(-0.5, 1) + y.clamp(min=0),
    lambda x, y: x.where(x > y, y * 0.5) + x.floor(),
    lambda x, y: x.relu() * y.detach() + y % 0.75,
    lambda x, y: x.masked_fill(y < 0, 0.25) + y,
]
SMOOTH = [
    lambda x, y: x * y.tanh(),
    lambda x, y: (-x * x).exp() + y.sigmoid(),
    lambda x, y: (x * x).log1p() - (1 + y**2).log(),
    lambda x, y: (x * x + 1).sqrt() * (y * y + 2).rsqrt(),
    lambda x, y: x.sin() + (y * 0.5).cos(),
    lambda x, y: x.erf() / (1 + y * y),
    lambda x, y: (1.5 + x.tanh()) ** y.sin(),
    lambda x, y: x / (1 + (-x).exp()) + y.tanh().expm1(),
]
# Each takes a value, an axis and keepdim, and says whether its result is exact if that value is.
REDUCTIONS = [
    (lambda x, axis, keeps: x.sum(axis, keeps) / 8, False),
    (lambda x, axis, keeps: x.mean(axis, keeps), False),
    (lambda x, axis, keeps: x.logsumexp(axis, keeps), False),
    (lambda x, axis, keeps: x.norm(2, axis, keeps), False),
    (lambda x, axis, keeps: x.amax(axis, keeps), True),
    (lambda x, axis, keeps: x.min(dim=axis, keepdim=keeps).values, True),
]
_FORMS = "plain", "plain", "batch", "batch", "vector", "M", "N", "K", "gathered"


def fused(function, **options):
    return lambda a, b, *extras: bp.matmul(a, b, epilogue=function, epilogue_args=extras, **options)


def plainly(function):
    return lambda a, b, *extras: function(a @ b, *extras)


def cut_small(patch, size=256):
    """Then even a test's z has its gradient made in pieces."""
    for name, value in ("PIECE_BYTES", size), ("LEAST_PIECE_BYTES", size), ("_LEAST_SIDE", 4):
        patch.setattr(pieces, name, value)


def formula(a, b, *, c=None, bias=None, alpha=1, beta=1, offsets=None, a_index=None, **options):
    """What `matmul` gives without a function."""
    a, is_owned = a if a_index is None else a[a_index], torch.tensor(True)
    if offsets is None:
        z = a @ b
    else:
        length = a.shape[0] if b.ndim == 3 else b.shape[1] if a.ndim == 3 else b.shape[0]
        group = (torch.arange(length) >= offsets[:, None]).sum(0)
        member = (group == torch.arange(len(offsets))[:, None]).to(a.dtype)
        spec = {(2, 3): "gt,tk,gkn->tn", (3, 2): "gt,gmk,kt->mt", (2, 2): "gt,mt,tn->gmn"}
        z = torch.einsum(spec[a.ndim, b.ndim], member, a, b)
        if z.ndim == 2:
            member = member[:, :, None] if b.ndim == 3 else member[:, None]
            is_owned = member.any(0)
            bias = bias if bias is None or bias.ndim < 3 else (member * bias).sum(0)
    z = (alpha * z + (0 if c is None else beta * c) + (0 if bias is None else bias)) * is_owned
    function = FUNCTIONS.get(options.get("activation"), lambda x: x)
    if options.get("gated"):
        gate, up = z.chunk(2, -1)
        return function(gate) * up
    return function(z)


def largest(x, k, axis):
    """torch's own `topk` takes any of equal values."""
    if torch.is_tensor(x):
        return x.sort(dim=axis, descending=True, stable=True).values.narrow(axis, 0, k)
    return x.topk(k, axis).values


class RandomGradientProblem:
    """`arrays` are NumPy's, by name; `epilogue_args` go by their positions."""

    def __init__(self, seed, dtypes=("float32", "float64", "bfloat16")):
        self.draw, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.dtype, self.arrays, self.options = self.draw.choice(dtypes), {}, {}
        self._product()
        self._function(tuple(self._reference(self._wide(), lambda z: z).shape))
        floats = [name for name, x in self.arrays.items() if x.dtype.kind not in "iu"]
        self.wanted = [name for name in floats if self.draw.random() < 0.8] or floats

    def _product(self):
        draw, rng = self.draw, self.rng
        m, n, k = draw.choice([1, 3, 9, 20]), 4 * draw.choice([1, 2, 5]), draw.choice([1, 5, 8])
        form, shapes = draw.choice(_FORMS), {"a": (m, k), "b": (k, n)}
        if form == "batch":
            shapes = {"a": (draw.choice([1, 3]), m, k), "b": (*draw.choice([(), (2, 1)]), k, n)}
        elif form == "vector":
            shapes["a"] = (k,)
        elif form == "gathered":
            shapes["a"], self.arrays["a_index"] = (5, k), rng.integers(0, 5, m)
        elif form != "plain":
            name, total = {"M": ("b", m), "N": ("a", n), "K": (None, k)}[form]
            shapes |= {name: (3, *shapes[name])} if name else {}
            self.arrays["offsets"] = np.sort(rng.integers(0, total + 1, 3))
        whole = (n,) if form == "vector" else (m, n)
        for name, choices in {
            "bias": [(n,), {"M": (3, 1, n), "N": (3, m, 1)}.get(form, whole)],
            "c": [whole, (n,)],
            "alpha": [(), (*whole[:-1], 1), (n,)],
            "beta": [()] * ("c" in shapes),
        }.items():
            if draw.random() < 0.25 and (name != "beta" or "c" in shapes):
                shapes[name] = draw.choice(choices or [()])
        self.arrays |= {name: quarters(rng, shape, self.dtype) for name, shape in shapes.items()}
        self.is_flipped = draw.random() < 0.4
        self.options = draw.choice([{}] * 5 + [{"activation": x} for x in ("relu", "gelu")])
        if self.options and draw.random() < 0.4:
            self.options = self.options | {"gated": True}
        if "alpha" not in shapes and draw.random() < 0.2:
            self.options = self.options | {"alpha": 0.5}

    def _extra(self, values):
        self.arrays[i := sum([isinstance(name, int) for name in self.arrays])] = values
        return i

    def _term(self, shape):
        """Gives a function of the arguments, whose value broadcasts to `shape`."""
        draw = self.draw
        kind = draw.choice(["columns", "rows", "whole", "number", "strided", "transposed"])
        own = {"columns": shape[-1:], "whole": shape, "number": (), "strided": (2 * shape[-1],)}
        if len(shape) > 1:
            own |= {"rows": shape[-2:-1], "transposed": shape[:-3:-1]}
        kind, dtype = kind if kind in own else "columns", draw.choice([self.dtype, "float32"])
        i = self._extra(quarters(self.rng, own[kind], "float64" if "64" in self.dtype else dtype))
        return {
            "rows": lambda extras: extras[i][:, None],
            "transposed": lambda extras: extras[i].mT,
            "strided": lambda extras: extras[i][1::2] - (2 * extras[i])[: shape[-1]],
        }.get(kind, lambda extras: extras[i])

    def _function(self, shape):
        draw, is_gated = self.draw, "gated" in self.options
        is_exact = self.options.get("activation") != "gelu"
        self.split = None if is_gated else draw.choice([None, None, None, "halves", "alternate"])
        self.is_centred = draw.random() < 0.2
        self.shift = self._term(shape) if draw.random() < 0.3 else lambda extras: 0
        shape = (*shape[:-1], shape[-1] // 2) if self.split else shape
        self.axes = [-1, -1, -2] if len(shape) > 1 else [-1]
        self.steps, self.ends, exact = [], [], [is_exact and not self.is_centred] * 2
        for _ in range(draw.randrange(4)):
            i, j = draw.randrange(len(exact)), draw.randrange(len(exact))
            other, is_exact = (lambda values, extras, j=j: values[j]), exact[j]
            if draw.random() < 0.4:
                term = self._term(shape)
                other, is_exact = (lambda values, extras, term=term: term(extras)), True
            elif draw.random() < 0.5:
                reduce, is_exact = draw.choice(REDUCTIONS[: 6 if exact[j] else 4])
                axis = draw.choice(self.axes)

                def other(values, extras, j=j, reduce=reduce, axis=axis):
                    return reduce(values[j], axis, True)

            is_exact &= exact[i] and draw.random() < 0.6
            self.steps.append((draw.choice(EXACT if is_exact else SMOOTH), i, other))
            exact.append(is_exact)
        for count in range(draw.choice([1, 1, 2])):
            i = draw.randrange(len(exact)) if count else len(exact) - 1
            self.ends.append((self._end(shape, exact[i]), i))

    def _end(self, shape, is_exact):
        draw, axis, keeps = self.draw, self.draw.choice(self.axes), self.draw.random() < 0.3
        kinds = ["whole", "reduced", "reduced", "take", "matmul", "matmul", "mean", "softmax"]
        kind = draw.choice(kinds + ["topk", "topk", "largest"] * is_exact)
        if kind == "reduced":
            reduce = draw.choice(REDUCTIONS[: 6 if is_exact else 4])[0]
            return lambda x, extras: reduce(x, axis, keeps)
        if kind == "take":
            own = (*shape[:axis], 1, *shape[len(shape) + axis + 1 :])
            i = self._extra(self.rng.integers(0, shape[axis], own))
            return lambda x, extras: x.logsumexp(axis, True) - x.gather(axis, extras[i])
        if kind == "matmul":
            width = draw.choice([(), (1,), (3,), (20,)])
            own = (shape[axis], *width) if axis == -1 else (*width, shape[axis])
            i = self._extra(quarters(self.rng, own, self.dtype))
            if axis == -1:
                return lambda x, extras: (x @ extras[i].tanh()).sin()
            return lambda x, extras: extras[i] @ x
        k = min(shape[axis], draw.choice([1, 3]))
        return {
            "whole": lambda x, extras: x,
            "mean": lambda x, extras: x.mean(),
            "softmax": lambda x, extras: (x.softmax(axis) * x).sum(axis),
            "topk": lambda x, extras: largest(x, k, axis),
            "largest": lambda x, extras: x.amax(tuple({*self.axes})),
        }[kind]

    def function(self, z, *extras):
        z = z + self.shift(extras)
        z = z - z.mean(-1, True) if self.is_centred else z
        values = {
            None: lambda: [z, z * 0.5],
            "halves": lambda: list(z.chunk(2, -1)),
            "alternate": lambda: [z[..., 1::2], z[..., ::2]],
        }[self.split]()
        for operation, i, other in self.steps:
            values.append(operation(values[i], other(values, extras)))
        return tuple([end(values[i], extras) for end, i in self.ends])

    def _parted(self, arrays):
        named = {name: x for name, x in arrays.items() if isinstance(name, str)}
        return named | self.options, [arrays[i] for i in range(len(arrays) - len(named))]

    def _wide(self):
        return {
            name: torch.tensor(x if x.dtype.kind in "iu" else ref.wide(x))
            for name, x in self.arrays.items()
        }

    def _reference(self, arrays, function):
        named, extras = self._parted(arrays)
        return function(formula(named.pop("a"), named.pop("b"), **named), *extras)

    def call(self, arrays):
        """On any library's arrays."""
        named, extras = self._parted(arrays)
        a, b = named.pop("a"), named.pop("b")
        b = bp.batched_transpose(b.mT) if self.is_flipped else b
        return bp.matmul(a, b, **named, epilogue=self.function, epilogue_args=extras)

    def cotangents(self, results):
        """As NumPy's arrays, in the types of the results."""
        rng = np.random.default_rng(0)
        return [quarters(rng, tuple(x.shape), str(x.dtype).removeprefix("torch.")) for x in results]

    def verify(self, results, gradients):
        """Both as NumPy's arrays, and those in the order of `wanted`."""
        arrays = self._wide()
        inputs = [arrays[name].requires_grad_() for name in self.wanted]
        expected = as_tuple(self._reference(arrays, self.function))
        pairs = zip(expected, self.cotangents(expected), strict=True)
        total = sum([(x * torch.tensor(y)).sum() for x, y in pairs] + [0 * x.sum() for x in inputs])
        expected = *expected, *torch.autograd.grad(total, inputs)
        # z's gradient is rounded to its type, as in torch, before sums of up to this many terms.
        names = *["out"] * len(results), *self.wanted
        share = {"float64": 1e-12, "float32": 2e-5, "bfloat16": 2e-2}[self.dtype]
        for name, found, wanted in zip(names, (*results, *gradients), expected, strict=True):
            wanted = wanted.detach().numpy()
            assert found.shape == wanted.shape, name
            assert name == "out" or found.dtype == np_dtype(self.arrays[name].dtype.name), name
            ref.assert_within(found, wanted, share * (1 + np.abs(wanted).max(initial=0)), name)
