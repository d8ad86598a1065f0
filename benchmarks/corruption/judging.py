"""Runs one library on one input, and gives the verdict."""

import json
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.report import VERDICTS

_SECONDS_AT_MOST = 400  # above the waits of any trial, which on a busy machine add up


@dataclass
class Fault:
    name: str
    given: str
    right: object  # None where only a refusal is right
    trial: Callable  # takes a library's name and its options, and returns what came back
    absent: dict[str, str]  # the libraries to which it does not apply, and why
    notes: dict[str, str] = field(default_factory=dict)  # shown unless it is right or refused
    options: dict[str, dict[str, dict]] = field(default_factory=dict)  # further trials, by label
    documented: dict[str, str] = field(default_factory=dict)  # a rule in its docs that this breaks
    control: Callable | None = None  # the same calls on good input, which must give True


class Damaged(Exception):
    """The library raised, but had changed its data to this."""


class Hung(Exception):
    """The library did not end."""


def shown(value):
    return json.dumps(value, default=lambda x: x.tolist()).replace('"', "")


def outcome(fault, library):
    """The verdict, its detail, and notes."""
    if library in fault.absent:
        return "none", fault.absent[library], ""
    if fault.control and (found := _judged(True, fault.control, library))[0] != "right":
        raise RuntimeError(f"{fault.name}: {library} fails on good input: {found}")
    verdict, detail = _judged(fault.right, fault.trial, library)
    notes = [] if verdict in ("right", "refused") else [fault.notes.get(library)]
    if verdict == "wrong" and library in fault.documented:
        verdict, notes = "documented", [fault.documented[library], *notes]
    for label, options in fault.options.get(library, {}).items():
        other, _ = _judged(fault.right, fault.trial, library, **options)
        notes.append(f"With {label}: {VERDICTS[other].strip('*')}.")
    return verdict, detail, " ".join(filter(None, notes))


def _judged(right, trial, library, **options):
    """In a child, whose standard error also collects the warnings of its workers."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryFile("w+") as errors, receiver:

        def work():
            os.dup2(errors.fileno(), 2)
            sys.stderr = os.fdopen(2, "w", 1)
            sender.send(_observed(lambda: trial(library, **options)))

        child = context.Process(target=work)
        child.start()
        sender.close()
        try:
            if not receiver.poll(_SECONDS_AT_MOST):
                raise TimeoutError(f"{library} gave no answer")
            kind, value = receiver.recv()
        finally:
            child.join(5)
            child.kill()
        errors.seek(0)
        warning = re.search(r"(\w*Warning): ", errors.read())
    if kind == "broken":
        raise RuntimeError(f"The trial of {library} is at fault:\n{value}")
    if kind != "returned":
        return kind, f"`{value}`"
    if right is not None and value == shown(right):
        return "right", ""
    return ("warned", f"`{value}`, `{warning[1]}`") if warning else ("wrong", f"`{value}`")


def _observed(trial):
    import torch

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    torch.manual_seed(0)
    np.random.seed(0)
    warnings.simplefilter("always")
    for unrelated in (DeprecationWarning, FutureWarning, ResourceWarning):
        warnings.simplefilter("ignore", unrelated)
    try:
        return "returned", shown(trial())
    except Damaged as error:
        return "damaged", shown(error.args[0])
    except Hung as error:
        return "hung", str(error)
    except Exception as error:
        place = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if place.parent == Path(__file__).parent:  # a mistake here is not a library's refusal
            return "broken", traceback.format_exc()
        return "refused", type(error).__name__
