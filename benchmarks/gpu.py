"""The transfer to a GPU."""

import numpy as np
import torch

from benchmarks.contenders import with_obsbuf, with_sb3
from benchmarks.timing import faster, hidden, race, race_overlap, row, share
from benchmarks.workloads import RGBD
from obsbuf._device.transfer import Courier, staging_for
from obsbuf._memory.packing import Spec

DEVICE = "cuda:0"
COPIES = 10


def synchronized(job):
    return lambda: (job(), torch.cuda.synchronize(DEVICE))


def _bandwidth():
    size = int(2 * RGBD.batch * RGBD.obs_bytes)
    courier = Courier(["bytes"], [Spec((size,), np.dtype("uint8"))], DEVICE, staging_for(DEVICE))
    pinned = torch.ones(size, dtype=torch.uint8).pin_memory()
    target = torch.empty_like(pinned, device=DEVICE)
    copies = {
        "obsbuf": lambda: courier.ship(lambda arrays: None)(),  # the transfer, without the gather
        "bare pinned copy": lambda: target.copy_(pinned, non_blocking=True),
    }
    figures = race(
        {name: synchronized(lambda f=f: [f() for _ in range(COPIES)]) for name, f in copies.items()}
    )
    ratio = figures["bare pinned copy"].median / figures["obsbuf"].median
    return row(
        "transfer of an `rgbd` batch",
        figures,
        share("of its bandwidth", ratio, 0.9),
        show=lambda figure: f"{COPIES * size / figure.median / 1e9:.1f} GB/s ±{figure.spread:.0%}",
    )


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
        yield "| transfer to a GPU | not run | | torch sees no GPU |"
        return
    yield f"| GPU | {torch.cuda.get_device_name(DEVICE)} | torch {torch.__version__} | |"
    yield _bandwidth()
    ours = with_obsbuf(RGBD, DEVICE)
    figures = race_overlap(ours, _cnn_step())
    yield row("`prefetch`, `rgbd`, behind a CNN step", figures, hidden(figures, 0.9))
    buffers = {"obsbuf": ours, "SB3": with_sb3(RGBD, DEVICE)}
    figures = race({name: synchronized(buffer.sample) for name, buffer in buffers.items()})
    yield row("`sample` to the GPU, `rgbd`", figures, faster(figures, ["SB3"], 3))
