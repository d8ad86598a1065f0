"""`CheckedEnv`."""

from typing import Any

import gymnasium
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorEnv, VectorWrapper

from obsbuf._arguments import fixed_arguments, flag
from obsbuf._checked.decorator import is_enabled
from obsbuf._checked.envs import SpaceChecks
from obsbuf._errors import brief
from obsbuf._pickling import State, pickled_as, read_state, versioned


class _Checking:
    env: Any
    _checks: SpaceChecks

    def reset(self, **kwargs: Any) -> Any:
        return self._checks.check(self.env, "reset", self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        self._checks.check(self.env, "action", action)
        return self._checks.check(self.env, "step", self.env.step(action))


@fixed_arguments("conform", "finite")
class CheckedEnv(_Checking, gymnasium.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Checks each `reset` and `step` of an env against its own spaces.

    For a vector env the result is a `VectorWrapper`, and with `OBSBUF_CHECK=0` it is `env` itself.

    Args:
        env: A Gymnasium env or vector env.
        conform: Cast and transpose observations to fit, by the rules of `Schema.conform`.
        finite: Refuse NaN and infinity in actions, observations and rewards.
    """

    def __new__(cls, env: Any = None, *, conform: bool = False, finite: bool = False) -> Any:
        conform, finite = flag("conform", conform), flag("finite", finite)
        if isinstance(env, VectorEnv):
            return _CheckedVectorEnv(env, conform, finite) if is_enabled() else env
        # Python would run `__init__` again on a CheckedEnv that is returned from here.
        is_skipped = env is not None and not is_enabled() and not isinstance(env, cls)
        return env if is_skipped else super().__new__(cls)

    def __init__(self, env: Any, *, conform: bool = False, finite: bool = False) -> None:
        if not isinstance(env, gymnasium.Env):
            raise TypeError(f"env: expected a Gymnasium env or vector env, found {brief(env)}.")
        RecordConstructorArgs.__init__(self, conform=conform, finite=finite)
        gymnasium.Wrapper.__init__(self, env)
        self._checks = SpaceChecks(type(env.unwrapped).__name__, conform, finite)


@pickled_as("checked vector env")
@fixed_arguments("conform", "finite")
class _CheckedVectorEnv(_Checking, VectorWrapper):
    def __init__(self, env: Any, conform: bool, finite: bool) -> None:
        VectorWrapper.__init__(self, env)
        self._checks = SpaceChecks(type(env.unwrapped).__name__, conform, finite)

    def __getstate__(self) -> State:
        return versioned(vars(self))

    def __setstate__(self, state: State) -> None:
        vars(self).update(read_state("checked vector env", state))
