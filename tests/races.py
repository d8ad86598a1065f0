"""Writers and readers in real processes, on rows that check themselves. Needs no torch.

Every byte of a step follows from its serial number, which the action carries. A stream goes on for
five steps, jumps at each of the next five, and then has five whose frames never repeat.
"""

import contextlib
import mmap
import multiprocessing
import os
import random
import signal
import threading
import time
import warnings

import numpy as np
import pytest

from obsbuf import DTypeError, Field, Prioritized, ReplayBuffer
from tests.mutants import KILL_POINTS, LOG_POINTS, SEGMENT_POINTS, SWITCH
from tests.support import wait_until

WIDTH = 512
OBS = {"stack": Field(f"T=3 {WIDTH}", "int64", history="T"), "state": Field((), "int64")}
RUN = 10**9  # serial numbers of one writer in one lane


def new_buffer(capacity, **options):
    defaults = {"n_step": 2, "gamma": 0.5, "shared": True, "device": None, "seed": 0}
    return ReplayBuffer(capacity, obs=OBS, action=Field((), "int64"), **defaults | options)


def values(serials, *, after):
    kind = serials // 5 % 3
    start = serials + after + (kind > 0) * 7 * serials + (kind == 2) * after * 100
    return {
        "stack": (start[..., None] + np.arange(3))[..., None] + np.arange(WIDTH),
        "state": start,
    }


def step(serials):
    serials, no = np.asarray(serials), np.zeros(len(serials), bool)
    return values(serials, after=0), serials, serials % 100, values(serials, after=1), no, no


def verify(batch):
    further = (batch.discount == 0.25).astype(int)
    for found, serials, after in [
        (batch.obs, batch.action, 0),
        (batch.next_obs, batch.action + further, 1),
    ]:
        for key, expected in values(serials, after=after).items():
            assert (found[key] == expected).all(), "a torn row"
    assert (batch.reward == batch.action % 100 + further * ((batch.action + 1) % 100) / 2).all()
    if batch.first is not None:
        assert ((np.diff(batch.action) == 1) | batch.first[:, 1:]).all()
    return batch


def write(writer, run, progress=None, steps=None):
    """`progress` gets the number of adds begun, and of those that have returned."""
    warnings.simplefilter("ignore")
    progress = np.zeros(2, int) if progress is None else progress
    starts = (run * 8 + np.array(writer.envs)) * RUN
    while progress[1] != steps:
        arguments = step(starts + progress[1])
        progress[0] += 1
        writer.add(*arguments)
        progress[1] += 1


def counters():
    return np.frombuffer(mmap.mmap(-1, 16), np.int64)


@contextlib.contextmanager
def running(target, *arguments, method="fork"):
    process = multiprocessing.get_context(method).Process(target=target, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def lap_a_tiny_ring(prioritized=False, redraws=300, **options):
    buffer = new_buffer(8, num_envs=2, sampler=Prioritized() if prioritized else None, **options)
    write(buffer.writer(), 0, steps=4)
    store, deadline = buffer._storage._store, time.monotonic() + 100
    with running(write, buffer.writer([0]), 1), running(write, buffer.writer([1]), 1):
        batches = buffer.prefetch(16)
        while store.redraws < redraws:
            verify(next(batches))
            verify(buffer.sample_sequences(8, 3))
            batch = verify(buffer.sample(64))
            if prioritized:
                buffer.update_priorities(batch.index, batch.action % 3 + 1)
            assert time.monotonic() < deadline


def check_lane(buffer, run, progress):
    """Steps whose `add` returned are there until evicted, and the one in progress may be."""
    found = np.unique(verify(buffer.sample(200)).action)
    steps = found[found // RUN == run * 8] % RUN
    newest = steps.max(initial=-1)
    assert progress[1] - 1 <= newest < progress[0], "a step is lost"
    assert steps.tolist() == list(range(max(0, newest - 2), newest + 1)), "a step is lost"


def kill_writers(kills, seed=0, **options):
    """Goes on until one in twenty of `kills` has come inside `add`. Returns both counts."""
    buffer = new_buffer(6, num_envs=2, **options)
    delays, inside, bystander = random.Random(seed), 0, counters()
    with running(write, buffer.writer([1]), 0, bystander):
        for run in range(1, 5 * kills):
            with running(write, buffer.writer([0]), run, progress := counters()):
                while progress[1] < 1:
                    time.sleep(1e-4)
                time.sleep(delays.random() * 1e-3)
            inside += progress[0] > progress[1]
            check_lane(buffer, run, progress)
            if run >= kills and inside >= kills / 20:
                break
        wait_until(lambda steps=bystander[1]: bystander[1] > steps, "the other writer to go on")
    assert buffer.nbytes <= 2 * 7 * 6 * (8 * WIDTH + 200)  # as if nothing were shared
    return run, int(inside)


def _read_until_told(buffer, progress):
    while not progress[0]:
        verify(buffer.sample(200))
        progress[1] += 1


def stop_a_reader():
    buffer, progress = new_buffer(4), counters()
    write(buffer.writer(), 0, steps=4)
    with running(_read_until_told, buffer, progress) as reader:
        wait_until(lambda: progress[1] or reader.exitcode, "the first batch")
        for run in range(1, 200):
            os.kill(reader.pid, signal.SIGSTOP)
            write(buffer.writer(), run, steps=9)
            os.kill(reader.pid, signal.SIGCONT)
            time.sleep(1e-3)
        progress[0] = 1
        reader.join(30)
        assert reader.exitcode == 0


def refuse_a_step():
    """The fault is in the last field that is written, so the frames have been by then."""
    number = Field((), "int8")
    buffer = ReplayBuffer(3, obs=number, action=number, device=None, seed=0)
    for t in range(9):
        buffer.add([t], [t], [0], [t + 1], [False], [False])
    with pytest.raises(DTypeError):
        buffer.add([9], [300], [0], [10], [False], [False])
    batch = buffer.sample(100)
    assert {*zip(batch.obs, batch.action, strict=True)} == {(6, 6), (7, 7), (8, 8)}, "a torn row"


def _write_until_killed(writer, run, progress, steps, point):
    write(writer, run, progress, steps)
    os.environ[SWITCH] = point
    write(writer, run, progress)


def kill_at_each_point(compress=False):
    """In the build of mutants.py."""
    buffer, run = new_buffer(3, compress=compress), 0
    for steps in range(1, 16):
        for point in KILL_POINTS | SEGMENT_POINTS if compress else KILL_POINTS:
            run, progress = run + 1, counters()
            with running(
                _write_until_killed, buffer.writer(), run, progress, steps, point
            ) as child:
                child.join(30)
                assert child.exitcode == -signal.SIGKILL, point
            check_lane(buffer, run, progress)
    assert buffer.nbytes <= 7 * 6 * (8 * WIDTH + 200), "entries have leaked"


def _update_until_killed(buffer, indices, point):
    os.environ[SWITCH] = point
    buffer.update_priorities(indices, np.full(len(indices), 3.0))


def kill_in_a_priority_update():
    """In the build of mutants.py. The survivor's draws follow the weights that it reports."""
    for point in LOG_POINTS:
        buffer = new_buffer(10, sampler=Prioritized(1, 1, eps=0))
        write(buffer.writer(), 0, steps=10)
        indices = np.unique(buffer.sample(300).index)
        with running(_update_until_killed, buffer, indices[:5], point) as child:
            child.join(30)
            assert child.exitcode == -signal.SIGKILL
        buffer.update_priorities(indices[-1:], [2.0])
        batch = buffer.sample(4000)
        _, places, counts = np.unique(batch.index, return_index=True, return_counts=True)
        masses = 1 / batch.weight[places]
        assert masses.round(3).tolist() in ([3] * 5 + [1] * 4 + [2], [1] * 9 + [2])
        expected = 4000 * masses / masses.sum()
        assert ((counts - expected) ** 2 / expected).sum() < 30  # chi-square, 9 degrees, 0.05%


def follow_a_stream():
    buffer = new_buffer(20)
    write(buffer.writer(), 0, steps=20)
    verify(buffer.sample(200))


def read_the_oldest_frames():
    """Compressed, they lie in a segment that the writer has long left."""
    buffer, lengths = new_buffer(4, compress=True), random.Random(0).choices((3, 4, 5), k=150)
    for serial in (15 * run + t for run, length in enumerate(lengths) for t in range(length)):
        buffer.add(*step([serial]))
        verify(buffer.sample(30))


def verify_windows(batch, offsets, origins):
    """Streams break where `step` says that they jump. Eviction may cut an episode anywhere."""
    serials, inside = batch.action, batch.mask["action"]
    wished = origins[:, None] + offsets
    low, high = serials[:, :1], serials[:, -1:]
    assert (serials == wished.clip(low, high)).all(), "a torn row"
    assert (inside == (serials == wished)).all(), "a torn row"
    for found, after in [(batch.obs, 0), (batch.next_obs, 1)]:
        for key, expected in values(serials, after=after).items():
            assert (found[key] == expected).all(), "a torn row"
    continues = batch.obs["state"][:, 1:] == batch.next_obs["state"][:, :-1]
    assert (continues | (np.diff(serials) == 0)).all(), "a window has left its episode"


def read_windows(prioritized=False, redraws=200):
    buffer = new_buffer(16, num_envs=2, sampler=Prioritized() if prioritized else None)
    write(buffer.writer(), 0, steps=8)
    offsets, store, deadline = np.arange(-3, 2), buffer._storage._store, time.monotonic() + 100
    options = {"read": dict.fromkeys(("obs", "next_obs", "action"), offsets), "pad": True}
    with running(write, buffer.writer([0]), 1), running(write, buffer.writer([1]), 1):
        batches = buffer.prefetch(8, **options)
        while store.redraws < redraws:
            for batch in (next(batches), buffer.sample(32, **options)):
                verify_windows(batch, offsets, batch.action[:, 3])
            with contextlib.suppress(IndexError):
                again = buffer.get(batch.index[:2], read=options["read"])
                verify_windows(again, offsets, batch.action[:2, 3])
            with contextlib.suppress(ValueError):  # at times, no episode is long enough
                batch = buffer.sample(8, read=options["read"], pad=(2, 0))
                verify_windows(batch, offsets, batch.action[:, 3])
                assert batch.mask["action"][:, 2:].all()
            assert time.monotonic() < deadline


def update_beside_reads():
    wide = Field("40000", "uint8")
    buffer = ReplayBuffer(8, obs=Field((), "int64"), action=wide, extras=wide, device=None)
    steps, no, zeros = np.arange(8), np.zeros(8, bool), np.zeros((8, 40_000), np.uint8)
    buffer.extend(steps, zeros, steps, steps + 1, no, no, extras=zeros)
    index, stop, seen = np.unique(buffer.sample(500).index), threading.Event(), set()

    def update(version=0):
        while not stop.wait(1e-4):
            values = zeros + (version := (version + 1) % 256)
            buffer.update(index, action=values, extras=values)

    (thread := threading.Thread(target=update)).start()
    try:
        batches = buffer.prefetch(64)
        while len(seen) < 100:
            for batch in (buffer.sample(64), next(batches), buffer.get(index)):
                versions = np.unique([batch.action[:, ::999], batch.extras[:, ::999]])
                assert len(versions) == 1, "a torn row"
                seen.add(versions[0])
    finally:
        stop.set()
        thread.join()
