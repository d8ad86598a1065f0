"""The walker of values that are nested in dicts and tuples."""

from collections import OrderedDict
from types import SimpleNamespace

import pytest

from obsbuf import StructureError
from obsbuf._contract.nests import from_paths, leaves_of, map_tree


@pytest.mark.parametrize(
    ("value", "tuples"),
    [
        (1, ()),
        ({}, ()),
        ({"b": 1, "a": {"y": 2, "x": 3}}, ()),
        ({"pair": (1, {"a": 2}), "keys": {"0": 3}}, {"pair"}),
        ((1, (2, 3)), {"", "1"}),
        ({"gap": {"1": 1}}, {"gap"}),
    ],
)
def test_from_paths_undoes_leaves_of(value, tuples):
    assert repr(from_paths(leaves_of(value), tuples)) == repr(value)


@pytest.mark.parametrize("paths", [["a/b", "a/b/c"], ["a/b/c", "a/b"]])
def test_a_path_cannot_be_both_a_field_and_a_group(paths):
    with pytest.raises(StructureError) as caught:
        from_paths(dict.fromkeys(paths, 1))
    assert caught.value.path == "a/b"


def test_map_tree_opens_the_containers_that_it_is_told_of():
    def children(path, value):
        return vars(value) if isinstance(value, SimpleNamespace) else value or None

    value = SimpleNamespace(a=[0, (None,)], b={1: SimpleNamespace()})
    paths = map_tree(lambda path, _: path, value, children, "obs", OrderedDict)
    assert paths == {"a": ["obs/a/0", ("obs/a/1/0",)], "b": {1: {}}}
    assert type(paths) is type(paths["b"][1]) is OrderedDict
