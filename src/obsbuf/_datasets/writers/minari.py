"""Writes a dataset folder that Minari's `load_dataset` opens."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.tree import Node, join
from obsbuf._datasets.collection import Collection
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.inputs import MINARI_DATA, MINARI_METADATA
from obsbuf._datasets.layouts.groups import CONVENTIONS
from obsbuf._datasets.layouts.minari import NAMES, SPACES, subspace
from obsbuf._datasets.options import spelled
from obsbuf._datasets.roles import role_of
from obsbuf._datasets.text_files import json_object
from obsbuf._datasets.writers.hdf5 import Output, as_json, stored_names, writing
from obsbuf._datasets.writers.third_party import drop_empty, require, write_group
from obsbuf._files.atomic import replacing
from obsbuf._files.folders import replacing_subfolder
from obsbuf._steps.columns import FLAGS

_VERSION = "0.5.4"  # the first that reads frames that are not JPEGs
_NOT_CARRIED = ("dataset_size", "total")


def write(collection: Collection, output: Output) -> None:
    require(collection, "Minari", "obs", "reward", *FLAGS)
    if collection.typical.of("next_obs"):
        raise DemoError(
            "Minari has one row for each observation, but the input's next_obs is not its following"
            " obs. Convert to the obsbuf or robomimic format, which keep both."
        )
    if not collection.typical.has_successors:
        raise DemoError(
            "Minari needs the observation after each episode's last step, which the input lacks."
            f" Pass {spelled('drop_last')} to leave that step out, with its reward and flags, or"
            " convert to the obsbuf or robomimic format, which keep it."
        )
    drop_empty(collection)
    names, metadata = _names(collection), _metadata(collection, output.path.name)
    with replacing_subfolder(output.path, "data") as folder:
        with writing(folder / MINARI_DATA, output, collection) as writer:
            for number, episode in enumerate(collection.episodes):
                writer.file.create_group(f"episode_{number}/infos")
                facts = {"id": number, "total_steps": episode.steps}
                write_group(writer, f"episode_{number}", episode, names, **facts)
        metadata["dataset_size"] = round((folder / MINARI_DATA).stat().st_size / 1e6, 1)
        with (
            replacing(folder / MINARI_METADATA) as file,
            open(file.fileno(), "w", closefd=False) as text,
        ):
            text.write(as_json(metadata))
        output.check_vacant()


def _names(collection: Collection) -> dict[str, str]:
    names: dict[str, str] = {}
    for role in SPACES:
        names |= dict(_paths(collection.tree(role), role, NAMES[role]))
    stored = stored_names(collection)
    for path, name in stored.items():
        if role_of(path) == "extras":
            key = name.removeprefix("extras/")
            is_taken = f"extras/infos/{key}" in stored
            names[path] = key if key.startswith("infos/") else f"infos/{name if is_taken else key}"
        elif path in NAMES and path not in names:
            names[path] = NAMES[path]
    return names


def _paths(node: Any, path: str, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, Field):
        yield path, name
        return
    for key, child in node.children.items():
        is_empty = not isinstance(child, Field) and not child.children
        if "/" in key or key == "." or not key.isprintable() or is_empty:
            fix = "Convert to the obsbuf format, which can."
            fix += " Or rename it with fields= (--field NAME=SOURCE)." * (role_of(path) == "obs")
            raise DemoError(f"Minari cannot hold the key {shown(join(path, key))}. {fix}")
        yield from _paths(child, join(path, key), f"{name}/{'_index_' * node.is_tuple}{key}")


def _metadata(collection: Collection, name: str) -> dict[str, Any]:
    if not re.fullmatch(r"[-\w]+-v[0-9]+", name):
        collection.findings.note(
            "Minari expects a folder named as in pick-v0, and `spec` fails on", name
        )
    known = {key: value for key, value in collection.metadata.items() if key not in _NOT_CARRIED}
    for role, key in SPACES.items():
        known[key] = as_json(_space(collection.tree(role), json_object(known.get(key))))
    return known | {
        "dataset_id": name,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "minari_version": _VERSION,
        "total_episodes": len(collection.episodes),
        "total_steps": collection.steps,
        CONVENTIONS: collection.conventions,
    }


def _space(node: Node | None, known: dict[str, Any]) -> dict[str, Any]:
    """The input's own space where it still fits, else a Box as wide as the dtype."""
    if not isinstance(node, Field):
        assert node is not None
        spaces = {key: _space(child, subspace(known, key)) for key, child in node.children.items()}
        if node.is_tuple:
            return {"type": "Tuple", "subspaces": list(spaces.values())}
        return {"type": "Dict", "subspaces": spaces}
    shape = known.get("shape", np.shape(known.get("nvec", 0)))
    if (known.get("dtype"), list(shape)) == (node.dtype.name, list(node.shape)):
        return known
    bounds: tuple[float, float] = (-math.inf, math.inf) if node.dtype.kind == "f" else (0, 1)
    if node.dtype.kind in "iu":
        bounds = np.iinfo(node.dtype).min, np.iinfo(node.dtype).max
    low, high = (_repeated(bound, node.shape) for bound in bounds)
    return {"type": "Box", "dtype": node.dtype.name, "shape": node.shape, "low": low, "high": high}


def _repeated(value: Any, shape: tuple[int, ...]) -> Any:
    return [_repeated(value, shape[1:])] * shape[0] if shape else value
