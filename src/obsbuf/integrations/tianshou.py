"""A checked vector replay buffer for Tianshou, which stores each observation once."""

import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from obsbuf._arguments import flag, whole_number
from obsbuf._contract.field import Field, replaced, with_remedies
from obsbuf._contract.nests import leaves_of, map_leaves
from obsbuf._contract.plan import Plan
from obsbuf._contract.remedies import FIXED
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import (
    Branch,
    Node,
    build_tree,
    fields_of,
    join,
    map_fields,
    nester,
    walk,
)
from obsbuf._contract.values import read_array
from obsbuf._device.tensors import to_host
from obsbuf._errors import DTypeError, StructureError, brief, warn
from obsbuf._memory.limits import require_memory
from obsbuf._memory.packing import Array
from obsbuf._pickling import read_state, versioned
from obsbuf._steps.declarations import FLAG, env_numbers, storable
from obsbuf._steps.errors import nothing_to_draw
from obsbuf.integrations._rows import field_like, row_count, set_by_first
from obsbuf.integrations._tianshou_columns import Column, Observations
from obsbuf.integrations._widening import wider_dtype

try:
    from tianshou import data
    from tianshou.data import Batch

    from obsbuf.integrations._tianshou_batches import (
        NESTED,
        Write,
        as_dicts,
        cast,
        has_null,
        list_writes,
        map_columns,
        take,
    )
except ImportError as error:
    raise ImportError('This adapter needs Tianshou: pip install "obsbuf[tianshou]"') from error

__all__ = ["VectorReplayBuffer"]

_KEYS = frozenset(data.ReplayBuffer._input_keys)
_STACKED = ("obs", "obs_next", "info", "policy")
_INFERRED = {"obs": "obs=", "act": "action="}  # unless that argument declares them
_REWARD = with_remedies(Field((), "float64"), FIXED)
_ROWS_PER_LOOK = 256  # in `hasnull`


class _Columns(NamedTuple):
    plan: Plan  # of the parts that have fixed fields and plain columns
    observations: Observations | None
    meta: Any  # Tianshou's Batch of every column


class VectorReplayBuffer(data.VectorReplayBuffer):  # type: ignore[misc]
    """In place of Tianshou's. A step is conformed, or refused with nothing changed.

    Args:
        obs, action: One env's value as it is stored: a schema, a field or a space. By default,
            shapes and dtypes are those of the first step, and a dtype widens if it must.
        compress: Store observations compressed, without loss.

    The other arguments are Tianshou's.
    """

    _meta: Any

    def __init__(
        self,
        total_size: int,
        buffer_num: int,
        *,
        stack_num: int = 1,
        ignore_obs_next: bool = False,
        save_only_last_obs: bool = False,
        sample_avail: bool = False,
        random_seed: int = 42,
        obs: Any = None,
        action: Any = None,
        compress: bool = False,
    ) -> None:
        super().__init__(
            row_count("total_size", total_size),
            whole_number("buffer_num", buffer_num, least=1),
            stack_num=whole_number("stack_num", stack_num, least=1),
            ignore_obs_next=flag("ignore_obs_next", ignore_obs_next),
            save_only_last_obs=flag("save_only_last_obs", save_only_last_obs),
            sample_avail=flag("sample_avail", sample_avail),
            random_seed=random_seed,
        )
        self._random_state = np.random.RandomState(random_seed)  # Tianshou's is always 42
        self._declared = [_declared("obs", obs, not ignore_obs_next), _declared("action", action)]
        self._compress = flag("compress", compress)
        self._plan: Plan | None = None
        self._observations: Observations | None = None
        self._unchecked = np.zeros(self.maxsize, bool)  # by `hasnull`

    def add(self, batch: Any, buffer_ids: Any = None) -> tuple[Array, Array, Array, Array]:
        """Returns each row's slot, and its episode's return, length and first slot."""
        count, given = self.buffer_num, self._parts(batch)
        envs = (
            [*range(count)] if buffer_ids is None else env_numbers(buffer_ids, count, "buffer_ids")
        )
        children, size = self.buffers.tolist(), self.maxsize // count
        places = [env * size + children[env]._insertion_idx for env in envs]
        slots = np.array(places, np.int64)
        columns: Any = self._plan, self._observations, self._meta
        if self._plan is None:
            columns = self._allocate(self._trees(given), "obs_next" in given)
        try:
            writes, done, is_new = self._admit(columns, given, envs, places)
        except DTypeError:
            if not (columns := self._widened(_Columns(*columns), given)):
                raise
            writes, done, is_new = self._admit(columns, given, envs, places)

        # Nothing is refused from here on.
        where = slice(places[0], places[0] + 1) if len(places) == 1 else slots  # which is quicker
        for parent, key, column, rows in writes:
            parent[key] = column
            if rows is not NESTED:
                column[where] = rows
        returns, lengths, starts, rewards = [], [], [], np.asarray(given["rew"])
        count_step = _count_step if rewards.ndim == 1 else data.ReplayBuffer._update_state_pre_add
        newest, sizes, ends = self.last_index, self._lengths, done.tolist()
        for row, env in enumerate(envs):
            _, total, length, start = count_step(children[env], rewards[row], ends[row])
            newest[env], sizes[env] = places[row], children[env]._size
            returns.append(total)
            lengths.append(length)
            starts.append(env * size + start)
        self._unchecked[where] = True
        if is_new or columns[0] is not self._plan:
            self._plan, self._observations, self._meta = columns
            self._set_batch_for_children()
        return slots, np.array(returns), np.array(lengths), np.array(starts)

    def sample_indices(self, batch_size: int | None) -> Any:
        """Tianshou's own draws, without the cost of `choice`."""
        if not batch_size or batch_size < 0 or (self._sample_avail and self.stack_num > 1):
            return super().sample_indices(batch_size)
        if not (total := sum(self._lengths.tolist())):
            raise nothing_to_draw()
        edges = (self._lengths / total).cumsum()
        envs = (edges / edges[-1]).searchsorted(self._random_state.random(batch_size), "right")
        counts = np.bincount(envs, minlength=self.buffer_num).tolist()
        draws = [
            offset + child._random_state.randint(child._size, size=count)
            for offset, child, count in zip(self._offset, self.buffers, counts, strict=True)
            if count
        ]
        return np.concatenate(draws)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            everything = index == slice(None)
            index = self.sample_indices(0) if everything else self._indices[: len(self)][index]
        if self._plan is None:
            raise IndexError("The buffer is empty: add a step before reading.")
        slots = np.asarray(self._indices[index])
        stacks = self._stacks(slots, self.stack_num)
        leaves = self._observations.read(stacks) if self._observations else []
        batch = Batch.__new__(Batch)
        for key, column in self._meta.__dict__.items():
            batch.__dict__[key] = take(column, stacks if key in _STACKED else slots, leaves)
        if not self._save_obs_next:
            after = self._stacks(self._moved(self.next, slots), self.stack_num)
            leaves = self._observations.read(after) if self._observations else []
            batch.__dict__["obs_next"] = take(self._meta.obs, after, leaves)
        elif "obs_next" not in batch.__dict__:
            batch.__dict__["obs_next"] = Batch()
        if not slots.ndim:  # a Batch's constructor turns its own scalars into arrays
            scalars = {key: part for key, part in batch.items() if isinstance(part, np.generic)}
            batch.__dict__.update({key: np.asarray(part) for key, part in scalars.items()})
        return batch

    def __iter__(self) -> Iterator[Any]:
        """The stored steps, by slot. Without this, a loop would end at the first empty slot."""
        for offset, length in zip(self._offset.tolist(), self._lengths.tolist(), strict=True):
            yield from map(self.__getitem__, range(offset, offset + length))

    def get(
        self, index: Any, key: str, default_value: Any = None, stack_num: int | None = None
    ) -> Any:
        if key not in self._meta and default_value is not None:
            return default_value
        slots = self._stacks(np.asarray(self._indices[index]), stack_num or self.stack_num)
        shared = self._observations if key in ("obs", "obs_next") else None
        return take(self._meta[key], slots, shared.read(slots) if shared else [])

    def hasnull(self) -> bool:
        """Looks only at rows that it has not passed yet: a trainer asks after each collection."""
        slots = np.flatnonzero(self._unchecked)
        if self._observations:  # an env's own buffer may have been reset
            slots = slots[self._observations.indices[slots] >= 0]
        for start in range(0, len(slots), _ROWS_PER_LOOK):
            if has_null(self[some := slots[start : start + _ROWS_PER_LOOK]]):
                return True
            self._unchecked[some] = False
        return False

    def set_array_at_key(
        self, seq: Any, key: str, index: Any = None, default_value: float | None = None
    ) -> None:
        if key in ("obs", "obs_next") and self._observations:
            raise TypeError(f"{key}: stored observations share their memory, and cannot be set.")
        if index is not None and isinstance(column := self._meta.get(key), np.ndarray):
            with np.errstate(all="ignore"):
                is_exact = np.array_equal(seq, np.asarray(seq).astype(column.dtype))
            seq = seq if is_exact else cast(key, np.asarray(seq), column.dtype)
        super().set_array_at_key(seq, key, index, default_value)
        self._set_batch_for_children()

    def reset(self, keep_statistics: bool = False) -> None:
        super().reset(flag("keep_statistics", keep_statistics))
        self._unchecked[:] = False
        if self._observations:
            self._observations.clear()

    def set_batch(self, batch: Any) -> None:
        """Replace the columns, unchecked. Observations given as arrays share no memory."""
        if self._plan is None:
            raise ValueError("An empty buffer has no columns to replace: fill it with `add`.")

        def own(_: str, column: Any) -> Any:
            is_foreign = (
                isinstance(column, Column) and column.observations is not self._observations
            )
            return np.array(column) if is_foreign else column

        super().set_batch(map_columns(batch, own))

    def dropnull(self) -> NoReturn:
        raise NotImplementedError("dropnull would move steps between envs: use `reset`.")

    def save_hdf5(self, path: str, compression: str | None = None) -> None:
        _plain_buffer(self.__getstate__()).save_hdf5(path, compression)

    def __copy__(self) -> "VectorReplayBuffer":
        """The observations cannot be shared with a copy, so nothing is."""
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        """Views would come back as copies, so a `Column` is kept as its number."""
        children = np.empty(self.buffer_num, object)
        for env, child in enumerate(self.buffers):
            children[env] = _plain_buffer(child.__dict__ | {"_meta": Batch()})
        meta = map_columns(
            self._meta, lambda _, c: np.array(c.leaf) if isinstance(c, Column) else c
        )
        plain = {
            "_declared": [tree and Schema(tree) for tree in self._declared],
            "_plan": self._plan and Schema(self._plan.tree),
            "_observations": self._observations and self._observations.__getstate__(),
            "_has_next": bool(self._observations and "obs_next" in self._observations.keys),
        }
        return versioned(self.__dict__ | plain | {"buffers": children, "_meta": meta})

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_declared" not in state:
            raise ValueError("Tianshou's own buffer saved this: load it with that class.")
        state = {"_compress": False} | read_state("Tianshou buffer", state)
        has_next = state.pop("_has_next", state["_save_obs_next"])
        super().__setstate__(state)
        self._declared = [schema and schema._tree for schema in state["_declared"]]
        self._plan = state["_plan"] and state["_plan"]._plan
        if saved := state["_observations"]:
            shared = self._observations = Observations.__new__(Observations)
            shared.__setstate__(saved, has_next)
            self._meta = map_columns(
                self._meta, lambda _, c: c if c.ndim else Column(shared, int(c))
            )
        if self._plan:
            self._set_batch_for_children()

    def _set_batch_for_children(self) -> None:
        """Called whenever a column is new."""
        for offset, child in zip(self._offset.tolist(), self.buffers, strict=True):
            part = functools.partial(_part, slice(offset, offset + child.maxsize))
            child.__class__, child._meta = _EnvBuffer, map_columns(self._meta, part)
            self._unchecked[offset : offset + len(child)] = True

    def _parts(self, batch: Any) -> dict[str, Any]:
        parts: dict[str, Any] = {"info": {}, "policy": {}} | as_dicts(batch)
        parts.pop("done", None)
        for key in parts.keys() - _KEYS:
            del parts[key]
            warn(f"obsbuf: the key {brief(key)} is not stored. Put it under info or policy.")
        if "obs" not in parts:
            raise StructureError("obs", "an observation", "no such key", "Add it.")
        if not self._save_obs_next:
            parts.pop("obs_next", None)
        elif (has_next := "obs_next" in parts) != (
            "obs_next" in self._meta.__dict__
        ) and self._plan:
            fix = "Give it in every step or in none, or pass ignore_obs_next=True."
            words = "an observation", "no such key"
            raise StructureError("obs_next", words[has_next], words[not has_next], fix)
        for key in parts.keys() & {"obs", "obs_next"} if self._save_only_last_obs else ():
            parts[key] = as_dicts(batch[key][:, -1])
        return parts

    def _trees(self, step: dict[str, Any]) -> dict[str, Node]:
        """The fields for a first step. A part with objects has none: it is kept as `info` is."""
        trees = {}
        for key, declared in zip(_INFERRED, self._declared, strict=True):
            is_compressed = key == "obs" and self._compress
            if declared or is_compressed or not _holds_objects(step.get(key)):
                trees[key] = declared or _inferred(step, key)
        if self._save_obs_next and "obs_next" not in step and (obs := self._declared[0]):
            _declared("obs", Schema(obs))
        agents = np.shape(step.get("rew", 0))[1:]
        many = with_remedies(Field(agents, "float64"), set_by_first("step"))
        reward = many if np.prod(agents) > 1 else _REWARD
        return trees | {"rew": reward, "terminated": FLAG, "truncated": FLAG}

    def _allocate(self, trees: dict[str, Node], has_next: bool) -> _Columns:
        obs = trees.pop("obs", None) if has_next or self._compress else None
        plan = self._plan_that_fits(trees)
        if obs is None:
            return _Columns(plan, None, Batch())
        shared = Observations(Schema(obs), self.maxsize, self.buffer_num, self._compress, has_next)
        leaves = nester(Branch(dict.fromkeys(shared.keys, obs)))(range(len(shared.fields)))
        return _Columns(plan, shared, map_columns(leaves, lambda _, leaf: Column(shared, leaf)))

    def _plan_that_fits(self, trees: dict[str, Node]) -> Plan:
        plan = Plan(Branch(trees))
        sizes = {path: spec.nbytes for path, spec in plan.specs_by_path((self.maxsize,)).items()}
        require_memory(f"A buffer of {self.maxsize:,} steps", sizes, "Lower total_size.")
        return plan

    def _admit(
        self, columns: _Columns, given: dict[str, Any], envs: list[int], places: list[int]
    ) -> tuple[list[Write], Array, bool]:
        """Check a step and store its shared observations. Returns what is left to write, `done`,
        and whether any column is new.
        """
        plan, observations, meta = columns
        step = given | (conformed := _conformed(plan, given, len(envs)))
        step["done"] = done = step["terminated"] | step["truncated"]
        for key in ("act",) if observations else ("act", "obs", "obs_next"):
            if key not in conformed and key in meta.__dict__:  # raises unless their keys agree
                map_leaves(lambda *_: None, as_dicts(meta[key]), given.get(key, {}), path=key)
        writes: list[Write] = []
        is_new = list_writes(writes, meta, step, len(envs), self.maxsize, "")
        if observations is not None:
            observations.add(step["obs"], step.get("obs_next"), done, envs, places)
        return writes, done, is_new

    def _widened(self, old: _Columns, step: dict[str, Any]) -> _Columns | None:
        """New columns in which no undeclared dtype is too narrow for `step`, if any was."""
        assert isinstance(old.plan.tree, Branch)
        trees, shared = dict(old.plan.tree.children), old.observations
        if shared:
            trees["obs"] = shared.tree
        before, stored = dict(trees), leaves_of(as_dicts(old.meta))
        values = leaves_of({key: step.get(key) for key in ("obs", "obs_next", "act")})
        for key, declared in zip(_INFERRED, self._declared, strict=True):
            if key in trees and not declared:
                names = shared.keys if shared and key == "obs" else (key,)
                trees[key] = _wider_tree(trees[key], names, values, stored)
        if trees == before:
            return None
        observations: Any
        if shared and trees["obs"] != before["obs"]:
            plan, observations, _ = self._allocate(trees, "obs_next" in shared.keys)
            if self._plan:
                shared.copy_into(observations, old.meta.done)
        else:
            plain = {key: tree for key, tree in trees.items() if not (shared and key == "obs")}
            plan, observations = self._plan_that_fits(plain), shared

        def moved(path: str, column: Any) -> Any:
            if isinstance(column, Column):
                return Column(observations, column.leaf)
            is_wider = path in plan.fields and plan.fields[path] != old.plan.fields[path]
            return cast(path, column, plan.fields[path].dtype) if is_wider else column

        return _Columns(plan, observations, map_columns(old.meta, moved))

    def _stacks(self, slots: Array, depth: int) -> Array:
        """With a further axis for each step and those before it, unless `depth` is 1."""
        steps = [slots]
        for _ in range(depth - 1):
            steps.insert(0, self._moved(self.prev, steps[0]))
        return np.stack(steps, -1) if depth > 1 else slots

    @staticmethod
    def _moved(move: Any, slots: Array) -> Array:
        return np.reshape(move(slots.ravel()), slots.shape)


class _EnvBuffer(data.ReplayBuffer):  # type: ignore[misc]
    """Views of one env's part of each column."""

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("An env's own buffer is for reading: add(batch, buffer_ids) to the whole.")

    add = update = set_batch = dropnull = _refuse

    def reset(self, keep_statistics: bool = False) -> None:
        """New steps evict the old observations by age, not by slot, so all are dropped now."""
        super().reset(keep_statistics)
        for column in leaves_of(as_dicts(self._meta)).values():
            if isinstance(column, Column):
                column.indices[:] = -1

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is Tianshou's own buffer."""
        return object.__new__, (data.ReplayBuffer,), self.__dict__


def _part(slots: slice, _: str, column: Any) -> Any:
    is_shared = isinstance(column, Column)
    return Column(column.observations, column.leaf, slots) if is_shared else column[slots]


def _declared(name: str, declaration: Any, shares_frames: bool = False) -> Node | None:
    if declaration is None:
        return None
    for path, node in walk(tree := storable(name, declaration)):
        if isinstance(node, Branch) and node.is_tuple:
            raise StructureError(join(name, path), "a dict", "a tuple", "A Batch holds no tuples.")
        if isinstance(node, Field) and node.history is not None and not shares_frames:
            fix = "Frames are shared only in obs, and only if obs_next is stored too."
            raise StructureError(join(name, path), "a field without history=", brief(node), fix)
    return tree


def _inferred(step: dict[str, Any], key: str) -> Node:
    remedies = set_by_first("step", _INFERRED[key])

    def expand(part: Any) -> object:
        return part if isinstance(part, dict) else field_like("", part, remedies)

    tree = build_tree({key: step.get(key)}, expand)
    assert isinstance(tree, Branch)
    return tree.children[key]


def _holds_objects(value: Any) -> bool:
    return any(
        getattr(leaf, "dtype", None) == np.dtype(object) for leaf in leaves_of(value).values()
    )


def _wider_tree(
    tree: Node, names: tuple[str, ...], values: dict[str, Any], columns: dict[str, Any]
) -> Node:
    """`tree` with dtypes that hold both `values` and `columns`, under each of `names`."""
    paths = iter(fields_of(tree))

    def wider(field: Field) -> Field:
        path, dtype = next(paths), field.dtype
        places = [join(name, path) for name in names]
        new = {p: to_host(read_array(values[p], p)) for p in places if p in values}

        def stored() -> Iterator[Array]:
            for column in (columns[place] for place in places if place in columns):
                yield from column.chunks() if isinstance(column, Column) else [column]
            yield from new.values()

        for place, value in new.items():
            dtype = wider_dtype(place, dtype, field.shape, value, stored)
        return replaced(field, dtype=dtype)

    return map_fields(tree, wider)


def _plain_buffer(state: dict[str, Any]) -> Any:
    buffer = data.ReplayBuffer.__new__(data.ReplayBuffer)
    buffer.__dict__.update(state)
    return buffer


def _conformed(plan: Plan, step: dict[str, Any], count: int) -> dict[str, Any]:
    """The parts of a step that `plan` has, in arrays that the next call may overwrite."""
    leaves, nested = _scratch(plan, count)
    plan.write({key: step[key] for key in nested if key in step}, leaves)
    return nested


@functools.lru_cache(8)
def _scratch(plan: Plan, count: int) -> tuple[list[Array], dict[str, Any]]:
    leaves = [np.empty(*spec) for spec in plan.specs((count,))]
    return leaves, plan.nest(leaves)


def _count_step(child: Any, reward: Any, done: bool) -> Any:
    """`_update_state_pre_add`, whose usual case costs more there than all the rest of `add`."""
    state = child.__dict__
    if done or state["_ep_start_idx"] > state["_size"]:
        return child._update_state_pre_add(reward, done)
    child.last_index[0] = slot = state["_insertion_idx"]
    state["_insertion_idx"] = (slot + 1) % child.maxsize
    state["_size"] += state["_size"] < child.maxsize
    state["_ep_return"] += reward
    state["_ep_len"] += 1
    total = state["_ep_return"]
    return slot, type(total)(0), 0, state["_ep_start_idx"]
