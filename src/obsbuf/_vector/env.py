"""The vector env."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from obsbuf._arguments import autoreset_name, whole_number
from obsbuf._contract.field import Field, replaced
from obsbuf._contract.plan import Plan
from obsbuf._contract.schema import Schema, as_schema
from obsbuf._contract.tree import Branch, map_fields
from obsbuf._device.names import parse_device, resolve_device
from obsbuf._device.tensors import to_device
from obsbuf._memory.limits import available_cores
from obsbuf._memory.packing import Array
from obsbuf._memory.pool import Pool
from obsbuf._vector import infos, spaces, worker
from obsbuf._vector.crew import Crew
from obsbuf._vector.exchange import STAGING, Exchange

_RESET_MASK = Plan(Branch({"reset_mask": Field((), "bool")}, is_tuple=True))


class VectorEnv(gymnasium.vector.VectorEnv[Any, Any, Any]):
    """Envs in worker processes, which conform each observation straight into shared memory.

    Nothing that a call returned changes later. Use it from one thread at a time.

    Args:
        env_fns: A function for each env that makes it.
        obs: A schema, field or space. By default the env's space, with images channels-first.
        num_workers: Processes to share the envs. By default one for each available core.
        device: Where results arrive, as tensors. With `None` they are NumPy arrays.
        autoreset_mode: `"SameStep"`, `"NextStep"`, `"Disabled"`, or an `AutoresetMode`.
        timeout: Seconds that making the envs, or any later call, may take.
        context: A `multiprocessing` start method or context.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        *,
        obs: Any = None,
        num_workers: int | None = None,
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
        self.autoreset_mode = AutoresetMode(autoreset_name(autoreset_mode))
        schema = None if obs is None else as_schema(obs)
        device = None if device is None else parse_device(device)
        workers = available_cores() if num_workers is None else num_workers
        workers = min(whole_number("num_workers", workers, least=1), self.num_envs)

        self._crew = Crew(factories, _split(range(self.num_envs), workers), context, timeout)
        try:
            self._set_up(schema, device)
        except BaseException:
            self._crew.stop()
            raise

    def _set_up(self, schema: Schema | None, device: str | None) -> None:
        descriptions = self._crew.ask("build", task="making the envs")
        obs_space, self.single_action_space, metadata, self.render_mode = descriptions[0]
        for row, description in enumerate(descriptions):
            for mine, first in zip(description[:2], descriptions[0], strict=False):
                if mine != first:
                    raise ValueError(f"env {row}: expected env 0's space {first}, found {mine}.")
        self.metadata = {**metadata, "autoreset_mode": self.autoreset_mode}
        # Only now, so that no worker is forked from a process that has just asked CUDA anything.
        self._device = device and resolve_device(device)

        obs = (schema or Schema.of(obs_space))._tree
        obs = obs if schema else map_fields(obs, spaces.channels_first)
        action = map_fields(Schema.of(self.single_action_space)._tree, spaces.unnamed)
        self.schema = Schema(map_fields(obs, lambda f: replaced(f.stored, device=self._device)))
        self.single_observation_space = spaces.conformed_space(obs, obs_space)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

        self._exchange = Exchange(obs, action, self.num_envs)
        self._crew.ask("attach", self._exchange, self.autoreset_mode.value)
        self._pool = Pool(self._exchange.packing.specs[:-3])
        self._ended = np.zeros(self.num_envs, bool)
        self._has_reset = self._failed = False

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Reset every env, or those in `options["reset_mask"]`. Env i gets the seed `seed + i`."""
        self._crew.require_running()
        seeds = _seeds(seed, self.num_envs)
        mask = np.ones(self.num_envs, bool)
        if options is not None and "reset_mask" in options:
            options = dict(options)
            mask = _checked_mask(options.pop("reset_mask"), self.num_envs)
        if not mask.all() and (self._failed or not self._has_reset):
            raise ResetNeeded("Reset every env before resetting only some.")

        slot, root = self._lend()
        self._failed = True
        frozen = self._crew.ask("reset", slot, seeds, options, mask)
        self._has_reset, self._failed = True, False
        self._ended &= ~mask
        return self._observation(slot, root), self._info(frozen)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step every env. Rewards are float64, as in Gymnasium."""
        self._crew.require_running()
        if self._failed:
            raise ResetNeeded("The last call failed or was interrupted partway. Call reset().")
        if self.autoreset_mode is AutoresetMode.DISABLED and self._ended.any():
            raise ResetNeeded(
                f"Envs {np.flatnonzero(self._ended).tolist()} have ended, and autoreset is off. "
                'Call reset(options={"reset_mask": terminated | truncated}).'
            )
        exchange = self._exchange
        if not exchange.action_plan.native.write((actions,), exchange.actions, -1, False):
            conformed = exchange.action_plan.conform((actions,), (self.num_envs,))
            for leaf, values in zip(exchange.actions, conformed, strict=True):
                leaf[...] = values

        slot, root = self._lend()
        self._failed = True
        frozen = self._crew.exchange(
            "step", [worker.STEP + bytes([slot])] * len(self._crew.members)
        )
        self._failed = False
        reward, terminated, truncated = (leaf.copy() for leaf in exchange.slots[slot][-3:])
        self._ended = terminated | truncated
        info = self._info(frozen) if frozen else {}
        if self._device:
            reward = reward.astype(np.float32) if self._device.startswith("mps") else reward
            reward, terminated, truncated = to_device((reward, terminated, truncated), self._device)
        return self._observation(slot, root), reward, terminated, truncated, info

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read an attribute that is not callable."""
        return tuple(self._crew.ask("call", name, args, kwargs, task=name))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env: to one value, or to the items of a list or tuple."""
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"values: expected {self.num_envs} of them, found {len(values)}.")
        shares = [[values[row] for row in member.rows] for member in self._crew.members]
        requests = [cloudpickle.dumps(("set_attr", (name, share))) for share in shares]
        self._crew.exchange("set_attr", requests)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    def close_extras(self, **kwargs: Any) -> None:
        if crew := getattr(self, "_crew", None):
            crew.stop()
        for name in ("_exchange", "_pool"):
            vars(self).pop(name, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _lend(self) -> tuple[int, Array | None]:
        return self._exchange.lend() if self._device in (None, "cpu") else (STAGING, None)

    def _observation(self, slot: int, root: Array | None) -> Any:
        if root is not None:
            return self._deliver(self._exchange.packing.views(root)[:-3])
        leaves = self._exchange.slots[slot][:-3]
        if self._device in (None, "cpu"):
            copies = self._pool.take()
            for copy, leaf in zip(copies, leaves, strict=True):
                copy[...] = leaf
            leaves = [copy.view() for copy in copies]
        return self._deliver(leaves)

    def _deliver(self, leaves: list[Any]) -> Any:
        if self._device:
            leaves = to_device(map(np.asarray, leaves), self._device)
        return self.schema._plan.nest(leaves)

    def _info(self, frozen: list[tuple[int, Any, bool]]) -> dict[str, Any]:
        thawed = []
        for row, info, is_final in frozen:
            info = infos.thaw(info)
            if is_final:
                final_obs = self._deliver([leaf[row].copy() for leaf in self._exchange.final])
                info = {"final_obs": final_obs, "final_info": info}
            thawed.append((row, info))
        return infos.merge(thawed, self.num_envs)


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
