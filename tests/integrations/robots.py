"""A batched torch env for rsl_rl, and a runner for it."""

import contextlib
import io

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import DistillationRunner, OnPolicyRunner
from tensordict import TensorDict

OURS = "obsbuf.integrations.rsl_rl:"


class Reach(VecEnv):
    """Move a point to the origin. With `reuses`, every step writes into the same tensors."""

    num_actions, max_episode_length, device, cfg = 2, 7, "cpu", None

    def __init__(self, num_envs=6, *, width=3, reuses=False, keeps_final=False):
        self.num_envs, self.reuses, self.keeps_final = num_envs, reuses, keeps_final
        self.random = torch.Generator().manual_seed(0)
        self.place = torch.randn(num_envs, width, generator=self.random)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.int64)

    def get_observations(self):
        place = self.place if self.reuses else self.place.clone()
        return TensorDict({"policy": place, "extra": place[:, :2].abs()}, [self.num_envs])

    def step(self, actions):
        actions = actions.clamp_(-1, 1) if self.reuses else actions.clamp(-1, 1)
        self.place[:, :2] += 0.3 * actions
        self.episode_length_buf += 1
        distance = self.place[:, :2].norm(dim=1)
        terminated = distance > 2.5
        extras = {"time_outs": (self.episode_length_buf >= self.max_episode_length) & ~terminated}
        if self.keeps_final:
            extras["final_obs"] = self.get_observations().clone()
        dones = terminated | extras["time_outs"]
        self.place[dones] = torch.randn(self.place.shape, generator=self.random)[dones]
        self.episode_length_buf[dones] = 0
        return self.get_observations(), -distance, dones.long(), extras


def runner(env, algorithm, *, rnn=None, steps=10, hidden=(16,), **options):
    """A seeded runner, for an algorithm's `class_name`."""
    model = {"class_name": "MLPModel", "hidden_dims": hidden, "obs_normalization": True}
    if rnn:
        model |= {"class_name": "RNNModel", "rnn_type": rnn, "rnn_hidden_dim": 8}
    policy = model | {"distribution_cfg": {"class_name": "GaussianDistribution"}}
    config = {"num_steps_per_env": steps, "save_interval": 100}
    config["algorithm"] = {"class_name": algorithm, "num_learning_epochs": 2, **options}
    if distils := algorithm.endswith("Distillation"):
        config |= {"student": policy, "teacher": model}
        config["obs_groups"] = {"student": ["policy"], "teacher": ["policy", "extra"]}
    else:
        config |= {"actor": policy, "critic": model}
        config["obs_groups"] = {"actor": ["policy"], "critic": ["policy", "extra"]}
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()):
        made = (DistillationRunner if distils else OnPolicyRunner)(env, config)
    made.alg.teacher_loaded = distils
    return made
