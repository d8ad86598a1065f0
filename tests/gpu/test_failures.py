"""Device contracts, and the failures that users of simulators have reported."""

import threading

import numpy as np
import pytest
import torch

import obsbuf
from obsbuf import ArrayDict, DeviceError, Field, ReplayBuffer, Schema, VectorEnv
from tests.envs import Counter
from tests.gpu import simulator
from tests.support import random_values

CAMERAS = {
    "rgb": Field("C=3 H=128 W=128", "uint8", source="H W C=4"),
    "state": Field("13", "float32"),
}


def cameras(device):
    rgba = random_values(np.random.default_rng(0), (16, 128, 128, 4), "uint8")
    return [torch.from_numpy(image).to(device) for image in rgba], rgba[..., :3].transpose(
        0, 3, 1, 2
    )


def test_check_names_a_tensor_on_another_gpu_and_conform_moves_it(gpu, other_gpu):
    schema = Schema({"a": Field("2", "float32"), "b": Field("2", "float32")}, device=gpu.name)
    value = {"a": torch.ones(2).to(other_gpu), "b": np.ones(2, "float32")}
    with pytest.raises(DeviceError, match=r"\(physical") as caught:
        schema.check(value)
    faults = [(error.path, error.expected, error.found) for error in caught.value.errors]
    assert faults == [("a", gpu.name, other_gpu), ("b", gpu.name, "cpu")]
    schema.check(conformed := schema.conform(value))
    assert [leaf.cpu().tolist() for leaf in conformed.values()] == [[1, 1]] * 2


@pytest.mark.every_schedule
def test_per_env_cameras_are_batched_on_their_gpu_before_they_are_overwritten(gpu):
    images, expected = cameras(gpu.name)
    images[3] = images[3].cpu().numpy()
    state = torch.ones(16, 13).to(gpu.name)
    gpu.stall()
    with gpu.without_syncs():
        obs = Schema(CAMERAS, device=gpu.name).conform({"rgb": images, "state": state}, batch=16)
        for tensor in (state, images[0]):
            tensor.zero_()
    assert (obs["rgb"].cpu().numpy() == expected).all()
    assert obs["state"].cpu().all()


@pytest.mark.every_schedule
@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_block_has_its_copy_before_the_simulator_goes_on(on_gpu, gpu):
    block = ArrayDict.zeros({"x": Field("2", "int32")}, 2)
    block = block.to(gpu.name) if on_gpu else block
    gpu.stall()
    source = torch.ones(2, dtype=torch.int64, device=gpu.name) * 7
    block[1] = {"x": source}
    source.zero_()
    with pytest.raises(obsbuf.DTypeError, match=f"found {2**40}"):
        block[1] = {"x": source + 2**40}
    assert block.to("cpu")["x"].tolist() == [[0, 0], [7, 7]]


def test_isaac_gym_cameras_that_report_a_physical_number(gpu, machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    monkeypatch.setattr(torch.sim, "device_count", lambda: 1)
    images = [simulator.Sim(image, None, 3) for image in cameras("cpu")[0]]
    value = {"state": torch.ones(16, 13).to("sim:0"), "rgb": images}
    buffer = ReplayBuffer(16, obs=CAMERAS, action=Field((), "int8"), num_envs=16)
    machine.reset()
    for call in (
        lambda: Schema(CAMERAS, device="sim:0").conform(value, batch=16),
        lambda: buffer.add(value, [0] * 16, [0] * 16, value, [0] * 16, [0] * 16),
    ):
        with pytest.raises(
            DeviceError, match=r"rgb: .* found sim:3.* sim:0 \(physical 2\).* from 0"
        ):
            call()
    assert machine.touched == set()


def test_training_on_the_second_gpu_touches_no_other_and_doctor_finds_who_does(
    gpu, other_gpu, capsys
):
    def touched():
        return {each["device"]: each for each in obsbuf.doctor()["devices"] if each["touched"]}

    def train():
        with VectorEnv([Counter], device=gpu.name) as envs:
            obs, _ = envs.reset()
        for storage in ("cpu", gpu.name):
            action = Counter.action_space
            buffer = ReplayBuffer(
                9, obs=envs.schema, action=action, device=gpu.name, storage=storage
            )
            buffer.add(obs, [0], obs["number"], obs, [False], [False])
            batches.append(next(buffer.prefetch(4)))

    before, batches = set(touched()), []
    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert len(batches) == 2
    assert set(touched()) == before | {gpu.name}

    stray = torch.zeros(1234, 567, device=other_gpu)
    assert touched()[other_gpu]["largest_tensors"][0] == f"float32 {tuple(stray.shape)}"
    assert f"pinned to {gpu.name}" in capsys.readouterr().out


@pytest.mark.parametrize("storage", ["cpu", "sim:1"])
@pytest.mark.parametrize(
    ("is_pending", "message"),
    [(True, "was pending before this field"), (False, "obs/seg: .* arose in this field's copy")],
)
def test_an_illegal_access_is_placed_before_a_copy_or_in_it(
    storage, is_pending, message, gpu, machine, monkeypatch
):
    monkeypatch.setenv("OBSBUF_SYNC", "1")
    fields = {"rgb": Field("C=3 H=4 W=5", "uint8"), "seg": Field("C=1 H=4 W=5", "int32")}
    buffer = ReplayBuffer(4, obs=fields, action=Field((), "int8"), storage=storage, device=gpu.name)
    obs = Schema(fields, device=gpu.name).conform(ArrayDict.zeros(fields, 1), batch=1)
    buffer.add(obs, [5], [0], obs, [False], [False])
    assert buffer.sample(2).action.cpu().tolist() == [5, 5]

    obs["seg"].block.is_mapped = False
    if is_pending:
        obs["seg"].zero_()  # the renderer's own kernel
    with pytest.raises(DeviceError, match=f"{message}.*illegal memory access"):
        buffer.add(obs, [5], [0], obs, [False], [False])


def test_a_policy_reloaded_on_a_gpu_gets_observations_and_batches_there(gpu):
    policy = torch.nn.Linear(2, 3).requires_grad_(False)
    weight = policy.weight.to(gpu.name)
    with VectorEnv([Counter] * 2, device=weight.device) as envs:
        obs, _ = envs.reset()
        actions = (obs["deep"]["count"] @ weight.T).argmax(1)
        new_obs, *outcome, _ = envs.step(actions)
    schema = Schema.from_json(envs.schema.to_json())
    buffer = ReplayBuffer(
        9, obs=schema, action=Counter.action_space, num_envs=2, device=weight.device
    )
    buffer.add(obs, actions, outcome[0], new_obs, *outcome[1:])
    schema.check(batch := buffer.sample(4).next_obs, batch=4)
    torch.testing.assert_close((batch["deep"]["count"] @ weight.T).cpu()[0], policy.weight.sum(1))
    with pytest.raises(DeviceError, match=f"expected {gpu.name}, found cpu"):
        schema.check(Counter().reset()[0])
