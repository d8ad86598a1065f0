"""A replay store for callers that declare nothing: it finds their frame stacks by itself."""

import io
import math
from typing import Any

import numpy as np

from obsbuf._contract.axes import shape_text
from obsbuf._contract.field import Field, replaced, with_remedies
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import Branch, Node, fields_of, map_fields, offering
from obsbuf._files.library import using_h5py
from obsbuf._memory.packing import Array
from obsbuf._replay import saving
from obsbuf._replay.buffer import ReplayBuffer
from obsbuf._replay.bulk import read_lane
from obsbuf._replay.host import HostStorage
from obsbuf._replay.saved import SavedSteps
from obsbuf._replay.stack_finder import find_stack
from obsbuf._steps.declarations import SCALAR
from obsbuf._steps.plans import ReadPlan, plan_columns

_FIRST_ROWS, _LAST_ROWS = 32, 2048  # of each env, in a trial store
_TRIAL_BYTES = 1 << 26  # past this, a trial is not made longer
_TELLING_STEPS = 16
_DEEPEST = 32  # beyond that it is more likely a picture that scrolls for a while


class Store:
    """`rows` steps of each env, numbered from 0.

    The first steps go to a small trial store. When that is full, they show which fields are stacks,
    and move to a store of the full size. A wrong guess costs memory and never changes a value,
    since frames are shared only after their bytes were compared.

    Rewards are summed without a discount, and `extras` is one float32.
    """

    def __init__(
        self,
        rows: int,
        envs: int,
        obs: Node,
        action: Field,
        n_step: int,
        compress: bool,
        unsaid: dict[int, str],
    ) -> None:
        self.count = 0
        self._rows, self._envs, self._action, self._n_step = rows, envs, action, n_step
        self._compress, self._unsaid, self._spaces = compress, unsaid, fields_of(obs)
        self._plans: dict[tuple[str, ...], ReadPlan] = {}
        self._use(self._new(min(rows, _FIRST_ROWS), obs))

    def add(self, step: tuple[Any, ...]) -> None:
        if self.count == self._room < self._rows:
            self._move_on()
        try:
            self.storage.add(step, None)
            self.count += 1
        except BaseException:  # an interrupt, or a warning as an error, may follow a stored step
            self.count = self.storage.lane(0).count
            raise

    def read_into(self, targets: list[Array], columns: tuple[str, ...], indices: Array) -> None:
        """Fill an array for each column with its values at some stored steps."""
        if (plan := self._plans.get(columns)) is None:
            fields = self.storage.settings.columns
            plan = self._plans[columns] = plan_columns({name: fields[name] for name in columns})
        self.storage.get_into(targets, plan, indices)

    def column(self, name: str, indices: Array) -> Array:
        """Its values at some stored steps, each taken singly and never as an n-step return."""
        columns = {name: self.storage.settings.columns[name]}
        return self.storage.reader(columns, is_batch=True)(indices)[name]

    def steps_at(self, rows: Array) -> Array:
        """The steps that SB3's arrays would hold in these filled rows."""
        steps: Array = self.count - 1 - (self.count - 1 - rows.astype(np.int64)) % self._rows
        return steps

    def cut_episodes(self, envs: Array) -> None:
        """The next step starts an episode where `envs` is true."""
        for lane in np.flatnonzero(envs).tolist():
            self.storage.cut(lane)

    def mark_done(self, envs: Array) -> None:
        """Set `extras`, which samples give as `dones`, in the newest step where `envs` is true."""
        self._buffer.update(self._buffer.newest(), extras=np.ones(self._envs), mask=envs)

    def _new(self, rows: int, obs: Any) -> ReplayBuffer:
        options: dict[str, Any] = {"action": self._action, "extras": SCALAR, "num_envs": self._envs}
        options |= {"device": None, "n_step": self._n_step, "gamma": 1, "compress": self._compress}
        options["reward"] = offering(SCALAR, capacity="buffer_size")
        return ReplayBuffer(rows * self._envs, obs=Schema(obs, unknown="ignore"), **options)

    def _use(self, buffer: ReplayBuffer) -> None:
        storage = buffer._open()
        assert isinstance(storage, HostStorage)
        storage.reword(self._unsaid)
        self._buffer, self.storage, self._room = buffer, storage, storage.settings.capacity
        columns = storage.settings.fields("obs", "next_obs", "reward", "action", "extras")
        self.sampled = plan_columns(columns)  # those of SB3's samples, in this order

    def _move_on(self) -> None:
        old, tree = self.storage, self.storage.settings.parts["obs"]
        fields, changes = fields_of(tree), self._changes()
        largest = np.argmax([math.prod(f.shape) * f.dtype.itemsize for f in fields.values()])
        is_still = len(changes[largest][0]) < _TELLING_STEPS  # as a title screen is
        waits = is_still and self._room < _LAST_ROWS and old.nbytes < _TRIAL_BYTES
        rows = min(self._rows, 4 * self._room) if waits else self._rows
        if rows == self._rows:
            fields = dict(zip(fields, map(_declared, fields.values(), changes), strict=True))
        new = self._new(rows, fields if isinstance(tree, Branch) else fields[""])
        read = old.reader(old.settings.columns)
        for lane, span in enumerate(old.spans()[:-1]):
            for piece in read_lane(old, read, lane, span):
                new._open().extend(old.settings.step_of(piece), piece["first"], lane)
            new._open().set_lane(lane, 0, old.lane(lane).ended, old.lane(lane).cut)
        self._use(new)

    def _changes(self) -> list[tuple[Array, Array]]:
        """For each field, obs and next_obs in some steps that changed it and ended no episode."""
        settings = self.storage.settings
        fields, read = settings.fields("obs"), self.storage.reader(settings.columns)
        found = [(np.empty((0, *f.shape), f.dtype),) * 2 for f in fields.values()]
        for lane, span in enumerate(self.storage.spans()[:-1]):
            for piece in read_lane(self.storage, read, lane, span):
                running = ~(piece["terminated"] | piece["truncated"])
                for i, (name, (olds, news)) in enumerate(zip(fields, found, strict=True)):
                    old, new = piece[name], piece[f"next_{name}"]
                    moved = (old != new).any(tuple(range(1, old.ndim)))
                    rows = np.flatnonzero(running & moved)[: _TELLING_STEPS - len(olds)]
                    found[i] = np.concatenate([olds, old[rows]]), np.concatenate([news, new[rows]])
                if all(len(olds) == _TELLING_STEPS for olds, _ in found):
                    return found
        return found

    def to_bytes(self) -> bytes:
        """The file of a saved buffer, which holds each frame once."""
        storage, data = self.storage, io.BytesIO()
        with using_h5py() as h5py, storage.paused(), h5py.File(data, "w") as file:
            saving.write(file, storage, self._buffer._header(), lambda: None)
        return data.getvalue()

    def restore(self, data: bytes) -> None:
        with using_h5py() as h5py, h5py.File(io.BytesIO(data), "r") as file:
            steps = SavedSteps(file)
            spaces = iter(self._spaces.values())
            obs = map_fields(steps.parts["obs"], lambda f: with_remedies(f, next(spaces)._remedies))
            self._use(self._new(steps.header["capacity"] // self._envs, obs))
            saving.restore(steps, self.storage)
        self.count = self.storage.lane(0).count


def _declared(field: Field, change: tuple[Array, Array]) -> Field:
    axis, depth = find_stack(*change) or (0, 1)
    if not 1 < depth <= _DEEPEST:
        return field
    names = tuple("T" if i == axis else None for i in range(len(field.shape)))
    return replaced(field, shape=shape_text(names, field.shape), history=("T", depth))
