from collections.abc import Callable
from typing import Any, final

from typing_extensions import Buffer, disjoint_base

KERNEL: str
HANDLE_BYTES: int
MAX_FRAME_BYTES: int
SLACK_BYTES: int

_Shape = tuple[int, ...]
_AsDict = Callable[[Any, _Shape], object]

@final
class Plan:
    def __new__(
        cls,
        nodes: tuple[tuple[tuple[Any, ...], bool, bool, _AsDict | None] | None, ...],
        leaves: tuple[tuple[int, bool, _Shape, tuple[tuple[_Shape, _Shape], ...], bool], ...],
        ndarray: type,
        as_array: Callable[[object], object],
        /,
    ) -> Plan:
        """Nodes come parents first: (keys, is_tuple, ignores_unknown, as_dict), or None for a leaf.

        A leaf is (dtype number, lossy, shape, layouts, finite). `as_array` converts whatever is
        neither an `ndarray` nor a Python number, and `as_dict` a node's value, given the batch
        shape. Either may return None.
        """

    def write(self, value: object, targets: list[Any], row: int, careful: bool, /) -> bool:
        """Conform `value` into one row of the targets, or into all of them if `row` is -1.

        False if the value needs a closer look. Only with `careful` are the targets then unchanged,
        and only with `careful` may the value share memory with them.
        """

@final
class Store:
    """See store.h. An index is `step * (envs + 1) + lane`. Calls that write must not overlap.

    `targets` are an array for each column of a `Reading`, and `indices` are int64.
    """

    random: int
    max_mass: float
    allowance: int
    @property
    def redraws(self) -> int: ...
    def __new__(
        cls,
        *,
        plan: Plan,
        stacks: tuple[tuple[int, int, int], ...],
        reward_leaves: int,
        envs: int,
        capacity: int,
        spare_slots: int,
        drops_reset_rows: bool,
        prioritized: bool,
        threads: int,
        allocate: Callable[[int, int, int, int], tuple[Buffer, int]],
    ) -> Store:
        """`stacks` has each obs leaf's axis and depth, and its pixel's bytes; 0 not to compress.

        `allocate` gets the bytes of a record, where the last ring and the overflow start, and the
        size of the block. It returns the block, and the descriptor of its file on disk or -1.
        """

    def __len__(self) -> int: ...
    def add(self, step: object, lanes: list[int] | None, marks: tuple[Any, Any] | None, /) -> int:
        """Add a step to each of `lanes`, which are distinct, or to every env's.

        `marks` are a bool and a float32 for each row: whether it is kept, and its mass or 0.
        """

    def extend(self, steps: object, firsts: Any, lane: int, start: int, /) -> int:
        """Add rows from `start` to one lane. Returns the first that found no memory, or -2."""

    def export(self, places: Any, tables: tuple[tuple[Any, int], ...], runs: Any, /) -> list[int]:
        """Copy runs of steps out until a table is full. Returns the rows of each. See pieces.c."""

    def import_(self, places: Any, tables: tuple[tuple[Any, int], ...], runs: Any, /) -> int:
        """The reverse, which returns as `add` does. Both move `runs` on, to be called again."""

    def sample(
        self,
        targets: list[Any],
        reading: Reading,
        count: int,
        n_step: int,
        gamma: float,
        beta: float,
        /,
    ) -> bool:
        """False if there is nothing to draw."""

    def draw(self, reading: Reading, count: int, /) -> tuple[bytearray, int] | None:
        """The first half of `sample`: picks, and how many adds are sure to evict none of them."""

    def find(self, reading: Reading, indices: Any, any_age: bool, /) -> bytearray | None:
        """Picks. None if an index is not that of a step or, without `any_age`, of a stored one."""

    def gather(
        self,
        targets: list[Any],
        reading: Reading,
        picks: bytearray,
        n_step: int,
        gamma: float,
        beta: float = 0.0,
        redraws: bool = False,
        spare_a_core: bool = False,
        /,
    ) -> bool:
        """The second half. False if a row was overwritten and was not drawn again."""

    def mass(self, reading: Reading, /) -> float:
        """That of all the steps that it can draw. Without priorities, each has 1."""

    def extent(self, indices: Any, before: Any, after: Any, /) -> bool:
        """Fill two int64 arrays. False if an index is not that of a stored step."""

    def update(self, indices: Any, mask: Any, columns: tuple[tuple[int, Any], ...], /) -> bool:
        """Write each (leaf, values) where `mask` is set, but to no evicted step.

        False, with nothing changed, if one of those indices is not that of a step.
        """

    def prioritize(self, indices: Any, priorities: Any, alpha: float, eps: float, /) -> int:
        """Takes int64 and float64. Returns -1, or where the first bad item is."""

    def spans(self) -> bytes:
        """Two int64 for each lane: its oldest step and its count."""

    def lane(self, lane: int, /) -> tuple[int, bool, bool]:
        """Its count, `ended` and `cut`."""

    def grown_bytes(self) -> int:
        """Those of the overflow, and of compressed frames."""

    def set_lane(self, lane: int, start: int, ended: bool, cut: bool, /) -> None:
        """`start` numbers the first step, if the lane has had none."""

    def clear(self) -> None: ...
    def lend(self, now: bool, /) -> bool:
        """Whether the envs' slots count against `allowance`, as they do after a call with True."""

    def enlist(self) -> int:
        """A number that no other caller, in any process, gets."""

@final
class Reading:
    def __new__(
        cls,
        store: Store,
        windows: tuple[tuple[bytes, bool, tuple[tuple[str, int, int], ...]], ...],
        *,
        in_episode: bool,
        before: int,
        after: int,
        length: int,
        from_start: bool,
    ) -> Reading:
        """See reading.h. A window is (int64 offsets, whether a cell is a return, columns).

        A column is (kind, leaf, the number of its target). With `in_episode`, offsets are clamped
        to the episode's edges.
        """

def decode_frames(out: Any, ranges: Any, encoded: Any, base: int, size: int, pixel: int, /) -> bool:
    """False if a range, with its slack, is not within `encoded`, whose first byte is `base`."""

def copy(target: Any, source: Any, lossy: bool, finite: bool = False, /) -> bool:
    """Cast an array into another of its shape. False if the types or a value do not allow it."""

def cast_rule(source: int, target: int, lossy: bool, /) -> tuple[bool, bool]:
    """For two dtype numbers: whether the cast is allowed, and whether some value could fail it."""

def take_unused(
    shelves: tuple[list[Any], ...], restock: Callable[[int], Any] = ..., /
) -> list[Any]:
    """From each list, the first item that nothing else refers to; else None, or what `restock`
    returns for the list's number."""

def post(counter: Buffer, value: int, /) -> None:
    """Set a counter, publishing all earlier writes, and wake its waiter."""

def load(counter: Buffer, /) -> int: ...
def wait(counter: Buffer, seen: int, spin: float, sleep: float, /) -> int:
    """Spin, then sleep once, while the counter holds `seen`. Returns its value.

    A counter has one waiter; anyone else uses `load`.
    """

def current_core() -> int:
    """The core that this thread is on; -1 if that is not known."""

def exit_when_ready(handle: int, /) -> None:
    """End this process when a descriptor turns readable, whatever its threads are doing.

    If it leads a process group, the others get SIGTERM, and SIGKILL after at most a second.
    """

def shield_from(signal: int, parent: int, /) -> None:
    """Drop this signal when another process sends it, unless it is SIGTERM from `parent`.

    An ignored signal stays so, and SIGALRM keeps its handler for this process's own timers.
    """

def swap_handler(install: Callable[[int, Any], Any], signal: int, handler: Any, /) -> Any:
    """`install(signal, handler)`, but the system keeps the C handler, which may be a library's."""

def memory_file(name: str, /) -> int:
    """`os.memfd_create`, for a file that can be sealed. An `OSError` outside Linux."""

def process_handle(pid: int, /) -> int:
    """`os.pidfd_open`. An `OSError` outside Linux, and before version 5.3."""

def untouched_bytes(mapping: Buffer, /) -> int:
    """How much of a mapping has no memory behind it yet (0 outside Linux)."""

def gae(outputs: list[Any], inputs: list[Any], gamma: float, decay: float, /) -> None:
    """Fill advantage and returns, from reward, value, final_value, terminated, truncated and mask,
    each `(steps, lanes)`, and last_value. All but the flags may have further axes, for the
    components of a reward. `decay` is gamma * lambda."""

def take_rows(targets: list[Any], columns: list[Any], rows: Any, threads: int, /) -> None:
    """Copy the int64 `rows` of each column into its target, which gives the size of a row."""

@disjoint_base
class Caller:
    """The base of `Contract` in _checked/stand_in.py, whose methods it calls."""

    known: Any
    arguments_tracer: Tracer
    result_tracer: Tracer
    storage: Any

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any:
        """Check the arguments, call the function on jaxtyping's stack, and check its result."""

@final
class Tracer:
    def __new__(cls, step: tuple[Any, ...], /) -> Tracer:
        """See _checked/tracing.py."""

    def trace(
        self, place: Any, args: tuple[Any, ...], kwargs: dict[str, Any], value: object, /
    ) -> tuple[Any, ...] | None:
        """The tuple of facts that the tracer notes, then each name that it met and its first size.

        None if reading or hashing a fact raises. `place` is a dict of traces, or a tuple of one
        and then the names and sizes met before."""

    def find(
        self, place: Any, args: tuple[Any, ...], kwargs: dict[str, Any], value: object, /
    ) -> Any:
        """What the dict holds for that trace, or None. If the first sizes are met here, it comes
        in a tuple with them, as the next `place`."""
