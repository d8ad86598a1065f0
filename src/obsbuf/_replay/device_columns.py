"""The columns of storage on a device. Small ones share a table, so that one kernel writes them."""

from typing import Any

import numpy as np

from obsbuf._device.faults import is_synchronous, watched
from obsbuf._device.tensors import indexable, torch_dtype
from obsbuf._memory.packing import Spec, round_up
from obsbuf._replay.settings import Settings
from obsbuf._steps.columns import PARTS
from obsbuf._steps.device_memory import DeviceMemory

_LARGEST_PACKED = 512  # bytes; a larger field takes longer to copy than its kernel to launch
_PACKED, _WORD = "the small fields", 8

Rows = Any
"""A slice, or a tensor of row numbers."""


class DeviceColumns(dict[str, Any]):
    """A tensor for each column, with a row for each slot. Beside a step's, there are two more:

    - `age`: how many steps of its episode came before it.
    - `index`: that of the last step that was stored there.
    """

    def __init__(self, settings: Settings, memory: DeviceMemory, what: str, rows: int) -> None:
        self._memory, self._envs = memory, settings.envs
        self._items = items = {c: Spec(f.shape, f.dtype) for c, f in settings.plan.fields.items()}
        self._offsets: dict[str, int] = {}
        self._layout: list[str | int] = []  # of a packed row: columns, and bytes of padding
        width, ends = 0, []
        for parts in (["obs"], ["next_obs"], [p for p in PARTS if not p.endswith("obs")]):
            small = [c for c in settings.fields(*parts) if 0 < items[c].nbytes <= _LARGEST_PACKED]
            for column in sorted(small, key=lambda column: -items[column].dtype.itemsize):
                self._offsets[column], width = width, width + items[column].nbytes
                self._layout.append(column)
            self._layout += [-width % _WORD] * bool(width % _WORD)
            ends.append(width := round_up(width, _WORD))
        self._obs_words = ends[0] // _WORD
        self._large_obs = [c for c in settings.fields("obs") if c not in self._offsets]

        own = {column: item for column, item in items.items() if column not in self._offsets}
        own |= dict.fromkeys(("age", "index"), Spec((), np.dtype(np.int64)))
        own[_PACKED] = Spec((width,), np.dtype(np.uint8))
        specs = {name: Spec((rows, *item.shape), item.dtype) for name, item in own.items()}
        specs["padding"] = Spec((_WORD * settings.envs,), np.dtype(np.uint8))
        self._tables = dict(zip(specs, memory.allocate(what, specs), strict=True))
        self._zeros = self._tables.pop("padding")
        self._make_views()

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self._tables.values())

    def lengthen(self, rows: int) -> None:
        for name, table in self._tables.items():
            if len(table) < rows:
                self._tables[name] = self._memory.lengthened("`extend`", name, table, rows)
                self._make_views()

    def write(self, rows: Rows, values: dict[str, Any]) -> None:
        """All of a step's columns, and any of the other two."""
        import torch

        count = len(values["terminated"])
        packs = 0 < count <= self._envs and not is_synchronous()  # which names a faulty field
        if packs:
            parts = [self._bytes_of(each, values, count) for each in self._layout]
            put(self._tables[_PACKED], rows, torch.cat(parts, 1))
        for column, each in values.items():
            if not (packs and column in self._offsets):
                with watched(column, self._memory.device):
                    put(self[column], rows, indexable(each))

    def breaks(self, rows: Rows, previous: Rows, values: dict[str, Any]) -> Any:
        """Whether each `obs`, which has just been written, differs from the previous `next_obs`."""
        pairs = {c: (values[c], take(self[f"next_{c}"], previous)) for c in self._large_obs}
        if self._obs_words or not pairs:
            pairs["obs"] = take(self._obs, rows), take(self._next_obs, previous)
        return self.differ(pairs)

    def differ(self, pairs: dict[str, tuple[Any, Any]]) -> Any:
        """For each row, whether the bytes of any pair differ. None if there is no pair."""
        found = None
        for column, (new, old) in pairs.items():
            bits = torch_dtype(np.dtype(f"int{8 * old.itemsize}"))
            with watched(column, self._memory.device):
                unequal = new.view(bits) != old.view(bits)
            unequal = unequal.flatten(1).any(1) if unequal.ndim > 1 else unequal
            found = unequal if found is None else found.logical_or_(unequal)
        return found

    def _bytes_of(self, entry: str | int, values: dict[str, Any], count: int) -> Any:
        import torch

        if isinstance(entry, int):
            return self._zeros[: count * entry].view(count, entry)
        width = values[entry].numel() // count
        return values[entry].contiguous().as_strided((count, width), (width, 1)).view(torch.uint8)

    def _make_views(self) -> None:
        import torch

        table, words = self._tables[_PACKED], self._obs_words
        self.update({name: each for name, each in self._tables.items() if name != _PACKED})
        with torch.inference_mode(False):  # or the views could not be written outside that mode
            for column, start in self._offsets.items():
                shape, dtype = item = self._items[column]
                cells = table[:, start : start + item.nbytes].view(torch_dtype(dtype))
                self[column] = indexable(cells).view(len(table), *shape)
            both = table.view(torch.int64)[:, : 2 * words]
            self._obs, self._next_obs = both.tensor_split(2, 1)


def take(column: Any, rows: Rows) -> Any:
    return column[rows] if isinstance(rows, slice) else column.index_select(0, rows)


def put(column: Any, rows: Rows, values: Any) -> None:
    if isinstance(rows, slice):
        column[rows].copy_(values)
    else:
        column.index_copy_(0, rows, values)
