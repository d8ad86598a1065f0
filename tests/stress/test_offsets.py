"""Data that lies more than 4 GiB into a block or a file.

Memory and files are sparse, so little of that is ever written. Rows are placed exactly 4 GiB apart:
an offset that is cut to 32 bits then puts one on top of the other.
"""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from obsbuf import ArrayDict, Field, Prioritized, ReplayBuffer, RolloutBuffer
from obsbuf._memory.limits import available_memory
from obsbuf._replay import saving
from tests import mutants
from tests.races import running

FAR, MIB = 1 << 32, 1 << 20
SERIAL = Field((), "int64")


@pytest.fixture(autouse=True)
def _room(campaign, tmp_path):
    """The checks at construction count what a full buffer would take."""
    if min(available_memory(), shutil.disk_usage(tmp_path).free / 2) < 1.25 * FAR:
        pytest.skip("needs 6 GB of memory and 11 GB of disk to be free")


def frames(serials, width):
    return (np.asarray(serials)[..., None] + np.arange(width // 8) * 1000).view(np.uint8)


def verify(batch):
    width = batch.obs.shape[-1]
    assert (batch.obs == frames(batch.action, width)).all(), "a row is in the wrong place"
    assert (batch.next_obs == frames(batch.action + 1, width)).all(), "a row is in the wrong place"
    return batch


def fill_far_lanes(**options):
    """A record takes 2**16 bytes and a lane 2**12 of them, so lane 16 starts 4 GiB past lane 0."""
    width, envs, no = (1 << 16) - 64, 17, [False] * 17
    options |= {"num_envs": envs, "device": None, "sampler": Prioritized(), "seed": 0}
    with ReplayBuffer(
        envs * 4094, obs=Field((width,), "uint8"), action=SERIAL, **options
    ) as buffer:
        added = [100 * np.arange(envs) + t for t in (0, 1, 5)]  # the jump goes to the overflow
        for at in added:
            buffer.add(frames(at, width), at, at, frames(at + 1, width), no, no)
        verify(buffer.sample(200))
        at = np.array([9000, 9001])
        buffer.extend(frames(at, width), at, at, frames(at + 1, width), no[:2], no[:2])
        batch = verify(next(buffer.prefetch(600)))
        assert set(batch.action) == {*np.ravel(added), *at}
        verify(buffer.get(batch.index[:50]))
        verify(buffer.sample_sequences(20, 2))


@pytest.mark.core
@pytest.mark.parametrize("where", ["private", "shared", "file"])
def test_a_replay_store(where, tmp_path):
    fill_far_lanes(shared=where == "shared", storage=tmp_path if where == "file" else "cpu")


def test_with_offsets_of_32_bits_that_test_fails(mutant):
    _, error = mutants.run(mutant, f"{__name__}.fill_far_lanes()", "32 bits", status=1)
    assert "a row is in the wrong place" in error


def _item(serial):
    return {"rgb": frames([serial], MIB).reshape(512, 512, 4), "serial": serial}


def _assign_last(handle):
    pickle.loads(handle)[0] = _item(2)


@pytest.mark.core
@pytest.mark.parametrize("shared", [False, True])
def test_an_arraydict(shared):
    schema = {"rgb": Field("C=4 H=512 W=512", "uint8"), "serial": SERIAL}
    block = ArrayDict.zeros(schema, FAR // MIB + 1, shared=shared)
    block[0], block[FAR // MIB] = _item(1), _item(3 if shared else 2)
    if shared:
        with running(_assign_last, pickle.dumps(block[-1:])) as child:
            child.join(30)
    ends = block[:: FAR // MIB]
    for found in (ends, block.schema.conform(ends, 2)):
        assert found["serial"].tolist() == [1, 2]
        assert (found["rgb"].transpose(0, 2, 3, 1) == [_item(1)["rgb"], _item(2)["rgb"]]).all()


@pytest.mark.core
def test_a_rollout():
    last = FAR // MIB
    rollout = RolloutBuffer(last + 1, obs=Field((MIB,), "uint8"), action=SERIAL, device=None)
    for serial, step in [(1, 0), (2, last)]:
        rollout._columns.steps = step  # those between stay zeros, which take no memory
        rollout.add(frames([serial], MIB), [serial], [1], [True], [False], value=[0], log_prob=[0])
    rollout.finish([0])
    (batch,) = rollout._epoch(np.array([0, last]), 2, rollout._columns.serial)
    assert (batch.action.tolist(), batch.returns.tolist()) == ([1, 2], [1, 1])
    assert (batch.obs == frames([1, 2], MIB)).all()


def test_a_saved_file(campaign, tmp_path, monkeypatch):
    """In full it holds 4 GiB of steps. Otherwise a few lie behind a hole of that size."""

    def write_behind_a_hole(file, *arguments, write=saving.write):
        file.create_dataset("hole", (FAR,), np.uint8)[-1] = 1
        write(file, *arguments)

    steps, path = campaign.size(4, FAR // MIB + 8), Path(tmp_path, "saved.h5")
    if not campaign.is_full:
        monkeypatch.setattr(saving, "write", write_behind_a_hole)
    options = {"obs": Field((MIB,), "uint8"), "action": SERIAL, "device": None}
    try:
        with ReplayBuffer(steps, storage=tmp_path, **options) as buffer:
            for t in range(steps):
                buffer.add(frames([t], MIB), [t], [0], frames([t + 1], MIB), [False], [False])
            buffer.save(path)
        assert path.stat().st_size > FAR
        with ReplayBuffer.load(path, storage=tmp_path) as loaded:
            for start in range(0, steps, 4):
                serials = np.arange(start, start + 4)
                assert (verify(loaded.get(2 * serials)).action == serials).all()
        campaign.counts["bytes in the largest file saved and loaded"] = path.stat().st_size
    finally:
        path.unlink(missing_ok=True)  # pytest keeps the folders of its last runs
