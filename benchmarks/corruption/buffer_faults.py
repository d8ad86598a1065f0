"""What a buffer returns at episode ends, at its write head, and after priority updates."""

import functools
import importlib
import sys
import threading
import time
from multiprocessing import get_context

import numpy as np

import obsbuf
from benchmarks.corruption.buffers import BUFFERS, GAMMA, NO_BUFFER, box
from benchmarks.corruption.contract_faults import PAIR, pair
from benchmarks.corruption.envs import count, scripted
from benchmarks.corruption.judging import Damaged, Fault

_EPISODE_END = {"cpprb": "The caller must call `on_episode_end`."}
_NO_TIMEOUTS = {"handle_timeout_termination": False}


def _torn_rows(library, thread=False):
    width = 1 << 16  # so wide that copies let go of the GIL
    buffer = BUFFERS[library](box((width,)), threads=True)
    values = [np.full((1, width), t, "f4") for t in range(7)]
    buffer.add(values[0])
    deadline = time.monotonic() + 1.5

    def write():
        while time.monotonic() < deadline:
            for value in values:
                buffer.add(value)

    is_process = library == "cpprb" and not thread
    writer = (get_context("fork").Process if is_process else threading.Thread)(target=write)
    writer.start()
    seen, is_torn = set(), False
    while writer.is_alive():
        batch = buffer.sample(4)
        rows = np.concatenate([batch["obs"], batch["next_obs"]], 1)
        is_torn |= bool((rows != rows[:, :1]).any())
        seen.update(rows[:, 0])
    if len(seen) < 2:
        raise RuntimeError("No write was seen.")
    return "torn rows" if is_torn else "whole rows"


def _after_truncation(library, **options):
    buffer = BUFFERS[library](shares=True, **options)
    buffer.step(4, 5, truncated=True)
    buffer.step(0, 1)
    return dict(buffer.rows("obs", "next_obs"))[4]


def _assumed_sharing(library, shares=True, truncated=False):
    buffer = BUFFERS[library](shares=shares, **(_NO_TIMEOUTS if library == "SB3" else {}))
    buffer.step(0, 1, truncated=truncated)
    buffer.step(50, 51)
    return dict(buffer.rows("obs", "next_obs"))[0]


def _unflagged_reset(library, truncated=False):
    buffer = BUFFERS[library](capacity=8, n_step=2)
    buffer.step(0, 1, 1, truncated=truncated)
    for obs in (50, 51, 52):  # some hold a step back until its window is whole
        buffer.step(obs, obs + 1, 100)
    return buffer.rows("obs", "reward", "next_obs")[0][1:]


def _over_the_head(library):
    buffer = BUFFERS[library](n_step=3)
    for t in range(6):
        buffer.step(t, t + 1, 1)
    keys = ["obs", "reward", "next_obs"] + ["discount"] * ("discount" in buffer.sample(1))

    def right(t):
        steps = min(3, 6 - int(t))
        return [t, sum(GAMMA**k for k in range(steps)), t + steps, GAMMA**steps][: len(keys)]

    return [row for row in buffer.rows(*keys) if row != right(row[0])]


def _half_an_add(library):
    buffer = BUFFERS[library](PAIR, 1)
    buffer.add(pair(a=1, b=1))
    try:
        buffer.add(pair(a=2) | {"b": np.full((1, 5), 2, "f4")})
    except Exception:
        if (row := buffer.rows("a", "b")[0]) != [1, 1]:
            raise Damaged(row) from None
        raise
    return buffer.rows("a", "b")[0]


def _row_in_hand(library, indexed=False):
    buffer = BUFFERS[library](capacity=1)
    buffer.step(1, 2)
    row = (buffer.buffer[0] if indexed else buffer.sample(1))["obs"]
    for t in range(2, 12):
        buffer.step(t, t + 1)
        buffer.sample(1)
    return row.item()


def _overwritten_source(library):
    buffer, source = BUFFERS[library](capacity=1), np.ones((1, 1), "f4")
    buffer.add(source)
    source[:] = 2
    return buffer.rows("obs", "next_obs")[0]


def _prioritized(library, steps, **options):
    """The buffer, and the index of each step."""
    buffer = BUFFERS[library](prioritized=True, **options)
    for t in range(1, steps + 1):
        buffer.step(t, t + 1)
    batch = buffer.sample(50 * steps)
    return buffer, batch["index"][np.unique(batch["obs"], return_index=True)[1]]


def _past_the_end(library):
    buffer, index = _prioritized(library, 100, capacity=500)
    strays = 0
    for _ in range(3):
        buffer.update(index, np.random.rand(100).astype("f4"))
        batch = buffer.sample(1_000_000)
        is_sound = np.isin(batch["index"], index) & np.isfinite(batch["weight"])
        strays += int((~is_sound | (batch["weight"] <= 0)).sum())
    return strays


def _bad_priority(library, priority):
    buffer, index = _prioritized(library, 4)
    buffer.update(index, np.float32([1, priority, 1, 1]))
    batch = buffer.sample(256)
    drawn = sorted({int(t) for t in batch["obs"].ravel()} - {2})
    return drawn, "finite" if np.isfinite(batch["weight"]).all() else "NaN"


def _late_priority(library, samples_between=False, **options):
    buffer, index = _prioritized(library, 4, **options)
    for t in range(5, 9):
        buffer.step(t, t + 1)
    if samples_between:
        buffer.sample(1)
    buffer.update(index[:1], np.float32([1000]))
    return round(4 * float(np.mean(buffer.sample(4000)["obs"] == 5))) / 4


def _timeout(library):
    import torch

    if library == "SB3":  # its algorithms do the bootstrapping, not its buffer
        from stable_baselines3 import A2C

        env = scripted(lambda steps: count(10 if steps else 2), length=1)()
        model = A2C("MlpPolicy", env, n_steps=2, gamma=GAMMA, policy_kwargs={"net_arch": []})
        torch.nn.init.ones_(model.policy.value_net.weight)  # the value is the observation
        return model.learn(2).rollout_buffer.returns[0].item()
    if library == "TorchRL":
        from tensordict import TensorDict
        from torchrl.objectives.value import GAE

        after = {"reward": 1.0, "state_value": 10.0, "done": True, "terminated": False}
        after = {key: torch.full((2, 1), value) for key, value in after.items()}
        steps = TensorDict({"state_value": torch.full((2, 1), 2.0), "next": after}, [2])
        return GAE(gamma=GAMMA, lmbda=0.95, value_network=None)(steps)["value_target"][0].item()
    rollout = obsbuf.RolloutBuffer(2, obs=box(), action=box(), gamma=GAMMA)
    for t in range(2):
        step = [[t]], [[0]], [1.0], [False], [True]
        rollout.add(*step, value=[2.0], log_prob=[0.0], final_value=[10.0])
    rollout.finish([2.0])
    batch = next(rollout.minibatches(2))
    return batch.returns[batch.obs.argmin()].item()


def _without_priorities():
    absent = NO_BUFFER | {"SB3": "no priorities"}
    if "torchrl" in sys.modules:
        try:
            importlib.import_module("torchrl._torchrl")
        except ImportError:
            absent["TorchRL"] = "its compiled trees do not load with this torch"
    return absent


def _takes_priorities(library):
    return _bad_priority(library, 1) == ([1, 3, 4], "finite")


def faults():
    no_priorities = {"absent": _without_priorities(), "control": _takes_priorities}
    flagged = {"the flag": {"truncated": True}}
    yield Fault(
        "Reading during a write",
        "One thread adds while another samples. In cpprb a process adds, to `MPReplayBuffer`.",
        "whole rows",
        _torn_rows,
        NO_BUFFER,
        notes={"SB3": "Its algorithms use one thread."},
        options={"cpprb": {"a thread, for which it is not meant": {"thread": True}}},
    )
    yield Fault(
        "The last observation",
        "With observations stored once, 4→5 is truncated and 0→1 follows. `next_obs` of 4:",
        5.0,
        _after_truncation,
        NO_BUFFER,
        options={"SB3": {"`handle_timeout_termination=False`": _NO_TIMEOUTS}},
    )
    apart = {"observations stored twice, the default": {"shares": False}}
    yield Fault(
        "Sharing that is assumed",
        "With observations stored once, 0→1 and 50→51 with no flag. `next_obs` of 0:",
        1.0,
        _assumed_sharing,
        NO_BUFFER,
        documented=_EPISODE_END,
        options={"SB3": apart, "cpprb": {"that call": {"truncated": True}} | apart},
    )
    yield Fault(
        "A reset without a flag",
        "0→1 with reward 1, then 50→51 with 100; two-step returns. Reward and `next_obs` of 0:",
        [1.0, 1.0],
        _unflagged_reset,
        NO_BUFFER,
        options=dict.fromkeys(("SB3", "cpprb", "TorchRL"), flagged),
        documented=_EPISODE_END,
    )
    given = "6 steps into 4 slots, with three-step returns. The sampled rows that are wrong:"
    yield Fault("Returns over the write head", given, [], _over_the_head, NO_BUFFER)
    given = "a = 2 and a misshapen b, written over {a: 1, b: 1}."
    yield Fault("Half an add", given, None, _half_an_add, NO_BUFFER)
    yield Fault(
        "A row in the hand",
        "A sampled row holds 1, and its slot is used again.",
        1.0,
        _row_in_hand,
        NO_BUFFER,
        options={"TorchRL": {"`buffer[0]`, which is a view": {"indexed": True}}},
    )
    given = "An array of 1 is added, and then overwritten."
    yield Fault("The simulator's own memory", given, [1.0, 1.0], _overwritten_source, NO_BUFFER)
    given = "3 million draws by priority from 100 of 500 slots. Empty slots and unsound weights:"
    yield Fault("A draw past the end", given, 0, _past_the_end, **no_priorities)
    for name, priority in {"NaN": np.nan, "-0.5": -0.5}.items():
        yield Fault(
            f"A priority of {name}",
            "It goes to row 2 of 4. The other rows that are still drawn, and their weights:",
            ([1, 3, 4], "finite"),
            functools.partial(_bad_priority, priority=priority),
            **no_priorities,
        )
    checks = {"check_for_update": True}
    yield Fault(
        "A late priority",
        "1000 for a row of 4 that has been replaced. The new row's share, to the nearest quarter:",
        0.25,
        _late_priority,
        **no_priorities,
        notes={"TorchRL": "`track_generations` lets the caller tell such rows."},
        options={
            "cpprb": {
                "`check_for_update`": checks,
                "that and a `sample` between": checks | {"samples_between": True},
            },
            "obsbuf": {"a `sample` between": {"samples_between": True}},
        },
    )
    given = "Reward 1, value 2, truncated in a state of value 10. The return:"
    yield Fault("The value at a timeout", given, 6.0, _timeout, NO_BUFFER | {"cpprb": "no GAE"})
