"""Shares a call's bindings with jaxtyping's own checks, such as `isinstance(x, Float[...])`.

jaxtyping has no public way to do so. It keeps a stack for each thread, and unpacks the top entry
into its four "memos". It adds to them when a check passes, and replaces the entry when one fails.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from obsbuf._checked.walk import Binding, Bound
from obsbuf._errors import warn

# By name: sizes, (whether it broadcasts, shape) for each `*batch`, PyTree structures, arguments.
Memos = tuple[dict[str, Any], dict[str, Any], dict[str, Any], dict[str, Any]]


@functools.cache
def storage() -> Any:
    """The thread-local object whose `memo_stack` is that stack."""
    try:
        from jaxtyping._storage import _shape_storage, pop_shape_memo, push_shape_memo

        push_shape_memo({"x": 1})
        try:
            if _shape_storage.memo_stack[-1:] == [({}, {}, {}, {"x": 1})]:
                return _shape_storage
        finally:
            pop_shape_memo()
    except (ImportError, AttributeError, TypeError):
        pass
    text = "obsbuf: with this version of jaxtyping, its own checks do not see a checked call's axes"
    warn(f"{text}. Upgrade obsbuf, or install jaxtyping 0.3.11.")
    return threading.local()


def to_memos(bound: Bound, arguments: dict[str, Any]) -> Memos:
    sizes, shapes, structures = {}, {}, {}
    for name, binding in bound.items():
        if name[:1] == "*":
            shapes[name[1:]] = binding.broadcasts, binding.value
        elif name[:1] == "%":
            structures[name[1:]] = binding.value
        elif name[:1] != "@":
            sizes[name] = binding.value
    return sizes, shapes, structures, arguments


def added_by(memos: Memos, bound: Bound, path: str) -> Bound:
    """The bindings that jaxtyping made or widened, in memos that began with `bound`."""
    sizes, shapes, structures, _ = memos
    added = {name: Binding(size, path) for name, size in sizes.items() if name not in bound}
    for name, (broadcasts, shape) in shapes.items():
        before = bound.get(f"*{name}")
        if not before or (before.broadcasts, before.value) != (broadcasts, shape):
            added[f"*{name}"] = Binding(tuple(shape), path, broadcasts)
    for name, structure in structures.items():
        if f"%{name}" not in bound:
            added[f"%{name}"] = Binding(structure, path)
    return added


class Context:
    """Runs code with its own memos on top of the stack, and leaves the stack as it was.

    `make` is called only if jaxtyping asks for them.
    """

    def __init__(self, make: Callable[[], Memos]) -> None:
        self._lazy = _LazyMemos(make)
        # Several, if the code stopped inside `with jaxtyped("context")`.
        self._entries: list[Any] = [self._lazy]

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        stack = vars(storage()).setdefault("memo_stack", [])
        depth = len(stack)
        try:
            stack += self._entries
            return function(*args, **kwargs)
        finally:
            self._entries = stack[depth:] or [self._lazy]
            del stack[depth:], args  # which may hold the exception that is passing

    def take(self) -> Memos | None:
        """The memos, if jaxtyping has asked for them. The next run starts with new ones."""
        memos, self._entries[0] = self._entries[0], self._lazy
        return memos if isinstance(memos, tuple) else None


class _LazyMemos:
    def __init__(self, make: Callable[[], Memos]) -> None:
        self._make = make

    def __iter__(self) -> Iterator[dict[str, Any]]:
        storage().memo_stack[-1] = memos = self._make()
        return iter(memos)
