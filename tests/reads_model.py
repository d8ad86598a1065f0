"""One plain model of reads by offset, which every source of steps is held to.

An episode is a list of steps, and a step is a dict of its columns. The action is a serial number,
so nothing here knows about slots or indices.
"""

import itertools
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from obsbuf import Field, Prioritized
from obsbuf._contract.nests import leaves_of

GAMMA = 0.5
DECLARED = {
    "obs": {"stack": Field("T=3 2", "uint8", history="T"), "state": Field((), "int64")},
    "action": Field((), "int64"),
    "extras": {"tag": Field("2", "int16")},
    "gamma": GAMMA,
}
OF_RETURNS = ("reward", "next_obs", "discount", "terminated", "truncated")


@dataclass
class Episode:
    steps: list = field(default_factory=list)
    is_whole: bool = False
    lacks_last_obs: bool = False


def host(value):
    return value.cpu().numpy() if torch.is_tensor(value) else np.asarray(value)


def new_episode(rng, serials, length):
    """Its last step has no flag yet."""
    frames = rng.integers(0, 256, (length + 3, 2), np.uint8)
    frames[:2] = frames[2] * rng.integers(2)  # padding, of either kind
    numbers = [next(serials) for _ in range(length + 1)]
    return [
        {
            "obs/stack": frames[t : t + 3],
            "obs/state": np.int64(numbers[t]),
            "next_obs/stack": frames[t + 1 : t + 4],
            "next_obs/state": np.int64(numbers[t + 1]),
            "action": np.int64(numbers[t]),
            "reward": np.float32(rng.integers(-8, 9)),
            "terminated": np.False_,
            "truncated": np.False_,
            "first": np.bool_(t == 0),
            "extras/tag": np.array([t, length], np.int16),
            "priority": float(rng.integers(1, 4)),
        }
        for t in range(length)
    ]


def arguments(steps):
    columns = {path: np.stack([step[path] for step in steps]) for path in steps[0]}
    nests = {
        part: {p.split("/")[1]: c for p, c in columns.items() if p.startswith(f"{part}/")}
        for part in ("obs", "next_obs", "extras")
    }
    return nests | {name: columns[name] for name in ("action", "reward", "terminated", "truncated")}


def fill(target, rng, envs, capacity, adds, prioritized=False, first_serial=0):
    """Add to a buffer or a writer, whose envs hold `capacity` steps each. Returns what it keeps.

    Episodes end with a flag, with a jump in obs, or with a row that is not kept.
    """
    serials, lanes = itertools.count(first_serial), [[] for _ in range(envs)]
    coming = [[] for _ in range(envs)]
    for _ in range(adds):
        for queue in coming:
            if not queue:
                queue += new_episode(rng, serials, int(rng.choice([1, 2, 3, 5, 9, 14])))
                ending = rng.choice(["terminated", "truncated", "jump", "skip"])
                queue[-1] |= {ending: np.True_} if ending.startswith("t") else {}
                queue += [queue[0] | {"skip": True, "terminated": np.True_}] * (ending == "skip")
        rows = [queue.pop(0) for queue in coming]
        keep = [not row.pop("skip", False) for row in rows]
        options = {"priority": [row["priority"] for row in rows]} if prioritized else {}
        target.add(**arguments(rows), **options, keep=None if all(keep) else keep)
        for lane, row, is_kept in zip(lanes, rows, keep, strict=True):
            lane.append(row | ({} if prioritized else {"priority": 1.0}) if is_kept else None)
    episodes = []
    for lane in lanes:
        stored = [step for step in lane if step][-capacity:]
        episodes += episodes_of(stored, is_cut=lane[-1] is None)
    return episodes


def episodes_of(steps, is_cut):
    episodes = []
    for step in steps:
        episodes += [Episode()] * bool(step["first"] or not episodes)
        episodes[-1].steps.append(step)
    for episode in episodes:
        last = episode.steps[-1]
        has_ended = episode is not episodes[-1] or is_cut or last["terminated"] or last["truncated"]
        episode.is_whole = bool(has_ended and episode.steps[0]["first"])
    return episodes


def transition(episode, t, n_step):
    """The columns of step `t`, as an integer offset reads them."""
    steps, usable = [episode.steps[t]], len(episode.steps) - episode.lacks_last_obs
    while len(steps) < n_step and t + len(steps) < usable:
        if steps[-1]["terminated"] or steps[-1]["truncated"]:
            break
        steps.append(episode.steps[t + len(steps)])
    last = steps[-1] if t < usable else steps[-1] | _standing_still(steps[-1])
    found = steps[0] | {p: value for p, value in last.items() if p.split("/")[0] in OF_RETURNS}
    found["reward"] = sum(GAMMA**k * each["reward"] for k, each in enumerate(steps))
    found["reward"] = found["reward"].astype(np.float32)
    found["discount"] = np.float32(GAMMA ** len(steps) * (not last["terminated"]))
    return found


def _standing_still(step):
    """With no successor, `next_obs` is the last one that there is."""
    return {f"next_{path}": value for path, value in step.items() if path.startswith("obs/")}


def expected_row(episode, t, read, n_step):
    """By path, as `leaves_of` a batch has them."""
    row, last = {}, len(episode.steps) - 1
    for path, offsets in read.items():
        wished = t + np.array(offsets).ravel()
        places, axis = wished.clip(0, last).tolist(), np.shape(offsets)
        cells = [transition(episode, at, 1 if axis else n_step) for at in places]
        for column in [c for c in cells[0] if f"{c}/".startswith(f"{path}/")]:
            values = np.stack([cell[column] for cell in cells])
            row[column] = values if axis else values[0]
        is_next = path.startswith("next_obs") and episode.lacks_last_obs
        row[f"mask/{path}"] = ((wished >= 0) & (wished <= last - is_next)).reshape(axis)
    return row


def fits(episode, t, read, pad, from_start):
    wished = [t + k for offsets in read.values() for k in np.ravel(offsets)] or [t]
    before, after = (np.inf, np.inf) if pad is True else pad or (0, 0)
    last = len(episode.steps) - 1
    needs_next = any(p.startswith("next_obs") and 0 in np.ravel(o) for p, o in read.items())
    return (
        -before <= min(wished)
        and max(wished) <= last + after
        and not (needs_next and episode.lacks_last_obs and t == last)
        and not (from_start and (t or not episode.is_whole))
    )


def random_read(rng, example, n_step):
    """Paths that do not overlap, whose returns have one meaning."""
    read, returns_have_axis = {}, rng.random() < 0.5
    for part in sorted({path.split("/")[0] for path in example} - {"priority"} | {"discount"}):
        inner = [path for path in example if path.startswith(f"{part}/")]
        for path in inner if inner and rng.random() < 0.5 else [part]:
            is_bound = part in OF_RETURNS and n_step > 1
            start = int(rng.choice([-3, -1, 0, 0, 0, 1, 2]))
            if rng.random() < 0.35:
                read[path] = start
                if returns_have_axis if is_bound else rng.random() < 0.5:
                    scattered = rng.integers(-2, 4, rng.integers(1, 4)).tolist()
                    read[path] = range(start, start + 3) if rng.random() < 0.5 else scattered
    return read


class Checker:
    """`shares` has the episodes of each source that `source` draws from, with its share."""

    def __init__(self, source, shares, n_step, rng):
        self.source, self.shares, self.n_step, self.rng = source, shares, n_step, rng
        episodes = [episode for each, _ in shares for episode in each]
        self.places = {int(s["action"]): (e, t) for e in episodes for t, s in enumerate(e.steps)}
        batch = source.sample(100 * len(self.places), read=["action"])
        self.serials = dict(
            zip(host(batch.index).tolist(), host(batch.action).tolist(), strict=True)
        )
        assert sorted(self.serials.values()) == sorted(self.places)
        self.example = episodes[0].steps[0]

    def place(self, index):
        return self.places[self.serials[index]]

    def compare(self, batch, read):
        indices, rows = np.unique(host(batch.index), return_inverse=True)
        expected = [expected_row(*self.place(i), read, self.n_step) for i in indices.tolist()]
        found = {path: host(leaf) for path, leaf in leaves_of(batch._arrays()).items()}
        shape = found.pop("index").shape
        assert found.pop("weight").shape == shape
        assert found.keys() == expected[0].keys()
        assert list(batch.mask) == list(read)
        for path, values in found.items():
            wanted = np.stack([row[path] for row in expected])[rows.ravel()]
            wanted = wanted.reshape((*shape, *wanted.shape[1:]))
            np.testing.assert_array_equal(values, wanted, f"{path} of {read}", strict=True)

    def chances(self, read, pad, from_start):
        """By serial; None if a source has nothing to draw."""
        chances = {}
        for episodes, share in self.shares:
            masses = {
                int(step["action"]): step["priority"]
                for episode in episodes
                for t, step in enumerate(episode.steps)
                if fits(episode, t, read, pad, from_start)
            }
            if not masses:
                return None
            chances |= {s: share * mass / sum(masses.values()) for s, mass in masses.items()}
        return chances

    def draw(self, *, prefetched=False, size=3000):
        rng, read = self.rng, random_read(self.rng, self.example, self.n_step)
        pad = [False, False, True, tuple(rng.integers(0, 3, 2).tolist())][rng.integers(4)]
        options = {"read": read, "pad": pad, "from_start": bool(rng.random() < 0.25)}

        def sample():
            if prefetched:
                return next(self.source.prefetch(size, **options))
            return self.source.sample(size, **options)

        if (chances := self.chances(**options)) is None:
            with pytest.raises(ValueError, match=r"no step has|no first step|no episode|No step"):
                sample()
            return
        self.compare(batch := sample(), read)
        drawn = np.array([self.serials[index] for index in host(batch.index).tolist()])
        counts = np.array([(drawn == serial).sum() for serial in chances])
        assert counts.sum() == size, options
        expected = size * np.array([*chances.values()])
        assert (abs(counts - expected) <= 5 * expected**0.5 + 1).all(), options
        if len(self.shares) == 1:  # beta is 1
            masses = np.array([chances[serial] for serial in drawn.tolist()])
            np.testing.assert_allclose(host(batch.weight), masses.min() / masses, rtol=1e-6)

    def by_index(self):
        rng, source = self.rng, self.source
        shape = [(), (7,), (2, 3)][rng.integers(3)]
        index = np.asarray(rng.choice(list(self.serials), shape))
        given = torch.from_numpy(index) if rng.random() < 0.5 else index
        self.compare(
            source.get(given, read=(read := random_read(rng, self.example, self.n_step))), read
        )

        places = [self.place(each) for each in index.ravel().tolist()]
        before, after = (host(side) for side in source.extent(given))
        assert before.shape == after.shape == shape
        assert before.ravel().tolist() == [t for _, t in places]
        assert after.ravel().tolist() == [len(episode.steps) - 1 - t for episode, t in places]

        offsets = np.array([-(2**63), -2, 0, 1, 3, 2**63 - 1])
        shifted = host(source.shift(given[..., None], offsets)).reshape(-1, len(offsets))
        for (episode, t), row in zip(places, shifted.tolist(), strict=True):
            wished = [min(max(t + k, 0), len(episode.steps) - 1) for k in offsets.tolist()]
            assert [self.serials[i] for i in row] == [episode.steps[k]["action"] for k in wished]

    def run(self, rounds, *, by_index=True):
        for number in range(rounds):
            self.draw(prefetched=number % 4 == 3)
            if by_index:
                self.by_index()


def check_buffer(make, seed, rounds=6, **options):
    """`make(capacity, **options)` gives a buffer. Reads come before and after it has wrapped."""
    rng, prioritized = np.random.default_rng(seed), seed % 2 == 1
    envs, each, n_step = int(rng.integers(2, 4)), int(rng.integers(9, 20)), [1, 3, 50][seed % 3]
    sampler = Prioritized(1.0, 1.0, eps=0) if prioritized else None
    for adds in (each - 2, 3 * each + 1):
        settings = {"num_envs": envs, "n_step": n_step, "sampler": sampler, "seed": seed}
        with make(envs * each, **DECLARED, **settings) as buffer:
            episodes = fill(buffer, rng, envs, each, adds, prioritized)
            Checker(buffer, [(episodes, 1)], n_step, rng).run(rounds, **options)
