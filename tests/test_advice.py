"""Wherever a value is refused, the fix names only what that caller has, and following it works."""

import os
import pickle
import re
import warnings
from collections.abc import Callable
from typing import Annotated, NamedTuple

import gymnasium
import jaxtyping
import numpy as np
import pytest
import torch
from gymnasium import spaces

import obsbuf
from obsbuf import ArrayDict, ContractError, Field, ReplayBuffer, RolloutBuffer, Schema, VectorEnv
from obsbuf.integrations import cleanrl
from obsbuf.integrations.garage import PathBuffer
from obsbuf.integrations.isaac import batch_cameras
from obsbuf.integrations.maniskill_learn import ReplayMemory
from tests.support import assert_same, in_fork

IMAGE = np.arange(0, 240, 4, dtype=np.uint8).reshape(3, 4, 5)
HALVES = IMAGE.astype(np.float16) / 2
COUNT, CHOICE, NO = Field((), "int64"), spaces.Discrete(2), np.zeros(1, bool)
OPTIONS = {
    "field": r"lossy=|source=|Field\b|declare (?!it,)|Declare",
    "batch": r"batch=",
    "ignore": r"unknown=",
    "obs=": r"obs=",
    "schema=": r"schema=",
    "space": r"space",
    "annotation": r"[aA]nnotat",
    "first": r"first",
}


def named(like):
    return Field("C=3 H=4 W=5", like.dtype)


def box(like):
    return spaces.Box(0, 255, like.shape, like.dtype)


def space(like):
    return spaces.Dict({"x": box(like)})


def rows(value):
    return {key: part[None] for key, part in value.items()}


class Still(gymnasium.Env):
    def __init__(self, observation_space, obs, outcome=(0.0, False, False), action_space=CHOICE):
        self.observation_space, self.action_space = observation_space, action_space
        self.obs, self.outcome = obs, outcome

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, *self.outcome, {}


# Each place is made for items `like` one, or for a `field`. It takes {"x": item} and returns the x
# that it holds.
def conform(like, value, field):
    return Schema({"x": field or named(like)}).conform(value)["x"]


def conform_to_space(like, value, field):
    return Schema.of({"x": field} if field else space(like)).conform(value)["x"]


def check(like, value, field):
    if field:  # an option is for conforming
        return conform(like, value, field)
    Schema({"x": named(like)}).check(value)
    return value["x"]


def array_dict(like, value, field):
    block = ArrayDict.zeros({"x": field or named(like)}, 2)
    block[1] = value
    return block["x"][1]


def replay(like, value, field, declare=lambda like: {"x": named(like)}, shared=False):
    obs = {"x": field} if field else declare(like)
    with ReplayBuffer(2, obs=obs, action=COUNT, device=None, shared=shared) as buffer:
        adder = pickle.loads(pickle.dumps(buffer)).writer() if shared else buffer
        adder.add(rows(value), [0], [0.0], rows(value), NO, NO)
        return buffer.sample(1).obs["x"][0]


def replay_of_space(like, value, field):
    return replay(like, value, field, space)


def writer_of_space(like, value, field):
    return replay(like, value, field, space, shared=True)


def extend(like, value, field):
    buffer = ReplayBuffer(2, obs={"x": field or named(like)}, action=COUNT, device=None)
    buffer.extend(rows(value), [0], [0.0], rows(value), NO, NO)
    return buffer.sample(1).obs["x"][0]


def rollout(like, value, field):
    buffer = RolloutBuffer(1, obs={"x": field} if field else space(like), action=COUNT, device=None)
    buffer.add(rows(value), [0], [0.0], NO, NO, value=[0.0], log_prob=[0.0])
    buffer.finish([0.0])
    return next(buffer.minibatches(1)).obs["x"][0]


def vector_env(like, value, field):
    with VectorEnv([lambda: Still(space(like), value)], obs=field and {"x": field}) as envs:
        return envs.reset()[0]["x"][0].copy()


def vector_env_with_obs(like, value, field):
    return vector_env(like, value, field or named(like))


def checked_env(like, value, field, conform=False):
    return obsbuf.CheckedEnv(Still(space(like), value), conform=conform).reset()[0]["x"]


def conforming_env(like, value, field):
    return checked_env(like, value, field, conform=True)


def annotated(like, value, field, conform=False):
    kind = jaxtyping.UInt8 if like.dtype == np.uint8 else jaxtyping.Float16

    @obsbuf.shape_checked(conform=conform)
    def observe() -> dict[str, kind[np.ndarray, "3 4 5"]]:
        return value

    return observe()["x"]


def annotated_and_conformed(like, value, field):
    return annotated(like, value, field, conform=True)


def annotated_with_schema(like, value, field):
    schema = Schema({"x": field or named(like)})

    @obsbuf.shape_checked(conform=True)
    def observe() -> Annotated[dict, schema]:
        return value

    return observe()["x"]


def final_obs(like, value, field):
    return obsbuf.with_final_obs(rows({"x": like}), {"final_obs": [value]})["x"][0]


def off_policy(like, value, field, kind=cleanrl.ReplayBuffer):
    buffer = kind(1, space(like), CHOICE, "cpu")
    buffer.add(*[rows({"x": like})] * 2, [0], [0.0], NO, [{}])
    buffer = pickle.loads(pickle.dumps(buffer))
    buffer.add(rows(value), rows(value), [0], [0.0], NO, [{}])
    return buffer.sample(1).observations["x"][0].numpy()


def sb3():
    pytest.importorskip("stable_baselines3")
    from obsbuf.integrations import sb3

    return sb3


def sb3_replay(like, value, field):
    return off_policy(like, value, field, sb3().DictReplayBuffer)


def sb3_rollout(like, value, field):
    buffer = pickle.loads(pickle.dumps(sb3().DictRolloutBuffer(1, space(like), CHOICE, "cpu")))
    buffer.add(rows(value), [0], [0.0], NO, torch.zeros(1), torch.zeros(1))
    return buffer.observations["x"][0, 0]


def sb3_vec_env(like, value, field):
    envs = sb3().VecEnv([lambda: Still(space(like), value)], "fork")
    try:
        return envs.reset()["x"][0].copy()
    finally:
        envs.close()


def tianshou(like, value, field):
    batch = pytest.importorskip("tianshou.data").Batch
    from obsbuf.integrations.tianshou import VectorReplayBuffer

    buffer = VectorReplayBuffer(2, 1, obs=field and {"x": field})
    for obs in map(rows, ({"x": like}, value)):
        ended = {"terminated": ~NO, "truncated": NO}
        buffer.add(batch(obs=obs, obs_next=obs, act=[0], rew=[0.0], **ended))
    return buffer[1].obs["x"]


def as_tensordict(value):
    return pytest.importorskip("tensordict").TensorDict(rows(value), [1])


def torchrl(like, value, field):
    pytest.importorskip("torchrl")
    from obsbuf.integrations.torchrl import Storage

    storage = Storage(2, schema=field and {"x": field})
    for row, item in enumerate(({"x": like}, value)):
        storage.set(row, as_tensordict(item)[0])
    return storage.get(1)["x"].numpy()


def garage(like, value, field):
    buffer = PathBuffer(1)
    buffer.add_path({"x": like.reshape(1, -1)})
    buffer = pickle.loads(pickle.dumps(buffer))
    buffer.add_path({key: part.reshape(1, -1) for key, part in value.items()})
    return buffer.sample_path()["x"].reshape(like.shape)


def maniskill(like, value, field):
    memory = ReplayMemory(2, obs=field and {"x": field})
    for obs in ({"x": like}, value):
        memory.push({"obs": obs})
    return memory["obs/x"][1]


def maniskill_with_obs(like, value, field):
    return maniskill(like, value, field or named(like))


def rsl_env(like, value, field):
    pytest.importorskip("rsl_rl")
    from obsbuf.integrations.rsl_rl import CheckedEnv

    class Env:
        device, num_envs, items = "cpu", 1, iter([{"x": like}, value])

        def get_observations(self):
            return as_tensordict(next(self.items))

    return CheckedEnv(Env(), obs=field and {"x": field}).get_observations()["x"][0].numpy()


def rsl_env_with_obs(like, value, field):
    return rsl_env(like, value, field or named(like))


def rsl_storage(like, value, field):
    pytest.importorskip("rsl_rl")
    from obsbuf.integrations.rsl_rl import RolloutStorage

    storage = RolloutStorage("distillation", 1, 1, as_tensordict({"x": like}), [1])
    step = storage.Transition()
    step.observations, step.dones = as_tensordict(value), torch.tensor(NO)
    step.actions = step.privileged_actions = step.rewards = torch.zeros(1, 1)
    storage.add_transition(step)
    return storage.observations["x"][0, 0].numpy()


PLACES = {
    conform: "field batch ignore",
    conform_to_space: "field batch space",
    check: "field batch ignore",
    array_dict: "field ignore",
    replay: "field ignore",
    extend: "field ignore",
    replay_of_space: "field space",
    writer_of_space: "field space",
    rollout: "field space",
    vector_env: "field obs= space",
    vector_env_with_obs: "field ignore",
    checked_env: "space",
    conforming_env: "space",
    annotated: "annotation",
    annotated_and_conformed: "annotation",
    annotated_with_schema: "field ignore annotation",
    final_obs: "",
    off_policy: "space",
    sb3_replay: "space",
    sb3_rollout: "space",
    sb3_vec_env: "space",
    tianshou: "field obs= first",
    torchrl: "field schema= first",
    garage: "first",
    maniskill: "first",
    maniskill_with_obs: "field first",
    rsl_env: "field obs= first",
    rsl_env_with_obs: "field",
    rsl_storage: "",
}


class Fault(NamedTuple):
    value: dict
    meant: np.ndarray | None = None  # what following the fix must store
    like: np.ndarray = IMAGE
    takes: Callable = lambda place: False  # whether it is no fault there


def has_no_keys(place):
    return place in (annotated, annotated_and_conformed, final_obs)


def drops_keys(place):
    return has_no_keys(place) or place in (off_policy, sb3_replay, sb3_rollout, sb3_vec_env)


FAULTS = {
    "0..1": Fault({"x": IMAGE / np.float32(255)}, IMAGE),
    "0..255": Fault({"x": IMAGE + np.float32(0.25)}, IMAGE),
    "-1..1": Fault({"x": IMAGE / np.float32(127.5) - 1}),
    "out of range": Fault({"x": IMAGE.astype(np.int64) * 2}),
    "too fine": Fault(
        {"x": HALVES.astype(np.float32)}, HALVES, HALVES, lambda place: place is sb3_rollout
    ),
    "a batch": Fault({"x": np.stack([IMAGE] * 2)}),
    "alpha": Fault({"x": np.dstack([*IMAGE, IMAGE[0]])}, IMAGE),
    "transposed": Fault(
        {"x": IMAGE.transpose(1, 0, 2).copy()}, takes=lambda place: place is garage
    ),
    "unknown key": Fault({"x": IMAGE, "y": IMAGE}, takes=drops_keys),
    "missing key": Fault({"y": IMAGE}, takes=has_no_keys),
}


FORKING = (vector_env, vector_env_with_obs, sb3_vec_env)  # which is slow, so they get fewer faults
FORKING_FAULTS = ("0..255", "a batch", "unknown key")


def followed(place, fault, fix):
    """What is stored after each of the fix's remedies that can be pasted."""
    if found := re.search(r"[pP]ass (\(?value[ .[].*?[)\]])(?:[;,.](?: |$)| to )", fix):
        given = torch.tensor(fault.value["x"]) if "torch" in found[1] else fault.value["x"]
        value = np.asarray(eval(found[1], {"value": given, "torch": torch}))
        yield place(fault.like, {"x": value}, None)
    if found := re.search(r"as (Field\(.*?\))", fix):
        yield place(fault.like, fault.value, eval(found[1]))
    if found := re.search(r'declare (lossy=True|source=".*?")', fix):
        field = eval(f'Field("C=3 H=4 W=5", "{fault.like.dtype}", {found[1]})')
        yield place(fault.like, fault.value, field)


def names_only(error, options):
    for each in error.errors:
        named = {name for name, pattern in OPTIONS.items() if re.search(pattern, each.fix)}
        assert named <= set(options.split()), str(error)


@pytest.mark.parametrize("place", PLACES, ids=lambda place: place.__name__)
def test_a_fix_names_only_what_the_caller_has_and_stores_what_was_meant(place):
    for name, fault in FAULTS.items():
        if fault.takes(place) or (place in FORKING and name not in FORKING_FAULTS):
            continue
        with pytest.raises(ContractError) as caught:
            place(fault.like, fault.value, None)
        names_only(caught.value, PLACES[place])
        stored = [] if fault.meant is None else list(followed(place, fault, caught.value.fix))
        assert stored or fault.meant is None or name == "alpha", caught.value.fix
        for each in stored:
            assert_same(each, fault.meant)


def roll(last_value=(0.0,), **changes):
    buffer = RolloutBuffer(1, obs=COUNT, action=COUNT)
    step = {"reward": [0.0], "terminated": NO, "truncated": NO, "value": [0.0], "log_prob": [0.0]}
    buffer.add([0], [0], **step | changes)
    buffer.finish(np.array(last_value))


def stepped(outcome=(0.0, False, False), action=(0,), action_space=CHOICE):
    with VectorEnv([lambda: Still(CHOICE, 0, outcome, action_space)]) as envs:
        envs.reset()
        envs.step(np.array(action))


def add_to_cleanrl(action=(0,), reward=(0.0,), done=NO, action_space=CHOICE):
    buffer = cleanrl.ReplayBuffer(2, CHOICE, action_space, "cpu")
    buffer.add([0], [0], np.array(action), np.array(reward), done, [{}])


@pytest.mark.parametrize("bad", [np.array([1e300]), np.array([2**62 + 1]), np.zeros((1, 2, 2))])
@pytest.mark.parametrize(
    "give",
    [
        lambda bad: roll(reward=bad),
        lambda bad: roll(truncated=bad),
        lambda bad: roll(value=bad),
        lambda bad: roll(log_prob=bad),
        lambda bad: roll(final_value=bad),
        lambda bad: roll(last_value=bad),
        lambda bad: ReplayBuffer(1, obs=COUNT, action=COUNT).add([0], [0], [0.0], [0], bad, NO),
        lambda bad: stepped((0.0, bad[0], False)),
        lambda bad: stepped(
            (bad[0] if bad.dtype != float or bad.ndim > 1 else bad[[0, 0]], False, False)
        ),
        lambda bad: add_to_cleanrl(reward=bad),
        lambda bad: add_to_cleanrl(done=bad),
        lambda bad: batch_cameras(
            rgb=[np.zeros((1, 1, 3), np.uint8), np.resize(bad, (1, bad.ndim, 3))], device=None
        ),
        lambda bad: obsbuf.with_final_obs(np.zeros(1), {"final_obs": np.zeros(1)}, ended=bad),
    ],
)
def test_nothing_is_to_be_declared_for_a_field_that_obsbuf_fixes(give, bad):
    with pytest.raises(ContractError) as caught:
        give(bad)
    names_only(caught.value, "")


@pytest.mark.parametrize("give", [stepped, add_to_cleanrl])
def test_an_action_space_is_offered_a_dtype_only_if_it_can_take_one(give):
    with pytest.raises(ContractError, match=r'Pass value.round\(\).astype\("int64"\)') as caught:
        give(action=[0.5])
    names_only(caught.value, "")
    with pytest.raises(ContractError, match="space a dtype") as caught:
        give(action=[[1.5]], action_space=spaces.Box(0, 9, (1,), np.int64))
    names_only(caught.value, "space")


@pytest.mark.parametrize(
    ("values", "said", "unsaid"),
    [
        ([0.0, 0.0], "If their scale is 0..255, declare lossy=True; if it is 0..1", "look like"),
        ([0.0, 1.0], "If their scale is 0..255, declare lossy=True; if it is 0..1", "look like"),
        ([], "If their scale is 0..255, declare lossy=True; if it is 0..1", "look like"),
        ([0.0, 0.7], "look like a scale of 0..1", "lossy"),
        ([0.5, 1.02], "These reach 1.02. If their scale is 0..255", r"\* 255"),
        ([-0.3, 0.9], "from -0.3 to 0.9", r"lossy|\* 255"),
        ([0.5, np.nan], "NaN: replace it", r"lossy|\* 255"),
        ([0.5, np.inf], "Clip", r"lossy|\* 255"),
        ([0.5, 300.0], "Clip", r"lossy|\* 255"),
    ],
)
def test_the_advice_on_scale_rests_on_the_values(values, said, unsaid):
    with pytest.raises(obsbuf.DTypeError) as caught:
        Field((len(values),), "uint8").conform(np.array(values))
    assert said in caught.value.fix
    assert not re.search(unsaid, caught.value.fix)


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_scaling_after_a_dark_frame_is_refused_at_the_first_bright_one(kind):
    field = Field("2", "uint8")
    with pytest.raises(obsbuf.DTypeError) as caught:
        field.conform(kind([0.0, 0.3]))
    scale = eval(f"lambda value: {re.search('pass (.*);', caught.value.fix)[1]}")
    assert field.conform(scale(kind([0.0, 0.2]))).tolist() == [0, 51]
    with pytest.raises(obsbuf.DTypeError, match="51000"):
        field.conform(scale(kind([0.0, 200.0])))


def test_a_dtype_that_is_advised_can_be_declared():
    for value in (torch.ones((), dtype=torch.bfloat16), 2**53 + 1):
        with pytest.raises(obsbuf.DTypeError) as caught:
            Field((), "float16" if torch.is_tensor(value) else "float64").conform(value)
        dtype = re.search('such as "(.*?)"', caught.value.fix)[1]
        assert Field((), dtype).conform(value) == value


def test_check_does_not_advise_a_cast_that_would_wrap():
    with pytest.raises(obsbuf.DTypeError, match=r"if its values are always 0\.\.255"):
        Field((), "uint8").check(np.int64(300))


def test_a_default_reward_can_be_declared():
    def stored(**reward):
        buffer = ReplayBuffer(1, obs=COUNT, action=COUNT, device=None, **reward)
        buffer.add([0], [0], [1e300], [0], NO, NO)
        return buffer.sample(1).reward[0]

    with pytest.raises(obsbuf.DTypeError) as caught:
        stored()
    assert eval(f"stored({re.search('pass (reward=.*).', caught.value.fix)[1]})") == 1e300


def test_a_reset_mask_is_fixed():
    with VectorEnv([lambda: Still(CHOICE, 0)]) as envs, pytest.raises(ContractError) as caught:
        envs.reset(options={"reset_mask": [2]})
    names_only(caught.value, "")


def test_sb3s_vector_env_names_its_own_calls():
    envs = sb3().VecEnv([lambda: Still(CHOICE, 0)], "fork")
    try:
        with pytest.raises(gymnasium.error.NoAsyncCallError, match=r"Call step_async\(\)"):
            envs.step_wait()
    finally:
        envs.close()


def test_an_adapter_without_memory_names_its_own_argument():
    with pytest.raises(MemoryError, match=r"Lower capacity_in_transitions\.$"):
        PathBuffer(10**8).add_path({"x": np.zeros((1, 10**5))})
    frames = np.zeros((1, 10**5))
    buffer = cleanrl.ReplayBuffer(10**8, box(frames[0]), CHOICE, "cpu")
    with pytest.raises(MemoryError, match=r"Lower buffer_size\.$"):  # noqa: PT012
        for step in range(99):
            buffer.add(frames + step, frames + step + 1, [0], [0.0], NO, [{}])


def test_remedies_do_not_show_in_a_field():
    ours, theirs = Schema({"x": named(IMAGE)}), pickle.loads(pickle.dumps(Schema.of(space(IMAGE))))
    assert (ours, hash(ours), repr(ours)) == (theirs, hash(theirs), repr(theirs))
    assert ours.to_json() == theirs.to_json()


@pytest.mark.parametrize("source", [None, "2 4"])
def test_the_field_that_a_stack_warning_gives_keeps_the_other_options(source):
    def filled(field):
        buffer = ReplayBuffer(99, obs=field, action=COUNT, device=None)
        for t in range(20):
            obs, next_obs = (np.arange(s, s + 4.0)[:, None] + [0, 50] for s in (t, t + 1))
            obs, next_obs = (each.T if source else each for each in (obs, next_obs))
            buffer.add([obs], [t], [0.0], [next_obs], NO, NO)
        return buffer.sample(9)

    with pytest.warns(UserWarning, match="keeps shifting") as caught:
        filled(Field("4 2", "uint8", lossy=True, source=source))
    batch = filled(eval(re.search(r"Field\(.*\)", str(caught[0].message))[0]))
    assert_same(batch.obs[:, :, 0], (batch.action[:, None] + np.arange(4)).astype(np.uint8))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_an_adapter_in_a_fork_is_told_of_no_option_that_it_lacks():
    def add():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            buffer.add([0], [0], [0], [0.0], NO, [{}])
        return [str(each.message).rpartition(". ")[2] for each in caught]

    buffer = cleanrl.ReplayBuffer(9, CHOICE, CHOICE, "cpu")
    assert add() == []
    assert in_fork(lambda: add() != ["Add them in the parent."]) == 0
