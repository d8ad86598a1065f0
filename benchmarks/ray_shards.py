"""The sharded buffer beside RLlib's buffers in an actor."""

import collections
import functools
import time

import numpy as np
import ray
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, ReplayBuffer

from benchmarks.results import CannotRun, Figure, Row, faster, within
from benchmarks.timing import race, sized
from benchmarks.workloads import ACTION, ATARI, EPISODE_STEPS
from examples import loopback
from obsbuf import Prioritized
from obsbuf.integrations.ray import ShardedReplayBuffer

CAPACITY, ROUNDS, EPISODES, LARGE_BATCH = 8_000, 7, sized(3, 1), 512
STEPS = EPISODES * EPISODE_STEPS * ATARI.envs  # in one call of an ingest job
# Shards raise this limit to 1 MB. RLlib's actors do best with one that a batch of 32 is under.
INLINE = {"env_vars": {"RAY_max_direct_call_object_size": str(2 << 20)}}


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
        return in_actor(self.buffer._connection.shards[0], lambda _: time.process_time())

    def wire_bytes(self):
        """For each step, as Ray serializes the calls."""
        connection, sizes = self.buffer._connection, []
        context, send = (
            ray._private.worker.global_worker.get_serialization_context(),
            connection.send,
        )

        def measured(*call):
            sizes.append(context.serialize(call).total_bytes)
            return send(*call)

        connection.send = measured
        self.ingest()
        del connection.send
        return sum(sizes) / STEPS


class Theirs:
    """RLlib gets whole episodes, unchecked, and packs the next while its actor stores the last."""

    def __init__(self, kind, **options):
        self.actor = ray.remote(num_cpus=0, runtime_env=INLINE)(kind).remote(CAPACITY, **options)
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
    """Returns as many bytes as a batch of whole stacks has, with no work."""

    def __init__(self):
        self.data = np.ones(2 * LARGE_BATCH * ATARI.obs_bytes, np.uint8)

    def get(self, size):
        return self.data[:size]


def in_actor(actor, function):
    return ray.get(actor.__ray_call__.remote(function))


def ray_shards():
    if not loopback.is_inside():
        raise CannotRun("Ray starts only inside the loopback namespace")
    quiet = {"include_dashboard": False, "log_to_driver": False}
    ray.init("local", num_cpus=4, object_store_memory=10**9, **quiet)
    try:
        ours = Ours(1)
        yield from _beside_rllib(ours)
        yield from _shards(ours)
        yield from _shard_costs()
    finally:
        ray.shutdown()


def _beside_rllib(ours):
    peers = {
        "RLlib `ReplayBuffer`": Timesteps(),
        "RLlib `EpisodeReplayBuffer`": Episodes(frames=False),
        "RLlib, single frames": Episodes(frames=True),
    }
    sides, goals = {"obsbuf": ours} | peers, [faster(2)]
    figures = race({name: side.ingest for name, side in sides.items()}, ROUNDS, per=STEPS)
    yield Row("a step into one shard", figures, goals, headline="A step into a shard on Ray")
    ready = Ready.remote()
    for size in (ATARI.batch, LARGE_BATCH):
        jobs = {name: functools.partial(side.sample, size) for name, side in sides.items()}
        jobs["Ray alone"] = lambda n=2 * size * ATARI.obs_bytes: ray.get(ready.get.remote(n))
        label = f"a batch of {size} from one shard"
        yield Row(label, race(jobs, ROUNDS), goals, references=["Ray alone"])
    for peer in peers.values():
        ray.kill(peer.actor)


def _shards(one):
    figures = {"obsbuf": Figure(one.wire_bytes()), "one frame": Figure(84 * 84)}
    yield Row("a step on the wire", figures, [within(1.2, "one frame")], "B", ["one frame"])

    sides, references = {"obsbuf": Ours(8), "one shard": one}, ["one shard"]
    runs = {name: functools.partial(side.ingest, 5) for name, side in sides.items()}
    figures = race(runs, ROUNDS, per=5 * STEPS, clock=time.process_time)
    label = "a collector's CPU for a step, 8 shards"
    yield Row(label, figures, [within(1.1, "one shard")], references=references)
    figures = race({name: side.sample for name, side in sides.items()}, ROUNDS)
    yield Row(f"a batch of {ATARI.batch} from 8 shards", figures, references=references)
    for side in sides.values():
        side.buffer.close()


def _shard_costs():
    ours = Ours(1, sampler=Prioritized())

    def learn():
        for _ in range(5):
            batch = ours.buffer.sample(LARGE_BATCH)
            ours.buffer.update_priorities(batch.index, batch.reward)

    for name, job, count in [
        ("a step", ours.ingest, STEPS),
        (f"a row drawn and updated, in batches of {LARGE_BATCH}", learn, 5 * LARGE_BATCH),
        ("a call that does nothing", lambda: [len(ours.buffer) for _ in range(200)], 200),
    ]:
        figures = race({"obsbuf": job}, ROUNDS, per=count, clock=ours.shard_seconds)
        yield Row(f"a prioritized shard's CPU for {name}", figures)
