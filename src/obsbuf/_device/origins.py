"""Remembers the host bytes that tensors were uploaded from, so that they need not come back.

An origin is only a hint. torch's version counter shows most changes to a tensor, but not those made
through `.data`, DLPack or a pointer. So whoever uses an origin must also compare the tensor, on its
device, with the bytes as they arrived there.
"""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from obsbuf._device.tensors import concatenate, dtype_name
from obsbuf._memory.packing import Array, Packing


class Upload:
    """The same packed bytes on the host and on a device. Origins do not keep it alive."""

    def __init__(self, host: Array) -> None:
        self.host = host
        self.sent: Any = None  # a uint8 tensor that the user never sees
        self.is_intact = True  # clear it before `host` is overwritten

    def note_sent(self, flat: Any) -> None:
        self.sent = flat

    def note_tensors(self, tensors: Sequence[Any], packing: Packing) -> None:
        """They are copies of the first arrays of `packing`, made under `counting_versions`."""
        if self.sent is not None:
            for tensor, at in zip(tensors, packing.offsets, strict=False):
                _note(tensor, [_Span(weakref.ref(self), at, at + tensor.nbytes)])


class _Span(NamedTuple):
    upload: weakref.ref[Upload]
    start: int
    stop: int


class _Origin(NamedTuple):
    tensor: weakref.ref[Any]  # whose callback removes the origin
    state: tuple[Any, ...]
    spans: list[_Span]  # one after another, they are the tensor's bytes


_origins: dict[int, _Origin] = {}  # by the tensor's id


def counting_versions() -> contextlib.AbstractContextManager[Any]:
    """Tensors made in inference mode have no version counter. Those made inside this have one."""
    import torch

    if torch.is_inference_mode_enabled():
        return torch.inference_mode(False)
    return contextlib.nullcontext()


def recall(tensor: Any) -> tuple[Array, list[Any]] | None:
    """A new array of what the tensor was uploaded with, and those bytes on its device, in parts."""
    if not (spans := _spans(tensor)):
        return None
    uploads = [upload for span in spans if (upload := span.upload())]
    if len(uploads) < len(spans):
        return None
    parts = [(each, slice(s.start, s.stop)) for each, s in zip(uploads, spans, strict=True)]
    array = np.empty(tensor.shape, dtype_name(tensor))
    np.concatenate([each.host[part] for each, part in parts], out=array.reshape(-1).view(np.uint8))
    # Asked after the copy, during which another thread may have begun to overwrite them.
    if not all(upload.is_intact for upload in uploads):
        return None
    return array, [each.sent[part] for each, part in parts]


def forget(tensor: Any) -> None:
    _origins.pop(id(tensor), None)


def joined(parts: Sequence[Any]) -> Any:
    """Arrays or tensors concatenated, with the origins of the parts."""
    if not all(spans := list(map(_spans, parts))):
        return concatenate(parts)
    with counting_versions():
        result = concatenate(parts)
    _note(result, [span for each in spans for span in each])
    return result


def with_rows(tensor: Any, rows: Mapping[int, Any]) -> Any:
    """A copy of a tensor with some rows replaced, and with the origins of all.

    The rows come in rising order, and each has the shape and dtype of the one that it replaces.
    """
    old = _spans(tensor)
    new = list(map(_spans, rows.values())) if old else []
    is_known = bool(old) and all(new)
    with counting_versions() if is_known else contextlib.nullcontext():
        result = tensor.clone()
    for row, values in rows.items():
        result[row] = values
    if is_known:
        size, done = tensor.nbytes // len(tensor), 0
        spans: list[_Span] = []
        for row, own in zip(rows, new, strict=True):
            spans += _between(old, done, row * size) + own
            done = (row + 1) * size
        _note(result, spans + _between(old, done, tensor.nbytes))
    return result


def _note(tensor: Any, spans: list[_Span]) -> None:
    if tensor.numel():
        key, remove = id(tensor), _origins.pop
        watch = weakref.ref(tensor, lambda _: remove(key, None))
        _origins[key] = _Origin(watch, _state(tensor), spans)


def _state(tensor: Any) -> tuple[Any, ...]:
    return tensor._version, tensor.shape, tensor.dtype, tensor.device


def _spans(value: Any) -> list[_Span]:
    """None of them unless it is a tensor with an origin, and shows no change."""
    origin = _origins.get(id(value))
    if origin is None or value.is_inference() or origin.state != _state(value):
        return []
    return origin.spans


def _between(spans: list[_Span], start: int, stop: int) -> list[_Span]:
    """The spans of those bytes of a tensor."""
    found, at = [], 0
    for upload, first, end in spans:
        low, high = max(start - at, 0), min(stop - at, end - first)
        if low < high:
            found.append(_Span(upload, first + low, first + high))
        at += end - first
    return found
