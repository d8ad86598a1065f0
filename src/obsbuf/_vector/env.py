"""The vector env."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self

import gymnasium
import numpy as np
from gymnasium.error import NoAsyncCallError
from gymnasium.vector import AutoresetMode

from obsbuf._arguments import autoreset_name, fixed_arguments, flag, whole_number
from obsbuf._contract.field import Field, replaced
from obsbuf._contract.plan import Plan
from obsbuf._contract.remedies import FIXED, Remedies
from obsbuf._contract.schema import Schema, as_schema
from obsbuf._contract.tree import Branch, Node, map_fields, offering
from obsbuf._device.names import parse_device, resolve_device
from obsbuf._device.origins import joined
from obsbuf._device.tensors import concatenate
from obsbuf._errors import ContractError, StructureError, warn, warn_unused
from obsbuf._memory.limits import available_cores
from obsbuf._memory.packing import Array
from obsbuf._vector import infos, spaces
from obsbuf._vector.actions import actions_for
from obsbuf._vector.exchange import SCALAR_REWARD, Columns, Declared
from obsbuf._vector.group import Group, Result
from obsbuf._vector.local_pool import LocalPool
from obsbuf._vector.pool import Pool, Shares
from obsbuf._vector.worker_pool import WorkerPool

Step = tuple[Any, Any, Any, Any, dict[str, Any]]

_RESET_MASK = Plan(offering(Branch({"reset_mask": Field((), "bool")}, is_tuple=True), FIXED))
_UNDECLARED_REWARD = Remedies(note="For another kind of reward, give VectorEnv reward=.")
_ONE_OBS = "Declare in obs= what they all give, or wrap them so that they agree."


@fixed_arguments()
class VectorEnv(gymnasium.vector.VectorEnv[Any, Any, Any]):
    """Envs in worker processes, which conform each observation straight into shared memory.

    Nothing that a call returned changes later. Use it from one thread at a time.

    Args:
        env_fns: A function for each env that makes it.
        obs: A schema, field or space. By default the env's space, with images channels-first.
        reward: A field for one env's reward. By default a float64 scalar.
        num_workers: Processes to share the envs. By default one for each available core. With 0,
            the envs run in this process.
        groups: Contiguous shares of the envs, which `send` and `recv` step apart.
        device: Where results arrive, as tensors. With `None` they are NumPy arrays.
        autoreset_mode: `"SameStep"`, `"NextStep"`, `"Disabled"`, or an `AutoresetMode`.
        on_failure: With `"restart"`, an env that raises, hangs or dies is made again and reset.
            `info["restarted"]` marks its row, which is no transition.
        timeout: Seconds that making the envs, or any later call, may take.
        context: A `multiprocessing` start method or context.
    """

    schema: Schema
    """That of one env's observation as it comes out, to give to a buffer."""
    groups: tuple[range, ...]
    """The envs of each group."""
    autoreset_mode: AutoresetMode

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        *,
        obs: Any = None,
        reward: Field | None = None,
        num_workers: int | None = None,
        groups: int = 1,
        device: Any = None,
        autoreset_mode: str | AutoresetMode = AutoresetMode.SAME_STEP,
        on_failure: Literal["raise", "restart"] = "raise",
        timeout: float | None = None,
        context: Any = None,
    ) -> None:
        factories = checked_factories(env_fns)
        if on_failure not in ("raise", "restart"):
            raise ValueError(f'on_failure: expected "raise" or "restart", found {on_failure!r}.')
        self.num_envs, self._restarts = len(factories), on_failure == "restart"
        vars(self)["autoreset_mode"] = AutoresetMode(autoreset_name(autoreset_mode))
        schema, rewards = None if obs is None else as_schema(obs), _reward_field(reward)
        device = None if device is None else parse_device(device)
        shares = worker_shares(self.num_envs, groups, num_workers)
        vars(self)["groups"] = tuple(dict.fromkeys(group for group, _ in shares))
        if num_workers == 0:
            for name, value in (("timeout=", timeout), ("context=", context)):
                if value is not None:
                    warn_unused(name, "with num_workers=0 the envs run in this process")

        pool = start_pool(factories, shares, num_workers, context, timeout)
        try:
            self._pool = pool  # which runs Python code, and so can be interrupted
            self._set_up(schema, rewards, device)
        except BaseException:
            pool.stop()
            raise

    def _set_up(self, schema: Schema | None, reward: Node, device: str | None) -> None:
        descriptions = self._pool.ask("making the envs", "build")
        obs_spaces, action_spaces, metadata, render_modes = zip(*descriptions, strict=True)
        self.metadata = {**metadata[0], "autoreset_mode": self.autoreset_mode}
        self.render_mode = render_modes[0]
        # Only now, so that no worker is forked from a process that has just asked CUDA anything.
        device = device and resolve_device(device)

        obs = schema._tree if schema else _observed(spaces.widest(obs_spaces, _ONE_OBS))
        self.schema = Schema(map_fields(obs, lambda f: replaced(f.stored, device=device)))
        first = spaces.conformed_space(obs, obs_spaces[0])
        conformed = [
            first if space == obs_spaces[0] else spaces.conformed_space(obs, space)
            for space in obs_spaces
        ]
        self.single_observation_space = spaces.widest(conformed, spaces.WRAP_THEM)
        self.observation_space = spaces.batched(self.single_observation_space, conformed)
        self.single_action_space = spaces.widest(action_spaces, spaces.WRAP_THEM)
        self.action_space = spaces.batched(self.single_action_space, action_spaces)

        self._actions = actions_for(action_spaces)
        self._nest_obs = self.schema._plan.nest
        declared = Declared(obs, self._actions.tree, reward)
        options = self._actions, self.autoreset_mode.value, device, self._restarts
        self._groups = [Group(self._pool, envs, declared, *options) for envs in self.groups]
        if self._restarts:
            self._pool.survive_losses()

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Reset every env, or those in `options["reset_mask"]`. Env i gets the seed `seed + i`."""
        self._pool.require_running()
        seeds = each_seed(seed, self.num_envs)
        mask = np.ones(self.num_envs, bool)
        if options is not None and "reset_mask" in options:
            options = dict(options)
            mask = _checked_mask(options.pop("reset_mask"), self.num_envs)
        for group in () if mask.all() else self._groups:
            group.require_observations()
        with self._all_or_none():
            for group in self._groups:
                rows = slice(group.envs.start, group.envs.stop)
                group.send_reset(seeds[rows], options, mask[rows])
            obs, *_, info = self._receive_all()
        return obs, info

    def step(self, actions: Any) -> Step:
        """Step every env. Unless `reward` is declared, rewards are float64, as in Gymnasium."""
        self._pool.require_running()
        if len(self._groups) == 1:
            return self._as_step(self._groups[0].step(actions), self.num_envs)
        self._send_all(actions)
        with self._all_or_none():
            return self._receive_all()

    def send(self, actions: Any, group: int = 0) -> None:
        """Start a step of the envs in `self.groups[group]`, with an action for each, and return."""
        chosen = self._group(group)
        chosen.require_steppable()
        chosen.send_step(actions)

    def recv(self, group: int = 0) -> Step:
        """Wait for the step that `send` started. The result has a row for each env of the group."""
        chosen = self._group(group)
        return self._as_step(chosen.receive(), len(chosen.envs))

    def ready(self, timeout: float | None = None) -> int:
        """Wait until a group has finished its step. Returns the one that has been ready longest.

        After `timeout` seconds it raises `TimeoutError`, and the groups go on stepping.
        """
        self._pool.require_running()
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout: expected 0 or more seconds, or None; found {timeout!r}.")
        stepping = {number: each.workers for number, each in enumerate(self._groups) if each.sent}
        if not stepping:
            raise NoAsyncCallError("No group is stepping. Call send() first.", "step")
        if (first := self._pool.first_ready(stepping, timeout)) is None:
            raise TimeoutError(f"No group was ready within {timeout:g} s. They are still stepping.")
        return first

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read an attribute that is not callable."""
        self._require_idle()
        return tuple(self._pool.ask(name, "call", name, args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env: to one value, or to the items of a list or tuple."""
        self._require_idle()
        self._pool.set_attr(name, values)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    @property
    def closed(self) -> bool:
        """True once it is closed, by `close` or by a failure."""
        pool = vars(self).get("_pool")
        return bool(vars(self).get("closed") or (pool and pool.is_stopped))

    @closed.setter
    def closed(self, value: bool) -> None:
        vars(self)["closed"] = value

    def close(self, **kwargs: Any) -> None:
        """Close the envs and stop the workers. Closing again does nothing."""
        if not vars(self).get("closed"):  # after a failure there is still memory to let go of
            self.close_extras(**kwargs)
            self.closed = True

    def close_extras(self, **kwargs: Any) -> None:
        """Stop the workers. `close` calls this, as does leaving a `with` block.

        As in Gymnasium, `timeout` is the seconds that they get, and `terminate=True` gives none.
        """
        seconds = 0 if flag("terminate", kwargs.get("terminate")) else kwargs.get("timeout")
        if pool := getattr(self, "_pool", None):
            pool.stop(seconds=seconds)
        self._groups = []
        for name in kwargs.keys() - {"terminate", "timeout"}:
            warn_unused(f"{name}=", "`close` takes only timeout= and terminate=")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _group(self, number: int) -> Group:
        self._pool.require_running()
        if whole_number("group", number, least=0) >= len(self.groups):
            raise ValueError(f"group: expected a number below {len(self.groups)}, found {number}.")
        return self._groups[number]

    def _require_idle(self) -> None:
        self._pool.require_running()
        for group in self._groups:
            group.require_idle()

    @contextlib.contextmanager
    def _all_or_none(self) -> Iterator[None]:
        """If one group fails, the results of the others are lost too."""
        try:
            yield
        except BaseException:
            for group in self._groups:
                group.abandon()
            raise

    def _send_all(self, actions: Any) -> None:
        for group in self._groups:
            group.require_steppable()
        shares = self._actions.split(actions, self.groups)
        with self._all_or_none():
            for group, share in zip(self._groups, shares, strict=True):
                group.send_step(share)

    def _receive_all(self) -> Step:
        results = [group.receive() for group in self._groups]
        if len(results) == 1:
            return self._as_step(results[0], self.num_envs)
        shares, reported, rows_restarted = zip(*results, strict=True)
        obs, *outcome = zip(*shares, strict=True)
        leaves = list(map(joined, zip(*obs, strict=True)))
        placed = list(zip(self.groups, reported, rows_restarted, strict=True))
        rows = [(envs[row], info) for envs, pairs, _ in placed for row, info in pairs]
        restarted = [envs[row] for envs, _, own in placed for row in own]
        columns = Columns(leaves, *map(concatenate, outcome))
        return self._as_step((columns, rows, restarted), self.num_envs)

    def _as_step(self, result: Result, size: int) -> Step:
        (obs, reward, terminated, truncated), reported, restarted = result
        info = infos.merge(reported, size) if reported else {}
        if self._restarts:
            if "restarted" in info:
                warn(
                    'obsbuf: on_failure="restart" replaces an env\'s info["restarted"]. Rename it.'
                )
            info["restarted"], info["_restarted"] = np.zeros(size, bool), np.full(size, True)
            for row in restarted:
                info["restarted"][row] = True
        return self._nest_obs(obs), reward, terminated, truncated, info


def checked_factories(env_fns: Iterable[Callable[[], Any]]) -> list[Callable[[], Any]]:
    factories = [] if callable(env_fns) else list(env_fns)
    if not factories or not all(map(callable, factories)):
        raise ValueError("env_fns: expected a list of functions, as in [make_env] * 8.")
    return factories


def worker_shares(count: int, groups: int, workers: int | None) -> Shares:
    """Without workers, each group is one share."""
    if whole_number("groups", groups, least=1) > count:
        raise ValueError(f"groups: expected at most one for each of {count} envs, found {groups}.")
    workers = max(available_cores(), groups) if workers is None else workers
    workers = whole_number("num_workers", workers, least=0) or groups
    workers = min(whole_number("num_workers", workers, least=groups), count)
    split = zip(_split(range(count), groups), _split(range(workers), groups), strict=True)
    return [(envs, own) for envs, ids in split for own in _split(envs, min(len(ids), len(envs)))]


def start_pool(
    factories: Sequence[Callable[[], Any]],
    shares: Shares,
    workers: int | None,
    context: Any,
    timeout: float | None,
    keeps_errors: bool = False,
) -> Pool[Any]:
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout: expected seconds above 0, or None; found {timeout!r}.")
    if workers == 0:
        return LocalPool(factories, shares)
    return WorkerPool(factories, shares, context, timeout, keeps_errors)


def _observed(space: Any) -> Node:
    try:
        return map_fields(Schema.of(space)._tree, spaces.channels_first)
    except ContractError as error:
        error.fix += ' Or say what to take in obs=, with Schema(..., unknown="ignore") for a part.'
        raise


def _reward_field(reward: Any) -> Node:
    if reward is None:
        return offering(SCALAR_REWARD, _UNDECLARED_REWARD)
    if not isinstance(field := as_schema(reward)._tree, Field):
        raise StructureError("reward", "one field", "several", 'Write Field("2", "float32").')
    return replaced(field, device=None, source=field.source if field.shape else "1")


def _split(rows: range, parts: int) -> list[range]:
    ends = [len(rows) * part // parts for part in range(parts + 1)]
    return [rows[start:stop] for start, stop in itertools.pairwise(ends)]


def each_seed(seed: Any, count: int) -> list[int | None]:
    if seed is None:
        return [None] * count
    if not np.iterable(seed):
        seed = range(first := whole_number("seed", seed, least=0), first + count)
    if len(seed) != count:
        raise ValueError(f"seed: expected one seed or a list of {count}, found {len(seed)}.")
    return [None if one is None else whole_number("seed", one, least=0) for one in seed]


def _checked_mask(mask: Any, count: int) -> Array:
    (checked,) = _RESET_MASK.conform((mask,), (count,))
    if not checked.any():
        raise ValueError("reset_mask: expected at least one True, found none.")
    return checked
