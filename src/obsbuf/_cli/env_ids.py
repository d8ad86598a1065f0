"""Makes the env that an id on the command line names."""

import importlib.util
from typing import Any

import gymnasium


def make_env(env_id: str) -> Any:
    if env_id.count(":") > 1 or env_id.startswith((".", ":")):
        raise ValueError(f"expected an id such as CartPole-v1 or module:Env-v0, found {env_id!r}.")
    if env_id not in gymnasium.registry and ":" not in env_id:
        if importlib.util.find_spec("ale_py"):
            ale = importlib.import_module("ale_py")  # registers the Atari games
            ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
        elif env_id.startswith("ALE/"):
            raise ImportError("Atari games need ale-py: pip install ale-py")
    return gymnasium.make(env_id)
