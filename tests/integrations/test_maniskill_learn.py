"""ManiSkill2-Learn does not install here, so the little that the adapter calls has stand-ins."""

import importlib.util
import pickle
import re
import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from obsbuf import (
    ContractError,
    DTypeError,
    Field,
    ShapeError,
    StructureError,
    VectorEnv,
    with_final_obs,
)
from obsbuf.integrations import maniskill_learn
from obsbuf.integrations.maniskill_learn import ReplayMemory

RGBD = {
    "rgb": Field("C=6 H=128 W=128", "uint8"),
    "depth": Field("C=2 H=128 W=128", "float16", lossy=True),
    "state": Field("38", "float32"),
}

BIG = np.int64([2**60 + 1])  # no dtype holds both this and 0.5


def rows(start, count):
    serial = np.arange(start, start + count)[:, None]
    obs = {"rgb": np.tile(serial, 3).astype(np.uint8), "parts": [serial * 0.5]}
    return {"obs": obs, "actions": serial.astype(np.float32), "episode_dones": serial % 3 == 0}


def serials(batch):
    found = batch["actions"][:, 0]
    assert (found == batch["obs"]["rgb"].T).all()
    assert (batch["obs"]["parts"][0][:, 0] == found / 2).all()
    return found.tolist()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 6), st.lists(st.integers(1, 8), min_size=1, max_size=8))
def test_a_seed_draws_the_rows_of_a_plain_ring(capacity, pushes):
    memory, ring, count = ReplayMemory(capacity), {}, 0
    for size in pushes:
        memory.push_batch(rows(count, size))
        memory = pickle.loads(pickle.dumps(memory))
        ring |= {serial % capacity: serial for serial in range(count, count + size)}
        count += size
        stored = np.array([ring[slot] for slot in range(len(ring))])
        assert serials(memory.get_all()) == stored.tolist()
        assert memory.tail_mean(2)["actions"] == np.sort(stored)[-2:].mean()

        np.random.seed(count)
        drawn, dealt = stored[np.random.randint(len(ring), size=9)], np.random.permutation(stored)
        np.random.seed(count)
        assert serials(memory.sample(9)) == drawn.tolist()
        epoch = [serial for batch in memory.mini_batch_sampler(4) for serial in serials(batch)]
        assert epoch == dealt.tolist()


def test_epochs_end_restart_and_leave_the_way_of_sampling_alone():
    config = {"type": "OneStepTransition", "with_replacement": False, "no_random": True}
    memory = ReplayMemory(9, config)
    memory.push_batch(rows(0, 5))
    batches = memory.mini_batch_sampler(2, drop_last=True, auto_restart=True, max_num_batches=4)
    assert list(map(serials, batches)) == [[0, 1], [2, 3]] * 2
    assert memory.sample(2, auto_restart=False) is None
    assert serials(memory.sample(2, auto_restart=False, drop_last=False)) == [4]
    memory = ReplayMemory(9)
    memory.push_batch(rows(0, 5))
    assert len(list(memory.mini_batch_sampler(2, max_num_batches=1))) == 1
    assert memory.sample(50)["is_valid"].shape == (50, 1)


def test_columns_are_added_replaced_and_removed_as_ppo_does():
    memory = ReplayMemory(6)
    assert memory.memory is None
    for start in (10, 20):
        memory.reset()
        memory.push_batch(rows(start, 4))
        assert "advantages" not in memory
        assert memory["actions"][4:].tolist() == [[10], [10]]
        memory["episode_dones"][len(memory) :] = True
        memory["episode_dones"] = (memory["episode_dones"] + memory["is_truncated"]) > 0.9
        memory.update({"obs": {"rgb": memory["obs/rgb"].astype(np.float32)}})
        memory["old_log_p"] = torch.from_numpy(-memory["actions"])
        memory.update({"advantages": np.tile(memory["actions"], 2)[:, :1] * 2})
        batch = memory.sample(40)
        assert set(serials(batch)) == set(range(start, start + 4))
        assert (batch["advantages"] == -2 * batch["old_log_p"].numpy()).all()
        memory.memory.pop("old_log_p")
        with pytest.raises(StructureError, match="advantages"):
            memory.push_batch(rows(0, 1))
    with pytest.raises(ShapeError, match="returns: expected 6 rows"):
        memory["returns"] = np.zeros((4, 1))


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda items: items.pop("actions"), StructureError),
        (lambda items: items.update(colour=items["actions"]), StructureError),
        (lambda items: items["obs"].update(rgb=items["obs"]["rgb"][:, :1]), ShapeError),
        (lambda items: items["obs"].update(parts=[items["obs"]["rgb"][:, :1] + BIG]), DTypeError),
    ],
)
def test_a_refused_push_changes_nothing(change, error, count):
    memory, items = ReplayMemory(4), rows(50, count)
    memory.push_batch(rows(0, 6))
    items |= {"episode_dones": items["actions"], "infos": {"new": items["actions"]}}
    change(items)
    with pytest.raises(error, match="The first push declares"):
        memory.push_batch(items)
    assert serials(memory.get_all()) == [4, 5, 2, 3]
    assert (memory["episode_dones"].dtype, "infos" in memory) == (bool, False)


@pytest.mark.parametrize("capacity", [3, 4])
def test_infos_keep_their_values_when_workers_turn_them_all_into_float32(capacity):
    memory = ReplayMemory(capacity)
    first, later = {"success": True, "steps": 7, "bonus": 1}, (0, 8, 0.25)
    for values in (first.values(), np.float32(later)):
        infos = {key: np.full((2, 1), each) for key, each in zip(first, values, strict=True)}
        memory.push_batch({"infos": infos})
    assert {key: (c.dtype.name, c[1:3, 0].tolist()) for key, c in memory["infos"].items()} == {
        "success": ("bool", [True, False]),
        "steps": ("int64", [7, 8]),
        "bonus": ("float32", [1, 0.25]),
    }


def test_keys_under_infos_come_and_go():
    memory = ReplayMemory(3)
    for serial, infos in enumerate([None, {"a": 5}, {"b": {"c": 6}}, {"a": 7}, None]):
        memory.push({"actions": serial} | ({"infos": infos} if infos else {}))
        if serial == 2:
            assert memory["infos/a"][:, 0].tolist() == [0, 5, 0]
    assert memory["infos/a"][:, 0].tolist() == [7, 0, 0]
    assert memory["infos", "b", "c"][:, 0].tolist() == [0, 0, 6]
    with pytest.raises(StructureError, match="infos/b"):
        memory.push({"actions": 5, "infos": {"b": 1}})


@pytest.mark.parametrize(
    "obs",
    [
        {"x": np.full((1, 2), 0.5)},
        {"x": np.ones((1, 3, 2), int)},
        {"x": np.ones((1, 2), int), "y": np.ones((1, 2))},
    ],
)
def test_a_declared_field_does_not_widen_and_advice_names_no_option_of_a_schemas(obs):
    memory = ReplayMemory(3, obs={"x": Field("2", "int64")})
    memory.push_batch({"obs": {"x": np.ones((1, 2), int)}})
    with pytest.raises(ContractError) as caught:
        memory.push_batch({"obs": obs})
    assert not re.search("batch=|unknown=", str(caught.value))


def test_columns_are_written_by_any_path_and_by_update_all_items():
    memory = ReplayMemory(3)
    memory.push_batch(rows(0, 3))
    memory["extra/twice"] = memory["obs", "parts", 0] * 4
    memory["obs/parts/0"] = np.ones((3, 1), int)
    memory.update_all_items({"obs": {"parts": [np.full((2, 1), 0.5)]}})
    stored = memory.get_all()
    assert stored["extra"]["twice"][:, 0].tolist() == [0, 2, 4]
    assert stored["obs"]["parts"][0][:, 0].tolist() == [0.5, 0.5, 1]
    with pytest.raises(ShapeError, match="at most 3 rows"):
        memory.update_all_items(rows(0, 4))
    with pytest.raises(StructureError, match="colour"):
        memory.update_all_items({"actions": np.ones((1, 1)), "colour": np.ones((1, 1))})


def test_one_row_gets_widths_and_default_columns():
    memory = ReplayMemory(3)
    memory.push({"rewards": np.float32(2), "actions": np.ones(7)})
    assert {key: (part.shape, part.dtype.name) for key, part in memory.get_all().items()} == {
        "rewards": ((1, 1), "float32"),
        "actions": ((1, 7), "float64"),
        "worker_indices": ((1, 1), "int32"),
        "is_truncated": ((1, 1), "bool"),
    }


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"capacity": -1, "buffer_filenames": ["demos.h5"]}, ImportError),
        ({"capacity": -1}, ValueError),
        ({"sampling_cfg": {"type": "TStepTransition", "horizon": 4}}, ValueError),
        ({"sampling_cfg": {"horizon": 4}}, TypeError),
        ({"colour": 1}, TypeError),
    ],
)
def test_what_is_not_supported_is_refused_at_construction(options, error):
    with pytest.raises(error):
        ReplayMemory(**{"capacity": 4} | options)


def test_an_option_for_files_warns_without_them():
    with pytest.warns(UserWarning, match="keys= has no effect"):
        ReplayMemory(4, keys=["obs"])


class Loader:
    """Stands for ManiSkill2-Learn's memory, with three rows in its files."""

    data_size, closed = 3, 0

    def __init__(self, capacity, sampling_cfg, buffer_filenames, deterministic_loading):
        self.capacity = 3 if capacity < 0 else capacity
        self.dynamic_loading, sampling_cfg["no_random"] = self.capacity < 3, deterministic_loading

    def __len__(self):
        return 3

    def get_all(self):
        return rows(0, 3)

    def close(self):
        Loader.closed += 1


def test_files_are_read_by_the_frameworks_loader_and_pushes_follow(monkeypatch):
    monkeypatch.setattr(maniskill_learn, "REPLAYS", {"ReplayMemory": Loader})
    monkeypatch.setattr(maniskill_learn, "GDict", GDict)
    monkeypatch.setattr(Loader, "closed", 0)
    options = {"buffer_filenames": ["demos.h5"], "deterministic_loading": True}
    for capacity, expected in ((-1, [3, 1, 2]), (9, [0, 1, 2, 3])):
        memory = ReplayMemory(capacity, {"with_replacement": False}, **options)
        memory.push_batch(rows(3, 1))
        assert (memory.data_size, serials(memory.sample(len(memory)))) == (3, expected)
    with pytest.raises(ValueError, match="all 3 rows"):
        ReplayMemory(2, **options)
    assert Loader.closed == 3


def test_a_memory_that_cannot_fit_says_so_at_the_first_push():
    with pytest.raises(MemoryError, match="obs/rgb"):
        ReplayMemory(10**13).push_batch(rows(0, 1))


class Cameras(gym.Env):
    """Channels-last RGB-D that tells the worker and the step."""

    action_space = gym.spaces.Box(-1, 1, (7,))
    observation_space = gym.spaces.Dict(
        rgb=gym.spaces.Box(0, 255, (128, 128, 6), np.uint8),
        depth=gym.spaces.Box(0, 255, (128, 128, 2)),
        state=gym.spaces.Box(0, 255, (38,)),
    )

    def reset(self, *, seed=None, options=None):
        self.worker, self.t = self.worker if seed is None else seed, 0
        return self.seen(self.worker, 0), {}

    def step(self, action):
        self.t += 1
        return self.seen(self.worker, self.t), 1.0, False, self.t == 3, {}

    @classmethod
    def seen(cls, worker, t):
        rng, spaces = np.random.default_rng([worker, t]), cls.observation_space.items()
        return {key: rng.integers(0, 255, box.shape).astype(box.dtype) for key, box in spaces}


def test_twelve_workers_fill_it_with_rgbd_in_either_layout():
    memory, workers = ReplayMemory(60, obs=RGBD), np.arange(12)[:, None]
    with VectorEnv([Cameras] * 12, obs=RGBD, num_workers=12) as envs:
        obs, _ = envs.reset(seed=0)
        for t in range(4):
            new_obs, *_, info = envs.step(np.zeros((12, 7), np.float32))
            step = {"obs": obs, "next_obs": with_final_obs(new_obs, info)}
            memory.push_batch(step | {"worker_indices": workers, "t": workers * 0 + t % 3})
            obs = new_obs
    memory.push(
        {"obs": Cameras.seen(5, 1), "next_obs": Cameras.seen(5, 2), "worker_indices": 5, "t": 1}
    )
    (batch,) = memory.mini_batch_sampler(60)
    assert batch["obs"]["rgb"].shape == (49, 6, 128, 128)
    for row, (worker, t) in enumerate(np.hstack([batch["worker_indices"], batch["t"]])):
        for name, seen in (
            ("obs", Cameras.seen(worker, t)),
            ("next_obs", Cameras.seen(worker, t + 1)),
        ):
            assert all(
                (batch[name][key][row] == np.moveaxis(seen[key], -1, 0)).all() for key in RGBD
            )


class GDict:
    def __init__(self, item, faster=False):
        self.memory = item

    def take(self, indices, wrapper):
        return torch.distributions.Normal(self.memory.loc[indices], 1)

    def to_hdf5(self, file):
        file.update(self.memory)


class DictArray(GDict):
    def __init__(self, item, capacity=None, faster=False):
        self.memory, self.capacity = item, capacity


def test_with_the_framework_it_registers_and_speaks_in_dict_arrays(monkeypatch):
    registered = {}
    registry = SimpleNamespace(
        register_module=lambda name, force, module: registered.update({name: module})
    )
    parts = SimpleNamespace(REPLAYS=registry, GDict=GDict, DictArray=DictArray)
    for name in ("maniskill2_learn.env.builder", "maniskill2_learn.utils.data"):
        monkeypatch.setitem(sys.modules, name, parts)
    spec = importlib.util.spec_from_file_location("again", maniskill_learn.__file__)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))

    memory = registered["ObsbufReplayMemory"](capacity=4)
    memory.push_batch(DictArray(rows(0, 4)))
    memory.to_hdf5(file := {}, with_traj_index=True)
    assert serials(file["traj_0"]) == [0, 1, 2, 3]
    memory["old_distribution"] = torch.distributions.Normal(torch.arange(4.0), 1)
    batch = memory.sample(20)
    assert (type(batch), batch.capacity) == (DictArray, 20)
    assert batch.memory["old_distribution"].loc.tolist() == serials(batch.memory)
