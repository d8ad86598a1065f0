"""The replay buffer."""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from obsbuf._arguments import autoreset_name, fixed_arguments, flag, whole_number
from obsbuf._contract.schema import Schema, as_schema
from obsbuf._contract.tree import fields_of
from obsbuf._device.names import resolve_device
from obsbuf._errors import DeviceError, DTypeError, brief, warn
from obsbuf._files.atomic import replacing_hdf5
from obsbuf._files.library import using_h5py
from obsbuf._memory.packing import Array
from obsbuf._memory.private import is_at_work, is_rerunning_the_script
from obsbuf._replay import bulk, saved, saving
from obsbuf._replay.adding import AddCall, update_plan
from obsbuf._replay.device import DeviceStorage
from obsbuf._replay.host import HostStorage
from obsbuf._replay.records import Records
from obsbuf._replay.settings import Settings, parts_of
from obsbuf._replay.shared import SharedStorage, Writer
from obsbuf._replay.storage import Storage
from obsbuf._steps.batch import Batch
from obsbuf._steps.calls import ReadCalls
from obsbuf._steps.columns import Step
from obsbuf._steps.declarations import REWARD, env_numbers, fraction, random_state, storable
from obsbuf._steps.indices import read_indices
from obsbuf._steps.priorities import Prioritized, read_priorities, uniform_error
from obsbuf._steps.reads import PadArgument, Read, ReadArgument, parse_read

if TYPE_CHECKING:
    from torch.utils.data import IterableDataset

_SAVED_OPTIONS = ("capacity", "num_envs", "n_step", "gamma", "autoreset_mode", "compress", "shared")
_CHECKS: dict[str, Any] = {"gamma": fraction, "compress": flag, "shared": flag}
_CHECKS |= dict.fromkeys(("capacity", "num_envs", "n_step"), partial(whole_number, least=1))
_AS_SAVED: Any = type("AsSaved", (), {"__repr__": lambda _: "<as saved>"})()


@fixed_arguments()
class ReplayBuffer(AddCall, ReadCalls):
    """The newest transitions of `num_envs` envs, checked on the way in.

    An `obs` whose bytes equal that env's previous `next_obs` is stored once, and so is each frame
    of a field with `history=`. Any thread may add or sample at any time.

    Args:
        capacity: Transitions over all envs, rounded up to a whole number for each.
        obs, action, reward: One env's value, as a schema, a field or a space.
        extras: Likewise, for further data of each step.
        num_envs: The leading axis of every argument of `add`.
        device: Where batches arrive, as tensors. With `None` they are NumPy arrays.
        storage: Where the steps live: `"cpu"`, a GPU, which keeps both observations whole, or the
            `Path` of a new file or of a folder.
        n_step: The most steps that a sampled transition covers.
        gamma: The discount of each of them.
        sampler: `Prioritized(...)`, or None to sample uniformly.
        shared: Lets other processes add and sample. The buffer then pickles as a handle.
        autoreset_mode: The vector env's. With `"NextStep"`, the row after an end is dropped.
        seed: Makes sampling repeatable.
        compress: Stores the frames of `obs` compressed, without loss. No result changes.

    Raises:
        MemoryError: The buffer, once full, would not fit in the memory available now. What
            compressed frames will take is not known yet, and is checked as they come.
    """

    def __init__(
        self,
        capacity: int,
        *,
        obs: Any,
        action: Any,
        reward: Any = REWARD,
        extras: Any = None,
        num_envs: int = 1,
        device: Any = "cpu",
        storage: Any = "cpu",
        n_step: int = 1,
        gamma: float = 0.99,
        sampler: Prioritized | None = None,
        shared: bool = False,
        autoreset_mode: Any = "SameStep",
        seed: int | None = None,
        compress: bool = False,
    ) -> None:
        if not isinstance(sampler, Prioritized | None):
            raise TypeError(f"sampler: expected Prioritized(...) or None, found {brief(sampler)}.")
        declared = {"obs": obs, "action": action, "reward": reward}
        schemas: dict[str, Schema | None] = {k: as_schema(part) for k, part in declared.items()}
        schemas["extras"] = None if extras is None else as_schema(extras)
        envs = whole_number("num_envs", num_envs, least=1)
        settings = Settings(
            parts={name: storable(name, part) for name, part in parts_of(schemas).items()},
            has_extras=extras is not None,
            envs=envs,
            capacity=-(-whole_number("capacity", capacity, least=1) // envs),
            n_step=whole_number("n_step", n_step, least=1),
            gamma=fraction("gamma", gamma),
            drops_reset_rows=autoreset_name(autoreset_mode) == "NextStep",
            alpha_and_eps=None if sampler is None else (sampler.alpha, sampler.eps),
            device=None if device is None else resolve_device(device),
            compress=flag("compress", compress),
        )
        _require_summable(settings)
        state, shared = random_state(seed), flag("shared", shared)
        self.__setstate__((schemas, settings, sampler, shared, _storage(settings, storage, shared)))
        self._open().random = state
        self._reset_max_mass()
        self._mimics_the_parents = is_rerunning_the_script()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._schemas: dict[str, Schema | None] = state[0]
        self._settings: Settings = state[1]
        self._sampler: Prioritized | None = state[2]
        self._shared: bool = state[3]
        self._storage: Storage | None = state[4]
        self._mimics_the_parents = False

    def __getstate__(self) -> tuple[Any, ...]:
        if not self._shared:
            raise TypeError(
                "This ReplayBuffer lives in one process, and cannot be pickled or copied. Pass "
                "shared=True to use it from several, or call `save` to keep its steps."
            )
        return self._schemas, self._settings, self._sampler, True, self._open()

    def __deepcopy__(self, memo: object) -> Self:
        raise TypeError("A ReplayBuffer cannot be copied. Use `save` and `load`, or `extend`.")

    def _add(self, step: object, envs: Iterable[int] | None, priority: Any, keep: Any) -> None:
        lanes = None if envs is None else env_numbers(envs, self._settings.envs)
        self._open().add(step, lanes, priority, keep)

    def extend(
        self,
        obs: Any,
        action: Any = None,
        reward: Any = None,
        next_obs: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        *,
        extras: Any = None,
    ) -> None:
        """Add many steps, in order, as an env of their own, so that no running episode is cut.

        Pass the arguments of `add` with a row for each step. Or pass one source: another buffer,
        demonstrations, a `Batch`, a dict of those arguments, or an iterable of batches or dicts.
        The other arguments then give one step's value for whatever the source lacks.
        """
        values = Step(obs, next_obs, terminated, truncated, reward, action, extras)
        storage, settings, added = self._open(), self._settings, 0
        for steps, firsts in bulk.pieces_of(values._asdict(), settings):
            if len(firsts):
                oldest, count = storage.spans()[-1]
                firsts[0] |= oldest == count
                storage.extend(steps, firsts, settings.envs)
                added += len(firsts)
        if added and getattr(obs, "_is_demos", False):  # whose last episode may have no flag
            storage.cut(settings.envs)
        if (kept := int(np.diff(storage.spans()[-1])[0])) < added:
            message = f"obsbuf: only the last {kept:,} of these {added:,} steps fit the capacity."
            warn(f"{message} To keep all, use a second buffer and a Mixture.")

    def dataset(
        self,
        batch_size: int,
        *,
        length: int | None = None,
        read: ReadArgument = None,
        pad: PadArgument = False,
        from_start: bool = False,
    ) -> "IterableDataset[Batch]":
        """Batches without end, for `DataLoader(..., batch_size=None)`. Workers need `shared`."""
        from obsbuf._replay.dataset import Batches

        if (device := self._settings.device) not in (None, "cpu"):
            raise DeviceError("device", "cpu", device, "For batches on a device, use `prefetch`.")
        size = whole_number("batch_size", batch_size, least=1)
        self._plan(wish := parse_read(read, pad, from_start, length))
        return Batches(self, size, wish)

    def newest(self) -> Any:
        """The index of each env's newest step; -1, which is no index, if it has none."""
        return self._open().newest()

    def update(
        self,
        index: Any,
        *,
        action: Any = None,
        reward: Any = None,
        extras: Any = None,
        mask: Any = None,
    ) -> None:
        """Write new values to the steps of `index`, which may have any shape.

        Each value has that shape first, and is checked as in `add`. `extras` may name only some of
        its keys. Evicted steps are passed over, and so are those where `mask` is False. Of repeated
        indices, the last counts.

        Raises:
            ContractError: A value does not fit, or an index is not this buffer's. Nothing changed.
            ValueError: The buffer is shared.
        """
        storage = self._open()
        if self._shared:
            raise ValueError(
                "A buffer with shared=True cannot be updated, as another process could read half "
                "an update. Leave that option out, and add from the learner's process."
            )
        given = {"action": action, "reward": reward, "extras": extras, "mask": mask}
        given = {name: value for name, value in given.items() if value is not None}
        storage.update(read_indices(index), update_plan(self._settings, given), given)

    def update_priorities(self, index: Any, priorities: Any) -> None:
        """Give the steps of `batch.index` new priorities. Those evicted since are passed over.

        Raises:
            ValueError: A priority is negative, NaN or infinite. None is applied.
        """
        if (sampler := self._sampler) is None:
            raise uniform_error()
        self._open().prioritize(*read_priorities(index, priorities), sampler._alpha, sampler._eps)

    def writer(self, envs: Iterable[int] | None = None) -> Writer:
        """A picklable writer that owns `envs`, or all of them, and starts a new episode in each.

        Raises:
            RuntimeError: One of them has a writer already. So may its first `add`.
        """
        if not (isinstance(storage := self._open(), SharedStorage) and self._shared):
            raise ValueError("A writer needs a buffer with shared=True. Threads can call `add`.")
        lanes = env_numbers(range(self.num_envs) if envs is None else envs, self.num_envs)
        storage.take((writer := Writer(storage, lanes))._claim, lanes)
        return writer

    def clear(self) -> None:
        """Forget every step and priority. No earlier index is used again."""
        self._open().clear()
        self._reset_max_mass()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the steps, priorities and random state to an HDF5 file, in place of any old one."""
        storage = self._open()
        if self._mimics_the_parents and not is_at_work():
            warn(
                "obsbuf: a child process did not save the buffer that it made on importing the "
                "script, as that would replace the parent's file. Make the buffer, and install "
                'handlers, under `if __name__ == "__main__":`.'
            )
            return
        with storage.paused(), replacing_hdf5(path) as (file, check):
            saving.write(file, storage, self._header(), check)

    def _header(self) -> dict[str, Any]:
        settings, sampler, storage = self._settings, self._sampler, self._open()
        return {name: s and json.loads(s.to_json()) for name, s in self._schemas.items()} | {
            "capacity": self.capacity,
            "num_envs": settings.envs,
            "n_step": settings.n_step,
            "gamma": settings.gamma,
            "autoreset_mode": "NextStep" if settings.drops_reset_rows else "SameStep",
            "sampler": sampler and {k: getattr(sampler, k) for k in ("alpha", "beta", "eps")},
            "device": settings.device,
            "storage": storage._device if isinstance(storage, DeviceStorage) else "cpu",
            "shared": self._shared,
            "compress": settings.compress,
        }

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: Any = _AS_SAVED,
        storage: Any = _AS_SAVED,
        shared: bool = _AS_SAVED,
        capacity: int = _AS_SAVED,
        num_envs: int = _AS_SAVED,
        n_step: int = _AS_SAVED,
        gamma: float = _AS_SAVED,
        compress: bool = _AS_SAVED,
    ) -> Self:
        """A buffer that goes on as the saved one would have.

        The options are as they were saved, but a buffer that was in a file is loaded into memory,
        and one that was on a GPU follows `device`. A smaller `capacity` keeps the newest steps.
        With another `num_envs`, the episodes are shared out among the envs, and get new indices.

        Raises:
            ValueError: The file is damaged, or is not a saved buffer.
            DeviceError: A device does not exist here. Pass another.
        """
        given = {"capacity": capacity, "num_envs": num_envs, "n_step": n_step, "gamma": gamma}
        given |= {"compress": compress, "shared": shared}
        # Checked first, or they would read as damage.
        changes = {n: _CHECKS[n](n, value) for n, value in given.items() if value is not _AS_SAVED}
        with using_h5py(), saved.opened(path) as file:
            header = file.header
            if storage is _AS_SAVED:
                follows = header["storage"] != "cpu" and device is not _AS_SAVED
                storage = (device or "cpu") if follows else header["storage"]
            options: dict[str, Any] = {name: header[name] for name in _SAVED_OPTIONS}
            if not isinstance(storage, os.PathLike) and str(storage).partition(":")[0] != "cpu":
                options["compress"] = False
            buffer = cls(
                **(options | file.schemas | changes),
                sampler=header["sampler"] and Prioritized(**header["sampler"]),
                device=header["device"] if device is _AS_SAVED else device,
                storage=storage,
            )
            try:
                saving.restore(file, buffer._open())
            except BaseException:
                buffer.close()
                raise
        return buffer

    def _transitions(self) -> Iterator[dict[str, Any]]:
        """What `extend` reads."""
        storage, settings = self._open(), self._settings
        read = storage.reader(settings.columns)
        for lane, span in enumerate(storage.spans()):
            for number, columns in enumerate(bulk.read_lane(storage, read, lane, span)):
                columns["first"][0] |= number == 0
                piece = Step(*settings.step_of(columns))._asdict() | {"first": columns["first"]}
                yield piece if settings.has_extras else piece | {"extras": None}

    def _require_known(self, indices: Array) -> None:
        self._open().require_stored(indices, or_evicted=True)

    def _sample(self, size: int, read: Read) -> Batch:  # as the base does, in two calls fewer
        storage, sampler = self._storage, self._sampler
        storage = self._open() if storage is None else storage
        return storage.sample(size, read, 0.0 if sampler is None else sampler._beta)

    @property
    def _beta(self) -> float:
        return 0.0 if self._sampler is None else self._sampler._beta

    def _reset_max_mass(self) -> None:
        sampler = self._sampler
        self._open().max_mass = 1.0 if sampler is None else (1 + sampler.eps) ** sampler.alpha

    def _open(self) -> Storage:
        if self._storage is None:
            raise ValueError("The buffer is closed.")
        return self._storage

    _source = _open

    def __len__(self) -> int:
        return 0 if self._storage is None else len(self._storage)

    @property
    def capacity(self) -> int:
        """The most transitions that it holds, after rounding up. `len` is how many it has."""
        return self._settings.capacity * self._settings.envs

    @property
    def num_envs(self) -> int:
        return self._settings.envs

    @property
    def n_step(self) -> int:
        """May be assigned, and then holds from the next draw. Other processes keep their own."""
        return self._settings.n_step

    @n_step.setter
    def n_step(self, value: int) -> None:
        self._change_returns(n_step=whole_number("n_step", value, least=1))

    @property
    def gamma(self) -> float:
        """May be assigned, as `n_step` may."""
        return self._settings.gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._change_returns(gamma=fraction("gamma", value))

    _batch_gamma = gamma  # what a `Mixture` compares

    def _change_returns(self, **change: Any) -> None:
        with (storage := self._open()).paused():
            if (settings := dataclasses.replace(self._settings, **change)) != self._settings:
                _require_summable(settings)
                storage.change_returns(settings)
                self._settings = settings

    @property
    def compress(self) -> bool:
        return self._settings.compress

    @property
    def sampler(self) -> Prioritized | None:
        """Set its `beta` to anneal the weights."""
        return self._sampler

    @property
    def nbytes(self) -> int:
        """The memory of every slot, filled or not, and of compressed or unshared frames so far."""
        return 0 if self._storage is None else self._storage.nbytes

    def close(self) -> None:
        """Let go of the storage. Batches that were handed out, and other processes, keep theirs."""
        storage, self._storage = self._storage, None
        if storage is not None:
            storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ReplayBuffer for {self.capacity:,} steps of {self.num_envs} envs>"


def _require_summable(settings: Settings) -> None:
    for path, field in fields_of(settings.parts["reward"]).items() if settings.n_step > 1 else ():
        if field.dtype.name not in ("float32", "float64"):
            fix = "An n-step return is a discounted sum: declare it as float32."
            raise DTypeError(f"reward/{path}".rstrip("/"), "a wide float", field.dtype, fix)


def _storage(settings: Settings, storage: Any, shared: bool) -> Storage:
    path = Path(storage) if isinstance(storage, os.PathLike) else None
    if isinstance(storage, str) and set(storage) & set("./\\"):
        raise DeviceError("storage", "a device or a Path", brief(storage), "For a file, use Path.")
    if path is None and (home := resolve_device(storage, "storage")) != "cpu":
        if shared:
            fix = f'Use storage="cpu" with device="{home}".'
            raise DeviceError("storage", "cpu or a Path, as the buffer is shared", home, fix)
        if settings.compress:
            fix = f'Use storage="cpu" with device="{home}", or leave compress out.'
            raise DeviceError("storage", "cpu or a Path, as the buffer is compressed", home, fix)
        return DeviceStorage(settings, home)
    # A forked child shares a file whether that was asked for or not, so its lanes need claims too.
    kind = SharedStorage if shared or path else HostStorage
    return kind(settings, Records(settings, shared, path, None))
