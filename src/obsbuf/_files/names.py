"""Where in an HDF5 file each field of a schema goes."""

import re
from urllib.parse import quote

from obsbuf._contract.field import Field
from obsbuf._contract.tree import Node

_UNSAFE = re.compile(r"[%/\x00-\x1f\ud800-\udfff]|^\.$")


def dataset_names(node: Node, prefix: str = "") -> list[str]:
    """A name for each field: its path, with what HDF5 would misread written as in a URL."""
    if isinstance(node, Field):
        return [prefix]
    return [
        name
        for key, child in node.children.items()
        for name in dataset_names(child, f"{prefix}/{_UNSAFE.sub(_escape, key)}".lstrip("/"))
    ]


def _escape(match: re.Match[str]) -> str:
    return quote(match[0], safe="", errors="surrogatepass").replace(".", "%2E")
