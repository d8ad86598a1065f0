"""ALOHA and ACT: one episode in each file, whose frames may be JPEGs."""

from obsbuf._datasets.containers.base import Group
from obsbuf._datasets.encoded import EncodedFrames, holds_bytes
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.groups import by_role


def detect(root: Group) -> str | None:
    if not isinstance(root.get("observations"), Group):
        return None
    return "aloha" if "action" in root or (len(root) == 1 and "sim" in root.attributes()) else None


def read(root: Group, into: Builder) -> None:
    parts = by_role(root, {"obs": "observations", "action": "action"})
    parts["extras"].pop("compress_len", None)  # rounded, and in an order that is not stated
    if isinstance(images := root.find("observations/images"), Group):
        # The recorder gives RGB to OpenCV, which takes it for BGR.
        frames = {
            camera: EncodedFrames(node, into.option("jpeg_order", "bgr"))
            for camera, node in images.items()
            if holds_bytes(node)
        }
        parts["obs"] = {**parts["obs"], "images": images | frames}
        if frames and "jpeg_order" not in into.options:
            fix = 'if red and blue are exchanged, pass jpeg_order="rgb" (--jpeg-order rgb)'
            into.note(f"JPEG frames are read as ACT reads them; {fix}")
    into.add(into.file, parts, metadata=root.lazy_attributes())
