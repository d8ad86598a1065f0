"""A user's script, run as `__main__`, so that cloudpickle stores all of it by value."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, NewType, NotRequired, TypedDict

import gymnasium
import numpy as np
from jaxtyping import Float, Float32, Shaped, UInt8

from obsbuf import Field, On, Schema, shape_checked

Row = Float32[np.ndarray, "N"]
Count = NewType("Count", int)


class Obs(TypedDict):
    rgb: Shaped[UInt8[np.ndarray, "3"], "N"]  # noqa: F821
    depth: NotRequired[Row]


class Wider(Obs):
    count: Count


class Tree(TypedDict):
    value: Row
    children: "list[Tree]"


class Pair(NamedTuple):
    left: Row
    right: Row


@dataclass
class State:
    row: Row


@shape_checked
def arrays(x: Float[np.ndarray, "*batch N"], size: int) -> Float32[np.ndarray, "N+1 {size}"]:
    return np.zeros((x.shape[-1] + 1, 2), "f4")


@shape_checked
def containers(
    pair: tuple[Row, str], rows: list[Row], *more: Row, named: dict[str, Row] | None = None
) -> None:
    pass


@shape_checked
def records(obs: Obs, tree: Tree, pair: Pair, state: State, mode: Literal["a", "b"]) -> None:
    pass


@shape_checked
def declared(
    value: Annotated[dict, Schema({"x": Field("2", "float32")}), "N"],
    here: Annotated[Row, On("D")],
    there: Annotated[Row, On("device")],
    device: str,
) -> None:
    pass


@shape_checked(conform=True, finite=True)
def conformed(x) -> Annotated[np.ndarray, Field("C=3 H=1 W=2", "float32")]:
    return x


@shape_checked
def only_as_text(obs: "Wider") -> None:
    """cloudpickle could rebuild neither that class nor the `NewType` in it."""


@shape_checked
class Env(gymnasium.Env):
    action_space = observation_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options=None):
        return seed, {}

    def step(self, action):
        return action, 0.0, False, False, {}


CHECKED = {
    each.__name__: each
    for each in (arrays, containers, records, declared, conformed, only_as_text, Pair, State)
} | {"env": Env()}
