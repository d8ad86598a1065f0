"""A replay buffer that lives on a GPU, and casts that are checked there."""

import contextlib
import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from obsbuf import DTypeError, Field, ReplayBuffer, ShapeError
from obsbuf._device.casts import checked_cast
from tests.support import DTYPES, assert_same, random_values
from tests.test_kernels import edge_values, model_cast

SERIAL = Field((), "int64")


def on(gpu, *values):
    return [torch.as_tensor(value).to(gpu.name) for value in values]


def resident(gpu, capacity=4, **options):
    defaults = {"obs": SERIAL, "action": SERIAL, "device": gpu.name, "seed": 0}
    return ReplayBuffer(capacity, storage=gpu.name, **defaults | options)


@pytest.mark.every_schedule
@settings(max_examples=15)
@given(st.data(), st.integers(1, 3), st.sampled_from(["SameStep", "NextStep"]))
def test_samples_are_the_newest_accepted_steps(gpu, data, per_env, mode):
    buffer = resident(gpu, 3 * per_env, obs=Field((), "uint16"), num_envs=3, autoreset_mode=mode)
    lanes, ended = [[], [], []], [False] * 3
    for t in range(data.draw(st.integers(1, 10))):
        envs = data.draw(st.lists(st.integers(0, 2), min_size=1, unique=True))
        flags = data.draw(st.lists(st.booleans(), min_size=len(envs), max_size=len(envs)))
        serials, spoilt = 3 * t + np.array(envs), t > 0 and data.draw(st.integers(0, 3)) == 0
        next_obs = serials + 100 + np.eye(len(envs), dtype=int)[-1] * spoilt * 70_000
        step = on(
            gpu, serials, serials, -serials, next_obs, np.array(flags, int), [False] * len(envs)
        )
        with contextlib.suppress(DTypeError):  # which may be about an earlier step
            buffer.add(*step, envs=envs)
        for env, serial, flag in zip(envs, serials, flags, strict=True):
            dropped = ended[env] and mode == "NextStep"
            lanes[env] += (
                [] if dropped or spoilt else [(serial, serial, -serial, serial + 100, flag)]
            )
            ended[env] = flag and not dropped

    with contextlib.suppress(DTypeError):
        buffer._storage._memory.report(wait=True)
    batch = buffer.sample(300)
    columns = batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated, batch.index
    rows = set(zip(*(column.cpu().tolist() for column in columns), strict=True))
    model = {row for lane in lanes for row in lane[-per_env:]}
    assert {row[:-1] for row in rows} == model
    assert len(buffer) == len(model) == len({row[-1] for row in rows})
    assert torch.equal(batch.discount.cpu(), 0.99 * ~batch.terminated.cpu())


def isaac_lab_step(gpu, envs):
    """Tensors as Isaac Lab holds them: RGBA channels-last, float32 depth, int64 flags."""
    rng = np.random.default_rng(0)
    rgba, depth = (
        random_values(rng, (envs, 8, 6, 4), "uint8"),
        rng.random((envs, 8, 6, 1), "float32"),
    )
    return on(gpu, rgba, depth, np.arange(envs), np.zeros(envs), np.zeros(envs, int))


ISAAC_LAB = {
    "rgb": Field("C=3 H=8 W=6", "uint8", source="H W C=4"),
    "depth": Field("C=1 H=8 W=6", "float16", lossy=True),
}


@pytest.mark.every_schedule
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_4096_envs_never_wait_for_the_gpu_and_may_overwrite_their_tensors(mode, gpu):
    buffer = resident(gpu, 3 * 4096, obs=ISAAC_LAB, num_envs=4096, autoreset_mode=mode)
    rgba, depth, action, reward, dones = tensors = isaac_lab_step(gpu, 4096)
    originals = [tensor.clone() for tensor in tensors]
    obs = {"rgb": rgba, "depth": depth}
    buffer.add(obs, action, reward, obs, dones, dones)
    buffer.sample(1)  # waits, once, to know that there is a step to sample
    gpu.stall()
    with gpu.without_syncs():
        for _ in range(5):
            for tensor, original in zip(tensors, originals, strict=True):
                tensor.copy_(original)
            buffer.add(obs, action, reward, obs, dones, dones)
            for tensor in tensors:
                tensor.fill_(1)
            batch = buffer.sample(64)
        prefetched = next(buffer.prefetch(64))
    assert len(buffer) == 3 * 4096
    for each in (batch, prefetched):
        rgba, depth = (original.cpu()[each.action.cpu()] for original in originals[:2])
        assert each.obs["rgb"].device == gpu.device
        assert torch.equal(each.obs["rgb"].cpu(), rgba[..., :3].permute(0, 3, 1, 2))
        assert torch.equal(each.next_obs["depth"].cpu(), depth.half().permute(0, 3, 1, 2))


@pytest.mark.every_schedule
def test_a_value_out_of_range_is_never_sampled_and_is_reported_later(gpu):
    buffer = resident(gpu, 1, obs=Field((), "uint8"))
    good, bad, no = on(gpu, [7], [300], [False])
    buffer.add(good, good, good, good, no, no)
    with pytest.raises(DTypeError, match=r"^next_obs: expected uint8 .* dropped"):  # noqa: PT012
        buffer.add(good, bad, good, bad, no, no)
        for _ in range(4):
            assert buffer.sample(8).action.cpu().tolist() == [7] * 8
    assert buffer.sample(8).next_obs.cpu().tolist() == [7] * 8


def test_a_refusal_is_not_lost_on_a_first_step_or_at_close(gpu):
    buffer = resident(gpu, obs=Field((), "uint8"))
    bad, no = on(gpu, [300], [False])
    gpu.stall()
    buffer.add(bad, bad, bad, bad, no, no)
    with pytest.raises(DTypeError):
        buffer.sample(1)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    gpu.stall()
    buffer.add(bad, bad, bad, bad, no, no)
    with pytest.raises(DTypeError):
        buffer.close()


def test_what_the_host_can_see_is_refused_at_once(gpu):
    buffer = resident(gpu, obs=Field((), "uint8"))
    one, fraction, pair, no = on(gpu, [1], [0.5], [1, 2], [False])
    for obs, kind in [(fraction, DTypeError), (pair, ShapeError), ([300], DTypeError)]:
        with pytest.raises(kind, match=r"^obs: "):
            buffer.add(obs, one, one, one, no, no)
    assert len(buffer) == 0
    with pytest.raises(MemoryError, match=rf"on {gpu.name} needs .*\n  obs: "):
        resident(gpu, 10**9, obs=Field("1000", "uint8"))


@pytest.mark.every_schedule
def test_threads_on_their_own_streams_see_whole_rows(gpu):
    buffer = resident(gpu, 2, obs=Field("100", "int64"))

    def write(steps):
        with gpu.other_stream(), torch.inference_mode():
            for t in steps:
                if t % 10 == 0:
                    gpu.stall()
                buffer.add(np.full((1, 100), t), [t], [0], np.full((1, 100), t + 1), [0], [0])

    write([0])
    writer = threading.Thread(target=write, args=(range(1, 40),))
    writer.start()
    batches = [buffer.sample(8) for _ in range(40)]
    writer.join()
    for batch in batches:
        assert (batch.obs.cpu() == batch.action.cpu()[:, None]).all()
        assert (batch.next_obs.cpu() == batch.action.cpu()[:, None] + 1).all()
    assert set(buffer.sample(50).action.cpu().tolist()) == {38, 39}


def test_values_and_batches_may_be_on_other_devices(gpu, other_gpu):
    samples = []
    for device in (None, "cpu", other_gpu):
        buffer = resident(gpu, device=device)
        for t in range(4):
            value = torch.tensor([t]).to(other_gpu)
            buffer.add(value, [t], np.zeros(1), [value[0] + 1], [False], [False])
        batch = next(buffer.prefetch(20))
        assert str(getattr(batch.obs, "device", "cpu")) == (device or "cpu")
        samples.append([torch.as_tensor(x).cpu().tolist() for x in (batch.obs, batch.next_obs - 1)])
    assert samples == [[samples[0][0]] * 2] * 3


def test_sizes_that_vary_do_not_pin_memory_again(gpu, machine):
    buffer = resident(gpu, 640, num_envs=64)
    for count in range(1, 65):
        zeros, no = on(gpu, np.zeros(count, int), np.zeros(count, bool))
        buffer.add(zeros, zeros, zeros.float(), zeros, no, no, envs=range(count))
        buffer.sample(count)
    assert machine.pins <= 3


def test_inputs_are_let_go_at_once_but_borrowed_memory_only_after_its_copy(
    gpu, machine, monkeypatch
):
    class Producer:
        def __dlpack_device__(self):
            return 2, 1

        __dlpack__ = None

    def from_dlpack(_):
        (tensor,) = on(gpu, [5])
        blocks.append(weakref.ref(tensor.block))
        return tensor

    monkeypatch.setattr("torch.utils.dlpack.from_dlpack", from_dlpack)
    buffer, blocks = resident(gpu), []
    gc.disable()
    try:
        buffer.add(from_dlpack(None), Producer(), [0], [0], [False], [False])
        assert [block() is None for block in blocks] == [True, False]
        assert buffer.sample(1).action.cpu().tolist() == [5]
        buffer.add([0], Producer(), [0], [0], [False], [False])
        assert blocks[1]() is None
    finally:
        gc.enable()


def test_sampling_is_uniform_over_lanes_of_unequal_length(gpu):
    buffer = resident(gpu, 90, num_envs=3)
    for t in range(30):
        buffer.add([t], [t], [0], [t], [False], [False], envs=[2 * (t % 3 == 0)])
    counts = np.bincount(buffer.sample(30 * 2000).action.cpu())
    assert 9 < ((counts - 2000) ** 2 / 2000).sum() < 61  # chi-square, 29 degrees, 0.05% each side


@pytest.mark.parametrize("lossy", [False, True])
@pytest.mark.parametrize("source", DTYPES)
def test_casts_on_a_device_follow_the_rules(source, lossy, gpu):
    values = edge_values(source)
    for target in DTYPES:
        results = [model_cast(value, target, lossy) for value in values]
        fits = np.array([result is not None for result in results])
        field = Field((), target, lossy=lossy, device=gpu.name)
        if fits.any():
            found = field.conform(*on(gpu, values[fits]), batch=fits.sum())
            expected = np.array([result for result in results if result is not None], target)
            assert_same(found.cpu().numpy(), expected)
        if not fits.all():
            with pytest.raises(DTypeError):
                field.conform(*on(gpu, values), batch=len(values))
        device = "cpu" if gpu.device.type == "sim" else gpu.name  # the simulator is slow
        for bad in values[~fits] if fits.any() else ():
            assert checked_cast(torch.from_numpy(np.array([bad])).to(device), field.dtype, lossy)[1]
