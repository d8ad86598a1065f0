"""Ctrl-C at each point of a call in turn. Afterwards everything still works, from any thread."""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest

from obsbuf import Field, ReplayBuffer, RolloutBuffer, VectorEnv
from tests import races
from tests.envs import Counter, WithSimulator
from tests.support import is_running, leak_counts, wait_until


def interrupt(action, point):
    """Python runs handlers as a function starts and as a built-in one returns: the points.

    Returns how many were passed, and the error, which a notebook would keep.
    """
    passed, pid = 0, os.getpid()  # a forked worker inherits the count

    def count(frame, event, _):
        nonlocal passed
        if event in ("call", "c_return") and (passed := passed + 1) == point and os.getpid() == pid:
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(count)
        action()
        sys.setprofile(None)
    except KeyboardInterrupt as error:
        return passed, error
    return passed, None


def passes_in_a_thread(check):
    results = []
    thread = threading.Thread(target=lambda: results.append(check()), daemon=True)
    thread.start()
    thread.join(20)
    return bool(results)


def replay(**options):
    buffer, serials = races.new_buffer(3, **options), itertools.count()
    buffer.add(*races.step([next(serials)]))
    batches = buffer.prefetch(4)

    def action():
        buffer.add(*races.step([next(serials)]))
        races.verify(next(batches))
        races.verify(next(buffer.prefetch(2)))
        races.verify(buffer.sample(2))

    def check():
        if options["shared"]:
            buffer.writer().close()
        action()

    while True:
        yield action, check


def private_replay():
    return replay(shared=False)


def shared_replay():
    return replay(shared=True)


def rollouts():
    count = Field((), "int64")
    rollout = RolloutBuffer(2, obs=count, action=count, gamma=0.5, gae_lambda=1, device=None)

    def action():
        rollout.clear()
        for t in range(2):
            rollout.add([t], [t], [1.0], [False], [False], value=[0.0], log_prob=[0.0])
        rollout.finish([4.0])
        assert next(rollout.sequence_minibatches(1)).returns.tolist() == [[2.5, 3]]

    while True:
        yield action, action


def saving():
    buffer = races.new_buffer(9, shared=False)
    races.write(type("Writer", (), {"envs": [0], "add": buffer.add}), 0, steps=9)
    buffer.save("saved.h5")

    def check():
        assert len(np.unique(races.verify(ReplayBuffer.load("saved.h5").sample(300)).action)) == 9
        buffer.save("saved.h5")
        assert [path.name for path in Path().glob(".obsbuf-*")] == []

    while True:
        yield lambda: buffer.save("saved.h5"), check


def stepping():
    with VectorEnv([Counter] * 4, num_workers=2, groups=2, context="fork") as envs:

        def action():
            envs.reset()
            for count in (1, 2, 0):
                assert (envs.step([0] * 4)[0]["deep"]["count"] == count).all()
            assert envs.get_attr("length") == (3,) * 4

        while True:
            yield action, action


def starting_and_closing():
    made = []

    def make():
        with Path("pids").open("a") as file:
            print(*(env := WithSimulator()).pids, file=file)
        return env

    def action():
        made.append(VectorEnv([make] * 2, num_workers=2, context="fork"))
        made[0].close()

    def check():
        while made:
            made.pop().close()
        wait_until(lambda: not multiprocessing.active_children(), "the workers to end", 5)
        pids = Path("pids").read_text().split()
        wait_until(lambda: not any(map(is_running, pids)), "the simulators to end", 5)

    while True:
        Path("pids").write_text("")
        yield action, check


def interrupt_each(name, most, seed):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.simplefilter("ignore")
    sys.unraisablehook = lambda _: None  # Python drops an interrupt that comes in a finalizer
    turns, raised = globals()[name](), 0
    for _ in range(2):  # the first call imports, and fills caches
        action, check = next(turns)
        points, _ = interrupt(action, 0)
        check()
    before = leak_counts()
    for point in random.Random(seed).sample(range(1, points), min(most, points - 1)):
        action, check = next(turns)
        _, error = interrupt(action, point)
        assert passes_in_a_thread(check), f"after an interrupt at point {point}"
        raised += error is not None
        with pytest.raises(KeyboardInterrupt):  # Ctrl-C still works
            signal.raise_signal(signal.SIGINT)
    del error
    assert leak_counts()[-1] == before[-1]
    return raised


@pytest.mark.parametrize(
    ("scenario", "short"),
    [
        (private_replay, 300),
        (shared_replay, 300),
        (rollouts, 300),
        (saving, 30),
        (stepping, 300),
        (starting_and_closing, 30),
    ],
)
def test_ctrl_c_at_any_point_leaves_everything_usable(campaign, scenario, short):
    most = campaign.size(short, 1000)
    raised = campaign.run(interrupt_each, scenario.__name__, most, campaign.seed)
    assert raised >= 20
    campaign.counts["interrupts at chosen points"] += raised


def test_ctrl_c_just_as_the_workers_have_started_leaves_none_running():
    def stop_there(frame, event, _):
        if event == "call" and frame.f_locals.get("name") == "_pool":  # as it is assigned
            raise KeyboardInterrupt

    before = set(multiprocessing.active_children())
    with pytest.raises(KeyboardInterrupt) as kept:  # noqa: PT012
        sys.setprofile(stop_there)
        VectorEnv([Counter] * 2, num_workers=2)
    sys.setprofile(None)
    assert set(multiprocessing.active_children()) <= before, kept
