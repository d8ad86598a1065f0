"""Demonstrations on disk, as a sequence of episodes and a source of batches."""

import functools
import operator
import os
import warnings
import weakref
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from obsbuf._arguments import fixed_arguments, flag, whole_number
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import Node
from obsbuf._datasets.collection import Collection
from obsbuf._datasets.episodes import Episode, finish_reading, nesting, read_episode, transitions
from obsbuf._datasets.errors import DemoError, listed, warn_of_ignored
from obsbuf._datasets.findings import UNSEEN_FLAGS
from obsbuf._datasets.inputs import input_paths
from obsbuf._datasets.options import FileName, Options, checked
from obsbuf._datasets.registry import READERS, PathReader, Reader
from obsbuf._datasets.source import DemoSource
from obsbuf._datasets.statistics import statistics_by_path
from obsbuf._device.names import resolve_device
from obsbuf._errors import warn
from obsbuf._memory.packing import Array
from obsbuf._steps.batch import Batch
from obsbuf._steps.calls import ReadCalls
from obsbuf._steps.declarations import fraction, random_state
from obsbuf._steps.plans import ReadPlan
from obsbuf._steps.reads import PadArgument, Read, ReadArgument, parse_read
from obsbuf._threads import delaying_exit

if TYPE_CHECKING:
    from obsbuf._datasets.dataset import Steps

_GAMMA = 0.99
_UNSET: Any = type("Unset", (int,), {"__repr__": lambda _: "True"})(1)  # `read` refuses a given one


@fixed_arguments(
    "paths", "options", "source", "device", "gamma", "n_step", "seed", *Options.__annotations__
)
class Demos(ReadCalls):
    """Episodes that stay on disk until they are asked for. Make one with `Demos.open`.

    Any thread or process may read: it survives a fork, and pickles as the names of its files.
    """

    _is_demos = True  # for `extend`, which cannot import this class

    def __init__(
        self,
        paths: list[Path],
        options: Options,
        device: str | None,
        gamma: float,
        seed: int,
        n_step: int = 1,
    ) -> None:
        self._load((paths, options, device, gamma, seed, n_step), None)

    def _load(self, arguments: tuple[Any, ...], only: Container[Path] | None) -> None:
        self._arguments: tuple[Any, ...] = (*arguments, 1)[:6]  # older pickles have no n_step
        paths, options, _, self._gamma, *_ = arguments
        with delaying_exit():
            from obsbuf._datasets.loading import load

            collection, self._handles = load(paths, options, only=only)
        self._sharers: weakref.WeakSet[Demos] = weakref.WeakSet()  # those open on these handles
        self._handed_out: weakref.WeakSet[Episode] = weakref.WeakSet()
        self._hold(collection, None)

    def _hold(self, collection: Collection, numbers: list[int] | None) -> None:
        """`numbers` are those that a selection's episodes have in the files."""
        self._collection, self._numbers = collection, numbers
        self._sharers.add(self)
        self._has_unseen_flags = UNSEEN_FLAGS in self._collection.findings.notes
        # Not `cached_property`, whose lock a fork in another thread would leave held on 3.11.
        self._schema = functools.cache(functools.partial(_schema_of, self._collection))
        self._nest = functools.cache(functools.partial(nesting, self._collection))
        self._steps = self._collection.steps
        self._draw_in(os.getpid())

    def _draw_in(self, opener: int | None) -> None:
        """Only that process gets the seed's own stream."""
        device, gamma, seed, n_step = self._arguments[2:]
        arguments = self._collection, device, n_step, gamma, seed, opener
        self._made_source = functools.cache(functools.partial(DemoSource, *arguments))

    @classmethod
    def open(
        cls,
        source: FileName | Sequence[FileName],
        *,
        device: Any = "cpu",
        n_step: int = 1,
        gamma: float = _GAMMA,
        seed: int | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """Open a file, a folder or a list of them, in whichever format it has.

        Args:
            device: Where batches arrive, as tensors; None gives NumPy arrays.
            n_step: The most steps that a sampled transition covers. Any flag ends it sooner.
            gamma: The discount of each of them.
            seed: Makes sampling repeatable in this process. Any other draws a stream of its own.
            options: How to read the file and what to make of it, such as `mapping` and `fields`.

        Raises:
            DemoError: It cannot be read. The message names the cause.
            ContractError: The data does not fit `obs=` or `action=`.
        """
        options = checked(options)
        if mapping := options.get("mapping"):
            options["mapping"] = Path(mapping).absolute()
        place = None if device is None else resolve_device(device)
        paths, gamma = input_paths(source), fraction("gamma", gamma)
        n_step = whole_number("n_step", n_step, least=1)
        demos = cls(paths, options, place, gamma, random_state(seed), n_step)
        collection = demos._collection
        users = ("terminated", "reward") if n_step > 1 else ("terminated",)
        if gamma != _GAMMA and collection.steps and not collection.typical.of(*users):
            fix = "without terminated there is no discount, and terminated=False fills that in"
            collection.findings.ignored.append(f"gamma has no effect, as {fix}")
        warn_of_ignored(collection.findings.ignored)
        if faults := collection.findings.faults:
            titles = listed(fault.title for fault in faults)
            warnings.warn(f"Skipped {titles}; `skipped` has the reasons.", stacklevel=2)
        return demos

    @staticmethod
    def register(name: str, reader: Reader, *, path: bool = False) -> None:
        """Add a format. Given an `h5py.File`, `reader` gives a dict for each episode, or None.

        With `path`, it is given the `Path` of each input instead, which may be any file or folder.
        """
        READERS[name] = PathReader(reader) if flag("path", path) else reader

    @property
    def format(self) -> str:
        return self._collection.format

    @property
    def schema(self) -> Schema | None:
        """That of one observation, or None if the file has no observations."""
        return self._schema("obs")

    @property
    def action_schema(self) -> Schema | None:
        return self._schema("action")

    @property
    def steps(self) -> int:
        """The number of actions."""
        return self._steps

    @property
    def metadata(self) -> dict[str, Any]:
        """The file's attributes, and its sidecar."""
        return self._collection.metadata

    @property
    def warnings(self) -> list[str]:
        """What was assumed, left out or found stale."""
        return self._collection.findings.warnings

    @property
    def skipped(self) -> list[str]:
        """Each episode that `skip_bad` left out, with the reason."""
        return self._collection.findings.skipped

    def __len__(self) -> int:
        return len(self._collection.episodes)

    @delaying_exit()
    def __getitem__(self, index: int) -> Episode:
        episode = read_episode(self._open().episodes[operator.index(index)], self._nest())
        self._handed_out.add(episode)
        return episode

    def __iter__(self) -> Iterator[Episode]:
        return (self[index] for index in range(len(self)))

    def select(self, episodes: Iterable[int]) -> Self:
        """The episodes with these numbers, in this order, as demonstrations of their own.

        They draw a random stream of their own, and the files stay open until all are closed.
        """
        whole, numbers = self._open(), _episode_numbers(episodes, len(self))
        paths, options, device, gamma, seed, n_step = self._arguments
        part = object.__new__(type(self))
        vars(part).update(vars(self))
        part._arguments = paths, options, device, gamma, random_state(seed, *numbers), n_step
        in_files = [(self._numbers or range(len(self)))[number] for number in numbers]
        part._hold(replace(whole, episodes=[whole.episodes[n] for n in numbers]), in_files)
        return part

    @delaying_exit()
    def stats(self, paths: str | Iterable[str] = ("action", "obs")) -> dict[str, dict[str, Array]]:
        """The `mean`, `std`, `min`, `max`, `q01` and `q99` of each field at or below these paths.

        They are over all steps, in float64 and in the stored units. Each has the shape of one
        item, or for camera frames is `(C,)`. No other field is read.
        """
        return statistics_by_path(self._open(), [paths] if isinstance(paths, str) else paths)

    def sample(
        self,
        batch_size: int,
        *,
        next_obs: bool = _UNSET,
        read: ReadArgument = None,
        pad: PadArgument = False,
        from_start: bool = False,
    ) -> Batch:
        """Draw steps uniformly, with replacement. The last three options are a buffer's.

        A step with no stored successor is left out, unless `next_obs` is False, or `read` does not
        ask for it at offset 0.
        """
        size = whole_number("batch_size", batch_size, least=1)
        return self._sample(size, _parse(read, pad, from_start, None, next_obs, None))

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        next_obs: bool = _UNSET,
        pad: bool = False,
        obs_length: int | None = None,
        read: ReadArgument = None,
    ) -> Batch:
        """Draw runs of `length` steps, each within one episode.

        Args:
            pad: Let a run start at any step. Past the end it repeats the last, with `weight` 0.
            obs_length: Read only the first observations of each run, as action chunks need.
            read: A list of the paths to gather, in place of `next_obs` and `obs_length`.
        """
        size = whole_number("batch_size", batch_size, least=1)
        length = whole_number("length", length, least=1)
        return self._sample(size, _parse(read, pad, False, length, next_obs, obs_length))

    def dataset(
        self,
        length: int | None = None,
        *,
        next_obs: bool = _UNSET,
        pad: PadArgument = False,
        obs_length: int | None = None,
        read: ReadArgument = None,
        from_start: bool = False,
    ) -> "Steps":
        """A torch `Dataset` of each step, or each run of `length` steps, that could be drawn."""
        from obsbuf._datasets.dataset import Steps

        wish = _parse(read, pad, from_start, length, next_obs, obs_length)
        return Steps(
            self._source().count(self._plan(wish).fit), functools.partial(self._items, wish)
        )

    def _source(self) -> DemoSource:
        self._open()
        return self._made_source()

    def _plan(self, read: Read) -> ReadPlan:
        plan = self._source().plan(read)
        self._warn_of_unseen_flags(plan.fit.needs_successor)
        return plan

    def _sample(self, size: int, read: Read) -> Batch:
        self._plan(read)
        return super()._sample(size, read)

    def _items(self, read: Read, numbers: Array) -> list[dict[str, Any]]:
        plan = (source := self._source()).plan(read)
        arrays = [np.empty(*spec) for spec in plan.specs(len(numbers)).values()]
        indices = source.nth(plan.fit, numbers)
        source.fill(arrays, plan, indices, np.ones(len(numbers), np.float32))
        items = []
        for row in range(len(numbers)):
            parts = zip(
                Batch.__dataclass_fields__, plan.build([a[row, ...] for a in arrays]), strict=True
            )
            items.append({name: part for name, part in parts if part is not None})
        if "task" in plan.parts:  # a `DataLoader` cannot collate None
            for item, task in zip(items, source.tasks(plan, indices, missing=""), strict=True):
                item["task"] = task
        return items

    def _transitions(
        self, extras: Node | None = None, obs: Node | None = None
    ) -> Iterator[dict[str, Any]]:
        """For `extend`: every step that has a successor, in order and in bounded pieces."""
        collection = self._open()
        self._warn_of_unseen_flags(True)
        least = 1 + collection.typical.lacks_last_obs
        if all(episode.steps < least for episode in collection.episodes):
            warn("obsbuf: nothing was added, as no step has a successor.")
        pieces = transitions(collection, extras, obs)
        return iter(delaying_exit()(lambda: next(pieces, None)), None)

    def _warn_of_unseen_flags(self, needs_successors: bool) -> None:
        if self._has_unseen_flags and needs_successors:
            warn(f"obsbuf: a flag is never seen: {UNSEEN_FLAGS}.")
            self._has_unseen_flags = False

    @property
    def _batch_gamma(self) -> float | None:
        """What a `Mixture` compares. Without `terminated`, batches have no discount."""
        has_discount = self._steps and "terminated" in self._collection.typical.columns
        return self._gamma if has_discount else None

    def _open(self) -> Collection:
        if self not in self._sharers:
            raise DemoError("The demonstrations are closed.")
        return self._collection

    def close(self) -> None:
        """Close the files. Episodes and batches that were handed out stay valid."""
        self._sharers.discard(self)
        if not self._sharers:
            for episode in list(self._handed_out):
                finish_reading(episode)
            self._handles.close()
        self._made_source.cache_clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        self._open()
        readers = {name: reader for name, reader in READERS.items() if name == self.format}
        return _reopen, (type(self), self._arguments, readers, self._handles.stamps, self._numbers)

    def __repr__(self) -> str:
        return f"<Demos: {len(self):,} {self.format} episodes of {self.steps:,} steps in all>"


def _schema_of(collection: Collection, role: str) -> Schema | None:
    return Schema(tree) if (tree := collection.tree(role)) else None


def _episode_numbers(episodes: Iterable[int], count: int) -> list[int]:
    numbers = []
    for number in episodes:
        if isinstance(number, bool | np.bool_) or "bool" in str(getattr(number, "dtype", "")):
            raise TypeError("select: expected numbers, found a mask. Pass np.flatnonzero(mask).")
        if not -count <= (number := operator.index(number)) < count:
            raise IndexError(f"select: there is no episode {number} among {count:,}.")
        numbers.append(number % count)
    return numbers


def _reopen(
    kind: type[Demos],
    arguments: Any,
    readers: dict[str, Reader],
    stamps: Any,
    numbers: list[int] | None = None,
) -> Demos:
    READERS.update(readers)
    demos = kind.__new__(kind)
    demos._load(arguments, stamps)
    if demos._handles.stamps != stamps:
        raise DemoError("The files have changed since they were opened. Open them again.")
    if numbers is not None:
        whole = demos._collection
        demos._hold(replace(whole, episodes=[whole.episodes[n] for n in numbers]), numbers)
    demos._draw_in(None)
    return demos


def _parse(
    read: ReadArgument,
    pad: PadArgument,
    from_start: bool,
    length: int | None,
    next_obs: bool,
    obs_length: int | None,
) -> Read:
    if read is not None and (next_obs is not _UNSET or obs_length is not None):
        name = "obs_length" if next_obs is _UNSET else "next_obs"
        raise ValueError(f"{name}: it cannot go with `read`, which names all that is gathered.")
    next_obs = next_obs is _UNSET or flag("next_obs", next_obs)
    if length is None:
        if obs_length is not None or (read is None and flag("pad", pad)):
            raise ValueError("pad and obs_length are for sequences: give a length, or `read`.")
        wish = parse_read(read, pad, from_start)
        return wish if next_obs else wish._replace(next_obs=False)
    wish = parse_read(read, False, from_start, length)
    if (
        obs_length is not None
        and (obs_length := whole_number("obs_length", obs_length, least=1)) > length
    ):
        raise ValueError(f"obs_length: expected at most the length, {length}, found {obs_length}.")
    return wish._replace(pad=flag("pad", pad), next_obs=next_obs, obs_length=obs_length)
