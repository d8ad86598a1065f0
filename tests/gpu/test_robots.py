"""The adapters for rsl_rl, Isaac cameras and garage."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from obsbuf import DeviceError
from obsbuf.integrations.garage import PathBuffer
from obsbuf.integrations.isaac import batch_cameras
from tests.gpu import simulator
from tests.gpu.test_failures import cameras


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
