"""garage's `PathBuffer` on obsbuf's replay store. Only its two batch methods import garage."""

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from obsbuf._arguments import whole_number
from obsbuf._contract.field import Field, replaced
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import offering
from obsbuf._contract.values import read_array
from obsbuf._device.names import device_of, resolve_device
from obsbuf._device.tensors import to_host
from obsbuf._device.transfer import upload
from obsbuf._errors import DTypeError, ShapeError, StructureError, brief
from obsbuf._memory.packing import Array
from obsbuf._pickling import pickled_as
from obsbuf._replay.buffer import ReplayBuffer
from obsbuf._steps.columns import Step
from obsbuf._steps.declarations import SCALAR
from obsbuf.integrations._gathered import Gathered, ReadOnlyDict
from obsbuf.integrations._rows import field_like, set_by_first
from obsbuf.integrations._widening import wider_dtype

__all__ = ["PathBuffer"]

_PAIRS = (("observations", "next_observations"), ("observation", "next_observation"))
_FIRST = set_by_first("path")


class PathBuffer:
    """Keeps the newest transitions of whole paths. The first path sets keys, widths and dtypes.

    A dtype widens when a later path needs it.
    """

    def __init__(self, capacity_in_transitions: int, env_spec: Any = None) -> None:
        self._capacity = whole_number("capacity_in_transitions", capacity_in_transitions, least=1)
        self._env_spec = env_spec
        self.clear()

    def clear(self) -> None:
        """Forget the transitions, and the keys too."""
        self._steps: _Steps | None = None
        self._paths: deque[range] = deque()  # the step numbers of those that are still whole

    @property
    def n_transitions_stored(self) -> int:
        return len(self._steps.span) if self._steps else 0

    @property
    def _buffer(self) -> Mapping[str, Any]:
        """garage's arrays, which have no public name, as read-only views."""
        fields = self._steps.schema.fields if self._steps else {}
        return ReadOnlyDict(
            (key, Gathered(key, (self._capacity,), f.shape, f.dtype, read))
            for key, f in fields.items()
            for read in [functools.partial(self._read_slots, key)]
        )

    def _read_slots(self, key: str, slots: Array) -> Array:
        steps = self._filled()
        field, is_filled = steps.schema.fields[key], slots < len(steps.span)
        rows = np.zeros((len(slots), *field.shape), field.dtype)
        if is_filled.any():
            rows[is_filled] = steps.column(key, steps.at(slots[is_filled]))
        return rows

    def add_path(self, path: Mapping[str, Any]) -> None:
        """Copy in arrays of shape `(length, width)`. A refused path changes nothing."""
        self._add([path])

    def add_episode_batch(self, episodes: Any) -> None:
        """Add each episode of a garage `EpisodeBatch` as a path, or, if one is refused, none."""
        spec, terminal = episodes.env_spec, _garage().StepType.TERMINAL
        paths = [
            {
                "observations": spec.observation_space.flatten_n(episode.observations),
                "next_observations": spec.observation_space.flatten_n(episode.next_observations),
                "actions": spec.action_space.flatten_n(episode.actions),
                "rewards": episode.rewards.reshape(-1, 1),
                "terminals": np.array([[kind == terminal] for kind in episode.step_types], bool),
            }
            for episode in episodes.split()
        ]
        if is_own := getattr(self.add_path, "__func__", None) is PathBuffer.add_path:
            self._add(paths)
        if self._env_spec is None:
            self._env_spec = spec
        for path in () if is_own else paths:  # a subclass, as for hindsight, must see each one
            self.add_path(path)

    def sample_transitions(self, batch_size: int, *, device: Any = None) -> dict[str, Any]:
        """Draw with replacement, from NumPy's global generator, as writable NumPy arrays.

        With `device`, a name or a torch module, they are float32 tensors there, as `as_torch_dict`
        makes them. A module's device is looked up on every call.
        """
        size, steps = whole_number("batch_size", batch_size, least=1), self._filled()
        target = _target(device)
        return _deliver(steps.read(steps.at(np.random.randint(len(steps.span), size=size))), target)

    def sample_path(self, *, device: Any = None) -> dict[str, Any]:
        """Draw one of the paths that are still whole. `device` is as in `sample_transitions`."""
        steps, target = self._filled(), _target(device)
        path = self._paths[np.random.randint(len(self._paths))]
        return _deliver(steps.read(np.arange(path.start, path.stop)), target)

    def sample_timesteps(self, batch_size: int) -> Any:
        """Draw a garage `TimeStepBatch`, from paths with the keys of `add_episode_batch`."""
        garage, drawn = _garage(), self.sample_transitions(batch_size)
        same = ("observations", "next_observations", "actions")
        if missing := [key for key in (*same, "rewards", "terminals") if key not in drawn]:
            fix = "Fill the buffer with add_episode_batch, or call sample_transitions."
            raise StructureError(missing[0], "it in every path", brief(list(drawn)), fix)
        kinds = np.array([garage.StepType.MID, garage.StepType.TERMINAL], object)
        return garage.TimeStepBatch(
            env_spec=self._env_spec,
            **{key: drawn[key] for key in same},
            rewards=drawn["rewards"].ravel(),
            step_types=kinds[(drawn["terminals"].ravel() != 0).astype(int)],
            episode_infos={},
            env_infos={},
            agent_infos={},
        )

    def _add(self, paths: list[Any]) -> None:
        lengths = [self._length(path) for path in paths]
        if not paths:
            return
        schema = self._steps.schema if self._steps else _schema_like(paths[0])
        checked: list[dict[str, Array]] = []
        for path, length in zip(paths, lengths, strict=True):
            try:
                checked.append(schema.conform(path, length))
            except DTypeError:
                if (wider := self._widened(schema, path, checked)) == schema:
                    raise
                checked.append((schema := wider).conform(path, length))
        if not self._steps or self._steps.schema is not schema:
            oldest = self._steps.span.start if self._steps else 0
            stored = self._steps.pieces() if self._steps else ()
            self._steps = _Steps(self._capacity, schema, oldest, stored)
        steps = self._steps
        try:
            for path, length in zip(checked, lengths, strict=True):
                steps.write(path)
                self._paths.append(range(steps.span.stop - length, steps.span.stop))
        finally:  # running out of memory may have evicted steps too
            oldest = steps.span.start
            while self._paths and self._paths[0].start < oldest:
                self._paths.popleft()

    def _widened(self, schema: Schema, path: Any, earlier: list[dict[str, Array]]) -> Schema:
        """Dtypes that hold `path` too. An observation and the next keep one, to share memory."""

        def stored(keys: tuple[str, ...]) -> Iterator[Array]:
            for piece in itertools.chain(
                [path], earlier, self._steps.pieces() if self._steps else ()
            ):
                yield from (to_host(read_array(piece[key], key)) for key in keys if key in piece)

        fields, pairs = dict(schema.fields), _pairs(schema).items()
        for key in filter(path.__contains__, schema.fields):
            keys, field = next((pair for pair in pairs if key in pair), (key,)), fields[key]
            rows = functools.partial(stored, keys)
            item = () if field.shape == (1,) else (1, *field.shape)  # it may be a flattened image
            dtype = wider_dtype(key, field.dtype, item, path[key], rows)
            fields |= dict.fromkeys(keys, replaced(field, dtype=dtype))
        return Schema(fields)

    def _length(self, path: Any) -> int:
        if not isinstance(path, Mapping) or not path:
            raise StructureError("path", "a dict of arrays", brief(path), "Pass one.")
        key, first = next(iter(path.items()))
        shape = read_array(first, str(key)).shape
        if not 0 < (length := shape[0] if shape else 0) <= self._capacity:
            fix = "Raise the capacity, or split the path." if length else "Leave it out."
            raise ShapeError(str(key), f"1 to {self._capacity:,} steps", length, fix)
        return int(length)

    def _filled(self) -> "_Steps":
        if not (self._steps and self._steps.span):
            raise ValueError("The buffer is empty. Add a path first.")
        return self._steps


@pickled_as("garage steps")
class _Steps:
    """One lane of a replay buffer. A next observation is shared where its bytes agree."""

    # A trainer writes all that it finds in a `__dict__` to experiment.json. It passes slots by.
    __slots__ = ("__dict__", "_buffer", "_read", "_storage", "schema", "span")

    def __init__(self, capacity: int, schema: Schema, oldest: int, pieces: Iterable[Any]) -> None:
        """`pieces` has the steps from the number `oldest` on."""
        self.schema, fields = schema, dict(schema.fields)
        self._capacity, self._pairs = capacity, _pairs(schema)
        paired = (*self._pairs, *self._pairs.values())
        self._others = [key for key in fields if key not in paired]
        self._buffer = ReplayBuffer(
            capacity,
            obs={key: fields[key] for key in self._pairs},
            action={key: fields[key] for key in self._others},
            reward=offering(SCALAR, capacity="capacity_in_transitions"),
            device=None,
        )
        self._storage = self._buffer._open()
        self._columns = {key: f"action/{key}" for key in self._others}
        for key, successor in self._pairs.items():
            self._columns |= {key: f"obs/{key}", successor: f"next_obs/{key}"}
        self._read = self._storage.reader(
            self._buffer._settings.fields("obs", "next_obs", "action"), is_batch=True
        )
        self._columns = {key: self._columns[key] for key in fields}
        self._storage.set_lane(0, oldest, False, False)
        self.span = range(oldest, oldest)
        for piece in pieces:
            self.write(piece)

    def write(self, path: dict[str, Array]) -> None:
        no = np.zeros(len(next(iter(path.values()))), bool)
        obs = {key: path[key] for key in self._pairs}
        next_obs = {key: path[successor] for key, successor in self._pairs.items()}
        others = {key: path[key] for key in self._others}
        try:
            self._storage.extend(Step(obs, next_obs, no, no, no, others, {}), no, 0)
        finally:
            self.span = range(*self._storage.spans()[0])

    def at(self, slots: Array) -> Array:
        """The steps in these slots of garage's ring, where a step is at `step % capacity`."""
        if not self.span.start:
            return slots
        capacity = self._capacity
        laps, oldest = divmod(self.span.start, capacity)
        return slots + np.where(slots < oldest, (laps + 1) * capacity, laps * capacity)

    def read(self, steps: Array) -> dict[str, Array]:
        arrays = self._read(self._buffer._settings.indices(0, steps))
        return {key: arrays[column] for key, column in self._columns.items()}

    def column(self, key: str, steps: Array) -> Array:
        settings, name = self._buffer._settings, self._columns[key]
        fields = {name: settings.fields("obs", "next_obs", "action")[name]}
        return self._storage.reader(fields, is_batch=True)(settings.indices(0, steps))[name]

    def pieces(self) -> Iterator[dict[str, Array]]:
        span, rows = self.span, self._buffer._settings.rows_per_piece
        return (self.read(np.array(span[at : at + rows])) for at in range(0, len(span), rows))

    def __getstate__(self) -> dict[str, Any]:
        """By value: garage's snapshots hold the algorithm, with its buffer inside."""
        shape = {"capacity": self._capacity, "schema": self.schema}
        return {"version": 1, **shape, "oldest": self.span.start, "pieces": list(self.pieces())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != 1:
            raise ValueError(f"This PathBuffer has version {state['version']}. Upgrade obsbuf.")
        schema = Schema(offering(state["schema"]._tree, _FIRST))
        _Steps.__init__(self, state["capacity"], schema, state["oldest"], state["pieces"])


def _pairs(schema: Schema) -> dict[str, str]:
    fields = schema.fields
    return {a: b for a, b in _PAIRS if a in fields and fields[a] == fields.get(b)}


def _schema_like(path: Mapping[str, Any]) -> Schema:
    fields: dict[str, Field] = {}
    for key, value in path.items():
        fields[key] = field_like(str(key), value, _FIRST)
        if len(fields[key].shape) != 1:
            fix = "Flatten each step, as in value.reshape(len(value), -1)."
            raise ShapeError(key, "the axes (length, width)", np.shape(value), fix)
    return Schema(fields)


def _target(device: Any) -> str | None:
    if not hasattr(device, "parameters"):
        return None if device is None else resolve_device(device)
    if len(found := sorted({device_of(weight) for weight in device.parameters()})) != 1:
        raise ValueError(f"device: expected a module on one device, found {found}. Name one.")
    return resolve_device(found[0])


def _deliver(arrays: dict[str, Array], device: str | None) -> dict[str, Any]:
    if device is None:
        return arrays
    narrowed = {k: a.astype(np.float32) if a.dtype == np.float64 else a for k, a in arrays.items()}
    return {key: part.float() for key, part in zip(arrays, upload(narrowed, device), strict=True)}


def _garage() -> Any:
    try:
        import garage
    except ImportError as error:
        fix = "This method needs garage's own classes; add_path and sample_transitions do not."
        raise ImportError(f"{error}. {fix}") from error
    return garage
