"""A new kind of file needs only a `Container`."""

import pickle

import numpy as np
import pytest

from obsbuf import DemoError, Demos, convert
from obsbuf._contract.nests import from_paths
from obsbuf._datasets import containers
from obsbuf._datasets.columns import InMemory
from obsbuf._datasets.containers.base import Container, Group
from obsbuf._datasets.registry import READERS
from tests.demos.files import assert_same_episodes, run


class Npz(Container):
    def read_tree(self, *, allow_external):
        def grown(node, name):
            if not isinstance(node, dict):
                return InMemory(self.array(name))
            group = Group(self, name)
            group |= {key: grown(child, f"{name}/{key}".lstrip("/")) for key, child in node.items()}
            return group

        return grown(from_paths(self.handle()), "")

    def attributes(self, name, *only):
        return {}

    def open_file(self):
        with np.load(self.path) as file:
            return dict(file)

    def open_array(self, name):
        return self.handle()[name]


def test_layouts_options_sampling_and_commands_work_on_another_container(tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "npz", Npz, raising=False)
    kinds = (*containers._KINDS, containers._Kind("npz", (".npz",)))
    monkeypatch.setattr(containers, "_KINDS", kinds)
    monkeypatch.setitem(READERS, "lab", lambda file: pytest.fail("it expects an h5py.File"))
    steps, path = np.arange(4.0), tmp_path / "in" / "a.npz"
    path.parent.mkdir()
    np.savez(path, **{"data/demo_0/actions": steps, "data/demo_0/obs/pos": 2 * steps})

    demos = Demos.open(path.parent, device=None, fields={"x": "pos"})
    batch = demos.sample(8)
    assert demos.format == "robomimic"
    assert batch.next_obs["x"].tolist() == (2 * batch.action + 2).tolist()
    assert run("inspect", path).exit_code == 0
    convert(path, tmp_path / "out.h5", fields={"x": "pos"})
    del READERS["lab"]
    assert_same_episodes(Demos.open(tmp_path / "out.h5"), demos)

    pickled = pickle.dumps(demos)
    np.savez(path, **{"data/demo_0/actions": steps[:3], "data/demo_0/obs/pos": steps[:3]})
    with pytest.raises(DemoError, match="have changed"):
        pickle.loads(pickled)
