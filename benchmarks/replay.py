"""The replay buffer beside its peers."""

import dataclasses
import functools
import hashlib
import time

import torch

import obsbuf
from benchmarks.contenders import (
    ATARI_PEERS,
    PEERS,
    RGBD_PEERS,
    memory_per_step,
    race_call,
    with_cpprb,
    with_obsbuf,
)
from benchmarks.results import NEAR_MEMCPY, Figure, Row, aim, faster, under, within
from benchmarks.timing import memcpy, overlap, race
from benchmarks.workloads import ATARI, RGBD, STATE
from obsbuf._contract.field import replaced

_FRAME_BYTES = ATARI.obs_bytes // 4
_IN_WORDS = {"state": "state vectors", "rgbd": "RGB-D images", "atari": "Atari frames"}
_MANY_STATES = dataclasses.replace(STATE, envs=64)


def _filled(workload, peers):
    return {name: make(workload) for name, make in ({"obsbuf": with_obsbuf} | peers).items()}


def _add_and_sample(workload, peers, add_goals, sample_goals, stored_bytes=None):
    def row(call, limits, goals):
        label = f"`{call}`, `{workload.name}`"
        headline = f"`sample`, {_IN_WORDS[workload.name]}" * (call == "sample")
        return Row(label, race_call(call, buffers, limits), goals, headline=headline)

    buffers = _filled(workload, peers)
    limits = memcpy(workload.envs * stored_bytes, "target") if stored_bytes else {}
    yield row("add", limits, add_goals)
    limits = memcpy(2 * workload.batch * workload.obs_bytes, "source") if stored_bytes else {}
    yield row("sample", limits, sample_goals)


def state():
    add, sample = [faster(2, "SB3"), aim(under(2e-6))], [faster(5), aim(faster(10))]
    return _add_and_sample(STATE, PEERS, add, sample)


def rgbd():
    add, sample = [faster(1.5, "SB3"), NEAR_MEMCPY], [within(1.2, "memcpy")]
    return _add_and_sample(RGBD, RGBD_PEERS, add, sample, RGBD.obs_bytes)


def default_malloc():
    """The one timing with glibc's own thresholds, under which a peer may get fresh pages."""
    figures = race_call("sample", _filled(RGBD.holding(2_400), PEERS))
    yield Row("`sample`, `rgbd`, with malloc's default thresholds", figures)


def atari():
    add, sample = [faster(2), NEAR_MEMCPY], [within(1.2, "memcpy")]
    return _add_and_sample(ATARI, ATARI_PEERS, add, sample, _FRAME_BYTES)


def prioritized():
    """Both sides end with tensors, and are given the new priorities as one."""
    ours = with_obsbuf(STATE, sampler=obsbuf.Prioritized(alpha=0.6, beta=0.4))
    theirs = with_cpprb(STATE, prioritized=True)
    errors = torch.rand(STATE.batch) * 2
    jobs = {
        "obsbuf": lambda: ours.buffer.update_priorities(ours.sample().index, errors),
        "cpprb": lambda: theirs.buffer.update_priorities(
            theirs.sample()["indexes"].numpy(), errors.numpy()
        ),
    }
    label = "prioritized `sample` and update, `state`"
    yield Row(label, race(jobs), [faster(5)], headline="Prioritized `sample` and update")


def finite():
    """Every float of `obs` is checked."""
    plain = "without `finite=True`"
    for workload in (STATE, _MANY_STATES, RGBD.holding(2_400)):
        fields = {path: _finite(field) for path, field in workload.schema.fields.items()}
        checked = dataclasses.replace(workload, schema=obsbuf.Schema(fields.get("", fields)))
        buffers = {"obsbuf": with_obsbuf(checked), plain: with_obsbuf(workload)}
        label = f"`add` with `finite=True`, `{workload.name}`, {workload.envs} envs"
        yield Row(label, race_call("add", buffers), [within(1.1, plain)], references=[plain])


def _finite(field):
    return replaced(field, finite=field.dtype.kind == "f")


def capacity():
    usual = "at the usual capacity"
    for workload in (STATE, ATARI):
        larger = dataclasses.replace(workload, capacity=10 * workload.capacity)
        buffers = {"obsbuf": with_obsbuf(larger), usual: with_obsbuf(workload)}
        for call in ("add", "sample"):
            label = f"`{call}`, `{workload.name}`, {larger.capacity:,} steps"
            yield Row(label, race_call(call, buffers), references=[usual])


def prefetch():
    buffer = with_obsbuf(RGBD)
    data = bytes(1 << 16)
    costs = race({"sample": buffer.sample, "hash": lambda: hashlib.sha256(data)})
    seconds = costs["sample"].median
    learners = {
        "waits, as on a GPU": functools.partial(time.sleep, seconds),
        "computes on one core": functools.partial(
            hashlib.sha256, data * round(seconds / costs["hash"].median)
        ),
    }
    for name, step in learners.items():
        label = f"`prefetch`, `rgbd`, a learner that {name}"
        yield overlap(label, buffer, lambda _, step=step: step(), 0.8)


def memory():
    for workload, peers, unit, size in [
        (RGBD, RGBD_PEERS, "one observation", RGBD.obs_bytes),
        (ATARI, ATARI_PEERS, "one frame", _FRAME_BYTES),
    ]:
        makers = {"obsbuf": with_obsbuf} | peers
        figures = {name: memory_per_step(make, workload) for name, make in makers.items()}
        label, goals = f"memory per step, `{workload.name}`", [within(1.05, unit)]
        headline = "Memory per Atari step, uncompressed" * (workload is ATARI)
        yield Row(label, figures | {unit: Figure(size)}, goals, "B", [unit], headline=headline)
