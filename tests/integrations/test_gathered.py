"""The read-only stand-in for an array, against the array itself."""

import copy
import itertools
import pickle

import numpy as np
import pytest

from obsbuf.integrations._gathered import Gathered, ReadOnlyDict

ARRAY = np.arange(72.0).reshape(3, 2, 3, 4)


def view_of(array, asked=None):
    def read(slots):
        if asked is not None:
            asked.append(len(slots))
        return array.reshape(6, *array.shape[2:])[slots]

    return Gathered("values", array.shape[:2], array.shape[2:], array.dtype, read)


@pytest.mark.parametrize("array", [ARRAY, ARRAY[..., 0, 0].copy()], ids=["items", "scalars"])
def test_every_index_means_what_it_does_for_an_array(array):
    masks = np.array([True, False, True]), ARRAY[..., 0, 0] > 20, True
    parts = [-1, 2, slice(None), slice(1, None), [1, 0], np.array([[0], [1]]), None, ..., *masks]
    view = view_of(array)
    for index in itertools.chain(*(itertools.product(parts, repeat=n) for n in range(5))):
        try:
            expected = array[index]
        except IndexError:
            with pytest.raises(IndexError):
                view[index]
            continue
        found = view[index]
        assert (type(found), found.shape) == (type(expected), expected.shape), index
        assert found.tobytes() == expected.tobytes(), index
        if isinstance(expected, np.ndarray) and expected.size:
            assert found.flags.writeable != np.shares_memory(expected, array), index


def test_only_the_indexed_slots_are_gathered():
    view = view_of(ARRAY, asked := [])
    assert (len(view), view.ndim, view.size, view.nbytes) == (3, 4, 72, ARRAY.nbytes)
    view[1], view[[0, 2], [1, 0], :], view[:2, 0, 1], view[-1, ..., 0]
    assert asked == [2, 2, 2, 2]


def test_it_computes_and_copies_as_an_array_does():
    view = view_of(ARRAY)
    assert view.mean() == np.mean(view) == ARRAY.mean()
    for same in (view * 1, np.stack(list(view)), pickle.loads(pickle.dumps(view))):
        np.testing.assert_array_equal(same, ARRAY, strict=True)
    for own in (np.array(view), view.copy(), copy.deepcopy(view)):
        own[0] = 0
    assert not hasattr(view, "absent")


def test_it_serves_as_a_mask():
    sums = np.add(ARRAY, 1, out=np.zeros_like(ARRAY), where=view_of(ARRAY > 9))
    np.testing.assert_array_equal(sums, np.where(ARRAY > 9, ARRAY + 1, 0))


def test_a_view_that_was_made_before_its_column_widened_loses_nothing():
    view = Gathered("values", (3,), (), np.dtype(int), lambda slots: slots + 0.5)
    assert np.asarray(view).tolist() == [0.5, 1.5, 2.5]


@pytest.mark.parametrize(
    "write",
    [
        "view[0] = 1",
        "view[0][1] = 1",
        "view[:2] += 1",
        "view[[0, 1]] *= 2",
        "view += 1",
        "view.fill(0)",
        "view.reshape(-1)[0] = 1",
        "view.flat[0] = 1",
        "view.shape = (72,)",
        "np.asarray(view)[0] = 1",
        "np.clip(view, 0, 1, out=view)",
        "np.add.at(view, [0], 1)",
        "np.copyto(view, 1)",
        "next(iter(view))[0] = 1",
        "views['a'] = 1",
        "views.update(a=1)",
    ],
)
def test_a_write_raises(write):
    view = view_of(ARRAY)
    with pytest.raises((TypeError, ValueError, AttributeError), match=r"read-only|assign|ndarray"):
        exec(write, {"np": np, "view": view, "views": ReadOnlyDict(a=view)})
