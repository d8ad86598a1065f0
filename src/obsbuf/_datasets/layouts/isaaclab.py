"""Isaac Lab's recorder: robomimic's outline, with an `initial_state` in each episode."""

from obsbuf._datasets.containers.base import Group
from obsbuf._datasets.layouts import robomimic
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.groups import episode_keys
from obsbuf._errors import brief

_QUATERNIONS = {"0": "WXYZ", "1": "XYZW"}


def detect(root: Group) -> str | None:
    keys = episode_keys(root.get("data"), "demo")
    return "isaaclab" if isinstance(keys.get("initial_state"), Group) else None


def read(root: Group, into: Builder) -> None:
    version = root.attributes().get("format_version", 0)
    if str(version) not in _QUATERNIONS:
        found = f"format_version is {brief(version)}, and only 0 and 1 are known"
        raise root.container.error(f"{found}. Read it with a mapping.")
    robomimic.read(root, into)
    into.result.declare("the quaternion order (format_version)", _QUATERNIONS[str(version)])
