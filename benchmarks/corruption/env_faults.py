"""What a vector env returns, and how it ends."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np

from benchmarks.corruption.buffers import box
from benchmarks.corruption.envs import ENVS, NO_ENVS, count, scripted
from benchmarks.corruption.judging import Fault, Hung
from benchmarks.results import ROOT

_SECONDS_TO_EXIT = 30
_NEVER_CLOSED = """
import json, sys
from benchmarks.corruption.envs import ENVS, scripted

envs = ENVS[sys.argv[1]]([scripted()] * 3, workers=True, **json.loads(sys.argv[2]))
envs.reset()
envs.step()
print("stepped", flush=True)
raise KeyError
"""


def _reused_array(library, workers=False):
    array = np.zeros(1, "f4")

    def observe(steps):
        array[:] = steps
        return array

    options = {"autoreset_mode": "SameStep"} if library == "Gymnasium" else {}
    with ENVS[library]([scripted(observe, length=2)], workers, **options) as envs:
        envs.reset()
        envs.step()
        return envs.step()[1].item()


def _info(library):
    factories = [scripted(cost=np.int64(0)), scripted(cost=np.float64(0.75))]
    options = {"reads_cost": True} if library == "TorchRL" else {}
    with ENVS[library](factories, **options) as envs:
        envs.reset()
        return [float(cost) for cost in envs.step()[2]]


def _kept_stack(library):
    with ENVS[library]([scripted(lambda steps: count(steps + 1))], stack=2) as envs:
        envs.reset()
        kept = envs.step()[0]
        envs.reset()
        return kept.ravel()


def _stored_steps(library, **options):
    with ENVS[library]([scripted(length=3)], **options) as envs:
        obs, steps = envs.reset(), []
        for _ in range(6):
            new_obs, stored, _ = envs.step()
            steps.append(f"{obs.item():g}-{stored.item():g}")
            obs = new_obs
        return " ".join(steps)


def _never_closed(library, **options):
    command = [sys.executable, "-c", _NEVER_CLOSED, library, json.dumps(options)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=ROOT, process_group=0, **pipes) as script:
        try:
            is_ready = select.select([script.stdout], [], [], 300)[0]
            if not is_ready or script.stdout.readline() != b"stepped\n":
                raise RuntimeError("The script did not get as far as its error.")
            deadline = time.monotonic() + _SECONDS_TO_EXIT
            while time.monotonic() < deadline:
                if script.poll() is not None and not _is_running(script.pid):
                    return f"status {script.returncode}"
                time.sleep(0.1)
            raise Hung(f"still running after {_SECONDS_TO_EXIT} s")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGKILL)


def _is_running(group):
    """Whether any process of the group is more than a zombie."""
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, its_group = path.read_text().rpartition(")")[2].split()[:3]
            if int(its_group) == group and state != "Z":
                return True
    return False


def _kept_leaf(library):
    factory = scripted(lambda steps: {"a": count(steps)}, gymnasium.spaces.Dict(a=box()))
    with ENVS[library]([factory], workers=True) as envs:
        leaves = [envs.reset()["a"][0], *(envs.step()[0]["a"][0] for _ in range(6))]
        return [int(leaf.item()) for leaf in leaves]


def _half_floats(library):
    space = gymnasium.spaces.Dict(a=box((3,), "uint8"), b=box((2,), "float16"))
    factory = scripted(lambda _: {"a": np.ones(3, "u1"), "b": np.float16([0.5, 65504])}, space)
    with ENVS[library]([factory], workers=True) as envs:
        return envs.reset()["b"][0].tolist()


def _own_rows(library, number=5):
    factories = [scripted(lambda _, own=own: count(own)) for own in range(number)]
    with ENVS[library](factories, workers=True) as envs:
        envs.reset()
        rows = envs.step()[0].ravel().tolist()
    return [row for row in range(number) if rows[row] != row]


def faults():
    workers = {"workers": {"workers": True}}
    yield Fault(
        "An env that reuses its array",
        "It holds the step count, and ends at 2. The final observation, on a same-step reset:",
        2.0,
        _reused_array,
        NO_ENVS,
        options=dict.fromkeys(("SB3", "Gymnasium", "TorchRL"), workers),
    )
    given = "Env 0 reports a cost of 0, and env 1 of 0.75."
    yield Fault("An info cut to an integer", given, [0.0, 0.75], _info, NO_ENVS)
    given = "A stack of two frames is kept across a reset."
    yield Fault("A reset that rewrites the past", given, [1.0, 2.0], _kept_stack, NO_ENVS)
    yield Fault(
        "A step that only resets",
        "A loop stores every step of two episodes of 3, in the default mode.",
        "0-1 1-2 2-3 0-1 1-2 2-3",
        _stored_steps,
        NO_ENVS,
        documented={"Gymnasium": "The loop must skip the step after an ending."},
        options={"Gymnasium": {"same-step autoreset": {"autoreset_mode": "SameStep"}}},
    )
    given = "It steps 3 envs in forked workers, raises, and never calls `close`."
    daemon = {"TorchRL": {"`daemon=True`": {"daemon": True}}}
    yield Fault("A script that must exit", given, "status 1", _never_closed, NO_ENVS, {}, daemon)
    given = "One leaf of a dict observation is kept from each step of a worker that counts."
    yield Fault("Views of shared memory", given, list(range(7)), _kept_leaf, NO_ENVS)
    given = "It follows a field of 3 bytes, from a worker."
    yield Fault("float16", given, [0.5, 65504.0], _half_floats, NO_ENVS)
    given = "5 envs in workers, in obsbuf in 2, observe their own number. The rows that differ:"
    more = {"obsbuf": {"16 envs": {"number": 16}}}
    yield Fault("Each env's own row", given, [], _own_rows, NO_ENVS, options=more)
