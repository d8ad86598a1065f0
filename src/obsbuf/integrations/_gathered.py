"""Read-only stand-ins for a framework's arrays, where the values live in obsbuf's store."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from obsbuf._memory.packing import Array, Shape

_BASIC = (int, np.integer, slice, type(...), type(None))


def read_only(name: str) -> str:
    return (
        f"`{name}` is read-only: obsbuf gathers it from the stored steps on demand. Change values "
        "before they are added, or change a copy."
    )


@dataclass(frozen=True, eq=False)
class Gathered(NDArrayOperatorsMixin):
    """Reads as an array of `(*slots, *item)` does, and gathers only the slots that are indexed.

    Wherever an array would give a view, the result is read-only, as a write to it would be lost.
    """

    name: str
    slots: Shape
    item: Shape
    dtype: np.dtype[Any]
    read: Callable[[Array], Array]  # from flat slot numbers, a new array with an item for each

    @property
    def shape(self) -> Shape:
        return *self.slots, *self.item

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.slots[0]

    def __bool__(self) -> bool:
        return bool(self[...])

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        is_view = all(map(_is_basic, parts))
        outer, inner, untouched = self._split(parts)
        numbers = np.asarray(slot_numbers(self.slots)[outer])
        values = self.read(numbers.ravel()).reshape(numbers.shape + self.item)
        values.flags.writeable = not is_view
        return values[(*[slice(None)] * (numbers.ndim - untouched), *inner)]

    def _split(self, parts: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...], int]:
        """The parts that pick slots, the other parts, and how many axes of slots are left."""
        count = axes = 0
        for part in parts:
            if axes >= len(self.slots) or part is None or part is ...:
                break
            is_mask = not isinstance(part, slice) and np.asarray(part).dtype == bool
            count, axes = count + 1, axes + (np.ndim(part) if is_mask else 1)
        outer, inner = parts[:count], parts[count:]
        picks = [part for part in inner if not isinstance(part, slice) and part is not ...]
        # NumPy broadcasts arrays and integers together, and may move the axes that they make.
        moves = count > 1 and isinstance(outer[0], slice) and not _is_basic(outer[1])
        if axes > len(self.slots) or not all(map(_is_basic, picks)) or (picks and moves):
            return (), parts, len(self.slots)
        return outer, inner, len(self.slots) - axes

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError(read_only(self.name))

    def __getattr__(self, name: str) -> Any:
        """An array's methods, such as `mean` and `copy`."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"An array has no attribute {name!r}.")
        return getattr(self[...], name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(read_only(self.name))
        values = np.asarray(self[...])  # whose dtype may have widened since this view was made
        return values.astype(dtype or values.dtype, copy=bool(copy))

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        for target in inputs[:1] if method == "at" else options.get("out", ()):
            if isinstance(target, Gathered):
                raise TypeError(read_only(target.name))
        if isinstance(mask := options.get("where"), Gathered):
            options["where"] = mask[...]
        arrays = [each[...] if isinstance(each, Gathered) else each for each in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain array."""
        return np.array, (self[...],)

    def __repr__(self) -> str:
        return f"<read-only {self.name} of shape {self.shape} and dtype {self.dtype}>"


class ReadOnlyDict(dict[str, Any]):
    """A real dict, since callers ask `isinstance`. A copy or a pickle is a plain one."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("This dict is read-only, as a change would not reach the stored steps.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _is_basic(part: Any) -> bool:
    """Whether NumPy gives a view for it."""
    return isinstance(part, _BASIC) and not isinstance(part, bool)


@functools.lru_cache(1)
def slot_numbers(slots: Shape) -> Array:
    """Each slot's flat number. The array is shared: do not change it."""
    return np.arange(math.prod(slots), dtype=np.int64).reshape(slots)
