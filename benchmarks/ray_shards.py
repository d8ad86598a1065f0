"""The sharded buffer beside RLlib's buffers in an actor: `python -m benchmarks.ray_shards`."""

import collections
import functools
import itertools
import time

import numpy as np
import ray
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, ReplayBuffer

from benchmarks.timing import Figure, _figure, faster, race, row, seconds, within
from benchmarks.workloads import ACTION, ATARI, EPISODE_STEPS
from examples import loopback
from obsbuf import Prioritized
from obsbuf.integrations.ray import ShardedReplayBuffer

CAPACITY, ROUNDS, EPISODES, LARGE_BATCH = 8_000, 7, 3, 512
STEPS = EPISODES * EPISODE_STEPS * ATARI.envs  # in one call of an ingest job


class Ours:
    def __init__(self, count, **options):
        layout = {"obs": ATARI.schema, "action": ACTION, "num_envs": ATARI.envs, "device": None}
        self.buffer = ShardedReplayBuffer(CAPACITY, **layout, shards=count, **options)
        self.writer, self.steps = self.buffer.writer(), ATARI.episode()

    def ingest(self, times=1):
        for step in self.steps * EPISODES * times:
            self.writer.add(*step)
        self.writer.flush()

    def sample(self, size=ATARI.batch):
        return self.buffer.sample(size)

    def shard_seconds(self):
        return in_actor(self.buffer._link.shards[0], lambda _: time.process_time())

    def wire_bytes(self):
        """For each step, as Ray serializes the calls."""
        link, sizes = self.buffer._link, []
        context, send = ray._private.worker.global_worker.get_serialization_context(), link.send

        def measured(*call):
            sizes.append(context.serialize(call).total_bytes)
            return send(*call)

        link.send = measured
        self.ingest()
        del link.send
        return sum(sizes) / STEPS


class Theirs:
    """RLlib gets whole episodes, unchecked, and packs the next while its actor stores the last."""

    def __init__(self, kind, **options):
        self.actor = ray.remote(num_cpus=0)(kind).remote(CAPACITY, **options)
        self.steps = ATARI.episode()

    def ingest(self):
        pending = collections.deque()
        for _ in range(EPISODES):
            pending.append(self.actor.add.remote(self.pack(*zip(*self.steps, strict=True))))
            if len(pending) > 1:
                ray.get(pending.popleft())
        ray.get(list(pending))

    def sample(self, size):
        return ray.get(self.actor.sample.remote(size))


class Timesteps(Theirs):
    def __init__(self):
        super().__init__(ReplayBuffer, storage_unit="timesteps")

    def pack(self, *columns):
        names = "obs", "actions", "rewards", "new_obs", "terminateds", "truncateds"
        return SampleBatch(dict(zip(names, map(np.concatenate, columns), strict=True)))


class Episodes(Theirs):
    """With `frames`, the collector strips each stack to its newest frame, and trusts the rest."""

    def __init__(self, frames):
        class Stacking(EpisodeReplayBuffer):
            def sample(self, size):
                """Arrays, which cross faster than a list of episodes."""
                how = {"batch_length_T": 1, "lookback": 3} if frames else {}
                rows = super().sample(size, n_step=1, sample_episodes=True, **how)
                obs = [each.observations.data for each in rows]
                if frames:  # padded with the episode's first frame
                    obs = [each[np.arange(len(each) - 5, len(each)).clip(0)] for each in obs]
                rest = [(e.get_actions(0), e.get_rewards(0), e.is_terminated) for e in rows]
                return np.array(obs), *map(np.array, zip(*rest, strict=True))

        super().__init__(Stacking)
        self.part = -1 if frames else slice(None)

    def pack(self, obs, action, reward, next_obs, *_):
        return [
            SingleAgentEpisode(
                observations=[each[env, self.part] for each in (obs[0], *next_obs)],
                actions=[each[env] for each in action],
                rewards=[each[env] for each in reward],
                terminated=True,
                len_lookback_buffer=0,
            ).to_numpy()
            for env in range(ATARI.envs)
        ]


@ray.remote(num_cpus=0)
class Ready:
    """Returns a batch's worth of bytes with no work, which no buffer in an actor can beat."""

    def __init__(self):
        self.data = np.ones(2 * LARGE_BATCH * ATARI.obs_bytes, np.uint8)

    def get(self, size):
        return self.data[:size]


def in_actor(actor, function):
    return ray.get(actor.__ray_call__.remote(function))


def clocked(jobs):
    """As `race`, for long jobs. Each is (function, clock, units of work in a call)."""
    times = {name: [] for name in jobs}
    for _, (name, (job, clock, units)) in itertools.product(range(ROUNDS + 1), jobs.items()):
        start = clock()
        job()
        times[name].append((clock() - start) / units)
    return {name: _figure(values[1:]) for name, values in times.items()}


def rows():
    ours = Ours(1)
    peers = {
        "ReplayBuffer": Timesteps(),
        "EpisodeReplayBuffer": Episodes(frames=False),
        "EpisodeReplayBuffer of single frames": Episodes(frames=True),
    }
    sides = {"obsbuf": ours} | peers
    figures = clocked({name: (s.ingest, time.perf_counter, STEPS) for name, s in sides.items()})
    yield row("a step into one shard, `atari`", figures, *(faster(figures, [p], 3) for p in peers))
    ready = Ready.remote()
    for size in (ATARI.batch, LARGE_BATCH):
        jobs = {name: functools.partial(side.sample, size) for name, side in sides.items()}
        jobs["Ray alone"] = lambda n=int(2 * size * ATARI.obs_bytes): ray.get(ready.get.remote(n))
        figures = race(jobs, ROUNDS)
        verdicts = (faster(figures, [peer], 3) for peer in peers)
        yield row(f"a batch of {size} from one shard, `atari`", figures, *verdicts)
    for peer in peers.values():
        ray.kill(peer.actor)

    figures = {"obsbuf": Figure(ours.wire_bytes()), "one frame": Figure(84 * 84)}
    verdict = within(figures, "one frame", 1.2)
    yield row("a step on the wire, `atari`", figures, verdict, show=lambda f: f"{f.median:,.0f} B")

    sides = {"obsbuf": Ours(8), "one shard": ours}
    runs = {name: functools.partial(side.ingest, 5) for name, side in sides.items()}
    figures = clocked({name: (run, time.process_time, 5 * STEPS) for name, run in runs.items()})
    yield row("a collector's CPU for a step, 8 shards", figures, within(figures, "one shard", 1.1))
    figures = race({name: side.sample for name, side in sides.items()}, ROUNDS)
    yield row("a batch from 8 shards, `atari`", figures)
    for side in sides.values():
        side.buffer.close()

    ours = Ours(1, sampler=Prioritized())

    def learn():
        for _ in range(5):
            batch = ours.buffer.sample(LARGE_BATCH)
            ours.buffer.update_priorities(batch.index, batch.reward)

    jobs = {
        "a step": (ours.ingest, ours.shard_seconds, STEPS),
        "a row drawn and updated": (learn, ours.shard_seconds, 5 * LARGE_BATCH),
        "a call": (lambda: [len(ours.buffer) for _ in range(200)], ours.shard_seconds, 200),
    }
    for name, figure in clocked(jobs).items():
        yield f"| a prioritized shard's CPU for {name}, `atari` | {seconds(figure)} | | |"


if __name__ == "__main__":
    loopback.enter()
    quiet = {"include_dashboard": False, "log_to_driver": False}
    ray.init("local", num_cpus=4, object_store_memory=10**9, **quiet)
    print("| Job | obsbuf | Others | Result |\n|---|---|---|---|")
    for line in rows():
        print(line, flush=True)
