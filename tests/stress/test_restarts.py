"""Crashes, hangs and exceptions under `on_failure="restart"`, with every step going to a buffer."""

import functools
import os
import random
import signal
import tempfile
import tracemalloc
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from obsbuf import Field, ReplayBuffer, VectorEnv, with_final_obs
from tests.envs import Fragile
from tests.support import leak_counts, wait_until

ENVS, WORKERS, GROUPS, LENGTH, TIMEOUT = 8, 4, 2, 5, 1
SIZE, SHARE = ENVS // GROUPS, ENVS // WORKERS
WAYS = ["raise"] * 8 + ["exit", "kill", "kill from outside"] * 3 + ["hang"]


class Run:
    """Knows what each env must observe next, so a lost step or a needless restart shows."""

    def __init__(self, mode, folder, seed, keeps_all):
        self.mode, self.folder, self.keeps_all = mode, folder, keeps_all
        self.rng, self.faults, self.transitions = random.Random(seed), Counter(), 0
        factories = [functools.partial(Fragile, n, LENGTH, folder) for n in range(ENVS)]
        options = {"num_workers": WORKERS, "groups": GROUPS, "autoreset_mode": mode}
        self.envs = VectorEnv(factories, on_failure="restart", timeout=60, **options)
        self.buffer = ReplayBuffer(
            ENVS * 20_000,
            obs=self.envs.schema,
            action=Field((), "int64"),
            num_envs=ENVS,
            autoreset_mode=mode,
            n_step=3,
            gamma=1.0,
            device=None,
        )
        self.obs = self.envs.reset(seed=seed)[0].copy()
        self.is_steady = np.ones(ENVS, bool)  # has had a good step since it was restarted
        self.actions, self.doomed = np.zeros(ENVS, int), np.zeros(ENVS, bool)

    def play(self, faults):
        while self.faults.total() < faults:
            for group in range(GROUPS):
                self.send(group)
            for _ in range(GROUPS):
                self.receive(self.envs.ready())
            self.envs._pool._timeout = 60
            if self.mode == "Disabled" and (ended := self.obs[:, 2] == LENGTH).any():
                self.obs = self.envs.reset(options={"reset_mask": ended})[0].copy()

    def send(self, group):
        rows = list(self.envs.groups[group])
        self.actions[rows], self.doomed[rows] = 0, False
        env, way = self.rng.choice(rows), self.rng.choice(WAYS)
        first = env - env % SHARE
        neighbours = slice(first, first + SHARE)
        if self.rng.random() < 0.4 and self.is_steady[neighbours].all():
            self.faults[way] += 1
            self.doomed[env if way == "raise" else neighbours] = True
            if way == "hang":
                self.envs._pool._timeout = TIMEOUT  # only now, as the machine may be busy
            if way == "kill from outside":
                process = self.envs._pool.workers[env // SHARE].process
                os.kill(process._pid, signal.SIGKILL)
                wait_until(process.ending, "the worker to die")
            elif self.mode != "Disabled" and self.obs[env, 2] == LENGTH - (self.mode == "SameStep"):
                (self.folder / f"reset-{env}").write_text(way)
            else:
                self.actions[env] = Fragile.WAYS.index(way)
            if self.rng.random() < 0.1:
                self.faults["raise in being made"] += 1
                (self.folder / f"make-{env}").write_text("raise")
        self.envs.send(self.actions[rows], group)

    def receive(self, group):
        rows = list(self.envs.groups[group])
        new, reward, terminated, truncated, info = self.envs.recv(group)
        obs, next_obs, restarted = self.obs[rows], with_final_obs(new, info), info["restarted"]
        assert (restarted == self.doomed[rows]).all(), "other envs were restarted than had to be"
        assert (truncated == restarted).all()
        assert not (terminated | (reward != 0) | (new[:, 2] != 0))[restarted].any()
        real = ~restarted & (obs[:, 2] < LENGTH)
        assert ((next_obs - obs)[real] == [0, 0, 1]).all(), "a step was lost"
        assert (new[:, 0] == rows).all()

        keep = np.ones(SIZE, bool) if self.keeps_all else ~restarted
        step = obs, self.actions[rows], reward, next_obs, terminated, truncated
        self.buffer.add(*step, envs=rows, keep=keep)
        self.obs[rows], self.is_steady[rows] = new, real | (self.is_steady[rows] & ~restarted)
        self.transitions += int(real.sum())

    def verify(self):
        batch = self.buffer.sample(20 * len(self.buffer))
        assert (batch.next_obs[:, :2] == batch.obs[:, :2]).all(), "a false transition"
        start, stop = batch.obs[:, 2], batch.next_obs[:, 2]
        assert ((stop > start) & (2 * batch.reward == (stop - start) * (start + stop + 1))).all()
        assert len(self.buffer) == self.transitions


def held():
    return *leak_counts(), len(list(Path("/proc/self/fd").iterdir()))


def survive(mode, faults, seed, keeps_all=False):
    """Returns the faults of each kind, and the transitions; or what went wrong."""
    warnings.filterwarnings("ignore", "obsbuf: envs .* were made again")
    before = held()
    with tempfile.TemporaryDirectory() as folder:
        run = Run(mode, Path(folder), seed, keeps_all)
        with run.envs:
            tracemalloc.start()
            run.play(faults // 3)
            running, memory = held(), tracemalloc.get_traced_memory()[0]
            run.play(faults)
            assert held() == running, "a leak"
            assert tracemalloc.get_traced_memory()[0] - memory < 50_000, "a leak of memory"
    assert held() == before, "a leak"
    try:
        run.verify()
    except AssertionError as error:
        return str(error)
    return {**run.faults, "transitions kept": run.transitions}


@pytest.mark.parametrize("mode", ["SameStep", "NextStep", "Disabled"])
def test_other_envs_lose_no_step_and_no_false_transition_is_stored(campaign, mode):
    counts = campaign.run(survive, mode, campaign.size(15, 334), campaign.seed)
    assert isinstance(counts, dict), counts
    campaign.counts.update({f"restarts: {name}": count for name, count in counts.items()})


def test_without_keep_that_test_finds_a_false_transition(campaign):
    assert campaign.run(survive, "SameStep", 3, campaign.seed, True) == "a false transition"
