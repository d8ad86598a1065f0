"""Diffusion Policy, DP3 and UMI: `data/KEY` holds every episode end to end, and
`meta/episode_ends` says where each stops."""

import itertools

from obsbuf._datasets.columns import Column
from obsbuf._datasets.containers.base import Group, StoredColumn
from obsbuf._datasets.errors import listed
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.draft_names import guess
from obsbuf._datasets.layouts.flat import common_rows, spans_between
from obsbuf._datasets.layouts.listing import leaves
from obsbuf._datasets.layouts.mapping import side_by_side
from obsbuf._datasets.lazy_episode import LazyEpisode

_ROLES = ("action", "reward", "terminated", "truncated", "next_obs")
_UMI_ACTION = ("eef_pos", "eef_rot_axis_angle", "gripper_width")
_OUTCOMES = ("reward", "terminated", "truncated", "done", "success", "next_obs")


def detect(root: Group) -> str | None:
    data, meta = root.get("data"), root.get("meta")
    if not (isinstance(data, Group) and isinstance(meta, Group) and "episode_ends" in meta):
        return None
    return "zarr" if "action" in data or _umi_keys(data) or not data else None


def read(root: Group, into: Builder) -> None:
    store, data, ends = root.container, root["data"], root.find("meta/episode_ends")
    if not isinstance(ends, Column):
        raise store.error("meta/episode_ends is not an array of numbers.")
    doubted = itertools.chain(*store.doubts.notes.values())
    if data and any(name.startswith("meta/episode_ends ") for name in doubted):
        raise store.error("a chunk of meta/episode_ends is missing. Copy the store again.")
    into.result.metadata = root.attributes() | root["meta"].attributes()
    if others := [f"meta/{key}" for key in root["meta"] if key != "episode_ends"]:
        into.note("left out, as it has no row for each step", *others)
    if others := [key for key in root if key not in ("data", "meta")]:
        into.note("left out, as it is outside data", *others)
    if not (data or ends.rows):
        return
    columns = into.flatten(_by_role(data, into))
    cuts = spans_between(into, "meta/episode_ends", ends, common_rows(into, columns))
    stored = [node for _, node in leaves(data) if isinstance(node, StoredColumn)]
    for number, cut in enumerate(cuts):
        with into.attempt(name := f"episode_{number}"):
            for column in stored:
                column.require_stored(*cut)
            parts = {path: column.part(*cut) for path, column in columns.items()}
            episode = LazyEpisode(into.file, name, parts, success=parts.get("extras/success"))
            into.result.episodes.append(episode)
    if (store.path.parent / "videos").is_dir() and store.path.stem == "replay_buffer":
        outside = "the frames are outside the store, in videos/ beside it, and are not read"
        into.note(f"{outside}; Diffusion Policy's real_data_to_replay_buffer puts them in a store")


def _by_role(data: Group, into: Builder) -> dict[str, object]:
    """What follows from an action is never taken for an observation."""
    obs = dict(data)
    parts = {role: obs.pop(role) for role in _ROLES if role in obs}
    if "action" not in parts and (keys := _umi_keys(data)):
        parts["action"] = side_by_side([(key, data.find(key)) for key in keys])
        into.note(f"no action is stored, so it is {listed(keys)} joined, as UMI's sampler does")
    guesses = {key: guess(key, is_scalar=False) for key in obs}
    extras = {
        k: obs.pop(k) for k, each in guesses.items() if each.is_plain and each.kind in _OUTCOMES
    }
    if unused := [key for key in extras if key != "success"]:
        into.note(
            "an extra, as its name is no observation's; a mapping can give it a role", *unused
        )
    return {"obs": obs, **parts, "extras": extras}


def _umi_keys(data: Group) -> list[str]:
    robots = ([f"robot{number}_{part}" for part in _UMI_ACTION] for number in itertools.count())
    whole = itertools.takewhile(lambda keys: all(key in data for key in keys), robots)
    return [key for keys in whole for key in keys]
