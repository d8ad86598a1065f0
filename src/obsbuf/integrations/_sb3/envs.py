"""SB3's side of a vector env's worker. It does not import SB3, which would bring torch along."""

import copy
import os
from collections.abc import Callable
from typing import Any

import gymnasium


class Hosted:
    """One env, which picks its own part out of requests that go to all of them."""

    def __init__(self, make: Callable[[], Any], number: int) -> None:
        self._env, self._number = make(), number
        if not isinstance(env := self._env, gymnasium.Env):
            raise TypeError(f"expected a gymnasium.Env, found a {type(env).__name__}.")
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.metadata, self.render_mode = env.metadata, env.render_mode
        self.step, self.close = env.step, env.close

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """`options` has an item for each env."""
        own = {"options": options[self._number]} if options and options[self._number] else {}
        return self._env.reset(seed=seed, **copy.deepcopy(own))

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self, name)

    def visit(self, numbers: list[int], job: Callable[..., Any], arguments: Any) -> list[Any]:
        """Each env gets its own copy of the arguments, as it would in a process of its own."""
        times = numbers.count(self._number)
        return [job(self._env, *copy.deepcopy(arguments)) for _ in range(times)]


def identity(env: Any) -> tuple[int, int]:
    return os.getpid(), id(env.unwrapped)


def attribute(env: Any, name: str) -> Any:
    return env.get_wrapper_attr(name)


def has_attribute(env: Any, name: str) -> Any:
    return env.has_wrapper_attr(name)


def call(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)


def is_wrapped(env: Any, kind: type) -> bool:
    return isinstance(env, gymnasium.Wrapper) and (
        isinstance(env, kind) or is_wrapped(env.env, kind)
    )
