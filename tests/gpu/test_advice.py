"""Advice about values on a GPU, and about a GPU after a fork."""

import numpy as np
import pytest
import torch

from obsbuf import ArrayDict, DTypeError, Field, ReplayBuffer, RolloutBuffer
from tests.support import in_fork

COUNT = Field((), "int64")


def test_no_scale_is_guessed_for_values_that_were_not_looked_at(gpu):
    with pytest.raises(DTypeError, match=r"If their scale is 0\.\.255, .*; if it is 0\.\.1, "):
        Field("2", "uint8", device=gpu.name).conform(torch.full((2,), 200.0, device=gpu.name))


def test_a_late_fault_offers_a_dtype_only_for_a_declared_field(gpu):
    huge = torch.full((1,), 1e300, dtype=torch.float64, device=gpu.name)
    with (
        pytest.raises(DTypeError, match=r"^value: .* Clip or rescale the values\.$"),
        RolloutBuffer(1, obs=COUNT, action=COUNT, storage=gpu.name) as rollout,
    ):
        rollout.add([0], [0], [0.0], [False], [False], value=huge, log_prob=[0.0])
    with (
        pytest.raises(DTypeError, match=r'^action: .* dtype such as "float64"'),
        ReplayBuffer(1, obs=COUNT, action=Field((), "float32"), storage=gpu.name) as buffer,
    ):
        buffer.add([0], huge, [0.0], [0], [False], [False])


def test_a_forked_child_leaves_its_parents_pinned_memory_alone(gpu):
    block = ArrayDict.zeros(Field("4", "uint8"))
    block[...] = np.arange(4)

    def child():
        with pytest.raises(RuntimeError, match="forked child cannot use"):
            block.to(gpu.name)

    sent = block.to(gpu.name)
    assert in_fork(child) == 0
    assert sent.cpu().tolist() == [0, 1, 2, 3]
