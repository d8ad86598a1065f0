"""Buffers and a vector env for Stable-Baselines3. docs/sb3.md shows the lines to change."""

try:
    import stable_baselines3  # noqa: F401
except ImportError as error:
    raise ImportError('This adapter needs Stable-Baselines3: pip install "obsbuf[sb3]"') from error

from obsbuf.integrations.sb3._her import HerReplayBuffer
from obsbuf.integrations.sb3._replay import DictReplayBuffer, ReplayBuffer
from obsbuf.integrations.sb3._rollout import DictRolloutBuffer, RolloutBuffer
from obsbuf.integrations.sb3._vec_env import VecEnv

__all__ = [
    "DictReplayBuffer",
    "DictRolloutBuffer",
    "HerReplayBuffer",
    "ReplayBuffer",
    "RolloutBuffer",
    "VecEnv",
]

for _name in __all__:
    globals()[_name].__module__ = __name__  # the name that saved models and buffers record
