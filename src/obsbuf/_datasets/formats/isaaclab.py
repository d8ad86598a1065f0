"""Isaac Lab's recorder: robomimic's outline, with an `initial_state` in each episode."""

from obsbuf._datasets.collection import Collection
from obsbuf._datasets.formats import robomimic
from obsbuf._datasets.formats.groups import episode_keys
from obsbuf._datasets.hdf5.tree import Group
from obsbuf._errors import brief

_QUATERNIONS = {"0": "WXYZ", "1": "XYZW"}


def detect(root: Group) -> str | None:
    keys = episode_keys(root.get("data"), "demo")
    return "isaaclab" if isinstance(keys.get("initial_state"), Group) else None


def read(root: Group, into: Collection) -> None:
    version = root.attributes().get("format_version", 0)
    if str(version) not in _QUATERNIONS:
        found = f"format_version is {brief(version)}, and only 0 and 1 are known"
        raise root.file.error(f"{found}. Read it with a mapping.")
    robomimic.read(root, into)
    into.declare("the quaternion order (format_version)", _QUATERNIONS[str(version)])
