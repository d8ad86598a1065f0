"""Demonstrations that deliver their batches on a GPU."""

import numpy as np
import pytest

from obsbuf import Demos, Mixture, ReplayBuffer
from tests.demos.files import frames, maniskill


def assert_sound(batch, gpu):
    leaves = batch.obs["hand"]["rgb"], batch.next_obs["hand"]["rgb"], batch.action, batch.index
    assert {leaf.device for leaf in leaves} == {gpu.device}
    serials = batch.action.cpu().numpy().astype(int).ravel()
    for step, leaf in enumerate(leaves[:2]):
        assert np.array_equal(leaf.cpu().numpy().reshape(-1, 8, 10, 3), frames(serials + step))


@pytest.mark.every_schedule
def test_batches_arrive_whole_while_the_gpu_lags_and_outlive_the_file(gpu, tmp_path):
    with Demos.open(maniskill(tmp_path / "a.h5"), device=gpu.name, seed=0) as demos:
        gpu.stall()
        batches = [demos.sample(size) for size in (4, 4, 4, 4, 40)]
        batches.append(demos.sample_sequences(2, length=3))
    for batch in batches:
        assert_sound(batch, gpu)


@pytest.mark.parametrize("storage", ["cpu", "gpu"])
def test_they_extend_and_mix_with_a_buffer_on_the_gpu(gpu, tmp_path, storage):
    path = maniskill(tmp_path / "a.h5")
    with Demos.open(path, device=gpu.name) as demos, Demos.open(path, device=None) as on_host:
        places = {"device": gpu.name, "storage": gpu.name if storage == "gpu" else "cpu"}
        buffer = ReplayBuffer(12, obs=demos.schema, action=demos.action_schema, **places)
        buffer.extend(demos)
        assert len(buffer) == 12
        assert_sound(Mixture({buffer: 2, demos: 1, on_host: 1}).sample(16), gpu)
