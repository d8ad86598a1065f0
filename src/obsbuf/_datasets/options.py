"""The options that `Demos.open` and `convert` share. docs/demos.md describes each."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from obsbuf._arguments import flag, whole_number
from obsbuf._datasets.errors import DemoError
from obsbuf._errors import brief

FileName = str | os.PathLike[str]


class Options(TypedDict, total=False):
    # How to read
    mapping: FileName | None
    jpeg_order: Literal["rgb", "bgr"] | None
    episode_ends: Literal["either", "terminals", "timeouts"] | None
    max_steps: int | None
    allow_external: bool
    fill_missing: bool
    skip_bad: bool
    # Which episodes
    split: str | None
    successful: bool | str
    limit: int | None
    # What the steps mean
    flip: bool | None
    realign: bool
    dones: Literal["terminated", "truncated"] | None
    drop_last: bool
    reward: float | Literal["success", "last"] | None
    terminated: Literal[False, "last"] | None
    truncated: Literal[False, "last"] | None
    # What to make of them
    resize: Mapping[str, Sequence[int]] | Sequence[int] | None
    fields: Mapping[str, str | Sequence[str]] | None
    obs: Any
    action: Any


_CHOICES = {
    "jpeg_order": ("rgb", "bgr"),
    "episode_ends": ("either", "terminals", "timeouts"),
    "dones": ("terminated", "truncated"),
    **dict.fromkeys(("allow_external", "fill_missing", "skip_bad"), (True, False)),
    **dict.fromkeys(("flip", "realign", "drop_last"), (True, False)),
    # Not True, which to `extend` means every step.
    **dict.fromkeys(("terminated", "truncated"), (False, "last")),
}
_TYPES: dict[str, Any] = {
    "mapping": str | os.PathLike,
    "split": str,
    "reward": int | float | np.integer | np.floating | str,
    "fields": Mapping,
}


def checked(options: Options) -> Options:
    """The options that are not None."""
    known = Options.__annotations__
    if unknown := options.keys() - known.keys():
        raise TypeError(f"Unknown option {min(unknown)!r}; choose from {[*known]}.")
    given: Any = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name in _CHOICES and value not in _CHOICES[name]:
            raise ValueError(f"{name}: expected one of {_CHOICES[name]}, found {brief(value)}.")
        if not isinstance(value, _TYPES.get(name, object)):
            raise TypeError(f"{name}: expected {known[name]}, found {brief(value)}.")
        if name in ("mapping", "successful") and isinstance(value, str) and not value:
            raise DemoError(f"{name}: expected a name, found ''.")
        if name == "successful" and not isinstance(value, str):
            given[name] = flag(name, value)
        if name == "reward" and isinstance(value, str):
            if value not in ("success", "last"):
                expected = 'a number, "success" or "last"'
                raise TypeError(f"reward: expected {expected}, found {brief(value)}.")
        elif name == "reward" and not _is_float32(value):
            raise DemoError(f"reward: expected a finite float32, found {brief(value)}.")
        if name == "resize":
            given[name] = _sizes(value)
        if name in ("max_steps", "limit"):
            given[name] = whole_number(name, value, least=1)
    return Options(**given)  # type: ignore[typeddict-item]


def _sizes(value: Any) -> Any:
    def size_of(size: Any) -> tuple[int, ...]:
        if not isinstance(size, Sequence | np.ndarray) or len(size) != 2:
            raise TypeError(f"resize: expected (height, width), found {brief(size)}.")
        return tuple(whole_number("resize", side, least=1) for side in size)

    if isinstance(value, Mapping):
        return {str(name): size_of(size) for name, size in value.items()}
    return size_of(value)


def _is_float32(number: Any) -> bool:
    """By the rules for casts: a float may be rounded, and an integer may not."""
    is_finite = abs(number) <= float(np.finfo(np.float32).max)
    is_float = isinstance(number, float | np.floating)
    return bool(is_finite and (is_float or int(np.float32(number)) == int(number)))


def spelled(name: str, value: object = True) -> str:
    """An option for a message, as Python and the command line each write it."""
    word = f"--{name.replace('_', '-')}"
    return f"{name}={value!r} ({word if value is True else f'{word} {str(value).lower()}'})"
