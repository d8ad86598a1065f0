"""These tests run on real GPUs, or with `--simulate` on simulated ones."""

import contextlib
import gc
import threading

import pytest
import torch

from obsbuf._device import transfer
from tests.gpu import simulator


def pytest_generate_tests(metafunc):
    if "gpu" in metafunc.fixturenames:
        simulated = metafunc.config.getoption("--simulate")
        scheduled = simulated and metafunc.definition.get_closest_marker("every_schedule")
        metafunc.parametrize("gpu", simulator.SCHEDULES[: 4 if scheduled else 1], indirect=True)


@pytest.fixture(scope="session")
def kind(request):
    if not request.config.getoption("--simulate"):
        if not torch.cuda.device_count():
            pytest.skip("needs a GPU; test_simulated_gpus.py runs it on simulated ones")
        return "cuda"
    simulator.install()
    return "sim"


class Gpu:
    """The last GPU, so that anything which falls back on the first one shows."""

    def __init__(self, kind):
        self.backend = getattr(torch, kind)
        self.index = self.backend.device_count() - 1
        self.name = f"{kind}:{self.index}"
        self.device = torch.device(self.name)

    def stall(self):
        """Keep the current stream busy for longer than the host needs to run far ahead."""
        with self.backend.device(self.index):
            self.backend._sleep(100_000_000)

    @contextlib.contextmanager
    def other_stream(self):
        with self.backend.device(self.index), self.backend.stream(self.backend.Stream()):
            yield

    @contextlib.contextmanager
    def without_syncs(self):
        if self.device.type == "sim":
            simulator.machine.syncs.clear()
            yield
            assert simulator.machine.syncs == []
            return
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def gpu(request, kind):
    if kind == "sim":
        for thread in threading.enumerate():  # an earlier test's last gather
            if thread.name.startswith("obsbuf-prefetch"):
                thread.join(10)
        transfer._common_staging.cache_clear()
        gc.collect(1)
        simulator.machine.reset(request.param)
    return Gpu(kind)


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
