"""The replay buffer of CleanRL's off-policy scripts. It needs neither CleanRL nor SB3."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from obsbuf._replay.advice import LOOKS_NEXT_STEP
from obsbuf.integrations._sb3.replay import Transitions

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["ReplayBuffer", "ReplayBufferSamples"]

_RESET_ROWS = (
    "obsbuf: the row after an episode's end keeps starting from its last observation, with no "
    "reward. CleanRL's loops need envs that reset on the same step: give the vector env "
    "autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP."
)


class ReplayBufferSamples(NamedTuple):
    observations: Any
    actions: "Tensor"
    next_observations: Any
    dones: "Tensor"
    rewards: "Tensor"


class ReplayBuffer(Transitions):
    """In place of `cleanrl_utils.buffers.ReplayBuffer`, with its arguments and `compress`."""

    _warnings = Transitions._warnings | {LOOKS_NEXT_STEP: _RESET_ROWS}

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        # After a termination the scripts pass the reset's observation as next_obs, which looks just
        # like a reset on the next step. Only a same-step env has these keys.
        if LOOKS_NEXT_STEP in self._unsaid and (
            not isinstance(infos, Mapping) or "final_obs" in infos or "final_observation" in infos
        ):
            del self._unsaid[LOOKS_NEXT_STEP]
        super().add(obs, next_obs, action, reward, done, infos)

    def sample(self, batch_size: int) -> ReplayBufferSamples:
        """Draw transitions, with replacement."""
        return ReplayBufferSamples(*self._sample(batch_size))
