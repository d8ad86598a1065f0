import numpy as np
import pytest

from obsbuf._datasets import columns, statistics
from obsbuf._datasets.columns import InMemory


def figures(values, axis=0):
    values = values.astype("f8")
    plain = {name: getattr(values, name)(axis) for name in ("mean", "std", "min", "max")}
    return plain | {"q01": np.quantile(values, 0.01, axis), "q99": np.quantile(values, 0.99, axis)}


def assert_figures(found, expected, rtol=1e-7):
    assert found.keys() == expected.keys()
    for name, figure in expected.items():
        assert (found[name].dtype, found[name].shape) == (np.float64, figure.shape)
        np.testing.assert_allclose(found[name], figure, rtol, err_msg=name)


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(statistics, "_KEPT_BYTES", 1 << 13)
    monkeypatch.setattr(columns, "PIECE_BYTES", 1 << 12)


@pytest.mark.parametrize("rows", [1, 2, 101, 30_000])
@pytest.mark.parametrize(("shape", "dtype"), [((), "f8"), ((3, 2), "f4"), ((2,), "i2"), ((), "?")])
def test_figures_are_numpys_however_little_is_kept(little_memory, rows, shape, dtype):
    rng = np.random.default_rng(rows)
    values = rng.normal(1e8 * (dtype == "f8"), 3, (rows, *shape)).round(2 * (dtype != "?"))
    parts = np.array_split(values.astype(dtype), 3)
    assert_figures(statistics.statistics([*map(InMemory, parts)]), figures(values.astype(dtype)))


@pytest.mark.parametrize(
    ("shape", "axes"), [((9, 10, 3), (0, 1, 2)), ((3, 9, 10), (0, 2, 3)), ((9, 10), (0, 1, 2))]
)
def test_frames_have_a_figure_for_each_channel(shape, axes):
    values = np.random.default_rng(0).normal(100, 20, (5, *shape)).astype("u1")
    expected = figures(values if len(shape) == 3 else values[..., None], axes)
    assert_figures(statistics.statistics([InMemory(values)]), expected)


def test_quantiles_of_float_frames_are_estimated_from_all_of_them(little_memory):
    values = np.linspace(100, 200, 300 * 8 * 8 * 3, dtype="f4").reshape(300, 8, 8, 3)
    assert_figures(statistics.statistics([InMemory(values)]), figures(values, (0, 1, 2)), 0.01)


def test_a_nan_shows_in_every_figure_of_its_place(little_memory):
    values = np.random.default_rng(0).random((9000, 2))
    values[5, 0] = np.nan
    assert_figures(statistics.statistics([InMemory(values)]), figures(values))
