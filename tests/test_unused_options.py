"""Options and attributes of the contracts and adapters take effect, or say that they cannot."""

import numpy as np
import pytest
import torch
from gymnasium import spaces, vector

from obsbuf import ArrayDict, CheckedEnv, DeviceError, DTypeError, Field, On, Prioritized, Schema
from obsbuf.integrations import cleanrl
from obsbuf.integrations.maniskill_learn import ReplayMemory
from tests.test_advice import CHOICE, COUNT, NO, Still, sb3

STACK = Field("T=2 3", "uint8", history="T")


def sharded():
    pytest.importorskip("ray")
    from obsbuf.integrations.ray import ShardedReplayBuffer

    return ShardedReplayBuffer


def tianshou(*args, **options):
    pytest.importorskip("tianshou")
    from obsbuf.integrations.tianshou import VectorReplayBuffer

    return VectorReplayBuffer(*args, **options)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: COUNT, "shape dtype source lossy device history"),
        (lambda: Schema(COUNT), "fields device unknown"),
        (lambda: On("cpu"), "where"),
        (Prioritized, "alpha eps"),
        (lambda: ArrayDict.zeros({"rgb": COUNT}, 2), "schema batch batch_shape shared rgb"),
        (lambda: CheckedEnv(Still(CHOICE, 0)), "conform finite"),
        (lambda: CheckedEnv(vector.SyncVectorEnv([lambda: Still(CHOICE, 0)])), "conform finite"),
        (lambda: object.__new__(sharded()), "capacity n_step gamma device timeout max_lead"),
        (lambda: sb3().ReplayBuffer(4, CHOICE, CHOICE), "n_steps buffer_size n_envs"),
    ],
)
def test_an_assignment_that_would_be_ignored_raises(make, names):
    made = make()
    for name in names.split():
        with pytest.raises(AttributeError):
            setattr(made, name, 7)


def test_sb3s_discounts_can_be_assigned():
    replay = sb3().ReplayBuffer(4, CHOICE, CHOICE, "cpu", n_steps=2, gamma=0.5)
    rollout = sb3().RolloutBuffer(2, CHOICE, CHOICE, "cpu", gamma=0.5, gae_lambda=1)
    for step in (0, 1):
        replay.add([step], [1], [0], [1.0], NO, [{}])
        rollout.add([0], [0], [1.0], NO, torch.zeros(1), torch.zeros(1))
    replay.gamma = rollout.gamma = 0.25
    rollout.gae_lambda = 0.5
    with pytest.raises(ValueError, match="gamma: expected a number"):
        replay.gamma = None
    assert replay._get_samples(np.array([0])).rewards == 1.25
    rollout.compute_returns_and_advantage(torch.zeros(1), NO)
    assert rollout.returns.ravel().tolist() == [1.125, 1]


def test_torchrls_storage_stays_on_the_cpu():
    pytest.importorskip("torchrl")
    from obsbuf.integrations.torchrl import Storage

    with pytest.raises(DeviceError):
        Storage(2).device = "meta"


@pytest.mark.parametrize(
    "give",
    [
        lambda value: Schema.of(spaces.Box(0, 9, (2, 5, 5), np.uint8), history=value),
        lambda value: COUNT.decode(torch.zeros(()), channels_last=value),
        lambda value: ArrayDict.zeros(COUNT, shared=value),
        lambda value: cleanrl.ReplayBuffer(2, CHOICE, CHOICE, handle_timeout_termination=value),
        lambda value: ReplayMemory(2, {"with_replacement": value}),
        lambda value: tianshou(2, 1, ignore_obs_next=value),
        lambda value: tianshou(2, 1, save_only_last_obs=value),
    ],
)
def test_a_bool_option_refuses_what_would_always_read_as_true(give):
    for value in (0, 1, np.True_):
        give(value)
    for value in ("false", (0, 0)):
        with pytest.raises(TypeError, match="expected True or False"):
            give(value)


def test_options_that_can_do_nothing_warn():
    with pytest.warns(UserWarning, match="history=True has no effect"):
        Schema.of(spaces.Box(0, 255, (84, 84, 4), np.uint8), history=True)
    with pytest.warns(UserWarning, match="history= has no effect"):
        ReplayMemory(2, obs=STACK)
    with pytest.warns(UserWarning, match='unknown="ignore" has no effect'):
        ReplayMemory(2, obs=Schema({"x": COUNT}, unknown="ignore"))


def test_max_lead_alone_warns():
    # Its timeout is refused later, before anything asks for a cluster.
    with (
        pytest.warns(UserWarning, match="max_lead has no"),
        pytest.raises(ValueError, match="timeout"),
    ):
        sharded()(2, obs=COUNT, action=COUNT, shards=1, max_lead=5, timeout=0)


def test_tianshous_free_columns_lose_no_digit():
    buffer = tianshou(4, 1)
    from tianshou.data import Batch

    def add(**policy):
        ended = {"terminated": ~NO, "truncated": NO}
        buffer.add(Batch(obs=[0], obs_next=[0], act=[0], rew=[0.0], policy=policy, **ended))

    add(a=torch.tensor([2049]), b=np.array([2**53 + 1]))
    add(a=torch.tensor([0.5], dtype=torch.float16))
    assert buffer[:].policy.a.tolist() == [2049, 0.5]
    with pytest.raises(DTypeError, match="policy/b"):
        add(b=np.array([0.5]))
    with pytest.raises(DTypeError, match="act"):
        buffer.set_array_at_key(np.array([0.7]), "act", [0])
    buffer.set_array_at_key(np.array([3.0]), "act", [1])
    assert (buffer[:].act.tolist(), buffer[0].policy.b) == ([0, 3], 2**53 + 1)
