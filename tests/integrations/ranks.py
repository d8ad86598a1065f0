"""What each of two gloo ranks checks under torchrun. test_ray.py starts them."""

import gc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributed

from examples import loopback
from obsbuf import Demos, Field, Prioritized, ReplayBuffer
from obsbuf.integrations.torchrun import attach
from tests.demos.files import write
from tests.gpu import simulator

COUNT = Field((), "int64")


def require_independent(draw):
    """Each rank draws from all 200 steps, and the two agree in a row only by chance."""
    drawn = [torch.empty(5000, dtype=torch.int64) for _ in range(2)]
    distributed.all_gather(drawn, draw(5000).cpu().long().flatten())
    assert all(len(each.unique()) == 200 for each in drawn)
    assert (drawn[0] == drawn[1]).sum() < 60  # 25 are expected


def check(rank, device):
    options = {"obs": COUNT, "action": COUNT, "num_envs": 2, "shared": True, "seed": 0}
    made = ReplayBuffer(200, **options, sampler=Prioritized(1.0), device="sim:0")
    for wrong in (None, made):
        with pytest.raises(ValueError, match="exactly one rank"):
            attach(wrong, device=device)
    buffer = attach(None if rank else made, device=device)
    with buffer.writer([rank]) as writer:
        for t in range(100 * rank, 100 * rank + 100):
            writer.add([t], [t], [1.0], [t + 1], [False], [False])
    distributed.barrier()
    require_independent(lambda size: buffer.sample(size).obs)
    batch = next(buffer.prefetch(5000))
    assert batch.obs.device == torch.device(device)
    distributed.barrier()

    if rank == 0:
        buffer.update_priorities(batch.index, 1e9 * (batch.obs.cpu() == 7))
        buffer.close()
        made.close()
        gc.collect()
        steps = {"obs": np.arange(201.0)[:, None], "actions": np.arange(200.0)[:, None]}
        steps["terminated"] = steps["success"] = np.arange(200) == 199
        write(Path.home() / "demos.h5", {"traj_0": steps})
    distributed.barrier()
    if rank == 1:
        assert buffer.sample(100).obs.cpu().unique().tolist() == [7]
    with Demos.open(Path.home() / "demos.h5", device=device, seed=rank) as demos:
        require_independent(lambda size: demos.sample(size).action)
        assert demos.sample(1).obs.device == torch.device(device)
    assert simulator.machine.touched == {rank}


if __name__ == "__main__":
    assert loopback.is_inside()
    distributed.init_process_group("gloo")
    simulator.install()
    simulator.machine.reset(simulator.SCHEDULES[0])
    check(rank := distributed.get_rank(), f"sim:{rank}")
    print(f"rank {rank} passed\n", end="")
    distributed.destroy_process_group()
