"""Ape-X on CartPole: remote collectors fill a sharded, prioritized buffer, and one learner samples.

Without --address it starts a Ray cluster of its own, which can reach nothing but loopback.
"""

import argparse
import copy
import time

import gymnasium
import loopback
import numpy as np
import ray
import torch
from torch import nn

from obsbuf import Prioritized
from obsbuf.integrations.ray import ShardedReplayBuffer

COLLECTORS, ENVS, SHARDS = 2, 8, 2  # ENVS for each collector
CAPACITY, BATCH_SIZE, SAMPLES_PER_INSERT = 100_000, 256, 16
N_STEP, LEARNING_RATE, WARM_UP, ROUND_STEPS = 5, 1e-3, 2_000, 64
POST_PERIOD, TARGET_PERIOD, TEST_PERIOD = 20, 40, 100  # updates
SOLVED, TEST_EPISODES = 475, 100  # CartPole-v1's threshold for the mean return


def make_envs(count):
    return gymnasium.make_vec("CartPole-v1", count, "sync")


def greedy(weights, obs):
    """The network in NumPy, so that collectors need no torch."""
    for matrix, bias in weights[:-1]:
        obs = np.maximum(obs @ matrix.T + bias, 0)
    return (obs @ weights[-1][0].T + weights[-1][1]).argmax(1)


@ray.remote(num_cpus=0)
class Board:
    """Holds the newest weights."""

    def post(self, weights):
        self.weights = weights

    def read(self):
        return self.weights


@ray.remote(max_retries=0)
def collect(writer, board, seed):
    """Runs until it is cancelled. The buffer's limit keeps it in step with the learner."""
    envs, random = make_envs(ENVS), np.random.default_rng(seed)
    obs, _ = envs.reset(seed=seed)
    rates = 0.6 ** (1 + 7 * np.array(writer.envs) / (COLLECTORS * ENVS - 1))  # one for each env
    while True:
        weights = ray.get(board.read.remote())
        for _ in range(ROUND_STEPS):
            explores = random.random(ENVS) < rates
            action = np.where(explores, random.integers(2, size=ENVS), greedy(weights, obs))
            next_obs, reward, terminated, truncated, _ = envs.step(action)
            writer.add(obs, action, reward, next_obs, terminated, truncated)
            obs = next_obs
        writer.flush()


def learn(batch, network, target, optimizer):
    """Returns the rows' new priorities."""
    with torch.no_grad():
        best = network(batch.next_obs).argmax(1, keepdim=True)
        goal = batch.reward + batch.discount * target(batch.next_obs).gather(1, best)[:, 0]
    value = network(batch.obs).gather(1, batch.action[:, None])[:, 0]
    optimizer.zero_grad()
    (batch.weight * nn.functional.huber_loss(value, goal, reduction="none")).mean().backward()
    optimizer.step()
    return (goal - value).abs()


def test(weights, seed):
    """The mean return of greedy episodes."""
    envs = gymnasium.make_vec("CartPole-v1", TEST_EPISODES)
    (obs, _), running, total = envs.reset(seed=seed), np.ones(TEST_EPISODES, bool), 0
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(greedy(weights, obs))
        total += reward[running].sum()
        running &= ~(terminated | truncated)
    return total / TEST_EPISODES


def train(buffer, max_updates, seed):
    """Returns whether CartPole was solved."""
    layers = nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    network = nn.Sequential(*layers)
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)

    def weights():
        return [[each.numpy(force=True) for each in layer.parameters()] for layer in layers[::2]]

    board = Board.remote()
    ray.get(board.post.remote(weights()))
    collectors = [
        collect.remote(buffer.writer(range(first, first + ENVS)), board, seed + first)
        for first in range(0, COLLECTORS * ENVS, ENVS)
    ]
    while len(buffer) < WARM_UP:
        ray.get(ray.wait(collectors, timeout=0.1)[0])  # raises what a collector raised
    start, mean = time.perf_counter(), 0
    for update, batch in zip(range(1, max_updates + 1), buffer.prefetch(BATCH_SIZE), strict=False):
        buffer.update_priorities(batch.index, learn(batch, network, target, optimizer))
        if update % POST_PERIOD == 0:
            board.post.remote(weights())
            ray.get(ray.wait(collectors, timeout=0)[0])
        if update % TARGET_PERIOD == 0:
            target.load_state_dict(network.state_dict())
        if update % TEST_PERIOD == 0:
            mean, seconds = test(weights(), seed + update), time.perf_counter() - start
            print(f"{update:7,} updates  {seconds:5.1f} s  mean return {mean:5.1f}", flush=True)
            if mean >= SOLVED:
                break
    for collector in collectors:
        ray.cancel(collector, force=True)
    return mean >= SOLVED


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="of a running Ray cluster")
    parser.add_argument("--updates", type=int, default=30_000, help="give up after this many")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.address:
        ray.init(options.address)
    else:
        loopback.enter()
        ray.init("local", num_cpus=COLLECTORS, include_dashboard=False, object_store_memory=10**8)
    torch.manual_seed(options.seed)
    torch.set_num_threads(1)  # the network is too small to share out
    env = make_envs(1)
    with ShardedReplayBuffer(
        CAPACITY,
        obs=env.single_observation_space,
        action=env.single_action_space,
        shards=SHARDS,
        num_envs=COLLECTORS * ENVS,
        n_step=N_STEP,
        sampler=Prioritized(alpha=0.6, beta=0.4),
        autoreset_mode=env.metadata["autoreset_mode"],
        seed=options.seed,
        samples_per_insert=SAMPLES_PER_INSERT,
        max_lead=2 * WARM_UP,
    ) as buffer:
        solved = train(buffer, options.updates, options.seed)
    print("Solved." if solved else "Not solved yet.")


if __name__ == "__main__":
    main()
