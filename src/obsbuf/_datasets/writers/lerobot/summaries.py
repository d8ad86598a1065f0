"""A feature's statistics, in the shapes and units that LeRobot normalises with."""

import numpy as np

from obsbuf._datasets.statistics import Summary
from obsbuf._datasets.writers.lerobot.features import Feature
from obsbuf._memory.packing import Array, Spec

_QUANTILES = {f"q{percent:02d}": percent / 100 for percent in (1, 10, 50, 90, 99)}
_SAMPLED_SIDE = 150  # as LeRobot, which skips pixels of frames that are twice as large
_LEAST_SAMPLE = 1 << 12


class FeatureSummary(Summary):
    """A figure for each entry of the last axis. `among` summaries share the memory of one."""

    def __init__(self, feature: Feature, among: int) -> None:
        (*sides, last), dtype = feature.item
        self._is_camera, self._steps = feature.kind != "array", 0
        self._stride = max(1, max(sides) // _SAMPLED_SIDE) if self._is_camera else 1
        super().__init__(Spec((8, 8, last) if self._is_camera else (last,), dtype))
        self._room = min(self._room, max(self._room // among, _LEAST_SAMPLE))

    def add(self, rows: Array) -> None:
        self._steps += len(rows)
        if self._is_camera:
            super().add(rows[:, :: self._stride, :: self._stride])
        else:
            super().add(rows.reshape(-1, rows.shape[-1]))

    def figures(self) -> dict[str, Array]:
        figures = self.result(_QUANTILES)
        if self._is_camera:
            figures = {name: each[:, None, None] / 255 for name, each in figures.items()}
        return figures | {"count": np.array([self._steps])}
