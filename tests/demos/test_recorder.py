import os
import pickle
import signal
import threading
import tracemalloc

import gymnasium
import numpy as np
import pytest

from obsbuf import (
    ContractError,
    DemoError,
    Demos,
    Field,
    Recorder,
    ReplayBuffer,
    Schema,
    ShapeError,
    convert,
    with_final_obs,
)
from obsbuf._datasets import spool
from obsbuf._datasets.writers import native
from tests.demos.files import assert_same_episodes, demo, frames, robomimic, run
from tests.support import assert_same, in_fork

SERIAL = Field((), "int64")


def recorder(path, **options):
    return Recorder(path, obs=SERIAL, action=SERIAL, **options)


def add(into, serial, end=False, **options):
    into.add([serial], [serial], [0.5], [serial + 1], [end], [False], **options)


def actions(path):
    with Demos.open(path) as demos:
        return [episode.action.tolist() for episode in demos]


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.filterwarnings("ignore:obsbuf. the (obs of env|rows that)")
def test_the_folder_always_holds_just_the_finished_episodes(tmp_path, monkeypatch, mode, seed):
    monkeypatch.setattr(spool, "_MOST_ROWS", 2 + seed)
    rng, running, awaits, finished = np.random.default_rng(seed), [[], [], []], [False] * 3, []
    serials, stream = [0, 1000, 2000], recorder(tmp_path, num_envs=3, autoreset_mode=mode)

    def finish(env, **last):
        if rows := running[env]:
            finished.append([*rows[:-1], rows[-1] | last])
        running[env] = []

    for _ in range(80):
        envs = rng.permutation(3)[: rng.integers(4)].tolist()
        if (call := rng.choice(["add", "end", "discard"], p=[0.9, 0.05, 0.05])) == "end":
            stream.end(envs, success=True)
            for env in envs:
                finish(env, truncated=True, success=True)
        elif call == "discard":
            stream.discard(envs)
            running = [[] if env in envs else rows for env, rows in enumerate(running)]
        else:
            jumps, drops, ends, timeouts = rng.random((4, len(envs))) < 0.05
            obs, wins = np.take(serials, envs) + 5 * jumps, rng.random(len(envs)) < 0.5
            tasks = [f"task {serial}" for serial in obs]
            marks = {"success": wins, "task": tasks, "keep": ~drops}
            stream.add(obs, -obs, obs / 2, obs + 1, ends, timeouts, envs=envs, **marks)
            for row, env in enumerate(envs):
                serials[env] = obs[row] + 1
                if jumps[row] or drops[row]:
                    finish(env)
                if drops[row] or awaits[env]:
                    awaits[env] = False
                    continue
                flags = {"terminated": ends[row], "truncated": timeouts[row]}
                running[env].append({"obs": obs[row], "success": wins[row], **flags})
                if any(flags.values()):
                    finish(env)
                    awaits[env] = mode == "NextStep"
    with Demos.open(tmp_path) as demos:
        found = {episode.obs[0]: episode for episode in demos}
        assert len(demos) == len(finished) > 5
        assert not demos.warnings
    for rows in finished:
        episode, obs = found[rows[0]["obs"]], np.array([row["obs"] for row in rows])
        assert episode.obs.tolist() == [*obs, obs[-1] + 1]
        assert (episode.action.tolist(), episode.reward.tolist()) == ([*-obs], [*obs / 2])
        for name in ("terminated", "truncated"):
            assert getattr(episode, name).tolist() == [row[name] for row in rows]
        assert (episode.success, episode.task) == (rows[-1]["success"], f"task {obs[-1]}")


def test_a_real_env_is_recorded_as_a_buffer_stores_it(tmp_path):
    envs = gymnasium.make_vec("CartPole-v1", 1, "sync")
    declared = {"obs": envs.single_observation_space, "action": envs.single_action_space}
    declared["autoreset_mode"] = envs.metadata["autoreset_mode"]
    buffer, (obs, _) = ReplayBuffer(99, **declared, device=None), envs.reset(seed=0)
    with Recorder(tmp_path, **declared) as stream:
        for _ in range(40):
            next_obs, reward, terminated, truncated, _ = envs.step([1])
            for each in (stream, buffer):
                each.add(obs, [1], reward, next_obs, terminated, truncated)
            obs = next_obs
        stream.end()
    demos = Demos.open(tmp_path, device=None)
    (stored,) = buffer._transitions()
    recorded = demos.get(np.arange(demos.steps))
    assert len(demos) > 3
    for part in ("obs", "next_obs", "terminated", "reward"):
        assert_same(getattr(recorded, part), stored[part])


@pytest.mark.parametrize("declared", ["SameStep", "NextStep"])
@pytest.mark.parametrize("real", ["SameStep", "NextStep"])
def test_the_wrong_autoreset_mode_is_one_warning(tmp_path, recwarn, real, declared):
    envs = gymnasium.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": real})
    spaces = {"obs": envs.single_observation_space, "action": envs.single_action_space}
    obs, _ = envs.reset(seed=0)
    with Recorder(tmp_path, **spaces, num_envs=3, autoreset_mode=declared) as stream:
        for _ in range(35):
            following, reward, terminated, truncated, info = envs.step([1] * 3)
            final = with_final_obs(following, info)
            stream.add(obs, [1] * 3, reward, final, terminated, truncated)
            obs = following
    texts = [str(each.message) for each in recwarn]
    assert len(texts) == (real != declared)
    assert all(f"the env resets on the {real[:4].lower()} step" in text for text in texts)


def test_nests_are_conformed_and_keep_their_schema(tmp_path):
    obs = Schema({"rgb": Field("C=3 H=8 W=10", "uint8"), "pair": (SERIAL, Field("2", "float32"))})
    declared = {"obs": obs, "action": SERIAL, "extras": {"human": Field((), "bool")}}
    now, later = ({"rgb": frames([t]), "pair": ([t], np.full((1, 2), t / 2))} for t in (0, 1))
    with Recorder(tmp_path, **declared) as stream:
        stream.add(now, [3], [1], later, [True], [False], extras={"human": [True]}, task="a\nb")
    demos = Demos.open(tmp_path)
    assert (demos.schema, demos[0].task, demos[0].success) == (obs, "a\nb", None)
    assert_same(demos[0].obs["rgb"], frames([0, 1]).transpose(0, 3, 1, 2))
    assert_same(demos[0].obs["pair"][1], np.array([[0, 0], [0.5, 0.5]], "f4"))
    assert_same(demos[0].extras, {"human": np.array([True])})
    assert os.path.dirname(demos[0].source) == str(tmp_path)  # noqa: PTH120


def test_a_recording_opens_at_any_time_and_is_continued(tmp_path):
    with recorder(path := tmp_path / "new" / "runs") as stream:
        assert actions(path) == []
        add(stream, 1, True)
        sent = pickle.dumps(Demos.open(path))
        add(stream, 5)
        assert actions(path) == [[1]]
    with recorder(path) as stream, recorder(path) as other:
        add(stream, 7, True)
        add(other, 8, True)
        add(stream, 9, True)
    found = actions(path)
    assert (found[0], sorted(found[1:3]), found[3:]) == ([1], [[7], [8]], [[9]])
    assert len(pickle.loads(sent)) == 1  # as in a worker of a DataLoader that starts later
    assert "episodes    4" in run("inspect", path).output
    with pytest.raises(ValueError, match="closed"):
        add(stream, 1)
    with pytest.raises(DemoError, match="recorded with another action"):
        Recorder(path, obs=SERIAL, action=Field((), "float32"))


def test_only_successful_episodes_are_kept_if_asked(tmp_path):
    with recorder(tmp_path, successful=True) as stream:
        add(stream, 1, success=True)
        add(stream, 2, True, success=False)
        add(stream, 4, True, success=[1])
        add(stream, 6, success=False)
        stream.end(success=True)
        with pytest.warns(UserWarning, match="has no success="):
            add(stream, 8, True)
        add(stream, 9, success=True)
    assert actions(tmp_path) == [[4], [6]]


@pytest.mark.parametrize(
    "fault",
    [{"success": [0.5]}, {"success": [1, 1]}, {"task": 3}, {"task": ["a", "b"]}, {"keep": [2]}],
)
def test_a_refused_step_changes_nothing(tmp_path, fault):
    with recorder(tmp_path) as stream:
        add(stream, 1)
        with pytest.raises(ContractError, match=next(iter(fault))):
            add(stream, 9, True, **fault)
        with pytest.raises(ShapeError, match="next_obs"):
            stream.add([2], [2], [0], [[3, 3]], [True], [False])
        add(stream, 2, True)
    assert actions(tmp_path) == [[1, 2]]


def test_a_reset_without_a_flag_is_a_warning_and_a_new_episode(tmp_path):
    with recorder(tmp_path) as stream:
        add(stream, 1)
        with pytest.warns(UserWarning, match="not its previous next_obs"):
            add(stream, 7, True)
    assert actions(tmp_path) == [[1], [7]]


def test_other_data_is_not_recorded_over(tmp_path):
    file = robomimic(tmp_path / "demo.hdf5", demo(0, 2))
    faults = {tmp_path: "holds other data", file: "is a file", tmp_path / "a.zarr": "not Zarr"}
    for path, text in faults.items():
        with pytest.raises(DemoError, match=text):
            recorder(path)
    assert list(tmp_path.iterdir()) == [file]


def test_a_conversion_beside_its_inputs_is_a_warning(tmp_path):
    with recorder(tmp_path) as stream:
        add(stream, 1, True)
    convert(tmp_path, tmp_path / "all.h5")
    with pytest.warns(UserWarning, match="episodes come twice.*: all.h5"):
        demos = Demos.open(tmp_path)
    with pytest.raises(TypeError, match="found a Demos"):
        convert(demos, tmp_path / "again.h5")


def test_a_long_episode_takes_bounded_memory(tmp_path):
    field, steps = Field("H=256 W=256 C=4", "uint8"), 500  # 131 MB
    tracemalloc.start()
    try:
        with Recorder(tmp_path, obs=field, action=SERIAL) as stream:
            for t in range(steps):
                now, later = (np.full((1, *field.shape), n % 256, "u1") for n in (t, t + 1))
                stream.add(now, [t], [0], later, [t == steps - 1], [False])
        # 16 MiB each: the ring, two blocks being read back, and what waits for slow threads.
        assert tracemalloc.get_traced_memory()[1] < 5 * 2**24
    finally:
        tracemalloc.stop()
    batch = Demos.open(tmp_path, device=None).get(np.arange(0, steps, 7))
    assert (batch.next_obs == (batch.action[:, None, None, None] + 1) % 256).all()


def test_ctrl_c_while_an_episode_is_written_does_not_lose_it(tmp_path, monkeypatch):
    def write(*arguments, real=native.write):
        signal.raise_signal(signal.SIGINT)
        real(*arguments)

    with recorder(tmp_path) as stream:
        monkeypatch.setattr(native, "write", write)
        with pytest.raises(KeyboardInterrupt):
            add(stream, 1, True)
        stream.end()
    assert actions(tmp_path) == [[1]]


def test_threads_may_share_a_recorder_and_a_fork_may_not(tmp_path):
    def record(env):
        for t in range(12):
            add(stream, 100 * env + t, t % 4 == 3, envs=[env])

    def in_child():
        with pytest.raises(RuntimeError, match="another process"):
            add(stream, 0, envs=[0])
        return 0

    with recorder(tmp_path, num_envs=3) as stream:
        assert in_fork(in_child) == 0
        threads = [threading.Thread(target=record, args=(env,)) for env in range(3)]
        for action in (threading.Thread.start, threading.Thread.join):
            [*map(action, threads)]
    starts = [100 * env + t for env in range(3) for t in (0, 4, 8)]
    assert sorted(actions(tmp_path)) == [list(range(start, start + 4)) for start in starts]


def test_rollouts_merge_with_demonstrations_of_their_schema(tmp_path):
    human = robomimic(tmp_path / "human.hdf5", demo(0, 4))
    demos = Demos.open(human)
    with Recorder(tmp_path / "runs", obs=demos.schema, action=demos.action_schema) as stream:
        now, later = ({"pos": np.full((1, 2), t)} for t in (7.0, 8.0))
        stream.add(now, [[7.0]], [1.0], later, [True], [False], task="lift")
    inputs, fills = [human, tmp_path / "runs"], {"terminated": False, "truncated": False}
    with pytest.raises(DemoError, match=r"pass reward=0\.0 .* and truncated=False"):
        Demos.open(inputs)
    with pytest.raises(DemoError, match="drop_last=True"):
        Demos.open(inputs, reward=0.0, **fills)
    convert(inputs, tmp_path / "all.h5", reward=0.0, drop_last=True, **fills)
    merged = Demos.open(tmp_path / "all.h5")
    assert [(e.action.ravel().tolist(), e.task) for e in merged] == [
        ([0, 1, 2], None),
        ([7], "lift"),
    ]
    assert_same_episodes(merged.select([1]), Demos.open(tmp_path / "runs"))
    assert [e.source for e in merged] == [str(human), Demos.open(inputs[1])[0].source]
