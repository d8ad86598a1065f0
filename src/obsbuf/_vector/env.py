"""The vector env."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from obsbuf._arguments import autoreset_name, fixed_arguments, flag, whole_number
from obsbuf._contract.field import Field, replaced
from obsbuf._contract.plan import Plan
from obsbuf._contract.remedies import FIXED
from obsbuf._contract.schema import Schema, as_schema
from obsbuf._contract.tree import Branch, map_fields, offering
from obsbuf._device.names import parse_device, resolve_device
from obsbuf._device.origins import joined
from obsbuf._device.tensors import concatenate
from obsbuf._errors import warn_unused
from obsbuf._memory.limits import available_cores
from obsbuf._memory.packing import Array
from obsbuf._vector import infos, spaces
from obsbuf._vector.exchange import Columns
from obsbuf._vector.group import Group, Result
from obsbuf._vector.worker_pool import WorkerPool

Step = tuple[Any, Any, Any, Any, dict[str, Any]]

_RESET_MASK = Plan(offering(Branch({"reset_mask": Field((), "bool")}, is_tuple=True), FIXED))


@fixed_arguments()
class VectorEnv(gymnasium.vector.VectorEnv[Any, Any, Any]):
    """Envs in worker processes, which conform each observation straight into shared memory.

    Nothing that a call returned changes later. Use it from one thread at a time.

    Args:
        env_fns: A function for each env that makes it.
        obs: A schema, field or space. By default the env's space, with images channels-first.
        num_workers: Processes to share the envs. By default one for each available core.
        groups: Contiguous shares of the envs, which `send` and `recv` step apart.
        device: Where results arrive, as tensors. With `None` they are NumPy arrays.
        autoreset_mode: `"SameStep"`, `"NextStep"`, `"Disabled"`, or an `AutoresetMode`.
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
        num_workers: int | None = None,
        groups: int = 1,
        device: Any = None,
        autoreset_mode: str | AutoresetMode = AutoresetMode.SAME_STEP,
        timeout: float | None = None,
        context: Any = None,
    ) -> None:
        factories = [] if callable(env_fns) else list(env_fns)
        if not factories or not all(map(callable, factories)):
            raise ValueError("env_fns: expected a list of functions, as in [make_env] * 8.")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout: expected seconds above 0, or None; found {timeout!r}.")
        self.num_envs = len(factories)
        vars(self)["autoreset_mode"] = AutoresetMode(autoreset_name(autoreset_mode))
        schema = None if obs is None else as_schema(obs)
        device = None if device is None else parse_device(device)
        shares = worker_shares(self.num_envs, groups, num_workers)
        vars(self)["groups"] = tuple(dict.fromkeys(group for group, _ in shares))

        pool = WorkerPool(factories, shares, context, timeout)
        try:
            self._pool = pool  # which runs Python code, and so can be interrupted
            self._set_up(schema, device)
        except BaseException:
            pool.stop()
            raise

    def _set_up(self, schema: Schema | None, device: str | None) -> None:
        descriptions = self._pool.ask("making the envs", "build")
        obs_space, self.single_action_space, metadata, self.render_mode = descriptions[0]
        for row, description in enumerate(descriptions):
            for mine, first in zip(description[:2], descriptions[0], strict=False):
                if mine != first:
                    raise ValueError(f"env {row}: expected env 0's space {first}, found {mine}.")
        self.metadata = {**metadata, "autoreset_mode": self.autoreset_mode}
        # Only now, so that no worker is forked from a process that has just asked CUDA anything.
        device = device and resolve_device(device)

        obs = (schema or Schema.of(obs_space))._tree
        obs = obs if schema else map_fields(obs, spaces.channels_first)
        action = map_fields(Schema.of(self.single_action_space)._tree, spaces.unnamed)
        self.schema = Schema(map_fields(obs, lambda f: replaced(f.stored, device=device)))
        self.single_observation_space = spaces.conformed_space(obs, obs_space)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

        mode = self.autoreset_mode.value
        self._groups = [Group(self._pool, envs, obs, action, mode, device) for envs in self.groups]
        self._actions = Plan(Branch({"action": action}, is_tuple=True))

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Reset every env, or those in `options["reset_mask"]`. Env i gets the seed `seed + i`."""
        self._pool.require_running()
        seeds = _seeds(seed, self.num_envs)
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
        """Step every env. Rewards are float64, as in Gymnasium."""
        if len(self.groups) == 1:
            self.send(actions)
            return self.recv()
        self._pool.require_running()
        for group in self._groups:
            group.require_steppable()
        leaves = self._actions.conform((actions,), (self.num_envs,))
        with self._all_or_none():
            for group in self._groups:
                rows = slice(group.envs.start, group.envs.stop)
                group.send_step(*self._actions.nest([leaf[rows] for leaf in leaves]))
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

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read an attribute that is not callable."""
        self._require_idle()
        return tuple(self._pool.ask(name, "call", name, args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env: to one value, or to the items of a list or tuple."""
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"values: expected {self.num_envs} of them, found {len(values)}.")
        self._require_idle()
        pool = self._pool
        shares = [[values[env] for env in handle.envs] for handle in pool.workers]
        requests = [pool.codec.dumps(("set_attr", (name, share))) for share in shares]
        for handle, request in zip(pool.workers, requests, strict=True):
            pool.send("set_attr", [handle], request)
        pool.receive("set_attr", pool.workers)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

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

    def _receive_all(self) -> Step:
        results = [group.receive() for group in self._groups]
        if len(results) == 1:
            return self._as_step(results[0], self.num_envs)
        obs, *outcome = zip(*(result.columns for result in results), strict=True)
        leaves = list(map(joined, zip(*obs, strict=True)))
        placed = zip(self.groups, results, strict=True)
        rows = [(envs[row], info) for envs, result in placed for row, info in result.infos]
        return self._as_step(
            Result(Columns(leaves, *map(concatenate, outcome)), rows), self.num_envs
        )

    def _as_step(self, result: Result, size: int) -> Step:
        obs, reward, terminated, truncated = result.columns
        info = infos.merge(result.infos, size) if result.infos else {}
        return self.schema._plan.nest(obs), reward, terminated, truncated, info


def worker_shares(count: int, groups: int, workers: int | None) -> list[tuple[range, range]]:
    """For each worker, the envs of its group and its own."""
    if whole_number("groups", groups, least=1) > count:
        raise ValueError(f"groups: expected at most one for each of {count} envs, found {groups}.")
    workers = max(available_cores(), groups) if workers is None else workers
    workers = min(whole_number("num_workers", workers, least=groups), count)
    split = zip(_split(range(count), groups), _split(range(workers), groups), strict=True)
    return [(envs, own) for envs, ids in split for own in _split(envs, min(len(ids), len(envs)))]


def _split(rows: range, parts: int) -> list[range]:
    ends = [len(rows) * part // parts for part in range(parts + 1)]
    return [rows[start:stop] for start, stop in itertools.pairwise(ends)]


def _seeds(seed: Any, count: int) -> list[int | None]:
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
