"""`integrations.gymnasium.AsyncVectorEnv`, with Gymnasium's own classes as the model."""

import functools
import inspect
import multiprocessing
import os
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

from obsbuf import DTypeError, ShapeError, StructureError
from obsbuf.integrations.gymnasium import AsyncVectorEnv
from tests.envs import Robot, Scripted, cartpole

BOX = spaces.Box(-1, 1, (2,))


class Words(gymnasium.Space):
    def sample(self):
        return f"word {self.np_random.integers(99)}"

    def __eq__(self, other):
        return isinstance(other, Words)


class Sampler(gymnasium.Env):
    """Observes samples of a space, and reports the action that it got. Episodes end at random."""

    def __init__(self, space=BOX, action_space=None):
        self.observation_space, self.action_space = space, action_space or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 1, self.np_random.random() < 0.3, False, {"got": repr(action)}

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()


def assert_same_run(ours, theirs, steps=12):
    for name in ("observation_space", "action_space"):
        assert getattr(ours, name) == getattr(theirs, name)
        assert getattr(ours, f"single_{name}") == getattr(theirs, f"single_{name}")
    assert data_equivalence(ours.reset(seed=3), theirs.reset(seed=3), exact=True)
    theirs.action_space.seed(0)
    for _ in range(steps):
        actions = theirs.action_space.sample()
        found = ours.step(actions)
        assert data_equivalence(found, theirs.step(actions), exact=True)
        if ours.metadata["autoreset_mode"].value == "Disabled" and any(found[2] | found[3]):
            results = [e.reset(options={"reset_mask": found[2] | found[3]}) for e in (ours, theirs)]
            assert data_equivalence(*results, exact=True)


def test_it_has_gymnasiums_arguments():
    theirs = gymnasium.vector.AsyncVectorEnv
    assert issubclass(AsyncVectorEnv, theirs)
    ours = list(inspect.signature(AsyncVectorEnv.__init__).parameters.values())
    for number, given in enumerate(inspect.signature(theirs.__init__).parameters.values()):
        assert (ours[number].name, ours[number].default) == (given.name, given.default)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("workers", [None, 0])
def test_a_run_is_gymnasiums(mode, workers):
    with AsyncVectorEnv([Robot] * 3, autoreset_mode=mode, num_workers=workers) as envs:
        assert_same_run(envs, SyncVectorEnv([Robot] * 3, autoreset_mode=mode), 30)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    "space",
    [
        spaces.Text(6),
        spaces.Dict(view=BOX, mission=Words(), more=spaces.Tuple([spaces.Text(3), BOX])),
        spaces.Graph(BOX, spaces.Discrete(3)),
        spaces.Sequence(BOX, stack=True),
        spaces.OneOf([BOX, spaces.Discrete(3)]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_spaces_without_a_fixed_size_keep_gymnasiums_layout(space, mode):
    factories = [functools.partial(Sampler, space, space)] * 2
    with AsyncVectorEnv(factories, False, autoreset_mode=mode, num_workers=1) as envs:
        assert_same_run(envs, SyncVectorEnv(factories, autoreset_mode=mode))


def test_image_wrappers_see_the_envs_own_layout():
    pytest.importorskip("cv2")
    factories = [functools.partial(Sampler, spaces.Box(0, 255, (12, 16, 3), np.uint8))] * 2

    def wrapped(envs):
        envs = wrappers.GrayscaleObservation(wrappers.ResizeObservation(envs, (6, 8)))
        return wrappers.NormalizeReward(wrappers.NormalizeObservation(envs))

    with AsyncVectorEnv(factories) as envs:
        assert_same_run(wrapped(envs), wrapped(SyncVectorEnv(factories)))


def test_a_final_observation_is_the_envs_own_as_it_was_before_the_reset():
    kept = np.zeros(2)

    def step():
        kept[:] = 5
        return (7, kept), 0, True, False, {}

    def reset():
        kept[:] = 0
        return (1, kept), {}

    space = spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 9, (2,))])
    with AsyncVectorEnv([lambda: Scripted(step, reset, space)], autoreset_mode="SameStep") as envs:
        envs.reset()
        assert data_equivalence(envs.step([0])[4]["final_obs"][0], (7, np.full(2, 5.0)))


@pytest.mark.parametrize(
    ("space", "actions"),
    [
        (BOX, np.full((2, 2), 0.1)),
        (BOX, [[0.1, 0.2], [0.3, 0.4]]),
        (spaces.Box(0, 1, ()), np.array([0.1, 0.2])),
        (spaces.Dict(a=BOX, b=spaces.Discrete(2)), {"a": np.full((2, 2), 0.1), "b": np.arange(2)}),
        (spaces.Tuple([spaces.Discrete(9)] * 2), [np.array([1, 2]), np.array([3, 4])]),
        (spaces.Tuple([spaces.Discrete(9)] * 2), np.array([[1, 2], [3, 4]])),
    ],
)
def test_an_env_gets_the_action_that_gymnasium_gives_it(space, actions):
    factories, got = [functools.partial(Sampler, BOX, space)] * 2, []
    with AsyncVectorEnv(factories) as ours:
        for envs in (ours, SyncVectorEnv(factories)):
            envs.reset()
            got.append(list(envs.step(actions)[4]["got"]))
    assert got[0] == got[1]


@pytest.mark.parametrize(
    ("space", "obs", "kind", "message"),
    [
        (BOX, np.zeros(1), ShapeError, "env 0"),
        (spaces.MultiDiscrete([2, 2]), np.array([0.5, 1]), DTypeError, "env 0"),
        (spaces.Dict(view=BOX, mission=Words()), {"view": [0, 0]}, StructureError, "mission"),
    ],
)
def test_observations_are_checked(space, obs, kind, message):
    factories = [lambda: Scripted(None, lambda: (obs, {}), space)]
    with AsyncVectorEnv(factories, False) as envs, pytest.raises(kind, match=message):
        envs.reset()


def test_what_was_returned_stays_even_without_copy():
    with AsyncVectorEnv([Sampler] * 2, copy=False) as envs:
        envs.reset(seed=0)
        held = [(obs := envs.step([0, 0])[0], obs.copy()) for _ in range(9)]
        assert envs.observations is held[-1][0]
    assert all((obs == copied).all() for obs, copied in held)


def test_calls_out_of_order_are_refused_and_lose_nothing():
    envs = AsyncVectorEnv([cartpole] * 2)
    starts = {"reset": (), "step": ([0, 1],), "call": ("gravity",)}
    for pending, arguments in starts.items():
        getattr(envs, f"{pending}_async")(*arguments)
        for other in starts:
            with pytest.raises(AlreadyPendingCallError) as caught:
                getattr(envs, f"{other}_async")(*starts[other])
            assert caught.value.name == pending
            if other != pending:
                with pytest.raises(NoAsyncCallError):
                    getattr(envs, f"{other}_wait")()
        with pytest.raises(AlreadyPendingCallError):
            envs.set_attr("gravity", 1)
        result = getattr(envs, f"{pending}_wait")()
    assert result == (9.8, 9.8)
    envs.set_attr("gravity", [1, 2])
    assert envs.get_attr("gravity") == (1, 2)
    envs.step_async([0, 0])
    with pytest.warns(UserWarning, match="closed before step_wait"):
        envs.close(terminate=True)
    assert envs.closed
    with pytest.raises(ClosedEnvironmentError):
        envs.reset()


def test_a_wait_that_timed_out_can_be_repeated():
    gate = multiprocessing.Event()
    with AsyncVectorEnv([Scripted, lambda: Scripted(lambda: gate.wait(60) and None)]) as envs:
        envs.reset()
        envs.step_async([0, 0])
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0.01)
        gate.set()
        assert envs.step_wait(60)[0].shape == (2, 2)


def test_an_envs_error_keeps_its_type_and_arguments():
    def fail():
        raise ConnectionRefusedError(111, "the simulator has gone")

    with AsyncVectorEnv([Scripted, lambda: Scripted(fail)]) as envs:
        envs.reset()
        with pytest.raises(ConnectionRefusedError) as caught:
            envs.step([0, 0])
        assert caught.value.errno == 111
        assert "env 1" in caught.value.__notes__[0]
        envs.reset()


def test_each_env_has_a_process_and_max_concurrency_limits_their_steps():
    def step():
        start = time.monotonic()
        time.sleep(0.02)
        return np.zeros(2), 0, False, False, {"span": np.array([start, time.monotonic()])}

    with AsyncVectorEnv([lambda: Scripted(step)] * 3, max_concurrency=1) as envs:
        assert len(set(envs.call("pid")) - {os.getpid()}) == 3
        envs.reset()
        times = np.ravel(sorted(envs.step([0] * 3)[4]["span"].tolist()))
    assert (np.diff(times) >= 0).all()


def test_workers_do_not_take_themselves_for_mpi_ranks(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    with AsyncVectorEnv([lambda: Scripted(None, lambda: ([0, 0], dict(os.environ)))]) as envs:
        assert "OMPI_COMM_WORLD_RANK" not in envs.reset()[1]
    assert "OMPI_COMM_WORLD_RANK" in os.environ


def test_observation_modes():
    factories = [functools.partial(Sampler, spaces.Box(0, high, (2,))) for high in (1, 2)]
    given = spaces.Box(0, 5, (2, 2)), spaces.Box(0, 5, (2,))
    for mode in ("different", given):
        with AsyncVectorEnv(factories, observation_mode=mode) as envs:
            assert_same_run(envs, SyncVectorEnv(factories, observation_mode=mode), 2)


def of(*each):
    return [functools.partial(Sampler, space) for space in each]


@pytest.mark.parametrize(
    ("factories", "options", "kind", "message"),
    [
        (of(BOX, spaces.Box(0, 1, (2,))), {}, RuntimeError, 'env 1.*observation_mode="different"'),
        (of(BOX, spaces.Box(0, 1, (3,))), {"observation_mode": "different"}, RuntimeError, "env 1"),
        ([Sampler, lambda: Sampler(BOX, BOX)], {}, RuntimeError, "env 1: expected the action"),
        (of(Words()), {}, ValueError, "shared_memory=False"),
        (of(BOX), {"observation_mode": "other"}, ValueError, "observation_mode"),
        (of(BOX), {"observation_mode": (BOX, 1)}, TypeError, "observation_mode"),
        (of(BOX), {"max_concurrency": 0}, ValueError, "max_concurrency"),
        (of(BOX), {"max_concurrency": 1.5}, ValueError, "max_concurrency"),
        (of(BOX), {"worker": print}, ValueError, "worker"),
    ],
)
def test_wrong_arguments_raise_gymnasiums_errors_and_leave_no_worker(
    factories, options, kind, message
):
    with pytest.raises(kind, match=message):
        AsyncVectorEnv(factories, **options)
    assert not multiprocessing.active_children()


def test_wrong_calls_raise_gymnasiums_errors():
    with AsyncVectorEnv([Sampler] * 2, num_workers=0) as envs:
        envs.reset()
        for mask, kind in [([1, 0], TypeError), ([True], ValueError), ([False] * 2, ValueError)]:
            with pytest.raises(kind):
                envs.reset(options={"reset_mask": np.array(mask)})
        with pytest.raises(TypeError):
            envs.step(0)
        with pytest.raises(ShapeError):
            envs.step([0])
        with pytest.raises(ValueError, match="step"):
            envs.call("step", 0)
        envs.step([0, 0])


@pytest.mark.slow
def test_spawned_workers():
    with AsyncVectorEnv([Robot] * 2, context="spawn", max_concurrency=1) as envs:
        assert_same_run(envs, SyncVectorEnv([Robot] * 2))
