"""A worker process: one runner, which answers the requests on a channel."""

import contextlib
import marshal
import multiprocessing
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cloudpickle

from obsbuf._memory.blocks import SharedBlock, UnsizedBlock
from obsbuf._memory.private import as_a_worker
from obsbuf._vector.channel import Bell, WorkerEnd, channel_memory, cores_memory
from obsbuf._vector.codec import Codec
from obsbuf._vector.core_spreader import CoreSpreader
from obsbuf._vector.generators import WorkersGenerators
from obsbuf._vector.runner import Runner

# A request is STEP and a slot number, or a pickled (method name, arguments). A reply is its kind
# and then the data, or empty. QUIET after the slot says that the parent is waiting on this channel
# and needs no bell.
STEP, QUIET, ITEMS, ERROR = b"s", b"q", b"i", b"e"


class Factories:
    """A forked worker has the functions. For any other, they are left in `pickled`, to follow.

    Locks and shared memory pickle only while a process is being started. But starting one blocks
    for good if its arguments are large and it dies, and they are unpickled before it has settled.
    """

    def __init__(self, functions: Iterable[Callable[[], Any]] = ()) -> None:
        self.functions, self.pickled = list(functions), b""

    def __reduce__(self) -> tuple[Any, ...]:
        self.pickled = cloudpickle.dumps(self.functions)
        return Factories, ()


class Assignment(NamedTuple):
    channels: SharedBlock
    number: int  # of the worker's channel
    workers: int
    group: range  # the envs whose rows make up its exchange
    memory: UnsizedBlock  # of that exchange
    envs: range  # its own
    factories: Factories
    codec: Codec
    entropy: list[bytes]  # for the global generators
    identity: tuple[int, int]  # which of the parent's vector envs, and which worker in this place


def main(task: Assignment) -> None:
    multiprocessing.current_process().daemon = False  # lets an env start processes of its own

    channel = WorkerEnd(channel_memory(task.channels, task.number))
    bell = Bell(task.channels, task.workers, task.number)
    spreader = CoreSpreader(cores_memory(task.channels, task.workers), task.number)
    runner = Runner(task.group, task.envs, task.memory, task.codec, channel.current_env)

    rings = True

    def answer(request: bytearray) -> bytes:
        nonlocal rings
        is_step = request.startswith(STEP)
        rings = not is_step or len(request) == 2
        try:
            name, arguments = ("step", (request[1],)) if is_step else task.codec.loads(request)
            items = start(*arguments) if name == "start" else runner.run(name, arguments)
            return ITEMS + marshal.dumps(items) if items else b""
        except BaseException as error:  # an env that calls sys.exit is reported too
            env, channel.current_env[0] = channel.current_env[0], -1
            return ERROR + bytes(task.codec.dumps_error(error, env))

    def start(pickled: bytes) -> list[Any]:
        factories = cloudpickle.loads(pickled) if pickled else task.factories.functions
        generators = WorkersGenerators(task.entropy, task.identity, task.envs)
        runner.start(factories, generators, failures=BaseException)
        return []

    def between() -> None:
        if rings:
            bell.ring()
        spreader.move_if_crowded()

    with as_a_worker(), contextlib.closing(runner):
        channel.serve(answer, between)
