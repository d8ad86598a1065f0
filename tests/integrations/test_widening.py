import itertools

import numpy as np
import pytest
import torch

from obsbuf._contract.field import DTYPES
from obsbuf.integrations._widening import widened


@pytest.mark.parametrize(
    ("stored", "value", "dtype"),
    [
        (np.array([True]), np.float32([1]), "bool"),
        (np.array([True]), [2], "int64"),
        (np.int64([7]), np.float32([7]), "int64"),
        (np.int64([7]), torch.tensor([0.75]), "float32"),
        (np.int64([7]), torch.tensor([0.75], dtype=torch.bfloat16), "float32"),
        (np.int64([7]), [np.nan], "float64"),
        (np.int64([2**24 + 1]), np.float32([0.75]), "float64"),
        (np.uint8([200]), np.int8([-1]), "int16"),
        (np.float16([0.5]), np.float32([0.1]), "float32"),
        (np.float32([0.5]), [0.1], "float32"),
        (np.float32([0.5]), [1e300], "float64"),
        (np.float32([0.5]), [2**24 + 1], "float64"),
        (np.int64([2**53 + 1]), [0.5], "int64"),
        (np.zeros((1, 2, 2), np.uint8), np.full((1, 2, 2), 0.5), "uint8"),
        (np.array(["text"]), [0.5], "<U4"),
    ],
)
def test_a_column_widens_only_as_far_as_it_must_and_can(stored, value, dtype):
    column = widened("x", stored, value)
    assert (column.dtype, column.tolist()) == (dtype, stored.tolist())
    assert (column is stored) == (stored.dtype == dtype)


def test_a_widened_column_holds_the_old_values_and_the_new_exactly():
    def extremes(name):
        if name == "bool":
            return [np.array([True])]
        limits = np.finfo(name) if "float" in name else np.iinfo(name)
        return [np.array([each], name) for each in (limits.min, limits.max, 1.5)]

    values = [each for name in DTYPES for each in extremes(name)]
    pairs = [(old, new, widened("x", old, new)) for old, new in itertools.product(values, repeat=2)]
    changed = [(old, new, column) for old, new, column in pairs if column is not old]
    assert len(changed) > 300
    for old, new, column in changed:
        assert column.tolist() == old.tolist()
        assert new.astype(column.dtype).tolist() == new.tolist()
