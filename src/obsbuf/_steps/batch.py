"""What a source of steps hands to the learner."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from obsbuf._contract.nests import map_leaves
from obsbuf._device.names import device_of, resolve_device
from obsbuf._device.tensors import indexable, is_tensor, to_host, viewed_like
from obsbuf._device.transfer import upload
from obsbuf._errors import brief

if TYPE_CHECKING:
    from torch import Tensor


class Rows:
    """The base of dataclasses whose parts are nests of arrays that share their first axis."""

    __slots__ = ()
    __dataclass_fields__: ClassVar[dict[str, Any]]
    __iter__ = None  # or Python would iterate by calling `batch[0]`, `batch[1]` and so on

    def to(self, device: Any) -> Self:
        """A batch of tensors on `device`. Those that are there already are not copied."""
        name = resolve_device(device)

        def move(path: str, leaf: Any) -> Any:
            return leaf.to(name) if is_tensor(leaf) else upload({path: np.asarray(leaf)}, name)[0]

        return self._mapped(move)

    def __getitem__(self, rows: Any) -> Self:
        """The batch of some rows: a slice, or a 1-D array of integers or bools."""
        rows = rows if isinstance(rows, slice) else _row_array(rows)
        return self._mapped(lambda _, leaf: _take(leaf, rows), lambda task: _take_texts(task, rows))

    def _arrays(self) -> dict[str, Any]:
        """Each part but `task`, by name."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "task"}

    def _mapped(
        self, function: Callable[[str, Any], Any], of_task: Callable[[Any], Any] = list
    ) -> Self:
        parts = map_leaves(function, self._arrays())
        if (task := getattr(self, "task", None)) is not None:
            parts["task"] = of_task(task)
        return dataclasses.replace(self, **parts)

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        """Parts that were added since a batch was pickled are None."""
        for name, value in (
            dict.fromkeys(self.__dataclass_fields__) | (state[0] or {}) | state[1]
        ).items():
            object.__setattr__(self, name, value)


def _row_array(rows: Any) -> np.ndarray[Any, Any]:
    try:
        array = to_host(rows) if is_tensor(rows) else np.asarray(rows)
    except ValueError:  # a ragged list
        array = np.asarray(None)
    if isinstance(rows, tuple) or array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        expected = "a slice, or a 1-D array of integers or bools"
        raise TypeError(f"rows: expected {expected}, found {brief(rows)}.")
    if array.dtype.kind == "u" and (highest := int(array.max(initial=0))) >= 2**63:
        raise IndexError(f"rows: expected rows of the batch, found {highest}.")
    return array.astype(bool if array.dtype == bool else np.int64)


def _take(leaf: Any, rows: slice | np.ndarray[Any, Any]) -> Any:
    if not is_tensor(leaf) or (isinstance(rows, slice) and (rows.step or 1) > 0):
        return leaf[rows]
    # Checked on the host: on a GPU, a row out of range would end the CUDA context.
    if not len(picked := np.arange(len(leaf))[rows].copy()):
        return leaf[:0]
    (numbers,) = upload({"rows": picked}, device_of(leaf))
    return viewed_like(indexable(leaf).index_select(0, numbers), leaf)


def _take_texts(texts: list[Any], rows: slice | np.ndarray[Any, Any]) -> list[Any]:
    return [texts[row] for row in np.arange(len(texts))[rows]]


@dataclasses.dataclass(slots=True, eq=False)
class Batch(Rows):
    """Steps as tensors, with the batch axis first. They are yours to keep or change.

    What was not read, or what a file of demonstrations lacks, is None. A batch is a pytree for
    torch and JAX.
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: "Tensor"
    truncated: "Tensor"
    discount: "Tensor"
    """What to multiply the value of `next_obs` by: `gamma ** steps`, or 0 after termination."""
    index: "Tensor"
    """An opaque int64 for each step, never reused."""
    weight: "Tensor"
    """Importance weights; 1 under uniform sampling."""
    extras: Any = None
    first: "Tensor | None" = None
    """In sequences, or if it is read: whether the step starts an episode."""
    mask: "dict[str, Tensor] | None" = None
    """With `read`, for each of its paths: False where an offset fell outside the episode."""
    task: list[Any] | None = None
    """Of demonstrations, if it is read: the instruction of each row's episode."""
