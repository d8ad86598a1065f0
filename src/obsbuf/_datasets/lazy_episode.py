"""An episode that has not been read: named columns, and what the file says about it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from obsbuf._datasets.columns import Chained, Column
from obsbuf._datasets.errors import shown
from obsbuf._datasets.roles import Columns, role_of

TASK, SOURCE = "obsbuf_task", "obsbuf_source"  # where an export keeps those of an episode


@dataclass(slots=True, eq=False)
class LazyEpisode:
    file: str
    name: str
    columns: Columns
    metadata: Callable[[], dict[str, Any]] = dict
    success: bool | Column | None = None
    """A column says so in its last row."""
    splits: tuple[str, ...] = ()
    stated_task: str | Callable[[], str | None] | None = None
    """A function, where finding it means reading data."""
    source: str | None = None
    """The file that it was first read from."""

    @property
    def task(self) -> str | None:
        if callable(task := self.stated_task):
            task = self.stated_task = task()
        return task

    @property
    def title(self) -> str:
        return shown(self.name if self.name == self.file else f"{self.file}:{self.name}")

    @property
    def steps(self) -> int:
        return self.rows("action")

    @property
    def has_successors(self) -> bool:
        """Whether the observation after the last step is stored."""
        return self.rows("obs") > self.steps or self.rows("next_obs") > 0

    @property
    def lacks_last_obs(self) -> bool:
        """Whether the last step is no transition. Without any observations, every step is one."""
        return bool(self.of("obs")) and not self.has_successors

    def rows(self, role: str) -> int:
        for path, column in self.columns.items():
            if role_of(path) == role:
                return column.rows
        return 0

    def of(self, *roles: str) -> Columns:
        return {path: column for path, column in self.columns.items() if role_of(path) in roles}

    def covers(self, path: str) -> bool:
        """Whether that column has a row for each step, and at most one more."""
        return path in self.columns and 0 <= self.columns[path].rows - self.steps <= 1

    def succeeded(self) -> bool | None:
        """None if the file does not say, or says something that is neither 0 nor 1."""
        if not isinstance(self.success, Column):
            return self.success
        if not (rows := self.success.rows):
            return False
        last = self.success.read(rows - 1, rows)
        is_flag = last.dtype != object and np.array_equal(last, last.astype(bool))
        return bool(last.all()) if is_flag else None

    def with_next_obs(self) -> "LazyEpisode":
        """With T rows of `obs`, and T of `next_obs` where there were T + 1."""
        obs, steps, columns = self.of("obs"), self.steps, dict(self.columns)
        if any(column.rows != steps + 1 for column in obs.values()):
            return self
        for path, column in obs.items():
            columns[path] = column.part(0, steps)
            columns.setdefault(f"next_{path}", column.part(1, steps + 1))
        return replace(self, columns=columns)

    def without_next_obs(self) -> "LazyEpisode":
        """The other way round. If that would lose data, reading raises `NotRepeatedError`."""
        columns = dict(self.columns)
        for path, column in self.of("obs").items():
            if (later := columns.pop(f"next_{path}", None)) and later.rows:
                columns[path] = Chained(f"{self.name}/{path}", column, later)
        return replace(self, columns=columns)
