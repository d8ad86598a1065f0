"""The walker of values that are nested in dicts and tuples."""

import pytest

from obsbuf import StructureError
from obsbuf._contract.nests import from_paths, leaves_of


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
