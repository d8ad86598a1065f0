"""`compress=True` changes no result, and its memory follows the data."""

import errno
import itertools
import json
import os

import gymnasium
import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from obsbuf import Demos, DTypeError, Field, Prioritized, ReplayBuffer
from obsbuf._replay import records
from obsbuf._steps.frames import frame_shape, pixel_bytes, stack_of
from tests.support import ROOT, assert_same, in_fork, linux_only, random_values
from tests.test_replay import SERIAL, as_dict

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:obsbuf")]

STACK = Field("T=4 H=84 W=84", "uint8", history="T")
FIELDS = [
    Field("T=4 H=21 W=23", "uint8", history="T"),
    Field("H=20 W=17 T=3", "uint8", history="T"),
    Field("H=9 W=11 C=6", "uint8", history=("C", 2)),
    Field("T=18 300", "bool", history="T"),
    Field("H=40 W=41 C=3", "uint8"),
    Field("H=16 W=16", "float16"),
    Field("513", "int64"),
    Field("T=2 5", "float32", history="T"),
    Field("0 3", "int32"),
]
KINDS = ("still", "sprite", "sprite", "sprite", "flat", "noise", "zeros")


def changed(rng, frame, kind):
    """The frame that follows."""
    fresh = random_values(rng, frame.shape, frame.dtype.name)
    if kind == "sprite":
        return np.where(rng.random(frame.shape) < 0.03, fresh, frame)
    flat = np.broadcast_to(fresh[(slice(1),) * frame.ndim], frame.shape)
    return {"still": frame, "flat": flat, "noise": fresh, "zeros": np.zeros_like(frame)}[kind]


class Cameras:
    """Steps of some envs, whose frames change as `kinds` say, and whose stacks restart at times."""

    def __init__(self, fields, envs=1, seed=0, ends=0.03):
        self.fields, self.envs, self.ends, self.serial = fields, envs, ends, 0
        self.rng = np.random.default_rng(seed)
        blank = [np.zeros((envs, *frame_shape(field)), field.dtype) for field in fields]
        self.stacks = [[each] * stack_of(f)[1] for f, each in zip(fields, blank, strict=True)]

    def obs(self):
        pairs = zip(self.fields, self.stacks, strict=True)
        return tuple(np.concatenate(stack, 1 + stack_of(field)[0]) for field, stack in pairs)

    def move(self, kinds, restarts):
        for stack in self.stacks:
            frame = changed(self.rng, stack[-1], self.rng.choice(kinds))
            stack[:] = [*stack[1:], frame]
            if restarts:
                stack[:-1] = [frame if self.rng.random() < 0.5 else np.zeros_like(frame)] * (
                    len(stack) - 1
                )

    def step(self, kinds=KINDS):
        rng, obs = self.rng, self.obs()
        self.move(kinds, rng.random() < self.ends / 3)
        next_obs, ended = self.obs(), rng.random() < self.ends
        if ended and rng.random() < 0.7:
            self.move(kinds, True)
        serials, self.serial = self.serial + np.arange(self.envs), self.serial + self.envs
        return obs, serials, serials % 7, next_obs, [ended] * self.envs, [False] * self.envs


def new_buffer(capacity, fields=(STACK,), **options):
    defaults = {"device": None, "seed": 0, "compress": True}
    return ReplayBuffer(capacity, obs=tuple(fields), action=SERIAL, **defaults | options)


def reads(buffer):
    window = {"obs": [-2, 0, 1], "next_obs": [3], "action": [0]}
    batches = [buffer.sample(24), buffer.sample(5, read=window, pad=True)]
    batches += [buffer.sample(3, read=["next_obs"]), buffer.sample_sequences(3, 1)]
    return as_bits((*map(as_dict, [*batches, buffer.get(batches[0].index)]), len(buffer)))


def as_bits(value):
    """So that one NaN differs from another."""
    if isinstance(value, dict | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: as_bits(each) for key, each in items}
    return value.tobytes() if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize("where", ["private", "shared", "file"])
@settings(max_examples=12)
@given(
    st.lists(st.sampled_from(FIELDS), min_size=1, max_size=3),
    st.sampled_from([2, 9, 60]),
    st.integers(1, 3),
    st.sampled_from(["SameStep", "NextStep"]),
    st.integers(0),
)
def test_batches_equal_those_without_it(tmp_path_factory, where, fields, length, envs, mode, seed):
    folder, cameras = tmp_path_factory.mktemp("steps"), Cameras(fields, envs, seed)
    home = {"private": {}, "shared": {"shared": True}, "file": {"storage": folder}}[where]
    options = {"num_envs": envs, "n_step": 3, "sampler": Prioritized(), "autoreset_mode": mode}
    plain = new_buffer(length * envs, fields, compress=False, **options)
    buffer, rng = new_buffer(length * envs, fields, **options, **home), cameras.rng
    for _ in range(8):
        kinds = KINDS if rng.random() < 0.5 else ["sprite"]
        for _ in range(rng.integers(2, 70)):
            step, call = cameras.step(kinds), "add" if rng.random() < 0.95 else "extend"
            if rng.random() < 0.05:
                with pytest.raises(DTypeError):
                    buffer.add(step[3], step[1] + 0.5, step[2], step[0], *step[4:])
            for each in (plain, buffer):
                getattr(each, call)(*step)
        assert reads(buffer) == reads(plain)
        if rng.random() < 0.5:
            buffer.save(folder / "saved.h5")
            buffer = ReplayBuffer.load(folder / "saved.h5", compress=rng.random() < 0.8, **home)
    batches = [as_bits(as_dict(next(each.prefetch(9)))) for each in (plain, buffer)]
    assert batches[0] == batches[1]


def plain_decoding(data, size, pixel):
    """A chain's last frame, by docs/formats.md alone."""
    data, room = iter(data.tolist()), -(-size // 512) * 512

    def marked(marks):
        bits = [mark >> bit & 1 for mark in marks for bit in range(8)]
        return [next(data) if bit else 0 for bit in bits]

    def patch(first):
        firsts = itertools.chain([first], data)
        groups = [marked(marked(marked([next(firsts)]))) for _ in range(room // 512)]
        return np.array(groups, np.uint8).ravel()

    if next(data):
        frame = patch(next(data))
        for at in range(pixel, room):
            frame[at] ^= frame[at - pixel]
    else:
        frame = np.array([*itertools.islice(data, size), *[0] * (room - size)], np.uint8)
    for first in data:
        frame ^= patch(first)
    return frame[:size]


@pytest.mark.parametrize("field", [FIELDS[4], FIELDS[5], FIELDS[6]], ids=repr)
def test_the_bytes_in_a_file_are_as_documented(field, tmp_path):
    buffer, cameras = new_buffer(30, [field]), Cameras([field])
    steps = [cameras.step() for _ in range(30)]
    for step in steps:
        buffer.add(*step)
    buffer.save(tmp_path / "saved.h5")
    with h5py.File(tmp_path / "saved.h5") as file:
        ranges, data = file["frames/0"][:][file["next_obs/0"][:]], file["compressed/0"][:]
        assert json.loads(file["header"][0])["compress"] is True
    assert {data[start] for start, _ in ranges} == {0, 1}
    assert len(np.unique(ranges[:, 0])) < 25  # so there are patches
    for (start, end), step in zip(ranges, steps, strict=True):
        expected = step[3][0].tobytes()
        found = plain_decoding(data[start:end], len(expected), pixel_bytes(field))
        assert found.tobytes() == expected


def kept_buffer():
    """What tests/data/replay-compressed-2.h5 holds."""
    fields = FIELDS[0], FIELDS[5], FIELDS[7]
    buffer, cameras = new_buffer(16, fields, num_envs=2, n_step=2), Cameras(fields, 2, ends=0.2)
    for _ in range(11):
        buffer.add(*cameras.step())
    return buffer


def test_the_kept_file_opens():
    assert reads(ReplayBuffer.load(ROOT / "tests/data/replay-compressed-2.h5")) == reads(
        kept_buffer()
    )


def test_a_compressed_file_opens_as_demonstrations(tmp_path):
    kept_buffer().save(tmp_path / "compressed.h5")
    ReplayBuffer.load(tmp_path / "compressed.h5", compress=False).save(tmp_path / "plain.h5")
    found, expected = (
        Demos.open(tmp_path / name, device=None, seed=0) for name in ("compressed.h5", "plain.h5")
    )
    assert as_bits(as_dict(found.sample(40))) == as_bits(as_dict(expected.sample(40)))


def fill(buffer, cameras, steps, kind):
    for _ in range(steps):
        buffer.add(*cameras.step([kind]))
    return buffer


@linux_only
@pytest.mark.parametrize("where", ["private", "shared", "file"])
def test_memory_follows_the_data_there_and_back(where, tmp_path):
    home = {"private": {}, "shared": {"shared": True}, "file": {"storage": tmp_path / "f"}}[where]
    buffer, cameras = new_buffer(1500, **home), Cameras([STACK], ends=0.002)
    plain = fill(new_buffer(1500, compress=False), cameras, 1500, "noise").nbytes
    sizes = {"flat": [], "noise": []}
    for kind in ("flat", "noise") * 2 + ("flat",):
        fill(buffer, cameras, 2300, kind)
        held = buffer._storage._records.mapping
        in_use = len(held) - records.native.untouched_bytes(held)
        in_use = (tmp_path / "f").stat().st_blocks * 512 if where == "file" else in_use
        assert in_use < buffer.nbytes + 2.5e6  # a huge page, and a segment
        sizes[kind].append(buffer.nbytes)
    assert max(sizes["flat"]) < plain / 25
    assert 0.98 * plain < min(sizes["noise"]) <= max(sizes["noise"]) < 1.05 * plain


def test_pong_takes_a_small_part_of_a_frame_and_its_file_no_more(tmp_path):
    pytest.importorskip("ale_py")
    env = gymnasium.wrappers.FrameStackObservation(
        gymnasium.make("ALE/Pong-v5", obs_type="grayscale"), 4
    )
    buffer = ReplayBuffer(
        600, obs=Field("T=4 210 160", "uint8", history="T"), action=SERIAL, compress=True
    )
    seen = [env.reset(seed=0)[0]]
    for t in range(600):
        seen.append(env.step(t // 5 % 6)[0])
        buffer.add(seen[t][None], [t], [0], seen[t + 1][None], [False], [False])
    assert buffer.nbytes < 600 * 210 * 160 / 50
    buffer.save(tmp_path / "saved.h5")
    loaded = ReplayBuffer.load(tmp_path / "saved.h5", device=None)
    assert max(loaded.nbytes, (tmp_path / "saved.h5").stat().st_size) < 1.05 * buffer.nbytes
    batch = loaded.sample(200)
    assert_same(batch.next_obs, np.array(seen)[batch.action + 1])


def test_stacks_that_are_padded_with_zeros_do_not_swell_the_file(tmp_path):
    buffer, rng = new_buffer(600), np.random.default_rng(0)
    frames = np.zeros((1, 7, 84, 84), np.uint8)
    frames[0, 3:] = rng.integers(256, size=(84, 84))
    for t in range(600):
        frames[0, 3:, 0, 0] = frames[0, 3:, 0, 0] if t % 3 else rng.integers(256, size=4)
        obs, next_obs = (frames[:, t % 3 + k :][:, :4] for k in (0, 1))
        buffer.add((obs,), [t], [0], (next_obs,), [t % 3 == 2], [False])
    buffer.save(tmp_path / "saved.h5")
    assert (tmp_path / "saved.h5").stat().st_size < 1.5 * buffer.nbytes


@pytest.mark.parametrize("size", [256, 400, 1024])
def test_small_frames_of_noise_take_little_more_than_without_it(size):
    frames, zeros = (
        random_values(np.random.default_rng(0), (9001, size), "uint8"),
        np.zeros(9000, int),
    )
    buffers = [new_buffer(9000, [Field((size,), "uint8")], compress=each) for each in (False, True)]
    for buffer in buffers:
        buffer.extend((frames[:-1],), zeros, zeros, (frames[1:],), zeros, zeros)
    assert buffers[1].nbytes < 1.1 * buffers[0].nbytes


def test_only_what_is_certain_is_checked_at_first_and_the_rest_as_it_comes(monkeypatch):
    monkeypatch.setattr("obsbuf._memory.limits.available_memory", lambda: 2e8)
    with pytest.raises(MemoryError):
        new_buffer(1_000_000, compress=False)
    with pytest.raises(MemoryError, match="each env's newest frames"):
        new_buffer(1_000_000, num_envs=10_000)
    buffer, twin = (new_buffer(1_000_000, num_envs=2) for _ in range(2))
    cameras = Cameras([STACK], 2)
    with monkeypatch.context() as patch:
        twin._storage._store.allowance = 1 << 40
        patch.setattr(records, "available_memory", lambda: 0)
        with pytest.raises(MemoryError, match="The step was not added"):  # noqa: PT012
            for _ in range(1000):
                buffer.add(*(step := cameras.step(["noise"])))
                twin.add(*step)
    assert (reads(buffer), buffer.nbytes) == (reads(twin), twin.nbytes)
    for each in (buffer, twin):
        each.add(*step)
    assert reads(buffer) == reads(twin)


@linux_only
def test_a_full_disk_refuses_the_step_and_changes_nothing(tmp_path):
    def fill_the_disk():
        buffer, cameras = new_buffer(500, storage=tmp_path), Cameras([STACK])
        twin = new_buffer(500)
        for _ in range(20):
            buffer.add(*(step := cameras.step(["noise"])))
            twin.add(*step)
        fd = buffer._storage._records.block.fd
        os.dup2(os.open("/dev/full", os.O_RDWR), fd)
        with pytest.raises(OSError, match="disk is full") as caught:  # noqa: PT012
            for _ in range(20):
                buffer.add(*(step := cameras.step(["noise"])))
                twin.add(*step)
        assert caught.value.errno == errno.ENOSPC
        assert reads(buffer) == reads(twin)

    assert in_fork(fill_the_disk) == 0


@pytest.mark.filterwarnings("error:obsbuf")
def test_a_still_picture_after_an_end_is_not_taken_for_a_reset_row():
    buffer, still = new_buffer(50), (np.ones((1, *STACK.shape), np.uint8),)
    for t in range(20):
        buffer.add(still, [t], [0], still, [t % 2 == 0], [False])
    cameras = Cameras([STACK], ends=0)
    with pytest.warns(UserWarning, match="NextStep"):  # noqa: PT031
        for t in range(20):
            obs, action, _, next_obs, _, no = cameras.step(["noise"])
            buffer.add(obs, action, [0], next_obs, [t % 2 == 0], no)


def test_the_option_is_a_flag_that_cannot_change():
    with pytest.raises(TypeError, match="compress"):
        new_buffer(5, compress="zstd")
    buffer = new_buffer(5)
    assert buffer.compress is True
    with pytest.raises(AttributeError, match="compress"):
        buffer.compress = False
