"""A state machine that holds every combination of a replay buffer's features against plain lists.

The action carries a serial number, so nothing here knows about slots, links or indices.
"""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from obsbuf import DTypeError, Field, Prioritized, ReplayBuffer

GAMMA = 0.5
# Each field, and the axis along which its frames are joined, as a value arrives.
STACKS = {
    "plain": (Field("2", "uint8"), 1, 0),
    "leading": (Field("T=3 2", "uint8", history="T"), 3, 0),
    "joined": (Field("C=4 H=1 W=2", "uint8", history=("C", 2)), 2, 2),
    "last": (Field("2 T=4", "uint8", history="T"), 4, 1),
}
FRAMES = {"plain": (2,), "leading": (1, 2), "joined": (1, 2, 2), "last": (2, 1)}
MOVES = st.sampled_from(["on"] * 5 + ["zeros", "repeats", "random"])
ENDS = st.sampled_from([(False, False)] * 4 + [(True, False), (False, True), (True, True)])
ROW = st.tuples(MOVES, MOVES, ENDS)


@dataclass
class Step:
    serial: int
    obs: dict
    next_obs: dict
    terminated: bool
    truncated: bool
    first: bool = False
    priority: float = 1.0
    index: int | None = None


class Lane:
    def __init__(self):
        self.steps, self.given = [], 0
        self.last = self.env_obs = None  # the last next_obs stored, and the last one given
        self.ended, self.cut = False, True


def same(left, right):
    return right is not None and all(np.array_equal(left[key], right[key]) for key in left)


def host(value):
    return value.cpu().numpy() if torch.is_tensor(value) else value


class ReplayMachine(RuleBasedStateMachine):
    def options(self):
        """Where the buffer lives."""
        return {}

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.rng = np.random.default_rng(0)
        self.serial, self.top, self.indices, self.twin = 0, 1.0, {}, None

    def teardown(self):
        shutil.rmtree(self.folder)

    @initialize(
        per_env=st.integers(1, 5),
        envs=st.integers(1, 3),
        keys=st.lists(st.sampled_from(list(STACKS)), min_size=1, max_size=3, unique=True),
        n_step=st.sampled_from([1, 2, 3, 50]),
        mode=st.sampled_from(["SameStep", "NextStep"]),
        prioritized=st.booleans(),
    )
    def start(self, per_env, envs, keys, n_step, mode, prioritized):
        self.capacity, self.keys, self.n_step, self.mode = per_env * envs, keys, n_step, mode
        self.lanes, self.envs = [Lane() for _ in range(envs + 1)], envs
        self.buffer = ReplayBuffer(
            self.capacity,
            obs={key: STACKS[key][0] for key in keys},
            action=Field((), "int64"),
            reward=Field("2", "float32"),
            extras={"tag": Field((), "uint16")},
            num_envs=envs,
            n_step=n_step,
            gamma=GAMMA,
            sampler=Prioritized(1.0, 1.0, eps=0) if prioritized else None,
            autoreset_mode=mode,
            seed=0,
            **self.options(),
        )

    def observe(self, move, before):
        """Frames have few values, so that chance repeats are common."""
        obs = {}
        for key in self.keys:
            _, depth, axis = STACKS[key]
            new = [self.rng.integers(0, 2, FRAMES[key], np.uint8) for _ in range(depth)]
            if move == "on" and before:
                new[:-1] = np.split(before[key], depth, axis)[1:]
            elif move != "random":
                new[:-1] = [new[-1] * (move == "repeats")] * (depth - 1)
            obs[key] = np.concatenate(new, axis)
        return obs

    def make_step(self, lane, row):
        start, move, ends = row
        obs = lane.env_obs if start == "on" and lane.env_obs else self.observe(start, None)
        lane.env_obs, self.serial = self.observe(move, obs), self.serial + 1
        return Step(self.serial, obs, lane.env_obs, *ends, priority=self.top)

    def arguments(self, steps):
        serials = np.array([step.serial for step in steps])
        return {
            "obs": {key: np.stack([step.obs[key] for step in steps]) for key in self.keys},
            "next_obs": {key: np.stack([s.next_obs[key] for s in steps]) for key in self.keys},
            "action": serials,
            "reward": np.stack([serials, -np.ones(len(steps))], 1),
            "terminated": [step.terminated for step in steps],
            "truncated": [step.truncated for step in steps],
            "extras": {"tag": serials + 1},
        }

    def enter(self, lane, step, may_drop):
        continues = same(step.obs, lane.last)
        if may_drop and lane.ended and (continues or not lane.cut):
            lane.ended, lane.cut = False, True
            return
        step.first = lane.ended or lane.cut or not continues
        lane.steps.append(step)
        lane.last, lane.given = step.next_obs, lane.given + 1
        lane.ended, lane.cut = step.terminated or step.truncated, False

        *envs, extended = self.lanes
        for_envs = self.capacity - min(extended.given, self.capacity // len(self.lanes))
        for each, share in zip(envs, np.array_split(range(for_envs), len(envs)), strict=True):
            del each.steps[: max(0, len(each.steps) - len(share))]
        del extended.steps[: max(0, len(self.live()) - self.capacity)]

    def live(self):
        return {step.serial: (lane, i) for lane in self.lanes for i, step in enumerate(lane.steps)}

    def both(self):
        return [self.buffer] + [self.twin] * (self.twin is not None)

    @rule(data=st.data(), times=st.integers(1, 6), everyone=st.booleans())
    def add(self, data, times, everyone):
        some = st.lists(st.integers(0, self.envs - 1), min_size=1, unique=True)
        envs = None if everyone else data.draw(some)
        lanes = self.lanes[:-1] if everyone else [self.lanes[env] for env in envs]
        for _ in range(times):
            steps = [self.make_step(lane, data.draw(ROW)) for lane in lanes]
            for buffer in self.both():
                buffer.add(**self.arguments(steps), envs=envs)
            for lane, step in zip(lanes, steps, strict=True):
                self.enter(lane, step, self.mode == "NextStep")

    @rule(rows=st.lists(ROW, min_size=1, max_size=8))
    def extend(self, rows):
        steps = [self.make_step(self.lanes[-1], row) for row in rows]
        for buffer in self.both():
            buffer.extend(**self.arguments(steps))
        for step in steps:
            self.enter(self.lanes[-1], step, False)

    @rule(row=ROW, method=st.sampled_from(["add", "extend"]))
    def refuse(self, row, method):
        arguments = self.arguments([self.make_step(Lane(), row) for _ in range(self.envs)])
        arguments["extras"]["tag"][-1] = -1
        with pytest.raises(DTypeError):
            getattr(self.buffer, method)(**arguments)

    @rule()
    def clear(self):
        for buffer in self.both():
            buffer.clear()
        self.top = 1.0
        for lane in self.lanes:
            lane.steps, lane.given, lane.cut = [], 0, True

    @precondition(lambda self: self.buffer.sampler and self.indices)
    @rule(data=st.data())
    def update_priorities(self, data):
        update = st.tuples(st.sampled_from(sorted(self.indices)), st.sampled_from([0.5, 1.5, 2.0]))
        updates = data.draw(st.lists(update, min_size=1, max_size=6))
        for buffer in self.both():
            buffer.update_priorities(*map(list, zip(*updates, strict=True)))
        for index, priority in dict(updates).items():
            if found := self.live().get(self.indices[index]):
                found[0].steps[found[1]].priority, self.top = priority, max(self.top, priority)

    @rule()
    def save_and_load(self):
        self.buffer.save(self.folder / "saved.h5")
        self.twin, self.buffer = (
            self.buffer,
            ReplayBuffer.load(self.folder / "saved.h5", **self.options()),
        )
        # A file does not hold what was cleared, so nothing is compared with that.
        for lane in self.lanes:
            if not lane.steps:
                self.twin = None if lane.ended else self.twin
                lane.last = None

    @precondition(lambda self: self.indices)
    @rule(data=st.data())
    def get(self, data):
        index = data.draw(st.sampled_from(sorted(self.indices)))
        if self.indices[index] in self.live():
            assert self.check(self.buffer.get([index]), self.n_step) == [self.indices[index]]
        else:
            with pytest.raises(IndexError):
                self.buffer.get([index])

    @rule(length=st.integers(1, 6), prefetched=st.booleans())
    def sample_sequences(self, length, prefetched):
        runs = {
            tuple(step.serial for step in lane.steps[i : i + length])
            for lane in self.lanes
            for i in range(len(lane.steps) - length + 1)
        }
        if not runs:
            with pytest.raises(ValueError, match=r"empty|no env holds"):
                self.buffer.sample_sequences(1, length)
            return
        for buffer in reversed(self.both()):
            batch = (
                next(buffer.prefetch(800, length=length))
                if prefetched
                else buffer.sample_sequences(800, length)
            )
        assert set(map(tuple, host(batch.action).tolist())) == runs
        self.check(batch, 1)
        self.check_weights(host(batch.action)[:, :1], batch)

    @invariant()
    def samples_are_the_model(self):
        assert len(self.buffer) == len(self.live()) <= self.capacity
        if self.live():
            batch = self.buffer.sample(800)
            assert set(self.check(batch, self.n_step)) == self.live().keys()
            self.check_weights(host(batch.action), batch)
            if self.twin is not None:
                assert host(self.twin.sample(800).index).tolist() == host(batch.index).tolist()

    def check_weights(self, serials, batch):
        priorities = np.zeros(self.serial + 1)
        for serial, (lane, i) in self.live().items():
            priorities[serial] = lane.steps[i].priority
        expected = priorities[serials].min() / priorities[serials]
        np.testing.assert_allclose(host(batch.weight) / expected, 1, rtol=1e-6)

    def check(self, batch, n_step):
        """Compares every row with the model, and returns the distinct serial numbers."""
        axes = host(batch.action).ndim
        serials, places, rows = np.unique(
            host(batch.action).ravel(), return_index=True, return_inverse=True
        )

        def expect(found, values):
            found = host(found)
            assert np.array_equal(found.reshape(-1, *found.shape[axes:]), np.array(values)[rows])

        windows = []
        for lane, i in map(self.live().get, serials.tolist()):
            window = lane.steps[i : i + n_step]
            stops = [k for k, step in enumerate(window) if k and step.first]
            windows.append(window[: min(stops, default=None)])
        for key in self.keys:
            order = (2, 0, 1) if key == "joined" else None
            for name, end in (("obs", 0), ("next_obs", -1)):
                values = [getattr(window[end], name)[key] for window in windows]
                expect(
                    getattr(batch, name)[key], [v.transpose(order) if order else v for v in values]
                )
        expect(
            batch.reward,
            [sum(GAMMA**k * np.array([s.serial, -1]) for k, s in enumerate(w)) for w in windows],
        )
        expect(batch.terminated, [window[-1].terminated for window in windows])
        expect(batch.truncated, [window[-1].truncated for window in windows])
        expect(batch.discount, [GAMMA ** len(w) * (not w[-1].terminated) for w in windows])
        expect(batch.extras["tag"], serials + 1)
        if axes == 2:
            expect(batch.first, [window[0].first for window in windows])
        indices = host(batch.index).ravel()[places].tolist()
        expect(batch.index, indices)
        for index, serial in zip(indices, serials.tolist(), strict=True):
            assert self.indices.setdefault(index, serial) == serial  # never used again
        return serials.tolist()
