"""A collector's side of a sharded buffer."""

import secrets
import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from obsbuf._distributed.chunks import Chunk, Outbox
from obsbuf._distributed.connection import Connection
from obsbuf._errors import brief
from obsbuf._memory.packing import Array
from obsbuf._replay.adding import AddCall
from obsbuf._replay.records import stored_bytes
from obsbuf._replay.settings import Settings
from obsbuf._steps.declarations import owned_envs

_CHUNK_STEPS = 512  # a call costs about as much as this many small steps
_INLINE_BYTES = 100 << 10  # a larger chunk goes through Ray's object store, and costs more still
_LEAST_ADDS = 32  # in a chunk, each env's first obs is sent whole
_OUTBOX_BYTES = 1 << 26


def first_envs(envs: int, shards: int) -> Array:
    """Where each shard's run of envs starts, and where the last ends."""
    return np.arange(shards + 1) * envs // shards


@dataclass
class _Route:
    """A writer's envs on one shard. At most one chunk is under way, so they arrive in order."""

    shard: int
    rows: Array  # of the writer
    lanes: Array  # of the shard
    sent: Array  # steps of each
    number: int = 0
    chunk: Chunk | None = None  # kept until the shard confirms it
    call: Any = None


class ShardWriter(AddCall):
    """Adds the steps of some envs, from any process of the cluster.

    Call `flush` or `close` when done. A pickled copy is a new writer for the same envs. If a
    shard stays down, or the limit keeps it waiting, `add` raises `TimeoutError` and adds nothing.
    """

    def __init__(self, connection: Connection, settings: Settings, envs: list[int]) -> None:
        self._connection, self._settings, self._envs = connection, settings, envs
        self._rows = {env: row for row, env in enumerate(envs)}
        self._name = secrets.randbits(63)
        self._lock: Any = threading.RLock()  # only so as to know its owner
        self._outbox: Outbox | None = None  # made by the copy that adds
        self._routes: list[_Route] = []
        self._adds = 0  # since the last chunks
        self._is_closed = self._has_warned = False

    @property
    def envs(self) -> tuple[int, ...]:
        return tuple(self._envs)

    def _add(self, step: object, envs: Iterable[int] | None, priority: Any, keep: Any) -> None:
        lanes = None if envs is None else owned_envs(envs, self._settings.envs, self._envs)
        rows = lanes and [self._rows[env] for env in lanes]
        connection, is_admitted = self._connection, not self._connection.limit
        while True:
            with self._lock:
                self._require_open()
                outbox = self._start() if self._outbox is None else self._outbox
                if self._adds == outbox.settings.capacity:
                    self._send(waits=True)
                if self._adds or is_admitted:
                    self._adds += 1  # first, since counting one too many is harmless
                    return outbox.add(step, rows, priority, keep)
            # Without the lock, which a thread that samples needs.
            if not (is_admitted := connection.consult("admit_steps", connection.timeout)):
                raise TimeoutError(
                    f"The step was not added: for {connection.timeout:g} s, collectors have been "
                    "max_lead steps ahead of the learners. Sample, or raise max_lead."
                )

    def flush(self) -> None:
        """Send what is pending, and wait until it is stored. After a `TimeoutError`, call again."""
        if self._may_send():
            with self._lock:
                self._flush(waits=True)

    def close(self) -> None:
        """Flush, and let go of the writer's memory."""
        if self._may_send():
            with self._lock:
                self._flush(waits=True)
                self._is_closed, self._outbox, self._routes = True, None, []

    def _may_send(self) -> bool:
        """Not from a signal handler that has interrupted this writer halfway."""
        if is_inside := self._lock._is_owned():
            warnings.warn(
                "obsbuf: a signal handler has interrupted this writer, so its newest steps were "
                "not sent. To save them too, set a flag in the handler, and save from the loop.",
                stacklevel=3,
            )
        return not is_inside

    def _require_open(self) -> None:
        if self._is_closed:
            raise ValueError("The writer is closed.")

    def _start(self) -> Outbox:
        settings, envs = self._settings, np.array(self._envs)
        firsts = first_envs(settings.envs, len(self._connection.shards))
        shards = firsts.searchsorted(envs, "right") - 1
        groups = {int(shard): np.flatnonzero(shards == shard) for shard in np.unique(shards)}
        step_bytes = sum(stored_bytes(replace(settings, compress=False)).values())
        steps = _CHUNK_STEPS * (2 if _CHUNK_STEPS * step_bytes > _INLINE_BYTES else 1)
        # Each shard's chunk has the same size however many there are, so a step costs the same.
        adds = max(_LEAST_ADDS, steps * len(groups) // len(envs))
        most = _OUTBOX_BYTES // (len(envs) * step_bytes) + 1
        self._outbox = Outbox(settings, len(envs), min(adds, most, settings.capacity))
        self._routes = [
            _Route(shard, rows, envs[rows] - firsts[shard], np.zeros(len(rows), np.int64))
            for shard, rows in groups.items()
        ]
        return self._outbox

    def _offer(self) -> None:
        """As `flush`, but steps for a shard that is down stay pending."""
        taken: list[bool] = []  # filled from C, so that no interrupt can lose the answer
        try:
            while not self._lock._is_owned():
                taken += map(self._lock.acquire, [True], [0.05])
                if True in taken:
                    return self._flush(waits=False)
                if len(self._connection.running()) < len(self._connection.shards):
                    return  # its holder may be waiting for that shard
        finally:
            if True in taken:
                self._lock.release()

    def _flush(self, *, waits: bool) -> None:
        if self._adds:
            self._send(waits=waits)
        for route in self._routes:
            self._settle(route, waits)

    def _send(self, *, waits: bool) -> None:
        """An error leaves every step either in the outbox or in a route's chunk."""
        assert self._outbox is not None
        counts, left = self._outbox.spans()[:, 1], 0
        for route in self._routes:
            steps = int(((stops := counts[route.rows]) - route.sent).sum())
            has_news = steps or self._outbox.has_skipped[route.rows].any()
            if has_news and self._settle(route, waits):
                chunk = self._outbox.chunk(route.rows, route.lanes, route.sent, stops)
                route.chunk, route.sent, route.number = chunk, stops, route.number + 1
                self._post(route)
                if self._connection.limit:
                    self._connection.consult("count", steps, 0)
            else:
                left += bool(has_news)
        if not left:
            self._adds = 0

    def _post(self, route: _Route) -> None:
        if route.call is None and route.shard in self._connection.running():
            arguments = self._name, route.number, route.chunk
            route.call = self._connection.send(route.shard, "insert", *arguments)

    def _settle(self, route: _Route, waits: bool) -> bool:
        """Returns whether the route is free for another chunk."""
        for _ in self._connection.attempts():
            if route.chunk is not None:
                self._post(route)
                self._confirm(route)
            if route.chunk is None or not waits:
                return route.chunk is None
        raise TimeoutError(
            f"Shard {route.shard} has been down for {self._connection.timeout:g} s. The writer "
            "keeps its pending steps: try again once the cluster has room for the shard."
        )

    def _confirm(self, route: _Route) -> None:
        call, route.call = route.call, None
        try:
            if call is None or not (reply := self._connection.receive(route.shard, call)):
                return
        except MemoryError as error:
            route.chunk = None
            error.add_note(f"Shard {route.shard} has stored only a part of the last chunk.")
            raise
        route.chunk = None
        if reply.value and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"obsbuf: another writer adds to some of the envs {brief(self._envs)}, so the two "
                "share their capacity. Give each collector its own envs.",
                stacklevel=2,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        self._require_open()
        return ShardWriter, (self._connection, self._settings, self._envs)

    def __del__(self) -> None:
        """It cannot flush, since waiting for Ray inside the garbage collector may deadlock."""
        counts = np.zeros(0) if self._outbox is None else self._outbox.spans()[:, 1]
        steps = sum(int((counts[route.rows] - route.sent).sum()) for route in self._routes)
        unsent = [route.chunk for route in self._routes if route.chunk and route.call is None]
        steps += sum(stop - start for chunk in unsent for _, start, stop in chunk.spans)
        if steps:
            warnings.warn(
                f"obsbuf: {steps:,} steps are lost, as their writer was dropped before it sent "
                "them. Call its `flush` or `close`, or use it in a `with` block.",
                stacklevel=1,
            )

    def __repr__(self) -> str:
        return f"<ShardWriter for envs {brief(self._envs)}>"
