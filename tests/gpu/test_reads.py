"""Reads by offset and writing back, with the steps or the batches on a GPU."""

import functools

import numpy as np
import pytest
import torch

from obsbuf import ContractError, DTypeError, Field, Mixture, Prioritized, ReplayBuffer
from tests.reads_model import DECLARED, Checker, check_buffer, fill

pytestmark = pytest.mark.filterwarnings("ignore:obsbuf")
COUNT = Field((), "int64")


@pytest.mark.parametrize(("seed", "is_stored_there"), [(0, True), (1, True), (5, False)])
def test_reads_are_the_model(gpu, seed, is_stored_there):
    storage = gpu.name if is_stored_there else "cpu"
    check_buffer(functools.partial(ReplayBuffer, storage=storage, device=gpu.name), seed, rounds=4)


def test_a_mixture_of_both_storages_is_the_model(gpu):
    rng = np.random.default_rng(0)
    near, far = (ReplayBuffer(12, **DECLARED, storage=s, device=s) for s in (gpu.name, "cpu"))
    shares = [
        (fill(each, rng, 1, 12, 14, first_serial=n), 0.5) for n, each in ((0, near), (999, far))
    ]
    mixture = Mixture({near: 1, far: 1}, seed=0, shuffle=True)
    Checker(mixture, shares, 1, rng).run(4)
    assert mixture.extent(mixture.sample(2).index)[0].device == gpu.device


def filled(gpu, steps):
    places = {"storage": gpu.name, "device": gpu.name}
    sampler = Prioritized(1.0, 1.0, eps=0)
    buffer = ReplayBuffer(
        40, obs=COUNT, action=Field((), "int8"), n_step=2, sampler=sampler, **places
    )
    for t in range(steps):
        buffer.add([t], [t], [1.0], [t + 1], [t % 5 == 4], [False])
    return buffer


def test_a_loop_that_reads_and_writes_back_never_waits(gpu):
    buffer = filled(gpu, 10)
    options = {"read": {"obs": [-1, 0], "action": range(3), "reward": 0}, "pad": (0, 1)}
    buffer.sample(4, **options)  # which shows the host that a step fits
    on = functools.partial(torch.tensor, device=gpu.device)
    keep, priority, action = on([True]), on([3.0]), on([[7, 7, 7]] * 4)
    with gpu.without_syncs():
        for t in range(10, 15):
            buffer.add([t], [t], [1.0], [t + 1], [False], [False], keep=keep, priority=priority)
            batch = buffer.sample(4, **options)
            buffer.update(batch.index, action=action[:, 0], mask=batch.mask["action"][:, 2])
            buffer.update(buffer.newest(), reward=priority)
    assert buffer.get(buffer.newest()).reward.cpu().tolist() == [3]


@pytest.mark.parametrize(
    ("index", "action", "error", "message"),
    [([0, 2], [5, 300], DTypeError, "action.*`update`"), ([0, -1], [5, 5], IndexError, "index")],
)
def test_a_bad_update_changes_nothing_and_is_reported_later(gpu, index, action, error, message):
    buffer = filled(gpu, 3)
    gpu.stall()
    with pytest.raises(error, match=message):  # noqa: PT012
        buffer.update(
            torch.tensor(index, device=gpu.device), action=torch.tensor(action, device=gpu.device)
        )
        buffer._storage._memory.report(wait=True)
    assert buffer.get([0, 2]).action.cpu().tolist() == [0, 1]


def test_a_bad_priority_on_the_device_drops_its_step(gpu):
    buffer = filled(gpu, 3)
    with pytest.raises(ContractError, match=r"priority.*dropped"):  # noqa: PT012
        bad = torch.tensor([np.nan], device=gpu.device)
        buffer.add([3], [3], [1.0], [4], [False], [False], priority=bad)
        buffer._storage._memory.report(wait=True)
    batch = buffer.sample(99)
    assert (len(buffer), set(batch.obs.cpu().tolist()), set(batch.weight.cpu().tolist())) == (
        3,
        {0, 1, 2},
        {1},
    )
