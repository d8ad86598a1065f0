"""The dumps of d3rlpy 2, laid out as its source writes them, and of the real Tianshou."""

import h5py
import numpy as np
import pytest

from obsbuf import DemoError, Demos, convert
from tests.demos.files import assert_same_episodes, write

# Tianshou compiles code for these when they are first made.
COMPILED = [pytest.param(k, marks=pytest.mark.slow) for k in ("prioritized", "vector", "cached")]


def d3rlpy(path, count, **changes):
    tree = {"columns": ["observations", "actions", "rewards", "terminated"], "version": "2.1"}
    for n in range(count):
        rows = 100.0 * n + np.arange(3 + n)[:, None]
        tree |= {f"observations_{n}_0": rows, f"observations_{n}_1": -rows, f"actions_{n}": rows}
        tree |= {f"rewards_{n}": rows / 2, f"terminated_{n}": n % 2 == 0}
    tree |= {"num_episodes": count} | changes
    return write(path, {key: value for key, value in tree.items() if value is not None})


def test_d3rlpy(tmp_path):
    demos = Demos.open(d3rlpy(tmp_path / "a.h5", 12))
    assert (demos.format, len(demos), demos.warnings) == ("d3rlpy", 12, [])
    for n, episode in enumerate(demos):
        rows = 100.0 * n + np.arange(3 + n)
        assert np.array_equal(np.hstack(episode.obs), np.stack([rows, -rows], 1))
        assert np.array_equal(episode.reward, rows / 2)
        assert episode.terminated.tolist() == [False] * (2 + n) + [n % 2 == 0]
        assert episode.truncated.tolist() == [False] * (2 + n) + [n % 2 == 1]


@pytest.mark.parametrize("name", ["terminated_1", "actions_1", "observations_1_0"])
def test_an_episode_of_d3rlpy_that_lacks_a_part_is_refused(tmp_path, name):
    with pytest.raises(DemoError, match="episode_1"):
        Demos.open(d3rlpy(tmp_path / "a.h5", 3, **{name: None}))


@pytest.fixture
def data():
    return pytest.importorskip("tianshou.data", reason="needs Tianshou's own writer")


def fill(data, buffer, steps, envs=None):
    """Each action is a serial number, which the step's other values follow from."""
    for t in range(steps):
        ids = [env for env in range(envs or 1) if t % 5 or env != 1]  # env 1 lags
        serial = 1000.0 * np.array(ids) + t + 1
        batch = data.Batch(
            obs={"q": serial[:, None], "name": np.array([None] * len(ids))},
            obs_next={"q": serial[:, None] + 1, "name": np.array([None] * len(ids))},
            act=serial,
            rew=serial / 2,
            terminated=serial % 7 == 0,
            truncated=serial % 11 == 0,
            info={"cost": -serial},
        )
        buffer.add(batch, buffer_ids=ids)
    return buffer


def episodes_of(buffer):
    """By Tianshou's own links from step to step."""
    for index in (every := buffer.sample_indices(0))[buffer.prev(every) == every]:
        chain = [index]
        while (index := buffer.next(index)) != chain[-1]:
            chain.append(index)
        yield np.array(chain)


@pytest.mark.parametrize("steps", [1, 9, 20, 33, 60])
@pytest.mark.parametrize("kind", ["plain", "no obs_next", *COMPILED])
def test_tianshou(tmp_path, data, kind, steps):
    buffer, envs = {
        "plain": lambda: (data.ReplayBuffer(20), None),
        "no obs_next": lambda: (data.ReplayBuffer(20, ignore_obs_next=True), None),
        "prioritized": lambda: (data.PrioritizedReplayBuffer(20, 0.6, 0.4), None),
        "vector": lambda: (data.VectorReplayBuffer(80, 4), 3),
        "cached": lambda: (data.CachedReplayBuffer(data.ReplayBuffer(30), 2, 20), 2),
    }[kind]()
    fill(data, buffer, steps, envs).save_hdf5(path := tmp_path / "a.h5", compression="gzip")
    demos = Demos.open(path)
    assert (demos.format, demos.steps) == ("tianshou", len(buffer))
    assert "left out, as it is pickled: obs/name" in str(demos.warnings)
    for episode, rows in zip(demos, episodes_of(buffer), strict=True):
        serial = buffer.act[rows]
        assert np.array_equal(episode.action, serial)
        assert np.array_equal(episode.obs["q"][: len(rows), 0], serial)
        assert np.array_equal(episode.reward, serial / 2)
        assert np.array_equal(episode.terminated, serial % 7 == 0)
        assert np.array_equal(episode.truncated, serial % 11 == 0)
        assert np.array_equal(episode.extras["info"]["cost"], -serial)
        if kind == "no obs_next":
            assert (len(episode.obs["q"]), episode.next_obs) == (len(rows), None)
        else:
            later = episode.next_obs["q"] if episode.next_obs else episode.obs["q"][1:]
            assert np.array_equal(later[:, 0], serial + 1)


def test_a_wrapped_buffer_is_named_as_such_and_converts(tmp_path, data):
    fill(data, data.ReplayBuffer(20), 31).save_hdf5(path := tmp_path / "a.h5")
    demos = Demos.open(path)
    assert "may be overwritten: episode_0" in str(demos.warnings)
    assert f"still running when the buffer was saved: episode_{len(demos) - 1}" in str(
        demos.warnings
    )
    convert(path, tmp_path / "b.h5")
    assert_same_episodes(Demos.open(tmp_path / "b.h5"), demos)


def test_the_advice_for_stacked_frames_gives_tianshous_stacks(tmp_path, data):
    buffer = data.ReplayBuffer(20, stack_num=3, ignore_obs_next=True, save_only_last_obs=True)
    for t in range(27):
        flags = {"terminated": t % 6 == 5, "truncated": False}
        buffer.add(data.Batch(obs=np.arange(t - 2.0, t + 1)[:, None], act=t, rew=0, **flags))
    buffer.save_hdf5(path := tmp_path / "a.h5")
    demos = Demos.open(path)
    assert 'read={"obs": range(-2, 1)} and pad=True' in str(demos.warnings)
    for episode, rows in zip(demos, episodes_of(buffer), strict=True):
        offsets = np.maximum(np.arange(len(rows))[:, None] + range(-2, 1), 0)
        assert np.array_equal(episode.obs[offsets], buffer[rows].obs)


def test_what_tianshou_pickled_or_miscounted_is_refused(tmp_path, data):
    path = tmp_path / "a.h5"
    buffer = data.ReplayBuffer(4)
    buffer.add(data.Batch(obs=np.array([None]), act=0, rew=0, terminated=False, truncated=False))
    buffer.save_hdf5(path)
    with pytest.raises(DemoError, match="_meta/obs is missing or pickled"):
        Demos.open(path)

    fill(data, data.ReplayBuffer(8), 5).save_hdf5(path)
    (loaded := data.ReplayBuffer.load_hdf5(path)).save_hdf5(path)
    with pytest.raises(DemoError, match=r"size is pickled.*update\(\)"):
        Demos.open(path)
    (copy := data.ReplayBuffer(8)).update(loaded)
    copy.save_hdf5(path)
    with Demos.open(path) as demos:
        assert demos.steps == 5

    with h5py.File(path, "a") as file:
        file.attrs["_size"] = 9
    with pytest.raises(DemoError, match="do not fit its 8 rows"):
        Demos.open(path)


def test_an_empty_buffer_has_no_episodes(tmp_path, data):
    data.ReplayBuffer(8).save_hdf5(tmp_path / "a.h5")
    assert len(Demos.open(tmp_path / "a.h5")) == 0
