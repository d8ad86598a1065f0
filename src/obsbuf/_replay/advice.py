"""Warnings about steps that can be stored, but that point to a mistake in the caller's loop."""

import sys

import numpy as np

from obsbuf._replay.settings import Settings
from obsbuf._replay.stack_finder import RECENT_STEPS, stack_warning
from obsbuf._replay.storage import Storage
from obsbuf._steps.columns import FLAGS
from obsbuf._steps.declarations import adapter_capacity

# Flags in the result of Store.add.
KEEPS_BREAKING, KEEPS_JUMPING, LOOKS_NEXT_STEP, LOOKS_SAME_STEP = 1, 2, 4, 8
WARNINGS = {
    KEEPS_BREAKING: (
        "obsbuf: obs keeps differing from the previous next_obs although no episode ended, so "
        "each step starts a new episode and both observations are stored. Pass the same values "
        "twice, and normalize after sampling."
    ),
    KEEPS_JUMPING: (
        "obsbuf: next_obs keeps not being obs moved on by one frame, so its frames are stored "
        "again. Check history=: the newest frame goes last."
    ),
    LOOKS_NEXT_STEP: (
        "obsbuf: the row after an episode's end keeps starting from its last observation, with no "
        'reward. If the env resets on the next step, pass autoreset_mode="NextStep" to drop such '
        "rows; if it resets on the same step, pass with_final_obs(obs, info) as next_obs."
    ),
    LOOKS_SAME_STEP: (
        'obsbuf: the rows that autoreset_mode="NextStep" drops keep looking like real steps. If '
        "the env resets on the same step, as obsbuf's VectorEnv does by default, remove it."
    ),
}
_FORKED = (
    "obsbuf: this process adds to its own copy of a buffer that it inherited in a fork, and the "
    "parent will not see the steps."
)
_FIRST_LOOK, _LAST_LOOK = 16, 4096  # adds, after which to look for an undeclared stack
_NEVER = sys.maxsize


class Adviser:
    """Gives each warning once. Ask it after an add that sets a flag, or from add `next_look` on."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self.next_look = settings, _FIRST_LOOK
        self._unsaid, self._is_inherited = dict(WARNINGS), False

    def reword(self, unsaid: dict[int, str]) -> None:
        self._unsaid, self.next_look = unsaid, _NEVER

    def note_fork(self, adds: int) -> None:
        self.next_look, self._is_inherited = adds + 1, True

    def advise(self, storage: Storage, adds: int, flags: int, lane: int | None) -> list[str]:
        """`lane` is one that the last add wrote to."""
        messages = [self._unsaid.pop(flag) for flag in list(self._unsaid) if flags & flag]
        if self._is_inherited:
            self._is_inherited = False
            is_wrapped = adapter_capacity(self._settings.plan.fields.values())
            fix = "Add them in the parent." if is_wrapped else "Pass shared=True to the buffer."
            messages.append(f"{_FORKED} {fix}")
        if adds >= self.next_look:
            stacks = [] if lane is None else _undeclared_stacks(self._settings, storage, lane)
            self.next_look = _NEVER if stacks or adds >= _LAST_LOOK else max(_FIRST_LOOK, 4 * adds)
            messages += stacks
        return messages


def _undeclared_stacks(settings: Settings, storage: Storage, lane: int) -> list[str]:
    oldest, count = storage.spans()[lane]
    steps = np.arange(max(oldest, count - RECENT_STEPS), count)
    read = storage.reader(settings.fields("obs", "next_obs", *FLAGS))
    columns = read(settings.indices(lane, steps))
    running = ~(columns["terminated"] | columns["truncated"])  # a last next_obs may be the reset's
    found = [
        stack_warning(path, field, columns[path][running], columns[f"next_{path}"][running])
        for path, field in settings.fields("obs").items()
    ]
    return list(filter(None, found))
