"""A `Recorder` meets a kill, or a full disk, at each call that changes the disk in turn."""

import errno
import itertools
import os
import resource
import shutil
import signal
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from obsbuf import Demos, Field, Recorder
from obsbuf._datasets import spool
from tests.stress.test_files import DONE, FAULTS, OUT, SIZE_STEP, UNFLUSHED, UNHARMED, Disk
from tests.support import in_fork

pytestmark = pytest.mark.slow

FOLDER, LENGTH, NAMELESS = OUT.parent, 5, getattr(os, "O_TMPFILE", 0)
VALUES = np.random.default_rng(0).integers(0, 256, (99, 2, 2000), np.uint8)  # by step and env


def recorder():
    return Recorder(FOLDER, obs=Field("2000", "uint8"), action=Field((), "int64"), num_envs=2)


def add(stream, step):
    """Both envs end together, so a call has two episodes to write."""
    ends = [step % LENGTH == LENGTH - 1] * 2
    stream.add(VALUES[step], [step] * 2, [0, 0], VALUES[step + 1], ends, [False] * 2)


def record(fault, at, steps, progress):
    """After an error it makes room, and calls again."""
    disk, outcome, limits = Disk(fault, at), DONE, resource.getrlimit(resource.RLIMIT_FSIZE)
    # The file that `tempfile` makes, opened so that the disk sees its writes.
    make = disk.watched("create", lambda dir: os.open(dir, NAMELESS | os.O_RDWR))
    tempfile.TemporaryFile = lambda dir, buffering: open(make(dir), "rb+", buffering)  # noqa: PTH123, SIM115
    if fault == "file size limit":
        resource.setrlimit(resource.RLIMIT_FSIZE, (at * SIZE_STEP // 3, limits[1]))

    def persistently(call, *arguments):
        nonlocal outcome
        try:
            return call(*arguments)
        except OSError as error:
            assert error.errno in (errno.ENOSPC, errno.EFBIG)  # noqa: PT017
            disk.fault, outcome = None, UNHARMED
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return call(*arguments)

    with persistently(recorder) as stream:
        for step in range(steps):
            persistently(add, stream, step)
            os.write(progress, b".")
            synced = [at for at, call in enumerate(disk.calls) if call[0] == "fsync"]
            named = [at for at, call in enumerate(disk.calls) if call[0] == "replace"]
            if disk.calls[synced[-1]][1] != FOLDER.stat().st_ino or not (
                synced[-2] < named[-1] < synced[-1]
            ):
                return UNFLUSHED
    return UNHARMED if len(disk.calls) > at and fault != "file size limit" else outcome


def recorded_steps():
    if not list(FOLDER.glob("*.h5")):
        return 0
    with Demos.open(FOLDER) as demos:
        for number, episode in enumerate(demos):
            start = number // 2 * LENGTH
            assert episode.action.tolist() == list(range(start, start + LENGTH))
            assert (episode.obs == VALUES[start : start + LENGTH + 1, number % 2]).all()
        assert len(demos) % 2 == 0
        return demos.steps // 2


def interrupt_each_call(is_nameless, episodes, faults):
    os.fsync, spool._MOST_ROWS, met = lambda _: None, 2, Counter()
    if not is_nameless:  # as on NFS
        del os.O_TMPFILE
        tempfile._O_TMPFILE_WORKS = False
    recorder().close()  # so that the forks import nothing
    for fault in faults:
        for at in itertools.count():
            shutil.rmtree(FOLDER, ignore_errors=True)
            returned, progress = os.pipe()
            status = in_fork(record, fault, at, episodes * LENGTH, progress)
            os.close(progress)
            with os.fdopen(returned, "rb") as pipe:
                added = len(pipe.read())
            assert status in (DONE, UNHARMED, *[-signal.SIGKILL] * (fault == "kill")), (fault, at)
            found = recorded_steps()
            assert added // LENGTH * LENGTH <= found <= added + 1, f"{fault} at call {at}"
            with recorder() as stream:
                for step in range(found, found + LENGTH):
                    add(stream, step)
            assert recorded_steps() == found + LENGTH
            assert not list(Path(FOLDER).glob(".*")), f"{fault} at call {at} left a draft"
            if status == DONE:
                break
            met[fault] += 1
    return met


SHORT = {"nameless": ["full from then on", "file size limit"], "named": ["kill"]}


@pytest.mark.parametrize("drafts", SHORT)
def test_only_running_episodes_are_lost_and_a_full_disk_loses_nothing(campaign, drafts):
    faults = FAULTS if campaign.is_full else SHORT[drafts]
    met = campaign.run(interrupt_each_call, drafts == "nameless", campaign.size(1, 3), faults)
    assert min(met[fault] for fault in faults) > 5
    campaign.counts.update({f"recordings that met: {fault}": n for fault, n in met.items()})
