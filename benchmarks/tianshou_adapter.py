"""obsbuf's vector replay buffer for Tianshou, beside Tianshou's own."""

import dataclasses
import functools
import itertools

import gymnasium
import numpy as np
import torch

from benchmarks.timing import Figure, faster, race, resident_bytes, row
from benchmarks.workloads import ATARI, RGBD, STATE

_ONE_FRAME = {"stack_num": 4, "ignore_obs_next": True, "save_only_last_obs": True}
CASES = [
    ("`state`", dataclasses.replace(STATE, capacity=20_000), {}),  # filled a step at a time
    ("`rgbd`", dataclasses.replace(RGBD, capacity=1_800), {}),
    ("`atari`", dataclasses.replace(ATARI, capacity=16_000), {}),
    ("`atari` with `stack_num=4`", ATARI, _ONE_FRAME),
]


def tianshou_adapter():
    from tianshou.data import VectorReplayBuffer as Theirs

    from obsbuf.integrations.tianshou import VectorReplayBuffer as Ours

    for name, workload, options in CASES:
        size = workload.capacity, workload.envs
        ours = Ours(*size, **(options or {"obs": workload.schema}))
        yield from _rows(name, workload, {"obsbuf": ours, "Tianshou": Theirs(*size, **options)})
    jobs = {"obsbuf": lambda: _train(Ours), "Tianshou": lambda: _train(Theirs)}
    figures = race(jobs, rounds=3)
    yield row("Tianshou DQN, 1,500 CartPole steps", figures, faster(figures, ["Tianshou"], 1))


def _rows(name, workload, buffers):
    from tianshou.data import Batch

    keys = "obs", "act", "rew", "obs_next", "terminated", "truncated"
    steps = [Batch(dict(zip(keys, step, strict=True)), info={}) for step in workload.episode()]

    def add(buffer, source):
        buffer.add(next(source))

    adds = {n: functools.partial(add, b, itertools.cycle(steps)) for n, b in buffers.items()}
    memory = {}
    for each, buffer in buffers.items():
        before = resident_bytes()
        while len(buffer) < workload.capacity:
            adds[each]()
        memory[each] = Figure((resident_bytes() - before) / workload.capacity)
    samples = {n: functools.partial(b.sample, workload.batch) for n, b in buffers.items()}
    for job, contenders in {"add": adds, "sample": samples}.items():
        figures = race(contenders, rounds=9)
        yield row(f"Tianshou {job}, {name}", figures, faster(figures, ["Tianshou"], 1))
    if workload.name != "state":  # too small to measure
        ratio = f"**{memory['obsbuf'].median / memory['Tianshou'].median:.2f}** of Tianshou"
        job = f"Tianshou memory per step, {name}"
        yield row(job, memory, ratio, show=lambda figure: f"{figure.median:,.0f} B")


def _train(kind):
    """Both sides draw the same rows, so these are the same run."""
    from tianshou.algorithm import DQN
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector
    from tianshou.env import DummyVectorEnv
    from tianshou.trainer import OffPolicyTrainerParams
    from tianshou.utils.net.common import Net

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
            epoch_num_steps=1500,
            collection_step_num_env_steps=10,
            update_step_num_gradient_steps_per_sample=0.1,
            batch_size=64,
            show_progress=False,
            verbose=False,
        )
    )
