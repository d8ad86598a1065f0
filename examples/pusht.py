"""Trains a small action-chunking policy on PushT: `python examples/pusht.py pusht.zarr`.

The input is Diffusion Policy's Zarr store. With `--lerobot` it is first written as a LeRobot
dataset with lossless images, and trained on from there. The batches are the same.
"""

import argparse
import tempfile
import zlib
from pathlib import Path

import torch
from torch import nn

from obsbuf import Demos, Field, convert

# Some copies of the data keep their frames as floats from 0 to 255.
OBS = {"img": Field("C=3 H=48 W=48", "uint8", lossy=True), "state": Field("5", "float32")}
SIZE, HISTORY, HORIZON, BATCH_SIZE = (48, 48), 2, 16, 64
WINDOW = {"read": {"obs": range(1 - HISTORY, 1), "action": range(HORIZON)}, "pad": (1, 7)}


class Policy(nn.Module):
    """Sees the camera and where the pusher is, and says where it goes next."""

    def __init__(self, stats):
        super().__init__()
        self.mean, self.std = (torch.tensor(stats[k], dtype=torch.float32) for k in ("mean", "std"))
        self.eyes = nn.Sequential(
            *(nn.Conv2d(3 * HISTORY, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 5 * 5, 64), nn.ReLU()),
        )
        self.head = nn.Sequential(
            nn.Linear(64 + 2 * HISTORY, 256), nn.ReLU(), nn.Linear(256, 2 * HORIZON)
        )

    def forward(self, obs):
        pusher = obs["state"][..., :2]
        seen = self.eyes(1 - obs["img"].flatten(1, 2) / 255)
        felt = torch.cat([(pusher[:, 1] - self.mean) / self.std, pusher.diff(dim=1)[:, 0] / 10], 1)
        moves = self.head(torch.cat([seen, felt], 1)).unflatten(1, (HORIZON, 2))
        return pusher[:, -1:] + moves * self.std


def error(policy, batch):
    """In pixels, over the actions that lie inside their episodes."""
    return (policy(batch.obs) - batch.action).norm(dim=-1)[batch.mask["action"]].mean()


def train(demos, steps):
    held = max(1, len(demos) // 10)
    training, test = demos.select(range(held, len(demos))), demos.select(range(held))
    torch.manual_seed(0)
    policy = Policy(training.stats(["action"])["action"])
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
    unseen, checksum = test.sample(512, **WINDOW), 0
    batches = training.prefetch(BATCH_SIZE, **WINDOW)
    for step, batch in zip(range(steps + 1), batches, strict=False):
        loss = error(policy, batch)
        if step % (steps // 4 or 1) == 0:
            print(f"step {step:5}  error {loss:5.1f} px  held out {error(policy, unseen):5.1f} px")
        for tensor in (*batch.obs.values(), batch.action):
            checksum = zlib.crc32(tensor.numpy(), checksum)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"checksum of all batches {checksum:08x}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zarr", type=Path)
    parser.add_argument("--lerobot", action="store_true")
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    path, fields = arguments.zarr, {"img": "img", "state": "state"}
    options = {"obs": OBS, "resize": SIZE, "fields": fields}
    with tempfile.TemporaryDirectory() as folder:
        if arguments.lerobot:
            path, task = Path(folder, "pusht"), "push the T onto its outline"
            convert(arguments.zarr, path, to="lerobot", fps=10, task=task, lossless=True, **options)
            fields["img"] = "images/img"
        with Demos.open(path, seed=0, **options) as demos:
            print(demos)
            train(demos, arguments.steps)


if __name__ == "__main__":
    main()
