"""PPO mixed with demonstrations, on two RGB-D cameras in 12 workers: `python examples/dapg.py`.

This is ManiSkill2-Learn's DAPG set-up, with a toy env in place of the simulator. The demonstrations
stay on disk, so `--episodes` changes the size of a file and not the memory that training takes.
"""

import argparse
import resource
import tempfile
from pathlib import Path

import gymnasium
import h5py
import numpy as np
from gymnasium.spaces import Box, Dict

from obsbuf import Demos, Field, RolloutBuffer, Schema, VectorEnv, convert, with_final_obs

SCHEMA = Schema(
    {
        "rgb": Field("C=6 H=128 W=128", "uint8"),
        "depth": Field("C=2 H=128 W=128", "float16", lossy=True),
        "state": Field("2", "float32"),
    }
)
CAMERAS = ("hand_camera", "base_camera")
EPISODE_STEPS, ROLLOUT_STEPS, BATCH_SIZE, DEMO_BATCH_SIZE = 20, 40, 60, 32
LEARNING_RATE, CLIP, DEMO_WEIGHT, NOISE = 3e-4, 0.2, 1.0, 0.5


class Reach(gymnasium.Env):
    """Move to a goal that only the cameras show. Frames are channels-last, as simulators give."""

    observation_space = Dict(
        rgb=Box(0, 255, (128, 128, 6), np.uint8),
        depth=Box(0, 2, (128, 128, 2), np.float32),
        state=Box(-1, 1, (2,), np.float32),
    )
    action_space = Box(-np.inf, np.inf, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hand, self.goal, self.steps = np.zeros(2), self.np_random.uniform(-0.8, 0.8, 2), 0
        return self.observe(), {}

    def step(self, action):
        self.hand = np.clip(self.hand + 0.1 * np.clip(action, -1, 1), -1, 1)
        self.steps += 1
        reward = -float(np.linalg.norm(self.goal - self.hand))
        return self.observe(), reward, False, self.steps == EPISODE_STEPS, {}

    def observe(self):
        rgb, depth = np.zeros((128, 128, 6), np.uint8), np.ones((128, 128, 2), np.float32)
        for camera, point in enumerate([(self.goal - self.hand) / 2, self.goal]):
            y, x = (56 + 56 * point).astype(int)
            rgb[y : y + 16, x : x + 16, 3 * camera], depth[y : y + 16, x : x + 16, camera] = (
                255,
                0.5,
            )
        return {"rgb": rgb, "depth": depth, "state": self.hand.astype(np.float32)}


def record(path, episodes):
    """An expert's episodes, laid out as ManiSkill 3 records them."""
    env = Reach()
    with h5py.File(path, "w") as file:
        for number in range(episodes):
            seen, actions = [env.reset(seed=number)[0]], []
            for _ in range(EPISODE_STEPS):
                actions.append(np.clip(10 * (env.goal - env.hand), -1, 1).astype(np.float32))
                seen.append(env.step(actions[-1])[0])
            group = file.create_group(f"traj_{number}")
            group["actions"], group["terminated"] = actions, np.zeros(EPISODE_STEPS, bool)
            group["obs/agent/qpos"] = [obs["state"] for obs in seen]
            for key in ("rgb", "depth"):
                halves = np.split(np.stack([obs[key] for obs in seen]), 2, axis=-1)
                for camera, half in zip(CAMERAS, halves, strict=True):
                    name = f"obs/sensor_data/{camera}/{key}"
                    group.create_dataset(name, data=half, compression="gzip")


def train(envs, demos, updates, device):
    import torch  # here, so that the workers, which import this file, stay small
    from torch import nn

    eyes = nn.Sequential(
        nn.Conv2d(8, 16, 8, 8), nn.ReLU(), nn.Conv2d(16, 16, 4, 2), nn.ReLU(), nn.Flatten()
    )
    head = nn.Sequential(nn.Linear(16 * 7 * 7 + 2, 128), nn.ReLU(), nn.Linear(128, 3))
    model = nn.ModuleList([eyes, head]).to(device)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)

    def policy_and_value(obs):
        pixels = torch.cat([obs["rgb"] / 255, 1 - obs["depth"].float()], 1)
        output = head(torch.cat([eyes(pixels), obs["state"]], 1))
        noisy = torch.distributions.Normal(output[:, :2], NOISE)
        return torch.distributions.Independent(noisy, 1), output[:, 2]

    action, count = envs.single_action_space, envs.num_envs
    rollout = RolloutBuffer(ROLLOUT_STEPS, obs=SCHEMA, action=action, num_envs=count, device=device)
    obs, _ = envs.reset(seed=0)
    for update in range(1, updates + 1):
        rewards = 0
        with torch.no_grad():
            for _ in range(ROLLOUT_STEPS):
                policy, value = policy_and_value(obs)
                action = policy.sample()
                new_obs, reward, *flags, info = envs.step(action)
                final = (
                    policy_and_value(with_final_obs(new_obs, info))[1] if flags[1].any() else None
                )
                guesses = {
                    "value": value,
                    "log_prob": policy.log_prob(action),
                    "final_value": final,
                }
                rollout.add(obs, action, reward, *flags, **guesses)
                obs, rewards = new_obs, rewards + float(reward.mean())
            rollout.finish(policy_and_value(obs)[1])
        for batch in rollout.minibatches(BATCH_SIZE):
            policy, value = policy_and_value(batch.obs)
            advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
            ratio = (policy.log_prob(batch.action) - batch.log_prob).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
            shown = demos.sample(DEMO_BATCH_SIZE, next_obs=False)
            imitation = -policy_and_value(shown.obs)[0].log_prob(shown.action).mean()
            optimizer.zero_grad()
            (
                DEMO_WEIGHT * imitation - gain + (value - batch.returns).square().mean() / 20
            ).backward()
            optimizer.step()
        rollout.clear()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6  # on Linux
        distance = -rewards / ROLLOUT_STEPS
        print(f"update {update}  mean distance {distance:.2f}  peak {peak:.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=12)
    parser.add_argument("--updates", type=int, default=30)
    parser.add_argument("--episodes", type=int, default=100, help="demonstrations to record")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    workers, device = options.workers, options.device
    fields = {key: [f"sensor_data/{c}/{key}" for c in CAMERAS] for key in ("rgb", "depth")}
    with tempfile.TemporaryDirectory() as folder:
        recorded, converted = Path(folder, "trajectory.h5"), Path(folder, "demos.h5")
        record(recorded, options.episodes)
        convert(recorded, converted, obs=SCHEMA, fields=fields | {"state": "agent/qpos"})
        with (
            VectorEnv([Reach] * workers, obs=SCHEMA, num_workers=workers, device=device) as envs,
            Demos.open(converted, device=device, seed=0) as demos,
        ):
            train(envs, demos, options.updates, device)


if __name__ == "__main__":
    main()
