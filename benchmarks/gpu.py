"""The transfer to a GPU."""

import numpy as np
import torch

from benchmarks.contenders import with_obsbuf, with_sb3
from benchmarks.results import CannotRun, Row, faster
from benchmarks.timing import overlap, race
from benchmarks.workloads import RGBD
from obsbuf._device.outgoing import BatchTransfer
from obsbuf._device.transfer import staging_for
from obsbuf._memory.packing import Spec

DEVICE = "cuda:0"
COPIES = 10


def synchronized(job):
    return lambda: (job(), torch.cuda.synchronize(DEVICE))


def _bandwidth():
    size = int(2 * RGBD.batch * RGBD.obs_bytes)
    transfer = BatchTransfer(
        {"bytes": Spec((size,), np.dtype("uint8"))}, DEVICE, staging_for(DEVICE)
    )
    pinned = torch.ones(size, dtype=torch.uint8).pin_memory()
    target = torch.empty_like(pinned, device=DEVICE)
    copies = {
        "obsbuf": lambda: transfer.send(lambda arrays: None)(),  # the transfer, without the gather
        "bare pinned copy": lambda: target.copy_(pinned, non_blocking=True),
    }
    jobs = {n: synchronized(lambda f=f: [f() for _ in range(COPIES)]) for n, f in copies.items()}
    label = f"transfer of an `rgbd` batch to {torch.cuda.get_device_name(DEVICE)}"
    figures, limit = race(jobs, per=COPIES * size / 1e9), "bare pinned copy"
    return Row(label, figures, [faster(0.9, limit)], "GB/s", references=[limit])


def _cnn_step():
    layers = [torch.nn.Conv2d(6, 64, 3, padding=1)]
    for width in (64, 128, 256):
        layers += [torch.nn.ReLU(), torch.nn.Conv2d(width, 2 * width, 3, stride=2)]
    network = torch.nn.Sequential(*layers).to(DEVICE)
    optimizer = torch.optim.SGD(network.parameters(), 1e-6)

    def step(batch):
        optimizer.zero_grad()
        loss = network(RGBD.schema.decode(batch.obs)["rgb"]).mean()
        loss.backward()
        optimizer.step()
        loss.item()  # as a loop that logs its loss does; otherwise `sample` overlaps by itself

    return step


def gpu():
    if not torch.cuda.device_count():
        raise CannotRun("torch sees no GPU")
    yield _bandwidth()
    ours = with_obsbuf(RGBD, DEVICE)
    yield overlap("`prefetch`, `rgbd`, behind a CNN step", ours, _cnn_step(), 0.9)
    buffers = {"obsbuf": ours, "SB3": with_sb3(RGBD, DEVICE)}
    figures = race({name: synchronized(buffer.sample) for name, buffer in buffers.items()})
    yield Row("`sample` to the GPU, `rgbd`", figures, [faster(3)])
