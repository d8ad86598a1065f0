"""The adapters for rsl_rl, Isaac cameras and garage."""

import weakref
from types import SimpleNamespace
from typing import Annotated

import numpy as np
import pytest
import torch

from obsbuf import (
    ArrayDict,
    DeviceError,
    Field,
    On,
    Prioritized,
    ReplayBuffer,
    RolloutBuffer,
    Schema,
    shape_checked,
)
from obsbuf.integrations.garage import PathBuffer
from obsbuf.integrations.isaac import batch_cameras
from tests.gpu import simulator
from tests.gpu.test_failures import cameras
from tests.test_values import ProxyArray


@pytest.fixture
def rsl_rl():
    pytest.importorskip("rsl_rl")
    from obsbuf.integrations import rsl_rl

    return rsl_rl


def env_on(device, **strays):
    def ones(name, *shape, dtype=torch.float32):
        return torch.ones(4, *shape, dtype=dtype).to(strays.get(name, device))

    obs, extras = {"policy": ones("policy", 3)}, {"time_outs": ones("time_outs", dtype=torch.bool)}
    result = obs, ones("rewards"), ones("dones", dtype=torch.int64), extras
    methods = {"get_observations": lambda: obs, "step": lambda actions: result}
    return SimpleNamespace(num_envs=4, num_actions=2, device=device, **methods)


def test_the_wrapper_names_each_tensor_on_another_device(gpu, other_gpu, rsl_rl):
    with pytest.raises(DeviceError, match=rf"obs/policy: .* found {other_gpu}.*\(physical"):
        rsl_rl.CheckedEnv(env_on(gpu.name, policy=other_gpu))
    env = rsl_rl.CheckedEnv(env_on(gpu.name, dones=other_gpu, time_outs="cpu"))
    with pytest.raises(DeviceError) as caught:
        env.step(torch.ones(4, 2).to(gpu.name))
    faults = [(error.path, error.expected, error.found) for error in caught.value.errors]
    assert faults == [("dones", gpu.name, other_gpu), ("time_outs", gpu.name, "cpu")]


@pytest.mark.every_schedule
def test_a_step_is_copied_and_stored_without_waiting(gpu, rsl_rl):
    env, actions = rsl_rl.CheckedEnv(inner := env_on(gpu.name)), torch.ones(4, 2).to(gpu.name)
    storage = rsl_rl.RolloutStorage("rl", 4, 1, env.get_observations(), [2], gpu.name)
    step = storage.Transition()
    gpu.stall()
    with gpu.without_syncs(), torch.inference_mode():
        step.observations, step.rewards, step.dones, _ = env.step(actions)
        inner.get_observations()["policy"].zero_()
        step.actions, step.distribution_params = actions, (actions,)
        step.values = step.actions_log_prob = step.rewards
        storage.add_transition(step)
    assert storage.observations["policy"].cpu().all()
    assert storage.dones.cpu().all()
    storage.clear()
    step.values = torch.ones(4, 1)
    with pytest.raises(DeviceError, match=f"values: expected {gpu.name}, found cpu"):
        storage.add_transition(step)


@pytest.mark.every_schedule
def test_cameras_are_batched_on_their_gpu_before_the_next_render(gpu):
    (images, expected), depth = cameras(gpu.name), torch.ones(16, 128, 128, 1).to(gpu.name)
    gpu.stall()
    with gpu.without_syncs():
        batch = batch_cameras(rgb=images, depth=depth, device=gpu.name)
        images[0].zero_()
        depth.zero_()
    assert (batch["rgb"].cpu().numpy() == expected).all()
    assert batch["depth"].cpu().all()


def test_cameras_with_a_physical_number_are_named_before_any_kernel(gpu, machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    monkeypatch.setattr(torch.sim, "device_count", lambda: 1)
    images = [simulator.Sim(image, None, 3) for image in cameras("cpu")[0]]
    state = torch.ones(16, 13).to("sim:0")
    machine.reset()
    with pytest.raises(DeviceError, match=r"rgb: .* found sim:3.* sim:0 \(physical 2\)"):
        batch_cameras(rgb=images, state=state, device="sim:0")
    assert machine.touched == set()


def test_an_unmapped_camera_is_named_under_obsbuf_sync(gpu, machine, monkeypatch):
    monkeypatch.setenv("OBSBUF_SYNC", "1")
    ids = [torch.ones(4, 5, dtype=torch.int32).to(gpu.name) for _ in range(2)]
    ids[1].block.is_mapped = False
    with pytest.raises(DeviceError, match=r"segmentation: .* arose in this field's copy"):
        batch_cameras(segmentation=ids, device=gpu.name)


class CudaArray:
    """Has nothing but the interface, which is read-only here, and owns the tensor's memory."""

    def __init__(self, tensor, stream=None):
        self.tensor = tensor
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": tuple(tensor.shape),
            "typestr": torch.empty(0, dtype=tensor.dtype, device="cpu").numpy().dtype.str,
            "data": (getattr(tensor, "contents", tensor).data_ptr(), True),
            "stream": getattr(stream, "cuda_stream", stream),
        }


class Borrowed:
    """A simulated block that holds an object, as a tensor of another library's memory does."""

    def __init__(self, block, holder):
        self.block, self.holder = weakref.proxy(block), holder

    def __getattr__(self, name):
        return getattr(self.block, name)


@pytest.fixture
def cuda_array(gpu, monkeypatch):
    """`CudaArray`. On simulated GPUs, this stands in for torch's importer, with its limits."""
    if gpu.device.type != "sim":
        return CudaArray
    exported, theirs = weakref.WeakValueDictionary(), torch.as_tensor

    def export(tensor, stream=None):
        exported[tensor.contents.data_ptr()] = tensor
        return CudaArray(tensor, stream)

    def as_tensor(value, **options):
        if not hasattr(value, "__cuda_array_interface__"):
            return theirs(value, **options)
        address, is_read_only = value.__cuda_array_interface__["data"]
        assert not is_read_only
        assert torch.empty(0).is_cpu  # or a default device would claim it
        tensor = exported[address]
        return simulator.Sim(tensor.contents, Borrowed(tensor.block, value), tensor.device.index)

    def external_stream(handle):
        assert isinstance(handle, simulator.Stream)  # torch would misread 1
        return handle

    streams = {
        "ExternalStream": external_stream,
        "default_stream": lambda: simulator.DEFAULTS[simulator.current_device()],
    }
    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    for name, function in streams.items():
        monkeypatch.setattr(torch.sim, name, function, raising=False)
    return export


@pytest.fixture(params=["ProxyArray", "CudaArray"])
def foreign(request, cuda_array):
    return ProxyArray if request.param == "ProxyArray" else cuda_array


@pytest.mark.parametrize("where", ["gpu", "cpu"])
def test_other_libraries_cameras_are_batched(gpu, foreign, where):
    (images, expected), depth = cameras(gpu.name), torch.rand(16, 128, 128, 1)
    given = {"rgb": list(map(foreign, images)), "depth": foreign(depth.to(gpu.name))}
    batch = batch_cameras(**given, device=(device := gpu.name if where == "gpu" else "cpu"))
    assert {str(part.device) for part in batch.values()} == {device}
    assert (batch["rgb"].cpu().numpy() == expected).all()
    assert torch.equal(batch["depth"].cpu(), depth.permute(0, 3, 1, 2))


@pytest.mark.parametrize("where", ["gpu", "cpu"])
def test_other_libraries_arrays_are_stored(gpu, foreign, where):
    def given(*values):
        return foreign(torch.tensor(values).to(gpu.name))

    field = Field((), "float32")
    options = {"obs": field, "action": field, "device": gpu.name}
    options["storage"] = gpu.name if where == "gpu" else "cpu"
    buffer = ReplayBuffer(4, sampler=Prioritized(), **options)
    buffer.add(given(1.0), given(2.0), given(3.0), given(4.0), given(False), given(True))
    index = foreign(buffer.sample(1).index)
    buffer.update_priorities(index, priorities := given(2.0))
    batch = buffer.get(index)
    assert [part.cpu().item() for part in (batch.obs, batch.reward, batch.truncated)] == [1, 3, 1]

    rollout = RolloutBuffer(1, **options)
    step = given(1.0), given(2.0), given(3.0), given(False), given(False)
    rollout.add(*step, value=given(4.0), log_prob=given(5.0))
    rollout.finish(given(0.0))
    assert rollout.get(read=["returns"]).returns.cpu().item() == 3

    block = ArrayDict.zeros({"x": field}, batch=1)
    block["x"] = priorities
    assert block["x"].item() == 2


def test_the_wrapper_knows_the_device_of_other_libraries_arrays(gpu, foreign, rsl_rl):
    inner = env_on(gpu.name)
    inner.get_observations = lambda: {"policy": foreign(torch.ones(4, 3).to(gpu.name))}
    assert rsl_rl.CheckedEnv(inner).get_observations()["policy"].cpu().all()
    inner.device = "cpu"
    with pytest.raises(DeviceError, match=f"obs/policy: expected cpu, found {gpu.name}"):
        rsl_rl.CheckedEnv(inner)


def test_a_cuda_array_is_read_where_it_is_under_a_default_device(gpu, cuda_array):
    value = cuda_array(torch.ones(3).to(gpu.name))
    with torch.device("meta"):
        assert Schema.of({"x": value}).fields["x"].device == gpu.name


@pytest.mark.every_schedule
@pytest.mark.parametrize("writes_on", ["its own stream", "the default stream"])
def test_a_cuda_array_is_read_after_the_stream_that_it_names(gpu, cuda_array, writes_on):
    field, tensor = Field("3", "float32", device=gpu.name), torch.zeros(3).to(gpu.name)
    field.conform(cuda_array(tensor)).cpu()  # set-up, which would outlast the stall
    with gpu.other_stream():
        side = gpu.backend.current_stream(gpu.index)
    default = gpu.backend.current_stream(gpu.index)
    writer, reader = (side, default) if writes_on == "its own stream" else (default, side)
    with gpu.backend.device(gpu.index):
        with gpu.backend.stream(writer):
            gpu.stall()
            tensor.fill_(7)
        with gpu.backend.stream(reader):
            with gpu.without_syncs():
                result = field.conform(cuda_array(tensor, side if writer is side else 1))
            assert result.cpu().tolist() == [7, 7, 7]


def test_a_camera_lives_until_it_has_been_copied(gpu, cuda_array):
    def render():
        depth = cuda_array(torch.ones(2, 4, 5).to(gpu.name))
        gpu.stall()
        return weakref.ref(depth), batch_cameras(depth=depth, device=gpu.name)["depth"]

    render()[1].cpu()  # set-up, which would outlast the stall
    producer, batch = render()
    assert producer() is not None
    assert batch.cpu().all()
    render()
    assert producer() is None


def test_garages_samples_follow_a_policy_that_moved(gpu):
    buffer, policy = PathBuffer(4), torch.nn.Module()
    buffer.add_path({"observation": np.full((2, 3), 0.5), "terminal": np.ones((2, 1), bool)})
    for device in ("cpu", gpu.name):
        policy.weight = torch.nn.Parameter(torch.ones(3).to(device), requires_grad=False)
        batch = buffer.sample_transitions(1, device=policy)
        assert {(str(part.device), part.dtype) for part in batch.values()} == {
            (device, torch.float32)
        }
        assert [part.cpu().tolist() for part in batch.values()] == [[[0.5] * 3], [[1]]]


def test_a_checked_call_sees_the_device_of_another_librarys_array(gpu, foreign):
    @shape_checked
    def step(value: Annotated[object, On("cpu")]):
        pass

    with pytest.raises(DeviceError, match=gpu.name):
        step(foreign(torch.zeros(2).to(gpu.name)))


def test_another_librarys_priorities_may_be_dropped_at_once(gpu, cuda_array):
    count, places = Field((), "int64"), {"storage": gpu.name, "device": None}
    buffer = ReplayBuffer(4, obs=count, action=count, sampler=Prioritized(1, 1, eps=0), **places)
    for t in range(2):
        buffer.add([t], [t], [0], [t + 1], [False], [False])
    index = torch.tensor([0, 2]).to(gpu.name)
    with gpu.backend.device(gpu.index), gpu.backend.stream(theirs := gpu.backend.Stream()):
        priorities = cuda_array(torch.tensor([2.0, 4.0]).to(gpu.name), theirs)
    gpu.stall()
    buffer.update_priorities(index, priorities)
    del priorities
    with gpu.backend.device(gpu.index), gpu.backend.stream(theirs):
        torch.empty(2, device=gpu.name).fill_(77).cpu()
    batch = buffer.sample(50)
    assert {*zip(batch.action, batch.weight, strict=True)} == {(0, 1), (1, 0.5)}
