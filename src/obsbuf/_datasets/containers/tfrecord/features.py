"""What TensorFlow Datasets' `features.json` says. Records have no shapes or dtypes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from obsbuf._contract.tree import MAX_DEPTH, join
from obsbuf._datasets.containers.tfrecord.records import BYTES, FLOATS, INTEGERS
from obsbuf._memory.packing import Spec

STEPS = "steps"
_NUMBERS = {"bool", "float16", "float32", "float64"}
_NUMBERS |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_STRING = Spec((), np.dtype(object))


class Feature(NamedTuple):
    form: str
    """`none`, `bytes` or `zlib` for numbers, `image`, `text`, or else what completes "it is"."""
    item: Spec = _STRING
    """A side of an image is -1 where it is not stated."""

    @property
    def kind(self) -> int | None:
        """How a record holds it. None if it is not read."""
        if self.form == "none":
            return FLOATS if self.item.dtype.kind == "f" else INTEGERS
        return BYTES if self.form in ("bytes", "zlib", "image", "text") else None


def leaves(node: dict[str, Any], path: str = "") -> Iterator[tuple[str, Feature]]:
    """Raises `LookupError`, `TypeError`, `ValueError` or `AttributeError` for what is malformed."""
    if path.count("/") >= MAX_DEPTH:
        raise ValueError(f"it is more than {MAX_DEPTH} levels deep")
    if "featuresDict" in node:
        children = node["featuresDict"].get("features", {})
        for key in sorted(children):  # as protobuf writes a map in any order
            yield from leaves(children[key], join(path, key))
    elif "sequence" in node and path == STEPS:
        yield from leaves(node["sequence"]["feature"], path)
    else:
        yield path, _leaf(node)


def _leaf(node: dict[str, Any]) -> Feature:
    if "text" in node:
        return Feature("text")
    if "classLabel" in node:
        return Feature("none", Spec((), np.dtype(np.int64)))
    if not (facts := node.get("image") or node.get("tensor")):
        return Feature("a sequence inside a step" if "sequence" in node else "of an unknown kind")
    shape = tuple(int(side) for side in facts.get("shape", {}).get("dimensions", ()))
    if facts["dtype"] in ("string", "str", "object"):
        return Feature("several texts" if shape else "text")
    if facts["dtype"] not in _NUMBERS:
        return Feature("of a type that NumPy lacks")
    item = Spec(shape, np.dtype(facts["dtype"]))
    if "image" in node:
        return Feature("image", item)
    if min(shape, default=1) < 1:
        return Feature("of varying shape")
    encoding = facts.get("encoding", "none").lower()
    return Feature(encoding if encoding in ("none", "bytes", "zlib") else "encoded", item)
