"""`On`, and the rule that it stands for."""

import re
import sys
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from obsbuf._checked import tracing
from obsbuf._checked.containers import MAX_FAULTS
from obsbuf._checked.leaves import leaves_of, map_leaves
from obsbuf._checked.tracing import Kind, Step
from obsbuf._checked.walk import Binding, Rule, Scope, Walk
from obsbuf._contract.values import foreign_view
from obsbuf._device.names import describe_devices, device_of, parse_device, resolve_device
from obsbuf._device.tensors import is_tensor
from obsbuf._errors import DeviceError, brief, printable

_KINDS = ("auto", "cpu", "cuda", "hpu", "meta", "mps", "mtia", "npu", "xla", "xpu")
_DLPACK = {2: "cuda", 8: "mps", 10: "cuda", 14: "xpu"}  # torch calls ROCm cuda too
_MISSPELT = re.compile("cpu|cuda|gpu|mps", re.IGNORECASE)
_full_names: dict[object, str] = {}


@dataclass(frozen=True, init=False)
class On:
    """In `Annotated[..., On(where)]`: the device of every array, tensor and module in the value.

    Args:
        where: A device, such as `"cuda:1"`; a variable that the call shares, such as `"D"`; or an
            argument or its attribute, such as `"self.device"`.
    """

    where: str

    def __init__(self, where: Any) -> None:
        names = where.split(".") if isinstance(where, str) else [""]
        if not all(name.isidentifier() for name in names):
            where = parse_device(where, "On")
        object.__setattr__(self, "where", where)


class OnDevice(Rule):
    def __init__(self, on: On, parameters: Collection[str]) -> None:
        self._where = where = on.where
        self._expression = None  # that gives the device, unless `where` is a variable
        if ":" in where or where in _KINDS:
            self._expression = f"__device_name__({where!r})"
        elif where.partition(".")[0] in parameters:
            self._expression = f"__device_name__({where})"
        elif "." in where or _MISSPELT.match(where):
            fix = 'Write it as On("cuda:0"), On("self.device") or On("D").'
            raise DeviceError("", "a device, an argument or a variable", brief(on), fix)

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        most = len(walk.faults) + MAX_FAULTS
        value = map_leaves(value, path, lambda leaf, place: self._place(leaf, place, walk))
        del walk.faults[most:]
        return value

    def trace_steps(self, scope: Scope) -> Step:
        wanted = [tracing.probe(scope.probe(self._expression))] if self._expression else []
        return tracing.every(_devices_steps(3), *wanted)

    def _place(self, leaf: Any, path: str, walk: Walk) -> Any:
        with walk.noting(path):
            for found in _leaf_devices(leaf):
                device, source = self._wanted(found, path, walk)
                if found == device:
                    continue
                if device != "meta":
                    resolve_device(device, "")
                if walk.conform and is_tensor(leaf):
                    return leaf.to(device)
                move = "Move it with " if hasattr(leaf, "to") else "Use torch.as_tensor(...)"
                kind = (found if device == "cpu" else device).partition(":")[0]
                fix = f'{source}{move}.to("{device}"). {describe_devices(kind)}'
                raise DeviceError("", device, found, fix)
        return leaf

    def _wanted(self, found: str, path: str, walk: Walk) -> tuple[str, str]:
        """The device, and a sentence on where it comes from."""
        if self._expression is None:
            binding = walk.bound.setdefault(f"@{self._where}", Binding(found, path))
            source = f"{self._where}={binding.value} was bound by {printable(binding.path)}. "
            return binding.value, source
        try:
            device = walk.call.evaluate(self._expression)
        except AttributeError as error:
            fix = "Set it before the call, or name another."
            raise DeviceError("", f"a device in {self._where}", brief(error), fix) from None
        return device, "" if device == self._where else f"{self._where} is {device}. "


def device_name(device: Any) -> str:
    """The full name of a device, or of an array's. A bare `cuda` is the current one."""
    if found := _leaf_devices(device):
        return found[0]
    if isinstance(device, Hashable) and (known := _full_names.get(device)):
        return known
    name = parse_device(device, "")
    if ":" not in name and name not in ("cpu", "meta"):
        return resolve_device(name, "")
    return _full_names.setdefault(device, name)


def _leaf_devices(leaf: Any) -> list[str]:
    """One for an array or a tensor, and one for each parameter and buffer of a module."""
    if isinstance(leaf, np.ndarray) or is_tensor(leaf):
        return [device_of(leaf)]
    if "torch" in sys.modules and isinstance(leaf, sys.modules["torch"].nn.Module):
        return [device_of(part) for part in (*leaf.parameters(), *leaf.buffers())]
    if not hasattr(type(leaf), "__dlpack_device__"):
        view = foreign_view(leaf, "")
        return [device_of(view)] if is_tensor(view) else []
    kind, index = leaf.__dlpack_device__()
    return ["cpu" if kind == 1 else f"{_DLPACK.get(kind, 'unknown')}:{index}"]


def _devices_steps(depth: int) -> Step:
    """Tensors, arrays and dicts of them stay in the C core."""
    step = tracing.call(_devices)
    if depth:
        values = tracing.each(_devices_steps(depth - 1), Kind.VALUES)
        step = tracing.if_instance(dict, values, otherwise=step)
    objects = tracing.if_instance(np.dtypes.ObjectDType, tracing.call(tracing.untraceable))
    step = tracing.if_instance(np.ndarray, tracing.attribute("dtype", objects), otherwise=step)
    torch = sys.modules.get("torch")
    return (
        tracing.if_instance(torch.Tensor, tracing.attribute("device"), otherwise=step)
        if torch
        else step
    )


def _devices(value: Any) -> object:
    leaves = leaves_of(value, "")
    return tuple(dict.fromkeys(found for _, leaf in leaves for found in _leaf_devices(leaf)))
