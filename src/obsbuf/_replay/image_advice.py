"""What a buffer that finds no memory for its images could do instead."""

from obsbuf._contract.field import Field
from obsbuf._replay.settings import Settings
from obsbuf._steps.declarations import adapter_capacity
from obsbuf._steps.frames import is_compressible

_HISTORY = "history= on a field that stacks frames stores each frame once"
_COMPRESS = "compress=True stores frames in less room, without loss"
_LEAST_SIDE = 32
_NO_COMPRESS = ("capacity_in_transitions",)  # adapters that lack it, by their capacity's name


def image_advice(settings: Settings, opening: str = "For images") -> str:
    """A sentence to append to a fix, with the options that the caller has and has not yet used."""
    images = list(filter(_is_image, settings.fields("obs").values()))
    adapter = adapter_capacity(settings.plan.fields.values())
    ways = []
    if any(field._remedies.option and not field.history for field in images):
        ways.append(_HISTORY)
    if any(map(is_compressible, images)) and not (settings.compress or adapter in _NO_COMPRESS):
        ways.append(_COMPRESS)
    return f" {opening}, {', and '.join(ways)}." if ways else ""


def _is_image(field: Field) -> bool:
    if len(field.shape) == 2 and min(field.shape) >= _LEAST_SIDE:  # such as a depth map
        return True
    is_named = {"H", "W"} <= set(field._names)
    return is_named or len(field.shape) > (1 if field.dtype.name == "uint8" else 2)
