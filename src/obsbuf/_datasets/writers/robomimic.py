"""Writes a file that robomimic's `SequenceDataset` loads."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from obsbuf._contract.tree import Branch, fields_of, join
from obsbuf._datasets.collection import Collection
from obsbuf._datasets.columns import Derived
from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.frames import channel_axis
from obsbuf._datasets.layouts.groups import CONVENTIONS
from obsbuf._datasets.layouts.robomimic import NAMES
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.roles import role_of
from obsbuf._datasets.text_files import json_object
from obsbuf._datasets.writers.hdf5 import Output, stored_names, writing
from obsbuf._datasets.writers.third_party import drop_empty, require, set_attributes, write_group
from obsbuf._files.names import dataset_names
from obsbuf._memory.packing import Spec
from obsbuf._steps.declarations import FLAG

_ROBOSUITE, _GYM = 1, 2


def write(collection: Collection, output: Output) -> None:
    require(collection, "robomimic", "obs", "reward", "terminated")
    _check_fields(collection)
    drop_empty(collection)
    collection.episodes = [
        _with_vector_actions(each.with_next_obs()) for each in collection.episodes
    ]
    if not collection.typical.has_successors:
        collection.findings.note(
            "there is no next_obs to export, so load it with load_next_obs=False"
        )
    names, masks = _names(collection), defaultdict(list)
    with writing(output.path, output, collection) as writer:
        facts = {"total": collection.steps, "env_args": _env_args(collection.metadata)}
        facts[CONVENTIONS] = collection.conventions
        set_attributes(writer.file.create_group("data"), collection.metadata | facts)
        set_attributes(writer.file, {"format_version": collection.metadata.get("format_version")})
        for number, episode in enumerate(collection.episodes):
            write_group(writer, f"data/demo_{number}", episode, names, num_samples=episode.steps)
            for split in episode.splits:
                masks[split].append(f"demo_{number}")
        for split, members in masks.items():
            writer.file[dataset_names(Branch({split: FLAG}), "mask")[0]] = np.array(members, "S")


def _check_fields(collection: Collection) -> None:
    actions = collection.typical.of("action")
    if list(actions) != ["action"] or len(actions["action"].item.shape) > 1:
        found = listed(f"{path} {column.item.shape}" for path, column in actions.items())
        fix = "Convert to obsbuf's format or Minari's, which can hold them."
        raise DemoError(f"robomimic needs each action as one vector, found {found}. {fix}")
    tree = collection.tree("obs")
    for path, field in fields_of(tree).items() if tree else ():
        axis = channel_axis(Spec(field.shape, field.dtype)) if len(field.shape) == 3 else None
        axis = field._names.index("C") if {"C", "H"} <= {*field._names} else axis
        if axis is not None and (axis, field.shape[axis]) not in ((2, 1), (2, 3)):
            raise DemoError(
                f"{shown(join('obs', path))}: robomimic needs frames channels-last, with 3 channels"
                f" or 1, found {field.shape}. Keep each camera as a field of its own, declared as"
                ' in "H=128 W=128 C=3", or convert to the obsbuf or minari format.'
            )


def _names(collection: Collection) -> dict[str, str]:
    """Observations lie one level deep, since the loader's cache takes no deeper ones."""
    names: dict[str, str] = {}
    for path, name in stored_names(collection).items():
        role, _, key = name.partition("/")
        if role in ("obs", "next_obs"):
            name = f"{role}/{key.replace('/', '_') or 'flat'}"
        elif role != "extras" or role_of(key) in ("states", "action_dict", "datagen_info"):
            name = NAMES.get(role, key)
        if name in names.values():
            fix = "Rename one with fields= (--field NAME=SOURCE)."
            raise DemoError(f"Two fields would both be {shown(name)} in robomimic. {fix}")
        names[path] = name
    return names


def _with_vector_actions(episode: LazyEpisode) -> LazyEpisode:
    action = episode.columns["action"]
    if not action.item.shape:
        action = Derived(lambda rows: rows[:, None], Spec((1,), action.item.dtype), action)
    return replace(episode, columns=episode.columns | {"action": action})


def _env_args(metadata: dict[str, Any]) -> dict[str, Any]:
    """Training parses it, and needs all three keys."""
    info, spec = (json_object(metadata.get(key)) for key in ("env_info", "env_spec"))
    if "env_name" in info:  # raw robosuite
        kwargs = {key: value for key, value in info.items() if key != "env_name"}
        return {"env_name": info["env_name"], "type": _ROBOSUITE, "env_kwargs": kwargs}
    name = info.get("env_id") or spec.get("id") or ""
    kwargs = info.get("env_kwargs") or spec.get("kwargs") or {}
    usual = {"env_name": name, "type": _GYM, "env_kwargs": kwargs}
    return usual | json_object(metadata.get("env_args"))
