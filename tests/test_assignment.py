"""An attribute named like a constructor argument takes effect when it is assigned, or raises."""

import inspect
import pickle

import numpy as np
import pytest

import obsbuf
from obsbuf import (
    ArrayDict,
    Batch,
    CheckedEnv,
    Demos,
    DTypeError,
    Field,
    Mixture,
    On,
    Prioritized,
    ReplayBuffer,
    RolloutBatch,
    RolloutBuffer,
    Schema,
    VectorEnv,
)
from tests.envs import Counter
from tests.support import ROOT

COUNT = Field((), "int64")


def counting(steps=50, capacity=100, **options):
    buffer = ReplayBuffer(capacity, obs=COUNT, action=COUNT, device=None, seed=0, **options)
    for t in range(steps):
        buffer.add([t], [0], [t % 7], [t + 1], [t % 20 == 19], [False])
    return buffer


def assert_same_batch(found, expected):
    for name in ("obs", "next_obs", "reward", "discount", "terminated", "index", "weight"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))


@pytest.mark.parametrize("options", [{}, {"shared": True}, {"sampler": Prioritized()}], ids=str)
@pytest.mark.parametrize(("before", "after"), [(10, 1), (1, 3), (3, 10**12)])
def test_n_step_and_gamma_hold_from_the_next_draw(options, before, after, tmp_path):
    buffer = counting(n_step=before, gamma=0.5, **options)
    twin = counting(n_step=after, gamma=0.9, **options)
    buffer.n_step, buffer.gamma = after, 0.9
    assert (buffer.n_step, buffer.gamma) == (after, 0.9)
    assert_same_batch(batch := buffer.sample(64), twin.sample(64))
    assert_same_batch(buffer.get(batch.index), twin.get(batch.index))
    buffer.save(tmp_path / "b.h5")
    assert_same_batch(ReplayBuffer.load(tmp_path / "b.h5").sample(64), twin.sample(64))


def test_batches_that_prefetch_has_drawn_keep_their_returns():
    buffer, old, new = (counting(n_step=n, gamma=g) for n, g in [(9, 0.5), (9, 0.5), (2, 0.9)])
    batches = buffer.prefetch(4096)
    next(batches)
    buffer.n_step, buffer.gamma = 2, 0.9
    for twin in (old, old, new, new):
        batch = next(batches)
        assert_same_batch(batch, twin.get(batch.index))


def test_each_handle_of_a_shared_buffer_has_its_own_returns():
    buffer = counting(shared=True)
    earlier = pickle.loads(pickle.dumps(buffer))
    buffer.n_step = 3
    later = pickle.loads(pickle.dumps(buffer))
    reaches = [(b.next_obs - b.obs).max() for b in (x.sample(99) for x in (buffer, earlier, later))]
    assert reaches == [3, 1, 3]


def test_a_refused_assignment_changes_nothing():
    buffer = counting(reward=COUNT)
    for name, value, kind in [
        ("n_step", 3, DTypeError),
        ("n_step", 0, ValueError),
        ("n_step", 2.5, TypeError),
        ("gamma", 1.5, ValueError),
    ]:
        with pytest.raises(kind, match="reward" if kind is DTypeError else name):
            setattr(buffer, name, value)
    assert (buffer.n_step, buffer.gamma) == (1, 0.99)
    assert_same_batch(buffer.sample(64), counting(reward=COUNT).sample(64))


def test_gamma_and_lambda_hold_from_the_next_finish():
    rollout = RolloutBuffer(2, obs=COUNT, action=COUNT, gamma=0.1, gae_lambda=0.1, device=None)
    for t in range(2):
        rollout.add([t], [0], [0.0], [False], [False], value=[0.0], log_prob=[0.0])
    rollout.gamma, rollout.gae_lambda = 0.5, 0.25
    rollout.finish([8.0])
    assert next(rollout.sequence_minibatches(1)).returns.tolist() == [[0.5, 4.0]]
    with pytest.raises(ValueError, match="gae_lambda"):
        rollout.gae_lambda = 2


@pytest.mark.parametrize("kind", [ReplayBuffer, RolloutBuffer])
def test_a_subclass_may_keep_attributes_of_its_own(kind):
    class Mine(kind):
        def __init__(self, gamma, seed):
            self.gamma, self.seed = gamma, seed
            super().__init__(9, obs=COUNT, action=COUNT, gamma=self.gamma / 2, seed=seed)
            self.device = "mine"

    mine = Mine(0.5, 3)
    assert (mine.gamma, mine.seed, mine.device) == (0.5, 3, "mine")
    mine.gamma = 0.75
    assert mine.gamma == 0.75


def test_a_mixture_warns_once_if_its_sources_differ_in_gamma():
    first, second = counting(), counting()
    mixture = Mixture({first: 1, second: 1})
    mixture.sample(4)
    second.gamma = 0.5
    with pytest.warns(UserWarning, match=r"differ in gamma, \[0.5, 0.99\]") as said:
        assert mixture.sample(4).discount.min() <= 0.5
    assert said[0].filename == __file__
    mixture.sample(4)
    with Demos.open(ROOT / "tests/data/demos-1.h5") as demos, pytest.warns(match="differ in gamma"):
        Mixture({second: 1, demos: 1})


def examples(folder):
    yield counting()
    yield RolloutBuffer(2, obs=COUNT, action=COUNT)
    yield Mixture({counting(): 1})
    yield from (COUNT, Schema(COUNT), Prioritized(), On("cpu"), ArrayDict.zeros({"a": COUNT}, 2))
    yield from (CheckedEnv(Counter()), obsbuf.Padded.text(4))
    with Demos.open(ROOT / "tests/data/demos-1.h5") as demos, VectorEnv([Counter]) as envs:
        yield from (demos, envs)
    with obsbuf.Recorder(folder, obs=COUNT, action=COUNT) as recorder:
        yield recorder


# These take effect, as the tests above and those of their classes show.
ASSIGNABLE = {
    ReplayBuffer: {"n_step", "gamma"},
    RolloutBuffer: {"gamma", "gae_lambda"},
    Prioritized: {"beta"},
    CheckedEnv: {"env"},  # as in any wrapper
}


def test_every_other_argument_of_every_exported_class_is_refused(tmp_path):
    untried = {each for name in obsbuf.__all__ if isinstance(each := getattr(obsbuf, name), type)}
    untried -= {kind for kind in untried if issubclass(kind, Exception)} | {Batch, RolloutBatch}
    for example in examples(tmp_path):
        untried.remove(kind := type(example))
        names = set(inspect.signature(getattr(kind, "open", kind)).parameters)
        for name in names - ASSIGNABLE.get(kind, set()) - {"options"}:
            with pytest.raises(AttributeError):
                setattr(example, name, None)
    assert not untried
