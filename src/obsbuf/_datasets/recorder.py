"""Records steps as they happen, into a folder that `Demos.open` reads."""

import json
import os
import re
import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np

from obsbuf._arguments import autoreset_name, fixed_arguments, flag, whole_number
from obsbuf._contract import serial
from obsbuf._contract.plan import Plan
from obsbuf._contract.schema import as_schema
from obsbuf._contract.tree import Branch, Node, fields_of, map_fields
from obsbuf._datasets.collection import Collection
from obsbuf._datasets.columns import InMemory
from obsbuf._datasets.containers import is_container_folder, is_container_name
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.options import FileName
from obsbuf._datasets.spool import Prefixed, Spool
from obsbuf._errors import ShapeError, StructureError, brief, warn
from obsbuf._files.atomic import sync_folder
from obsbuf._files.drafts import clear_abandoned
from obsbuf._memory.packing import Array
from obsbuf._replay.advice import LOOKS_NEXT_STEP, LOOKS_SAME_STEP, WARNINGS
from obsbuf._replay.settings import parts_of
from obsbuf._signals import HeldSignals
from obsbuf._steps.columns import part_of
from obsbuf._steps.declarations import FLAG, REWARD, env_numbers, storable
from obsbuf._threads import delaying_exit

RECORDING = "recording.h5"  # no episodes, and the schemas in its metadata
_EPISODES = re.compile(r"episodes_([0-9]+)_")
_AWAITS_RESET = -1  # in place of a count of steps: the env's next row is no transition
_MANY_ODD_RESETS = 4  # in a row, before a warning
_MARKS = {name: Plan(Branch({name: storable(name, FLAG)})) for name in ("keep", "success")}


@fixed_arguments()
class Recorder:
    """Writes episodes to a folder as they end, for `Demos.open`. A kill loses only running ones.

    Any thread may call it, and several recorders may share a folder.

    Args:
        path: The folder. It is made if need be, and an earlier recording in it is continued.
        obs, action, reward: One env's value, as a schema, a field or a space.
        extras: Likewise, for further data of each step.
        num_envs: The leading axis of every argument of `add`.
        successful: Keeps only the episodes that end with `success=True`.
        autoreset_mode: The vector env's. With `"NextStep"`, the row after an end is dropped.

    Raises:
        DemoError: The folder holds other demonstrations, or a recording with other schemas.
    """

    def __init__(
        self,
        path: FileName,
        *,
        obs: Any,
        action: Any,
        reward: Any = REWARD,
        extras: Any = None,
        num_envs: int = 1,
        successful: bool = False,
        autoreset_mode: Any = "SameStep",
    ) -> None:
        declared = {"obs": obs, "action": action, "reward": reward, "extras": extras}
        parts = parts_of({k: None if v is None else as_schema(v) for k, v in declared.items()})
        self._plan = Plan(Branch({k: storable(k, part) for k, part in parts.items()}))
        self._trees = {k: map_fields(parts[k], lambda field: field.stored) for k in declared}
        envs = whole_number("num_envs", num_envs, least=1)
        self._successful = flag("successful", successful)
        self._after_a_flag = _AWAITS_RESET * (autoreset_name(autoreset_mode) == "NextStep")
        self._folder = Path(path).absolute()

        # An episode's observations are its first `obs`, and then each `next_obs`.
        items = self._plan.specs_by_path(())
        firsts = {path: items.pop(path) for path in [*items] if part_of(path) == "obs"}
        self._spool = Spool(self._folder, items, envs)
        self._firsts = {path: np.empty((envs, 1, *i.shape), i.dtype) for path, i in firsts.items()}
        self._steps = np.zeros(envs, np.int64)
        self._flagged = np.full(envs, -1)  # the number of an env's last row, if that had a flag
        self._odd_resets = 0
        self._successes, self._tasks = np.full(envs, None), np.full(envs, None)
        self._lock, self._owner = threading.Lock(), os.getpid()
        self._token, self._has_warned, self._is_closed = secrets.token_hex(4), False, False
        with delaying_exit():
            self._files = self._join_folder()
        vars(self).update(path=self._folder, num_envs=envs, successful=self._successful)

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        extras: Any = None,
        success: Any = None,
        task: str | Sequence[str | None] | None = None,
        envs: Iterable[int] | None = None,
        keep: Any = None,
    ) -> None:
        """Copy in one step of each env, or of `envs`, and write the episodes that a flag ends.

        Args:
            success, task: One for each row, or one for all. An episode has those of its last row.
            keep: Where it is False, the row is not stored, and the env's episode ends before it.

        Raises:
            ContractError: A value does not fit its field. The step was not added.
            OSError: The disk is full, say. Likewise, so the call can be made again.
        """
        lanes = self._lanes(envs)
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        step |= {"terminated": terminated, "truncated": truncated}
        step["extras"] = {} if extras is None else extras
        values = dict(zip(self._plan.fields, self._plan.conform(step, lanes.shape), strict=True))
        kept = _marks("keep", True if keep is None else keep, len(lanes)).astype(bool)
        successes, tasks = _marks("success", success, len(lanes)), _texts(task, len(lanes))
        with self._changing():
            is_running, has_ended = self._steps[lanes] > 0, self._flagged[lanes] >= 0
            newest = np.where(has_ended, self._flagged[lanes], self._steps[lanes] - 1)
            before = {
                path: self._spool.newest(f"next_{path}", lanes, newest) for path in self._firsts
            }
            is_new = _differ(before, values, len(lanes))
            if (is_after_end := kept & has_ended).any():
                self._weigh_resets(values, is_new, is_after_end)
            is_jump = kept & is_running & is_new
            if is_jump.any() and not self._has_warned:
                self._has_warned = True
                warn(
                    f"obsbuf: the obs of env {lanes[is_jump][0]} is not its previous next_obs, so"
                    " it starts a new episode. Pass each next_obs as the next obs, and call `end`"
                    " or `discard` when you reset an env."
                )
            self._finish(lanes[(is_jump | ~kept) & is_running])
            is_stored = kept & (self._steps[lanes] != _AWAITS_RESET)
            if not is_stored.all():
                values = {path: rows[is_stored] for path, rows in values.items()}
            self._append(lanes[is_stored], values, successes[is_stored], tasks[is_stored])
            self._steps[lanes[~is_stored]], self._flagged[lanes[~is_stored]] = 0, -1

    def end(self, envs: Iterable[int] | None = None, *, success: Any = None) -> None:
        """Write the running episodes of these envs, or of all, with their last steps truncated.

        Args:
            success: One for each env, or one for all. Without it, that of the last row counts.
        """
        lanes = self._lanes(envs)
        successes = _marks("success", success, len(lanes))
        with self._changing():
            is_running = self._steps[lanes] > 0
            lanes, successes = lanes[is_running], successes[is_running]
            successes = self._successes[lanes] if success is None else successes
            self._write(lanes, self._steps[lanes], successes, self._tasks[lanes], truncate=True)
            self._forget(lanes)

    def discard(self, envs: Iterable[int] | None = None) -> None:
        """Drop the running episodes of these envs, or of all."""
        lanes = self._lanes(envs)
        with self._changing():
            self._forget(lanes[self._steps[lanes] > 0])

    def close(self) -> None:
        """Drop the running episodes. Call `end` first to keep them."""
        if self._owner == os.getpid():
            with HeldSignals(), self._lock:
                self._is_closed = True
                self._spool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A Recorder cannot be pickled. Make one on the same path in each process.")

    def _lanes(self, envs: Iterable[int] | None) -> Array:
        count = len(self._steps)
        return np.arange(count) if envs is None else np.array(env_numbers(envs, count), np.int64)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Signal handlers wait, so Ctrl-C never costs an episode that has ended."""
        if self._owner != os.getpid():
            raise RuntimeError("This Recorder is another process's. Make one on the same path.")
        with delaying_exit(), HeldSignals(), self._lock:
            if self._is_closed:
                raise ValueError("The recorder is closed.")
            yield

    def _weigh_resets(self, values: dict[str, Array], is_new: Array, is_after_end: Array) -> None:
        """Warns, as a buffer does, if the rows after a flag keep belying `autoreset_mode`."""
        rewards = {
            path: np.zeros_like(v) for path, v in values.items() if part_of(path) == "reward"
        }
        is_step = is_new | values["terminated"] | values["truncated"]
        is_step |= _differ(rewards, values, len(is_new))
        moves = _differ(
            {path: values[f"next_{path}"] for path in self._firsts}, values, len(is_new)
        )
        for is_odd in (is_step if self._after_a_flag else moves & ~is_step)[is_after_end]:
            if self._odd_resets < _MANY_ODD_RESETS:
                self._odd_resets = is_odd * (self._odd_resets + 1)
                if self._odd_resets == _MANY_ODD_RESETS:
                    warn(WARNINGS[LOOKS_SAME_STEP if self._after_a_flag else LOOKS_NEXT_STEP])

    def _append(
        self, lanes: Array, values: dict[str, Array], successes: Array, tasks: Array
    ) -> None:
        """The rows count only once all that can fail is done."""
        steps, ends = self._steps[lanes], values["terminated"] | values["truncated"]
        self._spool.write(lanes, steps, values)
        for path, firsts in self._firsts.items():
            firsts[lanes[steps == 0], 0] = values[path][steps == 0]
        self._write(lanes[ends], steps[ends] + 1, successes[ends], tasks[ends])
        self._steps[lanes], self._successes[lanes], self._tasks[lanes] = steps + 1, successes, tasks
        self._flagged[lanes] = np.where(ends, steps, -1)
        self._forget(lanes[ends])
        self._steps[lanes[ends]] = self._after_a_flag

    def _finish(self, lanes: Array) -> None:
        self._write(lanes, self._steps[lanes], self._successes[lanes], self._tasks[lanes])
        self._forget(lanes)

    def _forget(self, lanes: Array) -> None:
        self._steps[lanes] = 0
        for env in lanes.tolist():
            self._spool.release(env)

    def _write(
        self, lanes: Array, steps: Array, successes: Array, tasks: Array, *, truncate: bool = False
    ) -> None:
        """Episodes that end together share a file, so all are written or none."""
        episodes = []
        for env, rows, success, task in zip(
            lanes.tolist(), steps.tolist(), successes, tasks, strict=True
        ):
            if self._successful and not success:
                if success is None:
                    reason = "successful=True and it has no success="
                    warn(f"obsbuf: an episode was dropped, as {reason}.")
                continue
            columns = self._spool.columns(env, rows)
            for path, firsts in self._firsts.items():
                columns[path] = Prefixed(firsts[env], columns.pop(f"next_{path}"))
            if truncate:
                columns["truncated"] = InMemory(np.arange(rows) == rows - 1)
            columns = {
                "extras/value" if path == "extras" else path: columns[path]
                for path in self._plan.fields
                if path in columns
            }
            name, details = f"episode_{self._files}_env_{env}", {"env": env}
            episodes.append(LazyEpisode("", name, columns, details.copy, success, (), task))
        if episodes:
            collection = Collection(episodes=episodes, declared=self._trees)
            self._write_file(f"episodes_{self._files:06}_{self._token}.h5", collection)
            self._files += 1

    def _write_file(self, name: str, collection: Collection) -> None:
        from obsbuf._datasets.writers import Output, native

        native.write(collection, Output(self._folder / name, 1, lambda: None, lambda *_: None))

    def _join_folder(self) -> int:
        """Make the folder a recording, or check the one that it is. Gives the next number."""
        from obsbuf._datasets.loading import load

        folder, schemas = self._folder, {k: _as_json(tree) for k, tree in self._trees.items()}
        if folder.exists() and not folder.is_dir():
            raise DemoError(f"{shown(folder)} is a file. A Recorder needs the name of a folder.")
        if folder.suffix.lower() == ".zarr":
            raise DemoError(f"{shown(folder)} would hold HDF5 files, and not Zarr. Rename it.")
        made = [each for each in (folder, *folder.parents) if not each.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        for each in made:
            sync_folder(each.parent)
        clear_abandoned(folder)
        names = sorted(os.listdir(folder))  # noqa: PTH208
        if (folder / RECORDING).exists():
            header, handles = load([folder / RECORDING], {})
            handles.close()
            for name, schema in schemas.items():
                if (known := header.metadata.get(name)) != schema:
                    raise DemoError(
                        f"{shown(folder)} was recorded with another {name}: expected"
                        f" {brief(known)}, found {brief(schema)}. Record to another folder."
                    )
        elif is_container_folder(folder) or any(
            is_container_name(name) and not _EPISODES.match(name) for name in names
        ):
            raise DemoError(f"{shown(folder)} holds other data. Record to another folder.")
        else:
            self._write_file(RECORDING, Collection(metadata=schemas))
        return max((int(m[1]) + 1 for m in map(_EPISODES.match, names) if m), default=0)


def _differ(some: dict[str, Array], others: dict[str, Array], rows: int) -> Array:
    """Which rows are not the same, bit for bit, at the paths of `some`."""
    differs = np.zeros(rows, bool)
    for path in some if rows else ():
        one, other = (x[path].reshape(rows, -1).view(np.uint8) for x in (some, others))
        differs |= (one != other).any(1)
    return differs


def _as_json(tree: Node) -> Any:
    return json.loads(serial.dumps(tree)) if fields_of(tree) else None


def _marks(name: str, value: Any, rows: int) -> Array:
    """A bool for each row, or None, as Python objects."""
    if value is None:
        return np.full(rows, None)
    is_one = not isinstance(value, Sequence) and not getattr(value, "ndim", 0)
    (marks,) = _MARKS[name].conform({name: value}, () if is_one else (rows,))
    return np.broadcast_to(marks, rows).astype(object)


def _texts(task: Any, rows: int) -> Array:
    texts = [task] * rows if isinstance(task, str | None) else task
    if not isinstance(texts, Sequence | np.ndarray) or not all(
        isinstance(text, str | None) for text in texts
    ):
        raise StructureError("task", "text", brief(task), "Pass a str, or one for each row.")
    if len(texts) != rows:
        raise ShapeError("task", f"{rows} texts", len(texts), "Pass one, or one for each row.")
    return np.array([str(text) if text else None for text in texts], object)
