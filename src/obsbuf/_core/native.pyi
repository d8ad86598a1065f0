from collections.abc import Callable
from typing import Any, final

from typing_extensions import Buffer

KERNEL: str

_Shape = tuple[int, ...]

@final
class Plan:
    def __new__(
        cls,
        nodes: tuple[tuple[tuple[str, ...], bool, bool] | None, ...],
        leaves: tuple[tuple[int, bool, _Shape, tuple[tuple[_Shape, _Shape], ...]], ...],
        ndarray: type,
        as_array: Callable[[object], object],
        /,
    ) -> Plan:
        """Nodes come parents first: (keys, is_tuple, ignores_unknown), or None for the next leaf.

        A leaf is (dtype number, lossy, shape, layouts). `as_array` converts whatever is neither an
        `ndarray` nor a Python number, or returns None.
        """

    def write(self, value: object, targets: list[Any], row: int, careful: bool, /) -> bool:
        """Conform `value` into one row of the targets, or into all of them if `row` is -1.

        False if the value needs a closer look. Only with `careful` are the targets then unchanged,
        and only with `careful` may the value share memory with them.
        """

@final
class Store:
    entries: int
    granted: int
    def __new__(
        cls,
        *,
        plan: Plan,
        obs_leaves: int,
        offsets: tuple[int, ...],
        link_offset: int,
        entry_bytes: int,
        record_bytes: int,
        lanes: int,
        capacity: int,
        heads: Buffer,
        ring: Buffer,
        overflow: Buffer,
        drops_reset_rows: bool,
        threads: int,
        gamma: float,
        seed: int,
    ) -> Store:
        """See store.h."""

    def __len__(self) -> int: ...
    def add(self, step: object, lanes: list[int] | None, /) -> int:
        """Add a step to each of `lanes`, which are distinct, or to all. Calls must not overlap."""

    def sample(self, targets: list[Any], /) -> bool:
        """Fill an array for each leaf, then discount, index and weight. False if it is empty."""

    def draw(self, count: int, /) -> tuple[bytes, int] | None:
        """The first half of `sample`: indices, and how many adds are sure to evict none of them."""

    def gather(self, targets: list[Any], indices: bytes, spare_a_core: bool, /) -> bool:
        """The second half. False if a step is not in the store."""

def copy(target: Any, source: Any, lossy: bool, /) -> bool:
    """Cast an array into another of its shape. False if the types or a value do not allow it."""

def cast_rule(source: int, target: int, lossy: bool, /) -> tuple[bool, bool]:
    """For two dtype numbers: whether the cast is allowed, and whether some value could fail it."""

def lease(shelves: tuple[list[Any], ...], /) -> list[Any]:
    """From each list, the first item that nothing else refers to, or None."""

def post(counter: Buffer, value: int, /) -> None:
    """Set a counter, publishing all earlier writes, and wake its waiter."""

def load(counter: Buffer, /) -> int: ...
def wait(counter: Buffer, seen: int, spin: float, sleep: float, /) -> int:
    """Spin, then sleep once, while the counter holds `seen`. Returns its value.

    A counter has one waiter; anyone else uses `load`.
    """

def exit_when_ready(handle: int, /) -> None:
    """End this process when a descriptor turns readable, whatever its threads are doing."""

def untouched_bytes(mapping: Buffer, /) -> int:
    """How much of a mapping has no memory behind it yet (0 outside Linux)."""
