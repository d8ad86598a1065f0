"""Seeded batches from every source of steps. Each case takes a folder, and yields batches."""

import itertools
import zlib
from collections.abc import Mapping
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

from obsbuf import Demos, Field, Mixture, Prioritized, ReplayBuffer, RolloutBuffer
from tests.demos.files import write

PARTS = (
    *("obs", "action", "reward", "next_obs", "terminated", "truncated", "discount", "index"),
    *("weight", "extras", "first", "value", "log_prob", "advantage", "returns", "hidden"),
)
COMPUTED = ("reward", "discount", "weight", "advantage", "returns", "rewards", "discounts")
ENVS = 3
STATE, STACK = Field("2", "float32"), Field("T=3 2", "float32", history="T")


def summaries(name, folder):
    return [summary(batch) for batch in CASES[name](folder)]


def summary(batch):
    """Indices and computed floats as they are, and a digest of all shapes, dtypes and the rest."""
    if hasattr(batch, "_asdict"):
        batch = batch._asdict()
    elif not isinstance(batch, Mapping):
        names = PARTS if hasattr(batch, "index") else (*PARTS, "mask")
        batch = {name: getattr(batch, name, None) for name in names}
    result, digest = {}, 0
    for path, array in sorted(arrays(batch, "")):
        digest = zlib.crc32(f"{path} {array.dtype} {array.shape}".encode(), digest)
        if path == "index":
            result[path] = array.ravel().tolist()
        elif path in (*COMPUTED, "advantages"):
            result[path] = [float(f"{number:.8g}") for number in array.ravel()]
        else:
            digest = zlib.crc32(array.tobytes(), digest)
    return result | {"digest": digest}


def arrays(value, path):
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from arrays(part, f"{path}/{key}".lstrip("/"))
    elif value is not None:
        yield path, np.asarray(value)


def steps(*, stacked=False, next_step=False):
    """Env i has episodes of 4 + 3 * i steps, which end in turn by termination and by timeout."""
    envs = np.arange(ENVS)
    lengths = 4 + 3 * envs

    def obs(episode, at):
        ages = np.maximum(at[:, None] + [-2, -1, 0], 0)
        frames = np.stack([ages, np.broadcast_to((10 * episode + envs)[:, None], ages.shape)], -1)
        return (frames if stacked else frames[:, -1]).astype("f4")

    for t in itertools.count():
        episode, at = np.divmod(t, lengths + next_step)
        ends, is_reset = at == lengths - 1, at == lengths
        after = obs(episode + is_reset, np.where(is_reset, 0, at + 1))
        reward = np.where(is_reset, 0, (t * 7 + envs) % 11 / 4 - 1).astype("f4")
        flags = ends & ((episode + envs) % 2 == 0), ends & ((episode + envs) % 2 == 1)
        yield obs(episode, at), (t * ENVS + envs)[:, None].astype("f4"), reward, after, *flags


def filled(count=25, *, seed=7, obs=STATE, **options):
    """A buffer that has wrapped around, and the steps that follow."""
    buffer = ReplayBuffer(
        48, obs=obs, action=Field("1", "float32"), num_envs=ENVS, seed=seed, **options
    )
    source = steps(stacked=obs is STACK, next_step=options.get("autoreset_mode") == "NextStep")
    for step in itertools.islice(source, count):
        buffer.add(*step)
    return buffer, source


def priorities(batch):
    return np.asarray(batch.action)[..., 0] % 5 + 0.5


def replay(folder, *, length=None, prefetch=False, extend=False, prioritized=False, **options):
    if options.get("storage") == "file":
        options["storage"] = folder
    buffer, source = filled(sampler=Prioritized(0.7, 0.5) if prioritized else None, **options)
    with buffer:
        if extend:
            rows = zip(*itertools.islice(steps(), 11), strict=True)
            buffer.extend(*(np.stack(column)[:, 1] for column in rows))
        if prefetch:
            draw = iter(buffer.prefetch(6, length=length)).__next__
        elif length:
            draw = partial(buffer.sample_sequences, 3, length)
        else:
            draw = partial(buffer.sample, 6)
        for _ in range(3):
            yield (batch := draw())
            if prioritized:
                buffer.update_priorities(batch.index, priorities(batch))
            for step in itertools.islice(source, 2):
                buffer.add(*step)
        if not (length or prefetch):
            yield buffer.get(buffer.sample(4).index)


def large_batch(folder, **options):
    """Past any block size that a draw may have."""
    batch = filled(**options)[0].sample(5000)
    yield {"obs": batch.obs, "action": batch.action, "indices": batch.index}


def reloaded(folder):
    buffer, _ = filled(sampler=Prioritized(), n_step=2)
    buffer.update_priorities((batch := buffer.sample(6)).index, priorities(batch))
    buffer.save(folder / "buffer.h5")
    yield ReplayBuffer.load(folder / "buffer.h5").sample(6)


def demo_file(folder, *, last_obs=True):
    """ManiSkill's layout, with T + 1 observations, or robomimic's with T."""
    episodes = []
    for number, length in enumerate((5, 2, 7, 4)):
        serials = np.arange(length + 1, dtype="f4")[:, None] + 100 * number
        obs, last = np.hstack([serials, -serials]), np.arange(length) == length - 1
        episode = {"actions": serials[:-1], "rewards": serials[:-1, 0] / 4}
        if last_obs:
            ends = {"terminated": last & (number % 2 == 0), "truncated": last & (number % 2 == 1)}
            episodes.append(episode | ends | {"obs": obs})
        else:
            episodes.append(episode | {"obs": {"pos": obs[:-1]}})
    if last_obs:
        return write(folder / "demos.h5", {f"traj_{i}": each for i, each in enumerate(episodes)})
    data = {f"demo_{i}": each for i, each in enumerate(episodes)}
    return write(folder / "demos.h5", {"data": {"@env_args": "", **data}})


def demos(folder, *, length=None, last_obs=True, **options):
    gamma = {"gamma": 0.9} if last_obs else {}  # the other file has no flags, and so no discount
    with Demos.open(demo_file(folder, last_obs=last_obs), seed=5, **gamma) as source:
        for _ in range(2):
            if length:
                yield source.sample_sequences(4, length, **options)
            else:
                yield source.sample(6, **options)


def dataset(folder, *, length=None, last_obs=True, **options):
    with Demos.open(demo_file(folder, last_obs=last_obs), seed=5) as source:
        items = source.dataset(length, **options)
        yield from torch.utils.data.DataLoader(items, batch_size=len(items))


def mixture(folder, *, shares=(0.5, 0.3, 0.2), size=7, length=None):
    with Demos.open(demo_file(folder), seed=5) as recorded:
        sources = filled(sampler=Prioritized())[0], filled(9, seed=8, n_step=2)[0], recorded
        mixed = Mixture(dict(zip(sources, shares, strict=True)), seed=3)
        for _ in range(5):
            yield (batch := mixed.sample_sequences(size, length) if length else mixed.sample(size))
            mixed.update_priorities(batch.index, priorities(batch))


def rollout(folder, *, sequences=False, length=None, **options):
    hidden = {"hidden": STATE} if sequences else {}
    buffer = RolloutBuffer(
        8, obs=STATE, action=Field("1", "float32"), num_envs=ENVS, seed=11, **hidden, **options
    )
    source = steps(next_step=bool(options))
    for obs, action, reward, _, *flags in itertools.islice(source, 8):
        more = {"hidden": -obs} if sequences else {}
        more |= {} if options else {"final_value": reward + 2}
        buffer.add(obs, action, reward, *flags, value=reward / 2, log_prob=-action[:, 0], **more)
    buffer.finish(np.ones(ENVS, "f4"))
    for _ in range(2):
        yield from (
            buffer.sequence_minibatches(3, length=length) if sequences else buffer.minibatches(12)
        )


def adapter(name):
    if name == "sb3":
        pytest.importorskip("stable_baselines3")
    return __import__(f"obsbuf.integrations.{name}", fromlist=["ReplayBuffer"])


def box(size):
    return spaces.Box(-1000, 1000, (size,), np.float32)


def framework_replay(folder, *, name="sb3", keyed=False, **options):
    module, nest = adapter(name), (lambda obs: {"a": obs, "b": -obs}) if keyed else np.asarray
    space = spaces.Dict(a=box(2), b=box(2)) if keyed else box(2)
    np.random.seed(13)
    kind = module.DictReplayBuffer if keyed else module.ReplayBuffer
    buffer = kind(48, space, box(1), "cpu", ENVS, **options)
    for t, (obs, action, reward, after, ended, cut) in enumerate(itertools.islice(steps(), 25)):
        infos = [{"TimeLimit.truncated": bool(each)} for each in cut]
        buffer.add(nest(obs), nest(after), action, reward, ended | cut, infos)
        if t % 8 == 0 and t:
            yield buffer.sample(6)


def sb3_rollout(folder):
    buffer = adapter("sb3").RolloutBuffer(6, box(2), box(1), "cpu", 0.9, n_envs=ENVS)
    starts = np.ones(ENVS, bool)
    for obs, action, reward, _, ended, cut in itertools.islice(steps(), 6):
        buffer.add(obs, action, reward, starts, torch.tensor(reward / 2), torch.tensor(-reward))
        starts = ended | cut
    buffer.compute_returns_and_advantage(torch.ones(ENVS), starts)
    np.random.seed(13)
    yield from buffer.get(8)


_REPLAY = {
    "uniform": {},
    "not full": {"count": 5},
    "n-step": {"n_step": 3, "gamma": 0.9},
    "next-step resets": {"autoreset_mode": "NextStep", "n_step": 2},
    "stacks": {"obs": STACK},
    "stacks, n-step": {"obs": STACK, "n_step": 3},
    "sequences": {"length": 4},
    "sequences of stacks": {"obs": STACK, "length": 3},
    "prefetch": {"prefetch": True},
    "prefetch, sequences": {"prefetch": True, "length": 2},
    "extend": {"extend": True, "n_step": 2},
    "extend, sequences": {"extend": True, "length": 3},
    "shared": {"shared": True},
    "file": {"storage": "file"},
}
_DEMOS = {
    "steps": {},
    "no next_obs": {"next_obs": False},
    "sequences": {"length": 3},
    "pad": {"length": 4, "pad": True},
    "obs_length": {"length": 3, "obs_length": 1},
    "pad, obs_length, no next_obs": {"length": 4, "pad": True, "obs_length": 2, "next_obs": False},
}
CASES = {
    **{f"replay: {name}": partial(replay, **each) for name, each in _REPLAY.items()},
    **{f"prioritized: {n}": partial(replay, prioritized=True, **o) for n, o in _REPLAY.items()},
    "replay: large batch": large_batch,
    "prioritized: large batch": lambda folder: large_batch(folder, sampler=Prioritized()),
    "prioritized: reloaded": reloaded,
    **{
        f"{case.__name__}{'' if last_obs else ' without last obs'}: {name}": partial(
            case, last_obs=last_obs, **options
        )
        for case in (demos, dataset)
        for last_obs in (True, False)
        for name, options in _DEMOS.items()
    },
    "mixture: steps": mixture,
    "mixture: a count of zero": partial(mixture, shares=(0.05, 0.85, 0.1), size=4),
    "mixture: sequences": partial(mixture, size=3, length=2),
    "rollout: minibatches": rollout,
    "rollout: next-step resets": partial(rollout, autoreset_mode="NextStep"),
    "rollout: whole sequences": partial(rollout, sequences=True),
    "rollout: sequences": partial(rollout, sequences=True, length=4),
    "sb3: replay": framework_replay,
    "sb3: dict replay": partial(framework_replay, keyed=True),
    "sb3: n-step": partial(framework_replay, n_steps=3, gamma=0.9),
    "sb3: rollout": sb3_rollout,
    "cleanrl: replay": partial(framework_replay, name="cleanrl"),
}
