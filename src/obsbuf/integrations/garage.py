"""garage's `PathBuffer` on obsbuf's replay store. Only its two batch methods import garage."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from obsbuf._arguments import whole_number
from obsbuf._contract.field import Field
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import offering
from obsbuf._contract.values import read_array
from obsbuf._device.names import device_of, resolve_device
from obsbuf._device.transfer import upload
from obsbuf._errors import ShapeError, StructureError, brief
from obsbuf._memory.packing import Array
from obsbuf._pickling import pickled_as
from obsbuf._replay.buffer import ReplayBuffer
from obsbuf._steps.columns import Step
from obsbuf._steps.declarations import SCALAR
from obsbuf.integrations._rows import field_like, set_by_first

__all__ = ["PathBuffer"]

_PAIRS = (("observations", "next_observations"), ("observation", "next_observation"))
_FIRST = set_by_first("path")


class PathBuffer:
    """Keeps the newest transitions of whole paths. The first path sets keys, widths and dtypes."""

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
        self._add(paths)
        if self._env_spec is None:
            self._env_spec = spec

    def sample_transitions(self, batch_size: int, *, device: Any = None) -> dict[str, Any]:
        """Draw with replacement, from NumPy's global generator, as writable NumPy arrays.

        With `device`, a name or a torch module, they are float32 tensors there, as `as_torch_dict`
        makes them. A module's device is looked up on every call.
        """
        size, steps = whole_number("batch_size", batch_size, least=1), self._filled()
        target, span = _target(device), steps.span
        rows = np.random.randint(len(span), size=size)  # garage's ring has step % capacity there
        if span.start:
            laps, oldest = divmod(span.start, self._capacity)
            rows += np.where(rows < oldest, (laps + 1) * self._capacity, laps * self._capacity)
        return _deliver(steps.read(rows), target)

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
        paths = [schema.conform(path, n) for path, n in zip(paths, lengths, strict=True)]
        steps = self._steps = self._steps or _Steps(self._capacity, schema)
        try:
            for path, length in zip(paths, lengths, strict=True):
                steps.write(path, length)
                self._paths.append(range(steps.span.stop - length, steps.span.stop))
        finally:  # running out of memory may have evicted steps too
            oldest = steps.span.start
            while self._paths and self._paths[0].start < oldest:
                self._paths.popleft()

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

    def __init__(self, capacity: int, schema: Schema) -> None:
        self.schema, fields = schema, dict(schema.fields)
        self._pairs = {a: b for a, b in _PAIRS if a in fields and fields[a] == fields.get(b)}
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
        self.span = range(0)

    def write(self, path: dict[str, Array], length: int) -> None:
        no = np.zeros(length, bool)
        obs = {key: path[key] for key in self._pairs}
        next_obs = {key: path[successor] for key, successor in self._pairs.items()}
        others = {key: path[key] for key in self._others}
        try:
            self._storage.extend(Step(obs, next_obs, no, no, no, others, {}), no, 0)
        finally:
            self.span = range(*self._storage.spans()[0])

    def read(self, steps: Array) -> dict[str, Array]:
        arrays = self._read(self._buffer._settings.indices(0, steps))
        return {key: arrays[column] for key, column in self._columns.items()}

    def __getstate__(self) -> dict[str, Any]:
        """By value: garage's snapshots hold the algorithm, with its buffer inside."""
        span, rows = self.span, self._buffer._settings.rows_per_piece
        pieces = [self.read(np.array(span[at : at + rows])) for at in range(0, len(span), rows)]
        shape = {"capacity": self._buffer.capacity, "schema": self.schema}
        return {"version": 1, **shape, "oldest": span.start, "pieces": pieces}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != 1:
            raise ValueError(f"This PathBuffer has version {state['version']}. Upgrade obsbuf.")
        _Steps.__init__(self, state["capacity"], Schema(offering(state["schema"]._tree, _FIRST)))
        self._storage.set_lane(0, state["oldest"], False, False)
        for piece in state["pieces"]:
            self.write(piece, len(next(iter(piece.values()))))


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
