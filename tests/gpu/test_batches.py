"""Batches that move to a GPU, and whose rows are picked there."""

import numpy as np
import pytest
import torch

from obsbuf import Batch
from obsbuf._contract.nests import leaves_of
from tests.test_batches import ROWS, assert_holds, both_classes, example, parts_of, wrappers


@pytest.mark.every_schedule
@both_classes
@wrappers
def test_a_batch_goes_to_the_gpu_and_back(cls, wrap, gpu):
    moved = example(cls, wrap).to(gpu.name)
    assert {leaf.device for leaf in leaves_of(parts_of(moved)).values()} == {gpu.device}
    assert moved.to(gpu.device).first is moved.first
    assert_holds(back := moved.to("cpu"), example(cls))
    assert back.first.device.type == "cpu"


@pytest.mark.parametrize("rows", ROWS, ids=str)
def test_rows_from_the_host_are_picked_without_waiting(rows, gpu):
    batch = example(Batch).to(gpu.name)
    with gpu.without_syncs():
        picked = batch[rows]
    assert picked.first.device == gpu.device
    assert_holds(picked, example(Batch), rows)


def test_rows_on_the_gpu_are_checked_on_the_host(gpu):
    batch = example(Batch).to(gpu.name)
    assert_holds(batch[batch.first], example(Batch), np.array([1]))
    with pytest.raises(IndexError):
        batch[torch.tensor([4]).to(gpu.name)]
