"""`Plan.write`, for values that the C core takes and for those that it leaves to Python."""

import numpy as np
import pytest

from obsbuf import DTypeError, Field, Schema

PLAN = Schema({"a": Field("2", "float16"), "b": Field((), "uint8")})._plan
ITEM = {"a": np.ones(2, "f2"), "b": 3}


@pytest.mark.parametrize("wrap", [np.asarray, memoryview])
@pytest.mark.parametrize("row", [None, 1])
@pytest.mark.parametrize("value", [{"a": np.ones((2, 2), "f2"), "b": [3, 3]}, [ITEM, ITEM]])
def test_a_value_fills_the_targets_or_one_row_of_them(value, row, wrap):
    a, b = (np.zeros(*spec) for spec in PLAN.specs((2,) if row is None else (3, 2)))
    PLAN.write(value, [wrap(a), wrap(b)], row)
    assert (a.sum(), b.sum()) == (4, 6)
    assert (a[row].sum(), b[row].sum()) == (4, 6)


def test_an_atomic_write_that_is_refused_changes_nothing():
    targets = [np.zeros(*spec) for spec in PLAN.specs((2,))]
    with pytest.raises(DTypeError, match="b: "):
        PLAN.write(ITEM | {"b": np.array(300)}, targets, 0, atomic=True)
    assert not any(target.any() for target in targets)
