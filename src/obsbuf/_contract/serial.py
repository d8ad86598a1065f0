"""The JSON form of a schema. docs/formats.md describes it."""

import json
import math
from dataclasses import replace
from typing import Any, cast

import numpy as np

from obsbuf._contract.field import OPTIONS, Field, arguments
from obsbuf._contract.padding import padded_branch, values_of
from obsbuf._contract.tree import MAX_DEPTH, Branch, Node, build_tree, name_of, walk
from obsbuf._errors import StructureError, brief

VERSION = 2
MAX_CHARACTERS = 1 << 24
_FIELD_KEYS = {"shape", "dtype", *OPTIONS}
_FIX = "Pass the text that Schema.to_json wrote."


def dumps(tree: Node) -> str:
    return json.dumps({"version": _version(tree), "schema": _encode(tree)}, indent=2)


def _version(tree: Node) -> int:
    """The oldest that holds the tree, so that older releases read all that they can."""
    is_new = (n.finite if isinstance(n, Field) else n.padding or _keys(n) for _, n in walk(tree))
    return 2 if any(is_new) else 1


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
        case {"version": version} if type(version) is not int or not 1 <= version <= VERSION:
            newer = "If a newer obsbuf wrote it, upgrade."
            fix = newer if type(version) is int else 'Write "version": 1.'
            raise StructureError("", f"schema format 1 to {VERSION}", brief(version), fix)
        case {"version": _, "schema": schema, **others} if not others:
            return build_tree(schema, _decode)
    raise StructureError("", 'the keys "version" and "schema"', brief(document), _FIX)


def _encode(node: Node) -> dict[str, Any]:
    if isinstance(node, Field):
        return arguments(node)
    if node.padding:
        return {"text" if node.padding == "text" else "padded": _encode(values_of(node))}
    children = {key: _encode(child) for key, child in node.children.items()}
    if node.is_tuple:
        return {"tuple": list(children.values())}
    options = {"unknown": node.ignores_unknown and "ignore", "keys": _keys(node)}
    return {"dict": children} | {name: value for name, value in options.items() if value}


def _keys(node: Branch) -> list[Any]:
    """Those that are not text, and that JSON can hold."""
    return [key for key in map(kept_key, (node.keys or {}).values()) if not isinstance(key, str)]


def kept_key(key: Any) -> Any:
    """What a file keeps of a key: an equal one of JSON's own types, or else only its name."""
    literal, name = _literal(key), name_of(key)
    return literal if str(literal) == name else name


def _literal(key: Any, depth: int = 0) -> Any:
    """A key as JSON's own types, with tuples for arrays. Text stands for what it cannot hold."""
    key = key.item() if isinstance(key, np.generic) else key
    if isinstance(key, tuple | list) and depth < MAX_DEPTH:
        return tuple(_literal(part, depth + 1) for part in key)
    if key is None or isinstance(key, bool) or (isinstance(key, float) and math.isfinite(key)):
        return key
    return int(key) if isinstance(key, int) else key if isinstance(key, str) else ""


def _decode(part: Any) -> object:
    match part:
        case {"shape": _, "dtype": _} if part.keys() <= _FIELD_KEYS:
            return Field(**part)
        case {"padded": {"shape": _} as values} | {"text": {"shape": _} as values} if (
            len(part) == 1
        ):
            if isinstance(field := _decode(values), Field):
                return padded_branch(field, is_text="text" in part)
        case {"dict": dict(children), "keys": list(literals), **others}:
            keys = {str(key): key for key in map(_literal, literals) if not isinstance(key, str)}
            if len(keys) < len(literals) or not keys.keys() <= children.keys():
                raise StructureError("", '"keys" that name parts of "dict"', brief(literals), _FIX)
            return replace(cast(Branch, _decode({"dict": children, **others})), keys=keys)
        case {"tuple": list(children), **others} if not others:
            return tuple(children)
        case {"dict": dict(children), **others} if others in ({}, {"unknown": "ignore"}):
            return Branch(children, ignores_unknown=bool(others))
        case {"dict": dict(), **others}:
            raise StructureError("", 'only "unknown": "ignore" beside "dict"', brief(others), _FIX)
    expected = (
        f'"dict", "tuple", "padded", "text", or a field with keys among {sorted(_FIELD_KEYS)}'
    )
    raise StructureError("", expected, brief(part), _FIX)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    unique: dict[str, Any] = {}
    for key, value in pairs:
        if key in unique:
            raise ValueError(f"the key {brief(key)} is repeated")
        unique[key] = value
    return unique
