"""`save` and `convert` meet a kill, or a full disk, at each call that changes the disk in turn."""

import builtins
import errno
import io
import itertools
import os
import signal
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest

from obsbuf import Demos, Field, Prioritized, ReplayBuffer, convert
from obsbuf._files import atomic, folders
from tests.support import in_fork

pytestmark = pytest.mark.slow

OUT = Path("out", "new-v0")
DONE, FAILED, UNHARMED, UNFLUSHED = 0, 2, 3, 4
SIZE_STEP = 4999
WRITES = ("write", "truncate")
FAULTS = ("kill", "full once", "full from then on", "file size limit")


class Disk:
    """Comes between this process and the disk, for good. Call number `at` meets the fault."""

    def __init__(self, fault, at):
        self.fault, self.at, self.calls = fault, at, []
        for name in ("mkdir", "link", "chmod", "rename", "replace", "fsync", "unlink", "rmdir"):
            setattr(os, name, self.watched(name, getattr(os, name)))
        folders._swap = self.watched("rename", folders._swap)
        methods = {name: self.watched(name, getattr(io.FileIO, name)) for name in WRITES}
        kind, real = type("File", (io.FileIO,), methods), io.open

        def open_file(file, mode="r", buffering=-1, *arguments, closefd=True, **options):
            if not set(mode) & set("wxa+"):
                return real(file, mode, buffering, *arguments, closefd=closefd, **options)
            create = kind if isinstance(file, int) else self.watched("create", kind)
            raw = create(file, mode.replace("b", ""), closefd)
            if "b" in mode:
                return io.BufferedWriter(raw) if buffering else raw
            return io.TextIOWrapper(io.BufferedWriter(raw))

        io.open = builtins.open = open_file

    def watched(self, name, function):
        def call(first, *arguments, **options):
            fd = first.fileno() if name in WRITES else first if name == "fsync" else None
            self.calls.append((name, fd and os.fstat(fd).st_ino))
            if (late := len(self.calls) - 1 - self.at) == 0 and self.fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            is_full = {"full once": late == 0, "full from then on": late >= 0}.get(self.fault)
            if is_full and name not in ("unlink", "rmdir"):
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(first, *arguments, **options)

        return call

    def is_flushed(self):
        """A kill leaves the page cache, so only the order of calls tells of a power cut."""
        last = {call: at for at, call in enumerate(self.calls)}
        rename = max(at for (name, _), at in last.items() if name in ("rename", "replace"))
        return last.get(("fsync", OUT.parent.stat().st_ino), 0) > rename and all(
            at < last.get(("fsync", file), 0) < rename
            for (name, file), at in last.items()
            if name in WRITES
        )


def writer_and_reader(job, rows):
    """`write(number)` makes a file of which `read()` gives that number, if every value is right."""
    values = np.random.default_rng(0).integers(0, 200, (rows + 1, 5000), np.uint8)
    ends = np.arange(rows) == rows - 1

    def save(number):
        options = {"action": Field((), "int64"), "sampler": Prioritized(), "device": None}
        buffer = ReplayBuffer(rows, obs=Field("5000", "uint8"), **options)
        obs = values + number
        buffer.extend(obs[:-1], np.full(rows, number), ends, obs[1:], ends, ends)
        buffer.save(OUT)

    def load():
        batch = ReplayBuffer.load(OUT).get(2 * np.arange(rows) + 1)
        assert (batch.next_obs == values[1:] + batch.action[:, None]).all()
        return set(batch.action.tolist())

    def read():
        with Demos.open(OUT) as demos:
            (episode,) = demos
        stored = values[:-1] if job == "lerobot" else values
        assert (episode.obs["pos"] == stored + episode.action[0]).all()
        return set(episode.action.ravel().tolist())

    if job == "save":
        return save, load
    for number in (1, 2):
        with h5py.File(f"{number}.h5", "w") as file:
            parts = {"obs/pos": values + number, "actions": np.full((rows, 1), number)}
            parts |= {"rewards": 1.0 * ends, "terminated": ends, "truncated": ends}
            file.update({f"traj_0/{name}": part for name, part in parts.items()})
            if job == "lerobot":
                file["traj_0/obs/rgb"] = values[:, :3072].reshape(-1, 32, 32, 3)
    options = {"fps": 30, "task": "lift"} if job == "lerobot" else {}
    return lambda number: convert(f"{number}.h5", OUT, to=job, force=True, **options), read


def attempt(write, fault, at):
    import resource

    disk, descriptors = Disk(fault, at), len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    if fault == "file size limit":  # the kernel's own refusal, which comes in the middle of a write
        resource.setrlimit(resource.RLIMIT_FSIZE, (at * SIZE_STEP, at * SIZE_STEP))
    try:
        write(2)
    except OSError as error:
        assert error.errno in (errno.ENOSPC, errno.EFBIG)  # noqa: PT017
        outcome = FAILED
    else:
        if not disk.is_flushed():
            return UNFLUSHED
        outcome = UNHARMED if len(disk.calls) > at and fault != "file size limit" else DONE
    assert len(os.listdir("/proc/self/fd")) <= descriptors  # noqa: PTH208
    return outcome


def interrupt_each_call(job, is_nameless, rows, faults=FAULTS):
    os.fsync = lambda _: None  # only its place among the calls matters here
    if not is_nameless:  # as on NFS
        del os.O_TMPFILE
        folders._swap = lambda *_: False
    (write, read), met = writer_and_reader(job, rows), Counter()
    OUT.parent.mkdir(exist_ok=True)
    write(1)
    for fault in faults:
        for at in itertools.count():
            status = in_fork(attempt, write, fault, at)
            assert status != UNFLUSHED, "an fsync is missing"
            assert status in (DONE, UNHARMED, -signal.SIGKILL if fault == "kill" else FAILED)
            if job == "minari" and not is_nameless and not (OUT / "data").exists():
                (OUT / "data.obsbuf-old").rename(OUT / "data")  # as the manual says
                met["between two renames"] += 1
            if job == "lerobot" and not is_nameless and not OUT.exists():
                OUT.with_suffix(".obsbuf-old").rename(OUT)
                met["between two renames"] += 1
            try:
                (found,) = read()
            except (ValueError, OSError) as error:
                raise AssertionError(f"{fault} at call {at} spoilt the file") from error
            assert found == 2 if status in (DONE, UNHARMED) else found in (1, 2)
            if found == 2 or (status < 0 and list(OUT.parent.iterdir()) != [OUT]):
                write(1)
            assert list(OUT.parent.iterdir()) == [OUT], f"{fault} at call {at} left a draft"
            assert job != "minari" or list(OUT.iterdir()) == [OUT / "data"]
            if status == DONE:
                break
            met[fault] += 1
    return met


SHORT = {
    ("save", "nameless"): ["full once", "file size limit"],
    ("save", "named"): ["kill"],
    ("obsbuf", "nameless"): ["kill"],
    ("obsbuf", "named"): ["full from then on"],
    ("robomimic", "nameless"): ["full once"],
    ("robomimic", "named"): ["file size limit"],
    ("minari", "nameless"): ["kill"],
    ("minari", "named"): ["full from then on"],
    ("lerobot", "nameless"): ["kill", "file size limit"],
    ("lerobot", "named"): ["full from then on"],
}


@pytest.mark.parametrize(("job", "drafts"), SHORT)
def test_the_old_file_or_the_new_is_left_and_no_draft_piles_up(campaign, job, drafts):
    faults = FAULTS if campaign.is_full else SHORT[job, drafts]
    rows = campaign.size(4, 30)
    met = campaign.run(interrupt_each_call, job, drafts == "nameless", rows, faults)
    assert min(met[fault] for fault in faults) > 5
    assert bool(met.pop("between two renames", 0)) == (
        job in ("minari", "lerobot") and drafts == "named"
    )
    name = "saves" if job == "save" else "conversions"
    campaign.counts.update({f"{name} that met: {fault}": count for fault, count in met.items()})


def interrupt_without(protection):
    def in_place(path):
        return Path(path).open("wb+", buffering=0)

    match protection:
        case "drafts":
            atomic.replacing = in_place
        case "clearing away":
            Path.glob = lambda *_: []
        case "fsync":
            atomic.sync_folder = lambda _: None
    with pytest.raises(AssertionError) as caught:
        interrupt_each_call(
            "save", False, 1, ["file size limit" if protection == "fsync" else "kill"]
        )
    return str(caught.value)


@pytest.mark.parametrize(
    ("protection", "message"),
    [
        ("drafts", "spoilt the file"),
        ("clearing away", "left a draft"),
        ("fsync", "fsync is missing"),
    ],
)
def test_without_each_protection_that_test_fails(campaign, protection, message):
    assert message in campaign.run(interrupt_without, protection)
