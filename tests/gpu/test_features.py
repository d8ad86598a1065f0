"""n-step returns, sequences, priorities, mixtures and files, with a GPU as storage or as device."""

import contextlib

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from obsbuf import DeviceError, DTypeError, Field, Mixture, Prioritized, ReplayBuffer
from tests.gpu.test_storage import SERIAL, on, resident
from tests.replay_model import ReplayMachine
from tests.test_priorities import add, chi_square
from tests.test_returns_and_bulk import holding, rows


@pytest.mark.filterwarnings("ignore:obsbuf")
@pytest.mark.parametrize("is_resident", [False, True])
def test_every_combination_agrees_with_the_model(is_resident, gpu):
    options = {"device": gpu.name, "storage": gpu.name if is_resident else "cpu"}
    machine = type("Machine", (ReplayMachine,), {"options": lambda _: options})
    examples = 3 if gpu.device.type == "sim" else 50  # the simulator is slow
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=12)
    )


@pytest.mark.every_schedule
def test_returns_sequences_and_priorities_never_wait_for_the_gpu(gpu):
    buffer = resident(gpu, 8, n_step=3, gamma=0.5, sampler=Prioritized(1, 1, eps=0))
    counts, ones, no = on(gpu, np.arange(9), np.ones(1, np.float32), [False])
    gpu.stall()
    with gpu.without_syncs():
        for t in range(8):
            buffer.add(counts[t : t + 1], counts[t : t + 1], ones, counts[t + 1 : t + 2], no, no)
        batch = buffer.sample(200)
        buffer.update_priorities(batch.index, (batch.action == 2).float())
        batch, sequences = buffer.sample(4), next(buffer.prefetch(1, length=3))
    assert (batch.reward.cpu().tolist(), batch.next_obs.cpu().tolist()) == ([1.75] * 4, [5] * 4)
    assert sequences.action.cpu().tolist() == [[2, 3, 4]]


def test_draws_follow_the_priorities(gpu):
    buffer = resident(gpu, 90, num_envs=3, sampler=Prioritized(0.6, 0.4))
    add(buffer, range(10))
    indices = np.unique(buffer.sample(1000).index.cpu())
    priorities = np.random.default_rng(0).uniform(0.1, 10, 30)
    buffer.update_priorities(*on(gpu, indices, priorities))
    assert 9 < chi_square(buffer.sample(60_000).action.cpu(), priorities**0.6) < 61  # 29 degrees


@pytest.mark.parametrize(
    ("shift", "bad", "path"), [(0, np.nan, "priorities"), (0, -1, "priorities"), (999, 1, "index")]
)
def test_a_bad_update_is_dropped_whole_and_reported_later(shift, bad, path, gpu):
    buffer = resident(gpu, sampler=Prioritized())
    add(buffer, range(2))
    indices = np.unique(buffer.sample(50).index.cpu()) + np.array([0, shift])
    with pytest.raises(ValueError, match=f"^{path}: "):  # noqa: PT012
        buffer.update_priorities(*on(gpu, indices, np.array([9.0, bad])))
        buffer._storage._memory.report(wait=True)
    assert set(buffer.sample(50).weight.cpu().tolist()) == {1}


@pytest.mark.parametrize("sampler", [None, Prioritized()])
def test_a_saved_buffer_goes_on_alike_on_either_side_of_the_bus(sampler, gpu, tmp_path):
    buffer = resident(gpu, 12, num_envs=2, n_step=2, sampler=sampler)
    add(buffer, range(19))
    buffer.extend(rows(100, 102))
    if sampler:
        buffer.update_priorities((batch := buffer.sample(9)).index, batch.action)
    with contextlib.suppress(DTypeError):  # a fault that is still on its way costs no checkpoint
        buffer.add(*on(gpu, [0, 0], [0, 0], np.full(2, 1e300), [0, 0], [False] * 2, [False] * 2))
    buffer.save(path := tmp_path / "saved.h5")
    loaded = [ReplayBuffer.load(path), ReplayBuffer.load(path, device="cpu")]
    with contextlib.suppress(DTypeError):
        buffer._storage._memory.report(wait=True)
    batches = [each.sample(40) for each in (buffer, *loaded)]
    assert [batch.obs.device for batch in batches] == [gpu.device, gpu.device, torch.device("cpu")]
    alike = batches[:2] if sampler else batches  # priorities are drawn in another way on the host
    assert len({(*b.index.cpu().tolist(), *b.next_obs.cpu().tolist()) for b in alike}) == 1
    assert torch.equal(loaded[1].get(batches[0].index).next_obs, batches[0].next_obs.cpu())


def test_a_writer_of_a_buffer_for_a_gpu_does_not_touch_it(gpu, machine):
    buffer = ReplayBuffer(4, obs=SERIAL, action=SERIAL, device=gpu.name, shared=True)
    buffer.writer().add([0], [0], [0], [1], [False], [False])
    assert not machine.touched
    with pytest.raises(DeviceError, match="shared"):
        resident(gpu, shared=True)
    with pytest.raises(DeviceError, match="prefetch"):
        buffer.dataset(1)


def test_a_mixture_arrives_on_the_one_gpu_that_a_source_names(gpu, other_gpu):
    options = {"obs": Field((), "uint16")}
    on_gpu = holding(10, 11, device=gpu.name, **options)
    batch = Mixture({holding(0, 1, **options): 1, on_gpu: 1}).sample(4)
    assert (batch.obs.device, batch.obs.cpu().tolist()) == (gpu.device, [0, 0, 10, 10])
    with pytest.raises(DeviceError, match="same device"):
        Mixture({holding(0, 1, device=other_gpu, **options): 1, on_gpu: 1}).sample(4)


def test_n_step_and_gamma_can_be_assigned_and_a_cleared_buffer_saved(gpu, tmp_path):
    count = Field((), "int64")
    options = {"obs": count, "action": count, "device": None, "autoreset_mode": "NextStep"}
    buffers = [ReplayBuffer(40, storage=home, seed=0, **options) for home in (gpu.name, "cpu")]
    for buffer in buffers:
        for t in range(30):
            buffer.add([t], [0], [t % 7], [t + 1], [t == 29], [False])
    for n_step, gamma in (5, 0.5), (2, 0.25), (9, 1):
        for buffer in buffers:
            buffer.n_step, buffer.gamma = n_step, gamma
        found, expected = (buffer.sample(64) for buffer in buffers)
        for name in ("reward", "next_obs", "discount"):
            np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))

    buffers[0].clear()
    buffers[0].save(tmp_path / "b.h5")
    loaded = ReplayBuffer.load(tmp_path / "b.h5")
    loaded.add([30], [0], [0], [100], [False], [False])  # the reset row
    assert len(loaded) == 0
