"""Streams, events and pinned memory. Every call that obsbuf makes to `torch.cuda` for them is here.

Each runs inside `torch.cuda.device(index)`. The current device belongs to the thread and starts as
0, and from CUDA 12 merely selecting a device creates its context. Leaving `torch.cuda.device`
creates none, but leaving a bare `torch.cuda.stream` selects the earlier device again
(torch/cuda/__init__.py: `device.__exit__` and `StreamContext.__exit__`).

obsbuf's own threads make none of these calls. While any thread captures a CUDA graph in torch's
default mode, a wait, a query or an allocation on another one spoils it, and cannot be foreseen.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections import deque
from typing import Any

from obsbuf._device.names import backend_of
from obsbuf._errors import warn
from obsbuf._memory.packing import Array

_PORTABLE = 1  # cudaHostRegisterPortable, as in torch/cuda/_pin_memory_utils.py
_MOST_AHEAD = 1 << 30  # bytes
TO_HOST = "A call that brings tensors to the host, such as `add` or `step`,"
FROM_HOST = "A call that sends arrays from the host, such as `sample`, `prefetch` or `step`,"
_pinned_sizes: dict[int, int] = {}  # by address


class Gpu:
    """A device with CUDA's streams. Making one creates its context."""

    def __init__(self, name: str) -> None:
        kind, _, number = name.partition(":")
        self.name = name
        self._cuda, self._index = backend_of(kind), int(number)
        self._has_warned = False
        self._in_use: deque[tuple[Any, int, object]] = deque()  # event, bytes, what to keep alive
        self._pacing, self._bytes_in_use = threading.Lock(), 0
        self._to_unpin: deque[tuple[Array, list[Any]]] = deque()
        with self._selected():
            self._side = self._cuda.Stream()

    def _selected(self) -> Any:
        return self._cuda.device(self._index)

    def stream(self) -> Any:
        """This thread's current stream on the device. Compare them with `==`."""
        return self._cuda.current_stream(self._index)  # which selects no device

    def _is_capturing(self) -> bool:
        with self._selected():
            return bool(self._cuda.is_current_stream_capturing())

    def refuse_capture(self, what: str) -> None:
        """Raise if this thread's current stream records a CUDA graph. `what` names the call."""
        if not self._is_capturing():
            return
        raise RuntimeError(
            f"{what} cannot be captured in a CUDA graph on {self.name}: a replay would skip the "
            "part that runs on the host. Call it outside the capture, and pass data to and from "
            "the graph through fixed tensors, as in `static_obs.copy_(batch.obs)`."
        )

    def upload(self, host: Array) -> tuple[Any, Any]:
        """Start copying bytes on the side stream. Returns their tensor, and the event after it."""
        import torch

        self._finish_unpinning()
        with self._selected(), self._cuda.stream(self._side):
            flat = torch.empty(len(host), dtype=torch.uint8, device=self.name)
            # Contiguous and of one dtype, so one cudaMemcpyAsync (ATen/native/cuda/Copy.cu).
            flat.copy_(torch.from_numpy(host), non_blocking=True)
            return flat, self._side.record_event()

    def download(self, host: Array, tensor: Any) -> Any:
        """Start copying a tensor on the current stream. Returns the event after it."""
        import torch

        self.refuse_capture(TO_HOST)
        torch.from_numpy(host).copy_(tensor, non_blocking=True)
        return self.mark()

    def mark(self) -> Any:
        """An event after all the work so far on this thread's current stream."""
        with self._selected():
            return self._cuda.current_stream().record_event()

    def wait_for(self, event: Any) -> None:
        """Hold this thread's current stream, and not the host, until `event`."""
        with self._selected():
            self._cuda.current_stream().wait_event(event)

    def adopt(self, tensors: list[Any], ready: Any) -> None:
        """Make tensors from another stream safe to use on this thread's current stream.

        A pluggable allocator may ignore `record_stream` (CUDAPluggableAllocator::recordStream), so
        also give `pace` those that could be freed before this stream is done with them.
        """
        self.wait_for(ready)
        # The allocator knows only the stream that allocated them, and would hand their memory
        # to its next copy while this stream still reads it.
        stream = self.stream()
        with self._selected():
            for tensor in tensors:
                tensor.record_stream(stream)

    def pace(self, size: int, borrowed: object = None) -> None:
        """Note memory that the work queued so far on the current stream still needs.

        `borrowed` is kept alive until then: its owner knows nothing of this stream. And a host
        that is very far ahead waits here, or it would fill the device with batches.
        """
        self.refuse_capture("A call that reads another library's array")
        with self._pacing:
            queue = self._in_use
            queue.append((self.mark(), size, borrowed))
            self._bytes_in_use += size
            while queue:
                too_far = len(queue) > 2 and self._bytes_in_use > _MOST_AHEAD
                if not self.has_passed(queue[0][0], wait=too_far):
                    return
                self._bytes_in_use -= queue.popleft()[1]
            self._bytes_in_use = 0  # in case an interrupt has made it drift

    def has_passed(self, event: Any, *, wait: bool) -> bool:
        with self._selected():
            if wait:
                event.synchronize()
            return wait or bool(event.query())

    def synchronize(self) -> None:
        with self._selected():
            self._cuda.synchronize()

    def pin(self, owner: object, memory: Array, events: list[Any]) -> None:
        """Page-lock `memory` while `owner` lives. `events` will mark the last copies that use it.

        torch's own pinned allocator would round the size up to a power of two, and other processes
        could not write there. If pinning fails, copies still work, but block the host.
        """
        import torch

        address = memory.ctypes.data
        with self._selected():
            # This returns its error and does not raise (torch/csrc/cuda/shared/cudart.cpp).
            code = int(self._cuda.cudart().cudaHostRegister(address, memory.nbytes, _PORTABLE))
            if code:
                # It also stays behind as the thread's last error, which torch would pin on the next
                # kernel (c10/cuda/CUDAException.h). This one takes the blame.
                with contextlib.suppress(RuntimeError):
                    torch.empty(1, device=self.name).fill_(1)
        if not code:
            _pinned_sizes[address] = memory.nbytes
            weakref.finalize(owner, self._unpin, memory, events, os.getpid()).atexit = False
        elif not self._has_warned:
            self._has_warned = True
            warn(
                f"obsbuf: cannot pin {memory.nbytes:,} bytes for {self.name} (CUDA error {code}), "
                "so copies use pageable memory and are slower. `obsbuf doctor` shows the limits."
            )

    def _unpin(self, memory: Array, events: list[Any], pid: int) -> None:
        """A finalizer, which may run on any thread and in the middle of a capture."""
        if os.getpid() != pid:  # CUDA cannot be used in a forked child
            del _pinned_sizes[memory.ctypes.data]
            return
        self._to_unpin.append((memory, events))
        if not threading.current_thread().name.startswith("obsbuf-"):
            self._finish_unpinning()

    def _finish_unpinning(self) -> None:
        # After a fault, all calls fail. And another thread may have taken the last entry.
        with contextlib.suppress(RuntimeError, IndexError):
            while self._to_unpin and not self._is_capturing():
                memory, events = self._to_unpin.popleft()
                del _pinned_sizes[memory.ctypes.data]
                with self._selected():
                    for event in filter(None, events):
                        if not event.query():
                            event.synchronize()
                    self._cuda.cudart().cudaHostUnregister(memory.ctypes.data)


@functools.cache
def gpu_for(device: str | None) -> Gpu | None:
    """None for the CPU, and for devices without CUDA's streams, which get plain copies."""
    if device in (None, "cpu"):
        return None
    return Gpu(device) if hasattr(backend_of(device.partition(":")[0]), "cudart") else None


def pinned_bytes() -> int:
    return sum(_pinned_sizes.values())


def has_context(device: str) -> bool | None:
    """Whether anything in this process has used a GPU; None if that cannot be asked."""
    import torch

    kind, _, number = device.partition(":")
    backend = backend_of(kind)
    ask = getattr(torch._C, "_cuda_hasPrimaryContext", None)  # private, and only in CUDA builds
    if not hasattr(backend, "cudart") or ask is None:
        return None
    return bool(backend.is_initialized() and ask(int(number)))
