"""`On`, and checks of tensors that are on a device."""

from typing import Annotated, TypedDict

import numpy as np
import pytest
import torch
from gymnasium import spaces
from jaxtyping import Float32, UInt8
from torch import Tensor

from obsbuf import CheckedEnv, DeviceError, DTypeError, Field, On, shape_checked
from tests.envs import Scripted
from tests.test_checked import refusal, returning, taking

Pair = Float32[Tensor, "2"]


class Obs(TypedDict):
    rgb: UInt8[Tensor, "C=3 H=4 W=5"]
    state: Pair


def test_a_variable_ties_devices_together_without_a_sync(gpu, other_gpu):
    @shape_checked
    def act(obs: Annotated[Pair, On("D")], result) -> Annotated[Pair, On("D")]:
        return result

    here, there = torch.ones(2).to(gpu.name), torch.ones(2).to(other_gpu)
    with gpu.without_syncs():
        for _ in range(3):
            act(here, here), act(there, there)
        error = refusal(act, here, there)
    assert (type(error), error.expected, error.found) == (DeviceError, gpu.name, other_gpu)
    assert f"D={gpu.name} was bound by obs" in error.fix
    assert "(physical" in error.fix


def test_a_named_device_an_attribute_and_a_field(gpu):
    class Policy:
        device = gpu.device

        @shape_checked
        def act(self, obs: Annotated[dict, On("self.device")]):
            pass

    here, policy = torch.ones(2).to(gpu.name), Policy()
    named = taking(Annotated[Pair, On(gpu.device)])
    field = taking(Annotated[Tensor, Field("2", "float32", device=gpu.name)])
    for _ in range(3):
        policy.act({"a": here}), named(here), field(here)
    assert refusal(named, torch.ones(2)).found == refusal(field, torch.ones(2)).found == "cpu"
    assert refusal(policy.act, {"a": here, "b": np.ones(2)}).path == "obs/b"
    policy.device = "cpu"
    assert refusal(policy.act, {"a": here}).found == gpu.name


def test_a_bare_kind_follows_the_current_device(gpu, other_gpu):
    here = torch.ones(2).to(gpu.name)

    @shape_checked
    def function(x: Annotated[Pair, On("kind")], kind=gpu.device.type):
        pass

    with gpu.backend.device(gpu.index):
        function(here), function(here)
    with gpu.backend.device(0):
        assert refusal(function, here).expected == other_gpu


def test_conform_transposes_casts_and_moves(gpu):
    image = torch.arange(60, dtype=torch.uint8).reshape(4, 5, 3)
    function = returning(Annotated[Obs, On(gpu.name)], conform=True)
    result = function({"rgb": image.to(gpu.name), "state": np.array([1.0, 2.0])})
    assert {leaf.device for leaf in result.values()} == {gpu.device}
    assert torch.equal(result["rgb"].cpu(), image.permute(2, 0, 1))
    assert result["state"].cpu().tolist() == [1, 2]
    wide = torch.full((3, 4, 5), 300).to(gpu.name)
    assert type(refusal(function, result | {"rgb": wide})) is DTypeError


def test_values_are_read_only_for_finite_and_for_bounds(gpu):
    obs = torch.tensor([1.0, float("inf")]).to(gpu.name)
    assert refusal(taking(Pair, finite=True), obs).found == "inf at [1]"
    env = Scripted(lambda: (obs, 0.0, False, False, {}), space=spaces.Box(-np.inf, np.inf, (2,)))
    with gpu.without_syncs():
        CheckedEnv(env).step(0)
    env.observation_space = spaces.Box(0, 9, (2,))
    with pytest.raises(DTypeError, match=r"0.0..9.0, found inf"):
        CheckedEnv(env).step(0)
