"""Runs a contiguous share of the envs, in a worker or in the caller's process."""

import bdb
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.tree import nester
from obsbuf._errors import ContractError
from obsbuf._memory.blocks import UnsizedBlock
from obsbuf._memory.packing import Array
from obsbuf._vector.codec import Codec
from obsbuf._vector.exchange import Declared, Exchange
from obsbuf._vector.generators import Generators
from obsbuf._vector.infos import freeze

# `reset` and `step` reply with (row, kind, data): a frozen info, that of an episode's last step,
# an error from the codec, or the names of the global generators that were used.
INFO, FINAL_INFO, FAILURE, GENERATORS = range(4)
Report = tuple[int, int, Any]
Resets = dict[int, dict[str, Any]]  # the arguments of `reset`, by row

_RESET, _STEP = ("obs", "info"), ("obs", "reward", "terminated", "truncated", "info")


class Runner:
    """Its envs are known by their rows in the group's exchange. Replies are lists.

    `current_env[0]` has the number of the env that is running or has just raised, or else -1.
    """

    _exchange: Exchange
    _mode: str

    def __init__(
        self, group: range, envs: range, memory: UnsizedBlock, codec: Codec, current_env: Any
    ) -> None:
        self.current_env = current_env
        self.built: set[int] = set()  # the envs' ids; runners in one process share it
        self._base, self._memory, self._codec = group.start, memory, codec
        self._rows = range(envs.start - group.start, envs.stop - group.start)
        self._envs: dict[int, Any] = dict.fromkeys(self._rows)
        self._unusable = set(self._rows)  # not made yet, or failed: the next reset makes them
        self._latest: list[Any] = [None] * len(group)  # observations, for a reset of the others
        self._resets_next = [False] * len(group)
        self._survived: tuple[type[BaseException], ...] = ()

    def start(
        self,
        factories: Sequence[Callable[[], Any]],
        generators: Generators,
        failures: type[BaseException] = Exception,
    ) -> None:
        """`failures` are what an env may raise and be restarted for."""
        self._factories = dict(zip(self._rows, factories, strict=True))
        self._generators, self._failures = generators, failures

    def run(self, method: str, arguments: tuple[Any, ...]) -> list[Any]:
        self.current_env[0] = -1
        items: list[Any] = getattr(self, method)(*arguments)
        self.current_env[0] = -1
        return items

    def close(self) -> None:
        for row in self._rows:
            self._close_one(row)

    def build(self) -> list[Any]:
        for row, _ in self._each():
            self._make_one(row)
            env = self._envs[row]
            if (inner := id(getattr(env, "unwrapped", env))) in self.built:
                raise ValueError("env_fns: several gave the same env. Each must make a new one.")
            self.built.add(inner)
        return self._results(
            lambda _, env: (env.observation_space, env.action_space, env.metadata, env.render_mode)
        )

    def attach(self, declared: Declared, mode: str, restarts: bool) -> list[Any]:
        exchange = Exchange(declared, len(self._latest), self._memory, creates=False)
        self._exchange, self._mode = exchange, mode
        reward = exchange.result_plan.fields["reward"]
        is_float = not reward.shape and reward.dtype == np.float64  # quicker to write than an array
        self._no_reward = 0.0 if is_float else np.zeros(reward._layouts[0].shape, reward.dtype)
        self._survived = (self._failures,) if restarts else ()
        # Quicker than arrays, both to open in C and to read an item from.
        self._targets = [
            [leaf.data for leaf in exchange.leaves(slot)] for slot in range(len(exchange.slots))
        ]
        self._actions = [leaf[self._rows.start : self._rows.stop] for leaf in exchange.actions]
        self._nest_action = None if isinstance(declared.action, Field) else nester(declared.action)
        return []

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        def call_one(_: int, env: Any) -> Any:
            attribute = env.get_wrapper_attr(name)
            return attribute(*args, **kwargs) if callable(attribute) else attribute

        return self._results(call_one)

    def set_attr(self, name: str, values: list[Any]) -> list[Any]:
        first = self._rows.start
        return self._results(lambda row, env: env.set_wrapper_attr(name, values[row - first]))

    def reset(self, slot: int, resets: Resets, fills_others: bool) -> list[Report]:
        """With `fills_others`, the other rows of the slot get their envs' latest observations."""
        self._generators.before_call()
        reports = []
        for row, _ in self._each():
            try:
                if row in resets:
                    if row in self._unusable:
                        self._make_one(row)
                    info = self._reset_one(row, slot, resets[row], clears=True)
                    reports.append((row, INFO, self._frozen(info)))
                elif fills_others and self._mode == "Disabled":
                    _copy_row(row, self._exchange.final, self._exchange.slots[slot].obs)
                elif fills_others:
                    obs_plan, targets = self._exchange.obs_plan, self._targets[slot]
                    obs_plan.write((self._latest[row],), targets[:-3], row)
            except self._survived as error:
                reports.append(self._failure(row, error))
        return reports + self._generators_used()

    def step(self, slot: int, objects: list[Any] | None = None) -> list[Report]:
        """`objects` has the group's actions, if they are not arrays in the exchange."""
        exchange, mode, base, current = self._exchange, self._mode, self._base, self.current_env
        plan, targets = exchange.result_plan, self._targets[slot]
        write_quickly = plan.native.write  # a Python call less for each env
        latest, resets_next, keeps_copies = self._latest, self._resets_next, mode == "Disabled"
        generators = self._generators
        if watches := not generators.steps_to_skip:
            generators.before_call()
        else:
            generators.steps_to_skip -= 1
        # The actions are copies, as an env may keep what it is given.
        is_array = objects is None and self._nest_action is None
        actions = self._actions[0].copy() if is_array else self._own(objects)
        reports = []
        for (row, env), action in zip(self._envs.items(), actions):  # noqa: B905
            current[0] = base + row
            try:
                if resets_next[row]:
                    info = self._reset_one(row, slot, {}, clears=True)
                else:
                    result = env.step(action)
                    if type(result) is not tuple or len(result) != 5:
                        result = _as_tuple(result, "step", _STEP)
                    obs, reward, ends, is_cut, info = result
                    if not write_quickly((obs, reward, ends, is_cut), targets, row, False):
                        plan.write(result[:4], targets, row)
                    if keeps_copies:
                        _copy_row(row, exchange.slots[slot].obs, exchange.final)
                    else:
                        latest[row] = obs
                        may_end = ends is not False or is_cut is not False
                        if may_end and (targets[-2][row] or targets[-1][row]):  # as checked
                            if mode == "NextStep":
                                resets_next[row] = True
                            else:
                                _copy_row(row, exchange.slots[slot].obs, exchange.final)
                                reports.append((row, FINAL_INFO, self._frozen(info)))
                                info = self._reset_one(row, slot, {}, clears=False)
                if type(info) is not dict or info:
                    reports.append((row, INFO, self._frozen(info)))
            except self._survived as error:
                reports.append(self._failure(row, error))
        return reports + self._generators_used() if watches else reports

    def _generators_used(self) -> list[Report]:
        return [(-1, GENERATORS, names)] if (names := self._generators.used()) else []

    def _own(self, objects: list[Any] | None) -> list[Any]:
        """An action for each env, where they are not the rows of one array."""
        if objects is not None:
            return objects[self._rows.start : self._rows.stop]
        leaves = [leaf.copy() for leaf in self._actions]
        nest: Any = self._nest_action
        return [nest(action) for _, *action in zip(self._rows, *leaves, strict=False)]

    def _make_one(self, row: int) -> None:
        self._close_one(row)
        self._generators.before_making(self._base + row)
        self._envs[row] = self._factories[row]()
        self._generators.after_making()
        self._unusable.discard(row)

    def _close_one(self, row: int) -> None:
        env, self._envs[row], self._latest[row] = self._envs[row], None, None
        try:
            if env is not None:
                env.close()
        except self._failures:
            traceback.print_exc()

    def _failure(self, row: int, error: BaseException) -> Report:
        # A new env would break the contract as well, and the other is someone leaving a debugger.
        if isinstance(error, ContractError | bdb.BdbQuit):
            raise error
        self._unusable.add(row)
        return row, FAILURE, self._codec.dumps_error(error, self._base + row)

    def _reset_one(self, row: int, slot: int, arguments: dict[str, Any], clears: bool) -> Any:
        """With `clears`, the row gets no reward and no flags. Returns the info."""
        result = self._envs[row].reset(**arguments)
        if type(result) is not tuple or len(result) != 2:
            result = _as_tuple(result, "reset", _RESET)
        obs, targets = result[0], self._targets[slot]
        value: tuple[Any, ...]
        if clears:
            plan, value = self._exchange.result_plan, (obs, self._no_reward, False, False)
        else:
            plan, value, targets = self._exchange.obs_plan, (obs,), targets[:-3]
        if not plan.native.write(value, targets, row, False):
            plan.write(value, targets, row)
        # Where partial resets are the rule, a copy is kept: envs may share one render target.
        if self._mode == "Disabled":
            _copy_row(row, self._exchange.slots[slot].obs, self._exchange.final)
        else:
            self._latest[row] = obs
        self._resets_next[row] = False
        return result[1]

    def _each(self) -> Iterator[tuple[int, Any]]:
        for row in self._rows:
            self.current_env[0] = self._base + row
            yield row, self._envs[row]

    def _results(self, function: Callable[[int, Any], Any]) -> list[Any]:
        # One by one, so that a result which cannot be pickled is blamed on the right env.
        return [self._codec.dumps(function(row, env)) for row, env in self._each()]

    def _frozen(self, info: object) -> Any:
        if type(info) is dict:
            return freeze(info, self._codec) if info else {}
        if not isinstance(info, Mapping):
            raise TypeError(f"info must be a dict, not {type(info).__name__}.")
        return freeze(dict(info), self._codec)


def _copy_row(row: int, sources: list[Array], targets: list[Array]) -> None:
    for number, source in enumerate(sources):
        targets[number][row] = source[row]


def _as_tuple(result: Any, method: str, parts: tuple[str, ...]) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) != len(parts):
        raise TypeError(
            f"{method} must return ({', '.join(parts)}). An env written for the old Gym needs a "
            "wrapper, such as shimmy's GymV21CompatibilityV0."
        )
    return tuple(result)
