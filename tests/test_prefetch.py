import threading

import numpy as np
import pytest

from obsbuf import Field, ReplayBuffer
from obsbuf._replay.host import HostStorage
from tests.support import wait_until

SHAPE = (2, 20_000)  # large enough that the gather releases the GIL


def filled(capacity, steps):
    obs, action = Field(SHAPE[1:], "int32"), Field((), "int64")
    buffer = ReplayBuffer(capacity, obs=obs, action=action, num_envs=2, seed=0)
    for t in range(steps):
        add(buffer, t)
    return buffer


def add(buffer, t):
    obs, next_obs = (np.full(SHAPE, value, "int32") for value in (t, t + 1))
    buffer.add(obs, [t, t], [0, 0], next_obs, [0, 0], [0, 0])


def serials(batch):
    assert (batch.obs == batch.action[:, None]).all()
    assert (batch.next_obs == batch.action[:, None] + 1).all()
    return batch.action.tolist()


def prefetch_threads():
    return [thread for thread in threading.enumerate() if "obsbuf-prefetch" in thread.name]


def test_it_gives_the_batches_that_sample_would_and_they_stay_as_they_are():
    twin = filled(40, 30)
    held = [batch for batch, _ in zip(filled(40, 30).prefetch(8), range(12), strict=False)]
    assert list(map(serials, held)) == [serials(twin.sample(8)) for _ in range(12)]


def run_beside_adds(capacity):
    buffer, seen = filled(capacity, 1), []
    for turn, batch in zip(range(60), buffer.prefetch(16), strict=False):
        for t in range(3 * turn + 1, 3 * turn + 4):
            add(buffer, t)
        seen.append(serials(batch))
    return seen


@pytest.mark.parametrize("capacity", [2, 8, 200])
def test_timing_changes_nothing_while_adds_lap_the_ring(capacity, monkeypatch):
    prompt = run_beside_adds(capacity)
    gather = HostStorage._gather
    monkeypatch.setattr(
        HostStorage, "_gather", lambda *a: threading.Event().wait(0.003) or gather(*a)
    )
    assert run_beside_adds(capacity) == prompt
    assert max(prompt[-1]) > 100

    monkeypatch.setattr(HostStorage, "_honour_reservations", lambda _: None)  # the control
    with pytest.raises(RuntimeError, match="evicted"):
        run_beside_adds(capacity)


def test_an_add_that_evicts_nothing_does_not_wait_for_the_gather(monkeypatch):
    buffer, gather, release = filled(200, 5), HostStorage._gather, threading.Event()
    batches = buffer.prefetch(4)
    next(batches)
    monkeypatch.setattr(HostStorage, "_gather", lambda *a: release.wait() and gather(*a))
    next(batches)  # starts a gather that cannot finish
    add(buffer, 5)
    assert len(buffer) == 12
    release.set()


def test_rows_are_whole_while_another_thread_adds():
    buffer, stop = filled(4, 1), threading.Event()

    def write(t=1):
        while not stop.is_set():
            add(buffer, t)
            t += 1

    writer = threading.Thread(target=write)
    writer.start()
    try:
        assert next(batch for batch in buffer.prefetch(8) if max(serials(batch)) > 300)
    finally:
        stop.set()
        writer.join()


def test_errors_reach_the_caller(monkeypatch):
    with pytest.raises(ValueError, match="batch_size"):
        filled(4, 1).prefetch(0)
    with pytest.raises(ValueError, match="empty"):
        next(filled(4, 0).prefetch(1))
    with filled(4, 1) as buffer:
        next(batches := buffer.prefetch(1))
    with pytest.raises(ValueError, match="closed"):
        next(batches)
    monkeypatch.setattr(HostStorage, "_gather", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(filled(4, 1).prefetch(1))


def test_the_iterator_outlasts_an_empty_buffer():
    buffer = filled(4, 1)
    next(batches := buffer.prefetch(2))
    buffer.clear()
    assert [serials(next(batches)) for _ in range(2)] == [[0, 0]] * 2  # drawn before
    with pytest.raises(ValueError, match="empty"):
        next(batches)
    add(buffer, 1)
    assert serials(next(batches)) == [1, 1]
    batches.close()
    assert list(batches) == []


def test_the_thread_stops_when_the_iterator_is_dropped():
    buffer = filled(4, 2)
    for _ in buffer.prefetch(64):
        assert prefetch_threads()
        break
    wait_until(lambda: not prefetch_threads(), "the thread to stop")
    for t in range(2, 9):  # no cancelled gather is waited for
        add(buffer, t)
