import os
import signal

import h5py
import numpy as np
import pytest

from obsbuf import Field, Schema
from obsbuf._files import atomic
from obsbuf._files.names import dataset_names


@pytest.fixture(params=["nameless", "named"])
def old(request, tmp_path, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(atomic, "_open_nameless", lambda folder: None)
    (tmp_path / "file").write_bytes(b"old")
    return tmp_path / "file"


def test_the_new_file_keeps_the_mode_and_the_links_of_the_old(old):
    old.chmod(0o600)
    (link := old.with_name("link")).symlink_to(old)
    with atomic.replacing(link) as file:
        file.write(b"new")
        assert old.read_bytes() == b"old"
    assert (old.read_bytes(), old.stat().st_mode & 0o777, link.is_symlink()) == (
        b"new",
        0o600,
        True,
    )
    assert sorted(old.parent.iterdir()) == [old, link]


def test_the_draft_of_a_living_writer_is_left_alone(old):
    with atomic.replacing(old) as first:
        first.write(b"first")
        with atomic.replacing(old) as second:
            second.write(b"second")
        assert old.read_bytes() == b"second"
    assert (old.read_bytes(), list(old.parent.iterdir())) == (b"first", [old])


def test_an_interrupt_is_kept_from_hdf5_and_leaves_the_old_file(old):
    reached = []
    with pytest.raises(KeyboardInterrupt), atomic.replacing_hdf5(old) as (file, check):  # noqa: PT012
        os.kill(os.getpid(), signal.SIGINT)
        file["a"] = np.zeros(100_000)
        reached.append("the check")
        check()
        reached.append("the end")
    assert (reached, old.read_bytes(), list(old.parent.iterdir())) == (["the check"], b"old", [old])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_any_key_gets_a_dataset_of_its_own(old):
    keys = ["a", "a/b", "a%2Fb", ".", "..", "/", "\0", "x\0y", "x", "é", "\udc80"]
    names = dataset_names(Schema(dict.fromkeys(keys, Field((), "bool")))._tree, "obs")
    with atomic.replacing_hdf5(old) as (file, _):
        for number, name in enumerate(names):
            file[name] = number
    with h5py.File(old) as file:
        assert [file[name][()] for name in names] == list(range(len(file["obs"])))
        assert file["obs/é"][()] == 9
