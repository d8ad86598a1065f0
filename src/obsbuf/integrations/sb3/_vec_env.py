"""SB3's vector env interface, on obsbuf's workers."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common import vec_env

from obsbuf._contract.field import Field
from obsbuf._contract.schema import Schema
from obsbuf._errors import warn
from obsbuf._vector.actions import ArrayActions
from obsbuf._vector.env import checked_factories, start_pool, worker_shares
from obsbuf._vector.exchange import Declared
from obsbuf._vector.group import Group
from obsbuf._vector.spaces import WRAP_THEM, widest
from obsbuf.integrations._sb3 import envs as hosted
from obsbuf.integrations._sb3.layout import action_shapes, nested_fields


class VecEnv(vec_env.VecEnv):  # type: ignore[misc,unused-ignore]
    """In place of `SubprocVecEnv`. Observations are checked, and keep the env's own layout.

    Args:
        env_fns: A function for each env that makes it.
        start_method: A `multiprocessing` start method; by default the platform's.
        num_workers: Processes to share the envs. By default one for each available core. With 0,
            the envs run in this process, as in `DummyVecEnv`.
        timeout: Seconds that making the envs, or any later call, may take.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        start_method: str | None = None,
        *,
        num_workers: int | None = None,
        timeout: float | None = None,
    ) -> None:
        makers = checked_factories(env_fns)
        factories: list[Callable[[], Any]] = [
            functools.partial(hosted.Hosted, make, i) for i, make in enumerate(makers)
        ]
        shares = worker_shares(len(makers), 1, num_workers)
        self._pool = start_pool(factories, shares, num_workers, start_method, timeout)
        try:
            self._set_up()
        except BaseException:
            self._pool.stop()
            raise

    def _set_up(self) -> None:
        descriptions = self._pool.ask("making the envs", "build")
        obs_spaces, action_spaces, (metadata, *_), _ = zip(*descriptions, strict=True)
        fields = nested_fields("obs", widest(obs_spaces, WRAP_THEM))
        obs = Schema(fields, unknown="ignore")  # SB3 drops other keys too
        action = nested_fields("action", widest(action_spaces, WRAP_THEM))
        is_array = isinstance(action, Field)
        self._action_shapes = action_shapes(action, len(descriptions)) if is_array else {}
        actions = ArrayActions(action_spaces, takes_columns=True)
        self._nest = obs._plan.nest
        envs, declared = range(len(descriptions)), Declared(obs._tree, actions.tree)
        self._group = Group(self._pool, envs, declared, actions, "SameStep")
        self._group.send_name, self._group.recv_name = "step_async()", "step_wait()"
        super().__init__(len(envs), obs_spaces[0], action_spaces[0])
        self.metadata = metadata | self.metadata
        if len(set(self._visit(None, hosted.identity))) < len(envs):
            raise ValueError("env_fns: several gave the same env. Each call must make a new one.")

    def reset(self) -> Any:
        self._pool.require_running()
        self._group.send_reset(self._seeds, self._options, np.ones(self.num_envs, bool))
        columns, infos, _ = self._group.receive()
        self.reset_infos = [info for _, info in infos]
        self._reset_seeds()
        self._reset_options()
        return self._nest(columns.obs)

    def step_async(self, actions: Any) -> None:
        self._pool.require_running()
        self._group.require_steppable()
        if self._action_shapes and getattr(actions, "shape", None) in self._action_shapes:
            actions = actions.reshape(self._action_shapes[actions.shape])
        self._group.send_step(actions)

    def step_wait(self) -> Any:
        self._pool.require_running()
        (obs, reward, terminated, truncated), reported, _ = self._group.receive()
        dones = terminated | truncated
        ended, timeouts = dones.tolist(), (truncated > terminated).tolist()
        infos: list[dict[str, Any]] = [{} for _ in ended]
        for row, info in reported:  # at an end, the last step's and then the reset's, if it has one
            if not ended[row]:
                infos[row] = info
            elif not infos[row]:
                infos[row] = info["final_info"] | {"terminal_observation": info["final_obs"]}
                self.reset_infos[row] = {}
            else:
                self.reset_infos[row] = info
        for info, timeout in zip(infos, timeouts, strict=True):
            info["TimeLimit.truncated"] = timeout
        return self._nest(obs), reward.astype(np.float32), dones, infos

    def close(self) -> None:
        self._pool.stop()
        vars(self).pop("_group", None)  # and with it the shared memory

    def has_attr(self, attr_name: str) -> bool:
        return all(self._visit(None, hosted.has_attribute, attr_name))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return self._visit(indices, hosted.attribute, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        """As in SB3, this sets it on the outermost wrapper."""
        self._visit(indices, setattr, attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any
    ) -> list[Any]:
        return self._visit(indices, hosted.call, method_name, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return self._visit(indices, hosted.is_wrapped, wrapper_class)

    def get_images(self) -> Sequence[Any]:
        if self.render_mode != "rgb_array":
            warn(f'obsbuf: images need render_mode="rgb_array", not {self.render_mode!r}.')
            return [None] * self.num_envs
        return self.env_method("render")

    def _visit(self, indices: Any, job: Callable[..., Any], *arguments: Any) -> list[Any]:
        """The results of `job(env, *arguments)`, in the order of `indices`."""
        self._pool.require_running()
        self._group.require_idle()
        indices = [indices] if isinstance(indices, np.integer) else self._get_indices(indices)
        numbers = [range(self.num_envs)[index] for index in indices]
        results = self._pool.ask("a call", "call", "visit", (numbers, job, arguments), {})
        return [results[number].pop(0) for number in numbers]
