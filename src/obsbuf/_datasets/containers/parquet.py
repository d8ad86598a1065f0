"""The columns of a Parquet or Arrow IPC file. Whoever imports this names the extra for pyarrow."""

import bisect
import contextlib
import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from obsbuf._contract.tree import MAX_DEPTH, MAX_FIELDS
from obsbuf._datasets.columns import PIECE_BYTES, ReadAhead
from obsbuf._datasets.containers.base import MAX_ITEM_BYTES, NonColumn, StoredColumn
from obsbuf._datasets.containers.folder import OPEN_FILE_BYTES, Member, kept
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.text_files import MAX_TEXT_BYTES
from obsbuf._memory.packing import Array, Shape, Spec

MAX_RECORDS = 1_000_000
_BYTES = Spec((), np.dtype(object))
_BLOCK_STRINGS = 32  # a dictionary can make any number of large strings from a few bytes
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_DTYPES = {pa.from_numpy_dtype(code): np.dtype(code) for code in "?bhiqBHIQefd"}
Path = tuple[str, ...]


class Leaf(NamedTuple):
    """A column that is no struct. `kind` is what a `NonColumn` has, or empty."""

    path: Path
    item: Spec = _BYTES
    kind: str = ""
    stated_shape: str | None = None


class TableFile:
    """Making one reads the file's footer. `leaves` are the columns, by their paths."""

    __slots__ = ("file", "leaves", "rows")
    format_name: str
    leaves: dict[Path, Leaf]
    rows: int

    def __init__(self, file: Member) -> None:
        self.file = file

    def read(self, leaf: Leaf, start: int, stop: int) -> Array:
        self.file.check()
        with self.reading():
            parts = list(self._parts(leaf, start, stop))
        if len(parts) == 1:
            return parts[0]
        return np.concatenate([np.empty((0, *leaf.item.shape), leaf.item.dtype), *parts])

    def entry(self, leaf: Leaf, folder: str, key: str, start: int, rows: int) -> Any:
        """Some rows of a leaf, for a tree."""
        if leaf.kind == "text":
            return NonColumn("text", lambda: self.read(leaf, start, start + rows).tolist())
        if leaf.kind:
            return NonColumn(leaf.kind)
        if leaf.item.nbytes > MAX_ITEM_BYTES:
            size = f"rows of {leaf.item.nbytes:,} bytes, and the most is {MAX_ITEM_BYTES:,}"
            return self._error(leaf, size)
        return TableColumn(folder, key, self, leaf, start, rows)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise self.file.unreadable(self.format_name, error) from None

    def _parts(self, leaf: Leaf, start: int, stop: int) -> Iterator[Array]:
        raise NotImplementedError

    def _describe(self, schema: Any, first_row: Callable[[Path], Any]) -> None:
        """`first_row` gives an array that starts with it, for lists whose type has no length."""
        leaves = []
        for path, field in itertools.islice(_fields(schema, ()), MAX_FIELDS + 1):
            shape, kind = [], _storage(field.type)
            while isinstance(kind, _LISTS):
                shape.append(getattr(kind, "list_size", -1))
                kind = kind.value_type
            if kind in _DTYPES:
                if -1 in shape:
                    shape = _lengths(first_row(path)) if self.rows else [0] * len(shape)
                stated = (field.metadata or {}).get(b"shape")
                text = None if stated is None else stated.decode(errors="replace")
                leaves.append(Leaf(path, Spec(tuple(shape), _DTYPES[kind]), "", text))
            elif kind in (pa.binary(), pa.large_binary()) and not shape:
                leaves.append(Leaf(path))
            else:
                is_text = kind in (pa.string(), pa.large_string()) and not shape
                leaves.append(Leaf(path, kind="text" if is_text else "not plain numbers"))
        if len(leaves) > MAX_FIELDS:
            raise self.file.error(f"has more than {MAX_FIELDS:,} columns.")
        if len({leaf.path for leaf in leaves}) < len(leaves):
            raise self.file.error("has two columns of one name.")
        self.leaves = _by_path(tuple(leaves))

    def _values(self, leaf: Leaf, array: Any) -> Array:
        """A copy in NumPy, which would take a missing value for NaN or 0."""
        rows, (shape, dtype) = len(array), leaf.item
        for length in (*shape, None):
            if array.null_count:
                raise self._error(leaf, "a missing value (null)")
            if length is None:
                break
            is_fixed = isinstance(array.type, pa.FixedSizeListType)
            if not is_fixed and np.any(np.diff(_numbers(array.offsets)) != length):
                raise self._error(leaf, f"lists of varying length, where the first row is {shape}")
            array = _items_of(array) if is_fixed else array.flatten()
        if dtype.kind == "O":
            return np.array(array.to_pylist(), object)
        return _numbers(array).reshape(rows, *shape).copy()

    def _error(self, leaf: Leaf, text: str) -> DemoError:
        return self.file.error(f"has, in the column {shown('.'.join(leaf.path))}, {text}.")


class TableColumn(StoredColumn):
    __slots__ = ("_leaf", "_start", "_table")

    def __init__(
        self, folder: str, key: str, table: TableFile, leaf: Leaf, start: int, rows: int
    ) -> None:
        super().__init__(rows, leaf.item)
        self._folder, self._key, self._table = folder, key, table
        self._leaf, self._start = leaf, start

    def read(self, start: int, stop: int, ahead: ReadAhead | None = None) -> Array:
        values = self._table.read(self._leaf, self._start + start, self._start + stop)
        return values.reshape(stop - start, *self.item.shape)

    def unflatten(self, shape: Shape) -> None:
        if math.prod(shape) != math.prod(self.item.shape):
            found = f"rows of shape {self.item.shape}, but the metadata says {shape}"
            raise self._table._error(self._leaf, found)
        self.item = Spec(shape, self.item.dtype)


class ArrowFile(TableFile):
    """Mapped only during a read, which touches just the rows that it wants."""

    __slots__ = ("_starts",)
    format_name = "an Arrow file"

    def __init__(self, file: Member) -> None:
        super().__init__(file)
        with self.reading(), pa.memory_map(file.path) as mapped:
            reader = pa.ipc.open_file(mapped)
            sizes = [len(reader.get_batch(i)) for i in range(reader.num_record_batches)]
            self._starts, self.rows = [0, *itertools.accumulate(sizes)], sum(sizes)
            first = bisect.bisect(self._starts, 0) - 1
            self._describe(reader.schema, lambda path: _checked(reader, first, path, 0, 1))

    def _parts(self, leaf: Leaf, start: int, stop: int) -> Iterator[Array]:
        with pa.memory_map(self.file.path) as mapped:
            reader = pa.ipc.open_file(mapped)
            for batch, first, last in _spans(self._starts, start, stop):
                yield self._values(leaf, _checked(reader, batch, leaf.path, first, last))


class ParquetFile(TableFile):
    """Read in blocks of a few megabytes, which are kept for a while.

    A row group can only be read from its start, so the place in a large one is kept too.
    """

    __slots__ = ("_starts",)
    format_name = "Parquet"

    def __init__(self, file: Member) -> None:
        super().__init__(file)
        with self.reading(), self._reader() as reader:
            footer = reader.metadata
            sizes = [footer.row_group(i).num_rows for i in range(footer.num_row_groups)]
            if min(sizes, default=0) < 0 or sum(sizes) != footer.num_rows:
                raise file.unreadable("Parquet", "its counts of rows disagree")
            self._starts, self.rows = [0, *itertools.accumulate(sizes)], sum(sizes)
            first = bisect.bisect(self._starts, 0) - 1
            self._describe(reader.schema_arrow, lambda p: next(_batches(reader, first, p, 1)))

    def runs(self, name: str) -> tuple[list[int], list[Any]]:
        """Where each run of equal numbers starts, and its number. The footer often says."""
        leaf, starts, values = self.leaves[name,], list[int](), list[Any]()
        if leaf.item.dtype == object or leaf.item.nbytes != leaf.item.dtype.itemsize:
            raise self._error(leaf, "something other than one number in each row")
        with self.reading(), self._reader() as reader:
            footer, column = reader.metadata, _position(reader, leaf.path)
            for group, (start, stop) in enumerate(itertools.pairwise(self._starts)):
                known = footer.row_group(group).column(column).statistics
                if known and known.has_min_max and known.min == known.max and not known.null_count:
                    if values[-1:] != [known.max]:
                        starts.append(start)
                        values.append(known.max)
                    continue
                for array in _batches(reader, group, leaf.path, 1 << 16) if stop > start else ():
                    block = self._values(leaf, array).ravel()
                    is_new = np.append(values[-1:] != [block[0]], block[1:] != block[:-1])
                    starts += (start + np.flatnonzero(is_new)).tolist()
                    values += block[is_new].tolist()
                    start += len(block)
                    if len(starts) > MAX_RECORDS:
                        raise self._error(leaf, f"more than {MAX_RECORDS:,} changes of value")
        return starts, values

    def records(self, is_wanted: Callable[[str], bool]) -> Iterator[dict[str, Any]]:
        """The rows of a table of metadata."""
        if self.rows > MAX_RECORDS:
            raise self.file.error(f"has {self.rows:,} rows, and the most is {MAX_RECORDS:,}.")
        size = 0
        with self.reading(), self._reader() as reader:
            names = list(filter(is_wanted, reader.schema_arrow.names))
            for batch in reader.iter_batches(256, columns=names, use_threads=False):
                if (size := size + batch.nbytes) > 8 * MAX_TEXT_BYTES:
                    raise self.file.error(f"holds more than {8 * MAX_TEXT_BYTES:,} bytes.")
                yield from batch.to_pylist()

    def _parts(self, leaf: Leaf, start: int, stop: int) -> Iterator[Array]:
        is_bytes = leaf.item.dtype == object
        size = _BLOCK_STRINGS if is_bytes else max(1, PIECE_BYTES // 4 // (leaf.item.nbytes or 1))
        for group, first, last in _spans(self._starts, start, stop):
            for number in range(first // size, (last - 1) // size + 1):
                block = self._block(leaf, group, number, size)
                yield block[max(first - number * size, 0) : last - number * size]

    def _block(self, leaf: Leaf, group: int, number: int, size: int) -> Array:
        with _lock_of(os.getpid()):  # a page may be very large, so one is inflated at a time
            block = kept().take(self.file, (leaf.path, group, number))
            if block is None:
                return self._inflate(leaf, group, number, size)
            self._keep(block, leaf, group, number)
            return block  # type: ignore[no-any-return]

    def _inflate(self, leaf: Leaf, group: int, number: int, size: int) -> Array:
        rows = self._starts[group + 1] - self._starts[group]
        streams = kept().streams(self.file, group) if rows > size else {}
        with self._reader() as reader:
            at, arrays = streams.pop(leaf.path, (0, None))
            if arrays is None or at > number:
                own = reader if rows <= size else _open(self.file, reader.metadata)
                at, arrays = 0, _batches(own, group, leaf.path, size)
            for at in range(at, number + 1):  # noqa: B020
                if len(array := next(arrays, ())) != min(size, rows - at * size):
                    raise self.file.unreadable("Parquet", "it has fewer rows than its footer says")
                if at >= number - 2:  # which another thread may be about to ask for
                    kept().take(self.file, (leaf.path, group, at))
                    self._keep(block := self._values(leaf, array), leaf, group, at)
        if (number + 1) * size < rows:
            streams[leaf.path] = number + 1, arrays
        if leaf.item.dtype == object and rows > size:
            pa.default_memory_pool().release_unused()  # or each thread keeps a page's memory
        return block

    def _keep(self, block: Array, leaf: Leaf, group: int, number: int) -> None:
        size = sum(map(len, block)) if block.dtype == object else block.nbytes
        kept().put(self.file, (leaf.path, group, number), block, size + 1024)

    @contextlib.contextmanager
    def _reader(self) -> Iterator[Any]:
        self.file.folder.handle()
        reader = kept().take(self.file, "reader") or _open(self.file)
        yield reader
        size = OPEN_FILE_BYTES + 8 * reader.metadata.serialized_size
        kept().put(self.file, "reader", reader, size)


_lock_of = functools.cache(lambda pid: threading.Lock())


@functools.lru_cache(64)
def _by_path(leaves: tuple[Leaf, ...]) -> dict[Path, Leaf]:
    """One dict for all files that are alike."""
    return {leaf.path: leaf for leaf in leaves}


def _open(file: Member, footer: Any = None) -> Any:
    options = {"buffer_size": 1 << 16, "pre_buffer": False, "page_checksum_verification": True}
    return pq.ParquetFile(file.path, metadata=footer, **options)


def _position(reader: Any, path: Path) -> int:
    paths = reader.reader.column_paths
    return next(i for i, each in enumerate(paths) if tuple(each[: len(path)]) == path)


def _batches(reader: Any, group: int, path: Path, size: int) -> Iterator[Any]:
    for batch in reader.iter_batches(size, [group], [".".join(path)], use_threads=False):
        yield _child(batch, path)


def _checked(reader: Any, batch: int, path: Path, start: int, stop: int) -> Any:
    """Arrow follows an IPC file's offsets wherever they lead, unless it is told to check them."""
    (whole := reader.get_batch(batch)).validate()
    (array := _child(whole.slice(start, stop - start), path)).validate(full=True)
    return array


def _child(batch: Any, path: Path) -> Any:
    array = batch.column(path[0])
    for key in path[1:]:
        array = getattr(array, "storage", array)
        is_whole = not array.null_count  # `flatten` passes a struct's nulls down
        array = array.field(key) if is_whole else array.flatten()[array.type.get_field_index(key)]
    return getattr(array, "storage", array)


def _storage(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)


def _fields(fields: Any, above: Path) -> Iterator[tuple[Path, Any]]:
    for field in fields:
        if isinstance(kind := _storage(field.type), pa.StructType) and len(above) < MAX_DEPTH:
            yield from _fields(kind, (*above, field.name))
        else:
            yield (*above, field.name), field


def _lengths(array: Any) -> list[int]:
    """The shape of the first row."""
    shape = []
    while isinstance(array.type, _LISTS):
        inner = array[0].values if len(array) else None
        array = array.values[:0] if inner is None else inner
        shape.append(len(array))
    return shape


def _items_of(array: Any) -> Any:
    size = array.type.list_size
    return array.values.slice(array.offset * size, len(array) * size)


def _numbers(array: Any) -> Array:
    """Not `to_numpy`, which imports pandas."""
    dtype, data, stop = _DTYPES[array.type], array.buffers()[1] or b"", array.offset + len(array)
    if dtype.kind == "b":
        bits = np.unpackbits(np.frombuffer(data, "u1"), count=stop, bitorder="little")
        return bits[array.offset :].view(bool)
    return np.frombuffer(data, dtype, stop)[array.offset :]


def _spans(starts: list[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """The groups that hold these rows, and the rows in each."""
    while start < stop:
        group = bisect.bisect(starts, start) - 1
        end = min(stop, starts[group + 1])
        yield group, start - starts[group], end - starts[group]
        start = end
