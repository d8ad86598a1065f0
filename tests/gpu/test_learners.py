"""Beside a learner that captures CUDA graphs, or has an allocator of its own."""

import contextlib
import gc
import itertools
import re
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from obsbuf import ArrayDict, Demos, Field, Mixture, ReplayBuffer, Schema, VectorEnv
from obsbuf._device import cuda, transfer
from obsbuf._threads import Background, Latch
from tests.demos.files import maniskill
from tests.envs import Counter
from tests.gpu.test_transfer import LONG, OBS, filled
from tests.support import ROOT


def finish_gathers(batches):
    batches._background.submit(int).result()


@pytest.fixture(params=["buffer", "demos", "mixture"])
def make_source(request, tmp_path):
    """Sources that give the same batches, on any device."""
    with contextlib.ExitStack() as stack:
        if request.param == "demos":
            path = maniskill(tmp_path / "a.h5")
            yield lambda device: stack.enter_context(Demos.open(path, device=device, seed=0))
        elif request.param == "mixture":
            yield lambda device: Mixture({filled(device): 1, filled(device): 1}, seed=0)
        else:
            yield filled


def test_a_gather_in_the_middle_of_a_capture_does_not_spoil_it(make_source, gpu):
    batches, twins = make_source(gpu.name).prefetch(8), make_source("cpu").prefetch(8)
    static, gate = next(batches).action * 1, Latch()
    finish_gathers(batches)
    batches._background.submit(gate.wait)
    next(batches)  # whose order waits at the gate
    with gpu.capture() as graph:
        doubled = static * 2
        gate.open()
        finish_gathers(batches)
    for expected in [next(twins) for _ in range(7)][2:]:
        static.copy_(next(batches).action)
        graph.replay()
        assert torch.equal(doubled.cpu(), expected.action * 2)


def test_a_copy_from_another_thread_would_spoil_it(gpu, machine):
    """Only simulated, as a failed capture can leave torch unfit for the tests after it."""
    buffer, background = filled(gpu.name), Background("test")
    with pytest.raises(RuntimeError, match="invalidated"), gpu.capture():
        background.submit(buffer.sample, 8).done.wait()


def test_a_batch_starts_to_cross_a_turn_before_it_is_due(gpu, monkeypatch):
    threads, upload = [], cuda.Gpu.upload

    def note_and_upload(self, host):
        threads.append(threading.current_thread())
        return upload(self, host)

    monkeypatch.setattr(cuda.Gpu, "upload", note_and_upload)
    batches = filled(gpu.name).prefetch(8)
    next(batches)
    for delivered in range(2, 8):
        finish_gathers(batches)  # as they do behind a training step
        next(batches)
        assert len(threads) == delivered + 1
    assert set(threads) == {threading.current_thread()}


def test_a_copy_does_not_wait_for_the_training_step(idle_gpu):
    buffer = filled(idle_gpu.name)
    for _ in range(3):  # so that nothing is pinned or loaded below
        buffer.sample(8)
    idle_gpu.stall(10 * LONG)
    trained = cuda.gpu_for(idle_gpu.name).mark()
    for _ in range(3):
        buffer.sample(8)
    with idle_gpu.backend.device(idle_gpu.index):
        idle_gpu.side.record_event().synchronize()
        assert not trained.query()


def test_iterators_that_are_dropped_give_their_slots_back(gpu):
    buffer, sizes = filled(gpu.name), []
    gc.collect()
    for _ in range(4):
        next(batches := buffer.prefetch(8))
        finish_gathers(batches)
        batches.close()
        sizes.append(cuda.pinned_bytes())
    assert len(set(sizes)) == 1


@pytest.mark.parametrize("on_thread", [False, True], ids=["by the learner", "by obsbuf's thread"])
def test_memory_that_is_dropped_in_a_capture_is_unpinned_after_it(on_thread, gpu):
    kept, static = filled(gpu.name), torch.ones(2).to(gpu.name) * 1
    kept.sample(8)
    gc.collect()
    before, dropped = cuda.pinned_bytes(), [filled(gpu.name)]
    dropped[0].sample(8)

    def drop():
        dropped.clear()
        gc.collect()

    background = Background("obsbuf-prefetch")
    with gpu.capture():
        static * 2
        background.submit(drop).result() if on_thread else drop()
    assert cuda.pinned_bytes() > before
    kept.sample(8)
    assert cuda.pinned_bytes() == before


def assert_refused(gpu, *calls):
    """The capture goes on unharmed."""
    static = torch.ones(2).to(gpu.name) * 1
    with gpu.capture() as graph:
        for call in calls:
            with pytest.raises(RuntimeError, match=f"cannot be captured .* {gpu.name}: .* outside"):
                call()
        doubled = static * 2
    graph.replay()
    assert doubled.cpu().tolist() == [2, 2]


def test_a_draw_in_a_capture_is_refused_and_changes_nothing(gpu):
    buffer, twin = filled(gpu.name), filled("cpu")
    batches, twins = buffer.prefetch(8), twin.prefetch(8)
    index = next(batches).index
    next(twins)
    assert_refused(gpu, lambda: buffer.sample(8), lambda: next(batches), lambda: buffer.get(index))
    for _ in range(4):
        assert torch.equal(next(batches).action.cpu(), next(twins).action)


def test_a_copy_in_a_capture_is_refused(gpu, monkeypatch):
    block = ArrayDict.zeros(OBS, 2)
    assert_refused(gpu, lambda: block.to(gpu.name))
    monkeypatch.setattr(transfer, "_LARGEST_UPLOAD", 0)
    assert_refused(gpu, lambda: block.to(gpu.name))


def test_a_step_or_an_add_in_a_capture_is_refused_and_changes_nothing(gpu):
    with VectorEnv([Counter] * 2, device=gpu.name) as envs:
        buffer = ReplayBuffer(9, obs=envs.schema, action=Counter.action_space, num_envs=2)
        obs, _ = envs.reset()
        actions, zeros = obs["number"] * 0, np.zeros(2, int)
        assert_refused(
            gpu,
            lambda: envs.step(zeros),
            lambda: envs.step(actions),
            lambda: buffer.add(obs, actions, zeros, obs, zeros, zeros),
        )
        assert len(buffer) == 0
        assert envs.step(actions)[0]["deep"]["count"].cpu().tolist() == [[1, 1]] * 2
        envs.send(zeros)
        assert_refused(gpu, envs.recv)
        assert envs.recv()[0]["deep"]["count"].cpu().tolist() == [[2, 2]] * 2


def test_a_range_check_in_a_capture_is_refused(gpu):
    schema, wide = Schema(Field("2", "uint8"), device=gpu.name), torch.tensor([1, 2]).to(gpu.name)
    schema.conform(wide)
    assert_refused(gpu, lambda: schema.conform(wide))


def test_the_manual_replays_a_graph_on_each_batch(gpu):
    (code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/devices.md").read_text("utf-8"), re.S)
    one = Field((), "int64")
    buffer, twin = (
        ReplayBuffer(9, obs=one, action=one, device=d, seed=0) for d in (gpu.name, "cpu")
    )
    for each, t in itertools.product((buffer, twin), range(9)):
        each.add([t], [0], [0], [t + 1], [False], [False])
    total = torch.zeros(256, dtype=torch.int64).to(gpu.name)
    total.add_(total)
    names = {"buffer": buffer, "train_step": total.add_, "steps": 3}
    with gpu.backend.device(gpu.index):
        exec(code, names | {"torch": SimpleNamespace(cuda=gpu.backend)})
    expected = sum(batch.obs for batch in itertools.islice(twin.prefetch(256), 1, 4))
    assert torch.equal(total.cpu(), expected)


def test_the_pluggable_allocator_reuses_memory_in_spite_of_record_stream(
    idle_gpu, pluggable_allocator
):
    device = cuda.gpu_for(idle_gpu.name)
    (torch.ones(4096).to(idle_gpu.name).fill_(1) * 1).cpu()  # loading a kernel may wait
    with idle_gpu.other_stream():
        stream, ones = device.stream(), torch.ones(4096).to(idle_gpu.name)
        ready = device.mark()
    device.adopt([ones], ready)
    idle_gpu.stall()
    seen = ones * 1
    del ones
    with idle_gpu.backend.device(idle_gpu.index), idle_gpu.backend.stream(stream):
        torch.empty(4096, device=idle_gpu.name).fill_(2)
    assert seen.cpu().unique().tolist() == [2]
