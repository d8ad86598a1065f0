"""What `shape_checked` adds to a call, beside what `jaxtyped(typechecker=beartype)` adds."""

import itertools
import os
from typing import TypedDict
from unittest import mock

import numpy as np
import torch
from beartype import beartype
from jaxtyping import Float32, UInt8, jaxtyped

from benchmarks.results import Figure, Row, faster
from benchmarks.timing import race
from obsbuf import shape_checked

_CALLS = 100  # in each timed job, so that the loop around it does not count


def _overheads(step, calls):
    with mock.patch.dict(os.environ, OBSBUF_CHECK="0"):
        assert shape_checked(step) is step
    contenders = {
        "obsbuf": shape_checked(step),
        "jaxtyped": jaxtyped(typechecker=beartype)(step),
        "bare": step,
    }

    def job(function, arguments):
        def run():
            for action in itertools.islice(arguments, _CALLS):
                function(action)

        return run

    jobs = {name: job(f, itertools.cycle(calls)) for name, f in contenders.items()}
    figures = race(jobs, per=_CALLS)
    bare = figures.pop("bare").median
    return {name: Figure(f.median - bare, f.spread) for name, f in figures.items()}


def _fixed(array, convert):
    class Obs(TypedDict):
        rgb: UInt8[array, "C=6 H=128 W=128"]
        depth: Float32[array, "C=2 H=128 W=128"]
        state: Float32[array, "38"]

    obs = {
        "rgb": convert(np.zeros((6, 128, 128), np.uint8)),
        "depth": convert(np.zeros((2, 128, 128), np.float32)),
        "state": convert(np.zeros(38, np.float32)),
    }

    def step(action: Float32[array, "7"]) -> tuple[Obs, float, bool, bool, dict]:
        return obs, 0.0, False, False, {}

    return _overheads(step, [convert(np.zeros(7, np.float32))])


def _batched(sizes):
    def step(action: Float32[np.ndarray, "N 7"]) -> dict[str, Float32[np.ndarray, "N _"]]:
        return {"qpos": action, "qvel": action, "goal": action}

    actions = np.zeros((sizes, 7), np.float32)
    return _overheads(step, [actions[: size + 1] for size in range(sizes)])


def checked():
    label, goals = "`shape_checked` overhead", [faster(10)]
    yield Row(f"{label}, NumPy", _fixed(np.ndarray, np.asarray), goals, headline="A checked call")
    yield Row(f"{label}, tensors", _fixed(torch.Tensor, torch.from_numpy), goals)
    yield Row(f"{label}, 100 batch sizes in turn", _batched(100), goals)
    yield Row(f"{label}, a new shape each call", _batched(100_000))
