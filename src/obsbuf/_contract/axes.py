"""Shapes with named axes, and the orders in which an item of such a shape may arrive."""

import functools
import re
from typing import Any, NamedTuple

import numpy as np

from obsbuf._errors import ShapeError, brief
from obsbuf._memory.packing import Shape

Names = tuple[str | None, ...]

MAX_AXES = 16
_AXIS = re.compile(r"(?:(?P<name>[^\W\d]\w*)=)?(?P<size>[0-9]{1,18})|(?P<bare>[^\W\d]\w*)")


class Layout(NamedTuple):
    """An arriving item's shape and, for each declared axis, its arriving axis or -1 for none."""

    shape: Shape
    order: Shape

    def arrange(self, value: Any, declared: Shape) -> Any:
        """A view of an array or a tensor, with any batch axes, in the declared shape."""
        lead = value.ndim - len(self.shape)
        kept = {axis: size for axis, size in zip(self.order, declared, strict=True) if axis >= 0}
        dropped = [axis for axis in range(len(self.shape)) if axis not in kept]
        order = (*range(lead), *(lead + axis for axis in (*dropped, *kept)))
        moved: Any = (
            value.transpose(order) if isinstance(value, np.ndarray) else value.permute(order)
        )
        return moved[(..., *map(slice, kept.values()))].reshape((*value.shape[:lead], *declared))

    @property
    @functools.lru_cache(256)  # noqa: B019  (a layout is a few integers)
    def moves_data(self) -> bool:
        long = [axis for axis in self.order if axis >= 0 and self.shape[axis] > 1]
        return long != sorted(long)


def parse_shape(shape: object) -> tuple[Names, Shape]:
    """Read `"C=3 H=64 W=64"`, `"9"`, `""` or a tuple of sizes."""
    if isinstance(shape, tuple | list) and all(map(_is_size, shape)):
        shape = " ".join(str(int(size)) for size in shape)
    names, sizes = _parse(shape, "shape")
    if None in sizes:
        fix = f'Give it one, as in "{names[sizes.index(None)]}=3", and leave the batch axis out.'
        raise ShapeError("shape", "a size for every axis", brief(shape), fix)
    return names, tuple(size or 0 for size in sizes)


def shape_text(names: Names, sizes: Shape) -> str:
    return " ".join(f"{n}={s}" if n else str(s) for n, s in zip(names, sizes, strict=True))


def layouts(names: Names, sizes: Shape, source: str | None) -> tuple[Layout, ...]:
    """The layouts that a field takes. No two have one shape."""
    declared = Layout(sizes, tuple(range(len(sizes))))
    if source is not None:
        arriving = _source_layout(names, sizes, source)
        return (arriving,) if arriving.shape == sizes else (declared, arriving)
    if (other := other_channel_order(names)) is None:
        return (declared,)
    arriving = Layout(tuple(sizes[i] for i in other), tuple(map(other.index, declared.order)))
    if arriving.shape != sizes:
        return declared, arriving
    if arriving.moves_data:
        this, that = source_text(names, sizes), source_text(names, sizes, other)
        fix = f'Say how values arrive, with source="{this}" or source="{that}".'
        expected = "sizes that tell channels-first from channels-last"
        raise ShapeError("shape", expected, brief(shape_text(names, sizes)), fix)
    return (declared,)


def source_text(names: Names, sizes: Shape, order: Shape | None = None) -> str:
    """The `source=` argument for items whose axes come in `order`, by default as declared."""
    return " ".join(names[i] or str(sizes[i]) for i in order or range(len(sizes)))


def other_channel_order(names: Names) -> Shape | None:
    """The axes with `C` moved to the other side of `H W`, if it stands next to them."""
    for at in range(len(names) - 2):
        if moved := {("C", "H", "W"): (1, 2, 0), ("H", "W", "C"): (2, 0, 1)}.get(
            names[at : at + 3]  # type: ignore[arg-type]
        ):
            return (*range(at), *(at + i for i in moved), *range(at + 3, len(names)))
    return None


def _is_size(size: object) -> bool:
    return (
        isinstance(size, int | np.integer) and not isinstance(size, bool) and 0 <= int(size) < 1e18
    )


def _parse(text: object, argument: str) -> tuple[Names, tuple[int | None, ...]]:
    words = text.split(maxsplit=MAX_AXES) if isinstance(text, str) else None
    if words is not None and len(words) > MAX_AXES:
        raise ShapeError(argument, f"at most {MAX_AXES} axes", brief(text), "Merge some axes.")
    axes = [axis for word in words or () if (axis := _AXIS.fullmatch(word))]
    if words is None or len(axes) != len(words):
        fix = 'Write fixed axes with spaces between them, as in "C=3 H=64 W=64" or "9".'
        raise ShapeError(argument, "names and sizes of axes", brief(text), fix)
    names = tuple(axis["name"] or axis["bare"] for axis in axes)
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ShapeError(argument, "distinct names", brief(text), f"Rename one {repeated[0]}.")
    return names, tuple(int(axis["size"]) if axis["size"] else None for axis in axes)


def _source_layout(names: Names, sizes: Shape, source: str) -> Layout:
    def refuse(fix: str) -> ShapeError:
        expected = f"the axes of {shape_text(names, sizes)!r} in their arriving order"
        return ShapeError("source", expected, brief(source), fix)

    source_names, source_sizes = _parse(source, "source")
    shape: list[int] = []
    order = [-1] * len(sizes)
    for position, (name, size) in enumerate(zip(source_names, source_sizes, strict=True)):
        # An axis without a name stands for the next declared one of its size that has none.
        matches = (
            i
            for i in range(len(sizes))
            if order[i] < 0 and names[i] == name and (name or sizes[i] == size)
        )
        if (axis := next(matches, None)) is None:
            if size != 1:
                raise refuse(f"Its axis {name or size} is not one of them, and not of size 1.")
        elif size in (None, sizes[axis]) or (name, size, sizes[axis]) == ("C", 4, 3):
            order[axis] = position
        else:
            raise refuse("Sizes must agree, except that C=4 may arrive for C=3 to drop alpha.")
        shape.append(sizes[axis] if size is None and axis is not None else size or 0)
    if missing := [names[i] or size for i, size in enumerate(sizes) if order[i] < 0 and size != 1]:
        raise refuse(f"Add axis {missing[0]}; only axes of size 1 may be left out.")
    return Layout(tuple(shape), tuple(order))
