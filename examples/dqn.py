"""Double DQN on CartPole, with 3-step returns and prioritized replay from obsbuf."""

import argparse
import copy
import statistics
import time

import gymnasium
import torch
from torch import nn

from obsbuf import Prioritized, ReplayBuffer, VectorEnv, with_final_obs

ENVS, CAPACITY, BATCH_SIZE = 4, 100_000, 128
GAMMA, N_STEP, LEARNING_RATE = 0.99, 3, 1e-3
WARM_UP, EXPLORATION, TARGET_PERIOD, TEST_PERIOD = 1_000, 10_000, 400, 4_000  # steps
SOLVED, TEST_EPISODES = 475, 100  # CartPole-v1's threshold for the mean return


def make_env():
    return gymnasium.make("CartPole-v1")


def learn(buffer, network, target, optimizer):
    batch = buffer.sample(BATCH_SIZE)
    with torch.no_grad():
        best = network(batch.next_obs).argmax(1, keepdim=True)
        # `discount` is 0 after a fall, and gamma ** steps otherwise, at the time limit too.
        goal = batch.reward + batch.discount * target(batch.next_obs).gather(1, best)[:, 0]
    value = network(batch.obs).gather(1, batch.action[:, None])[:, 0]
    optimizer.zero_grad()
    (batch.weight * nn.functional.huber_loss(value, goal, reduction="none")).mean().backward()
    optimizer.step()
    buffer.update_priorities(batch.index, (goal - value).abs())


@torch.no_grad()
def test(envs, network, seed):
    """The mean return of one greedy episode in each env."""
    obs, _ = envs.reset(seed=seed)
    returns = torch.zeros(envs.num_envs, device=obs.device)
    running = torch.ones_like(returns, dtype=torch.bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(network(obs).argmax(1))
        returns += reward * running
        running &= ~(terminated | truncated)
    return statistics.fmean(returns.tolist())


def train(envs, test_envs, max_steps, seed, device):
    """Returns whether CartPole was solved."""
    layers = nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    network = nn.Sequential(*layers).to(device)
    target, optimizer = (
        copy.deepcopy(network),
        torch.optim.Adam(network.parameters(), LEARNING_RATE),
    )
    buffer = ReplayBuffer(
        CAPACITY,
        obs=envs.schema,
        action=envs.single_action_space,
        num_envs=ENVS,
        device=device,
        n_step=N_STEP,
        gamma=GAMMA,
        sampler=Prioritized(alpha=0.6, beta=0.4),
        seed=seed,
    )
    (obs, _), start = envs.reset(seed=seed), time.perf_counter()
    for steps in range(ENVS, max_steps + 1, ENVS):
        with torch.no_grad():
            explores = torch.rand(ENVS, device=device) < max(0.05, 1 - steps / EXPLORATION)
            chance = torch.randint(2, (ENVS,), device=device)
            action = torch.where(explores, chance, network(obs).argmax(1))
        new_obs, reward, terminated, truncated, info = envs.step(action)
        buffer.add(obs, action, reward, with_final_obs(new_obs, info), terminated, truncated)
        obs = new_obs

        if steps >= WARM_UP:
            buffer.sampler.beta = min(1, 0.4 + steps / CAPACITY)
            learn(buffer, network, target, optimizer)
        if steps % TARGET_PERIOD == 0:
            target.load_state_dict(network.state_dict())
        if steps % TEST_PERIOD == 0:
            mean, seconds = test(test_envs, network, seed + steps), time.perf_counter() - start
            print(f"{steps:7,} steps  {seconds:5.1f} s  mean return {mean:5.1f}", flush=True)
            if mean >= SOLVED:
                return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300_000, help="give up after this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    torch.set_num_threads(1)  # the network is too small to share out
    with (
        VectorEnv([make_env] * ENVS, num_workers=1, device=options.device) as envs,
        VectorEnv([make_env] * TEST_EPISODES, num_workers=1, device=options.device) as test_envs,
    ):
        solved = train(envs, test_envs, options.steps, options.seed, options.device)
    print("Solved." if solved else "Not solved yet.")


if __name__ == "__main__":
    main()
