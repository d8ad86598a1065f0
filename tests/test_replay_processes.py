import copy
import os
import pickle
import re
import signal
import time

import numpy as np
import pytest
from torch.utils.data import DataLoader

from obsbuf import Prioritized, ReplayBuffer
from obsbuf._memory import claims
from obsbuf._steps.reads import parse_read
from tests import mutants, races
from tests.races import RUN, counters, new_buffer, running, step, verify, write
from tests.support import START_METHODS, linux_only, run_script, wait_until

pytestmark = [
    linux_only,
    pytest.mark.usefixtures("no_leaks"),
    pytest.mark.filterwarnings("ignore:obsbuf"),
]


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("method", START_METHODS)
def test_writers_in_other_processes_fill_their_own_lanes(method, on_disk, tmp_path):
    buffer = new_buffer(60, num_envs=3, storage=tmp_path / "steps" if on_disk else "cpu")
    with (
        running(write, buffer.writer([2, 0]), 1, None, 30, method=method) as one,
        running(write, buffer.writer(range(1, 2)), 1, None, 5, method=method) as other,
    ):
        one.join(100), other.join(100)
    expected = [(8 + env) * RUN + t for env in range(3) for t in (range(10, 30), range(5))[env % 2]]
    assert np.unique(verify(buffer.sample(2000)).action).tolist() == expected


def test_a_handle_opens_in_an_unrelated_process_which_needs_no_torch(tmp_path):
    buffer = new_buffer(10, sampler=Prioritized(1, 1, eps=0))
    buffer.add(*step([0]))
    source = """
        import pickle, sys
        from tests.races import step
        buffer = pickle.loads(bytes.fromhex(sys.argv[1]))
        buffer.update_priorities(buffer.sample(1).index, [4.0])
        buffer.add(*step([1]))
        buffer.update_priorities([buffer.sample(99).index.max()], [1.0])
        assert "torch" not in sys.modules
    """
    buffer.sample(1)  # so that this process has a tree to bring up to date
    run_script(tmp_path, source, pickle.dumps(buffer).hex())
    batch = verify(buffer.sample(200))
    assert {*zip(batch.action.tolist(), batch.weight.tolist(), strict=True)} == {(0, 0.25), (1, 1)}


@pytest.mark.parametrize("updates", [3, 5000])  # the second laps the log of changes
def test_each_reader_sees_the_priorities_that_another_set(updates):
    buffer = new_buffer(20, sampler=Prioritized(1, 1, eps=0))
    write(buffer.writer(), 0, steps=20)
    other, rng, priorities = (
        pickle.loads(pickle.dumps(buffer)),
        np.random.default_rng(0),
        np.ones(20),
    )
    for _ in range(10):
        batch, new = buffer.sample(updates), rng.integers(1, 4, updates)
        buffer.update_priorities(batch.index, new)
        priorities[batch.action] = new
        batch = other.sample(500)
        expected = priorities[batch.action].min() / priorities[batch.action]
        np.testing.assert_allclose(batch.weight, expected, rtol=1e-6)


def _report_draws(buffer, results):
    results[0] = hash(buffer.sample(50).action.tobytes())


@pytest.mark.parametrize("shared", [False, True])
def test_every_process_and_handle_has_a_random_stream_of_its_own(shared):
    buffer, draws = new_buffer(20, shared=shared), set()
    for t in range(20):
        buffer.add(*step([t]))
    for _ in range(2):
        with running(_report_draws, buffer, results := counters()) as child:
            child.join(30)
        draws.add(results[0])
    handle = shared and pickle.dumps(buffer)
    for reader in [buffer, *(pickle.loads(handle) for _ in range(2 * shared))]:
        _report_draws(reader, results)
        draws.add(results[0])
    assert len(draws) == 3 + 2 * shared


def test_a_lane_has_one_writer_until_that_is_dead(monkeypatch):
    buffer = new_buffer(30, num_envs=3)
    writer, progress = buffer.writer([1, 2]), counters()
    with pytest.raises(RuntimeError, match="Env 2 has another writer"):
        buffer.writer([0, 2])
    with running(write, writer, 1, progress) as child:
        wait_until(lambda: progress[1], "the first step")
        for _ in range(2):
            for claim in (
                buffer.writer,
                lambda: buffer.add(*step([0, 0, 0])),
                lambda: writer.add(*step([0, 0])),
            ):
                with pytest.raises(RuntimeError, match="Env 1 has another writer"):
                    claim()
            os.kill(child.pid, signal.SIGSTOP)
        buffer.add(*step([0]), envs=[0])
        with monkeypatch.context() as patch:  # the control
            patch.setattr(claims, "_lock", lambda *_: None)
            assert buffer.writer().envs == (0, 1, 2)
    writer.add(*step([5, 5]))
    assert 5 in verify(buffer.sample(300)).action


def _fork_and_write(writer, pids):
    writer.add(*step([0]))
    if not (pid := os.fork()):
        time.sleep(60)
        os._exit(0)
    pids[0] = pid
    time.sleep(60)


def test_a_child_that_outlives_a_writer_does_not_keep_its_lanes():
    buffer, pids = new_buffer(5), counters()
    with running(_fork_and_write, buffer.writer(), pids) as child:
        wait_until(lambda: pids[0], "the fork")
        child.kill()
        try:
            wait_until(lambda: not child.is_alive(), "the writer's death")
            with pytest.raises(ValueError, match="envs"):
                buffer.writer([1])
            claim = claims.Claim(buffer._storage.block)
            wait_until(lambda: claim.take([0]) is None, "the lane", 5)
        finally:
            os.kill(pids[0], signal.SIGKILL)


def test_a_successor_starts_a_new_episode_and_stays_in_its_lanes():
    buffer = new_buffer(20, num_envs=2)
    with buffer.writer([1]) as writer:
        writer.add(*step([0]))
        with pytest.raises(RuntimeError, match="another writer"):
            pickle.loads(pickle.dumps(writer)).add(*step([1]))
        with pytest.raises(ValueError, match=r"envs: expected some of \[1\]"):
            writer.add(*step([1]), envs=[0])
        writer.add(*step([1]), envs=[1])
    with pytest.raises(ValueError, match="closed"):
        writer.add(*step([2]))
    buffer.writer([1]).add(*step([2]))
    assert buffer.sample_sequences(1, 3).first.tolist() == [[True, False, True]]


def test_what_only_a_shared_buffer_can_do_is_refused_elsewhere():
    private = new_buffer(4, shared=False)
    private.add(*step([0]))
    with pytest.raises(ValueError, match="shared=True"):
        private.writer()
    batches = iter(DataLoader(private.dataset(2), batch_size=None, num_workers=1))
    with pytest.raises(ValueError, match="shared=True"):
        next(batches)
    batches._shutdown_workers()  # the traceback keeps the loader, and so its worker, alive
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(new_buffer(4))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loaders_workers_draw_apart_and_see_later_steps(method):
    buffer = new_buffer(100)
    write(buffer.writer(), 0, steps=100)
    options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": method}
    batches = iter(DataLoader(buffer.dataset(16, length=2), **options))
    assert len({verify(next(batches)).action.tobytes() for _ in range(8)}) == 8
    write(buffer.writer(), 1, steps=100)
    assert [verify(next(batches)).action.min() >= RUN for _ in range(8)][-1]
    del batches


def test_a_persistent_worker_draws_anew_in_each_epoch():
    buffer = new_buffer(100)
    write(buffer.writer(), 0, steps=100)
    loader = DataLoader(buffer.dataset(16), batch_size=None, num_workers=1, persistent_workers=True)
    assert len({next(iter(loader)).action.tobytes() for _ in range(3)}) == 3


def test_what_a_fork_cannot_carry_on_is_said(tmp_path):
    source = """
        import os, threading
        from tests.races import new_buffer, step

        buffer = new_buffer(4, shared=False)
        buffer.add(*step([0]))
        next(batches := buffer.prefetch(2))
        if not os.fork():
            buffer.add(*step([1]))
            buffer.add(*step([2]))
            next(batches)
        os.wait()

        def learn():
            threading.main_thread().join()
            print(len([next(batches) for _ in range(5)]))

        threading.Thread(target=learn).start()
    """
    out, error = run_script(tmp_path, source)
    assert (out, error.count("its own copy"), "no prefetch thread" in error) == ("5\n", 1, True)


@pytest.mark.core
def test_links_and_picks_that_hold_anything_lead_nowhere_outside_the_block():
    """As a reader may find them in the middle of an overwrite."""
    buffer, rng = new_buffer(3), np.random.default_rng(0)
    write(buffer.writer(), 0, steps=9)
    records, store = buffer._storage._records, buffer._storage._store
    words = np.frombuffer(records.block.mapping, np.uint32)[256:]  # all but the lanes' heads
    plan = buffer._storage.plan(parse_read({"obs": [-1, 0], "next_obs": 1, "reward": 0}, pad=True))
    picks, _ = store.draw(reading := buffer._storage._readings(plan), 8)
    targets = [np.empty(*spec) for spec in plan.specs(8).values()]
    for _ in range(200):
        words[:] = rng.choice([0, 1, 2, 3, 9, 40, 2**31, 2**32 - 1], len(words))
        assert store.gather(targets, reading, picks, 2, 0.5)
    slot, before, after, lane = 1, 2, 3, 4
    places = [(slot, -1), (slot, 7), (before, -1), (before, 3), (after, -1), (after, 3), (lane, 2)]
    for column, value in places:
        np.frombuffer(bad := picks.copy(), np.int64).reshape(8, 5)[-1, column] = value
        with pytest.raises(ValueError, match="not those of this batch"):
            store.gather(targets, reading, bad, 2, 0.5)


@pytest.mark.core
@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("compress", [False, True])
def test_no_reader_sees_part_of_a_step(prioritized, compress):
    races.lap_a_tiny_ring(prioritized, compress=compress)


def test_compressed_frames_last_as_long_as_the_steps_that_look_back_on_them():
    races.read_the_oldest_frames()


def test_a_reader_that_is_stopped_while_the_ring_turns_gets_whole_rows():
    races.stop_a_reader()


def test_a_refused_step_overwrites_no_live_one():
    races.refuse_a_step()


@pytest.mark.parametrize("compress", [False, True])
def test_saving_beside_writers_keeps_only_whole_steps(compress, tmp_path, monkeypatch):
    monkeypatch.setattr("obsbuf._replay.saving.PIECE_BYTES", 100_000 // (1 + 300 * compress))
    buffer = new_buffer(200, num_envs=2, sampler=Prioritized(), compress=compress)
    with running(write, buffer.writer([0]), 1), running(write, buffer.writer([1]), 1):
        wait_until(lambda: len(buffer) == 200, "the buffer to fill")
        for _ in range(10):
            buffer.save(tmp_path / "saved.h5")
            with ReplayBuffer.load(tmp_path / "saved.h5") as loaded:
                assert len(loaded) > 150
                verify(loaded.sample(1000))
                verify(loaded.sample_sequences(100, 2))


@pytest.mark.parametrize(
    "scenario",
    ["kill_at_each_point()", "kill_at_each_point(compress=True)", "kill_in_a_priority_update()"],
)
def test_a_kill_at_each_point_of_the_protocol(scenario, mutant):
    mutants.run(mutant, f"tests.races.{scenario}")


@pytest.mark.parametrize(
    ("mutation", "call"),
    [
        ("no second look", "lap_a_tiny_ring()"),
        ("no second look", "stop_a_reader()"),
        ("only the drawn step", "read_windows(redraws=20_000)"),
        ("no second copy", "update_beside_reads()"),
        ("no spare slot", "refuse_a_step()"),
        ("publish before copying", "kill_writers(500)"),
        ("share unseen", "follow_a_stream()"),
        ("give back early", "read_the_oldest_frames()"),
        ("no repair", "kill_at_each_point()"),
    ],
)
def test_without_each_protection_those_tests_fail(mutation, call, mutant):
    _, error = mutants.run(mutant, f"tests.races.{call}", mutation, status=1)
    assert re.search("AssertionError: (a torn row|a step is lost|entries have leaked)", error)
