"""`accelerate` under DDP and FSDP."""

import pytest

from ..processes import python


def test_two_processes_train_as_one_stock_model_does(tmp_path):
    pytest.importorskip("transformers", reason="transformers is not installed")
    alone = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}  # so that it can fork
    lines = python("-m", "tests.ext.two_ranks", tmp_path / "store", **alone).splitlines()
    assert lines[-5:] == ["DDP", "fully_shard", "fully_shard first", "FSDP", "FSDP first"]


def test_quantized_weights_are_replicated_and_sharded(tmp_path):
    pytest.importorskip("transformers", reason="transformers is not installed")
    alone = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    lines = python("-m", "tests.ext.two_quantized_ranks", tmp_path, **alone).splitlines()
    assert lines[-1] == "shards_that_cannot_stay_packed"
