"""Demonstrations on disk, as a sequence of episodes and a source of batches."""

import functools
import itertools
import operator
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from obsbuf._arguments import fixed_arguments, flag, whole_number
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import Node
from obsbuf._datasets.collection import Collection
from obsbuf._datasets.episodes import Episode, nesting, read_episode, transitions
from obsbuf._datasets.errors import DemoError, listed, warn_of_ignored
from obsbuf._datasets.findings import UNSEEN_FLAGS
from obsbuf._datasets.inputs import input_paths
from obsbuf._datasets.options import FileName, Options, checked
from obsbuf._datasets.registry import READERS, Reader
from obsbuf._datasets.roles import ROLES
from obsbuf._datasets.sampling import Reading, Sampler
from obsbuf._device.names import resolve_device
from obsbuf._device.outgoing import BatchTransfer
from obsbuf._device.transfer import staging_for
from obsbuf._memory.limits import require_memory
from obsbuf._memory.packing import Array
from obsbuf._steps.batch import Batch
from obsbuf._steps.declarations import fraction, random_state
from obsbuf._threads import delaying_exit

if TYPE_CHECKING:
    from obsbuf._datasets.dataset import Steps

_ABSENT: dict[str, Any] = dict.fromkeys((*ROLES, "discount"))
_GAMMA = 0.99
_COPIES = itertools.count()  # so that no two unpickled copies draw the same stream


@fixed_arguments("paths", "options", "source", "device", "gamma", "seed", *Options.__annotations__)
class Demos:
    """Episodes that stay on disk until they are asked for. Make one with `Demos.open`.

    Any thread or process may read: it survives a fork, and pickles as the names of its files.
    """

    _is_demos = True  # for `extend`, which cannot import this class

    def __init__(
        self, paths: list[Path], options: Options, device: str | None, gamma: float, seed: int
    ) -> None:
        self._arguments = paths, options, device, gamma, seed
        self._device, self._gamma, self._seed = device, gamma, seed
        with delaying_exit():
            from obsbuf._datasets.loading import load

            self._collection, self._handles = load(paths, options)
        self._streams = {os.getpid(): np.random.default_rng(seed)}
        self._transfer: tuple[object, BatchTransfer] | None = None
        self._has_unseen_flags = UNSEEN_FLAGS in self._collection.findings.notes
        # Not `cached_property`, whose lock a fork in another thread would leave held on 3.11.
        self._schema = functools.cache(functools.partial(_schema_of, self._collection))
        self._nest = functools.cache(functools.partial(nesting, self._collection))
        self._sampler = functools.cache(functools.partial(Sampler, self._collection))
        self._staging = functools.cache(functools.partial(staging_for, device))
        self._steps = self._collection.steps

    @classmethod
    def open(
        cls,
        source: FileName | Sequence[FileName],
        *,
        device: Any = "cpu",
        gamma: float = _GAMMA,
        seed: int | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """Open a file, a folder or a list of them, in whichever format it has.

        Args:
            device: Where batches arrive, as tensors; None gives NumPy arrays.
            gamma: The `discount` of steps that did not terminate.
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
        demos = cls(paths, options, place, gamma, random_state(seed))
        collection = demos._collection
        if gamma != _GAMMA and collection.steps and not collection.typical.of("terminated"):
            fix = "without terminated there is no discount, and terminated=False fills that in"
            collection.findings.ignored.append(f"gamma has no effect, as {fix}")
        warn_of_ignored(collection.findings.ignored)
        if faults := collection.findings.faults:
            titles = listed(fault.title for fault in faults)
            warnings.warn(f"Skipped {titles}; `skipped` has the reasons.", stacklevel=2)
        return demos

    @staticmethod
    def register(name: str, reader: Reader) -> None:
        """Add a format. Given an `h5py.File`, `reader` gives a dict for each episode, or None."""
        READERS[name] = reader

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
        return read_episode(self._open().episodes[operator.index(index)], self._nest())

    def __iter__(self) -> Iterator[Episode]:
        return (self[index] for index in range(len(self)))

    def sample(self, batch_size: int, *, next_obs: bool = True) -> Batch:
        """Draw steps uniformly, with replacement.

        A step with no stored successor is left out, unless `next_obs` is False.
        """
        return self._draw(batch_size, _reading(None, next_obs))

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        next_obs: bool = True,
        pad: bool = False,
        obs_length: int | None = None,
    ) -> Batch:
        """Draw runs of `length` steps, each within one episode.

        Args:
            pad: Let a run start at any step. Past the end it repeats the last, with `weight` 0.
            obs_length: Read only the first observations of each run, as action chunks need.
        """
        length = whole_number("length", length, least=1)
        return self._draw(batch_size, _reading(length, next_obs, pad, obs_length))

    def dataset(
        self,
        length: int | None = None,
        *,
        next_obs: bool = True,
        pad: bool = False,
        obs_length: int | None = None,
    ) -> "Steps":
        """A torch `Dataset` of every step, or of every run of `length` steps."""
        from obsbuf._datasets.dataset import Steps

        reading = _reading(length, next_obs, pad, obs_length)
        self._open()
        self._warn_of_unseen_flags(reading.next_obs, stacklevel=3)
        return Steps(self._sampler().count(reading), functools.partial(self._items, reading))

    def _draw(self, batch_size: int, reading: Reading) -> Batch:
        self._open()
        size = whole_number("batch_size", batch_size, least=1)
        self._warn_of_unseen_flags(reading.next_obs, stacklevel=4)
        sampler, pid = self._sampler(), os.getpid()
        specs, key = sampler.layout(reading, size), (reading, size, pid)
        if (kept := self._transfer) is None or kept[0] != key:
            sizes = {path: spec.nbytes for path, spec in specs.items()}
            require_memory("The batch", sizes, "Draw fewer steps.")
            transfer = BatchTransfer(specs, self._device, self._staging())
            kept = self._transfer = key, transfer
        if pid not in self._streams:
            self._streams[pid] = np.random.default_rng(random_state(self._seed, pid, next(_COPIES)))
        numbers = self._streams[pid].integers(sampler.count(reading), size=size)
        with delaying_exit():
            leaves = kept[1].send(functools.partial(sampler.fill, reading, numbers, self._gamma))()
        return Batch(**_ABSENT | self._nest()(dict(zip(specs, leaves, strict=True))))

    @delaying_exit()
    def _items(self, reading: Reading, numbers: Array) -> list[dict[str, Any]]:
        self._open()
        specs = self._sampler().layout(reading, len(numbers))
        arrays = {path: np.empty(*spec) for path, spec in specs.items()}
        self._sampler().fill(reading, numbers, self._gamma, list(arrays.values()))
        return [
            self._nest()({path: array[i, ...] for path, array in arrays.items()})
            for i in range(len(numbers))
        ]

    def _transitions(self, extras: Node | None = None) -> Iterator[dict[str, Any]]:
        """For `extend`: every step that has a successor, in order and in bounded pieces."""
        collection = self._open()
        self._warn_of_unseen_flags(True, stacklevel=5)
        least = 1 + collection.typical.lacks_last_obs
        if all(episode.steps < least for episode in collection.episodes):
            warnings.warn("obsbuf: nothing was added, as no step has a successor.", stacklevel=4)
        pieces = transitions(collection, extras)
        return iter(delaying_exit()(lambda: next(pieces, None)), None)

    def _warn_of_unseen_flags(self, needs_successors: bool, stacklevel: int) -> None:
        if self._has_unseen_flags and needs_successors:
            warnings.warn(f"obsbuf: a flag is never seen: {UNSEEN_FLAGS}.", stacklevel=stacklevel)
            self._has_unseen_flags = False

    @property
    def _batch_gamma(self) -> float | None:
        """What a `Mixture` compares. Without `terminated`, batches have no discount."""
        has_discount = self._steps and "terminated" in self._collection.typical.columns
        return self._gamma if has_discount else None

    def _open(self) -> Collection:
        if self._handles.is_closed:
            raise DemoError("The demonstrations are closed.")
        return self._collection

    def close(self) -> None:
        """Close the files. Episodes and batches that were handed out stay valid."""
        self._handles.close()
        self._transfer = None
        self._sampler.cache_clear()
        self._staging.cache_clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        self._open()
        readers = {name: reader for name, reader in READERS.items() if name == self.format}
        return _reopen, (type(self), self._arguments, readers, self._handles.stamps)

    def __repr__(self) -> str:
        return f"<Demos: {len(self):,} {self.format} episodes of {self.steps:,} steps in all>"


def _schema_of(collection: Collection, role: str) -> Schema | None:
    return Schema(tree) if (tree := collection.tree(role)) else None


def _reopen(kind: type[Demos], arguments: Any, readers: dict[str, Reader], stamps: Any) -> Demos:
    READERS.update(readers)
    demos = kind(*arguments)
    if demos._handles.stamps != stamps:
        raise DemoError("The files have changed since they were opened. Open them again.")
    demos._streams.clear()
    return demos


def _reading(
    length: int | None, next_obs: bool, pad: bool = False, obs_length: int | None = None
) -> Reading:
    next_obs, pad = flag("next_obs", next_obs), flag("pad", pad)
    if length is None and (pad or obs_length is not None):
        raise ValueError("pad and obs_length are for sequences: give a length.")
    length = None if length is None else whole_number("length", length, least=1)
    if obs_length is not None and whole_number("obs_length", obs_length, least=1) > (length or 1):
        raise ValueError(f"obs_length: expected at most the length, {length}, found {obs_length}.")
    return Reading(length, next_obs, pad, obs_length)
