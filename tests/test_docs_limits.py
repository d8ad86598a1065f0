"""Keeps the sizes in docs/limits.md true: each is accepted, and the next one up is refused."""

import functools
import re

import h5py
import numpy as np
import pytest

from obsbuf import Demos, Field, Mixture, Prioritized, ReplayBuffer, Schema
from obsbuf._steps.reads import parse_read
from tests.support import ROOT

UNITS = {"": 1, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
ROW = re.compile(r"^\| (.+) \| ([\d,]+) ?(\w*) \|$", re.M)
STATED = {
    what: int(number.replace(",", "")) * UNITS[unit]
    for what, number, unit in ROW.findall((ROOT / "docs/limits.md").read_text("utf-8"))
}
BYTE = Field((), "uint8")


def mixture(sources):
    Mixture({ReplayBuffer(1, obs=BYTE, action=BYTE, device=None): 1 for _ in range(sources)})


def open_episode(name, **dataset):
    """Opens a file whose one episode has this dataset, never written, beside its one action."""
    with h5py.File("lab.h5", "w") as file:
        file["traj_0/actions"] = np.zeros((1, 1), "float32")
        file["traj_0/success"] = [True]
        file["traj_0"].create_dataset(name, dtype="uint8", **dataset)
    Demos.open("lab.h5").close()


def compressed_chunk(size):
    open_episode("extra", shape=(1,), maxshape=(None,), chunks=(size,), compression="gzip")


TRIED = {
    "Depth of a schema": lambda n: Schema(functools.reduce(lambda f, _: {"a": f}, range(n), BYTE)),
    "Fields of a schema": lambda n: Schema({f"f{i}": BYTE for i in range(n)}),
    "Characters of a schema's JSON": lambda n: Schema.from_json(BYTE.to_json().ljust(n)),
    "Characters of all a schema's paths together": lambda n: Schema({"k" * n: BYTE}),
    "Offsets of one path in `read`": lambda n: parse_read({"obs": range(n)}),
    "Axes of one field, without its batch axes": lambda n: Field((1,) * n, "uint8"),
    "Batch axes": lambda n: BYTE.check(np.zeros((1,) * n, "uint8"), batch=(1,) * n),
    "Size of one field, without its batch axes": lambda n: Field((n,), "uint8"),
    "Sources of a `Mixture`": mixture,
    "`alpha` of `Prioritized`": Prioritized,
    "One row of an array, or a decoded frame": lambda n: open_episode("extra", shape=(1, n)),
    "One compressed chunk": compressed_chunk,
    "The never-written part of an array": lambda n: open_episode("extra", shape=(n,)),
    "Levels of nested groups": lambda n: open_episode("g/" * (n - 1) + "extra", shape=(1,)),
}
# Too slow to reach here, so these are compared with the source's constants.
CONSTANTS = {
    "A sidecar, a mapping or a schema file": "MAX_TEXT_BYTES",
    "Entries in an episode": "MAX_FIELDS",
    "Episodes, if they are found by flags or by a mapping's pattern": "MAX_EPISODES",
    "Names in a robomimic mask": "MAX_VALUES",
    "Entries that a drafted mapping covers; it leaves out the rest": "MAX_ENTRIES",
    "Files reached through HDF5's external links": "MAX_FILES",
    "Each dataset in the index of a converted file": "MAX_INDEX_BYTES",
}


def test_every_stated_size_is_checked():
    assert STATED.keys() == TRIED.keys() | CONSTANTS.keys()


@pytest.mark.parametrize("what", TRIED)
def test_the_limit_is_accepted_and_one_more_is_refused(what, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TRIED[what](STATED[what])
    with pytest.raises(ValueError, match=r"at most|too large|more than|\d to \d"):
        TRIED[what](STATED[what] + 1)


@pytest.mark.parametrize(("what", "constant"), CONSTANTS.items())
def test_the_limit_is_that_of_the_source(what, constant):
    source = "".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    ((number, shift),) = re.findall(rf"^_?{constant} = ([\d_]+)(?: << (\d+))?", source, re.M)
    assert int(number) << int(shift or 0) == STATED[what]
