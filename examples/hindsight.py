"""DQN with hindsight goals on bit flipping, whose reward is too sparse to learn from without them.

Each action flips one bit. The reward is 0 for matching a random goal exactly, and otherwise -1.
"""

import argparse
import copy
import time

import numpy as np
import torch
from torch import nn

from obsbuf import Field, ReplayBuffer

BITS, ENVS, CAPACITY = 16, 16, 100_000  # an episode has at most BITS steps
BATCH_SIZE, RELABELLED = 256, 204  # four new goals for each real one
GAMMA, LEARNING_RATE, EXPLORATION = 0.9, 1e-3, 0.2
TARGET_PERIOD, TEST_PERIOD = 800, 4_000  # steps
SOLVED, TEST_EPISODES = 0.95, 500  # the share of goals reached


def random_bits(count):
    return torch.rand(count, BITS) < 0.5


def flip(bits, action):
    return bits ^ (action[:, None] == torch.arange(BITS))


def matches(bits, goal):
    return (bits == goal).all(1)


def values(network, bits, goal):
    return network(torch.cat([bits, goal], 1) * 2.0 - 1)


def relabel(buffer, batch, rng):
    """Give the first rows a goal that their episode reached, at that step or later."""
    rows = slice(RELABELLED)
    _, after = buffer.extent(batch.index[rows])
    later = buffer.shift(batch.index[rows], rng.integers(after + 1))
    goal = buffer.get(later, read={"next_obs/bits": 0}).next_obs["bits"]
    reached = matches(batch.next_obs["bits"][rows], goal)
    batch.obs["goal"][rows] = batch.next_obs["goal"][rows] = goal
    batch.reward[rows] = reached.float() - 1
    batch.discount[rows] = GAMMA * ~reached  # in this task, reaching the goal ends the episode


def learn(batch, network, target, optimizer):
    with torch.no_grad():
        best = values(target, **batch.next_obs).amax(1).clamp(max=0)  # no reward is positive
    value = values(network, **batch.obs).gather(1, batch.action[:, None])[:, 0]
    optimizer.zero_grad()
    nn.functional.mse_loss(value, batch.reward + batch.discount * best).backward()
    optimizer.step()


@torch.no_grad()
def test(network):
    """The share of new goals that the greedy policy reaches."""
    bits, goal = random_bits(TEST_EPISODES), random_bits(TEST_EPISODES)
    reached = torch.zeros(TEST_EPISODES, dtype=torch.bool)
    for _ in range(BITS):
        bits = flip(bits, values(network, bits, goal).argmax(1))
        reached |= matches(bits, goal)
    return reached.float().mean().item()


def train(max_steps, seed, hindsight):
    """Returns whether the task was solved."""
    network = nn.Sequential(nn.Linear(2 * BITS, 256), nn.ReLU(), nn.Linear(256, BITS))
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    string, rng = Field((BITS,), "bool"), np.random.default_rng(seed)
    buffer = ReplayBuffer(
        CAPACITY,
        obs={"bits": string, "goal": string},
        action=Field((), "int64"),
        num_envs=ENVS,
        gamma=GAMMA,
        seed=seed,
    )
    bits, goal, age = random_bits(ENVS), random_bits(ENVS), torch.zeros(ENVS)
    start = time.perf_counter()
    for steps in range(ENVS, max_steps + 1, ENVS):
        with torch.no_grad():
            greedy = values(network, bits, goal).argmax(1)
        action = torch.where(torch.rand(ENVS) < EXPLORATION, torch.randint(BITS, (ENVS,)), greedy)
        new_bits, age = flip(bits, action), age + 1
        terminated, truncated = matches(new_bits, goal), age == BITS
        obs, next_obs = {"bits": bits, "goal": goal}, {"bits": new_bits, "goal": goal}
        buffer.add(obs, action, terminated.float() - 1, next_obs, terminated, truncated)

        ended = terminated | truncated
        bits = torch.where(ended[:, None], random_bits(ENVS), new_bits)
        goal = torch.where(ended[:, None], random_bits(ENVS), goal)
        age[ended] = 0

        batch = buffer.sample(BATCH_SIZE)
        if hindsight:
            relabel(buffer, batch, rng)
        learn(batch, network, target, optimizer)
        if steps % TARGET_PERIOD == 0:
            target.load_state_dict(network.state_dict())
        if steps % TEST_PERIOD == 0:
            share, seconds = test(network), time.perf_counter() - start
            print(f"{steps:7,} steps  {seconds:5.1f} s  goals reached {share:4.0%}", flush=True)
            if share >= SOLVED:
                return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=48_000, help="give up after this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-hindsight", action="store_true", help="keep every step's real goal")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    torch.set_num_threads(1)  # the network is too small to share out
    solved = train(options.steps, options.seed, not options.no_hindsight)
    print("Solved." if solved else "Not solved.")


if __name__ == "__main__":
    main()
