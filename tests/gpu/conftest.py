"""These tests run on real GPUs, or with `--simulate` on simulated ones."""

import contextlib
import gc
import threading
from unittest import mock

import pytest
import torch

from obsbuf._device import cuda, transfer
from tests.gpu import simulator


def pytest_generate_tests(metafunc):
    if "gpu" in metafunc.fixturenames:
        simulated = metafunc.config.getoption("--simulate")
        scheduled = simulated and metafunc.definition.get_closest_marker("every_schedule")
        metafunc.parametrize("gpu", simulator.SCHEDULES[: None if scheduled else 1], indirect=True)


@pytest.fixture(scope="session")
def kind(request):
    if not request.config.getoption("--simulate"):
        if not torch.cuda.device_count():
            pytest.skip("needs a GPU; test_simulated_gpus.py runs it on simulated ones")
        return note_streams_of_events("cuda")
    simulator.install()
    return note_streams_of_events("sim")


def note_streams_of_events(kind):
    streams = getattr(torch, kind).Stream
    record = streams.record_event

    def record_and_note(stream, *args):
        event = record(stream, *args)
        event.recorded_on = stream
        return event

    streams.record_event = record_and_note
    return kind


class Gpu:
    """The last GPU, so that anything which falls back on the first one shows."""

    def __init__(self, kind):
        self.backend = getattr(torch, kind)
        self.index = self.backend.device_count() - 1
        self.name = f"{kind}:{self.index}"
        self.device = torch.device(self.name)

    @property
    def side(self):
        """The stream of obsbuf's copies from the host, if it uses one."""
        return (device := cuda.gpu_for(self.name)) and device._side

    def stall(self, cycles=100_000_000, stream=None):
        """Keep a stream, or the current one, busy while the host runs ahead.

        The default is some tens of milliseconds, so call it after any set-up.
        """
        backend = self.backend
        with backend.device(self.index), backend.stream(stream or backend.current_stream()):
            backend._sleep(cycles)

    def new_stream(self):
        """torch deals its streams from a small pool, in turn, so a new one may be the side one."""
        with self.backend.device(self.index):
            first, second = self.backend.Stream(), self.backend.Stream()
        return second if first == self.side else first

    @contextlib.contextmanager
    def other_stream(self):
        with self.backend.device(self.index), self.backend.stream(self.new_stream()):
            yield

    @contextlib.contextmanager
    def capture(self):
        """Gives a CUDA graph of the block, captured in torch's default mode."""
        with self.backend.device(self.index):
            graph = self.backend.CUDAGraph()
            with self.backend.graph(graph, stream=self.new_stream()):
                yield graph

    @contextlib.contextmanager
    def event_waits(self):
        """Gives a list of the events that the host waits for, but for those of the side stream.

        torch's sync debug mode does not see these. One counts even if it had passed, so that the
        count does not depend on timing.
        """
        waits, synchronize = [], self.backend.Event.synchronize

        def note_and_synchronize(event):
            if event.recorded_on != self.side:
                waits.append(event)
            synchronize(event)

        with mock.patch.object(self.backend.Event, "synchronize", note_and_synchronize):
            yield waits

    @contextlib.contextmanager
    def without_syncs(self):
        """The host may wait for a copy on the side stream, and for nothing else."""
        with self.event_waits() as waits:
            if self.device.type == "sim":
                simulator.machine.syncs.clear()
                yield
                assert simulator.machine.syncs == []
            else:
                torch.cuda.set_sync_debug_mode("error")
                try:
                    yield
                finally:
                    torch.cuda.set_sync_debug_mode("default")
        assert not waits, "the host waited for an event behind the consumer's work"


@pytest.fixture
def gpu(request, kind):
    for thread in threading.enumerate():  # an earlier test's last gather
        if thread.name.startswith("obsbuf-prefetch"):
            thread.join(10)
    transfer._common_staging.cache_clear()
    gc.collect(1)
    gpu = Gpu(kind)
    if kind == "sim":
        simulator.machine.reset(request.param)
    else:
        torch.cuda.synchronize(gpu.index)  # an earlier test's stalls
    return gpu


@pytest.fixture
def idle_gpu(gpu):
    """One that runs work at once unless it is stalled: a real one, or that simulated schedule."""
    if gpu.device.type == "sim":
        simulator.machine.reset("at once")
    return gpu


@pytest.fixture
def pluggable_allocator(gpu, monkeypatch):
    """As one that frees in the order of the allocating stream, and has no `record_stream` hook."""
    tensors = simulator.Sim if gpu.device.type == "sim" else torch.Tensor
    monkeypatch.setattr(tensors, "record_stream", lambda tensor, stream: None)


@pytest.fixture
def other_gpu(gpu):
    if gpu.index == 0:
        pytest.skip("needs two GPUs")
    return f"{gpu.device.type}:0"


@pytest.fixture
def machine(gpu):
    if gpu.device.type != "sim":
        pytest.skip("looks inside the simulator")
    return simulator.machine
