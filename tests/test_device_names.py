"""Device names, with torch told how many GPUs there are. Nothing here may start CUDA."""

import pytest
import torch

from obsbuf import ArrayDict, DeviceError, Field, ReplayBuffer, VectorEnv
from obsbuf._device.names import resolve_device
from tests.envs import Scripted

FLAG = Field((), "bool")


@pytest.fixture
def machine(monkeypatch):
    def set_up(gpus, **variables):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
        monkeypatch.setattr(torch.cuda, "_lazy_init", None)
        for name in ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK"):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_up


@pytest.mark.parametrize(
    "use",
    [
        lambda device: ReplayBuffer(1, obs=FLAG, action=FLAG, device=device),
        lambda device: ReplayBuffer(1, obs=FLAG, action=FLAG, storage=device),
        lambda device: VectorEnv([Scripted], device=device),
        lambda device: ArrayDict.zeros(FLAG).to(device),
        lambda device: Field((), "bool", device=device).conform(True),
    ],
)
@pytest.mark.parametrize("device", ["cuda:9", "cuda:255", "cuda:256", torch.device("cuda", 2)])
def test_a_gpu_that_does_not_exist_is_refused_everywhere(machine, use, device):
    machine(2)
    with pytest.raises(DeviceError, match=r"cpu, cuda:0 \(physical 0\), cuda:1 \(physical 1\)\."):
        use(device)


@pytest.mark.parametrize(
    ("gpus", "visible", "device", "message"),
    [
        (0, "", "cuda", r"Visible devices: cpu\. .*(without CUDA|CUDA_VISIBLE_DEVICES='')"),
        (1, "2", "cuda:2", r"cuda:0 \(physical 2\).* physical GPU 2 is cuda:0"),
        (2, "5, 3", "cuda:3", r"cuda:1 \(physical 3\).* physical GPU 3 is cuda:1"),
        (1, "GPU-8932f", "cuda:1", r"cuda:0 \(physical GPU-8932f\).* use the logical names"),
        (1, "0", "gpu", r"Visible devices: cpu, cuda:0"),
        (1, "0", "cpu:1", "Visible devices"),
        (1, "0", 0, 'Write it as "cpu"'),
        (1, "0", "cuda:01", "Write it as"),
        (1, "0", torch.device("cuda:128"), "Write it as"),
    ],
)
def test_the_error_explains_the_numbering(machine, gpus, visible, device, message):
    machine(gpus, CUDA_VISIBLE_DEVICES=visible)
    with pytest.raises(DeviceError, match=message):
        resolve_device(device)


def test_each_device_has_one_name(machine):
    machine(2)
    names = ["cpu", "cpu:0", torch.device("cpu"), "cuda", torch.device("cuda"), "cuda:1", "auto"]
    assert list(map(resolve_device, names)) == ["cpu"] * 3 + ["cuda:0"] * 2 + ["cuda:1", "cuda:0"]


def test_auto_honours_the_local_rank(machine):
    machine(2, LOCAL_RANK="1")
    assert resolve_device("auto") == "cuda:1"
    machine(2, LOCAL_RANK="2")
    with pytest.raises(DeviceError, match="LOCAL_RANK=2"):
        resolve_device("auto")
    machine(0, LOCAL_RANK="1")
    assert resolve_device("auto") == ("mps:0" if torch.mps.device_count() else "cpu")
