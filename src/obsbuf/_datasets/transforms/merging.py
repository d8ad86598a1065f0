"""Makes one collection of several, unless their conventions differ."""

from typing import Any

from obsbuf._datasets.collection import Collection
from obsbuf._datasets.errors import shown
from obsbuf._datasets.layouts.minari import SPACES
from obsbuf._datasets.text_files import json_object


def merged(parts: list[Collection]) -> Collection:
    if len(parts) == 1:
        return parts[0]
    sound = [part for part in parts if part.episodes]
    first = (sound or parts)[0]
    whole = Collection(first.format, first.file, metadata=dict(first.metadata))
    for part in sound:
        for convention, value in part.conventions.items():
            whole.declare(convention, value, f"{shown(part.file)}: ")
        whole.episodes += part.episodes
        whole.tuples |= part.tuples
    for role, tree in first.declared.items():
        if all(part.declared.get(role, tree) == tree for part in sound):
            whole.declared[role] = tree
    for part in parts:
        whole.findings.absorb(part.findings)
    texts = [{key: repr(value) for key, value in part.metadata.items()} for part in sound]
    if odd := {key for text in texts for key, _ in text.items() ^ texts[0].items()}:
        for key in odd & {*SPACES.values()}:  # whose bounds need not hold for the others
            whole.metadata.pop(key, None)
        whole.metadata["inputs"] = [{"file": p.file, "metadata": p.metadata} for p in sound]
        if facts := (odd & {"env_args", "env_info", "env_spec"}) | _odd_recording(sound):
            whole.findings.note(
                "differs between the inputs, and the first one's is kept", *sorted(facts)
            )
    return whole


def _odd_recording(parts: list[Collection]) -> set[str]:
    """Where LeRobot datasets of equal shapes disagree: in their rate, or their joints' names."""
    stated: list[tuple[str, Any]] = [("fps", part.metadata.get("fps")) for part in parts]
    for part in parts:
        for key, feature in json_object(part.metadata.get("features")).items():
            if json_object(feature).get("dtype") not in ("image", "video"):
                stated.append((f"names of {key}", json_object(feature).get("names")))
    first: dict[str, Any] = {}
    return {fact for fact, value in stated if value and first.setdefault(fact, value) != value}
