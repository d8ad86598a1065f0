"""Values of the wrong shape, type or structure."""

from typing import TypedDict

import gymnasium
import numpy as np
from jaxtyping import Float32

import obsbuf
from benchmarks.corruption.buffers import BUFFERS, NO_BUFFER, box
from benchmarks.corruption.envs import ENVS, NO_ENVS, scripted
from benchmarks.corruption.judging import Fault

_CHECK_ENV = "`check_env` would report it."
_EXTEND = {"`extend` in place of `add`": {"extends": True}}
PAIR = gymnasium.spaces.Dict(a=box(), b=box())


def pair(**values):
    return {key: np.full((1, 1), value, "f4") for key, value in values.items()}


def _one_value(name, given, space, value, right=None, part=np.s_[:], fields=None):
    """The value goes into a buffer, or in Gymnasium through `AsyncVectorEnv`."""
    good = np.ones(space.shape, space.dtype)

    def passed(library, value, late=False, **options):
        if library == "Gymnasium":
            factory = scripted(lambda steps: (good if late and steps < 2 else value).copy(), space)
            with ENVS[library]([factory], workers=True) as envs:
                envs.reset()
                envs.step()
                return envs.step()[0][0]
        buffer = BUFFERS[library](space, 1, **options)
        buffer.add(good[None])
        buffer.add(value[None])
        return buffer.sample(1)["obs"][0]

    return Fault(
        name,
        given,
        right,
        lambda library, **options: passed(library, value, **options)[part],
        absent={},
        notes={"SB3": _CHECK_ENV},
        options={
            "Gymnasium": {"the value first seen at step 2": {"late": True}},
            "TorchRL": _EXTEND,
            "obsbuf": {label: {"field": field} for label, field in (fields or {}).items()},
        },
        control=lambda library: np.array_equal(passed(library, good * 2), good * 2),
    )


def _batched(name, given, envs, key, value):
    """One argument of a step of several envs is replaced by the value."""
    good = {"obs": (envs, 3), "action": (envs, 3), "reward": (envs,)}
    good = {key: np.ones(shape, "f4") for key, shape in good.items()}

    def stored(library, **changes):
        buffer = BUFFERS[library](box((3,)), envs, envs=envs, action=box((3,)))
        buffer.add(**good)
        buffer.add(**good | changes)
        return np.unique(buffer.sample(64)[key].reshape(64, -1), axis=0)

    rule = {"cpprb": "The caller must give every value the same number of steps."}
    return Fault(
        name,
        given,
        None,
        lambda library: stored(library, **{key: np.array(value, "f4")}),
        NO_BUFFER,
        documented={} if key == "action" else rule,
        control=lambda library: bool((stored(library, **{key: good[key] * 2}) == 2).all()),
    )


def _layout(name, given, shape, policy, **more):
    def trial(library, **options):
        factory = scripted(lambda _: np.zeros(shape, "u1"), box(shape, "uint8"))
        options |= {"policy": policy} if library == "SB3" else {}
        with ENVS[library]([factory], **options) as envs:
            return envs.reset().shape[1:]

    return Fault(name, given, shape, trial, NO_ENVS, **more)


def _first_dtype(library, **options):
    buffer = BUFFERS[library](**options)
    for reward in (0, 0.75):
        buffer.add(np.zeros((1, 1), "f4"), reward=np.array([reward]))
    return [reward for (reward,) in buffer.rows("reward")]


def _missing_key(library, **second):
    buffer = BUFFERS[library](PAIR, 1)
    buffer.add(pair(a=1, b=1))
    buffer.add(pair(a=2, **second))
    return buffer.rows("a", "b")[0]


def _typed_dict(library, **value):
    class Obs(TypedDict):
        state: Float32[np.ndarray, "1 1"]

    @obsbuf.shape_checked
    def observe() -> Obs:
        return value

    return observe()


def faults():
    image = box((3, 2, 2), "uint8")
    yield _one_value(
        "Channels last",
        "A (2, 2, 3) image of (10, 20, 30) for a (3, 2, 2) field. Its red plane:",
        image,
        np.tile(np.uint8([10, 20, 30]), (2, 2, 1)),
        [[10, 10], [10, 10]],
        part=0,
        fields={"a bare shape in place of the space": obsbuf.Field((3, 2, 2), "uint8")},
    )
    yield _one_value("Unit floats", "0.7 for uint8.", box(dtype="uint8"), np.float32([0.7]))
    given, lossy = "int64 300 for uint8.", {"`lossy=True`": obsbuf.Field("1", "uint8", lossy=True)}
    yield _one_value("Out of range", given, box(dtype="uint8"), np.int64([300]), fields=lossy)
    half, lossy = box(dtype="float16"), {"`lossy=True`": obsbuf.Field("1", "float16", lossy=True)}
    yield _one_value("Overflow", "70000.0 for float16.", half, np.float32([70000]), fields=lossy)
    grey = np.full((1, 2, 2), 7, "u1")
    given = "A (1, 2, 2) image of 7 for a (3, 2, 2) field. One pixel:"
    yield _one_value("Grey for colour", given, image, grey, part=np.s_[:, 0, 0])
    yield _batched("One observation for all", "[1, 2, 3] for 3 envs.", 3, "obs", [1, 2, 3])
    yield _batched("One reward for all", "[5] for 3 envs.", 3, "reward", [5])
    given = "Actions [[1, 4], [2, 5], [3, 6]] for 2 envs with 3 values each."
    yield _batched("Right size, wrong shape", given, 2, "action", [[1, 4], [2, 5], [3, 6]])
    yield _layout(
        "A guessed layout",
        "A (12, 7, 7) uint8 board. The shape that the learner gets:",
        (12, 7, 7),
        "MlpPolicy",
        options={"SB3": {"`VecTransposeImage(skip=True)`": {"skip": True}}},
    )
    given = "A (2, 3, 64, 64) uint8 space, in SB3 with `CnnPolicy`. The shape:"
    yield _layout("A stack of colour frames", given, (2, 3, 64, 64), "CnnPolicy")
    yield Fault(
        "The first value sets the type",
        "Rewards 0 and 0.75.",
        [0.0, 0.75],
        _first_dtype,
        NO_BUFFER,
        options={"TorchRL": {"a preallocated `TensorStorage`": {"preallocated": True}} | _EXTEND},
    )
    yield Fault(
        "A missing key",
        "{a: 2} written over {a: 1, b: 1}.",
        None,
        _missing_key,
        NO_BUFFER,
        control=lambda library: _missing_key(library, b=2) == [2, 2],
    )
    yield Fault(
        "An empty `TypedDict`",
        "A checked function returns {} for a dict with one array.",
        None,
        _typed_dict,
        dict.fromkeys(("SB3", "Gymnasium", "cpprb", "TorchRL"), "checks no annotations"),
        options={"obsbuf": {"an array of another shape": {"state": np.ones(3, "f4")}}},
        control=lambda library: "state" in _typed_dict(library, **pair(state=1)),
    )
