"""SIGKILLs at random moments, of a buffer's writers and of a vector env's workers."""

import itertools
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from obsbuf import Prioritized, VectorEnv
from obsbuf._vector.worker_pool import WorkerPool
from tests import races
from tests.support import in_fork, leak_counts

pytestmark = pytest.mark.slow

WIDTH = 1 << 14


def held():
    return leak_counts(), len(list(Path("/proc/self/fd").iterdir())), sorted(Path().iterdir())


def kill_writers(kills, seed, in_a_file, compress):
    options = {"storage": Path("steps"), "sampler": Prioritized()} if in_a_file else {}
    before = held()
    counts = races.kill_writers(kills, seed, compress=compress, **options)
    assert held() == before, "a leak"
    return counts


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("in_a_file", [False, True])
def test_killed_writers_lose_only_the_step_in_progress_and_block_no_one(
    campaign, in_a_file, compress
):
    least = campaign.size(50, 1000)
    kills, inside = campaign.run(kill_writers, least, campaign.seed, in_a_file, compress)
    assert inside >= least / 20
    campaign.counts.update({"writers killed": kills, "... inside add": inside})


class Serial(gymnasium.Env):
    """Every number that it gives follows from its own and from the steps so far."""

    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Box(0, 2**40, (WIDTH,), np.int64)

    def __init__(self, number):
        self.serial, self.pid = 1000 * number, os.getpid()

    def reset(self, *, seed=None, options=None):
        return self.serial + np.arange(WIDTH), {}

    def step(self, action):
        self.serial += 1
        return self.reset()[0], self.serial, self.serial % 3 == 0, False, {"serial": self.serial}


def verify(steps, result):
    obs, reward, terminated, _, info = result
    serials = 1000 * np.arange(4) + steps
    assert (obs == serials[:, None] + np.arange(WIDTH)).all(), "a torn row"
    assert (reward == serials).all(), "a torn row"
    for env in np.flatnonzero(terminated):
        assert (info["final_obs"][env] == obs[env]).all(), "a torn row"


def kill_on_request(requests, state):
    """In a process, since a thread would get its turn only while the caller waits."""
    while True:
        pid, delay = requests.recv()
        time.sleep(delay)
        os.kill(pid, signal.SIGKILL)
        state[1] += state[0]
        requests.send(None)


def step_until_killed(killer, state, rng):
    kept, victim = [], rng.randrange(2)
    factories = [lambda number=number: Serial(number) for number in range(4)]
    with VectorEnv(factories, num_workers=2, context="fork") as envs:
        envs.reset()
        killer.send((envs.get_attr("pid")[2 * victim], rng.random() * 5e-3))
        message = f"envs {2 * victim} to {2 * victim + 1} was killed by SIGKILL"
        with pytest.raises(RuntimeError, match=message):  # noqa: PT012
            for steps in itertools.count(1):
                state[0] = 1
                result = envs.step([0] * 4)
                state[0] = 0
                verify(steps, result)
                kept = [*kept[-rng.randrange(1, 7) :], (steps, result)]
        state[0] = 0
    killer.recv()
    for each in kept:
        verify(*each)


def kill_workers(kills, seed):
    """Returns how many of the kills came inside `step`."""
    rng, state, (killer, requests) = random.Random(seed), races.counters(), multiprocessing.Pipe()
    with races.running(kill_on_request, requests, state):
        before = held()
        for _ in range(kills):
            step_until_killed(killer, state, rng)
        assert held() == before, "a leak"
    return int(state[1])


def test_a_killed_worker_is_an_error_and_tears_nothing(campaign):
    kills = campaign.size(20, 1000)
    inside = campaign.run(kill_workers, kills, campaign.seed)
    assert inside >= kills // 10
    campaign.counts.update({"workers killed": kills, "... inside step": inside})


def wait_without_watching():
    def hang():
        os.setpgrp()
        WorkerPool._watch = lambda _: None
        state[0] = os.getpid()
        kill_workers(1, 0)

    state = races.counters()
    status = in_fork(hang, seconds=3)
    os.killpg(state[0], signal.SIGKILL)  # the killer is still waiting
    return status


def test_without_watching_the_workers_that_test_hangs(campaign):
    assert campaign.run(wait_without_watching) == -signal.SIGALRM
