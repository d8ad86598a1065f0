"""ManiSkill2-Learn's `ReplayMemory`. Importing this registers it as "ObsbufReplayMemory".

It works without ManiSkill2-Learn too, and then gives plain dicts in place of its `DictArray`.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from obsbuf._arguments import flag, whole_number
from obsbuf._contract.field import Field, replaced
from obsbuf._contract.nests import map_tree
from obsbuf._contract.plan import Plan
from obsbuf._contract.tree import Branch, fields_of, join, offering, walk
from obsbuf._contract.values import read_array
from obsbuf._device.tensors import is_tensor
from obsbuf._errors import DTypeError, ShapeError, StructureError, brief, warn_unused
from obsbuf._memory.limits import require_memory
from obsbuf._memory.packing import Array, Spec
from obsbuf._pickling import State, read_state, versioned
from obsbuf._steps.declarations import storable
from obsbuf.integrations._rows import cached_field, field_like, gatherer, set_by_first
from obsbuf.integrations._widening import widened

try:
    from maniskill2_learn.env.builder import REPLAYS
    from maniskill2_learn.utils.data import DictArray, GDict
except ModuleNotFoundError as error:
    if error.name != "maniskill2_learn":  # it is there, but broken
        raise
    REPLAYS = DictArray = GDict = None

__all__ = ["ReplayMemory"]

_FIRST = set_by_first("push")
_OPTIONAL = {"worker_indices": np.int32, "is_truncated": np.bool_}
# ManiSkill2-Learn's options for reading files, with its defaults.
_FILE_OPTIONS = {
    **dict.fromkeys(("keys", "keys_map", "data_coder_cfg", "buffer_filenames", "dynamic_loading")),
    "cache_size": 2048,
    "num_samples": -1,
    "num_procs": 4,
    "synchronized": True,
    "auto_buffer_resize": True,
    "deterministic_loading": False,
}


class ReplayMemory:
    """A ring of rows in real, writable columns. The first push sets their shapes and dtypes.

    A dtype widens when a later push needs it, and keys under "infos" may come and go.

    Args:
        capacity: Rows. With `buffer_filenames`, -1 means as many as the files have.
        sampling_cfg: Of the type "OneStepTransition", with `with_replacement` and `no_random`.
        obs: A schema for one row of both "obs" and "next_obs", which are then conformed to it.
        options: ManiSkill2-Learn's, for reading `buffer_filenames`, which its own loader does.
    """

    data_size = None
    dynamic_loading = False

    def __init__(
        self, capacity: int, sampling_cfg: Any = None, *, obs: Any = None, **options: Any
    ) -> None:
        files = options.get("buffer_filenames")
        for name, value in options.items():
            if name not in _FILE_OPTIONS:
                raise TypeError(f"ReplayMemory takes no option {name!r}.")
            if not files and name != "buffer_filenames" and value != _FILE_OPTIONS[name]:
                warn_unused(f"{name}=", "there are no buffer_filenames")
        self._sampler = _Sampler(dict(sampling_cfg or {}))
        tree = Branch({}) if obs is None else offering(storable("obs", obs), batch="", ignore="")
        self._declared = fields_of(tree)
        if any(field.history for field in self._declared.values()):
            warn_unused("history=", "this memory stores whole observations")
        if any(getattr(node, "ignores_unknown", False) for _, node in walk(tree)):
            warn_unused('unknown="ignore"', "this memory refuses keys that it does not store")
        self._columns: dict[str, Any] = {}
        self._first_keys: set[str] = set()
        self._gather = gatherer(None)
        self.reset()
        if files:
            config = {"type": "OneStepTransition", **(sampling_cfg or {})}
            self.capacity, self.data_size, rows = _read_files(capacity, config, options)
            self._sampler = _Sampler(config)  # deterministic_loading has changed it
            self.push_batch(rows)
        else:
            self.capacity = whole_number("capacity", capacity, least=1)

    def reset(self) -> None:
        """Forget the rows. The columns stay."""
        self.position = self.running_count = 0
        self._sampler.restart()

    def __getstate__(self) -> State:
        state = {name: value for name, value in vars(self).items() if name != "_gather"}
        return versioned(state | {"_sampler": dict(vars(self._sampler))})

    def __setstate__(self, state: State) -> None:
        state = read_state("ManiSkill2-Learn memory", state)
        vars(sampler := _Sampler({})).update(state["_sampler"])
        vars(self).update(state, _sampler=sampler, _gather=gatherer(None))

    def __len__(self) -> int:
        return min(self.running_count, self.capacity)

    @property
    def memory(self) -> Any:
        """The columns themselves, unfilled rows included; None before the first push."""
        return _wrapped(self._columns, self.capacity) if self._columns else None

    def __getitem__(self, path: Any) -> Any:
        found: Any = self._columns
        for key in _keys(path):
            found = found[int(key) if isinstance(found, list) else key]
        return found

    def __setitem__(self, path: Any, column: Any) -> None:
        """Add or replace a column, or a dict of them. It is kept by reference."""
        *parents, key = keys = _keys(path)
        column, parent = self._whole(column, "/".join(keys)), self._columns
        for name in parents:
            parent = parent[int(name)] if isinstance(parent, list) else parent.setdefault(name, {})
        parent[int(key) if isinstance(parent, list) else key] = column

    def update(self, columns: Any) -> None:
        """Add or replace columns, merging dicts."""
        _merge(self._columns, self._whole(columns, ""))

    def __contains__(self, path: str) -> bool:
        return any(f"{each}/".startswith(f"{path}/") for each in _leaves(self._columns))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not self._columns:
            raise AttributeError(f"ReplayMemory has no attribute {name!r}.")
        return getattr(self.memory, name)

    def push(self, item: Any) -> None:
        """Add one row, given without a leading axis. A scalar becomes a row of width 1."""
        if DictArray and isinstance(item, DictArray):
            return self.push_batch(item)

        def as_batch(path: str, value: Any) -> Any:
            array = read_array(value, path)
            return array.reshape(1, *(array.shape or (1,)))

        self.push_batch(_mapped(as_batch, item))

    def push_batch(self, items: Any) -> None:
        """Copy in rows, over the oldest. A refused push changes nothing."""
        tree = _mapped(lambda _, value: value, items)
        if not isinstance(tree, dict) or not (values := _leaves(tree)):
            raise StructureError("items", "a dict of arrays", brief(items), "Pass one.")
        path, first = next(iter(values.items()))
        field_like(path, first, _FIRST)
        if not (rows := len(first)):
            return
        for key, dtype in _OPTIONAL.items():
            values[key] = tree.setdefault(key, np.zeros((rows, 1), dtype))
        if self._first_keys:
            self._write(tree, values, rows)
        else:
            self._allocate(tree, values, rows)
        self.position = (self.position + rows) % self.capacity
        self.running_count += rows
        self._sampler.restart()

    def _allocate(self, tree: dict[str, Any], values: dict[str, Any], rows: int) -> None:
        fields = {path: field_like(path, value, _FIRST) for path, value in values.items()}
        for name in ("obs", "next_obs") if self._declared else ():
            fields = {path: f for path, f in fields.items() if path.partition("/")[0] != name}
            if name == "obs" or name in tree:
                fields |= {join(name, path): field for path, field in self._declared.items()}
        specs = {path: Spec((self.capacity, *f.shape), f.dtype) for path, f in fields.items()}
        leaves = Plan(Branch(dict(fields))).conform(values, (rows,))
        sizes = {path: spec.nbytes for path, spec in specs.items()}
        require_memory(f"A replay memory of {self.capacity:,} rows", sizes, "Lower the capacity.")
        columns = {path: np.empty(*spec) for path, spec in specs.items()}
        for column, leaf in zip(columns.values(), leaves, strict=True):
            column[rows:] = leaf[0]  # PPO runs its networks on unfilled rows too
            self._store(column, leaf)
        self._columns.update(_mapped(lambda path, _: columns[path], tree))
        self._first_keys = set(tree)

    def _write(self, tree: dict[str, Any], values: dict[str, Any], rows: int) -> None:
        # Added columns that a push lacks would go stale, unless `reset` has left them no rows.
        dead = set() if len(self) else self._columns.keys() - self._first_keys - tree.keys()
        kept = {key: part for key, part in self._columns.items() if key not in dead}
        if (columns := _leaves(kept)).keys() != values.keys():
            kept = _with_infos_of(tree, kept, self.capacity, is_stored=True)
            columns, values = _leaves(kept), _leaves(_with_infos_of(kept, tree, rows))
        self._columns.update(self._copy_in(kept, columns, values, self.position, rows))
        for key in dead:
            del self._columns[key]

    def update_all_items(self, items: Any) -> None:
        """Write over the first rows of the columns that `items` has."""
        self._filled()
        values = _leaves(items)
        columns = {path: part for path, part in _leaves(self._columns).items() if path in values}
        rows = max((len(read_array(value, path)) for path, value in values.items()), default=0)
        if rows > self.capacity:
            raise ShapeError("items", f"at most {self.capacity:,} rows", rows, "Pass fewer.")
        self._columns.update(self._copy_in(self._columns, columns, values, 0, rows))

    def _copy_in(
        self, tree: Any, columns: dict[str, Any], values: dict[str, Any], start: int, rows: int
    ) -> Any:
        """Write to `columns`, which are leaves of `tree`. Returns it with any that had to widen."""
        with contextlib.suppress(DTypeError):
            self._conform_into(columns, values, start, rows)
            return tree
        wider = {
            path: widened(path, column, values[path])
            for path, column in columns.items()
            if path in values and not self._declared_for(path)
        }
        self._conform_into(columns | wider, values, start, rows)
        return _mapped(wider.get, tree)

    def _conform_into(
        self, columns: dict[str, Any], values: dict[str, Any], start: int, rows: int
    ) -> None:
        fields = tuple((path, self._field(path, each)) for path, each in columns.items())
        plan = _plan(fields, bool(self._declared))
        if start + rows <= self.capacity:
            places = [column[start : start + rows] for column in columns.values()]
            plan.write(values, places, atomic=True)
        else:
            for column, leaf in zip(columns.values(), plan.conform(values, (rows,)), strict=True):
                self._store(column, leaf)

    def _declared_for(self, path: str) -> Field | None:
        name, _, rest = path.partition("/")
        return self._declared.get(rest) if name in ("obs", "next_obs") else None

    def _field(self, path: str, column: Any) -> Field:
        """A column may have been replaced since the last push, as by normalized observations."""
        if not (isinstance(column, np.ndarray) and column.flags.writeable):
            fix = "Replace it, or remove it with memory.memory.pop(key), before pushing."
            raise StructureError(path, "a writable array as the column", brief(type(column)), fix)
        if column.shape[:1] != (self.capacity,):
            self._whole(column, path)  # raises
        field = self._declared_for(path)
        if field is None or field.shape != column.shape[1:]:
            return cached_field(column.shape[1:], column.dtype, _FIRST)
        return field if field.dtype == column.dtype else replaced(field, dtype=column.dtype)

    def _store(self, column: Array, rows: Array) -> None:
        kept = rows[-self.capacity :]
        start = (self.position + len(rows) - len(kept)) % self.capacity
        before_wrap = min(len(kept), self.capacity - start)
        column[start : start + before_wrap] = kept[:before_wrap]
        column[: len(kept) - before_wrap] = kept[before_wrap:]

    def _whole(self, columns: Any, root: str) -> Any:
        def check(path: str, column: Any) -> Any:
            shape = getattr(column, "shape", getattr(column, "batch_shape", ()))
            if tuple(shape[:1]) != (self.capacity,):
                fix = "A column has a row for every slot, filled or not."
                raise ShapeError(path, f"{self.capacity:,} rows", tuple(shape), fix)
            return column

        return _mapped(check, columns, root)

    def sample(self, batch_size: int, auto_restart: bool = True, drop_last: bool = True) -> Any:
        """Draw rows of every column, with "is_valid". None once an epoch is used up."""
        return self._draw(batch_size, auto_restart, drop_last, self._sampler.with_replacement)

    def mini_batch_sampler(
        self,
        batch_size: int,
        drop_last: bool = False,
        auto_restart: bool = False,
        max_num_batches: int = -1,
    ) -> Iterator[Any]:
        """Yield batches without replacement, from a new shuffle."""
        self._sampler.restart()
        for _ in itertools.count() if max_num_batches == -1 else range(max_num_batches):
            if (batch := self._draw(batch_size, auto_restart, drop_last, False)) is None:
                return
            yield batch

    def _draw(self, size: int, auto_restart: bool, drop_last: bool, with_replacement: bool) -> Any:
        size, filled = whole_number("batch_size", size, least=1), self._filled()
        auto_restart, drop_last = flag("auto_restart", auto_restart), flag("drop_last", drop_last)
        if with_replacement:
            rows = np.random.randint(filled, size=size)
        elif (rows := self._sampler.deal(filled, size, auto_restart, drop_last)) is None:
            return None
        batch = self._take(rows)
        batch["is_valid"] = np.ones((len(rows), 1), bool)
        return _wrapped(batch, len(rows))

    def _take(self, rows: Array) -> Any:
        columns = _leaves(self._columns)
        plain = {
            path: column
            for path, column in columns.items()
            if type(column) is np.ndarray and column.flags.c_contiguous
            if column.dtype.kind in "biuf"
        }
        gathered = self._gather(plain, rows.astype(np.int64, copy=False))
        taken = dict(zip(plain, gathered, strict=True))
        for path in columns.keys() - plain.keys():
            if isinstance(column := columns[path], np.ndarray) or is_tensor(column):
                taken[path] = column[rows]
            else:  # a torch distribution
                taken[path] = _needs_framework(path)(column, faster=True).take(rows, wrapper=False)
        return _mapped(lambda path, _: taken[path], self._columns)

    def get_all(self) -> Any:
        """Views of the filled rows, in the order of their slots."""
        filled = self._filled()

        def head(path: str, column: Any) -> Any:
            if hasattr(column, "shape"):
                return column[:filled]
            whole = _needs_framework(path)(column, faster=True)
            return whole.take(np.arange(filled), wrapper=False)

        return _wrapped(_mapped(head, self._columns), filled)

    def tail_mean(self, num: int) -> Any:
        """Each column's mean over the newest `num` rows."""
        count = min(whole_number("num", num, least=1), self._filled())
        tail = self._take((self.position - np.arange(count, 0, -1)) % self.capacity)
        means = _mapped(lambda _, part: part.mean() if hasattr(part, "shape") else part, tail)
        return GDict(means) if GDict else means

    def to_hdf5(self, file: Any, with_traj_index: bool = False) -> None:
        """Write the filled rows with ManiSkill2-Learn's own writer."""
        writer = _needs_framework("to_hdf5")
        rows = self.get_all().memory
        writer({"traj_0": rows} if flag("with_traj_index", with_traj_index) else rows).to_hdf5(file)

    def close(self) -> None:
        """There are no files or processes to close."""

    def _filled(self) -> int:
        if not len(self):
            raise ValueError("The replay memory is empty. Push rows first.")
        return len(self)


class _Sampler:
    """Uses NumPy's global generator as OneStepTransition does, so a seed gives the same rows."""

    def __init__(self, config: dict[str, Any]) -> None:
        if (kind := config.pop("type", "OneStepTransition")) != "OneStepTransition":
            raise ValueError(
                f'sampling_cfg: expected the type "OneStepTransition", found {brief(kind)}. For '
                'runs of steps, keep type="ReplayMemory".'
            )
        self.with_replacement = flag("with_replacement", config.pop("with_replacement", True))
        self._in_order = flag("no_random", config.pop("no_random", False))
        config.pop("capacity", None)  # ManiSkill2-Learn writes its own into a config that it used
        if config:
            raise TypeError(f"sampling_cfg takes no option {next(iter(config))!r}.")
        if self._in_order and self.with_replacement:
            raise ValueError("sampling_cfg: no_random needs with_replacement=False.")
        self.restart()

    def restart(self) -> None:
        self._deck, self._dealt = np.arange(0), 0

    def deal(self, filled: int, size: int, auto_restart: bool, drop_last: bool) -> Any:
        if not len(self._deck):
            self._deck = np.arange(filled)
            self._shuffle()
        if self._dealt + (size if drop_last else 1) > filled:
            if not auto_restart:
                return None
            self._shuffle()
        rows = self._deck[self._dealt : self._dealt + size]
        self._dealt += len(rows)
        return rows

    def _shuffle(self) -> None:
        self._dealt = 0
        if not self._in_order:
            np.random.shuffle(self._deck)


def _read_files(capacity: Any, sampling_cfg: Any, options: Any) -> tuple[int, int, Any]:
    """The capacity, the number of rows in the files, and those rows."""
    _needs_framework("buffer_filenames")
    capacity = -1 if capacity == -1 else whole_number("capacity", capacity, least=1)
    loaded = REPLAYS.get("ReplayMemory")(capacity, sampling_cfg, **options)
    try:
        if loaded.dynamic_loading:
            raise ValueError(
                f"buffer_filenames: this memory holds all {loaded.data_size:,} rows of its files. "
                'Give it that capacity and no dynamic_loading, or keep type="ReplayMemory".'
            )
        if not len(loaded):
            raise ValueError(f"buffer_filenames: no rows in {brief(options['buffer_filenames'])}.")
        rows = loaded.get_all()
        if len(loaded) < loaded.capacity:  # a view would keep the unfilled rows alive
            rows = _mapped(lambda _, column: column.copy(), rows)
        return loaded.capacity, loaded.data_size, rows
    finally:
        loaded.close()


def _with_infos_of(other: Any, tree: Any, rows: int, *, is_stored: bool = False) -> Any:
    """A new `tree`, with rows of zeros for the keys under "infos" that only `other` has."""

    def zeros(path: str, like: Any) -> Array:
        field = field_like(path, like, _FIRST)
        spec = Spec((rows, *field.shape), field.dtype)
        if is_stored:
            require_memory("A column for a new key", {path: spec.nbytes}, "Lower the capacity.")
        return np.zeros(*spec)

    def padded(own: Any, more: Any, path: str) -> Any:
        if not (isinstance(own, dict) and isinstance(more, dict)):
            return own
        return own | {
            key: (padded(own[key], part, at) if key in own else _mapped(zeros, part, at))
            for key, part in more.items()
            for at in [join(path, key)]
        }

    return padded(tree, {key: other[key] for key in other.keys() & {"infos"}}, "")


def _keys(path: Any) -> list[str]:
    """As a `GDict` reads a path: "obs/rgb" or ("obs", "rgb")."""
    parts = path if isinstance(path, list | tuple) else str(path).split("/")
    return [str(part) for part in parts if part != ""]


def _children(path: str, value: Any) -> Any:
    """Lists are structure here."""
    if type(value) is np.ndarray:
        return None
    if type(value) is dict:
        return value
    if GDict and isinstance(value, GDict):
        return _children(path, value.memory)
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, list | tuple) else None


def _mapped(change: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    return map_tree(change, tree, _children, path)


def _leaves(tree: Any) -> dict[str, Any]:
    leaves: dict[str, Any] = {}

    def note(path: str, leaf: Any) -> None:
        if path in leaves:
            raise StructureError(path, "one column at this path", "two", "Rename one of the keys.")
        leaves[path] = leaf

    _mapped(note, tree)
    return leaves


def _merge(columns: dict[str, Any], others: dict[str, Any]) -> None:
    for key, other in others.items():
        if isinstance(other, dict) and isinstance(columns.get(key), dict):
            _merge(columns[key], other)
        else:
            columns[key] = other


@functools.lru_cache(8)
def _plan(fields: tuple[tuple[str, Field], ...], has_declared: bool) -> Plan:
    """`has_declared` keeps equal fields apart in the cache, as their remedies differ."""
    return Plan(Branch(dict(fields)))


def _wrapped(columns: dict[str, Any], rows: int) -> Any:
    return DictArray(columns, capacity=rows, faster=True) if DictArray else columns


def _needs_framework(what: str) -> Any:
    if GDict is None:
        raise ImportError(f"{what} needs ManiSkill2-Learn. Install it from its repository.")
    return GDict


if REPLAYS is not None:
    REPLAYS.register_module(name="ObsbufReplayMemory", force=True, module=ReplayMemory)
