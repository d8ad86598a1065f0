"""Storage on a GPU launches few kernels, and its short ways give what its long ones do."""

import numpy as np
import pytest
import torch

from obsbuf import DTypeError, Field, Prioritized
from obsbuf._replay import device_masses
from tests.gpu import simulator
from tests.gpu.test_storage import SERIAL, on, resident
from tests.support import assert_same

STATE, ACTION, ENVS = Field("48", "float32"), Field("12", "float32"), 8


def operations(machine, call):
    for _ in range(3):  # the first calls upload constants
        machine.operations.clear()
        call()
    return len(machine.operations)


def running(gpu, capacity=160, obs=STATE, **options):
    """A full buffer, and a function that adds to it."""
    buffer = resident(gpu, capacity, obs=obs, action=ACTION, num_envs=ENVS, **options)
    state, action, reward = on(gpu, *(np.ones((ENVS, *n), "f4") for n in ([48], [12], [])))
    value, (no,) = (
        dict.fromkeys(obs, state) if type(obs) is dict else state,
        on(gpu, [False] * ENVS),
    )

    def add():
        buffer.add(value, action, reward, value, no, no)

    for _ in range(23):
        add()
    return buffer, add


@pytest.mark.parametrize(
    ("options", "for_add", "for_sample"),
    [({}, 12, 14), ({"n_step": 3}, 12, 30), ({"sampler": Prioritized()}, 12, 40)],
)
def test_each_call_takes_few_operations(gpu, machine, options, for_add, for_sample):
    buffer, add = running(gpu, **options)
    assert operations(machine, add) <= for_add
    assert operations(machine, lambda: buffer.sample(32)) <= for_sample


def test_so_does_a_loop_with_priorities(gpu, machine):
    buffer, add = running(gpu, sampler=Prioritized())
    index, (errors,) = buffer.sample(32).index, on(gpu, np.ones(32, "f4"))
    assert operations(machine, lambda: buffer.update_priorities(index, errors)) <= 25
    add()
    machine.operations.clear()
    buffer.sample(32)
    assert len(machine.operations) <= 40


def test_more_small_fields_cost_an_add_no_more(gpu, machine):
    one, many = running(gpu)[1], running(gpu, obs=dict.fromkeys("abcdef", STATE))[1]
    assert operations(machine, many) == operations(machine, one)


def test_priorities_take_no_temporaries_for_each_slot(gpu, machine, monkeypatch):
    buffer, add = running(gpu, 400_000, sampler=Prioritized())
    sizes, allocate = [], simulator.Block.__init__
    monkeypatch.setattr(
        simulator.Block, "__init__", lambda *given: sizes.append(given[2]) or allocate(*given)
    )
    add()
    batch = buffer.sample(32)
    buffer.update_priorities(batch.index, batch.reward)
    buffer.sample(32)
    assert 0 < max(sizes) < 400_000 / 8


@pytest.mark.parametrize("sampler", [None, Prioritized(1, 1, eps=0)])
def test_the_short_and_the_long_way_store_and_draw_alike(gpu, sampler):
    """Flags of int64 need a range check, and so take the long way."""
    obs = {"small": Field("3", "int16"), "large": Field("600", "uint8"), "flag": Field((), "bool")}
    options = {"obs": obs, "num_envs": 2, "n_step": 3, "sampler": sampler, "device": None}
    buffers, rng = [resident(gpu, 10, **options) for _ in range(2)], np.random.default_rng(0)

    def observe(numbers):
        arrays = [np.tile(numbers.astype(f.dtype)[:, None], f.shape) for f in obs.values()]
        arrays[0] = np.asfortranarray(arrays[0])
        return dict(zip(obs, on(gpu, *arrays[:2], arrays[2][:, 0]), strict=True))

    for t in range(14):
        serials, ends = t + np.array([0, 100]), rng.random((2, 2)) < 0.15
        before = observe(serials + (t == 6))
        for buffer, kind in zip(buffers, (bool, int), strict=True):
            action, *flags = on(gpu, serials, *ends.astype(kind))
            buffer.add(before, action, action.float(), observe(serials + 1), *flags)
        if t % 3 == 1:
            found, expected = (buffer.sample(30) for buffer in buffers)
            for name in ("obs", "action", "reward", "next_obs", "discount", "index", "weight"):
                assert_same(getattr(found, name), getattr(expected, name))
            for buffer in buffers if sampler else ():
                buffer.update_priorities(found.index, 1 + found.action % 3)


def test_the_last_of_repeated_indices_counts_also_once_the_turns_run_out(gpu, monkeypatch):
    buffer = resident(gpu, 3, sampler=Prioritized(1, 1, eps=0), device=None)
    for t in range(4):
        buffer.add([t], [t], [0], [t + 1], [False], [False])
    buffer._storage._masses._turn = device_masses._LAST_TURN - 8
    monkeypatch.setattr(device_masses, "_MOST_CHANGES", 4)
    for last in (8.0, 2.0, 4.0):
        buffer.update_priorities([0, 2, 4, 2, 2], [99.0, 99.0, 1.0, 50.0, last])
        batch = buffer.sample(200)
        assert {*zip(batch.action, 1 / batch.weight, strict=True)} == {(1, last), (2, 1), (3, 1)}
    assert buffer._storage.max_mass == 8


@pytest.mark.parametrize("index", [-1, -3, 2, 4 * 3, 10**12])
def test_an_index_of_no_step_is_reported(gpu, index):
    buffer = resident(gpu, num_envs=2, sampler=Prioritized())
    for t in range(4):
        buffer.add([t, t], [t, t], [0, 0], [t + 1] * 2, [False] * 2, [False] * 2)
    buffer.update_priorities(*on(gpu, [0, index], [1.0, 1.0]))
    with pytest.raises(IndexError):
        buffer.close()


def test_the_faulty_add_itself_never_raises(idle_gpu):
    buffer = resident(idle_gpu, obs=Field((), "uint8"), action=SERIAL)
    bad, no = on(idle_gpu, [300], [False])
    buffer.add(bad, bad, bad, bad, no, no)
    with pytest.raises(DTypeError):
        buffer.close()


def test_one_stream_records_nothing(gpu, machine, monkeypatch):
    add, recorded = running(gpu)[1], []
    monkeypatch.setattr(simulator.Sim, "record_stream", lambda *given: recorded.append(given))
    add()
    assert not recorded
    with gpu.other_stream(), torch.inference_mode():
        add()
    assert recorded


@pytest.mark.usefixtures("pluggable_allocator")
@pytest.mark.parametrize("what", ["a batch", "the storage"])
def test_what_another_stream_still_reads_is_not_handed_out_again(idle_gpu, what):
    gpu, buffer = idle_gpu, resident(idle_gpu, 7, obs=Field("100", "int64"))
    buffer.add(np.ones((1, 100), int), [0], [0], np.ones((1, 100), int), [False], [False])
    next(batches := buffer.prefetch(9))
    with gpu.other_stream():
        gpu.stall()
        found = (next(batches) if what == "a batch" else buffer.sample(9)).obs * 1
        if what == "the storage":
            del batches, buffer
    others = [torch.empty((9, 100), dtype=torch.int64, device=gpu.name) for _ in range(50)]
    for each in others:
        each.fill_(-1)
    gpu.backend.synchronize(gpu.index)
    assert found.cpu().unique().tolist() == [1]
