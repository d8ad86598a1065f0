"""jaxtyping's shape syntax, read from an annotation's text, and the matching of shapes to it."""

import contextlib
import functools
import re
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from obsbuf._checked import tracing
from obsbuf._checked.tracing import Kind, Step
from obsbuf._checked.walk import Binding, Bound, Scope, Walk
from obsbuf._contract.axes import other_channel_order
from obsbuf._device.tensors import is_tensor
from obsbuf._errors import ShapeError, brief, printable
from obsbuf._memory.packing import Shape

_WORD = re.compile(
    r"(?P<before>[#*_?]*)(?:(?P<label>[^=]*)=(?!.*=)(?P<after>[#*_?]*))?(?P<size>.*)"
)
_NAME = re.compile(r"[^\W\d]\w*")
_SHIFTED = re.compile(r"(?P<name>[a-zA-Z]\w*)(?P<plus>[-+][1-9][0-9]{0,8})", re.ASCII)  # as T+1
_IMAGE = frozenset("CHW")


class Axis(NamedTuple):
    size: int | str | None  # a number, a name or an expression; None for any
    label: str | None = None  # the C of both `C` and `C=3`
    many: bool = False
    broadcasts: bool = False

    @property
    def expression(self) -> str | None:
        """For a symbolic axis: Python that fills the call's arguments into its text."""
        is_symbolic = isinstance(self.size, str) and not self.size.isidentifier()
        return f"f{self.size!r}" if is_symbolic else None

    @property
    def names(self) -> list[str]:
        """The words of its size that are outside braces."""
        text = re.sub(r"\{[^{}]*\}", " ", self.size) if isinstance(self.size, str) else ""
        return _NAME.findall(text)

    def trace_steps(self) -> Step:
        if self.size is None:
            return tracing.NOTHING
        if self.many:
            return tracing.size(f"*{self.size}")
        if isinstance(self.size, int):
            step = tracing.fixed(self.size)
        elif self.size.isidentifier():
            step = tracing.size(self.size)
        elif shifted := _SHIFTED.fullmatch(self.size):
            step = tracing.size(shifted["name"], int(shifted["plus"]))
        else:
            return self.exact_steps()
        return Step(Kind.UNLESS_ONE, steps=(step,)) if self.broadcasts else step

    def exact_steps(self) -> Step:
        """Notes the size itself, and those that it is compared with."""
        return tracing.every(tracing.NOTE, *map(tracing.first, self.names))


class Pattern:
    def __init__(self, text: str) -> None:
        self.text = " ".join(text.split())
        self.axes = tuple(map(_axis, text.split()))
        self._many = next((i for i, axis in enumerate(self.axes) if axis.many), None)
        if sum(axis.many for axis in self.axes) > 1:
            raise ShapeError("", "one * or ... at most", brief(text), "Name the other axes singly.")

    def check(self, array: Any, path: str, walk: Walk) -> bool:
        """Binds the sizes of `array` in `walk`, or notes the fault."""
        try:
            if (bound := self.match(tuple(array.shape), path, walk)) is not None:
                walk.bound = bound
                return True
            walk.faults.append(self._fault(array, path, walk))
        except ShapeError as error:
            walk.faults.append(error.with_traceback(None))
        return False

    def trace_steps(self, scope: Scope) -> Step:
        """For a shape. It also notes what the pattern reads from the call's arguments."""
        if all(isinstance(axis.size, int) for axis in self.axes):
            return tracing.NOTE
        # Whether an image would fit transposed as well depends on its very sizes.
        is_image = scope.conform and _IMAGE.issubset(axis.label for axis in self.axes)
        steps = [
            tracing.every(axis.trace_steps(), axis.exact_steps())
            if is_image and axis.label in _IMAGE
            else axis.trace_steps()
            for axis in self.axes
        ]
        texts = [axis.expression for axis in self.axes if "{" in str(axis.size)]
        probes = (tracing.probe(scope.probe(text)) for text in texts)
        return tracing.every(tracing.axes(*steps, many=self._many), *probes)

    def fits(self, shape: Shape, walk: Walk) -> bool:
        try:
            return self.match(shape, "", walk) is not None
        except ShapeError:
            return False

    def match(self, shape: Shape, path: str, walk: Walk) -> Bound | None:
        """The walk's bindings with those of `shape`, or None if it does not fit."""
        bound = dict(walk.bound)
        return bound if self._bind(shape, path, walk, bound) else None

    def channel_order(self, ndim: int) -> Shape | None:
        """The transposition for an image that has `C` on the other side of `H W`."""
        order = other_channel_order(tuple(axis.label for axis in self._spread(ndim) or ()))
        return order and tuple(map(order.index, range(ndim)))

    def fixes_channels(self, bound: Bound) -> bool:
        sizes = (axis.size for axis in self.axes if axis.label == "C")
        return any(isinstance(size, int) or size in bound for size in sizes)

    def _fault(self, array: Any, path: str, walk: Walk) -> ShapeError:
        shape, bound = tuple(array.shape), dict(walk.bound)
        self._bind(shape, path, walk, bound)
        names = {word for axis in self.axes for word in re.findall(r"\w+", str(axis.size))}
        sources = [
            f"{name}={binding.value} was bound by {printable(binding.path)}"
            for name, binding in bound.items()
            if name.lstrip("*") in names
            and (name in walk.bound or re.findall(r"\w+", self.text).count(name) > 1)
        ]
        for axis in self.axes:
            with contextlib.suppress(ShapeError):
                if "{" in str(axis.size):
                    sources.append(f"{axis.size} is {_size(axis, path, walk, bound)}")
        fix = shape_fix(array, lambda new: self.fits(new, walk), (1, *_sizes(walk.bound).values()))
        fix = fix or "Send that shape, or change the annotation; nothing is reshaped or broadcast."
        fix = f'In "{self.text}", {" and ".join(sources)}. {fix}' if sources else fix
        return ShapeError(path, self._expected(path, walk), shape, fix)

    def _spread(self, ndim: int) -> tuple[Axis, ...] | None:
        """An axis for each of `ndim`, if there can be that many."""
        if (at := self._many) is None:
            return self.axes if ndim == len(self.axes) else None
        extra = ndim + 1 - len(self.axes)
        return None if extra < 0 else (*self.axes[:at], *[Axis(None)] * extra, *self.axes[at + 1 :])

    def _bind(self, shape: Shape, path: str, walk: Walk, bound: Bound) -> bool:
        if (axes := self._spread(len(shape))) is None:
            return False
        for axis, size in zip(axes, shape, strict=True):
            if axis.size is None or (axis.broadcasts and size == 1):
                continue
            if isinstance(axis.size, str) and axis.size.isidentifier():
                bound.setdefault(axis.size, Binding(size, path))
            if _size(axis, path, walk, bound) != size:
                return False
        if (at := self._many) is None or self.axes[at].size is None:
            return True
        sizes = shape[at : at + len(shape) + 1 - len(self.axes)]
        return _bind_many(self.axes[at], sizes, path, bound)

    def _expected(self, path: str, walk: Walk) -> object:
        """The one shape that would fit, if there is only one."""
        sizes: list[int] = []
        for axis in self.axes:
            try:
                known = walk.bound[f"*{axis.size}"].value if axis.many else None
                sizes += [_size(axis, path, walk, walk.bound)] if known is None else known
            except (KeyError, ShapeError):
                return f'shape "{self.text}"'
        return f'shape "{self.text}"' if any(a.broadcasts for a in self.axes) else tuple(sizes)


def shape_fix(array: Any, fits: Callable[[Shape], bool], batches: Shape) -> str | None:
    """The likely way to give an array a shape that `fits`. `batches` may be its leading size."""
    shape, verb = tuple(array.shape), "permute" if is_tensor(array) else "transpose"
    if len(shape) >= 3:
        *lead, a, b, c = range(len(shape))
        for end, order in {"last": (*lead, c, a, b), "first": (*lead, b, c, a)}.items():
            if fits(tuple(shape[i] for i in order)):
                return f"It is channels-{end}: use .{verb}{order}."
        if shape[c] == 4 and fits((*shape[:a], 3, shape[a], shape[b])):
            return f"To drop alpha, use [..., :3].{verb}{(*lead, c, a, b)}."
    if shape[-1:] == (1,) and fits(shape[:-1]):
        return "Drop its last axis with .squeeze(-1)."
    if len(shape) == 2 and fits(shape[::-1]):
        return "Its axes are swapped: use .T."
    if shape and fits(shape[1:]):
        return "It has a leading axis too many: pass one item, or expect a batch."
    if any(fits((size, *shape)) for size in batches):
        return "It lacks the leading axis: give an item for each place on it."
    return None


def _axis(word: str) -> Axis:
    if word == "...":
        return Axis(None, many=True)
    parts = _WORD.fullmatch(word)
    assert parts
    marks, size = parts["before"] + (parts["after"] or ""), parts["size"]
    if "?" in marks:
        fix = "Remove the ?, which has a meaning only inside jaxtyping's PyTree."
        raise ShapeError("", "an axis that is bound across the call", brief(word), fix)
    label = parts["label"] or size
    try:
        return Axis(int(size), parts["label"], broadcasts="#" in marks)
    except ValueError:
        return Axis(None if "_" in marks else size or "_", label, "*" in marks, "#" in marks)


def _sizes(bound: Bound) -> dict[str, Any]:
    return {name: binding.value for name, binding in bound.items() if name.isidentifier()}


@functools.lru_cache(maxsize=1024)
def _compiled(text: str) -> Any:
    return compile(text, "<axis>", "eval")


def _size(axis: Axis, path: str, walk: Walk, bound: Bound) -> Any:
    if isinstance(axis.size, int):
        return axis.size
    if (expression := axis.expression) is None:
        return bound[str(axis.size)].value
    try:
        text = walk.call.evaluate(expression)
        # Its tracer knows of no name that an argument brings in, or that Python would respell.
        if unicodedata.normalize("NFKC", text) != text or (
            text != axis.size and {*_NAME.findall(text)} - {*axis.names}
        ):
            walk.call.is_traced = False
        # An annotation is source code, and this is what jaxtyping defines it to mean.
        return eval(_compiled(text), _sizes(bound))
    except (NameError, AttributeError, SyntaxError, ArithmeticError) as error:
        fix = "Use the axes of earlier arguments, and put arguments in braces: {self.num_envs}."
        raise ShapeError(path, f"a size for {axis.size}", brief(error), fix) from None


def _bind_many(axis: Axis, sizes: Shape, path: str, bound: Bound) -> bool:
    name = f"*{axis.size}"
    earlier = bound.setdefault(name, Binding(sizes, path, axis.broadcasts))
    try:
        joint = sizes if sizes == earlier.value else np.broadcast_shapes(sizes, earlier.value)
    except ValueError:
        return False
    if (joint != sizes and not axis.broadcasts) or (
        joint != earlier.value and not earlier.broadcasts
    ):
        return False
    if earlier.broadcasts:
        bound[name] = Binding(joint, earlier.path if joint != sizes else path, axis.broadcasts)
    return True
