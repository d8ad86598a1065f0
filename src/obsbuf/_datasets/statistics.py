"""Means, spreads and quantiles of columns, in one pass and bounded memory."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from obsbuf._datasets.collection import Collection
from obsbuf._datasets.columns import Column, pieces
from obsbuf._datasets.errors import DemoError, listed
from obsbuf._datasets.frames import channel_axis
from obsbuf._errors import brief
from obsbuf._memory.packing import Array, Spec

_QUANTILES = {"q01": 0.01, "q99": 0.99}
_KEPT_BYTES = 1 << 24


def statistics_by_path(collection: Collection, paths: Iterable[str]) -> dict[str, dict[str, Array]]:
    """Over steps, so an episode's last observation does not count as `obs`."""
    episodes = [episode.with_next_obs() for episode in collection.episodes if episode.steps]
    if not episodes:
        raise DemoError("stats: there are no steps.")
    known = [path for path in episodes[0].columns if all(e.covers(path) for e in episodes)]
    wanted = []
    for name in paths:
        if not (found := [path for path in known if f"{path}/".startswith(f"{name}/")]):
            offer = listed(known, 30)
            raise DemoError(f"stats: there is no path {brief(name)}. Choose from: {offer}.")
        wanted += found
    return {
        path: statistics([episode.columns[path].part(0, episode.steps) for episode in episodes])
        for path in dict.fromkeys(wanted)
    }


def statistics(columns: Sequence[Column]) -> dict[str, Array]:
    """Of like columns together. Quantiles are exact, but for frames that are not uint8."""
    reach = max(min(share, 1 - share) for share in _QUANTILES.values())
    summary = Summary(columns[0].item, int(reach * sum(column.rows for column in columns)) + 2)
    for piece in pieces(columns):
        summary.add(piece)
    return summary.result(_QUANTILES)


class Summary:
    """Takes rows a piece at a time. Each figure has an item's shape, or for frames is `(C,)`.

    Quantiles of many rows come from an even sample. With `tail`, that many of the least and of the
    greatest values are kept instead, and the quantiles that lie among them are exact.
    """

    def __init__(self, item: Spec, tail: int = 0) -> None:
        self._channels = axis = channel_axis(item)
        self._shape = item.shape if axis is None else (*item.shape, 1)[axis : axis + 1]
        self._width, self._tail = math.prod(self._shape), tail if axis is None else 0
        self._is_counted = axis is not None and item.dtype == np.uint8
        self._counts = np.zeros((self._width * self._is_counted, 256), np.int64)
        self._rows, self._mean, self._squares = 0, np.zeros(self._width), np.zeros(self._width)
        self._least, self._most = np.full(self._width, np.inf), np.full(self._width, -np.inf)
        self._kept: list[Array] = []
        self._kept_rows, self._share, self._random = 0, 1.0, np.random.default_rng(0)
        self._room = max(4 * self._tail, _KEPT_BYTES // (item.dtype.itemsize * self._width or 1), 2)

    def add(self, rows: Array) -> None:
        if self._channels is not None:
            rows = np.moveaxis(rows, 1, -1) if self._channels == 0 else rows
            rows = rows.reshape(-1, self._width)
        values = rows.reshape(len(rows), self._width).T  # a row for each figure
        if self._is_counted:
            for counts, channel in zip(self._counts, values, strict=True):
                counts += np.bincount(channel, minlength=256)
        elif len(rows):
            self._add_moments(values.astype(np.float64, order="C"))
            self._keep(values)
        self._rows += len(rows)

    def result(self, quantiles: Mapping[str, float]) -> dict[str, Array]:
        if self._is_counted:
            levels = np.arange(256.0)
            mean = self._counts @ levels / self._rows
            squares = (self._counts * (levels - mean[:, None]) ** 2).sum(1)
            below, count = self._counts.cumsum(1), self._rows
            least, most = (1.0 * (below <= rank).sum(1) for rank in (0, count - 1))
        else:
            mean, squares, least, most = self._mean, self._squares, self._least, self._most
            kept = np.sort(np.concatenate(self._kept, axis=1))
            count = self._rows if self._tail else kept.shape[1]

        def ranked(rank: int) -> Array:
            if self._is_counted:
                return np.asarray((below <= rank).sum(1), np.float64)
            return kept[:, rank if 2 * rank < count else rank - count].astype(np.float64)

        figures = {"mean": mean, "std": np.sqrt(squares / self._rows), "min": least, "max": most}
        for name, share in quantiles.items():
            rank, rest = divmod(share * (count - 1), 1)
            low, high = ranked(int(rank)), ranked(min(int(rank) + 1, count - 1))
            with np.errstate(invalid="ignore"):
                figures[name] = np.where(np.isnan(least), np.nan, low + (high - low) * rest)
        return {name: figure.reshape(self._shape) for name, figure in figures.items()}

    @np.errstate(invalid="ignore")  # infinities give NaN, as they do in NumPy
    def _add_moments(self, values: Array) -> None:
        """Pooled about each part's own mean, so that a large offset costs no precision."""
        count, mean = values.shape[1], values.mean(1)
        self._least = np.minimum(self._least, values.min(1))
        self._most = np.maximum(self._most, values.max(1))
        gap, weight = mean - self._mean, count / (self._rows + count)
        values -= mean[:, None]
        self._squares += np.einsum("ij,ij->i", values, values) + gap**2 * self._rows * weight
        self._mean += gap * weight

    def _keep(self, values: Array) -> None:
        self._kept.append(self._drawn(values, self._share) if self._share < 1 else values.copy())
        self._kept_rows += self._kept[-1].shape[1]
        while self._kept_rows > self._room:
            kept = np.concatenate(self._kept, axis=1)
            if tail := self._tail:
                kept.partition((tail, -tail))
                kept = np.concatenate([kept[:, :tail], kept[:, -tail:]], axis=1)
            else:
                kept, self._share = self._drawn(kept, 0.5), self._share / 2
            self._kept, self._kept_rows = [kept], kept.shape[1]

    def _drawn(self, values: Array, share: float) -> Array:
        count = self._random.binomial(values.shape[1], share)
        return values[:, self._random.choice(values.shape[1], count, replace=False)]
