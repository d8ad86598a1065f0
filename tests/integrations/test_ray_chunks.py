"""The wire format, which needs no Ray."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from obsbuf import Field, ReplayBuffer
from obsbuf._distributed.chunks import Outbox, layout_of
from obsbuf._replay.pieces import IMPORT_RUN
from obsbuf._steps.frames import stack_of
from tests.support import assert_same, random_values

FIELDS = [
    Field((), "int64"),
    Field("3", "bool"),
    Field("0 2", "float32"),
    Field("T=3 5", "float16", history="T"),
    Field("2 T=4", "uint8", history="T"),
    Field("H=3 C=6", "uint8", history=("C", 3)),
    Field("T=2 4100", "uint8", history="T"),
    Field("H=5 C=1800", "uint8", history=("C", 2)),
    Field("2100", "float32"),
]


def unpacked(chunk, layout):
    """The steps of each lane, one by one."""
    chunk, row = pickle.loads(pickle.dumps(chunk)), 0
    shard = Outbox(layout, 1, 20)
    for lane, start, stop in chunk.spans:
        run = np.array([(0, row, row := row + stop - start, True)], IMPORT_RUN)
        shard.import_(layout_of(layout), chunk.piece, run)
        indices = shard.settings.indices(0, shard.lane(0).count + np.arange(start - stop, 0))
        leaves = shard.reader(layout.plan.fields)(indices).values()
        yield from ((lane, [leaf[i] for leaf in leaves]) for i in range(len(indices)))


def moved_on(rng, field, value):
    fresh, (axis, depth) = random_values(rng, value.shape, field.dtype.name), stack_of(field)
    if depth == 1 or rng.random() < 0.15:
        return fresh
    width = field.shape[axis] // depth
    joined = np.concatenate([value, fresh], 1 + axis)
    return joined.take(range(width, width + field.shape[axis]), 1 + axis)


@pytest.mark.filterwarnings("ignore:obsbuf")
@settings(max_examples=80)
@given(st.lists(st.sampled_from(FIELDS), min_size=1, max_size=3), st.integers(1, 9), st.integers(0))
def test_chunks_hold_exactly_the_steps_that_were_added(fields, length, seed):
    rng, envs = np.random.default_rng(seed), 3
    action = FIELDS[-(seed % 2)]
    layout = ReplayBuffer(1, obs=tuple(fields), action=action, compress=seed % 3 == 0)._settings
    outbox, sent = Outbox(layout, envs, length), np.zeros(envs, np.int64)

    def fresh(field):
        return random_values(rng, (envs, *field.shape), field.dtype.name)

    obs = tuple(map(fresh, fields))
    for _ in range(5):
        expected = []
        for _ in range(rng.integers(1, length + 1)):
            obs = tuple(
                [value, fresh(field), np.zeros_like(value)][rng.choice(3, p=[0.8, 0.1, 0.1])]
                for field, value in zip(fields, obs, strict=True)
            )
            after = tuple(moved_on(rng, *pair) for pair in zip(fields, obs, strict=True))
            flags = rng.random((2, envs)) < 0.1
            leaves = [*obs, *after, *flags, rng.random(envs, np.float32), fresh(action)]
            lanes = rng.permutation(envs)[: rng.integers(1, 2 * envs)].tolist()
            outbox.add(layout.plan.nest([leaf[lanes] for leaf in leaves]), lanes)
            expected += [(lane + 10, [leaf[lane] for leaf in leaves]) for lane in lanes]
            obs = after
        lanes, counts = np.arange(envs), outbox.spans()[:envs, 1]
        found, sent = unpacked(outbox.chunk(lanes, lanes + 10, sent, counts), layout), counts
        expected.sort(key=lambda step: step[0])
        for (lane, leaves), (its_lane, its_leaves) in zip(found, expected, strict=True):
            assert lane == its_lane
            assert_same(*([leaf.tobytes() for leaf in each] for each in (leaves, its_leaves)))


def test_a_stack_travels_as_little_more_than_one_frame():
    stack = Field("T=4 H=84 W=84", "uint8", history="T")
    outbox = Outbox(ReplayBuffer(1, obs=stack, action=FIELDS[0])._settings, 1, 64)
    frames = random_values(np.random.default_rng(0), (1, 68, 84, 84), "uint8")
    for t in range(64):
        obs, after = frames[:, t : t + 4], frames[:, t + 1 : t + 5]
        outbox.add((obs, after, [False], [False], [1.0], [0], {}), None)
    chunk = outbox.chunk(*np.array([[0], [0], [0], [64]]))
    assert len(pickle.dumps(chunk)) < 1.1 * 64 * 84 * 84


def test_compressed_steps_travel_compressed():
    stack = Field("T=4 H=84 W=84", "uint8", history="T")
    outbox = Outbox(ReplayBuffer(1, obs=stack, action=FIELDS[0], compress=True)._settings, 1, 64)
    frames = np.zeros((1, 68, 84, 84), np.uint8) + np.arange(84, dtype=np.uint8) // 20
    frames[0, np.arange(68), np.arange(68)] = 200
    for t in range(64):
        obs, after = frames[:, t : t + 4], frames[:, t + 1 : t + 5]
        outbox.add((obs, after, [False], [False], [1.0], [0], {}), None)
    assert len(pickle.dumps(outbox.chunk(*np.array([[0], [0], [0], [64]])))) < 64 * 84 * 84 / 10
