"""Two simulated GPUs, `sim:0` and `sim:1`, behind the interface of `torch.cuda`.

Work is queued on streams and runs as late, or as early, as CUDA's rules allow:

- A stream runs in order. An event marks a place in one, and a wait holds a stream until then.
- A copy from pinned memory reads it when it runs. Any other copy to or from the host blocks.
- New memory is junk. A freed block goes straight back to the stream that allocated it, unless
  `record_stream` was called; queued work does not keep it allocated.
- On the schedule "at once", work runs as on an idle GPU, and only `_sleep` holds a stream back.
  Time passes, for all streams alike, only while the host waits.
- While a graph is captured, its stream's work is recorded and not run. As in CUDA's "global" mode,
  a wait, a query or pinning on any thread spoils it, and so does an allocation on another stream.

It notes each wait of the host and each device touched. Installing it changes the whole process.
"""

import contextlib
import functools
import random
import threading
import types
import weakref
from collections import deque

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

aten = torch.ops.aten
SCHEDULES = ("all late", "side streams first", "default streams first", "random", "at once")
_NEED_VALUES = {aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default}
_ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"


class Machine:
    def __init__(self):
        self.lock = threading.RLock()
        self.thread = threading.local()
        self.streams = []
        self.pinned = {}  # address: size
        self.reset()

    def reset(self, schedule="all late"):
        self.fault = self.last_error = self.capture = None
        self.now = 0  # in cycles
        for stream in self.streams:
            stream.done += len(stream.queue)
            stream.queue.clear()
            stream.free.clear()
        self.schedule, self.random = schedule, random.Random(0)
        self.touched, self.syncs, self.uploads = set(), [], []
        self.operations = []  # the name of each kernel and copy that was queued
        self.refuses_pinning, self.pins = False, 0

    def run_ahead(self):
        """Run whatever the schedule lets run without being forced."""
        if self.schedule == "random":
            for _ in range(self.random.choice([0, 0, 0, 1, 5])):
                self.random.choice(self.streams).advance()
        elif self.schedule == "at once":
            while any(stream.advance() for stream in self.streams if stream.queue):
                pass
        elif self.schedule != "all late":
            for stream in self.streams:
                if (stream in DEFAULTS) == (self.schedule == "default streams first"):
                    while stream.advance():
                        pass

    def check(self):
        if self.fault:
            raise RuntimeError(self.fault)

    def pass_time(self):
        """Until the next stream wakes."""
        heads = [stream.queue[0] for stream in self.streams if stream.queue]
        self.now = min(head.end for head in heads if isinstance(head, Sleep))
        self.run_ahead()

    def forbid_in_capture(self, call):
        if self.capture:
            self.capture.spoilt_by = call
            raise RuntimeError(f"CUDA error: {call} is not permitted when a stream is capturing")

    def is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - start < size for start, size in self.pinned.items())


machine = Machine()


def locked(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        with machine.lock:
            return function(*args, **kwargs)

    return wrapper


class Sleep:
    def __init__(self, cycles):
        self.cycles, self.end = cycles, None

    def is_over(self):
        """The first call starts it."""
        self.end = self.end or machine.now + self.cycles
        return machine.now >= self.end


def _sleep(cycles):
    if machine.schedule == "at once":  # in the others, the schedule alone says what is late
        current_stream().enqueue(Sleep(cycles))


class Stream:
    def __init__(self, index=None):
        self.index = current_device() if index is None else index
        self.queue, self.done, self.free = deque(), 0, []
        machine.streams.append(self)

    def is_capturing(self):
        return bool(machine.capture) and machine.capture.stream is self

    @locked
    def enqueue(self, work):
        machine.check()
        machine.touched.add(self.index)
        if self.is_capturing():
            if isinstance(work, Event):
                machine.forbid_in_capture("waiting for an outside event")
            machine.capture.work.append(work)
            return
        self.queue.append(work)
        machine.run_ahead()

    def advance(self, *, force=False):
        """Run the next item, unless it is a wait that would have to force another stream."""
        if not self.queue:
            return False
        if isinstance(work := self.queue[0], Event):
            if not (force or work.has_passed()):
                return False
            work.force()
        elif isinstance(work, Sleep):
            if not work.is_over():
                return False
        elif not machine.fault:
            with torch.inference_mode():
                work()
        self.queue.popleft()
        self.done += 1
        return True

    @locked
    def record_event(self):
        machine.check()
        machine.touched.add(self.index)
        return Event(self)

    def wait_event(self, event):
        self.enqueue(event)

    @locked
    def block_host(self, reason):
        machine.forbid_in_capture(reason)
        machine.syncs.append(reason)
        Event(self).force()
        machine.check()


class Event:
    def __init__(self, stream):
        self.stream, self.place = stream, stream.done + len(stream.queue)

    def has_passed(self):
        return self.stream.done >= self.place

    def force(self):
        while not self.has_passed():
            if machine.schedule == "at once":
                machine.pass_time()
            else:
                self.stream.advance(force=True)

    @locked
    def query(self):
        machine.forbid_in_capture("querying an event")
        machine.check()
        machine.touched.add(current_device())
        return self.has_passed()

    @locked
    def synchronize(self):
        machine.forbid_in_capture("waiting for an event")
        machine.touched.add(current_device())
        if self.stream in DEFAULTS and not self.has_passed():
            machine.syncs.append("an event behind the consumer's work")
        self.force()
        machine.check()


def current_device():
    return getattr(machine.thread, "device", 0)


def current_stream(index=None):
    index = current_device() if index is None else index
    return vars(machine.thread).get(f"stream {index}", DEFAULTS[index])


def _select(index):
    machine.thread.device = index
    machine.touched.add(index)


@contextlib.contextmanager
def device(index):
    previous = current_device()
    _select(index)
    try:
        yield
    finally:
        machine.thread.device = previous


@contextlib.contextmanager
def stream(chosen):
    outer, previous = current_device(), current_stream(chosen.index)
    setattr(machine.thread, f"stream {chosen.index}", chosen)
    _select(chosen.index)
    try:
        yield
    finally:
        setattr(machine.thread, f"stream {chosen.index}", previous)
        _select(outer)  # which, unlike leaving `device`, creates that device's context


def synchronize(index=None):
    for each in machine.streams:
        if each.index == (current_device() if index is None else index):
            each.block_host("synchronize")


class CUDAGraph:
    def __init__(self):
        self.work, self.stream, self.spoilt_by = [], None, None

    def replay(self):
        for work in self.work:
            current_stream(self.stream.index).enqueue(work)


@contextlib.contextmanager
def graph(captured, **options):
    captured.stream = options.get("stream") or Stream()
    synchronize()
    with stream(captured.stream):
        machine.capture = captured
        try:
            yield
        finally:
            machine.capture = None
    if captured.spoilt_by:
        raise RuntimeError(f"CUDA error: the capture was invalidated by {captured.spoilt_by}")


@locked
def _register(address, size, flags):
    machine.forbid_in_capture("pinning")
    machine.touched.add(current_device())
    if machine.refuses_pinning:
        machine.last_error = "CUDA error: out of memory"
        return 2
    assert all(address >= a + n or a >= address + size for a, n in machine.pinned.items())
    machine.pinned[address] = size
    machine.pins += 1
    return 0


@locked
def _unregister(address):
    machine.forbid_in_capture("unpinning")
    del machine.pinned[address]
    return 0


DEFAULTS = [Stream(0), Stream(1)]


class Block:
    """One allocation. Tensors and their views hold it; queued work does not."""

    @locked
    def __init__(self, index, size):
        machine.touched.add(index)
        if size > 1 << 30:
            raise torch.OutOfMemoryError("CUDA out of memory")
        home, self.users, self.is_mapped = current_stream(index), set(), True
        if not home.is_capturing():
            machine.forbid_in_capture("allocating")
        for place, (memory, events) in enumerate(home.free):
            if len(memory) == size and all(event.has_passed() for event in events):
                del home.free[place]
                break
        else:
            with torch.inference_mode(False):
                memory = torch.full((size,), 0xA5, dtype=torch.uint8)
        self.memory = memory
        weakref.finalize(self, Block._free, home, memory, self.users).atexit = False

    @staticmethod
    @locked
    def _free(home, memory, users):
        home.free.append((memory, [Event(user) for user in users - {home}]))
        del home.free[:-50]


class Sim(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, block, index):
        tensor = cls._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=torch.device("sim", index),
        )
        tensor.contents, tensor.block = values, block
        return tensor

    def __repr__(self):
        return f"Sim({tuple(self.shape)}, {self.dtype}, {self.device})"

    def record_stream(self, user):
        self.block.users.add(user)

    @classmethod
    @locked
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is aten.copy_.default:
            return _copy(*args, **kwargs)
        if op is aten._to_copy.default:
            return _to_copy(*args, **kwargs)
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), composite):
            # These arrive whole in inference mode, and `to` would pass for a view.
            return op._op_dk(composite, *args, **kwargs)
        if op.is_view:
            with torch.inference_mode(args[0].is_inference()):
                values = op(args[0].contents, *args[1:], **kwargs)
                wrap = functools.partial(Sim, block=args[0].block, index=args[0].device.index)
                return pytree.tree_map_only(torch.Tensor, wrap, values)
        return _launch(op, args, kwargs)


def _allocate(like, index):
    size = like.untyped_storage().nbytes()
    block = Block(index, size + -size % 8 + 8)
    return Sim(block.memory.view(like.dtype).as_strided(like.shape, like.stride()), block, index)


def _meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _enqueue(name, queue, tensors, work):
    if error := machine.last_error:
        machine.last_error = None
        raise RuntimeError(error)
    machine.operations.append(name)
    is_mapped = all(tensor.block.is_mapped for tensor in tensors if isinstance(tensor, Sim))
    queue.enqueue(work if is_mapped else lambda: setattr(machine, "fault", _ILLEGAL_ACCESS))


def _launch(op, args, kwargs):
    tensors = [each for each in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(each)]
    devices = {tensor.device for tensor in tensors if tensor.dim() or isinstance(tensor, Sim)}
    if len(devices) > 1:
        raise RuntimeError(f"{op} mixes {devices}")
    index = devices.pop().index
    kwargs = {**kwargs, "device": "cpu"} if "device" in kwargs else kwargs
    inputs, options = pytree.tree_map_only(Sim, lambda tensor: tensor.contents, (args, kwargs))
    if op in _NEED_VALUES:
        machine.operations.append(str(op))
        current_stream(index).block_host(str(op))
        return op(*inputs, **options)
    if op._schema.is_mutable:
        _enqueue(str(op), current_stream(index), tensors, lambda: op(*inputs, **options))
        return args[0]
    shapes, keywords = pytree.tree_map_only(Sim, _meta, (args, kwargs))
    keywords = {**keywords, "device": "meta"} if "device" in keywords else keywords
    result = _allocate(op(*shapes, **keywords), index)
    output = result.contents
    if "empty" not in str(op):
        _enqueue(
            str(op), current_stream(index), tensors, lambda: output.copy_(op(*inputs, **options))
        )
    return result


def _to_copy(source, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    device, order = device or source.device, memory_format or torch.preserve_format
    where = "cpu" if device.type == "cpu" else "meta"
    target = torch.empty_like(_meta(source), dtype=dtype, device=where, memory_format=order)
    target = target if device.type == "cpu" else _allocate(target, _index(device))
    return _copy(target, source, non_blocking)


@locked
def _copy(target, source, non_blocking=False):
    to, values = (getattr(tensor, "contents", tensor) for tensor in (target, source))
    streams = [current_stream(t.device.index) for t in (source, target) if isinstance(t, Sim)]
    host = next((tensor for tensor in (source, target) if not isinstance(tensor, Sim)), None)
    if host is source:
        machine.uploads.append((source.dtype, source.nbytes, machine.is_pinned(source), streams[0]))
        values = source if machine.is_pinned(source) else source.clone()
    if len(set(streams)) == 2:  # a barrier on each side, as in ATen/native/cuda/Copy.cu
        streams[0].wait_event(Event(streams[1]))
    was_pinned = host is not None and machine.is_pinned(host)

    def work():
        if was_pinned and not machine.is_pinned(host):
            machine.fault = _ILLEGAL_ACCESS
        to.copy_(values)

    _enqueue("copy", streams[0], (target, source), work)
    if len(set(streams)) == 2:
        streams[1].wait_event(Event(streams[0]))
    if host is not None and not (non_blocking and was_pinned):
        streams[0].block_host("copy")
    return target


def _index(place):
    return current_device() if place.index is None else place.index


def _empty(size, stride=None, *, dtype=None, device=None, **_):
    like = torch.empty(size, dtype=dtype, device="meta")
    return _allocate(like if stride is None else like.as_strided(size, stride), _index(device))


def install():
    backend_registration._setup_privateuseone_for_python_backend("sim")
    library = machine.library = torch.library.Library("aten", "IMPL", "PrivateUse1")
    library.impl("empty.memory_format", _empty)
    library.impl("empty_strided", _empty)
    library.impl("_copy_from", lambda source, target, lazy=False: _copy(target, source, lazy))
    runtime = types.SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister)
    vars(torch.sim).update(
        device_count=lambda: 2,
        is_initialized=lambda: True,
        current_device=current_device,
        get_device_name=lambda name: "Simulated GPU",
        device=device,
        Stream=Stream,
        stream=stream,
        current_stream=current_stream,
        Event=Event,
        CUDAGraph=CUDAGraph,
        graph=graph,
        is_current_stream_capturing=lambda: current_stream().is_capturing(),
        synchronize=synchronize,
        cudart=lambda: runtime,
        _sleep=_sleep,
    )
    torch._C._cuda_hasPrimaryContext = lambda index: index in machine.touched
