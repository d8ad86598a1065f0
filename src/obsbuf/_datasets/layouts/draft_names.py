"""What the name of an array suggests that it is."""

import re
from typing import NamedTuple


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ASIDE = _set("info infos meta metadata debug extra extras stats config")
_ACTION = _set("action actions act acts ac acs ctrl control controls command commands cmd")
_REWARD = _set("reward rewards rew rews rwd")
_OBS = _set("obs observation observations ob obses obss")
_NEXT = _set("next nxt new prime tp successor after")
_LATER = _set("future final terminal post target desired goal label labels predicted pred")
_LATER |= _set("des ref reference setpoint")
_END = _set("done dones terminal terminals terminated termination terminations terminateds")
_LIMIT = _set("truncated truncation truncations truncateds timeout timeouts")
_SENSOR = _set(
    "state states image images img imgs rgb rgbd depth pixels camera cameras cam sensor sensors"
    " qpos qvel proprio proprioception pointcloud cloud lidar imu tactile screen screens"
    " joint joints pos position positions vel velocity velocities pose quat eef ee effort"
)
CLOCK = _set("t time times timestamp timestamps timestep timesteps step steps tick frame counter")
EPISODE = _set(
    "episode episodes ep eps demo demos demonstration demonstrations traj trajs trajectory"
    " trajectories trial trials run runs rollout rollouts path paths take seq sequence game"
)
ALIVE = _set("discount discounts mask masks valid not continue cont alive pad padding filled")
INDEX = _set("index indices idx idxs id ids number num")
_BOOKKEEPING = _set("return returns rtg value values advantage advantages logp log prob probs seed")
_BOOKKEEPING |= CLOCK | EPISODE | ALIVE | INDEX | _set("success solved score cost costs")

_WHOLE_NAMES = {
    "action": _ACTION | _set("a u"),
    "reward": _REWARD | _set("r"),
    "terminated": _END - _set("done dones"),
    "truncated": _LIMIT | _set("time_out time_outs time_limit"),
    "done": _set("done dones d last episode_done episode_dones episode_terminals"),
    "starts": _set("first firsts"),
    "success": _set("success successes"),
    "task": _set("task instruction instructions language lang language_instruction prompt"),
    "lengths": _set("len lens length lengths"),
    "offsets": _set("end ends start starts offsets boundaries"),  # or flags, as the rows show
    "obs": _set("o s"),
    "next_obs": _set("o2 s2 obs2 sp ns"),
}


class Guess(NamedTuple):
    kind: str
    """A key of `_WHOLE_NAMES`, or "ids", "sensor", "aside", "bookkeeping" or "unknown"."""
    is_plain: bool = True
    """Whether the name says just that, as `actions` does and `action_mask` does not."""


def words(name: str) -> list[str]:
    name = re.sub(r"_B(_T)?(_D[a-z]*)?$", "", name)  # the axes, in GAIL's manner
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def unnumbered(path: str) -> str:
    """Without an episode's number, as in `actions_{n}` and `actions/episode_{n}`."""
    return re.sub(rf"(?i)((?<![a-z])({'|'.join(EPISODE)})[_-]?)?\{{n\}}", "", path)


def present(path: str) -> tuple[str, ...]:
    """The same for an observation and for its successor."""
    path = re.sub(r"(?<![a-z])(?:(o|s|obs)2|n(s)|(s)p)(?![a-z0-9])|tp1", r"\1\2\3", path)
    return (*(w for w in words(path) if w not in _NEXT | {"t"}), *re.findall("[0-9]+", path))


def guess(path: str, *, is_scalar: bool) -> Guess:
    """`is_scalar`: each step has one number."""
    path = unnumbered(path)
    parts = [part for part in path.split("/") if words(part)] or [path]
    every, last = {word for part in parts for word in words(part)}, words(parts[-1])
    core = "_".join(word for word in last if word not in ("is", "t", "buf"))
    bare = "_".join(word for word in core.split("_") if word not in EPISODE)
    if (every & EPISODE or bare == core) and not every & (_OBS | _SENSOR | _set("info infos")):
        for kind in ("lengths", "offsets"):
            if bare in _WHOLE_NAMES[kind]:
                return Guess(kind)
        if every & EPISODE and bare != core and is_scalar and bare in INDEX | {""}:
            return Guess("ids")
    if every & _ASIDE:
        return Guess("aside")
    if parts[-1].lower() in _WHOLE_NAMES["next_obs"]:
        return Guess("next_obs")
    is_observed = bool(every & _OBS)
    for kind, names in _WHOLE_NAMES.items():
        name = core if kind == "action" or kind == "obs" else core.removeprefix("next_")
        if name in names and kind not in ("lengths", "offsets"):
            is_alone = len(core) > 1 or len(parts) == 1 or not every & (_SENSOR | _OBS)
            if is_alone:
                return Guess(kind, not is_observed and not (kind == "action" and every & _NEXT))
    if every & _ACTION:
        is_group = any("_".join(words(part)) in _ACTION for part in parts[:-1])
        return Guess("action", is_group and not is_observed and not every & _BOOKKEEPING)
    if every & _REWARD:
        return Guess("reward", False)
    if is_scalar and every & (_END | _LIMIT | _set("first last reset resets")):
        return Guess("done", False)
    if is_scalar and every & _BOOKKEEPING and core not in _OBS | _SENSOR:
        return Guess("bookkeeping", not is_observed and not every & _SENSOR)
    if not is_observed and not every & _SENSOR:
        return Guess("unknown")
    if every & _NEXT:
        return Guess("next_obs")
    if every & (_LATER - _set("goal desired") if is_observed else _LATER | _BOOKKEEPING - CLOCK):
        return Guess("unknown")
    return Guess("obs" if is_observed else "sensor")
