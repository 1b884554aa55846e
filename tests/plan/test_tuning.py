"""Tuning, and the files in which its results are kept. No test depends on a measured time."""

import functools
import json
import operator
import os
import random
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import blasplan as bp
from blasplan.plan.tuning import store, trial
from blasplan.plan.tuning.workload import Workload

from ..layouts import Maker
from ..problems import RandomProblem, run
from ..reference import assert_product

pytestmark = [
    pytest.mark.usefixtures("tuning_folder"),
    pytest.mark.filterwarnings("error:.*(tuning result|disagrees with the default)"),
]

BRIEF = 1e-9  # seconds: the default and one rival, for the fewest rounds


class Product:
    def __init__(self, lib, k=512):
        self.lib, new = lib, Maker(lib)
        self.a, self.b = new.random((3, 8, k)), new.random((3, k, 16))

    def __call__(self, function, **arguments):
        return function(self.a.array, self.b.array, activation="silu", **arguments)

    def in_use(self):
        """What `matmul` does now. Its result must be right."""
        found = self.lib.host(self(bp.matmul))
        assert_product(found, self.a.values, self.b.values, activation="silu")
        return self(bp.plan_matmul).explain()


def forget_all_but_the_files():
    store._winners.clear()
    bp.cache_clear()


@pytest.fixture
def tuned(engine, monkeypatch):
    """A product whose rival has won, and the explanations of the default and of that winner."""
    monkeypatch.setattr(trial, "pick", lambda times: 1)
    product = Product(engine)
    default, winner = product.in_use(), product(bp.tune, budget=BRIEF).explain()
    assert winner != default
    return product, default, winner


@pytest.fixture
def record(tuned, tuning_folder):
    """The file that holds the winner, which nothing else remembers."""
    forget_all_but_the_files()
    (path,) = tuning_folder.iterdir()
    return path


def test_tune_writes_no_array_and_its_winner_is_right(lib):
    for seed in range(8 if lib.on_gpu else 40):
        problem = RandomProblem(random.Random(seed), lib)
        problem.arguments.pop("max_workspace", None)
        plan = bp.tune(problem.a, problem.b, budget=0.02, **problem.arguments)
        for placed in (problem.inputs | problem.outputs).values():
            placed.assert_untouched()
        run(problem, plan)


def test_tuning_from_specs_serves_real_arrays(engine, monkeypatch):
    monkeypatch.setattr(trial, "pick", lambda times: 1)
    product = Product(engine)
    a, b = (bp.Spec(x.values.shape, "f4", device=engine.device) for x in (product.a, product.b))
    assert bp.tune(a, b, activation="silu", budget=BRIEF).explain() == product.in_use()


def test_a_winner_outlives_the_cache_and_its_file(tuned, tuning_folder):
    product, _, winner = tuned
    assert product.in_use() == winner
    shutil.rmtree(tuning_folder)
    bp.cache_clear()
    assert product.in_use() == winner


def test_a_winner_outlives_the_process(engine, tuned):
    script = (
        "import sys, blasplan as bp;"
        "a, b = (bp.Spec(s, 'float32', device=sys.argv[1]) for s in [(3, 8, 512), (3, 512, 16)]);"
        "print(bp.plan_matmul(a, b, activation='silu').explain())"
    )
    found = subprocess.check_output([sys.executable, "-c", script, engine.device], text=True)
    assert found.strip() == tuned[2]


def test_a_winner_is_for_one_problem_only(engine, tuned):
    product, default, _ = tuned
    assert product(bp.plan_matmul, max_workspace=1 << 30).explain() == default


def test_the_record(engine, tuned, record):
    found = json.loads(record.read_text())
    key = found.pop("key")
    assert list(found) == [
        *("format", "blasplan", "shares_operands", "strategy", "variant", "route", "algorithms"),
        *("workspaces", "microseconds", "default_microseconds"),
    ]
    assert found["format"] == 1
    plan = tuned[0](bp.plan_matmul)
    assert (found["strategy"], found["route"]) == (plan.strategy, list(map(list, plan.route)))
    assert all(isinstance(each, dict) == engine.on_gpu for each in found["algorithms"])
    assert (key["gpu"] != "host") == (key["cublaslt"] > 0) == engine.on_gpu
    assert (key["arrays"]["a"]["shape"], key["activation"]) == ([3, 8, 512], "silu")


def test_a_format_1_record_still_loads(tuning_folder):
    shutil.copytree(Path(__file__).parents[1] / "data" / "tuning", tuning_folder)
    a, b = np.ones((3, 8, 512), np.float32), np.ones((3, 16, 512), np.float32)
    plan = bp.plan_matmul(a, bp.batched_transpose(b), activation="silu")
    assert plan.strategy == "split_k"
    assert ("split_k", "4 parts") in plan.route


def edited(**fields):
    return lambda text: json.dumps(json.loads(text) | fields).encode()


ALGORITHM = dict.fromkeys(store.Algorithm._fields, 9999)
DAMAGE = {
    "empty": (lambda text: b"", "not valid JSON"),
    "cut short": (lambda text: text[:200].encode(), "not valid JSON"),
    "binary": (lambda text: bytes(range(128, 256)), "not valid JSON"),
    "deeply nested": (lambda text: b"[" * 500_000, "not valid JSON"),
    "oversized": (lambda text: text.encode().ljust(2**20 + 1), "more than 1048576 bytes"),
    "a list": (lambda text: b"[1]", "not a tuning record"),
    "no fields": (lambda text: b'{"format": 1}', "lacks the field"),
    "a later format": (edited(format=2), "format 2, and this blasplan reads 1"),
    "another GPU": (lambda text: text.replace('"gpu": "', '"gpu": "old ').encode(), "another"),
    "an unknown strategy": (edited(strategy="magic"), "the strategy 'magic'"),
    "a strategy that refuses": (edited(strategy="direct"), "'direct' cannot do this"),
    "an unknown variant": (edited(variant="sideways"), "cannot do this"),
    "an unvetted algorithm": (edited(algorithms=[ALGORITHM]), "no longer offers"),
    "a malformed algorithm": (edited(algorithms=[{"id": 1}]), "algorithms are malformed"),
    "a malformed route": (edited(route=[["direct"]]), "route or its workspaces are malformed"),
    "a route that ends early": (edited(strategy=None, route=[["pad", "copy"]]), "does not suit"),
    "algorithms that are no list": (edited(algorithms=7), "algorithms are malformed"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_record_is_a_warning_and_a_miss(tuned, record, damage):
    (product, default, winner), (spoil, cause) = tuned, DAMAGE[damage]
    record.write_bytes(spoil(record.read_text()))
    with pytest.warns(UserWarning, match=f"{record.name}.*{cause}") as caught:
        assert product.in_use() == default
    assert [warning.filename for warning in caught] == [__file__]
    product(bp.tune, budget=BRIEF)  # which is the advice, and mends it
    forget_all_but_the_files()
    assert product.in_use() == winner


@pytest.mark.parametrize(
    "changes",
    [
        {"strategy": None, "variant": None, "algorithms": [ALGORITHM] * 3, "route": []},
        {"variant": "sideways"},
        {"strategy": None, "route": [["pad", "copy"]]},
    ],
    ids=["the default won", "a variant is gone", "a route is gone"],
)
def test_what_an_earlier_release_timed_gives_way_silently(tuned, record, changes):
    product, default, _ = tuned
    earlier = json.loads(record.read_text()) | changes
    del earlier["blasplan"]
    record.write_text(json.dumps(earlier))
    with warnings.catch_warnings(action="error"):
        assert product.in_use() == default


def paths_in(x, path=()):
    members = x.items() if isinstance(x, dict) else enumerate(x) if isinstance(x, list) else ()
    return [path] + [found for key, y in members for found in paths_in(y, (*path, key))]


@pytest.mark.parametrize("value", [10**30, 2**63, -1, 1e400, "x", None, [[]], {}], ids=repr)
def test_no_value_in_a_record_stops_a_product(tuned, record, value):
    (product, default, winner), text = tuned, record.read_text()
    for *parents, last in paths_in(json.loads(text))[1:]:
        functools.reduce(operator.getitem, parents, damaged := json.loads(text))[last] = value
        record.unlink()  # so that the folder's date changes
        record.write_text(json.dumps(damaged))
        forget_all_but_the_files()
        store._shapes_in.cache_clear()
        with warnings.catch_warnings(action="ignore"):
            assert product.in_use() in (default, winner)
            assert bp.matmul(np.ones((77, 8)), np.ones((8, 8)))[-1, -1] == 8


def test_a_pipe_among_the_records_is_not_waited_for(tuning_folder):
    tuning_folder.mkdir()
    os.mkfifo(tuning_folder / "pipe.json")
    assert bp.matmul(np.ones((77, 8)), np.ones((8, 8)))[-1, -1] == 8


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_record_that_an_editor_saved_again_loads(tuned, record, encoding):
    text = json.dumps(json.loads(record.read_text()), indent="\t", sort_keys=True) + "\n"
    record.write_text(text, encoding, newline="\r\n")
    assert tuned[0].in_use() == tuned[2]


def test_an_unwritable_folder_fails_no_product(tuned, tmp_path, monkeypatch):
    product, default, winner = tuned
    (tmp_path / "file").touch()
    monkeypatch.setenv("BLASPLAN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    forget_all_but_the_files()
    assert product.in_use() == default
    with pytest.warns(UserWarning, match="this process only.*BLASPLAN_CACHE_DIR"):
        product(bp.tune, budget=BRIEF)
    assert product.in_use() == winner


def test_a_candidate_that_disagrees_cannot_win(engine, monkeypatch):
    sample, seen = Workload.sample, []

    def faulty(workload, compiled):
        found = sample(workload, compiled)
        found["out"][-1] += len(seen)
        seen.append(compiled)
        return found

    monkeypatch.setattr(Workload, "sample", faulty)
    monkeypatch.setattr(trial, "pick", lambda times: len(times) - 1)
    product = Product(engine)
    default = product.in_use()
    with pytest.warns(UserWarning, match="disagrees with the default"):
        assert product(bp.tune, budget=BRIEF).explain() == default


TUNER = """
import os, pathlib, signal, sys
import blasplan as bp
from blasplan.plan.tuning import trial

def die_halfway(path, content):
    with open(path, "wb") as file:
        file.write(content[: len(content) // 2])
    os.kill(os.getpid(), signal.SIGKILL)

trial.pick = lambda times: 1
for word in sys.argv[1:]:
    if word == "die":
        pathlib.Path.write_bytes = die_halfway
    else:
        x = bp.Spec((2, int(word), int(word)), "float32", device="cpu")
        bp.tune(x, x, activation="silu", budget=1e-9)
"""


def start_tuner(*sizes):
    return subprocess.Popen([sys.executable, "-c", TUNER, *map(str, sizes)])


def has_a_winner(n):
    x = np.ones((2, n, n), np.float32)
    (default,) = bp.plan_candidates(x, x, activation="silu", count=1)
    return bp.plan_matmul(x, x, activation="silu").explain() != default.explain()


def test_concurrent_processes_lose_nothing(tuning_folder):
    tuners = [start_tuner(*[n for own in range(i, 26, 3) for n in (own, 32)]) for i in (2, 3, 4)]
    assert [tuner.wait() for tuner in tuners] == [0, 0, 0]
    assert [n for n in range(2, 34) if has_a_winner(n)] == [*range(2, 26), 32]
    assert len(list(tuning_folder.iterdir())) == 25


def test_a_process_killed_while_saving_loses_nothing_saved_before():
    assert start_tuner(4, 5, "die", 5).wait() == -signal.SIGKILL
    assert has_a_winner(4)
    assert has_a_winner(5)


STEADY, NOISY = np.array([100, 100.1, 99.9, 100, 100]), np.array([100, 120, 80, 110, 90])


@pytest.mark.parametrize(
    ("times", "winner"),
    [
        ([STEADY], 0),
        ([STEADY, 1.2 * STEADY], 0),
        ([STEADY, 0.99 * STEADY], 0),
        ([STEADY, 0.95 * STEADY, 0.9 * STEADY], 2),
        ([STEADY, 0.9 * NOISY], 0),
        ([NOISY, 0.9 * STEADY], 0),
        ([NOISY, 0.3 * NOISY], 1),
        ([STEADY, [1, 101, 101, 101, 101]], 0),
    ],
)
def test_the_default_stays_unless_the_gain_beats_the_noise(times, winner):
    assert trial.pick([list(map(float, each)) for each in times]) == winner
