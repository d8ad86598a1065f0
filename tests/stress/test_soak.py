"""A training loop that runs for long, and holds no more at its end than near its start."""

import gc
import mmap
import os
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from obsbuf import Field, Prioritized, ReplayBuffer, RolloutBuffer, VectorEnv, with_final_obs
from tests import mutants

pytestmark = pytest.mark.slow

ENVS, ROUNDS, RUN = 256, 12, 10**9
ON_HOST = {"num_envs": ENVS, "device": None}
STACK = np.arange(3)[:, None] + np.zeros(8, int)
ALLOWED_GROWTH = {"bytes": 1 << 20, "descriptors": 0, "mappings": 2, "threads": 0}
# ASan sets freed memory aside, which would look like growth.
NO_QUARANTINE = {"ASAN_OPTIONS": f"{os.environ.get('ASAN_OPTIONS', '')}:quarantine_size_mb=0"}


class Counting(gymnasium.Env):
    """Its frames count its steps, and jump at each reset."""

    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Box(0, 2**40, STACK.shape, np.int64)

    def __init__(self, number):
        self.serial, self.pid = number * RUN, os.getpid()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.serial += 10
        self.end = self.serial + int(self.np_random.integers(1, 60))
        return self.serial + STACK, {}

    def step(self, action):
        self.serial += 1
        ends = self.serial == self.end
        return self.serial + STACK, 1.0, False, ends, {"length": self.end} if ends else {}


def verify(batch):
    serials = batch.action[..., None, None]
    assert (batch.obs == serials + STACK).all(), "a row changed"
    assert (batch.next_obs == serials + STACK + batch.reward[..., None, None]).all(), (
        "a row changed"
    )
    return batch


def held_by(pid):
    folder = Path("/proc", str(pid))
    status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
    return [
        sum(1024 * int(status[name].split()[0]) for name in ("RssAnon", "RssShmem", "VmSwap")),
        len(list((folder / "fd").iterdir())),
        (folder / "maps").read_text().count("\n"),
        int(status["Threads"]),
    ]


def train(envs, buffer, obs, steps):
    rollout = RolloutBuffer(8, obs=envs.schema, action=Field((), "int64"), **ON_HOST)
    batches, zeros = buffer.prefetch(64), np.zeros(ENVS, int)
    for t in range(steps):
        new_obs, reward, terminated, truncated, info = envs.step(zeros)
        serials, flags = obs[:, 0, 0], (terminated, truncated)
        buffer.add(obs, serials, reward, with_final_obs(new_obs, info), *flags)
        rollout.add(obs, serials, reward, *flags, value=zeros, log_prob=zeros, final_value=zeros)
        batch = verify(next(batches) if t % 2 else buffer.sample(64))
        buffer.update_priorities(batch.index, batch.action % 7)
        if t % 8 == 0:
            kept, indices = batch, batch.index.copy()
        elif t % 8 == 7:
            assert (verify(kept).index == indices).all(), "a row changed"
            verify(buffer.sample_sequences(4, 4))
            rollout.finish(zeros)
            assert sum(len(each.action) for each in rollout.minibatches(900)) == 8 * ENVS
            rollout.clear()
        obs = new_obs
    return obs


def soak(steps, seed, shared, leak=list):
    """Returns how much the three processes grew, from the second quarter to the last."""
    stack, readings = Field("T=3 8", "int64", history="T"), []
    options = {"n_step": 3, "gamma": 1, "sampler": Prioritized(), "shared": shared, "seed": seed}
    buffer = ReplayBuffer(32 * ENVS, obs=stack, action=Field((), "int64"), **ON_HOST, **options)
    factories = [lambda number=number: Counting(number) for number in range(ENVS)]
    with VectorEnv(factories, obs=stack, num_workers=2, context="fork") as envs:
        obs, pids = envs.reset(seed=seed)[0], {os.getpid(), *envs.get_attr("pid")}
        for _ in range(ROUNDS):
            obs = train(envs, buffer, obs, -(-steps // ENVS // ROUNDS))
            buffer.save("saved.h5")
            verify(ReplayBuffer.load("saved.h5").sample(64))
            leak()
            gc.collect()
            readings.append(np.sum(list(map(held_by, pids)), 0))
    quarters = np.split(np.array(readings), 4)  # a prefetch thread may be just about to end
    return dict(
        zip(ALLOWED_GROWTH, (quarters[3].min(0) - quarters[1].max(0)).tolist(), strict=True)
    )


def excess(growth):
    return {name: amount for name, amount in growth.items() if amount > ALLOWED_GROWTH[name]}


@pytest.mark.parametrize("shared", [False, True])
def test_memory_descriptors_mappings_and_threads_stay_flat(campaign, shared):
    steps = campaign.size(100_000, 1_000_000 if shared else 10_000_000)
    growth = campaign.run(soak, steps, campaign.seed, shared, env=NO_QUARANTINE)
    assert not excess(growth)
    campaign.counts["steps of a training loop"] += steps
    campaign.counts.update({f"... growth in {name}": max(0, n) for name, n in growth.items()})


def turn_noisy_and_back(steps, shared, envs=64, length=64):
    """Returns the growth of the memory when the frames are flat, and when they are noise."""
    stack, zeros = Field("T=2 1024", "uint8", history="T"), np.zeros(envs, int)
    options = {"num_envs": envs, "device": None, "shared": shared, "compress": True}
    buffer = ReplayBuffer(4 * length * envs, obs=stack, action=Field((), "int64"), **options)
    noise = np.random.default_rng(0).integers(0, 256, (envs, length + 2, 1024), np.uint8)
    laps, readings = max(6, steps // (2 * ROUNDS * length * envs) + 1), []
    for frames in (noise * (np.arange(1024) < 9).astype(np.uint8), noise) * ROUNDS:
        for t in [*range(length)] * laps:
            obs, next_obs = frames[:, t : t + 2], frames[:, t + 1 : t + 3]
            buffer.add(obs, zeros + t, zeros, next_obs, zeros + (t == length - 1), zeros)
        batch = buffer.sample(64)
        assert (batch.next_obs[:, 1] == frames[batch.index % (envs + 1), batch.action + 2]).all()
        readings.append(held_by(os.getpid())[0])
    rounds = np.reshape(readings, (ROUNDS, 2))
    assert (rounds[:, 1] - rounds[:, 0] > 0.7 * 4 * length * envs * 1024).all(), "none came back"
    return (rounds[-3:].min(0) - rounds[3:6].max(0)).tolist()


@pytest.mark.parametrize("shared", [False, True])
def test_compressed_memory_stays_flat_when_the_data_turns_noisy_and_back(campaign, shared):
    steps = campaign.size(600_000, 10_000_000)
    growth = campaign.run(turn_noisy_and_back, steps, shared, env=NO_QUARANTINE)
    assert max(growth) <= ALLOWED_GROWTH["bytes"]
    campaign.counts.update({"compressed steps": steps, "... their growth": max(0, *growth)})


def soak_and_leak():
    def leak():
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        leaked.extend([os.dup(1), mmap.mmap(-1, 1), np.ones(1 << 17)])

    leaked = []
    return soak(1, 0, False, leak)


def test_one_leak_of_each_kind_in_each_round_is_seen(campaign):
    assert excess(campaign.run(soak_and_leak, env=NO_QUARANTINE)).keys() == ALLOWED_GROWTH.keys()


def test_a_held_batch_that_changes_is_seen(campaign, mutant):
    _, error = mutants.run(mutant, f"{__name__}.soak(30_000, 0, False)", "take held", status=1)
    assert "a row changed" in error
