"""The arguments `read`, `pad` and `from_start`, checked and made hashable."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from obsbuf._arguments import flag, whole_number
from obsbuf._device.tensors import is_tensor
from obsbuf._errors import brief

MAX_OFFSETS = 1 << 20

Offsets = int | tuple[int, ...] | range
"""An integer reads a transition. A sequence adds an axis, and reads single steps."""

ReadArgument = Mapping[str, Any] | Sequence[str] | None
PadArgument = bool | tuple[int, int]


class Read(NamedTuple):
    """What a caller asks of any source. By default, whole transitions."""

    paths: tuple[tuple[str, Offsets], ...] | None = None
    pad: PadArgument = False
    from_start: bool = False
    length: int | None = None  # of sequences
    # For demonstrations, without `paths`
    next_obs: bool = True
    obs_length: int | None = None

    def as_keywords(self) -> dict[str, Any]:
        """For another source's `sample` or `get`, without the defaults."""
        paths: Any = self.paths and dict(self.paths)
        given = {"pad": self.pad, "from_start": self.from_start}
        given = {name: value for name, value in given.items() if value}
        return given if paths is None else given | {"read": [*paths] if self.length else paths}


TRANSITIONS = Read()


def parse_read(
    read: ReadArgument,
    pad: PadArgument = False,
    from_start: bool = False,
    length: int | None = None,
) -> Read:
    if pad is not False or from_start is not False:
        pad, from_start = _parse_pad(pad), flag("from_start", from_start)
    elif read is None and length is None:
        return TRANSITIONS
    if length is not None:
        length = whole_number("length", length, least=1)
        if pad or from_start or (isinstance(read, Mapping) and read):
            raise ValueError(
                "length: with it, `read` is a list of paths, and there is no `pad` or `from_start`."
                f' For windows within episodes, leave it out: read={{"obs": range({length})}}.'
            )
    if pad and read is None:
        raise ValueError('pad: it is for offsets, as in read={"obs": [-1, 0]}. Pass `read` too.')
    return Read(None if read is None else _parse_paths(read), pad, from_start, length)


def _parse_pad(pad: Any) -> PadArgument:
    if not isinstance(pad, (tuple, list)):
        return flag("pad", pad)
    if len(pad) != 2:
        raise ValueError(f"pad: expected True, False or (before, after), found {brief(pad)}.")
    return whole_number("pad", pad[0], least=0), whole_number("pad", pad[1], least=0)


def _parse_paths(read: Any) -> tuple[tuple[str, Offsets], ...]:
    paths: list[tuple[str, Offsets]]
    if type(read) is dict or (type(read) is not list and isinstance(read, Mapping)):
        paths = [(path, _parse_offsets(path, offsets)) for path, offsets in read.items()]
    elif type(read) is list or (isinstance(read, Iterable) and not isinstance(read, (str, bytes))):
        paths = [(path, 0) for path in read]
    else:
        expected = 'a list of paths, or a dict such as {"obs": [-1, 0]}'
        raise TypeError(f"read: expected {expected}, found {brief(read)}.")
    for number, (path, offsets) in enumerate(paths):
        if type(path) is not str:
            if not isinstance(path, str):
                raise TypeError(f'read: expected a path such as "obs/rgb", found {brief(path)}.')
            paths[number] = str.__str__(path), offsets
    return tuple(paths)


def _parse_offsets(path: object, given: Any) -> Offsets:
    offsets: Any = given
    if type(offsets) not in (int, list, range) and (
        isinstance(offsets, np.ndarray | np.generic) or is_tensor(offsets)
    ):
        offsets = offsets.tolist()
    if type(offsets) is int:
        return offsets
    if isinstance(offsets, (list, tuple, range)):
        if not offsets or offsets[MAX_OFFSETS : MAX_OFFSETS + 1]:
            found = "more" if offsets else "none"
            expected = f"1 to {MAX_OFFSETS:,} offsets"
            raise ValueError(f"read[{brief(path)}]: expected {expected}, found {found}.")
        if isinstance(offsets, range):
            return offsets
        if (kinds := set(map(type, offsets))) == {int}:
            return tuple(offsets)
        if all(kind is int or issubclass(kind, np.integer) for kind in kinds):
            return tuple(map(operator.index, offsets))
    expected = "an integer, or a flat sequence of them"
    raise TypeError(f"read[{brief(path)}]: expected {expected}, found {brief(given)}.")
