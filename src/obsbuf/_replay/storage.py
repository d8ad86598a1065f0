"""What a replay buffer asks of the place where its steps live, beyond being a source."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.plan import Plan
from obsbuf._memory.packing import Array
from obsbuf._replay.pieces import Layout, Piece
from obsbuf._replay.settings import Settings
from obsbuf._steps.errors import UnreadableStepError, bad_index
from obsbuf._steps.source import Source, hand_out

ColumnReader = Callable[[Array], dict[str, Array]]


class LaneState(NamedTuple):
    count: int  # type: ignore[assignment]  # of the steps that it has ever had
    ended: bool  # its last row ended an episode
    cut: bool  # its next row starts one in any case


class Storage(Source):
    """A step's mass is `(priority + eps) ** alpha`. New steps get `max_mass`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.readable_parts, settings.device)
        self.stride = settings.envs + 1
        Storage.change_returns(self, settings)

    random: int
    max_mass: float

    @property
    @abstractmethod
    def nbytes(self) -> int: ...
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def add(
        self, step: object, lanes: list[int] | None, priority: Any = None, keep: Any = None
    ) -> None:
        """A row for each of `lanes`, or for every env. All but `lanes` is as the caller gave it."""

    @abstractmethod
    def extend(self, steps: object, firsts: Array, lane: int) -> None: ...

    @abstractmethod
    def update(self, indices: Any, plan: Plan, values: object) -> None:
        """The plan has some stored columns, and perhaps one named "mask"."""

    @abstractmethod
    def prioritize(self, indices: Any, priorities: Any, alpha: float, eps: float) -> None: ...

    @abstractmethod
    def reader(self, columns: Mapping[str, Field], *, is_batch: bool = False) -> ColumnReader:
        """A function from indices to host arrays of those single steps, by column.

        It is for steps that `spans` has shown. Rows that it then shows as evicted are junk. Only a
        batch for a user is refused for lack of memory: a save should at least be tried.
        """

    @abstractmethod
    def spans(self) -> Array:
        """For each lane, its oldest step and its count."""

    @abstractmethod
    def lane(self, lane: int) -> LaneState: ...

    @abstractmethod
    def set_lane(self, lane: int, start: int, ended: bool, cut: bool) -> None:
        """`start` numbers the first step, if the lane has had none."""

    @abstractmethod
    def paused(self) -> AbstractContextManager[Any]:
        """Keeps other threads from writing."""

    @abstractmethod
    def clear(self) -> None: ...
    @abstractmethod
    def close(self) -> None: ...

    def change_returns(self, settings: Settings) -> None:
        """Take settings that differ in `n_step` or `gamma`, for all later draws."""
        self.settings, self.gamma = settings, settings.gamma
        self.n_step = settings.longest_return

    def import_(self, layout: Layout, piece: Piece, runs: Array) -> None:
        """Append rows of a piece to lanes, as `runs` of the dtype `IMPORT_RUN` say."""
        for lane, row, stop, is_cut in runs.tolist():
            if is_cut:
                self.cut(lane)
            for start in range(row, stop, rows := self.settings.rows_per_piece):
                self.restore(layout.decode(piece, start, min(start + rows, stop)), lane)

    def restore(self, columns: dict[str, Array], lane: int) -> None:
        """`extend`, for the columns that a `reader` gives."""
        firsts = np.ascontiguousarray(columns["first"])
        self.extend(self.settings.step_of(columns), firsts, lane)
        if "mass" in columns:
            steps = self.lane(lane).count + np.arange(-len(firsts), 0)
            self.prioritize(self.settings.indices(lane, steps), columns["mass"].copy(), 1.0, 0.0)

    def cut(self, lane: int) -> None:
        """The lane's next step starts an episode."""
        self.set_lane(lane, 0, self.lane(lane).ended, True)

    def newest(self) -> Any:
        oldest, counts = self.spans()[:-1].T
        indices = self.settings.indices(np.arange(len(counts)), counts - 1)
        return hand_out(np.where(counts > oldest, indices, -1), self.device)

    def require_stored(self, indices: Array, *, or_evicted: bool = False) -> None:
        lanes, steps = self.settings.split(flat := indices.ravel())
        oldest, counts = self.spans()[lanes].T
        if len(unknown := flat[(steps < 0) | (steps >= counts)]):
            raise bad_index(int(unknown[0]))
        if not or_evicted and len(gone := flat[steps < oldest]):
            raise UnreadableStepError(int(gone[0]), "has been evicted or cleared.")
