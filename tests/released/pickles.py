"""For each kind of pickle, how it is made and how what it gives is put to use."""

import __future__

import io
import os
import pickle
from functools import partial
from pathlib import Path

import cloudpickle
import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import obsbuf
from obsbuf import ArrayDict, CheckedEnv, ContractError, Demos, Field, On, Prioritized, Schema
from tests.released import draws
from tests.support import ROOT, assert_same

IMAGE = Field("C=3 H=2 W=4", "uint8", source="H W C=4", lossy=True, device="cpu")
SCHEMA = Schema({"stack": draws.STACK, "pair": (draws.STATE, Field((), "bool"))}, unknown="ignore")
NAMES = [
    *("ArrayDict", "Batch", "CheckedEnv", "ContractError", "DTypeError", "DemoError", "Demos"),
    *("DeviceError", "Field", "Mixture", "On", "Prioritized", "ReplayBuffer", "RolloutBatch"),
    *("RolloutBuffer", "Schema", "ShapeError", "StructureError", "VectorEnv", "convert", "doctor"),
    *("shape_checked", "with_final_obs"),
]


def refusal(function, *args, **kwargs):
    with pytest.raises(ContractError) as caught:
        function(*args, **kwargs)
    return caught.value


def declarations(folder):
    block = ArrayDict.zeros(SCHEMA, 3)
    block["stack"][1] = 5
    return IMAGE, SCHEMA, block, On("self.device"), Prioritized(0.7, 0.5, eps=0.01)


def use_declarations(loaded, folder):
    field, schema, block, on, sampler = loaded
    assert (field, schema, block.schema, on) == (IMAGE, SCHEMA, SCHEMA, On("self.device"))
    assert field.conform(np.zeros((2, 4, 4))).shape == (3, 2, 4)
    block[2] = block[1]
    assert block["stack"].sum((1, 2)).tolist() == [0, 30, 30]
    assert type(sampler) is Prioritized
    assert (sampler.alpha, sampler.beta, sampler.eps) == (0.7, 0.5, 0.01)


def names(folder):
    return [getattr(obsbuf, name) for name in NAMES]


def use_names(loaded, folder):
    assert loaded == names(folder)


def errors(folder):
    schema = Schema({"a": draws.STATE, "b": draws.STATE})
    return refusal(schema.check, {"a": np.zeros(3, "f4")}), obsbuf.DemoError("No such file.")


def use_errors(loaded, folder):
    error, of_demos = loaded
    kinds = [obsbuf.ShapeError, obsbuf.StructureError]
    assert [type(each) for each in error.errors] == kinds
    assert (error.path, error.expected, error.found) == ("a", (2,), (3,))
    assert str(error).startswith("2 fields are wrong:\n  a: expected shape (2,)")
    assert (type(of_demos), str(of_demos)) == (obsbuf.DemoError, "No such file.")


def batches(folder):
    return next(draws.replay(folder, length=2)), next(draws.rollout(folder, sequences=True))


def use_batches(loaded, folder):
    for batch, fresh in zip(loaded, batches(folder), strict=True):
        assert type(batch) is type(fresh)
        assert draws.summary(batch[:2]) == draws.summary(fresh[:2])


def results(folder):
    with Demos.open(path := draws.demo_file(folder)) as demos:
        return demos[1], obsbuf.convert(path, folder / "converted.h5", force=True)


def use_results(loaded, folder):
    (episode, conversion), fresh = loaded, results(folder)
    assert list(map(type, loaded)) == list(map(type, fresh))
    for part in ("obs", "action", "reward", "terminated", "truncated", "extras", "name"):
        assert_same(getattr(episode, part), getattr(fresh[0], part))
    assert "traj_1" in repr(episode)
    assert (conversion.episodes, conversion.steps, conversion.skipped) == (4, 18, [])


def demo_copy(folder):
    """A pickle of `Demos` holds its file's path, size and time."""
    if not (path := folder / "copy.h5").exists():
        path.write_bytes((ROOT / "tests/data/demos-1.h5").read_bytes())
        os.utime(path, (1e9, 1e9))
    return path.resolve()


def demos(folder):
    return Demos.open(demo_copy(folder), gamma=0.5, seed=1, limit=1)


def use_demos(loaded, folder):
    with loaded, demos(folder) as fresh:
        assert len(loaded) == 1
        assert_same(loaded[0].action, fresh[0].action)
        assert loaded.sample(64).discount.max() == 0.5


class Lever(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    reward = 0.0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, "f4"), {}

    def step(self, action):
        return np.zeros(1, "f4"), self.reward, False, False, {}


def checked_envs(folder):
    envs = CheckedEnv(Lever(), finite=True), CheckedEnv(SyncVectorEnv([Lever] * 2), finite=True)
    for env in envs:
        env.reset()
    return envs


def use_checked_envs(loaded, folder):
    one, vector = loaded
    assert type(one) is CheckedEnv
    for env, lever, action in ((one, one.env, 1), (vector, vector.env.envs[0], np.ones(2, int))):
        env.step(action)
        assert refusal(env.step, action + 1).path == "action"
        lever.reward = np.inf
        assert refusal(env.step, action).path == "reward"


def checked(folder, *, is_text, is_called):
    source = Path(__file__).with_name("script.py").read_text("utf-8")
    flags = __future__.annotations.compiler_flag if is_text else 0
    exec(compile(source, "script.py", "exec", flags), script := {"__name__": "__main__"})
    if is_called:
        use_checked(script["CHECKED"], folder)
    return script["CHECKED"]


def use_checked(loaded, folder):
    row, long = np.zeros(2, "f4"), np.zeros(3, "f4")

    def refused(name, good, **faults):
        """Each fault is a path, and the arguments that differ from the `good` ones."""
        for _ in range(2):  # the second verdict is a remembered one
            loaded[name](**good)
        for path, changes in faults.items():
            assert refusal(loaded[name], **good | changes).path == path.replace("__", "/")

    refused("arrays", {"x": np.zeros((4, 2)), "size": 2}, x={"x": row > 0}, result={"size": 3})
    refused(
        "containers",
        {"pair": (row, ""), "rows": [row], "named": {"a": row}},
        pair__1={"pair": (row, 1)},
        rows__1={"rows": [row, long]},
        named__a={"named": {"a": long}},
    )
    assert refusal(loaded["containers"], (row, ""), [], row, long).path == "more/1"
    obs, leaf = {"rgb": np.zeros((2, 3), "u1")}, {"value": row, "children": []}
    pair, state = loaded["Pair"], loaded["State"]
    tree = leaf | {"children": [leaf]}
    refused(
        "records",
        {"obs": obs, "tree": tree, "pair": pair(row, row), "state": state(row), "mode": "a"},
        obs__rgb={"obs": {"rgb": np.zeros((2, 3))}},
        obs__depth={"obs": obs | {"depth": long}},
        tree__children__0__value={"tree": leaf | {"children": [leaf | {"value": long}]}},
        pair__right={"pair": pair(row, long)},
        state__row={"state": state(long)},
        mode={"mode": "c"},
    )
    refused(
        "declared",
        {"value": {"x": np.zeros((2, 2), "f4")}, "here": row, "there": row, "device": "cpu"},
        value__x={"value": {"x": np.zeros((2, 3), "f4")}},
        here={"here": long},
        there={"device": "meta"},
    )
    assert_same(loaded["conformed"](np.ones((1, 2, 3))), np.ones((3, 1, 2), "f4"))
    refused("conformed", {"x": np.ones((3, 1, 2))}, x={"x": np.full((3, 1, 2), np.nan)})
    refused("only_as_text", {"obs": obs | {"count": 1}}, obs__count={"obs": obs | {"count": ""}})
    env = loaded["env"]
    assert (env.reset(seed=1)[0], env.step(0)[0]) == (1, 0)
    faults = refusal(env.reset, seed=2), refusal(env.reset, seed=""), refusal(env.step, 2)
    assert [error.path for error in faults] == ["obs", "seed", "action"]


MAKERS = {
    "declarations": (declarations, use_declarations),
    "names": (names, use_names),
    "errors": (errors, use_errors),
    "batches": (batches, use_batches),
    "results": (results, use_results),
    "demos": (demos, use_demos),
    "checked-envs": (checked_envs, use_checked_envs),
    "functions": (partial(checked, is_text=False, is_called=False), use_checked),
    "functions-called": (partial(checked, is_text=False, is_called=True), use_checked),
    "functions-text": (partial(checked, is_text=True, is_called=False), use_checked),
    "functions-text-called": (partial(checked, is_text=True, is_called=True), use_checked),
}


def names_in(folder):
    """Later folders leave out `Demos`, which is a handle, and the functions that were called."""
    later = [name for name in MAKERS if name != "demos" and not name.endswith("-called")]
    return list(MAKERS) if folder == "released" else later


def dumped(name, value):
    kind = cloudpickle.Pickler if name.startswith("functions") else pickle.Pickler

    class Pickler(kind):
        def persistent_id(self, part):
            return "demos" if isinstance(part, Path) else None

    Pickler(file := io.BytesIO(), 4).dump(value)
    return file.getvalue()


def loaded(data, folder=None):
    """The object, and the names of obsbuf's that the pickle has."""
    named = set()

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, _):
            return demo_copy(folder)

        def find_class(self, module, name):
            if module.partition(".")[0] == "obsbuf":
                named.add(f"{module}:{name}")
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(data)).load(), named


def private(named):
    return {name for name in named if "._" in name or ":_" in name} - {"obsbuf._pickling:blank"}
