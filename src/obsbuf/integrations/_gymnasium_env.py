"""The env's side of Gymnasium's adapter, for the observations that shared memory cannot hold."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from obsbuf._vector.spaces import ARRAY_SPACES, keys_of

# Keys under which they travel in an info: the parts of an observation that are no arrays, and an
# episode's last observation as the env gave it.
OBJECTS, FINAL = "obsbuf objects", "obsbuf final"


def map_objects(space: Any, value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """`value` in dicts and tuples, with `change(space, part)` where a space is not one of arrays.

    What does not fit the space is left for a plan to refuse.
    """
    if isinstance(space, ARRAY_SPACES):
        return value
    if isinstance(space, spaces.Dict) and isinstance(value, Mapping):
        parts = dict(value.items())
    elif isinstance(space, spaces.Tuple) and np.iterable(value):
        parts = dict(enumerate(value))
    else:
        return value if isinstance(space, spaces.Dict | spaces.Tuple) else change(space, value)
    for key in keys_of(space):
        if key in parts:
            parts[key] = map_objects(space[key], parts[key], change)
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def without_objects(space: Any, value: Any) -> tuple[Any, list[Any]]:
    """`value` with an empty tuple in place of each such part, and those parts."""
    objects: list[Any] = []

    def take(_: Any, part: Any) -> tuple[()]:
        objects.append(part)
        return ()

    return map_objects(space, value, take), objects


class Hosted:
    """One env. It steps and resets only while it holds `permit`, if there is one."""

    def __init__(self, make: Callable[[], Any], reports_final: bool, permit: Any) -> None:
        self._env = env = make()
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.metadata, self.render_mode, self.close = env.metadata, env.render_mode, env.close
        self.get_wrapper_attr, self.set_wrapper_attr = env.get_wrapper_attr, env.set_wrapper_attr
        self.unwrapped = env.unwrapped
        self._has_objects = bool(without_objects(env.observation_space, env.observation_space)[1])
        self._reports_final, self._permit = reports_final, permit or contextlib.nullcontext()
        if not (self._has_objects or reports_final or permit):
            vars(self).update(reset=env.reset, step=env.step)

    def reset(self, **arguments: Any) -> Any:
        with self._permit:
            return self._packed(self._env.reset(**arguments), 2)

    def step(self, action: Any) -> Any:
        with self._permit:
            return self._packed(self._env.step(action), 5)

    def _packed(self, result: Any, size: int) -> Any:
        if not isinstance(result, tuple | list) or len(result) != size:
            return result  # for the runner to refuse
        obs, *outcome, info = result
        if isinstance(info, Mapping):
            if self._reports_final and outcome and (outcome[1] or outcome[2]):
                info = {**info, FINAL: obs}
            if self._has_objects:
                obs, objects = without_objects(self.observation_space, obs)
                info = {**info, OBJECTS: objects}
        return obs, *outcome, info
