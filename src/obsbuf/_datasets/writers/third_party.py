"""For the formats of other tools, whose loaders need every role and a group for each episode."""

import contextlib
from collections.abc import Mapping
from typing import Any

from obsbuf._contract.values import read_array
from obsbuf._datasets.collection import Collection
from obsbuf._datasets.errors import DemoError, listed
from obsbuf._datasets.lazy_episode import SOURCE, TASK, LazyEpisode
from obsbuf._datasets.options import spelled
from obsbuf._datasets.writers.hdf5 import Writer, as_json
from obsbuf._steps.columns import FLAGS


def require(collection: Collection, target: str, *roles: str) -> None:
    """Refuse to go on without these, and name the options that fill them in."""
    fixes = {
        "reward": spelled("reward", 0.0),
        "obs": 'fields={"state": "extras/states"} (--field state=extras/states), or the like',
        **{name: spelled(name, False) for name in FLAGS},
    }
    if not collection.steps:
        raise DemoError(f"{target} needs actions, and there are none. A mapping can name them.")
    if missing := [role for role in roles if not collection.typical.of(role)]:
        raise DemoError(
            f"{target} needs {', '.join(missing)}, which the input lacks. Nothing is invented"
            f" unless you ask: pass {' and '.join(fixes[role] for role in missing)}."
            + ' A flag can also be "last", which sets it on each last step.'
            * (missing[-1] in FLAGS)
        )
    if "reward" in roles and "reward" not in (rewards := collection.typical.of("reward")):
        fix = "Convert to the obsbuf or LeRobot format, which keep them."
        raise DemoError(f"{target} needs one reward, found the parts {listed(rewards)}. {fix}")


def drop_empty(collection: Collection) -> None:
    """Those loaders fail on an empty episode."""
    if empty := [episode.name for episode in collection.episodes if not episode.steps]:
        collection.findings.note("left out of the export, as they are empty", *empty)
    collection.episodes = [episode for episode in collection.episodes if episode.steps]


def write_group(
    writer: Writer, name: str, episode: LazyEpisode, names: dict[str, str], **facts: int
) -> None:
    """An episode's columns under their `names`, with its metadata and `facts` as attributes."""
    attributes = episode.metadata() | facts | {"success": episode.succeeded()}
    attributes |= {TASK: episode.task, SOURCE: episode.source}
    set_attributes(writer.file.require_group(name), attributes)
    for path, column in episode.columns.items():
        writer.write(f"{name}/{names[path]}", [column])


def set_attributes(target: Any, values: Mapping[str, Any]) -> None:
    """What HDF5 has no type for goes in as JSON."""
    for key, value in values.items():
        if value is not None:
            target.attrs[as_text(key) or "_"] = _as_attribute(value)


def _as_attribute(value: Any) -> Any:
    if isinstance(value, str):
        return as_text(value)
    with contextlib.suppress(ValueError):
        return read_array(value, "")  # which refuses numbers that no one dtype holds exactly
    return as_json(value)


def as_text(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode().replace("\0", "\\x00")
