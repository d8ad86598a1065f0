import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from obsbuf._replay import buffer as replay
from obsbuf._replay.device import DeviceStorage
from obsbuf._steps import frames
from tests.replay_model import ReplayMachine
from tests.support import linux_only

pytestmark = pytest.mark.filterwarnings("ignore:obsbuf")


def run(examples, options):
    machine = type("Machine", (ReplayMachine,), {"options": options})
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=30)
    )


@pytest.mark.core
@pytest.mark.parametrize("examples", [25, pytest.param(100, marks=pytest.mark.slow)])
def test_in_memory(examples):
    run(examples, lambda _: {"device": None})


@linux_only
def test_shared():
    run(25, lambda _: {"shared": True})


@linux_only
def test_in_a_file():
    run(25, lambda machine: {"storage": machine.folder})


@pytest.mark.core
def test_compressed(monkeypatch):
    monkeypatch.setattr(frames, "_LEAST_COMPRESSED", 1)
    run(25, lambda _: {"device": None, "compress": True})


def test_in_tensors(monkeypatch):
    """The storage of GPUs, on the CPU, where it runs many more cases than the simulator could."""
    monkeypatch.setattr(replay, "_storage", lambda settings, *_: DeviceStorage(settings, "cpu"))
    run(30, lambda _: {})
