"""`obsbuf check`: what an env does that breaks its spaces, or would corrupt stored steps."""

import contextlib
import dataclasses
import json
import sys
import traceback
from typing import Annotated, Any

import gymnasium
import numpy as np
import typer
from gymnasium import wrappers
from rich.console import Console
from rich.progress import track

from obsbuf._checked.envs import SpaceChecks
from obsbuf._checked.leaves import leaves_of
from obsbuf._cli.env_ids import make_env
from obsbuf._cli.mistakes import reported
from obsbuf._contract.schema import Schema
from obsbuf._contract.tree import map_fields
from obsbuf._device.tensors import is_tensor, to_host
from obsbuf._errors import ContractError, printable
from obsbuf._vector.spaces import channels_first

_ADDED_BY_MAKE = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)
_WATCHED = 4  # observations, so that a short ring of arrays shows too


@dataclasses.dataclass
class Problem:
    kind: str
    path: str
    message: str
    step: int  # at which it first came up
    count: int = 0


def check(
    env_id: Annotated[str, typer.Argument(help="A Gymnasium id, or module:id.", metavar="ENV_ID")],
    steps: Annotated[int, typer.Option(min=1, help="Steps to run.")] = 200,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the env and its actions.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Run an env with random actions; report what breaks its spaces, and print its schema."""
    with contextlib.redirect_stdout(sys.stderr):  # envs print
        with reported(ImportError, ValueError):
            env = _made(env_id)
        with contextlib.closing(env):
            run = _Run(env)
            run.play(steps, seed)
    try:
        schema = Schema(map_fields(Schema.of(env.observation_space)._tree, channels_first))
        described = repr(schema)
    except ContractError as error:
        schema, described = None, f"none: {error}"

    problems = list(run.problems.values())
    if as_json:
        results = {
            "env": env_id,
            "steps": run.steps,
            "episodes": run.episodes,
            "problems": [dataclasses.asdict(problem) for problem in problems],
            "schema": schema and json.loads(schema.to_json()),
        }
        print(json.dumps(results))
    else:
        print(f"steps     {run.steps:,} in {run.episodes:,} episode{'s' * (run.episodes != 1)}")
        print(f"schema    {printable(described)}")
        print(f"problems  {len(problems) or 'none'}")
        for each in problems:
            print(f"  {printable(each.message)} ({each.count}×, first at step {each.step})")
    raise typer.Exit(1 if problems else 0)


def _made(env_id: str) -> Any:
    try:
        return make_env(env_id)
    except (gymnasium.error.Error, ImportError, ValueError):
        raise
    except Exception as error:  # the env's own
        raise ValueError(f"{env_id} {_raised(error)}") from error


class _Run:
    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self._limit = env.spec.max_episode_steps if env.spec else None
        # These would stumble over a faulty result before it could be looked at.
        while type(env) in _ADDED_BY_MAKE:
            env = env.env  # type: ignore[attr-defined]
        self._env, self._checks = env, SpaceChecks("", conform=False, finite=True)
        self._held: list[tuple[Any, dict[str, bytes]]] = []  # observations, and what was in them
        self.problems: dict[tuple[str, str], Problem] = {}
        self.steps = self.episodes = 0

    def play(self, steps: int, seed: int) -> None:
        self._env.action_space.seed(seed)
        age = None  # of the running episode
        for _ in track(range(steps), "checking", console=Console(stderr=True), transient=True):
            if age is None:
                self._call("reset", seed=None if self.episodes else seed)
                if ("exception", "reset") in self.problems:
                    return
                self.episodes, age = self.episodes + 1, 0
            self.steps, age = self.steps + 1, age + 1
            if (result := self._call("step", self._env.action_space.sample())) is None:
                return
            if age == self._limit or _is_set(result[2]) or _is_set(result[3]):
                age = None

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """The result, or None if there is none that can be taken apart."""
        try:
            result = getattr(self._env, method)(*args, **kwargs)
        except Exception as error:  # the env's own, which is a finding like any other
            self._note("exception", method, f"{method}: {_raised(error)}")
            return None
        try:
            self._checks.check(self._env, method, result)
        except ContractError as error:
            for fault in error.errors:
                path = method if fault.path == "result" else fault.path
                self._note(
                    type(fault).__name__, path, path + fault._line().removeprefix(fault.path)
                )
            if error.path == "result":
                return None
        self._watch(result[0])
        return result

    def _watch(self, obs: Any) -> None:
        changed = {
            path
            for earlier, contents in self._held
            for path, _ in contents.items() - _contents(earlier).items()
        }
        for path in sorted(changed):
            fix = "Return a copy, or whoever keeps an observation sees it change."
            text = f"{path}: the array, or what holds it, is reused between steps. {fix}"
            self._note("reused", path, text)
        self._held = [*self._held[1 - _WATCHED :], (obs, _contents(obs))]

    def _note(self, kind: str, path: str, message: str) -> None:
        self.problems.setdefault((kind, path), Problem(kind, path, message, self.steps)).count += 1


def _contents(obs: Any) -> dict[str, bytes]:
    return {
        path: to_host(leaf).tobytes() if is_tensor(leaf) else np.asarray(leaf).tobytes()
        for path, leaf in leaves_of(obs, "obs")
        if isinstance(leaf, np.ndarray | np.generic | int | float | str) or is_tensor(leaf)
    }


def _is_set(flag: Any) -> bool:
    leaves = [leaf for _, leaf in leaves_of(flag, "")]  # a faulty flag may be anything
    return all(np.all(to_host(leaf) if is_tensor(leaf) else leaf) for leaf in leaves)


def _raised(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"raised {type(error).__name__}: {error} ({place.filename}:{place.lineno})"
