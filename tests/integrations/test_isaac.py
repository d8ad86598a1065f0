"""Stand-in tensors, in the layouts that Isaac Gym and Isaac Lab give."""

import numpy as np
import pytest
import torch

from obsbuf import DTypeError, ShapeError
from obsbuf.integrations.isaac import batch_cameras
from tests.test_values import ProxyArray


def image(*shape, dtype=torch.uint8):
    return (torch.rand(shape) * 255).to(dtype)


@pytest.mark.parametrize("size", [(128, 128), (4, 4), (3, 3), (3, 4), (5, 2)])
def test_isaac_gyms_lists_become_one_batch_of_copies(size):
    given = {
        "rgb": [image(*size, 4) for _ in range(16)],
        "depth": [-torch.rand(size) for _ in range(16)],
        "segmentation": [image(*size, dtype=torch.int32) for _ in range(16)],
    }
    given["depth"][3][0, 0] = -torch.inf
    expected = {name: torch.stack(items)[:, None] for name, items in given.items()}
    expected["rgb"] = torch.stack(given["rgb"])[..., :3].permute(0, 3, 1, 2)
    expected["state"] = torch.rand(16, 13)
    batch = batch_cameras(**given, state=(state := expected["state"].clone()), device="cpu")
    for tensor in (state, *given["rgb"], *given["depth"], *given["segmentation"]):
        tensor.zero_()
    for _ in range(6):
        batch_cameras(**given, state=state, device="cpu")
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)
    assert batch["rgb"].is_contiguous()


@pytest.mark.parametrize("ids", [image(2, 6, 5, 4), image(2, 6, 5, 1, dtype=torch.int32)])
def test_isaac_labs_tensors_lose_alpha_only_in_colour(ids):
    rgb, depth = image(2, 6, 5, 4)[..., :3], torch.full((2, 6, 5, 1), torch.inf)
    batch = batch_cameras(rgb=rgb, depth=depth, segmentation=ids, device=None)
    for found, given in zip(batch.values(), (rgb, depth, ids), strict=True):
        np.testing.assert_array_equal(found, given.permute(0, 3, 1, 2).numpy(), strict=True)


def test_isaac_labs_proxy_arrays_are_taken_whole_or_in_lists():
    rgb, depth = image(2, 6, 5, 4), torch.rand(2, 6, 5, 1)
    batch = batch_cameras(rgb=ProxyArray(rgb), depth=list(map(ProxyArray, depth)), device="cpu")
    assert torch.equal(batch["rgb"], rgb[..., :3].permute(0, 3, 1, 2))
    assert torch.equal(batch["depth"], depth.permute(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"rgb": image(2, 3, 8, 8)}, ShapeError, r"rgb: .*\(H, W, 4\) or \(H, W, 3\)"),
        ({"rgb": image(8, 8, 4)}, ShapeError, "a batch of envs"),
        ({"depth": torch.rand(8, 8, 1)}, ShapeError, "a batch of envs"),
        ({"rgb": []}, ShapeError, "a batch of envs"),
        ({"rgb": [image(8, 8, 4), image(8, 9, 4)]}, ShapeError, "Item 1"),
        ({"rgb": image(2, 8, 8, 4), "depth": torch.rand(2, 8, 9)}, ShapeError, "depth: .* 8 x 8"),
        ({"rgb": image(2, 8, 8, 4), "state": torch.rand(1, 13)}, ShapeError, "state"),
        ({"rgb": [image(8, 8, 4)] * 2, "depth": [torch.rand(8, 8)]}, ShapeError, "list of 1"),
        ({"rgb": torch.rand(2, 8, 8, 4)}, DTypeError, "scale of 0..1"),
        ({"depth": image(2, 8, 8)}, DTypeError, "expected floats"),
        ({"segmentation": torch.rand(2, 8, 8)}, DTypeError, "expected integers"),
        ({"state": torch.rand(2, 13)}, TypeError, "none of them"),
    ],
)
def test_what_no_simulator_gives_is_refused(given, error, message):
    with pytest.raises(error, match=message):
        batch_cameras(**given, device="cpu")
