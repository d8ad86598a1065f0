"""A rollout buffer that lives on a GPU, or delivers to one."""

import contextlib
import functools
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from obsbuf import DTypeError, Field, StructureError
from tests.gpu.test_storage import ISAAC_LAB, isaac_lab_step
from tests.test_rollout import (
    check_against_the_model,
    check_nan_in_dropped_rows,
    check_vector_rewards,
    filled,
    in_order,
    orders,
    small,
    step,
)


def to(gpu, value):
    return torch.as_tensor(value).to(gpu.name)


def step_on(gpu, *arguments, **changes):
    return {name: to(gpu, value) for name, value in step(*arguments, **changes).items()}


def resident(gpu, steps=4, **options):
    return small(steps, **{"storage": gpu.name, "device": gpu.name} | options)


@pytest.mark.every_schedule
@settings(max_examples=8)
@given(st.data(), st.booleans())
def test_storage_on_a_gpu_equals_the_model_to_the_bit(gpu, data, from_host):
    move = np.asarray if from_host else functools.partial(to, gpu)
    device = data.draw(st.sampled_from([gpu.name, gpu.name, "cpu", None]))
    check_against_the_model(data, move, storage=gpu.name, device=device)


@pytest.mark.every_schedule
@settings(max_examples=4)
@given(st.data())
def test_storage_on_the_host_takes_and_delivers_gpu_tensors(gpu, data):
    check_against_the_model(data, functools.partial(to, gpu), device=gpu.name)


@pytest.mark.parametrize("shape", [(3,), (2, 2)])
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_each_component_of_a_reward_has_its_own_advantage(gpu, mode, shape):
    check_vector_rewards(functools.partial(to, gpu), mode, shape, storage=gpu.name)


def test_a_seed_gives_the_same_order_on_any_storage(gpu):
    assert orders(filled(4, 3, storage=gpu.name)) == orders(filled(4, 3))


@pytest.mark.every_schedule
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_4096_envs_never_wait_for_the_gpu_and_may_overwrite_their_tensors(mode, gpu):
    rollout = resident(gpu, 2, obs=ISAAC_LAB, num_envs=4096, autoreset_mode=mode)
    rgba, depth, action, reward, dones = tensors = isaac_lab_step(gpu, 4096)
    originals, batches = [tensor.clone() for tensor in tensors], []
    obs = {"rgb": rgba, "depth": depth}
    gpu.stall()
    with gpu.without_syncs():
        for _ in range(2):
            for _ in range(2):
                for tensor, original in zip(tensors, originals, strict=True):
                    tensor.copy_(original)
                rollout.add(obs, action, reward, dones, dones, value=reward, log_prob=reward)
                for tensor in tensors:
                    tensor.fill_(1)
            rollout.finish(originals[3])
            batches += rollout.sequence_minibatches(3000)
            if mode == "SameStep":
                batches += rollout.minibatches(len(rollout) // 2)
            rollout.clear()
    rollout.close()
    for batch in batches:
        rgba, depth = (original.cpu()[batch.action.cpu()] for original in originals[:2])
        assert batch.obs["rgb"].device == batch.returns.device == gpu.device
        assert torch.equal(batch.obs["rgb"].cpu(), rgba[..., :3].movedim(-1, -3))
        assert torch.equal(batch.obs["depth"].cpu(), depth.half().movedim(-1, -3))
        assert not batch.returns.cpu().any()


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_advantages_on_a_gpu_stop_at_a_dropped_row(mode, gpu):
    check_nan_in_dropped_rows(mode, functools.partial(to, gpu), storage=gpu.name)


@pytest.mark.every_schedule
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize("on_host", [(), ("keep",), ("terminated", "truncated")])
def test_dropping_rows_and_reading_columns_never_wait_for_the_gpu(mode, on_host, gpu):
    rollout = resident(gpu, 1, num_envs=2, autoreset_mode=mode, gamma=0)
    changes = {"truncated": [True, False], "keep": [0, 1]}
    given = step_on(gpu, 1, 2, **changes) | {name: step(1, 2, **changes)[name] for name in on_host}
    gpu.stall()
    with gpu.without_syncs():
        rollout.add(**given)
        rollout.finish(given["value"])
        batch = rollout.get(read=["returns", "mask"])
        rollout.clear()
    rollout.close()
    assert batch.mask.cpu().tolist() == [[False, True]]
    assert batch.returns.cpu().tolist() == [[2, 3]]


def test_next_step_minibatches_wait_once_for_each_rollout(gpu, machine):
    rollout = filled(storage=gpu.name, device=gpu.name, autoreset_mode="NextStep")
    machine.syncs.clear()
    for _ in range(3):
        assert len(list(rollout.minibatches(2))) == len(rollout) // 2
    assert len(machine.syncs) == 1
    assert machine.touched == {gpu.index}


FAULTS = {
    "obs": (DTypeError, {"obs": [0, 256]}, [0.0, 0.0]),
    "final_value": (StructureError, {"truncated": [False, True]}, [0.0, 0.0]),
    "keep": (DTypeError, {"keep": [1, 2]}, [0.0, 0.0]),
    "last_value": (DTypeError, {}, [0.0, 1e300]),
}


@pytest.mark.every_schedule
@pytest.mark.parametrize("path", FAULTS)
def test_a_late_fault_is_reported_and_its_rollout_gives_no_number(path, gpu):
    kind, changes, last_value = FAULTS[path]
    rollout = resident(gpu, 2, obs=Field((), "uint8"), num_envs=2, gamma=0)
    steps = [step_on(gpu, 0, 2, **changes), step_on(gpu, 1, 2)]
    last_value, errors, batches = to(gpu, np.array(last_value)), [], []

    def attempt(call, *arguments, **options):
        try:
            call(*arguments, **options)
        except ValueError as error:
            errors.append(error)

    gpu.stall()
    for each in steps:
        attempt(rollout.add, **each)
    attempt(rollout.finish, last_value)
    for _ in range(4):
        attempt(batches.extend, rollout.minibatches(4))
        gpu.backend.synchronize(gpu.index)
    assert [(type(error), error.path) for error in errors[:1]] == [(kind, path)]
    assert {str(error)[:26] for error in errors[1:]} == {"A faulty value spoilt this"}
    for batch in batches:
        assert batch.advantage.cpu().isnan().all()
        assert batch.returns.cpu().isnan().all()

    rollout.clear()
    rollout.add(**steps[1])
    rollout.finish([0, 0])
    assert in_order(rollout, "returns") == [2, 3]


def test_a_batch_made_before_the_host_knows_holds_nan_and_close_reports(gpu, machine):
    rollout = resident(gpu)
    given = step_on(gpu, 0, truncated=[True])
    rollout.add(**given)
    rollout.finish(given["value"])
    batch = next(rollout.minibatches(1))
    with pytest.raises(StructureError, match="final_value=value"):
        rollout.close()
    assert batch.advantage.cpu().isnan().all()


def test_flags_on_the_host_are_checked_at_once(gpu):
    with resident(gpu) as rollout:
        with pytest.raises(StructureError, match="env 0 was truncated"):
            rollout.add(**step_on(gpu, 0) | {"terminated": [False], "truncated": [True]})
        assert len(rollout) == 0


@pytest.mark.every_schedule
def test_one_stream_may_collect_while_another_reads(gpu):
    rollout = resident(gpu, 2, gamma=0)

    def collect(start):
        with gpu.other_stream():
            steps = [step_on(gpu, t) for t in (start, start + 1)]
            gpu.stall()
            rollout.clear()
            for each in steps:
                rollout.add(**each)
            rollout.finish(each["value"])

    batches = []
    for start in (0, 2, 4):
        (thread := threading.Thread(target=collect, args=(start,))).start()
        thread.join()
        gpu.stall()
        batches += rollout.minibatches(2)
    assert [sorted(batch.returns.cpu().tolist()) for batch in batches] == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("made", [torch.inference_mode, contextlib.nullcontext])
def test_steps_collected_in_inference_mode_can_be_learned_from(made, gpu):
    with made():
        rollout = resident(gpu, 1)
    for _ in range(2):
        with torch.inference_mode():
            rollout.add(**step_on(gpu, 3, terminated=[True]))
        rollout.finish([0])
        batch = next(rollout.minibatches(1))
        rollout.clear()
        assert not batch.returns.is_inference()
        assert batch.returns.cpu().tolist() == [3]


def test_a_rollout_too_large_for_the_gpu_lists_its_fields(gpu):
    with pytest.raises(MemoryError, match=r"obs: 1\.1 TB"):
        resident(gpu, 1 << 20, obs=Field((1 << 20,), "uint8"))
