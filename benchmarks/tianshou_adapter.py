"""obsbuf's vector replay buffer for Tianshou, beside Tianshou's own."""

import functools

import gymnasium
import numpy as np
import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector
from tianshou.data import VectorReplayBuffer as Theirs
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

from benchmarks.contenders import TIANSHOU_ONE_FRAME, memory_per_step, race_call, with_tianshou
from benchmarks.results import Row, faster
from benchmarks.timing import race, sized
from benchmarks.workloads import ATARI, RGBD, STATE
from obsbuf.integrations.tianshou import VectorReplayBuffer as Ours

CASES = [
    ("`state`", STATE.holding(20_000), {}),  # filled a step at a time
    ("`rgbd`", RGBD.holding(1_800), {}),
    ("`atari`", ATARI.holding(16_000), {}),
    ("`atari` with `stack_num=4`", ATARI, TIANSHOU_ONE_FRAME),
]


def tianshou():
    for name, workload, options in CASES:
        ours = options or {"obs": workload.schema}
        makers = {
            "obsbuf": functools.partial(with_tianshou, kind=Ours, **ours),
            "Tianshou": functools.partial(with_tianshou, **options),
        }
        buffers = {side: make(workload) for side, make in makers.items()}
        for call in ("add", "sample"):
            yield Row(f"Tianshou: `{call}`, {name}", race_call(call, buffers))
        buffers.clear()
        if workload.name != "state":  # too small to measure
            figures = {side: memory_per_step(make, workload) for side, make in makers.items()}
            yield Row(f"Tianshou: memory per step, {name}", figures, unit="B")
    figures = race({"obsbuf": lambda: _train(Ours), "Tianshou": lambda: _train(Theirs)}, 3)
    yield Row("Tianshou: DQN on CartPole, 1,500 steps", figures, [faster(1)])


def _train(kind):
    """Both sides draw the same rows, so these are the same run."""
    torch.manual_seed(0)
    np.random.seed(0)
    envs = DummyVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 10)
    envs.seed(0)
    policy = DiscreteQLearningPolicy(
        model=Net(state_shape=4, action_shape=2, hidden_sizes=[64, 64]),
        action_space=gymnasium.spaces.Discrete(2, seed=0),
        eps_training=0.1,
    )
    dqn = DQN(policy=policy, optim=AdamOptimizerFactory(), target_update_freq=100)
    dqn.run_training(
        OffPolicyTrainerParams(
            training_collector=Collector(dqn, envs, kind(20_000, 10), exploration_noise=True),
            max_epochs=1,
            epoch_num_steps=sized(1500, 100),
            collection_step_num_env_steps=10,
            update_step_num_gradient_steps_per_sample=0.1,
            batch_size=64,
            show_progress=False,
            verbose=False,
        )
    )
