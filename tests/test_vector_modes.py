"""First ready, no workers, and the global generators."""

import functools
import json
import os
import random
import sys
import threading
import time
import traceback
import warnings

import numpy as np
import pytest
from gymnasium.error import ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import SyncVectorEnv

from obsbuf import DTypeError, Field, ShapeError, VectorEnv
from tests.envs import Counter, Robot, Scripted, cartpole
from tests.support import START_METHODS, assert_same, leak_counts, run_script, wait_until

pytestmark = pytest.mark.usefixtures("no_leaks")


def gated(path):
    def wait():
        wait_until(path.exists, "the gate")

    return lambda: Scripted(wait)


def test_ready_gives_the_group_that_has_been_ready_longest(tmp_path):
    gates = [tmp_path / str(env) for env in range(6)]
    with VectorEnv(list(map(gated, gates)), groups=3, num_workers=6) as envs:
        envs.reset()
        with pytest.raises(NoAsyncCallError):
            envs.ready()
        for group in range(3):
            envs.send([0, 0], group)
        for env in (0, 2, 4, 5, 3, 1):
            if env == 5:  # each group has had only one of its two workers finish
                for seconds in (0, 0.1):
                    with pytest.raises(TimeoutError, match="still stepping"):
                        envs.ready(seconds)
            gates[env].touch()
            channel = envs._pool.workers[env].channel
            wait_until(lambda channel=channel: not channel.is_busy, "the step")
        for group in (2, 1, 0):
            assert envs.ready(0) == envs.ready() == group
            envs.recv(group)
        with pytest.raises(ValueError, match="timeout"):
            envs.ready(-1)


def test_ready_sleeps_while_it_waits():
    with VectorEnv([lambda: Scripted(lambda: time.sleep(0.5))] * 4, groups=4) as envs:
        envs.reset()
        for group in range(4):
            envs.send([0], group)
        before = time.thread_time()
        envs.ready()
        assert time.thread_time() - before < 0.05


@pytest.mark.parametrize(
    ("fault", "kind"), [(lambda: os._exit(1), RuntimeError), (lambda: time.sleep(99), TimeoutError)]
)
def test_ready_reports_a_lost_worker_and_the_envs_are_then_closed(fault, kind):
    with VectorEnv([Scripted, lambda: Scripted(fault)], groups=2, timeout=60) as envs:
        envs.reset()
        envs._pool._timeout = 0.3 if kind is TimeoutError else 60  # making them may take longer
        envs.send([0], 1)
        assert not envs.closed
        with pytest.raises(kind, match="env 1"):
            envs.ready()
        assert envs.closed
        with pytest.raises(ClosedEnvironmentError):
            envs.ready()


@pytest.mark.parametrize("mode", ["SameStep", "NextStep", "Disabled"])
@pytest.mark.parametrize(("make", "groups"), [(cartpole, 1), (Robot, 2), (Counter, 1)])
def test_no_workers_give_what_workers_give(make, groups, mode):
    runs = []
    for workers in (0, 2):
        options = {"num_workers": workers, "groups": groups, "autoreset_mode": mode}
        with VectorEnv([make] * 3, **options) as envs:
            runs.append(results := [envs.reset(seed=0)])
            envs.action_space.seed(0)
            for _ in range(45):
                results.append(step := envs.step(envs.action_space.sample()))
                if mode == "Disabled" and (mask := step[2] | step[3]).any():
                    results.append(envs.reset(options={"reset_mask": mask}))
    assert_same(*map(tuple, runs))


def test_without_workers_an_error_is_the_envs_own():
    error, processes = KeyError("mine"), leak_counts()

    def throw():
        raise error

    with VectorEnv([Scripted, lambda: Scripted(throw)], num_workers=0, groups=2) as envs:
        assert envs.call("pid") == (os.getpid(),) * 2
        assert np.ravel(leak_counts())[-1] == np.ravel(processes)[-1]
        envs.reset()
        for group in (1, 0):
            envs.send([0], group)
        assert envs.ready() == 1
        with pytest.raises(KeyError) as caught:
            envs.recv(1)
        assert caught.value is error
        assert (error.args, error.__notes__) == (("mine",), ["In env 1."])
        assert traceback.extract_tb(error.__traceback__)[-1].name == "throw"
        assert envs.recv(envs.ready())[0].shape == (1, 2)
        with pytest.raises(ResetNeeded):
            envs.step([0, 0])
    error.__traceback__ = None


def test_without_workers_a_breakpoint_stops_in_the_env(tmp_path):
    source = """
        import io, sys
        from obsbuf import VectorEnv
        from tests.envs import Scripted

        def step():
            secret = 6 * 7
            breakpoint()
            return None

        sys.stdin = io.StringIO("p secret\\ncontinue\\nquit\\n")
        envs = VectorEnv([lambda: Scripted(step)] * 2, num_workers=0, on_failure="restart")
        envs.reset()
        envs.step([0, 0])
    """
    out, errors = run_script(tmp_path, source, status=1, env={"PYTHONBREAKPOINT": "pdb.set_trace"})
    assert "42" in out
    assert "BdbQuit" in errors


def test_without_workers_envs_are_closed_and_infos_need_not_pickle(tmp_path):
    lock = threading.Lock()
    script = {"on_reset": lambda: (np.zeros(2), {"lock": lock}), "on_close": (tmp_path / "a").touch}
    with pytest.warns(UserWarning, match="timeout= has no effect"):
        envs = VectorEnv([lambda: Scripted(**script)], num_workers=0, timeout=1)
    assert envs.reset()[1]["lock"][0] is lock
    del envs
    assert (tmp_path / "a").exists()


@pytest.mark.parametrize(
    ("obs", "options", "kind"),
    [
        (np.zeros(1, np.float32), {}, ShapeError),
        (np.zeros((1, 2), np.float32), {}, ShapeError),
        (np.array([2**24 + 1, 0], np.int32), {}, DTypeError),
        (np.ma.masked_all(2, np.float32), {}, DTypeError),
        (np.float32([0, np.nan]), {"obs": Field("2", "float32", finite=True)}, DTypeError),
    ],
)
def test_a_plain_step_is_checked_like_any_other(obs, options, kind):
    factories = [lambda: Scripted(lambda: (obs, 1.0, False, False, {}))]
    with VectorEnv(factories, num_workers=0, **options) as envs:
        envs.reset()
        with pytest.raises(kind, match=r"^env 0"):
            envs.step([0])


def test_a_plain_step_may_be_strided():
    obs = np.arange(4, dtype=np.float32)[::-2]
    factories = [lambda: Scripted(lambda: (obs, np.float64(2), False, False, {}))]
    theirs = SyncVectorEnv(factories)
    with VectorEnv(factories, num_workers=0) as envs:
        envs.reset(), theirs.reset()
        assert_same(envs.step([0]), theirs.step([0]))


SEEDED = """
    import json, random, sys
    import numpy as np
    from obsbuf import VectorEnv
    from tests.envs import Scripted

    def draw():
        draws = [random.random(), np.random.random()]
        if sys.argv[3] == "torch":
            import torch
            draws.append(torch.rand(()).item())
        return np.zeros(2), {"draws": np.array(draws), "has torch": "torch" in sys.modules}

    if __name__ == "__main__":
        seed = int(sys.argv[2])
        random.seed(seed), np.random.seed(seed)
        if sys.argv[3] == "torch":
            import torch
            torch.manual_seed(seed)
        factories = [lambda: Scripted(on_reset=draw)] * 2
        with VectorEnv(factories, num_workers=2, context=sys.argv[1]) as envs:
            info = envs.reset()[1]
        assert info["has torch"].any() == (sys.argv[3] == "torch")
        assert np.random.random() == np.random.RandomState(seed).random()
        print(json.dumps(info["draws"].ravel().tolist()))
"""


@pytest.mark.parametrize("uses", ["numpy", pytest.param("torch", marks=pytest.mark.slow)])
def test_a_seeded_script_repeats_under_every_start_method(tmp_path, uses):
    run = functools.partial(run_script, tmp_path, SEEDED)
    first, *others = (json.loads(run(method, 1, uses)[0]) for method in START_METHODS)
    assert all(other == first for other in others)
    reseeded = json.loads(run(START_METHODS[0], 2, uses)[0])
    assert len({*first, *reseeded}) == 2 * len(first)


def torch_draw():
    return sys.modules["torch"].rand(()).item()


@pytest.mark.parametrize(("workers", "count"), [(0, 1), (1, 1), (2, 1), (4, 0)])
@pytest.mark.parametrize(
    ("name", "draw"),
    [
        ("`random`", lambda: random.random()),
        ("NumPy", lambda: np.random.random()),
        ("torch", torch_draw),
    ],
)
def test_a_shared_global_generator_gets_one_warning(name, draw, workers, count):
    if name == "torch":
        pytest.importorskip("torch")
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        with VectorEnv([lambda: Scripted(lambda: draw() and None)] * 4, num_workers=workers) as e:
            e.reset()
            for _ in range(5):
                e.step([0] * 4)
    ours = [str(each.message) for each in said if "obsbuf" in str(each.message)]
    assert [f"of {name}," in each and "num_workers" in each for each in ours] == [True] * count


def test_the_callers_own_draws_get_no_warning_and_a_late_draw_does():
    switch = []
    factories = [lambda: Scripted(lambda: switch and random.random() and None)]
    with VectorEnv(factories, num_workers=0) as envs, warnings.catch_warnings():
        warnings.simplefilter("error")
        envs.reset()
        for _ in range(300):
            envs.step([random.randrange(2)])
        switch.append(True)
        with pytest.raises(UserWarning, match="global generator"):  # noqa: PT012
            for _ in range(1000):
                envs.step([0])


def test_the_first_step_is_watched_however_many_envs_were_made():
    with VectorEnv([lambda: Scripted(lambda: random.random() and None)] * 12, num_workers=0) as e:
        e.reset()
        with pytest.warns(UserWarning, match="global generator"):
            e.step([0] * 12)


def test_resets_do_not_put_off_the_look_at_a_step():
    switch = []
    factories = [lambda: Scripted(lambda: switch and random.random() and None)]
    with VectorEnv(factories, num_workers=0) as envs:
        for _ in range(10):
            envs.reset()
        switch.append(True)
        with pytest.warns(UserWarning, match="global generator"):  # noqa: PT031
            for _ in range(10):
                envs.reset()
                for _ in range(100):
                    envs.step([0])


def test_without_workers_a_close_during_a_step_is_reported_as_such():
    envs = VectorEnv([lambda: Scripted(lambda: envs.close())] * 2, num_workers=0)
    envs.reset()
    with pytest.raises(ClosedEnvironmentError):
        envs.step([0, 0])


@pytest.mark.parametrize(("workers", "groups"), [(0, 1), (0, 2), (1, 1)])
def test_one_env_object_cannot_serve_as_two(workers, groups):
    env = Scripted()
    with pytest.raises(ValueError, match="same env"):
        VectorEnv([lambda: env] * 2, num_workers=workers, groups=groups)


def test_a_reset_clears_a_reward_that_arrives_in_another_layout():
    def step():
        return [0, 0], np.ones((3, 2)), True, False, {}

    reward = Field("A=2 B=3", "float16", source="B A", lossy=True)
    options = {"reward": reward, "autoreset_mode": "NextStep", "num_workers": 0}
    with VectorEnv([lambda: Scripted(step)], **options) as envs:
        envs.reset()
        assert [envs.step([0])[1].sum() for _ in range(12)] == [6, 0] * 6
