"""A sound file reads anywhere, and reading survives interrupts, forks and the end of a program."""

import ctypes
import errno
import shutil
import signal
import subprocess
import sys
import threading
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest

from obsbuf import DemoError, Demos, Field, ReplayBuffer, convert
from obsbuf._datasets import sampling
from tests.demos.files import demo, frames, robomimic, trajectory, write
from tests.support import assert_same, in_fork, linux_only, run_script

COUNT = Field((), "int64")
LARGE = (64, 64, 3)  # enough for threads
LINKS_INHERIT = h5py.version.hdf5_version_tuple >= (1, 14, 4)  # their file's driver and locking
READ_ALL = """
    import sys
    from obsbuf import Demos, ReplayBuffer, convert
    convert("plain.h5", "out.h5", force=True)
    for name in ("plain.h5", "out.h5", *sys.argv[1:]):
        assert Demos.open(name)[0].obs["pos"].tolist() == [[0, 0], [1, 2], [2, 4]]
    ReplayBuffer.load("saved.h5").save("again.h5")
    assert Demos.open("again.h5")[0].action.tolist() == [7]
    try:
        Demos.open("unfinished.h5")
    except ValueError as error:
        print(error)
"""


@pytest.fixture
def folder(tmp_path):
    robomimic(tmp_path / "plain.h5", demo(0, 3))
    robomimic(tmp_path / "linked.h5", h5py.ExternalLink("plain.h5", "data/demo_0"))
    buffer = ReplayBuffer(2, obs=COUNT, action=COUNT, device=None)
    buffer.add([0], [7], [0.0], [1], [True], [False])
    buffer.save(tmp_path / "saved.h5")
    shutil.copy(tmp_path / "saved.h5", tmp_path / "open.h5")
    with h5py.File(tmp_path / "open.h5", "a"):
        shutil.copy(tmp_path / "open.h5", tmp_path / "unfinished.h5")
    return tmp_path


def read_all(folder, env):
    linked = ["linked.h5"] if LINKS_INHERIT else []
    assert "never closed" in run_script(folder, READ_ALL, *linked, env=env)[0]


@pytest.mark.parametrize("driver", ["stdio", "family"])
def test_the_default_driver_does_not_matter(folder, driver):
    read_all(folder, {"HDF5_DRIVER": driver})


def without_locks(folder, number):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    text = f"#include <errno.h>\nint flock(int file, int how) {{ errno = {number}; return -1; }}"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "shim.so"]
    subprocess.run(command, input=text, text=True, check=True)
    return {"LD_PRELOAD": str(folder / "shim.so")}


@linux_only
@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(folder, number):
    read_all(folder, env := without_locks(folder, number))
    if not LINKS_INHERIT:
        assert "need h5py 3.12" in run_script(folder, READ_ALL, "linked.h5", env=env, status=1)[1]


@linux_only
def test_locks_that_are_demanded_and_absent_are_named_as_the_cause(folder):
    script = """
        from obsbuf import Demos, ReplayBuffer
        for read in (Demos.open, ReplayBuffer.load):
            try:
                read("saved.h5")
            except (ValueError, OSError) as error:
                print(error)
    """
    env = without_locks(folder, errno.ENOLCK) | {"HDF5_USE_FILE_LOCKING": "TRUE"}
    assert run_script(folder, script, env=env)[0].count("HDF5_USE_FILE_LOCKING=FALSE") == 2


@linux_only
def test_a_file_that_is_being_written_is_reported(folder):
    import fcntl

    with (folder / "plain.h5").open() as plain, (folder / "saved.h5").open() as saved:
        for file in (plain, saved):
            fcntl.flock(file, fcntl.LOCK_EX)  # as a writer holds it
        for name in ("plain.h5", "linked.h5", "saved.h5"):
            with pytest.raises(DemoError, match="open for writing"):
                Demos.open(folder / name)
        with pytest.raises(BlockingIOError, match="open for writing"):
            ReplayBuffer.load(folder / "saved.h5")
    with pytest.raises(ValueError, match="never closed"):
        ReplayBuffer.load(folder / "unfinished.h5")


@pytest.mark.parametrize(
    "how", [{"locking": False}, {"locking": True}, {"swmr": True}, {"mode": "a"}], ids=str
)
def test_a_file_that_this_process_has_open(folder, how):
    with h5py.File(folder / "plain.h5", **how) as file, h5py.File(folder / "saved.h5", **how):
        actions = file["data/demo_0/actions"]
        if "mode" in how:
            actions[0] = 5  # which HDF5 holds back
        assert_same(Demos.open(folder / "plain.h5")[0].action, actions[()])
        assert Demos.open(folder / "saved.h5").steps == len(ReplayBuffer.load(folder / "saved.h5"))


def check_frames(path, expected):
    assert_same(Demos.open(path)[0].obs, expected)
    batch = Demos.open(path, device=None, seed=0).sample(9, next_obs=False)
    assert_same(batch.obs, expected[batch.index])


@linux_only
@pytest.mark.parametrize("chunks", [(2, 8, 10, 3), (1, 5, 4, 3)])
def test_edge_chunks_that_are_not_filtered(tmp_path, monkeypatch, chunks):
    monkeypatch.setattr(sampling, "_KEPT_BYTES", 0)
    layout, rgb = h5py.h5p.create(h5py.h5p.DATASET_CREATE), frames(range(5))
    layout.set_chunk(chunks)
    layout.set_deflate(1)
    library = ctypes.CDLL(h5py.defs.__file__)  # which leads to the HDF5 that it is linked to
    assert library.H5Pset_chunk_opts(ctypes.c_int64(layout.id), 2) == 0
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file["data/demo_0/actions"] = np.ones(5)
        space = h5py.h5s.create_simple(rgb.shape)
        h5py.h5d.create(file["data/demo_0"].id, b"obs", h5py.h5t.NATIVE_UINT8, space, layout)
        file["data/demo_0/obs"][...] = rgb
    check_frames(tmp_path / "a.h5", rgb)


def test_filter_masks_a_user_block_and_types_that_numpy_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_KEPT_BYTES", 0)
    rgb = frames(range(3))
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=1024) as file:
        (group := file.create_group("data/demo_0"))["actions"] = np.arange(3.0)
        obs = group.create_dataset("obs", rgb.shape, "u1", chunks=(1, 8, 10, 3), compression=1)
        for row, mask in enumerate([0, 1, 2]):  # the last is of a filter that it does not have
            data = rgb[row].tobytes()
            obs.id.write_direct_chunk(
                (row, 0, 0, 0), data if mask & 1 else zlib.compress(data), mask
            )
        (odd := h5py.h5t.STD_I32LE.copy()).set_size(3)
        h5py.h5d.create(group.id, b"odd", odd, h5py.h5s.create_simple((3,)))
        h5py.h5a.create(file["data"].id, b"odd", odd, h5py.h5s.create_simple((3,)))
    check_frames(tmp_path / "a.h5", rgb)
    demos = Demos.open(tmp_path / "a.h5")
    assert demos[0].action.tolist() == [0, 1, 2]
    assert demos.warnings == ["left out, as it is of a type that NumPy lacks: extras/odd"]


def test_part_of_a_family_is_not_called_damaged(tmp_path):
    h5py.File(tmp_path / "a%d.h5", "w", driver="family").close()
    with pytest.raises(DemoError, match="one part of a family"):
        Demos.open(tmp_path / "a0.h5")


@pytest.fixture
def large(tmp_path):
    path = write(
        tmp_path / "a.h5", {"traj_0": trajectory(0, 20) | {"obs": frames(range(21), LARGE)}}
    )
    convert(path, tmp_path / "large.h5")
    return tmp_path / "large.h5"


def check_sample(demos):
    batch = demos.sample(6)
    assert_same(batch.obs, frames(batch.index, LARGE))
    assert_same(batch.next_obs, frames(batch.index + 1, LARGE))


def test_an_interrupt_anywhere_leaves_later_batches_right(large):
    demos, left = Demos.open(large, device=None, seed=0), 0

    def interrupt(frame, event, argument):
        nonlocal left
        # Tracing also stops where a `with` block is left, which no signal does.
        if event != "line" or "with " not in lines(frame)[frame.f_lineno - 1]:
            left -= 1
        if not left:
            raise KeyboardInterrupt
        name = frame.f_code.co_filename
        return interrupt if "_datasets" in name or frame.f_code.co_qualname == "Task.run" else None

    def lines(frame, known={}):  # noqa: B006
        name = frame.f_code.co_filename
        return known.get(name) or known.setdefault(name, Path(name).read_text().split("\n"))

    before, moment = sys.gettrace(), 0
    while left <= 0:
        left = moment = moment + 5
        try:
            sys.settrace(interrupt)
            demos.sample(3)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        check_sample(demos)
    assert moment > 100


def test_an_interrupt_while_attributes_are_listed_stays_one(large):
    def interrupt(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "iter_cb":  # which HDF5 calls
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            Demos.open(large)
    finally:
        sys.setprofile(None)


@linux_only
def test_signals_leave_no_lock_held(large):
    script = """
        import random, signal, sys, time
        from obsbuf import Demos, convert
        demos, random = Demos.open("large.h5", device=None), random.Random(0)
        expected = demos[0].obs
        jobs = [lambda: demos.sample(8)] * 3 + [lambda: convert("large.h5", "b.h5", force=True)]
        jobs[-1]()
        sys.unraisablehook = lambda _: signal.setitimer(signal.ITIMER_REAL, 1e-3)  # in a finalizer
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for job in jobs * 25:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.02 ** random.uniform(1, 2.5))
                for _ in range(100):
                    job()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
            batch = demos.sample(8)
            assert (batch.obs == expected[batch.index]).all()
        assert (Demos.open("b.h5")[0].obs == expected).all()
    """
    run_script(large.parent, script, seconds=60)


@linux_only
def test_a_fork_while_another_thread_reads_for_the_first_time(large, monkeypatch):
    demos, joined = Demos.open(large, device=None), sampling.joined
    inside, forked = threading.Event(), threading.Event()

    def slowly(columns):
        if threading.current_thread() is reader:
            inside.set()
            forked.wait()
        return joined(columns)

    monkeypatch.setattr(sampling, "joined", slowly)
    (reader := threading.Thread(target=demos.sample, args=(1,))).start()
    try:
        assert inside.wait(30)
        assert in_fork(check_sample, demos, seconds=20) == 0
    finally:
        forked.set()
        reader.join()


def test_reading_and_converting_after_the_main_thread_has_ended(large):
    script = """
        import atexit, threading
        from obsbuf import Demos, convert

        def work(name):
            convert("large.h5", name)
            print(name, Demos.open(name, device=None).sample(8).obs.shape, flush=True)

        atexit.register(work, "exit.h5")
        threading.Thread(target=lambda: (threading.main_thread().join(), work("late.h5"))).start()
    """
    out, err = run_script(large.parent, script)
    assert out == "late.h5 (8, 64, 64, 3)\nexit.h5 (8, 64, 64, 3)\n", err


def test_a_daemon_thread_inside_hdf5_does_not_hang_the_exit(large):
    script = """
        import threading, time
        from obsbuf import Demos

        def slowly(*arguments):
            with datasets.LOCK:  # as during any read, but for longer
                inside.set()
                time.sleep(0.1)
            return inflate(*arguments)

        demos, inside = Demos.open("large.h5", device=None), threading.Event()
        from obsbuf._datasets.containers.hdf5 import columns as datasets
        inflate, datasets.inflate = datasets.inflate, slowly
        threading.Thread(target=demos.sample, args=(1,), daemon=True).start()
        inside.wait()
    """
    run_script(large.parent, script, seconds=30)
