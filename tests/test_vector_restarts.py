"""`on_failure="restart"`. tests/stress/test_restarts.py has the campaign."""

import functools
import os
import signal
import time

import numpy as np
import pytest
from gymnasium.error import ClosedEnvironmentError, ResetNeeded

from obsbuf import ShapeError, VectorEnv
from tests.envs import Fragile, Scripted, WithSimulator
from tests.support import START_METHODS, is_running, linux_only, wait_until

pytestmark = [
    pytest.mark.usefixtures("no_leaks"),
    pytest.mark.filterwarnings("ignore:obsbuf. envs .* were made again"),
]
MODES = ["SameStep", "NextStep", "Disabled"]


def fragile(count=4, folder=None, length=99, **options):
    factories = [functools.partial(Fragile, n, length, folder) for n in range(count)]
    return VectorEnv(factories, on_failure="restart", **{"num_workers": 2} | options)


def failing(env, way, count=4):
    return [Fragile.WAYS.index(way) * (each == env) for each in range(count)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("way", "options", "lost", "cause"),
    [
        ("raise", {}, [3], "the simulator has gone"),
        ("raise", {"num_workers": 0}, [3], "the simulator has gone"),
        ("raise", {"num_workers": 0, "groups": 2}, [3], "the simulator has gone"),
        ("kill", {}, [2, 3], "killed by SIGKILL.* env 3"),
        ("exit", {"groups": 2}, [2, 3], "status 3"),
    ],
)
def test_only_the_failed_rows_start_again(mode, way, options, lost, cause):
    with fragile(autoreset_mode=mode, **options) as envs:
        first, info = envs.reset(seed=0)
        assert not info["restarted"].any()
        envs.step([0] * 4)
        with pytest.warns(UserWarning, match=rf'(?s)envs \{lost}.*keep=~info\["restarted.*{cause}'):
            obs, reward, terminated, truncated, info = envs.step(failing(3, way))
        mask = np.isin(range(4), lost)
        assert info["restarted"].tolist() == truncated.tolist() == mask.tolist()
        assert obs[:, 2].tolist() == reward.tolist() == (2 * ~mask).tolist()
        assert (obs[:, 1] != first[:, 1]).tolist() == mask.tolist()
        assert info["_steps"].tolist() == (~mask).tolist()
        assert not terminated.any()
        assert "final_obs" not in info

        after, _, _, truncated, info = envs.step([0] * 4)
        assert (after - obs).tolist() == [[0, 0, 1]] * 4
        assert not (info["restarted"] | truncated).any()
        assert not envs.closed
    assert envs.closed


class Numbered(Fragile):
    """Its resets and steps have the same keys in their infos, as Atari's do."""

    def reset(self, **arguments):
        return super().reset(**arguments)[0], self.info()

    def step(self, action):
        return *super().step(action)[:4], self.info()

    def info(self):
        return {"number": self.number, "inner": {"half": self.number / 2}}


@pytest.mark.parametrize(
    ("way", "options"),
    [("raise", {"num_workers": 0}), ("raise", {"num_workers": 0, "groups": 2}), ("exit", {})],
)
def test_each_info_stays_in_its_own_row(tmp_path, way, options):
    factories = [functools.partial(Numbered, n, 99, tmp_path) for n in range(4)]
    with VectorEnv(factories, on_failure="restart", **{"num_workers": 2} | options) as envs:
        (tmp_path / "reset-0").write_text(way)
        for info in (envs.reset()[1], envs.step(failing(0, way))[4]):
            assert info["restarted"][0]
            assert info["number"].tolist() == [0, 1, 2, 3]
            assert info["inner"]["half"].tolist() == [0, 0.5, 1, 1.5]


@pytest.mark.parametrize("way", ["raise", "kill"])
@pytest.mark.parametrize("mode", MODES[:2])
def test_an_env_may_fail_in_its_autoreset_and_then_in_being_made(tmp_path, mode, way):
    with fragile(2, tmp_path, length=2, autoreset_mode=mode) as envs:
        envs.reset()
        for name in ("reset-1", "make-1"):
            (tmp_path / name).write_text(way)
        for _ in range(2 if mode == "SameStep" else 3):
            obs, reward, terminated, truncated, info = envs.step([0, 0])
        assert info["restarted"].tolist() == [False, True]
        assert (obs[1, 2], reward[1], terminated[1], truncated[1]) == (0, 0, False, True)
        assert not info.get("_final_obs", [True, False])[1]
        assert envs.step([0, 0])[0][:, 2].tolist() == [1, 1]


@pytest.mark.parametrize("way", ["raise", "kill"])
def test_a_reset_that_fails_is_made_again_with_its_seed_and_options(tmp_path, way):
    with fragile(folder=tmp_path) as envs:
        expected, _ = envs.reset(seed=5)
        (tmp_path / "reset-2").write_text(way)
        obs, info = envs.reset(seed=5, options={"hard": 1})
        assert obs.tolist() == expected.tolist()
        assert info["options"].tolist() == ["{'hard': 1}"] * 4
        assert info["restarted"].tolist() == [False, False, True, way == "kill"]
        assert not envs.step([0] * 4)[4]["restarted"].any()


def test_an_episode_that_another_envs_reset_cost_is_cut_by_the_next_step(tmp_path):
    with fragile(folder=tmp_path, autoreset_mode="Disabled") as envs:
        envs.reset()
        envs.step([0] * 4)
        (tmp_path / "reset-2").write_text("kill")
        obs, _ = envs.reset(options={"reset_mask": [False, False, True, False]})
        assert obs[:, 2].tolist() == [1, 1, 0, 0]
        obs, *_, info = envs.step([0] * 4)
        assert obs[:, 2].tolist() == [2, 2, 1, 0]
        assert info["restarted"].tolist() == [False, False, False, True]


@pytest.mark.parametrize(("way", "workers"), [("raise", 0), ("raise", 2), ("exit", 2)])
def test_the_third_failure_with_no_good_step_between_is_raised(way, workers):
    with fragile(num_workers=workers) as envs:
        envs.reset()
        for env in (3, 3, None, 3, 3):
            envs.step(failing(env, way))
        with pytest.raises((OSError, RuntimeError), match=r"Env 3 has failed 3 times"):
            envs.step(failing(3, way))
        assert envs.closed == (way == "exit")
        with pytest.raises(ClosedEnvironmentError if envs.closed else ResetNeeded):
            envs.step([0] * 4)
        if not envs.closed:
            envs.reset()
            assert envs.step([0] * 4)[0][:, 2].tolist() == [1] * 4


def test_an_env_is_not_blamed_for_its_neighbours():
    with fragile(3, num_workers=1) as envs:
        envs.reset()
        for env in (0, 1, 2, 0, 1, 2):
            assert envs.step(failing(env, "exit", 3))[4]["restarted"].all()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_broken_contract_and_a_wrong_call_are_still_raised(workers):
    factories = [lambda: Scripted(lambda: (np.zeros(3), 0, False, False, {}))]
    with VectorEnv(factories, on_failure="restart", num_workers=workers) as envs:
        with pytest.raises(ResetNeeded):
            envs.step([0])
        envs.reset()
        with pytest.raises(AttributeError, match="nothing"):
            envs.get_attr("nothing")
        with pytest.raises(ShapeError, match=r"^env 0: "):
            envs.step([0])


def test_a_hung_group_is_found_while_the_other_is_always_ready():
    with fragile(2, groups=2, length=-1, timeout=60) as envs:
        envs.reset()
        envs._pool._timeout = 1  # making the envs may take longer
        envs.send(failing(0, "hang", 1), 0)
        envs.send([0], 1)
        steps = 0
        while envs.ready() == 1:
            steps += 1
            assert envs.recv(1)[0][0, 2] == steps
            envs.send([0], 1)
            time.sleep(0.005)
        envs._pool._timeout = 60
        with pytest.warns(UserWarning, match="did not finish step within the timeout"):
            assert envs.recv(0)[4]["restarted"].tolist() == [True]
        assert steps > 0


def test_a_worker_that_is_lost_in_a_call_is_replaced_by_the_next_step():
    with fragile(2) as envs:
        envs.reset()
        os.kill(envs.call("pid")[1], signal.SIGKILL)
        with pytest.raises(RuntimeError, match=r"env 1 was killed.* next step"):
            envs.call("pid")
        assert envs.step([0, 0])[4]["restarted"].tolist() == [False, True]
        assert len(envs.call("pid")) == 2


@linux_only
def test_a_lost_workers_simulator_ends():
    with VectorEnv([WithSimulator], on_failure="restart") as envs:
        envs.reset()
        ((worker, simulator),) = envs.get_attr("pids")
        os.kill(worker, signal.SIGKILL)
        assert envs.step([0])[4]["restarted"].all()
        wait_until(lambda: not is_running(simulator), "the simulator to end")


@pytest.mark.parametrize(
    "method",
    [pytest.param(each, marks=[pytest.mark.slow] * (each != "fork")) for each in START_METHODS],
)
def test_a_seeded_run_with_restarts_repeats_and_no_episode_does(method):
    runs = []
    for way, options in [("raise", {"num_workers": 0}), ("kill", {"context": method})]:
        with fragile(1, **options) as envs:
            episodes = [envs.reset(seed=1)[0][0, 1]]
            for _ in range(3):
                episodes.append(envs.step(failing(0, way, 1))[0][0, 1])
                envs.step([0])
        runs.append(episodes)
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 4


def test_restarts_change_no_held_observation_and_cost_no_slot():
    with fragile(1, device="cpu") as envs:
        held = [envs.reset()[0]]
        for action in (0, 3, 0, 3, 0):
            held = [*held[-1:], envs.step([action])[0]]
            assert held[0][0, 2] != held[1][0, 2]
        assert len(envs._groups[0]._slots._roots) == 4
