"""From the host to a GPU."""

import gc
import io
import threading

import numpy as np
import pytest
import torch

import obsbuf
from obsbuf import ArrayDict, Field, ReplayBuffer, VectorEnv, with_final_obs
from obsbuf._device import cuda, transfer
from tests.envs import Counter
from tests.gpu import simulator
from tests.support import DTYPES, random_values

OBS = {"rgb": Field("C=3 H=64 W=48", "uint8"), "state": Field("3", "float32")}
ROUNDS = 12


def filled(device, **options):
    buffer = ReplayBuffer(50, obs=OBS, action=Field((), "int64"), device=device, seed=0, **options)
    for t in range(50):
        obs = [{"rgb": np.full((64, 48, 3), v, "uint8"), "state": [v] * 3} for v in (t, t + 1)]
        buffer.add(obs[:1], [t], [t], obs[1:], [False], [False])
    return buffer


def sampled(gpu):
    buffer, twin = filled(gpu.name), filled("cpu")
    for _ in range(ROUNDS):
        yield buffer.sample(16).obs["rgb"], twin.sample(16).obs["rgb"]


def prefetched(gpu):
    twin = filled("cpu")
    for _, batch in zip(range(ROUNDS), filled(gpu.name).prefetch(16), strict=False):
        yield batch.obs["rgb"], twin.sample(16).obs["rgb"]


def moved(gpu):
    block = ArrayDict.zeros(OBS, 4, shared=True)
    for t in range(ROUNDS):
        block["rgb"].fill(t)
        yield block.to(gpu.name)["rgb"], torch.full((4, 3, 64, 48), t, dtype=torch.uint8)


def stepped(gpu):
    with VectorEnv([lambda: Counter(length=99)] * 3, device=gpu.name) as envs:
        envs.reset()
        for t in range(1, ROUNDS + 1):
            yield envs.step([0] * 3)[0]["deep"]["count"], torch.full((3, 2), float(t))


def stepped_in_groups(gpu):
    with VectorEnv([lambda: Counter(length=99)] * 4, groups=2, device=gpu.name) as envs:
        envs.reset()
        envs.send([0, 0], 0)
        for turn in range(ROUNDS):
            envs.send([0, 0], (turn + 1) % 2)
            yield envs.recv(turn % 2)[0]["deep"]["count"], torch.full((2, 2), turn // 2 + 1.0)


PATHS = [sampled, prefetched, moved, stepped, stepped_in_groups]


SHORT, LONG = 10_000_000, 60_000_000  # cycles; the host needs far less than the longer for a batch
LAGS = {"copies lag": (LONG, SHORT), "consumer lags": (SHORT, LONG)}


def count_corrupt(path, gpu, lag="consumer lags"):
    """Both streams are stalled before each batch but the first, which does the set-up.

    One of them falls further behind with each. The consumer keeps only what it computed.
    """
    results, (side, consumer) = [], LAGS[lag]
    for found, expected in path(gpu):
        results.append((found * 1, expected))
        gpu.stall(side, gpu.side)
        gpu.stall(consumer)
    assert [found.device for found, _ in results] == [gpu.device] * ROUNDS
    return sum(not torch.equal(found.cpu(), expected) for found, expected in results)


@pytest.mark.every_schedule
@pytest.mark.parametrize("lag", LAGS)
@pytest.mark.parametrize("path", PATHS)
def test_values_arrive_intact(path, lag, gpu):
    assert count_corrupt(path, gpu, lag) == 0


@pytest.mark.every_schedule
@pytest.mark.parametrize("lag", LAGS)
@pytest.mark.parametrize("path", PATHS)
def test_a_consumer_may_use_a_stream_and_an_allocator_of_its_own(
    path, lag, gpu, pluggable_allocator
):
    with gpu.other_stream():
        assert count_corrupt(path, gpu, lag) == 0


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("owner", "wait", "lag"),
    [
        (transfer.Ring, "await_copy", "copies lag"),
        (cuda.Gpu, "wait_for", "copies lag"),
        (cuda.Gpu, "pace", "consumer lags"),
    ],
    ids=["host refills early", "consumer reads early", "device memory is reused early"],
)
def test_without_each_wait_values_are_corrupt(owner, wait, lag, path, idle_gpu, monkeypatch):
    monkeypatch.setattr(owner, wait, lambda *_: None)
    assert count_corrupt(path, idle_gpu, lag) > 0


@pytest.mark.parametrize("path", PATHS)
def test_the_host_does_not_wait_for_the_consumer(path, gpu):
    with gpu.without_syncs():
        assert len(list(path(gpu))) == ROUNDS


def test_a_wait_for_an_event_counts_even_if_it_has_passed(idle_gpu):
    device = cuda.gpu_for(idle_gpu.name)
    with pytest.raises(AssertionError, match="waited for an event"), idle_gpu.without_syncs():
        device.has_passed(device.mark(), wait=True)


@pytest.mark.parametrize("path", PATHS)
def test_each_batch_is_one_pinned_copy_of_bytes_on_a_side_stream(path, gpu, machine):
    worker = threading.Thread(target=lambda: list(path(gpu)))  # its current device starts as 0
    worker.start()
    worker.join()
    assert ROUNDS <= len(machine.uploads) <= ROUNDS + 2  # resets, and batches fetched ahead
    for dtype, _, is_pinned, stream in machine.uploads:
        assert (dtype, is_pinned, stream in simulator.DEFAULTS) == (torch.uint8, True, False)
    assert machine.touched == {1}


def test_memory_is_pinned_once_and_released(gpu):
    gc.collect()
    before, buffer = cuda.pinned_bytes(), filled(gpu.name)
    sizes = {buffer.sample(16) and cuda.pinned_bytes() - before for _ in range(5)}
    batch_bytes = 16 * 2 * 3 * 64 * 48
    assert 2 * batch_bytes < sizes.pop() < 2.1 * batch_bytes
    assert not sizes
    batch = buffer.sample(16)
    buffer.close()
    assert cuda.pinned_bytes() == before
    assert torch.equal(batch.obs["state"][:, 0].cpu(), batch.reward.cpu())


def test_memory_is_unpinned_only_after_its_last_copy(gpu, machine):
    batch = filled(gpu.name).sample(4)  # the buffer is dropped with the copy still queued
    assert torch.equal(batch.obs["state"][:, 0].cpu(), batch.reward.cpu())
    assert batch.reward.cpu().any()


def test_a_host_far_ahead_of_the_consumer_waits(idle_gpu, monkeypatch):
    monkeypatch.setattr(cuda, "_MOST_AHEAD", 5_000_000)
    buffer = filled(idle_gpu.name)
    with idle_gpu.event_waits() as waits:
        for _ in range(20):
            idle_gpu.stall(LONG)
            buffer.sample(64)  # 1.2 MB
    assert len(waits) >= 10


def test_wide_unsigned_tensors_can_be_indexed(gpu):
    block = ArrayDict.zeros({"depth": Field("2", "uint16")}, 3).to(gpu.name)
    block[1:] = {"depth": [[60_000, 1], [2, 3]]}
    info = {"final_obs": {"depth": np.full((3, 2), 9)}, "_final_obs": [False, False, True]}
    found = with_final_obs(dict(block), info)["depth"]
    assert found.cpu().numpy().tolist() == [[0, 0], [60_000, 1], [9, 9]]
    on_cpu = block.to("cpu")
    on_cpu[[0]] = on_cpu[[1]]
    assert on_cpu["depth"].numpy()[0].tolist() == [60_000, 1]


def test_if_pinning_fails_it_warns_once_and_goes_on(gpu, machine):
    machine.refuses_pinning = True
    with pytest.warns(UserWarning, match="cannot pin") as caught:
        assert [count_corrupt(path, gpu) for path in (sampled, stepped)] == [0, 0]
    assert sum("cannot pin" in str(warning.message) for warning in caught) == 1


def test_every_dtype_arrives_bit_for_bit(gpu):
    fields = {"odd": Field("3", "uint8"), "none": Field("0", "int32")}
    fields |= {dtype: Field((), dtype) for dtype in DTYPES}
    block, rng = ArrayDict.zeros(fields, 7), np.random.default_rng(0)
    block[:] = {key: random_values(rng, (7, *f.shape), f.dtype.name) for key, f in fields.items()}
    for part in (block, block[::-2], block[3]):
        for key, tensor in part.to(gpu.name).to("cpu").items():
            assert tensor.numpy().tobytes() == part[key].tobytes()


def test_the_fields_of_a_batch_are_tensors_of_their_own(gpu):
    batch = filled(gpu.name).sample(4)
    version = batch.obs["state"]._version
    batch.reward.mul_(2)
    assert batch.obs["state"]._version == version
    assert batch.reward._base is None
    torch.save([batch.reward.cpu(), batch.obs["rgb"].cpu()], io.BytesIO())


@pytest.mark.every_schedule
@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_whole_loop_runs_on_the_device(on_gpu, gpu):
    with VectorEnv([Counter] * 2, device=gpu.name) as envs:
        storage = gpu.name if on_gpu else "cpu"
        buffer = ReplayBuffer(
            99, obs=envs.schema, action=Counter.action_space, num_envs=2, storage=storage
        )
        obs, _ = envs.reset()
        for _ in range(7):
            envs.schema.check(obs, batch=2)
            actions = obs["number"] * 0
            new_obs, reward, terminated, truncated, info = envs.step(actions)
            buffer.add(obs, actions, reward, with_final_obs(new_obs, info), terminated, truncated)
            obs = new_obs
    batch = buffer.sample(99)
    assert torch.equal(batch.next_obs["deep"]["count"], batch.obs["deep"]["count"] + 1)
    assert torch.equal(batch.terminated, batch.next_obs["deep"]["count"][:, 0] == 3)


def test_a_device_without_streams_gets_plain_copies(gpu, machine, monkeypatch):
    monkeypatch.delattr(torch.sim, "cudart")
    cuda.gpu_for.cache_clear()
    try:
        assert [count_corrupt(path, gpu) for path in PATHS] == [0] * len(PATHS)
        buffer = filled(gpu.name, storage=gpu.name)
        obs = {"rgb": np.zeros((1, 3, 64, 48), "uint8"), "state": np.zeros((1, 3))}
        with pytest.raises(obsbuf.DTypeError, match="terminated"):
            buffer.add(obs, [0], [0], obs, torch.tensor([2]).to(gpu.name), [False])
        assert buffer.sample(999).action.cpu().max() == 49
    finally:
        cuda.gpu_for.cache_clear()
    assert not any(is_pinned for _, _, is_pinned, _ in machine.uploads)


@pytest.mark.parametrize("channels_last", [False, True])
def test_images_are_decoded_on_the_device(channels_last, gpu):
    schema, obs = obsbuf.Schema(OBS), filled(gpu.name).sample(5).obs
    with gpu.without_syncs():
        decoded = schema.decode(obs, channels_last=channels_last)
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    assert decoded["rgb"].is_contiguous(memory_format=memory_format)
    assert decoded["rgb"].device == gpu.device
    torch.testing.assert_close(decoded["rgb"].cpu(), obs["rgb"].cpu() / 255)
    assert torch.equal(decoded["state"].cpu(), obs["state"].cpu())
    with pytest.raises(obsbuf.DTypeError, match="Decode once"):
        schema.decode(decoded)
