"""PPO on CartPole: `python examples/ppo.py`. It stops once the last 100 episodes average 475."""

import argparse
import statistics
import time
from collections import deque

import gymnasium
import torch
from torch import nn
from torch.distributions import Categorical

from obsbuf import RolloutBuffer, VectorEnv, with_final_obs

ENVS, ROLLOUT_STEPS, EPOCHS, BATCH_SIZE = 8, 128, 10, 256
LEARNING_RATE, CLIP, GAMMA, GAE_LAMBDA = 1e-3, 0.2, 0.98, 0.8
SOLVED = 475


def make_env():
    return gymnasium.make("CartPole-v1")


def network(outputs):
    layers = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


def learn(rollout, actor, critic, optimizer):
    for _ in range(EPOCHS):
        for batch in rollout.minibatches(BATCH_SIZE):
            advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
            log_prob = Categorical(logits=actor(batch.obs)).log_prob(batch.action)
            ratio = (log_prob - batch.log_prob).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            error = critic(batch.obs)[:, 0] - batch.returns
            optimizer.zero_grad()
            (error.square().mean() / 2 - gain.mean()).backward()
            for model in (actor, critic):
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()


def train(envs, max_steps, seed, device):
    """Returns whether CartPole was solved."""
    actor, critic = network(2).to(device), network(1).to(device)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LEARNING_RATE)
    rollout = RolloutBuffer(
        ROLLOUT_STEPS,
        obs=envs.schema,
        action=envs.single_action_space,
        num_envs=ENVS,
        device=device,
        gamma=GAMMA,
        gae_lambda=GAE_LAMBDA,
        seed=seed,
    )
    obs, _ = envs.reset(seed=seed)
    running, returns = torch.zeros(ENVS, device=device), deque(maxlen=100)
    steps, start = 0, time.perf_counter()
    while steps < max_steps:
        with torch.no_grad():
            for _ in range(ROLLOUT_STEPS):
                policy = Categorical(logits=actor(obs))
                action = policy.sample()
                new_obs, reward, terminated, truncated, info = envs.step(action)
                # At a time limit the pole is still up, so the return goes on from the last state.
                final_value = critic(with_final_obs(new_obs, info)) if truncated.any() else None
                rollout.add(
                    obs,
                    action,
                    reward,
                    terminated,
                    truncated,
                    value=critic(obs),
                    log_prob=policy.log_prob(action),
                    final_value=final_value,
                )
                obs, ended = new_obs, terminated | truncated
                running += reward
                returns.extend(running[ended].tolist())
                running[ended] = 0
            rollout.finish(critic(obs))
        steps += len(rollout)
        mean, seconds = statistics.fmean(returns), time.perf_counter() - start
        print(f"{steps:7,} steps  {seconds:5.1f} s  mean return {mean:5.1f}", flush=True)
        if len(returns) == returns.maxlen and mean >= SOLVED:
            return True
        learn(rollout, actor, critic, optimizer)
        rollout.clear()
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300_000, help="give up after this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    torch.set_num_threads(1)  # the networks are too small to share out
    with VectorEnv([make_env] * ENVS, num_workers=1, device=options.device) as envs:
        solved = train(envs, options.steps, options.seed, options.device)
    print("Solved." if solved else "Not solved yet.")


if __name__ == "__main__":
    main()
