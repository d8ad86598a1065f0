"""Gymnasium's `AsyncVectorEnv`, on obsbuf's workers."""

import copy as copying
import functools
import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, async_vector_env, utils

from obsbuf._arguments import autoreset_name, flag, whole_number
from obsbuf._contract.remedies import Remedies
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import map_fields, offering
from obsbuf._errors import brief, warn
from obsbuf._vector import infos
from obsbuf._vector.actions import ArrayActions, actions_for
from obsbuf._vector.env import checked_factories, each_seed, start_pool, worker_shares
from obsbuf._vector.exchange import SCALAR_REWARD, Declared
from obsbuf._vector.group import Group, Result
from obsbuf._vector.spaces import WRAP_THEM, form_of, leaves_of, unnamed
from obsbuf.integrations._gymnasium_env import FINAL, OBJECTS, Hosted, map_objects, without_objects

__all__ = ["AsyncVectorEnv"]

_REWARD = offering(SCALAR_REWARD, Remedies(note="Other rewards need obsbuf.VectorEnv's reward=."))


class AsyncVectorEnv(async_vector_env.AsyncVectorEnv):  # type: ignore[type-arg,unused-ignore]
    """In place of Gymnasium's, with its arguments. What the envs give and take is checked.

    Args:
        env_fns: A function for each env that makes it.
        shared_memory: Must be false for a custom observation space. Arrays always use it.
        copy: Has no effect, as nothing that a call returned changes later.
        context: A `multiprocessing` start method.
        daemon: Has no effect: workers end with the program, and may start processes.
        worker: Must be `None`.
        observation_mode: `"same"`, `"different"`, or the batch's space and one env's.
        autoreset_mode: An `AutoresetMode`, or its value.
        max_concurrency: How many envs may step or reset at once.
        num_workers: Processes to share the envs. By default each env has its own. With 0, the
            envs run in this process.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: Any = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        num_workers: int | None = None,
    ) -> None:
        self.env_fns = checked_factories(env_fns)
        self.num_envs = count = len(self.env_fns)
        self.shared_memory, self.copy, self.daemon = shared_memory, copy, daemon
        self.context, self.worker, self.max_concurrency = context, worker, max_concurrency
        self.observation_mode = _checked_observation_mode(observation_mode)
        self.autoreset_mode = AutoresetMode(autoreset_name(autoreset_mode))
        if worker is not None:
            raise ValueError(
                f"worker: expected None, found {brief(worker)}. There are no pipes for it to "
                "serve. Move its work into a wrapper of each env, or keep Gymnasium's class."
            )
        shares = worker_shares(count, 1, count if num_workers is None else num_workers)
        options = self.autoreset_mode == AutoresetMode.SAME_STEP, _permit(max_concurrency, context)
        factories = [functools.partial(Hosted, make, *options) for make in self.env_fns]

        self._pending: str | None = None  # "reset", "step" or "call"
        with utils.clear_mpi_env_vars():
            self._pool = start_pool(
                factories, shares, num_workers, context, None, keeps_errors=True
            )
        try:
            self._set_up()
        except BaseException:
            self._pool.stop()
            raise

    def _set_up(self) -> None:
        descriptions = self._pool.ask("making the envs", "build")
        obs_spaces, action_spaces, metadata, render_modes = zip(*descriptions, strict=True)
        self.metadata = {**metadata[0], "autoreset_mode": self.autoreset_mode}
        self.render_mode = render_modes[0]
        self.observation_space, single = _observation_spaces(self.observation_mode, obs_spaces)
        self.single_observation_space, self.single_action_space = single, action_spaces[0]
        _require_alike("action", action_spaces, action_spaces[0], WRAP_THEM)
        self.action_space = utils.batch_space(action_spaces[0], self.num_envs)

        arrays, object_spaces = without_objects(single, single)
        if self.shared_memory:
            _refuse_custom(object_spaces)
        # Each env's latest, since a partial reset reports only the envs that it resets.
        self._objects: list[Any] | None = [None] * self.num_envs if object_spaces else None
        obs = Schema(map_fields(Schema.of(arrays)._tree, unnamed))
        self._nest, actions = obs._plan.nest, actions_for(action_spaces, _UnroundedActions)
        declared, mode = Declared(obs._tree, actions.tree, _REWARD), self.autoreset_mode.value
        self._group = Group(self._pool, range(self.num_envs), declared, actions, mode)

    def reset_async(self, seed: Any = None, options: dict[str, Any] | None = None) -> None:
        """Start a reset of every env, or of those in `options["reset_mask"]`."""
        self._require_idle("reset_async")
        seeds, mask = each_seed(seed, self.num_envs), np.ones(self.num_envs, bool)
        if options is not None and "reset_mask" in options:
            options = dict(options)
            mask = _checked_mask(options.pop("reset_mask"), self.num_envs)
        if not mask.all():
            self._group.require_observations()
        self._group.send_reset(seeds, options, mask)
        self._pending = "reset"

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """Wait for that reset. After a `multiprocessing.TimeoutError` it is still pending."""
        self._finish("reset", timeout)
        return self._obs_and_info(self._group.receive())

    def step_async(self, actions: Any) -> None:
        """Start a step, with a batch like `action_space.sample()`."""
        self._require_idle("step_async")
        self._group.require_steppable()
        if not np.iterable(actions):
            raise TypeError(f"actions: expected {self.num_envs} of them, found {brief(actions)}.")
        # For a Tuple, a list has a batch for each part. As a tuple, it is read in that way too.
        self._group.send_step(map_objects(self.single_action_space, actions, lambda _, part: part))
        self._pending = "step"

    def step_wait(self, timeout: float | None = None) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Wait for that step. After a `multiprocessing.TimeoutError` it is still pending."""
        self._finish("step", timeout)
        obs, info = self._obs_and_info(result := self._group.receive())
        _, reward, terminated, truncated = result[0]
        return obs, reward, terminated, truncated, info

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start to call a method of every env, or to read an attribute that is not callable."""
        self._require_idle("call_async")
        if name in ("reset", "step", "close"):
            raise ValueError(f"name: `call` cannot run {name!r}. Use the vector env's {name}().")
        self._pool.send(name, self._pool.workers, self._pool.request("call", name, args, kwargs))
        self._pending = "call"

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Wait for that call. After a `multiprocessing.TimeoutError` it is still pending."""
        self._finish("call", timeout)
        return tuple(self._pool.answers("a call"))

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env: to one value, or to the items of a list or tuple."""
        self._require_idle("set_attr")
        self._pool.set_attr(name, values)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Stop the workers, which get `timeout` seconds, or none with `terminate`."""
        if pool := vars(self).get("_pool"):
            pool.stop(seconds=0 if flag("terminate", terminate) else timeout)
        vars(self).pop("_group", None)  # and with it the shared memory
        if pending := vars(self).pop("_pending", None):
            warn(
                f"obsbuf: closed before {pending}_wait(), so the result of that {pending} is lost."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_idle(self, method: str) -> None:
        self._pool.require_running()
        if pending := self._pending:
            message = f"{method}: a {pending} is still pending. Call {pending}_wait() first."
            raise AlreadyPendingCallError(message, pending)

    def _finish(self, call: str, timeout: float | None) -> None:
        pool = self._pool
        pool.require_running()
        if self._pending != call:
            message = f"{call}_wait: no {call} is pending. Call {call}_async() first."
            raise NoAsyncCallError(message, call)
        if timeout is not None and pool.first_ready({0: pool.workers}, timeout) is None:
            raise multiprocessing.TimeoutError(
                f"The {call} did not finish within {timeout:g} s. Call {call}_wait() again, or "
                "close(terminate=True)."
            )
        self._pending = None

    def _obs_and_info(self, result: Result) -> tuple[Any, dict[str, Any]]:
        (leaves, *_), reported, _ = result
        obs = self._nest(leaves)
        for row, info in reported:
            if isinstance(last := info.get("final_info"), dict) and FINAL in last:
                info["final_obs"] = last.pop(FINAL)
                last.pop(OBJECTS, None)
            elif self._objects:
                self._objects[row] = info.pop(OBJECTS)
        if self._objects:
            columns = zip(*copying.deepcopy(self._objects), strict=True)
            space = self.single_observation_space
            obs = map_objects(space, obs, lambda part, _: _batch(part, next(columns)))
        self.observations = obs
        return obs, infos.merge(reported, self.num_envs) if reported else {}


class _UnroundedActions(ArrayActions):
    """Checked as any are. Floats wider than their space's then reach the envs as they were."""

    def __init__(self, own: Sequence[Any]) -> None:
        super().__init__(own)
        self._space = utils.batch_space(own[0], len(own))

    def put(self, actions: Any, envs: range, targets: list[memoryview]) -> tuple[Any, ...]:
        super().put(actions, envs, targets)
        is_nested = isinstance(self._space, spaces.Dict | spaces.Tuple)
        if is_nested and not isinstance(actions, dict | tuple):
            return ()
        pairs = list(leaves_of((self._space, actions)))
        # Tensors, and scalars for a Box of one item, need the conversion.
        if not any(_is_wider(given, space.dtype) for space, given in pairs) or not all(
            isinstance(given, np.ndarray | list | tuple) and np.shape(given) == space.shape
            for space, given in pairs
        ):
            return ()
        return (list(utils.iterate(self._space, actions)) if is_nested else actions,)


def _is_wider(value: Any, dtype: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    found = np.dtype(float) if isinstance(value, float) else getattr(value, "dtype", None)
    return isinstance(found, np.dtype) and found.kind == dtype.kind == "f" and found > dtype


def _batch(space: Any, items: Sequence[Any]) -> Any:
    out: Any = utils.create_empty_array(space, len(items))
    return utils.concatenate(space, items, out)


def _permit(count: Any, context: Any) -> Any:
    if count is None:
        return None
    try:
        count = whole_number("max_concurrency", count, least=1)
    except TypeError as error:
        raise ValueError(*error.args) from None
    return multiprocessing.get_context(context).BoundedSemaphore(count)


def _checked_observation_mode(mode: Any) -> Any:
    expected = '"same", "different", or a tuple of the batch\'s space and one env\'s'
    message = f"observation_mode: expected {expected}; found {brief(mode)}."
    if isinstance(mode, tuple) and len(mode) == 2:
        if not all(isinstance(space, spaces.Space) for space in mode):
            raise TypeError(message)
    elif not (isinstance(mode, str) and mode in ("same", "different")):
        raise ValueError(message)
    return mode


def _observation_spaces(mode: Any, own: Sequence[Any]) -> tuple[Any, Any]:
    """The batch's, and one env's."""
    if mode == "same":
        fix = 'If only their bounds differ, pass observation_mode="different".'
        _require_alike("observation", own, own[0], fix)
        return utils.batch_space(own[0], len(own)), own[0]
    single = own[0] if mode == "different" else mode[1]
    _require_alike("observation", own, single, "Only bounds may differ.", form_of)
    return utils.batch_differing_spaces(list(own)) if mode == "different" else mode[0], single


def _require_alike(
    name: str, own: Sequence[Any], expected: Any, fix: str, key: Any = lambda space: space
) -> None:
    for env, space in enumerate(own):
        if space is not expected and key(space) != key(expected):
            raise RuntimeError(
                f"env {env}: expected the {name} space {expected}, found {space}. {fix}"
            )


def _refuse_custom(parts: Iterable[Any]) -> None:
    """As Gymnasium does, so that a script which runs here runs there too."""
    way_for = utils.create_shared_memory.dispatch
    for space in parts:
        if way_for(type(space)) is way_for(spaces.Space):
            kind = type(space).__name__
            raise ValueError(f"shared_memory: a {kind} space needs shared_memory=False.")


def _checked_mask(mask: Any, count: int) -> Any:
    if not isinstance(mask, np.ndarray) or mask.dtype != bool:
        raise TypeError(f"reset_mask: expected a NumPy array of bools, found {brief(mask)}.")
    if mask.shape != (count,) or not mask.any():
        raise ValueError(f"reset_mask: expected {count} flags, not all False; found {brief(mask)}.")
    return mask
