"""What runs in a worker process: a contiguous share of the envs."""

import contextlib
import marshal
import multiprocessing
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from obsbuf._contract.tree import Node
from obsbuf._errors import ContractError, with_origin
from obsbuf._memory.blocks import SharedBlock, UnsizedBlock
from obsbuf._memory.packing import Array
from obsbuf._memory.private import as_a_worker
from obsbuf._vector.channel import WorkerEnd, channel_memory, cores_memory
from obsbuf._vector.codec import Codec
from obsbuf._vector.core_spreader import CoreSpreader
from obsbuf._vector.exchange import Exchange, columns_of
from obsbuf._vector.infos import freeze

# A request is STEP and a slot number, or a pickled (method name, arguments). A reply is its kind
# and then the data, or empty. INFOS are (row, info, whether it ends an episode) triples.
STEP, INFOS, RESULT, ERROR = b"s", b"i", b"r", b"e"
_SEQUENCES = (tuple, list)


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
    serial: int  # of its vector env, among those that the parent has made


def main(assignment: Assignment) -> None:
    multiprocessing.current_process().daemon = False  # lets an env start processes of its own

    channel = WorkerEnd(channel_memory(assignment.channels, assignment.number))
    spreader = CoreSpreader(
        cores_memory(assignment.channels, assignment.workers), assignment.number
    )
    with as_a_worker(), contextlib.ExitStack() as closing:
        channel.serve(
            _Worker(assignment, channel.current_env, closing).answer, spreader.move_if_crowded
        )


class _Worker:
    """Its envs are known by their rows in the exchange."""

    _exchange: Exchange
    _mode: str

    def __init__(self, assignment: Assignment, current: Any, closing: contextlib.ExitStack) -> None:
        self._base, self._identity = assignment.group.start, (assignment.serial, assignment.number)
        self._rows = range(assignment.envs.start - self._base, assignment.envs.stop - self._base)
        self._factories, self._codec = assignment.factories.functions, assignment.codec
        self._memory, self._current, self._closing = assignment.memory, current, closing
        self._envs: dict[int, Any] = {}
        self._latest: dict[int, Any] = {}  # each env's observation, for a reset of the others
        self._ended = dict.fromkeys(self._rows, False)

    def answer(self, request: bytearray) -> bytes:
        self._current[0] = -1
        try:
            if request.startswith(STEP):
                return self.step(request[1])
            name, arguments = self._codec.loads(request)
            reply: bytes = getattr(self, name)(*arguments)
        except BaseException as error:  # an env that calls sys.exit is reported too
            return ERROR + _pickled(error, self._current[0], self._codec)
        return reply

    def start(self, factories: bytes) -> bytes:
        if factories:
            self._factories = cloudpickle.loads(factories)
        # Forked workers would otherwise all draw the same numbers from the global generators.
        np.random.seed([np.random.randint(2**31), *self._identity])
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(np.random.randint(2**31))
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        return b""

    def build(self) -> bytes:
        for row, factory in zip(self._rows, self._factories, strict=True):
            self._current[0] = self._base + row
            self._envs[row] = factory()
            self._closing.callback(self._envs[row].close)
        return self._results(
            lambda _, env: (env.observation_space, env.action_space, env.metadata, env.render_mode)
        )

    def attach(self, obs: Node, action: Node, num_envs: int, mode: str) -> bytes:
        exchange = Exchange(obs, action, num_envs, self._memory, creates=False)
        self._exchange, self._mode = exchange, mode
        # Quicker than arrays, both to open in C and to read an item from.
        self._targets = [
            [leaf.data for leaf in exchange.leaves(slot)] for slot in range(len(exchange.slots))
        ]
        self._columns = list(map(columns_of, self._targets))
        return b""

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        def call_one(_: int, env: Any) -> Any:
            attribute = env.get_wrapper_attr(name)
            return attribute(*args, **kwargs) if callable(attribute) else attribute

        return self._results(call_one)

    def set_attr(self, name: str, values: list[Any]) -> bytes:
        first = self._rows.start
        return self._results(lambda row, env: env.set_wrapper_attr(name, values[row - first]))

    def reset(self, slot: int, seeds: list[int | None], options: Any, mask: Array) -> bytes:
        infos = []
        for row, env in self._each():
            if mask[row]:
                info = self._reset_one(env, row, slot, seed=seeds[row], options=options)
                infos.append((row, self._frozen(info), False))
            elif self._mode == "Disabled":
                _copy_row(row, self._exchange.final, self._exchange.slots[slot].obs)
            else:
                self._write((self._latest[row], 0.0, False, False), row, slot)
        return INFOS + marshal.dumps(infos)

    def step(self, slot: int) -> bytes:
        exchange, mode, rows, ended = self._exchange, self._mode, self._rows, self._ended
        # Copied, as an env may keep the action that it is given.
        actions = [leaf[rows.start : rows.stop].copy() for leaf in exchange.actions]
        _, reward, terminated, truncated = self._columns[slot]
        infos = []
        for row, env, *action in zip(rows, self._envs.values(), *actions, strict=False):
            self._current[0] = self._base + row
            if ended[row] and mode == "NextStep":
                info = self._reset_one(env, row, slot)
            else:
                result = env.step(exchange.nest_action(action))
                if not isinstance(result, _SEQUENCES) or len(result) != 5:
                    raise _old_interface("step", "(obs, reward, terminated, truncated, info)")
                self._write(tuple(result[:4]), row, slot)
                info, ended[row] = result[4], bool(terminated[row] or truncated[row])
                if ended[row] and mode == "SameStep":
                    _copy_row(row, exchange.slots[slot].obs, exchange.final)
                    infos.append((row, self._frozen(info), True))
                    outcome = reward[row], terminated[row], truncated[row]
                    info = self._reset_one(env, row, slot, outcome)
            if type(info) is not dict or info:
                infos.append((row, self._frozen(info), False))
        return INFOS + marshal.dumps(infos) if infos else b""

    def _reset_one(
        self, env: Any, row: int, slot: int, outcome: Any = (0.0, False, False), **arguments: Any
    ) -> Any:
        result = env.reset(**arguments)
        if not isinstance(result, _SEQUENCES) or len(result) != 2:
            raise _old_interface("reset", "(obs, info)")
        self._write((result[0], *outcome), row, slot)
        self._ended[row] = False
        return result[1]

    def _write(self, result: tuple[Any, ...], row: int, slot: int) -> None:
        self._exchange.result_plan.write(result, self._targets[slot], row)
        # Where partial resets are the rule, a copy is kept: envs may share one render target.
        if self._mode == "Disabled":
            _copy_row(row, self._exchange.slots[slot].obs, self._exchange.final)
        else:
            self._latest[row] = result[0]

    def _each(self) -> Iterator[tuple[int, Any]]:
        for row, env in self._envs.items():
            self._current[0] = self._base + row
            yield row, env

    def _results(self, function: Callable[[int, Any], Any]) -> bytes:
        # Pickled one by one, so that a result which cannot be is blamed on the right env.
        results = [self._codec.dumps(function(row, env)) for row, env in self._each()]
        return RESULT + marshal.dumps(results)

    def _frozen(self, info: object) -> Any:
        if type(info) is dict:
            return freeze(info, self._codec) if info else {}
        if not isinstance(info, Mapping):
            raise TypeError(f"info must be a dict, not {type(info).__name__}.")
        return freeze(dict(info), self._codec)


def _copy_row(row: int, sources: list[Array], targets: list[Array]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target[row] = source[row]


def _old_interface(method: str, expected: str) -> TypeError:
    return TypeError(
        f"{method} must return {expected}. An env written for the old Gym needs a wrapper, such as "
        "shimmy's GymV21CompatibilityV0."
    )


def _pickled(error: BaseException, env: int, codec: Codec) -> bytes:
    """The error under its own type if it can name the env and cross; else as a RuntimeError."""
    origin = f"env {env}" if env >= 0 else "a worker"
    if isinstance(error, ContractError):
        if error._origin:  # from `shape_checked`, whose paths start at an argument or the result
            return codec.dumps(with_origin(error, f"{origin}: {error._origin}"))
        for each in error.errors:  # as in the user's schema
            each.path = each.path.removeprefix("obs/")
        return codec.dumps(with_origin(error, origin))
    trace = f"In the process of {origin}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    plain = RuntimeError(f"{origin}: {''.join(traceback.format_exception_only(error)).rstrip()}")
    plain.add_note(trace)
    try:
        if isinstance(error, Exception) and all(isinstance(part, str) for part in error.args):
            first, *rest = error.args or ("",)
            error.args = (f"{origin}: {first}", *rest)
            if isinstance(error, ImportError):  # which prints `msg`, not its arguments
                error.msg = error.args[0]
            error.add_note(trace)
            data = codec.dumps(error)
            if str(error) == str(codec.loads(data)) and origin in str(error):
                return data
    except Exception:  # whatever its pickling does, the plain error still says it all
        pass
    return codec.dumps(plain)
