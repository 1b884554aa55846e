"""What each release stored still opens, and means what it meant. `samples.py` made the files."""

import functools
import inspect
import io
import json
import operator
import pickle
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import blasplan as bp

from .. import reference as ref
from .samples import CONTRACTIONS, PLANS, SCHEMES, TUNED

DATA = Path(__file__).parent / "data"
GPUS = {"88c81ad": "h100", "2bd56e8": "h200"}  # on which each release's files were made
SAMPLES = {
    release: plans | {f"tuned_{name}": sample for name, sample in TUNED[release].items()}
    for release, plans in PLANS.items()
}
DEFAULTS = {
    "activation": None,
    "activation_grad": None,
    "fast_accum": False,
    "strategy": None,
    "max_workspace": None,
}


def each_of(samples):
    pairs = [(release, name) for release, names in samples.items() for name in names]
    return pytest.mark.parametrize(("release", "name"), pairs)


def folder_of(release, engine):
    return DATA / release / (GPUS[release] if engine.on_gpu else "host")


@functools.cache
def is_where_it_was_stored(release, engine):
    """Any host is. A GPU is if it has the same model and cuBLASLt."""
    if not engine.on_gpu:
        return True
    from nvmath.bindings import cublasLt

    key = json.loads(next(folder_of(release, engine).glob("tuning/*.json")).read_text())["key"]
    gpu = engine.xp.cuda.runtime.getDeviceProperties(0)
    found = gpu["name"].decode(), gpu["multiProcessorCount"], cublasLt.get_version()
    return found == (key["gpu"], key["multiprocessors"], key["cublaslt"])


def assert_same_choice(plan, release, engine, name):
    """The release gave its algorithms only as text."""
    if is_where_it_was_stored(release, engine):
        then = (folder_of(release, engine) / f"{name}.txt").read_text()
        assert f"\nstrategy: {plan.strategy}\n" in then
        named = re.findall(r"algorithm (\S+), tile (\S+), split-K (\S+)]", then)
        now = [step.algorithm for step in plan.steps if step.algorithm]
        assert [(x["id"], x["tile"], x["split_k"]) for x in now] == [
            tuple(map(int, x)) for x in named
        ]


def assert_computes(function, engine, sample):
    rng = np.random.default_rng(0)

    def operand(values, scheme):
        x = engine.array(values, sample.dtype)
        return bp.quantize(x, scheme) if scheme else x

    def numbers(x):
        return engine.host(bp.dequantize(x) if bp.is_exotic(x) else x)

    inputs = [rng.uniform(-1, 1, shape) for shape in (sample.a, sample.b)]
    if sample.schemes[1] is bp.schemes.Q4_0:  # scales of powers of two, which 16 bits hold exactly
        inputs[1][..., ::32] = 2.0 ** rng.integers(0, 3, inputs[1][..., ::32].shape)
    a, b, out = map(operand, [*inputs, np.full(sample.shape, np.nan)], sample.schemes)
    bias = operand(rng.uniform(-1, 1, sample.b[-2]), None) if sample.has_bias else None
    left, right, indices = numbers(a) * sample.options.get("alpha", 1), numbers(b).mT, {}
    if sample.gathered:
        indices["a_index"] = rng.integers(0, len(left), sample.gathered)
        left = left[indices["a_index"]]
    if sample.groups:
        owners = np.sort(rng.integers(0, sample.groups, len(left)))
        indices["offsets"] = np.bincount(owners, minlength=sample.groups).cumsum()
        left, right = left[:, None], right[owners]  # a batch of single rows
    indices = {name: engine.array(x, "int32") for name, x in indices.items()}
    assert function(a, bp.batched_transpose(b), out=out, bias=bias, **indices) is out

    found = numbers(out)[:, None] if sample.groups else numbers(out)
    if sample.options.get("gated"):
        z = ref.wide(left) @ ref.wide(right) + (0 if bias is None else numbers(bias))
        gate, up = np.split(z, 2, -1)
        expected = gate / (1 + np.exp(-gate)) * up
        error = ref.TERM_ERROR["f32"] * (np.abs(left) @ np.abs(right) + 1).max()
        ref.assert_within(found, expected, error * (1.2 * abs(up) + abs(gate)))
    elif sample.schemes[2]:  # half a step of int8, and the rounding of a float16 scale
        expected = ref.wide(left) @ ref.wide(right)
        peaks = np.abs(expected).reshape(-1, 32).max(-1).repeat(32).reshape(expected.shape)
        ref.assert_within(found, expected, peaks * (1 / 254 + 2.0**-11))
    else:
        ref.assert_product(
            found,
            left,
            right,
            plus=0 if bias is None else numbers(bias),
            activation=sample.options.get("activation"),
            mode="fp8" if engine.on_gpu and sample.schemes[0] else None,
            twice=sample.has_bias,
        )


@pytest.mark.parametrize(("release", "folder"), [*GPUS.items(), *[(x, "host") for x in GPUS]])
def test_every_stored_file_is_covered(release, folder):
    names = {path.stem for path in (DATA / release / folder).glob("*.pickle")}
    assert names - {"operands", *CONTRACTIONS} == set(SAMPLES[release])
    assert len(list((DATA / release / folder).glob("tuning/*.json"))) == len(TUNED[release])


@each_of(SAMPLES)
def test_a_plan_opens_and_computes(engine, release, name):
    sample = SAMPLES[release][name]
    pickled = (folder_of(release, engine) / f"{name}.pickle").read_bytes()
    if not is_where_it_was_stored(release, engine) and not sample.call(bp.supported, engine.device):
        with pytest.raises(bp.UnsupportedError):  # it pins a strategy that this GPU lacks
            pickle.loads(pickled)
        return
    plan = pickle.loads(pickled)
    types = {"out_dtype": sample.dtype, "compute": "f64" if sample.dtype == "float64" else "f32"}
    for opened in (plan, pickle.loads(pickle.dumps(plan))):
        assert type(opened) is bp.Plan
        assert (DEFAULTS | types | sample.options).items() <= opened.options.items()
        assert (opened.trans_a, opened.trans_b) == ("N", "T")
        assert ("bias" in opened.arrays, "out" in opened.arrays) == (sample.has_bias, True)
        assert_same_choice(opened, release, engine, name)
        assert_computes(opened, engine, sample)


@pytest.mark.parametrize("name", CONTRACTIONS)
def test_an_einsum_plan_opens_and_computes(engine, name):
    subscripts, shapes, dtype, options = CONTRACTIONS[name]
    plan = pickle.loads((folder_of("2bd56e8", engine) / f"{name}.pickle").read_bytes())
    assert (plan.subscripts, plan.operands) == (subscripts, tuple((x, dtype) for x in shapes))
    assert f"stages: {'; '.join(plan.stages)}\n" in (
        (folder_of("2bd56e8", engine) / f"{name}.txt").read_text()
    )
    rng = np.random.default_rng(0)
    operands = [ref.random(rng, shape, dtype) for shape in shapes]
    found = engine.host(plan(*map(engine.array, operands)))
    assert found.dtype == options.get("out_dtype", dtype)
    wide = [ref.wide(x) for x in operands]
    bound = 4 * ref.rounding(dtype, np.einsum(subscripts, *map(abs, wide)))
    ref.assert_within(found, np.einsum(subscripts, *wide), bound)


class _WithoutPlanning(pickle.Unpickler):
    """Builds every part of a plan, and stops short of the call that needs its device."""

    def find_class(self, module, name):
        found = super().find_class(module, name)
        return inspect.signature(found).bind if name == "_rebuild" else found


@each_of(SAMPLES)
def test_the_parts_of_a_gpus_plan_open_anywhere(release, name, monkeypatch):
    monkeypatch.setattr(bp.pickles, "restored", inspect.signature(bp.pickles.restored).bind)
    pickled = (DATA / release / GPUS[release] / f"{name}.pickle").read_bytes()
    *_, has_out, scalars = _WithoutPlanning(io.BytesIO(pickled)).load().args
    assert has_out
    assert scalars.get("alpha") == SAMPLES[release][name].options.get("alpha")


@each_of(TUNED)
def test_a_tuning_result_is_still_used(engine, release, name, tuning_folder):
    sample = TUNED[release][name]
    shutil.copytree(folder_of(release, engine) / "tuning", tuning_folder)
    with warnings.catch_warnings(record=True, action="always") as caught:
        plan = sample.call(bp.plan_matmul, engine.device)
    assert [str(w.message) for w in caught if "tuning" in str(w.message)] == []
    assert_same_choice(plan, release, engine, f"tuned_{name}")
    assert_computes(functools.partial(bp.matmul, **sample.options), engine, sample)
    assert_computes(plan, engine, sample)


@each_of(TUNED)
def test_a_tuning_result_is_found_by_its_released_name(release, name, tuning_folder):
    """Only a file that is looked at can be found damaged, whatever the default happens to be."""
    tuning_folder.mkdir()
    for path in DATA.glob(f"{release}/host/tuning/*.json"):
        (tuning_folder / path.name).write_text("{")
    with pytest.warns(UserWarning, match="tuning result"):
        TUNED[release][name].call(bp.plan_matmul, "cpu")


@pytest.fixture(scope="module", params=SAMPLES)
def operands(request):
    return pickle.loads((DATA / request.param / "host" / "operands.pickle").read_bytes())


def test_schemes_come_back_whole(operands):
    assert len(operands["schemes"]) == 14
    for name, scheme in operands["schemes"].items():
        now = SCHEMES[name]
        assert (scheme, hash(scheme), str(scheme)) == (now, hash(now), str(now))


def test_quantized_arrays_come_back_whole(operands):
    x = ref.random(np.random.default_rng(1), (128, 5), "float32")
    assert operands["quantized"].keys() == operands["schemes"].keys()
    for name, (q, numbers) in operands["quantized"].items():
        assert type(q) is bp.Quantized
        assert (q.shape, q.ndim, q.dtype, q.scheme) == ((2, 3, 128), 3, "float32", SCHEMES[name])
        assert np.array_equal(bp.dequantize(q), numbers)
        assert np.array_equal(bp.dequantize(pickle.loads(pickle.dumps(q))), numbers)
        ref.assert_product(bp.matmul(q, x), numbers, x)


def test_specs_come_back_whole(operands):
    plain, packed = operands["specs"]
    fields = operator.attrgetter("shape", "dtype", "strides", "device", "align", "scheme")
    assert fields(plain) == ((4, 8), "bfloat16", (1, 4), "cuda:1", 2, None)
    assert fields(packed) == ((3, 64), "float32", (32, 1), None, 256, bp.schemes.NVFP4)
    assert bp.supported(packed, bp.Spec((64, 2), "float32", device="cpu"))


def test_a_wrapper_comes_back_whole(operands):
    wrapper, x = operands["wrapper"], np.random.default_rng(0).normal(size=(2, 3, 128))
    assert (bp.unwrap_op(wrapper)[0], wrapper.shape) == ("C", (2, 128, 3))
    assert np.array_equal(wrapper.parent, x.astype(np.float32))
    ref.assert_product(bp.matmul(wrapper.parent, wrapper), wrapper.parent, wrapper.parent.mT)


def test_packed_storage_comes_back_whole(operands):
    packed, (_, numbers) = operands["packed"], operands["quantized"]["Q4_0"]
    assert type(packed) is bp.Packed and packed.global_scale is None
    q = bp.Quantized(packed.values, packed.scales, packed.scheme, dtype=packed.dtype)
    assert np.array_equal(bp.dequantize(q), numbers)


def test_a_refusal_comes_back_whole(operands):
    error = operands["refusal"]
    assert type(error) is bp.UnsupportedError
    assert (error.reason, str(error)) == (bp.Refusal.SCHEME, "a message")
