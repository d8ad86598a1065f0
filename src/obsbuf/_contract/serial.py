"""The JSON form of a schema. docs/formats.md describes it."""

import json
from typing import Any

from obsbuf._contract.field import Field, arguments
from obsbuf._contract.tree import MAX_DEPTH, Branch, Node, build_tree
from obsbuf._errors import StructureError, brief

VERSION = 1
MAX_CHARACTERS = 1 << 24
_FIELD_KEYS = {"shape", "dtype", "source", "lossy", "device", "history"}
_FIX = "Pass the text that Schema.to_json wrote."


def dumps(tree: Node) -> str:
    return json.dumps({"version": VERSION, "schema": _encode(tree)}, indent=2)


def loads(text: str | bytes) -> Node:
    if len(text) > MAX_CHARACTERS:
        raise StructureError("", f"at most {MAX_CHARACTERS:,} characters", f"{len(text):,}", _FIX)
    try:
        text = text.removeprefix("\ufeff") if isinstance(text, str) else text
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise StructureError("", f"at most {MAX_DEPTH} levels", "more", _FIX) from None
    except ValueError as error:
        raise StructureError("", "JSON", f"an error: {error}", _FIX) from None
    match document:
        case {"version": version} if type(version) is not int or version != VERSION:
            newer = "If a newer obsbuf wrote it, upgrade."
            fix = newer if type(version) is int else f'Write "version": {VERSION}.'
            raise StructureError("", f"schema format {VERSION}", brief(version), fix)
        case {"version": _, "schema": schema, **others} if not others:
            return build_tree(schema, _decode)
    raise StructureError("", 'the keys "version" and "schema"', brief(document), _FIX)


def _encode(node: Node) -> dict[str, Any]:
    if isinstance(node, Field):
        return arguments(node)
    children = {key: _encode(child) for key, child in node.children.items()}
    if node.is_tuple:
        return {"tuple": list(children.values())}
    return {"dict": children, "unknown": "ignore"} if node.ignores_unknown else {"dict": children}


def _decode(part: Any) -> object:
    match part:
        case {"shape": _, "dtype": _} if part.keys() <= _FIELD_KEYS:
            return Field(**part)
        case {"tuple": list(children), **others} if not others:
            return tuple(children)
        case {"dict": dict(children), **others} if others in ({}, {"unknown": "ignore"}):
            return Branch(children, ignores_unknown=bool(others))
        case {"dict": dict(), **others}:
            raise StructureError("", 'only "unknown": "ignore" beside "dict"', brief(others), _FIX)
    expected = f'"dict", "tuple", or a field with keys among {sorted(_FIELD_KEYS)}'
    raise StructureError("", expected, brief(part), _FIX)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    unique: dict[str, Any] = {}
    for key, value in pairs:
        if key in unique:
            raise ValueError(f"the key {brief(key)} is repeated")
        unique[key] = value
    return unique
