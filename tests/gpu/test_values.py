"""Exact floats, `finite=True` and `Padded`, for values that stay on a GPU."""

import functools

import numpy as np
import pytest
import torch

from obsbuf import ContractError, DTypeError, Field, ReplayBuffer, RolloutBuffer, ShapeError
from tests.gpu.test_rollout import to
from tests.support import assert_same
from tests.test_padded import (
    COUNT,
    NO,
    POINTS,
    SCENE,
    add_scenes,
    check_scenes,
    on_host,
    scenes,
)

FINITE, HALF = Field((), "float32", finite=True), Field((), "float16", finite=True, lossy=True)
CASES = [
    (COUNT, 3.0, 0.7, "a fraction"),
    (Field((), "bool"), 1.0, 0.5, "a fraction"),
    (FINITE, 3.0, np.nan, "NaN"),
    (HALF, 3.0, -np.inf, "NaN"),
    (HALF, 3.0, 7e4, "NaN"),
]


def resident(gpu, obs, **options):
    return ReplayBuffer(9, obs=obs, action=COUNT, storage=gpu.name, device=gpu.name, **options)


@pytest.mark.parametrize(("field", "good", "bad", "found"), CASES)
def test_a_faulty_value_is_never_sampled_and_is_reported_later(gpu, field, good, bad, found):
    buffer, zero = resident(gpu, field), to(gpu, [0.0])
    right, wrong = to(gpu, [good]), to(gpu, [bad])
    gpu.stall()
    with gpu.without_syncs():
        buffer.add(right, zero, zero, right, zero, zero)
    with pytest.raises(DTypeError, match=f"^next_obs: .*{found}.* dropped"):  # noqa: PT012
        buffer.add(right, zero, zero, wrong, zero, zero)
        for _ in range(4):
            assert buffer.sample(8).next_obs.cpu().tolist() == [good] * 8
    assert buffer.sample(8).next_obs.cpu().tolist() == [good] * 8


@pytest.mark.parametrize(("field", "good", "bad", "found"), CASES)
def test_it_spoils_a_rollout_and_is_refused_on_its_way_anywhere_else(gpu, field, good, bad, found):
    rollout, zero = RolloutBuffer(1, obs=field, action=COUNT, storage=gpu.name), to(gpu, [0.0])
    with pytest.raises(DTypeError, match=f"^obs: .*{found}.* spoilt"):  # noqa: PT012
        rollout.add(to(gpu, [bad]), zero, zero, zero, zero, value=zero, log_prob=zero)
        rollout.close()
    options = {"finite": field.finite, "lossy": field.lossy}
    for each in (field, Field((), field.dtype, device=gpu.name, **options)):
        assert on_host(each.conform(to(gpu, [good]), 1)).tolist() == [good]
        with pytest.raises(DTypeError):
            each.conform(to(gpu, [bad]), 1)


def test_extend_and_update_store_no_nan_from_a_transposed_narrow_view(gpu):
    image = Field("C=3 H=2 W=4", "float32", finite=True)
    buffer, zero = resident(gpu, image, extras=image), to(gpu, [0.0])
    good = to(gpu, torch.ones(1, 2, 8, 3, dtype=torch.bfloat16))[:, :, ::2]
    bad = good.clone()
    bad[0, 1, 3, 2] = torch.inf
    with pytest.raises(DTypeError, match=r"^next_obs: .*inf at \[0, 2, 1, 3\]"):
        buffer.extend(good, zero, zero, bad, zero, zero, extras=good)
    assert len(buffer) == 0
    buffer.extend(good, zero, zero, good, zero, zero, extras=good)
    with pytest.raises(DTypeError, match=r"^extras: .*changed nothing"):  # noqa: PT012
        buffer.update(buffer.sample(1).index, reward=zero + 1, extras=bad)
        for _ in range(4):
            buffer.sample(1).reward.cpu()
    batch = buffer.sample(1)
    assert (batch.reward.cpu().tolist(), batch.extras.cpu().unique().tolist()) == ([0], [1])


def test_ragged_tensors_are_padded_where_they_are(gpu):
    buffer, move = resident(gpu, SCENE, num_envs=2), functools.partial(to, gpu)
    add_scenes(buffer)
    obs, next_obs = scenes(0, 20, move=move), scenes(1, 21, move=move)
    gpu.stall()
    with gpu.without_syncs():
        buffer.add(obs, [0, 20], [0, 0], next_obs, NO, NO)
    check_scenes(buffer.sample(64))
    assert_same(SCENE.conform(obs, 2), SCENE.conform(scenes(0, 20), 2))


def test_a_length_is_checked_on_the_device(gpu):
    value = {"values": to(gpu, torch.zeros(1, 32, 3)), "length": to(gpu, [33])}
    for call in (POINTS.conform, POINTS.check):
        with pytest.raises(ShapeError, match="from 0 to 32, found 33"):
            call(value, 1)
    buffer = resident(gpu, POINTS)
    with pytest.raises(ContractError, match="obs/length: expected a length"):  # noqa: PT012
        buffer.add(value, [0], [0], value, [False], [False])
        buffer.close()


def test_a_shortage_names_what_the_host_could_do(gpu):
    with pytest.raises(MemoryError, match=r"on the host, history=.*compress=True"):
        ReplayBuffer(10**9, obs=Field("4 84 84", "uint8"), action=COUNT, storage=gpu.name)
